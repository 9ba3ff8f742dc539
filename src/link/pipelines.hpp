// The three pipelines. Their tensors are on a GPU, and their codecs settled.
#pragma once

#include <span>

#include "format/layout.hpp"
#include "link/blocks.hpp"
#include "link/pinned_pool.hpp"
#include "widelane/link.hpp"

namespace widelane {

/// An address on a GPU, with the stream that orders its use.
struct GpuEnd {
  std::byte* data;
  Device device;
  Stream stream;
  /// Stands in for `data`, to and from the host only, and only if has_windows().
  const Blocks* blocks = nullptr;
};

/// Writes a whole frame into pinned memory of the layout's most bytes, and returns its length.
u64 encode_to_host(const Layout& layout, const GpuEnd& tensor, std::byte* frame);

/// Restores a frame from any host memory, and waits for the result.
void decode_from_host(const Layout& layout, std::span<const std::byte> frame, const GpuEnd& tensor);

struct Crossing {
  bool by_peer = false;
  bool wait = true;
};

/// Raw is a plain copy here, without checksums.
void move_between(const Layout& layout, const GpuEnd& source, const GpuEnd& target,
                  Crossing crossing);

/// The same for `bytes` that are not a tensor.
void copy_between(u64 bytes, const GpuEnd& source, const GpuEnd& target, Crossing crossing);

}  // namespace widelane
