// What each codec is. The table in codec.cpp has one row for each, and the methods of Codec, the
// frame's header and its layout all answer from that row.
#pragma once

#include <string_view>

#include "format/coder.hpp"
#include "widelane/codec.hpp"

namespace widelane {

/// The field of Codec that the text after the colon sets. The other three must be zero.
enum class Parameter : u8 { kNone, kBits, kBound, kRate, kQp };

/// When a codec changes values.
enum class Loss : u8 { kNever, kAlways, kUnlessBoundIsZero };

struct DTypeSet {
  bool (*contains)(DType dtype);
  std::string_view description;  ///< For error messages.
};

struct CodecTraits {
  Codec::Kind kind;
  std::string_view name;
  std::string_view usage;  ///< How a list of the codecs shows it, such as "bounded:ERR".
  Parameter parameter = Parameter::kNone;
  DTypeSet dtypes;
  /// Picks the chunk coder for a dtype that the codec takes. It is null if no ordinary frame has
  /// this codec in its header.
  Coder (*coder_for)(DType dtype) = nullptr;
  Loss loss = Loss::kNever;
  /// Whether the frame depends on Codec::channel_axis.
  bool uses_channel_axis = false;
  // The methods of Codec with the same names say what these mean.
  bool knows_size = false;
  bool runs_in_graph = false;
  bool is_host_driven = false;
  bool uses_profile = false;
  bool needs_context = false;
};

/// A number that names no codec, as in a damaged file, gets a row with no coder and no abilities.
const CodecTraits& traits_of(Codec::Kind kind);

/// Throws unless the codec's own parameter is in range and the other parameters are zero.
void check_parameters(const Codec& codec);

}  // namespace widelane
