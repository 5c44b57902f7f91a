// GEMMs with few rows of x, where reading the weight is most of the work. Vectors run along K.
#pragma once

#include "gemm/output_block.h"

namespace narrowfloat::NF_TARGET {

constexpr int kDotColumns = kRegisters / 8, kDotRows = 4;  // a register tile: rows of w, and the most rows of x
constexpr int kMaxDotDepth = 16384;                        // long, so that the weight is read in the order it is stored
constexpr int kFactorsPitch = kMaxDotDepth / kRun + 5 * kLanes;

// The rows of the weight that one register tile reads. Rows beyond the block are clamped to its last one.
template <int kColumns>
struct DotColumns {
  static_assert(kColumns * kFactorsPitch <= sizeof GemmScratch::spare / sizeof(float));

  DotColumns(const uint8_t* first, int64_t pitch, int count, const float* factors, int64_t ahead) : ahead(ahead) {
    for (int j = 0; j < kColumns; ++j) data[j] = first + min(j, count - 1) * pitch, this->factors[j] = factors;
  }

  // Prefetches for a step of at most a cache line. The rows take turns, so that no line is requested repeatedly.
  template <int kBytes>
  NF_INLINE void fetch_next_tile(uint64_t step) const {
    constexpr int kLines = (kColumns * kBytes + 63) / 64;
    NF_UNROLL for (int i = 0; i < kLines; ++i) prefetch(data[(step * kLines + i) % kColumns], step * kBytes + ahead);
  }

