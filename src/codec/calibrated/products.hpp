// The matrix products of a section, which a tuned library carries out.
#pragma once

#include "codec/calibrated/section.hpp"

namespace widelane::calibrated {

/// c = alpha a b + beta c for row-major matrices, `batch` times over.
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
  float alpha = 1;
  float beta = 0;
  u32 batch = 1;
};

/// On floats, by the BLAS that WIDELANE_BLAS names, or else torch's, or else the system's.
void multiply_on_cpu(const Product& product);
/// On float16 with float sums, by cuBLASLt on the current device.
void multiply_on_gpu(const Product& product, Stream stream);

/// From `rows` and the features in `factors`, to the coefficients there.
template <class Element, class Multiply>
void analyse(const Section& s, Multiply multiply) {
  const u32 values = s.values();
  const u32 size = s.head_size;
  if (s.features > 0) {
    multiply({.rows = s.tokens, .columns = values, .depth = s.features,
              .a = {s.factors, s.width()}, .b = {s.basis, values}, .c = {s.rows, values},
              .alpha = -1, .beta = 1});
  }
  // The basis is orthonormal under the Fisher matrix, so one copy of it serves both ways.
  multiply({.rows = s.tokens, .columns = size, .depth = size,
            .a = {s.rows, values, size}, .b = {s.fisher, size, size * size},
            .c = {s.weighted, values, size}, .batch = values / size});
  multiply({.rows = s.tokens, .columns = s.rank, .depth = values, .a = {s.weighted, values},
            .b = {static_cast<const Element*>(s.basis) + u64{s.features} * values, values},
            .c = {s.coefficients<Element>(0), s.width()}, .b_is_transposed = true});
}

/// From `factors` to `rows`.
inline Product synthesis(const Section& s) {
  return {s.tokens, s.values(), s.width(), {s.factors, s.width()}, {s.basis, s.values()},
          {s.rows, s.values()}};
}

}  // namespace widelane::calibrated
