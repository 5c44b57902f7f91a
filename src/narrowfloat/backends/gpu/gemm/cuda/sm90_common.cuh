// What the sm_90 kernels share: barriers in shared memory, bulk copies, and adding up a cluster's sums.
//
// The thread blocks of a cluster, along the grid's third dimension, split K. They add their sums through each other's
// shared memory in a fixed order.

__device__ __forceinline__ u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// True in one thread of the warp, and the compiler knows it.
__device__ __forceinline__ bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, ~0; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}

struct Barrier {
  unsigned long long state;

  __device__ void set_up(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // The phase then also waits for so many bytes of bulk copies.
  __device__ void arrive_expecting(u32 bytes) {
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

__device__ __forceinline__ void copy_in_bulk(void* to, const void* from, u32 bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(to)),
               "l"(from), "r"(bytes), "r"(shared_address(&barrier))
               : "memory");
}

// Every write passes through the L2 cache, so unlike a load, this may come before `wait_for_previous_kernel`.
__device__ __forceinline__ void prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// What is applied to the totals of a thread block's weight rows. It is fetched early, so the end waits for nothing.
template <int N_ROWS>
struct Finish {
  static constexpr int PITCH = N_ROWS + 4;  // of the sums; it spreads a warp's over all banks
  alignas(16) float scales[N_ROWS];         // those that span K
  alignas(16) float bias[N_ROWS];
  float tensor_scale;

  __device__ void warm_up(const Arguments& a, int i) const {
    const int row = min(blockIdx.x * N_ROWS + i, u32(a.N) - 1);
    if (SCALES_CHUNKS && !SCALES_VARY) prefetch(find_row(a, 0, row).scales);
    if (a.bias) prefetch(static_cast<const u16*>(a.bias) + row * (a.bias_type == FLOAT32 ? 2 : 1));
    if (a.tensor_scale && i == 0) prefetch(a.tensor_scale);
  }

  __device__ void fetch(const Arguments& a, int i) {
    const int row = min(blockIdx.x * N_ROWS + i, u32(a.N) - 1);
    scales[i] = SCALES_CHUNKS && !SCALES_VARY ? load_float(find_row(a, 0, row).scales, 0, SCALE_TYPE) : 1;
    bias[i] = a.bias ? load_float(a.bias, row, a.bias_type) : 0;
    if (i == 0) tensor_scale = a.tensor_scale ? *a.tensor_scale : 1;
  }

  // Every thread of the cluster calls it, once each thread block has `sums` [SHARES][N_TOKENS][PITCH].
  template <int SHARES, int N_TOKENS>
  __device__ void store(const Arguments& a, const float* sums) const {
    if (gridDim.z == 1) __syncthreads();
    else asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    const u32 first_token = blockIdx.y * N_TOKENS, count = min(int(a.M - first_token), N_TOKENS) * (N_ROWS / 4);
#pragma unroll(N_TOKENS > 64 ? 2 : 1)
    for (u32 i = blockIdx.z * blockDim.x + threadIdx.x; i < count; i += gridDim.z * blockDim.x) {
      const u32 token = i / (N_ROWS / 4), own = i % (N_ROWS / 4) * 4;
      float total[4] = {};
#pragma unroll 2
      for (u32 peer = 0; peer < gridDim.z; peer++) {
#pragma unroll
        for (int share = 0; share < SHARES; share++) add(sums + (share * N_TOKENS + token) * PITCH + own, peer, total);
      }
#pragma unroll
      for (int j = 0; j < 4; j++) total[j] = total[j] * scales[own + j] * SHORTFALL * tensor_scale + bias[own + j];
      store_four(a, first_token + token, blockIdx.x * N_ROWS + own, total);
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
