#include "calibrated.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <tuple>
#include <vector>

#include "view.hpp"
#include "widelane/calibrated.hpp"
#include "widelane/checksum.hpp"

namespace nb = nanobind;

namespace widelane::python {
namespace {

/// A layer's number, keys and values.
using Layers = std::vector<std::tuple<int, const View*, const View*>>;

std::vector<KvLayer> layers_of(const Layers& given) {
  std::vector<KvLayer> layers;
  layers.reserve(given.size());
  for (const auto& [layer, keys, values] : given) {
    layers.push_back({layer, keys->tensor, values->tensor});
  }
  return layers;
}

/// `view` is a dense vector of int64 on the host.
std::span<const std::int64_t> integers_of(const View& view) {
  return {static_cast<const std::int64_t*>(view.tensor.data),
          static_cast<std::size_t>(view.tensor.shape.at(0))};
}

template <class Rate, auto kEncode>
KvFrame encode_with(const Profile& profile, Rate rate, const Layers& layers, const View& ids,
                    const View& positions, bool opens_sequence, Address stream) {
  return kEncode(profile, rate, layers_of(layers),
                 {integers_of(ids), integers_of(positions), opens_sequence}, {pointer(stream)});
}

}  // namespace

void bind_calibrated(nb::module_& module) {
  nb::class_<Profile>(module, "Profile")
      .def_static("load", Profile::load, WithoutGil())
      .def_static("copy_of",
                  [](nb::handle memory) {
                    const auto bytes = bytes_in_buffer(memory);
                    const nb::gil_scoped_release release;
                    return Profile({bytes.begin(), bytes.end()});
                  })
      .def_prop_ro("fingerprint", &Profile::fingerprint)
      .def_prop_ro("notes", &Profile::notes)
      .def("borrow", [](const Profile& self) { return memoryview_of(self.bytes()); })
      .def("resident_bytes",
           [](const Profile& self, int device) { return self.resident_bytes({device}); });
  nb::class_<KvFrame>(module, "KvFrame").def("borrow", [](const KvFrame& self) {
    return memoryview_of(self.bytes());
  });
  module.def("encode_kv", encode_with<const Codec&, encode_kv>, WithoutGil());
  module.def("encode_kv_at", encode_with<float, encode_kv_at>, WithoutGil());
  module.def("decode_kv",
             [](const Profile& profile, nb::handle memory, const Layers& layers, Address stream) {
               const auto bytes = bytes_in_buffer(memory);
               const nb::gil_scoped_release release;
               decode_kv(profile, KvFrame::view(bytes), layers_of(layers), {pointer(stream)});
             });
  module.def("checksum", [](nb::handle memory) { return checksum(bytes_in_buffer(memory)); });
}

}  // namespace widelane::python
