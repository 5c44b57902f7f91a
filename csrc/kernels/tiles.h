// Divides work into tiles and bands.
//
// A stack of matrices is cut into tiles, and a thread takes one tile at a time. It widens a few rows of the tile, a
// band, to float32, and runs each stage over that while it is in the cache. A tile is a single band unless its elements
// are stored transposed, where it takes more rows to fill a cache line of the output.
#pragma once

#include "elements/noise.h"
#include "elements/values.h"
#include "pool.h"

namespace narrowfloat::NF_TARGET {

constexpr int kWidthUnit = 64;  // bands are padded with zeros to a multiple of this, so that no stage has a tail
constexpr int kBandTarget = 4096;
constexpr int kMaxBand = 32768;         // elements
constexpr int kMaxTile = 128 * 1024;    // elements
constexpr int kTaskElements = 1 << 17;  // less is not worth waking a thread for

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Each thread's buffers. Most calls use only the start of a few.
struct Workspace {
  // The slack lets stages run on to a whole vector of cells, and keeps the buffers from starting in the same cache set.
  static constexpr int kSize = kMaxBand + 37 * 16;

  float values[kSize], transformed[kSize], row[kSize];
  uint16_t noise[kMaxBand + kNoiseSlack], halves[kMaxBand + 5 * 32];
  uint8_t codes[kMaxBand + 5 * 64], stream[kMaxBand + 5 * 64];
  uint8_t tile_codes[kMaxQuantTasks][kMaxTile];

  // An entry for each cell of a band (cells.h). Signed scales have two sides.
  int32_t amax[kSize], scale_codes[kSize], trial_codes[kSize];
  float factors[2][kSize];
  double errors[kSize], least_errors[kSize];

  // An entry for each block of a region (search.h).
  struct {
    int32_t amax[kSize], best_codes[kSize], trial_codes[kSize];
    float multipliers[kSize];
    double errors[kSize], least_errors[kSize];
  } region;

  static Workspace& of_this_thread() { return *static_cast<Workspace*>(thread_scratch()); }
};
static_assert(sizeof(Workspace) <= kScratchBytes);

template <class Task>
void parallel_for(int64_t n_tasks, int n_threads, const Task& task) {
  run_tasks(n_tasks, n_threads, [](const void* context, int64_t i) { (*static_cast<const Task*>(context))(i); }, &task);
}

// A tile or a band: where it starts, and how much of it lies within the matrix.
struct Area {
  int64_t matrix, row, column;
  int rows, columns;
};

struct Grid {
  Shape shape;
  int width, band_rows, tile_rows;

  // Chooses bands of about `target` elements, and no wider than `max_width` before rounding up, whose sides are
  // multiples of the units. The height is a power of two.
  static Grid cut(const Shape& shape, int unit_rows = 1, int unit_width = kWidthUnit, int64_t max_width = kBandTarget) {
    const int width = round_up(ceil_div(shape.columns, ceil_div(shape.columns, max_width)), unit_width);
    int rows = unit_rows;
    while (2 * rows * width <= kBandTarget) rows *= 2;
    return {shape, width, rows, rows};
  }

  // Returns the row-major index of the start of one of an area's rows.
  int64_t index(const Area& area, int row = 0) const {
    return (area.matrix * shape.rows + area.row + row) * shape.columns + area.column;
  }

  Area area(int64_t matrix, int64_t row, int64_t column, int height) const {
    return {matrix, row, column, static_cast<int>(min<int64_t>(height, shape.rows - row)),
            static_cast<int>(min<int64_t>(width, shape.columns - column))};
  }

  Area tile_after(const Area& tile) const {
    if (tile.column + width < shape.columns) return area(tile.matrix, tile.row, tile.column + width, tile_rows);
    if (tile.row + tile_rows < shape.rows) return area(tile.matrix, tile.row + tile_rows, 0, tile_rows);
    return area(tile.matrix + 1, 0, 0, tile_rows);
  }

