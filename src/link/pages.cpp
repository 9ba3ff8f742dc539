// Tensors that are coded alike are gathered into one stack, [tensors, heads, tokens, channels].
#include "link/pages.hpp"

#include <algorithm>
#include <memory>

#include "codec/calibrated/binding.hpp"
#include "core/dtype.hpp"
#include "core/gpu.hpp"
#include "core/host_memory.hpp"
#include "core/strided.hpp"
#include "core/threads.hpp"
#include "format/layout.hpp"
#include "widelane/link.hpp"

namespace widelane {
namespace {

using std::to_string;

std::vector<const TensorView*> tensors_of(const PagedLayer& layer) {
  if (layer.values.shape.empty()) return {&layer.keys};
  return {&layer.keys, &layer.values};
}

Shape strides_of(const TensorView& pool) {
  if (!pool.strides.empty()) return pool.strides;
  const Shape& shape = pool.shape;
  return {shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1};
}

enum class Way { kLossless, kByCodec, kByProfile };

Way way_of(const PagedLayer& layer, const PagedCoding& coding) {
  if (!coding.codec.is_lossy()) return Way::kByCodec;
  const DType dtype = layer.keys.dtype;
  if (layer.is_exact || !Codec{Codec::Kind::kFixed, 4}.takes(dtype)) return Way::kLossless;
  const bool is_video = coding.codec.kind == Codec::Kind::kVideo;
  if (!coding.codec.needs_context() && !(is_video && coding.profile)) return Way::kByCodec;
  if (!coding.profile) throw Error(coding.codec.spec() + " needs a profile");
  for (const ProfileGroup& group : coding.profile->state().contents.groups) {
    const bool is_modelled = std::ranges::find(group.layers, layer.layer) != group.layers.end();
    if (is_modelled && !layer.values.shape.empty()) return Way::kByProfile;
  }
  return Way::kLossless;
}

/// What one frame holds.
class Stack {
 public:
  Stack(Way way, const PagedKv& kv, TokenRange range) : way_(way), kv_(&kv), range_(range) {}

  [[nodiscard]] Way way() const { return way_; }

  [[nodiscard]] bool takes(Way way, const TensorView& pool) const {
    const TensorView& own = *members_.front().pool;
    return way == way_ &&
           (way == Way::kByProfile || (pool.dtype == own.dtype && pool.shape[1] == own.shape[1] &&
                                       pool.shape[3] == own.shape[3]));
  }

  void add(const PagedLayer& layer, const TensorView& pool) {
    members_.push_back({&layer, &pool, bytes_});
    bytes_ += size_of(pool.dtype, shape_of(pool));
  }

  void allocate() {
    const Device device = device_of(*kv_);
    if (device.is_cuda()) {
      on_gpu_ = gpu::allocate(bytes_, device, kv_->stream);
    } else {
      on_host_ = recycled_memory(bytes_);
    }
  }

  /// A raw frame on the host is such a stack already. Returns whether this one is.
  bool borrow(const Frame& frame) {
    const FrameInfo& info = frame.info();
    const TensorView own = view();
    if (info.codec.kind != Codec::Kind::kRaw || frame.device().is_cuda() || own.device.is_cuda() ||
        info.dtype != own.dtype || info.shape != own.shape)
      return false;
    on_host_ = {std::shared_ptr<void>(),
                const_cast<std::byte*>(frame.data()) + Layout::of(info).index_end()};
    return true;
  }

  [[nodiscard]] TensorView view() const {
    TensorView all = view_of(members_.front());
    all.shape.insert(all.shape.begin(), std::ssize(members_));
    return all;
  }

  [[nodiscard]] std::vector<KvLayer> layers() const {
    std::vector<KvLayer> all;
    for (std::size_t i = 0; i < members_.size(); i += 2) {
      const PagedLayer& layer = *members_[i].layer;
      all.push_back(
          {layer.layer, view_of(members_[i]), view_of(members_[i + 1]), layer.first_head});
    }
    return all;
  }

