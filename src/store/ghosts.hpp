// A ghost list, as in ARC and S3-FIFO: the ids that a tier has recently removed. A chunk that is
// added again while it is on the list counts as reused.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "format/checksum.hpp"
#include "store/keys.hpp"

namespace widelane::storage {

/// The list is two blocked Bloom filters. When the newer is full, the older is cleared and they
/// swap roles.
class Ghosts {
 public:
  /// The list remembers three to six times `tier_size` ids, where that is the number of chunks in
  /// the tier.
  void add(Id id, std::size_t tier_size) {
    if (adds_left_ == 0) {
      adds_left_ = 3 * std::max<std::size_t>(tier_size, 16);
      std::swap(filters_[0], filters_[1]);
      filters_[0].assign(adds_left_ / 3, 0);
    }
    --adds_left_;
    filters_[0][hash_of(id) % filters_[0].size()] |= bits_of(id);
  }

  [[nodiscard]] bool may_have(Id id) const {
    return std::ranges::any_of(filters_, [&](const std::vector<u64>& words) {
      return !words.empty() && (~words[hash_of(id) % words.size()] & bits_of(id)) == 0;
    });
  }

 private:
  static u64 hash_of(Id id) { return scramble(scramble(id.low) + id.high); }

  static u64 bits_of(Id id) {
    u64 bits = 0;
    for (u64 hash = scramble(hash_of(id)), i = 0; i < 6; ++i, hash >>= 6)
      bits |= u64{1} << (hash & 63);
    return bits;
  }

  std::array<std::vector<u64>, 2> filters_;
  std::size_t adds_left_ = 0;
};

}  // namespace widelane::storage
