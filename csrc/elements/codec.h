// Converts between codes and float32 values, for any format of up to 32 bits.
#pragma once

#include "descriptors.h"
#include "simd/simd.h"

namespace narrowfloat::NF_TARGET {

// float32's fields.
constexpr int kFractionBits = 23, kBias = 127;
constexpr int32_t kSignBit = INT32_MIN, kInfinityBits = 0x7F800000, kNanBits = 0x7FC00000;

// Without their signs, floats are ordered as their bits are, with infinity and then NaN on top.
NF_INLINE I32 magnitude_bits(F32 v) { return bits_of(v) & INT32_MAX; }
NF_INLINE F32 magnitude(F32 v) { return from_bits(magnitude_bits(v)); }

class Codec {
 public:
  explicit constexpr Codec(const Format& format)
      : format(format),
        shift(kFractionBits - format.mantissa_bits),
        rebias((kBias - format.bias) << kFractionBits),
        smallest_normal_bits(rebias + (1 << kFractionBits)),
        magnitude_mask(static_cast<int32_t>((uint64_t{1} << (format.bits - format.has_sign)) - 1)) {}

  // Returns the bits of a normal value without its sign. Beyond `max_code`, those it would have if the range went on.
  constexpr int32_t normal_bits(int32_t code) const { return (code << shift) + rebias; }
  int32_t max_bits() const { return normal_bits(format.max_code); }

  bool is_bare_exponent() const { return format.mantissa_bits == 0; }
  bool has_nan() const { return format.nan_code != format.max_code; }

  // Decodes finite codes of a signed format whose range is narrower than float32's.
  NF_INLINE F32 finite_value(I32 code) const {
    const F32 if_normal = from_bits(((code & magnitude_mask) << shift) + rebias);
    // A subnormal code read that way is halfway from its value to the smallest normal one.
    const F32 if_subnormal = if_normal + if_normal - from_bits(splat(smallest_normal_bits));
    return from_bits(bits_of(min(if_normal, if_subnormal)) | (left_aligned(code) & kSignBit));
  }

  // Decodes any code. Bits above the code are ignored.
  NF_INLINE F32 value(I32 code) const {
    if (is_bare_exponent()) {
      return from_bits(code == format.nan_code ? splat(kNanBits) : max(code << shift, splat(1 << (shift - 1))));
    }
    if (rebias == 0) return from_bits(left_aligned(code));
    const I32 sign = left_aligned(code) & kSignBit, excess = (code & magnitude_mask) - format.max_code;
    I32 bits = excess > 0 ? splat(kNanBits) : bits_of(finite_value(code));
    if (format.has_infinity) bits = excess == 1 ? sign | kInfinityBits : bits;
    if (!format.has_negative_zero) bits = bits == kSignBit ? splat(kNanBits) : bits;
    return from_bits(bits);
  }

  // Rounds to nearest even. The format must have a mantissa, and the values must lie from zero to just beyond its
  // range.
  NF_INLINE I32 nearest_code(F32 v) const {
    const I32 bits = bits_of(v);
    if (shift == 0) return bits;
    const I32 if_normal = (bits - rebias + ((1 << (shift - 1)) - 1) + (bits >> shift & 1)) >> shift;
    const I32 magic = splat(smallest_normal_bits + (shift << kFractionBits));  // its last place is one subnormal step
    return bits < smallest_normal_bits ? bits_of(v + from_bits(magic)) - magic : if_normal;
  }

  // Returns the power of two whose last place is the format's step at these magnitudes. Adding it rounds onto the
  // format's grid. An even `offset` in its last bits changes nothing but those bits of the sum.
  NF_INLINE F32 rounding_magic(F32 magnitude, int32_t offset = 0) const {
    const I32 binade = max(bits_of(magnitude) & kInfinityBits, splat(smallest_normal_bits));
    return from_bits(binade + ((shift << kFractionBits) + offset));
  }

  Format format;
  int shift;       // from a code's mantissa to float32's
  int32_t rebias;  // from a code's exponent, so shifted, to float32's
  int32_t smallest_normal_bits;
  int32_t magnitude_mask;

 private:
  NF_INLINE I32 left_aligned(I32 code) const { return (I32)((U32)code << (32 - format.bits)); }
};

}  // namespace narrowfloat::NF_TARGET
