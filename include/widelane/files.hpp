// Reading tensors by name from a pack, or from anything that `widelane pack` takes.
//
//   const TensorFile file("model.wl");
//   const std::size_t index = file.find("model.embed_tokens.weight");
//   const TensorInfo& info = file.tensors()[index];
//   file.read(index, {memory_on_gpu, info.dtype, info.shape, Device::cuda()});
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "widelane/tensor.hpp"

namespace widelane {

struct TensorInfo {
  std::string name;
  /// The file that it is in, such as "vae/model.safetensors". It is empty for a lone file.
  std::string member;
  DType dtype = DType::kUInt8;
  Shape shape;
  /// The file's own name for a type that is no DType, or else empty. `dtype` and `shape` then only
  /// describe its bytes: numpy's opaque V2 as bfloat16, and other types as integers.
  std::string foreign_type;
};

/// A pack, a safetensors, npy or npz file, a shard index, or a model's folder. Any thread may use
/// it, and copies share it.
class WIDELANE_API TensorFile {
 public:
  /// Reads and checks every header, and no tensor's values.
  explicit TensorFile(const std::filesystem::path& path);

  /// In the order of their bytes.
  [[nodiscard]] const std::vector<TensorInfo>& tensors() const;
  /// The index of the tensor of this name. Throws if there is none, or if several members have one.
  [[nodiscard]] std::size_t find(std::string_view name) const;

  /// Restores tensors()[indices[i]] into outs[i], which is dense and has its dtype and shape. The
  /// outputs share a device. It starts after the work already queued on `stream`, and returns when
  /// all is written and verified, or throws FormatError.
  ///
  /// Only the records that hold these tensors are read, by up to eight threads. Frames cross to a
  /// GPU coded and are decoded there, through at most 33 MiB of pinned memory for each thread.
  void read(std::span<const std::size_t> indices, std::span<const TensorView> outs,
            Stream stream = {}) const;
  void read(std::size_t index, const TensorView& out, Stream stream = {}) const {
    read({&index, 1}, {&out, 1}, stream);
  }
  /// The same into new host memory.
  [[nodiscard]] std::vector<std::byte> read(std::size_t index) const;

 private:
  class State;
  std::shared_ptr<const State> state_;
};

}  // namespace widelane
