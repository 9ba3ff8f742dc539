#include "link.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "owners.hpp"
#include "torch_allocator.hpp"
#include "view.hpp"
#include "widelane/transfer.hpp"

namespace nb = nanobind;

namespace widelane::python {
namespace {

/// Python frees `owner` with the GIL held, which the last copy of a Frame could not promise. So a
/// transfer that reads such a frame has to keep the Python object.
struct OwnedFrame {
  Frame frame;
  nb::object owner{};
};

using Frames = std::vector<const OwnedFrame*>;
using Codecs = std::vector<Codec>;

std::vector<Frame> frames_of(const Frames& given) {
  std::vector<Frame> frames;
  frames.reserve(given.size());
  for (const OwnedFrame* owned : given) frames.push_back(owned->frame);
  return frames;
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

using Waiting = nb::call_guard<Unlocked>;

void bind_frames(nb::module_& module) {
  using Self = const OwnedFrame&;
  nb::class_<OwnedFrame>(module, "Frame")
      .def_static("view",
                  [](nb::object memory) {
                    return OwnedFrame{Frame::view(bytes_in_buffer(memory)), std::move(memory)};
                  })
      .def("relocated",
           [](Self self, Address address, int device) {
             return OwnedFrame{
                 self.frame.relocated(static_cast<std::byte*>(pointer(address)), {device})};
           })
      .def_prop_ro("address",
                   [](Self self) { return reinterpret_cast<Address>(self.frame.data()); })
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

void bind_blocking_calls(nb::module_& module) {
  module.def(
      "encode",
      [](const View& view, const Codec& codec, int device, Address stream) {
        return OwnedFrame{encode(view.tensor, codec, {device}, {pointer(stream)})};
      },
      Waiting());
  module.def(
      "decode",
      [](const OwnedFrame& owned, Address dense_out, int device, Address stream) {
        const FrameInfo& info = owned.frame.info();
        decode(owned.frame, {pointer(dense_out), info.dtype, info.shape, {device}},
               {pointer(stream)});
      },
      Waiting());
  module.def(
      "move",
      [](const View& source, const View& target, const Codec& codec, Address source_stream,
         Address target_stream, bool non_blocking) {
        move(source.tensor, target.tensor,
             {codec, {pointer(source_stream)}, {pointer(target_stream)}, non_blocking});
      },
      Waiting());
  module.def("synchronize", synchronize, Waiting());
}

nb::list result_of(const Transfer& self) {
  const PagedFrames frames = [&] {
    const Unlocked unlocked;
    return self.result();
  }();
  nb::list list;
  for (const auto& frame : frames) {
    const auto* plain = std::get_if<Frame>(&frame);
    list.append(plain != nullptr ? nb::cast(OwnedFrame{*plain})
                                 : nb::cast(std::get<KvFrame>(frame), nb::rv_policy::copy));
  }
  return list;
}

void bind_transfers(nb::module_& module) {
  const auto owner = nb::arg().none();
  nb::class_<Transfer>(module, "Transfer")
      .def("done", &Transfer::done, Waiting())
      .def("result", result_of)
      .def(
          "wait_on",
          [](const Transfer& self, int device, Address stream) {
            self.wait_on({device}, {pointer(stream)});
          },
          Waiting())
      .def("keep",
           [](const Transfer& self, nb::handle kept) { self.keep(share_with_any_thread(kept)); })
      .def("detach", [](const Transfer& self) { self.detach(Transfer::ReportTo::kAnyThread); });
  module.def(
      "encode_async",
      [](nb::handle kept, const Views& tensors, const Codecs& codecs, int device, Address stream) {
        return start_keeping(kept, [&] {
          return encode_async(tensors_of(tensors), codecs, {device}, {pointer(stream)});
        });
      },
      owner, nb::arg(), nb::arg(), nb::arg(), nb::arg());
  module.def("decode_async",
             [](nb::handle kept, const Frames& frames, const Views& outs, Address stream) {
               return start_keeping(kept, [&] {
                 return decode_async(frames_of(frames), tensors_of(outs), {pointer(stream)});
               });
             });
  // The tensors follow one another in one buffer, which saves making a view of each.
  module.def(
      "decode_packed_async",
      [](nb::handle kept, const Frames& frames, Address address, int device, Address stream) {
        return start_keeping(kept, [&] {
          std::vector<TensorView> outs;
          for (const OwnedFrame* owned : frames) {
            const FrameInfo& info = owned->frame.info();
            outs.push_back({pointer(address), info.dtype, info.shape, {device}});
            address += size_of(info.dtype, info.shape);
          }
          return decode_async(frames_of(frames), outs, {pointer(stream)});
        });
      },
      owner, nb::arg(), nb::arg(), nb::arg(), nb::arg());
  module.def(
      "move_async",
      [](nb::handle kept, const Views& sources, const Views& targets, const Codecs& codecs,
         Address source_stream, Address target_stream) {
        return start_keeping(kept, [&] {
          return move_async(tensors_of(sources), tensors_of(targets), codecs,
                            {pointer(source_stream)}, {pointer(target_stream)});
        });
      },
      owner, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
}

void bind_pages(nb::module_& module) {
  module.def("encode_pages_async",
             [](nb::handle kept, const Pools& pools, const Shape& blocks, std::int64_t first,
                std::int64_t last, const Codec& codec, const std::optional<Profile>& profile,
                const Shape& ids, const Shape& positions, Address stream) {
               return start_keeping(kept, [&] {
                 return encode_async({pools.layers, blocks, {pointer(stream)}}, {first, last},
                                     {codec, profile}, {ids, positions, first == 0});
               });
             });
  module.def("decode_pages_async",
             [](nb::handle kept, const nb::list& given, const Pools& pools, const Shape& blocks,
                std::int64_t first, std::int64_t last, const Codec& codec,
                const std::optional<Profile>& profile, Address stream) {
               PagedFrames frames;
               for (const nb::handle frame : given) {
                 if (nb::isinstance<KvFrame>(frame)) {
                   frames.emplace_back(nb::cast<const KvFrame&>(frame));
                 } else {
                   frames.emplace_back(nb::cast<const OwnedFrame&>(frame).frame);
                 }
               }
               return start_keeping(kept, [&] {
                 return decode_async(frames, {first, last}, {codec, profile},
                                     {pools.layers, blocks, {pointer(stream)}});
               });
             });
  module.def("view_kv_frame", [](nb::handle memory) {
    return KvFrame::view(bytes_in_buffer(memory), share_with_any_thread(memory));
  });
}

void bind_memory(nb::module_& module) {
  module.def("use_torch_allocator", use_torch_allocator);
  module.def("use_own_allocator", [] { set_allocator(nullptr); });
  module.def("pinned_memory", [] {
    const PinnedMemory state = pinned_memory();
    return std::tuple(state.in_use, state.reserved, state.limit);
  });
  module.def(
      "reserve_pinned", [](std::size_t bytes, int device) { reserve_pinned(bytes, {device}); },
      Waiting());
  module.def("set_pinned_limit", set_pinned_limit, Waiting());
  module.def("set_staging_limit", set_staging_limit);
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(stop_freeing_owners));
}

}  // namespace

void bind_link(nb::module_& module) {
  bind_frames(module);
  bind_blocking_calls(module);
  bind_transfers(module);
  bind_pages(module);
  bind_memory(module);
}

}  // namespace widelane::python
