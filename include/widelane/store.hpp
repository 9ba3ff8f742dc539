// KV caches kept by prefix, in tiers from a GPU to a pool that many machines share. docs/store.md
// is the guide. Any thread may call. A tier's fault is never thrown at a request: it is a miss,
// which is counted and logged. interrupt.hpp has the means to end a call that waits.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "widelane/plan.hpp"
#include "widelane/pool.hpp"
#include "widelane/transfer.hpp"

namespace widelane {

/// All that a sequence's KV depends on, beside the store's codec and profile.
struct Prefix {
  /// Something other than its token that enters the model at a place: a picture's digest, say.
  struct Media {
    std::int64_t token;
    std::string digest;
  };

  /// A hash of the weights and of the settings that shape KV.
  std::string model;
  /// For people. It is not part of the key.
  std::string model_name{};
  /// The dtype, the parallel rank, and anything else that makes KV of another form.
  std::string layout{};
  std::string adapter{};
  std::string tenant{};
  /// From 0 to 2^31 - 1, and at most 2^24 of them.
  std::vector<std::int64_t> tokens{};
  /// Empty if they count up from 0.
  std::vector<std::int64_t> positions{};
  std::vector<Media> media{};
  /// Whether the model also has a state that is not kept by token, such as a recurrent one. Such a
  /// prefix is found only whole, as it was saved.
  bool has_state = false;
  /// A promise that saved prefixes have a multiple of so many tokens, which shortens a lookup.
  std::int64_t block_tokens = 1;
  /// If not 0, it replaces the store's `chunk_tokens` for this prefix.
  std::int64_t chunk_tokens = 0;
};

/// How long a model takes to compute a prefix, as a guess that observations replace for a while.
class WIDELANE_API PrefillSpeed {
 public:
  /// After `doubling_tokens`, attention makes a token take twice `seconds_a_token`.
  PrefillSpeed(double seconds_a_token, double doubling_tokens);

  [[nodiscard]] double seconds(TokenRange range) const;
  [[nodiscard]] bool is_measured() const;
  void observe(TokenRange range, double seconds);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// Lets a load compute from the front while it fetches from the back.
struct Recompute {
  PrefillSpeed speed;
  /// Computes the range, into the caller's own memory, on top of the ranges before it. It should
  /// give up once `is_overtaken` says so. Returns the share that it did, which is 1 if it finished.
  std::function<double(TokenRange range, const std::function<bool()>& is_overtaken)> compute;
};

struct StoreOptions {
  PagedCoding coding{};
  /// From 16 to 65,536. Stores that differ in it share nothing.
  std::int64_t chunk_tokens = 256;
  /// What may wait to be written to disk or a pool. A save that would pass it waits.
  std::size_t write_buffer_bytes = std::size_t{1} << 30;
  /// How long a server or a lock may be silent. A call is also given 10 us for each byte.
  double timeout_seconds = 2;
  /// Told of faults, from any thread. The default writes to standard error.
  std::function<void(const std::string&)> log{};
  /// Adds kinds of pool. The constructor calls it with each tier's spec and `timeout_seconds`, and
  /// does not keep it. It returns a back end, or null to leave the spec to Widelane.
  std::function<std::unique_ptr<PoolBackend>(std::string_view spec, double timeout_seconds)>
      open_pool{};
  /// For a scheduler that looks prefixes up while worker processes hold the memory and do the
  /// loads. Its "gpu" and "ram" tiers then hold no data, and only mirror which chunks the workers
  /// have: see Store::apply_tier_updates().
  bool mirrors_memory_tiers = false;
};

/// Everything, or what matches the fields that are given.
struct Selection {
  /// A Prefix's `model` or `model_name`, or the id that stats() shows.
  std::optional<std::string> model{};
  std::optional<std::string> tenant{};
  /// Further values of `model`, for a model that has been stored under several.
  std::vector<std::string> model_aliases{};
};

/// One part of a queued save or load. A sequence has several if it is stored as several prefixes.
struct PagedPrefix {
  Prefix prefix;
  PagedKv kv;
  /// What a load writes. A save takes the whole prefix.
  TokenRange range{};
  /// The tensors of a prefix that `has_state`. `kv` may then have no layers.
  std::vector<TensorView> state{};
  /// Whether a load adds its tokens to the metrics. Of parts that cover the same tokens, count one.
  bool is_counted = true;
};

class WIDELANE_API QueuedLoad : public Transfer {
 public:
  /// Waits, and returns how many tokens were written. They are the first of the parts' ranges.
  [[nodiscard]] std::int64_t tokens() const;

 private:
  friend class Store;
  QueuedLoad(Transfer transfer, std::shared_ptr<const std::int64_t> tokens)
      : Transfer(std::move(transfer)), tokens_(std::move(tokens)) {}

  std::shared_ptr<const std::int64_t> tokens_;
};

class WIDELANE_API Store {
 public:
  /// The longest stored prefix of a sequence. It holds on to those of its chunks that are in
  /// memory.
  class WIDELANE_API Hit {
   public:
    [[nodiscard]] std::int64_t tokens() const;

