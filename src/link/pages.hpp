#pragma once

#include "widelane/paged.hpp"

namespace widelane {

/// Refuses layers that differ in device or block size, and a range that their blocks do not hold.
void validate(const PagedKv& kv, TokenRange range, bool is_written);
/// The host, if there are no layers.
Device device_of(const PagedKv& kv);
std::size_t bytes_a_token(const PagedKv& kv);

/// A copy of a frame, in the memory of a GPU.
Frame copy_to_gpu(const Frame& frame, Device device);

}  // namespace widelane
