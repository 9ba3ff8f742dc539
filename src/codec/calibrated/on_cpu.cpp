#include "codec/calibrated/on_cpu.hpp"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <utility>

#include "codec/calibrated/arithmetic.hpp"
#include "codec/calibrated/audit.hpp"
#include "codec/calibrated/by_video.hpp"
#include "codec/calibrated/products.hpp"
#include "codec/cpu_kernels.hpp"
#include "core/threads.hpp"

namespace widelane::calibrated {
namespace {

constexpr u64 kSectionValues = 4 << 20;

/// A group with its pointers set, and the buffers that its sections use one after another.
class GroupWorkspace {
 public:
  GroupWorkspace(const Binding& binding, const BoundGroup& group, const KvHeader& header)
      : whole(group.whole),
        profile_(binding.profile->place(group.index, Device::cpu(), {}, whole)) {
    whole.planes = group.planes.data();
    whole.levels = group.levels.data();
    whole.ids = header.ids.data();
    whole.positions = header.positions.data();
  }

  std::vector<Section> sections(Direction direction) {
    if (whole.tokens == 0) return {};
    const u64 tokens = cut(whole, kSectionValues).front().tokens;
    const u64 values = tokens * greater(whole.values(), whole.rank);
    const u64 factors = tokens * whole.width();
    const u64 weighted = direction == Direction::kEncode ? tokens * whole.basis_columns() : 0;
    memory_.reset(new float[factors + values + weighted]);
    token_levels_.resize(2 * tokens);
    reports_.resize(tokens);
    whole.factors = memory_.get();
    whole.rows = memory_.get() + factors;
    whole.weighted = memory_.get() + factors + values;
    whole.token_levels = token_levels_.data();
    whole.reports = reports_.data();
    return cut(whole, kSectionValues);
  }

  Section whole;

