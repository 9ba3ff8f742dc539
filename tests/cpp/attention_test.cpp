#include <cmath>

#include "core/portable.hpp"
#include "samples.hpp"

namespace widelane::test {
namespace {

constexpr std::int64_t kHeads = 2, kPage = 512;

using Attention = Everywhere;
WL_RUN_EVERYWHERE(Attention);

Device here() { return Attention::GetParam().device; }

struct Kv {
  Kv(DType dtype, std::int64_t count, std::int64_t width, unsigned seed)
      : tokens(count), channels(width) {
    for (Sample& side : sides) {
      std::vector<float> values = channel_values({kHeads, tokens, channels}, seed++);
      // More huge rows than `fixed` can keep exact, and some tiny ones.
      for (std::int64_t i = 0; i < std::ssize(values); ++i) {
        const std::int64_t token = i / channels % tokens;
        values[i] *= token % 61 == 60   ? (&side == &sides[0] ? 4 : 200)
                     : token % 97 == 96 ? 1e-3F
                                        : 1;
      }
      side = from_floats(dtype, {kHeads, tokens, channels}, values);
    }
  }

  [[nodiscard]] TensorView part(const Buffer& side, std::int64_t first, std::int64_t count) const {
    const DType dtype = sides[0].dtype;
    return {side.data() + first * channels * size_of(dtype),
            dtype,
            {kHeads, count, channels},
            here(),
            {tokens * channels, channels, 1}};
  }

  void append_to(AttentionCache& cache, std::int64_t sequence, std::int64_t first,
                 std::int64_t last, std::int64_t count = 1) const {
    const Buffer keys(here(), sides[0].bytes), values(here(), sides[1].bytes);
    for (; first < last; first += count, count = count * 7 % 900) {
      count = std::min(count, last - first);
      cache.append(sequence, part(keys, first, count), part(values, first, count));
    }
  }

  /// Its full pages become what the codec gives back.
  void pass_through(const Codec& codec) {
    for (Sample& side : sides) {
      const Buffer own(here(), side.bytes);
      for (std::int64_t first = 0; first + kPage <= tokens; first += kPage)
        decode(encode(part(own, first, kPage), codec, here()), part(own, first, kPage));
      side.bytes = own.read();
    }
  }

  std::int64_t tokens, channels;
  std::array<Sample, 2> sides;
};

struct Result {
  std::vector<float> outputs, log_sum_exps;
};

struct Queries {
  Queries(std::int64_t rows, std::int64_t each, std::int64_t channels)
      : shape{rows, kHeads, each, channels}, values(channel_values(shape, 99)) {}

  Result ask(const AttentionCache& cache, const std::vector<AttentionCache::Reach>& reaches) {
    Result result{std::vector<float>(values.size(), 7),
                  std::vector<float>(values.size() / shape[3], 7)};
    const Buffer asked(here(), std::as_bytes(std::span(values)));
    const Buffer outputs(here(), std::as_bytes(std::span(result.outputs)));
    const Buffer sums(here(), std::as_bytes(std::span(result.log_sum_exps)));
    cache.attend(reaches, {asked.data(), DType::kFloat32, shape, here()}, scale(),
                 {outputs.data(), DType::kFloat32, shape, here()},
                 {sums.data(), DType::kFloat32, {shape[0], kHeads, shape[2]}, here()});
    outputs.read(std::as_writable_bytes(std::span(result.outputs)));
    sums.read(std::as_writable_bytes(std::span(result.log_sum_exps)));
    return result;
  }

  /// Against doubles, relative to the weighted size of the values.
  [[nodiscard]] double error_of(const Result& result, std::int64_t row, const Kv& kv,
                                std::int64_t first, std::int64_t last) const {
    const auto keys = to_floats(kv.sides[0].dtype, kv.sides[0].bytes),
               held = to_floats(kv.sides[1].dtype, kv.sides[1].bytes);
    const std::int64_t channels = shape[3];
    double worst = 0;
    for (std::int64_t query = row * kHeads * shape[2]; query < (row + 1) * kHeads * shape[2];
         ++query) {
      std::vector<double> sums(channels), sizes(channels);
      double total = 0;
      for (std::int64_t token = first; token < last; ++token) {
        const std::int64_t at = (query / shape[2] % kHeads * kv.tokens + token) * channels;
        double score = 0;
        for (std::int64_t i = 0; i < channels; ++i)
          score += double{values[query * channels + i]} * keys[at + i];
        const double weight = std::exp(score * scale());
        total += weight;
        for (std::int64_t i = 0; i < channels; ++i)
          sums[i] += weight * held[at + i], sizes[0] += weight * std::abs(held[at + i]) / channels;
      }
      const auto note = [&](double error) {
        worst = std::isnan(error) ? 1e9 : std::max(worst, std::abs(error));
      };
      note(result.log_sum_exps[query] - std::log(total));
      for (std::int64_t i = 0; i < channels; ++i)
        note((result.outputs[query * channels + i] * total - sums[i]) / sizes[0]);
    }
    return worst;
  }

  [[nodiscard]] float scale() const { return 0.3F / std::sqrt(static_cast<float>(shape[3])); }

