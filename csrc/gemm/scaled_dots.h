// Multiplies one row of x by an FP8 or FP6 weight whose steps each have one scale, which multiplies their sums.
#pragma once

#include "gemm/dots.h"

#if NF_HAS_FLOAT16
namespace narrowfloat::NF_TARGET {

inline bool has_scaled_steps(const QuantDesc& w) {
  return w.shape.columns % kStep == 0 && w.block.columns % kStep == 0;
}

// Does what add_dots does, with x already multiplied by the reader's unit.
template <class Reader>
void add_scaled_steps(const Reader reader, const DotColumns<kDotColumns>& w, const float* x, int depth, float* out) {
  F32 sums[kDotColumns] = {};
  for (int64_t step = 0; step < depth / kStep; ++step) {
    w.fetch_next_tile<Reader::kBytes>(step);
    F32 terms[kStepVectors];
    NF_UNROLL for (int v = 0; v < kStepVectors; ++v) terms[v] = load_once(x + step * kStep + v * kLanes);
    NF_UNROLL for (int j = 0; j < kDotColumns; ++j) {
      F32 values[kStepVectors];
      reader.template read_units<kStepVectors>(w.data[j] + step * Reader::kBytes, values);
      F32 sum = values[0] * terms[0];
      NF_UNROLL for (int v = 1; v < kStepVectors; ++v) sum = multiply_add(values[v], terms[v], sum);
      sums[j] = multiply_add(sum, splat(w.factors[j][step * (kStep / kRun)]), sums[j]);
    }
  }
  add_lane_sums(sums, out);
}

// Does what add_exact_dots does, and falls back to it for a slice of x that fails is_zero_or_moderate.
template <class Reader>
void add_step_dots(const OutputBlock& block, int64_t k, int depth, int64_t pitch) {
  float* x = block.scratch.x;
  for (int at = 0; at < depth; at += kLanes) {
    if (!is_zero_or_moderate(magnitude_bits(load<F32>(x + at)))) return add_exact_dots(block, k, depth, pitch);
  }
  const Reader reader(block.w.element());
  for (int at = 0; at < depth; at += kLanes) store(x + at, load<F32>(x + at) * reader.unit());
  for_each_tile<kDotColumns>(block, k, depth,
                             [&](const auto& tile, float* sums) { add_scaled_steps(reader, tile, x, depth, sums); });
}

}  // namespace narrowfloat::NF_TARGET
#endif
