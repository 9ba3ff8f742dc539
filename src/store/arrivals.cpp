#include "store/arrivals.hpp"

#include <algorithm>

#include "core/gpu.hpp"
#include "link/pages.hpp"
#include "widelane/link.hpp"

namespace widelane::storage {
namespace {

constexpr u64 kMostUndecodedBytes = 32 << 20;
// One connection keeps a slower link full, and finishes chunks in order.
constexpr double kSpeedForManyReaders = 500e6;
// A shorter, smaller read shows a link's latency, and not its speed.
constexpr double kTellingSeconds = 0.1;
constexpr u64 kTellingBytes = 4 << 20;

bool is_lossless(const PagedFrames::value_type& frame) {
  const auto* plain = std::get_if<Frame>(&frame);
  return plain != nullptr && !plain->info().codec.is_lossy();
}

}  // namespace

Arrivals::Arrivals(Store::State& store, std::vector<Piece> pieces, const Destination& destination)
    : store_(store),
      pieces_(std::move(pieces)),
      destination_(destination),
      device_(device_of(destination.kv)),
      fates_(pieces_.size(), Fate::kAwaited),
      served_(pieces_) {
  recovery_.bound_for = device_;
}

void Arrivals::start(bool from_the_back) {
  if (device_.is_cuda()) {
    const gpu::Scope scope(device_);
    gpu::synchronize(destination_.kv.stream);
  }
  started_at_ = now();
  std::map<Level*, std::vector<std::size_t>> by_level;
  for (std::size_t step = 0; step < pieces_.size(); ++step) {
    const std::size_t i = from_the_back ? pieces_.size() - 1 - step : step;
    const Piece& piece = pieces_[i];
    if (piece.entry.held) {
      undecoded_.push_back(i);
    } else {
      by_level[piece.level].push_back(i);
      sources_[piece.level].transfer.bound_for = device_;
      sources_[piece.level].bytes += piece.entry.bytes;
    }
  }
  // On a GPU, one chunk crosses the link while another is decoded.
  for (int i = 0; i < (device_.is_cuda() ? 2 : 1); ++i)
    decoders_.emplace_back([this] { decode(); });
  for (const auto& [level, indices] : by_level) {
    const std::size_t readers =
        level->speed() < kSpeedForManyReaders ? 1 : std::clamp(cpu_threads() / 4, 1, 4);
    for (std::size_t reader = 0; reader < std::min(readers, indices.size()); ++reader) {
      std::vector<std::size_t> own;
      for (std::size_t at = reader; at < indices.size(); at += readers) own.push_back(indices[at]);
      store_.start([self = shared_from_this(), level, own] { self->read(*level, own); });
    }
  }
}

void Arrivals::read(Level& level, const std::vector<std::size_t>& indices) {
  Source& source = sources_.at(&level);
  std::vector<bool> is_taken(indices.size());
  try {
    std::vector<Entry> entries;
    entries.reserve(indices.size());
    for (const std::size_t i : indices) entries.push_back(pieces_[i].entry);
    level.tier->read(entries, source.transfer, [&](std::size_t at, const Arrival& arrival) {
      is_taken[at] = take(indices[at], level, entries[at], arrival);
    });
  } catch (const std::exception& error) {
    if (!source.transfer.is_cancelled) store_.counters.fault(level.name, "read", error.what());
  }
  {
    const std::scoped_lock lock(mutex_);
    source.finished_at = now();
  }
  for (std::size_t at = 0; at < indices.size(); ++at) {
    if (!is_taken[at]) recover(indices[at], level);
  }
}

void Arrivals::recover(std::size_t i, const Level& failed) {
  bool is_below = false;
  bool is_taken = false;
  for (Level& level : store_.levels) {
    if (!std::exchange(is_below, is_below || &level == &failed) || is_taken ||
        recovery_.is_cancelled)
      continue;
    store_.counters.attempt(level.name, "read", [&] {
      const auto entry = level.tier->find({&pieces_[i].entry.name, 1}).front();
      if (!entry) return;
      level.tier->read({&*entry, 1}, recovery_, [&](std::size_t, const Arrival& arrival) {
        is_taken = take(i, level, *entry, arrival);
      });
    });
  }
  if (!is_taken) settle(i, Fate::kLost);
}

bool Arrivals::take(std::size_t i, Level& level, Entry entry, const Arrival& arrival) {
  if (!arrival.chunk || arrival.chunk->label() != pieces_[i].link.label) {
    const std::string why = arrival.chunk ? "it is another chunk" : arrival.damage;
    store_.counters.fault(level.name, "read",
                          why.empty() ? "a chunk went after it was found"
                                      : "a chunk was damaged, and is removed: " + why);
    if (arrival.chunk) level.tier->erase({&entry, 1});
    return false;
  }
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return is_stopped_ || undecoded_bytes_ < kMostUndecodedBytes; });
  if (is_stopped_) return true;
  entry.held = arrival.chunk;
  undecoded_bytes_ += entry.bytes;
  served_[i] = {pieces_[i].link, &level, std::move(entry)};
  // Ahead of those that were in memory all along, so that the reader is not held up.
  undecoded_.insert(
      std::ranges::find_if(undecoded_,
                           [&](std::size_t each) { return pieces_[each].entry.held != nullptr; }),
      i);
  changed_.notify_all();
  return true;
}

