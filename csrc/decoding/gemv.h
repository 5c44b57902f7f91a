// Multiplies one row by consecutive rows of a weight, which it reads in the order that they are stored.
#pragma once

#include "decoding/rows.h"
#include "gemm/fp4_dots.h"

namespace narrowfloat::NF_TARGET {

constexpr int kGemvAhead = 2048;  // bytes of the weight that are prefetched
constexpr int kGemvRows = 4;      // this many rows' lanes are summed together

NF_INLINE void prefetch_to_l1(const void* from, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + offset), 0, 3);
}

// out[i] = factor * the sum of the lanes of dot(i).
template <class Dot>
NF_INLINE void sum_rows(int64_t n_rows, float factor, float* out, Dot dot) {
  for (int64_t row = 0; row < n_rows; row += kGemvRows) {
    const int count = min<int64_t>(kGemvRows, n_rows - row);
    F32 lanes[kGemvRows] = {};
    _Pragma("GCC unroll 1") for (int i = 0; i < count; ++i) lanes[i] = dot(row + i);
    float sums[kGemvRows] = {};
    add_lane_sums(lanes, sums);
    NF_UNROLL for (int i = 0; i < kGemvRows; ++i) {
      if (i < count) out[row + i] = sums[i] * factor;
    }
  }
}

// The weight is ordinary floats, and `x` is followed by zeros.
template <class Type>
void plain_gemv(const uint8_t* weight, int64_t n_rows, int64_t k, const float* x, float* out) {
  constexpr int kVectors = 4, kItems = kVectors * kLanes;
  sum_rows(n_rows, 1, out, [=](int64_t row) NF_INLINE_LAMBDA {
    const uint8_t* from = weight + row * k * Type::kBytes;
    F32 sums[kVectors] = {};
    int64_t at = 0;
    for (; at + kItems <= k; at += kItems, from += kItems * Type::kBytes) {
      NF_UNROLL for (int line = 0; line < kItems * Type::kBytes; line += 64) prefetch_to_l1(from + line, kGemvAhead);
      NF_UNROLL for (int i = 0; i < kVectors; ++i) {
        sums[i] = multiply_add(Type::read(from + i * kLanes * Type::kBytes), load<F32>(x + at + i * kLanes), sums[i]);
      }
    }
    read_row<Type>(from, k - at, [&](int64_t i, F32 v) NF_INLINE_LAMBDA {
      sums[0] = multiply_add(v, load<F32>(x + at + i), sums[0]);
    });
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  });
}

#if NF_HAS_BYTE_DOTS
// These two decode the scales of a step's runs in registers, divided by kUnit. They are right for codes up to kMaxCode,
// and load at most 2 * kLanes bytes.
struct Nvfp4Scales {
  static constexpr int kBlock = 16, kMaxCode = 0x7E;
  static constexpr float kUnit = 256;

  static bool reads(const Format& scale) {
    return scale.mantissa_bits == 3 && scale.bias == 7 && scale.max_code == 0x7E;
  }
  NF_INLINE static F32 read(const uint8_t* from) { return widen_float16<0>(load_u8_as_u16(from) << 7); }
};

struct Mxfp4Scales {
  static constexpr int kBlock = 32, kMaxCode = 0xFE;
  static constexpr float kUnit = 1;

  static bool reads(const Format& scale) { return scale.mantissa_bits == 0 && scale.bias == kBias; }
  NF_INLINE static F32 read(const uint8_t* from) {
    U32 to_third_byte{};
    NF_UNROLL for (int lane = 0; lane < kLanes; ++lane) to_third_byte[lane] = lane / 2 << 16 | 0x80008080;
    const I32 codes = (I32)look_up_bytes((U8)(load<uint64_t>(from) + U64{}), (U8)to_third_byte);
    return from_bits(max(codes << 7, splat(1 << 22)));  // code 0 is subnormal in float32
  }
};

