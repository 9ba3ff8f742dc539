// Matches the caller's layers to a profile's groups and a frame's header, and cuts the work into
// sections.
#pragma once

#include <vector>

#include "codec/calibrated/residence.hpp"

namespace widelane::calibrated {

struct BoundGroup {
  u32 index;  ///< The group's index in the profile.
  std::vector<Plane> planes;
  std::vector<u8> levels{};
  /// A section with all of the group's tokens. Its pointers are not set yet.
  Section whole{};
  /// Its place among the frame's groups.
  u32 place = 0;
};

struct Binding {
  Profile::State* profile;
  Device device;
  DType dtype;
  u32 tokens;
  std::vector<BoundGroup> groups{};
  /// The values of a token in each of the frame's groups, which may be more than those above.
  std::vector<u32> frame_values{};

  /// Finds the groups that the layers make up. Throws an Error that names any layer that does not
  /// fit the profile.
  Binding(const Profile& of, std::span<const KvLayer> layers, bool are_written);
  /// Takes each group's rank, step and first chunk from the header. Throws unless a frame with this
  /// header holds all the groups.
  void follow(const KvHeader& header);
};

/// The parts of a frame that are known before encoding starts.
struct Draft {
  KvHeader header;
  std::vector<std::byte> written;
  KvLayout layout;
  std::vector<float> priorities;  ///< See Section::priorities.

  /// Builds the header, and calls binding.follow() with it.
  Draft(Binding& binding, float step, KvCoder coder, const KvTokens& tokens);
  /// Does that again, for another step and other ranks.
  void revise(Binding& binding, float step, std::span<const u32> ranks);
};

/// Cuts a section into runs of whole chunks, with about `values` values in each. With video, each
/// section is one chunk.
std::vector<Section> cut(const Section& whole, u64 values);

}  // namespace widelane::calibrated
