// A note is stored as a chunk with no tokens, whose state is one raw tensor of bytes.
#include "store/state.hpp"
#include "widelane/link.hpp"

namespace widelane {
namespace {

using namespace storage;

constexpr std::size_t kMostNoteBytes = 64 << 10;

TensorView view_of(std::string& bytes) {
  return {bytes.data(), DType::kUInt8, {std::ssize(bytes)}};
}

std::string bytes_in(const Chunk& chunk, const Label& label) {
  const Frame* frame = nullptr;
  if (chunk.frames().size() == 1) frame = std::get_if<Frame>(&chunk.frames().front());
  if (chunk.label() != label || frame == nullptr) throw FormatError("it is another chunk");
  const FrameInfo& info = frame->info();
  if (info.dtype != DType::kUInt8 || info.shape.size() != 1 ||
      static_cast<u64>(info.shape[0]) > kMostNoteBytes)
    throw FormatError("it is not a note");
  std::string bytes(info.shape[0], '\0');
  decode(*frame, view_of(bytes));
  return bytes;
}

/// Looks up one note, from the nearest tier to the farthest.
class NoteSearch {
 public:
  NoteSearch(Store::State& store, const Prefix& prefix)
      : store_(store), key_{Chain(prefix, store.options).note(), {}} {}

  /// Stops at the first tier that has the note, unless `asks_all` is set. Returns false if a tier
  /// that was asked has failed.
  bool run(bool asks_all) {
    store_.apply_clear_logs();
    bool is_answered = true;
    for (Level& level : store_.levels) {
      if (chunk_ && !asks_all) break;
      const auto found = store_.find(level, {&key_, 1});
      if (!found) {
        is_answered = false;
        continue;
      }
      const std::optional<Entry>& entry = found->front();
      if (entry && !chunk_)
        store_.counters.attempt(level.name, "read", [&] { read(level, *entry); });
      if (!entry || entry->bytes == 0 || !chunk_) lacking_.push_back(&level);
    }
    return is_answered;
  }

  [[nodiscard]] const std::optional<std::string>& bytes() const { return bytes_; }

  void create(const std::string& model_name, std::string bytes) {
    PagedFrames frames{encode(view_of(bytes), Codec::raw(), Device::cpu())};
    chunk_ = std::make_shared<Chunk>(key_.label, model_name, std::move(frames), 1);
  }

  /// Writes the note to the tiers that were seen to lack it, and marks it as reused in every tier.
  void spread() {
    for (Level* level : lacking_) {
      // A note is so small that it bypasses the write budget: any non-null pointer serves as its
      // reservation.
      std::shared_ptr<const void> reservation = chunk_;
      store_.put(*level, chunk_, reservation, false);
    }
    for (Level& level : store_.levels)
      Store::State::touch(level, {{key_.label.id(), key_.label.owner}}, true);
  }

 private:
  void read(Level& level, const Entry& entry) {
    ReadResult result{entry.held};
    if (!result.chunk) {
      ReadProgress progress;
      level.tier->read({&entry, 1}, progress,
                       [&](std::size_t, ReadResult delivered) { result = std::move(delivered); });
    }
    if (!result.damage.empty()) throw Error("a note was damaged, and is removed: " + result.damage);
    if (!result.chunk) return;
    try {
      bytes_ = bytes_in(*result.chunk, key_.label);
    } catch (const FormatError&) {
      level.tier->erase({&entry, 1});
      throw;
    }
    chunk_ = std::move(result.chunk);
  }

  Store::State& store_;
  ChunkKey key_;
  std::vector<Level*> lacking_;
  ChunkPtr chunk_;
  std::optional<std::string> bytes_;
};

}  // namespace

std::optional<std::string> Store::read_note(const Prefix& prefix) {
  NoteSearch search(state(), prefix);
  search.run(false);
  if (search.bytes()) search.spread();
  return search.bytes();
}

void Store::write_note(const Prefix& prefix, std::string_view note) {
  if (note.size() > kMostNoteBytes) throw Error("a note has at most 64 KiB");
  NoteSearch search(state(), prefix);
  if (!search.run(true)) state().has_lost_a_write = true;
  if (!search.bytes()) search.create(prefix.model_name, std::string(note));
  search.spread();
}

}  // namespace widelane
