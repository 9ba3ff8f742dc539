#include "codec/chunk_coders.hpp"

#include <algorithm>

#include "codec/cpu_kernels.hpp"
#include "codec/lossless/scratch.hpp"
#include "codec/sum.hpp"

namespace widelane {
namespace {

u64 no_scratch(const Layout& /*layout*/, u32 /*count*/) { return 0; }
u32 one_variant(const Layout& /*layout*/) { return 0; }

// A raw chunk that already lies in the tensor is not written, as that memory may be read-only.
void copy_unless_in_place(std::byte* to, const std::byte* from, u32 length) {
  if (to != from) std::copy_n(from, length, to);
}

u32 encode_raw(const Job& job, u32 i, std::byte* chunk) {
  const u32 length = spaced_chunk(job, i).length;
  copy_unless_in_place(chunk, job.raw_bytes(i), length);
  return length;
}

bool decode_raw(const Job& job, u32 i, const Chunk& chunk) {
  copy_unless_in_place(job.raw_bytes(i), chunk.bytes, chunk.length);
  return true;
}

// These two call one of the CpuKernels, as compiled for this machine's instruction set.
template <CpuKernels::Encode CpuKernels::* kKernel>
u32 encode_with(const Job& job, u32 i, std::byte* chunk) {
  return (cpu_kernels().*kKernel)(job, i, chunk);
}

template <CpuKernels::Decode CpuKernels::* kKernel>
bool decode_with(const Job& job, u32 i, const Chunk& chunk) {
  return (cpu_kernels().*kKernel)(job, i, chunk);
}

constexpr ChunkCoder kRaw{
    .scratch_bytes = no_scratch,
    .kernel_variant = one_variant,
    .launch_encode = launch_raw_encode,
    .launch_decode = launch_raw_decode,
    .encode_on_cpu = encode_raw,
    .decode_on_cpu = decode_raw,
};

constexpr ChunkCoder kFixed{
    .scratch_bytes = no_scratch,
    // The float type picks the kernel, and the bits set the size of its table in shared memory.
    .kernel_variant =
        [](const Layout& layout) { return layout.bits << 8 | static_cast<u32>(layout.number); },
    .launch_encode = launch_fixed_encode,
    .launch_decode = launch_fixed_decode,
    .encode_on_cpu = encode_with<&CpuKernels::encode_fixed>,
    .decode_on_cpu = decode_with<&CpuKernels::decode_fixed>,
    .launch_sum = launch_fixed_sum,
};

constexpr ChunkCoder kFloats{
    .scratch_bytes = lossless::lookback_bytes,
    .kernel_variant = [](const Layout& layout) { return static_cast<u32>(layout.number); },
    .launch_encode = launch_floats_encode,
    .launch_decode = launch_floats_decode,
    .encode_on_cpu = encode_with<&CpuKernels::encode_floats>,
    .decode_on_cpu = decode_with<&CpuKernels::decode_floats>,
    .launch_sum = launch_floats_sum,
};

constexpr ChunkCoder kFloat8{
    .scratch_bytes = lossless::lookback_bytes,
    .kernel_variant = one_variant,
    .launch_encode = launch_float8_encode,
    .launch_decode = launch_float8_decode,
    .encode_on_cpu = encode_with<&CpuKernels::encode_float8>,
    .decode_on_cpu = decode_with<&CpuKernels::decode_float8>,
};

constexpr ChunkCoder kPlanes{
    .scratch_bytes = lossless::Scratch::bytes,
    .kernel_variant = one_variant,
    .launch_encode = launch_planes_encode,
    .launch_decode = launch_planes_decode,
    .encode_on_cpu = encode_with<&CpuKernels::encode_planes>,
    .decode_on_cpu = decode_with<&CpuKernels::decode_planes>,
};

constexpr ChunkCoder kPanels{
    .scratch_bytes = lossless::Scratch::bytes,
    .kernel_variant = [](const Layout& layout) { return layout.is_picture() ? 1U : 0U; },
    .launch_encode = launch_panels_encode,
    .launch_decode = launch_panels_decode,
    .encode_on_cpu = encode_with<&CpuKernels::encode_panels>,
    .decode_on_cpu = decode_with<&CpuKernels::decode_panels>,
};

}  // namespace

const ChunkCoder& chunk_coder_of(const Layout& layout) {
  switch (layout.coder) {
    case Coder::kRaw:
      return kRaw;
    case Coder::kFixed:
      return kFixed;
    case Coder::kFloats:
      return kFloats;
    case Coder::kFloat8:
      return kFloat8;
    case Coder::kPlanes:
      return kPlanes;
    case Coder::kPanels:
      return kPanels;
    case Coder::kClips:
      break;
  }
  throw Error("video is driven from the host, and cannot run as a job");
}

u64 scratch_bytes(const Layout& layout, u32 count) {
  if (layout.coder == Coder::kClips) return 0;
  return chunk_coder_of(layout).scratch_bytes(layout, count);
}

bool can_sum_frames(const Layout& layout) {
  return chunk_coder_of(layout).launch_sum != nullptr && layout.number_bytes <= sizeof(float);
}

void sum_frames(const FrameSum& sum, Stream stream) {
  chunk_coder_of(sum.layout).launch_sum(sum, stream);
}

}  // namespace widelane
