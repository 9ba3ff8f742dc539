// A save codes the chunks that some tier lacks, several at a time, and hands them to those tiers.
#include <algorithm>
#include <numeric>

#include "core/strided.hpp"
#include "link/pinned_pool.hpp"
#include "store/requests.hpp"
#include "store/transfer_window.hpp"
#include "widelane/interrupt.hpp"

namespace widelane::storage {
namespace {

/// An ending is always lossless. A longer prefix will encode its tokens again, and each lossy pass
/// would add to their error.
PagedCoding coding_of(const ChunkKey& key, const StoreOptions& options) {
  if (options.coding.codec.is_lossy() && key.is_ending) return {};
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
  const Codec lossless{};
  for (const auto run : runs_by_device(state)) {
    std::ranges::move(encode_async(run, {&lossless, 1}, Device::cpu(), kv.stream).result(),
                      std::back_inserter(frames));
  }
  for (const TensorView& tensor : state) bytes += size_of(tensor.dtype, tensor.shape);
  auto chunk =
      std::make_shared<Chunk>(key.label, prefix.model_name, std::move(frames), state.size());
  store.counters.add(Counter::kKvBytes, "", bytes);
  store.counters.add(Counter::kCodedBytes, "", chunk->size());
  store.counters.add(Counter::kSavedBytes, "", bytes - std::min(bytes, chunk->size()));
  return chunk;
}

}  // namespace

void save_prefix(Store::State& store, const Prefix& prefix, const PagedKv& kv,
                 std::span<const TensorView> state) {
  const Chain chain(prefix, store.options);
  const std::vector<ChunkKey> keys = chain.whole();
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
    Store::State::touch(level, std::move(held), false);
  }
  const auto is_coded = [&](std::size_t i) {
    // A lossy chunk that some tier already holds is never encoded again. `kv` may have been decoded
    // from it, and a second pass would add to the error.
    const bool is_lossy = coding_of(keys[i], store.options).codec.is_lossy();
    return !needs[i].levels.empty() && !needs[i].on_host && !(needs[i].is_stored && is_lossy);
  };
  TransferWindow under_way(kv, chain.chunk_tokens());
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

}  // namespace widelane::storage
