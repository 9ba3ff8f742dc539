#include "link/transit.hpp"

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
    transit->source.settle();
    transit->target.settle();
    check(transit->target.mailbox().status);
    if (transit->on_arrival) transit->on_arrival();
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

PinnedBlock admit(u64 pinned_bytes, Device device) {
  UnderWay::get().retire([](std::size_t count) { return count >= kMostUnderWay; });
  UnderWay::get().throw_failure();
  const gpu::Scope scope(device);
  return take_pinned(pinned_bytes);
}

}  // namespace

PinnedBlock take_pinned(u64 bytes) {
  if (!pinned_pool_has_room(bytes)) {
    UnderWay::get().retire([bytes](std::size_t) { return !pinned_pool_has_room(bytes); });
  }
  return PinnedBlock(bytes);
}

Transit::Transit(u64 pinned_bytes, const GpuEnd& from, const GpuEnd& to)
    : pinned(admit(pinned_bytes, from.device)),
      source(from.device, from.stream),
      target(to.device, to.stream) {}

void Transit::carry(std::byte* to, std::byte* via, const std::byte* from, u64 bytes,
                    u64 piece) const {
  if (via == nullptr) {
    const gpu::Event ready = [&] {
      const gpu::Scope scope(source.device());
      return source.mark(source.copy());
    }();
    const gpu::Event read = [&] {
      const gpu::Scope scope(target.device());
      gpu::wait(target.copy(), ready);
      gpu::copy_peer(to, target.device(), from, source.device(), bytes, target.copy());
      return target.mark(target.copy());
    }();
    const gpu::Scope scope(source.device());
    return gpu::wait(source.copy(), read);
  }
  piece = pad_for_copy(ceil_div(bytes, greater<u64>((bytes + piece / 2) / piece, 1)));
  for (u64 at = 0; at < bytes; at += piece) {
    const u64 length = lesser(piece, bytes - at);
    const gpu::Event landed = [&] {
      const gpu::Scope scope(source.device());
      gpu::copy(via + at, from + at, length, source.copy());
      return source.mark(source.copy());
    }();
    const gpu::Scope scope(target.device());
    gpu::wait(target.copy(), landed);
    gpu::copy(to + at, via + at, length, target.copy());
  }
}

u64 piece_for(u64 bytes) {
  return pad_for_copy(1 + static_cast<u64>(std::sqrt(static_cast<double>(bytes) *
                                                     static_cast<double>(link_tuning.copy_gap))));
}

void conclude(std::unique_ptr<Transit> transit, bool wait) {
  {
    const gpu::Scope scope(transit->source.device());
    transit->source.join();
  }
  const gpu::Scope scope(transit->target.device());
  transit->target.join();
  const gpu::Event done = transit->target.mark(transit->target.caller());
  Queued move{std::move(transit), done};
  if (wait) return move.await();
  UnderWay::get().add(std::move(move));
}

void synchronize() {
  UnderWay::get().retire([](std::size_t) { return true; });
  UnderWay::get().throw_failure();
}

}  // namespace widelane
