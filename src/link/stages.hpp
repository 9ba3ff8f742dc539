// The sources and sinks of frames. A coder works on dense or paged tensors, at its end's GPU.
#pragma once

#include "link/operand.hpp"
#include "link/pipeline.hpp"

namespace widelane {

using PlanPtr = std::shared_ptr<const Plan>;
using Operands = std::shared_ptr<std::vector<Operand>>;

/// Unlike `+`, it is defined for the null address at which a slot is laid out to learn its size.
inline std::byte* offset_by(const std::byte* address, u64 bytes) {
  return reinterpret_cast<std::byte*>(reinterpret_cast<std::uintptr_t>(address) + bytes);
}

/// Hands out the parts of a slot, which starts with the table that a launch of several jobs needs.
class SlotCursor {
 public:
  SlotCursor(std::byte* slot, std::size_t jobs) : slot_(slot) {
    take(jobs > 1 ? jobs * sizeof(Job) : 0);
  }

  std::byte* take(u64 bytes) {
    return offset_by(slot_, std::exchange(used_, used_ + pad_for_copy(bytes)));
  }
  [[nodiscard]] u64 used() const { return used_; }

 private:
  std::byte* slot_;
  u64 used_ = 0;
};

/// A job's `tensor`. For blocks, that is where the tensor would start around a window in the slot.
inline std::byte* tensor_of(const Plan& plan, const ChunkRun& run, const Operand& operand,
                            SlotCursor& cursor) {
  if (!operand.blocks) return operand.data;
  const Window window = plan.window(run);
  return offset_by(cursor.take(window.last - window.first), -window.first);
}
inline Window window_of(const Plan& plan, const ChunkRun& run, const Job& job) {
  return plan.window(run, offset_by(job.tensor, job.layout.chunk_start(run.first)));
}

std::shared_ptr<Source> encoder(PlanPtr plan, Operands tensors, const Path& path,
                                bool feeds_decoder);
std::shared_ptr<Source> frame_reader(PlanPtr plan, std::vector<Frame> frames);

/// `source` tells how much each segment brings.
std::shared_ptr<Sink> decoder(PlanPtr plan, Operands tensors, const Path& path,
                              const Source& source, bool reads_frames);
/// Once a frame is whole, it goes to `deliver` with its number. One for a GPU must be one run.
std::shared_ptr<Sink> frame_writer(PlanPtr plan, Device device,
                                   std::function<void(u32, Frame)> deliver);

struct PlainCopy {
  std::byte* to;
  const std::byte* from;
  u64 bytes;
};
/// Copies without coding or checksums, and then calls `conclude`. Its source is a bare Source.
std::shared_ptr<Sink> plain_copier(std::vector<PlainCopy> copies,
                                   std::function<void(Stream)> conclude);

/// A frame in pinned memory, whose first `lead` bytes are padding. The rest of the block goes back.
Frame pinned_frame(FrameInfo info, PinnedBlock block, u64 lead, u64 bytes);
/// A frame in device memory that no queued work uses any more.
Frame gpu_frame(FrameInfo info, gpu::Memory memory, u64 bytes);
/// The end that an encoder's kernel has reported. Throws if it has given up.
u64 reported_end(std::int64_t end);

}  // namespace widelane
