#include "store/chunk_loader.hpp"

#include <algorithm>

#include "core/streams.hpp"
#include "link/pages.hpp"
#include "store/transfer_window.hpp"

namespace widelane::storage {
namespace {

constexpr u64 kMostUndecodedBytes = 32 << 20;
// Below this many bytes a second, one connection saturates the link, and a single reader has the
// advantage that chunks finish in order.
constexpr double kSpeedForManyReaders = 500e6;
// A read updates a tier's speed only if it passes one of these limits. A shorter, smaller one
// measures the link's latency and not its bandwidth.
constexpr double kLeastSampleSeconds = 0.1;
constexpr u64 kLeastSampleBytes = 4 << 20;

bool is_lossless(const PagedFrames::value_type& frame) {
  const auto* plain = std::get_if<Frame>(&frame);
  return plain != nullptr && !plain->info().codec.is_lossy();
}

}  // namespace

ChunkLoader::ChunkLoader(Store::State& store, std::vector<Piece> pieces,
                         const Destination& destination)
    : store_(store),
      pieces_(std::move(pieces)),
      destination_(destination),
      device_(device_of(destination.kv, destination.state)),
      states_(pieces_.size(), ChunkState::kPending),
      served_(pieces_) {
  recovery_.destination = device_;
}

void ChunkLoader::start(bool from_the_back) {
  synchronize({device_, destination_.kv.stream});
  started_at_ = now();
  std::map<Level*, std::vector<std::size_t>> by_level;
  for (std::size_t step = 0; step < pieces_.size(); ++step) {
    const std::size_t i = from_the_back ? pieces_.size() - 1 - step : step;
    const Piece& piece = pieces_[i];
    if (piece.entry.held) {
      undecoded_.push_back(i);
    } else {
      by_level[piece.level].push_back(i);
      sources_[piece.level].progress.destination = device_;
      sources_[piece.level].bytes += piece.entry.bytes;
    }
  }
  // A GPU takes chunks from memory so quickly that starting a thread would show.
  if (by_level.empty() && !from_the_back && device_.is_cuda()) return decode(false);
  decoder_ = std::thread([this] { decode(true); });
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

void ChunkLoader::read(Level& level, const std::vector<std::size_t>& indices) {
  Source& source = sources_.at(&level);
  std::vector<bool> is_queued(indices.size());
  try {
    std::vector<Entry> entries;
    entries.reserve(indices.size());
    for (const std::size_t i : indices) entries.push_back(pieces_[i].entry);
    level.tier->read(entries, source.progress, [&](std::size_t at, const ReadResult& result) {
      is_queued[at] = queue_for_decoding(indices[at], level, entries[at], result);
    });
  } catch (const std::exception& error) {
    if (!source.progress.is_cancelled) store_.counters.fault(level.name, "read", error.what());
  }
  {
    const std::scoped_lock lock(mutex_);
    source.finished_at = now();
  }
  for (std::size_t at = 0; at < indices.size(); ++at) {
    if (!is_queued[at]) recover(indices[at], level);
  }
}

void ChunkLoader::recover(std::size_t i, const Level& failed) {
  bool is_below = false;
  bool is_queued = false;
  for (Level& level : store_.levels) {
    if (!std::exchange(is_below, is_below || &level == &failed) || is_queued ||
        recovery_.is_cancelled)
      continue;
    store_.counters.attempt(level.name, "read", [&] {
      const auto entry = level.tier->find({&pieces_[i].entry.name, 1}).front();
      if (!entry) return;
      level.tier->read({&*entry, 1}, recovery_, [&](std::size_t, const ReadResult& result) {
        is_queued = queue_for_decoding(i, level, *entry, result);
      });
    });
  }
  if (!is_queued) set_state(i, ChunkState::kLost);
}

bool ChunkLoader::queue_for_decoding(std::size_t i, Level& level, Entry entry,
                                     const ReadResult& result) {
  if (!result.chunk || result.chunk->label() != pieces_[i].key.label) {
    const std::string why = result.chunk ? "it is another chunk" : result.damage;
    store_.counters.fault(level.name, "read",
                          why.empty() ? "a chunk went after it was found"
                                      : "a chunk was damaged, and is removed: " + why);
    if (result.chunk) level.tier->erase({&entry, 1});
    return false;
  }
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return is_stopped_ || undecoded_bytes_ < kMostUndecodedBytes; });
  if (is_stopped_) return true;
  entry.held = result.chunk;
  undecoded_bytes_ += entry.bytes;
  served_[i] = {pieces_[i].key, &level, std::move(entry)};
  // A chunk that was just read is decoded before those that were in memory all along, because the
  // readers block while too many of their bytes wait to be decoded.
  undecoded_.insert(
      std::ranges::find_if(undecoded_,
                           [&](std::size_t each) { return pieces_[each].entry.held != nullptr; }),
      i);
  changed_.notify_all();
  return true;
}

void ChunkLoader::set_state(std::size_t i, ChunkState state) {
  const std::scoped_lock lock(mutex_);
  if (is_stopped_ && state == ChunkState::kLost) return;
  states_[i] = state;
  ++events_;
  changed_.notify_all();
}

