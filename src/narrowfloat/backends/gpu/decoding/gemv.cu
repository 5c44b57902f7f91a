// Multiplies one vector by up to three weights, with the norm before them and the gate or the residual after them. The
// host prepends common.cuh, and defines WARPS and the fields of `Shape` in gemv.py as macros. BITS may also be 16, for
// a weight of the type of x.
//
// A tile is 16 weight rows, and an item is ITEM_K columns of a tile. The warps of a thread block take its items in
// turn, and load them straight into registers. Weights do not change during a step, so the first items are loaded while
// the previous kernel is still running.
//
// The tensor cores multiply by 8 columns, and a single vector needs only one. So with FP4, each 32 values of an item
// get a column of their own. That gives separate sums for each block, and the scales multiply those and not every
// weight.

struct Weight {
  WEIGHT_FIELDS  // declared from Weight in gemv.py
};

struct Parameters {
  Arguments arguments;
  Weight weights[3];
};

enum Ending { STORE, GATE, ADD };

constexpr int THREADS = 32 * WARPS, STEPS = BITS == 4 ? 2 : 1, ITEM_K = STEPS * CHUNK,
              TILE_ITEMS = (WIDTH + ITEM_K - 1) / ITEM_K;
constexpr int DEPTH = BITS == 16 ? 1 : 2;                     // the items that a warp keeps in flight
constexpr int SUMMED = EXPERTS && ENDING == ADD ? TOP_K : 1;  // the tiles, one for each expert, that share an output
constexpr int VECTORS = TILE_ITEMS * ITEM_K / 8, OWN_VECTORS = (SUMMED * VECTORS + THREADS - 1) / THREADS;

// The unpacked codes are used without correcting their exponent's bias. x makes up for a part of it, so that no product
// underflows, and the sums for the rest.
constexpr float X_FACTOR = X_IS_FP16 || BITS == 16 ? 1 : 0x1p63f;
constexpr float SUM_FACTOR = BITS == 16  ? 1
                             : X_IS_FP16 ? (BITS == 4 ? 0x1p14f : 0x1p8f)
                             : BITS == 4 ? 0x1p63f
                                         : 0x1p57f;

// What the thread that finishes a weight row needs.
struct Output {
  int index;  // negative if the row is only padding
  float factor, bias;
};

struct Shared {
  uint4 x[SUMMED * VECTORS];
  Row rows[MAX_TILES * 16];
  Output outputs[MAX_TILES * 16];
  float sums[MAX_TILES][WARPS][16];
  float squares[WARPS];
  float logits[EXPERTS + 1], expert_weights[TOP_K];
  int experts[TOP_K];
};

__device__ __forceinline__ float sigmoid(float value) { return 1 / (1 + __expf(-value)); }

// Finds the TOP_K experts and their weights. Of two equal logits, the first wins.
__device__ __forceinline__ void route(const Arguments& a, Shared& shared) {
  for (int e = threadIdx.x; e < EXPERTS; e += THREADS) shared.logits[e] = load_float(a.router_logits, e, X_TYPE);
  if (threadIdx.x < TOP_K) shared.experts[threadIdx.x] = 0;  // NaNs leave ranks unused
  __syncthreads();
  for (int first = 0; first < EXPERTS; first += THREADS / 4) {  // a quad ranks each logit
    const int e = first + threadIdx.x / 4;
    const float own = shared.logits[min(e, EXPERTS - 1)];
    float rank = 0;
#pragma unroll 8
    for (int other = threadIdx.x % 4; other < EXPERTS; other += 4)
      rank += shared.logits[other] > own || (shared.logits[other] == own && other < e);
    rank = warp_sum<4>(rank);
    if (e < EXPERTS && rank < TOP_K) shared.experts[int(rank)] = e;
  }
  __syncthreads();
  if (ENDING != ADD) return;
  if (threadIdx.x < 32) {
    const float top = shared.logits[shared.experts[0]];
    const float chosen = threadIdx.x < TOP_K ? __expf(shared.logits[shared.experts[threadIdx.x]] - top) : 0;
    float all = 0;
    for (int e = threadIdx.x; e < EXPERTS; e += 32) all += __expf(shared.logits[e] - top);
    const float total = warp_sum(a.normalizes ? chosen + 0 * all : all);  // any NaN must reach the output
    if (threadIdx.x < TOP_K) shared.expert_weights[threadIdx.x] = chosen / total;
  }
  __syncthreads();
}

