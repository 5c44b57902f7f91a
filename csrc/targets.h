// The instruction sets that the kernels are built for. Each target includes this file: see plan.h for what it may hold.
#pragma once

#include "plan.h"

namespace narrowfloat {

// One build of the kernels. They trust their arguments and the floating-point environment: ops.h sees to both.
struct Target {
  const char* name;
  void (*encode)(Values x, const CodeMatrix& matrix, Rounding rounding, bool saturate, uint8_t* out, int n_threads);
  void (*decode)(const uint8_t* data, const CodeMatrix& matrix, ValueType type, uint8_t* out, int n_threads);
  void (*repack)(const uint8_t* data, int64_t rows, int64_t columns, int bits, bool pack, uint8_t* out, int n_threads);
  void (*tensor_scales)(Values x, const Plan* plans, int n_plans, uint8_t* out, int n_threads);
  void (*quantize)(Values x, const Job* jobs, int n_jobs, int n_threads);
  void (*dequantize)(const Plan& plan, const uint8_t* elements, const uint8_t* scales, Input tensor_scales,
                     ValueType type, uint8_t* out, int n_threads);
  void (*multiply)(const Product& product, uint8_t* out, int n_threads);
  const char* (*name_path)(const Plan& w, bool sums_rows, int64_t rows, bool int8);  // for a group of that many rows
};

// The targets that this processor can run, best last, and then null.
const Target* const* supported_targets();

}  // namespace narrowfloat
