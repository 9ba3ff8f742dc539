#include "widelane/codec.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "core/dtype.hpp"
#include "core/units.hpp"
#include "format/clips.hpp"
#include "format/codec_traits.hpp"
#include "widelane/calibrated.hpp"

namespace widelane {
namespace {

constexpr int kLeastFixedBits = 2;
constexpr int kMostFixedBits = 8;

bool is_model_float(DType dtype) {
  return dtype == DType::kBFloat16 || dtype == DType::kFloat16 || dtype == DType::kFloat32;
}

constexpr DTypeSet kEveryDType{[](DType) { return true; }, "every dtype"};
constexpr DTypeSet kModelFloats{is_model_float, "bfloat16, float16 and float32"};
constexpr DTypeSet kRealNumbers{[](DType dtype) { return encoding_of(dtype).has_value(); },
                                "integers and real floats"};
constexpr DTypeSet kVideoSamples{
    [](DType dtype) { return is_integer(dtype) ? size_of(dtype) <= 2 : is_model_float(dtype); },
    "integers of 8 and 16 bits, bfloat16, float16 and float32"};

template <Coder kCoder>
Coder always(DType /*dtype*/) {
  return kCoder;
}

Coder lossless_coder_for(DType dtype) {
  if (is_integer(dtype)) return Coder::kPanels;
  if (dtype == DType::kFloat8E4M3 || dtype == DType::kFloat8E5M2 ||
      dtype == DType::kFloat8E4M3Fnuz || dtype == DType::kFloat8E5M2Fnuz) {
    return Coder::kFloat8;
  }
  return traits_of(dtype).number == Number::kOpaque ? Coder::kPlanes : Coder::kFloats;
}

// In the order in which error messages list them.
constexpr CodecTraits kCodecs[] = {
    {.kind = Codec::Kind::kLossless,
     .name = "lossless",
     .usage = "lossless",
     .dtypes = kEveryDType,
     .coder_for = lossless_coder_for,
     .uses_channel_axis = true,
     .runs_in_graph = true},
    {.kind = Codec::Kind::kFixed,
     .name = "fixed",
     .usage = "fixed:2 to fixed:8",
     .parameter = Parameter::kBits,
     .dtypes = kModelFloats,
     .coder_for = always<Coder::kFixed>,
     .loss = Loss::kAlways,
     .uses_channel_axis = true,
     .knows_size = true,
     .runs_in_graph = true},
    {.kind = Codec::Kind::kBounded,
     .name = "bounded",
     .usage = "bounded:ERR",
     .parameter = Parameter::kBound,
     .dtypes = kRealNumbers,
     .coder_for = always<Coder::kPanels>,
     .loss = Loss::kUnlessBoundIsZero,
     .runs_in_graph = true},
    {.kind = Codec::Kind::kCalibrated,
     .name = "calibrated",
     .usage = "calibrated:BITS",
     .parameter = Parameter::kRate,
     .dtypes = kModelFloats,
     .loss = Loss::kAlways,
     .uses_profile = true,
     .needs_context = true},
    {.kind = Codec::Kind::kVideo,
     .name = "video",
     .usage = "video:QP",
     .parameter = Parameter::kQp,
     .dtypes = kVideoSamples,
     .coder_for = always<Coder::kClips>,
     .loss = Loss::kAlways,
     .uses_channel_axis = true,
     .is_host_driven = true,
     .uses_profile = true},
    {.kind = Codec::Kind::kRaw,
     .name = "raw",
     .usage = "raw",
     .dtypes = kEveryDType,
     .coder_for = always<Coder::kRaw>,
     .knows_size = true,
     .runs_in_graph = true},
    {.kind = Codec::Kind::kAuto, .name = "auto", .usage = "auto", .dtypes = kEveryDType},
};

constexpr CodecTraits kUnknownCodec{
    .kind = Codec::Kind{254}, .name = "unknown", .usage = "", .dtypes = kEveryDType};

int parse_bits(std::string_view text, std::string_view spec) {
  const int bits = text.size() == 1 ? text[0] - '0' : 0;
  if (bits >= kLeastFixedBits && bits <= kMostFixedBits) return bits;
  throw Error("codec '" + std::string(spec) + "' needs 2 to 8 bits, as in fixed:4");
}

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

bool is_rate(double rate) { return rate >= kLeastCalibratedBits && rate <= kMostCalibratedBits; }

double parse_rate(std::string_view text, std::string_view spec) {
  double rate = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.begin(), end, rate).ptr == end && is_rate(rate)) return rate;
  throw Error("codec '" + std::string(spec) + "' needs 0.1 to 8 bits, as in calibrated:1.5");
}

