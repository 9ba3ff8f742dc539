// Transfers that run while the caller, and its streams, get on with other work.
//
// A transfer starts after the work already queued on its streams. Work that is queued on the
// source's stream afterwards may overwrite the source. Nothing may touch a target until the
// transfer is done, or wait_on() has ordered a stream after it. The streams must outlive it.
//
// A call waits only where the host does the coding (`video`, and tensors in host memory), for host
// memory that is not pinned, and at the limits in memory.hpp. It throws if its arguments are wrong.
// Any thread may call. None of these calls can be captured in a CUDA graph.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "widelane/link.hpp"
#include "widelane/paged.hpp"

namespace widelane {

/// A handle, which any thread may use. Copies share the transfer, and it runs on if all are
/// dropped.
class WIDELANE_API Transfer {
 public:
  /// Whether it has ended, well or badly. It never waits.
  [[nodiscard]] bool done() const;
  /// Waits for the end, and throws this transfer's failure if it had one.
  void wait() const;
  /// Has what is queued on `stream` from now on wait for the end. The host goes on, unless it still
  /// has a part in the coding. A damaged frame leaves NaN in its tensor, which wait() then reports.
  void wait_on(Device device, Stream stream = {}) const;

  /// Both wait(). An encoding has a frame for each tensor, in their order; other transfers have
  /// none.
  [[nodiscard]] PagedFrames result() const;
  [[nodiscard]] Frame frame(std::size_t index = 0) const;

  /// Keeps `owner`, such as the memory of the tensors, until the end. Any thread may then drop it.
  void keep(std::shared_ptr<const void> owner) const;
  enum class ReportTo : bool { kThisThread, kAnyThread };
  /// For a transfer that nobody may wait for: leaves its failure to synchronize(), unless wait()
  /// has thrown it by then.
  void detach(ReportTo whom = ReportTo::kThisThread) const;

  struct State;

 private:
  friend struct Inside;
  explicit Transfer(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

/// As encode(). The tensors share a device, and may differ in all else. `codecs` has one for each
/// of them, or one for all.
WIDELANE_API Transfer encode_async(std::span<const TensorView> tensors,
                                   std::span<const Codec> codecs, Device device,
                                   Stream stream = {});
inline Transfer encode_async(const TensorView& tensor, const Codec& codec, Device device,
                             Stream stream = {}) {
  return encode_async({&tensor, 1}, {&codec, 1}, device, stream);
}

/// As decode(). The frames share a device, and so do the tensors. The transfer keeps the frames.
/// One that is given twice usually crosses the link once.
WIDELANE_API Transfer decode_async(std::span<const Frame> frames, std::span<const TensorView> outs,
                                   Stream stream = {});
inline Transfer decode_async(const Frame& frame, const TensorView& out, Stream stream = {}) {
  return decode_async({&frame, 1}, {&out, 1}, stream);
}

/// As move(). The sources share a device, and so do the targets. With the host at one end, an exact
/// codec is a plain copy, for which the source's stream waits.
WIDELANE_API Transfer move_async(std::span<const TensorView> sources,
                                 std::span<const TensorView> targets, std::span<const Codec> codecs,
                                 Stream source_stream = {}, Stream target_stream = {});
inline Transfer move_async(const TensorView& source, const TensorView& target,
                           const Codec& codec = Codec::automatic(), Stream source_stream = {},
                           Stream target_stream = {}) {
  return move_async({&source, 1}, {&target, 1}, {&codec, 1}, source_stream, target_stream);
}

/// As encode_pages() and decode_pages(), with any codec: `calibrated` is queued through these.
WIDELANE_API Transfer encode_async(const PagedKv& kv, TokenRange range, const PagedCoding& coding,
                                   const KvTokens& tokens = {});
WIDELANE_API Transfer decode_async(const PagedFrames& frames, TokenRange range,
                                   const PagedCoding& coding, const PagedKv& kv,
                                   std::optional<TokenRange> wanted = {});

}  // namespace widelane
