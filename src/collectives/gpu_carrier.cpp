// Rounds for tensors on a GPU. All of a call is queued at once, so that a graph can capture it.
//
//   the caller's stream   encode 0, encode 1, ...      decode and sum 0, clear flags, ...
//   the way up                copy 0, set flags, copy 1, ...
//   the way down                  wait for the others' flags, copy 0, ...
//
// Kernels run in line on the caller's stream, and only once their data is there. The waits are
// operations of the streams. So no SM ever waits for the link, or is kept from a model's kernels.
//
// A round's way down starts after its own way up. A graph may run parallel branches one after
// another in any order, and without that edge two ranks could each wait before they have sent.
//
// A frame of varying length is copied by a length that recent frames predict. If it is longer, a
// kernel of the sender's writes the rest to the outbox, and the decoder reads it from there.
#include <algorithm>

#include "collectives/carrier.hpp"
#include "collectives/kernels.hpp"
#include "core/streams.hpp"

namespace widelane::collectives {
namespace {

using gpu::WordOperation;

// What the carrier keeps in device memory, besides messages.
struct Bookkeeping {
  Job jobs[kMaxRanks];
  std::int64_t lengths[kMaxRanks];
  decltype(OutboxState::shares) shares;
};

// The share to expect of a frame, before there has been one.
float usual_share(DType dtype) { return dtype == DType::kBFloat16 ? 0.7F : 0.88F; }

class GpuCarrier final : public Carrier {
 public:
  GpuCarrier(const Wiring& wiring, Device device)
      : wiring_(wiring),
        group_(wiring.group),
        device_(device),
        streams_{borrow_stream(device), wiring.is_collective() ? borrow_stream(device) : nullptr},
        up_{device, *streams_[0]},
        down_{device, *streams_[wiring.is_collective() ? 1 : 0]},
        scratch_bytes_(scratch_bytes_for(group_.piece_bytes)) {
    if (!wiring.readers.empty()) group_.pin(wiring.outbox_of(group_.rank), device);
    for (const u32 writer : wiring.writers) group_.pin(wiring.outbox_of(writer), device);
    const u64 outgoing = kDepth * wiring.readers.size() * group_.part_bytes;
    const u64 incoming = kDepth * wiring.writers.size() * group_.part_bytes;
    const u64 scratch = (wiring.is_collective() ? group_.ranks : 1) * scratch_bytes_;
    memory_ = gpu::allocate_unpooled(outgoing + incoming + scratch + sizeof(Bookkeeping), device);
    incoming_ = memory_.get() + outgoing;
    scratch_ = incoming_ + incoming;
    books_ = reinterpret_cast<Bookkeeping*>(scratch_ + scratch);
    gpu::clear(books_, sizeof(Bookkeeping), up_.stream);
    synchronize(up_);
  }

  void post(const Call& call, u32 round) override {
    if (round == 0) is_captured_ = gpu::is_capturing(call.stream);
    Stage& stage = stages_[round % kDepth];
    // The host may read a slot's flags only after this rank's last writes to them, which the
    // fetch of a round kDepth earlier follows.
    if (call.is_blocking && round >= kDepth) stage.fetched.synchronize();
    const std::vector<Message>& messages = call.rounds[round].messages;
    const std::vector<PeerFlag> flags = wiring_.outgoing_flags(round % kSlots);
    std::vector<u64> lengths;
    lengths.reserve(messages.size());
    for (const Message& message : messages)
      lengths.push_back(bytes_to_copy(call, group_.rank, message.rows));

    mark_waits(call, round, true);
    const bool writes_in_line = call.has_varying_lengths() && !messages.empty();
    // The gathered words must be written before this round waits or sends. If it waits for no
    // vacancy, the kernel of write_excess() is early enough for them.
    if (!writes_in_line || !is_known_vacant(round)) flush_writes(call.stream);
    if (!call.is_raw()) encode(call, round);
    if (writes_in_line) {
      if (!is_known_vacant(round)) await(call, flags, 0, call.stream);
      write_excess(call, round, lengths);
    }
    StreamEvent({device_, call.stream}).precede(up_);
    posted_ = round + 1;
    if (!writes_in_line && !is_known_vacant(round)) await(call, flags, 0, up_.stream);
    for (std::size_t i = 0; i < messages.size(); ++i) {
      const u32 part = messages[i].part;
      gpu::copy(wiring_.outbox_of(group_.rank).message(round % kSlots, part),
                call.is_raw() ? messages[i].data : outgoing(round, part), lengths[i], up_.stream);
    }
    queue_for_each(flags, WordOperation::Kind::kWrite, call.signature, up_.stream);
    if (down_ != up_) stage.posted = StreamEvent(up_);
  }