int parse_qp(std::string_view text, std::string_view spec) {
  int qp = -1;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.begin(), end, qp).ptr == end && qp >= 0 && qp <= kMostQp) return qp;
  throw Error("codec '" + std::string(spec) + "' needs a whole QP from 0 to 51, as in video:22");
}

/// The fewest digits that read back as the same double.
std::string digits_of(double number) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr};
}

std::string list_of_codecs() {
  std::string list;
  for (const CodecTraits& traits : kCodecs) {
    if (!list.empty()) list += &traits == std::end(kCodecs) - 1 ? " and " : ", ";
    list += traits.usage;
  }
  return list;
}

}  // namespace

const CodecTraits& traits_of(Codec::Kind kind) {
  const CodecTraits* found = std::ranges::find(kCodecs, kind, &CodecTraits::kind);
  return found == std::end(kCodecs) ? kUnknownCodec : *found;
}

void check_parameters(const Codec& codec) {
  const Parameter own = traits_of(codec.kind).parameter;
  if (own == Parameter::kBits ? codec.bits < kLeastFixedBits || codec.bits > kMostFixedBits
                              : codec.bits != 0) {
    throw Error("only the fixed codec takes bits, and only 2 to 8; got " +
                std::to_string(codec.bits));
  }
  if (own == Parameter::kBound && (codec.bound < 0 || !std::isfinite(codec.bound))) {
    throw Error("codec '" + codec.spec() + "' needs a bound that is finite and not negative");
  }
  if (codec.qp < 0 || codec.qp > (own == Parameter::kQp ? kMostQp : 0)) {
    throw Error("only the video codec takes a QP, and only 0 to 51; got " +
                std::to_string(codec.qp));
  }
  if (own == Parameter::kRate ? !is_rate(codec.rate) : codec.rate != 0) {
    throw Error("only the calibrated codec takes a rate, and only 0.1 to 8");
  }
  if (own != Parameter::kBound && codec.bound != 0) {
    throw Error("only the bounded codec takes a bound");
  }
}

Codec Codec::parse(std::string_view spec, int channel_axis) {
  const std::string text = fold_case(spec);
  const std::size_t colon = text.find(':');
  const bool has_colon = colon != std::string::npos;
  const std::string name = fold_case(text.substr(0, colon));
  const std::string value = has_colon ? fold_case(text.substr(colon + 1)) : "";
  const CodecTraits* traits = std::ranges::find(kCodecs, name, &CodecTraits::name);
  if (traits == std::end(kCodecs) || (has_colon && traits->parameter == Parameter::kNone)) {
    throw Error("unknown codec '" + std::string(spec) + "'; the codecs are " + list_of_codecs());
  }
  Codec codec{.kind = traits->kind, .channel_axis = channel_axis};
  switch (traits->parameter) {
    case Parameter::kNone:
      break;
    case Parameter::kBits:
      codec.bits = parse_bits(value, spec);
      break;
    case Parameter::kBound:
      codec.bound = parse_bound(value, spec);
      break;
    case Parameter::kRate:
      codec.rate = parse_rate(value, spec);
      break;
    case Parameter::kQp:
      codec.qp = parse_qp(value, spec);
      break;
  }
  return codec;
}

std::string Codec::spec() const {
  const CodecTraits& traits = traits_of(kind);
  std::string text(traits.name);
  switch (traits.parameter) {
    case Parameter::kNone:
      break;
    case Parameter::kBits:
      text.append(":").append(std::to_string(bits));
      break;
    case Parameter::kBound:
      text.append(":").append(digits_of(bound));
      break;
    case Parameter::kRate:
      text.append(":").append(digits_of(rate));
      break;
    case Parameter::kQp:
      text.append(":").append(std::to_string(qp));
      break;
  }
  return text;
}

bool Codec::is_lossy() const {
  const Loss loss = traits_of(kind).loss;
  return loss == Loss::kAlways || (loss == Loss::kUnlessBoundIsZero && bound > 0);
}

bool Codec::is_host_driven() const { return traits_of(kind).is_host_driven; }
bool Codec::uses_profile() const { return traits_of(kind).uses_profile; }
bool Codec::needs_context() const { return traits_of(kind).needs_context; }
bool Codec::knows_size() const { return traits_of(kind).knows_size; }
bool Codec::runs_in_graph() const { return traits_of(kind).runs_in_graph; }
bool Codec::takes(DType dtype) const { return traits_of(kind).dtypes.contains(dtype); }

bool takes_every_lossy_codec(DType dtype) {
  return std::ranges::all_of(kCodecs, [dtype](const CodecTraits& traits) {
    return traits.loss == Loss::kNever || traits.dtypes.contains(dtype);
  });
}

}  // namespace widelane