template <class Scales>
bool is_plain_fp4(const Operand& weight) {
  const QuantDesc& desc = *weight.desc;
  return !weight.transposed && reader_for(desc) == ReaderKind::nibbles && desc.block.batch == 1 &&
         desc.block.rows == 1 && desc.block.columns == Scales::kBlock && desc.scale.bits == 8 &&
         Scales::reads(desc.scale) && !is_tiled(desc.scales) && !desc.scales.transposed;
}

// Rows of an FP4 weight. Reading a row in whole steps runs on into the next, whose values are multiplied by zero.
struct Fp4Rows {
  static constexpr int kOverrun = kRunStep / 2;  // bytes, of the elements and of the scales

  const uint8_t *elements, *scales;
  int64_t count, element_pitch, scale_pitch;
};

// Returns false, and leaves anything in `out`, if a scale is one that `Scales` cannot read.
template <class Step, class Scales>
bool multiply_fp4_rows(const Fp4Rows rows, const Step* x, int64_t n_steps, float factor, float* out) {
  sum_rows(rows.count, factor, out, [=](int64_t row) NF_INLINE_LAMBDA {
    const uint8_t *from = rows.elements + row * rows.element_pitch, *scales = rows.scales + row * rows.scale_pitch;
    for (int64_t at = 0; at < rows.scale_pitch; at += 64) prefetch_to_l1(scales + at, kGemvAhead / 4);
    F32 sum{};
    for (const Step* step = x; step < x + n_steps; ++step, from += kRunStep / 2, scales += kRunStep / Scales::kBlock) {
      NF_UNROLL for (int line = 0; line < kRunStep / 2; line += 64) prefetch_to_l1(from + line, kGemvAhead);
      U32 words[2];
      load_unzipped(from, words);
      const Step* steps[1] = {step};
      F32 dots[1];
      Step::dot(words, steps, dots);
      sum = multiply_add(dots[0], Scales::read(scales), sum);
    }
    return sum;
  });
  U8 largest{};
  for (int64_t at = 0; at < rows.count * rows.scale_pitch + kLanes; at += kVectorBytes) {
    largest = max(largest, load<U8>(rows.scales + at));
  }
  return !any_greater((I32)((U32)(largest > Scales::kMaxCode) >> 1), I32{});
}

// Does the same for rows of one matrix of a weight that passes is_plain_fp4, without reading beyond the weight.
template <class Step, class Scales>
bool fp4_gemv(const Operand& weight, int64_t matrix, int64_t row, int64_t n_rows, const Step* x, float* out) {
  const QuantDesc& desc = *weight.desc;
  const int64_t first = matrix * desc.shape.rows + row, n_steps = ceil_div(desc.shape.columns, kRunStep);
  const int64_t element_pitch = desc.elements.columns, scale_pitch = desc.scales.columns;
  const int64_t n_below = desc.shape.batch * desc.shape.rows - first;
  const int64_t n_inside = clamp<int64_t>(n_below - ceil_div(Fp4Rows::kOverrun, scale_pitch), 0, n_rows);
  const float factor = tensor_scale_of(weight.tensor_scales, matrix) * Scales::kUnit;
  const Fp4Rows inside{weight.elements.data + first * element_pitch, weight.scales.data + first * scale_pitch, n_inside,
                       element_pitch, scale_pitch};
  if (n_inside && !multiply_fp4_rows<Step, Scales>(inside, x, n_steps, factor, out)) return false;
  if (n_inside == n_rows) return true;

  const int64_t n_last = n_rows - n_inside, n_elements = n_last * element_pitch, n_scales = n_last * scale_pitch;
  const HeapArray<uint8_t> copy(n_elements + n_scales + Fp4Rows::kOverrun);
  memcpy(copy, inside.elements + n_inside * element_pitch, n_elements);
  memcpy(copy + n_elements, inside.scales + n_inside * scale_pitch, n_scales);
  memset(copy + n_elements + n_scales, 0, Fp4Rows::kOverrun);
  const Fp4Rows last{copy, copy + n_elements, n_last, element_pitch, scale_pitch};
  return multiply_fp4_rows<Step, Scales>(last, x, n_steps, factor, out + n_inside);
}
#endif

}  // namespace narrowfloat::NF_TARGET
