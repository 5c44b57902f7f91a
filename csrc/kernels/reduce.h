// Reduces each cell of a band to one number: its largest magnitude, or its squared error under a scale.
#pragma once

#include "kernels/cells.h"

namespace narrowfloat::NF_TARGET {

// Selects from two vectors the lanes whose index has the bit kDistance clear (0) or set (1), with those of the second
// moved to where it is set.
template <int kDistance, int kSet>
struct Halves {
  static constexpr int source(int i, int n) { return (i & ~kDistance) + kSet * kDistance + (i & kDistance ? n : 0); }
};

// Lane i of the result combines all the lanes of part(i). That takes one step for each vector, where reducing them one
// by one would take one for each halving. Lanes half a vector apart are combined first, then a quarter, and so on.
template <class V, int kDistance = 1, class Part, class Combine>
NF_INLINE V combine_lanes(const Part& part, Combine combine, int first = 0) {
  if constexpr (kDistance == kLanesOf<V>) {
    return part(first);
  } else {
    const V a = combine_lanes<V, 2 * kDistance>(part, combine, first);
    const V b = combine_lanes<V, 2 * kDistance>(part, combine, first + kDistance);
    return combine(shuffle<Halves<kDistance, 0>>(a, b), shuffle<Halves<kDistance, 1>>(a, b));
  }
}

template <int kValue>
struct Constant {
  constexpr operator int() const { return kValue; }
};

// Fills out[cell] from part(values, rows, width, cell), a vector whose lanes remain to be combined.
template <class V, class Item, class Part, class Combine>
NF_INLINE void reduce_wide_cells(const float* values, const Area& band, const Cells& cells, Item* out, Part part,
                                 Combine combine) {
  constexpr int kStep = kLanesOf<V>;
  const auto whole_vectors = [&](int n, auto width) NF_INLINE_LAMBDA {
    for (int cell = 0; cell < n; cell += kStep) {
      const float* from = values + cell * width;
      const auto each = [&](int i) NF_INLINE_LAMBDA { return part(from + i * width, Constant<1>(), width, cell + i); };
      store(out + cell, combine_lanes<V>(each, combine));
    }
  };
  // The presets, unrolled. The band is one long row of cells, and the last vector's surplus reads stay in the
  // workspace.
  if (cells.height == 1 && cells.width == kRun) return whole_vectors(cells.count(band), Constant<kRun>());
  if (cells.height == 1 && cells.width == 2 * kRun) return whole_vectors(cells.count(band), Constant<2 * kRun>());

  V parts[kStep] = {};
  const int n = cells.count(band);
  for (int cell = 0, row = 0, column = 0; cell < n; ++cell) {
    parts[cell % kStep] =
        part(values + row * cells.pitch + column, min(cells.height, band.rows - row), cells.width, cell);
    if ((column += cells.width) == cells.pitch) column = 0, row += cells.height;
    if (cell % kStep == kStep - 1 || cell == n - 1) {
      store(out + cell / kStep * kStep, combine_lanes<V>([&](int i) NF_INLINE_LAMBDA { return parts[i]; }, combine));
    }
  }
}

// Finds the largest key(vector) of each cell. Keys are not negative.
template <class Key>
NF_INLINE void largest_keys(const float* values, const Area& band, const Cells& cells, int32_t* out, Key key) {
  const int64_t pitch = cells.pitch;
  if (cells.width == 1) {
    for (int top = 0; top < band.rows; top += cells.height, out += pitch) {
      const int bottom = min(top + cells.height, band.rows);
      for (int column = 0; column < pitch; column += 4 * kLanes) {
        I32 largest[4] = {};
        for (int row = top; row < bottom; ++row) {
          for (int i = 0; i < 4; ++i) {
            largest[i] = max(largest[i], key(load<F32>(values + row * pitch + column + i * kLanes)));
          }
        }
        for (int i = 0; i < 4; ++i) store(out + column + i * kLanes, largest[i]);
      }
    }
    return;
  }
  const auto part = [=](const float* from, auto rows, auto width, int) NF_INLINE_LAMBDA {
    I32 largest = key(load<F32>(from));
    for (int row = 0; row < rows; ++row, from += pitch) {
      for (int column = 0; column < width; column += kRun) {
        I32 of_run = key(load<F32>(from + column));
        for (int i = kLanes; i < kRun; i += kLanes) of_run = max(of_run, key(load<F32>(from + column + i)));
        largest = max(largest, of_run);
      }
    }
    return largest;
  };
  reduce_wide_cells<I32>(values, band, cells, out, part, [](I32 a, I32 b) NF_INLINE_LAMBDA { return max(a, b); });
}

// Finds the bits of each cell's largest magnitude, which is infinity or NaN if the cell holds one.
inline void find_amax(const float* values, const Area& band, const Cells& cells, int32_t* amax) {
  largest_keys(values, band, cells, amax, [](F32 v) NF_INLINE_LAMBDA { return magnitude_bits(v); });
}

// Does the same among the positive (side 0) or negative (1) values. What is not finite counts on both sides.
inline void find_signed_amax(const float* values, const Area& band, const Cells& cells, int side, int32_t* amax) {
  largest_keys(values, band, cells, amax, [flip = side ? kSignBit : 0](F32 v) NF_INLINE_LAMBDA {
    return magnitude_bits(v) >= kInfinityBits ? magnitude_bits(v) : max(bits_of(v) ^ flip, I32{});
  });
}

// Finds each cell's squared error when it is quantized under its multiplier, which is positive or zero. The differences
// are float32 and their sum float64, in an order that does not depend on the width of a vector.
inline void find_errors(const float* values, const Area& band, const Cells& cells, const Codec& element,
                        const float* multipliers, double* errors) {
  struct Squares {
    F64 low, high;
  };
  const auto squares = [codec = element, limit = from_bits(splat(element.max_bits()))](
                           F32 v, F32 multiplier) NF_INLINE_LAMBDA {
    // Under a multiplier of zero every element decodes to zero, so it does not matter what the quotient is.
    const F32 x = magnitude(v), quotient = min(x / multiplier, limit), magic = codec.rounding_magic(quotient);
    const F32 difference = x - (quotient + magic - magic) * multiplier;
    const F64 low = to_doubles(half_of<0>(difference)), high = to_doubles(half_of<1>(difference));
    return Squares{low * low, high * high};
  };

  const int64_t pitch = cells.pitch;
  if (cells.width == 1) {
    for (int top = 0; top < band.rows; top += cells.height, multipliers += pitch, errors += pitch) {
      for (int column = 0; column < pitch; column += kLanes) {
        Squares sum{};
        for (int row = top; row < min(top + cells.height, band.rows); ++row) {
          const Squares next = squares(load<F32>(values + row * pitch + column), load<F32>(multipliers + column));
          sum.low += next.low, sum.high += next.high;
        }
        store(errors + column, sum);
      }
    }
    return;
  }
  // There is a sum for each column of a run. They are then halved, here down to a vector and by combine_lanes to one.
  const auto part = [=](const float* from, auto rows, auto width, int cell) NF_INLINE_LAMBDA {
    constexpr int kSums = kRun / kLanesOf<F64>;
    const F32 multiplier = splat(multipliers[cell]);
    F64 sums[kSums];
    for (F64& sum : sums) sum = -F64{};  // unlike +0, the compiler knows that adding to it is needless
    for (int row = 0; row < rows; ++row, from += pitch) {
      for (int column = 0; column < width; column += kRun) {
        for (int i = 0; i < kSums; i += 2) {
          const Squares next = squares(load<F32>(from + column + i * kLanesOf<F64>), multiplier);
          sums[i] += next.low, sums[i + 1] += next.high;
        }
      }
    }
    for (int half = kSums / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
    }
    return sums[0];
  };
  reduce_wide_cells<F64>(values, band, cells, errors, part, [](F64 a, F64 b) NF_INLINE_LAMBDA { return a + b; });
}

}  // namespace narrowfloat::NF_TARGET
