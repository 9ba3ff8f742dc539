// The small kernels around the copies of gpu_carrier.cpp. None of them waits for anything.
#include "collectives/failure.cuh"
#include "collectives/kernels.hpp"
#include "collectives/units.cuh"
#include "core/launch.cuh"

namespace widelane::collectives {
namespace {

constexpr u32 kThreads = 256;

WL_DEVICE u64 thread_in_grid() { return u64{blockIdx.x} * kThreads + threadIdx.x; }

// One thread for each 16 bytes. It is bound by memory.
template <class Element>
__global__ void __launch_bounds__(kThreads)
    combine(const __grid_constant__ Combination all, bool is_aligned) {
  constexpr u32 kSize = sizeof(typename Element::Bits);
  const u64 first = thread_in_grid() * sizeof(Quad);
  if (is_aligned && first + sizeof(Quad) <= all.bytes)
    return combine_at<Element, sizeof(Quad) / kSize>(all, first);
#pragma unroll 1
  for (u64 at = first; at < lesser(first + sizeof(Quad), all.bytes); at += kSize)
    combine_at<Element, 1>(all, at);
}

WL_DEVICE void write_own_word(const Writes& writes) {
  if (threadIdx.x < writes.count)
    *static_cast<volatile u32*>(writes.words[threadIdx.x]) = writes.values[threadIdx.x];
}

// One row of blocks for each frame. Usually there is nothing to copy.
__global__ void __launch_bounds__(kThreads)
    write_excess(const __grid_constant__ Excess excess, const __grid_constant__ Writes writes) {
  if (blockIdx.x == 0 && blockIdx.y == 0) write_own_word(writes);
  const Excess::Frame& frame = excess.frames[blockIdx.y];
  const u64 length = greater<std::int64_t>(*frame.length, 0);
  for (u64 at = frame.copied + thread_in_grid() * sizeof(Quad); at < length;
       at += gridDim.x * kThreads * sizeof(Quad)) {
    store(frame.to + at, load<Quad>(frame.from + at));
  }
  if (blockIdx.y != 0 || thread_in_grid() != 0) return;
  float share = 0;
  for (u32 i = 0; i < excess.count; ++i) {
    share = fmaxf(share, static_cast<float>(*excess.frames[i].length) /
                             static_cast<float>(excess.frames[i].tensor_bytes));
  }
  // Too short a copy costs more than too long a one, as kernels then cross the link. So the
  // prediction rises at once and falls slowly.
  share = fmaxf(share, 0.875F * *excess.share + 0.125F * share);
  *excess.share = *excess.shown_share = share;
}

__global__ void write_words(const __grid_constant__ Writes writes) { write_own_word(writes); }

// One block, since reads of the same word of host memory take turns, at a microsecond each.
__global__ void __launch_bounds__(kThreads)
    give_verdict(const __grid_constant__ Verdict verdict, const __grid_constant__ Writes writes) {
  write_own_word(writes);
  Control& control = *verdict.control;
  // Two warps read the two words, so that both reads cross the link at once.
  const bool is_damaged =
      threadIdx.x == 32 && peek(control.ranks[verdict.rank].status) != Status::kOk;
  if (is_damaged) report(control, Cause::kDamage, verdict.rank, verdict.rank);
  if (__syncthreads_or(is_damaged || (threadIdx.x == 0 && peek(control.failure.code) != 0)) == 0)
    return;
  const Quad nan = nan_quad(verdict.nan, verdict.number_bytes);
  for (u32 i = 0; i < verdict.count; ++i) {
    for (u64 at = threadIdx.x * sizeof(Quad); at < verdict.bytes; at += kThreads * sizeof(Quad))
      write_unit(verdict.outputs[i], at, verdict.bytes, nan);
  }
}

}  // namespace

void launch_combination(const Combination& all, Stream stream) {
  auto addresses = reinterpret_cast<std::uintptr_t>(all.out);
  for (u32 i = 0; i < all.count; ++i) addresses |= reinterpret_cast<std::uintptr_t>(all.terms[i]);
  const auto blocks = static_cast<u32>(ceil_div<u64>(all.bytes, kThreads * sizeof(Quad)));
  with_element(all.dtype, [&]<class Element>(Element) {
    gpu::launch(combine<Element>, {blocks, kThreads}, stream, all, addresses % sizeof(Quad) == 0);
  });
  gpu::check_launch();
}

void launch_excess(const Excess& excess, const Writes& writes, Stream stream) {
  gpu::launch(write_excess, {{8, excess.count}, kThreads}, stream, excess, writes);
  gpu::check_launch();
}

void launch_writes(const Writes& writes, Stream stream) {
  gpu::launch(write_words, {1, writes.count}, stream, writes);
  gpu::check_launch();
}

void launch_verdict(const Verdict& verdict, const Writes& writes, Stream stream) {
  gpu::launch(give_verdict, {1, kThreads}, stream, verdict, writes);
  gpu::check_launch();
}

}  // namespace widelane::collectives
