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
#define NF_HAS_BYTE_DOTS 1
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

NF_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

NF_INLINE U16 load_i8_as_u16(const void* from) { return (U16)_mm512_cvtepi8_epi16(load<__m256i>(from)); }
template <int kHalf>
NF_INLINE F32 widen_float16(U16 v) {
  return _mm512_cvtph_ps((__m256i)half_of<kHalf>((F32)v));
}

NF_INLINE U8 load_tables(const void* low, const void* high) {
  return (U8)_mm512_mask_broadcast_i32x4(_mm512_broadcast_i32x4(load<__m128i>(low)), 0xFF00, load<__m128i>(high));
}
NF_INLINE void load_unzipped(const uint8_t* from, U32 (&out)[2]) {
  const U32 a = (U32)load_once(from), b = (U32)load_once(from + 64);
  out[0] = shuffle<Unzip<0>>(a, b), out[1] = shuffle<Unzip<1>>(a, b);
}
NF_INLINE U8 look_up_bytes(U8 table, U8 index) { return (U8)_mm512_shuffle_epi8((__m512i)table, (__m512i)index); }
template <int kFactor = 1>
NF_INLINE I32 dot_bytes(const U8 (&a)[4], const I8 (&b)[4]) {
  const auto pairs = [&](int i) NF_INLINE_LAMBDA { return (I16)_mm512_maddubs_epi16((__m512i)a[i], (__m512i)b[i]); };
  return (I32)_mm512_madd_epi16((__m512i)((pairs(0) + pairs(1)) + (pairs(2) + pairs(3))),
                                _mm512_set1_epi16(kFactor));
}

NF_INLINE F32 look_up_floats(F32 table, U32 index) { return _mm512_permutexvar_ps((__m512i)index, table); }

NF_INLINE void look_up_nibbles(const float (&table)[16], const uint8_t* from, const float* factors, F32* out) {
  // Lane i gets the bytes that hold nibbles i and 16 + i. The permutation sees only an index's low four bits.
  const U32 lane{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const U32 bytes = (U32)look_up_bytes((U8)_mm512_broadcast_i32x4(load<__m128i>(from)), (U8)(lane / 2 * 0x101 + 0x800));
  NF_UNROLL for (int i = 0; i < 2; ++i) {
    out[i] = look_up_floats(load<F32>(table) * factors[i], bytes >> (lane % 2 * 4 + 8 * i));
  }
}

}  // namespace narrowfloat::avx512
