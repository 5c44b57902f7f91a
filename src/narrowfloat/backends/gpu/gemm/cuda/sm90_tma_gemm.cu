// out[M, N] = x[M, K] * w[N, K]^T on sm_90, for a few rows of x. The host prepends common.cuh, mma.cuh and
// sm90_common.cuh.
//
// TMA loads stages of the codes, their scales and x into a ring buffer in shared memory, and fills what is out of
// bounds with zeros. One producer thread issues the copies, and can afford only a few instructions per stage.
//
// The host defines ROW_WARPS, K_WARPS, STEPS, BLOCKS_PER_SM, STAGES and SCALE_ROW_SHIFT from Sm90TmaConfig.

constexpr int WARPS = ROW_WARPS * K_WARPS, BLOCK_ROWS = 16 * ROW_TILES * ROW_WARPS;
constexpr int CHUNKS = K_WARPS * STEPS, STAGE_K = CHUNKS * CHUNK;                              // per stage
constexpr int SCALE_BYTES = !FLOAT_SCALES ? CHUNK / BLOCK : SCALE_PER_CHUNK ? SCALE_SIZE : 0;  // per chunk
constexpr int SCALE_PITCH = CHUNKS * SCALE_BYTES > 16 ? CHUNKS * SCALE_BYTES : 16;             // TMA copies 16 or more

// The codes and x are stored as [panels][rows][128 bytes] with TMA's 128-byte swizzle, so that reads down a panel have
// no bank conflicts.
constexpr int CODE_PANELS = STAGE_K * BITS / 8 / 128, X_PANELS = 2 * STAGE_K / 128;
static_assert(STAGE_K * BITS / 8 % 128 == 0);

__device__ __forceinline__ u32 swizzled_offset(u32 n_rows, u32 row, u32 byte) {
  const u32 line = byte / 128 * n_rows + row;
  return 128 * line + (byte % 128 ^ line % 8 * 16);
}

struct alignas(1024) Stage {
  u8 codes[CODE_PANELS * BLOCK_ROWS * 128];
  u8 x[X_PANELS * TOKENS * 128];
  u8 scales[(BLOCK_ROWS - 1 >> SCALE_ROW_SHIFT) + 1][SCALE_PITCH];
};

// Returns the rows of x in a panel. Zero-filling the other rows would slow TMA, and their sums are not stored.
__device__ __forceinline__ u32 panel_tokens(const Arguments& a) { return min(int(a.M), TOKENS); }

struct Ring {
  Stage* stages;
  Barrier *full, *empty;
  u32 first, stop;  // this thread block's K tiles, each of which fills one stage
};

// L2 eviction policies. The codes are read once, and so should displace nothing.
enum class Policy : i64 { NORMAL = 0x1000000000000000, EVICT_FIRST = 0x12F0000000000000 };

// A TMA descriptor: an array as [panels][rows][bytes], and the box that one copy loads.
struct alignas(64) TensorMap {
  u8 opaque[128];

  __device__ void copy(void* to, u32 byte, u32 row, u32 panel, Barrier& barrier, Policy policy) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
        "l"(this), "r"(byte), "r"(row), "r"(panel), "r"(shared_address(&barrier)), "l"(i64(policy))
        : "memory");
  }

  __device__ void prefetch(u32 byte, u32 row, u32 panel, Policy policy) const {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;" ::"l"(this),
                 "r"(byte), "r"(row), "r"(panel), "l"(i64(policy)));
  }
};

struct Parameters {
  Arguments arguments;
  TENSOR_MAP_FIELDS  // defined from TensorMaps in parameters.py
};

// A stage needs only a few bytes of each row of scales, so all of them are prefetched in one faster request.
__device__ __forceinline__ void prefetch_scales(const Arguments& a, u32 row) {
  const u32 first = row >> SCALE_ROW_SHIFT, last = min(row + BLOCK_ROWS, u32(a.N)) - 1 >> SCALE_ROW_SHIFT;
  const u32 pitch = a.scale_row_stride * SCALE_SIZE, bytes = (last + 1 - first) * pitch;
  prefetch_range(a.scales + i64(first) * pitch, bytes);
}