Transfer ChunkLoader::restore(const Piece& piece, const PagedKv& kv) const {
  const Chunk& chunk = *piece.entry.held;
  const auto state = piece.key.has_state ? destination_.state : std::span<const TensorView>();
  if (chunk.state() != state.size()) throw Error("the chunk holds a state of another form");
  const auto paged_end = chunk.frames().end() - chunk.state();
  for (auto next = paged_end; const auto run : runs_by_device(state)) {
    std::vector<Frame> coded;
    while (coded.size() < run.size()) {
      const auto* frame = std::get_if<Frame>(&*next++);
      if (frame == nullptr) throw FormatError("its state is not a frame");
      coded.push_back(*frame);
    }
    decode_async(coded, run, kv.stream).wait();
  }
  const PagedFrames frames(chunk.frames().begin(), paged_end);
  // Under a lossy codec, a prefix's last chunk is written losslessly if it is short or holds a
  // state. The format also allows it in the store's codec, so the frames decide how it is decoded.
  const bool is_exact = piece.key.is_ending && std::ranges::all_of(frames, is_lossless);
  return restore_pages(frames, piece.key.range, is_exact ? PagedCoding{} : store_.options.coding,
                       kv, destination_.range, Mode::kBackground, true);
}

bool ChunkLoader::attempt(std::size_t i, const std::function<void()>& step) {
  const Piece& piece = served_[i];
  try {
    step();
    return true;
  } catch (const Error& error) {
    store_.counters.fault(piece.level->name, "decode", error.what());
    if (dynamic_cast<const FormatError*>(&error) != nullptr) {
      store_.counters.attempt(piece.level->name, "erase",
                              [&] { piece.level->tier->erase({&piece.entry, 1}); });
    }
  }
  retire(i, ChunkState::kLost);
  return false;
}

void ChunkLoader::retire(std::size_t i, ChunkState state) {
  set_state(i, state);
  const std::scoped_lock lock(mutex_);
  if (pieces_[i].entry.held) return;
  Piece& piece = served_[i];
  undecoded_bytes_ -= piece.entry.bytes;
  if (piece.level != &store_.levels.front() && kept_bytes_ < store_.options.write_buffer_bytes) {
    kept_bytes_ += piece.entry.bytes;
  } else {
    piece.entry.held.reset();
  }
  changed_.notify_all();
}

// The transfers have a stream of their own, since the caller's may be recomputing other tokens.
void ChunkLoader::decode(bool awaits_readers) {
  try {
    const gpu::Scope scope(device_);
    const auto stream = borrow_stream(device_);
    PagedKv kv = destination_.kv;
    kv.stream = *stream;
    TransferWindow under_way(kv, pieces_.front().key.range.size());
    for (;;) {
      std::optional<std::size_t> next;
      {
        std::unique_lock lock(mutex_);
        const auto has_work = [&] { return !undecoded_.empty() || !under_way.empty(); };
        if (!awaits_readers && !has_work()) return;
        changed_.wait(lock, [&] { return is_stopped_ || has_work(); });
        if (is_stopped_ && under_way.empty()) return;
        if (!is_stopped_ && !undecoded_.empty() && under_way.has_room()) {
          next = undecoded_.front();
          undecoded_.pop_front();
        }
      }
      if (next) {
        attempt(*next, [&] { under_way.push(*next, restore(served_[*next], kv)); });
      } else if (const auto oldest = under_way.pop();
                 attempt(oldest.first, [&] { oldest.second.wait(); })) {
        retire(oldest.first, ChunkState::kRestored);
      }
    }
  } catch (const std::exception&) {
    const std::scoped_lock lock(mutex_);
    failure_ = std::current_exception();
    std::ranges::replace(states_, ChunkState::kPending, ChunkState::kLost);
    ++events_;
    changed_.notify_all();
  }
}

ChunkLoader::Snapshot ChunkLoader::snapshot(double grace) {
  const std::scoped_lock lock(mutex_);
  Snapshot snapshot{states_, std::vector<double>(pieces_.size()), events_};
  const double elapsed = now() - started_at_;
  for (std::size_t i = 0; i < pieces_.size(); ++i) {
    const Piece& piece = pieces_[i];
    if (piece.entry.held || states_[i] != ChunkState::kPending || served_[i].entry.held) continue;
    const auto received = static_cast<double>(sources_.at(piece.level).progress.received);
    const double speed = elapsed < grace ? piece.level->speed() : (received + 1e4) / elapsed;
    snapshot.seconds[i] = static_cast<double>(piece.entry.bytes) / speed;
  }
  return snapshot;
}

void ChunkLoader::wait(const Snapshot& seen, double seconds) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, Seconds(seconds), [&] { return events_ != seen.events; });
}

void ChunkLoader::stop() {
  {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(is_stopped_, true)) return;
    recovery_.is_cancelled = true;
    for (auto& [level, source] : sources_) {
      source.progress.is_cancelled = true;
      const u64 received = source.progress.received;
      const double elapsed =
          (received >= source.bytes && source.finished_at > 0 ? source.finished_at : now()) -
          started_at_;
      if (elapsed > kLeastSampleSeconds || received > kLeastSampleBytes)
        level->observed.observe(static_cast<double>(received + 1) / elapsed);
    }
  }
  changed_.notify_all();
  if (decoder_.joinable()) decoder_.join();
  if (failure_) std::rethrow_exception(failure_);
}

}  // namespace widelane::storage
