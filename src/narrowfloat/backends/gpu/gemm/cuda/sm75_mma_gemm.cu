// out[M, N] = x[M, K] * w[N, K]^T for a few rows of x, from sm_75. The host prepends common.cuh and mma.cuh.
//
// The warps of a thread block share the same weight rows, split K, and load straight into registers. The host defines
// WARPS, PREFETCH_DEPTH and GROUPED from Sm75MmaConfig.

__device__ __forceinline__ Fragment fetch(const u8* codes, const u8* scales, u32 scale_shift, u32 K, u32 k,
                                          int quad_lane) {
  Fragment fragment = {};
  if constexpr (SCALE_PER_RUN) {
#pragma unroll
    for (int j = 0; j < RUNS; j++) {
      const u32 start = clamp_to_row(k + run_start(quad_lane, j), K);
      fragment.words[j] = __ldg(reinterpret_cast<const u32*>(codes + start / 2));
      fragment.scales |= __ldg(scales + start / 32) << 8 * j;
    }
    return fragment;
  }
#pragma unroll
  for (int h = 0; h < BITS / 4; h++) {
    const u32 start = clamp_to_row(k + run_start(quad_lane, 2 * h), K);
    set_words(fragment, h, load_streaming(codes + start / (8 / BITS)));
    if (SCALE_TYPE == E8M0) fragment.scales = __ldg(scales + start / 32);
    if (SCALE_TYPE == E4M3) fragment.scales = __ldg(reinterpret_cast<const u16*>(scales) + start / 32);
  }
  if (FLOAT_SCALES) fragment.scales = __float_as_uint(load_float(scales, k >> scale_shift, SCALE_TYPE));
  return fragment;
}

// Returns the group that holds row `row` of x, or -1 if none does. Sets [start, stop) to the group's rows.
__device__ __forceinline__ int find_group(const Arguments& a, int row, int& start, int& stop) {
  if (a.repeats) {  // every row is a group of its own
    const i64 expert = load_offset(a, row);
    start = row, stop = row + 1;
    return expert >= 0 && expert < a.groups ? expert : -1;
  }
  for (int first = 0; first < a.groups; first += 32) {
    const int g = min(first + int(threadIdx.x % 32), int(a.groups) - 1);
    start = group_start(a, g), stop = group_start(a, g + 1);
    if (const u32 found = __ballot_sync(~0u, start <= row && row < stop)) {
      const int lane = __ffs(found) - 1;
      start = __shfl_sync(~0u, start, lane), stop = __shfl_sync(~0u, stop, lane);
      return first + lane;
    }
  }
  return -1;
}

// The grid is (weight tiles, token tiles). If GROUPED it is (weight tiles, M), and only the thread block of every
// TOKENS-th row of a group does any work.
extern "C" __global__ void __launch_bounds__(WARPS * 32) sm75_mma_gemm(const Arguments a) {
  const int warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, quad_lane = threadIdx.x % 4;
  const int N = a.N, K = a.K, first_row = blockIdx.x * 16 * ROW_TILES;
  int expert = 0, first_token = blockIdx.y * (GROUPED ? 1 : TOKENS), start = 0, stop = a.M;
  wait_for_previous_kernel();
  if (GROUPED) {
    expert = find_group(a, first_token, start, stop);
    if (expert < 0 && threadIdx.x < 16 * ROW_TILES && first_row + threadIdx.x < N)
      store_float(a.out, i64(first_token) * N + first_row + threadIdx.x, a.out_type, 0);
    if (expert < 0 || (first_token - start) % TOKENS) return;
  }
  const int n_tokens = min(stop - first_token, TOKENS);

  // Tokens beyond the end are clamped to the last one, and their sums are not stored.
  const int first_in_x = GROUPED && a.repeats ? first_token / int(a.repeats) : first_token;
  const uint4* tokens[TOKEN_TILES];
#pragma unroll
  for (int t = 0; t < TOKEN_TILES; t++)
    tokens[t] = keep_in_register(a.x + i64(first_in_x + min(8 * t + quad, n_tokens - 1)) * (K / 8));
  Row rows[ROWS];
#pragma unroll
  for (int r = 0; r < ROWS; r++) rows[r] = find_row(a, expert, first_row + 8 * r + quad);

  Fragment ahead[PREFETCH_DEPTH][ROWS];
  const auto fetch_rows = [&](Fragment* fragments, int k) {
#pragma unroll
    for (int r = 0; r < ROWS; r++)
      fragments[r] = fetch(rows[r].codes, rows[r].scales, a.scale_k_shift, K, k, quad_lane);
  };
#pragma unroll
  for (int d = 0; d < PREFETCH_DEPTH; d++)
    if ((warp + d * WARPS) * CHUNK < K) fetch_rows(ahead[d], (warp + d * WARPS) * CHUNK);

  Accumulators sums = {};
#pragma unroll 1
  for (int first = warp * CHUNK; first < K; first += PREFETCH_DEPTH * WARPS * CHUNK) {
#pragma unroll
    for (int d = 0; d < PREFETCH_DEPTH; d++) {
      const int k = first + d * WARPS * CHUNK;
      if (k >= K) break;
      Fragment fragments[ROWS];
#pragma unroll
      for (int r = 0; r < ROWS; r++) fragments[r] = ahead[d][r];
      if (k + PREFETCH_DEPTH * WARPS * CHUNK < K) fetch_rows(ahead[d], k + PREFETCH_DEPTH * WARPS * CHUNK);
      const auto read = [&](int t, int j) {
        const u32 start = run_start(quad_lane, j);
        return !RAGGED_K || k + start < K ? tokens[t][u32(k) / 8 + start / 8] : uint4{};
      };
      add_chunk(fragments, read, sums);
    }
  }

  let_next_kernel_start();
  __shared__ float partial[WARPS][TOKENS][ROW_TILES * 16 + 1];
#pragma unroll
  for (int r = 0; r < ROWS; r++) {
#pragma unroll
    for (int t = 0; t < 2 * TOKEN_TILES; t++) partial[warp][token_of(t)][8 * r + quad] = sums.of(r, t);
  }
  __syncthreads();
  const float tensor_scale = a.tensor_scale ? a.tensor_scale[expert * a.tensor_scale_stride] : 1;
  for (int i = threadIdx.x; i < n_tokens * ROW_TILES * 16; i += WARPS * 32) {
    const int token = i / (ROW_TILES * 16), row = first_row + i % (ROW_TILES * 16);
    if (row >= N) continue;
    float total = 0;
#pragma unroll
    for (int w = 0; w < WARPS; w++) total += partial[w][token][row - first_row];
    total = total * DECODE_CORRECTION * tensor_scale;
    if (a.bias) total += load_float(a.bias, expert * a.bias_stride + row, a.bias_type);
    if (GROUPED && a.row_weights) total *= load_float(a.row_weights, first_token, a.row_weights_type);
    store_float(a.out, i64(first_token + token) * N + row, a.out_type, total);
  }
}
