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

class CodedMove {
 public:
  CodedMove(const Layout& layout, const GpuEnd& source, const GpuEnd& target, Crossing crossing,
            u64 most_segment)
      : layout_(layout),
        source_(source),
        target_(target),
        waits_(crossing.wait),
        guesses_(!layout.knows_size() && !waits_),
        expected_share_(kMargin / expected_ratio(layout)),
        segments_(layout, Segments::kBoth,
                  guesses_ ? lesser(most_segment, most_for_a_pinned_slot()) : most_segment),
        slot_bytes_(pad_for_copy(segments_.most_chunks() * sizeof(IndexEntry) +
                                 layout.max_bytes(0, segments_.most_chunks()))),
        ring_bytes_(segments_.slots() * slot_bytes_),
        sent_(gpu::allocate(ring_bytes_ + segments_.slots() * segments_.scratch_bytes(),
                            source.device, source.stream)),
        received_(gpu::allocate(ring_bytes_, target.device, target.stream)),
        transit_(std::make_unique<Transit>(source, target, crossing.by_peer,
                                           layout.max_frame_bytes(), guesses_ ? ring_bytes_ : 0)) {}

  void run() {
    transit_->open(segments_.size());
    for (u32 k = 0, queued = 0; k < segments_.size(); ++k) {
      for (; queued < lesser(k + kRingSlots, segments_.size()); ++queued) encode(queued);
      carry(k);
      decode(k);
    }
    if (!layout_.knows_size()) transit_->on_arrival = ratio_reporter();
    conclude(std::move(transit_), waits_);
  }

 private:
  static constexpr double kMargin = 1.01;

  [[nodiscard]] u64 slot_of(u32 k) const { return k % kRingSlots * slot_bytes_; }

  [[nodiscard]] Job job_of(u32 k, std::byte* tensor, std::byte* ring) const {
    Job job = segments_.job(k, tensor);
    job.index = ring + slot_of(k);
    job.chunks = job.index + job.count * sizeof(IndexEntry);
    job.room = job.limit;
    if (guesses_) {
      job.room =
          lesser(job.limit, pad16(static_cast<u64>(expected_share_ * tensor_bytes_in(job.count))));
      job.overflow = transit_->overflow() + slot_of(k);
    }
    return job;
  }

  [[nodiscard]] double tensor_bytes_in(u32 chunks) const {
    return static_cast<double>(layout_.tensor_bytes) * chunks / layout_.chunks;
  }

  // A slot's buffers are all free once its last segment has been decoded.
  void encode(u32 k) {
    Port& port = transit_->source();
    const gpu::Scope scope(port.device());
    Job job = job_of(k, source_.data, sent_.get());
    job.scratch = sent_.get() + ring_bytes_ + k % kRingSlots * segments_.scratch_bytes();
    job.end = &port.mailbox().ends[k % kRingSlots];
    if (k >= kRingSlots) gpu::wait(port.work(k), transit_->target().emptied(k));
    run_on_gpu(job, Direction::kEncode, port.work(k));
    gpu::record(port.filled(k), port.work(k));
  }

  void carry(u32 k) {
    Port& port = transit_->source();
    const Job job = job_of(k, source_.data, sent_.get());
    u64 length = job.room;
    if (layout_.knows_size() || guesses_) {
      const gpu::Scope scope(port.device());
      gpu::wait(port.copy(), port.filled(k));
    } else {
      gpu::synchronize(port.filled(k));
      length = port.mailbox().ends[k % kRingSlots];
    }
    transit_->carry(received_.get() + slot_of(k), job.index, job.chunks - job.index + length);
  }

  void decode(u32 k) {
    Port& port = transit_->target();
    const gpu::Scope scope(port.device());
    Job job = job_of(k, target_.data, received_.get());
    job.status = &port.mailbox().status;
    port.follow(port.work(k), port.copy());
    run_on_gpu(job, Direction::kDecode, port.work(k));
    gpu::record(port.emptied(k), port.work(k));
  }

  // The mailbox is left with the lengths of the last segments.
  [[nodiscard]] std::function<void()> ratio_reporter() const {
    const u32 chunks = layout_.chunks - segments_[segments_.size() - segments_.slots()].first;
    return [layout = layout_, bytes = tensor_bytes_in(chunks),
            &mailbox = transit_->source().mailbox()] {
      double coded = 0;
      for (const std::int64_t end : mailbox.ends) coded += static_cast<double>(end);
      observe_ratio(layout, bytes / coded);
    };
  }

  Layout layout_;
  GpuEnd source_, target_;
  bool waits_;
  bool guesses_;
  double expected_share_;
  Segments segments_;
  u64 slot_bytes_, ring_bytes_;
  gpu::Memory sent_, received_;
  std::unique_ptr<Transit> transit_;
};

}  // namespace

void copy_between(u64 bytes, const GpuEnd& source, const GpuEnd& target, Crossing crossing) {
  if (bytes == 0) return;
  auto transit = std::make_unique<Transit>(source, target, crossing.by_peer, bytes, 0);
  transit->open(1);
  transit->carry(target.data, source.data, bytes);
  conclude(std::move(transit), crossing.wait);
}

void move_between(const Layout& layout, const GpuEnd& source, const GpuEnd& target,
                  Crossing crossing) {
  if (layout.kind == Codec::Kind::kRaw || layout.tensor_bytes == 0) {
    return copy_between(layout.tensor_bytes, source, target, crossing);
  }
  fit_in_memory(
      [&](u64 most_segment) { CodedMove(layout, source, target, crossing, most_segment).run(); });
}

}  // namespace widelane
