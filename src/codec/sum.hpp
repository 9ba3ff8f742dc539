// Summing tensors of floats, some of which arrive as frames, in the kernel that decodes those.
#pragma once

#include "codec/fixed/arithmetic.hpp"
#include "codec/job.hpp"

namespace widelane {

inline constexpr u32 kMostTerms = 8;

/// A sum in float32, in the order of its terms. All pointers are addressable by the GPU.
struct FrameSum {
  struct Term {
    /// The term's values. If it has a frame, this is scratch memory to decode it into.
    std::byte* numbers;
    const std::byte* frame;
    /// As in Job.
    std::byte* overflow;
    u64 room;
  };

  Layout layout;
  Term terms[kMostTerms];
  u32 count;
  float divisor;
  /// It may be the memory of a term that has no frame.
  std::byte* out;
  /// Set if a frame is damaged. That part of the sum is then NaN.
  Status* status;
};

/// Rounds a result to its dtype. Every NaN gets the same bits, which a CPU and a GPU would
/// otherwise choose differently.
template <class Float>
WL_INLINE typename Float::Bits round_result(float value, u64 nan) {
  using Bits = typename Float::Bits;
  const u32 magnitude = fixed::magnitude_of(value);
  if (magnitude > fixed::kInfinity) return static_cast<Bits>(nan);
  // Halfway from the largest float16 to the next power of two, from where narrow() would wrap.
  if (Float::kLargest < 65520.0F && magnitude >= bits_as<u32>(65520.0F))
    return static_cast<Bits>(0x7C00 | (bits_as<u32>(value) >> 16 & 0x8000));
  return Float::narrow(value);
}

/// Whether sum_frames() takes frames of this layout.
bool can_sum_frames(const Layout& layout);
/// Queues one kernel on the current GPU.
void sum_frames(const FrameSum& sum, Stream stream);

}  // namespace widelane
