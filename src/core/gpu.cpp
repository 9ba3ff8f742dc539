#include "core/gpu.hpp"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <nvtx3/nvToolsExt.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cassert>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "core/portable.hpp"
#include "core/threads.hpp"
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

// Explains why this build has no kernels for the current device, and what to do about it.
std::string advice_on_missing_kernels() {
  int device = 0;
  int major = 0;
  int minor = 0;
  succeeded(cudaGetDevice(&device));
  succeeded(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  succeeded(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
  const std::string card = name_of(Device::cuda(device)) + " has compute capability " +
                           std::to_string(major) + "." + std::to_string(minor);
  if (major < 8) return card + ", and Widelane needs 8.0 or later";
  return card +
         ", but this Widelane was built for the CUDA architectures " WIDELANE_GPUS
         ". Build it again on this machine, or with CUDAARCHS=" +
         std::to_string(10 * major + minor) + " in the environment";
}

void require(cudaError_t status, std::string_view action) {
  if (succeeded(status)) return;
  std::string message = "CUDA could not " + std::string(action) + ": " + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    message += ". " + advice_on_missing_kernels();
  }
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  throw Error(message);
}

// The driver and the runtime number their errors alike.
void require(CUresult status, std::string_view action) {
  require(static_cast<cudaError_t>(status), action);
}

template <class Call>
Call* driver_call(const char* name) {
  void* call = nullptr;
  require(cudaGetDriverEntryPointByVersion(name, &call, 12040, cudaEnableDefault),
          "find the driver's calls");
  if (call == nullptr) throw Error("this NVIDIA driver has no " + std::string(name));
  return reinterpret_cast<Call*>(call);
}

// Restoring a device through the runtime would create a context on it, at hundreds of megabytes, in
// a thread that had none. The driver can restore no context.
struct Contexts {
  int (*get)(void**) = nullptr;
  int (*set)(void*) = nullptr;
};

const Contexts& contexts() {
  static const Contexts found{driver_call<int(void**)>("cuCtxGetCurrent"),
                              driver_call<int(void*)>("cuCtxSetCurrent")};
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
    // CUDA would otherwise make one stream wait for another, to reuse the memory that this has
    // freed.
    int is_allowed = 0;
    require(cudaMemPoolSetAttribute(pool, cudaMemPoolReuseAllowInternalDependencies, &is_allowed),
            "set up a memory pool");
  }
  return pool;
}

struct CallersAllocator {
  std::mutex mutex;
  std::shared_ptr<Allocator> current;

  static CallersAllocator& get() {
    static auto& instance = *new CallersAllocator;  // Transfers may outlast static objects.
    return instance;
  }
};

std::shared_ptr<Allocator> callers_allocator() {
  const std::lock_guard lock(CallersAllocator::get().mutex);
  return CallersAllocator::get().current;
}

// Under WSL2 a GPU sees registered memory at another address, which our kernels do not allow for.
bool can_register_memory() {
  int device = 0;
  int same_address = 0;
  require(cudaGetDevice(&device), "find the current device");
  return succeeded(cudaDeviceGetAttribute(&same_address,
                                          cudaDevAttrCanUseHostPointerForRegisteredMem, device)) &&
         same_address != 0;
}

}  // namespace

int gpu_count() { return census().count; }

void set_allocator(std::shared_ptr<Allocator> allocator) {
  const std::lock_guard lock(CallersAllocator::get().mutex);
  CallersAllocator::get().current.swap(allocator);
}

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

int highest_priority() {
  static const int kHighest = [] {
    int highest = 0;
    require(cudaDeviceGetStreamPriorityRange(nullptr, &highest), "read stream priorities");
    return highest;
  }();
  return kHighest;
}

Stream create_stream() {
  cudaStream_t stream = nullptr;
  require(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest_priority()),
          "create a stream");
  return {stream};
}

