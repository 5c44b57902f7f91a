// One decoding step of a Llama-like model. One thread runs this code, and hands the projections and the attention to
// a crew (see pool.h). Everything but the KV cache is float32.
#pragma once

#include "decoding/attention.h"
#include "decoding/head_screen.h"
#include "decoding/projections.h"

namespace narrowfloat::NF_TARGET {

class DecodingStep {
 public:
  DecodingStep(const LlamaLike& model, int n_threads)
      : model_(model), n_threads_(n_threads), width_(model.head.k), hidden_(width_), normed_(width_) {}

  void set_hidden(Values hidden) { read_values(hidden.bytes.data, hidden.type, width_, hidden_); }

  void embed(int64_t token) {
    constexpr int64_t kPiece = 1024;
    const OperandView table(model_.embedding.weight, width_);
    for (int64_t at = 0; at < width_; at += kPiece) {
      table.read({0, token, at, 1, static_cast<int>(min(kPiece, width_ - at))}, hidden_ + at, 0);
    }
  }

  void run_blocks(int64_t position) {
    for (int64_t i = 0; i < model_.n_blocks; ++i) {
      const DecoderBlock& block = model_.blocks[i];
      normalize(hidden_, width_, block.attention_norm, normed_);
      add_attention(block.attention, model_.cache.entries.data + i * 2 * model_.n_kv_heads * head_bytes(), position);
      normalize(hidden_, width_, block.mlp_norm, normed_);
      add_feed_forward(block.mlp);
    }
  }

  // `screen` may be null.
  void write_logits(const uint8_t* screen, float* logits) {
    normalize(hidden_, width_, model_.norm, normed_);
    if (screen && write_screened_logits(model_.head, screen, normed_, logits, n_threads_)) return;
    project(model_.head, normed_, logits);
  }

 private:
  // An MLP whose output, times `weight`, is added to the hidden state.
  struct Choice {
    const Mlp* mlp;
    int64_t expert;
    float weight;
  };

  int64_t head_bytes() const { return model_.cache.capacity * model_.head_size * item_bytes(model_.cache.type); }
  Projections projections(int capacity) const { return {capacity, model_.int16, n_threads_}; }

  void project(const Projection& projection, const float* x, float* out) const {
    Projections one = projections(1);
    one.add(projection, 0, x, out);
    one.run();
  }

  void add_attention(const Attention& attention, uint8_t* entries, int64_t position) {
    const Row q(attention.q.n), k(attention.k.n), v(attention.v.n), mixed(attention.q.n), out(width_);
    Projections qkv = projections(3);
    qkv.add(attention.q, 0, normed_, q), qkv.add(attention.k, 0, normed_, k), qkv.add(attention.v, 0, normed_, v);
    qkv.run();

    rotate_heads(q, model_.n_heads, attention.q_norm, position);
    rotate_heads(k, model_.n_kv_heads, attention.k_norm, position);
    store_heads(k, entries, position);
    store_heads(v, entries + model_.n_kv_heads * head_bytes(), position);

    const int64_t first = max<int64_t>(position + 1 - attention.window, 0);
    SplitAttention(model_, entries, first, position + 1).run(q, attention.scaling, mixed, n_threads_);
    project(attention.o, mixed, out);
    add_scaled(out, 1, width_, hidden_);
  }

  void rotate_heads(float* heads, int n_heads, const Norm& norm, int64_t position) const {
    const int size = model_.head_size;
    for (int i = 0; i < n_heads; ++i, heads += size) {
      if (norm.gain.bytes.data) normalize(heads, size, norm, heads);
      rotate(heads, size, model_.cache.rotations.data + position * size * sizeof(float));
    }
  }

  void store_heads(const float* heads, uint8_t* entries, int64_t position) const {
    const int64_t size = model_.head_size, offset = position * size * item_bytes(model_.cache.type);
    for (int i = 0; i < model_.n_kv_heads; ++i) {
      write_values(heads + i * size, size, model_.cache.type, entries + i * head_bytes() + offset);
    }
  }

