// A pool of the encoding or decoding sessions of one device. Opening a session takes up to 100 ms,
// so they are reused.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>

#include "codec/video/hevc.hpp"
#include "codec/video/settings.hpp"

namespace widelane::video {

template <class Session>
class Pool {
 public:
  using Make = std::function<std::unique_ptr<Session>()>;

  Pool(u32 capacity, Make make) : capacity_(capacity), make_(std::move(make)) {}

  [[nodiscard]] u32 capacity() const { return capacity_; }

  /// Calls use(session) with exclusive use of a session. If no more can be opened, it waits for one
  /// that is in use, and throws Unavailable only if there is none. A session that throws is
  /// destroyed.
  template <class Use>
  void with_session(const Use& use) {
    std::unique_ptr<Session> session = take();
    try {
      use(*session);
    } catch (...) {
      session.reset();
      give_back(nullptr);
      throw;
    }
    give_back(std::move(session));
  }

  /// Returns a session for the caller to keep, which does not count towards the capacity. If no
  /// more can be opened, it gives away an idle one.
  std::unique_ptr<Session> own_session() {
    try {
      return make_();
    } catch (const Unavailable&) {
      const std::lock_guard lock(mutex_);
      if (idle_.empty()) throw;
      --held_;
      changed_.notify_all();
      return take_idle();
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  std::unique_ptr<Session> take_idle() {
    std::unique_ptr<Session> session = std::move(idle_.back());
    idle_.pop_back();
    return session;
  }

  std::unique_ptr<Session> take() {
    std::unique_lock lock(mutex_);
    for (bool was_refused = false; idle_.empty();) {
      const bool is_paused = was_refused || Clock::now() < refused_until_;
      if (is_paused && held_ == 0) throw Unavailable(refusal_);
      if (is_paused || held_ == capacity_) {
        changed_.wait(lock);
        continue;
      }
      ++held_;
      lock.unlock();
      try {
        return make_();
      } catch (const std::exception& error) {
        lock.lock();
        was_refused = true;
        refusal_ = error.what();
        refused_until_ = Clock::now() + settings.pause_after_refusal;
        --held_;
        changed_.notify_all();
      }
    }
    return take_idle();
  }

  void give_back(std::unique_ptr<Session> session) {
    const std::lock_guard lock(mutex_);
    if (session) {
      idle_.push_back(std::move(session));
    } else {
      --held_;
    }
    changed_.notify_all();
  }

  const u32 capacity_;
  const Make make_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::unique_ptr<Session>> idle_;
  u32 held_ = 0;  // The sessions that are idle, in use or being opened.
  std::string refusal_;
  Clock::time_point refused_until_;
};

}  // namespace widelane::video
