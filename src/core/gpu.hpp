// The CUDA runtime as the rest of the library sees it: gpu.cpp, or gpu_absent.cpp in a build
// without CUDA. Every failure is an Error; the calls that release something never throw.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "widelane/memory.hpp"

namespace widelane::gpu {

/// Makes a device current on this thread until the scope ends. For the host it does nothing.
class Scope {
 public:
  explicit Scope(Device device);
  ~Scope();  // NOLINT(performance-trivially-destructible): only without CUDA.
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

 private:
  int (*restore_)(void*) = nullptr;
  void* previous_ = nullptr;  // The thread's context, if it had one.
};

/// Such as "NVIDIA GeForce RTX 4090".
std::string model_of(Device device);

struct Event {
  void* handle = nullptr;
};

// On the current device. Streams and events are made once and kept.
/// Lower numbers come first.
int highest_priority();
/// It has the highest priority.
Stream create_stream();
Event create_event(bool is_timed = false);
void record(Event event, Stream stream);
void wait(Stream stream, Event event);
void synchronize(Stream stream);
void synchronize(Event event);
bool has_passed(Event event);
/// For two timed events that have passed.
double seconds_between(Event earlier, Event later);
/// A number that no other capture has, or 0 if the stream is not being captured.
std::uint64_t capture_of(Stream stream);
inline bool is_capturing(Stream stream) { return capture_of(stream) != 0; }
/// Makes a graph of what `queue` puts on the stream that it is given. The result queues that on
/// `target`.
std::function<void()> capture(const std::function<void(Stream)>& queue, Stream target = {});
int multiprocessors();
std::size_t total_memory();
/// The driver's CUcontext.
void* current_context();
/// Throws if the kernel just launched could not start.
void check_launch();

/// Makes the kernels of one source file known to load_kernels(), by any one of them.
struct KernelFile {
  explicit KernelFile(const void* any_kernel) noexcept
      : kernel(any_kernel), earlier(std::exchange(last, this)) {}

  static inline constinit const KernelFile* last = nullptr;
  const void* kernel;
  const KernelFile* earlier;
};
/// Loads the kernels of every KernelFile. CUDA would load each at its first launch, and wait for
/// all the device's streams to do so.
void load_kernels();

/// Waits for everything on a device, whatever state it is in.
void drain(Device device) noexcept;
/// The same for one of its streams.
void drain(Device device, Stream stream) noexcept;
/// Runs clean-up with the device current, unless that is gone. A garbage collector may ask for it
/// during a graph's capture.
void release_on(Device device, const std::function<void()>& release) noexcept;

/// For a thread of our own: leaves the device current, and lets the thread use CUDA while another
/// captures a graph, which CUDA otherwise refuses.
void dedicate_thread(Device device) noexcept;

/// Opens an NVTX range, which ends on whichever thread drops the result. `name` is called only if a
/// profiler is attached.
std::shared_ptr<void> trace(const std::function<std::string()>& name);

/// Between any two of host and device memory.
void copy(void* to, const void* from, std::size_t bytes, Stream stream);
void clear(void* device_memory, std::size_t bytes, Stream stream);
void copy_peer(void* to, Device target, const void* from, Device source, std::size_t bytes,
               Stream stream);
/// Lets the current device reach the memory of `peer`, if the hardware and driver allow it.
bool enable_peer(Device peer);

/// Something that a stream does to a word of pinned memory by itself, without an SM.
struct WordOperation {
  enum class Kind : std::uint8_t {
    /// Holds the stream up until the word has the value. Nothing ends the wait but a write.
    kWait,
    /// Writes the value once all that the stream wrote before can be seen everywhere.
    kWrite,
  };

  Kind kind;
  std::uint32_t* word;
  std::uint32_t value;
};
inline constexpr std::size_t kMostWordOperations = 32;
/// Queues them in order. A graph can capture them.
void queue(std::span<const WordOperation> operations, Stream stream);

/// Page-locks memory that is already mapped, for as long as the result lasts. Every device then
/// reaches it at the host's address.
std::shared_ptr<void> pin(std::span<std::byte> memory, Device device);

/// Page-locked, and addressable by every device. Null when the system refuses.
void* allocate_pinned(std::size_t bytes);
void free_pinned(void* data) noexcept;
/// The same for large blocks. CUDA keeps every thread from launching kernels while it pins memory,
/// and nine tenths of that time are page faults. So this takes the faults first, outside CUDA, on
/// so many threads.
std::shared_ptr<std::byte> allocate_pinned_gently(std::size_t bytes, std::size_t threads = 1);

struct Free {
  Device device;
  Stream stream;
  /// The caller's allocator and the block's size, unless the block is from a pool of ours.
  std::shared_ptr<Allocator> allocator{};
  std::size_t bytes = 0;

  void operator()(std::byte* data) const noexcept;
};
using Memory = std::unique_ptr<std::byte, Free>;

/// Staging (kCall) comes from the caller's allocator, if there is one. What outlasts a call has a
/// pool of its own, because a CUDA pool that is over its quota frees all its idle memory whenever a
/// stream is waited for.
enum class Lifetime : bool { kCall, kLasting };

/// Device memory that is taken, and later given back, in the order of `stream`.
Memory allocate(std::size_t bytes, Device device, Stream stream,
                Lifetime lifetime = Lifetime::kCall);
/// Memory outside any pool, on the current device. To take or free it may wait for the device.
std::shared_ptr<std::byte> allocate_unpooled(std::size_t bytes, Device device);

}  // namespace widelane::gpu
