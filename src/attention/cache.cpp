#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "attention/sequence.hpp"
#include "codec/job.hpp"
#include "core/gpu.hpp"
#include "core/host_memory.hpp"
#include "core/strided.hpp"
#include "core/units.hpp"
#include "format/header.hpp"
#include "widelane/attention.hpp"

namespace widelane {

using namespace attention;

Shape attention::byte_strides(const TensorView& view, std::size_t rank, const char* name) {
  validate_source(view);
  if (view.shape.size() != rank || !takes_every_lossy_codec(view.dtype) ||
      (!view.strides.empty() && view.strides.back() != 1 && view.shape.back() > 1)) {
    throw Error(std::string(name) + " must have " + std::to_string(rank) +
                " axes of 16- or 32-bit floats, with channels next to each other, and is " +
                describe(view.dtype, view.shape));
  }
  if (view.device.is_cuda() &&
      reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) != 0)
    throw Error(std::string(name) + " are not aligned to their dtype");
  Shape strides = strides_of(view);
  strides.back() = 1;  // A lone channel may have any stride.
  for (std::int64_t& stride : strides) stride *= static_cast<std::int64_t>(size_of(view.dtype));
  return strides;
}

HeadPage Page::of_head(const Form& form, u32 head, std::int64_t from) const {
  const auto& layout = memory->layout;
  const u64 tile = layout ? layout->chunk_bytes : kPageTokens * kTileColumns * size_of(form.dtype);
  const std::byte* keys =
      memory->bytes.get() + (layout ? layout->index_end() : 0) + u64{head} * form.strips() * tile;
  return {
      keys,
      keys + u64{form.heads} * form.strips() * tile,
      tile,
      form.strips(),
      static_cast<u32>(std::max<std::int64_t>(from - first, 0)),
      tokens,
      traits_of(form.dtype).number,
      layout ? layout->bits : 0,
      layout ? FixedChunk::of(layout->tiling, layout->number_bytes, layout->bits) : FixedChunk{}};
}

struct AttentionCache::State {
  Codec codec;
  std::size_t capacity;
  Device device;
  Stream stream;
  std::size_t used = 0;
  /// This member is declared last, because destroying a page subtracts its size from `used`.
  std::unordered_map<std::int64_t, Sequence> sequences{};

  std::shared_ptr<Memory> allocate(std::size_t bytes, const std::optional<Layout>& layout = {}) {
    if (bytes > capacity - used) {
      throw Error("it is full: " + format_bytes(used) + " of " + format_bytes(capacity) +
                  " are in use, and a page takes " + format_bytes(bytes));
    }
    auto memory = std::make_unique<Memory>(
        device.is_cuda() ? gpu::allocate(bytes, device, stream, gpu::Lifetime::kLasting)
                         : recycled_memory(bytes),
        layout);
    used += bytes;
    return {memory.release(), [this, bytes](Memory* freed) {
              used -= bytes;
              delete freed;
            }};
  }

  void code(const Form& form, Page& page) {
    const TensorView raw{page.memory->bytes.get(), form.dtype, form.shape(), device};
    const Layout layout = Layout::of(frame_info(codec, raw.dtype, raw.shape));
    auto coded = allocate(layout.max_frame_bytes(), layout);
    Job job = Job::whole(layout, raw.data, coded->bytes.get(), layout.max_frame_bytes());
    if (device.is_cuda()) {
      run_on_gpu(job, Direction::kEncode, stream);
    } else {
      run_on_cpu({&job, 1}, Direction::kEncode);
    }
    page.memory = std::move(coded);
  }

  void require_here(std::initializer_list<const TensorView*> views) const {
    for (const TensorView* view : views) {
      if (view->device != device)
        throw Error("a tensor is on " + name_of(view->device) + ", and the cache on " +
                    name_of(device));
    }
    if (device.is_cuda() && gpu::is_capturing(stream))
      throw Error("an attention cache cannot be captured in a CUDA graph");
  }
};

