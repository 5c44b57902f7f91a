// out[M, N] = x[M, K] * w[N, K]^T on sm_90, for more than a few rows of x. It follows weights.cuh.
//
// wgmma takes the weights from registers, where they are decoded, and the tokens from shared memory. `arrange` first
// writes x as that image, so that one bulk copy brings a chunk. The thread blocks of a cluster split K, and add their
// sums through each other's shared memory in a fixed order.
//
// The host defines TOKENS (of a thread block), STAGES (chunks of x in shared memory), DEPTH (chunks of weights in
// flight), RESIDENT (thread blocks on a multiprocessor), SCALES_VARY (if float scales change along K), and the parts of
// the wgmma instruction that depend on TOKENS.

constexpr int ROWS = 128, WARPS = 8;  // two warpgroups of 64 weight rows
constexpr int SLOTS = 4 * RUNS;       // a chunk of x is [SLOTS][TOKENS] of 16 bytes: one pair from each member
constexpr int STAGE_BYTES = SLOTS * TOKENS * 16;
constexpr int SUMS = TOKENS / 2, PITCH = ROWS + 4;  // the pitch spreads a warp's sums over all banks
static_assert(!SCALES_RUNS);

// The grid is (chunks, token tiles). Tokens beyond M and values beyond K are zero.
extern "C" __global__ void arrange(const Arguments a) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  uint4* image = a.arranged + (i64(blockIdx.y) * gridDim.x + blockIdx.x) * SLOTS * TOKENS;
  const int j = threadIdx.x % RUNS, own = threadIdx.x / RUNS, token = blockIdx.y * TOKENS + own;
  u32 pairs[4][4];
#pragma unroll
  for (int member = 0; member < 4; member++) {
    const int start = blockIdx.x * CHUNK + run_start(member, j);
    permute(token < a.M && start < a.K ? a.x[(token * a.K + start) / 8] : uint4{}, pairs[member]);
  }
#pragma unroll
  for (int i = 0; i < 4; i++) image[(4 * j + i) * TOKENS + own] = {pairs[0][i], pairs[1][i], pairs[2][i], pairs[3][i]};
}

__device__ __forceinline__ u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ __forceinline__ void wait_for_phase(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }" ::"r"(
          barrier),
      "r"(parity)
      : "memory");
}

__device__ __forceinline__ void synchronize_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Keeps the compiler from moving work on registers past the asynchronous instructions that use them.
template <int N, typename T>
__device__ __forceinline__ void pin(T* values) {
#pragma unroll
  for (int i = 0; i < N; i++) {
    if constexpr (T(0.5) == 0) asm volatile("" : "+r"(values[i]));
    else asm volatile("" : "+f"(values[i]));
  }
}

// 16 of K: pairs i and i + 1 of the two rows' runs, times two slots of x. It only starts the product.
__device__ __forceinline__ void wgmma(float* d, const u32 (*w)[4], int i, unsigned long long descriptor, bool adds) {
#define WGMMA(TYPE)                                                                                              \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " ADDS_NAME ", 0; wgmma.mma_async.sync.aligned." SHAPE_NAME \
               ".f32." TYPE "." TYPE " " SUM_NAMES ", " INPUT_NAMES ", adds, 1, 1, 0; }"                         \
               : SUM_OPERANDS                                                                                    \
               : "r"(w[0][i]), "r"(w[1][i]), "r"(w[0][i + 1]), "r"(w[1][i + 1]), "l"(descriptor), "r"(int(adds)))
  if constexpr (HALF) WGMMA("f16");
  else WGMMA("bf16");
}

// Adds a chunk's products to the sums; or if SCALES_VARY, replaces them.
__device__ __forceinline__ void multiply_chunk(float* sums, u32 (*w)[2][4], u32 image) {
  // Matrices of 8 tokens by 16 bytes lie TOKENS * 16 bytes apart along K and 128 along the tokens, in units of 16.
  const u32 low = (image & 0x3FFFF) >> 4 | TOKENS << 16;
  pin<SUMS>(sums), pin<8 * RUNS>(&w[0][0][0]);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int slot = 0; slot < SLOTS; slot += 2)
    wgmma(sums, w[slot / 4], slot % 4, 8ull << 32 | (low + slot * TOKENS), !SCALES_VARY || slot > 0);
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin<SUMS>(sums);
}

// The ring of x's chunks. There is no warp for copying, which would cost the others a third of their registers.
struct Pipeline {
  const uint4* source;
  int n_chunks;
  u32 stages, full;  // shared addresses: the images, and for each a barrier that it has arrived
  u32* users;        // for each, how many warps have finished with it so far

