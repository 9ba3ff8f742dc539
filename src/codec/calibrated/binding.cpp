#include "codec/calibrated/binding.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <string>

#include "codec/calibrated/rate.hpp"
#include "core/inside.hpp"
#include "core/strided.hpp"

namespace widelane::calibrated {
namespace {

using std::to_string;

std::string name_of(const KvLayer& layer) { return "layer " + to_string(layer.layer); }

void check_tensor(const KvLayer& layer, const TensorView& view, const TensorView& first,
                  bool is_written) {
  if (is_written) {
    validate_target(view);
  } else {
    validate_source(view);
  }
  if (view.dtype < DType::kFloat16 || view.dtype > DType::kFloat32 || view.shape.size() != 3) {
    throw Error("calibrated takes bfloat16, float16 or float32 [heads, tokens, head size], and " +
                name_of(layer) + " is " + describe(view.dtype, view.shape));
  }
  if (view.dtype != first.dtype || view.device != first.device || view.shape[1] != first.shape[1] ||
      view.shape != layer.keys.shape) {
    throw Error(name_of(layer) +
                " differs from the first in dtype, device or tokens, or its keys from its values");
  }
  if (view.device.is_cuda() && reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype)) {
    throw Error(name_of(layer) + " is not aligned to its dtype");
  }
}

Plane plane_of(const TensorView& view, std::int64_t first_head) {
  const auto size = static_cast<std::int64_t>(size_of(view.dtype));
  const auto strides =
      view.strides.empty() ? Shape{view.shape[1] * view.shape[2], view.shape[2], 1} : view.strides;
  return {static_cast<std::byte*>(view.data) + first_head * strides[0] * size, strides[0] * size,
          strides[1] * size, strides[2] * size};
}

bool takes_wide_runs(const ProfileGroup& group, std::span<const Plane> planes, std::size_t size) {
  if (group.head_size % (2 * kWideRun) != 0) return false;
  for (std::size_t i = 0; i < group.pairs.size(); ++i) {
    const std::int32_t first = group.pairs[i - i % kWideRun];
    if (first % kWideRun != 0 || group.pairs[i] != first + static_cast<int>(i % kWideRun)) {
      return false;
    }
  }
  return std::ranges::all_of(planes, [size](const Plane& plane) {
    return plane.channel == static_cast<std::int64_t>(size) &&
           (reinterpret_cast<std::intptr_t>(plane.data) | plane.head | plane.token) % 16 == 0;
  });
}

/// Appends the keys and values of the group's heads in this layer to `planes`. Returns false if the
/// caller's tensors do not include all of those heads.
bool take_heads(const ProfileGroup& group, const KvLayer& layer, std::vector<Plane>& planes) {
  const std::int64_t first = std::int64_t{group.first_head} - layer.first_head;
  if (first < 0 || first + group.heads > layer.keys.shape[0]) return false;
  if (layer.keys.shape[2] != group.head_size) {
    throw Error("the profile is for another model: its " + name_of(layer) + " has heads of " +
                to_string(group.head_size) + ", not " + to_string(layer.keys.shape[2]));
  }
  planes.push_back(plane_of(layer.keys, first));
  planes.push_back(plane_of(layer.values, first));
  return true;
}

std::vector<u32> narrowed(std::span<const std::int64_t> values, u32 tokens, u32 limit,
                          const std::string& what) {
  if (values.size() != tokens) {
    throw Error("calibrated needs a " + what + " for each of the " + to_string(tokens) +
                " tokens, and got " + to_string(values.size()));
  }
  for (const std::int64_t value : values) {
    if (value >= 0 && value < limit) continue;
    throw Error("the " + what + " " + to_string(value) + " is not from 0 to " +
                to_string(std::int64_t{limit} - 1));
  }
  return {values.begin(), values.end()};
}

}  // namespace

Binding::Binding(const Profile& of, std::span<const KvLayer> layers, bool are_written)
    : profile(&Inside::of(of)) {
  if (layers.empty()) throw Error("calibrated was given no layers");
  const TensorView& first = layers.front().keys;
  std::map<int, const KvLayer*> given;
  std::map<int, std::int64_t> heads_left;
  for (const KvLayer& layer : layers) {
    check_tensor(layer, layer.keys, first, are_written);
    check_tensor(layer, layer.values, first, are_written);
    if (!given.emplace(layer.layer, &layer).second) throw Error(name_of(layer) + " is given twice");
    heads_left[layer.layer] = greater<std::int64_t>(layer.keys.shape[0], 1);
  }
  if (first.shape[1] > kMaxKvTokens) throw Error("a calibrated frame holds at most 2^24 tokens");
  device = first.device;
  dtype = first.dtype;
  tokens = first.shape[1];

  for (u32 index = 0; index < profile->contents.groups.size(); ++index) {
    const ProfileGroup& group = profile->contents.groups[index];
    std::vector<Plane> planes;
    const bool whole = std::ranges::all_of(group.layers, [&](int layer) {
      return given.contains(layer) && take_heads(group, *given[layer], planes);
    });
    if (!whole) continue;
    for (const int layer : group.layers) heads_left[layer] -= group.heads;
    groups.push_back({index, std::move(planes)});
  }
  for (const KvLayer& layer : layers) {
    if (heads_left[layer.layer] == 0) continue;
    throw Error("the profile is for another model or parallel layout: the " +
                to_string(layer.keys.shape[0]) + " heads of " + name_of(layer) + " from head " +
                to_string(layer.first_head) + " do not make whole groups with the layers given");
  }
}

