// Memory for tensors, for a caller that has no allocator of its own on the device.
#pragma once

#include <cstddef>
#include <memory>

#include "widelane/tensor.hpp"

namespace widelane {

/// Throws an Error that gives the reason if the device cannot be used: there is no such GPU, no
/// driver, or no CUDA in this build. It does not create a CUDA context.
WIDELANE_API void require_device(Device device);

/// Allocates uninitialised memory on the host or a GPU, aligned to 256 bytes. On a GPU it is ready
/// for use on the default stream, and throws OutOfMemory if there is no room. Freeing it there
/// first waits for the whole device, because any stream may still be using it.
WIDELANE_API std::shared_ptr<std::byte> allocate_buffer(std::size_t bytes, Device device);

/// Whether the view's strides are those of a dense, row-major array. The stride of an axis of
/// length one does not matter. The view must have a stride for each axis, or none.
WIDELANE_API bool has_dense_strides(const TensorView& view);

}  // namespace widelane