  void add_feed_forward(const FeedForward& mlp) {
    const HeapArray<Choice> choices(mlp.top_k + 1);
    int count = mlp.top_k;
    if (mlp.top_k) route(mlp, choices);
    if (mlp.shared.down.n_experts) choices[count++] = {&mlp.shared, 0, shared_weight(mlp.shared_gate)};
    add_mlps(choices, count);
  }

  float shared_weight(const Projection& gate) const {
    if (!gate.n_experts) return 1;
    const Row logit(1);
    project(gate, normed_, logit);
    return 1 / (1 + exponential(-logit[0]));
  }

  // Chooses the experts with the largest logits. The first wins a tie.
  void route(const FeedForward& mlp, Choice* choices) const {
    const int64_t n = mlp.router.n;
    const Row logits(n);
    project(mlp.router, normed_, logits);
    float largest = logits[0], total = 0, chosen_total = 0;
    for (int64_t i = 0; i < n; ++i) largest = max(logits[i], largest);
    for (int64_t i = 0; i < n; ++i) total += exponential(logits[i] - largest);
    for (int i = 0; i < mlp.top_k; ++i) {
      int64_t best = 0;
      for (int64_t expert = 1; expert < n; ++expert) best = logits[expert] > logits[best] ? expert : best;
      choices[i] = {&mlp.experts, best, exponential(logits[best] - largest) / total};
      chosen_total += choices[i].weight;
      logits[best] = -__builtin_inff();
    }
    for (int i = 0; mlp.normalizes && i < mlp.top_k; ++i) choices[i].weight /= chosen_total;
  }

  void add_mlps(const Choice* choices, int count) {
    int64_t widest = 0;
    for (int i = 0; i < count; ++i) widest = max(widest, choices[i].mlp->down.k);
    const int64_t pitch = 2 * widest + Row::kPadding;
    const Row inner(count * pitch), outs(count * width_);

    Projections gate_up = projections(2 * count);
    for (int i = 0; i < count; ++i) {
      const Mlp& mlp = *choices[i].mlp;
      gate_up.add(mlp.gate, choices[i].expert, normed_, inner + i * pitch);
      if (mlp.up.n_experts) gate_up.add(mlp.up, choices[i].expert, normed_, inner + i * pitch + mlp.down.k);
    }
    gate_up.run();

    Projections down = projections(count);
    for (int i = 0; i < count; ++i) {
      const Projection& projection = choices[i].mlp->down;
      float* gate = inner + i * pitch;
      gate_by_silu(gate, gate + projection.k, projection.k, gate);
      memset(gate + projection.k, 0, Row::kPadding * sizeof(float));
      down.add(projection, choices[i].expert, gate, outs + i * width_);
    }
    down.run();
    for (int i = 0; i < count; ++i) add_scaled(outs + i * width_, choices[i].weight, width_, hidden_);
  }

  const LlamaLike& model_;
  int n_threads_;
  int64_t width_;
  Row hidden_, normed_;
};

// Calls run(step) on the leader of a crew.
template <class Run>
void with_decoding_step(const LlamaLike& model, int n_threads, Run run) {
  n_threads = min(n_threads ? n_threads : available_threads(), kMaxGemmThreads);
  const auto lead = [&] {
    DecodingStep step(model, n_threads);
    run(step);
  };
  run_with_crew(n_threads, [](const void* context) { (*static_cast<decltype(&lead)>(context))(); }, &lead);
}

inline void decode_token(const LlamaLike& model, int64_t token, int64_t position, const uint8_t* screen, float* logits,
                         int n_threads) {
  with_decoding_step(model, n_threads, [&](DecodingStep& step) {
    step.embed(token);
    step.run_blocks(position);
    step.write_logits(screen, logits);
  });
}

inline void apply_head(const LlamaLike& model, Values hidden, float* logits, int n_threads) {
  with_decoding_step(model, n_threads, [&](DecodingStep& step) {
    step.set_hidden(hidden);
    step.write_logits(nullptr, logits);
  });
}

}  // namespace narrowfloat::NF_TARGET
