// out[M, N] = x[M, K] * w[N, K]^T on sm_90, for a few rows of x. It follows weights.cuh, mma.cuh and clusters.cuh.
//
// The copy engine brings stages of the codes, their scales and x into a ring in shared memory, with zeros beyond their
// ends. One thread drives it, and has no time for more than a few instructions a stage.
//
// The host defines ROW_WARPS and K_WARPS (how the other warps split a stage), STEPS (a warp's chunks in one), STAGES,
// RESIDENT (thread blocks on a multiprocessor) and SCALE_ROW_SHIFT.

constexpr int WARPS = ROW_WARPS * K_WARPS, BLOCK_ROWS = 16 * TILES * ROW_WARPS;
constexpr int CHUNKS = K_WARPS * STEPS, SPAN = CHUNKS * CHUNK;  // of a stage
constexpr int SCALE_BYTES = !SCALES_CHUNKS ? CHUNK / BLOCK : SCALES_VARY ? SCALE_SIZE : 0;  // of a chunk
constexpr int SCALE_PITCH = CHUNKS * SCALE_BYTES > 16 ? CHUNKS * SCALE_BYTES : 16;          // a copy takes 16 or more

// The codes and x are in panels, [panels][rows][128 bytes]. The copy engine shuffles the vectors of each such line by
// its number, so that reads down a panel have no bank conflicts.
constexpr int CODE_PANELS = SPAN * BITS / 8 / 128, X_PANELS = 2 * SPAN / 128;
static_assert(SPAN * BITS / 8 % 128 == 0);

__device__ __forceinline__ u32 in_panels(u32 n_rows, u32 row, u32 byte) {
  const u32 line = byte / 128 * n_rows + row;
  return 128 * line + (byte % 128 ^ line % 8 * 16);
}

struct alignas(1024) Stage {
  u8 codes[CODE_PANELS * BLOCK_ROWS * 128];
  u8 x[X_PANELS * TOKENS * 128];
  u8 scales[(BLOCK_ROWS - 1 >> SCALE_ROW_SHIFT) + 1][SCALE_PITCH];
};

// The rows of x in a panel. Filling the rest with zeros would slow the copy engine, and their sums are not stored.
__device__ __forceinline__ u32 panel_tokens(const Arguments& a) { return min(int(a.M), TOKENS); }

struct Ring {
  Stage* stages;
  Barrier *full, *empty;
  u32 first, stop;  // this thread block's spans of K
};

// How the L2 cache is to treat what is copied. The codes are read once, and so should displace nothing.
enum class Policy : i64 { NORMAL = 0x1000000000000000, EVICT_FIRST = 0x12F0000000000000 };

// Describes an array to the copy engine, as [panels][rows][bytes], and the box of it that one copy takes.
struct alignas(64) Map {
  u8 opaque[128];

  __device__ void copy(void* to, u32 byte, u32 row, u32 panel, Barrier& barrier, Policy policy) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
        "l"(this), "r"(byte), "r"(row), "r"(panel), "r"(shared_address(&barrier)), "l"(i64(policy))
        : "memory");
  }

  __device__ void warm_up(u32 byte, u32 row, u32 panel, Policy policy) const {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;" ::"l"(this),
                 "r"(byte), "r"(row), "r"(panel), "l"(i64(policy)));
  }
};

struct Parameters {
  Arguments arguments;
  Map codes, scales, x;
};

// A stage takes a few bytes of each row of scales, which memory serves more slowly than all of them at once.
__device__ __forceinline__ void prefetch_scales(const Arguments& a, u32 row) {
  const u32 first = row >> SCALE_ROW_SHIFT, last = min(row + BLOCK_ROWS, u32(a.N)) - 1 >> SCALE_ROW_SHIFT;
  const u32 pitch = a.scale_row_stride * SCALE_SIZE, bytes = (last + 1 - first) * pitch;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(a.scales + i64(first) * pitch), "r"(bytes));
}

