#include "collectives/lane.hpp"

#include <algorithm>

namespace widelane::collectives {
namespace {

// Takes the steps in an order that could run on one thread on each rank without a deadlock. So it
// does no harm if CUDA serves two of the carrier's streams from one hardware queue.
void run_rounds(const Call& call, Carrier& carrier) {
  u32 fetched = 0;
  u32 consumed = 0;
  const auto fetch_before = [&](u32 end) {
    for (; fetched < end; ++fetched) carrier.fetch(call, fetched);
  };
  const auto consume_before = [&](u32 end) {
    fetch_before(end);
    for (; consumed < end; ++consumed) carrier.consume(call, consumed);
  };
  const auto count = static_cast<u32>(call.rounds.size());
  for (u32 i = 0; i < count; ++i) {
    const Round& round = call.rounds[i];
    if (call.produce && round.input_rows > 0) call.produce(round.input_rows);
    consume_before(std::max(round.after, i < kDepth ? 0 : i + 1 - kDepth));
    carrier.post(call, i);
    fetch_before(i);
  }
  consume_before(count);
}

std::shared_ptr<std::byte> new_direct_state(Device device) {
  std::shared_ptr<std::byte> state = gpu::allocate_unpooled(sizeof(DirectState), device);
  const DeviceStream stream = utility_stream(device);
  gpu::clear(state.get(), sizeof(DirectState), stream.stream);
  synchronize(stream);
  return state;
}

std::string describe_current_exception() {
  try {
    throw;
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "it was interrupted";
  }
}

}  // namespace

Outbox Wiring::outbox_of(u32 rank) const {
  if (is_collective()) return group.outbox(rank, rank);
  return group.outbox(rank, rank == group.rank ? readers.at(0) : group.rank);
}

std::vector<PeerFlag> Wiring::outgoing_flags(u32 slot) const {
  std::vector<PeerFlag> flags;
  flags.reserve(readers.size());
  for (const u32 reader : readers)
    flags.push_back({&outbox_of(group.rank).state->flags[slot][reader], reader});
  return flags;
}

std::vector<PeerFlag> Wiring::incoming_flags(u32 slot) const {
  std::vector<PeerFlag> flags;
  flags.reserve(writers.size());
  for (const u32 writer : writers)
    flags.push_back({&outbox_of(writer).state->flags[slot][group.rank], writer});
  return flags;
}

void Lane::prepare(Device device) {
  const std::lock_guard lock(mutex_);
  const gpu::Scope scope(device);
  carrier_for(device, utility_stream(device).stream);
}

Carrier& Lane::carrier_for(Device device, Stream stream) {
  std::unique_ptr<Carrier>& carrier = carriers_[device.index];
  if (carrier) return *carrier;
  if (!device.is_cuda()) return *(carrier = make_host_carrier(wiring_));
  if (gpu::is_capturing(stream)) {
    throw Error("the first call of its kind on " + name_of(device) +
                " allocates memory, so make one before capturing a graph");
  }
  std::unique_ptr<Carrier> made = make_gpu_carrier(wiring_, device);
  // A kernel that was loaded behind a queued wait would hold the host up until the others came.
  gpu::load_kernels();
  if (!first_gpu_.is_cuda()) {
    if (wiring_.is_collective()) direct_state_ = new_direct_state(device);
    auto& waits = wiring_.group.own_state().waits[wiring_.lane];
    for (u32 slot = 0; slot < kSlots; ++slot) {
      watchdog_.watch(waits[0][slot], wiring_.outgoing_flags(slot));
      watchdog_.watch(waits[1][slot], wiring_.incoming_flags(slot));
    }
    first_gpu_ = device;
  }
  return *(carrier = std::move(made));
}

Lane::End& Lane::follow_last_call(const DeviceStream& stream) {
  const u64 capture = gpu::capture_of(stream.stream);
  End& last = capture == 0 ? last_live_ : last_captured_;
  if (last.capture == capture && last.stream != stream) last.event.precede(stream);
  last.stream = stream;
  last.capture = capture;
  return last;
}

void Lane::run(const Call& call) {
  const std::lock_guard lock(mutex_);
  const gpu::Scope scope(call.device);
  const DeviceStream stream{call.device, call.stream};
  const bool on_gpu = call.device.is_cuda();
  if (on_gpu && call.is_blocking && gpu::is_capturing(call.stream))
    throw Error("a blocking call cannot be captured in a graph");
  Carrier& carrier = carrier_for(call.device, call.stream);
  // The host may read a flag only once this rank's earlier calls have written it.
  if (call.is_blocking) last_live_.event.synchronize();
  End* end = on_gpu ? &follow_last_call(stream) : nullptr;
  const auto conclude = [&] {
    carrier.conclude(call);
    if (on_gpu) end->event = StreamEvent(stream);
    if (call.is_blocking) last_live_.event.synchronize();
  };
  try {
    run_rounds(call, carrier);
  } catch (...) {
    // The others have seen part of the call, so no later one could be trusted.
    wiring_.group.abort(describe_current_exception());
    conclude();
    throw;
  }
  conclude();
  if (call.is_blocking) wiring_.group.check();
}

void Lane::run(DirectCall call, Device device, Stream stream) {
  const std::lock_guard lock(mutex_);
  const gpu::Scope scope(device);
  carrier_for(device, stream);
  if (device != first_gpu_) {
    throw Error("this communicator's direct calls run on " + name_of(first_gpu_) + ", not on " +
                name_of(device));
  }
  const Group& group = wiring_.group;
  call.rank = group.rank;
  call.ranks = group.ranks;
  call.timeout_nanoseconds = static_cast<u64>(group.timeout_seconds * 1e9);
  call.control = &group.control();
  call.boxes = group.direct_boxes();
  call.state = reinterpret_cast<DirectState*>(direct_state_.get());
  End& end = follow_last_call({device, stream});
  launch_direct(call, stream);
  end.event = StreamEvent(end.stream);
}

void Lane::drain() noexcept {
  const std::lock_guard lock(mutex_);
  // Nothing tells on which stream a graph has been launched.
  if (last_captured_.capture != 0) gpu::drain(last_captured_.stream.device);
  if (last_live_.event)
    gpu::release_on(last_live_.stream.device, [&] { last_live_.event.synchronize(); });
}

}  // namespace widelane::collectives
