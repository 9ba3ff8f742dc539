// The few calls of cuBLASLt that are needed, declared here so that building needs no copy of it.
#include <cuda_runtime_api.h>
#include <library_types.h>

#include <cstdint>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "codec/calibrated/products.hpp"
#include "core/shared_library.hpp"

namespace widelane::calibrated {
namespace {

constexpr int kCompute32F = 68;
constexpr int kTransposeA = 3;
constexpr int kBatchCount = 5;
constexpr int kBatchStride = 6;

struct Calls {
  int (*create)(void**);
  int (*create_operation)(void**, int, cudaDataType);
  int (*set_operation)(void*, int, const void*, std::size_t);
  int (*destroy_operation)(void*);
  int (*create_layout)(void**, cudaDataType, std::uint64_t, std::uint64_t, std::int64_t);
  int (*set_layout)(void*, int, const void*, std::size_t);
  int (*destroy_layout)(void*);
  int (*matmul)(void*, void*, const void*, const void*, void*, const void*, void*, const void*,
                const void*, void*, void*, void*, const void*, void*, std::size_t, void*);
  const char* (*status_text)(int);

  bool find_in(const SharedLibrary& library) {
    return library.find("cublasLtCreate", create) &&
           library.find("cublasLtMatmulDescCreate", create_operation) &&
           library.find("cublasLtMatmulDescSetAttribute", set_operation) &&
           library.find("cublasLtMatmulDescDestroy", destroy_operation) &&
           library.find("cublasLtMatrixLayoutCreate", create_layout) &&
           library.find("cublasLtMatrixLayoutSetAttribute", set_layout) &&
           library.find("cublasLtMatrixLayoutDestroy", destroy_layout) &&
           library.find("cublasLtMatmul", matmul) &&
           library.find("cublasLtGetStatusString", status_text);
  }
};

Calls find_calls() {
  Calls calls{};
  for (const auto condition : {SharedLibrary::If::kAlreadyLoaded, SharedLibrary::If::kFound}) {
    for (const char* name : {"libcublasLt.so.13", "libcublasLt.so.12"}) {
      if (calls.find_in(SharedLibrary(name, condition))) return calls;
    }
  }
  throw Error(
      "calibrated needs cuBLASLt 12 or 13 on a GPU: import torch first, or put the folder of "
      "libcublasLt.so.13 on LD_LIBRARY_PATH");
}

const Calls& calls() {
  static const Calls found = find_calls();
  return found;
}

void require(int status) {
  if (status != 0) throw Error(std::string("cuBLASLt failed: ") + calls().status_text(status));
}

void* handle_of_current_device() {
  static std::mutex mutex;
  static auto& handles = *new std::map<int, void*>;
  int device = 0;
  cudaGetDevice(&device);
  const std::lock_guard lock(mutex);
  void*& handle = handles[device];
  if (handle == nullptr) require(calls().create(&handle));
  return handle;
}

using Descriptor = std::unique_ptr<void, int (*)(void*)>;

Descriptor layout_of(const Product::Matrix& matrix, u32 rows, u32 columns, u32 batch) {
  void* made = nullptr;
  require(calls().create_layout(&made, CUDA_R_16F, columns, rows, matrix.row_stride));
  Descriptor layout(made, calls().destroy_layout);
  const std::int64_t stride = matrix.batch_stride;
  require(calls().set_layout(made, kBatchCount, &batch, sizeof batch));
  require(calls().set_layout(made, kBatchStride, &stride, sizeof stride));
  return layout;
}

}  // namespace

// cuBLASLt is column-major, so the row-major c = a b is computed as c^T = b^T a^T. It gets no
// workspace, which rules out the split-K algorithms that round partial sums.
void multiply_on_gpu(const Product& p, Stream stream) {
  void* made = nullptr;
  require(calls().create_operation(&made, kCompute32F, CUDA_R_32F));
  const Descriptor operation(made, calls().destroy_operation);
  const int transposed = p.b_is_transposed ? 1 : 0;
  require(calls().set_operation(made, kTransposeA, &transposed, sizeof transposed));
  const Descriptor a = layout_of(p.a, p.rows, p.depth, p.batch);
  const Descriptor b = p.b_is_transposed ? layout_of(p.b, p.columns, p.depth, p.batch)
                                         : layout_of(p.b, p.depth, p.columns, p.batch);
  const Descriptor c = layout_of(p.c, p.rows, p.columns, p.batch);
  require(calls().matmul(handle_of_current_device(), made, &kOne, p.b.data, b.get(), p.a.data,
                         a.get(), &kZero, p.c.data, c.get(), const_cast<void*>(p.c.data), c.get(),
                         nullptr, nullptr, 0, stream.handle));
}

}  // namespace widelane::calibrated
