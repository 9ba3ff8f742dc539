// A decoupled look-back (a single-pass prefix sum), by which the blocks that encode a job's chunks
// in parallel learn where in the frame each chunk goes.
//
// A block posts its chunk's length as soon as it knows it. It then looks back over a window of
// 2 * blockDim.x - 1 chunks: its offset is the sum of their lengths, plus the end offset that the
// chunk before the window has posted.
//
// The scratch may hold anything, and clearing it would take a second launch. So every posted value
// is tagged with the launch's epoch, and counts only if the tag matches.
//
// GPUs start blocks in order, so the blocks that one waits for are already running. CUDA does not
// promise that, so the wait has a deadline, after which the job fails instead of hanging.
#pragma once

#include <atomic>
#include <chrono>

#include "codec/launch.cuh"

namespace widelane {

/// An 86-bit tag that no other launch has. The low kValueBits of each word are zero, and carry half
/// of a posted value. Since both words are tagged, a reader notices if it has only one of them.
struct Epoch {
  static constexpr u32 kValueBits = 21;
  u64 words[2];

  static Epoch fresh() {
    static std::atomic<u64> count =
        scramble(std::chrono::system_clock::now().time_since_epoch().count());
    const u64 mixed = scramble(count++);
    return {{mixed << kValueBits, (mixed >> kValueBits | 1) << kValueBits}};
  }
};

/// The job's scratch holds one 16-byte slot for each chunk's length, then one for each chunk's end
/// offset, and then one flag that says that the job has been abandoned.
class DecoupledLookback {
 public:
  /// Offsets from here up mean that a wait has failed. No frame is this long.
  static constexpr u64 kNoOffset = u64{1} << 48;

  WL_DEVICE DecoupledLookback(const Job& job, Epoch epoch)
      : job_(job),
        lengths_(reinterpret_cast<Quad*>(job.scratch)),
        ends_(lengths_ + job.count),
        epoch_(epoch) {
    __builtin_assume(__isGlobal(lengths_));
  }

  /// Removes what earlier launches posted for chunk `i`. No epoch is zero.
  WL_DEVICE void clear(u32 i) const {
    lengths_[i] = ends_[i] = {};
    if (i == 0) *abandoned() = {};
  }
  WL_DEVICE void announce(u32 i, u32 length) const { post(lengths_ + i, length); }

  /// Returns the offset of chunk `i`, or at least kNoOffset if the deadline has passed or the job
  /// has been abandoned. All the block's threads call it and get the same result. It is a barrier.
  [[nodiscard]] WL_DEVICE u64 find(u32 i, u32 length) const {
    const u32 window = 2 * blockDim.x - 1;
    const auto slot = [&](u32 back) -> const Quad* {
      return back >= i ? nullptr : (back < window ? lengths_ : ends_) + (i - 1 - back);
    };
    const Quad* const near = slot(threadIdx.x);
    const Quad* const far = slot(threadIdx.x + blockDim.x);
    u64 values[2];
    // `&` does not short-circuit, so both loads are in flight before either is tested.
    for (u32 polls = 1; !(read(near, values[0]) & read(far, values[1])); ++polls) {
      if (polls % kPollsPerCheck == 0 && (polls == kMostPolls || is_abandoned())) {
        values[0] = kNoOffset;
        values[1] = 0;
        break;
      }
      __nanosleep(64);
    }
    const u64 sum = sum_over_block(values[0] + values[1]);
    if (threadIdx.x == 0 && sum < kNoOffset) post(ends_ + i, sum + length);
    return sum;
  }

  /// Called by one thread of a block that found no offset, in place of publish_chunk(). It gives
  /// the chunk an index entry that no decoder accepts, and makes the blocks that still wait give
  /// up.
  WL_DEVICE void abandon(u32 i) const {
    store(job_.entry(i), IndexEntry{~u64{0}, 0});
    post(abandoned(), 0);
    __threadfence();
    report_failure();
  }

  /// Called by the thread that has just published chunk `i`. The last chunk has written Job::end,
  /// and may have overwritten the -1 of a block that gave up. This and abandon() each store, fence,
  /// and then touch what the other stored, so either this sees the flag or the -1 lands later.
  ///
  /// The fence would wait for the link if the chunks go to the host. Such a job has a status, which
  /// nothing overwrites.
  WL_DEVICE void confirm_end(u32 i) const {
    if (i == 0 || i + 1 != job_.count || job_.end == nullptr || job_.status != nullptr) return;
    __threadfence();
    if (is_abandoned()) report_failure();
  }

 private:
  static constexpr u64 kHalfMask = (u64{1} << Epoch::kValueBits) - 1;
  /// The deadline counts polls and not time, which would also pass while the kernel is pre-empted.
  /// A poll is a trip to L2 and a sleep, some hundreds of nanoseconds, so this is a few seconds.
  static constexpr u32 kMostPolls = 1 << 23;
  /// The flag is read only this seldom, so the usual short wait never reads it.
  static constexpr u32 kPollsPerCheck = 256;
  static_assert(kMostPolls % kPollsPerCheck == 0);

  [[nodiscard]] WL_DEVICE Quad* abandoned() const { return ends_ + job_.count; }
  [[nodiscard]] WL_DEVICE bool is_abandoned() const {
    u64 unused = 0;
    return read(abandoned(), unused);
  }
  WL_DEVICE void report_failure() const {
    if (job_.end != nullptr) *static_cast<volatile std::int64_t*>(job_.end) = -1;
    if (job_.status != nullptr) store(job_.status, Status::kBadIndex);
  }

  WL_DEVICE void post(Quad* slot, u64 bytes) const {
    const u64 quads = bytes / sizeof(Quad);
    asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"(slot),
                 "l"(epoch_.words[0] | (quads & kHalfMask)),
                 "l"(epoch_.words[1] | quads >> Epoch::kValueBits));
  }

  /// Returns whether the slot has been posted in this epoch. A null slot counts as a posted 0.
  WL_DEVICE bool read(const Quad* slot, u64& bytes) const {
    u64 low = epoch_.words[0];
    u64 high = epoch_.words[1];
    if (slot != nullptr)
      asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];" : "=l"(low), "=l"(high) : "l"(slot));
    low ^= epoch_.words[0];
    high ^= epoch_.words[1];
    bytes = (high << Epoch::kValueBits | low) * sizeof(Quad);
    return (low | high) <= kHalfMask;
  }

  const Job& job_;
  Quad* lengths_;
  Quad* ends_;
  Epoch epoch_;
};

}  // namespace widelane