namespace {

/// Appends `count` tokens from `first` on to a page's keys (side 0) or values (side 1).
void fill(const Form& form, const Page& page, u32 side, const TensorView& from,
          const Shape& strides, std::int64_t first, u32 count) {
  const std::size_t row_bytes = kTileColumns * strides[2];
  for (u32 tile = 0; tile < form.heads * form.strips(); ++tile) {
    const u32 left = tile % form.strips() * kTileColumns;
    const std::size_t bytes = std::min(kTileColumns, form.channels - left) * strides[2];
    const std::byte* source = static_cast<const std::byte*>(from.data) +
                              tile / form.strips() * strides[0] + first * strides[1] +
                              left * strides[2];
    std::byte* target =
        page.memory->bytes.get() +
        (u64{side * form.heads * form.strips() + tile} * kPageTokens + page.tokens) * row_bytes;
    for (u32 i = 0; i < count; ++i, source += strides[1], target += row_bytes) {
      std::memcpy(target, source, bytes);
      std::memset(target + bytes, 0, row_bytes - bytes);
    }
  }
}

void fill_on_gpu(const Form& form, const Page& page, std::array<Vectors, 2> from,
                 std::int64_t first, u32 count, Stream stream) {
  for (Vectors& side : from) side.data += first * side.vector;
  launch_filling({{from[0], from[1]},
                  page.memory->bytes.get(),
                  form.heads,
                  form.channels,
                  form.strips(),
                  page.tokens,
                  count},
                 stream);
}

void copy_rows(const Form& form, const Page& from, const Memory& to) {
  const std::size_t row_bytes = kTileColumns * size_of(form.dtype);
  for (std::int64_t tile = 0; tile < form.shape()[0]; ++tile) {
    const std::size_t at = tile * kPageTokens * row_bytes;
    std::memcpy(to.bytes.get() + at, from.memory->bytes.get() + at, from.tokens * row_bytes);
  }
}

}  // namespace

AttentionCache::AttentionCache(const Codec& codec, std::size_t capacity_bytes, Device device,
                               Stream stream)
    : state_(std::make_unique<State>(codec, capacity_bytes, device, stream)) {
  const gpu::Scope usable(device);
  if (!codec.knows_size() || codec.channel_axis != -1)
    throw Error("attention runs over raw or fixed:BITS, and not " + codec.spec());
  settle_codec(codec, DType::kFloat16, {});  // Refuses wrong bits now, and not at the first page.
}

AttentionCache::AttentionCache(AttentionCache&&) noexcept = default;
AttentionCache& AttentionCache::operator=(AttentionCache&&) noexcept = default;
AttentionCache::~AttentionCache() = default;

std::size_t AttentionCache::bytes() const { return state_->used; }

void AttentionCache::append(std::int64_t sequence, const TensorView& keys,
                            const TensorView& values) {
  const std::array strides{byte_strides(keys, 3, "the keys"),
                           byte_strides(values, 3, "the values")};
  const gpu::Scope scope(state_->device);
  state_->require_here({&keys, &values});
  const bool on_gpu = state_->device.is_cuda();
  const bool is_coded = !state_->codec.is_raw();
  if (keys.shape != values.shape || keys.dtype != values.dtype)
    throw Error("the keys and the values differ in shape or dtype");
  if (keys.shape[0] < 1 || keys.shape[0] > 1024 || keys.shape[2] < 1 ||
      keys.shape[2] > kMostChannels || (is_coded && keys.shape[2] % kTileColumns != 0)) {
    throw Error(
        "attention takes 1 to 1024 heads of 1 to 512 channels, under fixed a multiple of 64, and "
        "not " +
        describe(keys.dtype, keys.shape));
  }
  const Form form{keys.dtype, static_cast<u32>(keys.shape[0]), static_cast<u32>(keys.shape[2])};
  const auto known = state_->sequences.find(sequence);
  const Sequence* old = known == state_->sequences.end() ? nullptr : &known->second;
  if (old != nullptr && old->form != form)
    throw Error("the keys differ from the sequence's in heads, channels or dtype");

  // The new pages are built separately and added at the end, so that a full cache leaves the
  // sequence unchanged.
  const std::size_t raw_bytes = size_of(form.dtype, form.shape());
  std::vector<Page> pages;
  std::int64_t end = old != nullptr ? old->tokens : 0;
  const Page* open = old == nullptr || old->pages.empty() ? nullptr : &old->pages.back();
  const bool continues = open != nullptr && open->tokens < kPageTokens && !open->memory->layout;
  if (continues) {
    const bool is_shared = open->memory.use_count() > 1;
    pages.push_back(
        {is_shared ? state_->allocate(raw_bytes) : open->memory, open->first, open->tokens});
    if (const Memory& own = *pages.back().memory; is_shared) {
      if (on_gpu) {
        gpu::copy(own.bytes.get(), open->memory->bytes.get(), raw_bytes, state_->stream);
      } else {
        copy_rows(form, *open, own);
      }
    }
  }
  for (std::int64_t done = 0; done < keys.shape[1];) {
    if (pages.empty() || pages.back().tokens == kPageTokens)
      pages.push_back({state_->allocate(raw_bytes), end, 0});
    Page& page = pages.back();
    const auto count =
        static_cast<u32>(std::min<std::int64_t>(kPageTokens - page.tokens, keys.shape[1] - done));
    if (on_gpu) {
      fill_on_gpu(form, page, {vectors_of(keys, strides[0]), vectors_of(values, strides[1])}, done,
                  count, state_->stream);
    } else {
      fill(form, page, 0, keys, strides[0], done, count);
      fill(form, page, 1, values, strides[1], done, count);
    }
    page.tokens += count;
    done += count;
    end += count;
    if (is_coded && page.tokens == kPageTokens) state_->code(form, page);
  }
  Sequence& own = state_->sequences.try_emplace(sequence, form).first->second;
  if (continues) own.pages.pop_back();
  own.pages.insert(own.pages.end(), pages.begin(), pages.end());
  own.tokens = end;
}

