// The entry points. Each checks its buffers against its description, and then runs a target's kernel in the default
// floating-point environment. A mismatch throws std::invalid_argument before any memory is touched.
#pragma once

#include "descriptors.h"
#include "targets.h"

namespace narrowfloat {

struct Machine {
  const Target* target;
  int n_threads;  // zero for as many as are available
};

inline int64_t item_bytes(ValueType type) {
  return type == ValueType::float64 ? 8 : type == ValueType::float32 ? 4 : 2;
}

void encode(Machine machine, Values x, const CodeMatrix& matrix, Rounding rounding, bool saturate, Output out);
void decode(Machine machine, Input data, const CodeMatrix& matrix, ValueType type, Output out);

// Packs rows of one code per byte if `pack`, and otherwise unpacks them.
void repack(Machine machine, Input data, int64_t rows, int64_t columns, int bits, bool pack, Output out);

// Writes one float32 tensor scale for each descriptor.
void tensor_scales(Machine machine, Values x, const QuantDesc* descs, int n_descs, Output out);

void quantize(Machine machine, Values x, const QuantTask* tasks, int n_tasks);
void dequantize(Machine machine, const QuantDesc& desc, Input elements, Input scales, Input tensor_scales,
                ValueType type, Output out);

void gptq_panel(Machine machine, const GptqPanel& panel);

void matmul(Machine machine, const Gemm& gemm, Output out);

// Checks a model once, for any number of calls of the functions below.
void check_model(const LlamaLike& model);

// Runs a token through the model, stores its keys and values at `position`, and writes float32 logits. With a screen,
// those that cannot be the largest may be minus infinity.
void decode_token(Machine machine, const LlamaLike& model, int64_t token, int64_t position, Input screen,
                  Output logits);

// Writes the screen (see decoding/head_screen.h) of a head of ordinary floats that has no bias.
void build_head_screen(Machine machine, const LlamaLike& model, Output screen);

// Applies only the final norm and the head.
void apply_head(Machine machine, const LlamaLike& model, Values hidden, Output logits);

}  // namespace narrowfloat