  __device__ void copy(int chunk, u32 stage) const {
    if (chunk >= n_chunks) return;
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%2], %3;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %3, [%2];"
        :
        : "r"(stages + stage * STAGE_BYTES), "l"(source + i64(chunk) * SLOTS * TOKENS), "r"(full + 8 * stage),
          "n"(STAGE_BYTES)
        : "memory");
  }

  // The last warp to finish with a chunk starts the copy of the one that takes its place.
  __device__ void release(int chunk, u32 stage) const {
    if (threadIdx.x % 32 == 0 && atomicInc(users + stage, WARPS - 1) == WARPS - 1) copy(chunk + STAGES, stage);
    __syncwarp();
  }
};

// The ring of weights in flight. Each thread has slots of its own, so it needs no barrier. Plain loads would not do:
// waiting for the oldest also waits for the newest.
struct Weights {
  static constexpr int VECTORS = BITS / 4, SCALE_BYTES = SCALE_TYPE == FLOAT32 ? 4 : SCALE_TYPE == E8M0 ? 1 : 2;
  struct Slots {
    uint4 codes[DEPTH][2][VECTORS][32 * WARPS];
    u32 scales[DEPTH][2][32 * WARPS];  // the aligned word around each
  };
  Slots& slots;
  Row rows[2];
  u32 K, scale_shift;

  __device__ const u8* scale_of(int h, u32 k) const {
    const u32 index = SCALES_CHUNKS ? k >> scale_shift : within_row(k + run_start(threadIdx.x % 4, 0), K) / 32;
    return rows[h].scales + index * SCALE_BYTES;
  }

