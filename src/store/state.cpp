#include "store/state.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "core/interrupt.hpp"
#include "format/errors.hpp"
#include "store/openssl.hpp"

namespace widelane {
namespace storage {
namespace {

std::atomic<u64> stores_opened;

constexpr std::size_t kMostTiers = 16;

std::size_t rank_of(const std::unique_ptr<Tier>& tier) {
  return static_cast<std::size_t>(tier->kind());
}

StoreOptions validated(StoreOptions options) {
  Codec& codec = options.coding.codec;
  if (codec.is_auto()) codec = Codec::lossless();
  codec = Codec::parse(codec.spec());
  if (codec.needs_context() && !options.coding.profile) {
    throw Error(codec.spec() + " needs a profile: make one with `widelane calibrate`");
  }
  // A profile is part of every key, so one that the codec ignores would only stop stores from
  // sharing identical chunks.
  if (!codec.uses_profile()) options.coding.profile.reset();
  checked_chunk_tokens(options.chunk_tokens);
  if (!std::isfinite(options.timeout_seconds) || options.timeout_seconds <= 0)
    throw Error("the timeout must be above 0");
  return options;
}

}  // namespace

Level::Level(std::unique_ptr<Tier> own, std::string own_name, Counters& counters)
    : tier(std::move(own)),
      name(std::move(own_name)),
      writer(tier->is_memory() ? nullptr : std::make_unique<Writer>(*tier, name, counters)) {}

double Level::speed() const {
  return observed.get().value_or(std::array{200e9, 20e9, 3e9, 3e9}.at(rank_of(tier)));
}

}  // namespace storage

using namespace storage;

Store::State::State(std::vector<std::string> specs, StoreOptions given, const Opener& open)
    : options(validated(std::move(given))),
      process(getpid()),
      serial(++stores_opened),
      counters(options.log),
      write_budget(options.write_buffer_bytes) {
  openssl();  // Without it, fail here and not later on a tier's thread.
  if (specs.empty()) specs = {"ram:2GiB", "disk"};
  if (specs.size() > kMostTiers) throw files::UsageError("a store has at most 16 tiers");
  std::vector<std::unique_ptr<Tier>> tiers;
  for (const std::string& spec : specs) {
    try {
      tiers.push_back(open(spec, options.timeout_seconds));
    } catch (const FormatError&) {
      throw;
    } catch (const Error& error) {
      // The message names the tier by its number, because its spec may contain a password.
      throw files::UsageError("tier " + std::to_string(tiers.size() + 1) + ": " +
                              hide_passwords(error.what()));
    }
  }
  std::ranges::stable_sort(tiers, {}, rank_of);
  const Codec& codec = options.coding.codec;
  if (tiers.front()->kind() == Tier::Kind::kGpu && !codec.runs_in_graph()) {
    throw files::UsageError("a gpu tier cannot hold " + codec.spec() +
                            ", whose frames are decoded from the host");
  }
  std::array<int, 4> counts{};
  for (auto& tier : tiers) {
    std::string name = std::array{"gpu", "ram", "disk", "pool"}.at(rank_of(tier));
    if (const int count = ++counts.at(rank_of(tier)); count > 1) name += std::to_string(count);
    for (const Counter counter : {Counter::kHitTokens, Counter::kReadBytes, Counter::kWrittenBytes})
      counters.add(counter, name, 0);
    levels.emplace_back(std::move(tier), name, counters);
  }
  for (const char* decision : {"fetch", "recompute", "both"})
    counters.add(Counter::kDecisions, decision, 0);
  for (const Counter counter :
       {Counter::kAskedTokens, Counter::kKvBytes, Counter::kCodedBytes, Counter::kSavedBytes})
    counters.add(counter, "", 0);
}

Store::State::~State() {
  saves.close();
  loads.close();
  is_closing_ = true;
  std::unique_lock lock(mutex_);
  ended_.wait(lock, [&] { return threads_ == 0; });
}

std::optional<Store::State::Found> Store::State::find(Level& level,
                                                      std::span<const ChunkKey> keys) {
  Found found(keys.size());
  std::vector<Name> names;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const Name name{keys[i].label.id(), keys[i].label.owner};
    const ChunkPtr waiting = level.writer ? level.writer->waiting(name.id) : nullptr;
    if (waiting) found[i] = Entry{name, waiting->size(), 0, waiting};
    if (!waiting) names.push_back(name);
  }
  Found stored;
  if (!counters.attempt(level.name, "find", [&] { stored = level.tier->find(names); })) return {};
  for (auto next = stored.begin(); auto& entry : found) {
    if (!entry) entry = std::move(*next++);
  }
  return found;
}

void Store::State::put(Level& level, const ChunkPtr& chunk,
                       std::shared_ptr<const void>& reservation, bool waits) {
  if (level.writer) {
    if (!reservation) reservation = write_budget.reserve(chunk->size(), waits);
    if (reservation) level.writer->put(chunk, reservation);
    return;
  }
  if (!write_chunk(*level.tier, level.name, chunk, counters)) has_lost_a_write = true;
}

bool Store::State::drain(double until) {
  return std::ranges::all_of(
      levels, [&](const Level& level) { return !level.writer || level.writer->drain(until); });
}

void Store::State::apply_clear_logs() {
  if (!levels.front().tier->is_memory()) return;
  for (Level& shared : levels) {
    if (shared.tier->is_memory()) continue;
    std::string log;
    if (!counters.attempt(shared.name, "find", [&] { log = shared.tier->read_clear_log(); }))
      continue;
    // The lock is held until the chunks are dropped. Otherwise another thread could see no new
    // records, and go on to find a chunk that has been cleared.
    const std::scoped_lock lock(clear_mutex_);
    const std::vector<ClearRecord> fresh = shared.clear_log.take_fresh(log);
    if (fresh.empty()) continue;
    ++clears_applied;
    for (Level& level : levels) {
      level.tier->forget(fresh);
      if (level.writer)
        level.writer->withdraw([&](const Chunk& chunk) { return covers(fresh, chunk); });
    }
  }
}

void Store::State::touch(Level& level, std::vector<Name> names, bool is_reuse) {
  if (level.writer) {
    level.writer->touch(std::move(names), is_reuse);
  } else {
    level.tier->touch(names, is_reuse);
  }
}

void Store::State::note_reuse(std::span<const Piece> pieces) {
  std::vector<Name> names;
  for (const Piece& piece : pieces) names.push_back(piece.entry.name);
  for (Level& level : levels) touch(level, names, true);
}

void Store::State::start(std::function<void()> work) {
  const std::scoped_lock lock(mutex_);
  std::thread([this, work = std::move(work)]() mutable {
    const InterruptScope scope([this] {
      if (is_closing_) throw_interrupted();
    });
    try {
      work();
    } catch (const Interrupted&) {  // NOLINT(bugprone-empty-catch): no load waits for it any more.
    }
    work = nullptr;
    const std::scoped_lock again(mutex_);
    --threads_;
    ended_.notify_all();
  }).detach();
  ++threads_;
}

}  // namespace widelane
