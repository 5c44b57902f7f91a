// Reads the factors that multiply the elements of each row of an area: their scale times the tensor scale.
#pragma once

#include "gemm/readers.h"
#include "kernels/scales.h"
#include "kernels/storage.h"

namespace narrowfloat::NF_TARGET {

constexpr int kLog2Run = __builtin_ctz(kRun);

class ScaleReader {
 public:
  // The area starts at a multiple of kRun. Reading a row prefetches the scales `rows_ahead` rows below it.
  ScaleReader(const Operand& operand, const Area& area, int rows_ahead)
      : desc_(*operand.desc),
        scales_(operand.scales),
        area_(area),
        rows_ahead_(rows_ahead),
        t_(tensor_scale_of(operand.tensor_scales, area.matrix)),
        work_(Workspace::of_this_thread()) {
    const int log2_unit = has_runs(desc_) ? kLog2Run : 0;
    const int64_t first = area.column >> log2_unit;
    n_factors_ = ((area.columns - 1) >> log2_unit) + 1;
    per_block_ = ((desc_.block.columns - 1) >> log2_unit) + 1;
    first_block_ = first / per_block_;
    n_skipped_ = first % per_block_;
    n_blocks_ = ceil_div(n_skipped_ + n_factors_, per_block_);
    row_major_ = !is_tiled(desc_.scales) && !desc_.scales.transposed && !desc_.signed_scales;
  }

  bool differ_from_above(int row) const {
    return row == 0 || desc_.block.rows == 1 || (area_.row + row) % desc_.block.rows == 0;
  }

  // Writes a row's factors, and up to four vectors beyond them. `side` is 0, or 1 for the negative one of signed
  // scales.
  void read(int row, int side, float* out) const {
    const int64_t block_row = desc_.block.rows == 1 ? area_.row + row : (area_.row + row) / desc_.block.rows;
    if (per_block_ == 1) return decode(block_row, side, [=](int64_t i, F32 v) NF_INLINE_LAMBDA { store(out + i, v); });
    if (per_block_ == 2 && n_skipped_ == 0) {
      return decode(block_row, side, [=](int64_t i, F32 v) NF_INLINE_LAMBDA {
        store(out + 2 * i, shuffle<Zip<0>>(v, v));
        store(out + 2 * i + kLanes, shuffle<Zip<1>>(v, v));
      });
    }
    float* of_blocks = work_.row;
    decode(block_row, side, [=](int64_t i, F32 v) NF_INLINE_LAMBDA { store(of_blocks + i, v); });
    for (int64_t block = 0, at = 0, end = per_block_ - n_skipped_; block < n_blocks_; ++block) {
      for (; at < min(end, n_factors_); at += kLanes) store(out + at, splat(of_blocks[block]));
      at = end, end += per_block_;
    }
  }

 private:
  // Calls sink(i, v) with a vector for the area's blocks from its i-th on. Lanes beyond the last one hold anything.
  template <class Sink>
  NF_INLINE void decode(int64_t block_row, int side, Sink sink) const {
    const Codec scale(desc_.scale);
    const Storage& storage = desc_.scales;
    const int64_t n = n_blocks_, size = desc_.scale.bits >> 3, matrix = desc_.block.batch > 1 ? 0 : area_.matrix;
    const int64_t first = (matrix * storage.rows + block_row) * storage.columns + first_block_;
    const float t = t_;

    if (row_major_ && size != 2 && (first + n + 2 * kLanes) * size <= scales_.n_bytes) {
      const uint8_t* codes = scales_.data + first * size;
      for (int64_t at = 0; at < n * size + 63; at += 64) prefetch(codes + at, rows_ahead_ * storage.columns * size);
      const auto each = [=](auto value) NF_INLINE_LAMBDA {
        for (int64_t i = 0; i < n; i += kLanes) sink(i, value(i) * t);
      };
      if (size == 4) return each([=](int64_t i) NF_INLINE_LAMBDA { return load<F32>(codes + 4 * i); });
#if NF_HAS_FLOAT16
      if (ByteReader::reads(desc_.scale)) {
        const ByteReader reader(desc_.scale);
        for (int64_t i = 0; i < n; i += 2 * kLanes) {
          F32 values[2];
          reader.read_units<2>(codes + i, values);
          sink(i, values[0] * reader.unit() * t), sink(i + kLanes, values[1] * reader.unit() * t);
        }
        return;
      }
#endif
      return each([=](int64_t i) NF_INLINE_LAMBDA { return scale.value(load_u8(codes + i)); });
    }
    int32_t* codes = work_.scale_codes;
    ScaleStack(desc_, storage, scales_.data).read_blocks(matrix, block_row, first_block_, n, side, codes);
    for (int64_t i = 0; i < n; i += kLanes) sink(i, scale.value(load<I32>(codes + i)) * t);
  }

  const QuantDesc& desc_;
  Input scales_;
  Area area_;
  int rows_ahead_;
  float t_;
  Workspace& work_;
  int64_t n_factors_, per_block_, n_skipped_;  // n_skipped_ factors of the first block precede the area
  int64_t first_block_, n_blocks_;
  bool row_major_;
};

}  // namespace narrowfloat::NF_TARGET
