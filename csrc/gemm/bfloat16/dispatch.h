// The GEMM of the targets that have bfloat16 instructions. What they cannot multiply exactly goes to the float32 GEMM.
#pragma once

#include "gemm/bfloat16/panels.h"
#include "gemm/dispatch.h"

namespace narrowfloat::NF_TARGET {

// Returns whether a group with this many rows of bfloat16 activations goes to the engine.
template <class Engine>
bool uses_engine(const QuantDesc& w, bool transposed, int64_t rows, bool int8) {
  static_assert(Engine::kMinRows <= kBlockRows,
                "the float32 kernels' scratch memory must hold the groups left to them");
  const bool rounds_to_int8 = int8 && rows <= kMaxInt8Rows && reader_for(w) == ReaderKind::nibbles;
  return rows >= Engine::kMinRows && !transposed && !rounds_to_int8 && splits_into_bfloat16(w) &&
         Engine::is_permitted();
}

template <class Engine>
const char* bfloat16_kernel_name(const QuantDesc& w, bool transposed, int64_t rows, bool int8, bool bfloat16_x) {
  if (bfloat16_x && uses_engine<Engine>(w, transposed, rows, int8)) return Engine::kName;
  return kernel_name(w, transposed, rows, int8, bfloat16_x);
}

template <class Engine>
void bfloat16_matmul(const Gemm& gemm, uint8_t* out, int n_threads) {
  const auto takes = [&](int64_t rows) {
    return uses_engine<Engine>(*gemm.w.desc, gemm.w.transposed, rows, gemm.int8);
  };
  const bool bfloat16_x = !gemm.x.desc && !gemm.x.transposed && gemm.x.type == ValueType::bfloat16;
  if (!bfloat16_x || gemm.k == 0 || !takes(gemm.m)) return matmul(gemm, out, n_threads);

  const SplitWeight w(gemm.w, gemm.k);
  const int column_unit = gemm.offsets.data ? kColumnUnit : kStep;  // only groups can be left to the other kernels
  bool is_out_of_range = false;
  for_each_block(gemm, {kBfloat16BlockRows, kBfloat16BlockColumns / column_unit * column_unit, column_unit, 1}, out,
                 n_threads, [&](const OutputBlock& block, int64_t group_rows) {
                   if (__atomic_load_n(&is_out_of_range, __ATOMIC_RELAXED)) return;
                   if (!takes(group_rows)) return multiply_block(block, group_rows);
                   if (!multiply_by_bfloat16_panels<Engine>(block, w)) {
                     __atomic_store_n(&is_out_of_range, true, __ATOMIC_RELAXED);
                   }
                 });
  // Repeating only the blocks concerned would make the bits depend on their widths, and so on the number of threads.
  if (is_out_of_range) matmul(gemm, out, n_threads);
}

template <class Engine>
constexpr Target with_bfloat16_gemm(Target target, const char* name) {
  target.name = name;
  target.matmul = bfloat16_matmul<Engine>;
  target.kernel_name = bfloat16_kernel_name<Engine>;
  return target;
}

}  // namespace narrowfloat::NF_TARGET
