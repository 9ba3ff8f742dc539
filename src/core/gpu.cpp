#include "core/gpu.hpp"

#include <cuda_runtime_api.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <string>

#include "core/units.hpp"

namespace widelane {
namespace {

cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }
cudaEvent_t native(gpu::Event event) { return static_cast<cudaEvent_t>(event.handle); }

// Also clears the error, so that it is not blamed on a later launch.
bool succeeded(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
  return status == cudaSuccess;
}

void require(cudaError_t status, std::string_view action) {
  if (succeeded(status)) return;
  throw Error("CUDA could not " + std::string(action) + ": " + cudaGetErrorString(status));
}

// Restoring a device through the runtime would create a context on it, at hundreds of megabytes, in
// a thread that had none. The driver can restore no context.
struct Contexts {
  int (*get)(void**) = nullptr;
  int (*set)(void*) = nullptr;
};

const Contexts& contexts() {
  static const Contexts found = [] {
    Contexts calls;
    const auto find = [](const char* name, auto& call) {
      require(cudaGetDriverEntryPointByVersion(name, reinterpret_cast<void**>(&call), 12000,
                                               cudaEnableDefault),
              "find the driver's calls");
    };
    find("cuCtxGetCurrent", calls.get);
    find("cuCtxSetCurrent", calls.set);
    return calls;
  }();
  return found;
}

struct Census {
  int count = 0;
  std::string absence;
};

const Census& census() {
  static const Census found = [] {
    Census result;
    const cudaError_t status = cudaGetDeviceCount(&result.count);
    if (succeeded(status)) return result;
    return Census{0, status == cudaErrorInsufficientDriver
                         ? "no NVIDIA driver for CUDA " + std::to_string(CUDART_VERSION / 1000) +
                               " is installed"
                         : cudaGetErrorString(status)};
  }();
  return found;
}

cudaMemPool_t pool_of(Device device, gpu::Lifetime lifetime) {
  static std::mutex mutex;
  static auto& pools = *new std::map<std::pair<int, gpu::Lifetime>, cudaMemPool_t>;
  const std::lock_guard lock(mutex);
  cudaMemPool_t& pool = pools[{device.index, lifetime}];
  if (pool == nullptr) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location = {cudaMemLocationTypeDevice, device.index};
    require(cudaMemPoolCreate(&pool, &properties), "create a memory pool");
    std::uint64_t kept = lifetime == gpu::Lifetime::kCall ? 320 << 20 : 64 << 20;
    require(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept),
            "set up a memory pool");
  }
  return pool;
}

}  // namespace

int gpu_count() { return census().count; }

namespace gpu {

Scope::Scope(Device device) {
  if (!device.is_cuda()) return;
  if (device.index >= gpu_count()) {
    throw Error("cannot use " + name_of(device) + ": " +
                (gpu_count() == 0 ? census().absence
                                  : "the last GPU is cuda:" + std::to_string(gpu_count() - 1)));
  }
  contexts().get(&previous_);
  int current = -1;
  if (previous_ != nullptr) require(cudaGetDevice(&current), "find the current device");
  if (current == device.index) return;
  require(cudaSetDevice(device.index), "select the device");
  restore_ = contexts().set;
}

Scope::~Scope() {
  if (restore_ != nullptr) restore_(previous_);
}

std::string model_of(Device device) {
  const Scope scope(device);
  cudaDeviceProp properties{};
  require(cudaGetDeviceProperties(&properties, device.index), "describe the device");
  return properties.name;
}

Stream create_stream() {
  int lowest = 0;
  int highest = 0;
  require(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "read stream priorities");
  cudaStream_t stream = nullptr;
  require(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "create a stream");
  return {stream};
}

Event create_event() {
  cudaEvent_t event = nullptr;
  require(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return {event};
}

void record(Event event, Stream stream) {
  require(cudaEventRecord(native(event), native(stream)), "record an event");
}

void wait(Stream stream, Event event) {
  require(cudaStreamWaitEvent(native(stream), native(event)), "order two streams");
}

void synchronize(Stream stream) {
  require(cudaStreamSynchronize(native(stream)), "finish a stream's work");
}

void synchronize(Event event) {
  require(cudaEventSynchronize(native(event)), "finish a stream's work");
}

bool has_passed(Event event) {
  const cudaError_t status = cudaEventQuery(native(event));
  if (status != cudaErrorNotReady) require(status, "query an event");
  return succeeded(status);
}

bool is_capturing(Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  require(cudaStreamIsCapturing(native(stream), &status), "use the stream");
  return status != cudaStreamCaptureStatusNone;
}

std::function<void()> capture(const std::function<void(Stream)>& queue) {
  const std::shared_ptr<CUstream_st> stream(native(create_stream()), cudaStreamDestroy);
  require(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeRelaxed), "start a graph");
  cudaGraph_t made = nullptr;
  try {
    queue({stream.get()});
  } catch (...) {
    if (succeeded(cudaStreamEndCapture(stream.get(), &made))) cudaGraphDestroy(made);
    throw;
  }
  require(cudaStreamEndCapture(stream.get(), &made), "capture a graph");
  const std::shared_ptr<CUgraph_st> graph(made, cudaGraphDestroy);
  cudaGraphExec_t ready = nullptr;
  require(cudaGraphInstantiate(&ready, made), "prepare a graph");
  return [own = std::shared_ptr<CUgraphExec_st>(ready, cudaGraphExecDestroy)] {
    require(cudaGraphLaunch(own.get(), nullptr), "run a graph");
  };
}

int multiprocessors() {
  int device = 0;
  int count = 0;
  require(cudaGetDevice(&device), "find the current device");
  require(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device), "count SMs");
  return count;
}

