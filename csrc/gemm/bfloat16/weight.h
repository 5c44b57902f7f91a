// Splits a weight into values that are exact in bfloat16 and float32 factors, and decodes the values into tiles.
//
// Where an element times its block scale fits bfloat16's eight significant bits, that product is the value and the
// tensor scale is the factor. Otherwise the element is the value, and both scales are in the factor.
#pragma once

#include "gemm/bfloat16/codes.h"
#include "gemm/bfloat16/engines.h"

namespace narrowfloat::NF_TARGET {

constexpr int kMinFactorDepth = 64;  // with narrower blocks, applying the factors would cost more than multiplying

inline bool has_exact_scaled_values(const QuantDesc& w) {
  return w.scale.mantissa_bits == 0 || w.element.mantissa_bits + w.scale.mantissa_bits + 2 <= 8;
}

inline bool splits_into_bfloat16(const QuantDesc& w) {
  if (has_exact_scaled_values(w)) return true;
  if (w.signed_scales) return false;
  return spans_columns(w) || (w.block.columns >= kMinFactorDepth && kSliceDepth % w.block.columns == 0);
}

class SplitWeight {
 public:
  // The buffer in which `decode` may keep float32 values.
  static constexpr int kStagingPitch = kSliceDepth + 16;
  using Staging = float[kLanes * kStagingPitch];

  SplitWeight(const Operand& operand, int64_t k)
      : whole_(operand),
        has_block_factors_(!has_exact_scaled_values(*operand.desc)),
        desc_(has_block_factors_ ? with_one_scale(*operand.desc) : *operand.desc),
        operand_{&desc_, operand.elements, has_block_factors_ ? unit_scale() : operand.scales,
                 {},     operand.type,     operand.transposed},
        values_(operand_, k),
        codes_(desc_),
        decodes_codes_(has_block_factors_ ? CodeDecoder::decodes_unscaled(desc_) : CodeDecoder::decodes_scaled(desc_)) {
  }
  SplitWeight(const SplitWeight&) = delete;

  // Returns how many consecutive elements of a slice share a factor.
  int factor_depth() const {
    return has_block_factors_ && !spans_columns(*whole_.desc) ? whole_.desc->block.columns : kSliceDepth;
  }

  // In these two, an area's rows are up to kLanes columns of the result, and its columns lie within one slice of K.

  // Writes a vector of the rows' factors for each factor_depth() columns.
  void read_factors(const Area& area, F32* out) const {
    if (!has_block_factors_) return void(out[0] = splat(tensor_scale_of(whole_.tensor_scales, area.matrix)));
    const ScaleReader scales(whole_, area, kLanes);
    float* of_runs = Workspace::of_this_thread().factors[0];
    const int depth = factor_depth();
    for (int row = 0; row < kLanes; ++row) {
      if (row < area.rows && scales.differ_from_above(row)) scales.read(row, 0, of_runs);
      for (int i = 0; i * depth < area.columns; ++i) out[i][row] = of_runs[i * depth / kRun];
    }
  }

  // Writes the area's tiles, padded with zeros along K. Returns false if a value is outside the weights' range.
  bool decode(const Area& area, Staging& staging, U32* tiles) const {
    if (!decodes_codes_) return decode_rows(area, staging, tiles);
    const ByteRows elements{values_.start(area), values_.row_bytes(), area.rows, area.columns * desc_.element.bits / 8,
                            values_.end()};
    if (has_block_factors_) return codes_.decode_unscaled(elements, tiles), true;

    const Storage& storage = desc_.scales;
    const Input& scales = operand_.scales;
    const int log2_block = __builtin_ctz(desc_.block.columns);
    const int64_t first = (area.matrix * storage.rows + area.row) * storage.columns + (area.column >> log2_block);
    return codes_.decode_scaled(
        elements,
        {scales.data + first, storage.columns, area.rows, area.columns >> log2_block, scales.data + scales.n_bytes},
        tiles);
  }

 private:
  static Input unit_scale() {
    static constexpr float kOne = 1;
    return {reinterpret_cast<const uint8_t*>(&kOne), sizeof kOne};
  }

  // Returns the descriptor of the same elements under a single float32 scale.
  static QuantDesc with_one_scale(const QuantDesc& desc) {
    QuantDesc result = desc;
    result.scale = {32, kFractionBits, kBias, kInfinityBits - 1, kNanBits, true, true, true};
    result.block = desc.shape;
    result.scales = {1, 1, false, 1, {}, {}};
    return result;
  }

  // Decodes any format through float32.
  bool decode_rows(const Area& area, Staging& staging, U32* tiles) const {
    values_.read(area, staging, kStagingPitch);
    MagnitudeRange range;
    I32 all_bits{};  // truncation could turn a subnormal into a zero, which the range would let pass
    for (int at = 0; at < area.columns; at += kTileDepth, tiles += kLanes) {
      F32 pairs[kLanes];
      NF_UNROLL for (int i = 0; i < kLanes; ++i) {
        const float* row = staging + min(i, area.rows - 1) * kStagingPitch + at;
        const F32 a = load<F32>(row), b = load<F32>(row + kLanes);
        pairs[i] = (F32)make_pairs(shuffle<Unzip<0>>(a, b), shuffle<Unzip<1>>(a, b));
        range.include((U32)pairs[i]);
        all_bits |= bits_of(a) | bits_of(b);
      }
      deinterleave(pairs);
      NF_UNROLL for (int i = 0; i < kLanes; ++i) tiles[i] = (U32)pairs[i];
    }
    return range.is_within(kMaxWeightExponent) && !any_lane((all_bits & 0xFFFF) != 0);
  }

  const Operand& whole_;
  bool has_block_factors_;
  QuantDesc desc_;  // this and the next two describe the values
  Operand operand_;
  OperandView values_;
  CodeDecoder codes_;
  bool decodes_codes_;
};

}  // namespace narrowfloat::NF_TARGET
