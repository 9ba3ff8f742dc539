// Store's requests: saving, finding, loading and discarding prefixes.
#include "widelane/store.hpp"

#include <unistd.h>

#include <algorithm>
#include <numeric>
#include <ranges>
#include <set>
#include <utility>

#include "core/inside.hpp"
#include "core/strided.hpp"
#include "link/pages.hpp"
#include "link/pinned_pool.hpp"
#include "store/loading.hpp"
#include "store/mirror.hpp"
#include "store/pool_tier.hpp"
#include "store/transfer_window.hpp"
#include "widelane/interrupt.hpp"
#include "widelane/link.hpp"

namespace widelane {
namespace {

using namespace storage;

// A prefix with a state can end before the last full chunk that is found, if other saved prompts
// share more of the tokens. So its ending is also sought up to this many chunks earlier.
constexpr std::size_t kChunksBack = 2;

/// An ending is always lossless. A longer prefix will encode its tokens again, and each lossy pass
/// would add to their error.
PagedCoding coding_of(const ChunkKey& key, const StoreOptions& options) {
  if (options.coding.codec.is_lossy() && key.is_ending(options.chunk_tokens)) return {};
  return options.coding;
}

Transfer start_coding(const Store::State& store, const Prefix& prefix, const ChunkKey& key,
                      const PagedKv& kv) {
  const auto [first, last] = key.range;
  std::vector<std::int64_t> positions(last - first);
  std::iota(positions.begin(), positions.end(), first);
  if (!prefix.positions.empty())
    std::copy_n(&prefix.positions[first], positions.size(), positions.begin());
  const KvTokens tokens{std::span(prefix.tokens).subspan(first, last - first), positions,
                        first == 0};
  return save_pages(kv, key.range, coding_of(key, store.options), tokens, Mode::kBackground);
}

ChunkPtr finish_coding(Store::State& store, const Prefix& prefix, const ChunkKey& key,
                       const PagedKv& kv, std::span<const TensorView> state, PagedFrames frames) {
  u64 bytes = bytes_a_token(kv) * key.range.size();
  if (!key.has_state) state = {};
  for (const TensorView& tensor : state) {
    frames.emplace_back(encode(tensor, {}, Device::cpu(), kv.stream));
    bytes += size_of(tensor.dtype, tensor.shape);
  }
  auto chunk =
      std::make_shared<Chunk>(key.label, prefix.model_name, std::move(frames), state.size());
  store.counters.add(Counter::kKvBytes, "", bytes);
  store.counters.add(Counter::kCodedBytes, "", chunk->size());
  store.counters.add(Counter::kSavedBytes, "", bytes - std::min(bytes, chunk->size()));
  return chunk;
}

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

/// Opens each tier in the way that the options ask for.
Store open_with_options(const std::vector<std::string>& tiers, StoreOptions options) {
  // The store does not keep the callback, which may refer to its caller's locals.
  const auto open_pool = std::exchange(options.open_pool, nullptr);
  const auto open_built_in = options.mirrors_memory_tiers ? open_mirrored_tier : open_tier;
  return open_store(tiers, std::move(options), [&](std::string_view spec, double timeout) {
    if (auto backend = open_pool ? open_pool(spec, timeout) : nullptr)
      return pool_tier(std::move(backend));
    return open_built_in(spec, timeout);
  });
}

}  // namespace

Store storage::open_store(std::vector<std::string> specs, StoreOptions options,
                          const Opener& open) {
  return Inside::make<Store>(
      std::make_unique<Store::State>(std::move(specs), std::move(options), open));
}

Store::Store(const std::vector<std::string>& tiers, StoreOptions options)
    : Store(open_with_options(tiers, std::move(options))) {}

Store::Store(std::unique_ptr<State> state) : state_(std::move(state)) {}
Store::Store(Store&&) noexcept = default;

Store& Store::operator=(Store&& other) noexcept {
  std::swap(state_, other.state_);
  return *this;
}

Store::~Store() {
  // A forked child leaks the state, because the destructor would wait for threads that the child
  // does not have.
  if (state_ && state_->process != getpid()) std::ignore = state_.release();
}

Store::State& Store::state() const {
  if (!state_) throw Error("the store has been moved from");
  if (state_->process != getpid())
    throw Error("a store does not survive a fork: open another in the child");
  return *state_;
}

void Store::save(const Prefix& prefix, const PagedKv& kv, std::span<const TensorView> state) {
  State& store = this->state();
  const std::vector<ChunkKey> keys = Chain(prefix, store.options).whole();
  validate(kv, {0, std::ssize(prefix.tokens)}, false);
  if (prefix.has_state == state.empty())
    throw Error("a prefix is saved with a state if, and only if, it has_state");
  store.apply_clear_logs();
  struct Need {
    std::vector<Level*> levels;
    bool is_stored = false;
    ChunkPtr on_host;
  };
  std::vector<Need> needs(keys.size());
  for (Level& level : store.levels) {
    const auto found = store.find(level, keys);
    if (!found) store.has_lost_a_write = true;
    std::vector<Name> held;
    for (std::size_t i = 0; found && i < keys.size(); ++i) {
      const auto& entry = (*found)[i];
      if (!entry || entry->bytes == 0) {
        needs[i].levels.push_back(&level);
        continue;
      }
      held.push_back(entry->name);
      needs[i].is_stored = true;
      if (entry->held && level.tier->kind() != Tier::Kind::kGpu) needs[i].on_host = entry->held;
    }
    State::touch(level, std::move(held), false);
  }
  const auto is_coded = [&](std::size_t i) {
    // A lossy chunk that some tier already holds is never encoded again. `kv` may have been decoded
    // from it, and a second pass would add to the error.
    const bool is_lossy = coding_of(keys[i], store.options).codec.is_lossy();
    return !needs[i].levels.empty() && !needs[i].on_host && !(needs[i].is_stored && is_lossy);
  };
  TransferWindow under_way(kv, store.options.chunk_tokens);
  std::size_t started = 0;
  const auto code = [&](std::size_t i) {
    ChunkPtr chunk;
    try {
      for (; started < keys.size() && under_way.has_room(); ++started) {
        if (is_coded(started))
          under_way.push(started, start_coding(store, prefix, keys[started], kv));
      }
      PagedFrames frames = under_way.pop().second.result();
      chunk = finish_coding(store, prefix, keys[i], kv, state, std::move(frames));
    } catch (const OutOfMemory&) {
      // The ram tiers have already unpinned their chunks. What is left to free is held by the later
      // transfers, and by the chunks in the write queues.
      under_way.clear();
      started = i + 1;
      store.drain();
      chunk = finish_coding(store, prefix, keys[i], kv, state,
                            start_coding(store, prefix, keys[i], kv).result());
    }
    // Stored chunks must leave enough pinned memory to encode the next one.
    return chunk->is_pinned() && !pinned_pool_can_spare(0) ? chunk->pageable_copy() : chunk;
  };
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (needs[i].levels.empty() || !(needs[i].on_host || is_coded(i))) continue;
    check_interrupt();
    const ChunkPtr chunk = needs[i].on_host ? needs[i].on_host : code(i);
    std::shared_ptr<const void> reservation;
    for (Level* level : needs[i].levels) store.put(*level, chunk, reservation, true);
  }
}

