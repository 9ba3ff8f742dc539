// Tensors that are coded alike make one stack, [tensors, heads, tokens, channels], and so one
// frame. A stack is dense only a window at a time, if its codec allows that.
#include "link/pages.hpp"

#include <algorithm>
#include <map>

#include "core/dtype.hpp"
#include "core/inside.hpp"
#include "link/kv.hpp"

namespace widelane {
namespace {

using std::to_string;

std::vector<const TensorView*> tensors_of(const PagedLayer& layer) {
  if (layer.values.shape.empty()) return {&layer.keys};
  return {&layer.keys, &layer.values};
}

/// kWidened is by the codec, after a conversion from float8 to bfloat16.
enum class Way { kLossless, kByCodec, kWidened, kByProfile };

bool can_widen(DType dtype, const Codec& codec) {
  constexpr int kMostBits = 5;
  const bool is_float8 = dtype == DType::kFloat8E4M3 || dtype == DType::kFloat8E5M2;
  return is_float8 && codec.bits > 0 && codec.bits <= kMostBits;
}

Way way_of(const PagedKv& kv, const PagedLayer& layer, const PagedCoding& coding) {
  if (!coding.codec.is_lossy()) return Way::kByCodec;
  if (layer.is_exact) return Way::kLossless;
  if (kv.widens_float8 && can_widen(layer.keys.dtype, coding.codec)) return Way::kWidened;
  if (!takes_every_lossy_codec(layer.keys.dtype)) return Way::kLossless;
  if (!coding.codec.needs_context() && !(coding.codec.uses_profile() && coding.profile))
    return Way::kByCodec;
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
    bytes_ += size_of(dtype_of(pool), shape_of(pool));
  }

  /// The stack's dtype and shape.
  [[nodiscard]] TensorView view() const {
    TensorView all = view_of(members_.front(), nullptr);
    all.shape.insert(all.shape.begin(), std::ssize(members_));
    return all;
  }

  [[nodiscard]] std::vector<KvLayer> layers(std::byte* data) const {
    std::vector<KvLayer> all;
    for (std::size_t i = 0; i < members_.size(); i += 2) {
      const PagedLayer& layer = *members_[i].layer;
      all.push_back({layer.layer, view_of(members_[i], data), view_of(members_[i + 1], data),
                     layer.first_head});
    }
    return all;
  }

  /// For the codec of `info`, or for a profile if that is null. Only the tokens of `part` are read
  /// or written. `dense` is the stack's values, if they lie somewhere already.
  [[nodiscard]] Operand operand(const FrameInfo* info, TokenRange part, Direction direction,
                                std::byte* dense = nullptr) const {
    Operand operand{dense};
    if (bytes_ == 0) return operand;
    std::vector<std::pair<std::shared_ptr<const Blocks>, Window>> runs;
    for (auto first = members_.begin(); first != members_.end();) {
      std::vector<Blocks::Pool> pools;
      const u64 offset = first->offset;
      for (const TensorView& like = *first->pool;
           first != members_.end() && are_alike(*first->pool, like); ++first)
        pools.push_back({first->pool, first->layer->group});
      runs.emplace_back(std::make_shared<Blocks>(pools, way_ == Way::kWidened, *kv_, range_, part,
                                                 operand.memory),
                        Window{nullptr, offset, first == members_.end() ? bytes_ : first->offset});
    }
    operand.status = runs[0].first->status();
    if (dense == nullptr && info != nullptr && info->codec.channel_axis < 0 &&
        Layout::of(*info).has_windows()) {
      operand.blocks = runs[0].first;
      return operand;
    }
    if (dense == nullptr) operand.allocate(bytes_, device_of(*kv_), kv_->stream);
    for (auto& [blocks, window] : runs) {
      window = {operand.data + window.first, 0, window.last - window.first};
      if (direction == Direction::kEncode) blocks->gather(window, kv_->stream);
    }
    if (direction == Direction::kEncode) return operand;
    operand.write_back = [runs, status = operand.status](Stream stream, Status* report) {
      for (const auto& [blocks, window] : runs) blocks->scatter(window, stream, status, report);
    };
    return operand;
  }

