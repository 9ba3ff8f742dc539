// A load fetches chunks from the back of a prefix while the model recomputes from the front. It
// chooses the split again whenever it learns more about the tiers' speed or the model's. Fetching
// never pauses for computing, so a wrong estimate costs little.
#include <algorithm>

#include "core/interrupt.hpp"
#include "core/strided.hpp"
#include "link/pages.hpp"
#include "plan/fetch_compute_split.hpp"
#include "store/chunk_loader.hpp"
#include "store/requests.hpp"

namespace widelane::storage {
namespace {

using ChunkState = ChunkLoader::ChunkState;

// Recomputing starts only if it would save at least this many seconds.
constexpr double kLeastGain = 0.02;
// A tier gets a grace period before this load's own measurement of its speed is trusted. That is
// this fraction of the time to recompute everything, and at least kLeastGrace seconds.
constexpr double kGraceShare = 0.03;
constexpr double kLeastGrace = 0.03;
constexpr double kLongestWait = 0.02;

class Load {
 public:
  Load(Store::State& store, std::vector<Piece> pieces, const Destination& destination,
       Recompute* recompute)
      : pieces_(std::move(pieces)),
        range_(destination.range),
        recompute_(recompute),
        loader_(std::make_shared<ChunkLoader>(store, pieces_, destination)) {
    if (recompute != nullptr)
      grace_ = std::max(kGraceShare * recompute->speed.seconds(range_), kLeastGrace);
  }

  Store::Loaded run() {
    if (is_recomputing_faster()) return {range_.first, range_.first};
    try {
      loader_->start(recompute_ != nullptr);
      for (auto seen = loader_->snapshot(grace_); !is_over(seen);
           seen = loader_->snapshot(grace_)) {
        const std::size_t count =
            recompute_ != nullptr ? share_to_compute(seen.seconds, end_of(seen)) : 0;
        if (count > 0) {
          compute(count);
        } else {
          loader_->wait(seen, recompute_ != nullptr ? kLongestWait : kSecondsBetweenChecks);
        }
        check_interrupt();
      }
    } catch (...) {
      loader_->stop();
      throw;
    }
    loader_->stop();
    end_ = end_of(loader_->snapshot(grace_));
    return {token_at(end_), token_at(computed_)};
  }

  [[nodiscard]] std::vector<Piece> fetched() const {
    std::vector<Piece> pieces;
    for (std::size_t i = computed_; i < end_; ++i) pieces.push_back(loader_->served(i));
    return pieces;
  }

 private:
  [[nodiscard]] std::int64_t token_at(std::size_t piece) const {
    return piece == 0 ? range_.first : std::min(pieces_[piece - 1].key.range.last, range_.last);
  }

  /// Returns where the usable pieces end: at the first that is lost and has not been computed. A
  /// prefix with a state is usable only whole, so there any loss discards all the fetched pieces.
  [[nodiscard]] std::size_t end_of(const ChunkLoader::Snapshot& seen) const {
    std::size_t end = computed_;
    while (end < pieces_.size() && seen.states[end] != ChunkState::kLost) ++end;
    return end < pieces_.size() && pieces_.back().key.has_state ? computed_ : end;
  }

  [[nodiscard]] bool is_over(const ChunkLoader::Snapshot& seen) const {
    const auto needed = std::span(seen.states).first(end_of(seen)).subspan(computed_);
    return std::ranges::find(needed, ChunkState::kPending) == needed.end();
  }

  /// Returns how many of the pieces from `computed_` up to `end` should be computed next. `seconds`
  /// has the time that each piece still needs to be fetched.
  [[nodiscard]] std::size_t share_to_compute(const std::vector<double>& seconds,
                                             std::size_t end) const {
    const auto computing = [&](std::int64_t count) {
      return recompute_->speed.seconds({token_at(computed_), token_at(computed_ + count)});
    };
    // Tiers are read in parallel, so the slowest one sets the time.
    const auto fetching = [&](std::int64_t count) {
      std::map<const Level*, double> by_level;
      double longest = 0;
      for (std::size_t i = end - count; i < end; ++i)
        longest = std::max(longest, by_level[pieces_[i].level] += seconds[i]);
      return longest;
    };
    const auto count = static_cast<std::int64_t>(end - computed_);
    const planning::FetchComputeSplit best = planning::decide(count, computing, fetching);
    return fetching(count) - best.seconds < kLeastGain ? 0 : best.computed;
  }

