// Each thread copies one unit, in dense order. Accesses on the dense side are always coalesced, and
// on the strided side when its innermost axis is contiguous. The kernel is then bound by memory
// bandwidth; in a transpose it is bound by the traffic of partly used sectors.
#include "core/launch.cuh"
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
    gpu::launch(copy_strided<decltype(unit)>, {blocks, kThreads}, stream, copy);
  });
  gpu::check_launch();
}

}  // namespace widelane
