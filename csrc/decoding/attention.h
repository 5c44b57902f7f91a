// Attention from one token to the KV cache. A task is one KV head, with all its query heads, over one split of the
// positions. The splits depend only on the number of positions, so the bits do not depend on the number of threads.
#pragma once

#include "decoding/rows.h"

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
        split_(round_up(ceil_div(end - first, kMaxSplits), kPiece)),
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
  static constexpr int kPiece = 64, kMaxSplits = 16;  // a piece is the positions of one step of the online softmax
  static constexpr int kVectors = 4, kMaxHeads = kRegisters == 16 ? 3 : 4;  // a register tile
  static constexpr int kStatistics = 16;                                    // a cache line for the two below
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
      const uint8_t *piece_keys = keys + position * row_bytes, *piece_values = values + position * row_bytes;
      if (model_.head_size == pitch_) {
        add_piece<Type>(piece_keys, piece_values, count, split, first_head, group_);
      } else {
        add_piece<Float32>(pad<Type>(piece_keys, count, work.values), pad<Type>(piece_values, count, work.transformed),
                           count, split, first_head, group_);
      }
    }
  }

  // Copies rows of the cache to rows of float32 that are whole register tiles.
  template <class Type>
  const uint8_t* pad(const uint8_t* from, int count, float* to) const {
    memset(to, 0, count * pitch_ * sizeof(float));
    for (int i = 0; i < count; ++i) {
      read_row<Type>(from + i * model_.head_size * Type::kBytes, model_.head_size,
                     [row = to + i * pitch_](int64_t at, F32 v) NF_INLINE_LAMBDA { store(row + at, v); });
    }
    return reinterpret_cast<const uint8_t*>(to);
  }

  // Adds `count` positions to the partial results of `n_heads` heads from `head` on.
  template <class Type, int kHeads = kMaxHeads>
  void add_piece(const uint8_t* keys, const uint8_t* values, int count, int64_t split, int64_t head,
                 int n_heads) const {
    for (; n_heads >= kHeads; n_heads -= kHeads, head += kHeads) {
      float weights[kHeads][kPiece], decays[kHeads], *outs[kHeads];
      score<Type>(queries_ + head * pitch_, keys, values, count, weights);
      for (int h = 0; h < kHeads; ++h) {
        outs[h] = partial(split, head + h);
        decays[h] = to_weights(weights[h], count, outs[h] + pitch_);
      }
      accumulate<Type>(weights, values, count, decays, outs);
    }
    if constexpr (kHeads > 1) {
      if (n_heads) add_piece<Type, kHeads - 1>(keys, values, count, split, head, n_heads);
    }
  }

  // It also prefetches the values, and the next piece's keys.
  template <class Type, int kHeads>
  void score(const float* queries, const uint8_t* keys, const uint8_t* values, int count,
             float (&scores)[kHeads][kPiece]) const {
    const int64_t pitch = pitch_, row_bytes = pitch * Type::kBytes;
    for (int i = 0; i < count; i += kVectors) {
      for (int64_t at = i * row_bytes; at < (i + kVectors) * row_bytes; at += 64) {
        prefetch(values, at), prefetch(keys, at + kPiece * row_bytes);
      }
      const uint8_t* rows[kVectors];
      F32 sums[kHeads][kVectors];
      NF_UNROLL for (int j = 0; j < kVectors; ++j) {
        rows[j] = keys + min(i + j, count - 1) * row_bytes;
        NF_UNROLL for (int h = 0; h < kHeads; ++h) sums[h][j] = F32{};
      }
      for (int64_t at = 0; at < pitch; at += kLanes) {
        NF_UNROLL for (int j = 0; j < kVectors; ++j) {
          const F32 key = Type::read(rows[j] + at * Type::kBytes);
          NF_UNROLL for (int h = 0; h < kHeads; ++h) sums[h][j] =
              multiply_add(key, load<F32>(queries + h * pitch + at), sums[h][j]);
        }
      }
      NF_UNROLL for (int h = 0; h < kHeads; ++h) store(scores[h] + i, sums_of_lanes(sums[h]));
    }
  }

  // Takes one step of an online softmax, and returns the factor by which the earlier weights shrink.
  static float to_weights(float (&scores)[kPiece], int count, float* statistics) {
    for (int i = count; i < kPiece; ++i) scores[i] = -__builtin_inff();
    F32 top = splat(statistics[kLargest]), total{};
    for (int i = 0; i < count; i += kLanes) top = max(load<F32>(scores + i), top);
    const float largest = max_of_lanes(top), decay = exponential(statistics[kLargest] - largest);
    for (int i = 0; i < count; i += kLanes) {
      const F32 weights = exponential(load<F32>(scores + i) - largest);
      store(scores + i, weights), total += weights;
    }
    statistics[kLargest] = largest, statistics[kTotal] = statistics[kTotal] * decay + sum_of_lanes(total);
    return decay;
  }

  template <class Type, int kHeads>
  void accumulate(const float (&weights)[kHeads][kPiece], const uint8_t* values, int count, const float* decays,
                  float* const* outs) const {
    const int64_t pitch = pitch_;
    for (int64_t at = 0; at < pitch; at += kVectors * kLanes) {
      F32 sums[kHeads][kVectors];
      NF_UNROLL for (int h = 0; h < kHeads; ++h) {
        NF_UNROLL for (int j = 0; j < kVectors; ++j) sums[h][j] = load<F32>(outs[h] + at + j * kLanes) * decays[h];
      }
      for (int i = 0; i < count; ++i) {
        NF_UNROLL for (int j = 0; j < kVectors; ++j) {
          const F32 value = Type::read(values + (i * pitch + at + j * kLanes) * Type::kBytes);
          NF_UNROLL for (int h = 0; h < kHeads; ++h) sums[h][j] = multiply_add(value, splat(weights[h][i]), sums[h][j]);
        }
      }
      NF_UNROLL for (int h = 0; h < kHeads; ++h) {
        NF_UNROLL for (int j = 0; j < kVectors; ++j) store(outs[h] + at + j * kLanes, sums[h][j]);
      }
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