// Finds this thread's weight row, which is row `threadIdx.x % 16` of the thread block's tile `threadIdx.x / 16`.
__device__ __forceinline__ Output locate(const Parameters& p, Shared& shared) {
  const int local = threadIdx.x / 16;
  int tile = blockIdx.x + local / SUMMED * gridDim.x, slot = local % SUMMED, part = 0, row, first_output = 0;
  if (ENDING == GATE) {  // a tile is 8 rows of the gate and the same 8 of the up projection
    const int n = p.arguments.outputs, tiles_per_expert = (n + 7) / 8;
    if (EXPERTS) slot = tile / tiles_per_expert, first_output = slot * n;
    part = threadIdx.x % 16 / 8, row = (tile - slot * tiles_per_expert) * 8 + threadIdx.x % 8;
  } else {
    for (int tiles; part < 2 && tile >= (tiles = (int(p.weights[part].N) + 15) / 16); part++)
      tile -= tiles, first_output += p.weights[part].N;
    row = tile * 16 + threadIdx.x % 16;
  }
  const Weight& w = p.weights[part];
  const int n = ENDING == GATE ? p.arguments.outputs : w.N, expert = EXPERTS ? shared.experts[slot] : 0;
  const int clamped = min(row, n - 1);
  shared.rows[threadIdx.x] = find_row(w, expert, w.first_row + clamped);
  float factor = w.tensor_scale ? w.tensor_scale[expert * w.tensor_scale_stride] : 1;
  if (EXPERTS && ENDING == ADD) factor *= shared.expert_weights[slot];
  return {row < n ? first_output + row : -1, factor, w.bias ? load_float(w.bias, clamped, X_TYPE) : 0};
}

// This thread's share of an item, for rows `quad` and `quad + 8`.
struct Item {
  Fragment chunks[STEPS][2];
  u32 scales[2];  // with FP4, those of the 64 values whose sums this thread gets

  // Places beyond the row's end are mapped into its last 64 values, and are then multiplied by zeros.
  static __device__ u32 clamped(u32 k) { return RAGGED_K && k >= WIDTH ? WIDTH - 64 + k % 64 : k; }

  __device__ void fetch(const Arguments& a, const Shared& shared, u32 item) {
    const u32 tile = item / TILE_ITEMS, first = item % TILE_ITEMS * ITEM_K, quad_lane = threadIdx.x % 4;
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const Row row = shared.rows[16 * tile + 8 * h + threadIdx.x % 32 / 4];
      __builtin_assume(__isGlobal(row.scales));
#pragma unroll
      for (int i = 0; i < STEPS * BITS / 4; i++) {
        const u32 own = first + quad_lane * 128 / BITS, ahead = i * 512 / BITS;
        const u8* from = RAGGED_K ? row.codes + clamped(own + ahead) * BITS / 8 : row.codes + own * BITS / 8 + 64 * i;
        set_words(chunks[i % STEPS][h], i / STEPS, load_streaming(from));
      }
      const u8* from = row.scales + clamped(first + 64 * quad_lane) / BLOCK;
      if (BITS == 8) scales[h] = load_scales(row, first, WIDTH, a.scale_k_shift);
      if (SCALE_TYPE == E8M0) scales[h] = __ldg(reinterpret_cast<const u16*>(from));
      if (SCALE_TYPE == E4M3) scales[h] = __ldg(reinterpret_cast<const u32*>(from));
    }
  }

  // `x` holds this thread's runs of its column. With FP4, the first chunk's sums are in columns 0 to 3, and the
  // second's in 4 to 7. NVFP4's two blocks in each 32 values are summed apart.
  __device__ void multiply(const uint4* x, float* sums) const {
    float d[STEPS][2][4] = {};
#pragma unroll
    for (int j = 0; j < RUNS; j++) {
#pragma unroll
      for (int step = 0; step < STEPS; step++) {
        u32 w[2][4];
#pragma unroll
        for (int h = 0; h < 2; h++) unpack_run(chunks[step][h], j, w[h]);
        float* to = d[step][SCALE_TYPE == E4M3 && j >= 2];
        mma(to, w[0][0], w[1][0], w[0][1], w[1][1], x[j].x, x[j].y);
        mma(to, w[0][2], w[1][2], w[0][3], w[1][3], x[j].z, x[j].w);
      }
    }
#pragma unroll
    for (int h = 0; h < 2; h++) {
      u32 nans = 0;
      detect_nans(chunks[0][h], nans);
      if (BITS == 16) sums[h] += d[0][0][2 * h];
      if (BITS == 8) sums[h] += d[0][0][2 * h] * __uint_as_float(nans & 0x80808080 ? 0x7FC00000 : scales[h]);
#pragma unroll
      for (int c = 0; c < (BITS == 4 ? 2 : 0); c++) {
        const auto own = [&](int block) {
          return threadIdx.x & 2 ? d[STEPS - 1][block][2 * h + c] : d[0][block][2 * h + c];
        };
        if (SCALE_TYPE == E8M0) {
          sums[h] += own(0) * power_of_two(scales[h] >> 8 * c & 0xFF);
        } else {
          const u32 pair = e4m3_pair_to_halves(scales[h] >> 16 * c);
          sums[h] += own(0) * half_to_float(pair);
          sums[h] += own(1) * half_to_float(pair >> 16);
        }
      }
    }
  }
};