void Arrivals::settle(std::size_t i, Fate fate) {
  const std::scoped_lock lock(mutex_);
  if (is_stopped_ && fate == Fate::kLost) return;
  fates_[i] = fate;
  ++events_;
  changed_.notify_all();
}

void Arrivals::restore(const Piece& piece, const PagedKv& kv) const {
  const Chunk& chunk = *piece.entry.held;
  const auto state = piece.link.has_state ? destination_.state : std::span<const TensorView>();
  if (chunk.state() != state.size()) throw Error("the chunk holds a state of another form");
  const auto paged_end = chunk.frames().end() - chunk.state();
  for (std::size_t i = 0; i < state.size(); ++i) {
    const auto* frame = std::get_if<Frame>(&paged_end[static_cast<std::ptrdiff_t>(i)]);
    if (frame == nullptr) throw FormatError("its state is not a frame");
    widelane::decode(*frame, state[i], kv.stream);
  }
  const PagedFrames frames(chunk.frames().begin(), paged_end);
  // An ending is written losslessly, but may be read in either form.
  const bool is_exact =
      piece.link.is_ending(store_.options.chunk_tokens) && std::ranges::all_of(frames, is_lossless);
  restore_pages(frames, piece.link.range, is_exact ? PagedCoding{} : store_.options.coding, kv,
                destination_.range, true);
}

void Arrivals::decode() {
  try {
    const auto stream = borrow_stream(device_);
    PagedKv kv = destination_.kv;
    kv.stream = *stream;
    for (std::unique_lock lock(mutex_);;) {
      changed_.wait(lock, [&] { return is_stopped_ || !undecoded_.empty(); });
      if (is_stopped_) return;
      const std::size_t i = undecoded_.front();
      undecoded_.pop_front();
      Piece& piece = served_[i];
      lock.unlock();
      Fate fate = Fate::kRestored;
      try {
        restore(piece, kv);
      } catch (const Error& error) {
        fate = Fate::kLost;
        store_.counters.fault(piece.level->name, "decode", error.what());
        if (dynamic_cast<const FormatError*>(&error) != nullptr) {
          store_.counters.attempt(piece.level->name, "erase",
                                  [&] { piece.level->tier->erase({&piece.entry, 1}); });
        }
      }
      settle(i, fate);
      lock.lock();
      if (pieces_[i].entry.held) continue;
      undecoded_bytes_ -= piece.entry.bytes;
      const bool moves_up =
          piece.level != &store_.levels.front() && kept_bytes_ < store_.options.write_buffer_bytes;
      moves_up ? void(kept_bytes_ += piece.entry.bytes) : piece.entry.held.reset();
      changed_.notify_all();
    }
  } catch (const std::exception&) {
    const std::scoped_lock lock(mutex_);
    failure_ = std::current_exception();
    std::ranges::replace(fates_, Fate::kAwaited, Fate::kLost);
    ++events_;
    changed_.notify_all();
  }
}

Arrivals::Progress Arrivals::progress(double grace) {
  const std::scoped_lock lock(mutex_);
  Progress progress{fates_, std::vector<double>(pieces_.size()), events_};
  const double elapsed = now() - started_at_;
  for (std::size_t i = 0; i < pieces_.size(); ++i) {
    const Piece& piece = pieces_[i];
    if (piece.entry.held || fates_[i] != Fate::kAwaited || served_[i].entry.held) continue;
    const auto received = static_cast<double>(sources_.at(piece.level).transfer.received);
    const double speed = elapsed < grace ? piece.level->speed() : (received + 1e4) / elapsed;
    progress.seconds[i] = static_cast<double>(piece.entry.bytes) / speed;
  }
  return progress;
}

void Arrivals::wait(const Progress& seen, double seconds) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, Seconds(seconds), [&] { return events_ != seen.events; });
}

void Arrivals::stop() {
  {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(is_stopped_, true)) return;
    recovery_.is_cancelled = true;
    for (auto& [level, source] : sources_) {
      source.transfer.is_cancelled = true;
      const u64 received = source.transfer.received;
      const double elapsed =
          (received >= source.bytes && source.finished_at > 0 ? source.finished_at : now()) -
          started_at_;
      if (elapsed > kTellingSeconds || received > kTellingBytes)
        level->observed.observe(static_cast<double>(received + 1) / elapsed);
    }
  }
  changed_.notify_all();
  for (std::thread& decoder : decoders_) decoder.join();
  if (failure_) std::rethrow_exception(failure_);
}

}  // namespace widelane::storage
