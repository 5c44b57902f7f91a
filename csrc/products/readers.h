// Decoding in registers, for the usual weights. A reader turns the kBytes of one step of a row into scaled values.
#pragma once

#include "products/factors.h"

namespace narrowfloat::NF_TARGET {

constexpr int kStep = 2 * kRun, kStepVectors = kStep / kLanes;

// Packed FP4.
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
// FP8. With its fields moved into a float16's, a code is its value times a power of two, even if it is subnormal.
class ByteReader {
 public:
  static constexpr int kBytes = kStep;

  explicit ByteReader(const Format& format)
      : up_(1 << (10 - format.mantissa_bits)),
        fields_(0x8000 | 0x7F * up_),
        nan_mask_(format.has_negative_zero ? 0x7F : 0xFF),
        nan_(format.has_infinity ? 0x100 : format.nan_code),  // e5m2 is half a float16, and needs no help
        unit_(bit_cast<float>((kBias + 15 - format.bias) << kFractionBits)) {}

  NF_INLINE void read(const uint8_t* from, const float* factors, F32* out) const {
    for (int i = 0; i < kStepVectors; i += 2) {
      const U16 codes = load_i8_as_u16(from + i * kLanes);
      const U16 halves = (codes & nan_mask_) == nan_ ? ~U16{} : codes * up_ & fields_;
      // The unit cannot be folded into the factor, which may be 2^127.
      out[i] = widen_float16<0>(halves) * unit_ * factors[i * kLanes / kRun];
      out[i + 1] = widen_float16<1>(halves) * unit_ * factors[(i + 1) * kLanes / kRun];
    }
  }

  static bool reads(const Format& format) {
    return format.bits == 8 && format.has_sign && format.mantissa_bits == (format.has_infinity ? 2 : 3);
  }

 private:
  uint16_t up_, fields_, nan_mask_, nan_;
  float unit_;
};
#endif

// What has been decoded already.
struct FloatReader {
  static constexpr int kBytes = kStep * sizeof(float);

  NF_INLINE void read(const uint8_t* from, const float*, F32* out) const {
    for (int i = 0; i < kStepVectors; ++i) out[i] = load<F32>(from + i * kVectorBytes);
  }
};

enum class ReaderKind { none, nibbles, bytes };

inline ReaderKind reader_for(const Plan& plan) {
  if (!has_runs(plan) || plan.signed_scales || is_tiled(plan.elements)) return ReaderKind::none;
  if (plan.packed && NibbleReader::reads(plan.element)) return ReaderKind::nibbles;
#if NF_HAS_FLOAT16
  if (ByteReader::reads(plan.element)) return ReaderKind::bytes;
#endif
  return ReaderKind::none;
}

// Calls visit(reader), if there is one.
template <class Visit>
NF_INLINE void with_reader(ReaderKind kind, [[maybe_unused]] const Format& element, Visit visit) {
  if (kind == ReaderKind::nibbles) visit(NibbleReader());
#if NF_HAS_FLOAT16
  if (kind == ReaderKind::bytes) visit(ByteReader(element));
#endif
}

}  // namespace narrowfloat::NF_TARGET
