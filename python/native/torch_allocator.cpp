// Torch's allocator, through the C interface that it keeps stable for compiled models. That ties
// the wheel to no release of torch, and needs no GIL.
#include "torch_allocator.hpp"

#include <dlfcn.h>

#include <cstdint>

#include "widelane/memory.hpp"

namespace widelane::python {
namespace {

class TorchAllocator final : public Allocator {
 public:
  bool find_in(void* library) {
    const auto find = [library](const char* name, auto& call) {
      call = reinterpret_cast<std::remove_reference_t<decltype(call)>>(dlsym(library, name));
      return call != nullptr;
    };
    return find("aoti_torch_create_cuda_stream_guard", enter_stream_) &&
           find("aoti_torch_delete_cuda_stream_guard", leave_stream_) &&
           find("aoti_torch_cuda_caching_allocator_raw_alloc", allocate_) &&
           find("aoti_torch_cuda_caching_allocator_raw_delete", free_);
  }

  // Torch allocates for the thread's current stream. Its calls return 0 if they succeed.
  void* allocate(std::size_t bytes, Device device, Stream stream) override {
    void* guard = nullptr;
    if (enter_stream_(stream.handle, device.index, &guard) != 0)
      throw Error("torch cannot use the stream");
    void* data = nullptr;
    const bool has_room = allocate_(bytes, &data) == 0;
    leave_stream_(guard);
    return has_room ? data : nullptr;
  }

  void deallocate(void* data, std::size_t /*bytes*/, Device /*device*/,
                  Stream /*stream*/) noexcept override {
    free_(data);
  }

 private:
  std::int32_t (*enter_stream_)(void*, std::int32_t, void**) = nullptr;
  std::int32_t (*leave_stream_)(void*) = nullptr;
  std::int32_t (*allocate_)(std::uint64_t, void**) = nullptr;
  std::int32_t (*free_)(void*) = nullptr;
};

}  // namespace

bool use_torch_allocator() {
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  const auto allocator = std::make_shared<TorchAllocator>();
  if (library == nullptr || !allocator->find_in(library)) return false;
  set_allocator(allocator);
  return true;
}

}  // namespace widelane::python
