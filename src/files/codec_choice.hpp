// Which codec each tensor of a pack gets.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>

#include "format/tensor_entry.hpp"
#include "widelane/codec.hpp"

namespace widelane::files {

/// Keeps a model's small, sensitive tensors exact. The error of `fixed` and `video` is proportional
/// to a tensor's larger values. A weight matrix tolerates that, but a norm's scale or a variance
/// can change its sign, which ruins a model. Coding such tensors would save little. Every framework
/// names them differently, so they are recognised by shape.
class CodecChoice {
 public:
  /// `requested` is not `auto`. For `fixed` and `video`, this reads every header of `input`.
  CodecChoice(const Codec& requested, const std::filesystem::path& input);

  [[nodiscard]] const Codec& requested() const { return requested_; }
  [[nodiscard]] Codec codec_for(const TensorEntry& tensor) const;

 private:
  [[nodiscard]] bool stays_exact(const TensorEntry& tensor) const;

  Codec requested_;
  // These describe the whole input, and stay 0 unless the codec is `fixed` or `video`.
  std::size_t tensor_count_ = 0;
  std::uint64_t most_elements_ = 0;
};

/// Whether a tensor of this shape has an axis with that number. Negative counts from the end.
bool has_axis(const Shape& shape, int axis);

}  // namespace widelane::files
