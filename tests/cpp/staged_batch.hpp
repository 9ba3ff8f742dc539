// All the memory that encode_into() and decode_into() need for some samples.
#pragma once

#include "samples.hpp"

namespace widelane::test {

class StagedBatch {
 public:
  std::vector<Buffer> inputs, frames, outputs;

  StagedBatch(Device device, const std::vector<Sample>& samples, const Codec& codec)
      : codec_(codec),
        sizes_(device, samples.size() * sizeof(std::int64_t)),
        statuses_(device, Bytes(samples.size() * sizeof(Status))),
        workspace_(device, 0) {
    for (const Sample& sample : samples) {
      sources_.push_back(inputs.emplace_back(device, sample.bytes).like(sample.view()));
      targets_.push_back(outputs.emplace_back(device, sample.bytes.size()).like(sample.view()));
      spans_.push_back(
          frames.emplace_back(device, max_frame_bytes(codec, sample.dtype, sample.shape)).span());
    }
    workspace_ = Buffer(device, workspace_bytes(sources_, codec));
  }

  void encode(Stream stream = {}) const {
    encode_into(sources_, codec_, spans_, reinterpret_cast<std::int64_t*>(sizes_.data()),
                workspace_.span(), stream);
  }
  void decode(Stream stream = {}) const {
    const std::vector<std::span<const std::byte>> spans(spans_.begin(), spans_.end());
    decode_into(spans, codec_, targets_, reinterpret_cast<Status*>(statuses_.data()),
                workspace_.span(), stream);
  }
  [[nodiscard]] std::vector<std::int64_t> sizes() const { return read<std::int64_t>(sizes_); }
  [[nodiscard]] std::vector<Status> statuses() const { return read<Status>(statuses_); }

 private:
  template <class T>
  [[nodiscard]] std::vector<T> read(const Buffer& buffer) const {
    std::vector<T> values(inputs.size());
    buffer.read(std::as_writable_bytes(std::span(values)));
    return values;
  }

  Codec codec_;
  Buffer sizes_, statuses_, workspace_;
  std::vector<TensorView> sources_, targets_;
  std::vector<std::span<std::byte>> spans_;
};

}  // namespace widelane::test
