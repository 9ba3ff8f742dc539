// KV caches as serving engines keep them: in blocks of tokens that lie anywhere in a pool.
//
// Both calls start after the work queued on the stream, and return when they are done. Any thread
// may call; neither can be captured in a CUDA graph.
//
// The blocks of all layers are gathered a segment at a time, in one launch, while the link carries
// other segments. The whole range is copied on its device only under a profile, video or bounded,
// and for integers. transfer.hpp has the forms that do not wait.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "widelane/calibrated.hpp"
#include "widelane/frame.hpp"

namespace widelane {

struct PagedLayer {
  /// Its number in the model.
  int layer = 0;
  /// [blocks, heads, tokens in a block, channels], with any strides. A cache that is not paged is
  /// one block.
  TensorView keys{};
  /// Without a shape if the layer has one tensor only.
  TensorView values{};
  /// Of a tensor-parallel rank.
  int first_head = 0;
  /// Keeps it lossless under any codec, as latent attention needs. So are dtypes that `fixed`
  /// does not take, such as fp8, and layers that a profile leaves out.
  bool is_exact = false;
  /// Which block table it follows: 0 for the cache's `blocks`, and N for `more_blocks[N - 1]`.
  int group = 0;
};

/// One sequence's cache.
struct PagedKv {
  /// They share a device. Those of one group also share the number of tokens in a block.
  std::vector<PagedLayer> layers;
  /// Which block holds the sequence's first tokens, which the next, and so on.
  std::vector<std::int64_t> blocks{0};
  Stream stream{};
  /// The block tables of further groups, for an engine that allocates some layers apart.
  std::vector<std::vector<std::int64_t>> more_blocks{};
  /// What the tables hold in place of a block that the engine has freed, as behind a sliding
  /// window. Decoding skips those tokens, and encoding refuses them.
  std::optional<std::int64_t> null_block{};
  /// Lets `fixed:2` to `fixed:5` code float8 e4m3fn and e5m2 layers, by way of bfloat16. At more
  /// bits, lossless is as small. Frames decode only under the setting that they were encoded with.
  bool widens_float8 = false;

  [[nodiscard]] const std::vector<std::int64_t>& blocks_of(int group) const {
    return group == 0 ? blocks : more_blocks.at(group - 1);
  }
};

/// The tokens from `first` up to `last`.
struct TokenRange {
  std::int64_t first = 0;
  std::int64_t last = 0;

  [[nodiscard]] std::int64_t size() const { return last - first; }
  bool operator==(const TokenRange&) const = default;
};

struct PagedCoding {
  Codec codec{};
  /// For calibrated, and for video if it is to use one.
  std::optional<Profile> profile{};
};

/// Layers that are alike share a frame.
using PagedFrames = std::vector<std::variant<Frame, KvFrame>>;

/// The frames land in host memory, pinned if they come from a GPU. Only a profile needs `tokens`,
/// which are those of the range.
WIDELANE_API PagedFrames encode_pages(const PagedKv& kv, TokenRange range,
                                      const PagedCoding& coding, const KvTokens& tokens = {});

/// `range` is where the frames' tokens belong, of which only those within `wanted` are written. If
/// a frame is damaged, or is not of these layers, it throws, and each value in the pool is either
/// as it was or restored.
WIDELANE_API void decode_pages(const PagedFrames& frames, TokenRange range,
                               const PagedCoding& coding, const PagedKv& kv,
                               std::optional<TokenRange> wanted = {});

}  // namespace widelane
