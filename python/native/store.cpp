#include "store.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <limits>
#include <mutex>
#include <utility>

#include "blocking.hpp"
#include "owners.hpp"
#include "pool.hpp"
#include "view.hpp"
#include "widelane/interrupt.hpp"
#include "widelane/store.hpp"

namespace nb = nanobind;

namespace widelane::python {
namespace {

using Range = std::pair<std::int64_t, std::int64_t>;

constexpr std::size_t kMostUnreadFaults = 100;

void raise_cause_of_interrupt(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Interrupted& interrupted) {
    try {
      std::rethrow_exception(interrupted.cause);
    } catch (nb::python_error& error) {
      error.restore();
    }
  }
}

/// The store's threads leave their faults here, so that they need not take the GIL.
struct Faults {
  std::mutex mutex;
  std::vector<std::string> unread;
};

/// Closing waits for threads that may need the GIL, so the package does it in a call without.
class OwnedStore {
 public:
  OwnedStore(const std::vector<std::string>& tiers, StoreOptions options,
             const nb::callable& open_pool, bool mirrors) {
    options.log = [faults = faults_](const std::string& message) {
      const std::scoped_lock lock(faults->mutex);
      if (faults->unread.size() < kMostUnreadFaults) faults->unread.push_back(message);
    };
    options.open_pool = [&](std::string_view spec, double timeout) -> std::unique_ptr<PoolBackend> {
      const nb::gil_scoped_acquire gil;
      nb::object backend = open_pool(std::string(spec), timeout);
      if (backend.is_none()) return nullptr;
      return pool_backend_of(std::move(backend));
    };
    options.mirrors_memory_tiers = mirrors;
    const InterruptibleWithoutGil unlocked;
    store_ = std::make_shared<Store>(tiers, std::move(options));
  }

  /// A call keeps it open, whatever another thread does.
  std::shared_ptr<Store> operator->() {
    std::shared_ptr<Store> store = if_open();
    if (!store) throw Error("the store is closed");
    return store;
  }

  bool has_queued_chunks() {
    const std::shared_ptr<Store> store = if_open();
    return store && store->has_queued_writes();
  }

  void finish_writes(double seconds) {
    if (const std::shared_ptr<Store> store = if_open()) store->finish_writes(seconds);
  }

  /// If the wait for the writes is interrupted, the store is closed without them.
  void close() {
    std::shared_ptr<Store> last;
    {
      const std::scoped_lock lock(mutex_);
      last.swap(store_);
    }
    if (last) last->finish_writes(std::numeric_limits<double>::infinity());
  }

  std::vector<std::string> take_faults() {
    const std::scoped_lock lock(faults_->mutex);
    return std::exchange(faults_->unread, {});
  }

 private:
  std::shared_ptr<Store> if_open() {
    const std::scoped_lock lock(mutex_);
    return store_;
  }

  std::shared_ptr<Faults> faults_ = std::make_shared<Faults>();
  std::mutex mutex_;
  std::shared_ptr<Store> store_;
};

Range load(OwnedStore& self, const Store::Hit& hit, Range range, const Pools& pools,
           const Shape& blocks, Address stream, const Views& state,
           const std::optional<PrefillSpeed>& speed, const std::optional<nb::handle>& compute) {
  std::optional<Recompute> recompute;
  if (speed && compute) {
    recompute = {
        *speed, [compute = *compute](TokenRange part, const std::function<bool()>& is_overtaken) {
          const nb::gil_scoped_acquire gil;
          return nb::cast<double>(
              compute(part.first, part.last, nb::cpp_function([&] { return is_overtaken(); })));
        }};
  }
  const auto loaded =
      self->load(hit, {range.first, range.second}, {pools.layers, blocks, {pointer(stream)}},
                 tensors_of(state), recompute ? &*recompute : nullptr);
  return {loaded.tokens, loaded.computed};
}

/// The prefix, its pools, each group's block table, the range, the state, and whether it is
/// counted.
using Part = std::tuple<Prefix, const Pools*, std::vector<Shape>, Range, Views, bool>;

/// Queues a save or a load of the parts. The transfer keeps their pools and states.
template <auto kQueue>
auto queue(OwnedStore& self, const nb::list& given, Address stream) {
  std::vector<PagedPrefix> parts;
  for (auto& [prefix, pools, tables, range, state, is_counted] :
       nb::cast<std::vector<Part>>(given)) {
    PagedKv kv{pools->layers, {}, {pointer(stream)}, {}, pools->null_block, pools->widens_float8};
    if (!tables.empty()) {
      kv.blocks = std::move(tables.front());
      std::move(tables.begin() + 1, tables.end(), std::back_inserter(kv.more_blocks));
    }
    parts.push_back({std::move(prefix),
                     std::move(kv),
                     {range.first, range.second},
                     tensors_of(state),
                     is_counted});
  }
  return start_keeping(given, [&] { return (*self.operator->().*kQueue)(std::move(parts)); });
}

template <Answer (Store::*kUpkeep)(const Selection&)>
Answer upkeep(OwnedStore& self, std::vector<std::string> models,
              std::optional<std::string> tenant) {
  return (*self.operator->().*kUpkeep)({{}, std::move(tenant), std::move(models)});
}

std::optional<nb::bytes> read_note(OwnedStore& self, const Prefix& prefix) {
  std::optional<std::string> note;
  {
    const InterruptibleWithoutGil unlocked;
    note = self->read_note(prefix);
  }
  if (!note) return {};
  return nb::bytes(note->data(), note->size());
}

void write_note(OwnedStore& self, const Prefix& prefix, const nb::bytes& note) {
  const std::string_view bytes(note.c_str(), note.size());
  const InterruptibleWithoutGil unlocked;
  self->write_note(prefix, bytes);
}

void bind_descriptions(nb::module_& module) {
  nb::class_<Prefix>(module, "Prefix")
      .def("__init__",
           [](Prefix* self, std::string model, std::string model_name, std::string layout,
              std::string adapter, std::string tenant, nb::handle tokens, Shape positions,
              const std::vector<std::pair<std::int64_t, std::string>>& media, bool has_state,
              std::int64_t block_tokens) {
             const auto bytes = bytes_in_buffer(tokens);
             Shape ids(bytes.size() / sizeof(std::int64_t));
             std::copy_n(bytes.begin(), ids.size() * sizeof(std::int64_t),
                         reinterpret_cast<std::byte*>(ids.data()));
             new (self) Prefix{
                 std::move(model),  std::move(model_name), std::move(layout),    std::move(adapter),
                 std::move(tenant), std::move(ids),        std::move(positions), {},
                 has_state,         block_tokens};
             for (const auto& [token, digest] : media) self->media.push_back({token, digest});
           })
      .def_rw("chunk_tokens", &Prefix::chunk_tokens);
  using Layer = std::tuple<int, const View*, std::optional<const View*>, int, bool>;
  nb::class_<Pools>(module, "Pools")
      .def("__init__",
           [](Pools* self, const nb::list& given) {
             std::vector<PagedLayer> layers;
             for (const auto& [layer, keys, values, first_head, is_exact] :
                  nb::cast<std::vector<Layer>>(given)) {
               layers.push_back({layer, keys->tensor, values ? (*values)->tensor : TensorView{},
                                 first_head, is_exact});
             }
             new (self) Pools{std::move(layers), given};
           })
      .def("set_group",
           [](Pools& self, std::size_t index, int group) { self.layers.at(index).group = group; })
      .def_rw("null_block", &Pools::null_block, nb::for_setter(nb::arg().none()))
      .def_rw("widens_float8", &Pools::widens_float8);
  nb::class_<PrefillSpeed>(module, "PrefillSpeed")
      .def(nb::init<double, double>())
      .def("observe", [](PrefillSpeed& self, std::int64_t first, std::int64_t last,
                         double seconds) { self.observe({first, last}, seconds); });
  nb::class_<Store::Hit>(module, "Hit").def_prop_ro("tokens", &Store::Hit::tokens);
  nb::class_<QueuedLoad, Transfer>(module, "QueuedLoad")
      .def("tokens", &QueuedLoad::tokens, WithoutGil());
}

}  // namespace

