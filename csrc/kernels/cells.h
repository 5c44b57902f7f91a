// Maps blocks of any shape onto bands (see tiles.h).
//
// A band is a regular array of cells, each of which lies within one block. Vector code sees only cells. For the usual
// blocks a cell is the block. A block that is too large or of an odd shape has many cells, perhaps in many bands.
#pragma once

#include "kernels/hadamard.h"
#include "kernels/tiles.h"

namespace narrowfloat::NF_TARGET {

constexpr int kRun = 16;  // a cell is one column wide or a multiple of this, which is at least a vector
constexpr int kMaxCellHeight = 128, kMaxCellWidth = 256;
constexpr int kTransposedRows = 128;  // each row of the output gets a cache line or two, and the input's stay long
static_assert(kMaxCellHeight * kMaxCellWidth <= kMaxBand && kTransposedRows * kMaxCellWidth <= kMaxTile);
static_assert(kMaxCellHeight <= kTransposedRows && kTransposedRows * kVectorBytes <= kMaxBand);

// Returns the largest power of two that divides `side`, up to `limit`.
inline int dividing_power(int64_t side, int limit) { return static_cast<int>(min<int64_t>(side & -side, limit)); }

inline bool spans_rows(const QuantDesc& desc) { return desc.block.rows == desc.shape.rows; }
inline bool spans_columns(const QuantDesc& desc) { return desc.block.columns == desc.shape.columns; }

// Returns a grid that suits both descriptors, which have one shape. A pass that leaves the elements alone can read
// longer rows.
inline Grid grid_for(const QuantDesc& first, const QuantDesc& second, bool for_elements = true) {
  const Shape& shape = first.shape;
  int unit_rows = 1, unit_width = kWidthUnit;
  bool transposed = false, whole_rows = false;
  for (int i = 0; i < 2; ++i) {
    const QuantDesc& desc = i ? second : first;
    if (!spans_rows(desc)) {
      unit_rows = max(unit_rows, dividing_power(desc.block.rows, kMaxCellHeight));
    } else if (!spans_columns(desc) && shape.rows > 1) {
      unit_rows = max(unit_rows, 32);  // tall cells, so that there are few
    }
    if (!spans_columns(desc)) unit_width = max(unit_width, dividing_power(desc.block.columns, kMaxCellWidth));
    if (desc.hadamard_signs >= 0 && !desc.along_rows) unit_rows = max(unit_rows, Hadamard::kSize);
    transposed |= for_elements && desc.elements.transposed;
    whole_rows |= spans_columns(desc) && desc.block.rows <= kMaxCellHeight;
  }

  int64_t max_width =
      transposed ? min(kMaxTile / kTransposedRows, kMaxBand / unit_rows) : max(kBandTarget / unit_rows, kMaxCellWidth);
  // Two tasks write twice as many rows at once, and then longer rows gain more than a band in the L1 cache does.
  if (&first != &second && !transposed) max_width = max<int64_t>(max_width, min(1024, kMaxBand / unit_rows));
  if (whole_rows && !transposed && unit_rows * round_up(shape.columns, unit_width) <= kMaxBand) {
    max_width = shape.columns;
  }
  Grid grid = Grid::cut(shape, unit_rows, unit_width, max_width);
  if (transposed) grid.tile_rows = kTransposedRows;
  return grid;
}

inline Grid grid_for(const QuantDesc& desc) { return grid_for(desc, desc); }

struct Cells {
  Cells(const QuantDesc& desc, const Grid& grid) : block(desc.block), pitch(grid.width) {
    height = spans_rows(desc) ? grid.band_rows : dividing_power(block.rows, kMaxCellHeight);
    log2_height = __builtin_ctz(height);
    if (spans_columns(desc)) {
      width = pitch, log2_width = 30;
    } else {
      width = block.columns % kRun ? 1 : dividing_power(block.columns, kMaxCellWidth);
      log2_width = __builtin_ctz(width);
    }
    n_across = pitch / width;
    are_blocks = block.batch == 1 && height >= block.rows && width >= block.columns;
  }

  int n_down(const Area& band) const { return ((band.rows - 1) >> log2_height) + 1; }
  int count(const Area& band) const { return n_down(band) * n_across; }

  // Returns how many cells of a row lie within the matrix.
  int n_inside(const Area& band) const { return ((band.columns - 1) >> log2_width) + 1; }

  // Calls visit(first cell, block row) for each row of cells.
  template <class Visit>
  NF_INLINE void for_each_row(const Area& band, Visit visit) const {
    const int64_t side = block.rows, step = height, across = n_across, end = count(band);
    for (int64_t cell = 0, index = band.row / side, left = side - band.row % side; cell < end; cell += across) {
      visit(cell, index);
      if ((left -= step) <= 0) ++index, left = side;
    }
  }

  // Calls visit(cell, block row, block column) for each cell that lies within the matrix.
  template <class Visit>
  NF_INLINE void for_each(const Area& band, Visit visit) const {
    const int64_t side = block.columns, step = width, n = n_inside(band);
    const int64_t first = band.column / side, first_left = side - band.column % side;
    for_each_row(band, [&](int64_t cell, int64_t block_row) NF_INLINE_LAMBDA {
      for (int64_t j = 0, index = first, left = first_left; j < n; ++j) {
        visit(cell + j, block_row, index);
        if ((left -= step) <= 0) ++index, left = side;
      }
    });
  }

  // Calls visit(spread), where spread(entries, column) is a vector of the entries of a row of cells for those columns.
  template <class Visit>
  NF_INLINE void with_spread(Visit visit) const {
    if (width == 1) {
      return visit([](const float* entries, int64_t column) NF_INLINE_LAMBDA { return load<F32>(entries + column); });
    }
    visit([shift = log2_width](const float* entries, int64_t column) NF_INLINE_LAMBDA {
      return splat(entries[(column & -kRun) >> shift]);  // the mask shows the compiler which vectors share an entry
    });
  }

  // Returns the first of the cells that a row of the band runs through.
  NF_INLINE int first_of(int row) const { return (row >> log2_height) * n_across; }

  Shape block;
  int pitch;  // the band's width
  int height, width;
  int log2_height, log2_width;  // the second is beyond any column if one cell spans the band
  int n_across;
  bool are_blocks;
};

}  // namespace narrowfloat::NF_TARGET
