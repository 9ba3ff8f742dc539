#include "widelane/buffer.hpp"

#include <new>

#include "core/gpu.hpp"

namespace widelane {
namespace {

// The alignment that DLPack recommends. JAX copies an array that is less aligned.
constexpr std::align_val_t kAlignment{256};

}  // namespace

void require_device(Device device) {
  // A Scope explains why a GPU is missing. For one that exists, it would create a context.
  if (device.index >= gpu_count()) const gpu::Scope refusal(device);
}

std::shared_ptr<std::byte> allocate_buffer(std::size_t bytes, Device device) {
  require_device(device);
  if (!device.is_cuda()) {
    return {static_cast<std::byte*>(::operator new(bytes, kAlignment)),
            [](std::byte* data) { ::operator delete(data, kAlignment); }};
  }
  if (bytes == 0) return {};
  gpu::Memory memory = gpu::allocate(bytes, device, {}, gpu::Lifetime::kLasting);
  const gpu::Free free = memory.get_deleter();
  return std::shared_ptr<std::byte>(memory.release(), [free](std::byte* data) {
    gpu::drain(free.device);
    free(data);
  });
}

}  // namespace widelane
