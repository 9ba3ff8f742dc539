#include "batch.hpp"

#include <nanobind/stl/vector.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "view.hpp"
#include "widelane/widelane.hpp"

namespace nb = nanobind;

namespace widelane::python {
namespace {

std::span<std::byte> bytes_of(const View& view) {
  return {static_cast<std::byte*>(view.tensor.data), bytes_in(view)};
}

template <typename Byte>
std::vector<std::span<Byte>> bytes_of(const Views& views) {
  std::vector<std::span<Byte>> spans;
  spans.reserve(views.size());
  for (const View* view : views) spans.emplace_back(bytes_of(*view));
  return spans;
}

void check_statuses(const View& statuses, Address stream) {
  std::vector<Status> host(bytes_in(statuses) / sizeof(Status));
  move(statuses.tensor, {host.data(), DType::kInt32, statuses.tensor.shape},
       {.codec = Codec::raw(), .source_stream = {pointer(stream)}});
  for (std::size_t i = 0; i < host.size(); ++i) {
    try {
      check(host[i]);
    } catch (const FormatError& error) {
      throw FormatError("frame " + std::to_string(i) + ": " + error.what());
    }
  }
}

/// A decode_into() that is repeated at changing addresses, with its arguments converted once. The
/// addresses of the frames and tensors are offsets. The caller keeps the statuses alive.
class DecodePlan {
 public:
  DecodePlan(const Views& frames, const Views& tensors, const View& statuses, const Codec& codec)
      : frames_(bytes_of<const std::byte>(frames)),
        tensors_(tensors_of(tensors)),
        statuses_(static_cast<Status*>(statuses.tensor.data)),
        codec_(codec) {}

  /// Adds `source` to the frames' offsets and `target` to the tensors'. Returns the tensors' size.
  [[nodiscard]] std::size_t queue(Address source, Address target, const View& workspace,
                                  Address stream) const {
    const auto moved = [](const void* offset, Address base) {
      return static_cast<std::byte*>(pointer(base + reinterpret_cast<Address>(offset)));
    };
    std::vector<std::span<const std::byte>> frames = frames_;
    for (auto& frame : frames) frame = {moved(frame.data(), source), frame.size()};
    std::vector<TensorView> tensors = tensors_;
    std::size_t bytes = 0;
    for (TensorView& tensor : tensors) {
      tensor.data = moved(tensor.data, target);
      bytes += size_of(tensor.dtype, tensor.shape);
    }
    decode_into(frames, codec_, tensors, statuses_, bytes_of(workspace), {pointer(stream)});
    return bytes;
  }

 private:
  std::vector<std::span<const std::byte>> frames_;
  std::vector<TensorView> tensors_;
  Status* statuses_;
  Codec codec_;
};

}  // namespace

void bind_batch(nb::module_& module) {
  module.def("max_frame_bytes", [](const View& view, const Codec& codec) {
    return max_frame_bytes(codec, view.tensor.dtype, view.tensor.shape);
  });
  module.def("workspace_bytes", [](const Views& tensors, const Codec& codec) {
    return workspace_bytes(tensors_of(tensors), codec);
  });
  module.def(
      "encode_into",
      [](const Views& tensors, const Views& frames, const View& sizes, const View& workspace,
         const Codec& codec, Address stream) {
        encode_into(tensors_of(tensors), codec, bytes_of<std::byte>(frames),
                    static_cast<std::int64_t*>(sizes.tensor.data), bytes_of(workspace),
                    {pointer(stream)});
      },
      WithoutGil());
  module.def(
      "decode_into",
      [](const Views& frames, const Views& tensors, const View& statuses, const View& workspace,
         const Codec& codec, Address stream) {
        decode_into(bytes_of<const std::byte>(frames), codec, tensors_of(tensors),
                    static_cast<Status*>(statuses.tensor.data), bytes_of(workspace),
                    {pointer(stream)});
      },
      WithoutGil());
  nb::class_<DecodePlan>(module, "DecodePlan")
      .def(nb::init<const Views&, const Views&, const View&, const Codec&>())
      .def("queue", &DecodePlan::queue, WithoutGil());
  module.def("digest_bytes", digest_bytes);
  module.def(
      "digest",
      [](const View& tensor, const View& out, Address stream) {
        digest(tensor.tensor, bytes_of(out), {pointer(stream)});
      },
      WithoutGil());
  module.def("check", check_statuses, WithoutGil());
}

}  // namespace widelane::python
