// One rank's view of the shared memory: where things lie in it, which ranks are alive, and whether
// the communicator has failed. Every method may be called from any thread.
#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "collectives/control.hpp"
#include "core/descriptor.hpp"

namespace widelane::collectives {

template <class T>
T acquire(T& word) {
  return std::atomic_ref(word).load(std::memory_order_acquire);
}

template <class T>
void release(T& word, T value) {
  std::atomic_ref(word).store(value, std::memory_order_release);
}

/// A flag, and the rank whose turn it is to write it while this one waits.
struct PeerFlag {
  u32* word;
  u32 peer;
};

struct Outbox {
  OutboxState* state;
  /// Each slot has `parts` parts of `part_bytes`, which hold one message each.
  std::span<std::byte> memory;
  u32 parts;
  u64 part_bytes;

  [[nodiscard]] std::byte* message(u32 slot, u32 part) const {
    return memory.data() + (slot * parts + part) * part_bytes;
  }
};

class Group {
 public:
  /// Waits until all ranks have joined.
  Group(std::string_view address, int rank, int ranks, const CommunicatorOptions& options);
  ~Group() { leave(); }
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;

  const u32 rank, ranks;
  const double timeout_seconds;
  const u64 piece_bytes;
  /// The room for one message, which as a frame may be larger than its piece.
  const u64 part_bytes;

  [[nodiscard]] Control& control() const { return *reinterpret_cast<Control*>(memory_.get()); }
  [[nodiscard]] RankState& own_state() const { return control().ranks[rank]; }
  /// One for each rank.
  [[nodiscard]] DirectBox* direct_boxes() const;
  [[nodiscard]] Outbox outbox(u32 writer, u32 reader) const;
  /// Pins the control words and the direct boxes, and then the outbox, unless they are pinned.
  void pin(const Outbox& outbox, Device device);

  /// Tells the others that this rank will write nothing more.
  void leave() const { release(own_state().has_ended, 1U); }
  /// Sets RankState::has_ended for ranks whose processes have exited.
  void note_exits() const;

  [[nodiscard]] bool has_failed() const { return acquire(control().failure.code) != 0; }
  /// Throws the cause of the failure, if there has been one.
  void check() const;
  void abort(std::string_view reason);
  /// Fails the communicator if a wait for `wanted` in every flag, which has lasted `seconds`, has
  /// become hopeless. `is_still_waiting` is asked just before.
  void inspect(std::span<const PeerFlag> flags, u32 wanted, double seconds,
               const std::function<bool()>& is_still_waiting) const;
  /// Waits on this thread until every flag is `wanted`. Throws if the communicator fails first.
  void wait(std::span<const PeerFlag> flags, u32 wanted) const;

  /// Keeps `describe`'s text for a call's error messages, unless it has that already.
  void remember(Signature call, const std::function<std::string()>& describe);

 private:
  void join();
  void fail(Cause cause, u32 peer, Signature own_call = 0, Signature other_call = 0) const;
  [[nodiscard]] std::string call_of(u32 caller, Signature call) const;
  [[nodiscard]] u64 outbox_offset(u32 writer, u32 reader) const;

  std::shared_ptr<std::byte> memory_;
  /// Each is readable once that rank's process has exited.
  std::array<Descriptor, kMaxRanks> processes_;
  std::mutex mutex_;
  std::map<std::byte*, std::shared_ptr<void>> pinned_;
};

}  // namespace widelane::collectives
