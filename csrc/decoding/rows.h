// The elementwise operations of a decoding step, on single rows of float32.
#pragma once

#include "decoding/llama_like.h"
#include "gemm/readers.h"

namespace narrowfloat::NF_TARGET {

// An uninitialized array on the heap.
template <class Item>
class HeapArray {
 public:
  explicit HeapArray(int64_t count) : items_(new Item[count]) {}
  HeapArray(const HeapArray&) = delete;
  ~HeapArray() { delete[] items_; }

  operator Item*() const { return items_; }

 private:
  Item* items_;
};

// A row of floats, followed by enough zeros for any kernel to read whole steps.
class Row {
 public:
  static constexpr int kPadding = kLanes * kRun;

  explicit Row(int64_t length) : vectors_(ceil_div(length + kPadding, kLanes)) {
    memset(*this + length, 0, kPadding * sizeof(float));
  }

  operator float*() const { return reinterpret_cast<float*>(static_cast<F32*>(vectors_)); }

 private:
  HeapArray<F32> vectors_;
};

using F32x4 = float __attribute__((vector_size(16)));

// Takes the even (0) or odd (1) 32-bit lanes of each 16 bytes of two vectors. No lane leaves its 16 bytes, so this is
// one cheap instruction on every target.
template <int kParity>
struct UnzipQuads {
  static constexpr int source(int i, int n) { return i / 4 * 4 + i % 2 * 2 + kParity + i % 4 / 2 * n; }
};

// Returns the sum of the lanes of each of four vectors.
NF_INLINE F32x4 sums_of_lanes(const F32 (&v)[4]) {
  const auto pairs = [](F32 a, F32 b)
                         NF_INLINE_LAMBDA { return shuffle<UnzipQuads<0>>(a, b) + shuffle<UnzipQuads<1>>(a, b); };
  const F32 quads = pairs(pairs(v[0], v[1]), pairs(v[2], v[3]));
  F32x4 sums{quads[0], quads[1], quads[2], quads[3]};
  NF_UNROLL for (int i = 4; i < kLanes; i += 4) sums += F32x4{quads[i], quads[i + 1], quads[i + 2], quads[i + 3]};
  return sums;
}

NF_INLINE float sum_of_lanes(F32 v) {
  NF_UNROLL for (int n = kLanes; n > 1; n /= 2) v = shuffle<Unzip<0>>(v, v) + shuffle<Unzip<1>>(v, v);
  return v[0];
}

NF_INLINE float max_of_lanes(F32 v) {
  NF_UNROLL for (int n = kLanes; n > 1; n /= 2) v = max(shuffle<Unzip<0>>(v, v), shuffle<Unzip<1>>(v, v));
  return v[0];
}

// Returns e^x to about float32's precision. It is zero below -80, so that products with it are seldom subnormal.
NF_INLINE F32 exponential(F32 x) {
  const F32 magic = splat(0x1.8p23f), shifted = x * 1.442695041f + magic, n = shifted - magic;
  const F32 r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, of which the first multiplies exactly
  F32 series = splat(1.0f / 5040);
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  NF_UNROLL for (float coefficient : kTaylor) series = multiply_add(series, r, splat(coefficient));
  const F32 result = series * (F32)(((U32)shifted + kBias) << kFractionBits);
  return x < -80.0f ? F32{} : x > 88.0f ? from_bits(splat(kInfinityBits)) : result;
}

inline float exponential(float x) { return exponential(splat(x))[0]; }

// Writes exactly n floats from source(at), which gives a vector.
template <class Source>
NF_INLINE void write_floats(float* to, int64_t n, Source source) {
  write_row(ValueType::float32, reinterpret_cast<uint8_t*>(to), n, source);
}

inline void write_values(const float* x, int64_t n, ValueType type, uint8_t* to) {
  write_row(type, to, n, [=](int64_t at) NF_INLINE_LAMBDA { return load<F32>(x + at); });
}

// Widens n values, and pads them with zeros to a whole vector.
inline void read_values(const uint8_t* from, ValueType type, int64_t n, float* to) {
  with_type(type, [=](auto tag) {
    read_row<decltype(tag)>(from, n, [=](int64_t at, F32 v) NF_INLINE_LAMBDA { store(to + at, v); });
  });
}

// to += weight * x.
inline void add_scaled(const float* x, float weight, int64_t n, float* to) {
  write_floats(to, n, [=](int64_t at) NF_INLINE_LAMBDA { return load<F32>(to + at) + load<F32>(x + at) * weight; });
}

inline void normalize(const float* x, int64_t n, const Norm& norm, float* out) {
  F32 squares{};
  read_row<Float32>(reinterpret_cast<const uint8_t*>(x), n,
                    [&](int64_t, F32 v) NF_INLINE_LAMBDA { squares = multiply_add(v, v, squares); });
  const float factor = 1 / __builtin_sqrtf(sum_of_lanes(squares) / n + norm.epsilon);
  const Row gain(n);
  read_values(norm.gain.bytes.data, norm.gain.type, n, gain);
  write_floats(out, n, [&](int64_t at) NF_INLINE_LAMBDA { return load<F32>(x + at) * factor * load<F32>(gain + at); });
}

// Applies the rotary embedding to one head.
inline void rotate(float* head, int size, const uint8_t* rotations) {
  const int half = size / 2;
  for (int i = 0; i < half; ++i) {
    const float cosine = load<float>(rotations + 4 * i), sine = load<float>(rotations + 4 * (half + i));
    const float first = head[i], second = head[half + i];
    head[i] = first * cosine - second * sine, head[half + i] = second * cosine + first * sine;
  }
}

// out = silu(gate) * up.
inline void gate_by_silu(const float* gate, const float* up, int64_t n, float* out) {
  write_floats(out, n, [=](int64_t at) NF_INLINE_LAMBDA {
    const F32 v = load<F32>(gate + at);
    return v / (1.0f + exponential(-v)) * load<F32>(up + at);
  });
}

}  // namespace narrowfloat::NF_TARGET
