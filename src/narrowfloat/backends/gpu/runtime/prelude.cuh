// What every CUDA kernel starts with. The host defines ARGUMENT_FIELDS and X_TYPE, the Type of the activations.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;

enum Type { FLOAT32, FLOAT16, BFLOAT16, E8M0, E4M3, INT32, INT64 };

struct Arguments {
  ARGUMENT_FIELDS  // declared from the kernel's list of fields
};

constexpr bool X_IS_FP16 = X_TYPE == FLOAT16;

__device__ __forceinline__ float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ __forceinline__ float load_float(const void* from, i64 index, int type) {
  if (type == FLOAT32) return static_cast<const float*>(from)[index];
  const u16 bits = static_cast<const u16*>(from)[index];
  return type == FLOAT16 ? half_to_float(bits) : __uint_as_float(u32(bits) << 16);
}

__device__ __forceinline__ void store_float(void* to, i64 index, int type, float value) {
  if (type == FLOAT32) {
    static_cast<float*>(to)[index] = value;
    return;
  }
  const u32 wide = __float_as_uint(value);
  u16 bits = value != value ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  if (type == FLOAT16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  static_cast<u16*>(to)[index] = bits;
}

// Unpacks two values of the type of x.
__device__ __forceinline__ float2 unpack_pair(u32 pair) {
  if (X_IS_FP16) return {half_to_float(pair), half_to_float(pair >> 16)};
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

// Rounds two values to the type of x.
__device__ __forceinline__ u32 pack_pair(float low, float high) {
  u32 pair;
  if constexpr (X_IS_FP16) {
    asm("{ .reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
        : "=r"(pair)
        : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  }
  return pair;
}

__device__ __forceinline__ float round_to_x(float value) { return unpack_pair(pack_pair(value, 0)).x; }

// Sums over each group of LANES neighbouring lanes, and gives all of them the result.
template <int LANES = 32>
__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = LANES / 2; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

template <int LANES = 32>
__device__ __forceinline__ float warp_max(float value) {
#pragma unroll
  for (int distance = LANES / 2; distance; distance /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

// Adds the product of a 16x16 and a 16x8 matrix of the type of x to d.
__device__ __forceinline__ void mma(float* d, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#define SUMS "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
#if __CUDA_ARCH__ >= 800
#define MMA(TYPE)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : SUMS                                                       \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (X_IS_FP16)
    MMA("f16");
  else
    MMA("bf16");
#else
#define MMA(UPPER, LOWER, B)                                                                          \
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};" \
      : SUMS                                                                                          \
      : "r"(UPPER), "r"(LOWER), "r"(B))
  MMA(a0, a1, b0);
  MMA(a2, a3, b1);
#endif
#undef MMA
#undef SUMS
}

// With programmatic dependent launch (sm_90), a kernel may start early. It may only prefetch until it has called this.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Asks for a range in the L2 cache, on sm_90 and later. Its address and size are multiples of 16.
__device__ __forceinline__ void prefetch_range(const void* from, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}
