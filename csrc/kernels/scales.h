// Computes scales from the blocks' largest magnitudes, a vector of blocks at a time. See formats.rules.ScaleRule.
#pragma once

#include "elements/codec.h"

namespace narrowfloat::NF_TARGET {

// Returns the tensor scale of one matrix, or 1.
inline float tensor_scale_of(Input tensor_scales, int64_t matrix) {
  if (!tensor_scales.data) return 1;
  return load<float>(tensor_scales.data + (tensor_scales.n_bytes > 4 ? 4 * matrix : 0));
}

// Its arrays have an entry for each of n blocks, and room for a whole last vector. `t` is the tensor scale.
class Scaler {
 public:
  explicit Scaler(const QuantDesc& desc)
      : rule_(desc.rule),
        scale_(desc.scale),
        element_emax_((desc.element.max_code >> desc.element.mantissa_bits) - desc.element.bias) {}

  int n_candidates() const { return rule_.n_candidates; }

  // Writes the codes of one of the rule's candidates, or of NaN where `amax` is not finite.
  void choose(const int32_t* amax, int n, float t, int candidate, int32_t* codes) const {
    const Codec scale = scale_;
    const int step = rule_.steps[candidate];
    const auto fill = [&](auto code_of) NF_INLINE_LAMBDA {
      for (int i = 0; i < n; i += kLanes) {
        const I32 bits = load<I32>(amax + i), finite = bits < kInfinityBits;
        store(codes + i, finite ? code_of(bits & finite) : splat(scale.format.nan_code));
      }
    };

    if (rule_.carry >= 0) {
      const I32 lowest = splat(exponent_field(rule_.lowest)), highest = splat(exponent_field(rule_.highest));
      return fill([&, carry = rule_.carry, offset = step - element_emax_](I32 bits) NF_INLINE_LAMBDA {
        const I32 field = clamp(((bits + carry) >> kFractionBits) + offset, lowest, highest);
        return scale.is_bare_exponent() ? field : scale.nearest_code(from_bits(field << kFractionBits));
      });
    }
    const float target = static_cast<float>(rule_.targets[candidate]), divisor = target * t;
    const F32 lowest = splat(static_cast<float>(rule_.lowest)), highest = splat(static_cast<float>(rule_.highest));
    const bool may_overflow = !(target * (highest[0] * t) < __builtin_inff());
    fill([&](I32 bits) NF_INLINE_LAMBDA {
      I32 code = scale.nearest_code(clamp(from_bits(bits) / divisor, lowest, highest));
      if (may_overflow) code += target * (scale.value(code) * t) == __builtin_inff();  // true is -1
      return clamp(code + step, splat(1), splat(scale.format.max_code));
    });
  }

  // Writes what elements are multiplied by when they are decoded.
  void multipliers(const int32_t* codes, int n, float t, float* out) const {
    const Codec scale = scale_;
    for (int i = 0; i < n; i += kLanes) store(out + i, scale.value(load<I32>(codes + i)) * t);
  }

  // Writes what values are divided by: the same, except that infinity stands for zero so that 0 / 0 does not become
  // NaN.
  void divisors(const int32_t* codes, int n, float t, float* out) const {
    const Codec scale = scale_;
    for (int i = 0; i < n; i += kLanes) {
      const F32 multiplier = scale.value(load<I32>(codes + i)) * t;
      store(out + i, multiplier == 0 ? splat(__builtin_inff()) : multiplier);
    }
  }

  // Returns whether the scales that the rule chooses are powers of two. Multiplying by the reciprocal of one is
  // dividing by it.
  bool has_exact_reciprocals() const { return rule_.carry >= 0; }

  void reciprocals(const int32_t* codes, int n, float* out) const {
    const Codec scale = scale_;
    for (int i = 0; i < n; i += kLanes) store(out + i, 1 / scale.value(load<I32>(codes + i)));
  }

  struct Trial {
    int32_t* codes;
    float* multipliers;
    double *errors, *least_errors;
  };

  // Writes the codes of the first candidate with the least error. measure() fills trial.errors from trial.multipliers.
  template <class Measure>
  void search(const int32_t* amax, int n, float t, Trial trial, int32_t* codes, Measure measure) const {
    choose(amax, n, t, 0, codes);
    for (int i = 0; i < n; ++i) trial.least_errors[i] = __builtin_inf();
    for (int candidate = 0; candidate < n_candidates(); ++candidate) {
      choose(amax, n, t, candidate, trial.codes);
      multipliers(trial.codes, n, t, trial.multipliers);
      measure();
      keep_better(trial.codes, trial.errors, n, codes, trial.least_errors);
    }
  }

 private:
  // Returns the float32 exponent field that a power of two has, or would have if it were not subnormal.
  static int exponent_field(double power) { return static_cast<int>(bit_cast<uint64_t>(power) >> 52) - 1023 + kBias; }

  static void keep_better(const int32_t* codes, const double* errors, int n, int32_t* best, double* least_errors) {
    for (int i = 0; i < n; i += kLanes) {
      I32 better[2];
      for (int half = 0; half < 2; ++half) {
        const int at = i + half * kLanesOf<F64>;
        const F64 error = load<F64>(errors + at), least = load<F64>(least_errors + at);
        better[half] = (I32)(error < least);
        store(least_errors + at, min(error, least));
      }
      store(best + i, shuffle<Unzip<0>>(better[0], better[1]) ? load<I32>(codes + i) : load<I32>(best + i));
    }
  }

  const ScaleRule& rule_;
  Codec scale_;
  int element_emax_;
};

}  // namespace narrowfloat::NF_TARGET
