// Stores elements and scales. Transposition, packing and tilings are all applied as a band or tile is stored.
#pragma once

#include "elements/packing.h"
#include "kernels/cells.h"

namespace narrowfloat::NF_TARGET {

inline bool is_tiled(const Storage& storage) { return storage.down.log2_side + storage.across.log2_side > 0; }

// An address in a stored matrix is the sum of what its row and its column give.
struct Offsets {
  static Offsets of_rows(const Storage& s) { return {s.down.offsets, s.down.log2_side, s.columns << s.down.log2_side}; }
  static Offsets of_columns(const Storage& s) {
    return {s.across.offsets, s.across.log2_side, int64_t{1} << (s.down.log2_side + s.across.log2_side)};
  }

  NF_INLINE int64_t operator()(int64_t index) const {
    return (index >> log2_side) * tile_stride + within_tile[index & ((1 << log2_side) - 1)];
  }

  const uint16_t* within_tile;
  int log2_side;
  int64_t tile_stride;
};

// Calls visit(start, n_bytes) for each huge page's worth of a buffer, on any thread.
template <class Visit>
void for_each_chunk(Output buffer, int n_threads, Visit visit) {
  constexpr int64_t kChunk = 2 << 20;
  parallel_for(ceil_div(buffer.n_bytes, kChunk), n_threads,
               [&](int64_t i) { visit(buffer.data + i * kChunk, min(kChunk, buffer.n_bytes - i * kChunk)); });
}

inline void clear(Output buffer, int n_threads) {
  for_each_chunk(buffer, n_threads, [](uint8_t* start, int64_t n_bytes) { memset(start, 0, n_bytes); });
}

// Touches every page first. Each tile writes all over a transposed matrix, so threads would otherwise fault on the same
// pages.
inline void fault_in(Output buffer, int n_threads) {
  for_each_chunk(buffer, n_threads, [](uint8_t* start, int64_t n_bytes) {
    for (int64_t at = 0; at < n_bytes; at += 4096) start[at] = 0;
  });
}

class ElementWriter {
 public:
  ElementWriter(const QuantDesc& desc, Output out)
      : storage_(desc.elements), out_(out), bits_(desc.packed ? desc.element.bits : 8) {
    const uint16_t* offsets = storage_.across.offsets;
    has_pieces_ = 1 << storage_.across.log2_side >= kPiece;
    for (int i = 0; i < 1 << storage_.across.log2_side; ++i) {
      has_pieces_ &= offsets[i] == offsets[i - i % kPiece] + i % kPiece;
    }
    const int64_t rows = storage_.transposed ? desc.shape.columns : desc.shape.rows;
    const int64_t columns = storage_.transposed ? desc.shape.rows : desc.shape.columns;
    padded_ = storage_.rows != rows || storage_.columns != packed_bytes(columns, bits_);
  }

  bool transposed() const { return storage_.transposed; }

  void prepare(int n_threads) const {
    if (padded_) return clear(out_, n_threads);
    if (transposed()) fault_in(out_, n_threads);
  }

  // Returns whether the storage is one code in each byte and row-major, so that codes can go straight to `code_rows`.
  bool holds_code_rows() const { return bits_ == 8 && !is_tiled(storage_); }
  CodeRows code_rows(const Area& area) const { return stored_rows(area, 8); }

  // Stores an area of the stored matrix, which starts at a multiple of kWidthUnit.
  void write(const Area& area, CodeRows codes, Workspace& work) const { write(area, codes, bits_, work); }

  // Stores a tile of the logical matrix in transposed storage, and clobbers its codes.
  void write_transposed(const Area& tile, CodeRows codes, Workspace& work) const {
    // Nibbles are packed first, which is cheaper down the columns and leaves half as much to transpose.
    const int paired = bits_ == 4, n_rows = (tile.rows + paired) >> paired;
    if (paired) pack_nibbles_down(codes.data, codes.pitch, tile.rows);

    const CodeRows transposed{work.codes, kTransposedRows};
    for (int left = 0; left < tile.columns; left += kVectorBytes) {
      const Area area{tile.matrix, tile.column + left, tile.row >> paired, min(kVectorBytes, tile.columns - left),
                      n_rows};
      // The rows to be written are too short for the hardware prefetcher, so each step prefetches a few.
      const CodeRows stored = stored_rows(area, bits_ << paired);
      const int n_fetched = is_tiled(storage_) ? 0 : area.rows, per_step = ceil_div(n_fetched, ceil_div(n_rows, 16));
      for (int top = 0, row = 0; top < n_rows; top += 16) {
        for (const int end = min(row + per_step, n_fetched); row < end; ++row) {
          for (int at = 0; at < n_rows; at += 64) prefetch(stored[row], at);
        }
        transpose_bytes(codes[top] + left, codes.pitch, transposed.data + top, transposed.pitch);
      }
      write(area, transposed, bits_ << paired, work);
    }
  }

