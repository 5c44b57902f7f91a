// Multiplies one row by consecutive rows of a weight, which it reads in the order that they are stored.
#pragma once

#include "decoding/rows.h"
#include "gemm/fp4_dots.h"

namespace narrowfloat::NF_TARGET {

constexpr int kGemvRows = 4;      // in a tile
constexpr int kGemvAhead = 2048;  // bytes from the end of a tile to the tile's worth that is prefetched

NF_INLINE void prefetch_to_l1(const void* from, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + offset), 0, 3);
}

// out[i] = factor * the sum of the lanes of row i. dot(rows, lanes) gives the lanes of a tile of rows, of which any
// beyond `n_rows` repeat the last one.
template <class Dot>
NF_INLINE void sum_tiles(int64_t n_rows, float factor, float* out, Dot dot) {
  for (int64_t first = 0; first < n_rows; first += kGemvRows) {
    int64_t rows[kGemvRows];
    NF_UNROLL for (int i = 0; i < kGemvRows; ++i) rows[i] = min(first + i, n_rows - 1);
    F32 lanes[kGemvRows];
    NF_UNROLL for (int i = 0; i < kGemvRows; ++i) lanes[i] = F32{};
    dot(rows, lanes);
    const F32x4 sums = sums_of_lanes(lanes) * factor;
    if (first + kGemvRows <= n_rows) {
      store(out + first, sums);
    } else {
      NF_UNROLL for (int i = 0; i < kGemvRows; ++i) out[rows[i]] = sums[i];
    }
  }
}

// The weight is ordinary floats, and `x` is followed by zeros.
template <class Type>
void plain_gemv(const uint8_t* weight, int64_t n_rows, int64_t k, const float* x, float* out) {
  constexpr int kItems = 64 / Type::kBytes < kLanes ? kLanes : 64 / Type::kBytes;
  const int64_t pitch = k * Type::kBytes;
  sum_tiles(n_rows, 1, out, [=](const auto& rows, auto& sums) NF_INLINE_LAMBDA {
    int64_t at = 0;
    for (; at + kItems <= k; at += kItems) {
      NF_UNROLL for (int i = 0; i < kGemvRows; ++i) {
        prefetch_to_l1(weight + rows[0] * pitch, kGemvRows * (pitch + at * Type::kBytes) + kGemvAhead + 64 * i);
        NF_UNROLL for (int v = 0; v < kItems; v += kLanes) {
          const F32 values = Type::read(weight + rows[i] * pitch + (at + v) * Type::kBytes);
          sums[i] = multiply_add(values, load<F32>(x + at + v), sums[i]);
        }
      }
    }
    NF_UNROLL for (int i = 0; i < kGemvRows; ++i) {
      read_row<Type>(weight + rows[i] * pitch + at * Type::kBytes, k - at, [&](int64_t v, F32 values) NF_INLINE_LAMBDA {
        sums[i] = multiply_add(values, load<F32>(x + at + v), sums[i]);
      });
    }
  });
}

#if NF_HAS_BYTE_DOTS
// Returns the run of a step that a lane sums. UnzipQuads leaves the runs in this order.
constexpr int run_of_lane(int lane) { return lane / 4 * 2 + lane % 2 + lane % 4 / 2 * (kLanes / 2); }

// Packs a row, which is followed by zeros, as steps whose runs are in that order. Returns false if they cannot hold it.
template <class Step>
bool pack_for_gemv(const float* x, int64_t k, float* steps) {
  const int64_t length = round_up(k, kRunStep);
  for (int64_t at = 0; at < length; at += kRunStep) {
    NF_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      memcpy(steps + at + lane * kRun, x + at + run_of_lane(lane) * kRun, kRun * sizeof(float));
    }
  }
  return pack_steps<Step>(steps, length);
}

// These two decode the scales of a step's lanes in registers, divided by kUnit. They are right for codes up to
// kMaxCode, and load 16 bytes.
struct Nvfp4Scales {
  static constexpr int kBlock = 16, kMaxCode = 0x7E;
  static constexpr float kUnit = 256;

  static bool reads(const Format& scale) {
    return scale.mantissa_bits == 3 && scale.bias == 7 && scale.max_code == 0x7E;
  }
  NF_INLINE static F32 read(const uint8_t* from) {
    U16 to_high_byte{};
    NF_UNROLL for (int lane = 0; lane < kLanes; ++lane) to_high_byte[lane] = run_of_lane(lane) << 8 | 0x80;
    return widen_float16<0>((U16)look_up_bytes(load_tables(from, from), (U8)to_high_byte) >> 1);
  }
};

struct Mxfp4Scales {
  static constexpr int kBlock = 32, kMaxCode = 0xFE;
  static constexpr float kUnit = 1;

  static bool reads(const Format& scale) { return scale.mantissa_bits == 0 && scale.bias == kBias; }
  NF_INLINE static F32 read(const uint8_t* from) {
    U32 to_high_byte{};
    NF_UNROLL for (int lane = 0; lane < kLanes; ++lane) to_high_byte[lane] = run_of_lane(lane) / 2 << 24 | 0x808080;
    return (F32)((U32)look_up_bytes(load_tables(from, from), (U8)to_high_byte) >> 1);  // 2^-127 becomes zero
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
  constexpr int kBytes = kRunStep / 2, kScales = kRunStep / Scales::kBlock;
  sum_tiles(rows.count, factor, out, [=](const auto& tile, auto& sums) NF_INLINE_LAMBDA {
    const uint8_t *elements[kGemvRows], *scales[kGemvRows];
    NF_UNROLL for (int i = 0; i < kGemvRows; ++i) {
      elements[i] = rows.elements + tile[i] * rows.element_pitch, scales[i] = rows.scales + tile[i] * rows.scale_pitch;
    }
    const uint8_t *next_elements = elements[0] + kGemvRows * rows.element_pitch,
                  *next_scales = scales[0] + kGemvRows * rows.scale_pitch;
    for (int64_t step = 0; step < n_steps; ++step) {
      prefetch_to_l1(next_scales, step * kGemvRows * kScales + kGemvAhead / 4);
      NF_UNROLL for (int line = 0; line < kGemvRows * kBytes; line += 64)
          prefetch_to_l1(next_elements, step * kGemvRows * kBytes + line + kGemvAhead);
      NF_UNROLL for (int i = 0; i < kGemvRows; ++i) {
        const F32 first = load_once(elements[i] + step * kBytes),
                  second = load_once(elements[i] + step * kBytes + kVectorBytes);
        const U32 words[2] = {(U32)shuffle<UnzipQuads<0>>(first, second), (U32)shuffle<UnzipQuads<1>>(first, second)};
        const Step* steps[1] = {x + step};
        F32 dots[1];
        Step::dot(words, steps, dots);
        sums[i] = multiply_add(dots[0], Scales::read(scales[i] + step * kScales), sums[i]);
      }
    }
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
