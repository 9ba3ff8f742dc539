#include "dlpack.hpp"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <memory>
#include <string>
#include <vector>

#include "widelane/buffer.hpp"
#include "widelane/memory.hpp"

namespace nb = nanobind;

namespace widelane::python {
namespace {

using Code = nb::dlpack::dtype_code;

struct Spelling {
  DType dtype;
  Code code;
  std::uint16_t lanes = 1;

  [[nodiscard]] nb::dlpack::dtype in_dlpack() const {
    return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(size_of(dtype) * 8 / lanes),
            lanes};
  }
};

constexpr auto kSpellings = std::to_array<Spelling>({
    {DType::kBool, Code::Bool},
    {DType::kUInt8, Code::UInt},
    {DType::kInt8, Code::Int},
    {DType::kUInt16, Code::UInt},
    {DType::kInt16, Code::Int},
    {DType::kUInt32, Code::UInt},
    {DType::kInt32, Code::Int},
    {DType::kUInt64, Code::UInt},
    {DType::kInt64, Code::Int},
    {DType::kFloat8E4M3, Code::Float8_E4M3FN},
    {DType::kFloat8E5M2, Code::Float8_E5M2},
    {DType::kFloat16, Code::Float},
    {DType::kBFloat16, Code::Bfloat},
    {DType::kFloat32, Code::Float},
    {DType::kFloat64, Code::Float},
    {DType::kComplex32, Code::Complex},
    {DType::kComplex64, Code::Complex},
    {DType::kComplex128, Code::Complex},
    {DType::kFloat8E4M3Fnuz, Code::Float8_E4M3FNUZ},
    {DType::kFloat8E5M2Fnuz, Code::Float8_E5M2FNUZ},
    {DType::kFloat8E8M0, Code::Float8_E8M0FNU},
    {DType::kFloat4E2M1x2, Code::Float4_E2M1FN, 2},
});

DType from_dlpack(nb::dlpack::dtype dtype) {
  const auto* found = std::ranges::find(kSpellings, dtype, &Spelling::in_dlpack);
  if (found == kSpellings.end()) {
    throw Error("unsupported DLPack dtype: code " + std::to_string(dtype.code) + ", " +
                std::to_string(dtype.bits) + " bits, " + std::to_string(dtype.lanes) + " lanes");
  }
  return found->dtype;
}

nb::dlpack::dtype to_dlpack(DType dtype) {
  const auto* found = std::ranges::find(kSpellings, dtype, &Spelling::dtype);
  if (found == kSpellings.end()) throw Error("DLPack has no " + std::string(name_of(dtype)));
  return found->in_dlpack();
}

template <typename Held>
nb::capsule hold(Held held) {
  auto box = std::make_unique<Held>(std::move(held));
  nb::capsule capsule(box.get(), [](void* data) noexcept { delete static_cast<Held*>(data); });
  std::ignore = box.release();
  return capsule;
}

}  // namespace

View view_capsule(nb::handle capsule, Device device) {
  // An import that fails leaves the capsule unused, and only a read-only array fails the first.
  nb::ndarray<> mutable_array;
  const bool writable = nb::try_cast(capsule, mutable_array, false);
  nb::ndarray<nb::ro> array(mutable_array);
  if (!writable && !nb::try_cast(capsule, array, false)) {
    throw Error("__dlpack__ did not return an unused DLPack capsule");
  }
  TensorView tensor{.data = const_cast<void*>(array.data()),
                    .dtype = from_dlpack(array.dtype()),
                    .shape = Shape(array.shape_ptr(), array.shape_ptr() + array.ndim()),
                    .device = device,
                    .strides = Shape(array.stride_ptr(), array.stride_ptr() + array.ndim())};
  return {std::move(tensor), hold(std::move(array)), writable};
}

std::pair<nb::object, std::uintptr_t> empty_array(DType dtype, const Shape& shape, Device device) {
  // Some consumers refuse a null address even for an empty array.
  const std::size_t bytes = std::max<std::size_t>(size_of(dtype, shape), 1);
  const auto memory = allocate_buffer(bytes, device);
  const std::vector<std::size_t> extents(shape.begin(), shape.end());
  nb::ndarray<nb::array_api> array(
      memory.get(), extents.size(), extents.data(), hold(memory), nullptr, to_dlpack(dtype),
      device.is_cuda() ? nb::device::cuda::value : nb::device::cpu::value,
      std::max(device.index, 0));
  return {array.cast(), reinterpret_cast<std::uintptr_t>(memory.get())};
}

nb::object pinned_bytes(std::size_t bytes, Device device) {
  const auto memory = [&] {
    const nb::gil_scoped_release unlocked;
    return allocate_pinned(bytes, device);
  }();
  return nb::ndarray<nb::array_api>(memory.get(), {bytes}, hold(memory), {},
                                    to_dlpack(DType::kUInt8), nb::device::cpu::value)
      .cast();
}

}  // namespace widelane::python
