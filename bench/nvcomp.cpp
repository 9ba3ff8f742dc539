// `lossless` and `fixed:4` within a GPU, beside nvCOMP's ANS and a copy.
//
//   bench_nvcomp FILE SIZE...
//
// At each size nvCOMP gets its fastest setting for encoding, and its fastest for decoding. It
// computes no checksums and does not pack its chunks together, so its ratio includes no index.
#include <nvcomp/ans.h>

#include <chrono>
#include <cstdio>
#include <numeric>

#include "core/portable.hpp"
#include "core/units.hpp"
#include "kit/program.hpp"
#include "kit/rig.hpp"

namespace widelane::bench {
namespace {

struct Setting {
  std::size_t chunk_bytes;
  u8 sub_chunks, states, histogram_shift;
};

void require(nvcompStatus_t status) {
  if (status != nvcompSuccess) throw Error("nvCOMP failed with " + std::to_string(status));
}

/// An array on the GPU, whose element i is value(i).
template <class Value>
Buffer array_of(std::size_t count, Value value) {
  std::vector<decltype(value(0))> values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = value(i);
  return {Device::cuda(), std::as_bytes(std::span(values))};
}

template <class T>
T* as(const Buffer& buffer) {
  return reinterpret_cast<T*>(buffer.data());
}

class Peer {
 public:
  Peer(const Sample& sample, const Buffer& source, const Buffer& output, Setting setting)
      : sample_(sample),
        output_(output),
        setting_(setting),
        count_(ceil_div(sample.bytes.size(), setting.chunk_bytes)) {
    const std::size_t bytes = sample.bytes.size();
    const std::size_t chunk = setting.chunk_bytes;
    encoding_.data_type = size_of(sample.dtype) == 2   ? NVCOMP_TYPE_FLOAT16
                          : size_of(sample.dtype) == 4 ? NVCOMP_TYPE_FLOAT32
                                                       : NVCOMP_TYPE_CHAR;
    decoding_.data_type = encoding_.data_type;
    decoding_.max_sub_chunk_count = encoding_.max_sub_chunk_count = setting.sub_chunks;
    decoding_.states_per_lane = encoding_.states_per_lane = setting.states;
    encoding_.histogram_reduction_log2 = setting.histogram_shift;
    decoding_.skip_validate = 1;
    std::size_t slot = 0;
    std::size_t temporary[2] = {};
    require(nvcompBatchedANSCompressGetMaxOutputChunkSize(chunk, encoding_, &slot));
    require(nvcompBatchedANSCompressGetTempSize(count_, chunk, encoding_, temporary, bytes, {}));
    require(
        nvcompBatchedANSDecompressGetTempSize(count_, chunk, decoding_, temporary + 1, bytes, {}));
    slot = ceil_div<std::size_t>(slot, 128) * 128;
    coded_ = {Device::cuda(), count_ * slot};
    temporary_ = {Device::cuda(), std::max({temporary[0], temporary[1], std::size_t{1}})};
    sources_ = array_of(count_, [&](std::size_t i) { return source.data() + i * chunk; });
    outputs_ = array_of(count_, [&](std::size_t i) { return output.data() + i * chunk; });
    slots_ = array_of(count_, [&](std::size_t i) { return coded_.data() + i * slot; });
    sizes_ = array_of(count_, [&](std::size_t i) { return std::min(chunk, bytes - i * chunk); });
    lengths_ = {Device::cuda(), count_ * sizeof(std::size_t)};
    restored_sizes_ = {Device::cuda(), count_ * sizeof(std::size_t)};
    statuses_ = {Device::cuda(), count_ * sizeof(nvcompStatus_t)};
    encode();
  }

  void encode() const {
    require(nvcompBatchedANSCompressAsync(as<const void*>(sources_), as<std::size_t>(sizes_),
                                          setting_.chunk_bytes, count_, temporary_.data(),
                                          temporary_.span().size(), as<void*>(slots_),
                                          as<std::size_t>(lengths_), encoding_, nullptr, {}));
    coded_.wait();
  }

  void decode() const {
    require(nvcompBatchedANSDecompressAsync(
        as<const void*>(slots_), as<std::size_t>(lengths_), as<std::size_t>(sizes_),
        as<std::size_t>(restored_sizes_), count_, temporary_.data(), temporary_.span().size(),
        as<void*>(outputs_), decoding_, as<nvcompStatus_t>(statuses_), {}));
    coded_.wait();
  }

  [[nodiscard]] Runner encoder(const Rig& rig) const {
    return {[this, &rig] { rig.spoil(coded_.span()); }, [this] { encode(); },
            [this, &rig] {
              rig.spoil(output_.span());
              decode();
              check();
            }};
  }
  [[nodiscard]] Runner decoder(const Rig& rig) const {
    return {[this, &rig] { rig.spoil(output_.span()); }, [this] { decode(); }, [this] { check(); }};
  }

