// Narrow elements without scales.
#pragma once

#include "kernels/decoder.h"
#include "kernels/encoder.h"

namespace narrowfloat::NF_TARGET {

inline void encode(Values x, const CodeMatrix& matrix, Rounding rounding, bool saturate, uint8_t* out, int n_threads) {
  const Grid grid = Grid::cut({1, matrix.rows, matrix.columns});
  const Source source(x, grid);
  const Encoder encoder(matrix.format, rounding, saturate);
  const int bits = matrix.packed ? matrix.format.bits : 8;
  const int64_t row_bytes = packed_bytes(matrix.columns, bits);

  grid.for_each_tile(n_threads, [&](const Area& band, Workspace& work) {
    if (x.type != ValueType::float64) {
      source.widen(band, work.values);
    } else if (rounding.mode == RoundingMode::stochastic) {
      // The largest float32 would now and then round down to 2^127, which nothing from 2^128 up may do.
      source.widen_as<Float64ToOdd<true>>(band, work.values);
    } else {
      source.widen_as<Float64ToOdd<false>>(band, work.values);
    }
    const Area next = grid.tile_after(band);
    for (int row = 0; row < band.rows; ++row) {
      const float* values = work.values + row * grid.width;
      encoder.encode([=](int64_t column) NF_INLINE_LAMBDA { return load<F32>(values + column); }, grid.width,
                     grid.index(band, row), source.lookahead(next, row), work, work.codes);
      pack_row(work.codes, band.columns, bits, out + (band.row + row) * row_bytes + band.column * bits / 8);
    }
  });
}

inline void decode(const uint8_t* data, const CodeMatrix& matrix, ValueType type, uint8_t* out, int n_threads) {
  const Grid grid = Grid::cut({1, matrix.rows, matrix.columns});
  const Decoder decoder(data, matrix.format, matrix.packed, grid.shape);
  grid.for_each_tile(n_threads, [&](const Area& band, Workspace& work) {
    for (int row = 0; row < band.rows; ++row) {
      uint8_t* to = out + grid.index(band, row) * item_bytes(type);
      decoder.with_row(band, row, work, [&](auto value) NF_INLINE_LAMBDA { write_row(type, to, band.columns, value); });
    }
  });
}

inline void repack(const uint8_t* data, int64_t rows, int64_t columns, int bits, bool pack, uint8_t* out, int n_threads) {
  const Grid grid = Grid::cut({1, rows, columns});
  const int64_t row_bytes = packed_bytes(columns, bits);
  grid.for_each_tile(n_threads, [&](const Area& band, Workspace&) {
    for (int row = 0; row < band.rows; ++row) {
      const int64_t codes = grid.index(band, row), stream = (band.row + row) * row_bytes + band.column * bits / 8;
      if (pack) {
        pack_row(data + codes, band.columns, bits, out + stream);
      } else {
        unpack_row(data + stream, band.columns, bits, out + codes);
      }
    }
  });
}

}  // namespace narrowfloat::NF_TARGET