  /// As operand(), with the codec's channel axis last.
  [[nodiscard]] Operand as_coded(const FrameInfo& info, TokenRange part,
                                 Direction direction) const {
    Operand stack = operand(&info, part, direction);
    if (info.codec.channel_axis < 0) return stack;
    TensorView all = view();
    all.data = stack.data;
    all = widelane::as_coded(all, info.codec);
    Operand coded = direction == Direction::kEncode ? Operand::reading(all, kv_->stream)
                                                    : Operand::writing(all, kv_->stream);
    std::ranges::move(stack.memory, std::back_inserter(coded.memory));
    coded.status = stack.status;
    coded.write_back = [first = coded.write_back, second = stack.write_back,
                        kept = stack.host_memory](Stream stream, Status* report) {
      if (first) first(stream, report);
      if (second) second(stream, report);
    };
    return coded;
  }

 private:
  struct Member {
    const PagedLayer* layer;
    const TensorView* pool;
    std::size_t offset;
  };

  [[nodiscard]] DType dtype_of(const TensorView& pool) const {
    return way_ == Way::kWidened ? DType::kBFloat16 : pool.dtype;
  }

  [[nodiscard]] Shape shape_of(const TensorView& pool) const {
    return {pool.shape[1], range_.size(), pool.shape[3]};
  }

  [[nodiscard]] TensorView view_of(const Member& member, std::byte* data) const {
    return {offset_by(data, member.offset), dtype_of(*member.pool), shape_of(*member.pool),
            member.pool->device};
  }