  /// Between the blocks and the stack, for the tokens of `part`.
  void copy(TokenRange part, bool to_stack) const {
    const auto copy_member = [&](std::size_t i) { copy(members_[i], part, to_stack); };
    if (!on_gpu_) return parallel_for(members_.size(), bytes_, copy_member);
    const gpu::Scope scope(device_of(*kv_));
    for (std::size_t i = 0; i < members_.size(); ++i) copy_member(i);
  }

 private:
  struct Member {
    const PagedLayer* layer;
    const TensorView* pool;
    std::size_t offset;
  };

  [[nodiscard]] Shape shape_of(const TensorView& pool) const {
    return {pool.shape[1], range_.size(), pool.shape[3]};
  }

  [[nodiscard]] TensorView view_of(const Member& member) const {
    const TensorView& pool = *member.pool;
    return {(on_gpu_ ? on_gpu_.get() : on_host_.get()) + member.offset, pool.dtype, shape_of(pool),
            pool.device};
  }

  void copy(const Member& member, TokenRange part, bool to_stack) const {
    const TensorView& pool = *member.pool;
    const Shape strides = strides_of(pool);
    const auto value = static_cast<std::int64_t>(size_of(pool.dtype));
    const std::int64_t size = pool.shape[2];
    const std::int64_t channels = pool.shape[3];
    auto* const stacked = static_cast<std::byte*>(view_of(member).data);
    for (std::int64_t token = part.first; token < part.last;) {
      const std::int64_t index = token / size;
      const std::int64_t count = std::min(size - token % size, part.last - token);
      // Whole blocks that are neighbours in the pool go together.
      std::int64_t blocks = 1;
      while (count == size && token + (blocks + 1) * size <= part.last &&
             kv_->blocks[index + blocks] == kv_->blocks[index] + blocks) {
        ++blocks;
      }
      const std::int64_t heads = blocks * count == range_.size() ? pool.shape[1] : 1;
      for (std::int64_t head = 0; head < pool.shape[1]; head += heads) {
        const std::int64_t offset =
            kv_->blocks[index] * strides[0] + head * strides[1] + token % size * strides[2];
        const TensorView run{static_cast<std::byte*>(pool.data) + offset * value,
                             pool.dtype,
                             {heads, blocks, count, channels},
                             pool.device,
                             {strides[1], strides[0], strides[2], strides[3]}};
        std::byte* dense =
            stacked + (head * range_.size() + token - range_.first) * channels * value;
        to_stack ? gather(run, dense, kv_->stream) : scatter(dense, run, kv_->stream);
      }
      token += blocks * count;
    }
  }