bool Store::flush() {
  State& store = state();
  for (Level& level : store.levels) {
    if (level.writer) level.writer->sync();
  }
  store.drain();
  bool is_whole = !store.has_lost_a_write.exchange(false);
  for (Level& level : store.levels) {
    if (level.writer && level.writer->take_failure()) is_whole = false;
  }
  return is_whole;
}

bool Store::has_queued_writes() const {
  return std::ranges::any_of(state().levels, [](const Level& level) {
    return level.writer && level.writer->has_chunks();
  });
}

void Store::finish_writes(double seconds) {
  State& store = state();
  const auto abandon = [&] {
    for (Level& level : store.levels) {
      if (level.writer) level.writer->abandon();
    }
  };
  try {
    if (!store.drain(now() + seconds)) abandon();
  } catch (const Interrupted&) {
    abandon();
    throw;
  }
}

std::int64_t Store::Hit::tokens() const { return state_ ? state_->tokens : 0; }

Store::Hit Store::find(const Prefix& prefix, std::int64_t most, bool is_counted) {
  State& store = state();
  const Chain chain(prefix, store.options);
  most = std::clamp<std::int64_t>(most, 0, std::ssize(prefix.tokens));
  if (is_counted) store.counters.add(Counter::kAskedTokens, "", most);
  const std::int64_t size = store.options.chunk_tokens;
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
  Hit hit;
  hit.state_ =
      std::make_shared<Hit::State>(store.serial, std::move(pieces), tokens, clears_applied);
  return hit;
}

