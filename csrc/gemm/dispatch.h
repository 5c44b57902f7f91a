// Chooses a kernel for each group of a GEMM, and shares the blocks of all groups among the threads.
//
// The order of an element's sum depends on its kernel and on the height of its block. Only a block's width depends on
// the number of threads, so the bits do not.
#pragma once

#include "gemm/float_step.h"
#include "gemm/int8_step.h"
#include "gemm/panels.h"
#include "gemm/scaled_dots.h"

namespace narrowfloat::NF_TARGET {

constexpr int kMaxDotRows = kLanes * 3 / 4;  // with more, a panel's vectors across the rows are full enough to win
constexpr int kMaxInt8Rows = 32;
constexpr double kThreadWork = 4e6;  // multiply-adds; less is not worth waking a thread for
constexpr double kTeamWork = 2e5;    // the same for a thread that is awake
constexpr int kDecodeWork = 3;       // what decoding a weight costs, in multiply-adds
constexpr int kMaxGemmThreads = 96;
static_assert(kMaxGemmThreads * (sizeof(GemmScratch) + (340 << 10)) < 128e6,
              "the scratch memory and workspaces of all threads must stay under 128 MB");

struct GemmKernel {
  const char* name;
  void (*matmul)(const OutputBlock&);
};

// Chooses the kernel for a group with this many rows of x.
inline GemmKernel choose_kernel(const QuantDesc& w, bool transposed, int64_t rows, [[maybe_unused]] bool int8) {
  if (transposed) return {"float32 panels, summing rows", multiply_by_transposed_panels};
  const ReaderKind reader = reader_for(w);
#if NF_HAS_BYTE_DOTS
  if (reader == ReaderKind::nibbles && int8 && rows <= kMaxInt8Rows) {
    return {"int8 dot products", multiply_by_dots<add_run_dots<Int8Step>>};
  }
  if (reader == ReaderKind::nibbles && rows <= kMaxDotRows) {
    return {"float32 dot products, scaling each run", multiply_by_dots<add_run_dots<FloatStep>>};
  }
#endif
#if NF_HAS_FLOAT16
  if ((reader == ReaderKind::bytes || reader == ReaderKind::sextets) && rows == 1 && has_scaled_steps(w)) {
    return {"float32 dot products, scaling each step", reader == ReaderKind::bytes
                                                           ? multiply_by_dots<add_step_dots<ByteReader>>
                                                           : multiply_by_dots<add_step_dots<SextetReader>>};
  }
#endif
  if (rows > kMaxDotRows) return {"float32 panels", multiply_by_panels};
  return {reader == ReaderKind::none ? "float32 dot products, decoding in the cache" : "float32 dot products",
          multiply_by_dots<add_exact_dots>};
}

inline const char* kernel_name(const QuantDesc& w, bool transposed, int64_t rows, bool int8, bool /*bfloat16_x*/) {
  return choose_kernel(w, transposed, rows, int8).name;
}

// Each `block_rows` rows of a group have a slot. Leaving a few slots empty lets them be numbered without a table.
class Groups {
 public:
  Groups(const Gemm& gemm, int block_rows) : count(gemm.w.desc->shape.batch), gemm_(gemm), block_rows_(block_rows) {}

  int64_t start(int64_t g) const {
    return gemm_.offsets.data ? load<int64_t>(gemm_.offsets.data + 8 * g) : g * gemm_.m;
  }
  int64_t rows(int64_t g) const { return start(g + 1) - start(g); }
  int64_t first_slot(int64_t g) const { return (start(g) - start(0)) / block_rows_ + g; }

  int64_t of_slot(int64_t slot) const {
    int64_t low = 0;
    for (int64_t high = count; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (first_slot(middle) <= slot ? low : high) = middle;
    }
    return low;
  }

  const int64_t count;

 private:
  const Gemm& gemm_;
  int block_rows_;
};

struct Blocking {
  int rows, columns;  // the most that a block has
  int column_unit;
  int blocks_per_thread;
};

// Calls multiply(block, the rows of its group) for each block of the result, and clears the rows that are in no group.
template <class Multiply>
void for_each_block(const Gemm& gemm, Blocking blocking, uint8_t* out, int n_threads, Multiply multiply) {
  const Groups groups(gemm, blocking.rows);
  const int64_t first = groups.start(0), end = groups.start(groups.count);
  const int64_t row_bytes = gemm.n * item_bytes(gemm.type);
  memset(out, 0, first * row_bytes);
  memset(out + end * row_bytes, 0, (gemm.m - end) * row_bytes);
  if (first == end) return;

  int64_t n_down = 0;
  for (int64_t g = 0; g < groups.count; ++g) n_down += ceil_div(groups.rows(g), blocking.rows);
  const double work = static_cast<double>(end - first + kDecodeWork * n_down) * gemm.n * gemm.k;
  const int worthwhile = clamp<double>(work / (has_borrowed_team() ? kTeamWork : kThreadWork), 1, kMaxGemmThreads);
  n_threads = worthwhile == 1 ? 1 : min(worthwhile, n_threads ? n_threads : available_threads());

  // Wide blocks decode x less often, and a few for each thread let them all finish together.
  int64_t wanted = max(ceil_div(gemm.n, blocking.columns),
                       n_threads == 1 ? 1 : ceil_div(blocking.blocks_per_thread * n_threads, n_down));
  if (n_down == 1) wanted = round_up(wanted, n_threads);
  const int64_t width = round_up(ceil_div(gemm.n, wanted), blocking.column_unit), n_across = ceil_div(gemm.n, width);

  const OperandView x(gemm.x, gemm.k), w(gemm.w, gemm.k);
  parallel_for(groups.first_slot(groups.count) * n_across, n_threads, [&](int64_t task) {
    const int64_t slot = task / n_across, n = task % n_across * width, g = groups.of_slot(slot);
    const int64_t m = groups.start(g) + (slot - groups.first_slot(g)) * blocking.rows;
    const int rows = min<int64_t>(blocking.rows, groups.start(g + 1) - m), columns = min(width, gemm.n - n);
    if (rows <= 0) return;
    multiply(OutputBlock{gemm, x, w, g, m, n, rows, columns, out, GemmScratch::of_this_thread()}, groups.rows(g));
  });
}

inline void multiply_block(const OutputBlock& block, int64_t group_rows) {
  choose_kernel(*block.gemm.w.desc, block.w.transposed(), group_rows, block.gemm.int8).matmul(block);
}

inline void matmul(const Gemm& gemm, uint8_t* out, int n_threads) {
  // Each block of panels transposes its rows of x again, so those blocks are fewer, and are cut more evenly instead.
  constexpr Blocking kOfPanels{kBlockRows, kBlockColumns, kColumnUnit / 2, 2},
      kOfAny{kBlockRows, kBlockColumns, kColumnUnit, 4};
  const bool only_panels =
      !gemm.offsets.data &&
      choose_kernel(*gemm.w.desc, gemm.w.transposed, gemm.m, gemm.int8).matmul == multiply_by_panels;
  for_each_block(gemm, only_panels ? kOfPanels : kOfAny, out, n_threads, multiply_block);
}

}  // namespace narrowfloat::NF_TARGET