__device__ __forceinline__ void produce(const Parameters& p, const Ring& ring) {
  const Arguments& a = p.arguments;
  const u32 row = blockIdx.x * BLOCK_ROWS, scale_row = row >> SCALE_ROW_SHIFT;
  const u32 bytes = sizeof(Stage::codes) + X_PANELS * 128 * panel_tokens(a) + (SCALE_BYTES ? sizeof(Stage::scales) : 0);
  const auto scale_byte = [](u32 k_tile) { return k_tile * CHUNKS * SCALE_BYTES & ~15; };
  asm volatile("prefetch.tensormap [%0];" ::"l"(&p.x));
#pragma unroll 1
  for (u32 k_tile = ring.first; k_tile < min(ring.first + 2, ring.stop); k_tile++) {
    p.codes.prefetch(0, row, k_tile * CODE_PANELS, Policy::EVICT_FIRST);
    if (SCALE_BYTES) p.scales.prefetch(scale_byte(k_tile), scale_row, 0, Policy::NORMAL);
  }
  wait_for_previous_kernel();

  // The next kernel is released before any thread block exits, or two of its blocks could land on the freed SM. It is
  // released late, so that what it prefetches is still in the cache when it is needed.
  const u32 release_at = ring.first + (ring.stop - ring.first) * 3 / 4;
  u32 slot = 0, parity = 1;
#pragma unroll 1
  for (u32 k_tile = ring.first; k_tile < ring.stop; k_tile++) {
    Stage& stage = ring.stages[slot];
    Barrier& full = ring.full[slot];
    ring.empty[slot].wait(parity);
    full.arrive_expect_tx(bytes);
    p.codes.copy(&stage.codes, 0, row, k_tile * CODE_PANELS, full, Policy::EVICT_FIRST);
    if (SCALE_BYTES) p.scales.copy(stage.scales, scale_byte(k_tile), scale_row, 0, full, Policy::NORMAL);
    if (SCALE_BYTES && k_tile == ring.first + 1) prefetch_scales(a, row);
    p.x.copy(&stage.x, 0, blockIdx.y * TOKENS, k_tile * X_PANELS, full, Policy::NORMAL);
    if (k_tile == release_at) let_next_kernel_start();
    if (++slot == STAGES) slot = 0, parity ^= 1;
  }
}

// The offsets within a stage of a thread's share of one chunk, for its first weight row and token.
struct StageOffsets {
  // With FP4, quad lanes 2 and 3 take the second half of their values first. Otherwise their reads of x would conflict.
  static constexpr bool SWAPS = BITS == 4 && !SCALE_PER_RUN;
  static constexpr int LOADS = SCALE_PER_RUN ? RUNS : 2;
  u32 codes[LOADS], x[RUNS], scales;

  __device__ void find(const Stage& stage, u32 tokens, int row, int chunk) {
    const int quad_lane = threadIdx.x % 4;
    const auto start = [&](int j) { return chunk * CHUNK + run_start(quad_lane, j ^ (SWAPS ? quad_lane & 2 : 0)); };
    const auto offset = [&](const u8* place) {
      u32 bytes = shared_address(place) - shared_address(&stage);
      asm volatile("" : "+r"(bytes));  // or the compiler would recompute it for every stage
      return bytes;
    };
#pragma unroll
    for (int i = 0; i < LOADS; i++)
      codes[i] = offset(stage.codes + swizzled_offset(BLOCK_ROWS, row, start(i * RUNS / LOADS) * BITS / 8));
#pragma unroll
    for (int j = 0; j < RUNS; j++) x[j] = offset(stage.x + swizzled_offset(tokens, threadIdx.x % 32 / 4, 2 * start(j)));
    scales = offset(stage.scales[row >> SCALE_ROW_SHIFT] + (4 * chunk + (SWAPS ? quad_lane : 0)) * SCALE_BYTES / 4);
  }

  template <typename T>
  static __device__ const T& at(const Stage& stage, u32 offset) {
    return *reinterpret_cast<const T*>(reinterpret_cast<const u8*>(&stage) + offset);
  }

