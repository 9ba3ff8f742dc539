// What the process has learned from its transfers, and the two decisions that rest on that: what
// `auto` means, and how deep a pipeline is.
#pragma once

#include <optional>

#include "format/layout.hpp"

namespace widelane {

/// A running estimate of the ratio on such numbers, for a codec that does not know its size.
double expected_ratio(const Layout& layout);
void observe_ratio(const Layout& layout, u64 coded_bytes);

/// What the link has lately carried while it was busy, or 0 if it has not been timed.
double known_speed(Device source, Device target);
void observe_speed(Device source, Device target, double bytes_per_second);

/// Transfers of one kind are expected to lose the same time beyond what their bytes take.
struct TransferKind {
  enum class Coding : u8 { kRaw, kExact, kLossy };

  static TransferKind of(const Layout& layout, u64 bytes, Device from, Device to, bool is_queued) {
    const Coding coded = layout.is_exact() ? Coding::kExact : Coding::kLossy;
    return {from, to, is_queued, layout.is_verbatim() ? Coding::kRaw : coded, layout.number, bytes};
  }

  Device source, target;
  bool is_queued;
  Coding coding;
  Number number;
  u64 tensor_bytes;
};

/// Whether this transfer should be timed, which costs it some microseconds.
bool wants_sample(const TransferKind& kind);
/// `service` counts from when the transfer could start, and the one before it had ended. The link
/// was `busy` for a part of that.
void observe_time(const TransferKind& kind, u64 carried_bytes, double busy, double service);
/// The staging that keeps the link busy, through the stalls that it has met if `absorbs_stalls`.
u64 depth_for(Device source, Device target, bool absorbs_stalls);
/// Whether a transfer on this link has waited for SMs in the last seconds.
bool meets_stalls(Device source, Device target);

/// What decides between raw and lossless.
struct Prospect {
  double tensor_bytes;
  double ratio;
  double link_bytes_per_second;
  double codec_bytes_per_second;
  /// The time in which the link idles, while a kernel runs or waits for SMs.
  double idle_seconds;
  double raw_idle_seconds = 0;

  [[nodiscard]] bool favours_lossless() const;
};

/// Raw or lossless if `codec` is auto, for a GPU's tensor on its way to `target`.
Codec choose_codec(const Codec& codec, const TensorView& tensor, Device target, bool is_queued);

}  // namespace widelane
