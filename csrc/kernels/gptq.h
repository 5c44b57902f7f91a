// GPTQ's loop over the columns of one panel. backends/reference/gptq.py defines its arithmetic.
//
// The matrices are transposed, so each lane of a vector follows one row of the weight, and lanes never interact.
#pragma once

#include "kernels/tiles.h"

namespace narrowfloat::NF_TARGET {

// Rounds up to kLanes neighbouring rows through all the columns.
class GptqRows {
 public:
  GptqRows(const GptqPanel& panel, int64_t first_row)
      : panel_(panel),
        size_(panel.columns / panel.blocks),
        first_row_(first_row),
        n_lanes_(min<int64_t>(kLanes, panel.rows - first_row)),
        shift_(1.5f * (1 << (23 - panel.mantissa_bits))) {}

  void run() {
    for (int block = 0; block < panel_.blocks; ++block) {
      const int first = block * size_;
      for (int j = 0; j < size_; ++j) {
        weights_[j] = read(panel_.weights, first + j);
        start_[j] = read(panel_.adjusted, first + j);
      }
      for (int i = 0; i < first; ++i) {
        for (int j = 0; j < size_; ++j) start_[j] += feedback(i, first + j) * errors_[i];
      }

      F32 best[kMaxGptqBlock], trial[kMaxGptqBlock], least_cost{};
      I32 choice{};
      for (int candidate = 0; candidate < panel_.candidates; ++candidate) {
        const F32 cost = round_block(first, read(panel_.scales, block * panel_.candidates + candidate), trial);
        const I32 is_better = candidate == 0 ? splat(-1) : cost < least_cost;
        least_cost = is_better ? cost : least_cost;
        choice = is_better ? splat(candidate) : choice;
        for (int j = 0; j < size_; ++j) best[j] = candidate == 0 ? trial[j] : is_better ? trial[j] : best[j];
      }
      memcpy(panel_.choices.data + offset(block), &choice, n_lanes_ * 4);
      for (int j = 0; j < size_; ++j) {
        errors_[first + j] = weights_[j] - best[j];
        memcpy(panel_.rounded.data + offset(first + j), &best[j], n_lanes_ * 4);
      }
    }
  }

 private:
  // Rounds the block's columns into `values` under one scale, and returns the cost.
  F32 round_block(int first, F32 scale, F32* values) const {
    const F32 reciprocal = 1.0f / scale;
    F32 cost{};
    for (int j = 0; j < size_; ++j) values[j] = start_[j];
    for (int j = 0; j < size_; ++j) {
      const F32 result = nearest(values[j] * reciprocal) * scale;
      const F32 miss = (values[j] - result) * feedback(first + j, first + j), error = weights_[j] - result;
      cost += miss * miss;
      values[j] = result;
      for (int later = j + 1; later < size_; ++later) values[later] += feedback(first + j, first + later) * error;
    }
    return cost;
  }

  // Rounds to the element format, ties to even, by adding a number whose last bit is worth one step of the format.
  F32 nearest(F32 x) const {
    x = clamp(x, splat(-panel_.largest), splat(panel_.largest));
    const F32 magic = max(from_bits(bits_of(x) & 0x7F800000), splat(panel_.smallest_normal)) * shift_;
    return (x + magic) - magic;
  }

  int64_t offset(int64_t line) const { return (line * panel_.rows + first_row_) * 4; }
  float feedback(int i, int j) const { return load<float>(panel_.feedback.data + (i * panel_.columns + j) * 4); }

  F32 read(Input matrix, int64_t line) const {
    if (n_lanes_ == kLanes) return load<F32>(matrix.data + offset(line));
    F32 lanes = splat(1.0f);
    memcpy(&lanes, matrix.data + offset(line), n_lanes_ * 4);
    return lanes;
  }

  const GptqPanel& panel_;
  const int size_;  // of a block
  const int64_t first_row_, n_lanes_;
  const float shift_;
  F32 weights_[kMaxGptqBlock], start_[kMaxGptqBlock];  // of the current block
  F32 errors_[kMaxGptqColumns];
};

inline void gptq_panel(const GptqPanel& panel, int n_threads) {
  constexpr int kTaskRows = 16;  // a cache line, so that threads do not write to the same one
  parallel_for(ceil_div(panel.rows, kTaskRows), n_threads, [&](int64_t task) {
    const int64_t end = min<int64_t>(panel.rows, (task + 1) * kTaskRows);
    for (int64_t row = task * kTaskRows; row < end; row += kLanes) GptqRows(panel, row).run();
  });
}

}  // namespace narrowfloat::NF_TARGET
