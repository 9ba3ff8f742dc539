#include "widelane/codec.hpp"

#include <array>
#include <charconv>
#include <cmath>

#include "core/dtype.hpp"
#include "core/units.hpp"
#include "format/clips.hpp"
#include "widelane/calibrated.hpp"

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

double parse_rate(std::string_view text, std::string_view spec) {
  double rate = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.begin(), end, rate).ptr == end && rate >= kLeastCalibratedBits &&
      rate <= kMostCalibratedBits) {
    return rate;
  }
  throw Error("codec '" + std::string(spec) + "' needs 0.1 to 8 bits, as in calibrated:1.5");
}

int parse_qp(std::string_view text, std::string_view spec) {
  int qp = -1;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.begin(), end, qp).ptr == end && qp >= 0 && qp <= kMostQp) return qp;
  throw Error("codec '" + std::string(spec) + "' needs a whole QP from 0 to 51, as in video:22");
}

/// The fewest that read back as the same double.
std::string digits_of(double number) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr};
}

}  // namespace

Codec Codec::parse(std::string_view spec, int channel_axis) {
  const std::string text = fold_case(spec);
  if (text == "raw") return {Kind::kRaw, 0, channel_axis};
  if (text == "lossless") return {Kind::kLossless, 0, channel_axis};
  if (text == "auto") return {Kind::kAuto, 0, channel_axis};
  const std::size_t colon = text.find(':');
  const std::string name = fold_case(text.substr(0, colon));
  const std::string amount = colon == std::string::npos ? "" : fold_case(text.substr(colon + 1));
  if (name == "fixed") {
    if (amount.size() == 1 && amount[0] >= '2' && amount[0] <= '8') {
      return {Kind::kFixed, amount[0] - '0', channel_axis};
    }
    throw Error("codec '" + std::string(spec) + "' needs 2 to 8 bits, as in fixed:4");
  }
  if (name == "bounded") return {Kind::kBounded, 0, channel_axis, parse_bound(amount, spec)};
  if (name == "calibrated")
    return {Kind::kCalibrated, 0, channel_axis, 0, parse_rate(amount, spec)};
  if (name == "video") {
    return {.kind = Kind::kVideo, .channel_axis = channel_axis, .qp = parse_qp(amount, spec)};
  }
  throw Error("unknown codec '" + std::string(spec) +
              "'; the codecs are lossless, fixed:2 to fixed:8, bounded:ERR, calibrated:BITS, "
              "video:QP, raw and auto");
}

std::string Codec::spec() const {
  if (kind == Kind::kFixed) return "fixed:" + std::to_string(bits);
  if (kind == Kind::kBounded) return "bounded:" + digits_of(bound);
  if (kind == Kind::kCalibrated) return "calibrated:" + digits_of(rate);
  if (kind == Kind::kVideo) return "video:" + std::to_string(qp);
  if (kind == Kind::kRaw) return "raw";
  return kind == Kind::kAuto ? "auto" : "lossless";
}

bool takes_every_lossy_codec(DType dtype) { return Codec{Codec::Kind::kFixed, 4}.takes(dtype); }

bool Codec::takes(DType dtype) const {
  if (kind == Kind::kBounded) return encoding_of(dtype).has_value();
  if (kind == Kind::kVideo && is_integer(dtype)) return size_of(dtype) <= 2;
  return !is_lossy() || dtype == DType::kBFloat16 || dtype == DType::kFloat16 ||
         dtype == DType::kFloat32;
}

}  // namespace widelane
