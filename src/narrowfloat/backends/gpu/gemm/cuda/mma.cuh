// A warp's product of one chunk by mma. The weights are its 16-row operand, and the tokens its 8-column one.
//
// The host defines TILES (of 16 weight rows in a warp) and TOKEN_TILES (of 8).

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

__device__ __forceinline__ float power_of_two(u32 e8m0) {
  return __uint_as_float(e8m0 == 255 ? 0x7FC00000 : max(e8m0 << 23, 1u << 22));
}

// The token of a thread's sum t of one weight row.
__device__ __forceinline__ int token_of(int t) { return t / 2 * 8 + 2 * (threadIdx.x % 4) + t % 2; }

struct Sums {
  float values[TILES][TOKEN_TILES][4];  // two for each of a tile's pieces: tokens 2 * member and the next
  u32 nans[ROWS];

  // Token t counts those of this thread.
  __device__ float of(int piece, int t) const {
    return unless_nans(nans[piece], values[piece / 2][t / 2][piece % 2 * 2 + t % 2]);
  }
};

template <bool LARGE, typename Read>
__device__ __forceinline__ void add_runs(const Piece* pieces, Read read, Sums& sums) {
  Sums part = {};
#pragma unroll
  for (int j = 0; j < RUNS; j++) {
    u32 b[TOKEN_TILES][4];
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; t++) permute(read(t, j), b[t]);
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      u32 w[2][4];
      float scale[2];
#pragma unroll
      for (int h = 0; h < 2; h++) {
        const Piece& piece = pieces[2 * tile + h];
        decode<LARGE>(piece, j, w[h]);
        scale[h] = SCALES_RUNS ? power_of_two(piece.scales >> 8 * j & 0xFF) : __uint_as_float(piece.scales);
      }
#pragma unroll
      for (int t = 0; t < TOKEN_TILES; t++) {
        float* d = (SCALES_RUNS || SCALES_VARY ? part : sums).values[tile][t];
        mma(d, w[0][0], w[1][0], w[0][1], w[1][1], b[t][0], b[t][1]);
        mma(d, w[0][2], w[1][2], w[0][3], w[1][3], b[t][2], b[t][3]);
        if (SCALES_RUNS || (SCALES_VARY && j == RUNS - 1)) {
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

// `read(t, j)` gives run j of this thread's token in tile t.
template <typename Read>
__device__ __forceinline__ void add_chunk(const Piece* pieces, Read read, Sums& sums) {
#pragma unroll
  for (int r = 0; r < ROWS; r++) note_nans(pieces[r], sums.nans[r]);
  if (has_large_scale<ROWS>(pieces)) add_runs<true>(pieces, read, sums);
  else add_runs<false>(pieces, read, sums);
}
