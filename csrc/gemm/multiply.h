// Chooses a path for each group of a product, and shares the blocks of all groups among the threads.
//
// The order of an element's sum depends on its path and on the height of its block. Only a block's width depends on
// the number of threads, so the bits do not.
#pragma once

#include "gemm/float_step.h"
#include "gemm/int8_step.h"
#include "gemm/panels.h"
#include "gemm/scaled_steps.h"

namespace narrowfloat::NF_TARGET {

constexpr int kMaxDotRows = kLanes * 3 / 4;  // with more, a panel's vectors across the rows are full enough to win
constexpr int kMaxInt8Rows = 32;
constexpr double kThreadWork = 4e6;  // multiply-adds; less is not worth waking a thread for
constexpr double kTeamWork = 2e5;    // the same for a thread that is awake
constexpr int kDecodeWork = 3;       // what decoding a weight costs, in multiply-adds
constexpr int kMaxProductThreads = 96;
static_assert(kMaxProductThreads * (sizeof(ProductScratch) + (340 << 10)) < 128e6,
              "with the workspace that it touches");

struct Path {
  const char* name;
  void (*multiply)(const Block&);
};

// `rows` is the height of the group.
inline Path choose_path(const Plan& w, bool sums_rows, int64_t rows, [[maybe_unused]] bool int8) {
  if (sums_rows) return {"float32 panels, summing rows", multiply_by_row_panels};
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

inline const char* name_path(const Plan& w, bool sums_rows, int64_t rows, bool int8) {
  return choose_path(w, sums_rows, rows, int8).name;
}

// Each kBlockRows rows of a group have a slot. Leaving a few slots empty lets them be numbered without a table.
class Groups {
 public:
  explicit Groups(const Product& product) : count(product.w.plan->shape.batch), product_(product) {}

  int64_t start(int64_t g) const {
    return product_.offsets.data ? load<int64_t>(product_.offsets.data + 8 * g) : g * product_.m;
  }
  int64_t rows(int64_t g) const { return start(g + 1) - start(g); }
  int64_t first_slot(int64_t g) const { return (start(g) - start(0)) / kBlockRows + g; }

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
  const Product& product_;
};

inline void multiply(const Product& product, uint8_t* out, int n_threads) {
  const Groups groups(product);
  const int64_t first = groups.start(0), end = groups.start(groups.count);
  const int64_t row_bytes = product.n * item_bytes(product.type);
  memset(out, 0, first * row_bytes);
  memset(out + end * row_bytes, 0, (product.m - end) * row_bytes);
  if (first == end) return;

  int64_t n_down = 0;
  for (int64_t g = 0; g < groups.count; ++g) n_down += ceil_div(groups.rows(g), kBlockRows);
  const double work = static_cast<double>(end - first + kDecodeWork * n_down) * product.n * product.k;
  const int worthwhile = clamp<double>(work / (has_borrowed_team() ? kTeamWork : kThreadWork), 1, kMaxProductThreads);
  n_threads = worthwhile == 1 ? 1 : min(worthwhile, n_threads ? n_threads : available_threads());

  // Wide blocks decode x less often, and a few for each thread let them all finish together.
  const int64_t wanted = max(ceil_div(product.n, kBlockColumns), n_threads == 1 ? 1 : ceil_div(4 * n_threads, n_down));
  const int64_t width = round_up(ceil_div(product.n, wanted), kColumnUnit), n_across = ceil_div(product.n, width);

  const OperandView x(product.x, product.k), w(product.w, product.k);
  parallel_for(groups.first_slot(groups.count) * n_across, n_threads, [&](int64_t task) {
    const int64_t slot = task / n_across, n = task % n_across * width, g = groups.of_slot(slot);
    const int64_t m = groups.start(g) + (slot - groups.first_slot(g)) * kBlockRows;
    const int rows = min<int64_t>(kBlockRows, groups.start(g + 1) - m), columns = min(width, product.n - n);
    if (rows <= 0) return;
    choose_path(*product.w.plan, w.sums_rows(), groups.rows(g), product.int8)
        .multiply({product, x, w, g, m, n, rows, columns, out, ProductScratch::of_this_thread()});
  });
}

}  // namespace narrowfloat::NF_TARGET
