// Gathers or scatters the blocks of all pools in one launch. Each thread loads four units before it
// stores any, to hide their latency. Bound by memory bandwidth.
#include "core/launch.cuh"
#include "core/strided.hpp"
#include "link/block_copy.hpp"

namespace widelane {
namespace {

constexpr u32 kThreads = 256;
constexpr u32 kInFlight = 4;

/// A unit of the window, as a pool has it.
template <class Unit, bool kWidens>
struct PoolUnit {
  static __device__ Unit read(const std::byte* from, Float8) { return load<Unit>(from); }
  static __device__ void write(std::byte* to, Unit unit, Float8) { store(to, unit); }
};

template <class Unit>
struct PoolUnit<Unit, true> {
  static constexpr u32 kValues = sizeof(Unit) / 2;
  struct alignas(kValues) Narrow {
    u8 values[kValues];
  };
  struct alignas(Unit) Wide {
    u16 values[kValues];
  };

  static __device__ Unit read(const std::byte* from, Float8 type) {
    const auto narrow = load<Narrow>(from);
    Wide wide;
    WL_UNROLL
    for (u32 i = 0; i < kValues; ++i) wide.values[i] = type.widen(narrow.values[i]);
    return bits_as<Unit>(wide);
  }
  static __device__ void write(std::byte* to, Unit unit, Float8 type) {
    const auto wide = bits_as<Wide>(unit);
    Narrow narrow;
    WL_UNROLL
    for (u32 i = 0; i < kValues; ++i) narrow.values[i] = type.narrow(wide.values[i]);
    store(to, narrow);
  }
};

template <class Unit, bool kWidens>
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
    if (there == nullptr) continue;
    units[k] =
        copy.to_window ? PoolUnit<Unit, kWidens>::read(there, copy.widened) : load<Unit>(here);
    targets[k] = copy.to_window ? here : there;
  }
  WL_UNROLL
  for (u32 k = 0; k < kInFlight; ++k) {
    if (targets[k] == nullptr) continue;
    if (copy.to_window) {
      store(targets[k], units[k]);
    } else {
      PoolUnit<Unit, kWidens>::write(targets[k], units[k], copy.widened);
    }
  }
}

}  // namespace

void launch_block_copy(const BlockCopy& copy, Stream stream) {
  const u64 units = (copy.window.last - copy.window.first) / copy.unit;
  const auto blocks = static_cast<u32>(ceil_div<u64>(units, kThreads * kInFlight));
  with_unit(copy.unit, [&]<class Unit>(Unit) {
    if constexpr (sizeof(Unit) > 1) {
      if (copy.widened.fraction_bits != 0)
        return gpu::launch(copy_blocks<Unit, true>, {blocks, kThreads}, stream, copy);
    }
    gpu::launch(copy_blocks<Unit, false>, {blocks, kThreads}, stream, copy);
  });
  gpu::check_launch();
}

}  // namespace widelane
