// The description of a Llama-like model that the fused decoding step runs. It mirrors
// torch/decoding/fused/llama_like.py. Each target includes this file: see descriptors.h for what it may hold.
#pragma once

#include "descriptors.h"

namespace narrowfloat {

constexpr int kMaxHeadSize = 512;

// A linear layer [n, k], or one for each expert. An absent one has no experts.
struct Projection {
  Operand weight;
  Values bias;  // [n_experts, n]; may be absent
  int64_t n_experts, n, k;
  bool int8;  // whether the input may be rounded to int8
};

// An RMSNorm. An absent one has no gain.
struct Norm {
  Values gain;
  float epsilon;
};

struct Attention {
  Projection q, k, v, o;
  Norm q_norm, k_norm;
  float scaling;
  int64_t window;  // a token attends to this many tokens, itself included
};

// If `up` is absent, the second half of the rows of `gate` takes its place.
struct Mlp {
  Projection gate, up, down;
};

// The output is the sum of the chosen experts and of `shared`. A dense block has only `shared`, with no gate.
struct FeedForward {
  Mlp shared, experts;
  Projection shared_gate, router;
  int top_k;
  bool normalizes;  // whether the chosen experts' weights are divided by their sum
};

struct DecoderBlock {
  Norm attention_norm;
  Attention attention;
  Norm mlp_norm;
  FeedForward mlp;
};

struct KvCache {
  Output entries;  // [blocks, 2, kv heads, capacity, head size], with the keys before the values
  ValueType type;
  Input rotations;  // [capacity, head size] in float32: each position's cosines and then its sines
  int64_t capacity;
};

struct LlamaLike {
  Projection embedding;
  const DecoderBlock* blocks;
  int64_t n_blocks;
  Norm norm;
  Projection head;
  int n_heads, n_kv_heads, head_size;
  bool int16;  // whether the inputs of FP4 weights may be rounded to int16
  KvCache cache;
};

}  // namespace narrowfloat
