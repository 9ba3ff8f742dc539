// Calibrated frames between a GPU and the host. A segment is one section of a group's tokens.
//
// A large matrix product fills the GPU and overlaps with nothing but copies. So between two
// products, a decoder runs one section's entropy decoding, which is bound by latency, beside the
// other's RoPE pass. An encoder would lose by that: the pass tends to start first, and leaves the
// coder few SMs.
#include <algorithm>
#include <utility>

#include "codec/calibrated/by_video.hpp"
#include "codec/calibrated/products.hpp"
#include "core/inside.hpp"
#include "link/kv.hpp"
#include "link/kv_workspace.hpp"

namespace widelane {
namespace {

using calibrated::Section;

class KvEncoder final : public Source {
 public:
  KvEncoder(BoundProfile profile, calibrated::Draft given, Stream stream)
      : bound(std::move(profile)),
        draft(std::move(given)),
        reports(pinned_mailbox(index_bytes() + bound.binding.tokens)),
        workspace(bound.binding, draft.header, draft.sinks, nullptr, unfit().data(), stream,
                  memory) {
    segments = workspace.sections.size();
    slots = lesser(segments, greater(workspace.turns(), 2U));
    knows_lengths = false;
    reads_callers_memory = false;  // It reads a copy, unless the call waits.
    videos.resize(segments);
  }

  [[nodiscard]] std::optional<u32> turn(u32 k) const override { return k % workspace.turns(); }
  [[nodiscard]] u64 slot_bytes(u32 k) const override {
    const Section& section = workspace.sections[k];
    return section.by_video() ? 0 : u64{section.chunks()} * section.slot_bytes();
  }

  void produce(u32 k, std::byte* slot, const DeviceStream& on) override {
    const Section& section = workspace.sections[k];
    queue_features(section, Direction::kEncode, on.stream);
    queue_rope(section, Direction::kEncode, on.stream);
    multiply_on_gpu(weighting(section), on.stream);
    multiply_on_gpu(calibrated::analysis<u16>(section), on.stream);
    queue_quantising(section, on.stream);
    if (section.by_video()) {
      videos[k] = encode_by_video(section, on.device, on.stream);
      return;
    }
    queue_encoding(section, workspace.slots(k), on.stream);
    queue_packing(section, workspace.slots(k),
                  {slot, index() + section.first_chunk, 0, draft.layout.seed}, on.stream);
  }

  [[nodiscard]] std::vector<Job> contents(u32 /*k*/, std::byte* slot,
                                          bool /*is_produced*/) const override {
    std::vector<Job> jobs(1);
    jobs[0].chunks = slot;
    return jobs;
  }

  /// Kernels write both to the host: the index, and which tokens must stay exact.
  [[nodiscard]] IndexEntry* index() const { return reinterpret_cast<IndexEntry*>(reports.get()); }
  [[nodiscard]] u64 index_bytes() const {
    return u64{draft.layout.exact_chunk()} * sizeof(IndexEntry);
  }
  [[nodiscard]] std::span<u8> unfit() const {
    return {reinterpret_cast<u8*>(reports.get() + index_bytes()), bound.binding.tokens};
  }

  BoundProfile bound;
  calibrated::Draft draft;
  std::shared_ptr<std::byte> reports;
  KvWorkspace workspace;
  std::vector<std::vector<std::byte>> videos;
};

class KvFrameWriter final : public Sink {
 public:
  KvFrameWriter(std::shared_ptr<KvEncoder> encoder, std::function<void(KvFrame)> deliver)
      : encoder_(std::move(encoder)),
        deliver_(std::move(deliver)),
        size_(encoder_->draft.layout.index_end()) {
    allocates = true;
  }

  void receive(u32 k, std::vector<Job> contents, std::byte* /*slot*/,
               Transport& transport) override {
    const Section& section = encoder_->workspace.sections[k];
    const std::span entries(encoder_->index() + section.first_chunk, section.chunks());
    const u64 begin = size_;
    if (section.by_video()) {
      const std::vector<std::byte> chunk = std::move(encoder_->videos[k]);
      std::ranges::copy(chunk, extend(chunk.size(), transport.writer));
      entries[0] = {chunk.size(),
                    checksum(chunk, encoder_->draft.layout.seed, section.first_chunk)};
    } else {
      transport.copy(extend(entries.back().end, transport.writer), contents[0].chunks,
                     entries.back().end);
    }
    for (IndexEntry& entry : entries) entry.end += begin;
  }

  // Every token has been judged by now.
  void conclude(const DeviceStream& stream) override {
    exact_ = calibrated::exact_tokens(encoder_->unfit());
    std::byte* chunk = extend(exact_.bytes(encoder_->bound.binding.exact_row_bytes), stream);
    exact_.write_list(chunk);
    encoder_->workspace.queue_exact(exact_, chunk, Direction::kEncode, stream.stream);
  }

  void finish() override {
    const calibrated::Draft& draft = encoder_->draft;
    const std::span frame(block_.data(), size_);
    std::ranges::copy(draft.written, frame.begin());
    std::memcpy(&frame[draft.layout.entry_at(0)], encoder_->index(), encoder_->index_bytes());
    exact_.seal(frame, draft.layout, encoder_->bound.binding.exact_row_bytes);
    block_.shrink(size_);
    deliver_(KvFrame::view(frame, std::make_shared<PinnedBlock>(std::move(block_))));
  }

