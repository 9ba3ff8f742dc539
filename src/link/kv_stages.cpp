// Calibrated frames between a GPU and the host. A segment is one section of a group's tokens, or
// several groups' if they are small.
//
// A large matrix product fills the GPU and overlaps with nothing but copies. So between two
// products, a decoder runs one segment's entropy decoding, which is bound by latency, beside the
// other's RoPE pass. An encoder would lose by that: the pass tends to start first, and leaves the
// coder few SMs.
#include <algorithm>
#include <utility>

#include "codec/calibrated/audit.hpp"
#include "codec/calibrated/by_video.hpp"
#include "codec/calibrated/products.hpp"
#include "core/inside.hpp"
#include "link/kv.hpp"
#include "link/kv_workspace.hpp"

namespace widelane {
namespace {

using calibrated::Outliers;
using calibrated::Section;
using calibrated::TokenReport;

class KvEncoder final : public Source {
 public:
  KvEncoder(BoundProfile profile, calibrated::Draft given, Stream stream)
      : bound(std::move(profile)),
        draft(std::move(given)),
        mailbox(pinned_mailbox(index_bytes() + bound.binding.tokens)),
        workspace(bound.binding, draft.header, nullptr, draft.priorities, non_finite().data(),
                  stream, memory),
        audit(bound.binding) {
    segments = workspace.segments.size();
    slots = lesser(segments, greater(workspace.turns(), 2U));
    knows_lengths = false;
    reads_callers_memory = false;  // It reads a copy, unless the call waits.
    videos.resize(segments);
    // A segment's reports are read when it is sent, so each slot needs room for only one's.
    u64 most = 0;
    for (const KvSegment& segment : workspace.segments) {
      u64 tokens = 0;
      for (const Section& section : segment.sections) tokens += section.tokens;
      most = greater(most, tokens);
    }
    reports = pinned_mailbox(slots * most * sizeof(TokenReport));
    for (u32 k = 0; k < segments; ++k) {
      TokenReport* next = reinterpret_cast<TokenReport*>(reports.get()) + k % slots * most;
      for (Section& section : workspace.segments[k].sections) {
        section.reports = std::exchange(next, next + section.tokens);
      }
    }
  }

  [[nodiscard]] std::optional<u32> turn(u32 k) const override { return k % workspace.turns(); }
  [[nodiscard]] u64 slot_bytes(u32 k) const override {
    if (workspace.segments[k].by_video()) return 0;
    u64 bytes = 0;
    for (const Section& section : workspace.segments[k].sections) {
      bytes += u64{section.chunks()} * section.slot_bytes();
    }
    return bytes;
  }

  void produce(u32 k, std::byte* slot, const DeviceStream& on) override {
    const KvSegment& segment = workspace.segments[k];
    queue_features(segment.sections, Direction::kEncode, on.stream);
    queue_rope(segment.sections, Direction::kEncode, on.stream);
    for (const Section& section : segment.sections) {
      multiply_on_gpu(weighting(section), on.stream);
      multiply_on_gpu(calibrated::analysis<u16>(section), on.stream);
    }
    queue_quantising(segment.sections, on.stream);
    if (segment.by_video()) {
      videos[k] = encode_by_video(segment.sections.front(), on.device, on.stream);
      return;
    }
    queue_encoding(segment.sections, segment.lengths, on.stream);
    queue_packing(segment.sections, segment.lengths,
                  {slot, index() + segment.first_chunk(), 0, draft.layout.seed}, on.stream);
  }

  [[nodiscard]] std::vector<Job> contents(u32 /*k*/, std::byte* slot,
                                          bool /*is_produced*/) const override {
    std::vector<Job> jobs(1);
    jobs[0].chunks = slot;
    return jobs;
  }

