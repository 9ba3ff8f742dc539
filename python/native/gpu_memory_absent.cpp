#include "gpu_memory.hpp"

namespace widelane::python {

std::shared_ptr<void> allocate_on_gpu(std::size_t /*bytes*/, Device device) {
  throw Error("cannot allocate on " + name_of(device) + ": Widelane was built without CUDA");
}

}  // namespace widelane::python