 private:
  std::shared_ptr<const void> profile_;
  std::unique_ptr<float[]> memory_;
  std::vector<std::int8_t> token_levels_;
  std::vector<TokenReport> reports_;
};

template <class Task>
void each_of(u32 count, const Section& section, Task task) {
  parallel_for(count, u64{section.tokens} * section.values() * sizeof(float), task);
}

template <class Float, u32 kRun>
void rope_token(const Section& section, u32 token, Direction direction) {
  for (u32 plane = 0; plane < 2 * section.layers; ++plane) {
    for (u32 pair = 0; pair < section.head_size / 2; pair += kRun) {
      const PairRun<Float, fixed::Float32, kRun> run(section, token, plane, pair);
      if (direction == Direction::kEncode) {
        run.to_rows();
      } else {
        run.to_cache();
      }
    }
  }
}

void rope(const Section& section, Direction direction) {
  fixed::with_float(section.number, [&]<class Float>(Float) {
    const auto rope_one = section.run == 1 ? rope_token<Float, 1> : rope_token<Float, kWideRun>;
    each_of(section.tokens, section, [&](u32 token) { rope_one(section, token, direction); });
  });
}

void look_up_features(const Section& section, Direction direction) {
  for (u32 token = 0; token < section.tokens; ++token) {
    const std::int8_t* from =
        section.token_features + u64{section.ids[section.first_token + token]} * section.features;
    const float unit = kFeatureUnit * section.emphasis_of(token);
    float* to = section.features_for<float>(direction, token);
    std::fill(
        std::transform(from, from + section.features, to,
                       [unit](std::int8_t feature) { return static_cast<float>(feature) * unit; }),
        to + section.feature_slots(direction), 0);
  }
}

TokenSums sum_token(const Section& section, u32 token) {
  const float* row = section.coefficients<float>(token);
  TokenSums sums;
  for (u32 k = 0; k < section.rank; ++k) {
    sums.energy += energy_of(row[k], section.spreads[k], section.step);
  }
  if (section.importance != nullptr) {
    const float* features = section.features_for<float>(Direction::kEncode, token);
    const float* weights = section.importance + 1;
    sums.importance = std::inner_product(features, features + section.features, weights, 0.0F) +
                      std::inner_product(row, row + lesser(section.rank, kImportanceRank),
                                         weights + section.features, 0.0F);
  }
  if (section.rank < section.components) {
    float sketch[kSketch];
    std::copy_n(row - kSketch, kSketch, sketch);
    for (u32 at = kSketch; at < section.rank; at += kWideRun) {
      const u32 signs = sketch_signs(at);
      for (u32 i = 0; i < kWideRun; ++i) {
        sketch[at % kSketch + i] -= (signs >> i & 1) != 0 ? -row[at + i] : row[at + i];
      }
    }
    sums.dropped = std::inner_product(sketch, sketch + kSketch, sketch, 0.0F);
  }
  return sums;
}

void quantise_token(const Section& section, u32 token) {
  float* row = section.coefficients<float>(token);
  const TokenPlan plan(section, token, sum_token(section, token), [&](float step) {
    float sum = 0;
    for (u32 k = 0; k < kComponentBlock; ++k) {
      sum += rounding_error(row[k], step_at(step, section.spreads[k]));
    }
    return sum;
  });
  plan.record(section, token);
  if (!plan.is_coded) std::fill_n(row, section.rank, 0);
  if (section.by_video()) return;
  for (u32 k = 0; k < section.rank; ++k) {
    store(row + k, quantise(row[k], step_at(plan.step, section.spreads[k])));
  }
}

void encode_section(const Section& section, const KvLayout& layout, std::vector<std::byte>& frame) {
  look_up_features(section, Direction::kEncode);
  rope(section, Direction::kEncode);
  multiply_on_cpu(weighting(section));
  multiply_on_cpu(analysis<float>(section));
  each_of(section.tokens, section, [&](u32 token) { quantise_token(section, token); });

  const auto append = [&](u32 number, std::span<const std::byte> chunk) {
    frame.insert(frame.end(), chunk.begin(), chunk.end());
    store(&frame[layout.entry_at(number)],
          IndexEntry{frame.size(), checksum(chunk, layout.seed, number)});
  };
  if (section.by_video())
    return append(section.first_chunk, encode_by_video(section, Device::cpu(), {}));
  const u64 slot_bytes = section.slot_bytes();
  const std::unique_ptr<std::byte[]> slots(new std::byte[section.chunks() * slot_bytes]);
  std::vector<u32> lengths(section.chunks());
  each_of(section.chunks(), section, [&](u32 i) {
    lengths[i] = cpu_kernels().encode_calibrated(section, i, &slots[i * slot_bytes]);
  });
  for (u32 i = 0; i < section.chunks(); ++i) {
    append(section.first_chunk + i, {&slots[i * slot_bytes], lengths[i]});
  }
}

Status decode_by_rans(const Section& section, const KvFrame::State& frame) {
  std::atomic<Status> status = Status::kOk;
  each_of(section.chunks(), section, [&](u32 i) {
    const auto bytes = frame.chunk(section.first_chunk + i);
    const Chunk chunk{const_cast<std::byte*>(bytes.data()), static_cast<u32>(bytes.size()), 0};
    const bool intact = frame.is_intact(section.first_chunk + i);
    if (intact && cpu_kernels().decode_calibrated(section, i, chunk)) return;
    status = intact ? Status::kBadChunk : Status::kBadChecksum;
    const u32 tokens = section.chunk_tokens;
    for (u32 token = i * tokens; token < lesser((i + 1) * tokens, section.tokens); ++token) {
      std::fill_n(section.coefficients<float>(token), section.rank, NAN);
    }
  });
  return status;
}

Status decode_section(const Section& section, const KvFrame::State& frame) {
  const Status status = section.by_video() ? decode_by_video(section, frame, Device::cpu(), {})
                                           : decode_by_rans(section, frame);
  look_up_features(section, Direction::kDecode);
  multiply_on_cpu(synthesis(section));
  rope(section, Direction::kDecode);
  return status;
}

/// Replaces the frame's bytes by all but its last chunk.
Audit encode_groups(const Binding& binding, const Draft& draft, std::span<u8> non_finite,
                    std::vector<std::byte>& frame) {
  frame = draft.written;
  frame.resize(draft.layout.index_end());
  Audit audit(binding);
  for (const BoundGroup& group : binding.groups) {
    GroupWorkspace workspace(binding, group, draft.header);
    workspace.whole.priorities = draft.priorities.data();
    workspace.whole.non_finite = non_finite.data();
    for (const Section& section : workspace.sections(Direction::kEncode)) {
      encode_section(section, draft.layout, frame);
      audit.add(group.place, section);
    }
  }
  return audit;
}

std::vector<Section> whole_sections(const Binding& binding) {
  std::vector<Section> sections;
  for (const BoundGroup& group : binding.groups) {
    sections.emplace_back(group.whole).planes = group.planes.data();
  }
  return sections;
}

}  // namespace

KvFrame encode_on_cpu(Binding& binding, Draft draft) {
  const auto frame = std::make_shared<std::vector<std::byte>>();
  std::vector<u8> non_finite(binding.tokens);
  Audit audit = encode_groups(binding, draft, non_finite, *frame);
  if (audit.revise(binding, draft)) audit = encode_groups(binding, draft, non_finite, *frame);
  const Outliers outliers = audit.outliers(draft, non_finite);
  const u64 start = frame->size();
  frame->resize(start + outliers.bytes());
  outliers.write_lists(frame->data() + start);
  outliers.encode(whole_sections(binding), frame->data() + start, {});
  outliers.seal(*frame, draft.layout);
  return KvFrame::view(*frame, frame);
}

void decode_on_cpu(const Binding& binding, const KvFrame::State& frame) {
  const Outliers outliers = Outliers::read(binding, frame);
  Status worst = Status::kOk;
  for (const BoundGroup& group : binding.groups) {
    GroupWorkspace workspace(binding, group, frame.header);
    for (const Section& section : workspace.sections(Direction::kDecode)) {
      worst = greater(worst, decode_section(section, frame));
    }
  }
  outliers.decode(whole_sections(binding), frame.chunk(frame.layout.outlier_chunk()).data(), &worst,
                  {});
  check(worst);
}

}  // namespace widelane::calibrated
