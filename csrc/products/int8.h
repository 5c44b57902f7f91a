// FP4 weights times x rounded to int8, with a scale for each run of 16.
//
// Twice an FP4 value is an integer from -12 to 12, so one byte shuffle decodes a whole vector. Each 32-bit lane sums
// one run exactly, and the scales of kLanes runs are then a plain vector.
#pragma once

#include "products/dots.h"

#if NF_HAS_BYTE_DOTS
namespace narrowfloat::NF_TARGET {

constexpr int kInt8Step = kLanes * kRun;
constexpr int kInt8Offset = 12;  // makes the weights unsigned, as x86's byte products need

// One step of a row of x. Byte j of a lane of codes[2 * h + p] is item 8 * h + 2 * j + p of that lane's run, which is
// the order in which the weight's nibbles come apart.
struct Int8Step {
  I8 codes[4];
  I32 correction;  // takes kInt8Offset out of a sum again
  F32 scales;      // halved, because the weights are doubled

  // False if a run has NaN or infinity, or is so large or small that its scaled sum could leave float32's range.
  bool round(const float* x) {
    F32 v[kRun];
    for (int i = 0; i < kRun; ++i) v[i] = load<F32>(x + i * kLanes);
    deinterleave(v);
    I32 amax{};
    for (int i = 0; i < kRun; ++i) amax = max(amax, magnitude_bits(v[i]));
    amax = amax == 0 ? bits_of(splat(1.0f)) : amax;
    if (any_greater(amax, bits_of(splat(0x1p100f))) || any_greater(bits_of(splat(0x1p-100f)), amax)) return false;

    const F32 inverse = 127.0f / from_bits(amax), magic = splat(0x1.8p23f);  // whose last place is 1
    U32 bytes[4] = {};
    I32 sum{};
    NF_UNROLL for (int i = 0; i < kRun; ++i) {
      const I32 code = bits_of(v[i] * inverse + magic) - bits_of(magic);
      bytes[i / 8 * 2 + i % 2] |= ((U32)code & 0xFF) << i % 8 / 2 * 8;
      sum += code;
    }
    for (int i = 0; i < 4; ++i) codes[i] = (I8)bytes[i];
    correction = sum * -kInt8Offset;
    scales = from_bits(amax) / 254.0f;
    return true;
  }
};
static_assert(sizeof(Int8Step) * (ProductScratch::kX / kInt8Step) <= sizeof ProductScratch::panel);

// As add_dots. Rows of x are n_steps apart.
template <int kRows = kDotRows>
void add_int8_dots(const DotColumns& w, const Int8Step* x, int rows, int64_t n_steps, float* out) {
  U8 table;
  NF_UNROLL for (int i = 0; i < kVectorBytes; ++i) table[i] = 2 * NibbleReader::kValues[i % 16] + kInt8Offset;

  for (; rows >= kRows; rows -= kRows, x += kRows * n_steps, out += kRows * kSumsPitch) {
    F32 sums[kRows][kDotColumns] = {};
    for (int64_t step = 0; step < n_steps; ++step) {
      NF_UNROLL for (int j = 0; j < kDotColumns; ++j) {
        const uint8_t* from = w.data[j] + step * 2 * kVectorBytes;
        NF_UNROLL for (int at = 0; at < 2 * kVectorBytes; at += 64) prefetch(from + at, w.ahead);
        const U32 a = load<U32>(from), b = load<U32>(from + kVectorBytes);
        const U32 first = shuffle<Unzip<0>>(a, b), second = shuffle<Unzip<1>>(a, b);
        const auto decode = [=](U32 v) NF_INLINE_LAMBDA { return look_up_bytes(table, (U8)v & 15); };
        const U8 weights[4] = {decode(first), decode(first >> 4), decode(second), decode(second >> 4)};
        const F32 factors = load<F32>(w.factors + j * kFactorsPitch + step * kLanes);
        NF_UNROLL for (int i = 0; i < kRows; ++i) {
          const Int8Step& each = x[i * n_steps + step];
          const F32 dots = __builtin_convertvector(dot_bytes(weights, each.codes) + each.correction, F32);
          sums[i][j] = multiply_add(dots * each.scales, factors, sums[i][j]);
        }
      }
    }
    NF_UNROLL for (int i = 0; i < kRows; ++i) add_lane_sums(sums[i], out + i * kSumsPitch);
  }
  if constexpr (kRows > 1) {
    if (rows) add_int8_dots<kRows - 1>(w, x, rows, n_steps, out);
  }
}

// As add_exact_dots, which takes over a stretch of x that cannot be rounded.
inline void add_rounded_dots(const Block& block, int64_t k, int depth, int64_t pitch) {
  ProductScratch& scratch = block.scratch;
  const int n_steps = ceil_div(depth, kInt8Step), n_runs = ceil_div(depth, kRun), n_bytes = n_steps * kInt8Step / 2;
  Int8Step* x = reinterpret_cast<Int8Step*>(scratch.panel);
  for (int i = 0; i < block.rows; ++i) {
    float* row = scratch.x + i * pitch;
    memset(row + depth, 0, (n_steps * kInt8Step - depth) * sizeof(float));
    for (int step = 0; step < n_steps; ++step) {
      if (!x[i * n_steps + step].round(row + step * kInt8Step)) return add_exact_dots(block, k, depth, pitch);
    }
  }

  for (int column = 0; column < block.columns; column += kDotColumns) {
    const int count = min(kDotColumns, block.columns - column);
    DotColumns w = DotColumns::stored(block, {block.group, block.n + column, k, count, depth});
    // A last step runs on into the next row. Any nibble is finite and meets a zero, but a factor might be NaN.
    for (int j = 0; j < kDotColumns; ++j) {
      store(scratch.spare + j * kFactorsPitch + n_runs, F32{});
      if (const int64_t left = block.w.end() - w.data[j]; left < n_bytes) {
        uint8_t* copy = Workspace::of_this_thread().stream + j * (kMaxDotDepth / 2);
        w.data[j] = static_cast<uint8_t*>(memcpy(copy, w.data[j], left));
      }
    }
    add_int8_dots(w, x, block.rows, n_steps, scratch.sums + column);
  }
}
static_assert(kDotColumns * kMaxDotDepth / 2 <= sizeof Workspace::stream);

}  // namespace narrowfloat::NF_TARGET
#endif
