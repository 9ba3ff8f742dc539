#pragma once

#include "link/mode.hpp"
#include "widelane/transfer.hpp"

namespace widelane {

/// Refuses layers that differ in device or, within a group, in block size, and a range that their
/// blocks do not hold.
void validate(const PagedKv& kv, TokenRange range, bool is_written);
/// The host, if there are no layers.
Device device_of(const PagedKv& kv);
std::size_t bytes_a_token(const PagedKv& kv);

Transfer save_pages(const PagedKv& kv, TokenRange range, const PagedCoding& coding,
                    const KvTokens& tokens, Mode mode);
/// The CPU does not verify raw frames again if their bytes `are_checked` already.
Transfer restore_pages(const PagedFrames& frames, TokenRange range, const PagedCoding& coding,
                       const PagedKv& kv, TokenRange wanted, Mode mode, bool are_checked);

/// A copy of a frame, in the memory of a GPU.
Frame copy_to_gpu(const Frame& frame, Device device);

}  // namespace widelane
