#include "targets.h"

#include <vector>

#if NF_HAS_BFLOAT16
#include <cpuid.h>
#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif
#endif

namespace narrowfloat {

// Each is defined by kernels/target.cpp, built with that target's flags.
namespace baseline {
extern const Target target;
}
namespace avx2 {
extern const Target target;
}
namespace avx512 {
extern const Target target, bf16_target, amx_target;
}
namespace neon {
extern const Target target;
}

namespace {

#if NF_HAS_BFLOAT16
bool has_avx512_bf16() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && eax >= 1 &&
         __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 5 & 1);
}

// These are Linux's ARCH_GET_XCOMP_SUPP, ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA, which older headers lack.
[[maybe_unused]] constexpr long kGetSupportedState = 0x1021, kRequestState = 0x1023, kTileState = 18;

bool has_amx_bf16() {
#if defined(__linux__)
  unsigned eax, ebx, ecx, edx;
  uint64_t state = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx >> 22 & 1) && (edx >> 24 & 1) &&  // BF16 and TILE
         syscall(SYS_arch_prctl, kGetSupportedState, &state) == 0 && (state >> kTileState & 1);
#else
  return false;
#endif
}
#endif

std::vector<const Target*> detect_targets() {
  std::vector<const Target*> targets{&baseline::target};
#if defined(__x86_64__)
  // These also ask whether the operating system saves the registers. F16C is older than AVX2 and always comes with it.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2")) {
    targets.push_back(&avx2::target);
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      targets.push_back(&avx512::target);
#if NF_HAS_BFLOAT16
      const bool has_vbmi = __builtin_cpu_supports("avx512vbmi");
      // On Intel's processors the bfloat16 dot product does less in a cycle than the float32 multiply-add.
      if (has_vbmi && has_avx512_bf16()) targets.insert(targets.end() - !__builtin_cpu_is("amd"), &avx512::bf16_target);
      if (has_vbmi && has_amx_bf16()) targets.push_back(&avx512::amx_target);
#endif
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

bool request_tile_registers() {
#if NF_HAS_BFLOAT16 && defined(__linux__)
  static const bool granted = syscall(SYS_arch_prctl, kRequestState, kTileState) == 0;
  return granted;
#else
  return false;
#endif
}

}  // namespace narrowfloat
