// Multiplies elements by their scales, and undoes the transform.
#pragma once

#include "kernels/decoder.h"
#include "kernels/scales.h"
#include "kernels/storage.h"

namespace narrowfloat::NF_TARGET {

inline void dequantize(const QuantDesc& desc, const uint8_t* elements, const uint8_t* scales, Input tensor_scales,
                       ValueType type, uint8_t* out, int n_threads) {
  const Grid grid = grid_for(desc);
  const Cells cells(desc, grid);
  const Decoder decoder(elements, desc.element, desc.packed, desc.shape);
  const ScaleStack stack(desc, desc.scales, scales);
  const Scaler scaler(desc);
  const Hadamard hadamard(desc, true);

  grid.for_each_tile(n_threads, [&](const Area& band, Workspace& work) {
    for (int side = 0; side <= desc.signed_scales; ++side) {
      stack.read(band, cells, side, work.scale_codes);
      scaler.multipliers(work.scale_codes, cells.count(band), tensor_scale_of(tensor_scales, band.matrix),
                         work.factors[side]);
    }
    const auto output_row = [&](int row) { return out + grid.index(band, row) * item_bytes(type); };

    for (int row = 0; row < band.rows; ++row) {
      // A transform needs the whole band in float32 first.
      uint8_t* to = hadamard.present() ? reinterpret_cast<uint8_t*>(work.values + row * grid.width) : output_row(row);
      const ValueType to_type = hadamard.present() ? ValueType::float32 : type;
      const float *factors = work.factors[0] + cells.first_of(row),
                  *negative_factors = work.factors[1] + cells.first_of(row);

      decoder.with_row(band, row, work, [&](auto element) NF_INLINE_LAMBDA {
        cells.with_spread([&](auto spread) NF_INLINE_LAMBDA {
          if (desc.signed_scales) {
            return write_row(to_type, to, band.columns, [=](int64_t column) NF_INLINE_LAMBDA {
              const F32 v = element(column);
              return v * (bits_of(v) < 0 ? spread(negative_factors, column) : spread(factors, column));
            });
          }
          write_row(to_type, to, band.columns,
                    [=](int64_t column) NF_INLINE_LAMBDA { return element(column) * spread(factors, column); });
        });
      });
    }

    if (!hadamard.present()) return;
    const float* values = hadamard.apply(work.values, band, grid.width, work.transformed);
    for (int row = 0; row < band.rows; ++row, values += grid.width) {
      write_row(type, output_row(row), band.columns,
                [=](int64_t column) NF_INLINE_LAMBDA { return load<F32>(values + column); });
    }
  });
}

}  // namespace narrowfloat::NF_TARGET
