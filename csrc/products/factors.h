// What the elements of each row of an area are multiplied by: their scale times the tensor scale.
#pragma once

#include "kernels/scales.h"
#include "kernels/storage.h"

namespace narrowfloat::NF_TARGET {

constexpr int kLog2Run = __builtin_ctz(kRun);

// Whether each kRun elements of a row share a scale. A row then has a factor for each run, and otherwise for each
// element.
inline bool has_runs(const Plan& plan) { return plan.block.columns % kRun == 0 || spans_columns(plan); }

class Factors {
 public:
  // The area starts at a multiple of kRun.
  Factors(const Operand& operand, const Area& area)
      : plan_(*operand.plan),
        scales_(operand.scales),
        area_(area),
        t_(tensor_scale_of(operand.tensor_scales, area.matrix)),
        work_(Workspace::of_this_thread()) {
    const int log2_unit = has_runs(plan_) ? kLog2Run : 0;
    const int64_t first = area.column >> log2_unit;
    n_factors_ = ((area.columns - 1) >> log2_unit) + 1;
    per_block_ = ((plan_.block.columns - 1) >> log2_unit) + 1;
    first_block_ = first / per_block_;
    n_skipped_ = first % per_block_;
    n_blocks_ = ceil_div(n_skipped_ + n_factors_, per_block_);
    in_vectors_ = plan_.scale.bits == 8 && !is_tiled(plan_.scales) && !plan_.scales.transposed &&
                  !plan_.signed_scales && plan_.block.batch == 1 && per_block_ <= 2 && n_skipped_ == 0;
  }

  bool differ_from_above(int row) const {
    return row == 0 || plan_.block.rows == 1 || (area_.row + row) % plan_.block.rows == 0;
  }

  // May write two vectors too many. `side` is 0, or 1 for the negative one of signed scales.
  void read(int row, int side, float* out) const {
    const int64_t block_row = plan_.block.rows == 1 ? area_.row + row : (area_.row + row) / plan_.block.rows;
    if (in_vectors_) {
      const int64_t first = (area_.matrix * plan_.scales.rows + block_row) * plan_.scales.columns + first_block_;
      if (first + n_blocks_ + kLanes <= scales_.n_bytes) return read_vectors(scales_.data + first, out);
    }
    ScaleStack(plan_, plan_.scales, scales_.data)
        .read_blocks(area_.matrix, block_row, first_block_, n_blocks_, side, work_.scale_codes);
    float* of_blocks = per_block_ == 1 ? out : work_.row;
    Scaler(plan_).multipliers(work_.scale_codes, n_blocks_, t_, of_blocks);
    if (per_block_ == 1) return;
    for (int64_t block = 0, at = 0, end = per_block_ - n_skipped_; block < n_blocks_; ++block) {
      for (; at < min(end, n_factors_); at += kLanes) store(out + at, splat(of_blocks[block]));
      at = end, end += per_block_;
    }
  }

 private:
  // For MX and NVFP4, whose scales are too many to take one at a time.
  void read_vectors(const uint8_t* codes, float* out) const {
    const Codec scale(plan_.scale);
    const int64_t n = n_blocks_, ahead = area_.rows * plan_.scales.columns;
    const float t = t_;
    const bool twice = per_block_ == 2;
    prefetch(codes + n + kLanes - 1, ahead);
    for (int64_t i = 0; i < n; i += kLanes) {
      prefetch(codes + i, ahead);
      const F32 v = scale.value(load_u8(codes + i)) * t;
      if (twice) {
        store(out + 2 * i, shuffle<Zip<0>>(v, v));
        store(out + 2 * i + kLanes, shuffle<Zip<1>>(v, v));
      } else {
        store(out + i, v);
      }
    }
  }

  const Plan& plan_;
  Input scales_;
  Area area_;
  float t_;
  Workspace& work_;
  int64_t n_factors_, per_block_, n_skipped_;  // the last are those of the first block that lie before the area
  int64_t first_block_, n_blocks_;
  bool in_vectors_;
};

}  // namespace narrowfloat::NF_TARGET
