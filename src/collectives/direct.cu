// The path of least latency. One kernel writes this rank's tensor to its DirectBox in host memory,
// waits for the others', and reads those. Blocks are independent, and each waits only for the same
// block of the other ranks. Both kernels are bound by round trips over the link.
//
// `exchange_lines` puts a flag beside every four bytes of data, in one 8-byte word that crosses
// whole. So a read that finds the flag has the data too, and a call takes one write and one read.
// `exchange_blocks` sends half as many bytes, but needs a fence, and then a read of the flag before
// that of the data.
#include "collectives/failure.cuh"
#include "collectives/kernels.hpp"
#include "collectives/units.cuh"
#include "core/launch.cuh"

namespace widelane::collectives {
namespace {

constexpr u32 kBlockThreads = 512;

/// In place of a float type: the tensors are gathered, and not summed.
struct Gathered {};

WL_DEVICE Quad peek_quad(const Quad* from) {
  Quad quad;
  asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(quad.x), "=r"(quad.y), "=r"(quad.z), "=r"(quad.w)
               : "l"(from)
               : "memory");
  return quad;
}

WL_DEVICE void post_quad(Quad* to, const Quad& quad) {
  asm volatile("st.volatile.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(quad.x),
               "r"(quad.y), "r"(quad.z), "r"(quad.w)
               : "memory");
}

/// Writes the results for one unit of every rank's tensor.
template <class Float, class Unit>
WL_DEVICE void write_results(const DirectCall& call, u32 at, const Unit (&units)[kMaxRanks]) {
  if constexpr (std::is_same_v<Float, Gathered>) {
    WL_UNROLL
    for (u32 rank = 0; rank < kMaxRanks; ++rank) {
      if (rank < call.ranks) write_unit(call.outputs[rank], at, call.bytes, units[rank]);
    }
  } else {
    constexpr u32 kCount = sizeof(Unit) / sizeof(typename Float::Bits);
    struct Numbers {
      typename Float::Bits bits[kCount];
    };
    auto numbers = bits_as<Numbers>(units[0]);
    WL_UNROLL
    for (u32 i = 0; i < kCount; ++i) {
      float total = Float::widen(numbers.bits[i]);
      WL_UNROLL
      for (u32 rank = 1; rank < kMaxRanks; ++rank) {
        if (rank < call.ranks) total += Float::widen(bits_as<Numbers>(units[rank]).bits[i]);
      }
      if (call.divisor != 1) total /= call.divisor;
      numbers.bits[i] = round_result<Float>(total, call.nan);
    }
    write_unit(call.outputs[0], at, call.bytes, bits_as<Unit>(numbers));
  }
}

/// Writes NaN where write_results() would have written, and keeps later calls from sending.
template <class Unit>
__device__ __noinline__ void write_failure(const DirectCall& call, u32 at) {
  call.state->has_failed = 1;
  const Quad nan = nan_quad(call.nan, call.number_bytes);
  for (u32 rank = 0; rank < call.ranks && call.outputs[rank] != nullptr; ++rank)
    write_unit(call.outputs[rank], at, call.bytes, load_bytes<Unit>(&nan));
}

/// What a read of another rank's flag says of its call.
struct Stamp {
  u32 number;
  Signature signature;
};

/// Polls `read` until it gives the stamp of call `number`. Returns false if the communicator has
/// failed, which it does itself at the deadline.
template <class Read>
WL_DEVICE bool await(const DirectCall& call, u32 peer, u32 number, Read read) {
  // Reads of the same word of host memory take turns, at a microsecond each. So the words that all
  // threads check are read only seldom, or they would delay the end of a short wait.
  constexpr u64 kNanosecondsBetweenChecks = 10'000'000;
  const u64 start = gpu::nanoseconds();
  for (u64 checked = start;;) {
    const u64 time = gpu::nanoseconds();
    const bool checks = time - checked > kNanosecondsBetweenChecks;
    if (checks) checked = time;
    // These come before the poll, since a rank may post and then end.
    if (checks && peek(call.control->failure.code) != 0) return false;
    const bool has_ended = checks && peek(call.control->ranks[peer].has_ended) != 0;
    const bool is_late = checks && time - start > call.timeout_nanoseconds;
    const Stamp stamp = read();
    if (stamp.number == number && stamp.signature == call.signature) return true;
    if (stamp.number != number && !has_ended && !is_late) continue;
    const Cause silence = has_ended ? Cause::kEnded : Cause::kSilent;
    const Cause cause = stamp.number == number ? Cause::kOtherCall : silence;
    report(*call.control, cause, call.rank, peer, call.signature, stamp.signature);
    return false;
  }
}

template <class Float>
__global__ void __launch_bounds__(DirectBox::kLinesInBlock)
    exchange_lines(const __grid_constant__ DirectCall call) {
  u32& calls = call.state->calls[0][blockIdx.x];
  const u32 number = calls + 1;
  const u32 at = (blockIdx.x * DirectBox::kLinesInBlock + threadIdx.x) * sizeof(u64);
  const auto own = read_unit<u64>(call.input, at, call.bytes);
  const auto line_of = [&](u32 rank) {
    return &call.boxes[rank].lines[number % 2][blockIdx.x][threadIdx.x];
  };
  // The two words of a line may arrive apart, so each flag has the call's number. Sixteen bits of
  // it are plenty, as every second call rewrites every line. Between them they hold the signature.
  const u32 low_flag = call.signature << 16 | number % 0x10000;
  const u32 high_flag = (call.signature & 0xFFFF0000) | number % 0x10000;
  bool is_sound = call.state->has_failed == 0;
  if (is_sound)
    post_quad(line_of(call.rank),
              {static_cast<u32>(own), low_flag, static_cast<u32>(own >> 32), high_flag});
  // This read is in flight beside those of the lines, and is not needed until the end.
  const u32 failure = blockIdx.x + threadIdx.x == 0 ? peek(call.control->failure.code) : 0;
  Quad lines[kMaxRanks];
  WL_UNROLL
  for (u32 rank = 0; rank < kMaxRanks; ++rank) {
    if (rank < call.ranks && rank != call.rank) lines[rank] = peek_quad(line_of(rank));
  }
  u64 units[kMaxRanks];
  WL_UNROLL
  for (u32 rank = 0; rank < kMaxRanks; ++rank) {
    units[rank] = own;
    if (rank >= call.ranks || rank == call.rank) continue;
    Quad& line = lines[rank];
    if (is_sound && (line.y != low_flag || line.w != high_flag)) {
      is_sound = await(call, rank, number, [&] {
        line = peek_quad(line_of(rank));
        const bool is_current =
            line.y % 0x10000 == number % 0x10000 && line.w % 0x10000 == number % 0x10000;
        return Stamp{is_current ? number : number - 1, line.y >> 16 | (line.w & 0xFFFF0000)};
      });
    }
    units[rank] = line.x | u64{line.z} << 32;
  }
  if (__syncthreads_and(is_sound && failure == 0) == 0) return write_failure<u64>(call, at);
  if (threadIdx.x == 0) calls = number;
  write_results<Float>(call, at, units);
}

template <class Float>
__global__ void __launch_bounds__(kBlockThreads)
    exchange_blocks(const __grid_constant__ DirectCall call, u32 quads_in_block) {
  u32& calls = call.state->calls[1][blockIdx.x];
  const u32 number = calls + 1;
  const auto offset_of = [&](u32 i) -> u32 {
    return (blockIdx.x * quads_in_block + i) * sizeof(Quad);
  };
  const auto quads_of = [&](u32 rank) { return call.boxes[rank].quads[number % 2][blockIdx.x]; };
  const auto flag_of = [&](u32 rank) {
    return &call.boxes[rank].flags[number % 2][blockIdx.x].value;
  };
  bool is_sound = call.state->has_failed == 0;
  for (u32 i = threadIdx.x; is_sound && i < quads_in_block; i += kBlockThreads)
    post_quad(quads_of(call.rank) + i, read_unit<Quad>(call.input, offset_of(i), call.bytes));
  is_sound = __syncthreads_and(is_sound) != 0;

  // One warp for each rank. This rank's releases the data, and the others' acquire theirs.
  const u32 rank = threadIdx.x / 32;
  if (is_sound && threadIdx.x % 32 == 0 && rank == call.rank) {
    asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(flag_of(rank)),
                 "l"(bits_as<u64>(Stamp{number, call.signature}))
                 : "memory");
  } else if (is_sound && threadIdx.x % 32 == 0 && rank < call.ranks) {
    is_sound = await(call, rank, number, [&] {
      u64 flag = 0;
      asm volatile("ld.acquire.sys.global.u64 %0, [%1];"
                   : "=l"(flag)
                   : "l"(flag_of(rank))
                   : "memory");
      return bits_as<Stamp>(flag);
    });
  } else if (blockIdx.x == 0 && threadIdx.x == kMaxRanks * 32) {
    is_sound = is_sound && peek(call.control->failure.code) == 0;
  }
  is_sound = __syncthreads_and(is_sound) != 0;
  if (threadIdx.x == 0) calls = number;

