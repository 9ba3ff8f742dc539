// The encoding end of a pipeline, and the sink that keeps what it makes.
//
// The copy engine needs a length on the host, and a lossless segment's is known only on the GPU.
// Usually a thread reads it once the kernel has ended. Between GPUs, a call that must not wait
// copies a predicted length instead, and the kernels pass any chunk beyond that through an overflow
// area in pinned memory.
#include <cstring>

#include "core/inside.hpp"
#include "link/stages.hpp"

namespace widelane {
namespace {

class Encoder final : public Source {
 public:
  Encoder(PlanPtr plan, Operands tensors, const Path& path, bool feeds_decoder)
      : plan_(std::move(plan)), tensors_(std::move(tensors)), feeds_decoder_(feeds_decoder) {
    segments = plan_->segments.size();
    slots = plan_->slots;
    u64 runs = 0;
    u64 index_bytes = 0;
    can_estimate = path.route == Route::kToHost;
    for (const auto& segment : plan_->segments) {
      first_runs_.push_back(std::exchange(runs, runs + segment.size()));
      can_estimate &= plan_->is_whole(segment.front());
    }
    for (const Layout& layout : plan_->layouts) {
      knows_lengths &= layout.knows_size();
      index_offsets_.push_back(std::exchange(index_bytes, index_bytes + layout.index_bytes()));
      shares_.push_back(layout.knows_size() ? 0 : kMargin / expected_ratio(layout));
    }
    if (!knows_lengths) mailbox_ = pinned_mailbox(runs * sizeof(std::int64_t));
    if (!feeds_decoder && runs > plan_->layouts.size()) shared_bytes = index_bytes;
    overflows = feeds_decoder && !knows_lengths && path.mode != Mode::kBlocking;
    knows_lengths |= overflows;
  }

  [[nodiscard]] std::optional<u32> turn(u32 k) const override { return k; }

  [[nodiscard]] u64 slot_bytes(u32 k) const override {
    SlotCursor cursor(nullptr, plan_->segments[k].size());
    for (const ChunkRun& run : plan_->segments[k]) place(run, cursor);
    return cursor.used();
  }

  void produce(u32 k, std::byte* slot, const DeviceStream& stream) override {
    std::vector<Job> jobs = jobs_of(k, slot);
    for (std::size_t i = 0; i < jobs.size(); ++i) {
      const ChunkRun& run = plan_->segments[k][i];
      if (const auto& blocks = (*tensors_)[run.frame].blocks)
        blocks->gather(window_of(*plan_, run, jobs[i]), stream.stream);
    }
    run_on_gpu(jobs, Direction::kEncode, reinterpret_cast<Job*>(slot), stream.stream);
  }

  [[nodiscard]] std::vector<Job> contents(u32 k, std::byte* slot, bool is_produced) const override {
    std::vector<Job> jobs = jobs_of(k, slot);
    for (std::size_t i = 0; i < jobs.size(); ++i) {
      Job& job = jobs[i];
      if (job.layout.knows_size() || job.overflow != nullptr) continue;
      if (is_produced) job.limit = reported_end(*job.end);
      job.room = is_produced ? job.limit - job.begin : predicted_bytes(plan_->segments[k][i]);
    }
    return jobs;
  }

  void finish() override {
    if (!mailbox_) return;
    u64 coded = 0;
    for (const std::int64_t* end = ends(); const auto& segment : plan_->segments) {
      for (const ChunkRun& run : segment) {
        const Layout& layout = plan_->layouts[run.frame];
        coded += reported_end(*end++) - plan_->begin_of(run);
        if (plan_->is_last(run)) observe_ratio(layout, std::exchange(coded, 0));
      }
    }
  }

 private:
  static constexpr double kMargin = 1.01;

  [[nodiscard]] std::int64_t* ends() const {
    return reinterpret_cast<std::int64_t*>(mailbox_.get());
  }

  [[nodiscard]] u64 predicted_bytes(const ChunkRun& run) const {
    const Layout& layout = plan_->layouts[run.frame];
    const double bytes = static_cast<double>(layout.tensor_bytes) * run.count / layout.chunks;
    return lesser(layout.max_bytes(run.first, run.count),
                  pad16(static_cast<u64>(shares_[run.frame] * bytes)));
  }

  // Header, index and chunks lie as in a frame, so that one copy takes them. The index of a frame
  // that is written in several runs lies apart, since small copies would hold up the link.
  Job place(const ChunkRun& run, SlotCursor& cursor) const {
    Job job = plan_->job(run);
    job.tensor = tensor_of(*plan_, run, (*tensors_)[run.frame], cursor);
    job.scratch = cursor.take(scratch_bytes(job.layout, run.count));
    const bool is_apart = !feeds_decoder_ && !plan_->is_whole(run);
    const u64 header = feeds_decoder_ || is_apart ? 0 : job.layout.header.bytes;
    const u64 index = is_apart ? 0 : run.count * sizeof(IndexEntry);
    std::byte* const start = cursor.take(header + index + job.room);
    job.header = header > 0 ? start : nullptr;
    job.index = is_apart
                    ? offset_by(shared, index_offsets_[run.frame] + run.first * sizeof(IndexEntry))
                    : offset_by(start, header);
    job.chunks = offset_by(start, header + index);
    return job;
  }

  [[nodiscard]] std::vector<Job> jobs_of(u32 k, std::byte* slot) const {
    std::vector<Job> jobs;
    SlotCursor cursor(slot, plan_->segments[k].size());
    for (const ChunkRun& run : plan_->segments[k]) {
      Job& job = jobs.emplace_back(place(run, cursor));
      if (mailbox_) job.end = ends() + first_runs_[k] + jobs.size() - 1;
      if (!overflows || job.layout.knows_size()) continue;
      job.overflow = overflow.data() + (job.chunks - ring);
      job.room = predicted_bytes(run);
    }
    return jobs;
  }

