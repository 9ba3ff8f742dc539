#include "kit/sample.hpp"

#include <algorithm>
#include <map>
#include <tuple>

#include "probe/sample.hpp"

namespace widelane::bench {
namespace {

auto kind_of(const TensorInfo& tensor) {
  const auto from_end = [&](std::size_t k) {
    return k <= tensor.shape.size() ? tensor.shape[tensor.shape.size() - k] : 1;
  };
  return std::tuple(tensor.dtype, from_end(2), from_end(1));
}

}  // namespace

Sample stack_commonest(const TensorFile& file, std::size_t enough) {
  std::map<std::tuple<DType, std::int64_t, std::int64_t>, std::size_t> totals;
  for (const auto& tensor : file.tensors())
    totals[kind_of(tensor)] += size_of(tensor.dtype, tensor.shape);
  const auto most =
      std::ranges::max_element(totals, {}, [](const auto& total) { return total.second; });
  if (most == totals.end() || most->second == 0) throw Error("the file holds no values to measure");
  const auto [dtype, rows, channels] = most->first;
  Sample stack{dtype, {0, rows, channels}, {}};
  for (std::size_t i = 0; i < file.tensors().size() && stack.bytes.size() < enough; ++i) {
    if (kind_of(file.tensors()[i]) != most->first) continue;
    const std::vector<std::byte> bytes = file.read(i);
    stack.bytes.insert(stack.bytes.end(), bytes.begin(), bytes.end());
  }
  stack.shape[0] = static_cast<std::int64_t>(stack.bytes.size() / size_of(dtype, {rows, channels}));
  return stack;
}

Sample synthetic_sample() {
  using namespace probing;
  return {DType::kBFloat16, {kSampleHeads, kSampleTokens, kSampleChannels}, synthetic_kv()};
}

Sample tiled(const Sample& stack, std::size_t bytes) {
  const std::int64_t rows = stack.shape[1];
  const std::int64_t channels = stack.shape[2];
  const auto numbers = std::max<std::int64_t>(bytes / size_of(stack.dtype), 1);
  Sample sample{stack.dtype, {numbers}, {}};
  if (numbers >= channels) sample.shape = {numbers / channels, channels};
  if (numbers >= rows * channels)
    sample.shape = {(numbers + rows * channels / 2) / (rows * channels), rows, channels};
  sample.bytes.resize(size_of(sample.dtype, sample.shape));
  for (std::size_t at = 0; at < sample.bytes.size(); at += stack.bytes.size()) {
    std::copy_n(stack.bytes.begin(), std::min(stack.bytes.size(), sample.bytes.size() - at),
                &sample.bytes[at]);
  }
  return sample;
}

}  // namespace widelane::bench
