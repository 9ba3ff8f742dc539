// The library's calls, one for one. The package checks arguments and allocates outputs; here a
// device is its index (-1 for the host), a dtype its number, and a stream or address an integer.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "attention.hpp"
#include "calibrated.hpp"
#include "core/host_memory.hpp"
#include "dlpack.hpp"
#include "link/fetch.hpp"
#include "plan.hpp"
#include "store.hpp"
#include "video.hpp"
#include "view.hpp"
#include "widelane/widelane.hpp"

namespace nb = nanobind;

namespace widelane::python {
namespace {

/// Python frees `owner` with the GIL held, which the last copy of a Frame could not promise.
struct OwnedFrame {
  Frame frame;
  nb::object owner{};
};

/// Unlike nanobind's caster, this does not copy a subclass of tuple, which torch.Size is.
Shape from_tuple(const nb::tuple& tuple) {
  Shape values;
  values.reserve(tuple.size());
  for (const nb::handle value : tuple) values.push_back(nb::cast<std::int64_t>(value));
  return values;
}

nb::tuple to_tuple(const Shape& values) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(std::ssize(values)));
  if (!tuple.is_valid()) throw nb::python_error();
  for (Py_ssize_t i = 0; i < std::ssize(values); ++i) {
    PyTuple_SetItem(tuple.ptr(), i, nb::int_(values[i]).release().ptr());
  }
  return tuple;
}

std::size_t bytes_in(const View& view) { return size_of(view.tensor.dtype, view.tensor.shape); }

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

OwnedFrame view_frame(nb::object memory) {
  return {Frame::view(bytes_in_buffer(memory)), std::move(memory)};
}

nb::bytes frame_bytes(const OwnedFrame& self) {
  const std::size_t size = self.frame.size();
  auto bytes = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, size));
  if (!bytes.is_valid()) throw nb::python_error();
  const std::span host(reinterpret_cast<std::byte*>(PyBytes_AsString(bytes.ptr())), size);
  {
    const nb::gil_scoped_release release;
    self.frame.copy_to(host);
  }
  return bytes;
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

void bind_errors(nb::module_& module) {
  // The later translator is tried first, so the derived class comes second.
  const nb::exception<Error> error(module, "Error");
  const nb::exception<FormatError> format_error(module, "FormatError", error);
  error.attr("__doc__") = "A call that cannot be carried out. Every failure in Widelane is one.";
  format_error.attr("__doc__") = "Bytes that are a damaged, truncated or foreign frame.";
  error.attr("__module__") = "widelane";
  format_error.attr("__module__") = "widelane";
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
  module.def("parse_dtype",
             [](std::string_view name) { return static_cast<int>(parse_dtype(name)); });
  module.def("dtype_name", [](std::uint8_t dtype) { return name_of(DType{dtype}); });
  module.def("device_name", [](int device) { return name_of(Device{device}); });
  module.def("require_gpu", [](int device) { require_device({device}); }, WithoutGil());
}

void bind_codecs(nb::module_& module) {
  nb::class_<Codec>(module, "Codec")
      .def_static("parse", Codec::parse)
      .def_prop_ro("spec", &Codec::spec)
      .def_prop_ro("is_lossy", &Codec::is_lossy)
      .def_prop_ro("is_calibrated", &Codec::needs_context)
      .def_prop_ro("is_host_driven", &Codec::is_host_driven)
      .def_prop_ro("uses_profile", &Codec::uses_profile)
      .def_prop_ro("runs_in_graph", &Codec::runs_in_graph)
      .def_prop_ro("is_auto", &Codec::is_auto)
      .def_prop_ro("knows_size", &Codec::knows_size)
      .def_prop_ro("is_raw", &Codec::is_raw)
      .def_ro("bits", &Codec::bits)
      .def("takes", [](const Codec& self, std::uint8_t dtype) { return self.takes(DType{dtype}); });
  module.def("takes_every_lossy_codec",
             [](std::uint8_t dtype) { return takes_every_lossy_codec(DType{dtype}); });
}

