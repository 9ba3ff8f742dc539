// GPU memory for arrays that no framework's allocator owns.
#pragma once

#include <cstddef>
#include <memory>

#include "widelane/tensor.hpp"

namespace widelane::python {

/// Freeing it waits for the whole GPU, so a consumer may use it on any stream.
std::shared_ptr<void> allocate_on_gpu(std::size_t bytes, Device device);

}  // namespace widelane::python
