// What the sm_90 kernels share: mbarriers, bulk copies, and the epilogue with its split-K reduction.
//
// The thread blocks of a cluster, along the grid's third dimension, split K. They reduce their sums through
// distributed shared memory, in a fixed order.

__device__ __forceinline__ u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Returns true in exactly one thread of the warp. Unlike a test of the lane, this tells the compiler so.
__device__ __forceinline__ bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, ~0; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}

struct Barrier {
  unsigned long long state;

  __device__ void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives, and makes the phase also wait for this many bytes of bulk copies.
  __device__ void arrive_expect_tx(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  __device__ void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }" ::"r"(
            shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

__device__ __forceinline__ void bulk_copy(void* to, const void* from, u32 bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(to)),
               "l"(from), "r"(bytes), "r"(shared_address(&barrier))
               : "memory");
}

// Every write passes through the L2 cache, so unlike a load, this may come before `wait_for_previous_kernel`.
__device__ __forceinline__ void prefetch_l2(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// Scales a thread block's sums, adds the bias and stores them. Its inputs are fetched early to hide their latency.
template <int N_ROWS>
struct Epilogue {
  static constexpr int PITCH = N_ROWS + 4;  // the row pitch of the sums, padded to avoid bank conflicts
  alignas(16) float scales[N_ROWS];         // row scales, which span all of K
  alignas(16) float bias[N_ROWS];
  float tensor_scale;

  __device__ void prefetch(const Arguments& a, int i) const {
    const int row = min(blockIdx.x * N_ROWS + i, u32(a.N) - 1);
    if (FLOAT_SCALES && !SCALE_PER_CHUNK) prefetch_l2(find_row(a, 0, row).scales);
    if (a.bias) prefetch_l2(static_cast<const u16*>(a.bias) + row * (a.bias_type == FLOAT32 ? 2 : 1));
    if (a.tensor_scale && i == 0) prefetch_l2(a.tensor_scale);
  }

  __device__ void fetch(const Arguments& a, int i, int expert = 0) {
    const int row = min(blockIdx.x * N_ROWS + i, u32(a.N) - 1);
    scales[i] = FLOAT_SCALES && !SCALE_PER_CHUNK ? load_float(find_row(a, expert, row).scales, 0, SCALE_TYPE) : 1;
    bias[i] = a.bias ? load_float(a.bias, expert * a.bias_stride + row, a.bias_type) : 0;
    if (i == 0) tensor_scale = a.tensor_scale ? a.tensor_scale[expert * a.tensor_scale_stride] : 1;
  }

  // Every thread of the cluster calls this after writing its part of `sums`, which is [N_SLICES][N_TOKENS][PITCH].
  template <int N_SLICES, int N_TOKENS>
  __device__ void store(const Arguments& a, const float* sums, u32 first_token, int stop) const {
    if (gridDim.z == 1)
      __syncthreads();
    else
      asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    const u32 count = min(stop - int(first_token), N_TOKENS) * (N_ROWS / 4);
#pragma unroll(N_TOKENS > 64 ? 2 : 1)
    for (u32 i = blockIdx.z * blockDim.x + threadIdx.x; i < count; i += gridDim.z * blockDim.x) {
      const u32 token = i / (N_ROWS / 4), tile_row = i % (N_ROWS / 4) * 4;
      float total[4] = {};
#pragma unroll 2
      for (u32 peer = 0; peer < gridDim.z; peer++) {
#pragma unroll
        for (int slice = 0; slice < N_SLICES; slice++)
          add(sums + (slice * N_TOKENS + token) * PITCH + tile_row, peer, total);
      }
#pragma unroll
      for (int j = 0; j < 4; j++)
        total[j] = total[j] * scales[tile_row + j] * DECODE_CORRECTION * tensor_scale + bias[tile_row + j];
      store_four(a, first_token + token, blockIdx.x * N_ROWS + tile_row, total);
    }
    // Shared memory must outlive its last reader.
    if (gridDim.z > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  }

  static __device__ void add(const float* sums, u32 peer, float* total) {
    float4 v;
    asm volatile(
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, %4, %5; ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, "
        "[there]; }"
        : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
        : "r"(shared_address(sums)), "r"(peer));
    total[0] += v.x, total[1] += v.y, total[2] += v.z, total[3] += v.w;
  }

  static __device__ void store_four(const Arguments& a, u32 token, u32 row, const float* values) {
    const u32 N = a.N;
    const i64 index = i64(token) * N + row;
    if (a.out_type == BFLOAT16 && N % 4 == 0) {
      uint2 packed;
      asm("cvt.rn.bf16x2.f32 %0, %3, %2; cvt.rn.bf16x2.f32 %1, %5, %4;"
          : "=&r"(packed.x), "=r"(packed.y)
          : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
      if (row < N) static_cast<uint2*>(a.out)[index / 4] = packed;
    } else {
#pragma unroll
      for (int j = 0; j < 4; j++)
        if (row + j < N) store_float(a.out, index + j, a.out_type, values[j]);
    }
  }
};
