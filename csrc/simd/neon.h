// AArch64's Advanced SIMD. baseline.h says what each function means.
#pragma once

#include <arm_neon.h>

#define NF_VECTOR_BYTES 16
#define NF_HAS_FLOAT16 1
#define NF_HAS_BYTE_DOTS 1
#include "simd/vector.h"

namespace narrowfloat::neon {

NF_INLINE U8 narrow(U16 a, U16 b) { return shuffle<Unzip<0>>((U8)a, (U8)b); }
NF_INLINE U8 narrow(I32 a, I32 b, I32 c, I32 d) {
  return narrow(shuffle<Unzip<0>>((U16)a, (U16)b), shuffle<Unzip<0>>((U16)c, (U16)d));
}

NF_INLINE I8 gather_signs(const I32 (&v)[4]) {
  return shuffle<Unzip<1>>((I8)shuffle<Unzip<1>>((U16)v[0], (U16)v[1]), (I8)shuffle<Unzip<1>>((U16)v[2], (U16)v[3]));
}
NF_INLINE U8 gather_field_sums(const I32 (&v)[4], int shift) {
  const auto sums = [shift](U16 a, U16 b) {
    return shuffle<Unzip<0>>(a, b) + (shuffle<Unzip<1>>(a, b) >> (shift - 16));
  };
  return narrow(sums((U16)v[0], (U16)v[1]), sums((U16)v[2], (U16)v[3]));
}
NF_INLINE U8 in_order(U8 v) { return v; }

NF_INLINE U16 load_u8_as_u16(const void* from) { return (U16)vmovl_u8(load<uint8x8_t>(from)); }
NF_INLINE I32 load_u16(const void* from) { return (I32)vmovl_u16(load<uint16x4_t>(from)); }
NF_INLINE I32 load_u8(const void* from) {
  return (I32)vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(load<uint32_t>(from))))));
}
NF_INLINE void store_u16(void* to, I32 v) { store(to, vmovn_u32((uint32x4_t)v)); }

NF_INLINE F32 load_float16(const void* from) { return (F32)vcvt_f32_f16(load<float16x4_t>(from)); }
NF_INLINE void store_float16(void* to, F32 v) { store(to, vcvt_f16_f32((float32x4_t)v)); }
NF_INLINE F64 to_doubles(HalfF32 v) { return (F64)vcvt_f64_f32((float32x2_t)v); }

NF_INLINE U64 multiply_wide(U64 a, uint32_t b) { return (U64)vmull_n_u32(vmovn_u64((uint64x2_t)a), b); }
NF_INLINE bool any_greater(I32 a, I32 b) { return vmaxvq_u32((uint32x4_t)(a > b)); }

NF_INLINE F32 multiply_add(F32 a, F32 b, F32 c) {
  return (F32)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

NF_INLINE U16 load_i8_as_u16(const void* from) { return (U16)vmovl_s8(load<int8x8_t>(from)); }
template <int kHalf>
NF_INLINE F32 widen_float16(U16 v) {
  return (F32)(kHalf ? vcvt_high_f32_f16((float16x8_t)v) : vcvt_f32_f16(vget_low_f16((float16x8_t)v)));
}

NF_INLINE U8 load_tables(const void* low, const void*) { return load<U8>(low); }
NF_INLINE void load_unzipped(const uint8_t* from, U32 (&out)[2]) {
  const U32 a = load<U32>(from), b = load<U32>(from + 16);
  out[0] = shuffle<Unzip<0>>(a, b), out[1] = shuffle<Unzip<1>>(a, b);
}
NF_INLINE U8 look_up_bytes(U8 table, U8 index) { return (U8)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)index); }
template <int kFactor = 1>
NF_INLINE I32 dot_bytes(const U8 (&a)[4], const I8 (&b)[4]) {
  int16x8_t low{}, high{};
  NF_UNROLL for (int i = 0; i < 4; ++i) {
    low = vmlal_s8(low, vget_low_s8((int8x16_t)a[i]), vget_low_s8((int8x16_t)b[i]));
    high = vmlal_high_s8(high, (int8x16_t)a[i], (int8x16_t)b[i]);
  }
  return (I32)vpaddlq_s16(vpaddq_s16(low, high)) * kFactor;
}

NF_INLINE void look_up_nibbles(const float (&table)[16], const uint8_t* from, const float* factors, F32* out) {
  const U8 bytes = load<U8>(from),
           indices[2] = {shuffle<Zip<0>>(bytes & 15, bytes >> 4), shuffle<Zip<1>>(bytes & 15, bytes >> 4)};
  NF_UNROLL for (int i = 0; i < 2; ++i) {
    const U8 low = look_up_bytes(bytes_of<2>(table), indices[i]), high = look_up_bytes(bytes_of<3>(table), indices[i]);
    const U16 halves[2] = {(U16)shuffle<Zip<0>>(low, high), (U16)shuffle<Zip<1>>(low, high)};
    NF_UNROLL for (int j = 0; j < 2; ++j) {
      out[4 * i + 2 * j] = (F32)shuffle<Zip<0>>(U16{}, halves[j]) * factors[i];
      out[4 * i + 2 * j + 1] = (F32)shuffle<Zip<1>>(U16{}, halves[j]) * factors[i];
    }
  }
}

}  // namespace narrowfloat::neon
