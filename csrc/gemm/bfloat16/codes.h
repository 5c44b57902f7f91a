// Decodes FP4 and FP8 weights straight into bfloat16 tiles.
//
// The codes are transposed first. That moves fewer bytes than transposing their values, and it leaves each lane with
// one row of the weight, and so with one scale.
#pragma once

#include "gemm/bfloat16/ranges.h"
#include "gemm/output_block.h"

namespace narrowfloat::NF_TARGET {

constexpr int kSliceDepth = 512;  // of K; the weight's tiles for one slice stay in the L1 cache

// The same bytes of up to kLanes rows.
struct ByteRows {
  const uint8_t* start;
  int64_t pitch;
  int rows, n_bytes;
  const uint8_t* buffer_end;
};

// Makes out[i] hold the i-th 32-bit word of every row. It writes whole tiles, and repeats the last row to fill them.
// It prefetches the rows of the next strip.
inline void transpose_words(const ByteRows from, U32* out) {
  const int64_t pitch = from.pitch;
  for (int at = 0; at < from.n_bytes; at += kVectorBytes, out += kLanes) {
    F32 words[kLanes];
    if (from.rows == kLanes && from.buffer_end - from.start >= (kLanes - 1) * pitch + at + kVectorBytes) {
      const uint8_t* row = from.start + at;
      NF_UNROLL for (int i = 0; i < kLanes; ++i, row += pitch) {
        words[i] = load_once(row);
        prefetch(row, 2 * kLanes * pitch + kVectorBytes - 1);
      }
    } else {
      F32 edge[kLanes] = {};
      for (int i = 0; i < kLanes; ++i) {
        memcpy(edge + i, from.start + min(i, from.rows - 1) * pitch + at, min(kVectorBytes, from.n_bytes - at));
      }
      NF_UNROLL for (int i = 0; i < kLanes; ++i) words[i] = edge[i];
    }
    deinterleave(words);
    NF_UNROLL for (int i = 0; i < kLanes; ++i) out[i] = (U32)words[i];
  }
}

// These two shuffles of bytes stay within each 16, where they are cheapest. The first moves the first halves of the
// four words ahead of their second halves.
struct UnzipHalfWords {
  static constexpr int source(int i, int) { return i / 16 * 16 + i % 8 / 2 * 4 + i % 16 / 8 * 2 + i % 2; }
};

template <int kHalf>
struct ZipBytes {
  static constexpr int source(int i, int n) { return i / 16 * 16 + kHalf * 8 + i % 16 / 2 + i % 2 * n; }
};

// The values of the four codes in each 32-bit word, as two pairs.
struct Quad {
  U32 pairs[2];
};

// Converts 8-bit codes to bfloat16, where bytes(codes, low, high) gives the two bytes of each one's value.
template <class Bytes>
NF_INLINE Quad widen_codes(U32 words, Bytes bytes) {
  U8 low, high;
  bytes(shuffle<UnzipHalfWords>((U8)words, (U8)words), low, high);
  return {{(U32)shuffle<ZipBytes<0>>(low, high), (U32)shuffle<ZipBytes<1>>(low, high)}};
}

// Converts the codes of an 8-bit float to bfloat16 by looking up their magnitudes.
class ByteTable {
 public:
  static bool holds(const Format& format) { return format.bits == 8 && format.has_sign && format.has_negative_zero; }

  explicit ByteTable(const Format& format) {
    const Codec codec(format);
    for (int first = 0; holds(format) && first < 128; first += kLanes) {
      I32 codes{};
      for (int i = 0; i < kLanes; ++i) codes[i] = first + i;
      const I32 bits = bits_of(codec.value(codes));
      for (int i = 0; i < kLanes; ++i) low_[first + i] = bits[i] >> 16, high_[first + i] = bits[i] >> 24;
    }
  }

  NF_INLINE Quad values(U32 words) const {
    return widen_codes(words, [&](U8 codes, U8& low, U8& high) NF_INLINE_LAMBDA {
      low = look_up_low_septets(low_, codes), high = look_up_low_septets(high_, codes) | (codes & 0x80);
    });
  }

 private:
  alignas(64) uint8_t low_[128] = {}, high_[128] = {};
};

// Converts E8M0 codes to bfloat16, except that the least becomes 2^-126 and NaN becomes infinity. Both are out of
// range, and so multiply only zeros, which gives what the true scales would.
NF_INLINE Quad powers_of_two(U32 words) {
  return widen_codes(words, [](U8 codes, U8& low, U8& high) NF_INLINE_LAMBDA {
    const U8 exponents = max(codes, splat_byte(1));
    low = (U8)((U16)exponents << 7) & 0x80, high = (U8)((U16)exponents >> 1) & 0x7F;
  });
}

// Each method decodes up to one slice of K, in whole steps.
class CodeDecoder {
 public:
  explicit CodeDecoder(const QuantDesc& desc)
      : desc_(desc),
        elements_(desc.element),
        scales_(desc.scale),
        max_scale_exponent_(kMaxWeightExponent - widest_exponent(desc.element)) {}

  static bool decodes_unscaled(const QuantDesc& desc) {
    return has_whole_steps(desc) && ByteTable::holds(desc.element);
  }

