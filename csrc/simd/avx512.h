// AVX-512 F, BW, DQ and VL. baseline.h says what each function means.
#pragma once

// GCC 12 warns about the deliberately undefined vectors in its own header.
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#define NF_VECTOR_BYTES 64
#define NF_HAS_FLOAT16 1
#include "simd/vector.h"

namespace narrowfloat::avx512 {

// The packing instructions work within each quarter of a vector, and a permutation then restores the order.
NF_INLINE U8 in_order(U8 v) {
  return (U8)_mm512_permutexvar_epi32((__m512i)I32{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}, (__m512i)v);
}
NF_INLINE __m512i pack_words(I32 a, I32 b) { return _mm512_packs_epi32((__m512i)a, (__m512i)b); }

NF_INLINE U8 narrow(U16 a, U16 b) {
  const __m512i packed = _mm512_packus_epi16((__m512i)a, (__m512i)b);
  return (U8)_mm512_permutexvar_epi64((__m512i)U64{0, 2, 4, 6, 1, 3, 5, 7}, packed);
}
NF_INLINE U8 narrow(I32 a, I32 b, I32 c, I32 d) {
  return in_order((U8)_mm512_packus_epi16(pack_words(a, b), pack_words(c, d)));
}

NF_INLINE I8 gather_signs(const I32 (&v)[4]) {
  return (I8)_mm512_packs_epi16(pack_words(v[0], v[1]), pack_words(v[2], v[3]));
}
NF_INLINE U8 gather_field_sums(const I32 (&v)[4], int shift) {
  // One multiply-add lines the low field up with the high one, and one high product then shifts twice as many lanes.
  const __m512i weights = _mm512_set1_epi32(0x10000 | 1 << (shift - 16)), down = _mm512_set1_epi16(1 << (32 - shift));
  const auto sums = [=](I32 a, I32 b) NF_INLINE_LAMBDA {
    const I32 first = (I32)_mm512_madd_epi16((__m512i)a, weights), second = (I32)_mm512_madd_epi16((__m512i)b, weights);
    return _mm512_mulhi_epu16(pack_words(first, second), down);
  };
  return (U8)_mm512_packus_epi16(sums(v[0], v[1]), sums(v[2], v[3]));
}

NF_INLINE U16 load_u8_as_u16(const void* from) { return (U16)_mm512_cvtepu8_epi16(load<__m256i>(from)); }
NF_INLINE I32 load_u16(const void* from) { return (I32)_mm512_cvtepu16_epi32(load<__m256i>(from)); }
NF_INLINE I32 load_u8(const void* from) { return (I32)_mm512_cvtepu8_epi32(load<__m128i>(from)); }
NF_INLINE void store_u16(void* to, I32 v) { store(to, _mm512_cvtepi32_epi16((__m512i)v)); }

NF_INLINE F32 load_float16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
NF_INLINE void store_float16(void* to, F32 v) {
  store(to, _mm512_maskz_cvtps_ph(0xFFFF, v, _MM_FROUND_TO_NEAREST_INT));
}
NF_INLINE F64 to_doubles(HalfF32 v) { return _mm512_cvtps_pd(v); }

NF_INLINE U64 multiply_wide(U64 a, uint32_t b) { return (U64)_mm512_mul_epu32((__m512i)a, _mm512_set1_epi64(b)); }
NF_INLINE bool any_greater(I32 a, I32 b) { return _mm512_cmpgt_epi32_mask((__m512i)a, (__m512i)b); }

}  // namespace narrowfloat::avx512