void AttentionCache::copy(std::int64_t from, std::int64_t to) {
  const auto known = state_->sequences.find(from);
  if (known == state_->sequences.end()) {
    release(to);
  } else {
    state_->sequences.insert_or_assign(to, Sequence(known->second));
  }
}

void AttentionCache::crop(std::int64_t sequence, std::int64_t tokens) {
  const auto known = state_->sequences.find(sequence);
  if (known == state_->sequences.end() || tokens >= known->second.tokens) return;
  auto& [form, pages, count] = known->second;
  count = std::max<std::int64_t>(tokens, 0);
  while (!pages.empty() && pages.back().first >= count) pages.pop_back();
  if (!pages.empty()) pages.back().tokens = count - pages.back().first;
}

void AttentionCache::forget_before(std::int64_t sequence, std::int64_t token) {
  const auto known = state_->sequences.find(sequence);
  if (known == state_->sequences.end()) return;
  for (auto& pages = known->second.pages; !pages.empty() && pages.front().last() <= token;)
    pages.pop_front();
}

void AttentionCache::release(std::int64_t sequence) { state_->sequences.erase(sequence); }

void AttentionCache::attend(std::span<const Reach> reaches, const TensorView& queries, float scale,
                            const TensorView& outputs, const TensorView& log_sum_exps) const {
  byte_strides(queries, 4, "the queries");
  validate_target(outputs);
  validate_target(log_sum_exps);
  const gpu::Scope scope(state_->device);
  state_->require_here({&queries, &outputs, &log_sum_exps});
  const Shape& shape = queries.shape;
  if (shape[0] != std::ssize(reaches) || shape[3] > kMostChannels || outputs.shape != shape ||
      log_sum_exps.dtype != DType::kFloat32 ||
      log_sum_exps.shape != Shape(shape.begin(), shape.end() - 1) || !is_dense(log_sum_exps)) {
    throw Error("the outputs, their log-sum-exps or the reaches do not suit queries of " +
                describe(queries.dtype, shape));
  }
  std::vector<Reached> reached;
  for (const auto [number, first] : reaches) {
    const auto known = state_->sequences.find(number);
    const Sequence* own = known == state_->sequences.end() || first >= known->second.tokens
                              ? nullptr
                              : &known->second;
    if (own != nullptr && (own->form.heads != shape[1] || own->form.channels != shape[3])) {
      throw Error("the queries differ from the sequence's keys in heads or channels");
    }
    if (own != nullptr && (own->pages.empty() || first < own->pages.front().first)) {
      throw Error("a query reaches the token " + std::to_string(first) +
                  ", which the sequence does not hold");
    }
    reached.push_back({own, first});
  }
  auto* const sums = static_cast<float*>(log_sum_exps.data);
  if (state_->device.is_cuda()) {
    attend_on_gpu(reached, queries, scale, outputs, sums, state_->stream);
  } else {
    attend_on_cpu(reached, queries, scale, outputs, sums);
  }
}

}  // namespace widelane
