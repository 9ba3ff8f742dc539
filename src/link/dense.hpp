// A tensor as a row-major array on its own device: itself if it is one, or else a temporary copy.
#pragma once

#include <memory>

#include "core/gpu.hpp"
#include "core/strided.hpp"

namespace widelane {

class Dense {
 public:
  /// On a GPU, the copy is made, used and freed in the order of `stream`.
  Dense(TensorView view, Stream stream) : view_(std::move(view)), stream_(stream) {
    if (is_dense(view_)) return;
    const std::size_t bytes = size_of(view_.dtype, view_.shape);
    if (view_.device.is_cuda()) {
      on_gpu_ = gpu::allocate(bytes, view_.device, stream);
    } else {
      on_host_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
    }
    copy_ = on_gpu_ ? on_gpu_.get() : on_host_.get();
  }

  [[nodiscard]] bool is_copy() const { return copy_ != nullptr; }
  [[nodiscard]] std::byte* data() const {
    return is_copy() ? copy_ : static_cast<std::byte*>(view_.data);
  }

  /// Brings the tensor's values to data(), and returns that.
  [[nodiscard]] std::byte* read() const {
    if (is_copy()) {
      const gpu::Scope scope(view_.device);
      gather(view_, copy_, stream_);
    }
    return data();
  }

  /// Brings the values at data() to the tensor.
  void write_back() const {
    if (!is_copy()) return;
    const gpu::Scope scope(view_.device);
    scatter(copy_, view_, stream_);
  }

 private:
  TensorView view_;
  Stream stream_;
  gpu::Memory on_gpu_;
  std::unique_ptr<std::byte[]> on_host_;
  std::byte* copy_ = nullptr;
};

}  // namespace widelane
