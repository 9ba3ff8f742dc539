#include "core/gpu_absent.hpp"

#include "core/gpu.hpp"
#include "core/strided.hpp"

namespace widelane {

int gpu_count() { return 0; }
void set_allocator(std::shared_ptr<Allocator>) {}  // NOLINT(performance-unnecessary-value-param)
void launch_strided_copy(const StridedCopy&, Stream) { gpu::refuse(); }

namespace gpu {

Scope::Scope(Device device) {
  if (!device.is_cuda()) return;
  throw Error("cannot use " + name_of(device) + ": " + kBuiltWithoutCuda);
}
Scope::~Scope() = default;

std::string model_of(Device) { refuse(); }
int highest_priority() { refuse(); }
Stream create_stream() { refuse(); }
Event create_event(bool) { refuse(); }
void record(Event, Stream) { refuse(); }
void wait(Stream, Event) { refuse(); }
void synchronize(Stream) { refuse(); }
void synchronize(Event) { refuse(); }
bool has_passed(Event) { refuse(); }
double seconds_between(Event, Event) { refuse(); }
std::uint64_t capture_of(Stream) { refuse(); }
std::function<void()> capture(const std::function<void(Stream)>&, Stream) { refuse(); }
int multiprocessors() { refuse(); }
std::size_t total_memory() { refuse(); }
void* current_context() { refuse(); }
void drain(Device) noexcept {}
void drain(Device, Stream) noexcept {}
void release_on(Device, const std::function<void()>& release) noexcept { release(); }
void dedicate_thread(Device) noexcept {}
std::shared_ptr<void> trace(const std::function<std::string()>&) { return {}; }
void clear(void*, std::size_t, Stream) { refuse(); }
void copy(void*, const void*, std::size_t, Stream) { refuse(); }
void copy_peer(void*, Device, const void*, Device, std::size_t, Stream) { refuse(); }
bool enable_peer(Device) { refuse(); }
void load_kernels() { refuse(); }
void queue(std::span<const WordOperation>, Stream) { refuse(); }
std::shared_ptr<void> pin(std::span<std::byte>, Device) { refuse(); }
void* allocate_pinned(std::size_t) { refuse(); }
void free_pinned(void*) noexcept {}
std::shared_ptr<std::byte> allocate_pinned_gently(std::size_t, std::size_t) { refuse(); }
void Free::operator()(std::byte*) const noexcept {}
Memory allocate(std::size_t, Device, Stream, Lifetime) { refuse(); }
std::shared_ptr<std::byte> allocate_unpooled(std::size_t, Device) { refuse(); }

}  // namespace gpu
}  // namespace widelane
