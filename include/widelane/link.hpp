// Coding a tensor and carrying it between the host and GPUs in one call.
//
// Each call starts after the work already queued on the streams that it is given, and what is
// queued on them later sees its result. Any thread may call. None of these calls can be captured in
// a CUDA graph: batch.hpp has those that can.
#pragma once

#include <cstddef>

#include "widelane/codec.hpp"
#include "widelane/frame.hpp"
#include "widelane/tensor.hpp"

namespace widelane {

/// Codes a tensor where it is, and returns the finished frame on `device`. From a GPU to the host,
/// coding overlaps copying and the frame lands in pinned memory. `stream` is on the tensor's
/// device.
WIDELANE_API Frame encode(const TensorView& tensor, const Codec& codec, Device device,
                          Stream stream = {});

/// Restores a frame into `out`, which has its dtype and shape, and returns when every chunk has
/// been verified. The frame crosses the link coded. `stream` is on the device of `out`.
WIDELANE_API void decode(const Frame& frame, const TensorView& out, Stream stream = {});

struct MoveOptions {
  Codec codec{Codec::Kind::kAuto};
  Stream source_stream{};
  Stream target_stream{};
  /// Return once the work is queued; both tensors must live until the streams have passed it. A
  /// failure is thrown by synchronize() or by the next move between GPUs. A move that has the CPU
  /// encode or decode, or uses `video`, always waits.
  bool non_blocking = false;
};

/// Copies `source` to `target`, of the same dtype and shape. GPU to GPU goes through pinned host
/// memory, even with one card at both ends, unless a peer path has proved correct and faster.
WIDELANE_API void move(const TensorView& source, const TensorView& target,
                       const MoveOptions& options = {});

/// Waits for every non-blocking move between GPUs, and throws if one failed.
WIDELANE_API void synchronize();

/// What a copy from one device to another was measured to do.
struct LinkInfo {
  double bytes_per_second = 0;
  enum class Peer { kUnavailable, kCorrupts, kSlower, kUsed } peer = Peer::kUnavailable;
};

/// Measures on first use. At least one end is a GPU.
WIDELANE_API LinkInfo link_info(Device source, Device target);

struct PinnedMemory {
  std::size_t in_use = 0;    ///< Held by frames and by moves under way.
  std::size_t reserved = 0;  ///< That, and what is kept for reuse. Never above the limit.
  std::size_t limit = 0;
};

WIDELANE_API PinnedMemory pinned_memory();
/// Caps the pool, and frees what is idle above the cap. The default is WIDELANE_PINNED_LIMIT (such
/// as "8GiB"), or else half of the machine's memory. A call that needs more throws an Error.
WIDELANE_API void set_pinned_limit(std::size_t bytes);

}  // namespace widelane
