#include "codec/calibrated/on_cpu.hpp"

#include <algorithm>
#include <atomic>
#include <utility>

#include "codec/calibrated/arithmetic.hpp"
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
    token_levels_.resize(tokens);
    whole.factors = memory_.get();
    whole.rows = memory_.get() + factors;
    whole.weighted = memory_.get() + factors + values;
    whole.token_levels = token_levels_.data();
    return cut(whole, kSectionValues);
  }

  Section whole;

 private:
  std::shared_ptr<const void> profile_;
  std::unique_ptr<float[]> memory_;
  std::vector<std::int8_t> token_levels_;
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
    std::transform(from, from + section.features, section.features_for<float>(direction, token),
                   [unit](std::int8_t feature) { return static_cast<float>(feature) * unit; });
  }
}

void quantise_token(const Section& section, u32 token) {
  float* row = section.coefficients<float>(token);
  float energy = 0;
  for (u32 k = 0; k < section.rank; ++k) {
    energy += energy_of(row[k], section.spreads[k], section.step_of(k));
  }
  const bool coded = fits(section, token, energy);
  for (u32 k = 0; k < section.rank; ++k) {
    if (!coded) row[k] = 0;
    if (!section.by_video()) store(row + k, quantise(row[k], section.step_of(k)));
  }
  record_token_level(section, token, energy);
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
    const u32 tokens = tokens_in_chunk(section.rank);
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

void copy_exact(const BoundGroup& group, const ExactTokens& exact, std::byte* chunk,
                Direction direction) {
  Section section = group.whole;
  section.planes = group.planes.data();
  const u64 size = group.row_bytes() / section.values();
  std::byte* stored = chunk + exact.rows_at() + exact.tokens.size() * group.exact_before;
  for (const u32 token : exact.tokens) {
    for (u32 column = 0; column < section.values(); ++column, stored += size) {
      std::byte* cached = place_of(section, token, column);
      if (direction == Direction::kEncode) {
        std::memcpy(stored, cached, size);
      } else {
        std::memcpy(cached, stored, size);
      }
    }
  }
}

}  // namespace

KvFrame encode_on_cpu(const Binding& binding, const Draft& draft) {
  const auto frame = std::make_shared<std::vector<std::byte>>(draft.written);
  frame->resize(draft.layout.index_end());
  std::vector<u8> unfit(binding.tokens);
  for (const BoundGroup& group : binding.groups) {
    GroupWorkspace workspace(binding, group, draft.header);
    workspace.whole.sinks = draft.sinks.data();
    workspace.whole.unfit = unfit.data();
    for (const Section& section : workspace.sections(Direction::kEncode)) {
      encode_section(section, draft.layout, *frame);
    }
  }
  const ExactTokens exact = exact_tokens(unfit);
  const u64 start = frame->size();
  frame->resize(start + exact.bytes(binding.exact_row_bytes));
  exact.write_list(frame->data() + start);
  for (const BoundGroup& group : binding.groups) {
    copy_exact(group, exact, frame->data() + start, Direction::kEncode);
  }
  exact.seal(*frame, draft.layout, binding.exact_row_bytes);
  return KvFrame::view(*frame, frame);
}

void decode_on_cpu(const Binding& binding, const KvFrame::State& frame) {
  const ExactTokens exact = ExactTokens::read(frame, binding.exact_row_bytes);
  auto* chunk = const_cast<std::byte*>(frame.chunk(frame.layout.exact_chunk()).data());
  Status worst = Status::kOk;
  for (const BoundGroup& group : binding.groups) {
    GroupWorkspace workspace(binding, group, frame.header);
    for (const Section& section : workspace.sections(Direction::kDecode)) {
      worst = greater(worst, decode_section(section, frame));
    }
    copy_exact(group, exact, chunk, Direction::kDecode);
  }
  check(worst);
}

}  // namespace widelane::calibrated
