// A tensor as the codecs see it: dense and row-major, with its channel axis last.
#pragma once

#include <functional>

#include "core/host_memory.hpp"
#include "core/strided.hpp"
#include "link/blocks.hpp"
#include "widelane/frame.hpp"

namespace widelane {

struct Operand {
  /// The caller's memory if that is dense, or else a copy. Null if there are `blocks`.
  std::byte* data = nullptr;
  /// The blocks of a paged cache, which are dense only a window at a time.
  std::shared_ptr<const Blocks> blocks{};
  /// Brings a copy's values to the caller's memory, unless it has a `status` that tells of a
  /// failure. That then goes to `report`.
  std::function<void(Stream, Status* report)> write_back{};
  /// Where kernels that decode into a paged cache report, on its GPU.
  Status* status = nullptr;
  /// Device memory is taken, and freed, in the order of the caller's stream.
  std::vector<gpu::Memory> memory{};
  std::shared_ptr<std::byte> host_memory{};

  void allocate(std::size_t bytes, Device device, Stream stream) {
    if (device.is_cuda()) {
      data = memory.emplace_back(gpu::allocate(bytes, device, stream)).get();
    } else {
      host_memory = recycled_memory(bytes);
      data = host_memory.get();
    }
  }

  static Operand writing(const TensorView& view, Stream stream) {
    Operand operand{static_cast<std::byte*>(view.data)};
    if (is_dense(view)) return operand;
    operand.allocate(size_of(view.dtype, view.shape), view.device, stream);
    operand.write_back = [view, copy = operand.data](Stream later, Status*) {
      const gpu::Scope scope(view.device);
      scatter(copy, view, later);
    };
    return operand;
  }

  static Operand reading(const TensorView& view, Stream stream) {
    Operand operand = writing(view, stream);
    if (std::exchange(operand.write_back, {})) {
      const gpu::Scope scope(view.device);
      gather(view, operand.data, stream);
    }
    return operand;
  }
};

}  // namespace widelane
