#include "targets.h"

#include <vector>

namespace narrowfloat {

// Each is defined by kernels/target.cpp, built with that target's flags.
namespace baseline {
extern const Target target;
}
namespace avx2 {
extern const Target target;
}
namespace avx512 {
extern const Target target;
}
namespace neon {
extern const Target target;
}

namespace {

std::vector<const Target*> detect_targets() {
  std::vector<const Target*> targets{&baseline::target};
#if defined(__x86_64__)
  // These also ask whether the operating system saves the registers. F16C is older than AVX2 and always comes with it.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2")) {
    targets.push_back(&avx2::target);
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      targets.push_back(&avx512::target);
    }
  }
#else
  targets.push_back(&neon::target);
#endif
  targets.push_back(nullptr);
  return targets;
}

}  // namespace

const Target* const* supported_targets() {
  static const auto* targets = new std::vector(detect_targets());  // never freed: threads may outlive exit()
  return targets->data();
}

}  // namespace narrowfloat
