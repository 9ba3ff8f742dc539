// The words in shared memory by which ranks signal to each other. Hosts, streams and kernels all
// read and write them. GeForce cards have no atomics on host memory, so the protocol needs none.
//
// A rank sends through an outbox, which is a ring of slots in shared memory. A slot has one flag
// for each reader. The flag is 0 while the slot is vacant. The writer fills the slot and sets the
// flags to the call's signature, and each reader sets its own back to 0 once it has read the slot.
// Only the side whose turn it is writes a flag. No value depends on earlier calls, so a CUDA graph
// can repeat them.
#pragma once

#include "core/portable.hpp"
#include "widelane/batch.hpp"
#include "widelane/collectives.hpp"

namespace widelane::collectives {

/// The slots of an outbox.
inline constexpr u32 kSlots = 8;
/// The rounds that a rank has under way at once. An outbox has twice as many slots, so that a rank
/// which is a little ahead of its readers seldom waits for a vacancy.
inline constexpr u32 kDepth = 4;

/// A hash of all that the ranks of a call must agree on. It is neither 0 nor kVacancy.
using Signature = u32;
/// In Wait::marker, a wait for flags to become 0.
inline constexpr u32 kVacancy = 1;

struct alignas(64) OutboxState {
  u32 flags[kSlots][kMaxRanks];
  /// Recent frames' lengths as a share of their tensors' bytes, by Call::history. Copies that are
  /// queued before a frame exists are sized by them. It is 0 until there has been a frame.
  float shares[64];
};

/// How a rank's kernels tell its watchdog that a round is under way, and so may wait for flags.
struct Wait {
  u32 is_new;  ///< A kernel sets it as a round begins, and the watchdog clears it.
  u32 marker;  ///< The signature that it waits for, or kVacancy. It is 0 between rounds.
};

enum class Cause : u8 { kNone, kSilent, kEnded, kOtherCall, kDamage, kAborted };

struct Failure {
  /// Returns a value for `code`. `peer` is the rank that the reporter waited for.
  WL_INLINE static u32 code_of(Cause cause, u32 reporter, u32 peer) {
    return static_cast<u32>(cause) | reporter << 8 | peer << 16;
  }

  u32 code;  ///< 0 until the communicator fails.
  /// For kOtherCall, by reporter and peer: the reporter's call, and the peer's.
  Signature calls[kMaxRanks][kMaxRanks][2];
};

/// Collectives, then sends to each rank, then receives from each.
inline constexpr u32 kLanes = 1 + 2 * kMaxRanks;

struct alignas(64) RankState {
  /// What a rank gives at set-up. It sets `has_joined` last.
  struct Settings {
    u32 has_joined, process, ranks, piece_bytes;
  };
  struct CallText {
    Signature signature;
    char text[124];
  };

  Settings settings;
  u32 has_ended;
  Status status;  ///< Of its coders.
  /// By lane, then 0 for vacancies and 1 for arrivals, then by slot.
  Wait waits[kLanes][2][kSlots];
  /// A cache of its recent calls, by signature, for error messages.
  CallText calls[64];
  char reason[256];  ///< What it gave to abort().
};

struct Control {
  Failure failure;
  RankState ranks[kMaxRanks];
  /// By writer and reader. A rank's outbox for collectives has that rank as both.
  OutboxState outboxes[kMaxRanks][kMaxRanks];
};

/// A rank's memory for CollectivePath::kDirect. Each thread block has its own part, and alternates
/// between two buffers by the parity of the number of calls that it has served. A rank can be at
/// most one call ahead of the others, so it never writes a buffer that one of them still reads.
struct DirectBox {
  static constexpr u32 kBlocks = 16;
  /// A tiny tensor travels in lines of 16 bytes, each with two words of data and two flags.
  static constexpr u32 kLinesInBlock = 256;
  static constexpr u32 kLineBlocks = 8;
  static constexpr u32 kMostBytesInLines = kLineBlocks * kLinesInBlock * 8;
  static constexpr u32 kQuadsInBlock = kMaxDirectBytes / kBlocks / sizeof(Quad);

  struct alignas(128) Flag {
    u64 value;
  };

  Quad lines[2][kLineBlocks][kLinesInBlock];
  Flag flags[2][kBlocks];
  Quad quads[2][kBlocks][kQuadsInBlock];
};

}  // namespace widelane::collectives
