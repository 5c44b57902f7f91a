// Decodes stored rows of narrow elements to vectors of float32.
#pragma once

#include "elements/packing.h"
#include "kernels/tiles.h"

namespace narrowfloat::NF_TARGET {

class Decoder {
 public:
  // The rows of all the matrices follow each other in `data`.
  Decoder(const uint8_t* data, const Format& format, bool packed, const Shape& shape)
      : data_(data),
        codec_(format),
        bits_(packed ? format.bits : 8),
        rows_(shape.rows),
        row_bytes_(packed_bytes(shape.columns, bits_)) {}

  // Calls visit(value), where value(column) is a vector of the elements of one row of a band.
  template <class Visit>
  NF_INLINE void with_row(const Area& band, int row, Workspace& work, Visit visit) const {
    const uint8_t* codes = data_ + (band.matrix * rows_ + band.row + row) * row_bytes_ + band.column * bits_ / 8;
    const int padded = round_up(band.columns, kWidthUnit);
    if (bits_ < 8 || padded > band.columns) {
      unpack_row(codes, band.columns, bits_, work.codes);
      memset(work.codes + band.columns, 0, padded - band.columns);
      codes = work.codes;
    }
    if (!all_plain(codes, padded)) {
      for (int column = 0; column < padded; column += kLanes) {
        store(work.row + column, codec_.value(load_u8(codes + column)));
      }
      return visit([row = work.row](int64_t column) NF_INLINE_LAMBDA { return load<F32>(row + column); });
    }
#if NF_HAS_FLOAT16
    // With its fields moved into a float16's, a code is its value times a power of two, even if it is subnormal.
    const int up = 16 - codec_.format.bits, down = kHalfExponentBits - exponent_bits();
    const uint16_t fields = 0x8000 | 0x7FFF >> down;
    for (int column = 0; column < padded; column += kLanesOf<U16>) {
      store(work.halves + column, (U16)((I16)(load_u8_as_u16(codes + column) << up) >> down) & fields);
    }
    const float unit = bit_cast<float>(codec_.rebias + (kHalfBias << kFractionBits));
    visit([halves = work.halves, unit](int64_t column)
              NF_INLINE_LAMBDA { return load_float16(halves + column) * unit; });
#else
    visit([codes, codec = codec_](int64_t column)
              NF_INLINE_LAMBDA { return codec.finite_value(load_u8(codes + column)); });
#endif
  }

 private:
  static constexpr int kHalfExponentBits = 5, kHalfBias = 15;

  int exponent_bits() const { return codec_.format.bits - codec_.format.has_sign - codec_.format.mantissa_bits; }

  // Returns whether the codes are finite, and their exponent fields would be in float16 too. Asking a byte at a time is
  // cheaper than handling the others in each float32 lane.
  bool all_plain(const uint8_t* codes, int n) const {
    const Format& format = codec_.format;
    if (exponent_bits() > kHalfExponentBits) return false;
    if (!codec_.has_nan()) return true;
    const uint8_t mask = codec_.magnitude_mask, nan = format.nan_code;
    const uint8_t last = min(format.max_code, (((1 << kHalfExponentBits) - 1) << format.mantissa_bits) - 1);
    U8 others{};
    for (int i = 0; i < n; i += kVectorBytes) {
      const U8 code = load<U8>(codes + i);
      others |= (U8)((I8)(code & mask) > (I8)splat_byte(last)) | (U8)(code == nan);
    }
    return !any_greater((I32)others & 0x01010101, I32{});
  }

  const uint8_t* data_;
  Codec codec_;
  int bits_;
  int64_t rows_, row_bytes_;
};

}  // namespace narrowfloat::NF_TARGET
