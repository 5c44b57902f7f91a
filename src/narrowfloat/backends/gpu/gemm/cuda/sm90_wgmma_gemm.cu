// out[M, N] = x[M, K] * w[N, K]^T on sm_90, for many rows of x. The host prepends common.cuh and sm90_common.cuh.
//
// wgmma takes the weights from registers, where they are decoded, and the tokens from shared memory. `pack_x` first
// rewrites x in its shared memory layout, so that one bulk copy loads a chunk.
//
// The host defines TOKENS, STAGES, PREFETCH_DEPTH, BLOCKS_PER_SM, GROUPED and RESCALES from Sm90WgmmaConfig, and the
// parts of the wgmma instruction that depend on TOKENS.

constexpr int WARPS = 8;          // _WGMMA_WARPS in configs.py
constexpr int ROWS = 16 * WARPS;  // a warpgroup takes 64 weight rows
constexpr int SLOTS = 4 * RUNS;   // a chunk of x is [SLOTS][TOKENS] of 16 bytes: one pair for each lane of a quad
constexpr int SUMS = TOKENS / 2;
using Stage = uint4[SLOTS * TOKENS];
static_assert(!SCALE_PER_RUN && !(RESCALES && X_IS_FP16));

// Float scales that change along K need a second set of sums, for one chunk. RESCALES does without: a scale's power of
// two multiplies the weights, and the sums are kept in units of the rest of it.
constexpr bool CHUNK_SUMS = SCALE_PER_CHUNK && !RESCALES;

// Up to TOKENS rows of x, from `first`. In a grouped GEMM they belong to one expert, or to none if that is out of
// range.
struct alignas(16) TokenTile {
  int expert, first, stop;
};

// In a grouped GEMM, `pack_x` lists the tiles after the chunks of x.
__device__ __forceinline__ TokenTile* listed_tile(const Arguments& a) {
  const i64 chunks = gridDim.y * ((a.K + CHUNK - 1) / CHUNK);
  return reinterpret_cast<TokenTile*>(a.packed_x + chunks * SLOTS * TOKENS) + blockIdx.y;
}

// Counts each group's tiles up to tile `blockIdx.y`, which may be beyond the last and then has no rows. The rows before
// the first expert and after the last are groups too.
__device__ __forceinline__ TokenTile find_tile(const Arguments& a) {
  const int lane = threadIdx.x % 32, groups = a.groups;
  int index = blockIdx.y;
  for (int first = -1; first <= groups; first += 32) {
    const int g = first + lane;
    const int start = g < 0 ? 0 : g > groups ? a.M : group_start(a, g), stop = g < groups ? group_start(a, g + 1) : a.M;
    const int own = (max(stop - start, 0) + TOKENS - 1) / TOKENS;
    int so_far = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int lower = __shfl_up_sync(~0u, so_far, distance);
      if (lane >= distance) so_far += lower;
    }
    if (const int found = __ffs(__ballot_sync(~0u, index < so_far))) {
      const int row = start + (index - so_far + own) * TOKENS;
      return {first + found - 1, __shfl_sync(~0u, row, found - 1), __shfl_sync(~0u, stop, found - 1)};
    }
    index -= __shfl_sync(~0u, so_far, 31);
  }
  return {};
}

// The grid is (chunks, token tiles). Tokens beyond the tile's and values beyond K are zero.
extern "C" __global__ void pack_x(const Arguments a) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const TokenTile tile = GROUPED ? find_tile(a) : TokenTile{0, int(blockIdx.y * TOKENS), int(a.M)};
  if (GROUPED && blockIdx.x == 0 && threadIdx.x == 0) *listed_tile(a) = tile;
  if (tile.first >= tile.stop) return;
  uint4* image = a.packed_x + (i64(blockIdx.y) * gridDim.x + blockIdx.x) * SLOTS * TOKENS;
  const int j = threadIdx.x % RUNS, tile_token = threadIdx.x / RUNS, token = tile.first + tile_token;
  u32 pairs[4][4];
