// The matrix products (GEMMs) of a section, which BLAS or cuBLASLt carries out.
#pragma once

#include "codec/calibrated/section.hpp"

namespace widelane::calibrated {

/// c = a b for row-major matrices, `batch` times over.
struct Product {
  struct Matrix {
    const void* data;
    u32 row_stride;
    u32 batch_stride = 0;
  };

  u32 rows;
  u32 columns;
  u32 depth;
  Matrix a;
  Matrix b;
  Matrix c;
  bool b_is_transposed = false;
  u32 batch = 1;
};

inline constexpr float kOne = 1;
inline constexpr float kZero = 0;

/// Multiplies floats with the BLAS that WIDELANE_BLAS names, or else torch's, or else the system's.
void multiply_on_cpu(const Product& product);
/// Multiplies float16 with float accumulation, using cuBLASLt on the current device.
void multiply_on_gpu(const Product& product, Stream stream);

/// Multiplies each head of `rows` by its Fisher matrix, into `weighted`.
inline Product weighting(const Section& s) {
  const u32 size = s.head_size;
  return {.rows = s.tokens,
          .columns = size,
          .depth = size,
          .a = {s.rows, s.values(), size},
          .b = {s.fisher, size, size * size},
          .c = {s.weighted, s.basis_columns(), size},
          .batch = s.values() / size};
}

/// Projects `weighted` onto the basis, which gives the sketch and the coefficients. The basis is
/// orthonormal under the Fisher matrix, so encoding and decoding use the same copy of it. Its last
/// columns subtract what the token's features predict.
template <class Element>
Product analysis(const Section& s) {
  const u32 columns = s.basis_columns();
  return {.rows = s.tokens,
          .columns = kSketch + s.rank,
          .depth = columns,
          .a = {s.weighted, columns},
          .b = {static_cast<const Element*>(s.basis) + u64{s.features} * columns, columns},
          .c = {s.coefficients<Element>(0) - kSketch, s.width()},
          .b_is_transposed = true};
}

/// Reconstructs `rows` from `factors`, which are the features and the coefficients.
inline Product synthesis(const Section& s) {
  return {s.tokens,
          s.values(),
          s.width(),
          {s.factors, s.width()},
          {s.basis, s.basis_columns()},
          {s.rows, s.values()}};
}

}  // namespace widelane::calibrated
