#include "collectives.hpp"

#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "blocking.hpp"
#include "view.hpp"
#include "widelane/buffer.hpp"
#include "widelane/collectives.hpp"

namespace nb = nanobind;

namespace widelane::python {
namespace {

void all_reduce(Communicator& self, const View& input, const View& output, Reduction reduction,
                const CollectiveOptions& options, const std::function<void(std::int64_t)>& produce,
                const View* lost) {
  if (lost != nullptr &&
      (lost->tensor.dtype != input.tensor.dtype || lost->tensor.shape != input.tensor.shape ||
       lost->tensor.device != input.tensor.device || !has_dense_strides(lost->tensor))) {
    throw Error("`lost` must be contiguous, and like the input");
  }
  self.all_reduce(input.tensor, output.tensor, reduction, options,
                  {produce, lost != nullptr ? lost->tensor.data : nullptr});
}

std::map<std::string, std::uint64_t> counts(const Communicator& self) {
  const CollectiveCounts all = self.counts();
  return {{"direct_calls", all.direct_calls},
          {"raw_calls", all.raw_calls},
          {"lossless_calls", all.lossless_calls},
          {"lossy_calls", all.lossy_calls},
          {"tensor_bytes", all.tensor_bytes}};
}

void bind_options(nb::module_& module) {
  module.attr("MAX_RANKS") = kMaxRanks;
  module.attr("MAX_DIRECT_BYTES") = kMaxDirectBytes;
  module.attr("LEAST_CODED_COLLECTIVE_BYTES") = kLeastCodedCollectiveBytes;
  nb::enum_<Reduction>(module, "Reduction")
      .value("SUM", Reduction::kSum)
      .value("AVERAGE", Reduction::kAverage)
      .value("PRODUCT", Reduction::kProduct)
      .value("MIN", Reduction::kMin)
      .value("MAX", Reduction::kMax);
  nb::enum_<CollectivePath>(module, "CollectivePath")
      .value("BY_SIZE", CollectivePath::kBySize)
      .value("DIRECT", CollectivePath::kDirect)
      .value("PIECES", CollectivePath::kPieces);
  nb::class_<CollectiveOptions>(module, "CollectiveOptions")
      .def("__init__", [](CollectiveOptions* self, const Codec& codec, Address stream,
                          CollectivePath path, bool blocking) {
        new (self) CollectiveOptions{codec, {pointer(stream)}, path, blocking};
      });
}

}  // namespace

void bind_collectives(nb::module_& module) {
  using Options = const CollectiveOptions&;
  bind_options(module);
  nb::class_<Rendezvous>(module, "Rendezvous")
      .def(nb::init<>())
      .def_prop_ro("address", &Rendezvous::address)
      .def_static("is_reachable", &Rendezvous::is_reachable);
  nb::class_<Communicator>(module, "Communicator")
      .def(nb::new_([](std::string_view address, int rank, int ranks, double timeout, int device,
                       std::size_t piece_bytes) {
        const InterruptibleWithoutGil unlocked;
        // It waits for its queued calls, and they perhaps for a rank that is another Python thread.
        const auto close = [](const Communicator* own) {
          const nb::gil_scoped_release release;
          delete own;
        };
        return std::shared_ptr<Communicator>(
            new Communicator(address, rank, ranks, {timeout, {device}, piece_bytes}), close);
      }))
      .def("all_reduce", all_reduce, nb::arg("input"), nb::arg("output"), nb::arg("reduction"),
           nb::arg("options"), nb::arg("produce").none(), nb::arg("lost").none(), Blocking())
      .def(
          "reduce_scatter",
          [](Communicator& self, const Views& inputs, const View& output, Reduction reduction,
             Options options) {
            self.reduce_scatter(tensors_of(inputs), output.tensor, reduction, options);
          },
          Blocking())
      .def(
          "all_gather",
          [](Communicator& self, const View& input, const Views& outputs, Options options) {
            self.all_gather(input.tensor, tensors_of(outputs), options);
          },
          Blocking())
      .def(
          "all_to_all",
          [](Communicator& self, const Views& inputs, const Views& outputs, Options options) {
            self.all_to_all(tensors_of(inputs), tensors_of(outputs), options);
          },
          Blocking())
      .def(
          "broadcast",
          [](Communicator& self, const View& tensor, int root, Options options) {
            self.broadcast(tensor.tensor, root, options);
          },
          Blocking())
      .def(
          "send",
          [](Communicator& self, const View& tensor, int to, Options options) {
            self.send(tensor.tensor, to, options);
          },
          Blocking())
      .def(
          "receive",
          [](Communicator& self, const View& tensor, int from, Options options) {
            self.receive(tensor.tensor, from, options);
          },
          Blocking())
      .def("check", &Communicator::check)
      .def("abort", &Communicator::abort)
      .def("counts", counts);
}

}  // namespace widelane::python
