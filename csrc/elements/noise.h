// The random bits of stochastic rounding: Philox4x32-10 (Salmon et al., SC 2011), as in backends/reference/noise.py.
#pragma once

#include "descriptors.h"
#include "simd/simd.h"

namespace narrowfloat::NF_TARGET {

constexpr int kNoiseBits = 16;
constexpr int kNoiseSlack = 256;  // how many items fill_noise may write beyond those asked for

// Writes the noise of n elements from the row-major index `first` into `buffer`, and returns where it starts.
inline const uint16_t* fill_noise(const Rounding& rounding, int64_t first, int n, uint16_t* buffer) {
  constexpr int kPerCounter = 8, kCounters = kLanesOf<U64>;
  constexpr int kChains = 3;  // a round waits for the last one's products, so several counters advance side by side
  static_assert(kPerCounter * (kCounters * kChains + 1) <= kNoiseSlack);

  U64 counter;
  for (int lane = 0; lane < kCounters; ++lane) counter[lane] = first / kPerCounter + lane;
  const int skipped = first % kPerCounter;

  for (uint16_t* out = buffer; out < buffer + skipped + n;) {
    // Each 32-bit word is the low half of a lane. The high halves hold leftovers that nothing reads.
    U64 a[kChains], b[kChains], c[kChains], d[kChains];
    for (int i = 0; i < kChains; ++i, counter += kCounters) {
      a[i] = counter, b[i] = counter >> 32, c[i] = U64{} + rounding.stream, d[i] = U64{};
    }
    uint64_t key0 = rounding.seed, key1 = rounding.seed >> 32;
    for (int round = 0; round < 10; ++round, key0 += 0x9E3779B9, key1 += 0xBB67AE85) {
      for (int i = 0; i < kChains; ++i) {
        const U64 product0 = multiply_wide(a[i], 0xD2511F53), product1 = multiply_wide(c[i], 0xCD9E8D57);
        a[i] = (product1 >> 32) ^ b[i] ^ key0, b[i] = product1;
        c[i] = (product0 >> 32) ^ d[i] ^ key1, d[i] = product0;
      }
    }
    for (int i = 0; i < kChains; ++i, out += kPerCounter * kCounters) {
      const U64 low = (a[i] & 0xFFFFFFFF) | b[i] << 32, high = (c[i] & 0xFFFFFFFF) | d[i] << 32;
      store(out, shuffle<Zip<0>>(low, high));
      store(out + kLanesOf<U16>, shuffle<Zip<1>>(low, high));
    }
  }
  return buffer + skipped;
}

}  // namespace narrowfloat::NF_TARGET
