#include "files/report.hpp"

#include <algorithm>

namespace widelane::files {

std::vector<TensorCost> costs_of(std::span<const TensorEntry> tensors,
                                 std::span<const Extent> extents) {
  std::vector<TensorCost> costs;
  costs.reserve(tensors.size());
  std::uint64_t start = 0;  // Of extents.front(), in the member.
  for (const TensorEntry& tensor : tensors) {
    TensorCost& cost = costs.emplace_back();
    const std::uint64_t end = tensor.offset + tensor.bytes;
    for (std::uint64_t at = tensor.offset; at < end;) {
      while (start + extents.front().content_bytes <= at) {
        start += extents.front().content_bytes;
        extents = extents.subspan(1);
      }
      const Extent& extent = extents.front();
      const std::uint64_t part = std::min(end, start + extent.content_bytes) - at;
      // Rounded up, so that no tensor with bytes appears to be free.
      cost.packed_bytes +=
          (part * extent.packed_bytes + extent.content_bytes - 1) / extent.content_bytes;
      cost.lossy = cost.lossy || extent.lossy;
      at += part;
    }
  }
  return costs;
}

}  // namespace widelane::files
