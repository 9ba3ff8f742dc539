// The `calibrated` codec: a model's KV cache at a bit or two a value, with the help of a profile
// that `widelane calibrate` made for that model.
//
// Its frames are always in host memory. The calls start after the work queued on their stream and
// return when they are done. Any thread may call; none can be captured in a CUDA graph.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "widelane/codec.hpp"
#include "widelane/tensor.hpp"

namespace widelane {

inline constexpr double kLeastCalibratedBits = 0.1;
inline constexpr double kMostCalibratedBits = 8;

/// Immutable. Copies share its bytes, and the parts of it that have been placed on devices.
class WIDELANE_API Profile {
 public:
  /// Both throw FormatError unless the bytes are one whole, undamaged profile.
  static Profile load(const std::filesystem::path& path);
  explicit Profile(std::vector<std::byte> bytes);

  /// What frames name their profile by.
  [[nodiscard]] std::uint64_t fingerprint() const;
  /// JSON: the model's name and fingerprints, its parallel layout, and the layers left out.
  [[nodiscard]] std::string_view notes() const;
  [[nodiscard]] std::span<const std::byte> bytes() const;
  /// What it holds on a device for computing, which grows with the highest rate used there.
  [[nodiscard]] std::size_t resident_bytes(Device device) const;

  struct State;

 private:
  friend struct Inside;
  [[nodiscard]] State& state() const { return *state_; }

  std::shared_ptr<State> state_;
};

/// One layer's cache for one sequence, or a tensor-parallel rank's heads of it.
struct KvLayer {
  int layer = 0;
  /// [heads, tokens, head size], with any strides: bfloat16, float16 or float32.
  TensorView keys{};
  TensorView values{};
  int first_head = 0;
};

struct KvTokens {
  std::span<const std::int64_t> ids;
  /// One for each token, as RoPE saw them.
  std::span<const std::int64_t> positions;
  /// Whether nothing came before these tokens, whatever their positions.
  bool opens_sequence = false;
};

/// Some layers of a range of tokens, coded. Copies share its bytes.
class WIDELANE_API KvFrame {
 public:
  /// Takes exactly one frame, without copying it; `owner` is kept to hold the bytes. Throws
  /// FormatError unless the header, the index and the length agree.
  static KvFrame view(std::span<const std::byte> bytes, std::shared_ptr<const void> owner = {});

  [[nodiscard]] std::span<const std::byte> bytes() const;
  [[nodiscard]] DType dtype() const;
  [[nodiscard]] std::int64_t tokens() const;
  /// The fingerprint of the profile that decodes it.
  [[nodiscard]] std::uint64_t profile() const;

  struct State;

 private:
  friend struct Inside;
  [[nodiscard]] const State& state() const { return *state_; }

  std::shared_ptr<const State> state_;
};

/// `codec` is calibrated, or video to have the video engines carry the profile's transform.
/// `layers` share a dtype and a device, and make up whole groups of the profile. They must be what
/// the profile's model computed for `tokens`, which nothing here can check. From a GPU, the frame
/// lands in pinned memory.
///
/// The encoder measures what it loses. Text unlike the profile's calibration gets more bits than
/// the codec asks for, and can take a second pass.
WIDELANE_API KvFrame encode_kv(const Profile& profile, const Codec& codec,
                               std::span<const KvLayer> layers, const KvTokens& tokens,
                               Stream stream = {});

/// Like encode_kv() under calibrated, but takes the quantiser's step and not a rate in bits. A
/// calibration uses it to measure the rate that each step gives.
WIDELANE_API KvFrame encode_kv_at(const Profile& profile, float step,
                                  std::span<const KvLayer> layers, const KvTokens& tokens,
                                  Stream stream = {});

/// Restores all of the frame's groups, or some of them, into `layers`. If it finds a damaged chunk
/// it throws FormatError, and the tokens of that chunk are NaN.
WIDELANE_API void decode_kv(const Profile& profile, const KvFrame& frame,
                            std::span<const KvLayer> layers, Stream stream = {});

}  // namespace widelane
