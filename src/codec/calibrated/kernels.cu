// The kernels of `calibrated`, except for the matrix products, which take most of the time. The
// entropy coders use one warp for each chunk, and are bound by the latency of the serial rANS
// steps. So their warps are spread over all SMs, and leave space on each for other kernels. The
// rest are bound by memory.
#include <algorithm>
#include <cassert>

#include "codec/calibrated/arithmetic.hpp"
#include "codec/calibrated/coder.hpp"
#include "codec/calibrated/kernels.hpp"
#include "codec/launch.cuh"

namespace widelane::calibrated {
namespace {

using Half = fixed::Float16;
using warp::kLanes;

constexpr u32 kThreads = 128;
constexpr u32 kFeatureRun = 4;  // The number of features is always a multiple of this.
constexpr u32 kCoderWarps = 8;
constexpr u32 kRingBytes = warp::WordReader::kRingQuads * sizeof(Quad);
constexpr u32 kDecoderBytes = sizeof(Tables::slots) + kCoderWarps * kRingBytes;
static_assert(kDecoderBytes <= 99 << 10);

/// Sections as a kernel's argument. The grid has a layer for each, as large as the largest needs.
struct SectionSet {
  explicit SectionSet(Sections sections) : at{} {
    assert(sections.size() <= kMostSections);
    std::copy(sections.begin(), sections.end(), at);
  }

  [[nodiscard]] WL_DEVICE const Section& own() const { return at[blockIdx.z]; }
  /// The number of chunks in the sections before this block's.
  [[nodiscard]] WL_DEVICE u32 chunks_before() const {
    return own().first_chunk - at[0].first_chunk;
  }

