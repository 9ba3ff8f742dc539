// A Python array's memory, as the library takes it.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "widelane/paged.hpp"

namespace widelane::python {

struct View {
  TensorView tensor;
  /// Keeps the memory alive.
  nanobind::object owner;
  bool writable = true;
};

inline std::size_t bytes_in(const View& view) {
  return size_of(view.tensor.dtype, view.tensor.shape);
}

using Views = std::vector<const View*>;

inline std::vector<TensorView> tensors_of(const Views& views) {
  std::vector<TensorView> tensors;
  tensors.reserve(views.size());
  for (const View* view : views) tensors.push_back(view->tensor);
  return tensors;
}

/// The layers of a paged cache. `owner` keeps their views, and so their memory, alive.
struct Pools {
  std::vector<PagedLayer> layers;
  nanobind::object owner;
  std::optional<std::int64_t> null_block{};
  bool widens_float8 = false;
};

inline nanobind::tuple to_tuple(const Shape& values) {
  auto tuple = nanobind::steal<nanobind::tuple>(PyTuple_New(std::ssize(values)));
  if (!tuple.is_valid()) throw nanobind::python_error();
  for (Py_ssize_t i = 0; i < std::ssize(values); ++i) {
    PyTuple_SetItem(tuple.ptr(), i, nanobind::int_(values[i]).release().ptr());
  }
  return tuple;
}

using Address = std::uintptr_t;
using WithoutGil = nanobind::call_guard<nanobind::gil_scoped_release>;

inline void* pointer(Address address) { return reinterpret_cast<void*>(address); }

/// `memory` is a contiguous memoryview that nobody else can release, so its bytes stay in place.
inline std::span<std::byte> bytes_in_buffer(nanobind::handle memory) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(memory.ptr(), &buffer, PyBUF_SIMPLE) != 0) throw nanobind::python_error();
  const std::span bytes(static_cast<std::byte*>(buffer.buf), buffer.len);
  PyBuffer_Release(&buffer);
  return bytes;
}

/// Good only while `bytes` are.
inline nanobind::object memoryview_of(std::span<const std::byte> bytes) {
  auto* data = reinterpret_cast<char*>(const_cast<std::byte*>(bytes.data()));
  auto memory = nanobind::steal(PyMemoryView_FromMemory(data, std::ssize(bytes), PyBUF_READ));
  if (!memory.is_valid()) throw nanobind::python_error();
  return memory;
}

}  // namespace widelane::python
