// The instruction sets that the kernels are built for. Each target includes this file: see descriptors.h for what it
// may hold.
#pragma once

#include "decoding/llama_like.h"
#include "descriptors.h"

namespace narrowfloat {

// One build of the kernels. They trust their arguments and the floating-point environment: ops.h checks the first and
// sets the second.
struct Target {
  const char* name;
  void (*encode)(Values x, const CodeMatrix& matrix, Rounding rounding, bool saturate, uint8_t* out, int n_threads);
  void (*decode)(const uint8_t* data, const CodeMatrix& matrix, ValueType type, uint8_t* out, int n_threads);
  void (*repack)(const uint8_t* data, int64_t rows, int64_t columns, int bits, bool pack, uint8_t* out, int n_threads);
  void (*tensor_scales)(Values x, const QuantDesc* descs, int n_descs, uint8_t* out, int n_threads);
  void (*quantize)(Values x, const QuantTask* tasks, int n_tasks, int n_threads);
  void (*dequantize)(const QuantDesc& desc, const uint8_t* elements, const uint8_t* scales, Input tensor_scales,
                     ValueType type, uint8_t* out, int n_threads);
  void (*gptq_panel)(const GptqPanel& panel, int n_threads);
  void (*matmul)(const Gemm& gemm, uint8_t* out, int n_threads);
  // Names the GEMM kernel for a group of that many rows.
  const char* (*kernel_name)(const QuantDesc& w, bool transposed, int64_t rows, bool int8, bool bfloat16_x);
  void (*decode_token)(const LlamaLike& model, int64_t token, int64_t position, const uint8_t* screen, float* logits,
                       int n_threads);
  void (*build_head_screen)(const Projection& head, uint8_t* screen, int n_threads);
  void (*apply_head)(const LlamaLike& model, Values hidden, float* logits, int n_threads);
};

// Returns the targets that this processor can run, best last, and then null.
const Target* const* supported_targets();

// Asks the operating system, once, to let this process use AMX's tile registers, and returns whether it may. That
// enlarges the process's signal frames, so it waits for the first GEMM that needs them.
bool request_tile_registers();

}  // namespace narrowfloat