  PlanPtr plan_;
  Operands tensors_;
  bool feeds_decoder_;
  std::vector<u64> first_runs_, index_offsets_;
  /// The part of each tensor's bytes that its chunks are predicted to take.
  std::vector<double> shares_;
  std::shared_ptr<std::byte> mailbox_;
};

class FrameWriter final : public Sink {
 public:
  FrameWriter(PlanPtr plan, Device device, std::function<void(u32, Frame)> deliver)
      : plan_(std::move(plan)),
        device_(device),
        deliver_(std::move(deliver)),
        drafts_(plan_->layouts.size()) {
    allocates = true;
  }

  void receive(u32 k, std::vector<Job> contents, std::byte* /*slot*/,
               Transport& transport) override {
    for (std::size_t i = 0; i < contents.size(); ++i) {
      const ChunkRun& run = plan_->segments[k][i];
      const Job& job = contents[i];
      const Layout& layout = job.layout;
      Draft& draft = drafts_[run.frame];
      if (plan_->is_whole(run)) {
        allocate(draft, job.limit, transport.writer);
        transport.copy(draft.frame, job.header, draft.size = job.begin + job.room);
        if (!layout.knows_size()) draft.staged = job;
        reader_ = transport.reader.device;
        continue;
      }
      if (run.first == 0) {
        draft.lead = -layout.index_end() % kCopyAlignment;
        allocate(draft, layout.max_frame_bytes(), transport.writer);
        std::memcpy(draft.frame, layout.header.quads, layout.header.bytes);
        draft.size = layout.index_end();
      }
      if (draft.size != job.begin) draft.shifts.emplace_back(run, job.begin - draft.size);
      transport.copy(draft.frame + draft.size, job.chunks, job.room);
      draft.size += job.room;
      if (plan_->is_last(run)) {
        transport.copy(draft.frame + layout.header.bytes,
                       job.index - run.first * sizeof(IndexEntry), layout.index_bytes());
      }
    }
  }

  void finish() override {
    for (u32 frame = 0; frame < drafts_.size(); ++frame) {
      Draft& draft = drafts_[frame];
      if (draft.staged) copy_the_rest(draft, *draft.staged);
      for (const auto& [run, shift] : draft.shifts) {
        std::byte* entry =
            draft.frame + plan_->layouts[frame].header.bytes + run.first * sizeof(IndexEntry);
        for (u32 i = 0; i < run.count; ++i, entry += sizeof(IndexEntry))
          store(entry, load<u64>(entry) - shift);
      }
      const FrameInfo& info = plan_->frames[frame];
      deliver_(frame, draft.on_gpu
                          ? gpu_frame(info, std::move(draft.on_gpu), draft.size)
                          : pinned_frame(info, std::move(draft.pinned), draft.lead, draft.size));
    }
  }

 private:
  struct Draft {
    PinnedBlock pinned;
    gpu::Memory on_gpu;
    std::byte* frame = nullptr;
    u64 lead = 0, size = 0;
    /// Runs that have landed so many bytes before where their index says.
    std::vector<std::pair<ChunkRun, u64>> shifts;
    /// A frame of unknown length that lies whole in the source's slot.
    std::optional<Job> staged;
  };

  void allocate(Draft& draft, u64 bytes, const DeviceStream& stream) const {
    if (device_.is_cuda()) {
      draft.on_gpu = gpu::allocate(bytes, device_, stream.stream, gpu::Lifetime::kLasting);
      draft.frame = draft.on_gpu.get();
    } else {
      draft.pinned = PinnedBlock(draft.lead + bytes);
      draft.frame = draft.pinned.data() + draft.lead;
    }
  }

  // There is a rest only if the frame was sent by an estimate that proved short.
  void copy_the_rest(Draft& draft, const Job& job) const {
    const u64 sent = std::exchange(draft.size, reported_end(*job.end));
    if (sent >= draft.size) return;
    const DeviceStream stream = utility_stream(reader_);
    const gpu::Scope scope(stream.device);
    gpu::copy(draft.frame + sent, job.header + sent, draft.size - sent, stream.stream);
    synchronize(stream);
  }

  PlanPtr plan_;
  Device device_, reader_;
  std::function<void(u32, Frame)> deliver_;
  std::vector<Draft> drafts_;
};

}  // namespace

std::shared_ptr<Source> encoder(PlanPtr plan, Operands tensors, const Path& path,
                                bool feeds_decoder) {
  return std::make_shared<Encoder>(std::move(plan), std::move(tensors), path, feeds_decoder);
}

std::shared_ptr<Sink> frame_writer(PlanPtr plan, Device device,
                                   std::function<void(u32, Frame)> deliver) {
  return std::make_shared<FrameWriter>(std::move(plan), device, std::move(deliver));
}

Frame pinned_frame(FrameInfo info, PinnedBlock block, u64 lead, u64 bytes) {
  block.shrink(lead + bytes);
  const std::span frame(block.data() + lead, bytes);
  return Inside::make<Frame>(std::move(info), Device::cpu(), frame,
                             std::make_shared<PinnedBlock>(std::move(block)));
}

Frame gpu_frame(FrameInfo info, gpu::Memory memory, u64 bytes) {
  const Device device = memory.get_deleter().device;
  memory.get_deleter().stream = utility_stream(device).stream;
  const std::span frame(memory.get(), bytes);
  return Inside::make<Frame>(std::move(info), device, frame, std::move(memory));
}

u64 reported_end(std::int64_t end) {
  if (end < 0) throw Error("the GPU did not run an encoder's blocks in time, so it gave up");
  return end;
}

}  // namespace widelane
