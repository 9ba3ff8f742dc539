#include "collectives/reduce.hpp"

#include "core/threads.hpp"

namespace widelane::collectives {

Operator operator_for(Reduction reduction, DType dtype) {
  constexpr std::string_view kNames[] = {"sum", "average", "product", "minimum", "maximum"};
  const auto index = static_cast<std::size_t>(reduction);
  if (index >= std::size(kNames)) throw Error("unknown reduction " + std::to_string(index));
  const DTypeTraits& traits = traits_of(dtype);
  const bool is_float = traits.number != Number::kOpaque;
  const bool is_complex = is_float && traits.bytes != traits.number_bytes;
  bool is_defined = is_float || is_integer(dtype) || dtype == DType::kBool;
  if (reduction == Reduction::kAverage) {
    is_defined = is_float;
  } else if (is_complex) {
    is_defined = reduction == Reduction::kSum;
  }
  if (!is_defined) {
    throw Error("cannot take the " + std::string(kNames[index]) + " of tensors of " +
                std::string(name_of(dtype)));
  }
  // As in torch, a sum of bools is their logical or.
  if (dtype == DType::kBool && reduction == Reduction::kSum) return Operator::kMax;
  return static_cast<Operator>(reduction);
}

void combine_on_cpu(const Combination& all) {
  constexpr u64 kTaskBytes = 256 << 10;
  constexpr u32 kAtOnce = 32;
  with_element(all.dtype, [&]<class Element>(Element) {
    constexpr u64 kSize = sizeof(typename Element::Bits);
    parallel_for(ceil_div(all.bytes, kTaskBytes), all.bytes, [&](std::size_t task) {
      const u64 end = lesser(all.bytes, (task + 1) * kTaskBytes);
      u64 at = task * kTaskBytes;
      for (; at + kAtOnce * kSize <= end; at += kAtOnce * kSize)
        combine_at<Element, kAtOnce>(all, at);
      for (; at < end; at += kSize) combine_at<Element, 1>(all, at);
    });
  });
}

}  // namespace widelane::collectives
