// The data that benchmarks run on.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "widelane/files.hpp"
#include "widelane/tensor.hpp"

namespace widelane::bench {

/// A dense tensor on the host.
struct Sample {
  DType dtype = DType::kBFloat16;
  Shape shape;
  std::vector<std::byte> bytes;

  [[nodiscard]] TensorView view() const {
    return {const_cast<std::byte*>(bytes.data()), dtype, shape};
  }
};

/// The file's tensors of the dtype and last two dimensions that hold most of its bytes, stacked
/// into [matrices, rows, channels]. It stops reading once it has `enough` bytes.
Sample stack_commonest(const TensorFile& file, std::size_t enough);

Sample synthetic_sample();

/// A stack's matrices repeated, or its first rows, to make about `bytes`.
Sample tiled(const Sample& stack, std::size_t bytes);

}  // namespace widelane::bench
