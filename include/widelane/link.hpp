// Coding a tensor and carrying it between the host and GPUs in one call.
//
// Each call starts after the work already queued on the streams that it is given, and what is
// queued on them later sees its result. Any thread may call. None of these calls can be captured in
// a CUDA graph: batch.hpp has those that can, and transfer.hpp those that do not wait.
#pragma once

#include <cstddef>

#include "widelane/codec.hpp"
#include "widelane/frame.hpp"
#include "widelane/memory.hpp"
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
  Codec codec = Codec::automatic();
  Stream source_stream{};
  Stream target_stream{};
  /// Return once the work is queued; both tensors must live until the streams have passed it. A
  /// failure is thrown by this thread's synchronize(). A move always waits if it uses `video`, or
  /// has the host at one end and a codec other than `raw` or `auto`.
  bool non_blocking = false;
};

/// Copies `source` to `target`, of the same dtype and shape. GPU to GPU goes through pinned host
/// memory, even with one card at both ends, unless a peer path has proved correct and faster.
WIDELANE_API void move(const TensorView& source, const TensorView& target,
                       const MoveOptions& options = {});

/// Waits for every transfer that has been queued. Throws the failure of a non-blocking move, or of
/// a detached Transfer, that came from this thread or from one that has ended.
WIDELANE_API void synchronize();

/// What a copy from one device to another was measured to do.
struct LinkInfo {
  double bytes_per_second = 0;
  enum class Peer { kUnavailable, kCorrupts, kSlower, kUsed } peer = Peer::kUnavailable;
};

/// Measures on first use. The speed then follows what large transfers find. At least one end is
/// a GPU.
WIDELANE_API LinkInfo link_info(Device source, Device target);

}  // namespace widelane