  const uint8_t* data[kColumns];
  const float* factors[kColumns];  // for each run, and then a vector of zeros
  int64_t ahead;                   // bytes to the same place in the next tile
};

// Calls visit(tile, sums) for each tile of a block's stored weight, from `k` on. Scales go to the spare buffer.
template <int kColumns, class Visit>
NF_INLINE void for_each_tile(const OutputBlock& block, int64_t k, int depth, Visit visit) {
  const Area area{block.group, block.n, k, block.columns, depth};
  const ScaleReader of_rows = block.w.factors(area, kColumns);
  const uint8_t* first = block.w.start(area);
  const int64_t pitch = block.w.row_bytes(), n_runs = ceil_div(depth, kRun);
  for (int column = 0; column < block.columns; column += kColumns) {
    const int count = min(kColumns, block.columns - column);
    DotColumns<kColumns> tile(first + column * pitch, pitch, count, nullptr, kColumns * pitch);
    for (int j = 0; j < kColumns; ++j) {
      float* to = block.scratch.spare + j * kFactorsPitch;
      const bool is_new = j == 0 || (j < count && of_rows.differ_from_above(column + j));
      if (is_new) of_rows.read(column + j, 0, to), store(to + n_runs, F32{});
      tile.factors[j] = is_new ? to : tile.factors[j - 1];
    }
    visit(tile, block.scratch.sums + column);
  }
}

// to[j] += the sum of the lanes of v[j], in the same order for each j.
template <int kColumns>
NF_INLINE void add_lane_sums(const F32 (&v)[kColumns], float* to) {
  const auto pairs = [](F32 a, F32 b) NF_INLINE_LAMBDA { return shuffle<Unzip<0>>(a, b) + shuffle<Unzip<1>>(a, b); };
  F32 sums = pairs(v[0], v[1]);
  if constexpr (kColumns == 4) sums = pairs(sums, pairs(v[2], v[3]));
  NF_UNROLL for (int n = kLanes; n > kColumns; n /= 2) sums = pairs(sums, sums);
  NF_UNROLL for (int j = 0; j < kColumns; ++j) to[j] += sums[j];
}

// Returns whether sums of such activations stay in float32's normal range, so that they can be scaled afterwards.
NF_INLINE bool is_zero_or_moderate(I32 magnitudes) {
  const I32 least = bits_of(splat(0x1p-100f)), most = bits_of(splat(0x1p100f));
  return !any_greater(magnitudes, most) && !any_greater(least, magnitudes == 0 ? least : magnitudes);
}

// out[i, j] += the dot product of row i of x and column j. `depth` is whole steps.
template <int kRows = kDotRows, class Reader>
void add_dots(const Reader reader, const DotColumns<kDotColumns>& w, const float* x, int64_t pitch, int rows, int depth,
              float* out) {
  for (; rows >= kRows; rows -= kRows, x += kRows * pitch, out += kRows * kSumsPitch) {
    F32 sums[kRows][kDotColumns] = {};
    for (int64_t step = 0; step < depth / kStep; ++step) {
      if constexpr (Reader::kBytes < FloatReader::kBytes) w.fetch_next_tile<Reader::kBytes>(step);
      F32 terms[kRows][kStepVectors];
      NF_UNROLL for (int i = 0; i < kRows; ++i) {
        NF_UNROLL for (int v = 0; v < kStepVectors; ++v) terms[i][v] =
            load_once(x + i * pitch + step * kStep + v * kLanes);
      }
      NF_UNROLL for (int j = 0; j < kDotColumns; ++j) {
        F32 values[kStepVectors];
        reader.read(w.data[j] + step * Reader::kBytes, w.factors[j] + step * (kStep / kRun), values);
        NF_UNROLL for (int v = 0; v < kStepVectors; ++v) {
          NF_UNROLL for (int i = 0; i < kRows; ++i) sums[i][j] = multiply_add(values[v], terms[i][v], sums[i][j]);
        }
      }
    }
    NF_UNROLL for (int i = 0; i < kRows; ++i) add_lane_sums(sums[i], out + i * kSumsPitch);
  }
  if constexpr (kRows > 1) {
    if (rows) add_dots<kRows - 1>(reader, w, x, pitch, rows, depth, out);
  }
}

// Adds `depth` terms from `k` on to a block's sums. That slice of x is in the scratch, in rows `pitch` apart.
inline void add_exact_dots(const OutputBlock& block, int64_t k, int depth, int64_t pitch) {
  constexpr int kPiece = 1024, kPiecePitch = kPiece + 16;  // for a weight without a reader, or a row's tail
  GemmScratch& scratch = block.scratch;
  const int n_fast = block.w.reader() == ReaderKind::none ? 0 : depth / kStep * kStep;

  if (n_fast) {
    with_reader(block.w.reader(), block.w.element(), [&](auto reader) {
      for_each_tile<kDotColumns>(block, k, n_fast, [&](const auto& tile, float* sums) {
        add_dots(reader, tile, scratch.x, pitch, block.rows, n_fast, sums);
      });
    });
  }
  for (int column = 0; column < block.columns && n_fast < depth; column += kDotColumns) {
    const int count = min(kDotColumns, block.columns - column);
    for (int at = n_fast; at < depth; at += kPiece) {
      const int n = min(kPiece, depth - at);
      block.w.read({block.group, block.n + column, k + at, count, n}, scratch.panel, kPiecePitch);
      const auto* panel = reinterpret_cast<uint8_t*>(scratch.panel);
      const DotColumns<kDotColumns> tile(panel, kPiecePitch * sizeof(float), count, scratch.spare, 0);
      add_dots(FloatReader(), tile, scratch.x + at, pitch, block.rows, round_up(n, kStep), scratch.sums + column);
    }
  }
}

// Calls add(block, k, depth, pitch), as above, for each slice of K.
template <auto add>
void multiply_by_dots(const OutputBlock& block) {
  constexpr int kUnit = 256;  // whole steps of either kind, on any target
  const int limit = min(kMaxDotDepth, (GemmScratch::kX / block.rows - 16) / kUnit * kUnit);
  block.clear_sums();
  for (int64_t k = 0; k < block.gemm.k; k += limit) {
    const int depth = block.depth_from(k, limit), pitch = round_up(depth, kUnit) + 16;
    block.read_x(0, block.rows, k, depth, block.scratch.x, pitch);
    add(block, k, depth, pitch);
  }
  block.finish(0, block.rows, block.scratch.sums);
}

}  // namespace narrowfloat::NF_TARGET