  Shape shape;
  std::vector<float> values;
};

TEST_P(Attention, OverRawPagesOfARaggedBatchWithWindows) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    for (const auto& [channels, each] : {std::pair(64, 1), {128, 4}, {256, 3}, {80, 7}, {8, 37}}) {
      AttentionCache cache({Codec::Kind::kRaw}, 1 << 30, device());
      const std::array sequences{Kv(dtype, 1100, channels, 1), Kv(dtype, 1, channels, 3),
                                 Kv(dtype, 512, channels, 5)};
      for (int i = 0; i < 3; ++i) sequences[i].append_to(cache, i, 0, sequences[i].tokens);
      const std::vector<AttentionCache::Reach> reaches{{0}, {1}, {2, 511}, {0, 513}, {9}, {2, 512}};
      Queries queries(6, each, channels);
      const Result result = queries.ask(cache, reaches);
      for (int row = 0; row < 4; ++row) {
        const Kv& kv = sequences[reaches[row].sequence];
        EXPECT_LT(queries.error_of(result, row, kv, reaches[row].first, kv.tokens), 1e-4)
            << channels << ' ' << row;
      }
      EXPECT_EQ(result.outputs.back(), 0);
      EXPECT_EQ(result.log_sum_exps[4 * kHeads * each], -INFINITY);
    }
  }
}

TEST_P(Attention, OverFixedPagesIsThatOverWhatTheyDecodeTo) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    for (int bits = 2; bits <= 8; bits += dtype == DType::kFloat32 ? 1 : 2) {
      const std::int64_t channels = 64 << bits % 3;
      const Codec codec{Codec::Kind::kFixed, bits};
      AttentionCache cache(codec, 1 << 30, device());
      Kv kv(dtype, 1100, channels, 1);
      kv.append_to(cache, 0, 0, kv.tokens);
      kv.pass_through(codec);
      Queries queries(2, 5, channels);
      const Result result = queries.ask(cache, {{0}, {0, 703}});
      // Decoding rounds each value to its dtype, and attention does not.
      const double tolerance = dtype == DType::kFloat32   ? 1e-4
                               : dtype == DType::kFloat16 ? 0.02
                                                          : 0.1;
      EXPECT_LT(queries.error_of(result, 0, kv, 0, 1100), tolerance) << bits;
      EXPECT_LT(queries.error_of(result, 1, kv, 703, 1100), tolerance) << bits;
    }
  }
}

TEST_P(Attention, OfMoreQueriesThanAreAnsweredAtOnce) {
  AttentionCache cache({Codec::Kind::kRaw}, 1 << 30, device());
  const Kv kv(DType::kFloat16, 520, 512, 1);
  kv.append_to(cache, 0, 0, kv.tokens);
  Queries queries(200, 45, 512);
  const Result result = queries.ask(cache, std::vector<AttentionCache::Reach>(200, {0, 508}));
  for (const int row : {0, 199}) EXPECT_LT(queries.error_of(result, row, kv, 508, 520), 1e-4);
}

TEST_P(Attention, OnSoManyThreadsThatTheCallerRests) {
  AttentionCache cache({Codec::Kind::kRaw}, 1 << 30, device());
  const Kv kv(DType::kBFloat16, 20 * kPage, 256, 1);
  kv.append_to(cache, 0, 0, kv.tokens);
  Queries queries(1, 2, 256);
  const int threads = cpu_threads();
  set_cpu_threads(16);
  const Result result = queries.ask(cache, {{0}});
  set_cpu_threads(threads);
  EXPECT_LT(queries.error_of(result, 0, kv, 0, kv.tokens), 1e-4);
}

TEST_P(Attention, NanHarmsOnlyTheQueriesThatReachIt) {
  for (const char* spec : {"raw", "fixed:4"}) {
    for (const int side : {0, 1}) {
      AttentionCache cache(Codec::parse(spec), 1 << 30, device());
      Kv kv(DType::kFloat32, 600, 64, 1);
      store(&kv.sides[side].bytes[sizeof(float) * 64 * 101], NAN);
      kv.append_to(cache, 0, 0, 600);
      const Result result = Queries(2, 1, 64).ask(cache, {{0, 101}, {0, 102}});
      EXPECT_TRUE(std::isnan(result.outputs[0]));
      EXPECT_TRUE(std::all_of(result.outputs.begin() + 64, result.outputs.end(),
                              [](float x) { return std::isfinite(x); }));
    }
  }
}

TEST_P(Attention, CopiesSharePagesAndFreeThem) {
  constexpr std::size_t kPageBytes = 2 * kHeads * kPage * 64 * sizeof(float);
  AttentionCache cache({Codec::Kind::kRaw}, 5 * kPageBytes, device());
  const Kv kv(DType::kFloat32, 2000, 64, 1), other(DType::kFloat32, 50, 64, 3);
  kv.append_to(cache, 0, 0, 1100);
  cache.copy(0, 1);
  EXPECT_EQ(cache.bytes(), 3 * kPageBytes);
  cache.crop(1, 600);
  other.append_to(cache, 1, 0, 50);
  EXPECT_TRUE(refuses("it is full", [&] { kv.append_to(cache, 0, 0, 2000, 2000); }));
  EXPECT_EQ(cache.bytes(), 4 * kPageBytes);
  cache.crop(1, 600);
  kv.append_to(cache, 1, 600, 700);
  Queries queries(2, 2, 64);
  const Result result = queries.ask(cache, {{0}, {1}});
  EXPECT_LT(queries.error_of(result, 0, kv, 0, 1100), 1e-4);
  EXPECT_LT(queries.error_of(result, 1, kv, 0, 700), 1e-4);
  cache.release(1);
  cache.forget_before(0, 1030);
  EXPECT_EQ(cache.bytes(), kPageBytes);
  EXPECT_TRUE(refuses("token 1023", [&] { queries.ask(cache, {{0, 1023}, {1}}); }));
  EXPECT_TRUE(refuses("heads or channels", [&] { Queries(1, 1, 32).ask(cache, {{0, 1030}}); }));
  EXPECT_TRUE(refuses("raw or fixed", [] { AttentionCache({}, 1); }));
}

}  // namespace
}  // namespace widelane::test
