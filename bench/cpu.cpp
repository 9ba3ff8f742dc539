// The CPU codecs beside zstd -1 on the same threads, at each level of vector instructions.
//
//   bench_cpu FILE...
#include <zstd.h>

#include <algorithm>
#include <cstdio>
#include <numeric>

#include "core/cpu_level.hpp"
#include "core/portable.hpp"
#include "core/threads.hpp"
#include "kit/program.hpp"
#include "kit/rig.hpp"

namespace widelane::bench {
namespace {

constexpr std::size_t kBytes = 32 << 20;

// Runs zstd on independent pieces. That lets it decode on every thread too, and stops it from
// matching the repeats in a tiled sample.
class Zstd {
 public:
  explicit Zstd(const Sample& sample)
      : source_(sample.bytes),
        restored_(source_.size()),
        sizes_(ceil_div(source_.size(), kPiece)),
        packed_(sizes_.size() * kRoom) {}

  Runner encoder() {
    return {[this] { std::ranges::fill(packed_, std::byte{}); }, [this] { compress(); },
            [this] {
              const Runner inverse = decoder();
              inverse.prepare();
              inverse.run();
              inverse.check();
            }};
  }
  Runner decoder() {
    return {[this] { std::ranges::fill(restored_, std::byte{}); }, [this] { decompress(); },
            [this] {
              if (restored_ != source_) throw Error("zstd gave wrong bytes");
            }};
  }
  [[nodiscard]] double ratio() const {
    return static_cast<double>(source_.size()) / std::accumulate(sizes_.begin(), sizes_.end(), 0.0);
  }

 private:
  static constexpr std::size_t kPiece = 512 << 10;
  static constexpr std::size_t kRoom = ZSTD_COMPRESSBOUND(kPiece);

  [[nodiscard]] std::size_t length(std::size_t i) const {
    return std::min(kPiece, source_.size() - i * kPiece);
  }
  void compress() {
    parallel_for(sizes_.size(), source_.size(), [&](std::size_t i) {
      thread_local ZSTD_CCtx* context = ZSTD_createCCtx();
      sizes_[i] = ZSTD_compressCCtx(context, &packed_[i * kRoom], kRoom, &source_[i * kPiece],
                                    length(i), 1);
    });
  }
  void decompress() {
    parallel_for(sizes_.size(), source_.size(), [&](std::size_t i) {
      thread_local ZSTD_DCtx* context = ZSTD_createDCtx();
      ZSTD_decompressDCtx(context, &restored_[i * kPiece], length(i), &packed_[i * kRoom],
                          sizes_[i]);
    });
  }

  const std::vector<std::byte>& source_;
  std::vector<std::byte> restored_;
  std::vector<std::size_t> sizes_;
  std::vector<std::byte> packed_;
};

void measure(const char* path) {
  const TensorFile file(path);
  Rig rig(tiled(stack_commonest(file, kBytes), kBytes), Device::cpu());
  Zstd zstd(rig.sample());
  std::printf("%s, %d threads, zstd %s; GB/s to encode and decode\n", path, cpu_threads(),
              ZSTD_versionString());
  for (const auto& [level, name] : {std::pair(CpuLevel::kAvx512, "AVX-512"),
                                    {CpuLevel::kAvx2, "AVX2"},
                                    {CpuLevel::kBaseline, "baseline"}}) {
    limit_cpu_level(level);
    if (cpu_level() != level) continue;
    const Codec fixed = Codec::parse("fixed:4");
    std::vector runners{zstd.encoder(), zstd.decoder(), rig.encoder({}), rig.decoder({})};
    if (fixed.takes(rig.sample().dtype))
      runners.insert(runners.end(), {rig.encoder(fixed), rig.decoder(fixed)});
    const std::vector<double> seconds = race(runners, rig.bytes());
    std::printf("  %-9s", name);
    for (std::size_t i = 0; i < seconds.size(); i += 2) {
      std::printf("  %s %5.2f %5.2f", std::array{"zstd -1", "lossless", "fixed:4"}[i / 2],
                  rig.gigabytes_per_second(seconds[i]), rig.gigabytes_per_second(seconds[i + 1]));
    }
    std::printf("\n");
  }
  std::printf("  ratio: zstd -1 %.2f, lossless %.2f\n", zstd.ratio(),
              encode(rig.sample().view(), {}, Device::cpu()).ratio());
}

void run(const std::vector<std::string>& words) {
  if (words.empty()) throw Error("usage: bench_cpu FILE...");
  for (const std::string& file : words) measure(file.c_str());
}

}  // namespace
}  // namespace widelane::bench

int main(int argc, char** argv) {
  return widelane::bench::run_program(argc, argv, widelane::bench::run);
}
