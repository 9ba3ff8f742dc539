// The tensors of a safetensors, npy or npz file, of a set of shards, or of a pack.
//
//   TensorFile file(path);
//   for (std::size_t i = 0; i < file.tensors().size(); ++i) use(file.tensors()[i], file.read(i));
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "files/archive.hpp"
#include "widelane/tensor.hpp"

namespace widelane::files {

/// numpy's opaque V2 is given as bfloat16, and other types that Widelane does not model as
/// integers.
struct TensorInfo {
  std::string name;
  DType dtype = DType::kUInt8;
  Shape shape;
};

class TensorFile {
 public:
  /// Reads and checks every header.
  explicit TensorFile(std::filesystem::path path);

  /// In the order of their bytes, which is the fastest order to read them in.
  [[nodiscard]] const std::vector<TensorInfo>& tensors() const { return tensors_; }

  /// The values of tensors()[index]: dense, row-major and little-endian.
  std::vector<std::byte> read(std::size_t index);

 private:
  struct Place {
    /// Counted from 1.
    std::size_t member = 0;
    std::uint64_t offset = 0;
    bool big_endian = false;
    bool fortran_order = false;
  };

  void seek(const Place& place);

  std::filesystem::path path_;
  std::vector<TensorInfo> tensors_;
  std::vector<Place> places_;
  std::unique_ptr<Archive> archive_;
  Place position_;
};

}  // namespace widelane::files
