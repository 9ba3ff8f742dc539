// Decode attention where the KV lives. docs/attention.md is the guide.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "widelane/codec.hpp"
#include "widelane/tensor.hpp"

namespace widelane {

/// Sequences of keys and values on one device, in pages of 512 tokens. A sequence is one layer's
/// part of one request, under a number of the caller's choosing. One thread may use it at a time.
///
/// Tensors are bfloat16, float16 or float32, on that device, with channels next to each other. On a
/// GPU, calls queue their work on `stream`, which must outlive the cache, and cannot be captured in
/// a CUDA graph.
class WIDELANE_API AttentionCache {
 public:
  /// `codec` is raw or fixed. Under fixed, a page is coded once it is full, and never restored.
  AttentionCache(const Codec& codec, std::size_t capacity_bytes, Device device = {},
                 Stream stream = {});
  AttentionCache(AttentionCache&&) noexcept;
  AttentionCache& operator=(AttentionCache&&) noexcept;
  ~AttentionCache();

  /// Both are [heads, tokens, head size]. A head has up to 512 channels, and under fixed a multiple
  /// of 64. If there is no room, it throws and changes nothing.
  void append(std::int64_t sequence, const TensorView& keys, const TensorView& values);
  /// The two share their pages until they differ.
  void copy(std::int64_t from, std::int64_t to);
  /// Keeps the first `tokens`.
  void crop(std::int64_t sequence, std::int64_t tokens);
  /// Frees the pages that end before `token`, which no query may reach afterwards.
  void forget_before(std::int64_t sequence, std::int64_t token);
  void release(std::int64_t sequence);

  /// A sequence's tokens from `first` on. One that has never been appended to has none.
  struct Reach {
    std::int64_t sequence;
    std::int64_t first = 0;
  };

  /// `queries` and `outputs` are [reaches, heads, queries a head, head size], and `log_sum_exps` is
  /// dense float32 without the last axis. Without tokens, they are 0 and minus infinity.
  void attend(std::span<const Reach> reaches, const TensorView& queries, float scale,
              const TensorView& outputs, const TensorView& log_sum_exps) const;

  [[nodiscard]] std::size_t bytes() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace widelane