#pragma unroll
  for (int quad_lane = 0; quad_lane < 4; quad_lane++) {
    const int start = blockIdx.x * CHUNK + run_start(quad_lane, j);
    permute_x(token < tile.stop && start < a.K ? a.x[(token * a.K + start) / 8] : uint4{}, pairs[quad_lane]);
  }
#pragma unroll
  for (int i = 0; i < 4; i++)
    image[(4 * j + i) * TOKENS + tile_token] = {pairs[0][i], pairs[1][i], pairs[2][i], pairs[3][i]};
}

// Keeps the compiler from moving work on registers past the asynchronous instructions that use them.
template <int N, typename T>
__device__ __forceinline__ void fence_registers(T* values) {
#pragma unroll
  for (int i = 0; i < N; i++) {
    if constexpr (T(0.5) == 0)
      asm volatile("" : "+r"(values[i]));
    else
      asm volatile("" : "+f"(values[i]));
  }
}

// Issues an asynchronous wgmma over 16 values of K: pairs i and i + 1 of both rows' runs, times two slots of x.
__device__ __forceinline__ void wgmma(float* d, const u32 (*w)[4], int i, unsigned long long descriptor,
                                      bool accumulate) {
#define WGMMA(TYPE)                                                                                            \
  asm volatile(                                                                                                \
      "{ .reg .pred adds; setp.ne.b32 adds, " ACCUMULATE_NAME ", 0; wgmma.mma_async.sync.aligned." WGMMA_SHAPE \
      ".f32." TYPE "." TYPE " " SUM_NAMES ", " INPUT_NAMES ", adds, 1, 1, 0; }"                                \
      : SUM_OPERANDS                                                                                           \
      : "r"(w[0][i]), "r"(w[1][i]), "r"(w[0][i + 1]), "r"(w[1][i + 1]), "l"(descriptor), "r"(int(accumulate)))
  if constexpr (X_IS_FP16)
    WGMMA("f16");
  else
    WGMMA("bf16");
}

// Adds a chunk's dot products to the sums. If CHUNK_SUMS, it overwrites the sums instead.
__device__ __forceinline__ void multiply_chunk(float* sums, u32 (*w)[2][4], u32 image) {
  // Matrices of 8 tokens by 16 bytes lie TOKENS * 16 bytes apart along K and 128 along the tokens, in units of 16.
  const u32 low = (image & 0x3FFFF) >> 4 | TOKENS << 16;
  fence_registers<SUMS>(sums), fence_registers<8 * RUNS>(&w[0][0][0]);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int slot = 0; slot < SLOTS; slot += 2)
    wgmma(sums, w[slot / 4], slot % 4, 8ull << 32 | (low + slot * TOKENS), !CHUNK_SUMS || slot > 0);
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  fence_registers<SUMS>(sums);
}

// The ring buffer of chunks of x. There is no producer warp, which would cost the others a third of their registers.
struct Pipeline {
  const uint4* source;
  int n_chunks;
  Stage* stages;
  Barrier* full;
  u32* n_finished;  // for each stage, how many warps have finished with it so far

  __device__ void copy(int chunk, u32 stage) const {
    if (chunk >= n_chunks) return;
    full[stage].arrive_expect_tx(sizeof(Stage));
    bulk_copy(stages[stage], source + i64(chunk) * SLOTS * TOKENS, sizeof(Stage), full[stage]);
  }

  // The last warp to finish with a chunk starts the copy of the one that takes its place.
  __device__ void release(int chunk, u32 stage) const {
    if (threadIdx.x % 32 == 0 && atomicInc(n_finished + stage, WARPS - 1) == WARPS - 1) copy(chunk + STAGES, stage);
    __syncwarp();
  }
};

// The ring buffer of weights in flight. Each thread has its own slots, so no barrier is needed. It uses cp.async
// because with plain loads, waiting for the oldest also waits for the newest.
struct WeightRing {
  static constexpr int VECTORS = BITS / 4;
  using Slot = uint4[2][VECTORS][32 * WARPS];
  Slot* slots;
  Row rows[2];
  u32 K, scale_shift;