  for (u32 i = threadIdx.x; i < quads_in_block; i += kBlockThreads) {
    if (!is_sound) {
      write_failure<Quad>(call, offset_of(i));
      continue;
    }
    const auto own = read_unit<Quad>(call.input, offset_of(i), call.bytes);
    Quad units[kMaxRanks];
    WL_UNROLL
    for (u32 from = 0; from < kMaxRanks; ++from)
      units[from] = from < call.ranks && from != call.rank ? peek_quad(quads_of(from) + i) : own;
    write_results<Float>(call, offset_of(i), units);
  }
}

template <class Use>
void with_summand(Number number, Use use) {
  if (number == Number::kOpaque) return use(Gathered{});
  fixed::with_float(number, use);
}

}  // namespace

void launch_direct(const DirectCall& call, Stream stream) {
  with_summand(call.number, [&]<class Float>(Float) {
    if (call.bytes <= DirectBox::kMostBytesInLines) {
      const u32 blocks = ceil_div<u32>(call.bytes, DirectBox::kLinesInBlock * sizeof(u64));
      gpu::launch(exchange_lines<Float>, {blocks, DirectBox::kLinesInBlock}, stream, call);
    } else {
      const u32 quads = ceil_div<u32>(call.bytes, sizeof(Quad));
      const u32 blocks = lesser(ceil_div(quads, kBlockThreads), +DirectBox::kBlocks);
      gpu::launch(exchange_blocks<Float>, {blocks, kBlockThreads}, stream, call,
                  ceil_div(quads, blocks));
    }
  });
  gpu::check_launch();
}

}  // namespace widelane::collectives
