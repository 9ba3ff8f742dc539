// What a file holds, and what each tensor costs in it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "files/layout.hpp"
#include "files/pack_record.hpp"
#include "widelane/codec.hpp"

namespace widelane::files {

struct TensorCost {
  /// Small tensors share a record, and are each charged a part of it.
  std::uint64_t packed_bytes = 0;
  bool lossy = false;
};

struct MemberReport {
  std::string name{};
  std::vector<TensorEntry> tensors{};
  /// One for each tensor; none if the file is not coded.
  std::vector<TensorCost> costs{};
};

struct Report {
  /// "pack", "frame", or the name of a Container.
  std::string_view kind{};
  /// What unpacking gives: the name of a Container, or "tensor" for a frame.
  std::string_view container{};
  /// Absent if the file is not coded.
  std::optional<Codec> codec{};
  std::uint64_t original_bytes = 0;
  std::uint64_t packed_bytes = 0;
  std::vector<MemberReport> members{};
  /// The encoder that wrote the first `video` frame, if there is one and the file has been read.
  std::string video_encoder{};
  /// Options that turned out to have no effect, and files that were left out.
  std::vector<std::string> warnings{};
};

/// Divides the cost of a member's records among its tensors. The records cover the member from its
/// first byte.
std::vector<TensorCost> costs_of(std::span<const TensorEntry> tensors,
                                 std::span<const Extent> extents);

}  // namespace widelane::files
