// Reads any part of a GEMM operand as float32. A quantized operand gives exactly the values that dequantize would.
#pragma once

#include "gemm/readers.h"
#include "gemm/scale_reader.h"
#include "kernels/decoder.h"

namespace narrowfloat::NF_TARGET {

class OperandView {
 public:
  // `columns` is the length of a stored row.
  OperandView(const Operand& operand, int64_t columns) : operand_(operand), desc_(operand.desc) {
    row_bytes_ = desc_ ? desc_->elements.columns : columns * item_bytes(operand.type);
    reader_ = desc_ ? reader_for(*desc_) : ReaderKind::none;
  }

  bool transposed() const { return operand_.transposed; }
  ReaderKind reader() const { return reader_; }
  const Format& element() const { return desc_->element; }
  int64_t row_bytes() const { return row_bytes_; }
  const uint8_t* end() const { return operand_.elements.data + operand_.elements.n_bytes; }
  ScaleReader factors(const Area& area, int rows_ahead) const { return {operand_, area, rows_ahead}; }

  // Returns the address of an area. The elements must not be tiled.
  const uint8_t* start(const Area& area) const {
    if (!desc_) return operand_.elements.data + area.row * row_bytes_ + area.column * item_bytes(operand_.type);
    return matrix(area) + area.row * row_bytes_ + area.column * bits() / 8;
  }

  // Decodes an area of the stored matrix that starts at a multiple of kRun. Rows are padded with zeros to whole
  // steps. It prefetches the area below.
  void read(const Area& area, float* out, int64_t pitch) const {
    const int n_fast = reader_ == ReaderKind::none ? 0 : area.columns / kStep * kStep;
    if (n_fast) read_steps({area.matrix, area.row, area.column, area.rows, n_fast}, out, pitch);
    if (n_fast == area.columns) return;

    const Area rest{area.matrix, area.row, area.column + n_fast, area.rows, area.columns - n_fast};
    desc_ ? read_any(rest, out + n_fast, pitch) : read_values(rest, out + n_fast, pitch);
    if (const int n_zeros = -area.columns & (kStep - 1)) {
      for (int row = 0; row < area.rows; ++row) memset(out + row * pitch + area.columns, 0, n_zeros * sizeof(float));
    }
  }

 private:
  int bits() const { return desc_->packed ? desc_->element.bits : 8; }
  const uint8_t* matrix(const Area& area) const {
    return operand_.elements.data + area.matrix * desc_->elements.rows * row_bytes_;
  }

  void read_values(const Area& area, float* out, int64_t pitch) const {
    with_type(operand_.type, [&](auto tag) {
      for (int row = 0; row < area.rows; ++row) {
        read_row<decltype(tag)>(start(area) + row * row_bytes_, area.columns,
                                [to = out + row * pitch](int64_t at, F32 v) NF_INLINE_LAMBDA { store(to + at, v); });
      }
    });
  }

  void read_steps(const Area& area, float* out, int64_t pitch) const {
    ScaleReader of_rows = factors(area, area.rows);
    float* const row_factors = Workspace::of_this_thread().factors[0];
    const int64_t n = area.columns, ahead = area.rows * row_bytes_;
    with_reader(reader_, element(), [&](const auto reader) {
      const uint8_t* from = start(area);
      for (int row = 0; row < area.rows; ++row, from += row_bytes_, out += pitch) {
        if (of_rows.differ_from_above(row)) of_rows.read(row, 0, row_factors);
        const uint8_t* step = from;
        for (int64_t at = 0; at < n; at += kStep, step += reader.kBytes) {
          F32 values[kStepVectors];
          prefetch(step, ahead);
          reader.read(step, row_factors + (at >> kLog2Run), values);
          for (int i = 0; i < kStepVectors; ++i) store(out + at + i * kLanes, values[i]);
        }
      }
    });
  }

  void read_any(const Area& area, float* out, int64_t pitch) const {
    Workspace& work = Workspace::of_this_thread();
    ScaleReader of_rows = factors(area, area.rows);
    const bool tiled = is_tiled(desc_->elements), per_run = has_runs(*desc_);
    const int n = area.columns, n_sides = 1 + desc_->signed_scales;
    const float *positive = work.factors[0], *negative = work.factors[n_sides - 1];

    for (int row = 0; row < area.rows; ++row, out += pitch) {
      if (of_rows.differ_from_above(row)) {
        for (int side = 0; side < n_sides; ++side) of_rows.read(row, side, work.factors[side]);
      }
      const uint8_t* codes = tiled ? gather(area, row, work.stream) : start(area) + row * row_bytes_;
      for (int at = 0; !tiled && at < n * bits() / 8; at += 64) prefetch(codes + at, area.rows * row_bytes_);

      const Decoder decoder(codes, element(), desc_->packed, {1, 1, n});
      decoder.with_row({0, 0, 0, 1, n}, 0, work, [=](auto value) NF_INLINE_LAMBDA {
        for (int64_t at = 0; at < n; at += kLanes) {
          const auto spread = [=](const float* each) NF_INLINE_LAMBDA {
            return per_run ? splat(each[at >> kLog2Run]) : load<F32>(each + at);
          };
          const F32 v = value(at);
          store(out + at, v * (n_sides == 1 ? spread(positive) : bits_of(v) < 0 ? spread(negative) : spread(positive)));
        }
      });
    }
  }

  // Gathers the bytes of one row of an area of tiled elements.
  const uint8_t* gather(const Area& area, int row, uint8_t* to) const {
    const uint8_t* from = matrix(area) + Offsets::of_rows(desc_->elements)(area.row + row);
    const Offsets across = Offsets::of_columns(desc_->elements);
    const int64_t first = area.column * bits() / 8, n_bytes = packed_bytes(area.columns, bits());
    for (int64_t i = 0; i < n_bytes; ++i) to[i] = from[across(first + i)];
    return to;
  }

  const Operand& operand_;
  const QuantDesc* desc_;
  int64_t row_bytes_;
  ReaderKind reader_;
};

}  // namespace narrowfloat::NF_TARGET
