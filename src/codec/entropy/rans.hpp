// Interleaved rANS: 32 lanes, each with a 32-bit state, share one stack of 16-bit words.
//
// A step takes at most 16 bits from a state, so one word always renormalises it to 2^16 or more.
// The encoder runs the decoder's steps in reverse order. Lanes that are not `active` keep their
// state.
#pragma once

#include "codec/entropy/lanes.hpp"

namespace widelane::WL_LEVEL {

inline constexpr u32 kLeastState = 1U << 16;

class RansEncoder {
 public:
  WL_DEVICE explicit RansEncoder(std::byte* words) : words_(words) {}

  /// Encodes a symbol that owns `slots` of the table's 2^kPrecision slots, starting at `first`.
  template <u32 kPrecision>
  WL_DEVICE void put_symbol(const Mask& active, const Lanes& first, const Lanes& slots) {
    spill(active & ((state_ >> (32 - kPrecision)) >= slots));
    const Lanes grown = state_ + first + divide(state_, slots) * ((1U << kPrecision) - slots);
    state_ = select(active, grown, state_);
  }

  /// Encodes a symbol and `count` raw bits in one step. `count` is at most 16 - kPrecision.
  template <u32 kPrecision>
  WL_DEVICE void put_code_and_bits(const Mask& active, const Codes& code, const Lanes& plain,
                                   const Lanes& count) {
    const Lanes slots = code.packed >> 16;
    spill(active & ((state_ >> ((32 - kPrecision) - count)) >= slots));
    const Lanes first = code.packed & ((1U << kPrecision) - 1);
    const Lanes quotient = divide_approx(state_, code);
    const Lanes rest = state_ - quotient * slots;
    Lanes grown = (quotient << kPrecision) + rest + first;
    grown = select(rest >= slots, grown + (1U << kPrecision) - slots, grown);
    state_ = select(active, (grown << count) + plain, state_);
  }

  /// Encodes raw bits, with a separate `count` from 0 to 16 in each lane.
  WL_DEVICE void put_lane_bits(const Lanes& value, const Lanes& count) {
    spill(((state_ >> 16) >> (16U - count)) != 0U);
    state_ = (state_ << count) | value;
  }

  /// Encodes `count` raw bits, from 1 to 16. `value` must fit in them.
  WL_DEVICE void put_bits(const Mask& active, const Lanes& value, u32 count) {
    spill(active & (state_ >= (1U << (32 - count))));
    state_ = select(active, (state_ << count) | value, state_);
  }

  [[nodiscard]] WL_DEVICE const Lanes& state() const { return state_; }
  [[nodiscard]] WL_DEVICE u32 words() const { return words_.count(); }

 private:
  WL_DEVICE void spill(const Mask& full) {
    words_.push(full, state_);
    state_ = select(full, state_ >> 16, state_);
  }

  WordWriter words_;
  Lanes state_ = kLeastState;
};

class RansDecoder {
 public:
  WL_DEVICE RansDecoder(const WordReader& words, const Lanes& state)
      : words_(words), state_(state) {}

  /// The low `count` bits of the state, which are the next symbol's slot or the next raw bits.
  [[nodiscard]] WL_DEVICE Lanes peek(u32 count) const { return state_ & ((1U << count) - 1); }

  /// Consumes a symbol. The caller has peeked at `bits` bits, and found slot number `rank` among
  /// the symbol's `slots`.
  WL_DEVICE void take_symbol(const Mask& active, u32 bits, const Lanes& slots, const Lanes& rank) {
    take_slots(active, state_ >> bits, slots, rank);
  }
  /// Like take_symbol(), where `rest` is the state already shifted right by those bits.
  WL_DEVICE void take_slots(const Mask& active, const Lanes& rest, const Lanes& slots,
                            const Lanes& rank) {
    state_ = select(active, slots * rest + rank, state_);
    refill();
  }

  WL_DEVICE Lanes take_bits(const Mask& active, u32 count) {
    const Lanes value = peek(count);
    state_ = select(active, state_ >> count, state_);
    refill();
    return value;
  }

  WL_DEVICE Lanes take_lane_bits(const Lanes& count) {
    const Lanes value = state_ - ((state_ >> count) << count);
    state_ = state_ >> count;
    refill();
    return value;
  }

  [[nodiscard]] WL_DEVICE const Lanes& state() const { return state_; }
  /// Refills the reader's buffer. It must be called at least once every eight steps.
  WL_DEVICE void top_up() { words_.top_up(); }
  /// Whether all words are consumed and the states are those with which every encoder starts, as at
  /// the end of a valid stream.
  [[nodiscard]] WL_DEVICE bool is_spent() const {
    return !any(state_ != kLeastState) && words_.is_spent();
  }
  [[nodiscard]] WL_DEVICE const WordReader& words() const { return words_; }

 private:
  WL_DEVICE void refill() {
    const Mask low = state_ < kLeastState;
    state_ = select(low, (state_ << 16) + words_.pop(low), state_);
  }

  WordReader words_;
  Lanes state_;
};

}  // namespace widelane::WL_LEVEL
