// Applies several projections at once, each to one row, and shares the rows of their weights among the threads.
#pragma once

#include "decoding/gemv.h"
#include "gemm/dispatch.h"

namespace narrowfloat::NF_TARGET {

class Projections {
 public:
  Projections(int capacity, bool int16, int n_threads) : jobs_(capacity), int16_(int16), n_threads_(n_threads) {}
  ~Projections() {
    for (int i = 0; i < n_jobs_; ++i) delete jobs_[i].own_steps;
  }

  // `x` must be followed by a Row's zeros. It must not change, and `out` is not complete, until run() returns.
  void add(const Projection& projection, int64_t expert, const float* x, float* out) {
    Job& job = jobs_[n_jobs_++] = {&projection, expert, x, out, nullptr, nullptr, nullptr, 0, n_tasks_, false};
    choose_kernel(job);
    if (!job.kernel) return;
    const int64_t row_bytes = projection.weight.elements.n_bytes / (projection.n_experts * projection.n);
    job.task_rows = round_up(ceil_div(kTaskBytes, row_bytes), kLineFloats);
    n_tasks_ += ceil_div(projection.n, job.task_rows);
  }

  void run() {
    parallel_for(n_tasks_, n_threads_, [this](int64_t task) {
      Job* job = jobs_ + (n_jobs_ - 1);
      while (job->first_task > task) --job;
      const int64_t row = (task - job->first_task) * job->task_rows;
      if (!job->kernel(*job, row, min(job->task_rows, job->projection->n - row))) {
        __atomic_store_n(&job->has_failed, true, __ATOMIC_RELAXED);
      }
    });
    for (int i = 0; i < n_jobs_; ++i) {
      if (!jobs_[i].kernel || jobs_[i].has_failed) run_as_gemm(jobs_[i]);
      add_bias(jobs_[i]);
    }
  }

 private:
  static constexpr int kTaskBytes = 12 << 10;  // small, so that the threads finish together
  static constexpr int kLineFloats = 16;       // a task writes whole cache lines

  struct Job {
    const Projection* projection;
    int64_t expert;
    const float* x;
    float* out;
    bool (*kernel)(const Job&, int64_t row, int64_t n_rows);  // null if only the GEMM can read the weight
    const float* steps;                                       // x as the kernel takes it
    Row* own_steps;                                           // null if they are those of the job before
    int64_t task_rows, first_task;
    bool has_failed;
  };

  void choose_kernel(Job& job) {
    const Operand& weight = job.projection->weight;
    if (!weight.desc) {
      job.kernel = run_plain;
      return;
    }
#if NF_HAS_BYTE_DOTS
    if (is_plain_fp4<Nvfp4Scales>(weight)) choose_step<Nvfp4Scales>(job);
    if (is_plain_fp4<Mxfp4Scales>(weight)) choose_step<Mxfp4Scales>(job);
#endif
  }

  static bool run_plain(const Job& job, int64_t row, int64_t n_rows) {
    const Projection& projection = *job.projection;
    with_type(projection.weight.type, [&](auto tag) {
      const int64_t first = (job.expert * projection.n + row) * projection.k * tag.kBytes;
      plain_gemv<decltype(tag)>(projection.weight.elements.data + first, n_rows, projection.k, job.x, job.out + row);
    });
    return true;
  }

#if NF_HAS_BYTE_DOTS
  template <class Scales>
  void choose_step(Job& job) {
    if (job.projection->int8) return pack<Int8Step, Scales>(job);
    int16_ ? pack<Int16Step, Scales>(job) : pack<FloatStep, Scales>(job);
  }

  template <class Step, class Scales>
  void pack(Job& job) {
    const Job* before = &job == jobs_ ? nullptr : &job - 1;
    if (before && before->x == job.x && before->kernel == run_fp4<Step, Scales>) {
      job.steps = before->steps;
    } else {
      const int64_t k = job.projection->k;
      job.steps = *(job.own_steps = new Row(k));
      if (!pack_for_gemv<Step>(job.x, k, *job.own_steps)) return;
    }
    job.kernel = run_fp4<Step, Scales>;
  }

  template <class Step, class Scales>
  static bool run_fp4(const Job& job, int64_t row, int64_t n_rows) {
    const Step* x = reinterpret_cast<const Step*>(job.steps);
    return fp4_gemv<Step, Scales>(job.projection->weight, job.expert, row, n_rows, x, job.out + row);
  }
#endif

  void run_as_gemm(const Job& job) const {
    const Projection& projection = *job.projection;
    const HeapArray<int64_t> offsets(projection.n_experts + 1);
    for (int64_t i = 0; i <= projection.n_experts; ++i) offsets[i] = i > job.expert;
    Gemm gemm{};
    gemm.x.elements = {reinterpret_cast<const uint8_t*>(job.x), projection.k * 4};
    gemm.x.type = gemm.type = ValueType::float32;
    gemm.w = projection.weight;
    gemm.m = 1, gemm.n = projection.n, gemm.k = projection.k;
    gemm.offsets = {reinterpret_cast<const uint8_t*>(&offsets[0]), (projection.n_experts + 1) * 8};
    gemm.int8 = projection.int8;
    matmul(gemm, reinterpret_cast<uint8_t*>(job.out), n_threads_);
  }

  static void add_bias(const Job& job) {
    const Values& bias = job.projection->bias;
    if (!bias.bytes.data) return;
    const int64_t n = job.projection->n;
    const Row widened(n);
    read_values(bias.bytes.data + job.expert * n * item_bytes(bias.type), bias.type, n, widened);
    for (int64_t i = 0; i < n; ++i) job.out[i] += widened[i];
  }

  HeapArray<Job> jobs_;
  int n_jobs_ = 0;
  int64_t n_tasks_ = 0;
  [[maybe_unused]] bool int16_;  // the baseline target has no integer kernel
  int n_threads_;
};

}  // namespace narrowfloat::NF_TARGET
