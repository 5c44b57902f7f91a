// Rows of ordinary floats, read and written as vectors of float32.
#pragma once

#include "elements/codec.h"

namespace narrowfloat::NF_TARGET {

struct Float32 {
  static constexpr int kBytes = 4;
  static NF_INLINE F32 read(const uint8_t* from) { return load<F32>(from); }
  static NF_INLINE void write(uint8_t* to, F32 v) { store(to, v); }
};

struct Bfloat16 {
  static constexpr int kBytes = 2;
  static NF_INLINE F32 read(const uint8_t* from) { return (F32)((U32)load_u16(from) << 16); }
  static NF_INLINE void write(uint8_t* to, F32 v) {
    const U32 bits = (U32)(v == v ? bits_of(v) : splat(kNanBits));  // rounding could carry out of a NaN's payload
    store_u16(to, (I32)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16));
  }
};

struct Float16 {
  static constexpr int kBytes = 2;
#if NF_HAS_FLOAT16
  static NF_INLINE F32 read(const uint8_t* from) { return load_float16(from); }
  static NF_INLINE void write(uint8_t* to, F32 v) { store_float16(to, v); }
#else
  static constexpr Codec kCodec{{16, 10, 15, 0x7BFF, 0x7E00, true, true, true}};
  static NF_INLINE F32 read(const uint8_t* from) { return kCodec.value(load_u16(from)); }
  static NF_INLINE void write(uint8_t* to, F32 v) {
    const I32 overflow = splat(kCodec.normal_bits(kCodec.format.max_code + 1));
    const I32 code = kCodec.nearest_code(from_bits(min(magnitude_bits(v), overflow))) | (bits_of(v) >> 16 & 0x8000);
    store_u16(to, v == v ? code : splat(kCodec.format.nan_code));
  }
#endif
};

struct Float64 {
  static constexpr int kBytes = 8;
  static NF_INLINE F32 read(const uint8_t* from) { return nearest(load<F64>(from), load<F64>(from + kVectorBytes)); }
  static NF_INLINE void write(uint8_t* to, F32 v) {
    store(to, to_doubles(half_of<0>(v)));
    store(to + kVectorBytes, to_doubles(half_of<1>(v)));
  }
  static NF_INLINE F32 nearest(F64 low, F64 high) {
    return join(__builtin_convertvector(low, HalfF32), __builtin_convertvector(high, HalfF32));
  }
};

// Truncates, and sets the last bit if that lost anything. Rounding the result to a narrow format then gives what
// rounding the float64 would. With kOverflows, values from 2^128 up become infinity rather than the largest float32.
template <bool kOverflows>
struct Float64ToOdd {
  static constexpr int kBytes = 8;
  static NF_INLINE F32 read(const uint8_t* from) {
    const F64 low = load<F64>(from), high = load<F64>(from + kVectorBytes);
    const F32 nearest = Float64::nearest(low, high);
    const F64 a = absolute(low), b = absolute(high);
    const F64 near_a = absolute(to_doubles(half_of<0>(nearest))), near_b = absolute(to_doubles(half_of<1>(nearest)));
    const I32 rounded_away = masks(near_a > a, near_b > b), inexact = rounded_away | masks(near_a < a, near_b < b);
    const F32 odd = from_bits((bits_of(nearest) + rounded_away) | (inexact & 1));
    return kOverflows ? (masks(a >= 0x1p128, b >= 0x1p128) ? nearest : odd) : odd;
  }

 private:
  static NF_INLINE F64 absolute(F64 v) { return (F64)((U64)v & INT64_MAX); }
  template <class Mask>
  static NF_INLINE I32 masks(Mask low, Mask high) {
    return shuffle<Unzip<0>>((I32)low, (I32)high);
  }
};

// Calls visit(one of the structs above).
template <class Visit>
NF_INLINE void with_type(ValueType type, Visit visit) {
  switch (type) {
    case ValueType::float64: return visit(Float64());
    case ValueType::float32: return visit(Float32());
    case ValueType::float16: return visit(Float16());
    case ValueType::bfloat16: return visit(Bfloat16());
  }
}

inline int item_bytes(ValueType type) { return type == ValueType::float64 ? 8 : type == ValueType::float32 ? 4 : 2; }

// Calls sink(column, vector) along a row of n values. The last vector is padded with zeros.
template <class Type, class Sink>
NF_INLINE void read_row(const uint8_t* from, int64_t n, Sink sink) {
  int64_t column = 0;
#pragma GCC unroll 4
  for (; column + kLanes <= n; column += kLanes) sink(column, Type::read(from + column * Type::kBytes));
  if (column < n) {
    uint8_t tail[kLanes * Type::kBytes] = {};
    memcpy(tail, from + column * Type::kBytes, (n - column) * Type::kBytes);
    sink(column, Type::read(tail));
  }
}

// Returns a function f such that f(row)(column) is a vector. Rows are whole vectors, `pitch` bytes apart.
template <class Type>
NF_INLINE auto rows_of(const void* first, int64_t pitch) {
  return [=](int row) NF_INLINE_LAMBDA {
    const uint8_t* from = static_cast<const uint8_t*>(first) + row * pitch;
    return [from](int64_t column) NF_INLINE_LAMBDA { return Type::read(from + column * Type::kBytes); };
  };
}

// Fills a row of n values from source(column), which gives a vector.
template <class Source>
NF_INLINE void write_row(ValueType type, uint8_t* to, int64_t n, Source source) {
  with_type(type, [=](auto tag) NF_INLINE_LAMBDA {
    using Type = decltype(tag);
    int64_t column = 0;
    for (; column + kLanes <= n; column += kLanes) Type::write(to + column * Type::kBytes, source(column));
    if (column < n) {
      uint8_t tail[kLanes * Type::kBytes];
      Type::write(tail, source(column));
      memcpy(to + column * Type::kBytes, tail, (n - column) * Type::kBytes);
    }
  });
}

}  // namespace narrowfloat::NF_TARGET
