// The thread pool. Each target includes this file: see descriptors.h for what it may hold.
#pragma once

#include <cstddef>
#include <cstdint>

namespace narrowfloat {

constexpr int kMaxThreads = 1024;

// Returns how many processors the calling thread may run on.
int available_threads();

// Calls task(context, i) for each i below n_tasks, on the calling thread and up to n_threads - 1 of the pool's. Zero
// means available_threads(). Each thread starts on its own stretch of consecutive tasks, so that threads seldom fault
// on the same page, and then helps the others. Any number of threads may call this at once, and so may tasks.
void run_tasks(int64_t n_tasks, int n_threads, void (*task)(const void* context, int64_t index), const void* context);

// While it lives, this thread's tasks go to the OpenMP team of a framework instead of the pool. That team spins between
// the framework's own operations, so it starts at once, and the pool would only compete with it for the processors.
class BorrowedTeam {
 public:
  using Parallel = void (*)(void (*)(void*), void*, unsigned n_threads, unsigned flags);  // GOMP_parallel

  // Nothing is borrowed if `parallel` is null, or in the child of a fork, where the team's threads are gone.
  BorrowedTeam(Parallel parallel, int size);
  BorrowedTeam(const BorrowedTeam&) = delete;
  ~BorrowedTeam();

  const Parallel parallel;
  const int size;
};

// Returns whether this thread's tasks go to threads that are awake: a borrowed team, or a crew.
bool has_borrowed_team();

// Calls lead(context) on one thread, while up to n_threads - 1 others spin. They take the tasks of each run_tasks that
// it calls, so these start within a microsecond. The leader waits for tasks and never for threads, so it does the work
// of a thread that has no processor.
void run_with_crew(int n_threads, void (*lead)(const void* context), const void* context);

// Returns memory that belongs to the calling thread and is the same on each call, aligned to a cache line. Its pages
// are zero at first, and cost nothing until they are used.
constexpr size_t kScratchBytes = 4 << 20;
void* thread_scratch();

}  // namespace narrowfloat
