#include "video.hpp"

#include <nanobind/stl/vector.h>

#include "view.hpp"
#include "widelane/video.hpp"

namespace nb = nanobind;

namespace widelane::python {

void bind_video(nb::module_& module) {
  nb::class_<VideoEncoder>(module, "VideoEncoder")
      .def(nb::init<int, std::int64_t>())
      .def("encode", [](VideoEncoder& self, const View& picture, bool key, Address stream) {
        const std::vector<std::byte> packet = [&] {
          const nb::gil_scoped_release release;
          return self.encode(picture.tensor, key, {pointer(stream)});
        }();
        return nb::bytes(packet.data(), packet.size());
      });
  nb::class_<VideoDecoder>(module, "VideoDecoder")
      .def(nb::init<>())
      .def_static("shape_of",
                  [](nb::handle packet) { return VideoDecoder::shape_of(bytes_in_buffer(packet)); })
      .def("decode",
           [](VideoDecoder& self, nb::handle packet, const View& picture, Address stream) {
             const auto bytes = bytes_in_buffer(packet);
             const nb::gil_scoped_release release;
             return self.decode(bytes, picture.tensor, {pointer(stream)});
           });
}

}  // namespace widelane::python
