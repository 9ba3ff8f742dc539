// Rounds for tensors in host memory. Frames are encoded straight into the outbox and decoded
// straight from the others', and the calling thread does all the waiting.
#include <cstring>

#include "collectives/carrier.hpp"

namespace widelane::collectives {
namespace {

class HostCarrier final : public Carrier {
 public:
  explicit HostCarrier(const Wiring& wiring) : wiring_(wiring), group_(wiring.group) {}

  void post(const Call& call, u32 round) override {
    const u32 slot = round % kSlots;
    const std::vector<PeerFlag> flags = wiring_.outgoing_flags(slot);
    group_.wait(flags, 0);
    for (const Message& message : call.rounds[round].messages) write(call, message, slot);
    for (const PeerFlag& flag : flags) release(*flag.word, call.signature);
  }

  void fetch(const Call& /*call*/, u32 /*round*/) override {}

  void consume(const Call& call, u32 round) override {
    const u32 slot = round % kSlots;
    const std::vector<PeerFlag> flags = wiring_.incoming_flags(slot);
    group_.wait(flags, call.signature);
    const Round& own = call.rounds[round];
    std::vector<const std::byte*> terms;
    for (const Arrival& arrival : own.arrivals) {
      const std::byte* values = arrival.own;
      if (values == nullptr) values = wiring_.outbox_of(arrival.from).message(slot, arrival.part);
      if (arrival.own == nullptr && !call.is_raw()) {
        std::byte* to = own.result != nullptr ? scratch(arrival.from) : arrival.to;
        decode(call.layouts.at(arrival.rows), values, to);
        values = to;
      }
      if (own.result != nullptr) {
        terms.push_back(values);
      } else if (values != arrival.to) {
        std::memmove(arrival.to, values, call.bytes_of(arrival.rows));
      }
    }
    if (!terms.empty())
      combine_on_cpu(call.combination(call.op, terms, own.arrivals[0].rows, own.result));
    for (const PeerFlag& flag : flags) release(*flag.word, 0U);
  }

  void conclude(const Call& call) override {
    if (!group_.has_failed() && acquire(group_.own_state().status) == Status::kOk) return;
    const DTypeTraits& traits = traits_of(call.dtype);
    for (const std::span<std::byte> output : call.outputs) {
      for (u64 at = 0; at < output.size(); at += traits.number_bytes)
        std::memcpy(&output[at], &traits.nan, traits.number_bytes);
    }
  }

 private:
  void write(const Call& call, const Message& message, u32 slot) {
    const Outbox outbox = wiring_.outbox_of(group_.rank);
    std::byte* to = outbox.message(slot, message.part);
    const u64 bytes = call.bytes_of(message.rows);
    if (call.is_raw()) {
      std::memcpy(to, message.data, bytes);
      return;
    }
    const Layout& layout = call.layouts.at(message.rows);
    Job job = Job::whole(layout, message.data, to, outbox.part_bytes);
    std::int64_t length = 0;
    job.end = &length;
    run_on_cpu({&job, 1}, Direction::kEncode);
    release(outbox.state->shares[call.history()],
            static_cast<float>(length) / static_cast<float>(bytes));
    if (message.lost == nullptr) return;
    decode(layout, to, message.lost);
    combine_on_cpu(call.combination(Operator::kDifference, {{message.data, message.lost}},
                                    message.rows, message.lost));
  }

  void decode(const Layout& layout, const std::byte* frame, std::byte* to) {
    Job job = Job::whole(layout, to, frame, layout.max_frame_bytes());
    Status status = Status::kOk;
    job.status = &status;
    run_on_cpu({&job, 1}, Direction::kDecode);
    if (status != Status::kOk) release(group_.own_state().status, status);
  }

  std::byte* scratch(u32 rank) {
    if (!scratch_)
      scratch_ = std::make_unique_for_overwrite<std::byte[]>(group_.ranks * group_.piece_bytes);
    return scratch_.get() + rank * group_.piece_bytes;
  }

  const Wiring& wiring_;
  Group& group_;
  std::unique_ptr<std::byte[]> scratch_;
};

}  // namespace

std::unique_ptr<Carrier> make_host_carrier(const Wiring& wiring) {
  return std::make_unique<HostCarrier>(wiring);
}

}  // namespace widelane::collectives
