// The threads that the CPU codecs share.
#pragma once

#include <cstddef>
#include <functional>

namespace widelane {

/// Calls task(0) to task(count - 1), starting them in that order, and returns when all are done. A
/// task must not throw. It runs in the default floating-point environment, whatever the caller's
/// is.
///
/// `bytes` is the size of the whole job: a small one is not worth waking a thread for. The calling
/// thread leaves the tasks to the others for the first `rest` seconds, which keeps its caches warm.
void parallel_for(std::size_t count, std::size_t bytes,
                  const std::function<void(std::size_t)>& task, double rest = 0);

/// Like parallel_for(), but with a thread for each task as far as the system allows. It suits tasks
/// that mostly wait.
void on_threads(std::size_t count, const std::function<void(std::size_t)>& task);

}  // namespace widelane