    struct State;

   private:
    friend class Store;
    std::shared_ptr<const State> state_;
  };

  struct Loaded {
    /// The range up to here is done: computed up to `computed`, and fetched from there on.
    std::int64_t tokens = 0;
    std::int64_t computed = 0;
  };

  /// Each of `tiers` is "gpu:SIZE", "ram:SIZE", "disk:DIR", "disk:DIR:SIZE", or a URL such as
  /// "valkey://HOST:PORT". None means 2 GiB of RAM, and a folder in the user's cache.
  explicit Store(const std::vector<std::string>& tiers = {}, StoreOptions options = {});
  Store(Store&&) noexcept;
  Store& operator=(Store&&) noexcept;
  /// Waits for the queued saves and loads, and for the writes under way.
  ~Store();

  /// Codes the chunks that some tier lacks, and returns when `kv` and `state` are no longer needed.
  /// `kv` holds all the prefix's tokens. It must not have been through another lossy codec than the
  /// store's, which nothing here can check. A last chunk that is short, or has a state, stays
  /// lossless, because a longer prefix will code its tokens again.
  void save(const Prefix& prefix, const PagedKv& kv, std::span<const TensorView> state = {});
  /// Waits for earlier saves, queued ones too, to reach every tier, and for the disk to hold them.
  /// Returns whether no write has failed since the last flush.
  bool flush();
  /// Whether a save is queued, or any chunk still waits to be written to a disk or a pool.
  [[nodiscard]] bool has_queued_writes() const;
  /// Bounds the time of shutting down. It waits up to `seconds` for the queued writes, and gives up
  /// those that remain then, or when the wait is interrupted. They count as failed writes. Queued
  /// saves and loads are treated alike, and end with an error.
  void finish_writes(double seconds);

  /// At most `most` tokens count. Leave one, for the model to compute logits from. A caller that
  /// tries several keys for one prompt has only the first counted in the metrics.
  [[nodiscard]] Hit find(const Prefix& prefix, std::int64_t most, bool is_counted = true);
  /// For a caller that holds `first` tokens, and can compute only after a load: the token up to
  /// which fetching is quicker.
  [[nodiscard]] std::int64_t worth_fetching(const Hit& hit, std::int64_t first,
                                            const PrefillSpeed& speed);
  /// Writes `range` of the hit, or as much of its start as is still there, into `kv`, and with the
  /// hit's last token `state`. Nothing is written once it has returned.
  Loaded load(const Hit& hit, TokenRange range, const PagedKv& kv,
              std::span<const TensorView> state = {}, Recompute* recompute = nullptr);
  /// Removes a hit that has proved wrong from every tier, so that the next save writes its chunks
  /// again. It counts as a failure.
  void discard(const Hit& hit);

  // For an engine that must not wait. Both return at once, and a thread of the store does the work
  // after what is now queued on the parts' stream. They throw unless the parts share that stream
  // and a device; any other wrong argument is the transfer's error. Unlike those of transfer.hpp,
  // these transfers hold no stream back: until they are done, nothing may write the blocks, or read
  // a load's. synchronize() does not wait for them.
  /// Calls save() for each part. Saves run one at a time, in the order of the calls.
  [[nodiscard]] Transfer save_async(std::vector<PagedPrefix> parts);
  /// Finds and loads each part's range, up to the first token that is missing. Up to four loads run
  /// at once.
  [[nodiscard]] QueuedLoad load_async(std::vector<PagedPrefix> parts);

  /// A note is up to 64 KiB of the caller's own, which is kept exactly under a prefix's key. It is
  /// cleared with the chunks of the prefix's model and tenant, and is renewed whenever it is read.
  [[nodiscard]] std::optional<std::string> read_note(const Prefix& prefix);
  /// If the prefix has a note already, that one stays, and goes to the tiers that lack it.
  void write_note(const Prefix& prefix, std::string_view note);

  /// Returns what has changed since the last call: the chunks that entered or left the memory
  /// tiers, and the tiers' measured speeds. Chunks are tracked only from the first call on, so make
  /// one before any save. The bytes are meant for the same version of Widelane, and not for
  /// storing.
  [[nodiscard]] std::string take_tier_updates();
  /// Applies another store's updates to this one, which has the same tiers and was opened with
  /// `mirrors_memory_tiers`. find() and worth_fetching() then answer for that store's memory too.
  void apply_tier_updates(std::string_view updates);

  /// This object's counters, in Prometheus's text format.
  [[nodiscard]] std::string metrics() const;

  // These go through all that the tiers hold, and do throw their faults.
  Answer stats(const Selection& selection = {});
  /// Reads every chunk, and removes those that are damaged.
  Answer verify(const Selection& selection = {});
  Answer clear(const Selection& selection = {});

  struct State;

 private:
  friend struct Inside;
  explicit Store(std::unique_ptr<State> state);
  [[nodiscard]] State& state() const;

  std::unique_ptr<State> state_;
};

}  // namespace widelane
