// Vectors of NF_VECTOR_BYTES bytes, and the operations on them that need no intrinsics.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>  // only for std::integer_sequence, which has no code

#define NF_INLINE inline __attribute__((always_inline))
#define NF_INLINE_LAMBDA __attribute__((always_inline))
#define NF_UNROLL _Pragma("GCC unroll 64")  // wholly, so that arrays of vectors stay in registers

namespace narrowfloat::NF_TARGET {

constexpr int kVectorBytes = NF_VECTOR_BYTES;
constexpr int kLanes = kVectorBytes / 4;  // of float32
#if defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = kVectorBytes == 64 ? 32 : 16;
#endif

using U8 = uint8_t __attribute__((vector_size(kVectorBytes)));
using I8 = int8_t __attribute__((vector_size(kVectorBytes)));
using I16 = int16_t __attribute__((vector_size(kVectorBytes)));
using U16 = uint16_t __attribute__((vector_size(kVectorBytes)));
using I32 = int32_t __attribute__((vector_size(kVectorBytes)));
using U32 = uint32_t __attribute__((vector_size(kVectorBytes)));
using U64 = uint64_t __attribute__((vector_size(kVectorBytes)));
using F32 = float __attribute__((vector_size(kVectorBytes)));
using F64 = double __attribute__((vector_size(kVectorBytes)));
using HalfF32 = float __attribute__((vector_size(kVectorBytes / 2)));

template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(V{}[0]);

// Neither needs alignment.
template <class T>
NF_INLINE T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
NF_INLINE void store(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

// Prefetches into the L2 cache. The address need not be valid.
NF_INLINE void prefetch(const void* from, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + offset), 0, 2);
}

template <class To, class From>
NF_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

NF_INLINE I32 bits_of(F32 v) { return (I32)v; }
NF_INLINE F32 from_bits(I32 v) { return (F32)v; }

// Subtracting zero changes no value, where adding it would change -0.
NF_INLINE F32 splat(float value) { return value - F32{}; }
NF_INLINE I32 splat(int32_t value) { return value - I32{}; }
NF_INLINE U8 splat_byte(uint8_t value) { return value - U8{}; }

// These also take scalars. With a NaN the result is `b`, as in x86's instructions.
template <class T>
NF_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
NF_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

template <class T>
NF_INLINE T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

template <class Pattern, class V, int... kLane>
NF_INLINE auto shuffle(V a, V b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, b, Pattern::source(kLane, kLanesOf<V>)...);
}

// Lane i of the result is lane Pattern::source(i, n) of `a` followed by `b`, which have n lanes each.
template <class Pattern, class V>
NF_INLINE V shuffle(V a, V b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanesOf<V>>());
}

// Interleaves the low (0) or high (1) halves.
template <int kHalf>
struct Zip {
  static constexpr int source(int i, int n) { return i / 2 + kHalf * n / 2 + i % 2 * n; }
};

// Takes the even (0) or odd (1) lanes.
template <int kParity>
struct Unzip {
  static constexpr int source(int i, int) { return 2 * i + kParity; }
};

template <int kFirst>
struct From {
  static constexpr int source(int i, int) { return kFirst + i; }
};

template <int kHalf>
NF_INLINE HalfF32 half_of(F32 v) {
  return shuffle<From<kHalf * kLanes / 2>>(v, v, std::make_integer_sequence<int, kLanes / 2>());
}

NF_INLINE F32 join(HalfF32 low, HalfF32 high) {
  return shuffle<From<0>>(low, high, std::make_integer_sequence<int, kLanes>());
}

// Returns one byte of each entry of a constant table, repeated to fill a vector.
template <int kByte>
NF_INLINE U8 bytes_of(const float (&table)[16]) {
  U8 bytes{};
  NF_UNROLL for (int i = 0; i < kVectorBytes; ++i) bytes[i] = bit_cast<uint32_t>(table[i % 16]) >> 8 * kByte;
  return bytes;
}

// Loads a vector that has several uses. With AVX-512, GCC would load it again for each, though it has registers to
// spare.
NF_INLINE F32 load_once(const void* from) {
  F32 v = load<F32>(from);
#if NF_VECTOR_BYTES == 64
  asm("" : "+v"(v));
#endif
  return v;
}

}  // namespace narrowfloat::NF_TARGET