  static bool decodes_scaled(const QuantDesc& desc) {
    const Shape& block = desc.block;
    const Storage& scales = desc.scales;
    return has_whole_steps(desc) && (reader_for(desc) == ReaderKind::nibbles || ByteTable::holds(desc.element)) &&
           block.batch == 1 && block.rows == 1 && (block.columns == kRun || block.columns == kStep) &&
           (ByteTable::holds(desc.scale) || Codec(desc.scale).is_bare_exponent()) && !desc.signed_scales &&
           !is_tiled(scales) && !scales.transposed && scales.repeat == 1;
  }

  // Decodes FP8 without its scales. Every finite code is in range, and the instructions propagate the others.
  void decode_unscaled(const ByteRows& elements, U32* tiles) const {
    U32 codes[kSliceDepth / 4];
    transpose_words(elements, codes);
    for (int i = 0, n = elements.n_bytes / 4; i < n; ++i) {
      const Quad quad = elements_.values(codes[i]);
      tiles[2 * i] = quad.pairs[0], tiles[2 * i + 1] = quad.pairs[1];
    }
  }

  // Decodes elements times their scales. Returns false if a value may be outside the weights' range.
  bool decode_scaled(const ByteRows& elements, const ByteRows& scales, U32* tiles) const {
    const int n_blocks = scales.n_bytes, n_words = desc_.block.columns * desc_.element.bits / 32;
    U32 codes[kSliceDepth / 4], scale_pairs[kSliceDepth / kRun / 2];
    transpose_words(elements, codes);
    if (!decode_scales(scales, scale_pairs) && has_scale_out_of_range(codes, n_words, scale_pairs, n_blocks))
      return false;

    const auto each_word = [&](auto decode) NF_INLINE_LAMBDA {
      const U32* words = codes;
      for (int block = 0; block < n_blocks; ++block) {
        const F32 scale = scale_of(scale_pairs, block);
        for (const U32* end = words + n_words; words < end; words += 2)
          decode(words[0], scale), decode(words[1], scale);
      }
    };
    if (desc_.element.bits == 4) {
      each_word([&](U32 word, F32 scale) NF_INLINE_LAMBDA {
        NF_UNROLL for (int shift = 0; shift < 32; shift += 8) {
          *tiles++ = make_pairs(look_up_low_nibbles(NibbleReader::kValues, word >> shift) * scale,
                                look_up_low_nibbles(NibbleReader::kValues, word >> (shift + 4)) * scale);
        }
      });
    } else {
      each_word([&](U32 word, F32 scale) NF_INLINE_LAMBDA {
        for (const U32 pair : elements_.values(word).pairs)
          *tiles++ = make_pairs(first_of(pair) * scale, second_of(pair) * scale);
      });
    }
    return true;
  }

 private:
  static bool has_whole_steps(const QuantDesc& desc) {
    return desc.shape.columns % kStep == 0 && !is_tiled(desc.elements);
  }

  // Returns an e such that the format's finite magnitudes, other than zero, are from 2^-e to 2^e.
  static int widest_exponent(const Format& format) {
    return max(format.bias + format.mantissa_bits - 1, (format.max_code >> format.mantissa_bits) - format.bias + 1);
  }

  static NF_INLINE F32 first_of(U32 pairs) { return (F32)(pairs << 16); }
  static NF_INLINE F32 second_of(U32 pairs) { return (F32)(pairs & 0xFFFF0000); }
  static NF_INLINE F32 scale_of(const U32* pairs, int block) {
    return block % 2 ? second_of(pairs[block / 2]) : first_of(pairs[block / 2]);
  }

  // Returns whether all the scales are in range, along with up to three that follow them.
  NF_INLINE bool decode_scales(const ByteRows& scales, U32* pairs) const {
    U32 codes[kSliceDepth / kRun / 4 + kLanes];
    transpose_words(scales, codes);
    MagnitudeRange range;
    for (int i = 0; 4 * i < scales.n_bytes; ++i) {
      const Quad quad = desc_.scale.has_sign ? scales_.values(codes[i]) : powers_of_two(codes[i]);
      for (const U32 pair : quad.pairs) range.include(*pairs++ = pair);
    }
    return range.is_within(max_scale_exponent_);
  }

  // Overlooks blocks of zeros, which usually have the least scale and are exact under any.
  bool has_scale_out_of_range(const U32* codes, int n_words, const U32* scale_pairs, int n_blocks) const {
    const uint32_t magnitudes = desc_.element.bits == 4 ? 0x77777777 : 0x7F7F7F7F;
    I32 outside{};
    for (int block = 0; block < n_blocks; ++block) {
      U32 all_codes{};
      for (int i = 0; i < n_words; ++i) all_codes |= *codes++;
      const F32 scale = scale_of(scale_pairs, block);
      outside |= ((all_codes & magnitudes) != 0) & (scale != 0) & is_outside(scale, max_scale_exponent_);
    }
    return any_lane(outside);
  }

  const QuantDesc& desc_;
  ByteTable elements_, scales_;
  int max_scale_exponent_;
};

}  // namespace narrowfloat::NF_TARGET