void bind_frames(nb::module_& module) {
  using Self = const OwnedFrame&;
  nb::class_<OwnedFrame>(module, "Frame")
      .def_static("view", view_frame)
      .def("to_bytes", frame_bytes)
      .def("borrow",
           [](Self self) {
             if (self.frame.device().is_cuda()) throw Error("the frame is not in host memory");
             return memoryview_of({self.frame.data(), self.frame.size()});
           })
      .def_prop_ro("nbytes", [](Self self) { return self.frame.size(); })
      .def_prop_ro("ratio", [](Self self) { return self.frame.ratio(); })
      .def_prop_ro("shape", [](Self self) { return to_tuple(self.frame.info().shape); })
      .def_prop_ro("dtype", [](Self self) { return static_cast<int>(self.frame.info().dtype); })
      .def_prop_ro("codec", [](Self self) { return self.frame.info().codec.spec(); })
      .def_prop_ro("device", [](Self self) { return self.frame.device().index; });
}

void bind_link(nb::module_& module) {
  module.def(
      "encode",
      [](const View& view, const Codec& codec, int device, Address stream) {
        return OwnedFrame{encode(view.tensor, codec, {device}, {pointer(stream)})};
      },
      WithoutGil());
  module.def(
      "decode",
      [](const OwnedFrame& owned, Address dense_out, int device, Address stream) {
        const FrameInfo& info = owned.frame.info();
        if (!Device{device}.is_cuda())
          prefer_huge_pages(pointer(dense_out), size_of(info.dtype, info.shape));
        decode(owned.frame, {pointer(dense_out), info.dtype, info.shape, {device}},
               {pointer(stream)});
      },
      WithoutGil());
  module.def(
      "move",
      [](const View& source, const View& target, const Codec& codec, Address source_stream,
         Address target_stream, bool non_blocking) {
        move(source.tensor, target.tensor,
             {codec, {pointer(source_stream)}, {pointer(target_stream)}, non_blocking});
      },
      WithoutGil());
  module.def("synchronize", synchronize, WithoutGil());
}

void bind_fetch(nb::module_& module) {
  static constexpr auto kBytes = [](Address address) {
    return static_cast<std::byte*>(pointer(address));
  };
  nb::class_<Fetch>(module, "Fetch")
      // Only for frames that encode made, which own their bytes.
      .def("__init__",
           [](Fetch* self, const std::vector<const OwnedFrame*>& given) {
             std::vector<Frame> frames;
             frames.reserve(given.size());
             for (const OwnedFrame* owned : given) frames.push_back(owned->frame);
             new (self) Fetch(std::move(frames));
           })
      .def_prop_ro("tensor_bytes", &Fetch::tensor_bytes)
      .def_prop_ro("staging_bytes", &Fetch::staging_bytes)
      .def(
          "stage",
          [](const Fetch& self, Address staging, int device, Address stream) {
            self.stage(kBytes(staging), {device}, {pointer(stream)});
          },
          WithoutGil())
      .def(
          "decode",
          [](const Fetch& self, Address staging, Address out, Address status, int device,
             Address stream) {
            self.decode(kBytes(staging), kBytes(out), static_cast<Status*>(pointer(status)),
                        {device}, {pointer(stream)});
          },
          WithoutGil());
  module.def("check_status", [](std::int32_t status) { check(Status{status}); });
  module.def("parse_bytes", parse_bytes);
  module.def("format_bytes", format_bytes);
}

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
  module.def("check", check_statuses, WithoutGil());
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
  widelane::python::bind_frames(module);
  widelane::python::bind_link(module);
  widelane::python::bind_fetch(module);
  widelane::python::bind_batch(module);
  widelane::python::bind_calibrated(module);
  widelane::python::bind_video(module);
  widelane::python::bind_plan(module);
  widelane::python::bind_store(module);
  widelane::python::bind_attention(module);
}
