// A frame's last chunk, which holds the tokens that go round the profile: some exactly, and the
// rest by `fixed:8`. Their values replace those that the coefficients give. docs/kv-formats.md has
// its layout.
#pragma once

#include <vector>

#include "codec/calibrated/binding.hpp"

namespace widelane::calibrated {

class Outliers {
 public:
  /// Both lists rise. The binding must outlive it.
  Outliers(const Binding& binding, std::vector<u32> exact, std::vector<u32> fixed);
  /// Throws FormatError unless the chunk is intact, and its lists agree with its length.
  static Outliers read(const Binding& binding, const KvFrame::State& frame);

  [[nodiscard]] u64 bytes() const { return frames_at(binding_->frame_values.size()); }
  /// Writes all of the chunk but the tokens' values. `chunk` is on the host.
  void write_lists(std::byte* chunk) const;
  /// Completes a frame that lacks only the last entry of its index.
  void seal(std::span<std::byte> frame, const KvLayout& layout) const;

  // `groups` has a whole section for each of the binding's groups. The binding's device must be
  // able to reach their planes, `chunk` and `status`. On a GPU these only queue their work.
  void encode(std::span<const Section> groups, std::byte* chunk, Stream stream) const;
  void decode(std::span<const Section> groups, const std::byte* chunk, Status* status,
              Stream stream) const;

 private:
  // Offsets in the chunk. `place` is a group's place in the frame, or the number of groups.
  [[nodiscard]] u64 rows_at(std::size_t place) const;
  [[nodiscard]] u64 fixed_list_at() const;
  [[nodiscard]] u64 frames_at(std::size_t place) const;

  void run(std::span<const Section> groups, std::byte* chunk, Direction direction, Status* status,
           Stream stream) const;

  const Binding* binding_;
  std::vector<u32> exact_;
  std::vector<u32> fixed_;
};

}  // namespace widelane::calibrated
