#include "link/blocks.hpp"

#include <bit>
#include <cstring>
#include <map>
#include <numeric>
#include <utility>

#include "core/dtype.hpp"
#include "core/strided.hpp"
#include "core/threads.hpp"

namespace widelane {
namespace {

constexpr u64 kBytesInATask = 256 << 10;

BlockCopy::Pool pool_of(const TensorView& view) {
  const Shape strides = strides_of(view);
  const auto value = static_cast<std::int64_t>(size_of(view.dtype));
  return {static_cast<std::byte*>(view.data),
          strides[0] * value,
          strides[1] * value,
          strides[2] * value,
          view.shape[3] == 1 ? value : strides[3] * value,
          0,
          static_cast<u32>(view.shape[2])};
}

void copy_run(std::byte* to, std::int64_t to_step, const std::byte* from, std::int64_t from_step,
              u32 unit, u64 count) {
  if (to_step == from_step) return void(std::memcpy(to, from, count * unit));
  with_unit(unit, [=]<class Unit>(Unit) {
    for (std::int64_t i = 0; std::cmp_less(i, count); ++i)
      store(to + i * to_step, load<Unit>(from + i * from_step));
  });
}

/// On the CPU, a widened unit is one value.
void convert_run(const BlockCopy& copy, std::byte* wide, std::byte* narrow,
                 std::int64_t narrow_step, u64 count) {
  for (u64 i = 0; i < count; ++i, wide += sizeof(u16), narrow += narrow_step) {
    if (copy.to_window) {
      store(wide, copy.widened.widen(load<u8>(narrow)));
    } else {
      store(narrow, copy.widened.narrow(load<u16>(wide)));
    }
  }
}

/// The units from `index` up to `end`, in runs that are as long as the pools allow.
void copy_on_cpu(const BlockCopy& copy, u64 index, u64 end) {
  while (index < end) {
    const BlockCopy::Place place = copy.place_of(index);
    const BlockCopy::Pool& pool = copy.pools[place.pool];
    u64 run = copy.row_units - place.unit;
    if (std::byte* there = copy.takes(place) ? copy.address_of(place) : nullptr) {
      if (pool.token == pool.unit * copy.row_units) {
        const u32 rows = lesser(pool.block_tokens - place.token % pool.block_tokens,
                                copy.last_token - place.token);
        run += u64{rows - 1} * copy.row_units;
      }
      std::byte* here = copy.window.data + (index * copy.unit - copy.window.first);
      const u64 count = lesser(run, end - index);
      if (copy.widened.fraction_bits != 0) {
        convert_run(copy, here, there, pool.unit, count);
      } else if (copy.to_window) {
        copy_run(here, copy.unit, there, pool.unit, copy.unit, count);
      } else {
        copy_run(there, pool.unit, here, copy.unit, copy.unit, count);
      }
    }
    index += run;
  }
}

}  // namespace

Blocks::Blocks(std::span<const Pool> pools, bool widens, const PagedKv& kv, TokenRange range,
               TokenRange part, std::vector<gpu::Memory>& memory)
    : device_(pools.front().view->device) {
  constexpr std::int64_t kMostTokens = std::int64_t{1} << 31;
  const TensorView& like = *pools.front().view;
  const auto value = static_cast<std::int64_t>(size_of(like.dtype));
  u64 widest = sizeof(Quad);
  if (widens) widest = device_.is_cuda() ? sizeof(Quad) / 2 : 1;
  u64 alignment = widest | like.shape[3] * value;
  bool has_rows = true;
  // Tokens count from a multiple of this, at which a block starts in every pool.
  std::int64_t period = 1;
  for (const auto& [view, group] : pools) {
    const BlockCopy::Pool& pool = pools_.emplace_back(pool_of(*view));
    alignment |= reinterpret_cast<std::uintptr_t>(pool.data) | pool.block | pool.head | pool.token;
    has_rows = has_rows && pool.unit == value;
    period = std::lcm(std::min(period, kMostTokens + 1), std::min(view->shape[2], kMostTokens + 1));
  }
  if (!has_rows && device_.is_cuda() && alignment % value != 0)
    throw Error("a pool whose channels lie apart must be aligned to its dtype");
  const u32 pool_unit = has_rows ? 1U << std::countr_zero(alignment) : value;
  for (BlockCopy::Pool& pool : pools_) pool.unit = has_rows ? pool_unit : pool.unit;
  copy_.unit = widens ? 2 * pool_unit : pool_unit;
  if (widens) copy_.widened = {encoding_of(like.dtype).value_or(Encoding{}).fraction_bits};

  const std::int64_t origin = range.first / period * period;
  if (range.last - origin > kMostTokens || period > kMostTokens)
    throw Error("a block, and a range of tokens, can have at most 2^31 of them");
  std::map<int, u32> starts;
  for (std::size_t i = 0; i < pools.size(); ++i) {
    const auto [start, is_new] = starts.emplace(pools[i].group, blocks_.size());
    pools_[i].table = start->second;
    const std::vector<std::int64_t>& table = kv.blocks_of(pools[i].group);
    const std::int64_t size = pools_[i].block_tokens;
    for (std::int64_t at = origin / size; is_new && at * size < part.last; ++at)
      blocks_.push_back(table[at] == kv.null_block ? -1 : table[at]);
  }
  copy_.row_units = like.shape[3] * value / pool_unit;
  copy_.heads = like.shape[1];
  copy_.tokens = range.size();
  copy_.lead = range.first - origin;
  copy_.first_token = part.first - origin;
  copy_.last_token = part.last - origin;
  copy_.pools = pools_.data();
  copy_.blocks = blocks_.data();
  if (!device_.is_cuda()) return;

  const auto front = std::as_bytes(std::span(pools_));
  const auto back = std::as_bytes(std::span(blocks_));
  std::vector<std::byte> tables(front.begin(), front.end());
  tables.insert(tables.end(), back.begin(), back.end());
  tables.resize(tables.size() + sizeof(Status));
  const gpu::Scope scope(device_);
  std::byte* const uploaded =
      memory.emplace_back(gpu::allocate(tables.size(), device_, kv.stream)).get();
  gpu::copy(uploaded, tables.data(), tables.size(), kv.stream);
  copy_.pools = reinterpret_cast<const BlockCopy::Pool*>(uploaded);
  copy_.blocks = reinterpret_cast<const std::int64_t*>(uploaded + front.size());
  status_ = reinterpret_cast<Status*>(uploaded + front.size() + back.size());
}

void Blocks::copy(const Window& window, bool to_window, const Status* status, Status* report,
                  Stream stream) const {
  BlockCopy own = copy_;
  own.window = window;
  own.to_window = to_window;
  own.status = status;
  own.report = report;
  if (device_.is_cuda()) {
    const gpu::Scope scope(device_);
    return launch_block_copy(own, stream);
  }
  const u64 bytes = window.last - window.first;
  parallel_for(ceil_div(bytes, kBytesInATask), bytes, [&](std::size_t task) {
    const u64 first = window.first + task * kBytesInATask;
    copy_on_cpu(own, first / own.unit, lesser(first + kBytesInATask, window.last) / own.unit);
  });
}

}  // namespace widelane
