// One task of a GEMM: a block of the output, which one thread accumulates over all of K in its own scratch memory.
#pragma once

#include "gemm/operand.h"

namespace narrowfloat::NF_TARGET {

constexpr int kBlockRows = 128, kBlockColumns = 768;  // the sums and a K slice of x fit the L2 cache together
constexpr int kColumnUnit = 96;                       // whole steps, and whole register tiles of every kernel
constexpr int kSumsPitch = kBlockColumns + 16;        // the 16 keep rows out of each other's cache sets

struct GemmScratch {
  static constexpr int kX = 68 * 1024, kPanel = 64 * kSumsPitch;

  alignas(64) float sums[kBlockRows * kSumsPitch];
  float x[kX], panel[kPanel], spare[2 * kLanes * kSumsPitch];

  // The scratch memory starts after the workspace, which decoding uses.
  static GemmScratch& of_this_thread() {
    return *reinterpret_cast<GemmScratch*>(static_cast<uint8_t*>(thread_scratch()) + kOffset);
  }
  static constexpr size_t kOffset = sizeof(Workspace) / 64 * 64 + 64;
};
static_assert(GemmScratch::kOffset + sizeof(GemmScratch) <= kScratchBytes);

// Lane i of vector j becomes what was item i * kN + j of all of them.
template <int kN>
NF_INLINE void deinterleave(F32 (&v)[kN]) {
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(kN); ++round) {
    F32 next[kN];
#pragma GCC unroll 8
    for (int i = 0; i < kN / 2; ++i) {
      next[i] = shuffle<Unzip<0>>(v[2 * i], v[2 * i + 1]);
      next[i + kN / 2] = shuffle<Unzip<1>>(v[2 * i], v[2 * i + 1]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kN; ++i) v[i] = next[i];
  }
}

// Of two vectors cut into pieces of kPiece lanes, alternates between their even (0) or odd (1) pieces.
template <int kPiece, int kParity>
struct Trade {
  static constexpr int source(int i, int n) { return (i & ~kPiece) + kParity * kPiece + (i & kPiece ? n : 0); }
};

// Transposes a square of vectors. Unlike those of `deinterleave`, few of its shuffles cross a vector's halves.
template <int kPiece = kLanes / 2>
NF_INLINE void transpose_square(F32 (&v)[kLanes]) {
  NF_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i & kPiece) continue;
    const F32 a = v[i], b = v[i + kPiece];
    v[i] = shuffle<Trade<kPiece, 0>>(a, b), v[i + kPiece] = shuffle<Trade<kPiece, 1>>(a, b);
  }
  if constexpr (kPiece > 1) transpose_square<kPiece / 2>(v);
}

// Transposes a matrix. Both dimensions are rounded up to whole vectors.
inline void transpose(const float* from, int64_t from_pitch, int rows, int columns, float* to, int64_t to_pitch) {
  for (int row = 0; row < rows; row += kLanes) {
    for (int column = 0; column < columns; column += kLanes) {
      F32 v[kLanes];
      for (int i = 0; i < kLanes; ++i) v[i] = load<F32>(from + (row + i) * from_pitch + column);
      transpose_square(v);
      for (int i = 0; i < kLanes; ++i) store(to + (column + i) * to_pitch + row, v[i]);
    }
  }
}

struct OutputBlock {
  const Gemm& gemm;
  const OperandView &x, &w;
  int64_t group, m, n;  // the block's first element
  int rows, columns;
  uint8_t* out;  // the whole result
  GemmScratch& scratch;

  int depth_from(int64_t k, int limit) const { return static_cast<int>(min<int64_t>(limit, gemm.k - k)); }

  // Decodes x[m + row:][:n_rows, k:][:depth], however it is stored. Rows are padded with zeros to whole steps.
  void read_x(int row, int n_rows, int64_t k, int depth, float* to, int64_t pitch) const {
    if (!x.transposed()) return x.read({0, m + row, k, n_rows, depth}, to, pitch);

    constexpr int kPitch = kBlockRows + kStep;
    const int skew = (m + row) % kRun;  // a group may start anywhere
    for (int i = 0; i < n_rows; ++i) memset(to + i * pitch + depth, 0, (-depth & (kStep - 1)) * sizeof(float));
    for (int at = 0; at < depth; at += kStep) {
      const int count = min(kStep, depth - at);
      x.read({0, k + at, m + row - skew, count, skew + n_rows}, scratch.panel, kPitch);
      for (int i = 0; i < n_rows; ++i) {
        for (int j = 0; j < count; ++j) to[i * pitch + at + j] = scratch.panel[j * kPitch + skew + i];
      }
    }
  }

  void clear_sums() const {
    for (int i = 0; i < rows; ++i) memset(scratch.sums + i * kSumsPitch, 0, round_up(columns, kStep) * sizeof(float));
  }

  // Reads the bias from this column of the block on, in whole vectors. Returns false if there is none.
  bool read_bias(int column, int count, float* to) const {
    if (!gemm.bias.bytes.data) return false;
    with_type(gemm.bias.type, [&](auto tag) {
      const bool shared = gemm.bias.bytes.n_bytes == gemm.n * tag.kBytes;
      read_row<decltype(tag)>(gemm.bias.bytes.data + ((shared ? 0 : group * gemm.n) + n + column) * tag.kBytes, count,
                              [&](int64_t at, F32 v) NF_INLINE_LAMBDA { store(to + at, v); });
    });
    return true;
  }

  // Adds the bias to rows of sums that are kSumsPitch apart, and stores them from `row` of the block on.
  void finish(int row, int n_rows, const float* sums) const {
    float bias[kBlockColumns];
    const bool has_bias = read_bias(0, columns, bias);
    for (int i = 0; i < n_rows; ++i, sums += kSumsPitch) {
      uint8_t* to = out + ((m + row + i) * gemm.n + n) * item_bytes(gemm.type);
      write_row(gemm.type, to, columns, [&](int64_t at) NF_INLINE_LAMBDA {
        return has_bias ? load<F32>(sums + at) + load<F32>(bias + at) : load<F32>(sums + at);
      });
    }
  }
};

}  // namespace narrowfloat::NF_TARGET
