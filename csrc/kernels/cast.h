// Encodes, decodes and repacks narrow elements without scales.
#pragma once

#include "kernels/decoder.h"
#include "kernels/encoder.h"

namespace narrowfloat::NF_TARGET {

template <class Type>
void encode_from(Values x, const CodeMatrix& matrix, Rounding rounding, bool saturate, uint8_t* out, int n_threads) {
  const Grid grid = Grid::cut({1, matrix.rows, matrix.columns});
  const Source source(x, grid);
  const Encoder encoder(matrix.format, rounding, saturate, grid);
  const int bits = matrix.packed ? matrix.format.bits : 8;
  const int64_t row_bytes = packed_bytes(matrix.columns, bits);

  grid.for_each_tile(n_threads, [&](const Area& band, Workspace& work) {
    const CodeRows stored{out + band.row * row_bytes + band.column * bits / 8, row_bytes},
        codes{work.codes, grid.width};
    const Lookahead ahead = source.lookahead(grid.tile_after(band));
    // A band that needs no padding is read where it is, and its codes are written in place unless they must be packed.
    if (band.columns == grid.width) {
      encoder.encode(rows_of<Type>(source.row(band, 0), source.row_bytes()), band, ahead, work,
                     bits == 8 ? stored : codes);
      if (bits == 8) return;
    } else {
      source.widen_as<Type>(band, work.values);
      encoder.encode(rows_of<Float32>(work.values, grid.width * sizeof(float)), band, ahead, work, codes);
    }
    for (int row = 0; row < band.rows; ++row) pack_row(codes[row], band.columns, bits, stored[row]);
  });
}

inline void encode(Values x, const CodeMatrix& matrix, Rounding rounding, bool saturate, uint8_t* out, int n_threads) {
  const auto from = [&](auto tag) { encode_from<decltype(tag)>(x, matrix, rounding, saturate, out, n_threads); };
  switch (x.type) {
    case ValueType::float32: return from(Float32());
    case ValueType::float16: return from(Float16());
    case ValueType::bfloat16: return from(Bfloat16());
    case ValueType::float64:
      // Noise would now and then round the largest float32 down to 2^127, which nothing from 2^128 up may do.
      return rounding.mode == RoundingMode::stochastic ? from(Float64ToOdd<true>()) : from(Float64ToOdd<false>());
  }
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

inline void repack(const uint8_t* data, int64_t rows, int64_t columns, int bits, bool pack, uint8_t* out,
                   int n_threads) {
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
