#include <array>
#include <cstdlib>
#include <string>

#include "codec/calibrated/products.hpp"
#include "core/shared_library.hpp"

namespace widelane::calibrated {
namespace {

// Every BLAS has the Fortran interface. Its last two arguments are the hidden lengths of the
// character arguments.
using Sgemm = void(const char*, const char*, const int*, const int*, const int*, const float*,
                   const float*, const int*, const float*, const int*, const float*, float*,
                   const int*, std::size_t, std::size_t);

Sgemm* find_sgemm() {
  Sgemm* sgemm = nullptr;
  if (const char* name = std::getenv("WIDELANE_BLAS"); name != nullptr && *name != 0) {
    if (SharedLibrary(name).find("sgemm_", sgemm)) return sgemm;
    throw Error("WIDELANE_BLAS is '" + std::string(name) + "', which is no library with sgemm_");
  }
  // Prefer torch's BLAS if it is loaded: a second pool of spinning threads would slow both down.
  if (SharedLibrary("libtorch_cpu.so", SharedLibrary::If::kAlreadyLoaded).find("sgemm_", sgemm)) {
    return sgemm;
  }
  for (const char* name : {"libopenblas.so.0", "libmkl_rt.so.2", "libblis.so.4", "libblas.so.3"}) {
    if (SharedLibrary(name).find("sgemm_", sgemm)) return sgemm;
  }
  throw Error(
      "calibrated needs a BLAS on the CPU: install OpenBLAS (Debian's libopenblas0), or set "
      "WIDELANE_BLAS to a library's path");
}

}  // namespace

void multiply_on_cpu(const Product& p) {
  static Sgemm* const sgemm = find_sgemm();
  const auto ints = [](u32 a, u32 b, u32 c) {
    return std::array{static_cast<int>(a), static_cast<int>(b), static_cast<int>(c)};
  };
  // BLAS is column-major, so the row-major c = a b is computed as c^T = b^T a^T.
  const auto [m, n, k] = ints(p.columns, p.rows, p.depth);
  const auto [lda, ldb, ldc] = ints(p.a.row_stride, p.b.row_stride, p.c.row_stride);
  for (u64 i = 0; i < p.batch; ++i) {
    const auto start = [i](const Product::Matrix& matrix) {
      return static_cast<const float*>(matrix.data) + i * matrix.batch_stride;
    };
    sgemm(p.b_is_transposed ? "T" : "N", "N", &m, &n, &k, &kOne, start(p.b), &ldb, start(p.a), &lda,
          &kZero, const_cast<float*>(start(p.c)), &ldc, 1, 1);
  }
}

}  // namespace widelane::calibrated