  Way way_;
  const PagedKv* kv_;
  TokenRange range_;
  std::vector<Member> members_;
  std::size_t bytes_ = 0;
  gpu::Memory on_gpu_;
  std::shared_ptr<std::byte> on_host_;
};

std::vector<Stack> stacks_of(const PagedKv& kv, TokenRange range, const PagedCoding& coding) {
  std::vector<Stack> stacks;
  for (const PagedLayer& layer : kv.layers) {
    const Way way = way_of(layer, coding);
    for (const TensorView* pool : tensors_of(layer)) {
      const auto same =
          std::ranges::find_if(stacks, [&](const Stack& each) { return each.takes(way, *pool); });
      (same != stacks.end() ? *same : stacks.emplace_back(way, kv, range)).add(layer, *pool);
    }
  }
  return stacks;
}

}  // namespace

Device device_of(const PagedKv& kv) {
  return kv.layers.empty() ? Device::cpu() : kv.layers.front().keys.device;
}

std::size_t bytes_a_token(const PagedKv& kv) {
  std::size_t bytes = 0;
  for (const PagedLayer& layer : kv.layers) {
    for (const TensorView* pool : tensors_of(layer))
      bytes += size_of(pool->dtype, {pool->shape[1], pool->shape[3]});
  }
  return bytes;
}

void validate(const PagedKv& kv, TokenRange range, bool is_written) {
  if (range.first < 0 || range.size() < 0)
    throw Error("a range of tokens starts before 0, or after its end");
  if (kv.layers.empty()) return;
  const TensorView& first = kv.layers.front().keys;
  std::int64_t blocks = kMaxElements;
  for (const PagedLayer& layer : kv.layers) {
    for (const TensorView* pool : tensors_of(layer)) {
      const std::size_t bytes = is_written ? validate_target(*pool) : validate_source(*pool);
      if (pool->shape.size() != 4 || bytes == 0) {
        throw Error("layer " + to_string(layer.layer) +
                    " must be [blocks, heads, tokens, channels], not " +
                    describe(pool->dtype, pool->shape));
      }
      if (pool->device != first.device || pool->shape[2] != first.shape[2] ||
          pool->dtype != layer.keys.dtype) {
        throw Error("layer " + to_string(layer.layer) +
                    " differs from the first in device or in tokens a block, or its keys from its "
                    "values in dtype");
      }
      blocks = std::min(blocks, pool->shape[0]);
    }
  }
  const std::int64_t size = first.shape[2];
  if (range.size() > 0 && (range.last - 1) / size >= std::ssize(kv.blocks)) {
    throw Error(to_string(kv.blocks.size()) + " blocks of " + to_string(size) + " do not hold " +
                to_string(range.last) + " tokens");
  }
  for (std::int64_t i = range.first / size; range.size() > 0 && i * size < range.last; ++i) {
    if (kv.blocks[i] >= 0 && kv.blocks[i] < blocks) continue;
    throw Error("the pool has " + to_string(blocks) + " blocks, and no block " +
                to_string(kv.blocks[i]));
  }
}

PagedFrames encode_pages(const PagedKv& kv, TokenRange range, const PagedCoding& coding,
                         const KvTokens& tokens) {
  validate(kv, range, false);
  PagedFrames frames;
  for (Stack& stack : stacks_of(kv, range, coding)) {
    stack.allocate();
    stack.copy(range, true);
    if (stack.way() == Way::kByProfile && coding.profile) {
      frames.emplace_back(
          encode_kv(*coding.profile, coding.codec, stack.layers(), tokens, kv.stream));
    } else {
      const Codec codec = stack.way() == Way::kByCodec ? coding.codec : Codec{};
      frames.emplace_back(encode(stack.view(), codec, Device::cpu(), kv.stream));
    }
  }
  return frames;
}

void decode_pages(const PagedFrames& frames, TokenRange range, const PagedCoding& coding,
                  const PagedKv& kv, std::optional<TokenRange> wanted) {
  restore_pages(frames, range, coding, kv, wanted.value_or(range), false);
}

void restore_pages(const PagedFrames& frames, TokenRange range, const PagedCoding& coding,
                   const PagedKv& kv, TokenRange wanted, bool are_checked) {
  const TokenRange part{std::max(range.first, wanted.first), std::min(range.last, wanted.last)};
  if (part.size() <= 0) return;
  validate(kv, part, true);
  std::vector<Stack> stacks = stacks_of(kv, range, coding);
  const auto is_of = [](const Stack& stack, const auto& frame) {
    return (stack.way() == Way::kByProfile) == std::holds_alternative<KvFrame>(frame);
  };
  if (!std::ranges::equal(stacks, frames, is_of))
    throw Error("the frames are of other layers, or of another codec");
  for (std::size_t i = 0; i < stacks.size(); ++i) {
    const auto* frame = std::get_if<Frame>(&frames[i]);
    if (are_checked && frame != nullptr && stacks[i].borrow(*frame)) continue;
    stacks[i].allocate();
    if (frame != nullptr) {
      decode(*frame, stacks[i].view(), kv.stream);
    } else if (coding.profile) {
      decode_kv(*coding.profile, std::get<KvFrame>(frames[i]), stacks[i].layers(), kv.stream);
    }
  }
  for (const Stack& stack : stacks) stack.copy(part, false);
  if (const Device device = device_of(kv); device.is_cuda()) {
    const gpu::Scope scope(device);
    gpu::synchronize(kv.stream);
  }
}

}  // namespace widelane