  __device__ void request(int slot, u32 k, bool exists) const {
#pragma unroll
    for (int h = 0; h < 2 && exists; h++) {
#pragma unroll
      for (int v = 0; v < VECTORS; v++) {
        const u8* from = rows[h].codes + within_row(k + run_start(threadIdx.x % 4, 2 * v), K) / (8 / BITS);
        const u32 to = shared_address(&slots.codes[slot][h][v][threadIdx.x]);
        asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
      }
      const u32 to = shared_address(&slots.scales[slot][h][threadIdx.x]);
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(i64(scale_of(h, k)) & ~3ll) : "memory");
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  __device__ void take(int slot, u32 k, Piece* pieces) const {
    asm volatile("cp.async.wait_group %0;" ::"n"(DEPTH - 1) : "memory");
#pragma unroll
    for (int h = 0; h < 2; h++) {
#pragma unroll
      for (int v = 0; v < VECTORS; v++) set_words(pieces[h], v, slots.codes[slot][h][v][threadIdx.x]);
      const u32 word = slots.scales[slot][h][threadIdx.x];
      const u32 bits =
          SCALE_BYTES == 4 ? word : word >> 8 * (u32(i64(scale_of(h, k))) & 3) & (SCALE_BYTES == 1 ? 0xFF : 0xFFFF);
      pieces[h].scales = SCALE_TYPE == BFLOAT16  ? bits << 16
                         : SCALE_TYPE == FLOAT16 ? __float_as_uint(half_to_float(bits))
                                                 : bits;
    }
  }
};

// Sums chunks from `first` on of this thread's two weight rows. Sum i is of row i / 2 % 2.
__device__ __forceinline__ void multiply(const Pipeline& pipeline, const Weights& weights, int first, float* sums) {
#pragma unroll
  for (int d = 0; d < DEPTH; d++) weights.request(d, (first + d) * CHUNK, d < pipeline.n_chunks);
  __syncthreads();  // the pipeline is set up

  float chunk_sums[SCALES_VARY ? SUMS : 1] = {}, scales[2] = {};
  u32 nans[2] = {}, stage = 0, parity = 0, slot = 0;
#pragma unroll 1
  for (int c = 0; c < pipeline.n_chunks; c++) {
    // One warpgroup decodes while another multiplies. Overlapping the two within one makes ptxas serialise them all.
    Piece pieces[2];
    u32 w[RUNS][2][4];
    weights.take(slot, (first + c) * CHUNK, pieces);
#pragma unroll
    for (int i = 0; i < 2 * RUNS; i++) decode(pieces[i % 2], i / 2, w[i / 2][i % 2]);
    if (SCALE_TYPE == E8M0 && __any_sync(~0u, max(pieces[0].scales, pieces[1].scales) > 128)) {
#pragma unroll
      for (int i = 0; i < 2 * RUNS; i++) apply_large_scale(pieces[i % 2], w[i / 2][i % 2]);
    }
#pragma unroll
    for (int h = 0; h < 2; h++) note_nans(pieces[h], nans[h]), scales[h] = __uint_as_float(pieces[h].scales);
    weights.request(slot, (first + c + DEPTH) * CHUNK, c + DEPTH < pipeline.n_chunks);

    wait_for_phase(pipeline.full + 8 * stage, parity);
    multiply_chunk(SCALES_VARY ? chunk_sums : sums, w, pipeline.stages + stage * STAGE_BYTES);
    pipeline.release(c, stage);
#pragma unroll
    for (int i = 0; i < (SCALES_VARY ? SUMS : 0); i++) sums[i] += chunk_sums[i] * scales[i / 2 % 2];
    if (++stage == STAGES) stage = 0, parity ^= 1;
    if (++slot == DEPTH) slot = 0;
  }
  if constexpr (SCALES_CHUNKS) {
    const float factors[2] = {unless_nans(nans[0], SCALES_VARY ? 1 : scales[0]),
                              unless_nans(nans[1], SCALES_VARY ? 1 : scales[1])};
#pragma unroll
    for (int i = 0; i < SUMS; i++) sums[i] *= factors[i / 2 % 2];
  }
}

// Adds the cluster's sums for this thread block's share of the tokens, four weight rows to a thread.
__device__ __forceinline__ void store_sums(const Arguments& a, u32 sums, int first_token, int first_row) {
  const int N = a.N, row = first_row + 4 * (threadIdx.x % 32), n_tokens = min(int(a.M) - first_token, TOKENS);
  const float tensor_scale = a.tensor_scale ? *a.tensor_scale : 1;
  float bias[4] = {};
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (a.bias && row + i < N) bias[i] = load_float(a.bias, row + i, a.bias_type);
#pragma unroll 2
  for (int token = blockIdx.z + gridDim.z * (threadIdx.x / 32); token < n_tokens; token += gridDim.z * WARPS) {
    float total[4] = {};
    for (u32 peer = 0; peer < gridDim.z; peer++) {
      float4 v;
      asm volatile(
          "{ .reg .b32 there; mapa.shared::cluster.u32 there, %4, %5; ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, "
          "[there]; }"
          : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
          : "r"(sums + 4 * (token * PITCH + row - first_row)), "r"(peer));
      total[0] += v.x, total[1] += v.y, total[2] += v.z, total[3] += v.w;
    }
#pragma unroll
    for (int i = 0; i < 4; i++) total[i] = total[i] * SHORTFALL * tensor_scale + bias[i];
    const i64 index = i64(first_token + token) * N + row;
    if (a.out_type == BFLOAT16 && N % 4 == 0) {
      uint2 packed;
      asm("cvt.rn.bf16x2.f32 %0, %3, %2; cvt.rn.bf16x2.f32 %1, %5, %4;"
          : "=&r"(packed.x), "=r"(packed.y)
          : "f"(total[0]), "f"(total[1]), "f"(total[2]), "f"(total[3]));
      if (row < N) static_cast<uint2*>(a.out)[index / 4] = packed;
    } else {
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (row + i < N) store_float(a.out, index + i, a.out_type, total[i]);
    }
  }
}

// The grid is (weight tiles, token tiles, parts of K). Each part has at least one chunk.
extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) hopper(const Arguments a) {
  extern __shared__ __align__(128) float memory[];  // x's stages and the weights' slots, and later the sums
  __shared__ unsigned long long barriers[STAGES];
  __shared__ u32 users[STAGES];
  const int chunks = (a.K + CHUNK - 1) / CHUNK, first = chunks * blockIdx.z / gridDim.z;
  const Pipeline pipeline = {a.arranged + (i64(blockIdx.y) * chunks + first) * SLOTS * TOKENS,
                             int(chunks * (blockIdx.z + 1) / gridDim.z) - first, shared_address(memory),
                             shared_address(barriers), users};
  wait_for_previous_kernel();
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; stage++) {
      users[stage] = 0;
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async;" ::"r"(pipeline.full + 8 * stage)
                   : "memory");
      pipeline.copy(stage, stage);
    }
  }

  const int row = 16 * (threadIdx.x / 32) + threadIdx.x % 32 / 4;
  float sums[SUMS] = {};
  const Weights weights = {*reinterpret_cast<Weights::Slots*>(memory + STAGES * STAGE_BYTES / 4),
                           {find_row(a, 0, blockIdx.x * ROWS + row), find_row(a, 0, blockIdx.x * ROWS + row + 8)},
                           u32(a.K),
                           u32(a.scale_k_shift)};
  multiply(pipeline, weights, first, sums);
  let_next_kernel_start();
  __syncthreads();  // the sums take the place of x
#pragma unroll
  for (int i = 0; i < SUMS; i++)
    memory[(i / 4 * 8 + 2 * (threadIdx.x % 4) + i % 2) * PITCH + row + 8 * (i / 2 % 2)] = sums[i];
  synchronize_cluster();
  store_sums(a, pipeline.stages, blockIdx.y * TOKENS, blockIdx.x * ROWS);
  synchronize_cluster();  // shared memory must outlive its last reader
}