  __device__ void request(int slot, u32 k, bool exists) const {
#pragma unroll
    for (int h = 0; h < 2 && exists; h++) {
#pragma unroll
      for (int v = 0; v < VECTORS; v++) {
        const u8* from = rows[h].codes + clamp_to_row(k + run_start(threadIdx.x % 4, 2 * v), K) / (8 / BITS);
        const u32 to = shared_address(&slots[slot][h][v][threadIdx.x]);
        asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
      }
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  __device__ void take(int slot, Fragment* fragments) const {
    asm volatile("cp.async.wait_group %0;" ::"n"(PREFETCH_DEPTH - 1) : "memory");
#pragma unroll
    for (int i = 0; i < 2 * VECTORS; i++) set_words(fragments[i % 2], i / 2, slots[slot][i % 2][i / 2][threadIdx.x]);
  }

  // Scales are loaded a chunk ahead, so they must be in the cache by then.
  __device__ void load(u32 k, u32* scales) const {
#pragma unroll
    for (int h = 0; h < 2; h++) scales[h] = load_scales(rows[h], k, K, scale_shift);
    if (FLOAT_SCALES || k % (32 * BLOCK)) return;
#pragma unroll
    for (int h = 0; h < 2; h++) prefetch_l2(scale_of(rows[h], min(k + 32 * BLOCK * (1 + threadIdx.x % 2), K - 32), 0));
  }
};

template <bool LARGE>
__device__ __forceinline__ void decode_rows(const Fragment* fragments, u32 (*w)[2][4]) {
#pragma unroll
  for (int i = 0; i < 2 * RUNS; i++) decode<LARGE>(fragments[i % 2], i / 2, w[i / 2][i % 2]);
}

// Decodes the weights with as much of their scales as is exact in bfloat16, and converts the sums to the new units.
__device__ __forceinline__ void decode_and_rescale(const Fragment* fragments, u32 (*w)[2][4], float* units,
                                                   float* sums) {
  float ratios[2];
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const float scale = __uint_as_float(fragments[h].scales);
    const u32 exponent = min(max(fragments[h].scales >> 23 & 0xFF, 64u), 134u);  // from 2^-63 to 2^7
    const bool is_ordinary = scale != 0 && isfinite(scale);
    const float unit = is_ordinary ? scale * __uint_as_float(254 - exponent << 23) : units[h];
    const u32 multiplier = is_ordinary ? (exponent + 120) * 0x00800080 : pack_pair(scale, scale);
    ratios[h] = units[h] / unit, units[h] = unit;
#pragma unroll
    for (int j = 0; j < RUNS; j++) {
      unpack_run(fragments[h], j, w[j][h]);
#pragma unroll
      for (int i = 0; i < 4; i++) w[j][h][i] = mul_x2(w[j][h][i], multiplier);
    }
  }
#pragma unroll
  for (int i = 0; i < SUMS; i++) sums[i] *= ratios[i / 2 % 2];
}

// Accumulates this thread's two weight rows, starting at chunk `first`. Sum i belongs to row i / 2 % 2.
__device__ __forceinline__ void mainloop(const Pipeline& pipeline, const WeightRing& weights, int first, float* sums) {
  float chunk_sums[CHUNK_SUMS ? SUMS : 1] = {}, scales[2] = {}, units[2] = {1, 1};
  u32 nans[2] = {}, next_scales[2], stage = 0, parity = 0, slot = 0;
  weights.load(first * CHUNK, next_scales);
#pragma unroll 1
  for (int c = 0; c < pipeline.n_chunks; c++) {
    // One warpgroup decodes while another multiplies. Overlapping the two within one makes ptxas serialise them all.
    Fragment fragments[2];
    u32 w[RUNS][2][4];
    weights.take(slot, fragments);
    fragments[0].scales = next_scales[0], fragments[1].scales = next_scales[1];
    weights.load((first + min(c + 1, pipeline.n_chunks - 1)) * CHUNK, next_scales);
    if (RESCALES)
      decode_and_rescale(fragments, w, units, sums);
    else if (has_large_scale<2>(fragments))
      decode_rows<true>(fragments, w);
    else
      decode_rows<false>(fragments, w);
#pragma unroll
    for (int h = 0; h < 2; h++) detect_nans(fragments[h], nans[h]), scales[h] = __uint_as_float(fragments[h].scales);
    weights.request(slot, (first + c + PREFETCH_DEPTH) * CHUNK, c + PREFETCH_DEPTH < pipeline.n_chunks);

    pipeline.full[stage].wait(parity);
    multiply_chunk(CHUNK_SUMS ? chunk_sums : sums, w, shared_address(pipeline.stages[stage]));
    pipeline.release(c, stage);
#pragma unroll
    for (int i = 0; i < (CHUNK_SUMS ? SUMS : 0); i++) sums[i] += chunk_sums[i] * scales[i / 2 % 2];
    if (++stage == STAGES) stage = 0, parity ^= 1;
    if (++slot == PREFETCH_DEPTH) slot = 0;
  }
#pragma unroll
  for (int i = 0; i < SUMS; i++) sums[i] = propagate_nans(nans[i / 2 % 2], sums[i] * units[i / 2 % 2]);
}

__device__ __forceinline__ void store_zeros(const Arguments& a, const TokenTile& tile) {
  for (int i = threadIdx.x; i < min(tile.stop - tile.first, TOKENS) * ROWS; i += 32 * WARPS) {
    const int row = blockIdx.x * ROWS + i % ROWS;
    if (row < a.N) store_float(a.out, (tile.first + i / ROWS) * a.N + row, a.out_type, 0);
  }
}

// The grid is (weight tiles, token tiles, split-K). Each split has at least one chunk. A grouped GEMM has one split.
extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS_PER_SM) sm90_wgmma_gemm(const Arguments a) {
  extern __shared__ __align__(128) Stage stages[];  // followed by the weight ring; reused for the sums
  __shared__ Barrier full[STAGES];
  __shared__ u32 n_finished[STAGES];
  __shared__ Epilogue<ROWS> epilogue;
  const u32 K = a.K, chunks = (K + CHUNK - 1) / CHUNK, first = chunks * blockIdx.z / gridDim.z;
  const Pipeline pipeline = {a.packed_x + (i64(blockIdx.y) * chunks + first) * SLOTS * TOKENS,
                             int(chunks * (blockIdx.z + 1) / gridDim.z - first), stages, full, n_finished};
  const int row = 16 * (threadIdx.x / 32) + threadIdx.x % 32 / 4;
  TokenTile tile = {0, int(blockIdx.y * TOKENS), int(a.M)};
  if (GROUPED) {
    wait_for_previous_kernel();
    tile = *listed_tile(a);
    if (tile.first >= tile.stop) return;
    if (tile.expert < 0 || tile.expert >= a.groups) return store_zeros(a, tile);
  }
  const WeightRing weights = {
      reinterpret_cast<WeightRing::Slot*>(stages + STAGES),
      {find_row(a, tile.expert, blockIdx.x * ROWS + row), find_row(a, tile.expert, blockIdx.x * ROWS + row + 8)},
      K,
      u32(a.scale_k_shift)};

  wait_for_previous_kernel();
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; stage++)
      n_finished[stage] = 0, full[stage].init(1), pipeline.copy(stage, stage);
  }
#pragma unroll
  for (int d = 0; d < PREFETCH_DEPTH; d++) weights.request(d, (first + d) * CHUNK, d < pipeline.n_chunks);
  if (threadIdx.x < ROWS) epilogue.fetch(a, threadIdx.x, tile.expert);
  __syncthreads();

  float sums[SUMS] = {};
  mainloop(pipeline, weights, first, sums);
  let_next_kernel_start();
  __syncthreads();
  auto partial = reinterpret_cast<float (*)[epilogue.PITCH]>(stages);
#pragma unroll
  for (int i = 0; i < SUMS; i++) partial[i / 4 * 8 + 2 * (threadIdx.x % 4) + i % 2][row + 8 * (i / 2 % 2)] = sums[i];
  epilogue.store<1, TOKENS>(a, partial[0], tile.first, tile.stop);
}
