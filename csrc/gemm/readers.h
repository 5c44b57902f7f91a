// Decodes the common weight formats in registers. A step is kStep consecutive elements of a row, and a reader converts
// its kBytes to scaled values.
#pragma once

#include "kernels/scales.h"
#include "kernels/storage.h"

namespace narrowfloat::NF_TARGET {

constexpr int kStep = 2 * kRun, kStepVectors = kStep / kLanes;

// Reads packed FP4.
class NibbleReader {
 public:
  static constexpr int kBytes = kStep / 2;

  NF_INLINE void read(const uint8_t* from, const float* factors, F32* out) const {
    look_up_nibbles(kValues, from, factors, out);
  }

  static bool reads(const Format& format) { return format.bits == 4 && format.mantissa_bits == 1 && format.bias == 1; }

  static constexpr float kValues[16] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
};

#if NF_HAS_FLOAT16
// With its fields moved into a float16's, a code is its value divided by a power of two, the unit, even if it is
// subnormal. Reader::halves(from, i) gives those float16 from vector i of a step on.
template <class Reader>
class ReaderByFloat16 {
 public:
  // The unit cannot be folded into a factor, which may be 2^127.
  NF_INLINE void read(const uint8_t* from, const float* factors, F32* out) const {
    read_units<kStepVectors>(from, out);
    NF_UNROLL for (int i = 0; i < kStepVectors; ++i) out[i] = out[i] * unit_ * factors[i * kLanes / kRun];
  }

  // Reads the values without their scales, divided by the unit.
  template <int kVectors>
  NF_INLINE void read_units(const uint8_t* from, F32* out) const {
    NF_UNROLL for (int i = 0; i < kVectors; i += 2) {
      const U16 halves = static_cast<const Reader*>(this)->halves(from, i);
      out[i] = widen_float16<0>(halves), out[i + 1] = widen_float16<1>(halves);
    }
  }

  float unit() const { return unit_; }

 protected:
  explicit ReaderByFloat16(const Format& format)
      : fields_(0x8000 | Codec(format).magnitude_mask << (10 - format.mantissa_bits)),
        unit_(bit_cast<float>((kBias + 15 - format.bias) << kFractionBits)) {}

  uint16_t fields_;
  float unit_;
};

// Reads packed FP6, which has no NaN.
class SextetReader : public ReaderByFloat16<SextetReader> {
 public:
  static constexpr int kBytes = kStep * 6 / 8;

  explicit SextetReader(const Format& format) : ReaderByFloat16(format), down_(format.mantissa_bits) {}

  // Each lane takes the two bytes that hold its code, and a multiply moves the code to the top.
  NF_INLINE U16 halves(const uint8_t* from, int i) const {
    const int first = i * kLanes, last = first + kLanesOf<U16> - 1;
    U16 pairs{}, up{};
    NF_UNROLL for (int code = first; code <= last; ++code) {
      const int byte = code * 6 / 8 - window(code);
      pairs[code - first] = byte | (byte + 1) % 16 << 8;
      up[code - first] = 1 << (10 - code * 6 % 8);
    }
    const U16 codes = (U16)look_up_bytes(load_tables(from + window(first), from + window(last)), (U8)pairs) * up;
    return (U16)((I16)codes >> down_) & fields_;
  }

  static bool reads(const Format& format) { return format.bits == 6; }

 private:
  // Returns the offset of the 16 bytes of the step that hold this code.
  static constexpr int window(int code) { return code < kStep / 2 ? 0 : kBytes - 16; }

  int down_;  // the exponent bits that a float16 has and the code lacks
};

// Reads FP8 with no infinity and three mantissa bits, or e5m2.
class ByteReader : public ReaderByFloat16<ByteReader> {
 public:
  static constexpr int kBytes = kStep;

  explicit ByteReader(const Format& format)
      : ReaderByFloat16(format),
        up_(1 << (10 - format.mantissa_bits)),
        nan_mask_(format.has_negative_zero ? 0x7F : 0xFF),
        nan_(format.has_infinity ? 0x100 : format.nan_code) {}  // e5m2 is half a float16, and needs no help

  NF_INLINE U16 halves(const uint8_t* from, int i) const {
    const U16 codes = load_i8_as_u16(from + i * kLanes);
    return (codes & nan_mask_) == nan_ ? ~U16{} : codes * up_ & fields_;
  }

  static bool reads(const Format& format) {
    return format.bits == 8 && format.has_sign && format.mantissa_bits == (format.has_infinity ? 2 : 3);
  }

 private:
  uint16_t up_, nan_mask_, nan_;
};
#endif

// Reads values that are already float32.
struct FloatReader {
  static constexpr int kBytes = kStep * sizeof(float);

  NF_INLINE void read(const uint8_t* from, const float*, F32* out) const {
    for (int i = 0; i < kStepVectors; ++i) out[i] = load<F32>(from + i * kVectorBytes);
  }
};

// Returns whether each kRun elements of a row share a scale. A row then has a factor for each run, and otherwise for
// each element.
inline bool has_runs(const QuantDesc& desc) { return desc.block.columns % kRun == 0 || spans_columns(desc); }

enum class ReaderKind { none, nibbles, sextets, bytes };

inline ReaderKind reader_for(const QuantDesc& desc) {
  if (!has_runs(desc) || desc.signed_scales || is_tiled(desc.elements)) return ReaderKind::none;
  if (desc.packed && NibbleReader::reads(desc.element)) return ReaderKind::nibbles;
#if NF_HAS_FLOAT16
  if (desc.packed && SextetReader::reads(desc.element)) return ReaderKind::sextets;
  if (ByteReader::reads(desc.element)) return ReaderKind::bytes;
#endif
  return ReaderKind::none;
}

// Calls visit(reader), if there is one.
template <class Visit>
NF_INLINE void with_reader(ReaderKind kind, [[maybe_unused]] const Format& element, Visit visit) {
  if (kind == ReaderKind::nibbles) visit(NibbleReader());
#if NF_HAS_FLOAT16
  if (kind == ReaderKind::sextets) visit(SextetReader(element));
  if (kind == ReaderKind::bytes) visit(ByteReader(element));
#endif
}

}  // namespace narrowfloat::NF_TARGET
