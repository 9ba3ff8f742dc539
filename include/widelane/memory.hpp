// Where transfers get their memory: staging on a GPU, and pinned memory on the host.
#pragma once

#include <cstddef>
#include <memory>

#include "widelane/tensor.hpp"

namespace widelane {

/// A stream-ordered allocator of device memory, such as a framework's. Any thread may call it, with
/// the device current.
class WIDELANE_API Allocator {
 public:
  virtual ~Allocator() = default;

  /// Returns memory, aligned to 256 bytes, for the work that is queued on `stream` from now on.
  /// Returns null if there is no room.
  virtual void* allocate(std::size_t bytes, Device device, Stream stream) = 0;
  /// `stream` is the one that allocate() was given. The work already queued on it may still use the
  /// memory, and no other work does.
  virtual void deallocate(void* data, std::size_t bytes, Device device, Stream stream) noexcept = 0;
};

/// Staging is taken from `allocator` from now on. With null, which is the default, it comes from a
/// CUDA memory pool that keeps up to 320 MiB for reuse.
WIDELANE_API void set_allocator(std::shared_ptr<Allocator> allocator);

/// The most staging that queued transfers hold together on one GPU. A call that would pass it waits
/// for the oldest of them. The default is WIDELANE_STAGING_LIMIT (such as "1GiB"), or else an
/// eighth of the GPU's memory.
WIDELANE_API std::size_t staging_limit(Device device);
/// Applies to every GPU. 0 restores the default.
WIDELANE_API void set_staging_limit(std::size_t bytes);

struct PinnedMemory {
  std::size_t in_use = 0;    ///< Held by frames and by moves under way.
  std::size_t reserved = 0;  ///< That, and what is kept for reuse. Never above the limit.
  std::size_t limit = 0;
};

WIDELANE_API PinnedMemory pinned_memory();
/// Caps the pool, and frees what is idle above the cap. The default is WIDELANE_PINNED_LIMIT (such
/// as "8GiB"), or else half of the machine's memory. A call that needs more throws OutOfMemory.
WIDELANE_API void set_pinned_limit(std::size_t bytes);
/// Grows the pool now, if need be, so that `bytes` more of frames fit in it without growing again.
/// Every GPU can use the memory; `device` only says whose CUDA context pins it.
WIDELANE_API void reserve_pinned(std::size_t bytes, Device device = Device::cuda());
/// Pins exactly so much memory, for data that stays for long, such as a model's weights. It counts
/// against the cap. Freeing it waits for `device`, and returns it to the system.
WIDELANE_API std::shared_ptr<std::byte> allocate_pinned(std::size_t bytes,
                                                        Device device = Device::cuda());

}  // namespace widelane
