// Gathers or scatters the blocks of all pools in one launch. Each thread loads four units before it
// stores any, to hide their latency. Bound by memory bandwidth.
#include "core/launch.cuh"
#include "core/strided.hpp"
#include "link/block_copy.hpp"

namespace widelane {
namespace {

constexpr u32 kThreads = 256;
constexpr u32 kInFlight = 4;

template <class Unit>
__global__ void __launch_bounds__(kThreads) copy_blocks(const __grid_constant__ BlockCopy copy) {
  if (copy.status != nullptr && *copy.status != Status::kOk) {
    if (blockIdx.x == 0 && threadIdx.x == 0) *copy.report = *copy.status;
    return;
  }
  const u64 first = copy.window.first / sizeof(Unit);
  const u64 count = copy.window.last / sizeof(Unit) - first;
  Unit units[kInFlight];
  std::byte* targets[kInFlight] = {};
  WL_UNROLL
  for (u32 k = 0; k < kInFlight; ++k) {
    const u64 index = (u64{blockIdx.x} * kInFlight + k) * kThreads + threadIdx.x;
    const BlockCopy::Place place = copy.place_of(first + index);
    if (index >= count || !copy.takes(place)) continue;
    std::byte* here = copy.window.data + index * sizeof(Unit);
    std::byte* there = copy.address_of(place);
    units[k] = load<Unit>(copy.to_window ? there : here);
    targets[k] = copy.to_window ? here : there;
  }
  WL_UNROLL
  for (u32 k = 0; k < kInFlight; ++k) {
    if (targets[k] != nullptr) store(targets[k], units[k]);
  }
}

}  // namespace

void launch_block_copy(const BlockCopy& copy, Stream stream) {
  const u64 units = (copy.window.last - copy.window.first) / copy.unit;
  const auto blocks = static_cast<u32>(ceil_div<u64>(units, kThreads * kInFlight));
  with_unit(copy.unit, [&](auto unit) {
    gpu::launch(copy_blocks<decltype(unit)>, {blocks, kThreads}, stream, copy);
  });
  gpu::check_launch();
}

}  // namespace widelane
