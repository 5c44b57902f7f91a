// Computes the tensor scale from the largest finite magnitude of the whole stack.
#pragma once

#include "kernels/cells.h"

namespace narrowfloat::NF_TARGET {

// Any number of threads may add to it.
class FiniteAmax {
 public:
  template <class Type>
  void add(const uint8_t* values, int64_t n) {
    // One more in the exponent carries infinity and NaN into the sign, which puts them below everything finite.
    constexpr int32_t kLift = 1 << kFractionBits;
    I32 lifted = splat(kLift);
    read_row<Type>(values, n, [&](int64_t, F32 v) NF_INLINE_LAMBDA {
      lifted = max(lifted, (I32)((U32)magnitude_bits(v) + kLift));
    });

    int32_t largest = 0, seen = __atomic_load_n(&bits_, __ATOMIC_RELAXED);
    for (int lane = 0; lane < kLanes; ++lane) largest = max(largest, lifted[lane] - kLift);
    while (seen < largest &&
           !__atomic_compare_exchange_n(&bits_, &seen, largest, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
  }

  float value() const { return bit_cast<float>(bits_); }

 private:
  int32_t bits_ = 0;
};

inline void tensor_scales(Values x, const QuantDesc* descs, int n_descs, uint8_t* out, int n_threads) {
  const Hadamard transforms[kMaxQuantTasks] = {{descs[0], false}, {descs[n_descs - 1], false}};
  FiniteAmax amax[kMaxQuantTasks];

  if (transforms[0].present() || transforms[1].present()) {
    const Grid grid = grid_for(descs[0], descs[n_descs - 1]);
    const Source source(x, grid);
    grid.for_each_tile(n_threads, [&](const Area& tile, Workspace& work) {
      grid.for_each_band(tile, [&](const Area& band, const Area& next) {
        source.widen_and_fetch(band, next, work.values);
        for (int i = 0; i < n_descs; ++i) {
          const float* values = transforms[i].apply(work.values, band, grid.width, work.transformed);
          amax[i].add<Float32>(reinterpret_cast<const uint8_t*>(values), band.rows * grid.width);
        }
      });
    });
  } else {
    const int64_t n = x.bytes.n_bytes / item_bytes(x.type);
    parallel_for(ceil_div(n, kTaskElements), n_threads, [&](int64_t task) {
      with_type(x.type, [&](auto tag) {
        const int64_t first = task * kTaskElements;
        amax[0].add<decltype(tag)>(x.bytes.data + first * tag.kBytes, min<int64_t>(kTaskElements, n - first));
      });
    });
    amax[1] = amax[0];
  }

  for (int i = 0; i < n_descs; ++i) {
    const ScaleRule& rule = descs[i].rule;
    const float quotient = amax[i].value() / static_cast<float>(rule.tensor_divisor);
    store(out + i * sizeof(float), max(quotient, static_cast<float>(rule.lowest_tensor_scale)));
  }
}

}  // namespace narrowfloat::NF_TARGET
