// Attention on a GPU. The pages that the queries attend to are grouped by dtype and bits, and each
// group takes one launch.
#include <algorithm>
#include <cstring>
#include <vector>

#include "attention/sequence.hpp"
#include "core/gpu.hpp"

namespace widelane::attention {
namespace {

/// Queries are processed in several passes if their partial results would exceed this size.
constexpr u64 kPartialBytes = 64 << 20;

struct Kind {
  /// Any one of the pages, which gives the dtype and layout that they all have.
  HeadPage example;
  std::vector<PageEntry> pages;
};

}  // namespace

Vectors vectors_of(const TensorView& view, const Shape& strides) {
  const std::size_t rank = strides.size();
  return {static_cast<std::byte*>(view.data), rank == 4 ? strides[0] : 0, strides[rank - 3],
          strides[rank - 2], traits_of(view.dtype).number};
}

void attend_on_gpu(std::span<const Reached> reaches, const TensorView& queries, float scale,
                   const TensorView& outputs, float* log_sum_exps, Stream stream) {
  if (size_of(queries.dtype, queries.shape) == 0) return;
  std::vector<Kind> kinds;
  std::vector<u32> row_slots{0};
  for (const auto& [sequence, first] : reaches) {
    const auto row = static_cast<u32>(row_slots.size() - 1);
    row_slots.push_back(row_slots.back());
    if (sequence == nullptr) continue;
    for (auto page = std::ranges::upper_bound(sequence->pages, first, {}, &Page::last);
         page != sequence->pages.end(); ++page) {
      const HeadPage own = page->of_head(sequence->form, 0, first);
      const auto alike = std::ranges::find_if(kinds, [&](const Kind& kind) {
        return kind.example.number == own.number && kind.example.bits == own.bits;
      });
      (alike != kinds.end() ? *alike : kinds.emplace_back(own))
          .pages.push_back({own.keys, row, row_slots.back()++, own.first, own.last});
    }
  }

  Pass pass{};
  pass.queries = vectors_of(queries, byte_strides(queries, 4, "the queries"));
  pass.outputs = vectors_of(outputs, byte_strides(outputs, 4, "the outputs"));
  pass.log_sum_exps = log_sum_exps;
  pass.rows = reaches.size();
  pass.heads = queries.shape[1];
  pass.each = queries.shape[2];
  pass.channels = queries.shape[3];
  pass.strips = ceil_div(pass.channels, kTileColumns);
  pass.scale = scale;
  const u64 query_bytes =
      u64{std::max(row_slots.back(), pass.rows)} * pass.heads * pass.stride() * sizeof(float);
  const auto at_once = static_cast<u32>(std::min<u64>(
      pass.each, std::max<u64>(kPartialBytes / query_bytes / kQueries, 1) * kQueries));

  std::vector<std::byte> tables;
  const auto add = [&](const auto& table) {
    const auto bytes = std::as_bytes(std::span(table));
    tables.insert(tables.end(), bytes.begin(), bytes.end());
  };
  for (const Kind& kind : kinds) add(kind.pages);
  add(row_slots);
  const gpu::Memory memory =
      gpu::allocate(pad16(tables.size()) + at_once * query_bytes, queries.device, stream);
  gpu::copy(memory.get(), tables.data(), tables.size(), stream);
  const auto* const pages = reinterpret_cast<const PageEntry*>(memory.get());
  pass.row_slots = reinterpret_cast<const u32*>(pages + row_slots.back());
  pass.partials = reinterpret_cast<float*>(memory.get() + pad16(tables.size()));

  for (; pass.first_query < pass.each; pass.first_query += at_once) {
    pass.count = std::min(at_once, pass.each - pass.first_query);
    pass.pages = pages;
    for (const Kind& kind : kinds) {
      pass.number = kind.example.number;
      pass.bits = kind.example.bits;
      pass.tile_bytes = kind.example.tile_bytes;
      pass.parts = kind.example.parts;
      launch_attention(pass, kind.pages.size(), stream);
      pass.pages += kind.pages.size();
    }
    launch_merge(pass, stream);
  }
}

}  // namespace widelane::attention