  /// Whether to skip fetching altogether. Only measured speeds can justify that: a tier whose speed
  /// is unknown is always tried.
  [[nodiscard]] bool is_recomputing_faster() const {
    if (recompute_ == nullptr || !recompute_->speed.is_measured()) return false;
    std::vector<double> seconds;
    for (const Piece& piece : pieces_) {
      const auto speed = piece.entry.held ? std::nullopt : piece.level->observed.get();
      seconds.push_back(speed ? static_cast<double>(piece.entry.bytes) / *speed : 0);
    }
    return share_to_compute(seconds, pieces_.size()) == pieces_.size();
  }

  void compute(std::size_t count) {
    const TokenRange range{token_at(computed_), token_at(computed_ + count)};
    const auto is_overtaken = [&] {
      const auto seen = loader_->snapshot(grace_);
      return is_over(seen) && end_of(seen) >= computed_ + count;
    };
    const double start = now();
    const double share = recompute_->compute(range, is_overtaken);
    if (share > 0) recompute_->speed.observe(range, (now() - start) / share);
    if (share >= 1) {
      computed_ += count;
    } else {
      recompute_ = nullptr;
    }
  }

  std::vector<Piece> pieces_;
  TokenRange range_;
  Recompute* recompute_;
  std::shared_ptr<ChunkLoader> loader_;
  double grace_ = 0;
  std::size_t computed_ = 0;
  std::size_t end_ = 0;
};

}  // namespace

Store::Loaded load_hit(Store::State& store, const Store::Hit::State& hit, Destination destination,
                       Recompute* recompute) {
  TokenRange& range = destination.range;
  range.last = std::max(std::min(range.last, hit.tokens), range.first);
  validate(destination.kv, range, true);
  for (const TensorView& tensor : destination.state) validate_target(tensor);
  if (range.size() == 0) return {range.first, range.first};
  if (hit.store != store.serial) throw Error("the hit is another store's");
  if (hit.pieces.back().key.has_state && (destination.state.empty() || range.last < hit.tokens))
    throw Error("a hit with a state is loaded to its end, and needs tensors for the state");

  std::vector<Piece> needed;
  std::ranges::copy_if(hit.pieces, std::back_inserter(needed), [&](const Piece& piece) {
    return piece.key.range.last > range.first && piece.key.range.first < range.last;
  });
  Load load(store, std::move(needed), destination, recompute);
  const Store::Loaded loaded = load.run();
  const char* decision = loaded.tokens == loaded.computed ? "recompute"
                         : loaded.computed == range.first ? "fetch"
                                                          : "both";
  if (destination.is_counted) store.counters.add(Counter::kDecisions, decision, 1);
  // The hit is touched before any promotion, so that a promoted chunk does not evict its own
  // prefix.
  store.note_reuse(hit.pieces);
  for (const auto& [key, level, entry] : load.fetched()) {
    const auto tokens =
        std::min(key.range.last, range.last) - std::max(key.range.first, range.first);
    if (destination.is_counted) store.counters.add(Counter::kHitTokens, level->name, tokens);
    store.counters.add(Counter::kReadBytes, level->name, entry.bytes);
    // Nothing is promoted if a clear has arrived since the lookup, as it may have covered this
    // chunk.
    if (store.clears_applied != hit.clears_applied) continue;
    std::shared_ptr<const void> reservation;
    for (auto above = store.levels.begin(); entry.held && &*above != level; ++above)
      store.put(*above, entry.held, reservation, false);
  }
  return loaded;
}

}  // namespace widelane::storage
