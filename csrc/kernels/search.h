// Searches for the best scales of blocks that have several cells.
//
// It works on regions: the smallest rectangles that are whole blocks and also whole bands. One has no more blocks than
// a band has elements. Its bands are swept once for the blocks' amax, and once for each candidate's errors.
#pragma once

#include "kernels/reduce.h"
#include "kernels/scales.h"
#include "kernels/storage.h"

namespace narrowfloat::NF_TARGET {

// Returns the grid that sets the order of a search's sums, which must not depend on the storage or on another task.
inline Grid search_grid(QuantDesc desc) {
  desc.elements.transposed = false;
  return grid_for(desc);
}

class RegionSearch {
 public:
  RegionSearch(Values x, const QuantTask& task, int n_threads)
      : task_(task),
        desc_(*task.desc),
        grid_(search_grid(desc_)),
        cells_(desc_, grid_),
        source_(x, grid_),
        hadamard_(desc_, false),
        n_threads_(n_threads),
        size_{desc_.block.batch, common_multiple(desc_.block.rows, grid_.band_rows, desc_.shape.rows),
              common_multiple(desc_.block.columns, grid_.width, desc_.shape.columns)} {}

  // Stores every block's scale.
  void run() const {
    const Shape& shape = desc_.shape;
    const int64_t n_across = ceil_div(shape.columns, size_.columns), n_down = ceil_div(shape.rows, size_.rows);
    parallel_for(shape.batch / size_.batch * n_down * n_across, n_threads_, [&](int64_t i) {
      const int64_t row = i / n_across % n_down * size_.rows, column = i % n_across * size_.columns;
      const int64_t rows = min(size_.rows, shape.rows - row), columns = min(size_.columns, shape.columns - column);
      search({i / n_across / n_down, row, column, rows, columns, static_cast<int>(ceil_div(rows, desc_.block.rows)),
              static_cast<int>(ceil_div(columns, desc_.block.columns))});
    });
  }

 private:
  struct Region {
    int64_t matrix, row, column, rows, columns;
    int n_down, n_across;  // blocks
  };

  // Returns the least common multiple, or `limit` if that is less.
  static int64_t common_multiple(int64_t side, int64_t band_side, int64_t limit) {
    int64_t multiple = side;
    while (multiple < limit && multiple % band_side) multiple += side;
    return min(multiple, limit);
  }

  void search(const Region& region) const {
    auto& blocks = Workspace::of_this_thread().region;
    const Scaler scaler(desc_);
    const Codec element(desc_.element);

    sweep(region, blocks.amax, max<int32_t>, [&](const float* values, const Area& band, Workspace& work) {
      find_amax(values, band, cells_, work.amax);
      return work.amax;
    });
    const auto find_band_errors = [&](const float* values, const Area& band, Workspace& work) {
      for_each_cell(region, band,
                    [&](int64_t cell, int64_t block) { work.factors[0][cell] = blocks.multipliers[block]; });
      find_errors(values, band, cells_, element, work.factors[0], work.errors);
      return work.errors;
    };
    scaler.search(blocks.amax, region.n_down * region.n_across, tensor_scale_of(task_.tensor_scales, region.matrix),
                  {blocks.trial_codes, blocks.multipliers, blocks.errors, blocks.least_errors}, blocks.best_codes,
                  [&] { sweep(region, blocks.errors, [](double a, double b) { return a + b; }, find_band_errors); });

    const ScaleStack scales(desc_, desc_.scales, task_.scales.data);
    for (int i = 0; i < region.n_down; ++i) {
      scales.write_blocks(region.matrix, region.row / desc_.block.rows + i, region.column / desc_.block.columns,
                          region.n_across, 0, [&](int64_t j) { return blocks.best_codes[i * region.n_across + j]; });
    }
  }

  // Calls visit(cell, block), counting the blocks of the region.
  template <class Visit>
  void for_each_cell(const Region& region, const Area& band, Visit visit) const {
    const int64_t first = region.row / desc_.block.rows * region.n_across + region.column / desc_.block.columns;
    cells_.for_each(
        band, [&](int64_t cell, int64_t row, int64_t column) { visit(cell, row * region.n_across + column - first); });
  }

  // Combines what measure(values, band, workspace) gives for each cell into totals[block]. Threads take slices of the
  // bands. The shape alone decides the slices, so sums are in the same order for any number of threads.
  template <class Item, class Combine, class Measure>
  void sweep(const Region& region, Item* totals, Combine combine, Measure measure) const {
    const int n_blocks = region.n_down * region.n_across;
    const int64_t n_across = ceil_div(region.columns, grid_.width), n_down = ceil_div(region.rows, grid_.band_rows);
    const int64_t n_bands = size_.batch * n_down * n_across;
    const int64_t n_slices =
        clamp<int64_t>(size_.batch * region.rows * region.columns / kTaskElements, 1, kMaxBand / n_blocks);
    const int64_t per_slice = ceil_div(n_bands, n_slices);

    memset(totals, 0, n_slices * n_blocks * sizeof(Item));
    parallel_for(n_slices, n_threads_, [&](int64_t slice) {
      Workspace& work = Workspace::of_this_thread();
      Item* own = totals + slice * n_blocks;
      for (int64_t i = slice * per_slice; i < min((slice + 1) * per_slice, n_bands); ++i) {
        const Area band =
            grid_.area(region.matrix + i / n_across / n_down, region.row + i / n_across % n_down * grid_.band_rows,
                       region.column + i % n_across * grid_.width, grid_.band_rows);
        source_.widen(band, work.values);
        const Item* items = measure(hadamard_.apply(work.values, band, grid_.width, work.transformed), band, work);
        for_each_cell(region, band,
                      [&](int64_t cell, int64_t block) { own[block] = combine(own[block], items[cell]); });
      }
    });
    for (int64_t i = n_blocks; i < n_slices * n_blocks; ++i) {
      totals[i % n_blocks] = combine(totals[i % n_blocks], totals[i]);
    }
  }

  const QuantTask& task_;
  const QuantDesc& desc_;
  Grid grid_;
  Cells cells_;
  Source source_;
  Hadamard hadamard_;
  int n_threads_;
  Shape size_;  // of a region
};

}  // namespace narrowfloat::NF_TARGET
