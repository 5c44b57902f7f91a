// No intrinsics: whatever every processor of the architecture has.
#pragma once

#define NF_VECTOR_BYTES 16
#define NF_HAS_FLOAT16 0  // whether there are load_float16 and store_float16
#include "simd/vector.h"

namespace narrowfloat::baseline {

// Lanes below 256 to bytes, in order.
NF_INLINE U8 narrow(U16 a, U16 b) { return shuffle<Unzip<0>>((U8)a, (U8)b); }
NF_INLINE U8 narrow(I32 a, I32 b, I32 c, I32 d) {
  return narrow((U16)narrow((U16)a, (U16)b), (U16)narrow((U16)c, (U16)d));
}

// Bytes with the signs of the lanes, in order.
NF_INLINE I8 narrow_signs(I32 a, I32 b, I32 c, I32 d) { return (I8)narrow(a >> 31, b >> 31, c >> 31, d >> 31); }

// Unsigned items to lanes of twice or four times their width.
NF_INLINE U16 load_u8_as_u16(const void* from) { return (U16)shuffle<Zip<0>>((U8)U64{load<uint64_t>(from)}, U8{}); }
NF_INLINE I32 load_u16(const void* from) { return (I32)shuffle<Zip<0>>((U16)U64{load<uint64_t>(from)}, U16{}); }
NF_INLINE I32 load_u8(const void* from) {
  return (I32)shuffle<Zip<0>>((U16)shuffle<Zip<0>>((U8)U32{load<uint32_t>(from)}, U8{}), U16{});
}

// Lanes below 65536.
NF_INLINE void store_u16(void* to, I32 v) { store(to, ((U64)shuffle<Unzip<0>>((U16)v, (U16)v))[0]); }

NF_INLINE F64 to_doubles(HalfF32 v) { return __builtin_convertvector(v, F64); }

// The whole product of each lane's low 32 bits.
NF_INLINE U64 multiply_wide(U64 a, uint32_t b) { return (a & 0xFFFFFFFF) * b; }

NF_INLINE bool any_greater(I32 a, I32 b) {
  const U64 mask = (U64)(a > b);
  return mask[0] | mask[1];
}

}  // namespace narrowfloat::baseline
