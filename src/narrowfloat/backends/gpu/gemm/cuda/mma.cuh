// Multiplies one chunk with mma.sync. The weights are the 16-row A operand, and the tokens the 8-column B operand.
//
// The host defines ROW_TILES (tiles of 16 weight rows per warp) and TOKEN_TILES (tiles of 8 tokens).

constexpr int ROWS = 2 * ROW_TILES, TOKENS = 8 * TOKEN_TILES;  // weight rows per thread; tokens per thread block

// Returns the token that this thread's accumulator t of a weight row belongs to.
__device__ __forceinline__ int token_of(int t) { return t / 2 * 8 + 2 * (threadIdx.x % 4) + t % 2; }

struct Accumulators {
  float values[ROW_TILES][TOKEN_TILES][4];  // for each of a tile's two fragments, tokens 2 * quad_lane and the next
  u32 nans[ROWS];

  // Returns the sum for this thread's token t.
  __device__ float of(int fragment, int t) const {
    return propagate_nans(nans[fragment], values[fragment / 2][t / 2][fragment % 2 * 2 + t % 2]);
  }
};

template <bool LARGE, typename Read>
__device__ __forceinline__ void add_runs(const Fragment* fragments, Read read, Accumulators& sums) {
  Accumulators part = {};
#pragma unroll
  for (int j = 0; j < RUNS; j++) {
    u32 b[TOKEN_TILES][4];
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; t++) permute_x(read(t, j), b[t]);
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; tile++) {
      u32 w[2][4];
      float scale[2];
#pragma unroll
      for (int h = 0; h < 2; h++) {
        const Fragment& fragment = fragments[2 * tile + h];
        decode<LARGE>(fragment, j, w[h]);
        scale[h] = SCALE_PER_RUN ? power_of_two(fragment.scales >> 8 * j & 0xFF) : __uint_as_float(fragment.scales);
      }
#pragma unroll
      for (int t = 0; t < TOKEN_TILES; t++) {
        float* d = (SCALE_PER_RUN || SCALE_PER_CHUNK ? part : sums).values[tile][t];
        mma(d, w[0][0], w[1][0], w[0][1], w[1][1], b[t][0], b[t][1]);
        mma(d, w[0][2], w[1][2], w[0][3], w[1][3], b[t][2], b[t][3]);
        if (SCALE_PER_RUN || (SCALE_PER_CHUNK && j == RUNS - 1)) {
#pragma unroll
          for (int i = 0; i < 4; i++) {
            sums.values[tile][t][i] += (SCALE_PER_RUN ? d[i] * 0x1p14f : d[i]) * scale[i / 2];
            d[i] = 0;
          }
        }
      }
    }
  }
}

// Accumulates one chunk. `read(t, j)` returns run j of this thread's token in tile t.
template <typename Read>
__device__ __forceinline__ void add_chunk(const Fragment* fragments, Read read, Accumulators& sums) {
#pragma unroll
  for (int r = 0; r < ROWS; r++) detect_nans(fragments[r], sums.nans[r]);
  if (has_large_scale<ROWS>(fragments))
    add_runs<true>(fragments, read, sums);
  else
    add_runs<false>(fragments, read, sums);
}
