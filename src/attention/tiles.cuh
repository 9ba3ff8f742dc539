// A block's work on one tile of keys or of values, raw or `fixed`. cpu.cpp says how a `fixed` tile
// is used without restoring it.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <bit>
#include <iterator>

#include "attention/launch.hpp"
#include "attention/products.cuh"
#include "codec/fixed/levels.hpp"

namespace widelane::attention {

/// A raw tile, which the products read straight from global memory.
template <class Float>
class RawTile {
 public:
  /// The blocks that run on an SM at once. With more, registers would spill.
  static constexpr u32 kBlocks = 4;

  WL_DEVICE RawTile(const Pass&, const PageEntry& page, std::byte*)
      : first_(page.first), count_(page.last - page.first) {}

  WL_DEVICE void open(const std::byte* tile, const std::byte*) { tile_ = tile; }

  [[nodiscard]] WL_DEVICE Run<Float> run(u32 row, u32 r) const {
    Run<Float> run{};
    const std::byte* at = tile_ + (row * kRun + r) * sizeof run;
    WL_UNROLL
    for (u32 i = 0; i < sizeof run / sizeof(Quad); ++i) {
      // The load is predicated instead of branched around, so that many can be in flight. The
      // 128-byte L2 prefetch covers the other half of the row, which is read next.
      u32* words = run.words + 4 * i;
      asm("{.reg .pred p; setp.lt.u32 p, %5, %6;"
          "@p ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];}"
          : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
          : "l"(at + i * sizeof(Quad)), "r"(row - first_), "r"(count_));
    }
    return run;
  }

  WL_DEVICE void add_scores(const Columns& query, Exchange& smem, Rows& scores) const {
    Rows dots;
    Products<Float>::score(*this, query, smem, dots);
    WL_UNROLL
    for (u32 i = 0; i < kLaneRows; ++i) scores[i] += dots[i];
  }

  WL_DEVICE void weigh(const Rows& weights, Exchange& smem, Columns& total) const {
    Products<Float>::weigh(*this, weights, smem, total);
  }

 private:
  const std::byte* tile_ = nullptr;
  u32 first_, count_;
};

struct Levels {
  u16 values[std::size(fixed::kLevels)];
};
static __device__ const Levels kLevelTable = std::bit_cast<Levels>(fixed::kLevels);

/// Turns a run's codes into levels through a table in shared memory.
template <class Operand>
class AnyCodes {
 public:
  using Level = Operand;

  WL_DEVICE explicit AnyCodes(u32 bits) : bits_(bits) {
    __shared__ Bits table[256];
    const u32 half = 1U << (bits - 1);
    for (u32 code = threadIdx.x; code < 2 * half; code += kThreads) {
      const float size = kLevelTable.values[half - 2 + code % half];
      table[code] = Level::narrow(code < half ? size : -size);
    }
    table_ = table;
  }

  /// Reads 12 bytes from the word in which the run starts, which may reach past the last run.
  [[nodiscard]] WL_DEVICE Run<Level> read(const std::byte* codes, u32 number) const {
    const u32 at = number * bits_;
    const auto* words = reinterpret_cast<const u32*>(codes) + at / 4;
    const u32 low = __funnelshift_r(words[0], words[1], 8 * at);
    const u32 high = __funnelshift_rc(low, __funnelshift_r(words[1], words[2], 8 * at), 4 * bits_);
    const auto level = [&](u32 i) -> u32 {
      return table_[(i < 4 ? low : high) >> (i % 4 * bits_) & ((1U << bits_) - 1)];
    };
    Run<Level> run;
    WL_UNROLL
    for (u32 i = 0; i < run.kWords; ++i)
      run.words[i] = run.kWords == kRun ? level(i) : level(2 * i) | level(2 * i + 1) << 16;
    return run;
  }

 private:
  using Bits = typename Level::Bits;

  u32 bits_;
  const Bits* table_;
};

/// With four bits the eight magnitudes fit in registers, so one prmt looks up one byte of each of
/// four levels.
class FourBitCodes {
 public:
  using Level = fixed::Float16;

  WL_DEVICE explicit FourBitCodes(u32) {
    WL_UNROLL
    for (u32 code = 0; code < 8; ++code) {
      const u32 level = Level::narrow(kLevelTable.values[6 + code]);
      low_[code / 4] |= (level & 0xFF) << code % 4 * 8;
      high_[code / 4] |= (level >> 8) << code % 4 * 8;
    }
  }

  [[nodiscard]] WL_DEVICE Run<Level> read(const std::byte* codes, u32 number) const {
    const u32 word = load<u32>(codes + 4 * number);
    Run<Level> run;
    WL_UNROLL
    for (u32 half = 0; half < 2; ++half) {
      const u32 sizes = (word & 0x77777777) >> 16 * half;
      const u32 signs = __byte_perm(word << 4, word, half == 0 ? 0x5140 : 0x7362);
      const u32 low = pick(low_, sizes);
      const u32 high = pick(high_, sizes) | (signs & 0x80808080);
      run.words[2 * half] = __byte_perm(low, high, 0x5140);
      run.words[2 * half + 1] = __byte_perm(low, high, 0x7362);
    }
    return run;
  }

 private:
  /// A bare prmt, because __byte_perm() would mask the selectors again.
  WL_DEVICE static u32 pick(const u32 (&bytes)[2], u32 choices) {
    u32 picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(bytes[0]), "r"(bytes[1]), "r"(choices));
    return picked;
  }

  u32 low_[2] = {}, high_[2] = {};
};

/// A `fixed` tile, whose whole chunk is staged in shared memory.
template <class Float, class Codes>
class FixedTile {
 public:
  static constexpr u32 kBlocks = 5;

