// The floating-point environment that the kernels' bits depend on.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#error "narrowfloat's CPU back end needs x86-64 or aarch64"
#endif

namespace narrowfloat {

// While it lives, this thread rounds to nearest even, keeps subnormals and traps nothing. It then gets back its own
// modes and exception flags.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment(const DefaultFloatEnvironment&) = delete;
  DefaultFloatEnvironment& operator=(const DefaultFloatEnvironment&) = delete;

#if defined(__x86_64__)
  DefaultFloatEnvironment() : saved_(_mm_getcsr()) { _mm_setcsr(_MM_MASK_MASK); }
  ~DefaultFloatEnvironment() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
  DefaultFloatEnvironment() {
    asm volatile("mrs %0, fpcr\n mrs %1, fpsr\n msr fpcr, xzr" : "=r"(control_), "=r"(status_) : : "memory");
  }
  ~DefaultFloatEnvironment() { asm volatile("msr fpcr, %0\n msr fpsr, %1" : : "r"(control_), "r"(status_) : "memory"); }

 private:
  uint64_t control_, status_;
#endif
};

}  // namespace narrowfloat
