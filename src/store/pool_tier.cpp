// A tier on a key-value server. A chunk is stored as several values: its parts, whose keys include
// the chunk's checksum as a stamp, and a small head that records that stamp. The head is set last
// and only if it is absent, so a reader never mixes the parts of two concurrent writes.
#include "store/pool_tier.hpp"

#include <algorithm>
#include <set>

#include "format/checksum.hpp"

namespace widelane::storage {
namespace {

// Chunks are split into parts of this size, because servers slow down sharply on larger values.
constexpr u64 kPartBytes = 4'000'000;

struct Head {
  u64 bytes;
  u64 stamp;
  u64 checksum;

  static Head of(u64 bytes, u64 stamp, Id id) {
    return {bytes, stamp, seal_checksum(stamp, bytes, id.low, id.high)};
  }
  bool operator==(const Head&) const = default;
};

// The braces are a hash tag, which keeps all of a chunk's keys on one node of a cluster.
std::string head_of(const Name& name) {
  return std::string(kPoolKeyPrefix) + to_hex(name.owner) + ":{" + to_hex(name.id) + "}";
}

std::string log_key() { return std::string(kPoolKeyPrefix) + "cleared"; }

/// Returns the name of the chunk that a head's or a part's key belongs to, or nothing for any other
/// key.
std::optional<Name> name_in(std::string_view key) {
  const std::size_t length = head_of({}).size();
  if (key.size() < length) return {};
  const auto owner = from_hex<Owner>(key.substr(kPoolKeyPrefix.size(), 32));
  const auto id = from_hex<Id>(key.substr(length - 33, 32));
  if (!owner || !id || !key.starts_with(head_of({*id, *owner}))) return {};
  const std::string_view rest = key.substr(length);
  const bool is_part = rest.size() > 18 && rest[0] == ':' && from_hex<u64>(rest.substr(1, 16)) &&
                       rest[17] == ':' &&
                       rest.find_first_not_of("0123456789", 18) == std::string_view::npos;
  if (!rest.empty() && !is_part) return {};
  return Name{*id, *owner};
}

std::vector<std::string> parts_of(const Entry& entry) {
  std::vector<std::string> keys;
  const std::string start = head_of(entry.name) + ':' + to_hex(entry.stamp) + ':';
  for (u64 i = 0; i * kPartBytes < entry.bytes; ++i) keys.push_back(start + std::to_string(i));
  return keys;
}

std::vector<std::string> keys_of(std::span<const Entry> entries) {
  std::vector<std::string> keys;
  for (const Entry& entry : entries) {
    keys.push_back(head_of(entry.name));
    for (std::string& part : parts_of(entry)) keys.push_back(std::move(part));
  }
  return keys;
}

class PoolTier final : public Tier {
 public:
  explicit PoolTier(std::unique_ptr<PoolBackend> backend) : backend_(std::move(backend)) {}

  [[nodiscard]] Kind kind() const override { return Kind::kPool; }
  [[nodiscard]] std::string place() const override { return backend_->place(); }
  u64 capacity() override { return backend_->capacity(); }

  /// A damaged head gives an entry of 0 bytes, which read() then reports and erases.
  std::vector<std::optional<Entry>> find(std::span<const Name> names) override {
    std::vector<Head> heads(names.size());
    std::vector<PoolBackend::Read> reads;
    for (std::size_t i = 0; i < names.size(); ++i) {
      const auto buffer = std::as_writable_bytes(std::span(&heads[i], 1));
      reads.push_back({head_of(names[i]), [buffer](u64 bytes) {
                         return buffer.first(bytes == buffer.size() ? bytes : 0);
                       }});
    }
    std::vector<std::optional<Entry>> found(names.size());
    ReadProgress progress;
    backend_->get(reads, progress, [&](std::size_t i, PoolBackend::Outcome outcome) {
      if (outcome == PoolBackend::Outcome::kAbsent) return;
      const Head& head = heads[i];
      const bool is_whole = outcome == PoolBackend::Outcome::kValue &&
                            head.bytes <= kMostChunkBytes &&
                            head == Head::of(head.bytes, head.stamp, names[i].id);
      found[i] = is_whole ? Entry{names[i], head.bytes, head.stamp} : Entry{names[i]};
    });
    return found;
  }

