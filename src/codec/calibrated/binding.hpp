// Matches a caller's layers with a profile's groups and a frame's header, and cuts up the work.
#pragma once

#include <vector>

#include "codec/calibrated/residence.hpp"

namespace widelane::calibrated {

struct BoundGroup {
  u32 index;  ///< In the profile.
  std::vector<Plane> planes;
  std::vector<u8> levels{};
  /// All of its tokens, with no pointers yet.
  Section whole{};
  /// Bytes that earlier groups take of each exact token.
  u64 exact_before = 0;

  [[nodiscard]] u64 row_bytes() const {
    return u64{whole.values()} * (whole.number == Number::kFloat32 ? 4 : 2);
  }
};

struct Binding {
  Profile::State* profile;
  Device device;
  DType dtype;
  u32 tokens;
  std::vector<BoundGroup> groups{};
  /// Bytes in one exact token, over all of the frame's groups.
  u64 exact_row_bytes = 0;

  /// Throws an Error that names what does not fit.
  Binding(const Profile& of, std::span<const KvLayer> layers, bool are_written);
  /// Throws unless a frame with this header holds the groups.
  void follow(const KvHeader& header);
};

/// What an encoder knows before it starts.
struct Draft {
  KvHeader header;
  std::vector<std::byte> written;
  KvLayout layout;
  std::vector<u8> sinks;

  /// Has the binding follow the header.
  Draft(Binding& binding, float step, KvCoder coder, const KvTokens& tokens);
};

/// Runs of whole chunks, with about `values` values in each. Those for video are one chunk each.
std::vector<Section> cut(const Section& whole, u64 values);
/// The tokens that are marked.
ExactTokens exact_tokens(std::span<const u8> marks);

}  // namespace widelane::calibrated
