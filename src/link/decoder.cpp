// The decoding end of a pipeline, and the source that feeds it from finished frames.
#include <map>

#include "link/stages.hpp"

namespace widelane {
namespace {

class FrameReader final : public Source {
 public:
  FrameReader(PlanPtr plan, std::vector<Frame> frames)
      : plan_(std::move(plan)), frames_(std::move(frames)) {
    segments = plan_->segments.size();
    slots = plan_->slots;
    reads_callers_memory = false;
  }

  [[nodiscard]] std::vector<Job> contents(u32 k, std::byte* /*slot*/,
                                          bool /*is_produced*/) const override {
    std::vector<Job> jobs;
    for (const ChunkRun& run : plan_->segments[k]) {
      const Frame& frame = frames_[run.frame];
      auto* const bytes = const_cast<std::byte*>(frame.data());  // Decoding only reads them.
      Job& job = jobs.emplace_back(plan_->job(run));
      if (run.first > 0) job.begin = job.layout.entry_in(bytes, run.first - 1).end;
      job.limit = plan_->is_last(run) ? frame.size()
                                      : job.layout.entry_in(bytes, run.first + run.count - 1).end;
      // Frame::view has walked the index, but the bytes are the caller's and may have changed
      // since.
      if (job.begin < job.layout.index_end() || job.limit < job.begin || job.limit > frame.size() ||
          job.limit - job.begin > job.room)
        check(Status::kBadIndex);
      job.room = job.limit - job.begin;
      job.index = bytes + job.layout.header.bytes + run.first * sizeof(IndexEntry);
      job.chunks = bytes + job.begin;
    }
    return jobs;
  }

 private:
  PlanPtr plan_;
  std::vector<Frame> frames_;
};

class Decoder final : public Sink {
 public:
  Decoder(PlanPtr plan, Operands tensors, const Path& path, const Source& source, bool reads_frames)
      : plan_(std::move(plan)),
        tensors_(std::move(tensors)),
        route_(path.route),
        reads_frames_(reads_frames),
        mailbox_(pinned_mailbox(sizeof(Status))) {
    for (const auto& segment : plan_->segments) {
      if (reads_frames && segment[0].first == 0 && !plan_->is_whole(segment[0])) {
        index_offsets_[segment[0].frame] = shared_bytes;
        shared_bytes += plan_->layouts[segment[0].frame].index_bytes();
      }
    }
    for (u32 k = 0; k < plan_->segments.size(); ++k) {
      std::vector<Job> jobs;
      if (reads_frames) {
        jobs = source.contents(k, nullptr, false);
      } else {
        for (const ChunkRun& run : plan_->segments[k]) jobs.push_back(plan_->job(run));
      }
      slot_bytes_.push_back(place(k, jobs, nullptr, nullptr));
    }
  }

  [[nodiscard]] std::optional<u32> turn(u32 k) const override { return k; }
  [[nodiscard]] u64 slot_bytes(u32 k) const override { return slot_bytes_[k]; }

  void receive(u32 k, std::vector<Job> contents, std::byte* slot, Transport& transport) override {
    jobs_ = std::move(contents);
    slot_ = slot;
    if (reads_frames_ && !plan_->is_whole(plan_->segments[k][0])) {
      std::vector<Job> trial = jobs_;  // The slot was sized by an earlier reading of the index.
      if (place(k, trial, nullptr, nullptr) > slot_bytes_[k]) check(Status::kBadIndex);
    }
    place(k, jobs_, slot, &transport);
  }

  void consume(u32 k, const DeviceStream& stream, Endpoint& /*endpoint*/) override {
    std::vector<Job> jobs = jobs_;  // Running them reorders them.
    run_on_gpu(jobs, Direction::kDecode, reinterpret_cast<Job*>(slot_), stream.stream);
    for (std::size_t i = 0; i < jobs_.size(); ++i) {
      const ChunkRun& run = plan_->segments[k][i];
      if (const auto& blocks = (*tensors_)[run.frame].blocks)
        blocks->scatter(window_of(*plan_, run, jobs_[i]), stream.stream, jobs_[i].status, status());
    }
  }

  void conclude(const DeviceStream& stream) override {
    for (const Operand& tensor : *tensors_) {
      if (tensor.write_back) tensor.write_back(stream.stream, status());
    }
  }

  void finish() override { check(*status()); }

 private:
  [[nodiscard]] Status* status() const { return reinterpret_cast<Status*>(mailbox_.get()); }