Event create_event(bool is_timed) {
  cudaEvent_t event = nullptr;
  require(cudaEventCreateWithFlags(&event, is_timed ? cudaEventDefault : cudaEventDisableTiming),
          "create an event");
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

double seconds_between(Event earlier, Event later) {
  float milliseconds = 0;
  require(cudaEventElapsedTime(&milliseconds, native(earlier), native(later)), "time an event");
  return milliseconds / 1e3;
}

std::uint64_t capture_of(Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  require(cudaStreamGetCaptureInfo(native(stream), &status, &id), "use the stream");
  return status == cudaStreamCaptureStatusNone ? 0 : id + 1;
}

std::function<void()> capture(const std::function<void(Stream)>& queue, Stream target) {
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
  return [own = std::shared_ptr<CUgraphExec_st>(ready, cudaGraphExecDestroy), target] {
    require(cudaGraphLaunch(own.get(), native(target)), "run a graph");
  };
}

int multiprocessors() {
  int device = 0;
  int count = 0;
  require(cudaGetDevice(&device), "find the current device");
  require(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device), "count SMs");
  return count;
}

std::size_t total_memory() {
  std::size_t free = 0;
  std::size_t total = 0;
  require(cudaMemGetInfo(&free, &total), "read the size of the device's memory");
  return total;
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

void dedicate_thread(Device device) noexcept {
  thread_local Device current;
  if (std::exchange(current, device) == device) return;
  succeeded(cudaSetDevice(device.index));
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  succeeded(cudaThreadExchangeStreamCaptureMode(&mode));
}

std::shared_ptr<void> trace(const std::function<std::string()>& name) {
  static auto* const kDomain = nvtxDomainCreateA("Widelane");  // Null without a profiler.
  if (kDomain == nullptr) return {};
  const std::string text = name();
  nvtxEventAttributes_t attributes{};
  attributes.version = NVTX_VERSION;
  attributes.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
  attributes.message.ascii = text.c_str();
  const nvtxRangeId_t range = nvtxDomainRangeStartEx(kDomain, &attributes);
  return {kDomain, [range](nvtxDomainHandle_t domain) { nvtxDomainRangeEnd(domain, range); }};
}

void check_launch() { require(cudaGetLastError(), "start a kernel"); }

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

void load_kernels() {
  static auto* const kModuleOf = driver_call<decltype(cuFuncGetModule)>("cuFuncGetModule");
  static auto* const kCount =
      driver_call<decltype(cuModuleGetFunctionCount)>("cuModuleGetFunctionCount");
  static auto* const kList =
      driver_call<decltype(cuModuleEnumerateFunctions)>("cuModuleEnumerateFunctions");
  static auto* const kLoad = driver_call<decltype(cuFuncLoad)>("cuFuncLoad");
  for (const KernelFile* file = KernelFile::last; file != nullptr; file = file->earlier) {
    CUfunction known = nullptr;
    CUmodule module = nullptr;
    unsigned count = 0;
    require(cudaGetFuncBySymbol(&known, file->kernel), "find a kernel");
    require(kModuleOf(&module, known), "find a kernel's module");
    require(kCount(&count, module), "count a module's kernels");
    std::vector<CUfunction> kernels(count);
    require(kList(kernels.data(), count, module), "list a module's kernels");
    for (CUfunction kernel : kernels) require(kLoad(kernel), "load a kernel");
  }
}

void queue(std::span<const WordOperation> operations, Stream stream) {
  static auto* const kQueue = driver_call<decltype(cuStreamBatchMemOp)>("cuStreamBatchMemOp");
  assert(operations.size() <= kMostWordOperations);
  if (operations.empty()) return;
  std::array<CUstreamBatchMemOpParams, kMostWordOperations> batch{};
  for (std::size_t i = 0; i < operations.size(); ++i) {
    const auto [kind, word, value] = operations[i];
    const auto describe = [&](auto& fields, CUstreamBatchMemOpType type, unsigned flags) {
      fields.operation = type;
      fields.address = reinterpret_cast<CUdeviceptr>(word);
      fields.value = value;
      fields.flags = flags;
    };
    if (kind == WordOperation::Kind::kWait) {
      describe(batch[i].waitValue, CU_STREAM_MEM_OP_WAIT_VALUE_32, CU_STREAM_WAIT_VALUE_EQ);
    } else {
      describe(batch[i].writeValue, CU_STREAM_MEM_OP_WRITE_VALUE_32, CU_STREAM_WRITE_VALUE_DEFAULT);
    }
  }
  require(kQueue(native(stream), operations.size(), batch.data(), 0),
          "queue a wait for a word of host memory");
}

std::shared_ptr<void> pin(std::span<std::byte> memory, Device device) {
  const Scope scope(device);
  if (!can_register_memory())
    throw Error("this system, like WSL2, cannot give a GPU shared memory at the host's address");
  require(cudaHostRegister(memory.data(), memory.size(),
                           cudaHostRegisterPortable | cudaHostRegisterMapped),
          "pin " + format_bytes(memory.size()) + " of shared memory");
  return {memory.data(), [device](void* data) {
            release_on(device, [data] { succeeded(cudaHostUnregister(data)); });
          }};
}

void* allocate_pinned(std::size_t bytes) {
  void* data = nullptr;
  const cudaError_t status =
      cudaHostAlloc(&data, bytes, cudaHostAllocPortable | cudaHostAllocMapped);
  if (status != cudaErrorMemoryAllocation) require(status, "pin host memory");
  return succeeded(status) ? data : nullptr;
}

void free_pinned(void* data) noexcept { succeeded(cudaFreeHost(data)); }

std::shared_ptr<std::byte> allocate_pinned_gently(std::size_t bytes, std::size_t threads) {
  // Shared pages stay readable in a forked child without being copied, as those of CUDA's own do.
  void* mapped = can_register_memory() ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                              MAP_SHARED | MAP_ANONYMOUS, -1, 0)
                                       : MAP_FAILED;
  if (mapped != MAP_FAILED) {
    auto* data = static_cast<std::byte*>(mapped);
    // MAP_POPULATE would hold a lock that every other thread's mmap needs.
    const std::size_t page = sysconf(_SC_PAGESIZE);
    const std::size_t share = ceil_div(ceil_div(bytes, page), threads) * page;
    on_threads(threads, [&](std::size_t thread) {
      const std::size_t end = lesser(bytes, (thread + 1) * share);
      for (std::size_t at = thread * share; at < end; at += page) data[at] = {};
    });
    if (succeeded(
            cudaHostRegister(data, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped))) {
      int device = 0;
      succeeded(cudaGetDevice(&device));
      return {data, [bytes, device](std::byte* own) {
                release_on({device}, [own] { succeeded(cudaHostUnregister(own)); });
                munmap(own, bytes);
              }};
    }
    munmap(data, bytes);
  }
  auto* data = static_cast<std::byte*>(allocate_pinned(bytes));
  if (data == nullptr) return {};
  return {data, free_pinned};
}

