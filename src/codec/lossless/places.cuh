// How blocks that code a frame's chunks side by side learn where each one goes, in one pass.
//
// A block announces its chunk's length, and adds those of some hundred chunks before it to the end
// of the one before them. Blocks start in order, so the ones that it waits for are running. The
// scratch may hold anything, and clearing it would take a second launch, so a figure counts only if
// it bears this launch's stamp.
#pragma once

#include <atomic>
#include <chrono>

#include "codec/launch.cuh"

namespace widelane {

/// 86 bits that no other launch has. Each word leaves room for half of a figure.
struct Stamp {
  static constexpr u32 kFigureBits = 21;
  u64 words[2];

  static Stamp fresh() {
    static std::atomic<u64> count =
        scramble(std::chrono::system_clock::now().time_since_epoch().count());
    const u64 mixed = scramble(count++);
    return {{mixed << kFigureBits, (mixed >> kFigureBits | 1) << kFigureBits}};
  }
};

class Places {
 public:
  WL_DEVICE Places(const Job& job, Stamp stamp)
      : lengths_(reinterpret_cast<Quad*>(job.scratch)), ends_(lengths_ + job.count), stamp_(stamp) {
    __builtin_assume(__isGlobal(lengths_));
  }

  WL_DEVICE void clear(u32 i) const { lengths_[i] = ends_[i] = {}; }
  WL_DEVICE void announce(u32 i, u32 length) const { post(lengths_ + i, length); }

  /// By the whole block, for which it is also a barrier. Returns the chunk's offset.
  [[nodiscard]] WL_DEVICE u64 find(u32 i, u32 length) const {
    const u32 reach = 2 * blockDim.x - 1;
    const auto slot = [&](u32 back) -> const Quad* {
      return back >= i ? nullptr : (back < reach ? lengths_ : ends_) + (i - 1 - back);
    };
    const Quad* const near = slot(threadIdx.x);
    const Quad* const far = slot(threadIdx.x + blockDim.x);
    u64 figures[2];
    // Both loads are under way before either is judged.
    while (!(read(near, figures[0]) & read(far, figures[1]))) __nanosleep(64);
    const u64 sum = sum_over_block(figures[0] + figures[1]);
    if (threadIdx.x == 0) post(ends_ + i, sum + length);
    return sum;
  }

 private:
  static constexpr u64 kHalf = (u64{1} << Stamp::kFigureBits) - 1;

  WL_DEVICE void post(Quad* slot, u64 bytes) const {
    const u64 quads = bytes / sizeof(Quad);
    asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"(slot),
                 "l"(stamp_.words[0] | (quads & kHalf)),
                 "l"(stamp_.words[1] | quads >> Stamp::kFigureBits));
  }

  WL_DEVICE bool read(const Quad* slot, u64& bytes) const {
    u64 low = stamp_.words[0];
    u64 high = stamp_.words[1];
    if (slot != nullptr)
      asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];" : "=l"(low), "=l"(high) : "l"(slot));
    low ^= stamp_.words[0];
    high ^= stamp_.words[1];
    bytes = (high << Stamp::kFigureBits | low) * sizeof(Quad);
    return (low | high) <= kHalf;
  }

  Quad* lengths_;
  Quad* ends_;
  Stamp stamp_;
};

}  // namespace widelane