  /// Kernels write these to the host: the index, and which tokens are not finite.
  [[nodiscard]] IndexEntry* index() const { return reinterpret_cast<IndexEntry*>(mailbox.get()); }
  [[nodiscard]] u64 index_bytes() const {
    return u64{draft.layout.outlier_chunk()} * sizeof(IndexEntry);
  }
  [[nodiscard]] std::span<u8> non_finite() const {
    return {reinterpret_cast<u8*>(mailbox.get() + index_bytes()), bound.binding.tokens};
  }

  BoundProfile bound;
  calibrated::Draft draft;
  std::shared_ptr<std::byte> mailbox;
  std::shared_ptr<std::byte> reports;
  KvWorkspace workspace;
  calibrated::Audit audit;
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
    append(k, contents[0].chunks, transport);
  }

  // Every token has been judged by now.
  void conclude(const DeviceStream& stream) override {
    const bool is_revised = encoder_->audit.revise(encoder_->bound.binding, encoder_->draft);
    if (is_revised) encode_again(stream);
    outliers_ = std::make_unique<Outliers>(
        encoder_->audit.outliers(encoder_->draft, encoder_->non_finite()));
    std::byte* chunk = extend(outliers_->bytes(), stream);
    outliers_->write_lists(chunk);
    outliers_->encode(encoder_->workspace.groups, chunk, stream.stream);
    // No pipeline owns the second encoder's memory. It is freed in the order of `stream`.
    if (is_revised) encoder_->memory.clear();
  }

  void finish() override {
    const calibrated::Draft& draft = encoder_->draft;
    const std::span frame(block_.data(), size_);
    std::ranges::copy(draft.written, frame.begin());
    std::memcpy(&frame[draft.layout.entry_at(0)], encoder_->index(), encoder_->index_bytes());
    outliers_->seal(frame, draft.layout);
    block_.shrink(size_);
    deliver_(KvFrame::view(frame, std::make_shared<PinnedBlock>(std::move(block_))));
  }

 private:
  /// Adds segment k, which has been produced, to the frame.
  void append(u32 k, const std::byte* chunks, Transport& transport) {
    const KvSegment& segment = encoder_->workspace.segments[k];
    const std::span entries(encoder_->index() + segment.first_chunk(),
                            encoder_->index() + segment.end_chunk());
    const u64 begin = size_;
    if (segment.by_video()) {
      const std::vector<std::byte> chunk = std::move(encoder_->videos[k]);
      std::ranges::copy(chunk, extend(chunk.size(), transport.writer));
      entries[0] = {chunk.size(),
                    checksum(chunk, encoder_->draft.layout.seed, segment.first_chunk())};
    } else {
      transport.copy(extend(entries.back().end, transport.writer), chunks, entries.back().end);
    }
    for (IndexEntry& entry : entries) entry.end += begin;
    for (std::size_t i = 0; i < segment.sections.size(); ++i) {
      encoder_->audit.add(segment.groups[i], segment.sections[i]);
    }
  }

  /// Starts the frame anew. Only text that the profile does not suit comes here, so the segments
  /// simply run one after another, and this thread waits for each.
  void encode_again(const DeviceStream& stream) {
    synchronize(stream);
    encoder_ = std::make_shared<KvEncoder>(encoder_->bound, encoder_->draft, stream.stream);
    size_ = encoder_->draft.layout.index_end();
    capacity_ = 0;
    u64 most = 0;
    for (u32 k = 0; k < encoder_->segments; ++k) most = greater(most, encoder_->slot_bytes(k));
    const gpu::Memory slot = gpu::allocate(most, stream.device, stream.stream);
    Transport transport(Route::kToHost, 0);
    transport.reader = transport.writer = stream;
    for (u32 k = 0; k < encoder_->segments; ++k) {
      encoder_->produce(k, slot.get(), stream);
      synchronize(stream);
      append(k, slot.get(), transport);
    }
  }

