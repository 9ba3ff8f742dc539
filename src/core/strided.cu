// One thread a unit, in dense order: the dense side is always coalesced, and the strided side is
// when its innermost axis is contiguous. Bound by memory then, and by sector traffic in a
// transpose.
#include "core/gpu.hpp"
#include "core/strided.hpp"

namespace widelane {
namespace {

constexpr u32 kThreads = 256;
constexpr u64 kMaxBlocks = 1 << 16;

template <class Unit>
__global__ void copy_strided(const __grid_constant__ StridedCopy copy) {
  const u64 step = u64{gridDim.x} * kThreads;
  for (u64 index = u64{blockIdx.x} * kThreads + threadIdx.x; index < copy.units; index += step) {
    copy.copy_unit<Unit>(index, copy.offset_of(index));
  }
}

}  // namespace

void launch_strided_copy(const StridedCopy& copy, Stream stream) {
  const auto blocks = static_cast<u32>(lesser(ceil_div<u64>(copy.units, kThreads), kMaxBlocks));
  with_unit(copy.unit, [&](auto unit) {
    copy_strided<decltype(unit)>
        <<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream.handle)>>>(copy);
  });
  gpu::check_launch();
}

}  // namespace widelane
