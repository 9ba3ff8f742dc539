// One layer's keys and values of one request.
#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "attention/launch.hpp"
#include "format/layout.hpp"

namespace widelane::attention {

struct Form {
  DType dtype;
  u32 heads;
  u32 channels;

  [[nodiscard]] u32 strips() const { return ceil_div(channels, kTileColumns); }
  /// The shape of a page as a tensor, which is how `fixed` codes it.
  [[nodiscard]] Shape shape() const { return {2 * heads * strips(), kPageTokens, kTileColumns}; }
  bool operator==(const Form&) const = default;
};

/// The bytes of a page. Copies of a sequence share them until one of the copies appends to the
/// page.
struct Memory {
  std::shared_ptr<std::byte> bytes;
  /// The layout, if the bytes are a `fixed` frame and not raw.
  std::optional<Layout> layout{};
};

struct Page {
  std::shared_ptr<Memory> memory;
  std::int64_t first;
  u32 tokens;

  [[nodiscard]] std::int64_t last() const { return first + tokens; }
  /// One head's part of this page, leaving out the sequence's tokens before `from`.
  [[nodiscard]] HeadPage of_head(const Form& form, u32 head, std::int64_t from) const;
};

struct Sequence {
  Form form;
  std::deque<Page> pages{};
  std::int64_t tokens = 0;
};

/// Returns the view's strides in bytes. Throws unless it has this rank, and a dtype and layout that
/// the kernels take.
Shape byte_strides(const TensorView& view, std::size_t rank, const char* name);
Vectors vectors_of(const TensorView& view, const Shape& strides);

struct Reached {
  /// Null if there are no tokens to attend to.
  const Sequence* sequence;
  std::int64_t first;
};

void attend_on_cpu(std::span<const Reached> reaches, const TensorView& queries, float scale,
                   const TensorView& outputs, float* log_sum_exps);
void attend_on_gpu(std::span<const Reached> reaches, const TensorView& queries, float scale,
                   const TensorView& outputs, float* log_sum_exps, Stream stream);

}  // namespace widelane::attention
