// AVX2 with FMA, F16C and BMI2. baseline.h says what each function means.
#pragma once

#include <immintrin.h>

#define NF_VECTOR_BYTES 32
#define NF_HAS_FLOAT16 1
#define NF_HAS_BYTE_DOTS 1
#include "simd/vector.h"

namespace narrowfloat::avx2 {

// The packing instructions work within each half of a vector, and a permutation then restores the order.
NF_INLINE U8 in_order(U8 v) {
  return (U8)_mm256_permutevar8x32_epi32((__m256i)v, (__m256i)I32{0, 4, 1, 5, 2, 6, 3, 7});
}
NF_INLINE __m256i pack_words(I32 a, I32 b) { return _mm256_packs_epi32((__m256i)a, (__m256i)b); }

NF_INLINE U8 narrow(U16 a, U16 b) {
  const __m256i packed = _mm256_packus_epi16((__m256i)a, (__m256i)b);
  return (U8)_mm256_permute4x64_epi64(packed, _MM_SHUFFLE(3, 1, 2, 0));
}
NF_INLINE U8 narrow(I32 a, I32 b, I32 c, I32 d) {
  return in_order((U8)_mm256_packus_epi16(pack_words(a, b), pack_words(c, d)));
}

NF_INLINE I8 gather_signs(const I32 (&v)[4]) {
  return (I8)_mm256_packs_epi16(pack_words(v[0], v[1]), pack_words(v[2], v[3]));
}
NF_INLINE U8 gather_field_sums(const I32 (&v)[4], int shift) {
  // One multiply-add lines the low field up with the high one, and one high product then shifts twice as many lanes.
  const __m256i weights = _mm256_set1_epi32(0x10000 | 1 << (shift - 16)), down = _mm256_set1_epi16(1 << (32 - shift));
  const auto sums = [=](I32 a, I32 b) NF_INLINE_LAMBDA {
    const I32 first = (I32)_mm256_madd_epi16((__m256i)a, weights), second = (I32)_mm256_madd_epi16((__m256i)b, weights);
    return _mm256_mulhi_epu16(pack_words(first, second), down);
  };
  return (U8)_mm256_packus_epi16(sums(v[0], v[1]), sums(v[2], v[3]));
}

NF_INLINE U16 load_u8_as_u16(const void* from) { return (U16)_mm256_cvtepu8_epi16(load<__m128i>(from)); }
NF_INLINE I32 load_u16(const void* from) { return (I32)_mm256_cvtepu16_epi32(load<__m128i>(from)); }
NF_INLINE I32 load_u8(const void* from) { return (I32)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))); }
NF_INLINE void store_u16(void* to, I32 v) {
  store(to, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1)));
}

NF_INLINE F32 load_float16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
NF_INLINE void store_float16(void* to, F32 v) { store(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
NF_INLINE F64 to_doubles(HalfF32 v) { return _mm256_cvtps_pd(v); }

NF_INLINE U64 multiply_wide(U64 a, uint32_t b) { return (U64)_mm256_mul_epu32((__m256i)a, _mm256_set1_epi64x(b)); }
NF_INLINE bool any_greater(I32 a, I32 b) { return _mm256_movemask_ps((__m256)(a > b)); }

NF_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

NF_INLINE U16 load_i8_as_u16(const void* from) { return (U16)_mm256_cvtepi8_epi16(load<__m128i>(from)); }
template <int kHalf>
NF_INLINE F32 widen_float16(U16 v) {
  return _mm256_cvtph_ps((__m128i)half_of<kHalf>((F32)v));
}

NF_INLINE U8 load_tables(const void* low, const void* high) {
  const __m256i repeated = _mm256_broadcastsi128_si256(load<__m128i>(low));
  return (U8)(low == high ? repeated : _mm256_inserti128_si256(repeated, load<__m128i>(high), 1));
}
NF_INLINE void load_unzipped(const uint8_t* from, U32 (&out)[2]) {
  // Loads move halves across a vector for less than shuffles do.
  const __m256 a = (__m256)load_tables(from, from + 32), b = (__m256)load_tables(from + 16, from + 48);
  out[0] = (U32)_mm256_shuffle_ps(a, b, _MM_SHUFFLE(2, 0, 2, 0));
  out[1] = (U32)_mm256_shuffle_ps(a, b, _MM_SHUFFLE(3, 1, 3, 1));
}
NF_INLINE U8 look_up_bytes(U8 table, U8 index) { return (U8)_mm256_shuffle_epi8((__m256i)table, (__m256i)index); }
template <int kFactor = 1>
NF_INLINE I32 dot_bytes(const U8 (&a)[4], const I8 (&b)[4]) {
  const auto pairs = [&](int i) NF_INLINE_LAMBDA { return (I16)_mm256_maddubs_epi16((__m256i)a[i], (__m256i)b[i]); };
  return (I32)_mm256_madd_epi16((__m256i)((pairs(0) + pairs(1)) + (pairs(2) + pairs(3))),
                                _mm256_set1_epi16(kFactor));
}

NF_INLINE void look_up_nibbles(const float (&table)[16], const uint8_t* from, const float* factors, F32* out) {
  // Each 16-bit lane gets the two nibbles that end up in one lane of a pair of results. Multiplying shifts every other
  // lane up, so that one shift down serves low and high nibbles.
  const U16 first{0, 0, 1, 1, 8, 8, 9, 9, 2, 2, 3, 3, 10, 10, 11, 11}, up = (U16)splat(0x10010);
  const U16 bytes = (U16)look_up_bytes(load_tables(from, from), (U8)(first * 0x101 + 0x400));
  const U8 index = (U8)(bytes * up >> 4) & 15;
  const U8 low = look_up_bytes(bytes_of<2>(table), index), high = look_up_bytes(bytes_of<3>(table), index);
  const U32 pairs[2] = {(U32)_mm256_unpacklo_epi8((__m256i)low, (__m256i)high),
                        (U32)_mm256_unpackhi_epi8((__m256i)low, (__m256i)high)};
  NF_UNROLL for (int i = 0; i < 2; ++i) {
    out[2 * i] = (F32)(pairs[i] << 16) * factors[i];
    out[2 * i + 1] = (F32)(pairs[i] & 0xFFFF0000) * factors[i];
  }
}

}  // namespace narrowfloat::avx2
