// Multiplies bfloat16 activations by panels of the weight that are decoded to bfloat16 without rounding.
//
// For each slice of K, a block's rows of x are copied into tiles that stay in the L2 cache. Each strip of the weight is
// then decoded into the L1 cache and multiplied by all of them.
#pragma once

#include "gemm/bfloat16/weight.h"

namespace narrowfloat::NF_TARGET {

constexpr int kBfloat16BlockRows = 256, kBfloat16BlockColumns = 512;
constexpr int kTileSide = 2 * kLanes;  // of what an engine multiplies at once

// This takes the place of the float32 kernels' scratch memory.
struct Bfloat16Scratch {
  static constexpr int kSliceVectors = kSliceDepth / 2;  // in the tiles of kLanes rows or columns

  TileSums sums[kBfloat16BlockColumns / kTileSide * kBfloat16BlockRows / kTileSide], partial_sums[2];
  U32 x[kBfloat16BlockRows / kLanes][kSliceVectors], w[2][kSliceVectors];
  F32 factors[2][kSliceDepth / kMinFactorDepth];
  SplitWeight::Staging staging;
};
static_assert(sizeof(Bfloat16Scratch) <= sizeof(GemmScratch) && kBfloat16BlockColumns <= kBlockColumns);

// Copies a slice of the block's rows of x into tiles, padded with zeros. Returns false if a value is out of range.
inline bool copy_x_to_tiles(const OutputBlock& block, int64_t k, int depth, Bfloat16Scratch& scratch) {
  const int64_t pitch = block.x.row_bytes();
  MagnitudeRange range;
  for (int row = 0; row < block.rows; row += kLanes) {
    const int rows = min(kLanes, block.rows - row);
    const uint8_t* from = block.x.start({0, block.m + row, k, rows, depth});
    U32* tile = scratch.x[row / kLanes];
    for (int at = 0; at < depth; at += kTileDepth, from += kVectorBytes, tile += kLanes) {
      if (rows == kLanes && depth - at >= kTileDepth) {
        const uint8_t* pairs = from;
        NF_UNROLL for (int i = 0; i < kLanes; ++i, pairs += pitch) {
          prefetch(pairs, kLanes * pitch);
          range.include(tile[i] = load<U32>(pairs));
        }
        continue;
      }
      for (int i = 0; i < kLanes; ++i) {
        tile[i] = i < rows && depth - at >= kTileDepth ? load<U32>(from + i * pitch) : U32{};
        if (i < rows && depth - at < kTileDepth) memcpy(tile + i, from + i * pitch, 2 * (depth - at));
        range.include(tile[i]);
      }
    }
  }
  return range.is_within(kMaxActivationExponent);
}

// Returns whether a factor that is out of range meets a sum other than zero. A row of zeros usually has the least
// scale, and is exact under any.
NF_INLINE bool has_factor_out_of_range(F32 factors, const F32* partial_sums, int rows) {
  const I32 outside = is_outside(factors, kMaxFactorExponent);
  if (!any_lane(outside)) return false;
  I32 is_nonzero{};
  for (int i = 0; i < rows; ++i) is_nonzero |= partial_sums[i] != 0;
  return any_lane(outside & is_nonzero);
}

// What remains to be done with an engine's partial sums: each is multiplied by its column's factor and added to the
// running sum, which after the last part of K goes to the result with its bias. It is done a few rows at a time, while
// the engine computes the next partial sums.
struct Epilogue {
  F32 factors[2], bias[2];
  const TileSums* partial_sums;
  TileSums* sums;
  bool is_first;
  uint8_t* out;  // null before the last part of K
  int64_t pitch;
  ValueType type;
  int row, rows, columns;

  NF_INLINE void advance(int n_rows) {
    for (const int end = min(row + n_rows, rows); row < end; ++row) {
      F32 v[2];
      NF_UNROLL for (int half = 0; half < 2; ++half) {
        v[half] = multiply_add((*partial_sums)[half][row], factors[half], is_first ? F32{} : (*sums)[half][row]);
      }
      if (!out) {
        (*sums)[0][row] = v[0], (*sums)[1][row] = v[1];
        continue;
      }
      with_type(type, [&](auto tag) NF_INLINE_LAMBDA {
        uint8_t edge[kTileSide * tag.kBytes], *to = out + row * pitch, *whole = columns == kTileSide ? to : edge;
        prefetch(to, kTileSide * tag.kBytes);
        tag.write(whole, v[0] + bias[0]), tag.write(whole + kLanes * tag.kBytes, v[1] + bias[1]);
        if (columns < kTileSide) memcpy(to, edge, columns * tag.kBytes);
      });
    }
  }
};

// Returns false, with the block unfinished, if it meets a value outside the ranges of ranges.h.
template <class Engine>
bool multiply_by_bfloat16_panels(const OutputBlock& block, const SplitWeight& w) {
  const Gemm& gemm = block.gemm;
  Bfloat16Scratch& scratch = reinterpret_cast<Bfloat16Scratch&>(block.scratch);
  const int factor_depth = w.factor_depth();
  const int64_t size = item_bytes(gemm.type), pitch = gemm.n * size;
  const Engine engine;
  Epilogue pending{};
  int turn = 0;

  for (int64_t k = 0; k < gemm.k; k += kSliceDepth) {
    const int depth = block.depth_from(k, kSliceDepth);
    if (!copy_x_to_tiles(block, k, depth, scratch)) return false;
    TileSums* sums = scratch.sums;

    for (int column = 0; column < block.columns; column += kTileSide) {
      const int columns = min(kTileSide, block.columns - column), last_half = columns > kLanes;
      for (int half = 0; half <= last_half; ++half) {
        const Area area{block.group, block.n + column + half * kLanes, k, min(kLanes, columns - half * kLanes), depth};
        if (!w.decode(area, scratch.staging, scratch.w[half])) return false;
        w.read_factors(area, scratch.factors[half]);
      }
      F32 bias[2] = {};
      if (k + depth == gemm.k) block.read_bias(column, columns, reinterpret_cast<float*>(bias));

      for (int row = 0; row < block.rows; row += kTileSide, ++sums) {
        const int rows = min(kTileSide, block.rows - row);
        for (int at = 0, part = 0; at < depth; at += factor_depth, ++part) {
          const int count = min(factor_depth, depth - at), n_tiles = ceil_div(count, kTileDepth);
          const int rows_per_tile = (pending.rows + n_tiles - 1) / n_tiles;
          TileSums& partial_sums = scratch.partial_sums[turn ^= 1];
          engine.multiply({scratch.x[row / kLanes] + at / 2, scratch.x[row / kLanes + 1] + at / 2}, rows,
                          {scratch.w[0] + at / 2, scratch.w[last_half] + at / 2}, n_tiles, partial_sums,
                          [&]() NF_INLINE_LAMBDA { pending.advance(rows_per_tile); });
          pending.advance(kTileSide);

          const F32 first = scratch.factors[0][part], second = scratch.factors[last_half][part];
          if (has_factor_out_of_range(first, partial_sums[0], rows) ||
              has_factor_out_of_range(second, partial_sums[1], rows))
            return false;
          uint8_t* out = block.out + (block.m + row) * pitch + (block.n + column) * size;
          pending = {{first, second},
                     {bias[0], bias[1]},
                     &partial_sums,
                     sums,
                     k + at == 0,
                     k + at + count == gemm.k ? out : nullptr,
                     pitch,
                     gemm.type,
                     0,
                     rows,
                     columns};
        }
      }
    }
  }
  pending.advance(kTileSide);
  return true;
}

}  // namespace narrowfloat::NF_TARGET
