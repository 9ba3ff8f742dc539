// GPU to GPU: encode, copy out, copy in and decode, all at once on different segments. A segment
// travels as its part of the index followed by its chunks.
//
// The copy engine needs lengths on the host. A move that waits reads each lossless segment's as it
// is coded. One that must not wait copies as much as it expects; the kernels write and read any
// chunk past that in an overflow area of pinned memory.
#include "link/choice.hpp"
#include "link/transit.hpp"
#include "link/tuning.hpp"

namespace widelane {
namespace {

// A ring takes at most half of the pool's cap.
u64 most_for_a_slot(u64 wanted) {
  return lesser<u64>(wanted, pinned_memory().limit / (2 * kRingSlots));
}

void fork_ports(Transit& transit) {
  for (Port* port : {&transit.source, &transit.target}) {
    const gpu::Scope scope(port->device());
    port->fork();
  }
}

class CodedMove {
 public:
  CodedMove(const Layout& layout, const GpuEnd& source, const GpuEnd& target, Crossing crossing)
      : layout_(layout),
        source_(source),
        target_(target),
        crossing_(crossing),
        guesses_(!layout.knows_size() && !crossing.wait),
        expected_share_(guesses_ ? kMargin / expected_ratio(layout) : 1),
        piece_(piece_for(layout.knows_size()
                             ? layout.max_frame_bytes()
                             : static_cast<u64>(layout.tensor_bytes / expected_ratio(layout)))),
        segments_(layout, Segments::kBoth, most_for_a_slot(link_tuning.most_segment)),
        // The overflow area is a chunk further on, so that the copy cannot touch it.
        slot_bytes_(pad_for_copy(segments_.most_chunks() * sizeof(IndexEntry) +
                                 layout.max_bytes(0, segments_.most_chunks()) +
                                 (guesses_ ? layout.chunk_bytes : 0))),
        ring_bytes_(segments_.slots() * slot_bytes_),
        sent_(gpu::allocate(ring_bytes_ + scratch_bytes(layout, segments_.most_chunks()),
                            source.device, source.stream)),
        received_(gpu::allocate(ring_bytes_, target.device, target.stream)),
        transit_(std::make_unique<Transit>(crossing.by_peer && !guesses_ ? 0 : ring_bytes_, source,
                                           target)) {}

  void run() {
    if (segments_.size() > 1 || 2 * slot_bytes_ > 3 * piece_) fork_ports(*transit_);
    for (u32 k = 0, queued = 0; k < segments_.size(); ++k) {
      for (; queued < lesser(k + kRingSlots - 1, segments_.size()); ++queued) encode(queued);
      carry(k);
      decode(k);
    }
    if (!layout_.knows_size()) transit_->on_arrival = ratio_reporter();
    conclude(std::move(transit_), crossing_.wait);
  }

 private:
  static constexpr double kMargin = 1.01;

  [[nodiscard]] u64 slot_of(u32 k) const { return k % kRingSlots * slot_bytes_; }

  [[nodiscard]] Job job_of(u32 k, std::byte* tensor, std::byte* ring) const {
    Job job = segments_.job(k, tensor);
    const u64 index_bytes = job.count * sizeof(IndexEntry);
    job.index = ring + slot_of(k);
    job.chunks = job.index + index_bytes;
    job.room = job.limit;
    if (guesses_) {
      job.room =
          lesser(job.limit, pad16(static_cast<u64>(expected_share_ * tensor_bytes_in(job.count))));
      job.overflow = transit_->pinned.data() + slot_of(k) + index_bytes + layout_.chunk_bytes;
    }
    return job;
  }

  [[nodiscard]] double tensor_bytes_in(u32 chunks) const {
    return static_cast<double>(layout_.tensor_bytes) * chunks / layout_.chunks;
  }

