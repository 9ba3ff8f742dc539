// The library's calls, one for one. The package checks arguments and allocates outputs; here a
// device is its index (-1 for the host), a dtype its number, and a stream or address an integer.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <string>

#include "attention.hpp"
#include "batch.hpp"
#include "calibrated.hpp"
#include "collectives.hpp"
#include "dlpack.hpp"
#include "files.hpp"
#include "link.hpp"
#include "plan.hpp"
#include "store.hpp"
#include "video.hpp"
#include "view.hpp"
#include "widelane/widelane.hpp"

namespace nb = nanobind;

namespace widelane::python {
namespace {

/// Unlike nanobind's caster, this does not copy a subclass of tuple, which torch.Size is.
Shape from_tuple(const nb::tuple& tuple) {
  Shape values;
  values.reserve(tuple.size());
  for (const nb::handle value : tuple) values.push_back(nb::cast<std::int64_t>(value));
  return values;
}

void bind_errors(nb::module_& module) {
  // The later translator is tried first, so the derived class comes second.
  const nb::exception<Error> error(module, "Error");
  const nb::exception<FormatError> format_error(module, "FormatError", error);
  error.attr("__doc__") = "A call that cannot be carried out. Every failure in Widelane is one.";
  format_error.attr("__doc__") = "Bytes that are a damaged, truncated or foreign frame.";
  error.attr("__module__") = "widelane";
  format_error.attr("__module__") = "widelane";

  // The torch adapter names a subclass that torch's own handlers catch too.
  static nb::handle raised;
  raised = PyErr_NewExceptionWithDoc("widelane.OutOfMemoryError",
                                     "A GPU, or the pool of pinned memory, has no room.",
                                     error.ptr(), nullptr);
  if (!raised.is_valid()) throw nb::python_error();
  module.attr("OutOfMemoryError") = raised;
  module.def("raise_out_of_memory_as", [](nb::handle type) { raised = type.inc_ref(); });
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const OutOfMemory& cause) {
      PyErr_SetString(raised.ptr(), cause.what());
    }
  });
}

void bind_tensors(nb::module_& module) {
  nb::class_<View>(module, "View")
      .def("__init__",
           [](View* self, Address address, std::uint8_t dtype, const nb::tuple& shape,
              const nb::tuple& strides, int device, nb::object owner, bool writable) {
             new (self) View{
                 {pointer(address), DType{dtype}, from_tuple(shape), {device}, from_tuple(strides)},
                 std::move(owner),
                 writable};
           })
      .def_prop_ro("dtype", [](const View& self) { return static_cast<int>(self.tensor.dtype); })
      .def_prop_ro("shape", [](const View& self) { return to_tuple(self.tensor.shape); })
      .def_prop_ro("device", [](const View& self) { return self.tensor.device.index; })
      .def_prop_ro(
          "dense",
          [](const View& self) { return bytes_in(self) == 0 || has_dense_strides(self.tensor); })
      .def_ro("writable", &View::writable);
  module.def("view_capsule",
             [](nb::handle capsule, int device) { return view_capsule(capsule, {device}); });
  module.def("empty_array", [](std::uint8_t dtype, const nb::tuple& shape, int device) {
    return empty_array(DType{dtype}, from_tuple(shape), {device});
  });
  module.def("pinned_bytes",
             [](std::size_t bytes, int device) { return pinned_bytes(bytes, {device}); });
  module.def("parse_dtype",
             [](std::string_view name) { return static_cast<int>(parse_dtype(name)); });
  module.def("dtype_name", [](std::uint8_t dtype) { return name_of(DType{dtype}); });
  module.def("device_name", [](int device) { return name_of(Device{device}); });
  module.def("parse_bytes", parse_bytes);
  module.def("format_bytes", format_bytes);
  module.def("require_gpu", [](int device) { require_device({device}); }, WithoutGil());
}

void bind_codecs(nb::module_& module) {
  nb::class_<Codec>(module, "Codec")
      .def_static("parse", Codec::parse)
      .def_prop_ro("spec", &Codec::spec)
      .def_prop_ro("is_lossy", &Codec::is_lossy)
      .def_prop_ro("is_calibrated", &Codec::needs_context)
      .def_prop_ro("uses_profile", &Codec::uses_profile)
      .def_prop_ro("runs_in_graph", &Codec::runs_in_graph)
      .def_prop_ro("is_auto", &Codec::is_auto)
      .def_prop_ro("knows_size", &Codec::knows_size)
      .def_prop_ro("is_raw", &Codec::is_raw)
      .def_ro("bits", &Codec::bits);
  module.def("takes_every_lossy_codec",
             [](std::uint8_t dtype) { return takes_every_lossy_codec(DType{dtype}); });
}

}  // namespace
}  // namespace widelane::python

NB_MODULE(_native, module) {
  // Frames that a daemon thread or a framework still holds at exit are no fault of the user's.
  nb::set_leak_warnings(false);
  module.attr("__version__") = WIDELANE_VERSION;
  widelane::python::bind_errors(module);
  widelane::python::bind_tensors(module);
  widelane::python::bind_codecs(module);
  widelane::python::bind_link(module);
  widelane::python::bind_batch(module);
  widelane::python::bind_calibrated(module);
  widelane::python::bind_files(module);
  widelane::python::bind_video(module);
  widelane::python::bind_plan(module);
  widelane::python::bind_store(module);
  widelane::python::bind_attention(module);
  widelane::python::bind_collectives(module);
}