 private:
  /// A quarter of a bit for each level, and a margin for text unlike the calibration's.
  [[nodiscard]] u64 expected_bytes() const {
    const calibrated::Binding& binding = encoder_->bound.binding;
    u64 quarter_bits = 0;
    for (const calibrated::BoundGroup& group : binding.groups) {
      for (const u8 level : group.levels) quarter_bits += level + 4;
    }
    return quarter_bits * binding.tokens / 32 + encoder_->draft.layout.exact_chunk() * u64{160} +
           calibrated::exact_tokens(encoder_->draft.sinks).bytes(binding.exact_row_bytes);
  }

  /// If the frame outgrows its block, this waits for the copies on `stream`, and moves it.
  std::byte* extend(u64 bytes, const DeviceStream& stream) {
    if (capacity_ == 0) block_ = PinnedBlock(capacity_ = size_ + expected_bytes());
    if (size_ + bytes > capacity_) {
      synchronize(stream);
      PinnedBlock larger(capacity_ = (size_ + bytes) * 3 / 2);
      std::memcpy(larger.data(), block_.data(), size_);
      block_ = std::move(larger);
    }
    return block_.data() + std::exchange(size_, size_ + bytes);
  }

  std::shared_ptr<KvEncoder> encoder_;
  std::function<void(KvFrame)> deliver_;
  u64 size_, capacity_ = 0;
  PinnedBlock block_;
  ExactTokens exact_;
};

class KvDecoder final : public Sink {
 public:
  KvDecoder(BoundProfile bound, KvFrame frame, Stream stream, Operands stack)
      : bound_(std::move(bound)),
        owner_(std::move(frame)),
        frame_(Inside::of(owner_)),
        stack_(std::move(stack)),
        mailbox_(pinned_mailbox(sizeof(Status))),
        workspace_(bound_.binding, frame_.header, {}, &frame_, nullptr, stream, memory),
        exact_(
            memory.emplace_back(gpu::allocate(exact_chunk().size(), bound_.binding.device, stream))
                .get()) {}

  [[nodiscard]] u32 segments() const { return workspace_.sections.size(); }
  [[nodiscard]] std::optional<u32> turn(u32 k) const override { return k % workspace_.turns(); }
  [[nodiscard]] u64 slot_bytes(u32 k) const override {
    const Section& section = workspace_.sections[k];
    if (section.by_video()) return 0;
    return frame_.start_of(section.first_chunk + section.chunks()) -
           frame_.start_of(section.first_chunk);
  }

  void receive(u32 k, std::vector<Job> /*contents*/, std::byte* slot,
               Transport& transport) override {
    transport.copy(slot_ = slot,
                   frame_.bytes.data() + frame_.start_of(workspace_.sections[k].first_chunk),
                   slot_bytes(k));
    if (k == 0) transport.copy(exact_, exact_chunk().data(), exact_chunk().size());
  }

  void consume(u32 k, const DeviceStream& coder, Endpoint& endpoint) override {
    const Section& section = workspace_.sections[k];
    const DeviceStream cache =
        workspace_.turns() == 1 && segments() > 1 ? endpoint.kernels(1) : coder;
    if (section.by_video()) {
      follow(coder, cache);
      if (const Status status = decode_by_video(section, frame_, coder.device, coder.stream);
          status != Status::kOk)
        video_status_ = status;
    } else {
      Status* const status =
          stack_->front().status != nullptr ? stack_->front().status : reported();
      queue_decoding(section,
                     {slot_, workspace_.index() + section.first_chunk,
                      frame_.start_of(section.first_chunk), frame_.layout.seed},
                     status, coder.stream);
    }
    queue_features(section, Direction::kDecode, cache.stream);
    follow(coder, cache);
    multiply_on_gpu(synthesis(section), coder.stream);
    follow(cache, coder);
    queue_rope(section, Direction::kDecode, cache.stream);
  }

  // Damage that the host finds is thrown by finish(), like that which a kernel finds.
  void conclude(const DeviceStream& stream) override {
    try {
      workspace_.queue_exact(ExactTokens::read(frame_, bound_.binding.exact_row_bytes), exact_,
                             Direction::kDecode, stream.stream);
      check(video_status_);
      if (stack_->front().write_back) stack_->front().write_back(stream.stream, reported());
    } catch (const FormatError&) {
      damage_ = std::current_exception();
    }
  }

  void finish() override {
    if (damage_) std::rethrow_exception(damage_);
    check(*reported());
  }

 private:
  [[nodiscard]] Status* reported() const { return reinterpret_cast<Status*>(mailbox_.get()); }
  [[nodiscard]] std::span<const std::byte> exact_chunk() const {
    return frame_.chunk(frame_.layout.exact_chunk());
  }

  BoundProfile bound_;
  KvFrame owner_;
  const KvFrame::State& frame_;
  Operands stack_;
  std::shared_ptr<std::byte> mailbox_;
  KvWorkspace workspace_;
  std::byte* exact_;
  std::byte* slot_ = nullptr;
  Status video_status_ = Status::kOk;
  std::exception_ptr damage_;
};

}  // namespace

Stages kv_encoding_stages(const BoundProfile& bound, const calibrated::Draft& draft, Stream stream,
                          std::function<void(KvFrame)> deliver) {
  const auto encoder = std::make_shared<KvEncoder>(bound, draft, stream);
  return {encoder, std::make_shared<KvFrameWriter>(encoder, std::move(deliver))};
}

Stages kv_decoding_stages(const BoundProfile& bound, const KvFrame& frame, Stream stream,
                          Operands stack) {
  const auto decoder = std::make_shared<KvDecoder>(bound, frame, stream, std::move(stack));
  const auto reader = std::make_shared<Source>();
  reader->segments = decoder->segments();
  reader->slots = lesser(reader->segments, kRingSlots);
  return {reader, decoder};
}

}  // namespace widelane