  void fetch(const Call& call, u32 round) override {
    Stage& stage = stages_[round % kDepth];
    stage.posted.precede(down_);
    fetched_ = round + 1;
    await(call, wiring_.incoming_flags(round % kSlots), call.signature, down_.stream);
    const Round& own = call.rounds[round];
    for (const Arrival& arrival : own.arrivals) {
      if (arrival.from == group_.rank) continue;
      const u64 bytes = stage.copied[arrival.from] =
          bytes_to_copy(call, arrival.from, arrival.rows);
      const bool is_final = call.is_raw() && own.result == nullptr;
      gpu::copy(is_final ? arrival.to : staged(round, arrival), in_outbox(round, arrival), bytes,
                down_.stream);
    }
    stage.fetched = StreamEvent(down_);
  }

  void consume(const Call& call, u32 round) override {
    stages_[round % kDepth].fetched.precede({device_, call.stream});
    const Round& own = call.rounds[round];
    if (own.result == nullptr) {
      deliver(call, round);
    } else if (!own.arrivals.empty()) {
      combine(call, round);
    }
    mark_waits(call, round, false);
    for (const PeerFlag& flag : wiring_.incoming_flags(round % kSlots)) writes_.add(flag.word, 0);
    consumed_ = round + 1;
  }

  void conclude(const Call& call) override {
    // Only a call that was cut short has streams to join.
    if (consumed_ < posted_) follow({device_, call.stream}, up_);
    if (consumed_ < fetched_) follow({device_, call.stream}, down_);
    for (; consumed_ < posted_; ++consumed_) mark_waits(call, consumed_, false);
    posted_ = fetched_ = consumed_ = 0;
    Verdict verdict{&group_.control(), group_.rank, traits_of(call.dtype).number_bytes,
                    traits_of(call.dtype).nan};
    for (const std::span<std::byte> output : call.outputs) {
      verdict.outputs[verdict.count++] = output.data();
      verdict.bytes = output.size();
    }
    launch_verdict(verdict, std::exchange(writes_, {}), call.stream);
  }

 private:
  /// What a round under way holds.
  struct Stage {
    StreamEvent posted, fetched;
    /// The bytes of each rank's message that were copied down.
    std::array<u64, kMaxRanks> copied{};
  };

  // By a collective's later rounds this rank has read round - kDepth of all the others. They sent
  // that after they had read the round, or the call, that used the slot before.
  [[nodiscard]] bool is_known_vacant(u32 round) const {
    return wiring_.is_collective() && round >= kDepth;
  }

  [[nodiscard]] std::byte* outgoing(u32 round, u32 part) const {
    return memory_.get() + (round % kDepth * wiring_.readers.size() + part) * group_.part_bytes;
  }
  /// Where a message that has been fetched, or this rank's own frame, lies in device memory.
  [[nodiscard]] std::byte* staged(u32 round, const Arrival& arrival) const {
    if (arrival.from == group_.rank) return outgoing(round, arrival.part);
    const auto& writers = wiring_.writers;
    const u64 index = std::ranges::find(writers, arrival.from) - writers.begin();
    return incoming_ + (round % kDepth * writers.size() + index) * group_.part_bytes;
  }
  [[nodiscard]] std::byte* in_outbox(u32 round, const Arrival& arrival) const {
    return wiring_.outbox_of(arrival.from).message(round % kSlots, arrival.part);
  }
  [[nodiscard]] std::byte* scratch(u32 index) const { return scratch_ + index * scratch_bytes_; }