  Way way_;
  const PagedKv* kv_;
  TokenRange range_;
  std::vector<Member> members_;
  std::size_t bytes_ = 0;
};

std::vector<Stack> stacks_of(const PagedKv& kv, TokenRange range, const PagedCoding& coding) {
  std::vector<Stack> stacks;
  for (const PagedLayer& layer : kv.layers) {
    const Way way = way_of(kv, layer, coding);
    for (const TensorView* pool : tensors_of(layer)) {
      const auto same =
          std::ranges::find_if(stacks, [&](const Stack& each) { return each.takes(way, *pool); });
      (same != stacks.end() ? *same : stacks.emplace_back(way, kv, range)).add(layer, *pool);
    }
  }
  return stacks;
}

/// The blocks that the layers of one group have.
struct GroupShape {
  std::int64_t blocks, block_tokens;
};

void validate_table(const PagedKv& kv, int group, GroupShape shape, TokenRange range,
                    bool is_written) {
  if (group < 0 || group > std::ssize(kv.more_blocks))
    throw Error("there is no block table for the group " + to_string(group));
  if (range.size() == 0) return;
  const std::vector<std::int64_t>& table = kv.blocks_of(group);
  const std::int64_t size = shape.block_tokens;
  if ((range.last - 1) / size >= std::ssize(table)) {
    throw Error(to_string(table.size()) + " blocks of " + to_string(size) + " do not hold " +
                to_string(range.last) + " tokens");
  }
  for (std::int64_t i = range.first / size; i * size < range.last; ++i) {
    if (table[i] == kv.null_block) {
      if (!is_written) throw Error("the block of token " + to_string(i * size) + " has been freed");
    } else if (table[i] < 0 || table[i] >= shape.blocks) {
      throw Error("the pool has " + to_string(shape.blocks) + " blocks, and no block " +
                  to_string(table[i]));
    }
  }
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
  std::map<int, GroupShape> groups;
  for (const PagedLayer& layer : kv.layers) {
    for (const TensorView* pool : tensors_of(layer)) {
      const std::size_t bytes = is_written ? validate_target(*pool) : validate_source(*pool);
      if (pool->shape.size() != 4 || bytes == 0) {
        throw Error("layer " + to_string(layer.layer) +
                    " must be [blocks, heads, tokens, channels], not " +
                    describe(pool->dtype, pool->shape));
      }
      GroupShape& group =
          groups.emplace(layer.group, GroupShape{pool->shape[0], pool->shape[2]}).first->second;
      if (pool->device != first.device || pool->shape[2] != group.block_tokens ||
          pool->dtype != layer.keys.dtype) {
        throw Error(
            "layer " + to_string(layer.layer) +
            " differs from the first in device, from its group in tokens a block, or its keys "
            "from its values in dtype");
      }
      group.blocks = std::min(group.blocks, pool->shape[0]);
    }
  }
  for (const auto& [group, shape] : groups) validate_table(kv, group, shape, range, is_written);
}

Transfer save_pages(const PagedKv& kv, TokenRange range, const PagedCoding& coding,
                    const KvTokens& tokens, Mode mode) {
  validate(kv, range, false);
  const Device device = device_of(kv);
  require_live(device, kv.stream);
  const auto transfer = std::make_shared<Transfer::State>(mode, device, Device::cpu(), [&] {
    return "encode " + to_string(range.size()) + " paged tokens";
  });
  std::vector<Item> items;
  for (const Stack& stack : stacks_of(kv, range, coding)) {
    if (stack.way() == Way::kByProfile && coding.profile) {
      Operand operand = stack.operand(nullptr, range, Direction::kEncode);
      const std::vector<KvLayer> layers = stack.layers(operand.data);
      add_kv_encoding(*transfer, *coding.profile, coding.codec, layers, tokens, kv.stream,
                      std::move(operand));
      continue;
    }
    const TensorView all = stack.view();
    Codec codec = stack.way() == Way::kLossless || stack.way() == Way::kByProfile
                      ? Codec::lossless()
                      : coding.codec;
    if (device.is_cuda()) codec = choose_codec(codec, all, Device::cpu(), mode != Mode::kBlocking);
    const FrameInfo info = frame_info(codec, all.dtype, all.shape);
    items.push_back(
        {info, stack.as_coded(info, range, Direction::kEncode), transfer->frames.size()});
    transfer->frames.emplace_back();
  }
  add_encoding(*transfer, std::move(items), kv.stream);
  return publish(transfer);
}

Transfer restore_pages(const PagedFrames& frames, TokenRange range, const PagedCoding& coding,
                       const PagedKv& kv, TokenRange wanted, Mode mode, bool are_checked) {
  if (range.first < 0) throw Error("a range of tokens starts before 0");
  const TokenRange part{std::max(range.first, wanted.first), std::min(range.last, wanted.last)};
  Device source = Device::cpu();
  for (const auto& frame : frames) {
    if (const auto* plain = std::get_if<Frame>(&frame);
        plain != nullptr && plain->device().is_cuda())
      source = plain->device();
  }
  const auto transfer = std::make_shared<Transfer::State>(mode, source, device_of(kv), [&] {
    return "decode " + to_string(range.size()) + " paged tokens";
  });
  if (part.size() <= 0) return publish(transfer);
  validate(kv, part, true);
  require_live(transfer->target, kv.stream);
  const std::vector<Stack> stacks = stacks_of(kv, range, coding);
  const auto is_of = [](const Stack& stack, const auto& frame) {
    return (stack.way() == Way::kByProfile) == std::holds_alternative<KvFrame>(frame);
  };
  if (!std::ranges::equal(stacks, frames, is_of))
    throw Error("the frames are of other layers, or of another codec");
  std::vector<Item> items;
  for (std::size_t i = 0; i < stacks.size(); ++i) {
    const Stack& stack = stacks[i];
    if (const auto* frame = std::get_if<Frame>(&frames[i])) {
      const FrameInfo& info = frame->info();
      require_fit(info, stack.view());
      if (are_checked && info.codec.is_raw() && !source.is_cuda() && !transfer->target.is_cuda()) {
        const Operand in_frame =
            stack.operand(&info, part, Direction::kDecode,
                          offset_by(frame->data(), Layout::of(info).index_end()));
        in_frame.write_back({}, nullptr);
        continue;
      }
      // Frames on several devices are rare enough to be brought together first.
      items.push_back({info, stack.as_coded(info, part, Direction::kDecode), 0,
                       frame->device() == source ? *frame : copy_to_gpu(*frame, source)});
    } else if (coding.profile) {
      Operand operand = stack.operand(nullptr, part, Direction::kDecode);
      const std::vector<KvLayer> layers = stack.layers(operand.data);
      add_kv_decoding(*transfer, *coding.profile, std::get<KvFrame>(frames[i]), layers, kv.stream,
                      std::move(operand));
    }
  }
  add_decoding(*transfer, std::move(items), kv.stream);
  return publish(transfer);
}

PagedFrames encode_pages(const PagedKv& kv, TokenRange range, const PagedCoding& coding,
                         const KvTokens& tokens) {
  return save_pages(kv, range, coding, tokens, Mode::kBlocking).result();
}

void decode_pages(const PagedFrames& frames, TokenRange range, const PagedCoding& coding,
                  const PagedKv& kv, std::optional<TokenRange> wanted) {
  restore_pages(frames, range, coding, kv, wanted.value_or(range), Mode::kBlocking, false);
}

Transfer encode_async(const PagedKv& kv, TokenRange range, const PagedCoding& coding,
                      const KvTokens& tokens) {
  return save_pages(kv, range, coding, tokens, Mode::kQueued);
}

Transfer decode_async(const PagedFrames& frames, TokenRange range, const PagedCoding& coding,
                      const PagedKv& kv, std::optional<TokenRange> wanted) {
  return restore_pages(frames, range, coding, kv, wanted.value_or(range), Mode::kQueued, false);
}

}  // namespace widelane
