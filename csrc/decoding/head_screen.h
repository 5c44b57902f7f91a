// Finds the largest logit of a head of ordinary floats while reading little more than a byte for each weight.
//
// The screen is the head rounded to 8 bits: a float32 scale for each row, and then the rows' codes, offset by 128.
// It gives each logit to within a known bound. Only the rows that could reach the largest are then multiplied by the
// head itself, so the argmax and the maximum are those of the whole head, bit for bit.
#pragma once

#include "decoding/gemv.h"

namespace narrowfloat::NF_TARGET {

constexpr int kScreenOffset = 128, kScreenTaskRows = 64;
constexpr float kScreenRange = 0x1p60f;  // within it and its inverse, no product or sum overflows

struct ScreenCode {
  static constexpr int kBytes = 1;
  static NF_INLINE F32 read(const uint8_t* from) { return __builtin_convertvector(load_u8(from), F32); }
};

// Calls visit(first, count) for each few rows, on any thread.
template <class Visit>
void for_each_screen_task(int64_t n_rows, int n_threads, Visit visit) {
  parallel_for(ceil_div(n_rows, kScreenTaskRows), n_threads, [&](int64_t task) {
    visit(task * kScreenTaskRows, min<int64_t>(kScreenTaskRows, n_rows - task * kScreenTaskRows));
  });
}

// Returns the row's scale. That of a row which is too large or not finite is NaN, so the row is never ruled out.
inline float encode_screen_row(const float* row, int64_t k, uint8_t* codes) {
  I32 largest = bits_of(splat(1 / kScreenRange));
  for (int64_t at = 0; at < k; at += kLanes) largest = max(largest, magnitude_bits(load<F32>(row + at)));
  if (any_greater(largest, bits_of(splat(kScreenRange)))) return __builtin_nanf("");

  const float scale = max_of_lanes(from_bits(largest)) / 127, inverse = 1 / scale;
  const F32 magic = splat(0x1.8p23f);  // whose last place is 1
  for (int64_t at = 0; at < k; at += kVectorBytes) {
    const auto code = [&](int i) NF_INLINE_LAMBDA {
      return bits_of(load<F32>(row + at + i * kLanes) * inverse + magic) - (bits_of(magic) - kScreenOffset);
    };
    const U8 bytes = narrow(code(0), code(1), code(2), code(3));
    at + kVectorBytes <= k ? store(codes + at, bytes) : void(memcpy(codes + at, &bytes, k - at));
  }
  return scale;
}

inline void build_head_screen(const Projection& head, uint8_t* screen, int n_threads) {
  const int64_t k = head.k, row_bytes = k * item_bytes(head.weight.type);
  for_each_screen_task(head.n, n_threads, [&](int64_t first, int64_t count) {
    const Row values(k);
    for (int64_t row = first; row < first + count; ++row) {
      const uint8_t* from = head.weight.elements.data + row * row_bytes;
      for (int64_t at = 0; at < row_bytes; at += 64) prefetch(from + at, 2 * row_bytes);
      read_values(from, head.weight.type, k, values);
      store(screen + 4 * row, encode_screen_row(values, k, screen + 4 * head.n + row * k));
    }
  });
}

// Writes the logits that might be the largest, and minus infinity for the rest. `x` is followed by zeros. Returns
// false, having written nothing, if it is too large or not finite.
inline bool write_screened_logits(const Projection& head, const uint8_t* screen, const float* x, float* logits,
                                  int n_threads) {
  const int64_t n = head.n, k = head.k;
  F32 sums{}, magnitudes{};
  for (int64_t at = 0; at < k; at += kLanes) sums += load<F32>(x + at), magnitudes += magnitude(load<F32>(x + at));
  const float offset = sum_of_lanes(sums) * kScreenOffset, norm = sum_of_lanes(magnitudes);
  if (!(norm < kScreenRange)) return false;

  // In units of the row's scale times the L1 norm of x, rounding the weights costs at most 1/2. Three float32 sums err
  // by (k + 8) 2^-24 times their largest factors: 255 for the codes, 128 for their offset and 127 for the head itself.
  // The rest of the slack covers the single roundings, and kUnderflow the products that are subnormal.
  constexpr float kUnderflow = 0x1p-100f;
  const float slack = (k + 8) * 0x1p-24f, margin = (norm + kUnderflow) * (0.501f + 1024 * slack) * (1 + 2 * slack);

  const auto exact = [&](int64_t row) {
    float logit = 0;
    with_type(head.weight.type, [&](auto tag) {
      plain_gemv<decltype(tag)>(head.weight.elements.data + row * k * tag.kBytes, 1, k, x, &logit);
    });
    return logit;
  };

  // Each logit first becomes an upper bound on itself.
  const int64_t n_tasks = ceil_div(n, kScreenTaskRows);
  const HeapArray<int64_t> likeliest(n_tasks);
  const HeapArray<float> highest(n_tasks);
  for_each_screen_task(n, n_threads, [&](int64_t first, int64_t count) {
    plain_gemv<ScreenCode>(screen + 4 * n + first * k, count, k, x, logits + first);
    int64_t best = first;
    float top = -__builtin_inff();
    for (int64_t row = first; row < first + count; ++row) {
      const float scale = load<float>(screen + 4 * row), estimate = (logits[row] - offset) * scale;
      logits[row] = estimate + (margin * scale + kUnderflow);
      if (estimate > top) top = estimate, best = row;
    }
    likeliest[first / kScreenTaskRows] = best, highest[first / kScreenTaskRows] = top;
  });

  int64_t best_task = 0;
  for (int64_t task = 1; task < n_tasks; ++task) best_task = highest[task] > highest[best_task] ? task : best_task;
  const float reached = exact(likeliest[best_task]);
  for_each_screen_task(n, n_threads, [&](int64_t first, int64_t count) {
    for (int64_t row = first; row < first + count; ++row) {
      logits[row] = logits[row] < reached ? -__builtin_inff() : exact(row);
    }
  });
  return true;
}

}  // namespace narrowfloat::NF_TARGET