  // A slot's three buffers are all free once its last segment has been decoded.
  void encode(u32 k) {
    const Port& port = transit_->source;
    const gpu::Scope scope(port.device());
    Job job = job_of(k, source_.data, sent_.get());
    job.scratch = sent_.get() + ring_bytes_;
    job.end = &port.mailbox().ends[k % kRingSlots];
    if (k >= kRingSlots) gpu::wait(port.work(), transit_->target.emptied(k));
    run_on_gpu(job, Direction::kEncode, port.work());
    gpu::record(port.filled(k), port.work());
  }

  void carry(u32 k) {
    const Port& port = transit_->source;
    const Job job = job_of(k, source_.data, sent_.get());
    u64 length = job.room;
    if (layout_.knows_size() || guesses_) {
      const gpu::Scope scope(port.device());
      gpu::wait(port.copy(), port.filled(k));
    } else {
      gpu::synchronize(port.filled(k));
      length = port.mailbox().ends[k % kRingSlots];
    }
    transit_->carry(received_.get() + slot_of(k),
                    crossing_.by_peer ? nullptr : transit_->pinned.data() + slot_of(k), job.index,
                    job.chunks - job.index + length, piece_);
  }

  void decode(u32 k) {
    const Port& port = transit_->target;
    const gpu::Scope scope(port.device());
    Job job = job_of(k, target_.data, received_.get());
    job.status = &port.mailbox().status;
    gpu::wait(port.work(), port.mark(port.copy()));
    run_on_gpu(job, Direction::kDecode, port.work());
    gpu::record(port.emptied(k), port.work());
  }

  // The mailbox is left with the lengths of the last segments.
  [[nodiscard]] std::function<void()> ratio_reporter() const {
    const u32 chunks = layout_.chunks - segments_[segments_.size() - segments_.slots()].first;
    return
        [layout = layout_, bytes = tensor_bytes_in(chunks), &mailbox = transit_->source.mailbox()] {
          double coded = 0;
          for (const std::int64_t end : mailbox.ends) coded += static_cast<double>(end);
          observe_ratio(layout, bytes / coded);
        };
  }

  Layout layout_;
  GpuEnd source_, target_;
  Crossing crossing_;
  bool guesses_;
  double expected_share_;
  u64 piece_;
  Segments segments_;
  u64 slot_bytes_, ring_bytes_;
  gpu::Memory sent_, received_;
  std::unique_ptr<Transit> transit_;
};

}  // namespace

void copy_between(u64 bytes, const GpuEnd& source, const GpuEnd& target, Crossing crossing) {
  if (bytes == 0) return;
  const u64 piece = piece_for(bytes);
  const u64 slot_bytes = crossing.by_peer ? bytes : greater<u64>(most_for_a_slot(2 * piece), 1);
  auto transit = std::make_unique<Transit>(
      crossing.by_peer ? 0 : lesser(bytes, kRingSlots * slot_bytes), source, target);
  if (2 * bytes > 3 * piece) fork_ports(*transit);
  for (u32 k = 0; k * slot_bytes < bytes; ++k) {
    if (k >= kRingSlots) {
      const gpu::Scope scope(source.device);
      gpu::wait(transit->source.copy(), transit->target.emptied(k));
    }
    const u64 at = k * slot_bytes;
    std::byte* via =
        crossing.by_peer ? nullptr : transit->pinned.data() + k % kRingSlots * slot_bytes;
    transit->carry(target.data + at, via, source.data + at, lesser(slot_bytes, bytes - at), piece);
    if (at + kRingSlots * slot_bytes < bytes) {
      const gpu::Scope scope(target.device);
      gpu::record(transit->target.emptied(k), transit->target.copy());
    }
  }
  conclude(std::move(transit), crossing.wait);
}

void move_between(const Layout& layout, const GpuEnd& source, const GpuEnd& target,
                  Crossing crossing) {
  if (layout.kind == Codec::Kind::kRaw || layout.tensor_bytes == 0) {
    return copy_between(layout.tensor_bytes, source, target, crossing);
  }
  CodedMove(layout, source, target, crossing).run();
}

}  // namespace widelane
