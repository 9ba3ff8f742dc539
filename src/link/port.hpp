// One GPU's end of a transfer: the streams, events and pinned words that a call borrows.
#pragma once

#include <cstdint>

#include "core/gpu.hpp"
#include "link/segments.hpp"

namespace widelane {

/// Where kernels leave what the host reads.
struct Mailbox {
  std::int64_t ends[kRingSlots];
  Status status;
  u32 done;
};

/// Declare it after the memory that its work uses: if a call fails, the destructor waits for that
/// work.
class Port {
 public:
  Port(Device device, Stream caller);
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;
  ~Port();

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] Stream caller() const { return caller_; }
  /// For segment k's kernels, and for copies. Both are the caller's stream, until fork(). Each slot
  /// has a stream, so that a GPU which others keep full takes a whole ring at its first pause.
  [[nodiscard]] Stream work(u32 k) { return own(1 + k % kRingSlots); }
  [[nodiscard]] Stream copy() { return own(0); }
  /// A stream that lasts as long as the process.
  [[nodiscard]] Stream lasting() const { return kit_->streams[0]; }
  [[nodiscard]] Mailbox& mailbox() const { return *kit_->mailbox; }

  /// Two events for each slot of a ring, by the number of the segment in it.
  [[nodiscard]] gpu::Event filled(u32 k) const { return kit_->filled[k % kRingSlots]; }
  [[nodiscard]] gpu::Event emptied(u32 k) const { return kit_->emptied[k % kRingSlots]; }
  /// One for each slot of a ring of pieces in pinned memory.
  [[nodiscard]] gpu::Event passed(u32 k) const { return kit_->passed[k % kRingSlots]; }

  // The rest need the device to be current.

  /// An event for what is now queued on one of this device's streams. The next call reuses it.
  [[nodiscard]] gpu::Event mark(Stream stream) const;
  /// Has what comes next on `later` wait for what is now queued on `earlier`.
  void follow(Stream later, Stream earlier) const;
  void fork();
  void join();
  /// Waits for all the work, and throws if a kernel reported a failure.
  void finish();
  /// Runs a call's last job on the caller's stream, and finishes.
  void finish_with(Job job, Direction direction);
  /// Says that the work is known to be over.
  void settle() { settled_ = true; }

  struct Kit {
    Stream streams[1 + kRingSlots];
    gpu::Event start, mark, filled[kRingSlots], emptied[kRingSlots], passed[kRingSlots];
    Mailbox* mailbox;
    u32* count;
  };

 private:
  /// A stream waits for the caller's when first used, which keeps that from delaying the first
  /// kernel.
  Stream own(u32 index);
  template <class Use>
  void each_used(Use use) const;

  Device device_;
  Stream caller_;
  Kit* kit_ = nullptr;
  bool forked_ = false;
  bool used_[1 + kRingSlots] = {};
  bool settled_ = false;
};

/// Throws unless the device can be used, and the stream is not being captured.
void require_live(Device device, Stream stream);

}  // namespace widelane
