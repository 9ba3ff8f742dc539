// A paged cache beside a contiguous one, across the link: 8,192 tokens of Llama-3.1-8B's shape, in
// scattered blocks of 16 that are laid out as vLLM's. The values are a file's, tiled.
//
//   bench_pages FILE [DEPTH]
#include <algorithm>
#include <cstdio>
#include <numeric>
#include <random>

#include "core/units.hpp"
#include "kit/program.hpp"
#include "kit/rig.hpp"
#include "link/tuning.hpp"
#include "widelane/paged.hpp"

namespace widelane::bench {
namespace {

constexpr std::int64_t kLayers = 32, kHeads = 8, kTokens = 8192, kChannels = 128, kBlock = 16;
constexpr std::int64_t kBlocks = kTokens / kBlock;
constexpr Device kGpu = Device::cuda();

/// Each layer is [blocks, tokens, heads, keys and values, channels].
PagedKv pages_in(const Buffer& pool, DType dtype) {
  constexpr std::int64_t kToken = kHeads * 2 * kChannels;
  PagedKv kv{{}, Shape(kBlocks)};
  std::iota(kv.blocks.begin(), kv.blocks.end(), 0);
  std::ranges::shuffle(kv.blocks, std::mt19937(1));
  const auto half = [&](int layer, int side) {
    return TensorView{pool.data() + (layer * kTokens * kToken + side * kChannels) * size_of(dtype),
                      dtype,
                      {kBlocks, kHeads, kBlock, kChannels},
                      kGpu,
                      {kBlock * kToken, 2 * kChannels, kToken, 1}};
  };
  for (int layer = 0; layer < kLayers; ++layer)
    kv.layers.push_back({layer, half(layer, 0), half(layer, 1)});
  return kv;
}

void run(const std::vector<std::string>& words) {
  if (words.empty()) throw Error("usage: bench_pages FILE [DEPTH]");
  if (words.size() > 1) link_tuning.depth = parse_bytes(words[1]);
  const TensorFile file(words[0]);
  const Sample stack = stack_commonest(file, std::size_t{1} << 30);
  const TensorView form{nullptr, stack.dtype, {2 * kLayers, kHeads, kTokens, kChannels}};
  const std::size_t bytes = size_of(form.dtype, form.shape);
  std::vector<std::byte> values(bytes);
  for (std::size_t at = 0; at < bytes; at += stack.bytes.size())
    std::copy_n(stack.bytes.data(), std::min(stack.bytes.size(), bytes - at), &values[at]);
  const Buffer dense(kGpu, values), restored(kGpu, bytes), source(kGpu, bytes), target(kGpu, bytes);
  const PagedKv from = pages_in(source, form.dtype), to = pages_in(target, form.dtype);
  const TokenRange all{0, kTokens};
  decode_pages({encode(dense.like(form), {}, Device::cpu())}, all, {}, from);

  const auto same = [](const Frame& a, const Frame& b) {
    if (!std::ranges::equal(std::span(a.data(), a.size()), std::span(b.data(), b.size())))
      throw Error("the paged cache differs from the contiguous one");
  };
  for (const char* spec : {"lossless", "fixed:4"}) {
    const Codec codec = Codec::parse(spec);
    const Frame frame = encode(dense.like(form), codec, Device::cpu());
    const auto nothing = [] {};
    const auto spoil = [&](const Buffer& buffer) {
      gpu::clear(buffer.data(), bytes, {});
      buffer.wait();
    };
    const std::vector<double> seconds =
        race({{nothing, [&] { encode(dense.like(form), codec, Device::cpu()); }, nothing},
              {nothing, [&] { encode_pages(from, all, {codec}); }, nothing},
              {[&] { spoil(restored); }, [&] { decode(frame, restored.like(form)); }, nothing},
              {[&] { spoil(target); }, [&] { decode_pages({frame}, all, {codec}, to); }, nothing}},
             bytes);
    same(std::get<Frame>(encode_pages(from, all, {codec})[0]), frame);
    same(std::get<Frame>(encode_pages(to, all, {})[0]),
         encode(restored.like(form), {}, Device::cpu()));
    for (const std::size_t i : {0, 2}) {
      const double gigabytes = static_cast<double>(bytes) / 1e9;
      std::printf("%s, %s: contiguous %.1f GB/s, paged %.1f GB/s, %.0f%%\n", spec,
                  i == 0 ? "to the host" : "to the GPU", gigabytes / seconds[i],
                  gigabytes / seconds[i + 1], 100 * seconds[i] / seconds[i + 1]);
    }
  }
}

}  // namespace
}  // namespace widelane::bench

int main(int argc, char** argv) {
  return widelane::bench::run_program(argc, argv, widelane::bench::run);
}
