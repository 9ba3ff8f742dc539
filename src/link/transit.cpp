#include "link/transit.hpp"

#include <algorithm>
#include <cmath>
#include <exception>
#include <list>
#include <mutex>
#include <utility>

#include "link/tuning.hpp"

namespace widelane {
namespace {

constexpr std::size_t kMostUnderWay = 64;

// The target's work comes after all of the source's, so its last event ends the move.
struct Queued {
  std::unique_ptr<Transit> transit;
  gpu::Event done;

  void await() const {
    gpu::synchronize(done);
    transit->source().settle();
    transit->target().settle();
    check(transit->target().mailbox().status);
    transit->on_arrival();
  }
};

class UnderWay {
 public:
  // Never destroyed: CUDA may be gone before static objects are.
  static UnderWay& get() {
    static UnderWay& moves = *new UnderWay;
    return moves;
  }

  void add(Queued move) {
    const std::lock_guard lock(mutex_);
    moves_.push_back(std::move(move));
  }

  // Retires the moves that are over, and then the oldest while `must_wait(count)` holds.
  template <class MustWait>
  void retire(MustWait must_wait) {
    const std::lock_guard lock(mutex_);
    for (auto move = moves_.begin(); move != moves_.end();) {
      try {
        if (!gpu::has_passed(move->done) && !must_wait(moves_.size())) {
          ++move;
          continue;
        }
        move->await();
      } catch (const Error&) {
        if (!failure_) failure_ = std::current_exception();
      }
      move = moves_.erase(move);
    }
  }

  void throw_failure() {
    const std::lock_guard lock(mutex_);
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  std::mutex mutex_;
  std::list<Queued> moves_;
  std::exception_ptr failure_;
};

// The second hop trails the first by a piece, and each piece costs a gap.
u64 piece_for(u64 bytes) {
  const auto best = static_cast<u64>(
      std::sqrt(static_cast<double>(bytes) * static_cast<double>(link_tuning.copy_gap)));
  return pad_for_copy(1 + std::min({2 * best > bytes ? bytes : best, link_tuning.most_piece,
                                    most_for_a_pinned_slot()}));
}

PinnedBlock admit(u64 pinned_bytes, Device device) {
  UnderWay::get().retire([](std::size_t count) { return count >= kMostUnderWay; });
  UnderWay::get().throw_failure();
  const gpu::Scope scope(device);
  return take_pinned(pinned_bytes);
}

}  // namespace

u64 most_for_a_pinned_slot() { return pinned_memory().limit / (4 * kRingSlots); }

PinnedBlock take_pinned(u64 bytes) {
  if (!pinned_pool_has_room(bytes)) {
    UnderWay::get().retire([bytes](std::size_t) { return !pinned_pool_has_room(bytes); });
  }
  return PinnedBlock(bytes);
}

// The ring is a few pieces, so that it stays in the host's cache between the two hops.
Transit::Transit(const GpuEnd& from, const GpuEnd& to, bool by_peer, u64 bytes, u64 overflow_bytes)
    : by_peer_(by_peer),
      piece_(piece_for(bytes)),
      ring_bytes_(by_peer ? 0 : kRingSlots * piece_),
      pinned_(admit(ring_bytes_ + overflow_bytes, from.device)),
      source_(from.device, from.stream),
      target_(to.device, to.stream),
      is_long_(bytes > piece_) {}

void Transit::open(u32 segments) {
  if (segments <= 1 && !is_long_) return;
  for (Port* port : {&source_, &target_}) {
    const gpu::Scope scope(port->device());
    port->fork();
  }
}

void Transit::carry(std::byte* to, const std::byte* from, u64 bytes) {
  if (by_peer_) return carry_by_peer(to, from, bytes);
  const u64 even = pad_for_copy(ceil_div(bytes, ceil_div(bytes, piece_)));
  for (u64 at = 0; at < bytes; at += even)
    carry_piece(to + at, from + at, lesser(even, bytes - at));
}

void Transit::carry_piece(std::byte* to, const std::byte* from, u64 bytes) {
  const u32 k = pieces_++;
  std::byte* via = pinned_.data() + k % kRingSlots * piece_;
  const gpu::Scope at_source(source_.device());
  if (k >= kRingSlots) gpu::wait(source_.copy(), target_.passed(k));
  gpu::copy(via, from, bytes, source_.copy());
  const gpu::Event landed = source_.mark(source_.copy());
  const gpu::Scope at_target(target_.device());
  gpu::wait(target_.copy(), landed);
  gpu::copy(to, via, bytes, target_.copy());
  gpu::record(target_.passed(k), target_.copy());
}

void Transit::carry_by_peer(std::byte* to, const std::byte* from, u64 bytes) {
  const gpu::Scope at_source(source_.device());
  const gpu::Event ready = source_.mark(source_.copy());
  {
    const gpu::Scope at_target(target_.device());
    gpu::wait(target_.copy(), ready);
    gpu::copy_peer(to, target_.device(), from, source_.device(), bytes, target_.copy());
    gpu::record(target_.passed(0), target_.copy());
  }
  gpu::wait(source_.copy(), target_.passed(0));
}

void conclude(std::unique_ptr<Transit> transit, bool wait) {
  for (Port* port : {&transit->source(), &transit->target()}) {
    const gpu::Scope scope(port->device());
    wait ? port->finish() : port->join();
  }
  if (wait) return transit->on_arrival();
  const gpu::Scope scope(transit->target().device());
  const gpu::Event done = transit->target().mark(transit->target().caller());
  UnderWay::get().add({std::move(transit), done});
}

void synchronize() {
  UnderWay::get().retire([](std::size_t) { return true; });
  UnderWay::get().throw_failure();
}

}  // namespace widelane