  void read(std::span<const Entry> entries, ReadProgress& progress,
            const Deliver& deliver) override {
    struct Assembly {
      Buffer buffer;
      u64 awaited = 0;
      PoolBackend::Outcome worst = PoolBackend::Outcome::kValue;
    };
    std::vector<Assembly> assemblies(entries.size());
    std::vector<PoolBackend::Read> reads;
    std::vector<std::size_t> entry_of;
    const auto finish = [&](std::size_t i, ReadResult result) {
      // The chunk is erased even if a part was merely evicted, as its head would prevent a new
      // write.
      if (!result.chunk) erase({&entries[i], 1});
      deliver(i, std::move(result));
    };
    for (std::size_t i = 0; i < entries.size(); ++i) {
      if (entries[i].bytes == 0) finish(i, {{}, "its head is damaged"});
      for (std::string& key : parts_of(entries[i])) {
        const u64 offset = assemblies[i].awaited++ * kPartBytes;
        const u64 size = std::min(kPartBytes, entries[i].bytes - offset);
        const auto buffer_for = [&, i, offset, size](u64 bytes) {
          Buffer& buffer = assemblies[i].buffer;
          if (bytes != size) return std::span<std::byte>();
          if (!buffer.owner) buffer = Buffer::of(entries[i].bytes, progress.destination);
          return buffer.bytes.subspan(offset, size);
        };
        reads.push_back({std::move(key), buffer_for, size});
        entry_of.push_back(i);
      }
    }
    backend_->get(reads, progress, [&](std::size_t part, PoolBackend::Outcome outcome) {
      const std::size_t i = entry_of[part];
      assemblies[i].worst = std::max(assemblies[i].worst, outcome);
      if (--assemblies[i].awaited > 0) return;
      const Assembly whole = std::move(assemblies[i]);
      if (whole.worst == PoolBackend::Outcome::kValue)
        return finish(i, parse_result(whole.buffer, entries[i].name));
      finish(i, {{},
                 whole.worst == PoolBackend::Outcome::kRefused ? "a part has the wrong size" : ""});
    });
  }

  Put put(const ChunkPtr& chunk) override {
    const Entry entry{
        {chunk->label().id(), chunk->label().owner}, chunk->size(), chunk->checksum()};
    std::vector<PoolBackend::Write> writes;
    for (std::string& key : parts_of(entry)) writes.push_back({std::move(key), {}});
    u64 offset = 0;
    for (Bytes piece : chunk->pieces()) {
      while (!piece.empty()) {
        const u64 size = std::min<u64>(piece.size(), kPartBytes - offset % kPartBytes);
        writes[offset / kPartBytes].pieces.push_back(piece.first(size));
        piece = piece.subspan(size);
        offset += size;
      }
    }
    const Head head = Head::of(entry.bytes, entry.stamp, entry.name.id);
    const PoolBackend::Write last{head_of(entry.name), {std::as_bytes(std::span(&head, 1))}};
    backend_->set(writes);
    if (backend_->set_new(last)) return Put::kStored;
    const auto winner = find({&entry.name, 1}).front();
    if (!winner || winner->bytes == 0) {
      backend_->set({&last, 1});
      return Put::kStored;
    }
    if (winner->stamp != entry.stamp) backend_->erase(parts_of(entry));
    return Put::kPresent;
  }

  /// The server evicts by its own policy, and knows nothing of prefixes. Touching the first chunks
  /// last makes them the last to be evicted.
  void touch(std::span<const Name> names, bool /*is_reuse*/) override {
    std::vector<std::string> keys = keys_of(present(names));
    std::ranges::reverse(keys);
    backend_->touch(keys);
  }

  void erase(std::span<const Entry> entries) override { backend_->erase(keys_of(entries)); }

  void list(const std::function<void(const Entry&)>& visit) override {
    for (const Entry& entry : entries_among(keys())) visit(entry);
  }

  void repair(const std::function<bool(const Owner&)>& owners) override {
    std::set<std::string> stray = keys();
    for (const std::string& key : keys_of(entries_among(stray))) stray.erase(key);
    std::erase_if(stray, [&](const std::string& key) {
      return !owners(name_in(key).value_or(Name{}).owner);
    });
    backend_->erase(std::vector(stray.begin(), stray.end()));
  }

  std::string read_clear_log() override {
    std::string log;
    const PoolBackend::Read read{log_key(), [&](u64 bytes) {
                                   log.resize(bytes <= kPartBytes ? bytes : 0);
                                   return std::as_writable_bytes(std::span(log));
                                 }};
    ReadProgress progress;
    backend_->get({&read, 1}, progress, [](std::size_t, PoolBackend::Outcome) {});
    return log;
  }

  void append_clear_log(std::string_view records) override {
    backend_->append({log_key(), {std::as_bytes(std::span(records))}}, kKeptLogBytes);
  }

 private:
  std::set<std::string> keys() {
    std::set<std::string> ours;
    for (std::string& key : backend_->keys_from(std::string(kPoolKeyPrefix))) {
      if (name_in(key)) ours.insert(std::move(key));
    }
    return ours;
  }

  /// Looks up the chunks that these keys belong to. The heads are read afresh, since one may have
  /// been written after the keys were listed.
  std::vector<Entry> entries_among(const std::set<std::string>& keys) {
    std::vector<Name> names;
    for (const std::string& key : keys) {
      const auto name = name_in(key);
      if (name && (names.empty() || head_of(names.back()) != head_of(*name)))
        names.push_back(*name);
    }
    return present(names);
  }

  std::vector<Entry> present(std::span<const Name> names) {
    std::vector<Entry> entries;
    for (const auto& entry : find(names)) {
      if (entry) entries.push_back(*entry);
    }
    return entries;
  }

  std::unique_ptr<PoolBackend> backend_;
};

}  // namespace

std::unique_ptr<Tier> pool_tier(std::unique_ptr<PoolBackend> backend) {
  return std::make_unique<PoolTier>(std::move(backend));
}

}  // namespace widelane::storage