void bind_store(nb::module_& module) {
  nb::register_exception_translator(raise_cause_of_interrupt);
  module.def("hide_passwords", [](const std::string& message) { return hide_passwords(message); });
  bind_descriptions(module);
  nb::class_<OwnedStore>(module, "Store")
      .def("__init__",
           [](OwnedStore* self, const std::vector<std::string>& tiers, const Codec& codec,
              std::optional<Profile> profile, std::int64_t chunk_tokens, std::size_t write_buffer,
              double timeout, const nb::callable& open_pool, bool mirrors) {
             new (self) OwnedStore(
                 tiers, {{codec, std::move(profile)}, chunk_tokens, write_buffer, timeout},
                 open_pool, mirrors);
           })
      .def(
          "save",
          [](OwnedStore& self, const Prefix& prefix, const Pools& pools, const Shape& blocks,
             Address stream, const Views& state) {
            self->save(prefix, {pools.layers, blocks, {pointer(stream)}}, tensors_of(state));
          },
          Blocking())
      .def(
          "find",
          [](OwnedStore& self, const Prefix& prefix, std::int64_t most, bool is_counted) {
            return self->find(prefix, most, is_counted);
          },
          nb::arg("prefix"), nb::arg("most"), nb::arg("is_counted") = true, Blocking())
      .def(
          "worth_fetching",
          [](OwnedStore& self, const Store::Hit& hit, std::int64_t first,
             const PrefillSpeed& speed) { return self->worth_fetching(hit, first, speed); },
          Blocking())
      .def("load", load, Blocking())
      .def("save_async", queue<&Store::save_async>)
      .def("load_async", queue<&Store::load_async>)
      .def(
          "discard", [](OwnedStore& self, const Store::Hit& hit) { self->discard(hit); },
          Blocking())
      .def("read_note", read_note)
      .def("write_note", write_note)
      .def(
          "flush", [](OwnedStore& self) { return self->flush(); }, Blocking())
      .def(
          "metrics", [](OwnedStore& self) { return self->metrics(); }, Blocking())
      .def("stats", upkeep<&Store::stats>, Blocking())
      .def("verify", upkeep<&Store::verify>, Blocking())
      .def("clear", upkeep<&Store::clear>, Blocking())
      .def("take_tier_updates",
           [](OwnedStore& self) {
             const std::string news = self->take_tier_updates();
             return nb::bytes(news.data(), news.size());
           })
      .def("apply_tier_updates",
           [](OwnedStore& self, const nb::bytes& news) {
             self->apply_tier_updates({news.c_str(), news.size()});
           })
      .def("has_queued_chunks", &OwnedStore::has_queued_chunks, Blocking())
      .def("finish_writes", &OwnedStore::finish_writes, Blocking())
      .def("close", &OwnedStore::close, Blocking())
      .def("take_faults", &OwnedStore::take_faults);
}

}  // namespace widelane::python
