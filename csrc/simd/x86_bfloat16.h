// The bfloat16 instructions of AVX512-BF16 and AMX, which only some processors with AVX-512 have.
//
// They are written in assembly, so that the compiler is not told of them and cannot use them elsewhere. All read a
// subnormal input as zero, and flush a subnormal sum to zero. A pair is two bfloat16 values in one 32-bit lane.
#pragma once

#include "simd/avx512.h"

namespace narrowfloat::avx512 {

// Returns the pairs whose first values are `low` and whose second are `high`. Both are truncated to bfloat16.
NF_INLINE U32 make_pairs(F32 low, F32 high) {
  const U32 lane{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, upper_bytes = lane % 4 * 0x404 + 0x302;
  return (U32)_mm512_mask_shuffle_epi8((__m512i)high, 0x3333333333333333, (__m512i)low, (__m512i)upper_bytes);
}

// Looks up the low four bits of each lane.
NF_INLINE F32 look_up_low_nibbles(const float (&table)[16], U32 index) {
  return look_up_floats(load<F32>(table), index);
}

// Looks up the low seven bits of each byte. The instruction is AVX512-VBMI's.
NF_INLINE U8 look_up_low_septets(const uint8_t (&table)[128], U8 index) {
  asm("vpermi2b %2, %1, %0" : "+v"(index) : "v"(load<U8>(table)), "v"(load<U8>(table + kVectorBytes)));
  return index;
}

// Adds the dot product of each pair of `a` with that of `b`.
NF_INLINE F32 add_pair_dots(U32 a, U32 b, F32 sums) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

// Gives this thread eight tile registers, each of kLanes vectors. In memory, a tile's vectors are consecutive.
NF_INLINE void configure_tiles() {
  alignas(64) static constexpr struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } kConfig{1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  asm volatile("ldtilecfg %0" : : "m"(kConfig));
}

// Spares the operating system from saving the tile registers at each context switch.
NF_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int kTile>
NF_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
NF_INLINE void load_tile(const U32* from) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(int64_t{kVectorBytes}), "i"(kTile) : "memory");
}

// Loads a tile that will not be needed again soon, and so should not displace others from the L1 cache.
template <int kTile>
NF_INLINE void stream_tile(const U32* from) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(int64_t{kVectorBytes}), "i"(kTile) : "memory");
}

template <int kTile>
NF_INLINE void store_tile(F32* to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(int64_t{kVectorBytes}), "i"(kTile) : "memory");
}

// sums[i][j] += the sum over p of the dot product of the pairs a[i][p] and b[p][j].
template <int kSums, int kA, int kB>
NF_INLINE void add_tile_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
}

}  // namespace narrowfloat::avx512
