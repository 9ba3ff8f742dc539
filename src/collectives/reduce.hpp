// Combining dense tensors element by element, with the same bits on a CPU and on a GPU.
#pragma once

#include <type_traits>

#include "codec/sum.hpp"
#include "widelane/collectives.hpp"

namespace widelane::collectives {

/// Reduction's values, and one that takes later terms from the first.
enum class Operator : u8 { kSum, kAverage, kProduct, kMin, kMax, kDifference };

struct Combination {
  const std::byte* terms[kMaxRanks];
  u32 count;
  /// It may be one of the terms.
  std::byte* out;
  u64 bytes;
  DType dtype;
  Operator op;
  u64 nan;
};

// Each kind of element has the Bits that are stored, and the Wide type in which terms are combined.

template <class Float>
struct NarrowFloat {
  using Bits = typename Float::Bits;
  using Wide = float;

  WL_INLINE static Wide widen(Bits bits) { return Float::widen(bits); }
  WL_INLINE static Bits narrow(Wide value, u64 nan) { return round_result<Float>(value, nan); }
};

struct Double {
  using Bits = u64;
  using Wide = double;

  WL_INLINE static Wide widen(Bits bits) { return bits_as<double>(bits); }
  WL_INLINE static Bits narrow(Wide value, u64 nan) {
    return value != value ? nan : bits_as<u64>(value);
  }
};

template <class Integer>
struct Whole {
  using Bits = Integer;
  using Wide = Integer;

  WL_INLINE static Wide widen(Bits bits) { return bits; }
  WL_INLINE static Bits narrow(Wide value, u64 /*nan*/) { return value; }
};

template <class Wide>
WL_INLINE Wide apply(Operator op, Wide a, Wide b) {
  // Integers wrap around, which in C++ only unsigned ones do.
  using Wrapping = std::conditional_t<std::is_integral_v<Wide>, u64, Wide>;
  const auto x = static_cast<Wrapping>(+a);
  const auto y = static_cast<Wrapping>(+b);
  const bool is_nan = b != b;  // NOLINT(misc-redundant-expression): only for integers.
  switch (op) {
    case Operator::kSum:
    case Operator::kAverage:
      return static_cast<Wide>(x + y);
    case Operator::kProduct:
      return static_cast<Wide>(x * y);
    case Operator::kDifference:
      return static_cast<Wide>(x - y);
    case Operator::kMin:  // A NaN in either term gives NaN.
      return b < a || is_nan ? b : a;
    case Operator::kMax:
      return a < b || is_nan ? b : a;
  }
  __builtin_unreachable();
}

/// Combines kCount elements from byte `at` on. A GPU needs them aligned to their whole size.
template <class Element, u32 kCount>
WL_INLINE void combine_at(const Combination& all, u64 at) {
  using Wide = typename Element::Wide;
  struct alignas(kCount * sizeof(typename Element::Bits)) Run {
    typename Element::Bits bits[kCount];
  };
  Run run = load<Run>(all.terms[0] + at);
  Wide totals[kCount];
  for (u32 i = 0; i < kCount; ++i) totals[i] = Element::widen(run.bits[i]);
  for (u32 term = 1; term < all.count; ++term) {
    run = load<Run>(all.terms[term] + at);
    const auto take = [&](Operator op) WL_LAMBDA {
      for (u32 i = 0; i < kCount; ++i)
        totals[i] = apply(op, totals[i], Element::widen(run.bits[i]));
    };
    // The usual case gets a loop without a branch, which the compiler vectorises.
    if (all.op == Operator::kSum || all.op == Operator::kAverage) {
      take(Operator::kSum);
    } else {
      take(all.op);
    }
  }
  if (all.op == Operator::kAverage) {
    for (u32 i = 0; i < kCount; ++i) totals[i] /= static_cast<Wide>(all.count);
  }
  for (u32 i = 0; i < kCount; ++i) run.bits[i] = Element::narrow(totals[i], all.nan);
  store(all.out + at, run);
}

/// Calls `use` with the kind of element of a dtype that operator_for() has accepted.
template <class Use>
void with_element(DType dtype, Use use) {
  const DTypeTraits& traits = traits_of(dtype);
  if (traits.number == Number::kFloat64) return use(Double{});
  if (traits.number != Number::kOpaque) {
    return fixed::with_float(traits.number, [&]<class Float>(Float) { use(NarrowFloat<Float>{}); });
  }
  const bool is_signed = encoding_of(dtype).value_or(Encoding{}).is_signed;
  const auto use_width = [&]<class Unsigned>(Unsigned) {
    if (is_signed) return use(Whole<std::make_signed_t<Unsigned>>{});
    use(Whole<Unsigned>{});
  };
  if (traits.bytes == 1) return use_width(u8{});
  if (traits.bytes == 2) return use_width(u16{});
  if (traits.bytes == 4) return use_width(u32{});
  use_width(u64{});
}

/// Throws if the reduction means nothing for the dtype.
Operator operator_for(Reduction reduction, DType dtype);

void combine_on_cpu(const Combination& all);

}  // namespace widelane::collectives