__device__ __forceinline__ void fill(const Parameters& p, const Ring& ring) {
  const Arguments& a = p.arguments;
  const u32 row = blockIdx.x * BLOCK_ROWS, scale_row = row >> SCALE_ROW_SHIFT;
  const u32 bytes = sizeof(Stage::codes) + X_PANELS * 128 * panel_tokens(a) + (SCALE_BYTES ? sizeof(Stage::scales) : 0);
  const auto scale_byte = [](u32 span) { return span * CHUNKS * SCALE_BYTES & ~15; };
  asm volatile("prefetch.tensormap [%0];" ::"l"(&p.x));
#pragma unroll 1
  for (u32 span = ring.first; span < min(ring.first + 2, ring.stop); span++) {
    p.codes.warm_up(0, row, span * CODE_PANELS, Policy::EVICT_FIRST);
    if (SCALE_BYTES) p.scales.warm_up(scale_byte(span), scale_row, 0, Policy::NORMAL);
  }
  wait_for_previous_kernel();

  // The next kernel starts before any thread block has left, or two of its own could share that multiprocessor. It
  // starts late, so that what it prefetches is still in the cache when it is wanted.
  const u32 hand_over = ring.first + (ring.stop - ring.first) * 3 / 4;
  u32 slot = 0, parity = 1;
#pragma unroll 1
  for (u32 span = ring.first; span < ring.stop; span++) {
    Stage& stage = ring.stages[slot];
    Barrier& full = ring.full[slot];
    ring.empty[slot].wait(parity);
    full.arrive_expecting(bytes);
    p.codes.copy(&stage.codes, 0, row, span * CODE_PANELS, full, Policy::EVICT_FIRST);
    if (SCALE_BYTES) p.scales.copy(stage.scales, scale_byte(span), scale_row, 0, full, Policy::NORMAL);
    if (SCALE_BYTES && span == ring.first + 1) prefetch_scales(a, row);
    p.x.copy(&stage.x, 0, blockIdx.y * TOKENS, span * X_PANELS, full, Policy::NORMAL);
    if (span == hand_over) let_next_kernel_start();
    if (++slot == STAGES) slot = 0, parity ^= 1;
  }
}

// Where in a stage a thread finds its share of one chunk, for its first weight row and token.
struct Places {
  // With FP4, members 2 and 3 take the second half of their values first. Otherwise their reads of x would conflict.
  static constexpr bool SWAPS = BITS == 4 && !SCALES_RUNS;
  static constexpr int LOADS = SCALES_RUNS ? RUNS : 2;
  u32 codes[LOADS], x[RUNS], scales;

  __device__ void find(const Stage& stage, u32 tokens, int row, int chunk) {
    const int member = threadIdx.x % 4;
    const auto start = [&](int j) { return chunk * CHUNK + run_start(member, j ^ (SWAPS ? member & 2 : 0)); };
    const auto offset = [&](const u8* place) {
      u32 bytes = shared_address(place) - shared_address(&stage);
      asm volatile("" : "+r"(bytes));  // or the compiler would work it out again for every stage
      return bytes;
    };
#pragma unroll
    for (int i = 0; i < LOADS; i++)
      codes[i] = offset(stage.codes + in_panels(BLOCK_ROWS, row, start(i * RUNS / LOADS) * BITS / 8));
#pragma unroll
    for (int j = 0; j < RUNS; j++) x[j] = offset(stage.x + in_panels(tokens, threadIdx.x % 32 / 4, 2 * start(j)));
    scales = offset(stage.scales[row >> SCALE_ROW_SHIFT] + (4 * chunk + (SWAPS ? member : 0)) * SCALE_BYTES / 4);
  }

  template <typename T>
  static __device__ const T& at(const Stage& stage, u32 offset) {
    return *reinterpret_cast<const T*>(reinterpret_cast<const u8*>(&stage) + offset);
  }