void Free::operator()(std::byte* data) const noexcept {
  release_on(device, [&] {
    if (allocator) return allocator->deallocate(data, bytes, device, stream);
    succeeded(cudaFreeAsync(data, native(stream)));
  });
}

Memory allocate(std::size_t bytes, Device device, Stream stream, Lifetime lifetime) {
  if (bytes == 0) return {};
  const Scope scope(device);
  Free free{device, stream, lifetime == Lifetime::kCall ? callers_allocator() : nullptr, bytes};
  void* data = nullptr;
  if (free.allocator) {
    data = free.allocator->allocate(bytes, device, stream);
  } else {
    const cudaError_t status =
        cudaMallocFromPoolAsync(&data, bytes, pool_of(device, lifetime), native(stream));
    if (status != cudaErrorMemoryAllocation) require(status, "allocate memory");
    if (!succeeded(status)) data = nullptr;
  }
  if (data == nullptr) {
    throw OutOfMemory(name_of(device) + " is out of memory: " + format_bytes(bytes) +
                      " more are needed");
  }
  return {static_cast<std::byte*>(data), std::move(free)};
}

std::shared_ptr<std::byte> allocate_unpooled(std::size_t bytes, Device device) {
  void* data = nullptr;
  require(cudaMalloc(&data, bytes), "allocate memory");
  return {static_cast<std::byte*>(data),
          [device](std::byte* own) { release_on(device, [own] { succeeded(cudaFree(own)); }); }};
}

}  // namespace gpu
}  // namespace widelane