  [[nodiscard]] u64 bytes_to_copy(const Call& call, u32 sender, u64 rows) const {
    if (call.is_raw()) return call.bytes_of(rows);
    const Layout& layout = call.layouts.at(rows);
    if (layout.knows_size()) return layout.max_frame_bytes();
    float share = acquire(wiring_.outbox_of(sender).state->shares[call.history()]);
    // A graph keeps its lengths, and engines capture theirs after running on blank inputs.
    if (share == 0 || is_captured_) share = std::max(share, usual_share(call.dtype));
    const auto expected =
        static_cast<u64>(1.005 * share * static_cast<double>(call.bytes_of(rows)));
    const u64 padded = ceil_div<u64>(std::max(expected, layout.index_end()), 256) * 256;
    return std::min(padded, layout.max_frame_bytes());
  }

  /// Tells the watchdog that the round's waits are about to begin, or are over.
  void mark_waits(const Call& call, u32 round, bool begin) {
    if (call.is_blocking) return;
    auto& waits = group_.own_state().waits[wiring_.lane];
    const auto mark = [&](Wait& wait, u32 marker) {
      if (begin) writes_.add(&wait.is_new, 1);
      writes_.add(&wait.marker, begin ? marker : 0);
    };
    if (!wiring_.readers.empty() && !is_known_vacant(round))
      mark(waits[0][round % kSlots], kVacancy);
    if (!wiring_.writers.empty()) mark(waits[1][round % kSlots], call.signature);
  }

  // A stream's own write has a fence, which on a busy link takes tens of microseconds. So all words
  // but the flags that follow a copy are gathered, and written by one kernel.
  void flush_writes(Stream stream) {
    if (writes_.count > 0) launch_writes(std::exchange(writes_, {}), stream);
  }

  /// Holds up `stream`, or in a blocking call this thread, until every flag is `wanted`.
  void await(const Call& call, std::span<const PeerFlag> flags, u32 wanted, Stream stream) const {
    if (call.is_blocking) return group_.wait(flags, wanted);
    queue_for_each(flags, WordOperation::Kind::kWait, wanted, stream);
  }

  static void queue_for_each(std::span<const PeerFlag> flags, WordOperation::Kind kind, u32 value,
                             Stream stream) {
    std::vector<WordOperation> operations;
    operations.reserve(flags.size());
    for (const PeerFlag& flag : flags) operations.push_back({kind, flag.word, value});
    gpu::queue(operations, stream);
  }

  [[nodiscard]] Job job_for(const Layout& layout, std::byte* tensor, std::byte* frame) const {
    Job job = Job::whole(layout, tensor, frame, layout.max_frame_bytes());
    job.status = &group_.own_state().status;
    return job;
  }

  void encode(const Call& call, u32 round) const {
    const std::vector<Message>& messages = call.rounds[round].messages;
    std::vector<Job> jobs;
    std::vector<Job> echoes;
    for (const Message& message : messages) {
      const Layout& layout = call.layouts.at(message.rows);
      Job& job = jobs.emplace_back(job_for(layout, message.data, outgoing(round, message.part)));
      job.scratch = scratch(message.part);
      job.end = &books_->lengths[message.part];
      if (message.lost != nullptr) echoes.push_back(job_for(layout, message.lost, job.header));
    }
    run_on_gpu(jobs, Direction::kEncode, books_->jobs, call.stream);
    run_on_gpu(echoes, Direction::kDecode, books_->jobs, call.stream);
    for (const Message& message : messages) {
      if (message.lost == nullptr) continue;
      launch_combination(call.combination(Operator::kDifference, {{message.data, message.lost}},
                                          message.rows, message.lost),
                         call.stream);
    }
  }

