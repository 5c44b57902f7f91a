// Rounds bands of float32 to narrow elements, one code in each byte.
#pragma once

#include "elements/codec.h"
#include "elements/noise.h"
#include "kernels/tiles.h"

namespace narrowfloat::NF_TARGET {

class Encoder {
 public:
  Encoder(const Format& format, const Rounding& rounding, bool saturate, const Grid& grid)
      : codec_(format),
        rounding_(rounding),
        saturate_(saturate),
        top_code_(format.max_code + (!saturate && codec_.has_nan())),
        grid_(grid) {}

  // Encodes a band to its full width. rows(row)(column) is a vector of its values. Without kKeepsNan, a NaN may get
  // any code.
  template <bool kKeepsNan = true, class Rows>
  NF_INLINE void encode(Rows rows, const Area& band, Lookahead ahead, Workspace& work, CodeRows codes) const {
    if (rounding_.mode == RoundingMode::nearest_even && !codec_.is_bare_exponent()) {
      if (encode_nearest<kKeepsNan>(rows, band.rows, ahead, codes)) return;
    }
    for (int row = 0; row < band.rows; ++row) {
      const auto value = rows(row);
      for (int64_t column = 0, width = grid_.width; column < width; column += kLanes) {
        store(work.row + column, value(column));
      }
      const bool stochastic = rounding_.mode == RoundingMode::stochastic;
      const uint16_t* noise =
          stochastic ? fill_noise(rounding_, grid_.index(band, row), grid_.width, work.noise) : nullptr;
      encode_any(work.row, noise, row, ahead, codes[row]);
    }
  }

 private:
  // The hot path. It gets the code of a NaN wrong, and with kKeepsNan returns false if it met one.
  template <bool kKeepsNan, class Rows>
  __attribute__((noinline)) bool encode_nearest(Rows rows, int n_rows, Lookahead ahead, CodeRows codes) const {
    const Codec codec = codec_;  // a copy, which stores to `codes` cannot alias
    const int width = grid_.width;
    const I32 limit = splat(codec.normal_bits(top_code_));
    // The sum with the magic number has the binade in its exponent, and the steps within it in its last bits. Together
    // they are the code, once this has made the smallest binade count from zero.
    const int32_t offset = -((codec.smallest_normal_bits + (codec.shift << kFractionBits)) >> codec.shift) & 0xFFFF;
    const U8 sign_mask = splat_byte(codec.magnitude_mask + 1);
    const U8 signless_code = splat_byte(codec.format.has_negative_zero ? 0xFF : 0);

    I32 largest{};
    for (int row = 0; row < n_rows; ++row) {
      const auto value = rows(row);
      for (int64_t column = 0; column < width; column += 4 * kLanes) {
        ahead.fetch<4 * kLanes>(row, column);
        I32 bits[4], sums[4];
        for (int i = 0; i < 4; ++i) {
          bits[i] = bits_of(value(column + i * kLanes));
          const I32 unclamped = bits[i] & INT32_MAX;
          const F32 clamped = from_bits(min(unclamped, limit));
          sums[i] = bits_of(clamped + codec.rounding_magic(clamped, offset));
          largest = max(largest, unclamped);
        }
        const U8 magnitudes = gather_field_sums(sums, codec.shift), signs = (U8)(gather_signs(bits) < 0) & sign_mask;
        store(codes[row] + column, in_order(magnitudes | (signs & ~(U8)(magnitudes == signless_code))));
      }
    }
    return !kKeepsNan || !any_greater(largest, splat(kInfinityBits));
  }

  // Encodes one row in any mode and format. `noise` is null unless the mode is stochastic.
  __attribute__((noinline)) void encode_any(const float* values, const uint16_t* noise, int row, Lookahead ahead,
                                            uint8_t* codes) const {
    const Encoder self = *this;
    const Increments increments = self.increments();
    for (int64_t column = 0; column < self.grid_.width; column += 4 * kLanes) {
      ahead.fetch<4 * kLanes>(row, column);
      I32 code[4];
      for (int i = 0; i < 4; ++i) {
        const int64_t at = column + i * kLanes;
        code[i] = self.round(load<F32>(values + at), increments, noise ? noise + at : nullptr);
      }
      store(codes + column, narrow(code[0], code[1], code[2], code[3]));
    }
  }

