#include "link/blocks.hpp"

#include <bit>
#include <cstring>
#include <utility>

#include "core/strided.hpp"
#include "core/threads.hpp"

namespace widelane {
namespace {

constexpr u64 kBytesInATask = 256 << 10;

BlockCopy::Pool pool_of(const TensorView& view) {
  const Shape strides = strides_of(view);
  const auto value = static_cast<std::int64_t>(size_of(view.dtype));
  return {static_cast<std::byte*>(view.data), strides[0] * value, strides[1] * value,
          strides[2] * value, view.shape[3] == 1 ? value : strides[3] * value};
}

void copy_run(std::byte* to, std::int64_t to_step, const std::byte* from, std::int64_t from_step,
              u32 unit, u64 count) {
  if (to_step == from_step) return void(std::memcpy(to, from, count * unit));
  with_unit(unit, [=]<class Unit>(Unit) {
    for (std::int64_t i = 0; std::cmp_less(i, count); ++i)
      store(to + i * to_step, load<Unit>(from + i * from_step));
  });
}

/// The units from `index` up to `end`, in runs that are as long as the pools allow.
void copy_on_cpu(const BlockCopy& copy, u64 index, u64 end) {
  while (index < end) {
    const BlockCopy::Place place = copy.place_of(index);
    const BlockCopy::Pool& pool = copy.pools[place.pool];
    u64 run = copy.row_units - place.unit;
    if (copy.takes(place)) {
      if (pool.unit == copy.unit && pool.token == pool.unit * copy.row_units) {
        const u32 rows = lesser(copy.block_tokens - place.token % copy.block_tokens,
                                copy.last_token - place.token);
        run += u64{rows - 1} * copy.row_units;
      }
      std::byte* here = copy.window.data + (index * copy.unit - copy.window.first);
      std::byte* there = copy.address_of(place);
      const u64 count = lesser(run, end - index);
      if (copy.to_window) {
        copy_run(here, copy.unit, there, pool.unit, copy.unit, count);
      } else {
        copy_run(there, pool.unit, here, copy.unit, copy.unit, count);
      }
    }
    index += run;
  }
}

}  // namespace

Blocks::Blocks(std::span<const TensorView* const> pools, const PagedKv& kv, TokenRange range,
               TokenRange part, std::vector<gpu::Memory>& memory)
    : device_(pools.front()->device) {
  const Shape& shape = pools.front()->shape;
  const auto value = static_cast<std::int64_t>(size_of(pools.front()->dtype));
  u64 alignment = sizeof(Quad) | shape[3] * value;
  bool has_rows = true;
  for (const TensorView* view : pools) {
    const BlockCopy::Pool& pool = pools_.emplace_back(pool_of(*view));
    alignment |= reinterpret_cast<std::uintptr_t>(pool.data) | pool.block | pool.head | pool.token;
    has_rows = has_rows && pool.unit == value;
  }
  if (!has_rows && device_.is_cuda() && alignment % value != 0)
    throw Error("a pool whose channels lie apart must be aligned to its dtype");
  copy_.unit = has_rows ? 1U << std::countr_zero(alignment) : value;
  for (BlockCopy::Pool& pool : pools_) pool.unit = has_rows ? copy_.unit : pool.unit;

  const std::int64_t first_block = range.first / shape[2], origin = first_block * shape[2];
  if (range.last - origin > std::int64_t{1} << 31 || shape[2] > std::int64_t{1} << 31)
    throw Error("a block, and a range of tokens, can have at most 2^31 of them");
  copy_.row_units = shape[3] * value / copy_.unit;
  copy_.heads = shape[1];
  copy_.tokens = range.size();
  copy_.block_tokens = shape[2];
  copy_.lead = range.first - origin;
  copy_.first_token = part.first - origin;
  copy_.last_token = part.last - origin;
  copy_.pools = pools_.data();
  copy_.blocks = kv.blocks.data() + first_block;
  if (!device_.is_cuda()) return;

  const auto front = std::as_bytes(std::span(pools_));
  const auto back =
      std::as_bytes(std::span(copy_.blocks, ceil_div(copy_.last_token, copy_.block_tokens)));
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
