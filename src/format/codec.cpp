#include "widelane/codec.hpp"

#include "core/units.hpp"

namespace widelane {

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
  throw Error("unknown codec '" + std::string(spec) +
              "'; the codecs are lossless, fixed:2 to fixed:8, raw and auto");
}

std::string Codec::spec() const {
  if (kind == Kind::kFixed) return "fixed:" + std::to_string(bits);
  if (kind == Kind::kRaw) return "raw";
  return kind == Kind::kAuto ? "auto" : "lossless";
}

bool Codec::takes(DType dtype) const {
  return kind != Kind::kFixed || dtype == DType::kBFloat16 || dtype == DType::kFloat16 ||
         dtype == DType::kFloat32;
}

}  // namespace widelane
