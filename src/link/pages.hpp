#pragma once

#include "link/pipelines.hpp"
#include "widelane/paged.hpp"

namespace widelane {

/// Refuses layers that differ in device or block size, and a range that their blocks do not hold.
void validate(const PagedKv& kv, TokenRange range, bool is_written);
/// The host, if there are no layers.
Device device_of(const PagedKv& kv);
std::size_t bytes_a_token(const PagedKv& kv);

/// decode_pages(), which need not verify raw frames if their bytes `are_checked` already.
void restore_pages(const PagedFrames& frames, TokenRange range, const PagedCoding& coding,
                   const PagedKv& kv, TokenRange wanted, bool are_checked);

/// Between `tensor.blocks` and a frame on the host.
Frame encode_blocks(FrameInfo info, const GpuEnd& tensor);
void decode_blocks(const Frame& frame, const GpuEnd& tensor);

/// A copy of a frame, in the memory of a GPU.
Frame copy_to_gpu(const Frame& frame, Device device);

}  // namespace widelane
