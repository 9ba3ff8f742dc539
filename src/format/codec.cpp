#include "widelane/codec.hpp"

#include <array>
#include <charconv>
#include <cmath>

#include "core/dtype.hpp"
#include "core/units.hpp"

namespace widelane {
namespace {

double parse_bound(std::string_view text, std::string_view spec) {
  if (text.starts_with('+')) text.remove_prefix(1);
  double bound = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), bound);
  const char* fault = text.empty()                                  ? "is missing"
                      : parsed.ptr != end || std::isnan(bound)      ? "is not a number"
                      : parsed.ec == std::errc::result_out_of_range ? "is out of a double's range"
                      : bound < 0                                   ? "is negative"
                      : std::isinf(bound)                           ? "is infinite"
                                                                    : nullptr;
  if (fault == nullptr) return std::abs(bound);
  throw Error("the bound of codec '" + std::string(spec) + "' " + fault +
              "; give the largest error to allow, as in bounded:0.01");
}

}  // namespace

Codec Codec::parse(std::string_view spec, int channel_axis) {
  const std::string text = fold_case(spec);
  if (text == "raw") return {Kind::kRaw, 0, channel_axis};
  if (text == "lossless") return {Kind::kLossless, 0, channel_axis};
  if (text == "auto") return {Kind::kAuto, 0, channel_axis};
  const std::size_t colon = text.find(':');
  if (fold_case(text.substr(0, colon)) == "fixed") {
    const std::string bits = colon == std::string::npos ? "" : fold_case(text.substr(colon + 1));
    if (bits.size() == 1 && bits[0] >= '2' && bits[0] <= '8') {
      return {Kind::kFixed, bits[0] - '0', channel_axis};
    }
    throw Error("codec '" + std::string(spec) + "' needs 2 to 8 bits, as in fixed:4");
  }
  if (fold_case(text.substr(0, colon)) == "bounded") {
    const std::string bound = colon == std::string::npos ? "" : fold_case(text.substr(colon + 1));
    return {Kind::kBounded, 0, channel_axis, parse_bound(bound, spec)};
  }
  throw Error("unknown codec '" + std::string(spec) +
              "'; the codecs are lossless, fixed:2 to fixed:8, bounded:ERR, raw and auto");
}

std::string Codec::spec() const {
  if (kind == Kind::kFixed) return "fixed:" + std::to_string(bits);
  if (kind == Kind::kBounded) {
    // The shortest digits that read back as the same double.
    std::array<char, 32> digits{};
    return "bounded:" +
           std::string(digits.data(),
                       std::to_chars(digits.data(), digits.data() + digits.size(), bound).ptr);
  }
  if (kind == Kind::kRaw) return "raw";
  return kind == Kind::kAuto ? "auto" : "lossless";
}

bool Codec::takes(DType dtype) const {
  if (kind == Kind::kBounded) return encoding_of(dtype).has_value();
  return kind != Kind::kFixed || dtype == DType::kBFloat16 || dtype == DType::kFloat16 ||
         dtype == DType::kFloat32;
}

}  // namespace widelane
