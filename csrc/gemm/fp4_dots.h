// Dot products with FP4 weights in which each lane sums one run, so that the scales of kLanes runs are a plain vector
// and no weight is scaled by itself. A Step holds the matching items of a row of x, in the order and form that it
// needs:
//   bool pack(const F32 (&v)[kRun])   lane r of v[i] is item i of run r; returns false if it cannot hold them
//   static void dot(words, x, out)    words[h] has nibbles 8h to 8h + 7 of each run; out[i] gets the sums for x[i]
#pragma once

#include "gemm/dots.h"

#if NF_HAS_BYTE_DOTS
namespace narrowfloat::NF_TARGET {

constexpr int kRunStep = kLanes * kRun;
constexpr int kRunColumns = 4;  // x may not fit in L1, and with fewer columns L2 could not keep up

// Returns a table for look_up_bytes. Twice an FP4 value is an integer from -12 to 12.
NF_INLINE U8 doubled_nibbles(int offset) {
  U8 table;
  NF_UNROLL for (int i = 0; i < kVectorBytes; ++i) table[i] =
      static_cast<int>(2 * NibbleReader::kValues[i % 16]) + offset;
  return table;
}

// Does what add_dots does, with x packed as Steps.
template <class Step, int kRows = kDotRows>
void add_steps(const DotColumns<kRunColumns>& w, const float* x, int64_t pitch, int rows, int64_t n_steps, float* out) {
  for (; rows >= kRows; rows -= kRows, x += kRows * pitch, out += kRows * kSumsPitch) {
    F32 sums[kRows][kRunColumns] = {};
    for (int64_t step = 0; step < n_steps; ++step) {
      const Step* steps[kRows];
      NF_UNROLL for (int i = 0; i < kRows; ++i) steps[i] = reinterpret_cast<const Step*>(x + i * pitch) + step;
      NF_UNROLL for (int j = 0; j < kRunColumns; ++j) {
        const uint8_t* from = w.data[j] + step * 2 * kVectorBytes;
        NF_UNROLL for (int at = 0; at < 2 * kVectorBytes; at += 64) prefetch(from + at, w.ahead);
        U32 words[2];
        load_unzipped(from, words);
        const F32 factors = load<F32>(w.factors[j] + step * kLanes);
        F32 dots[kRows];
        Step::dot(words, steps, dots);
        NF_UNROLL for (int i = 0; i < kRows; ++i) sums[i][j] = multiply_add(dots[i], factors, sums[i][j]);
      }
    }
    NF_UNROLL for (int i = 0; i < kRows; ++i) add_lane_sums(sums[i], out + i * kSumsPitch);
  }
  if constexpr (kRows > 1) {
    if (rows) add_steps<Step, kRows - 1>(w, x, pitch, rows, n_steps, out);
  }
}

// Rewrites a row of x as steps, in place.
template <class Step>
bool pack_steps(float* row, int depth) {
  static_assert(sizeof(Step) <= kRunStep * sizeof(float));
  memset(row + depth, 0, (-depth & (kRunStep - 1)) * sizeof(float));
  for (int at = 0; at < depth; at += kRunStep) {
    F32 v[kRun];
    for (int i = 0; i < kRun; ++i) v[i] = load<F32>(row + at + i * kLanes);
    deinterleave(v);
    if (!reinterpret_cast<Step*>(row)[at / kRunStep].pack(v)) return false;
  }
  return true;
}

// Does what add_exact_dots does, and falls back to it for a slice of x that the steps cannot hold.
template <class Step>
void add_run_dots(const OutputBlock& block, int64_t k, int depth, int64_t pitch) {
  float* x = block.scratch.x;
  for (int i = 0; i < block.rows; ++i) {
    if (pack_steps<Step>(x + i * pitch, depth)) continue;
    block.read_x(0, block.rows, k, depth, x, pitch);
    return add_exact_dots(block, k, depth, pitch);
  }

  const int n_steps = ceil_div(depth, kRunStep);
  for_each_tile<kRunColumns>(block, k, depth, [&](auto& tile, float* sums) {
    // The last step may read into the next row, whose nibbles are finite and multiplied by zero. It must not read past
    // the end of the weight.
    for (int j = 0; j < kRunColumns; ++j) {
      if (const int64_t left = block.w.end() - tile.data[j]; left < n_steps * kRunStep / 2) {
        uint8_t* copy = Workspace::of_this_thread().stream + j * (kMaxDotDepth / 2);
        tile.data[j] = static_cast<uint8_t*>(memcpy(copy, tile.data[j], left));
      }
    }
    add_steps<Step>(tile, x, pitch, block.rows, n_steps, sums);
  });
}
static_assert(kRunColumns * kMaxDotDepth / 2 <= sizeof Workspace::stream);

}  // namespace narrowfloat::NF_TARGET
#endif