// Copies x to shared memory, normalized if NORMALIZES, and in the order of the unpacked weights.
__device__ __forceinline__ void stage_x(const Arguments& a, Shared& shared, const uint4* gains) {
  uint4 own[OWN_VECTORS];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < OWN_VECTORS; i++) {
    const u32 index = threadIdx.x + i * THREADS, slot = index / VECTORS, column = index % VECTORS;
    own[i] = slot < SUMMED && column < WIDTH / 8 ? __ldcg(a.x + slot * (WIDTH / 8) + column) : uint4{};
#pragma unroll
    for (int j = 0; j < 4 * NORMALIZES; j++) {
      const float2 pair = unpack_pair((&own[i].x)[j]);
      squares += pair.x * pair.x + pair.y * pair.y;
    }
  }
  float inverse = 1;
  if (NORMALIZES) {
    squares = warp_sum(squares);
    if (threadIdx.x % 32 == 0) shared.squares[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = 0;
#pragma unroll
    for (int w = 0; w < WARPS; w++) squares += shared.squares[w];
    inverse = rsqrtf(squares / WIDTH + float(a.epsilon));
  }
#pragma unroll
  for (int i = 0; i < OWN_VECTORS; i++) {
#pragma unroll
    for (int j = 0; j < 4; j++) {
      u32& word = (&own[i].x)[j];
      const float2 pair = unpack_pair(word);
      if (NORMALIZES) word = mul_x2(pack_pair(pair.x * inverse, pair.y * inverse), (&gains[i].x)[j]);
      if (X_FACTOR != 1) word = mul_x2(word, pack_pair(X_FACTOR, X_FACTOR));
    }
    if (BITS < 16) permute_x(own[i], &own[i].x);
    if (threadIdx.x + i * THREADS < SUMMED * VECTORS) shared.x[threadIdx.x + i * THREADS] = own[i];
  }
  __syncthreads();
}

__device__ __forceinline__ void accumulate(const Arguments& a, Shared& shared, Item* ahead, u32 n_items) {
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), quad = threadIdx.x % 32 / 4, quad_lane = threadIdx.x % 4;
  const bool reads_x = BITS == 4 ? quad % 4 == quad_lane : quad == 0;  // the other threads' runs are zeros
  const uint4* own_x = shared.x + (BITS == 4 ? 4 * quad : run_start(quad_lane, 0) / 8);
  uint4 x[RUNS] = {};
  float sums[2] = {};