std::int64_t Store::worth_fetching(const Hit& hit, std::int64_t first, const PrefillSpeed& speed) {
  if (hit.tokens() <= first) return first;
  const Hit::State& found = *hit.state_;
  if (found.store != state().serial) throw Error("the hit is another store's");
  std::int64_t best = first;
  double least = speed.seconds({first, found.tokens});
  double fetching = 0;
  for (const Piece& piece : found.pieces) {
    const std::int64_t last = std::min(piece.key.range.last, found.tokens);
    if (last <= first) continue;
    // A tier with no recent measurement counts as infinitely fast. Otherwise it would never be
    // read, and so never measured.
    if (!piece.entry.held)
      fetching +=
          static_cast<double>(piece.entry.bytes) / piece.level->observed.get().value_or(1e18);
    const bool can_stop = last == found.tokens || !found.pieces.back().key.has_state;
    if (const double seconds = fetching + speed.seconds({last, found.tokens});
        can_stop && seconds < least) {
      std::tie(best, least) = std::pair(last, seconds);
    }
  }
  if (best == first) {
    state().counters.add(Counter::kDecisions, "recompute", 1);
    state().note_reuse(found.pieces);
  }
  return best;
}

Store::Loaded Store::load(const Hit& hit, TokenRange range, const PagedKv& kv,
                          std::span<const TensorView> state, Recompute* recompute) {
  State& store = this->state();
  range.last = std::max(std::min(range.last, hit.tokens()), range.first);
  validate(kv, range, true);
  for (const TensorView& tensor : state) validate_target(tensor);
  if (range.size() == 0) return {range.first, range.first};
  const Hit::State& found = *hit.state_;
  if (found.store != store.serial) throw Error("the hit is another store's");
  if (found.pieces.back().key.has_state && (state.empty() || range.last < found.tokens)) {
    throw Error("a hit with a state is loaded to its end, and needs tensors for the state");
  }
  return load_pieces(store, found, {range, kv, state}, recompute);
}

void Store::discard(const Hit& hit) {
  State& store = state();
  if (hit.tokens() == 0) return;
  if (hit.state_->store != store.serial) throw Error("the hit is another store's");
  const std::vector<Piece>& pieces = hit.state_->pieces;
  store.counters.fault(pieces.front().level->name, "check",
                       "a stored prefix proved wrong, and is removed");
  std::vector<Name> names;
  std::set<Id> ids;
  for (const Piece& piece : pieces) ids.insert(names.emplace_back(piece.entry.name).id);
  // The farthest tier goes first, so that a concurrent load cannot promote a chunk into a tier that
  // has already been cleaned.
  for (Level& level : store.levels | std::views::reverse) {
    if (level.writer) {
      level.writer->withdraw([&](const Chunk& chunk) { return ids.contains(chunk.label().id()); });
      level.writer->await_withdrawn();
    }
    store.counters.attempt(level.name, "erase", [&] {
      std::vector<Entry> entries;
      for (auto& entry : level.tier->find(names)) {
        if (entry) entries.push_back(std::move(*entry));
      }
      level.tier->erase(entries);
    });
  }
}

std::string Store::metrics() const {
  State& store = state();
  for (const Level& level : store.levels)
    store.counters.set(Counter::kEvictions, level.name, level.tier->evictions());
  return store.counters.in_prometheus();
}

}  // namespace widelane