  /// Turns jobs that say where runs lie at the source into jobs that decode them here, and has the
  /// `transport`, if there is one, bring the runs. Returns the bytes of the slot that they take.
  u64 place(u32 k, std::vector<Job>& jobs, std::byte* slot, Transport* transport) const {
    SlotCursor cursor(slot, jobs.size());
    std::map<const std::byte*, const Job*> brought;
    for (std::size_t i = 0; i < jobs.size(); ++i) {
      const ChunkRun& run = plan_->segments[k][i];
      const Operand& tensor = (*tensors_)[run.frame];
      Job& job = jobs[i];
      job.tensor = tensor_of(*plan_, run, tensor, cursor);
      job.status = tensor.status != nullptr ? tensor.status : status();
      job.end = nullptr;
      if (route_ == Route::kLocal) continue;
      const Job*& same = brought[job.chunks];
      if (reads_frames_ && same != nullptr && !job.layout.is_verbatim()) {
        job.index = same->index;
        job.chunks = same->chunks;
      } else {
        bring(run, job, cursor, transport);
        same = &job;
      }
    }
    return cursor.used();
  }

  void bring(const ChunkRun& run, Job& job, SlotCursor& cursor, Transport* transport) const {
    const auto copy = [&](std::byte* to, const std::byte* from, u64 bytes) {
      if (transport != nullptr) transport->copy(to, from, bytes);
      return to;
    };
    // A copy from the host starts a little early, to be aligned, if the bytes before it may be
    // read.
    const auto copy_to_slot = [&](const std::byte* from, u64 offset, u64 bytes) {
      const u64 skew = route_ == Route::kFromHost ? misalignment(from) : 0;
      const bool is_ours = skew <= offset || pinned_pool_holds(from);
      const u64 early = is_ours && skew % sizeof(Quad) == 0 ? skew : 0;
      return offset_by(copy(cursor.take(early + bytes), from - early, early + bytes), early);
    };
    const u64 index_bytes = run.count * sizeof(IndexEntry);
    const auto apart = index_offsets_.find(run.frame);
    // Raw chunks land where they belong, and are only verified.
    const bool lands = job.layout.is_verbatim();
    if (apart != index_offsets_.end()) {
      if (!lands) job.chunks = copy_to_slot(job.chunks, job.begin, job.room);
      if (run.first == 0)
        copy(offset_by(shared, apart->second), job.index, job.layout.index_bytes());
      job.index = offset_by(shared, apart->second + run.first * sizeof(IndexEntry));
    } else {
      job.index =
          copy_to_slot(job.index, job.layout.header.bytes, index_bytes + (lands ? 0 : job.room));
      if (!lands) job.chunks = offset_by(job.index, index_bytes);
    }
    if (lands)
      job.chunks =
          copy(offset_by(job.tensor, u64{run.first} * kRawChunkBytes), job.chunks, job.room);
  }

  PlanPtr plan_;
  Operands tensors_;
  Route route_;
  bool reads_frames_;
  std::shared_ptr<std::byte> mailbox_;
  /// The index of a frame that comes in several runs is brought whole, with the first.
  std::map<u32, u64> index_offsets_;
  std::vector<u64> slot_bytes_;
  /// The segment that was received last.
  std::vector<Job> jobs_;
  std::byte* slot_ = nullptr;
};

class PlainCopier final : public Sink {
 public:
  PlainCopier(std::vector<PlainCopy> copies, std::function<void(Stream)> conclude)
      : copies_(std::move(copies)), conclude_(std::move(conclude)) {}

  void receive(u32 /*k*/, std::vector<Job> /*contents*/, std::byte* /*slot*/,
               Transport& transport) override {
    for (const auto& [to, from, bytes] : copies_) transport.copy(to, from, bytes);
  }
  void conclude(const DeviceStream& stream) override { conclude_(stream.stream); }

 private:
  std::vector<PlainCopy> copies_;
  std::function<void(Stream)> conclude_;
};

}  // namespace

std::shared_ptr<Source> frame_reader(PlanPtr plan, std::vector<Frame> frames) {
  return std::make_shared<FrameReader>(std::move(plan), std::move(frames));
}

std::shared_ptr<Sink> decoder(PlanPtr plan, Operands tensors, const Path& path,
                              const Source& source, bool reads_frames) {
  return std::make_shared<Decoder>(std::move(plan), std::move(tensors), path, source, reads_frames);
}

std::shared_ptr<Sink> plain_copier(std::vector<PlainCopy> copies,
                                   std::function<void(Stream)> conclude) {
  return std::make_shared<PlainCopier>(std::move(copies), std::move(conclude));
}

}  // namespace widelane