 private:
  static constexpr int kPiece = 16;  // bytes; kWidthUnit codes of any width are whole pieces

  uint8_t* matrix(const Area& area) const { return out_.data + area.matrix * storage_.rows * storage_.columns; }

  CodeRows stored_rows(const Area& area, int bits) const {
    return {matrix(area) + area.row * storage_.columns + area.column * bits / 8, storage_.columns};
  }

  void write(const Area& area, CodeRows codes, int bits, Workspace& work) const {
    if (!is_tiled(storage_)) {
      const CodeRows stored = stored_rows(area, bits);
      for (int row = 0; row < area.rows; ++row) pack_row(codes[row], area.columns, bits, stored[row]);
      return;
    }
    const Offsets down = Offsets::of_rows(storage_), across = Offsets::of_columns(storage_);
    const int64_t first = area.column * bits / 8, n_bytes = packed_bytes(area.columns, bits);
    const int64_t in_pieces = has_pieces_ ? n_bytes / kPiece * kPiece : 0;
    for (int row = 0; row < area.rows; ++row) {
      uint8_t* start = matrix(area) + down(area.row + row);
      pack_row(codes[row], area.columns, bits, work.stream);
      for (int64_t i = 0; i < in_pieces; i += kPiece) memcpy(start + across(first + i), work.stream + i, kPiece);
      for (int64_t i = in_pieces; i < n_bytes; ++i) start[across(first + i)] = work.stream[i];
    }
  }

  const Storage& storage_;
  Output out_;
  int bits_;
  bool has_pieces_;  // the tiling keeps each kPiece bytes of a row together
  bool padded_;
};

inline Shape count_blocks(const QuantDesc& desc) {
  const Shape &shape = desc.shape, &block = desc.block;
  return {shape.batch / block.batch, ceil_div(shape.rows, block.rows), ceil_div(shape.columns, block.columns)};
}

// A stack of stored scales, addressed by block. Codes are the bits of the scale's dtype.
class ScaleStack {
 public:
  // The constructor casts away const, so a stack made from const data must only be read.
  ScaleStack(const QuantDesc& desc, const Storage& storage, const uint8_t* data)
      : desc_(desc), storage_(storage), data_(const_cast<uint8_t*>(data)) {}

  // Each moves the codes of the cells of a band. `side` is 0, or 1 for the negative one of signed scales.
  void read(const Area& band, const Cells& cells, int side, int32_t* codes) const {
    visit_cells(band, cells, side, 1, [=](auto* item, int64_t cell) NF_INLINE_LAMBDA { codes[cell] = *item; });
  }

  void write(const Area& band, const Cells& cells, int side, const int32_t* codes) const {
    visit_cells(band, cells, side, storage_.repeat,
                [=](auto* item, int64_t cell) NF_INLINE_LAMBDA { *item = codes[cell]; });
  }

