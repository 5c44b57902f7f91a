#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <new>
#include <thread>
#include <utility>
#include <vector>

#include "float_environment.h"

namespace narrowfloat {
namespace {

using Task = void (*)(const void*, int64_t);

constexpr int kSpinsBeforeYielding = 2000;

// One call of run_tasks. It lives on its caller's stack.
class Batch {
 public:
  Batch(int64_t n_tasks, int n_threads, Task task, const void* context)
      : task_(task), context_(context), stretches_(n_threads) {
    for (int seat = 0; seat < n_threads; ++seat) {
      stretches_[seat].next = n_tasks * seat / n_threads;
      stretches_[seat].end = n_tasks * (seat + 1) / n_threads;
    }
  }

  int n_seats() const { return static_cast<int>(stretches_.size()); }

  // Returns when every task has been taken, though others may still be running theirs.
  void work(int seat) noexcept {
    try {
      for (int i = 0; i < n_seats(); ++i) {
        Stretch& stretch = stretches_[(seat + i) % n_seats()];
        for (int64_t index; (index = stretch.next.fetch_add(1, std::memory_order_relaxed)) < stretch.end;) {
          task_(context_, index);
        }
      }
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

  // The pool's mutex guards these.
  int n_seated = 1, n_helping = 0;
  std::condition_variable helpers_left;

 private:
  struct alignas(64) Stretch {
    std::atomic<int64_t> next;
    int64_t end;
  };

  Task task_;
  const void* context_;
  std::vector<Stretch> stretches_;
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
};

// Workers sleep when idle rather than spin, since the cores are usually shared with a framework's own pool.
class Pool {
 public:
  void run(Batch& batch) {
    std::unique_lock lock(mutex_);
    grow(batch.n_seats() - 1);
    open_.push_back(&batch);
    lock.unlock();
    for (int seat = 1; seat < batch.n_seats(); ++seat) batch_opened_.notify_one();

    batch.work(0);

    lock.lock();
    close(batch);
    batch.helpers_left.wait(lock, [&] { return batch.n_helping == 0; });
  }

 private:
  void close(Batch& batch) { open_.erase(std::remove(open_.begin(), open_.end(), &batch), open_.end()); }

  void grow(int n_workers) {
    if (n_workers_ >= n_workers) return;
    // Workers inherit a full signal mask, which leaves signals to the application's threads.
    sigset_t all, saved;
    sigfillset(&all);
    for (int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&all, fault);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    try {
      for (; n_workers_ < n_workers; ++n_workers_) {
        std::thread worker([this] { serve(); });
#if defined(__linux__)
        pthread_setname_np(worker.native_handle(), "narrowfloat");
#endif
        worker.detach();
      }
    } catch (const std::exception&) {
      // The system has no more threads to give. Those there are take all the tasks.
    }
    pthread_sigmask(SIG_SETMASK, &saved, nullptr);
  }

  void serve() {
    const DefaultFloatEnvironment environment;
    std::unique_lock lock(mutex_);
    for (;;) {
      batch_opened_.wait(lock, [&] { return !open_.empty(); });
      Batch& batch = *open_.front();
      const int seat = batch.n_seated++;
      if (batch.n_seated == batch.n_seats()) close(batch);
      ++batch.n_helping;
      lock.unlock();

      batch.work(seat);

      lock.lock();
      if (--batch.n_helping == 0) batch.helpers_left.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable batch_opened_;
  std::vector<Batch*> open_;  // those with a free seat
  int n_workers_ = 0;
};

// A pool is never destroyed, so there is nothing to join at exit. The child of a fork has none of the workers, and
// perhaps a locked mutex, so it abandons its copy and starts another.
std::atomic<Pool*> current_pool{nullptr};
std::atomic<bool> is_forked{false};
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  current_pool = nullptr;
  is_forked = true;
});

Pool& pool() {
  Pool* existing = current_pool;
  if (existing) return *existing;
  Pool* fresh = new Pool;
  if (current_pool.compare_exchange_strong(existing, fresh)) return *fresh;
  delete fresh;
  return *existing;
}

thread_local const BorrowedTeam* borrowed = nullptr;

// The whole team is always asked for, because libgomp ends the threads that a smaller one leaves out.
void run_on(const BorrowedTeam& team, Batch& batch) {
  struct Seating {
    Batch& batch;
    std::atomic<int> n_seated{0};
  } seating{batch};
  const auto work = [](void* argument) {
    Seating& seating = *static_cast<Seating*>(argument);
    if (const int seat = seating.n_seated++; seat < seating.batch.n_seats()) {
      const DefaultFloatEnvironment environment;
      seating.batch.work(seat);
    }
  };
  team.parallel(work, &seating, team.size, 0);
}

// Spins for some tens of microseconds. After that, the awaited thread may be waiting for this processor.
template <class Condition>
void spin_until(Condition is_met) {
  for (int n_spins = 0; !is_met(); n_spins += n_spins < kSpinsBeforeYielding) {
    if (n_spins == kSpinsBeforeYielding) sched_yield();
#if defined(__x86_64__)
    _mm_pause();
#else
    asm volatile("isb");
#endif
  }
}

// The threads of one run_with_crew. Seat 0 is the leader's.
class Crew {
 public:
  explicit Crew(int n_threads) : stretches_(n_threads) {}

  void run(int64_t n_tasks, Task task, const void* context) {
    task_ = task, context_ = context;
    n_unfinished_.store(n_tasks, std::memory_order_relaxed);
    const uint64_t n_seats = stretches_.size();
    for (uint64_t seat = 0; seat < n_seats; ++seat) {
      const uint64_t next = n_tasks * seat / n_seats, end = n_tasks * (seat + 1) / n_seats;
      stretches_[seat].bounds.store(end << 32 | next, std::memory_order_release);
    }
    round_.fetch_add(1, std::memory_order_release);
    work(0);
    spin_until([&] { return n_unfinished_.load(std::memory_order_acquire) == 0; });
    if (error_) std::rethrow_exception(error_);
  }

  void help(int seat) {
    for (int64_t seen = 0;; work(seat)) {
      spin_until([&] { return round_.load(std::memory_order_relaxed) != seen; });
      if ((seen = round_.load(std::memory_order_acquire)) == kDismissed) return;
    }
  }

  void dismiss() { round_ = kDismissed; }

 private:
  static constexpr int64_t kDismissed = -1;

  // Its owner takes tasks from the front and the others from the back, so the owner reads memory in order.
  struct alignas(64) Stretch {
    // Returns -1 if there is no task left.
    int64_t take(bool from_front) {
      for (uint64_t old = bounds.load(std::memory_order_relaxed);;) {
        const uint64_t next = old & UINT32_MAX, end = old >> 32;
        if (next == end) return -1;
        const uint64_t rest = from_front ? old + 1 : old - (uint64_t{1} << 32);
        if (bounds.compare_exchange_weak(old, rest, std::memory_order_acquire)) return from_front ? next : end - 1;
      }
    }

    std::atomic<uint64_t> bounds{0};
  };

  // A round cannot end while one of its tasks is held, so `task_` is that task's even for a thread that comes late.
  void work(size_t seat) noexcept {
    int64_t n_finished = 0;
    for (size_t i = 0; i < stretches_.size(); ++i) {
      Stretch& stretch = stretches_[(seat + i) % stretches_.size()];
      for (int64_t index; (index = stretch.take(i == 0)) >= 0; ++n_finished) {
        try {
          task_(context_, index);
        } catch (...) {
          if (!failed_.exchange(true)) error_ = std::current_exception();
        }
      }
    }
    if (n_finished) n_unfinished_.fetch_sub(n_finished, std::memory_order_release);
  }

  std::vector<Stretch> stretches_;
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
  alignas(64) std::atomic<int64_t> round_{0};
  Task task_ = nullptr;
  const void* context_ = nullptr;
  alignas(64) std::atomic<int64_t> n_unfinished_{0};
};

thread_local Crew* led_crew = nullptr;

// Sets the crew that this thread's tasks go to, for as long as it lives.
class Leading {
 public:
  explicit Leading(Crew* crew) : previous_(std::exchange(led_crew, crew)) {}
  ~Leading() { led_crew = previous_; }

 private:
  Crew* previous_;
};

struct Scratch {
  Scratch() : data(mmap(nullptr, kScratchBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (data == MAP_FAILED) throw std::bad_alloc();
  }
  ~Scratch() { munmap(data, kScratchBytes); }

  void* data;
};

}  // namespace

BorrowedTeam::BorrowedTeam(Parallel parallel, int size) : parallel(parallel), size(size) {
  if (parallel && !is_forked) borrowed = this;
}

BorrowedTeam::~BorrowedTeam() { borrowed = nullptr; }

bool has_borrowed_team() { return borrowed || led_crew; }

int available_threads() {
  if (borrowed) return std::clamp(borrowed->size, 1, kMaxThreads);
#if defined(__linux__)
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof mask, &mask) == 0) return std::min(CPU_COUNT(&mask), kMaxThreads);
#endif
  return std::clamp(static_cast<int>(std::thread::hardware_concurrency()), 1, kMaxThreads);
}

void run_tasks(int64_t n_tasks, int n_threads, Task task, const void* context) {
  if (n_tasks > 1 && n_threads == 0) n_threads = available_threads();
  if (n_tasks <= 1 || n_threads == 1) {
    for (int64_t index = 0; index < n_tasks; ++index) task(context, index);
    return;
  }
  if (Crew* crew = led_crew; crew && n_tasks <= INT32_MAX) {
    const Leading nobody(nullptr);  // a task's own tasks cannot go to the crew, which is busy
    return crew->run(n_tasks, task, context);
  }
  Batch batch(n_tasks, static_cast<int>(std::min<int64_t>(n_tasks, n_threads)), task, context);
  borrowed ? run_on(*borrowed, batch) : pool().run(batch);
  batch.rethrow();
}

void run_with_crew(int n_threads, void (*lead)(const void*), const void* context) {
  Crew crew(n_threads);
  const auto take_seat = [&](int64_t seat) {
    if (seat) return crew.help(static_cast<int>(seat));
    const Leading leading(&crew);
    try {
      lead(context);
    } catch (...) {
      crew.dismiss();
      throw;
    }
    crew.dismiss();
  };
  const Task task = [](const void* seating, int64_t seat) { (*static_cast<decltype(&take_seat)>(seating))(seat); };
  run_tasks(n_threads, n_threads, task, &take_seat);
}

void* thread_scratch() {
  thread_local const Scratch scratch;
  return scratch.data;
}

}  // namespace narrowfloat