  Section at[kMostSections];
};

// One thread for each run of RoPE pairs, token and plane. It computes its sines and cosines once,
// for all heads.
template <class Float, u32 kRun, Direction kDirection>
__global__ void __launch_bounds__(kThreads) rope(const __grid_constant__ SectionSet set) {
  const Section& section = set.own();
  const u32 runs = section.head_size / 2 / kRun;
  const u32 task = blockIdx.x * kThreads + threadIdx.x;
  if (task / runs >= section.tokens || blockIdx.y >= 2 * section.layers) return;
  const PairRun<Float, Half, kRun> run(section, task / runs, blockIdx.y, task % runs * kRun);
  if (kDirection == Direction::kEncode) {
    run.to_rows();
  } else {
    run.to_cache();
  }
}

__global__ void look_up_features(const __grid_constant__ SectionSet set, Direction direction) {
  const Section& section = set.own();
  const u32 runs = section.feature_slots(direction) / kFeatureRun;
  const u32 task = blockIdx.x * kThreads + threadIdx.x;
  const u32 token = task / runs;
  if (token >= section.tokens) return;
  const u32 at = task % runs * kFeatureRun;
  AlignedArray<u16, kFeatureRun> halves{};
  if (at < section.features) {
    const auto features = load<AlignedArray<std::int8_t, kFeatureRun>>(
        section.token_features + u64{section.ids[section.first_token + token]} * section.features +
        at);
    const float unit = kFeatureUnit * section.emphasis_of(token);
    WL_UNROLL
    for (u32 i = 0; i < kFeatureRun; ++i) halves.at[i] = Half::narrow(features.at[i] * unit);
  }
  store(section.features_for<u16>(direction, token) + at, halves);
}

/// Sums over the lanes that are a multiple of `apart` from this one.
WL_DEVICE float sum_over_lanes(float value, u32 apart = 1) {
  for (; apart < kLanes; apart *= 2) value += __shfl_xor_sync(~0U, value, apart);
  return value;
}

using Halves = AlignedArray<u16, kWideRun>;
using Floats = AlignedArray<float, kWideRun>;

/// A warp's lanes read consecutive runs of a row, so each lane meets only kWideRun of the sketch's
/// sums, which it shares with every fourth lane.
WL_DEVICE TokenSums sum_token(const Section& section, u32 token) {
  constexpr u32 kSketchRuns = kSketch / kWideRun;
  const u32 lane = warp::lane_index();
  const u16* row = section.coefficients<u16>(token);
  TokenSums sums;
  float kept[kWideRun] = {};
#pragma unroll 2
  for (u32 at = lane * kWideRun; at < section.rank; at += kLanes * kWideRun) {
    const auto halves = load<Halves>(row + at);
    const auto spreads = load<Floats>(section.spreads + at);
    const u32 signs = sketch_signs(at);
    WL_UNROLL
    for (u32 i = 0; i < kWideRun; ++i) {
      const float coefficient = Half::widen(halves.at[i]);
      sums.energy += energy_of(coefficient, spreads.at[i], section.step);
      if (at >= kSketch) kept[i] += (signs >> i & 1) != 0 ? -coefficient : coefficient;
    }
  }
  if (section.importance != nullptr) {
    const auto weigh = [&](const u16* halves, u32 count, const float* weights) {
      for (u32 k = lane; k < count; k += kLanes) {
        sums.importance += Half::widen(halves[k]) * weights[k];
      }
    };
    const float* weights = section.importance + 1;
    weigh(section.features_for<u16>(Direction::kEncode, token), section.features, weights);
    weigh(row, lesser(section.rank, kImportanceRank), weights + section.features);
  }
  if (section.rank < section.components) {
    const auto sketch = load<Halves>(row - kSketch + lane % kSketchRuns * kWideRun);
    WL_UNROLL
    for (u32 i = 0; i < kWideRun; ++i) {
      const float left = Half::widen(sketch.at[i]) - sum_over_lanes(kept[i], kSketchRuns);
      if (lane < kSketchRuns) sums.dropped += left * left;
    }
  }
  return {sum_over_lanes(sums.energy), sum_over_lanes(sums.importance),
          sum_over_lanes(sums.dropped)};
}

// One warp for each token. It reads the row twice: to measure it, and then to quantise it.
__global__ void __launch_bounds__(kThreads)
    quantise_tokens(const __grid_constant__ SectionSet set) {
  const Section& section = set.own();
  const u32 token = blockIdx.x * (kThreads / kLanes) + warp_index();
  if (token >= section.tokens) return;
  u16* row = section.coefficients<u16>(token);
  const float strong = Half::widen(row[warp::lane_index()]);
  const float spread = section.spreads[warp::lane_index()];
  const TokenPlan plan(section, token, sum_token(section, token), [&](float step) {
    return sum_over_lanes(rounding_error(strong, step_at(step, spread)));
  });
  if (warp::is_leader()) plan.record(section, token);
  __syncwarp();
#pragma unroll 2
  for (u32 at = warp::lane_index() * kWideRun; at < section.rank; at += kLanes * kWideRun) {
    auto halves = load<Halves>(row + at);
    const auto spreads = load<Floats>(section.spreads + at);
    WL_UNROLL
    for (u32 i = 0; i < kWideRun; ++i) {
      u16& half = halves.at[i];
      if (!plan.is_coded) half = 0;
      if (!section.by_video())
        half = quantise(Half::widen(half), step_at(plan.step, spreads.at[i]));
    }
    store(row + at, halves);
  }
}

WL_DEVICE std::byte* slot_of(const Section& section, u32 i) {
  return section.slots + u64{i} * section.slot_bytes();
}

WL_DEVICE u32 chunk_of_warp() { return warp_index() * gridDim.x + blockIdx.x; }

__global__ void __launch_bounds__(kCoderWarps* kLanes)
    encode_chunks(const __grid_constant__ SectionSet set, u32* lengths) {
  const Section& section = set.own();
  alignas(Quad) __shared__ Code codes[kProfileTables * kProfileSymbols];
  copy_to_shared(codes, section.tables->codes, sizeof codes);
  __syncthreads();
  const u32 i = chunk_of_warp();
  if (i >= section.chunks()) return;
  const u32 length = warp::encode_coefficients<u16>(section, i, codes, slot_of(section, i));
  if (warp::is_leader()) lengths[set.chunks_before() + i] = length;
}

__global__ void __launch_bounds__(kThreads)
    pack_chunks(const __grid_constant__ SectionSet set, const u32* lengths, Packed packed) {
  const Section& section = set.own();
  if (blockIdx.x >= section.chunks()) return;
  const u32 i = set.chunks_before() + blockIdx.x;
  u64 start = 0;
  for (u32 before = threadIdx.x; before < i; before += kThreads) start += lengths[before];
  start = sum_over_block(start);
  const u64 sum = copy_summing(packed.bytes + start, slot_of(section, blockIdx.x), lengths[i]);
  if (threadIdx.x != 0) return;
  packed.index[i] = {start + lengths[i],
                     seal_checksum(sum, lengths[i], packed.seed, section.first_chunk + blockIdx.x)};
}

__global__ void __launch_bounds__(kCoderWarps* kLanes)
    decode_chunks(const __grid_constant__ SectionSet set, Packed packed, Status* status) {
  const Section& section = set.own();
  extern __shared__ Quad shared[];
  Quad* slots = shared + kCoderWarps * warp::WordReader::kRingQuads;
  copy_to_shared(slots, section.tables->slots, sizeof(Tables::slots));
  __syncthreads();
  const u32 i = chunk_of_warp();
  if (i >= section.chunks()) return;
  const u32 lane = warp::lane_index();
  const u32 number = set.chunks_before() + i;
  const IndexEntry entry = packed.index[number];
  const u64 start = number == 0 ? packed.begin : packed.index[number - 1].end;
  const Chunk chunk{packed.bytes + (start - packed.begin), static_cast<u32>(entry.end - start), 0};

  u64 sum = 0;
#pragma unroll 4
  for (u32 place = lane; place < chunk.length / sizeof(Quad); place += kLanes) {
    sum += checksum_term(load<Quad>(chunk.bytes + place * sizeof(Quad)), place);
  }
  const bool intact = entry.checksum == seal_checksum(sum_over_warp(sum), chunk.length, packed.seed,
                                                      section.first_chunk + i);
  warp::WordReader words(shared + warp_index() * warp::WordReader::kRingQuads);
  const auto emit = [&](u16* to, int value, u32 spread, float step) {
    to[lane] = Half::narrow(static_cast<float>(value) * step_at(step, bits_as<float>(spread)));
  };
  if (__all_sync(~0U, intact) &&
      warp::decode_coefficients<u16>(section, i, chunk, reinterpret_cast<const u32*>(slots), words,
                                     emit)) {
    return;
  }
  *status = intact ? Status::kBadChunk : Status::kBadChecksum;
  const warp::CoefficientChunk parts(section, i);
  for (u32 token = parts.first; token < parts.first + parts.tokens; ++token) {
    for (u32 k = lane; k < section.rank; k += kLanes) {
      section.coefficients<u16>(token)[k] = Half::narrow(NAN);
    }
  }
}

template <class Bits>
__global__ void copy_exact(const __grid_constant__ Section section, const u32* tokens, Bits* rows,
                           Direction direction) {
  const u32 column = blockIdx.y * kThreads + threadIdx.x;
  if (column >= section.values()) return;
  Bits& cached = *reinterpret_cast<Bits*>(place_of(section, tokens[blockIdx.x], column));
  Bits& stored = rows[u64{blockIdx.x} * section.values() + column];
  if (direction == Direction::kEncode) {
    stored = cached;
  } else {
    cached = stored;
  }
}

template <class Measure>
u32 most_of(Sections sections, Measure measure) {
  u32 most = 0;
  for (const Section& section : sections) most = greater<u32>(most, measure(section));
  return most;
}

u32 most_tokens(Sections sections) {
  return most_of(sections, [](const Section& section) { return section.tokens; });
}
u32 most_chunks(Sections sections) {
  return most_of(sections, [](const Section& section) { return section.chunks(); });
}

dim3 coder_grid(Sections sections) {
  const u32 chunks = most_chunks(sections);
  const u32 share = ceil_div<u32>(gpu::multiprocessors(), sections.size());
  return dim3(greater(ceil_div(chunks, kCoderWarps), lesser(chunks, share)), 1, sections.size());
}

template <class Float, Direction kDirection>
auto rope_kernel_for(const Section& section) {
  return section.run == 1 ? rope<Float, 1, kDirection> : rope<Float, kWideRun, kDirection>;
}

}  // namespace

void queue_rope(Sections sections, Direction direction, Stream stream) {
  const u32 tasks =
      most_of(sections, [](const Section& s) { return s.tokens * (s.head_size / 2 / s.run); });
  const u32 planes = most_of(sections, [](const Section& s) { return 2 * s.layers; });
  fixed::with_float(sections[0].number, [&]<class Float>(Float) {
    const auto kernel = direction == Direction::kEncode
                            ? rope_kernel_for<Float, Direction::kEncode>(sections[0])
                            : rope_kernel_for<Float, Direction::kDecode>(sections[0]);
    gpu::launch(kernel, {dim3(ceil_div(tasks, kThreads), planes, sections.size()), kThreads},
                stream, SectionSet(sections));
  });
  gpu::check_launch();
}

void queue_features(Sections sections, Direction direction, Stream stream) {
  const u32 tasks = most_tokens(sections) * (sections[0].feature_slots(direction) / kFeatureRun);
  if (tasks == 0) return;
  gpu::launch(look_up_features, {dim3(ceil_div(tasks, kThreads), 1, sections.size()), kThreads},
              stream, SectionSet(sections), direction);
  gpu::check_launch();
}

void queue_quantising(Sections sections, Stream stream) {
  const dim3 grid(ceil_div(most_tokens(sections), kThreads / kLanes), 1, sections.size());
  gpu::launch(quantise_tokens, {grid, kThreads}, stream, SectionSet(sections));
  gpu::check_launch();
}

void queue_encoding(Sections sections, u32* lengths, Stream stream) {
  gpu::launch(encode_chunks, {coder_grid(sections), kCoderWarps * kLanes}, stream,
              SectionSet(sections), lengths);
  gpu::check_launch();
}

void queue_packing(Sections sections, const u32* lengths, const Packed& packed, Stream stream) {
  gpu::launch(pack_chunks, {dim3(most_chunks(sections), 1, sections.size()), kThreads}, stream,
              SectionSet(sections), lengths, packed);
  gpu::check_launch();
}

void queue_decoding(Sections sections, const Packed& packed, Status* status, Stream stream) {
  cudaFuncSetAttribute(decode_chunks, cudaFuncAttributeMaxDynamicSharedMemorySize, kDecoderBytes);
  gpu::launch(decode_chunks, {coder_grid(sections), kCoderWarps * kLanes, kDecoderBytes}, stream,
              SectionSet(sections), packed, status);
  gpu::check_launch();
}

void queue_exact(const Section& section, const u32* tokens, u32 count, std::byte* rows,
                 Direction direction, Stream stream) {
  if (count == 0) return;
  fixed::with_float(section.number, [&]<class Float>(Float) {
    gpu::launch(copy_exact<typename Float::Bits>,
                {dim3(count, ceil_div(section.values(), kThreads)), kThreads}, stream, section,
                tokens, reinterpret_cast<typename Float::Bits*>(rows), direction);
  });
  gpu::check_launch();
}

}  // namespace widelane::calibrated
