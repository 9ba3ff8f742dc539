// The runners that `widelane bench` and the programs in bench/ time.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "kit/buffer.hpp"
#include "kit/race.hpp"
#include "kit/sample.hpp"
#include "widelane/widelane.hpp"

namespace widelane::bench {

/// A sample on one device, and the runners that code or copy it. They check every byte against the
/// sample or, under a lossy codec, against what the CPU decodes from this device's frame. A runner
/// without a codec is a plain copy.
class Rig {
 public:
  Rig(Sample sample, Device device);

  [[nodiscard]] const Sample& sample() const { return sample_; }
  [[nodiscard]] std::size_t bytes() const { return sample_.bytes.size(); }
  [[nodiscard]] double gigabytes_per_second(double seconds) const {
    return static_cast<double>(bytes()) / seconds / 1e9;
  }

  /// The sample's frame under `codec`, in host memory.
  const Frame& frame(const Codec& codec);

  /// encode_into() and decode_into() on the device itself, or for video to_host() and from_host().
  Runner encoder(const Codec& codec);
  Runner decoder(const Codec& codec);
  Runner local_copy();

  /// encode() to pinned memory, decode() from it, and move() to a GPU, which may be the same.
  Runner to_host(const std::optional<Codec>& codec);
  Runner from_host(const std::optional<Codec>& codec);
  Runner to_gpu(const std::optional<Codec>& codec, Device target, bool non_blocking = false);

  /// Overwrites memory that the device can reach, up to the sample's size.
  void spoil(std::span<const std::byte> memory) const;

 private:
  const std::vector<std::byte>& expected(const std::optional<Codec>& codec);
  /// Throws unless `buffer` holds the expected values. A video encoder need not be deterministic,
  /// so the output of a `fresh` encoding only has to be about as accurate as that of frame().
  void require_restored(const Buffer& buffer, const std::optional<Codec>& codec, bool fresh);
  void require_restored(const Frame& frame, const Codec& codec);
  /// A runner in which `run` fills `output`, which is spoiled before and checked after.
  Runner filling(const Buffer& output, const std::optional<Codec>& codec, std::function<void()> run,
                 bool fresh = false);

  Sample sample_;
  Device device_;
  Buffer source_, output_, host_, rubbish_;
  std::map<std::string, Frame> frames_;
  std::map<std::string, std::vector<std::byte>> lossy_;
};

}  // namespace widelane::bench