  // Calls visit(tile, workspace) for every tile, on any thread.
  template <class Visit>
  void for_each_tile(int n_threads, const Visit& visit) const {
    const int64_t n_across = ceil_div(shape.columns, width), per_matrix = ceil_div(shape.rows, tile_rows) * n_across;
    const int64_t n_tiles = shape.batch * per_matrix;
    const int64_t per_task = ceil_div(kTaskElements, min<int64_t>(tile_rows, shape.rows) * width);
    parallel_for(ceil_div(n_tiles, per_task), n_threads, [&](int64_t task) {
      Workspace& work = Workspace::of_this_thread();
      const int64_t first = task * per_task, within = first % per_matrix;
      Area tile = area(first / per_matrix, within / n_across * tile_rows, within % n_across * width, tile_rows);
      for (int64_t n = min(per_task, n_tiles - first); n > 0; --n, tile = tile_after(tile)) visit(tile, work);
    });
  }

  // Calls visit(band, next) for each band of a tile, where `next` is the band that will probably follow.
  template <class Visit>
  NF_INLINE void for_each_band(const Area& tile, const Visit& visit) const {
    for (int row = 0; row < tile.rows; row += band_rows) {
      const Area band = area(tile.matrix, tile.row + row, tile.column, band_rows);
      const bool last = row + band_rows >= tile.rows;
      visit(band, last ? tile_after(tile) : area(tile.matrix, band.row + band_rows, tile.column, band_rows));
    }
  }
};

// The next band of the input. The stage with the most arithmetic fetches it bit by bit, so that memory is never idle.
struct Lookahead {
  uintptr_t address;  // may lie beyond the input, which a prefetch does not mind
  int64_t column_bytes, row_bytes;

  template <int kColumns>
  NF_INLINE void fetch(int row, int64_t column) const {
    for (int i = 0; i < kColumns; i += 16) {
      __builtin_prefetch(reinterpret_cast<const void*>(address + row * row_bytes + (column + i) * column_bytes), 0, 2);
    }
  }
};

// Rows of one code in each byte.
struct CodeRows {
  uint8_t* data;
  int64_t pitch;

  uint8_t* operator[](int64_t row) const { return data + row * pitch; }
};

// The input, seen through a grid.
class Source {
 public:
  Source(Values x, const Grid& grid) : x_(x), grid_(grid), item_bytes_(item_bytes(x.type)) {}

  const uint8_t* row(const Area& area, int row) const { return x_.bytes.data + grid_.index(area, row) * item_bytes_; }

  int64_t row_bytes() const { return grid_.shape.columns * item_bytes_; }

  // Several stages may each fetch a share of the columns.
  Lookahead lookahead(const Area& next, int share = 0, int n_shares = 1) const {
    const int64_t step = item_bytes_ / n_shares, start = grid_.index(next) * item_bytes_ + share * grid_.width * step;
    return {reinterpret_cast<uintptr_t>(x_.bytes.data) + start, step, row_bytes()};
  }

  void widen(const Area& band, float* values) const {
    with_type(x_.type, [&](auto tag) { widen_as<decltype(tag)>(band, values); });
  }

  // Also prefetches the next band, for a pass that has no heavier stage to do so.
  void widen_and_fetch(const Area& band, const Area& next, float* values) const {
    const auto fetch = [ahead = lookahead(next)](int row, int64_t column)
                           NF_INLINE_LAMBDA { ahead.fetch<kLanes>(row, column); };
    with_type(x_.type, [&](auto tag) { widen_as<decltype(tag)>(band, values, fetch); });
  }

  struct NoFetch {
    void operator()(int, int64_t) const {}
  };

  template <class Type, class Fetch = NoFetch>
  void widen_as(const Area& band, float* values, Fetch fetch = {}) const {
    const int width = grid_.width, filled = round_up(band.columns, kLanes);
    for (int i = 0; i < band.rows; ++i, values += width) {
      read_row<Type>(row(band, i), band.columns, [=](int64_t column, F32 v) NF_INLINE_LAMBDA {
        fetch(i, column);
        store(values + column, v);
      });
      if (filled < width) memset(values + filled, 0, (width - filled) * sizeof(float));
    }
  }

 private:
  Values x_;
  Grid grid_;
  int item_bytes_;
};

}  // namespace narrowfloat::NF_TARGET
