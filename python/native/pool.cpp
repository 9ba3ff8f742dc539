#include "pool.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "view.hpp"
#include "widelane/interrupt.hpp"

namespace nb = nanobind;

namespace widelane::python {
namespace {

constexpr std::size_t kMostKeysAtOnce = 512;
constexpr std::uint64_t kMostBytesAtOnce = 16 << 20;

class PythonBackend final : public PoolBackend {
 public:
  explicit PythonBackend(nb::object object)
      : object_(std::move(object)), place_(nb::cast<std::string>(object_.attr("place"))) {}

  ~PythonBackend() override {
    const nb::gil_scoped_acquire gil;
    object_.reset();
  }

  [[nodiscard]] std::string place() const override { return place_; }
  std::uint64_t capacity() override { return 0; }

  void get(std::span<const Read> reads, ReadProgress& progress, const OnRead& on_read) override {
    for (std::size_t first = 0; first < reads.size() && !progress.is_cancelled;) {
      std::vector<std::string> keys;
      for (std::uint64_t bytes = 0; first + keys.size() < reads.size() &&
                                    keys.size() < kMostKeysAtOnce && bytes < kMostBytesAtOnce;) {
        bytes += reads[first + keys.size()].expected_bytes;
        keys.push_back(reads[first + keys.size()].key);
      }
      std::vector<Outcome> results(keys.size(), Outcome::kAbsent);
      with_gil([&] {
        const nb::object values = object_.attr("get")(keys);
        for (std::size_t i = 0; i < keys.size(); ++i) {
          const nb::object value = values[i];
          const auto bytes = bytes_in_buffer(value);
          if (bytes.empty()) continue;
          const nb::gil_scoped_release release;
          const auto buffer = reads[first + i].buffer_for(bytes.size());
          std::copy_n(bytes.begin(), buffer.size(), buffer.begin());
          results[i] = buffer.empty() ? Outcome::kRefused : Outcome::kValue;
          progress.received += bytes.size();
        }
      });
      for (const Outcome outcome : results) on_read(first++, outcome);
    }
  }

  void set(std::span<const Write> writes) override {
    for (const Write& write : writes) put(write, "set");
  }

  bool set_new(const Write& write) override { return put(write, "set_new"); }

  void append(const Write& write, std::size_t kept) override { put(write, "append", kept); }

  void touch(std::span<const std::string> keys) override {
    with_gil([&] { object_.attr("touch")(std::vector(keys.begin(), keys.end())); });
  }

  void erase(std::span<const std::string> keys) override {
    with_gil([&] { object_.attr("erase")(std::vector(keys.begin(), keys.end())); });
  }

  std::vector<std::string> keys_from(const std::string& start) override {
    std::vector<std::string> keys;
    with_gil([&] { keys = nb::cast<std::vector<std::string>>(object_.attr("keys_from")(start)); });
    return keys;
  }

 private:
  template <class Work>
  void with_gil(const Work& work) const {
    const nb::gil_scoped_acquire gil;
    try {
      work();
    } catch (const nb::python_error& error) {
      // KeyboardInterrupt and SystemExit are not the pool's faults.
      if (!error.matches(PyExc_Exception)) throw_interrupted(std::current_exception());
      throw Error(place_ + ": " + nb::str(error.value()).c_str());
    }
  }

  /// The value is a copy, as a call that has timed out may still be reading it.
  template <class... Options>
  bool put(const Write& write, const char* method, Options... options) {
    std::string value;
    for (const auto piece : write.pieces)
      value.append(reinterpret_cast<const char*>(piece.data()), piece.size());
    bool is_new = false;
    with_gil([&] {
      is_new = object_.attr(method)(write.key, nb::bytes(value.data(), value.size()), options...)
                   .is(nb::bool_(true));
    });
    return is_new;
  }

  nb::object object_;
  std::string place_;
};

}  // namespace

std::unique_ptr<PoolBackend> pool_backend_of(nb::object object) {
  return std::make_unique<PythonBackend>(std::move(object));
}

}  // namespace widelane::python
