// How blocks of any shape meet bands.
//
// A band is a regular array of cells, each of which lies within one block. Vector code sees only cells. For the usual
// blocks a cell is the block. One that is too large or of an odd shape has many cells, perhaps in many bands.
#pragma once

#include "kernels/hadamard.h"
#include "kernels/tiles.h"

namespace narrowfloat::NF_TARGET {

constexpr int kRun = 16;  // a cell is one column wide or a multiple of this, which is at least a vector
constexpr int kMaxCellHeight = 128, kMaxCellWidth = 256;
constexpr int kTransposedRows = 128, kTransposedWidth = 256;  // 128 FP4 elements fill a cache line

// The largest power of two that divides `side`, up to `limit`.
inline int dividing_power(int64_t side, int limit) { return static_cast<int>(min<int64_t>(side & -side, limit)); }

inline bool spans_rows(const Plan& plan) { return plan.block.rows == plan.shape.rows; }
inline bool spans_columns(const Plan& plan) { return plan.block.columns == plan.shape.columns; }

// A grid that suits all the plans, which have one shape.
inline Grid grid_for(const Plan* const* plans, int n_plans) {
  const Shape& shape = plans[0]->shape;
  int unit_rows = 1, unit_width = kWidthUnit;
  bool transposed = false, whole_rows = false;
  for (int i = 0; i < n_plans; ++i) {
    const Plan& plan = *plans[i];
    if (!spans_rows(plan)) {
      unit_rows = max(unit_rows, dividing_power(plan.block.rows, kMaxCellHeight));
    } else if (!spans_columns(plan) && shape.rows > 1) {
      unit_rows = max(unit_rows, 32);  // tall cells, so that there are few
    }
    if (!spans_columns(plan)) unit_width = max(unit_width, dividing_power(plan.block.columns, kMaxCellWidth));
    if (plan.hadamard_signs >= 0 && !plan.along_rows) unit_rows = max(unit_rows, Hadamard::kSize);
    transposed |= plan.elements.transposed;
    whole_rows |= spans_columns(plan) && plan.block.rows <= kMaxCellHeight;
  }

  int64_t max_width = transposed ? kTransposedWidth : max(kBandTarget / unit_rows, kMaxCellWidth);
  if (whole_rows && !transposed && unit_rows * round_up(shape.columns, unit_width) <= kMaxBand) max_width = shape.columns;
  Grid grid = Grid::cut(shape, unit_rows, unit_width, max_width);
  if (transposed) grid.tile_rows = kTransposedRows;
  return grid;
}

struct Cells {
  Cells(const Plan& plan, const Grid& grid) : block(plan.block), pitch(grid.width) {
    height = spans_rows(plan) ? grid.band_rows : dividing_power(block.rows, kMaxCellHeight);
    if (spans_columns(plan)) {
      width = pitch, log2_width = 30;
    } else {
      width = block.columns % kRun ? 1 : dividing_power(block.columns, kMaxCellWidth);
      log2_width = __builtin_ctz(width);
    }
    n_across = pitch / width;
    are_blocks = block.batch == 1 && height >= block.rows && width >= block.columns;
  }

  int n_down(const Area& band) const { return (band.rows + height - 1) / height; }
  int count(const Area& band) const { return n_down(band) * n_across; }

  // How many of a row of cells lie within the matrix.
  int n_inside(const Area& band) const { return ((band.columns - 1) >> log2_width) + 1; }

  // Calls visit(cell, block row, block column) for each cell that lies within the matrix.
  template <class Visit>
  NF_INLINE void for_each(const Area& band, Visit visit) const {
    const int64_t side = block.columns, first = band.column / side, first_end = (first + 1) * side - band.column;
    const int step = width, n = n_inside(band);
    for (int i = 0; i < n_down(band); ++i) {
      const int64_t block_row = (band.row + i * height) / block.rows, cell = i * n_across;
      for (int64_t j = 0, block_column = first, left = first_end; j < n; ++j) {
        visit(cell + j, block_row, block_column);
        if ((left -= step) <= 0) ++block_column, left = side;
      }
    }
  }

  // Calls visit(factor), where factor(column) is a vector of the entries of one row of cells for those columns.
  template <class Visit>
  NF_INLINE void with_factors(const float* entries, Visit visit) const {
    if (width == 1) return visit([=](int64_t column) NF_INLINE_LAMBDA { return load<F32>(entries + column); });
    visit([entries, shift = log2_width](int64_t column) NF_INLINE_LAMBDA { return splat(entries[(column & -kRun) >> shift]); });
  }

  // The same, for signed scales: the entries of the positive or the negative side, by the sign of `v`.
  NF_INLINE F32 signed_factor(const float* positive, const float* negative, int64_t column, F32 v) const {
    if (width == 1) return bits_of(v) < 0 ? load<F32>(negative + column) : load<F32>(positive + column);
    return bits_of(v) < 0 ? splat(negative[column >> log2_width]) : splat(positive[column >> log2_width]);
  }

  Shape block;
  int pitch;  // the band's width
  int height, width;
  int log2_width;  // a column's cell is column >> log2_width
  int n_across;
  bool are_blocks;
};

}  // namespace narrowfloat::NF_TARGET
