// Attention from one token to the KV cache. A task is one KV head, with all its query heads, over one split of the
// positions. The splits depend only on the number of positions, so the bits do not depend on the number of threads.
#pragma once

#include "decoding/gemv.h"

namespace narrowfloat::NF_TARGET {

class SplitAttention {
 public:
  // `entries` are one block's, and the token attends to the positions from `first` to before `end`.
  SplitAttention(const LlamaLike& model, const uint8_t* entries, int64_t first, int64_t end)
      : model_(model),
        entries_(entries),
        first_(first),
        end_(end),
        group_(model.n_heads / model.n_kv_heads),
        pitch_(round_up(model.head_size, kVectors * kLanes)),
        split_(round_up(ceil_div(end - first, kMaxSplits), 2 * kPiece)),
        n_splits_(ceil_div(end - first, split_)),
        queries_(model.n_heads * pitch_),
        partials_(n_splits_ * model.n_heads * (pitch_ + kStatistics)) {}

  // `q` and `out` are [heads, head size].
  void run(const float* q, float scaling, float* out, int n_threads) const {
    const int size = model_.head_size;
    memset(queries_, 0, model_.n_heads * pitch_ * sizeof(float));
    for (int64_t head = 0; head < model_.n_heads; ++head) {
      add_scaled(q + head * size, scaling, size, queries_ + head * pitch_);
    }
    parallel_for(model_.n_kv_heads * n_splits_, n_threads, [&](int64_t task) {
      with_type(model_.cache.type, [&](auto tag) { attend<decltype(tag)>(task / n_splits_, task % n_splits_); });
    });
    for (int64_t head = 0; head < model_.n_heads; ++head) merge(head, out + head * size);
  }

 private:
  static constexpr int kPiece = 32;  // positions that are widened at a time
  static constexpr int kVectors = 4, kMaxSplits = 16;
  static constexpr int kStatistics = 16;  // a cache line for the two below
  static constexpr int kLargest = 0, kTotal = 1;
  static_assert(kPiece * kMaxHeadSize <= kMaxBand);

  // A partial result is the weighted sum of the values, and then the largest score and the total weight.
  float* partial(int64_t split, int64_t head) const {
    return partials_ + (head * n_splits_ + split) * (pitch_ + kStatistics);
  }

  template <class Type>
  void attend(int64_t kv_head, int64_t split) const {
    Workspace& work = Workspace::of_this_thread();
    const int64_t row_bytes = model_.head_size * Type::kBytes, head_bytes = model_.cache.capacity * row_bytes;
    const uint8_t *keys = entries_ + kv_head * head_bytes, *values = keys + model_.n_kv_heads * head_bytes;
    const int64_t start = first_ + split * split_, stop = min(start + split_, end_), first_head = kv_head * group_;
    for (int64_t head = first_head; head < first_head + group_; ++head) {
      memset(partial(split, head), 0, (pitch_ + kStatistics) * sizeof(float));
      partial(split, head)[pitch_ + kLargest] = -__FLT_MAX__;
    }
    for (int64_t position = start; position < stop; position += kPiece) {
      const int count = min<int64_t>(kPiece, stop - position);
      widen<Type>(keys + position * row_bytes, count, work.values);
      widen<Type>(values + position * row_bytes, count, work.transformed);
      for (int64_t head = first_head; head < first_head + group_; ++head) {
        float weights[kPiece];
        score(queries_ + head * pitch_, work.values, count, weights);
        const float decay = to_weights(weights, partial(split, head) + pitch_);
        accumulate(weights, work.transformed, count, decay, partial(split, head));
      }
    }
  }

  template <class Type>
  void widen(const uint8_t* from, int count, float* to) const {
    const int64_t size = model_.head_size, row_bytes = size * Type::kBytes, pitch = pitch_;
    for (int i = 0; i < count; ++i, from += row_bytes, to += pitch) {
      for (int at = 0; at < row_bytes; at += 64) prefetch(from + at, kPiece * row_bytes);
      if (size < pitch) memset(to, 0, pitch * sizeof(float));
      read_row<Type>(from, size, [=](int64_t at, F32 v) NF_INLINE_LAMBDA { store(to + at, v); });
    }
  }

  // Rows of `keys` beyond `count` hold anything, and their scores become minus infinity.
  void score(const float* query, const float* keys, int count, float (&scores)[kPiece]) const {
    const int64_t pitch = pitch_;
    memset(scores, 0, sizeof scores);
    for (int i = 0; i < count; i += kVectors, keys += kVectors * pitch) {
      F32 sums[kVectors] = {};
      for (int64_t at = 0; at < pitch; at += kLanes) {
        const F32 q = load<F32>(query + at);
        NF_UNROLL for (int j = 0; j < kVectors; ++j) sums[j] =
            multiply_add(load<F32>(keys + j * pitch + at), q, sums[j]);
      }
      add_lane_sums(sums, scores + i);
    }
    for (int i = count; i < kPiece; ++i) scores[i] = -__builtin_inff();
  }

  // Takes one step of an online softmax, and returns the factor by which the earlier weights shrink.
  static float to_weights(float (&scores)[kPiece], float* statistics) {
    F32 top = splat(statistics[kLargest]), total{};
    for (int i = 0; i < kPiece; i += kLanes) top = max(load<F32>(scores + i), top);
    const float largest = max_of_lanes(top), decay = exponential(statistics[kLargest] - largest);
    for (int i = 0; i < kPiece; i += kLanes) {
      const F32 weights = exponential(load<F32>(scores + i) - largest);
      store(scores + i, weights), total += weights;
    }
    statistics[kLargest] = largest, statistics[kTotal] = statistics[kTotal] * decay + sum_of_lanes(total);
    return decay;
  }

  void accumulate(const float* weights, const float* values, int count, float decay, float* out) const {
    const int64_t pitch = pitch_;
    for (int64_t at = 0; at < pitch; at += kVectors * kLanes) {
      F32 sums[kVectors];
      NF_UNROLL for (int j = 0; j < kVectors; ++j) sums[j] = load<F32>(out + at + j * kLanes) * decay;
      for (int i = 0; i < count; ++i) {
        NF_UNROLL for (int j = 0; j < kVectors; ++j) {
          sums[j] = multiply_add(load<F32>(values + i * pitch + at + j * kLanes), splat(weights[i]), sums[j]);
        }
      }
      NF_UNROLL for (int j = 0; j < kVectors; ++j) store(out + at + j * kLanes, sums[j]);
    }
  }

  void merge(int64_t head, float* out) const {
    float largest = -__FLT_MAX__, total = 0, shares[kMaxSplits];
    for (int i = 0; i < n_splits_; ++i) largest = max(partial(i, head)[pitch_ + kLargest], largest);
    for (int i = 0; i < n_splits_; ++i) {
      shares[i] = exponential(partial(i, head)[pitch_ + kLargest] - largest);
      total += shares[i] * partial(i, head)[pitch_ + kTotal];
    }
    write_floats(out, model_.head_size, [&](int64_t at) NF_INLINE_LAMBDA {
      F32 sum{};
      for (int i = 0; i < n_splits_; ++i) sum = multiply_add(load<F32>(partial(i, head) + at), splat(shares[i]), sum);
      return sum / total;
    });
  }

  const LlamaLike& model_;
  const uint8_t* entries_;
  int64_t first_, end_, group_, pitch_, split_, n_splits_;
  Row queries_, partials_;
};

}  // namespace narrowfloat::NF_TARGET
