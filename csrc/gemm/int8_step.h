// Steps (see fp4_dots.h) that round x to int8 or int16, with a scale for each run. One byte shuffle decodes a whole
// vector of weights, and a run's sum is exact. An int16 is two planes of signed bytes, low + 256 * high.
#pragma once

#include "gemm/fp4_dots.h"

#if NF_HAS_BYTE_DOTS
namespace narrowfloat::NF_TARGET {

template <int kPlanes>
class IntegerStep {
 public:
  // Returns false if a run has NaN or infinity, or is so large or small that its scaled sum could leave float32's
  // range.
  bool pack(const F32 (&v)[kRun]) {
    I32 amax{};
    for (int i = 0; i < kRun; ++i) amax = max(amax, magnitude_bits(v[i]));
    if (!is_zero_or_moderate(amax)) return false;
    amax = amax == 0 ? bits_of(splat(1.0f)) : amax;

    const F32 inverse = kMaxCode / from_bits(amax), magic = splat(0x1.8p23f);  // whose last place is 1
    U32 bytes[kPlanes][4] = {};
    I32 sum{};
    NF_UNROLL for (int i = 0; i < kRun; ++i) {
      const I32 code = bits_of(v[i] * inverse + magic) - bits_of(magic);
      NF_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
        const I32 digit = plane ? (code + 128) >> 8 : code;
        bytes[plane][i / 8 * 2 + i % 2] |= ((U32)digit & 0xFF) << i % 8 / 2 * 8;
      }
      sum += code;
    }
    memcpy(codes_, bytes, sizeof codes_);
    correction_ = sum * -kOffset;
    scales_ = from_bits(amax) / (2 * kMaxCode);
    return true;
  }

  template <int kRows>
  NF_INLINE static void dot(const U32 (&words)[2], const IntegerStep* (&x)[kRows], F32 (&out)[kRows]) {
    const auto decode = [](U32 v) NF_INLINE_LAMBDA { return look_up_bytes(doubled_nibbles(kOffset), (U8)v & 15); };
    const U8 weights[4] = {decode(words[0]), decode(words[0] >> 4), decode(words[1]), decode(words[1] >> 4)};
    NF_UNROLL for (int i = 0; i < kRows; ++i) {
      I32 sum = dot_bytes(weights, x[i]->codes_[0]) + x[i]->correction_;
      if constexpr (kPlanes == 2) sum += dot_bytes<256>(weights, x[i]->codes_[1]);
      out[i] = __builtin_convertvector(sum, F32) * x[i]->scales_;
    }
  }

 private:
  static constexpr int kOffset = 12;  // makes the weights unsigned, as x86's byte multiplies need
  static constexpr float kMaxCode = kPlanes == 1 ? 127 : 127 * 257;

  // Byte j of a lane of a plane's vector 2h + p is item 8h + 2j + p, the order in which nibbles come apart.
  I8 codes_[kPlanes][4];
  I32 correction_;  // takes kOffset out of a sum again
  F32 scales_;      // halved, because the weights are doubled
};

using Int8Step = IntegerStep<1>;
using Int16Step = IntegerStep<2>;

}  // namespace narrowfloat::NF_TARGET
#endif
