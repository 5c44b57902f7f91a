// The Hadamard transform of a band, with the float32 operations of backends/reference/hadamard.py in the same order.
#pragma once

#include "kernels/tiles.h"

namespace narrowfloat::NF_TARGET {

class Hadamard {
 public:
  static constexpr int kSize = 16;

  Hadamard(const QuantDesc& desc, bool inverse) : present_(desc.hadamard_signs >= 0), along_rows_(desc.along_rows) {
    for (int i = 0; i < kSize; ++i) {
      const float sign = desc.hadamard_signs >> i & 1 ? -1.0f : 1.0f;
      before_[i] = inverse ? 0.25f : sign / 4;
      after_[i] = inverse ? sign : 1.0f;
    }
  }

  bool present() const { return present_; }

  // Returns the transformed band: `to`, or `from` if there is no transform. A last, short run is left as it is.
  const float* apply(const float* from, const Area& band, int width, float* to) const {
    if (!present_) return from;
    if (along_rows_) {
      const int whole = band.columns / kSize * kSize;
      for (int at = 0; at < band.rows * width; at += width) {
        for (int column = 0; column < whole; column += kSize) along_row(from + at + column, to + at + column);
        memcpy(to + at + whole, from + at + whole, (width - whole) * sizeof(float));
      }
    } else {
      const int whole = band.rows / kSize * kSize * width;
      for (int at = 0; at < whole; at += kSize * width) {
        for (int column = 0; column < width; column += kLanes) {
          down_columns(from + at + column, width, to + at + column);
        }
      }
      memcpy(to + whole, from + whole, (band.rows * width - whole) * sizeof(float));
    }
    return to;
  }

 private:
  template <int kDistance>
  struct Partner {
    static constexpr int source(int i, int) { return i ^ kDistance; }
  };

  template <int kDistance>
  struct SecondWhereSet {
    static constexpr int source(int i, int n) { return i & kDistance ? i + n : i; }
  };

  template <int kDistance = 1>
  static NF_INLINE F32 butterflies_within(F32 v) {
    if constexpr (kDistance == kLanes) {
      return v;
    } else {
      const I32 negate = shuffle<SecondWhereSet<kDistance>>(I32{}, splat(kSignBit));
      return butterflies_within<2 * kDistance>(shuffle<Partner<kDistance>>(v, v) + from_bits(bits_of(v) ^ negate));
    }
  }

  template <int kCount>
  static NF_INLINE void butterflies_between(F32 (&v)[kCount]) {
#pragma GCC unroll 4
    for (int distance = 1; distance < kCount; distance *= 2) {
#pragma GCC unroll 16
      for (int i = 0; i < kCount; ++i) {
        if (i & distance) continue;
        const F32 a = v[i], b = v[i + distance];
        v[i] = a + b, v[i + distance] = a - b;
      }
    }
  }

  NF_INLINE void along_row(const float* from, float* to) const {
    F32 v[kSize / kLanes];
    for (int i = 0; i < kSize; i += kLanes) {
      v[i / kLanes] = butterflies_within(load<F32>(from + i) * load<F32>(before_ + i));
    }
    butterflies_between(v);
    for (int i = 0; i < kSize; i += kLanes) store(to + i, v[i / kLanes] * load<F32>(after_ + i));
  }

  NF_INLINE void down_columns(const float* from, int64_t pitch, float* to) const {
    F32 v[kSize];
    for (int i = 0; i < kSize; ++i) v[i] = load<F32>(from + i * pitch) * before_[i];
    butterflies_between(v);
    for (int i = 0; i < kSize; ++i) store(to + i * pitch, v[i] * after_[i]);
  }

  bool present_, along_rows_;
  float before_[kSize], after_[kSize];
};

}  // namespace narrowfloat::NF_TARGET
