// Stored rows of narrow elements to vectors of float32.
#pragma once

#include "kernels/packing.h"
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
    if (all_finite(codes, padded)) {
      return visit([codes, codec = codec_](int64_t column) NF_INLINE_LAMBDA { return codec.finite_value(load_u8(codes + column)); });
    }
    for (int column = 0; column < padded; column += kLanes) store(work.row + column, codec_.value(load_u8(codes + column)));
    visit([row = work.row](int64_t column) NF_INLINE_LAMBDA { return load<F32>(row + column); });
  }

 private:
  // Whether Codec::finite_value will do. Asking a byte at a time is cheaper than handling NaN in each float32 lane.
  bool all_finite(const uint8_t* codes, int n) const {
    const Format& format = codec_.format;
    if (!codec_.has_nan()) return true;
    if (codec_.is_bare_exponent()) return false;
    // Without a negative zero, the one NaN is the sign bit alone, which flipping the other bits makes the largest byte.
    const uint8_t keep = format.has_negative_zero ? codec_.magnitude_mask : 0xFF;
    const uint8_t flip = format.has_negative_zero ? 0 : codec_.magnitude_mask;
    const uint8_t last_finite = format.has_negative_zero ? format.max_code : 0xFE;
    U8 largest{};
    for (int i = 0; i < n; i += kVectorBytes) largest = max(largest, (load<U8>(codes + i) & keep) ^ flip);
    return !any_greater((I32)(largest > last_finite) & 0x01010101, I32{});
  }

  const uint8_t* data_;
  Codec codec_;
  int bits_;
  int64_t rows_, row_bytes_;
};

}  // namespace narrowfloat::NF_TARGET