  /// A quarter of a bit for each level, and a margin for text unlike the calibration's.
  [[nodiscard]] u64 expected_bytes() const {
    constexpr u8 kFreeLevel = calibrated::kLevelMargin - 4;
    const calibrated::Binding& binding = encoder_->bound.binding;
    u64 quarter_bits = 0;
    u64 row_bytes = 0;
    for (const calibrated::BoundGroup& group : binding.groups) {
      for (const u8 level : group.levels)
        quarter_bits += 1 + greater(level, kFreeLevel) - kFreeLevel;
      row_bytes += group.whole.values() * size_of(binding.dtype);
    }
    constexpr u64 kExactTokens = 8;
    return quarter_bits * binding.tokens / 32 + encoder_->draft.layout.outlier_chunk() * u64{160} +
           kExactTokens * row_bytes;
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
  std::unique_ptr<const Outliers> outliers_;
};

class KvDecoder final : public Sink {
 public:
  KvDecoder(BoundProfile bound, KvFrame frame, Stream stream, Operands stack)
      : bound_(std::move(bound)),
        owner_(std::move(frame)),
        frame_(Inside::of(owner_)),
        stack_(std::move(stack)),
        mailbox_(pinned_mailbox(sizeof(Status))),
        workspace_(bound_.binding, frame_.header, &frame_, {}, nullptr, stream, memory),
        outliers_(
            memory
                .emplace_back(gpu::allocate(outlier_chunk().size(), bound_.binding.device, stream))
                .get()) {}

  [[nodiscard]] u32 segments() const { return workspace_.segments.size(); }
  [[nodiscard]] std::optional<u32> turn(u32 k) const override { return k % workspace_.turns(); }
  [[nodiscard]] u64 slot_bytes(u32 k) const override {
    const KvSegment& segment = workspace_.segments[k];
    if (segment.by_video()) return 0;
    return frame_.start_of(segment.end_chunk()) - frame_.start_of(segment.first_chunk());
  }

  void receive(u32 k, std::vector<Job> /*contents*/, std::byte* slot,
               Transport& transport) override {
    transport.copy(slot_ = slot,
                   frame_.bytes.data() + frame_.start_of(workspace_.segments[k].first_chunk()),
                   slot_bytes(k));
    if (k == 0) transport.copy(outliers_, outlier_chunk().data(), outlier_chunk().size());
  }

  void consume(u32 k, const DeviceStream& coder, Endpoint& endpoint) override {
    const KvSegment& segment = workspace_.segments[k];
    const DeviceStream cache =
        workspace_.turns() == 1 && segments() > 1 ? endpoint.kernels(1) : coder;
    if (segment.by_video()) {
      follow(coder, cache);
      if (const Status status =
              decode_by_video(segment.sections.front(), frame_, coder.device, coder.stream);
          status != Status::kOk)
        video_status_ = status;
    } else {
      queue_decoding(segment.sections,
                     {slot_, workspace_.index() + segment.first_chunk(),
                      frame_.start_of(segment.first_chunk()), frame_.layout.seed},
                     status(), coder.stream);
    }
    queue_features(segment.sections, Direction::kDecode, cache.stream);
    follow(coder, cache);
    for (const Section& section : segment.sections)
      multiply_on_gpu(synthesis(section), coder.stream);
    follow(cache, coder);
    queue_rope(segment.sections, Direction::kDecode, cache.stream);
  }

  // Damage that the host finds is thrown by finish(), like that which a kernel finds.
  void conclude(const DeviceStream& stream) override {
    try {
      Outliers::read(bound_.binding, frame_)
          .decode(workspace_.groups, outliers_, status(), stream.stream);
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
  [[nodiscard]] Status* status() const {
    return stack_->front().status != nullptr ? stack_->front().status : reported();
  }
  [[nodiscard]] std::span<const std::byte> outlier_chunk() const {
    return frame_.chunk(frame_.layout.outlier_chunk());
  }

  BoundProfile bound_;
  KvFrame owner_;
  const KvFrame::State& frame_;
  Operands stack_;
  std::shared_ptr<std::byte> mailbox_;
  KvWorkspace workspace_;
  std::byte* outliers_;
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
