#include "files/codec_choice.hpp"

#include <algorithm>
#include <memory>

#include "files/detect.hpp"
#include "files/layout.hpp"

namespace widelane::files {
namespace {

/// A tensor with fewer elements than this is small.
constexpr std::uint64_t kSmallElements = 1 << 16;
/// A tensor is thin if it is at most this many vectors along its longest axis. Mamba's state
/// matrices have 16.
constexpr std::uint64_t kThinVectors = 16;
/// A tensor is minor if the input's largest has at least this many times its elements.
constexpr std::uint64_t kMinorFactor = 8;

}  // namespace

bool has_axis(const Shape& shape, int axis) {
  return axis >= -std::ssize(shape) && axis < std::ssize(shape);
}

CodecChoice::CodecChoice(const Codec& requested, const std::filesystem::path& input)
    : requested_(requested) {
  // An exact codec, or one with an error bound, is safe for every tensor.
  if (!requested.is_lossy() || requested.bound > 0) return;
  const std::unique_ptr<Archive> archive = open_archive(input);
  for (Scanner scanner(*archive); scanner.next();) {
    for (const TensorEntry& tensor : scanner.layout().tensors) {
      ++tensor_count_;
      most_elements_ = std::max(most_elements_, element_count(tensor.shape));
    }
  }
}

Codec CodecChoice::codec_for(const TensorEntry& tensor) const {
  // A foreign type's dtype only says how its bytes are best coded, not what they mean. It is
  // usually an integer dtype, so a codec that takes integers must leave such a tensor to
  // `lossless`.
  const bool reads_integers = !requested_.is_raw() && requested_.takes(DType::kUInt8);
  const bool applies = requested_.takes(tensor.dtype) &&
                       (tensor.foreign_type.empty() || !reads_integers) && !stays_exact(tensor);
  Codec codec = applies ? requested_ : Codec{};
  const bool axis_applies =
      has_axis(tensor.shape, requested_.channel_axis) && tensor.coded_shape() == tensor.shape;
  codec.channel_axis = axis_applies ? requested_.channel_axis : -1;
  return codec;
}

bool CodecChoice::stays_exact(const TensorEntry& tensor) const {
  // If the input has only one tensor, the user chose the codec for that tensor.
  if (tensor_count_ < 2) return false;
  const std::uint64_t elements = element_count(tensor.shape);
  if (elements <= 1) return true;
  const std::uint64_t vectors = elements / std::ranges::max(tensor.shape);
  const bool is_small = elements < kSmallElements;
  if (is_small && vectors == 1) return true;
  // Only tensors much smaller than the largest stay exact. Tensors of similar size, such as the
  // layers of a short KV cache, are the data that the user wants coded.
  const bool is_minor = elements <= most_elements_ / kMinorFactor;
  return is_minor && (is_small || vectors <= kThinVectors);
}

}  // namespace widelane::files
