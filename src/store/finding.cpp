// A lookup asks the tiers, the nearest first, for the longest stored prefix of a sequence.
#include <algorithm>

#include "core/strided.hpp"
#include "store/requests.hpp"

namespace widelane::storage {
namespace {

// A prefix with a state can end before the last full chunk that is found, if other saved prompts
// share more of the tokens. So its ending is also sought up to this many chunks earlier.
constexpr std::size_t kChunksBack = 2;

/// The lookups of one request. A tier that fails is not asked again during the request.
class Search {
 public:
  explicit Search(Store::State& store) : store_(store) {
    for (Level& level : store.levels) levels_.push_back(&level);
  }

  /// Returns the longest run of `keys`, from the first, that the tiers hold between them.
  std::vector<Piece> leading(std::span<const ChunkKey> keys) {
    std::vector<std::optional<Piece>> found(keys.size());
    for (Level*& level : levels_) {
      const auto first = static_cast<std::size_t>(
          std::ranges::find(found, false, &std::optional<Piece>::has_value) - found.begin());
      for (auto& [i, piece] : ask(level, keys.subspan(first))) {
        if (!found[first + i]) found[first + i] = std::move(piece);
      }
    }
    std::vector<Piece> pieces;
    for (auto& piece : found) {
      if (!piece) break;
      pieces.push_back(std::move(*piece));
    }
    return pieces;
  }

  /// Returns the last of `keys` that any tier holds.
  std::optional<Piece> longest(std::span<const ChunkKey> keys) {
    std::optional<Piece> best;
    for (Level*& level : levels_) {
      if (auto found = ask(level, keys); !found.empty()) {
        keys = keys.subspan(found.back().first + 1);
        best = std::move(found.back().second);
      }
    }
    return best;
  }

 private:
  std::vector<std::pair<std::size_t, Piece>> ask(Level*& level, std::span<const ChunkKey> keys) {
    std::vector<std::pair<std::size_t, Piece>> pieces;
    if (level == nullptr || keys.empty()) return pieces;
    auto found = store_.find(*level, keys);
    if (!found) level = nullptr;
    for (std::size_t i = 0; found && i < keys.size(); ++i) {
      if (auto& entry = (*found)[i])
        pieces.emplace_back(i, Piece{keys[i], level, std::move(*entry)});
    }
    return pieces;
  }

  Store::State& store_;
  std::vector<Level*> levels_;
};

}  // namespace

Store::Hit::State find_prefix(Store::State& store, const Prefix& prefix, std::int64_t most,
                              bool is_counted) {
  const Chain chain(prefix, store.options);
  most = std::clamp<std::int64_t>(most, 0, std::ssize(prefix.tokens));
  if (is_counted) store.counters.add(Counter::kAskedTokens, "", most);
  const std::int64_t size = chain.chunk_tokens();
  store.apply_clear_logs();
  const u64 clears_applied = store.clears_applied;
  Search search(store);
  // A chunk that extends past `most` can be loaded in part. A state cannot, since it belongs to the
  // chunk's last token.
  const auto wanted = std::min<std::size_t>(chain.full().size(),
                                            prefix.has_state ? most / size : ceil_div(most, size));
  std::vector<Piece> pieces = search.leading(std::span(chain.full()).first(wanted));
  if (prefix.has_state) {
    std::vector<ChunkKey> endings;
    for (std::size_t chunks = pieces.size() - std::min(pieces.size(), kChunksBack);
         chunks <= pieces.size(); ++chunks) {
      std::ranges::copy(chain.endings(chunks, most), std::back_inserter(endings));
    }
    const auto ending = search.longest(endings);
    pieces.resize(ending ? ending->key.range.first / size : 0);
    if (ending) pieces.push_back(*ending);
  } else if (std::ssize(pieces) * size < most) {
    if (auto ending = search.longest(chain.endings(pieces.size(), kMaxElements)))
      pieces.push_back(std::move(*ending));
  }
  const std::int64_t tokens = pieces.empty() ? 0 : std::min(pieces.back().key.range.last, most);
  return {store.serial, std::move(pieces), tokens, clears_applied};
}

}  // namespace widelane::storage
