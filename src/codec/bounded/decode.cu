// A warp for each tile of panels; it is bound by instruction issue. Chunks of byte planes need a
// table for each warp, which would crowd the others out, so they have a kernel of their own.
#include "codec/bounded/decoder.hpp"
#include "codec/lossless/warp_decoder.cuh"

namespace widelane::warp {
namespace {

constexpr u32 kWarps = 8;
constexpr u32 kPlaneWarps = 4;

__device__ const bounded::DecodingTables kTables = bounded::make_decoding_tables();

// Calls use(job, i, rows) if this warp has a chunk of the wanted kind. One that cannot be found
// counts as having no planes.
template <class Use>
WL_DEVICE void with_own_chunk(const Jobs& jobs, bool planes, Use use) {
  const u32 task = blockIdx.x * (blockDim.x / kLanes) + warp_index();
  if (task >= jobs.chunks) return;
  const Job& job = jobs.owner_of(task);
  const u32 i = task - job.ahead;
  Chunk chunk{};
  if ((locate_chunk(job, i, chunk) && has_planes(chunk)) != planes) return;
  use(job, i, PanelRows(job.layout, job.tensor, job.first + i));
}

template <class Levels>
__global__ void __launch_bounds__(kWarps* kLanes, sizeof(typename Levels::Bits) < 4 ? 4 : 2)
    decode_panels(const __grid_constant__ Jobs jobs) {
  extern __shared__ Quad tables[];
  __shared__ Quad rings[kWarps][WordReader::kRingQuads];
  share_table(tables, &kTables, sizeof kTables);
  __syncthreads();
  with_own_chunk(jobs, false, [&](const Job& job, u32 i, const PanelRows& rows) {
    const PanelDecoder<Levels> decoder(job.layout.encoding, reinterpret_cast<const u32*>(tables));
    decode_or_fail(job, i, rows, decoder, rings[warp_index()]);
  });
}

__global__ void __launch_bounds__(kPlaneWarps* kLanes)
    decode_panel_planes(const __grid_constant__ Jobs jobs) {
  __shared__ PlaneDecoding rooms[kPlaneWarps];
  __shared__ Quad rings[kPlaneWarps][WordReader::kRingQuads];
  with_own_chunk(jobs, true, [&](const Job& job, u32 i, const PanelRows& rows) {
    decode_or_fail(job, i, rows, PlaneDecoder{rooms + warp_index()}, rings[warp_index()]);
  });
}

}  // namespace
}  // namespace widelane::warp

namespace widelane {

void launch_panels_decode(const Jobs& jobs, cudaStream_t stream) {
  using namespace warp;
  const Layout& layout = jobs.first.layout;
  with_levels(layout.number_bytes, layout.encoding, [&]<class Levels>() {
    constexpr u32 kBytes = sizeof(bounded::DecodingTables);
    cudaFuncSetAttribute(decode_panels<Levels>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                         kBytes);
    decode_panels<Levels><<<ceil_div(jobs.chunks, kWarps), kWarps * kLanes, kBytes, stream>>>(jobs);
  });
  decode_panel_planes<<<ceil_div(jobs.chunks, kPlaneWarps), kPlaneWarps * kLanes, 0, stream>>>(
      jobs);
}

}  // namespace widelane
