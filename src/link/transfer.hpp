// The inside of a Transfer, and the progress thread that drives those which nobody is waiting for.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <future>
#include <mutex>

#include "link/pipeline.hpp"
#include "widelane/transfer.hpp"

namespace widelane {

struct Transfer::State {
  /// `name` is for profilers.
  State(Mode how, Device from, Device to, const std::function<std::string()>& name);

  /// Starts a pipeline, before the transfer is published.
  void add(std::unique_ptr<Pipeline> pipeline);
  /// Waits for the end, and throws nothing.
  void await();
  /// Queues what it can, and ends the transfer if all has passed. Returns what it waits for
  /// otherwise.
  StreamEvent step(Pipeline::Send when);

  const Mode mode;
  const Device source, target;
  /// Work for the host once the pipelines have ended.
  std::vector<std::function<void()>> afterwards;
  /// Valid if there are no pipelines, but a thread of the store does the work and then calls
  /// step().
  std::shared_future<void> host_work;
  std::vector<std::optional<PagedFrames::value_type>> frames;
  std::exception_ptr failure;
  /// Threads in await(). The progress thread leaves the transfer to them.
  std::atomic<int> waiters = 0;
  std::atomic<bool> is_done = false, is_sealed = false, is_reported = false;

  /// Guards all that step() changes. It is never held while waiting for the GPU.
  std::mutex mutex;
  std::vector<std::unique_ptr<Pipeline>> pipelines;
  /// Dropped at the end. The progress thread's mutex guards them.
  std::vector<std::shared_ptr<const void>> owners;
};

using StatePtr = std::shared_ptr<Transfer::State>;

/// Waits for a blocking transfer and throws its failure, or hands another to the progress thread.
Transfer publish(const StatePtr& state);

/// Waits for earlier transfers until `bytes` more of staging fit under the limit at both ends.
void wait_for_staging(const Path& path, u64 bytes);
/// Returns false if no transfer is under way at either end.
bool wait_for_oldest(const Path& path);

}  // namespace widelane