  // Keeps the larger of each stored code and the cell's, while other threads do the same.
  void raise(const Area& band, const Cells& cells, int side, const int32_t* codes) const {
    visit_cells(band, cells, side, storage_.repeat, [=](auto* item, int64_t cell) NF_INLINE_LAMBDA {
      auto seen = __atomic_load_n(item, __ATOMIC_RELAXED);
      const decltype(seen) code = codes[cell];
      while (seen < code && !__atomic_compare_exchange_n(item, &seen, code, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
      }
    });
  }

  // Reads the codes of the n blocks of one row of blocks from `column` on.
  void read_blocks(int64_t matrix, int64_t row, int64_t column, int64_t n, int side, int32_t* codes) const {
    with_items(matrix, [&](auto* items) {
      const Axis down = axis(false, side, 0), across = axis(true, side, 0);
      items += down(row);
      for (int64_t i = 0; i < n; ++i) codes[i] = items[across(column + i)];
    });
  }

  // Stores code(i) for the n blocks of one row of blocks from `column` on.
  template <class Code>
  void write_blocks(int64_t matrix, int64_t row, int64_t column, int64_t n, int side, Code code) const {
    with_items(matrix, [&](auto* items) {
      for (int copy = 0; copy < storage_.repeat; ++copy) {
        const Axis down = axis(false, side, copy), across = axis(true, side, copy);
        for (int64_t i = 0; i < n; ++i) items[down(row) + across(column + i)] = code(i);
      }
    });
  }

  // Stores all the scales of another stack of the same blocks.
  void copy_from(const ScaleStack& other, int n_threads) const {
    Grid::cut(count_blocks(desc_)).for_each_tile(n_threads, [&](const Area& tile, Workspace&) {
      other.with_items(tile.matrix, [&](auto* items) {
        for (int side = 0; side <= desc_.signed_scales; ++side) {
          const Axis down = other.axis(false, side, 0), across = other.axis(true, side, 0);
          for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
            const auto code = [&](int64_t i) { return items[down(row) + across(tile.column + i)]; };
            write_blocks(tile.matrix, row, tile.column, tile.columns, side, code);
          }
        }
      });
    });
  }

 private:
  // A block's row or column gives this share of its scale's address.
  struct Axis {
    NF_INLINE int64_t operator()(int64_t block) const { return offsets(block * stride + first); }

    Offsets offsets;
    int stride, first;  // the two sides of signed scales alternate, and so do the copies of a repeated row
  };

  Axis axis(bool columns, int side, int copy) const {
    const bool stored_rows = columns == storage_.transposed;
    const Offsets offsets = stored_rows ? Offsets::of_rows(storage_) : Offsets::of_columns(storage_);
    if (desc_.signed_scales && columns == desc_.along_rows) return {offsets, 2, side};
    return stored_rows ? Axis{offsets, storage_.repeat, copy} : Axis{offsets, 1, 0};
  }

  template <class Visit>
  NF_INLINE void with_items(int64_t matrix, Visit visit) const {
    const int64_t first = desc_.block.batch > 1 ? 0 : matrix * storage_.rows * storage_.columns;
    if (desc_.scale.bits == 8) return visit(data_ + first);
    if (desc_.scale.bits == 16) return visit(reinterpret_cast<uint16_t*>(data_) + first);
    visit(reinterpret_cast<uint32_t*>(data_) + first);
  }

  // Calls visit(item, cell) for each cell of a band and each of the first n_copies of its scale.
  template <class Visit>
  NF_INLINE void visit_cells(const Area& band, const Cells& cells, int side, int n_copies, Visit visit) const {
    with_items(band.matrix, [&](auto* items) NF_INLINE_LAMBDA {
      for (int copy = 0; copy < n_copies; ++copy) {
        const Axis down = axis(false, side, copy), across = axis(true, side, copy);
        if (cells.width < cells.block.columns) {
          cells.for_each(band, [&](int64_t cell, int64_t row, int64_t column)
                                   NF_INLINE_LAMBDA { visit(items + down(row) + across(column), cell); });
          continue;
        }
        // Each cell of a row has its own block, and usually their scales are evenly spaced.
        const int64_t first = band.column >> cells.log2_width, n = cells.n_inside(band);
        const int64_t spacing = is_tiled(storage_) ? 0 : across(1) - across(0), first_offset = across(first);
        cells.for_each_row(band, [&](int64_t cell, int64_t block_row) NF_INLINE_LAMBDA {
          auto* row = items + down(block_row);
          if (spacing == 1) {
            for (int64_t j = 0; j < n; ++j) visit(row + first_offset + j, cell + j);
          } else if (spacing) {
            for (int64_t j = 0; j < n; ++j) visit(row + first_offset + j * spacing, cell + j);
          } else {
            for (int64_t j = 0; j < n; ++j) visit(row + across(first + j), cell + j);
          }
        });
      }
    });
  }

  const QuantDesc& desc_;
  const Storage& storage_;
  uint8_t* data_;
};

// Returns how given scales are stored.
inline Storage row_major_scales(const QuantDesc& desc) {
  Shape counts = count_blocks(desc);
  if (desc.signed_scales) (desc.along_rows ? counts.columns : counts.rows) *= 2;
  return {counts.rows, counts.columns, false, 1, {}, {}};
}

}  // namespace narrowfloat::NF_TARGET
