// The inner kernels of the bfloat16 GEMM, one for each instruction set.
//
// A tile is kLanes vectors. A tile of x holds kLanes pairs along K for each of kLanes rows. A tile of the weight holds
// the same pairs, one in each vector, for kLanes columns of the result. Tiles that follow each other along K are
// consecutive in memory.
//
// Engine::multiply(x, rows, w, n_tiles, out, meanwhile) multiplies up to 2 * kLanes rows by 2 * kLanes columns over
// n_tiles tiles of K. It reads the rows' padding up to a whole tile, and may write the sums for it. An engine that
// leaves the vector units idle calls meanwhile() for each tile of K.
#pragma once

#include "simd/simd.h"
#include "targets.h"

namespace narrowfloat::NF_TARGET {

constexpr int kTileDepth = 2 * kLanes;  // the elements of K in a tile

// The tiles of the first and second kLanes rows or columns.
struct TilePair {
  const U32 *first, *second;
};

// The sums of row i are at [0][i] for the first kLanes columns, and at [1][i] for the second.
using TileSums = F32[2][2 * kLanes];

// Multiplies with AVX512-BF16.
struct PairDotEngine {
  static constexpr const char* kName = "bfloat16 panels";
  static constexpr int kMinRows = 13;  // where the float32 dot products end
  static bool is_permitted() { return true; }

  template <class Work>
  NF_INLINE void multiply(TilePair x, int rows, TilePair w, int n_tiles, TileSums& out, Work) const {
    constexpr int kRows = kLanes / 2;  // enough sums to hide the instruction's latency
    for (int row = 0; row < rows; row += kRows) {
      const U32* x_rows = (row < kLanes ? x.first : x.second) + row % kLanes;
      F32 sums[kRows][2] = {};
      for (int64_t at = 0; at < n_tiles * kLanes; at += kLanes) {
        const uint8_t* pairs = reinterpret_cast<const uint8_t*>(x_rows + at);
#pragma GCC unroll 4
        for (int64_t p = 0; p < kLanes; ++p) {
          const U32 first = w.first[at + p], second = w.second[at + p];
          NF_UNROLL for (int i = 0; i < kRows; ++i) {
            const U32 pair = (U32)splat(load<int32_t>(pairs + i * kVectorBytes + 4 * p));
            sums[i][0] = add_pair_dots(pair, first, sums[i][0]);
            sums[i][1] = add_pair_dots(pair, second, sums[i][1]);
          }
        }
      }
      NF_UNROLL for (int i = 0; i < kRows; ++i) out[0][row + i] = sums[i][0], out[1][row + i] = sums[i][1];
    }
  }
};

// Multiplies with AMX. While it lives, the thread's tile registers are configured: 0 to 3 hold sums, 4 and 5 hold x,
// and 6 and 7 hold the weight.
struct TileEngine {
  static constexpr const char* kName = "bfloat16 tiles";
  static constexpr int kMinRows = 6;  // with fewer, the float32 dot products are faster
  static bool is_permitted() { return request_tile_registers(); }

  TileEngine() { configure_tiles(); }
  TileEngine(const TileEngine&) = delete;
  ~TileEngine() { release_tiles(); }

  template <class Work>
  NF_INLINE void multiply(TilePair x, int rows, TilePair w, int n_tiles, TileSums& out, Work meanwhile) const {
    const bool is_tall = rows > kLanes;
    zero_tile<0>(), zero_tile<1>();
    if (is_tall) zero_tile<2>(), zero_tile<3>();
    for (int64_t at = 0; at < n_tiles * kLanes; at += kLanes) {
      stream_tile<4>(x.first + at), load_tile<6>(w.first + at);
      add_tile_product<0, 4, 6>();
      load_tile<7>(w.second + at);
      add_tile_product<1, 4, 7>();
      if (is_tall) {
        stream_tile<5>(x.second + at);
        add_tile_product<2, 5, 6>(), add_tile_product<3, 5, 7>();
      }
      meanwhile();
    }
    store_tile<0>(out[0]), store_tile<1>(out[1]);
    if (is_tall) store_tile<2>(out[0] + kLanes), store_tile<3>(out[1] + kLanes);
  }
};

}  // namespace narrowfloat::NF_TARGET
