#include <cuda_runtime_api.h>

#include <string>

#include "gpu_memory.hpp"

namespace widelane::python {

std::shared_ptr<void> allocate_on_gpu(std::size_t bytes, Device device) {
  void* data = nullptr;
  int previous = 0;
  cudaError_t status = cudaGetDevice(&previous);
  if (status == cudaSuccess) status = cudaSetDevice(device.index);
  if (status == cudaSuccess) {
    status = cudaMalloc(&data, bytes);
    cudaSetDevice(previous);
  }
  if (status != cudaSuccess) {
    cudaGetLastError();  // Else the next kernel launch would take the blame.
    throw Error("cannot allocate " + std::to_string(bytes) + " bytes on " + name_of(device) + ": " +
                cudaGetErrorString(status));
  }
  return {data, cudaFree};
}

}  // namespace widelane::python
