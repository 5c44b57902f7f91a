// GEMMs that decode a cache-sized panel of the weight and use it for every row of a block.
//
// The inner kernel broadcasts one operand and wants vectors of the other across its free axis. The weight takes
// whichever role suits its storage order, so it is never transposed.
#pragma once

#include "gemm/output_block.h"

namespace narrowfloat::NF_TARGET {

constexpr int kStrip = 2 * kLanes;                 // a register tile's width
constexpr int kTileRows = kRegisters * 3 / 8;      // so its sums take three quarters of the registers
constexpr int kDepth = 512, kPitch = kDepth + 16;  // of the broadcast operand, whose tile stays in the L1 cache
static_assert(kBlockRows * kPitch <= GemmScratch::kX && kColumnUnit / 2 % kTileRows == 0);

// c[i, j] += the sum over k of a[i, k] * b[k, j], for kVectors vectors of j. The rows of `a` are kPitch apart.
template <int kVectors, int kRows = kTileRows>
void add_outer_products(const float* a, int rows, const float* b, int64_t b_pitch, int depth, float* c,
                        int64_t c_pitch) {
  for (; rows >= kRows; rows -= kRows, a += kRows * kPitch, c += kRows * c_pitch) {
    F32 sums[kRows][kVectors] = {};
    for (int64_t k = 0; k < depth; ++k) {
      F32 across[kVectors];
      NF_UNROLL for (int j = 0; j < kVectors; ++j) across[j] = load<F32>(b + k * b_pitch + j * kLanes);
      NF_UNROLL for (int i = 0; i < kRows; ++i) {
        const F32 down = splat(a[i * kPitch + k]);
        NF_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] = multiply_add(down, across[j], sums[i][j]);
      }
    }
    NF_UNROLL for (int i = 0; i < kRows; ++i) {
      NF_UNROLL for (int j = 0; j < kVectors; ++j) {
        float* to = c + i * c_pitch + j * kLanes;
        store(to, load<F32>(to) + sums[i][j]);
      }
    }
  }
  if constexpr (kRows > 1) {
    if (rows) add_outer_products<kVectors, (kRows > 4 ? 4 : kRows / 2)>(a, rows, b, b_pitch, depth, c, c_pitch);
  }
}

// Multiplies by a weight stored as [N, K]. Each strip of x's rows is transposed, and so are its sums.
inline void multiply_by_panels(const OutputBlock& block) {
  GemmScratch& scratch = block.scratch;
  const auto x_of = [&](int row) { return scratch.x + row * kDepth; };
  const auto sums_of = [&](int row) { return scratch.sums + row * kSumsPitch; };
  for (int row = 0; row < block.rows; row += kStrip) {
    memset(sums_of(row), 0, round_up(block.columns, kLanes) * kStrip * sizeof(float));
  }

  for (int64_t k = 0; k < block.gemm.k; k += kDepth) {
    const int depth = block.depth_from(k, kDepth);
    for (int row = 0; row < block.rows; row += kLanes) {
      const int n_rows = min(kLanes, block.rows - row);
      block.read_x(row, n_rows, k, depth, scratch.spare, kPitch);
      memset(scratch.spare + n_rows * kPitch, 0, (kLanes - n_rows) * kPitch * sizeof(float));  // subnormals are slow
      transpose(scratch.spare, kPitch, kLanes, depth, x_of(row - row % kStrip) + row % kStrip, kStrip);
    }
    for (int column = 0; column < block.columns; column += kTileRows) {
      const int n_columns = min(kTileRows, block.columns - column);
      block.w.read({block.group, block.n + column, k, n_columns, depth}, scratch.panel, kPitch);
      for (int row = 0; row < block.rows; row += kStrip) {
        const auto add = block.rows - row > kLanes ? add_outer_products<2> : add_outer_products<1>;
        add(scratch.panel, n_columns, x_of(row), kStrip, depth, sums_of(row) + column * kStrip, kStrip);
      }
    }
  }

  for (int row = 0; row < block.rows; row += kStrip) {
    const int n_rows = min(kStrip, block.rows - row);
    transpose(sums_of(row), kStrip, block.columns, n_rows, scratch.spare, kSumsPitch);
    block.finish(row, n_rows, scratch.spare);
  }
}

// Multiplies by a weight stored as [K, N].
inline void multiply_by_transposed_panels(const OutputBlock& block) {
  GemmScratch& scratch = block.scratch;
  // A panel in the L1 cache is cheaper to write, and a taller one passes over the sums less often.
  const int height = block.rows <= 4 ? 8 : GemmScratch::kPanel / kSumsPitch;
  block.clear_sums();
  for (int64_t k = 0; k < block.gemm.k; k += kDepth) {
    const int depth = block.depth_from(k, kDepth);
    block.read_x(0, block.rows, k, depth, scratch.x, kPitch);
    for (int at = 0; at < depth; at += height) {
      const int count = min(height, depth - at);
      block.w.read({block.group, k + at, block.n, count, block.columns}, scratch.panel, kSumsPitch);
      for (int column = 0; column < block.columns; column += kStrip) {
        add_outer_products<2>(scratch.x + at, block.rows, scratch.panel + column, kSumsPitch, count,
                              scratch.sums + column, kSumsPitch);
      }
    }
  }
  block.finish(0, block.rows, scratch.sums);
}

}  // namespace narrowfloat::NF_TARGET