void* current_context() {
  void* context = nullptr;
  contexts().get(&context);
  return context;
}

void release_on(Device device, const std::function<void()>& release) noexcept {
  if (!device.is_cuda()) return release();
  try {
    const Scope scope(device);
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    succeeded(cudaThreadExchangeStreamCaptureMode(&mode));
    release();
    succeeded(cudaThreadExchangeStreamCaptureMode(&mode));
  } catch (const Error&) {
    return;  // The process is exiting, or the device is lost with all that was on it.
  }
}

void drain(Device device, Stream stream) noexcept {
  release_on(device, [&] { succeeded(cudaStreamSynchronize(native(stream))); });
}

void drain(Device device) noexcept {
  release_on(device, [] { succeeded(cudaDeviceSynchronize()); });
}

void check_launch() {
  const cudaError_t status = cudaGetLastError();
  require(status, status == cudaErrorNoKernelImageForDevice
                      ? "start a kernel (Widelane needs compute capability 8.0 or later)"
                      : "start a kernel");
}

void copy(void* to, const void* from, std::size_t bytes, Stream stream) {
  if (bytes == 0) return;
  require(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(stream)), "queue a copy");
}

void clear(void* device_memory, std::size_t bytes, Stream stream) {
  require(cudaMemsetAsync(device_memory, 0, bytes, native(stream)), "clear memory");
}

void copy_peer(void* to, Device target, const void* from, Device source, std::size_t bytes,
               Stream stream) {
  require(cudaMemcpyPeerAsync(to, target.index, from, source.index, bytes, native(stream)),
          "queue a peer copy");
}

bool enable_peer(Device peer) {
  int device = 0;
  int possible = 0;
  require(cudaGetDevice(&device), "find the current device");
  require(cudaDeviceCanAccessPeer(&possible, device, peer.index), "query peer access");
  if (possible == 0) return false;
  const cudaError_t status = cudaDeviceEnablePeerAccess(peer.index, 0);
  if (!succeeded(status) && status != cudaErrorPeerAccessAlreadyEnabled) return false;
  const cudaMemAccessDesc access{{cudaMemLocationTypeDevice, device},
                                 cudaMemAccessFlagsProtReadWrite};
  return succeeded(cudaMemPoolSetAccess(pool_of(peer, Lifetime::kCall), &access, 1)) &&
         succeeded(cudaMemPoolSetAccess(pool_of(peer, Lifetime::kLasting), &access, 1));
}

void* allocate_pinned(std::size_t bytes) {
  void* data = nullptr;
  const cudaError_t status =
      cudaHostAlloc(&data, bytes, cudaHostAllocPortable | cudaHostAllocMapped);
  if (status != cudaErrorMemoryAllocation) require(status, "pin host memory");
  return succeeded(status) ? data : nullptr;
}

void free_pinned(void* data) noexcept { succeeded(cudaFreeHost(data)); }

void Free::operator()(std::byte* data) const noexcept {
  release_on(device, [&] { succeeded(cudaFreeAsync(data, native(stream))); });
}

Memory allocate(std::size_t bytes, Device device, Stream stream, Lifetime lifetime) {
  if (bytes == 0) return {};
  const Scope scope(device);
  void* data = nullptr;
  const cudaError_t status =
      cudaMallocFromPoolAsync(&data, bytes, pool_of(device, lifetime), native(stream));
  if (!succeeded(status) && status == cudaErrorMemoryAllocation) {
    throw OutOfMemory(name_of(device) + " is out of memory: " + format_bytes(bytes) +
                      " more are needed");
  }
  require(status, "allocate memory");
  return {static_cast<std::byte*>(data), Free{device, stream}};
}

std::shared_ptr<std::byte> allocate_unpooled(std::size_t bytes, Device device) {
  void* data = nullptr;
  require(cudaMalloc(&data, bytes), "allocate memory");
  return {static_cast<std::byte*>(data),
          [device](std::byte* own) { release_on(device, [own] { succeeded(cudaFree(own)); }); }};
}

}  // namespace gpu
}  // namespace widelane