  WL_DEVICE FixedTile(const Pass& pass, const PageEntry& page, std::byte* shared)
      : parts_(pass.parts),
        codes_(pass.bits),
        chunk_(shared),
        first_(page.first),
        count_(page.last - page.first) {}

  /// `next` is the tile that will be opened after it, if any.
  WL_DEVICE void open(const std::byte* tile, const std::byte* next) {
    for (u32 at = threadIdx.x * sizeof(Quad); at < parts_.bytes; at += kThreads * sizeof(Quad))
      __pipeline_memcpy_async(chunk_ + at, tile + at, sizeof(Quad));
    __pipeline_commit();
    __pipeline_wait_prior(0);
    for (u32 at = threadIdx.x * 128; next != nullptr && at < parts_.bytes; at += kThreads * 128)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(next + at));
    __syncthreads();
    WL_UNROLL
    for (u32 k = 0; k < 2; ++k) {
      const u32 column = 2 * lane() + k;
      means_[k] = Float::widen(load<Bits>(chunk_ + column * sizeof(Bits)));
      gains_[k] = fixed::signed_gain(load<u8>(chunk_ + parts_.gains + column), column);
    }
  }

  [[nodiscard]] WL_DEVICE auto run(u32 row, u32 r) const {
    return codes_.read(chunk_ + parts_.codes, row * kRun + r);
  }

  WL_DEVICE void add_scores(const Columns& query, Exchange& smem, Rows& scores) const {
    Columns rotated{query[0] * gains_[0], query[1] * gains_[1]};
    rotate(rotated);
    const float offset = warp_sum(query[0] * means_[0] + query[1] * means_[1]);
    Rows dots;
    Products<typename Codes::Level>::score(*this, rotated, smem, dots);
    u32 special = 0;
    WL_UNROLL
    for (u32 i = 0; i < kLaneRows; ++i) {
      const u32 entry = entry_of(row_of(i));
      special |= u32{fixed::is_special_row(entry)} << i;
      if (!fixed::is_special_row(entry)) scores[i] += dots[i] * fixed::scale_of(entry);
      if (entry < fixed::kRowFirstExact) scores[i] += offset;
    }
    each_special(special, [&](u32 own, u32 owner, const Columns& row) {
      const float dot = warp_sum(query[0] * row[0] + query[1] * row[1]);
      WL_UNROLL
      for (u32 i = 0; i < kLaneRows; ++i) scores[i] += i == own && lane() == owner ? dot : 0;
    });
  }

  WL_DEVICE void weigh(const Rows& weights, Exchange& smem, Columns& total) const {
    Rows scaled;
    float centred = 0;
    u32 special = 0;
    WL_UNROLL
    for (u32 i = 0; i < kLaneRows; ++i) {
      const u32 entry = entry_of(row_of(i));
      special |= u32{fixed::is_special_row(entry)} << i;
      scaled[i] = fixed::is_special_row(entry) ? 0 : weights[i] * fixed::scale_of(entry);
      if (entry < fixed::kRowFirstExact) centred += weights[i];
    }
    Products<typename Codes::Level>::weigh(*this, scaled, smem, total);
    rotate(total);
    centred = warp_sum(centred);
    WL_UNROLL
    for (u32 k = 0; k < 2; ++k) total[k] = total[k] * gains_[k] + centred * means_[k];
    each_special(special, [&](u32 own, u32 owner, const Columns& row) {
      float weight = 0;
      WL_UNROLL
      for (u32 i = 0; i < kLaneRows; ++i) weight = i == own ? weights[i] : weight;
      weight = __shfl_sync(~0U, weight, owner);
      total[0] += weight * row[0];
      total[1] += weight * row[1];
    });
  }

 private:
  using Bits = typename Float::Bits;

  WL_DEVICE static void rotate(Columns& values) {
    const float other = values[1];
    values[1] = values[0] - other;
    values[0] += other;
    WL_UNROLL
    for (int step = 1; step < kLanes; step *= 2) {
      const float sign = (lane() & step) != 0 ? -1.0F : 1.0F;
      for (float& value : values) value = fmaf(sign, value, __shfl_xor_sync(~0U, value, step));
    }
  }

  [[nodiscard]] WL_DEVICE u32 entry_of(u32 row) const {
    return load<u16>(chunk_ + parts_.scales + 2 * row);
  }

  /// The warp restores, one at a time, the special rows that its lanes have flagged in `special`,
  /// and skips those that are masked.
  template <class Use>
  WL_DEVICE void each_special(u32 special, Use use) const {
    for (u32 owners; (owners = __ballot_sync(~0U, special != 0)) != 0;) {
      const u32 owner = __ffs(owners) - 1;
      const u32 own = __ffs(__shfl_sync(~0U, special, owner)) - 1;
      if (lane() == owner) special &= special - 1;
      const u32 row = own * kLanes + owner;
      if (row - first_ >= count_) continue;
      const u32 rank = (entry_of(row) & fixed::kRowScaleMask) - fixed::kRowFirstExact;
      Columns values;
      WL_UNROLL
      for (u32 k = 0; k < 2; ++k) {
        const u32 at = (2 * lane() + k) * sizeof(Bits);
        values[k] = rank < parts_.exact_rows
                        ? Float::widen(load<Bits>(chunk_ + parts_.exact_byte(row, rank, at)))
                        : NAN;
      }
      use(own, owner, values);
    }
  }

  const FixedChunk& parts_;
  Codes codes_;
  std::byte* chunk_;
  u32 first_, count_;
  Columns means_, gains_;
};

}  // namespace widelane::attention