#pragma unroll 1
  for (u32 first = warp; first < n_items; first += DEPTH * WARPS) {
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
      const u32 item = first + d * WARPS, tile = item / TILE_ITEMS;
      if (item >= n_items) break;
      const bool x_changes = WARPS % (SUMMED * TILE_ITEMS) || item == warp;
#pragma unroll
      for (int j = 0; j < RUNS; j++)
        if (reads_x && x_changes) x[j] = own_x[(item % (SUMMED * TILE_ITEMS) * ITEM_K + run_start(0, j)) / 8];
      ahead[d].multiply(x, sums);
      if (item + DEPTH * WARPS < n_items) ahead[d].fetch(a, shared, item + DEPTH * WARPS);
      if (item % TILE_ITEMS + WARPS < TILE_ITEMS) continue;
#pragma unroll
      for (int h = 0; h < 2; h++) {
        const float total = warp_sum<4>(sums[h]);
        if (quad_lane == 0) shared.sums[tile][warp][8 * h + quad] = total;
        sums[h] = 0;
      }
    }
  }
}

// The thread blocks take the tiles in turn, and none gets more than MAX_TILES. Each has an SM to itself: if two kernels
// could share one, the next kernel's blocks would be spread unevenly.
extern "C" __global__ void __launch_bounds__(THREADS, 1) gemv(const __grid_constant__ Parameters p) {
  static_assert(sizeof(Shared) <= SHARED_BYTES && 16 * MAX_TILES <= THREADS && TOP_K <= 32);
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Arguments& a = p.arguments;
  const u32 n_tiles = (u32(a.tiles) - blockIdx.x + gridDim.x - 1) / gridDim.x * SUMMED, n_items = n_tiles * TILE_ITEMS;
  const bool has_row = threadIdx.x < 16 * n_tiles;

  // The router's logits come from the previous kernel for the gate, and from an earlier one for the down projection.
  if (EXPERTS && ENDING == GATE) wait_for_previous_kernel();
  if (EXPERTS) route(a, shared);
  if (has_row) shared.outputs[threadIdx.x] = locate(p, shared);
  __syncthreads();
  Item ahead[DEPTH];
#pragma unroll
  for (int d = 0; d < DEPTH; d++)
    if (threadIdx.x / 32 + d * WARPS < n_items) ahead[d].fetch(a, shared, threadIdx.x / 32 + d * WARPS);
  uint4 gains[OWN_VECTORS] = {};
#pragma unroll
  for (int i = 0; i < NORMALIZES * OWN_VECTORS; i++)
    if (threadIdx.x + i * THREADS < WIDTH / 8) gains[i] = load_streaming(a.gain + 16 * (threadIdx.x + i * THREADS));
  if (TILE_ITEMS < WARPS)  // then not every warp has an item in every tile
    for (u32 i = threadIdx.x; i < n_tiles * WARPS * 16; i += THREADS) (&shared.sums[0][0][0])[i] = 0;

  wait_for_previous_kernel();
  let_next_kernel_start();
  const int index = ENDING == ADD && has_row ? shared.outputs[threadIdx.x].index : -1;
  const float residual = index >= 0 ? load_float(a.out, index, X_TYPE) : 0;
  stage_x(a, shared, gains);
  accumulate(a, shared, ahead, n_items);
  __syncthreads();

  const Output output = has_row ? shared.outputs[threadIdx.x] : Output{-1};
  float total = 0;
#pragma unroll
  for (int w = 0; w < WARPS; w++) total += has_row ? shared.sums[threadIdx.x / 16][w][threadIdx.x % 16] : 0;
  total = total * SUM_FACTOR * output.factor + output.bias;
  if (ENDING == GATE) {
    const float up = __shfl_down_sync(~0u, total, 8);
    total *= sigmoid(total) * up;
    if (threadIdx.x % 16 >= 8) return;
  }
  if (SUMMED > 1) {
    if (has_row) shared.sums[threadIdx.x / 16][0][threadIdx.x % 16] = total;
    __syncthreads();
    if (!has_row || threadIdx.x / 16 % SUMMED) return;
    for (int slot = 1; slot < SUMMED; slot++) total += shared.sums[threadIdx.x / 16 + slot][0][threadIdx.x % 16];
  }
  if (ENDING == ADD && a.gate_logit) total *= sigmoid(load_float(a.gate_logit, 0, X_TYPE));
  if (output.index >= 0) store_float(a.out, output.index, a.out_type, total + residual);
}