  // Of the weight row so many further down, a multiple of 8.
  __device__ Piece piece(const Stage& stage, u32 span, int down) const {
    Piece piece = {};
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
      const u32 offset = codes[i] + 128 * down;
      if constexpr (BITS == 8) set_words(piece, i, at<uint4>(stage, offset));
      else if constexpr (SCALES_RUNS) piece.words[i] = at<u32>(stage, offset);
      else {
        const uint2 words = at<uint2>(stage, offset);
        piece.words[2 * i] = words.x, piece.words[2 * i + 1] = words.y;
      }
    }
    const u32 offset = scales + span * CHUNKS * SCALE_BYTES % 16 + SCALE_PITCH * (down >> SCALE_ROW_SHIFT);
    if (SCALE_TYPE == E4M3) piece.scales = __byte_perm(at<u16>(stage, offset), 0, threadIdx.x & 2 ? 0x01 : 0x10);
    else if (SCALES_WEIGHTS) piece.scales = at<u8>(stage, offset);
    else if (SCALES_RUNS) piece.scales = at<u32>(stage, offset);
    else if (SCALES_VARY) piece.scales = __float_as_uint(load_float(&at<u8>(stage, offset), 0, SCALE_TYPE));
    return piece;
  }
};

__device__ __forceinline__ void multiply(const Arguments& a, const Ring& ring, int share, int row, Sums& sums) {
  Places places[STEPS];
#pragma unroll
  for (int step = 0; step < STEPS; step++)
    places[step].find(*ring.stages, panel_tokens(a), row, step * K_WARPS + share);
  u32 slot = 0, parity = 0;
#pragma unroll 1
  for (u32 span = ring.first; span < ring.stop; span++) {
    const Stage& stage = ring.stages[slot];
    ring.full[slot].wait(parity);
#pragma unroll
    for (const Places& own : places) {
      Piece pieces[ROWS];
#pragma unroll
      for (int r = 0; r < ROWS; r++) pieces[r] = own.piece(stage, span, 8 * r);
      add_chunk(pieces, [&](int t, int j) { return own.at<uint4>(stage, own.x[j] + 128 * 8 * t); }, sums);
    }
    __syncwarp();
    if (threadIdx.x % 32 == 0) ring.empty[slot].arrive();
    if (++slot == STAGES) slot = 0, parity ^= 1;
  }
}

// The grid is (weight tiles, token tiles, parts of K).
extern "C" __global__ void __launch_bounds__(32 * WARPS + 32, RESIDENT) staged(const __grid_constant__ Parameters p) {
  const Arguments& a = p.arguments;
  extern __shared__ Stage stages[];  // and later the sums
  __shared__ Barrier full[STAGES], empty[STAGES];
  __shared__ Finish<BLOCK_ROWS> finish;
  const u32 spans = (u32(a.K) + SPAN - 1) / SPAN;
  const Ring ring = {stages, full, empty, spans * blockIdx.z / gridDim.z, spans * (blockIdx.z + 1) / gridDim.z};
  if (threadIdx.x < STAGES) full[threadIdx.x].set_up(1), empty[threadIdx.x].set_up(WARPS);
  __syncthreads();

  // Groups take rows in bit-reversed order, so that those that read together find them in different banks.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), share = warp % K_WARPS;
  const int row = warp / K_WARPS * 16 * TILES + (__brev(threadIdx.x % 32 / 4) >> 29);
  Sums sums = {};
  if (warp < WARPS) {
    if (threadIdx.x < BLOCK_ROWS) finish.warm_up(a, threadIdx.x);
    wait_for_previous_kernel();
    if (threadIdx.x < BLOCK_ROWS) finish.fetch(a, threadIdx.x);
    multiply(a, ring, share, row, sums);
  } else {
    if (is_elected()) fill(p, ring);
    __syncwarp();
    wait_for_previous_kernel();
  }

  __syncthreads();
  auto partial = reinterpret_cast<float(*)[TOKENS][finish.PITCH]>(stages);
#pragma unroll
  for (int r = 0; r < ROWS && warp < WARPS; r++) {
#pragma unroll
    for (int t = 0; t < 2 * TOKEN_TILES; t++) partial[share][token_of(t)][row + 8 * r] = sums.of(r, t);
  }
  finish.store<K_WARPS, TOKENS>(a, partial[0][0]);
}
