// The magnitudes within which the bfloat16 instructions, which flush subnormals, sum as float32 arithmetic does.
//
// A product of an activation and a weight in these ranges lies from 2^-105 to 2^105 and is a multiple of 2^-119, so no
// sum of such products is subnormal or overflows. A weight times its factor is a normal float32.
#pragma once

#include "elements/codec.h"

namespace narrowfloat::NF_TARGET {

constexpr int kMaxActivationExponent = 60, kMaxWeightExponent = 45, kMaxFactorExponent = 60;

// Returns a mask of the lanes that are NaN, or whose magnitude is not from 2^-exponent to 2^exponent. Zero is outside.
NF_INLINE I32 is_outside(F32 v, int exponent) {
  return (U32)(magnitude_bits(v) - ((kBias - exponent) << kFractionBits)) > uint32_t(2 * exponent) << kFractionBits;
}

NF_INLINE bool any_lane(I32 mask) { return any_greater(I32{}, mask); }

// Follows the least and greatest magnitudes among bfloat16 values other than zero.
class MagnitudeRange {
 public:
  NF_INLINE void include(U32 pairs) {
    const U16 magnitudes = (U16)pairs & 0x7FFF;
    below_least_ = min<U16>(below_least_, magnitudes - 1), greatest_ = max(greatest_, magnitudes);
  }

  // Returns whether all were from 2^-exponent to 2^exponent.
  NF_INLINE bool is_within(int exponent) const {
    const uint16_t below_low = ((kBias - exponent) << 7) - 1, high = (kBias + exponent) << 7;
    return !any_lane((I32)((below_least_ < below_low) | (greatest_ > high)) != 0);
  }

 private:
  U16 below_least_ = ~U16{}, greatest_{};  // zero wraps around to the top
};

}  // namespace narrowfloat::NF_TARGET
