#include "attention.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "view.hpp"
#include "widelane/attention.hpp"

namespace nb = nanobind;

namespace widelane::python {

void bind_attention(nb::module_& module) {
  nb::class_<AttentionCache>(module, "AttentionCache")
      .def("__init__",
           [](AttentionCache* self, const Codec& codec, std::size_t capacity, int device,
              Address stream) {
             new (self) AttentionCache(codec, capacity, Device{device}, {pointer(stream)});
           })
      .def(
          "append",
          [](AttentionCache& self, std::int64_t sequence, const View& keys, const View& values) {
            self.append(sequence, keys.tensor, values.tensor);
          },
          WithoutGil())
      .def(
          "attend",
          [](const AttentionCache& self,
             const std::vector<std::pair<std::int64_t, std::int64_t>>& given, const View& queries,
             float scale, const View& outputs, const View& log_sum_exps) {
            std::vector<AttentionCache::Reach> reaches;
            reaches.reserve(given.size());
            for (const auto& [sequence, first] : given) reaches.push_back({sequence, first});
            self.attend(reaches, queries.tensor, scale, outputs.tensor, log_sum_exps.tensor);
          },
          WithoutGil())
      .def("copy", &AttentionCache::copy)
      .def("crop", &AttentionCache::crop)
      .def("forget_before", &AttentionCache::forget_before)
      .def("release", &AttentionCache::release)
      .def_prop_ro("nbytes", &AttentionCache::bytes);
}

}  // namespace widelane::python
