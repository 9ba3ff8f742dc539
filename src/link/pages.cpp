// Tensors that are coded alike make one stack, [tensors, heads, tokens, channels]. A large one
// passes through the pipeline's windows, and a small one is a window itself.
#include "link/pages.hpp"

#include <algorithm>
#include <memory>

#include "codec/calibrated/binding.hpp"
#include "core/dtype.hpp"
#include "core/gpu.hpp"
#include "core/host_memory.hpp"
#include "core/inside.hpp"
#include "core/strided.hpp"
#include "format/layout.hpp"
#include "link/choice.hpp"
#include "link/segments.hpp"
#include "link/tuning.hpp"
#include "widelane/link.hpp"

namespace widelane {
namespace {

using std::to_string;

std::vector<const TensorView*> tensors_of(const PagedLayer& layer) {
  if (layer.values.shape.empty()) return {&layer.keys};
  return {&layer.keys, &layer.values};
}

enum class Way { kLossless, kByCodec, kByProfile };

Way way_of(const PagedLayer& layer, const PagedCoding& coding) {
  if (!coding.codec.is_lossy()) return Way::kByCodec;
  const DType dtype = layer.keys.dtype;
  if (layer.is_exact || !Codec{Codec::Kind::kFixed, 4}.takes(dtype)) return Way::kLossless;
  const bool is_video = coding.codec.kind == Codec::Kind::kVideo;
  if (!coding.codec.needs_context() && !(is_video && coding.profile)) return Way::kByCodec;
  if (!coding.profile) throw Error(coding.codec.spec() + " needs a profile");
  for (const ProfileGroup& group : Inside::of(*coding.profile).contents.groups) {
    const bool is_modelled = std::ranges::find(group.layers, layer.layer) != group.layers.end();
    if (is_modelled && !layer.values.shape.empty()) return Way::kByProfile;
  }
  return Way::kLossless;
}

bool are_alike(const TensorView& a, const TensorView& b) {
  return a.dtype == b.dtype && a.shape[1] == b.shape[1] && a.shape[3] == b.shape[3];
}

/// What one frame holds.
class Stack {
 public:
  Stack(Way way, const PagedKv& kv, TokenRange range) : way_(way), kv_(&kv), range_(range) {}

  [[nodiscard]] Way way() const { return way_; }

  [[nodiscard]] bool takes(Way way, const TensorView& pool) const {
    return way == way_ && (way == Way::kByProfile || are_alike(pool, *members_.front().pool));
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
    if (info.codec.kind != Codec::Kind::kRaw || frame.device().is_cuda() ||
        device_of(*kv_).is_cuda() || !holds(info))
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
    for (auto first = members_.begin(); first != members_.end() && bytes_ > 0;) {
      const auto last = std::find_if(first, members_.end(), [&](const Member& member) {
        return !are_alike(*member.pool, *first->pool);
      });
      const Blocks alike = blocks_of({first, last}, part);
      const Window window{static_cast<std::byte*>(view_of(*first).data), 0,
                          (last == members_.end() ? bytes_ : last->offset) - first->offset};
      to_stack ? alike.gather(window, kv_->stream) : alike.scatter(window, kv_->stream);
      first = last;
    }
  }

  [[nodiscard]] Frame encode(const Codec& codec) {
    const TensorView all = view();
    const Codec chosen = all.device.is_cuda() ? choose_codec(codec, all, Device::cpu()) : codec;
    if (FrameInfo info = frame_info(chosen, all.dtype, all.shape); takes_windows(info)) {
      const Blocks blocks = blocks_of(members_, range_);
      return encode_blocks(std::move(info), {nullptr, all.device, kv_->stream, &blocks});
    }
    allocate();
    copy(range_, true);
    return widelane::encode(view(), chosen, Device::cpu(), kv_->stream);
  }

  /// Returns whether the tokens of `part` have yet to be copied from the stack.
  [[nodiscard]] bool decode(const Frame& frame, TokenRange part) {
    if (!frame.device().is_cuda() && holds(frame.info()) && takes_windows(frame.info())) {
      const Blocks blocks = blocks_of(members_, part);
      decode_blocks(frame, {nullptr, device_of(*kv_), kv_->stream, &blocks});
      return false;
    }
    allocate();
    widelane::decode(frame, view(), kv_->stream);
    return true;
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
    std::byte* memory = on_gpu_ ? on_gpu_.get() : on_host_.get();
    return {memory + member.offset, pool.dtype, shape_of(pool), pool.device};
  }

  [[nodiscard]] bool holds(const FrameInfo& info) const {
    const TensorView own = view();
    return info.dtype == own.dtype && info.shape == own.shape;
  }

  [[nodiscard]] bool takes_windows(const FrameInfo& info) const {
    return bytes_ > link_tuning.most_window && info.codec.channel_axis < 0 &&
           has_windows(Layout::of(info));
  }

  [[nodiscard]] Blocks blocks_of(std::span<const Member> alike, TokenRange part) const {
    std::vector<const TensorView*> pools;
    for (const Member& member : alike) pools.push_back(member.pool);
    return {pools, *kv_, range_, part};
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
    if (stack.way() == Way::kByProfile && coding.profile) {
      stack.allocate();
      stack.copy(range, true);
      frames.emplace_back(
          encode_kv(*coding.profile, coding.codec, stack.layers(), tokens, kv.stream));
    } else {
      frames.emplace_back(stack.encode(stack.way() == Way::kByCodec ? coding.codec : Codec{}));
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
  std::vector<const Stack*> filled;
  for (std::size_t i = 0; i < stacks.size(); ++i) {
    Stack& stack = stacks[i];
    if (const auto* frame = std::get_if<Frame>(&frames[i])) {
      if ((are_checked && stack.borrow(*frame)) || stack.decode(*frame, part))
        filled.push_back(&stack);
    } else if (coding.profile) {
      stack.allocate();
      decode_kv(*coding.profile, std::get<KvFrame>(frames[i]), stack.layers(), kv.stream);
      filled.push_back(&stack);
    }
  }
  for (const Stack* stack : filled) stack->copy(part, false);
  if (const Device device = device_of(kv); device.is_cuda()) {
    const gpu::Scope scope(device);
    gpu::synchronize(kv.stream);
  }
}

}  // namespace widelane