  // Loads the fragment that is `rows_down` weight rows below the first. That is a multiple of 8.
  __device__ Fragment fragment(const Stage& stage, u32 k_tile, int rows_down) const {
    Fragment fragment = {};
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
      const u32 offset = codes[i] + 128 * rows_down;
      if constexpr (BITS == 8)
        set_words(fragment, i, at<uint4>(stage, offset));
      else if constexpr (SCALE_PER_RUN)
        fragment.words[i] = at<u32>(stage, offset);
      else {
        const uint2 words = at<uint2>(stage, offset);
        fragment.words[2 * i] = words.x, fragment.words[2 * i + 1] = words.y;
      }
    }
    const u32 offset = scales + k_tile * CHUNKS * SCALE_BYTES % 16 + SCALE_PITCH * (rows_down >> SCALE_ROW_SHIFT);
    if (SCALE_TYPE == E4M3)
      fragment.scales = __byte_perm(at<u16>(stage, offset), 0, threadIdx.x & 2 ? 0x01 : 0x10);
    else if (SCALE_IN_DECODE)
      fragment.scales = at<u8>(stage, offset);
    else if (SCALE_PER_RUN)
      fragment.scales = at<u32>(stage, offset);
    else if (SCALE_PER_CHUNK)
      fragment.scales = __float_as_uint(load_float(&at<u8>(stage, offset), 0, SCALE_TYPE));
    return fragment;
  }
};

__device__ __forceinline__ void consume(const Arguments& a, const Ring& ring, int k_warp, int row, Accumulators& sums) {
  StageOffsets offsets[STEPS];
#pragma unroll
  for (int step = 0; step < STEPS; step++)
    offsets[step].find(*ring.stages, panel_tokens(a), row, step * K_WARPS + k_warp);
  u32 slot = 0, parity = 0;
#pragma unroll 1
  for (u32 k_tile = ring.first; k_tile < ring.stop; k_tile++) {
    const Stage& stage = ring.stages[slot];
    ring.full[slot].wait(parity);
#pragma unroll
    for (const StageOffsets& chunk_offsets : offsets) {
      Fragment fragments[ROWS];
#pragma unroll
      for (int r = 0; r < ROWS; r++) fragments[r] = chunk_offsets.fragment(stage, k_tile, 8 * r);
      add_chunk(
          fragments, [&](int t, int j) { return chunk_offsets.at<uint4>(stage, chunk_offsets.x[j] + 128 * 8 * t); },
          sums);
    }
    __syncwarp();
    if (threadIdx.x % 32 == 0) ring.empty[slot].arrive();
    if (++slot == STAGES) slot = 0, parity ^= 1;
  }
}

// The grid is (weight tiles, token tiles, split-K).
extern "C" __global__ void __launch_bounds__(32 * WARPS + 32, BLOCKS_PER_SM)
    sm90_tma_gemm(const __grid_constant__ Parameters p) {
  const Arguments& a = p.arguments;
  extern __shared__ Stage stages[];  // reused for the sums
  __shared__ Barrier full[STAGES], empty[STAGES];
  __shared__ Epilogue<BLOCK_ROWS> epilogue;
  const u32 k_tiles = (u32(a.K) + STAGE_K - 1) / STAGE_K;
  const Ring ring = {stages, full, empty, k_tiles * blockIdx.z / gridDim.z, k_tiles * (blockIdx.z + 1) / gridDim.z};
  if (threadIdx.x < STAGES) full[threadIdx.x].init(1), empty[threadIdx.x].init(WARPS);
  __syncthreads();

  // Quads take rows in bit-reversed order, so that those that read at the same time use different banks.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), k_warp = warp % K_WARPS;
  const int row = warp / K_WARPS * 16 * ROW_TILES + (__brev(threadIdx.x % 32 / 4) >> 29);
  Accumulators sums = {};
  if (warp < WARPS) {
    if (threadIdx.x < BLOCK_ROWS) epilogue.prefetch(a, threadIdx.x);
    wait_for_previous_kernel();
    if (threadIdx.x < BLOCK_ROWS) epilogue.fetch(a, threadIdx.x);
    consume(a, ring, k_warp, row, sums);
  } else {
    if (elect_one()) produce(p, ring);
    __syncwarp();
    wait_for_previous_kernel();
  }

  __syncthreads();
  auto partial = reinterpret_cast<float (*)[TOKENS][epilogue.PITCH]>(stages);
#pragma unroll
  for (int r = 0; r < ROWS && warp < WARPS; r++) {
#pragma unroll
    for (int t = 0; t < 2 * TOKEN_TILES; t++) partial[k_warp][token_of(t)][row + 8 * r] = sums.of(r, t);
  }
  epilogue.store<K_WARPS, TOKENS>(a, partial[0][0], blockIdx.y * TOKENS, a.M);
}
