// A Step (see fp4_dots.h) that holds x exactly, in float32.
#pragma once

#include "gemm/fp4_dots.h"

#if NF_HAS_BYTE_DOTS
namespace narrowfloat::NF_TARGET {

class FloatStep {
 public:
  // Returns false if an item is NaN or infinite, or so large or small that it or a run's sum could leave float32's
  // normal range.
  bool pack(const F32 (&v)[kRun]) {
    for (int i = 0; i < kRun; ++i) {
      if (!is_zero_or_moderate(magnitude_bits(v[i]))) return false;
      items_[i] = v[i] * (1 / kUnit);
    }
    return true;
  }

  template <int kRows>
  NF_INLINE static void dot(const U32 (&words)[2], const FloatStep* (&x)[kRows], F32 (&out)[kRows]) {
    F32 sums[kRows][2];
    NF_UNROLL for (int h = 0; h < 2; ++h) {
      NF_UNROLL for (int n = 0; n < 8; ++n) {
        const F32 weights = nibble(words[h], n);
        NF_UNROLL for (int i = 0; i < kRows; ++i) {
          const F32 items = x[i]->items_[8 * h + n];
          sums[i][h] = n ? multiply_add(weights, items, sums[i][h]) : weights * items;
        }
      }
    }
    NF_UNROLL for (int i = 0; i < kRows; ++i) out[i] = sums[i][0] + sums[i][1];
  }

 private:
  // Returns the value of nibble n of each lane, times kUnit.
#if NF_VECTOR_BYTES == 64
  static constexpr float kUnit = 1;
  NF_INLINE static F32 nibble(U32 words, int n) {
    return look_up_floats(load<F32>(NibbleReader::kValues), words >> 4 * n);
  }
#else
  static constexpr float kUnit = 0x1p25f;  // twice the value, in a lane's top byte
  NF_INLINE static F32 nibble(U32 words, int n) {
    const U32 bytes = (U32)look_up_bytes(doubled_nibbles(0), (U8)(words >> n % 2 * 4) & 15);
    U32 to_top{};
    NF_UNROLL for (int lane = 0; lane < kLanes; ++lane) to_top[lane] = (lane % 4 * 4 + n / 2) << 24 | 0x808080;
    const U32 top = n < 2 ? bytes << 24 : n < 6 ? (U32)look_up_bytes((U8)bytes, (U8)to_top) : bytes & 0xFF000000;
    return __builtin_convertvector((I32)top, F32);
  }
#endif

  F32 items_[kRun];  // divided by kUnit
};

}  // namespace narrowfloat::NF_TARGET
#endif