  [[nodiscard]] std::string description() const {
    std::vector<std::size_t> lengths(count_);
    lengths_.read(std::as_writable_bytes(std::span(lengths)));
    char text[100];
    std::snprintf(text, sizeof text, "%.3f (%s, %d sub-chunks, %d states, histogram of 1/%d)",
                  static_cast<double>(sample_.bytes.size()) /
                      std::accumulate(lengths.begin(), lengths.end(), 0.0),
                  format_bytes(setting_.chunk_bytes).c_str(), setting_.sub_chunks, setting_.states,
                  1 << setting_.histogram_shift);
    return text;
  }

 private:
  void check() const {
    if (output_.read() != sample_.bytes) throw Error("nvCOMP gave wrong bytes");
  }

  const Sample& sample_;
  const Buffer& output_;
  Setting setting_;
  std::size_t count_;
  nvcompBatchedANSCompressOpts_t encoding_ = nvcompBatchedANSCompressDefaultOpts;
  nvcompBatchedANSDecompressOpts_t decoding_ = nvcompBatchedANSDecompressDefaultOpts;
  Buffer coded_, temporary_, sources_, outputs_, slots_, sizes_, lengths_, restored_sizes_,
      statuses_;
};

std::vector<Setting> settings_for(std::size_t bytes) {
  std::vector<Setting> settings;
  for (std::size_t chunk = 8 << 10; chunk <= std::min<std::size_t>(bytes, 1 << 20); chunk *= 2) {
    for (const u8 sub_chunks : {4, 8, 16, 32}) {
      for (const u8 states : {1, 2}) {
        for (const u8 shift : {0, 3}) settings.push_back({chunk, sub_chunks, states, shift});
      }
    }
  }
  return settings;
}

double least_seconds(const std::function<void()>& run) {
  double least = 1;
  for (int round = 0; round < 9; ++round) {
    const auto start = std::chrono::steady_clock::now();
    run();
    least = std::min(
        least, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return least;
}

void measure(const Sample& stack, std::size_t bytes) {
  if (bytes < 8 << 10) throw Error("a size must be at least 8KiB");
  Rig rig(tiled(stack, bytes), Device::cuda());
  const Buffer source(Device::cuda(), rig.sample().bytes);
  const Buffer output(Device::cuda(), rig.bytes());
  Setting best[2] = {};
  double least[2] = {2, 2};
  for (const Setting& setting : settings_for(bytes)) {
    const Peer peer(rig.sample(), source, output, setting);
    for (int way = 0; way < 2; ++way) {
      const double seconds = least_seconds([&] {
        if (way == 0) {
          peer.encode();
        } else {
          peer.decode();
        }
      });
      if (seconds >= least[way]) continue;
      least[way] = seconds;
      best[way] = setting;
    }
  }
  const Peer encoding(rig.sample(), source, output, best[0]);
  const Peer decoding(rig.sample(), source, output, best[1]);
  const Codec lossless;
  const Codec fixed = Codec::parse("fixed:4");
  const std::vector<double> seconds =
      race({encoding.encoder(rig), decoding.decoder(rig), rig.encoder(lossless),
            rig.decoder(lossless), rig.encoder(fixed), rig.decoder(fixed), rig.local_copy()},
           rig.bytes());
  std::printf("%s, copied in %.1f us at %.0f GB/s\n", format_bytes(rig.bytes()).c_str(),
              seconds[6] * 1e6, rig.gigabytes_per_second(seconds[6]));
  const auto report = [&](const char* name, int first) {
    std::printf("  %-8s %6.1f, %6.1f us  %4.0f, %4.0f GB/s  ratio ", name, seconds[first] * 1e6,
                seconds[first + 1] * 1e6, rig.gigabytes_per_second(seconds[first]),
                rig.gigabytes_per_second(seconds[first + 1]));
  };
  report("nvCOMP", 0);
  std::printf("%s, %s\n", encoding.description().c_str(), decoding.description().c_str());
  report("lossless", 2);
  std::printf("%.3f\n", rig.frame(lossless).ratio());
  report("fixed:4", 4);
  std::printf("%.3f\n", rig.frame(fixed).ratio());
  std::fflush(stdout);
}

void run(const std::vector<std::string>& words) {
  if (words.size() < 2) throw Error("usage: bench_nvcomp FILE SIZE...");
  const TensorFile file(words[0]);
  const Sample stack = stack_commonest(file, std::size_t{1} << 30);
  std::printf("%s on %s: to encode, to decode\n", words[0].c_str(),
              gpu::model_of(Device::cuda()).c_str());
  for (const std::string& word : std::span(words).subspan(1)) measure(stack, parse_bytes(word));
}

}  // namespace
}  // namespace widelane::bench

int main(int argc, char** argv) {
  return widelane::bench::run_program(argc, argv, widelane::bench::run);
}