  // A magnitude's position among the codes, in fixed point with kNoiseBits after the point, rounded down.
  struct Position {
    I32 fixed;
    I32 inexact;  // a mask
  };

  NF_INLINE Position position(I32 magnitude) const {
    const int dropped = codec_.shift - kNoiseBits;
    if (codec_.is_bare_exponent()) {  // code 0 is a subnormal float32, half the smallest normal one
      const I32 smallest_normal = splat(1 << kFractionBits), small = min(magnitude, smallest_normal);
      const I32 bits = magnitude < smallest_normal ? max(2 * small - smallest_normal, I32{}) : magnitude;
      return {bits >> dropped, (bits & ((1 << dropped) - 1)) != 0};
    }
    const I32 clamped = min(magnitude, splat(codec_.normal_bits(codec_.format.max_code + 1)));
    const I32 binade = max(clamped & kInfinityBits, splat(codec_.smallest_normal_bits));
    const U32 inverse =
        static_cast<uint32_t>(2 * kBias + codec_.format.mantissa_bits + kNoiseBits) << kFractionBits | U32{};
    const F32 steps = from_bits(clamped) * (F32)(inverse - (U32)binade);
    const I32 whole = __builtin_convertvector(steps, I32);
    return {whole + ((binade - codec_.smallest_normal_bits) >> dropped), __builtin_convertvector(whole, F32) != steps};
  }

  // What a mode adds to a position before the fraction is dropped.
  struct Increments {
    int32_t positive, negative;
    int32_t if_odd;
  };

  Increments increments() const {
    constexpr int32_t kHalf = 1 << (kNoiseBits - 1), kAlmostOne = (1 << kNoiseBits) - 1;
    switch (rounding_.mode) {
      case RoundingMode::nearest_even:  // a bare exponent has no even mantissa to prefer
        return codec_.is_bare_exponent() ? Increments{kHalf, kHalf, 0} : Increments{kHalf - 1, kHalf - 1, 1};
      case RoundingMode::nearest_away: return {kHalf, kHalf, 0};
      case RoundingMode::nearest_toward_zero: return {kHalf - 1, kHalf - 1, 0};
      case RoundingMode::up: return {kAlmostOne, 0, 0};
      case RoundingMode::down: return {0, kAlmostOne, 0};
      default: return {0, 0, 0};
    }
  }

  NF_INLINE I32 round(F32 v, Increments increments, const uint16_t* noise) const {
    const Format& format = codec_.format;
    const I32 magnitude = magnitude_bits(v), negative = bits_of(v) < 0;
    const auto [fixed, inexact] = position(magnitude);

    I32 code;
    if (noise) {
      code = (fixed + load_u16(noise)) >> kNoiseBits;
    } else {
      const I32 increment = negative ? splat(increments.negative) : splat(increments.positive);
      code = ((fixed | (inexact & 1)) + increment + (fixed >> kNoiseBits & increments.if_odd)) >> kNoiseBits;
      // Truncation never takes a finite value out of range.
      const I32 stays_finite = (increment == 0) & (magnitude < kInfinityBits);
      if (!saturate_) code = stays_finite ? min(code, splat(format.max_code)) : code;
    }
    code = min(code, splat(top_code_));

    I32 invalid = magnitude > kInfinityBits;
    if (format.has_sign) {
      code |= (format.has_negative_zero ? negative : negative & (code > 0)) & (codec_.magnitude_mask + 1);
    } else {
      invalid |= saturate_ ? v < 0 : v <= 0;
    }
    return invalid ? splat(format.nan_code) : code;
  }

  Codec codec_;
  Rounding rounding_;
  bool saturate_;
  int32_t top_code_;  // what overflow gives: the largest finite code, or the infinity or NaN after it
  Grid grid_;
};

}  // namespace narrowfloat::NF_TARGET