void Binding::follow(const KvHeader& header) {
  const ProfileContents& contents = profile->contents;
  if (header.profile != contents.fingerprint) {
    throw Error("the frame needs the profile " + in_hex(header.profile) + ", and this one is " +
                in_hex(contents.fingerprint));
  }
  if (header.dtype != dtype || header.tokens() != tokens) {
    throw Error("the frame holds " + to_string(header.tokens()) + " tokens of " +
                std::string(widelane::name_of(header.dtype)) + ", not " + to_string(tokens) +
                " of " + std::string(widelane::name_of(dtype)));
  }
  if (tokens > 0 && std::ranges::max(header.ids) >= contents.vocabulary) {
    throw FormatError("the calibrated frame is invalid: a token id is not in its profile");
  }
  const std::vector<u32> first_chunks = header.first_chunks();
  auto bound = groups.begin();
  frame_values.clear();
  for (std::size_t i = 0; i < header.groups.size(); ++i) {
    const auto [index, rank, chunk_tokens] = header.groups[i];
    if (index >= contents.groups.size() || rank > contents.groups[index].components() ||
        !std::isnormal(header.step * contents.groups[index].gain)) {
      throw FormatError("the calibrated frame is invalid: a group is not as its profile has it");
    }
    const ProfileGroup& group = contents.groups[index];
    if (bound != groups.end() && bound->index == index) {
      Section& whole = bound->whole;
      whole.layers = group.layers.size();
      whole.heads = group.heads;
      whole.head_size = group.head_size;
      whole.features = contents.features;
      whole.step = header.step * group.gain;
      whole.components = group.components();
      whole.rank = rank;
      whole.chunk_tokens = chunk_tokens;
      whole.level_shift = level_shift_of(contents);
      whole.has_fineness = header.version > 1;
      whole.run = takes_wide_runs(group, bound->planes, size_of(dtype)) ? kWideRun : 1;
      whole.number = traits_of(dtype).number;
      whole.coder = header.coder;
      whole.tokens = tokens;
      whole.first_chunk = first_chunks[i];
      bound->levels = levels_for(group, header, rank);
      bound->place = i;
      ++bound;
    }
    frame_values.push_back(group.values());
  }
  if (bound != groups.end()) {
    const ProfileGroup& missing = contents.groups[bound->index];
    throw Error("the frame does not hold head " + to_string(missing.first_head) + " of layer " +
                to_string(missing.layers.front()));
  }
}

Draft::Draft(Binding& binding, float step, KvCoder coder, const KvTokens& tokens) {
  const ProfileContents& contents = binding.profile->contents;
  header = {binding.dtype, contents.fingerprint, step, coder};
  header.ids = narrowed(tokens.ids, binding.tokens, contents.vocabulary, "token id");
  header.positions = narrowed(tokens.positions, binding.tokens, kMaxKvTokens, "position");
  priorities = priorities_for(contents, header, tokens.opens_sequence);
  std::vector<u32> ranks;
  ranks.reserve(binding.groups.size());
  for (const BoundGroup& group : binding.groups) {
    ranks.push_back(rank_for(contents, contents.groups[group.index], step));
  }
  revise(binding, step, ranks);
}

void Draft::revise(Binding& binding, float step, std::span<const u32> ranks) {
  const ProfileContents& contents = binding.profile->contents;
  header.step = step;
  header.groups.clear();
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    const u32 index = binding.groups[i].index;
    const u32 tokens = chunk_tokens_for(contents, contents.groups[index], header, ranks[i]);
    header.groups.push_back({index, static_cast<u16>(ranks[i]), static_cast<u16>(tokens)});
  }
  binding.follow(header);
  written = header.write();
  layout = KvLayout::of(header, written);
}

std::vector<Section> cut(const Section& whole, u64 values) {
  std::vector<Section> sections;
  if (whole.tokens == 0) return sections;
  const u32 in_chunk = whole.chunk_tokens;
  const u32 count = ceil_div(u64{whole.tokens} * greater(whole.values(), whole.width()), values);
  const u32 tokens = (whole.by_video() ? 1 : ceil_div(whole.chunks(), count)) * in_chunk;
  for (u32 first = 0; first < whole.tokens; first += tokens) {
    Section& section = sections.emplace_back(whole);
    section.first_token = first;
    section.tokens = lesser(tokens, whole.tokens - first);
    section.first_chunk += first / in_chunk;
  }
  return sections;
}

}  // namespace widelane::calibrated
