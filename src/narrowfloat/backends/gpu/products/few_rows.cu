// out[M, N] = x[M, K] * w[N, K]^T for a few rows of x, reading the weights once. It follows weights.cuh.
//
// The weights are the mma's 16-row operand and the tokens its 8-column one. The warps of a thread block split K.
// The host defines TILES (of 16 weight rows in a thread block), TOKEN_TILES (of 8), WARPS, DEPTH (chunks that a warp
// keeps in flight) and GROUPED.

constexpr int ROWS = 2 * TILES, TOKENS = 8 * TOKEN_TILES;  // weight rows of a thread; tokens of a thread block

__device__ __forceinline__ void mma(float* d, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#define SUMS "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
#if __CUDA_ARCH__ >= 800
#define MMA(TYPE)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : SUMS                                                       \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (HALF) MMA("f16");
  else MMA("bf16");
#else
#define MMA(UPPER, LOWER, B)                                                                          \
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};" \
      : SUMS                                                                                          \
      : "r"(UPPER), "r"(LOWER), "r"(B))
  MMA(a0, a1, b0);
  MMA(a2, a3, b1);
#endif
}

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

__device__ __forceinline__ float power_of_two(u32 e8m0) {
  return __uint_as_float(e8m0 == 255 ? 0x7FC00000 : max(e8m0 << 23, 1u << 22));
}

struct Sums {
  float values[TILES][TOKEN_TILES][4];  // rows `group` (the first two) and `group + 8`; tokens 2 * member and the next
};

template <bool LARGE>
__device__ __forceinline__ void add_chunk(const Piece* pieces, const uint4* const* tokens, u32 K, u32 k, Sums& sums) {
  const int member = threadIdx.x % 4;
  Sums part = {};
#pragma unroll
  for (int j = 0; j < RUNS; j++) {
    u32 b[TOKEN_TILES][4];
    const u32 start = k + run_start(member, j);
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; t++)
      permute(!RAGGED || start < K ? tokens[t][k / 8 + run_start(member, j) / 8] : uint4{}, b[t]);
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      u32 w[2][4];
      float scale[2];
#pragma unroll
      for (int h = 0; h < 2; h++) {
        const Piece& piece = pieces[2 * tile + h];
        decode(piece, j, w[h]);
        if (LARGE) apply_large_scale(piece, w[h]);
        scale[h] = SCALES_RUNS ? power_of_two(piece.scales >> 8 * j & 0xFF) : __uint_as_float(piece.scales);
      }
#pragma unroll
      for (int t = 0; t < TOKEN_TILES; t++) {
        float* d = (SCALES_WEIGHTS ? sums : part).values[tile][t];
        mma(d, w[0][0], w[1][0], w[0][1], w[1][1], b[t][0], b[t][1]);
        mma(d, w[0][2], w[1][2], w[0][3], w[1][3], b[t][2], b[t][3]);
        if (SCALES_RUNS || (SCALES_CHUNKS && j == RUNS - 1)) {
#pragma unroll
          for (int i = 0; i < 4; i++) {
            sums.values[tile][t][i] += (SCALES_RUNS ? d[i] * 0x1p14f : d[i]) * scale[i / 2];
            d[i] = 0;
          }
        }
      }
    }
  }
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
  u32 nans[ROWS] = {};
#pragma unroll 1
  for (int first = warp * CHUNK; first < K; first += DEPTH * WARPS * CHUNK) {
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
      const int k = first + d * WARPS * CHUNK;
      if (k >= K) break;
      Piece pieces[ROWS];
      u32 largest = 0;
#pragma unroll
      for (int r = 0; r < ROWS; r++) {
        pieces[r] = ahead[d][r];
        largest = max(largest, pieces[r].scales);
        note_nans(pieces[r], nans[r]);
      }
      if (k + DEPTH * WARPS * CHUNK < K) fetch_rows(ahead[d], k + DEPTH * WARPS * CHUNK);
      if (SCALE_TYPE == E8M0 && SCALES_WEIGHTS && __any_sync(~0u, largest > 128))
        add_chunk<true>(pieces, tokens, K, k, sums);
      else add_chunk<false>(pieces, tokens, K, k, sums);
    }
  }

  let_next_kernel_start();
  __shared__ float partial[WARPS][TOKENS][TILES * 16 + 1];
#pragma unroll
  for (int r = 0; r < ROWS; r++) {
#pragma unroll
    for (int t = 0; t < 2 * TOKEN_TILES; t++)
      partial[warp][t / 2 * 8 + 2 * member + t % 2][8 * r + group] =
          unless_nans(nans[r], sums.values[r / 2][t / 2][r % 2 * 2 + t % 2]);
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
