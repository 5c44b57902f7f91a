// No intrinsics: whatever every processor of the architecture has.
#pragma once

#define NF_VECTOR_BYTES 16
#define NF_HAS_FLOAT16 0  // whether there are load_float16 and store_float16
#define NF_HAS_BYTE_DOTS 0
#include "simd/vector.h"

namespace narrowfloat::baseline {

// Narrows lanes below 256 to bytes, in order.
NF_INLINE U8 narrow(U16 a, U16 b) { return shuffle<Unzip<0>>((U8)a, (U8)b); }
NF_INLINE U8 narrow(I32 a, I32 b, I32 c, I32 d) {
  return narrow((U16)narrow((U16)a, (U16)b), (U16)narrow((U16)c, (U16)d));
}

// These two give a byte for each lane, in an order of the target's choosing that in_order undoes. The first has the
// lane's sign. The second is the lane's bits from `shift` up, plus its low 16 bits as a signed number; the bits in
// between are zero, the sum is below 256, and `shift` is from 18 to 22.
NF_INLINE I8 gather_signs(const I32 (&v)[4]) { return (I8)narrow(v[0] >> 31, v[1] >> 31, v[2] >> 31, v[3] >> 31); }
NF_INLINE U8 gather_field_sums(const I32 (&v)[4], int shift) {
  return narrow(v[0] + (v[0] >> shift), v[1] + (v[1] >> shift), v[2] + (v[2] >> shift), v[3] + (v[3] >> shift));
}
NF_INLINE U8 in_order(U8 v) { return v; }

// These load unsigned items into lanes of twice or four times their width.
NF_INLINE U16 load_u8_as_u16(const void* from) { return (U16)shuffle<Zip<0>>((U8)U64{load<uint64_t>(from)}, U8{}); }
NF_INLINE I32 load_u16(const void* from) { return (I32)shuffle<Zip<0>>((U16)U64{load<uint64_t>(from)}, U16{}); }
NF_INLINE I32 load_u8(const void* from) {
  return (I32)shuffle<Zip<0>>((U16)shuffle<Zip<0>>((U8)U32{load<uint32_t>(from)}, U8{}), U16{});
}

// Stores lanes below 65536 as 16-bit items.
NF_INLINE void store_u16(void* to, I32 v) { store(to, ((U64)shuffle<Unzip<0>>((U16)v, (U16)v))[0]); }

NF_INLINE F64 to_doubles(HalfF32 v) { return __builtin_convertvector(v, F64); }

// Returns the whole product of each lane's low 32 bits.
NF_INLINE U64 multiply_wide(U64 a, uint32_t b) { return (a & 0xFFFFFFFF) * b; }

NF_INLINE bool any_greater(I32 a, I32 b) {
  const U64 mask = (U64)(a > b);
  return mask[0] | mask[1];
}

// Rounds once where the target can.
NF_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }

// Maps the 32 nibbles of 16 bytes, low one first, to their entries in a constant table of bfloat16 values. Each 16 are
// multiplied by a factor.
NF_INLINE void look_up_nibbles(const float (&table)[16], const uint8_t* from, const float* factors, F32* out) {
  NF_UNROLL for (int i = 0; i < 8; ++i, from += 2) {
    out[i] = F32{table[from[0] & 15], table[from[0] >> 4], table[from[1] & 15], table[from[1] >> 4]} * factors[i / 4];
  }
}

// Targets with NF_HAS_FLOAT16 and NF_HAS_BYTE_DOTS also have these:
//   widen_float16<half>(v)       the low (0) or high (1) half of a vector of float16
//   load_i8_as_u16(from)         bytes, with their signs extended
//   look_up_bytes(tables, index) each 16 bytes are a table and its indices, which are below 16, or 128 for a zero
//   load_tables(low, high)       a table for each half of a vector; they are the same if it holds only one
//   load_unzipped(from, out)     the even and the odd 32-bit words of two vectors
//   dot_bytes<factor>(a, b)      each lane's 16 products, from four pairs of vectors, summed and multiplied by the
//                                factor; `a` is at most 32
// A target with 16 lanes also has look_up_floats(table, index), which sees the low four bits of each index.

}  // namespace narrowfloat::baseline
