// Store's public calls on prefixes.
#include "widelane/store.hpp"

#include <unistd.h>

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "core/inside.hpp"
#include "store/mirror.hpp"
#include "store/pool_tier.hpp"
#include "store/requests.hpp"
#include "widelane/interrupt.hpp"

namespace widelane {
namespace {

using namespace storage;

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
  save_prefix(this->state(), prefix, kv, state);
}

Transfer Store::save_async(std::vector<PagedPrefix> parts) {
  State& store = state();
  return store.saves.push(std::move(parts), [&store](std::span<const PagedPrefix> own) {
    for (const PagedPrefix& part : own) save_prefix(store, part.prefix, part.kv, part.state);
  });
}

bool Store::flush() {
  State& store = state();
  store.saves.drain();
  for (Level& level : store.levels) {
    if (level.writer) level.writer->sync();
  }
  store.drain();
  bool is_whole = !store.has_lost_a_write.exchange(false);
  if (store.saves.take_failure()) is_whole = false;
  for (Level& level : store.levels) {
    if (level.writer && level.writer->take_failure()) is_whole = false;
  }
  return is_whole;
}

bool Store::has_queued_writes() const {
  return !state().saves.empty() || std::ranges::any_of(state().levels, [](const Level& level) {
    return level.writer && level.writer->has_chunks();
  });
}

void Store::finish_writes(double seconds) {
  State& store = state();
  const auto abandon = [&] {
    store.saves.abandon();
    store.loads.abandon();
    for (Level& level : store.levels) {
      if (level.writer) level.writer->abandon();
    }
  };
  try {
    const double until = now() + seconds;
    if (!store.saves.drain(until) || !store.loads.drain(until) || !store.drain(until)) abandon();
  } catch (const Interrupted&) {
    abandon();
    throw;
  }
}

std::int64_t Store::Hit::tokens() const { return state_ ? state_->tokens : 0; }

Store::Hit Store::find(const Prefix& prefix, std::int64_t most, bool is_counted) {
  Hit hit;
  hit.state_ = std::make_shared<Hit::State>(find_prefix(state(), prefix, most, is_counted));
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
  const Hit::State nothing{};
  return load_hit(this->state(), hit.state_ ? *hit.state_ : nothing, {range, kv, state}, recompute);
}

QueuedLoad Store::load_async(std::vector<PagedPrefix> parts) {
  State& store = state();
  const auto tokens = std::make_shared<std::int64_t>(0);
  const auto load_parts = [&store, tokens](std::span<const PagedPrefix> own) {
    for (const auto& [prefix, kv, range, tensors, is_counted] : own) {
      const Hit::State hit = find_prefix(store, prefix, range.last, is_counted);
      // A state of fewer tokens is of no use, and would overwrite the caller's tensors.
      if (prefix.has_state && hit.tokens < range.last) return;
      const std::int64_t reached =
          load_hit(store, hit, {range, kv, tensors, is_counted}, nullptr).tokens;
      *tokens += reached - range.first;
      if (reached < range.last) return;
    }
  };
  return {store.loads.push(std::move(parts), load_parts), tokens};
}

std::int64_t QueuedLoad::tokens() const {
  wait();
  return *tokens_;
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
