// Takes the place of csrc/targets.cpp with targets whose bfloat16 instructions are plain C++, so that their GEMM runs
// on any processor. It follows Intel's descriptions of the instructions, subnormals included, with tiles as wide as
// NF_TARGET's vectors. csrc/simd/x86_bfloat16.h says what each function means.
#include <cstdlib>

#include "simd/simd.h"

namespace narrowfloat::NF_TARGET {

NF_INLINE U32 make_pairs(F32 low, F32 high) { return (U32)low >> 16 | ((U32)high & 0xFFFF0000); }

inline F32 look_up_low_nibbles(const float (&table)[16], U32 index) {
  F32 values{};
  for (int i = 0; i < kLanes; ++i) values[i] = table[index[i] & 15];
  return values;
}

inline U8 look_up_low_septets(const uint8_t (&table)[128], U8 index) {
  U8 values{};
  for (int i = 0; i < kVectorBytes; ++i) values[i] = table[index[i] & 127];
  return values;
}

NF_INLINE F32 flushed(F32 v) { return (bits_of(v) & 0x7F800000) == 0 ? from_bits(bits_of(v) & INT32_MIN) : v; }

inline F32 add_pair_dots(U32 a, U32 b, F32 sums) {
  sums = flushed(flushed(sums) + flushed((F32)(a & 0xFFFF0000)) * flushed((F32)(b & 0xFFFF0000)));
  return flushed(sums + flushed((F32)(a << 16)) * flushed((F32)(b << 16)));
}

thread_local bool has_tiles = false;
thread_local U32 tile_registers[8][kLanes];

inline U32* tile(int index) {
  if (!has_tiles) std::abort();  // the processor raises an invalid-opcode exception
  return tile_registers[index];
}

inline void configure_tiles() { has_tiles = true; }
inline void release_tiles() { has_tiles = false; }

template <int kTile>
void zero_tile() {
  memset(tile(kTile), 0, kLanes * kVectorBytes);
}

template <int kTile>
void load_tile(const U32* from) {
  memcpy(tile(kTile), from, kLanes * kVectorBytes);
}

template <int kTile>
void stream_tile(const U32* from) {
  load_tile<kTile>(from);
}

template <int kTile>
void store_tile(F32* to) {
  memcpy(to, tile(kTile), kLanes * kVectorBytes);
}

template <int kSums, int kA, int kB>
void add_tile_product() {
  U32 *sums = tile(kSums), *a = tile(kA), *b = tile(kB);
  for (int i = 0; i < kLanes; ++i) {
    for (int p = 0; p < kLanes; ++p) sums[i] = (U32)add_pair_dots(a[i][p] + U32{}, b[p], (F32)sums[i]);
  }
}

}  // namespace narrowfloat::NF_TARGET

#include "gemm/bfloat16/dispatch.h"

namespace narrowfloat {

const Target* const* supported_targets() {
  using namespace NF_TARGET;
  static constexpr Target kPairDots = with_bfloat16_gemm<PairDotEngine>({}, "avx512_bf16");
  static constexpr Target kTiles = with_bfloat16_gemm<TileEngine>({}, "amx");
  static constexpr const Target* kTargets[] = {&kPairDots, &kTiles, nullptr};
  return kTargets;
}

bool request_tile_registers() { return !std::getenv("REFUSE_TILE_REGISTERS"); }

}  // namespace narrowfloat
