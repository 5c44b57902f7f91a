// Converts between one code per byte and a little-endian bit stream, and transposes codes.
#pragma once

#include "simd/simd.h"

namespace narrowfloat::NF_TARGET {

inline int64_t packed_bytes(int64_t n_codes, int bits) { return (n_codes * bits + 7) / 8; }

// Each of these converts kCodes codes, and may touch kSlack bytes of the stream beyond its own.
struct Nibbles {
  static constexpr int kBits = 4, kCodes = 2 * kVectorBytes, kSlack = 0;

  static NF_INLINE void pack(const uint8_t* codes, uint8_t* stream) {
    const auto pairs = [](U16 v) NF_INLINE_LAMBDA { return (v & 0x0F) | (v >> 4 & 0xF0); };
    store(stream, narrow(pairs(load<U16>(codes)), pairs(load<U16>(codes + kVectorBytes))));
  }

  static NF_INLINE void unpack(const uint8_t* stream, uint8_t* codes) {
    for (int half = 0; half < 2; ++half) {
      const U16 v = load_u8_as_u16(stream + half * kVectorBytes / 2);
      store(codes + half * kVectorBytes, (v | v << 4) & 0x0F0F);
    }
  }
};

// Eight codes take the low six bytes of a 64-bit lane. The lanes overlap in the stream.
struct Sextets {
  static constexpr int kBits = 6, kCodes = kVectorBytes, kSlack = 2;

  static NF_INLINE void pack(const uint8_t* codes, uint8_t* stream) {
    const U16 ones = load<U16>(codes);
    const U32 twos = (U32)((ones & 0x3F) | (ones >> 2 & 0xFC0));
    const U64 fours = (U64)((twos & 0xFFF) | (twos >> 4 & 0xFFF000));
    const U64 eights = (fours & 0xFFFFFF) | (fours >> 8 & 0xFFFFFF000000);
    for (int lane = 0; lane < kLanesOf<U64>; ++lane) store<uint64_t>(stream + 6 * lane, eights[lane]);
  }

  static NF_INLINE void unpack(const uint8_t* stream, uint8_t* codes) {
    U64 eights{};
    for (int lane = 0; lane < kLanesOf<U64>; ++lane) eights[lane] = load<uint64_t>(stream + 6 * lane);
    const U32 fours = (U32)((eights & 0xFFFFFF) | (eights << 8 & 0xFFFFFF00000000));
    const U16 twos = (U16)((fours & 0xFFF) | (fours << 4 & 0xFFF0000));
    store(codes, (twos & 0x3F) | (twos << 2 & 0x3F00));
  }
};

template <class Width, bool kPack>
NF_INLINE void repack_row(const uint8_t* from, int64_t n, uint8_t* to) {
  constexpr int kStream = Width::kCodes * Width::kBits / 8, kFrom = kPack ? Width::kCodes : kStream;
  constexpr int kTo = kPack ? kStream : Width::kCodes;
  const auto convert = [](const uint8_t* a, uint8_t* b)
                           NF_INLINE_LAMBDA { (kPack ? Width::pack : Width::unpack)(a, b); };

  for (; n * Width::kBits >= 8 * (kStream + Width::kSlack); n -= Width::kCodes, from += kFrom, to += kTo) {
    convert(from, to);
  }
  for (; n > 0; n -= Width::kCodes, from += kFrom, to += kTo) {
    const int64_t n_codes = min<int64_t>(n, Width::kCodes), n_bytes = packed_bytes(n_codes, Width::kBits);
    uint8_t in[Width::kCodes] = {}, out[Width::kCodes];
    memcpy(in, from, kPack ? n_codes : n_bytes);
    convert(in, out);
    memcpy(to, out, kPack ? n_bytes : n_codes);
  }
}

// Both touch exactly the bytes of n codes. Bits above a code are ignored, and the stream is padded with zeros.
inline void pack_row(const uint8_t* codes, int64_t n, int bits, uint8_t* stream) {
  if (bits == 4) return repack_row<Nibbles, true>(codes, n, stream);
  if (bits == 6) return repack_row<Sextets, true>(codes, n, stream);
  memcpy(stream, codes, n);
}

inline void unpack_row(const uint8_t* stream, int64_t n, int bits, uint8_t* codes) {
  if (bits == 4) return repack_row<Nibbles, false>(stream, n, codes);
  if (bits == 6) return repack_row<Sextets, false>(stream, n, codes);
  memcpy(codes, stream, n);
}

// Packs 4-bit codes down the columns of rows that are whole vectors: rows 2i and 2i + 1 become row i.
inline void pack_nibbles_down(uint8_t* codes, int64_t width, int n_rows) {
  for (int row = 0; row < n_rows; row += 2) {
    const uint8_t* from = codes + row * width;
    for (int64_t at = 0; at < width; at += kVectorBytes) {
      const U16 high = row + 1 < n_rows ? load<U16>(from + width + at) : U16{};
      store(codes + row / 2 * width + at, load<U16>(from + at) | high << 4);
    }
  }
}

// Zip within each 16 bytes, which is one instruction everywhere.
template <int kHalf>
struct ZipSixteens {
  static constexpr int source(int i, int n) { return i / 16 * 16 + i % 16 / 2 + kHalf * 8 + i % 2 * n; }
};

// Transposes 16 rows of kVectorBytes bytes. Four rounds of zipping swap the four bits of the row with the column's.
NF_INLINE void transpose_bytes(const uint8_t* from, int64_t from_pitch, uint8_t* to, int64_t to_pitch) {
  U8 rows[16], zipped[16];
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) rows[i] = load<U8>(from + i * from_pitch);
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      zipped[2 * i] = shuffle<ZipSixteens<0>>(rows[i], rows[i + 8]);
      zipped[2 * i + 1] = shuffle<ZipSixteens<1>>(rows[i], rows[i + 8]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) rows[i] = zipped[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) {
    for (int part = 0; part < kVectorBytes; part += 16) {
      memcpy(to + (part + i) * to_pitch, reinterpret_cast<const uint8_t*>(&rows[i]) + part, 16);
    }
  }
}

}  // namespace narrowfloat::NF_TARGET
