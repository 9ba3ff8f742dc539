// The collectives' own kernels: kernels.cu and direct.cu, or kernels_absent.cpp in a build without
// CUDA. Each call queues one kernel on the current GPU.
#pragma once

#include <cassert>

#include "collectives/control.hpp"
#include "collectives/reduce.hpp"

namespace widelane::collectives {

void launch_combination(const Combination& all, Stream stream);

/// Writes to the outbox what copies of a predicted length leave of frames, and updates the
/// prediction.
struct Excess {
  struct Frame {
    const std::byte* from;
    std::byte* to;
    const std::int64_t* length;
    u64 copied;
    u64 tensor_bytes;
  };

  Frame frames[kMaxRanks]{};
  u32 count = 0;
  /// The prediction in device memory, and its copy in OutboxState::shares.
  float* share;
  float* shown_share;
};

/// Words of shared memory to write, in no particular order.
struct Writes {
  /// The flags and markers of all rounds under way, and the markers of one more.
  static constexpr u32 kMost = kDepth * (kMaxRanks + 1) + 4;

  u32* words[kMost]{};
  u32 values[kMost]{};
  u32 count = 0;

  void add(u32* word, u32 value) {
    assert(count < kMost);
    words[count] = word;
    values[count++] = value;
  }
};
void launch_writes(const Writes& writes, Stream stream);
/// It also does `writes`, which saves a launch.
void launch_excess(const Excess& excess, const Writes& writes, Stream stream);

/// A call's last kernel, which also does its last writes. It fails the communicator if one of this
/// rank's coders has reported an error, and fills the outputs with NaN if the communicator has
/// failed.
struct Verdict {
  Control* control;
  u32 rank;
  u32 number_bytes;
  u64 nan;
  std::byte* outputs[kMaxRanks]{};
  u32 count = 0;
  u64 bytes = 0;  ///< Of each output.
};
void launch_verdict(const Verdict& verdict, const Writes& writes, Stream stream);

/// In device memory, and zero at first.
struct DirectState {
  /// The calls that each block of each of the two kernels has served.
  u32 calls[2][DirectBox::kBlocks];
  u32 has_failed;
};

struct DirectCall {
  const std::byte* input;
  /// A gather has one for each rank, and a sum only the first.
  std::byte* outputs[kMaxRanks];
  u32 bytes;
  Signature signature;
  /// The float type of a sum, or kOpaque for a gather.
  Number number;
  float divisor;
  u32 number_bytes;
  u64 nan;

  u32 rank, ranks;
  u64 timeout_nanoseconds;
  Control* control;
  DirectBox* boxes;
  DirectState* state;
};
void launch_direct(const DirectCall& call, Stream stream);

}  // namespace widelane::collectives