  void write_excess(const Call& call, u32 round, std::span<const u64> copied) {
    const Outbox outbox = wiring_.outbox_of(group_.rank);
    Excess excess{.share = &books_->shares[call.history()],
                  .shown_share = &outbox.state->shares[call.history()]};
    for (const Message& message : call.rounds[round].messages) {
      excess.frames[excess.count] = {
          outgoing(round, message.part), outbox.message(round % kSlots, message.part),
          &books_->lengths[message.part], copied[excess.count], call.bytes_of(message.rows)};
      ++excess.count;
    }
    launch_excess(excess, std::exchange(writes_, {}), call.stream);
  }

  [[nodiscard]] Job decoding_job(const Call& call, u32 round, const Arrival& arrival,
                                 std::byte* to) const {
    Job job = job_for(call.layouts.at(arrival.rows), to, staged(round, arrival));
    if (call.has_varying_lengths() && arrival.from != group_.rank) {
      job.overflow = in_outbox(round, arrival) + job.begin;
      job.room = stages_[round % kDepth].copied[arrival.from] - job.begin;
    }
    return job;
  }

  void deliver(const Call& call, u32 round) const {
    std::vector<Job> jobs;
    for (const Arrival& arrival : call.rounds[round].arrivals) {
      if (arrival.own == nullptr) {
        if (!call.is_raw()) jobs.push_back(decoding_job(call, round, arrival, arrival.to));
      } else if (arrival.own != arrival.to) {
        gpu::copy(arrival.to, arrival.own, call.bytes_of(arrival.rows), call.stream);
      }
    }
    run_on_gpu(jobs, Direction::kDecode, books_->jobs, call.stream);
  }

  void combine(const Call& call, u32 round) const {
    const Round& own = call.rounds[round];
    const u64 rows = own.arrivals[0].rows;
    FrameSum sum{};
    std::vector<Job> jobs;
    std::vector<const std::byte*> terms;
    for (const Arrival& arrival : own.arrivals) {
      FrameSum::Term& term = sum.terms[sum.count++];
      if (arrival.own != nullptr) {
        term.numbers = const_cast<std::byte*>(arrival.own);
      } else if (call.is_raw()) {
        term.numbers = staged(round, arrival);
      } else {
        const Job& job =
            jobs.emplace_back(decoding_job(call, round, arrival, scratch(arrival.from)));
        term = {job.tensor, job.header, job.overflow, job.room};
      }
      terms.push_back(term.numbers);
    }
    const bool is_sum = call.op == Operator::kSum || call.op == Operator::kAverage;
    if (is_sum && !jobs.empty() && can_sum_frames(jobs[0].layout)) {
      sum.layout = jobs[0].layout;
      sum.divisor = call.op == Operator::kAverage ? static_cast<float>(sum.count) : 1;
      sum.out = own.result;
      sum.status = jobs[0].status;
      return sum_frames(sum, call.stream);
    }
    run_on_gpu(jobs, Direction::kDecode, books_->jobs, call.stream);
    launch_combination(call.combination(call.op, terms, rows, own.result), call.stream);
  }

  const Wiring& wiring_;
  Group& group_;
  Device device_;
  /// A transfer goes only one way, and has one stream.
  std::array<std::shared_ptr<const Stream>, 2> streams_;
  DeviceStream up_, down_;
  u64 scratch_bytes_;
  /// The outgoing frames of kDepth rounds, and then what the next three point to.
  std::shared_ptr<std::byte> memory_;
  std::byte* incoming_ = nullptr;
  std::byte* scratch_ = nullptr;
  Bookkeeping* books_ = nullptr;
  std::array<Stage, kDepth> stages_;
  // Of the call in progress.
  bool is_captured_ = false;
  Writes writes_;
  u32 posted_ = 0, fetched_ = 0, consumed_ = 0;
};

}  // namespace

std::unique_ptr<Carrier> make_gpu_carrier(const Wiring& wiring, Device device) {
  return std::make_unique<GpuCarrier>(wiring, device);
}

}  // namespace widelane::collectives
