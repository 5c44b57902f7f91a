// out[M, N] = x[M, K] * w[N, K]^T for a few rows of x, from sm_75. It follows weights.cuh and mma.cuh.
//
// The warps of a thread block take the same weight rows, split K, and load straight into registers. The host defines
// WARPS, DEPTH (chunks that a warp keeps in flight) and GROUPED.

__device__ __forceinline__ uint4 load_once(const u8* from) {
  uint4 v;
  asm volatile(
#if __CUDA_ARCH__ >= 800
      "ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
#else
      "ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
#endif
      : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
      : "l"(from));
  return v;
}

__device__ __forceinline__ Piece fetch(const u8* codes, const u8* scales, u32 scale_shift, u32 K, u32 k, int member) {
  Piece piece = {};
  if constexpr (SCALES_RUNS) {
#pragma unroll
    for (int j = 0; j < RUNS; j++) {
      const u32 start = within_row(k + run_start(member, j), K);
      piece.words[j] = __ldg(reinterpret_cast<const u32*>(codes + start / 2));
      piece.scales |= __ldg(scales + start / 32) << 8 * j;
    }
    return piece;
  }
#pragma unroll
  for (int h = 0; h < BITS / 4; h++) {
    const u32 start = within_row(k + run_start(member, 2 * h), K);
    set_words(piece, h, load_once(codes + start / (8 / BITS)));
    if (SCALE_TYPE == E8M0) piece.scales = __ldg(scales + start / 32);
    if (SCALE_TYPE == E4M3) piece.scales = __ldg(reinterpret_cast<const u16*>(scales) + start / 32);
  }
  if (SCALES_CHUNKS) piece.scales = __float_as_uint(load_float(scales, k >> scale_shift, SCALE_TYPE));
  return piece;
}

// The group that has row `row` of x, with its first and past-the-end rows; or -1.
__device__ __forceinline__ int find_group(const Arguments& a, int row, int& start, int& stop) {
  const auto edge = [&](int g) {
    const i64 value =
        a.offsets_type == INT64 ? static_cast<const i64*>(a.offsets)[g] : static_cast<const int*>(a.offsets)[g];
    return int(min(max(value, 0ll), a.M));
  };
  for (int first = 0; first < a.groups; first += 32) {
    const int g = min(first + int(threadIdx.x % 32), int(a.groups) - 1);
    start = edge(g), stop = edge(g + 1);
    if (const u32 found = __ballot_sync(~0u, start <= row && row < stop)) {
      const int lane = __ffs(found) - 1;
      start = __shfl_sync(~0u, start, lane), stop = __shfl_sync(~0u, stop, lane);
      return first + lane;
    }
  }
  return -1;
}

// The grid is (weight tiles, token tiles); if GROUPED, (weight tiles, M), and a group's every TOKENS-th row does the
// work.
extern "C" __global__ void __launch_bounds__(WARPS * 32) few_rows(const Arguments a) {
  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const int N = a.N, K = a.K, first_row = blockIdx.x * 16 * TILES;
  int expert = 0, first_token = blockIdx.y * (GROUPED ? 1 : TOKENS), start = 0, stop = a.M;
  wait_for_previous_kernel();
  if (GROUPED) {
    expert = find_group(a, first_token, start, stop);
    if (expert < 0 && threadIdx.x < 16 * TILES && first_row + threadIdx.x < N)
      store_float(a.out, i64(first_token) * N + first_row + threadIdx.x, a.out_type, 0);
    if (expert < 0 || (first_token - start) % TOKENS) return;
  }
  const int n_tokens = min(stop - first_token, TOKENS);

  // Tokens beyond the last repeat it, and their sums are not stored.
  const uint4* tokens[TOKEN_TILES];
#pragma unroll
  for (int t = 0; t < TOKEN_TILES; t++)
    tokens[t] = pinned(a.x + i64(first_token + min(8 * t + group, n_tokens - 1)) * (K / 8));
  Row rows[ROWS];
#pragma unroll
  for (int r = 0; r < ROWS; r++) rows[r] = find_row(a, expert, first_row + 8 * r + group);

  Piece ahead[DEPTH][ROWS];
  const auto fetch_rows = [&](Piece* pieces, int k) {
#pragma unroll
    for (int r = 0; r < ROWS; r++) pieces[r] = fetch(rows[r].codes, rows[r].scales, a.scale_k_shift, K, k, member);
  };
#pragma unroll
  for (int d = 0; d < DEPTH; d++)
    if ((warp + d * WARPS) * CHUNK < K) fetch_rows(ahead[d], (warp + d * WARPS) * CHUNK);

  Sums sums = {};
#pragma unroll 1
  for (int first = warp * CHUNK; first < K; first += DEPTH * WARPS * CHUNK) {
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
      const int k = first + d * WARPS * CHUNK;
      if (k >= K) break;
      Piece pieces[ROWS];
#pragma unroll
      for (int r = 0; r < ROWS; r++) pieces[r] = ahead[d][r];
      if (k + DEPTH * WARPS * CHUNK < K) fetch_rows(ahead[d], k + DEPTH * WARPS * CHUNK);
      const auto read = [&](int t, int j) {
        const u32 start = run_start(member, j);
        return !RAGGED || k + start < K ? tokens[t][u32(k) / 8 + start / 8] : uint4{};
      };
      add_chunk(pieces, read, sums);
    }
  }

  let_next_kernel_start();
  __shared__ float partial[WARPS][TOKENS][TILES * 16 + 1];
#pragma unroll
  for (int r = 0; r < ROWS; r++) {
#pragma unroll
    for (int t = 0; t < 2 * TOKEN_TILES; t++) partial[warp][token_of(t)][8 * r + group] = sums.of(r, t);
  }
  __syncthreads();
  const float tensor_scale = a.tensor_scale ? a.tensor_scale[expert * a.tensor_scale_stride] : 1;
  for (int i = threadIdx.x; i < n_tokens * TILES * 16; i += WARPS * 32) {
    const int token = i / (TILES * 16), row = first_row + i % (TILES * 16);
    if (row >= N) continue;
    float total = 0;
#pragma unroll
    for (int w = 0; w < WARPS; w++) total += partial[w][token][row - first_row];
    total = total * SHORTFALL * tensor_scale;
    if (a.bias) total += load_float(a.bias, expert * a.bias_stride + row, a.bias_type);
    store_float(a.out, i64(first_token + token) * N + row, a.out_type, total);
  }
}
