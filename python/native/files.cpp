#include "files.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/vector.h>

#include "blocking.hpp"
#include "view.hpp"
#include "widelane/files.hpp"

namespace nb = nanobind;

namespace widelane::python {

void bind_files(nb::module_& module) {
  // Names are bytes, because those of a zip file or a folder need not be UTF-8.
  const auto as_bytes = [](const std::string& text) { return nb::bytes(text.data(), text.size()); };
  nb::class_<TensorFile>(module, "TensorFile")
      .def(nb::init<const std::filesystem::path&>(), Blocking())
      .def("tensors",
           [as_bytes](const TensorFile& self) {
             nb::list tensors;
             for (const TensorInfo& info : self.tensors()) {
               tensors.append(nb::make_tuple(as_bytes(info.name), as_bytes(info.member),
                                             static_cast<int>(info.dtype), to_tuple(info.shape),
                                             as_bytes(info.foreign_type)));
             }
             return tensors;
           })
      .def(
          "read",
          [](const TensorFile& self, const std::vector<std::size_t>& indices, const Views& outs,
             Address stream) { self.read(indices, tensors_of(outs), {pointer(stream)}); },
          Blocking());
}

}  // namespace widelane::python
