// The descriptors that Python passes to the kernels. Every format, rule and layout is described there, and arrives here
// as numbers.
//
// Each target includes this file, so it holds only plain data. The linker keeps one copy of an inline function, even
// an implicit constructor, and that might be the one compiled for AVX-512.
#pragma once

#include <cstdint>

namespace narrowfloat {

// The ordinary floats.
enum class ValueType { float64, float32, float16, bfloat16 };

// Mirrors formats.dtypes.DType, for elements and scales.
struct Format {
  int bits, mantissa_bits, bias;
  int max_code;
  int nan_code;  // what NaN becomes: `max_code` in a format that has none
  bool has_sign, has_infinity, has_negative_zero;
};

enum class RoundingMode { nearest_even, nearest_away, nearest_toward_zero, toward_zero, up, down, stochastic };

struct Rounding {
  RoundingMode mode;
  uint64_t seed;
  uint32_t stream;
};

constexpr int kMaxCandidates = 16;

// Mirrors formats.rules.ScaleRule. Kernels convert the doubles themselves, where no caller's flush-to-zero applies.
struct ScaleRule {
  int carry;  // negative where scales are quotients rather than powers of two
  int n_candidates;
  double targets[kMaxCandidates];
  int steps[kMaxCandidates];
  double lowest, highest;
  double tensor_divisor, lowest_tensor_scale;
};

constexpr int kMaxTilingSide = 256;

// One axis of formats.layouts.Tiling: each index's share of the address within a tile of 2^log2_side indices.
struct TilingAxis {
  int log2_side;
  uint16_t offsets[kMaxTilingSide];
};

// How each matrix of a stack is stored. Row-major order is the tiling whose tiles are 1 x 1.
struct Storage {
  int64_t rows, columns;  // after transposing and padding; in bytes for elements, and in items for scales
  bool transposed;
  int repeat;  // how many times each row is stored
  TilingAxis down, across;
};

struct Shape {
  int64_t batch, rows, columns;
};

// Mirrors backends.interface.QuantDesc. The extension exports it as `Plan`.
struct QuantDesc {
  Format element, scale;
  Shape shape;
  Shape block;      // no larger than `shape`
  bool along_rows;  // the blocked axis is the last
  bool signed_scales;
  bool packed;
  int hadamard_signs;  // bit i is set where sign i is -1; negative for no transform
  ScaleRule rule;
  Storage elements, scales;
};

// A buffer that a kernel reads, and one that it writes. An absent one has no data.
struct Input {
  const uint8_t* data;
  int64_t n_bytes;
};

struct Output {
  uint8_t* data;
  int64_t n_bytes;
};

struct Values {
  Input bytes;
  ValueType type;
};

// A matrix of narrow elements without scales.
struct CodeMatrix {
  Format format;
  int64_t rows, columns;
  bool packed;
};

constexpr int kMaxQuantTasks = 2;

// Mirrors backends.interface.QuantTask, and adds the outputs.
struct QuantTask {
  const QuantDesc* desc;
  Rounding rounding;
  Input given_scales;   // row-major; absent if the rule chooses them
  Input tensor_scales;  // one float32, or one for each matrix; absent if the scheme has none
  Output elements, scales;
};

// Mirrors backends.interface.Operand.
struct Operand {
  const QuantDesc* desc;  // null for ordinary values, which are `elements`
  Input elements, scales, tensor_scales;
  ValueType type;  // of ordinary values
  bool transposed;
};

// Mirrors backends.interface.Gemm.
struct Gemm {
  Operand x, w;
  int64_t m, n, k;
  Values bias;    // one row, or one for each matrix of `w`; may be absent
  Input offsets;  // int64; absent if `w` is one matrix, which every row uses
  bool int8;
  ValueType type;  // of the result
};

constexpr int kMaxGptqColumns = 256, kMaxGptqBlock = 32;

// Mirrors backends.interface.GptqPanel, with its two results.
struct GptqPanel {
  Input weights, adjusted, feedback, scales;  // `scales` are the candidates
  Output rounded, choices;
  int64_t rows;
  int columns, blocks, candidates;
  int mantissa_bits;  // this and the next two describe the element format
  float largest, smallest_normal;
};

}  // namespace narrowfloat
