// out[M, N] = x[M, K] * w[N, K]^T for a few rows of x, reading the weights once, in the plain layout. Built by NVRTC.
//
// The weights are the mma's 16-row operand and the tokens its 8-column one. The warps of a thread block split K into
// chunks of 128. A sum may take K in any order, so a thread loads whole words and the tokens are permuted to match.
//
// The host defines: BITS (4 for E2M1, 8 for E4M3FN), X_TYPE and SCALE_TYPE (a Type), TILES (of 16 weight rows in a
// thread block), TOKEN_TILES (of 8), WARPS, DEPTH (chunks that a warp keeps in flight), PREFETCH (bytes of
// each weight row), RAGGED (if K is not whole chunks) and GROUPED.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;

enum Type { FLOAT32, FLOAT16, BFLOAT16, E8M0, E4M3, INT32, INT64 };

struct Arguments {  // all of 64 bits, so that the host fills them as one array
  const uint4* x;
  const u8* codes;
  const u8* scales;
  const float* tensor_scale;  // or null
  const void* bias;           // or null
  const void* offsets;
  void* out;
  i64 M, bias_type, bias_stride, offsets_type, out_type, tensor_scale_stride;
  i64 N, K, groups;
  i64 scale_group_stride, scale_row_stride, scale_row_shift, scale_k_shift;
};

constexpr int CHUNK = 128, RUNS = 4, ROWS = 2 * TILES, TOKENS = 8 * TOKEN_TILES;  // a run is 8 values of one thread
constexpr bool HALF = X_TYPE == FLOAT16;

// A scale multiplies the weights where that is exact in the tokens' type, and otherwise the sums that it covers.
constexpr bool SCALES_CHUNKS = SCALE_TYPE <= BFLOAT16;
constexpr bool SCALES_RUNS = SCALE_TYPE == E8M0 && HALF;
constexpr bool SCALES_WEIGHTS = !SCALES_CHUNKS && !SCALES_RUNS;

// What the decoded weights are too small by.
constexpr float SHORTFALL = BITS == 8 ? (HALF ? 0x1p8f : 1) : SCALE_TYPE == E4M3 ? 0x1p7f : 1;

__device__ __forceinline__ float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ __forceinline__ float load_float(const void* from, i64 index, int type) {
  if (type == FLOAT32) return static_cast<const float*>(from)[index];
  const u16 bits = static_cast<const u16*>(from)[index];
  return type == FLOAT16 ? half_to_float(bits) : __uint_as_float(u32(bits) << 16);
}

__device__ __forceinline__ void store_float(void* to, i64 index, int type, float value) {
  if (type == FLOAT32) {
    static_cast<float*>(to)[index] = value;
    return;
  }
  const u32 wide = __float_as_uint(value);
  u16 bits = value != value ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  if (type == FLOAT16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  static_cast<u16*>(to)[index] = bits;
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

// Keeps a pointer in registers. The compiler would work it out again for every chunk.
template <typename T>
__device__ __forceinline__ T* pinned(T* pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// Two products of the tokens' type.
__device__ __forceinline__ u32 times(u32 a, u32 b) {
  u32 product;
  if constexpr (HALF) asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  else asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000));
  return product;
}

__device__ __forceinline__ void mma(float* d, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#define SUMS "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
#if __CUDA_ARCH__ >= 800
#define MMA(TYPE)                                                                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : SUMS : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (HALF) MMA("f16");
  else MMA("bf16");
#else
#define MMA(UPPER, LOWER, B)                                                                           \
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};" \
      : SUMS : "r"(UPPER), "r"(LOWER), "r"(B))
  MMA(a0, a1, b0);
  MMA(a2, a3, b1);
#endif
}

// Where in a chunk run j of a thread starts. Four threads, the members, share a weight row.
__device__ __forceinline__ int run_start(int member, int j) {
  if (SCALES_RUNS) return 32 * j + 8 * member;  // the members' runs make up one block
  return BITS == 4 ? 32 * member + 8 * j : 64 * (j / 2) + 16 * member + 8 * (j % 2);
}

// One thread's share of a chunk of one weight row.
struct Piece {
  u32 words[BITS];
  u32 scales;  // bytes, the first lowest; or the bits of a float
};

// Beyond the row's end it repeats the last block, which then meets zeros.
__device__ __forceinline__ u32 within_row(u32 start, u32 K) { return RAGGED && start >= K ? K - 32 + start % 32 : start; }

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
    const uint4 v = load_once(codes + start / (8 / BITS));
    piece.words[4 * h] = v.x, piece.words[4 * h + 1] = v.y, piece.words[4 * h + 2] = v.z, piece.words[4 * h + 3] = v.w;
    if (SCALE_TYPE == E8M0) piece.scales = __ldg(scales + start / 32);
    if (SCALE_TYPE == E4M3) piece.scales = __ldg(reinterpret_cast<const u16*>(scales) + start / 32);
  }
  if (SCALES_CHUNKS) piece.scales = __float_as_uint(load_float(scales, k >> scale_shift, SCALE_TYPE));
  return piece;
}

// Run j as four pairs of the tokens' type, each field moved to where that type has it. The bias is not corrected.
__device__ __forceinline__ void spread(const Piece& piece, int j, u32* pairs) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    if constexpr (BITS == 8) {  // bytes 0 and 2 of a word, then 1 and 3
      const u32 high = piece.words[2 * j + i / 2] << (i % 2 ? 0 : 8);
      pairs[i] = (high & 0x80008000) | (HALF ? high >> 1 & 0x3F803F80 : high >> 4 & 0x07F007F0);
    } else if constexpr (HALF) {  // nibbles i and i + 4
      const u32 high = piece.words[j] << (12 - 4 * i);
      pairs[i] = (high & 0x80008000) | (high >> 3 & 0x0E000E00);
    } else {  // one product copies a nibble to two places; the mask takes the sign from one and the rest from the other
      const u32 word = piece.words[j] >> (i / 2 * 8);
      pairs[i] = (i % 2 ? (word & 0x00F000F0) * 0x104 : (word & 0x000F000F) * 0x1040) & 0x81C081C0;
    }
  }
}

// A run of tokens, paired as `spread` pairs the weights.
__device__ __forceinline__ void permute(uint4 v, u32* pairs) {
  const u32 second = BITS == 4 ? v.z : v.y, third = BITS == 4 ? v.y : v.z;
  pairs[0] = __byte_perm(v.x, second, 0x5410), pairs[1] = __byte_perm(v.x, second, 0x7632);
  pairs[2] = __byte_perm(third, v.w, 0x5410), pairs[3] = __byte_perm(third, v.w, 0x7632);
}

// The pair that multiplies `spread`'s run j: the scale, and as much of the bias correction as fits.
__device__ __forceinline__ u32 factor(const Piece& piece, int j) {
  if (SCALE_TYPE == E8M0) return (min(piece.scales, 128u) + 126) * 0x00800080;
  if (SCALE_TYPE != E4M3) return 0x7B807B80;  // 2^120, for E4M3FN weights
  u32 both;  // the two scales as float16
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(both) : "h"(u16(piece.scales)));
#else
  const u32 high = __byte_perm(piece.scales, 0, 0x1404);
  const u32 nan = (((high & 0x7F007F00) + 0x01000100) >> 15 & 0x00010001) * 0x7E00;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(both) : "r"((high & 0x80008000) | (high >> 1 & 0x3F803F80) | nan), "r"(0x5C005C00));
#endif
  if (HALF) return __byte_perm(times(both, 0x58005800), 0, j < 2 ? 0x1010 : 0x3232);
  return __byte_perm(__float_as_uint(half_to_float(j < 2 ? both : both >> 16) * 0x1p119f), 0, 0x3232);
}

__device__ __forceinline__ float power_of_two(u32 e8m0) {
  return __uint_as_float(e8m0 == 255 ? 0x7FC00000 : max(e8m0 << 23, 1u << 22));
}

struct Sums {
  float values[TILES][TOKEN_TILES][4];  // rows `group` (the first two) and `group + 8`; tokens 2 * member and the next
};

// LARGE if an e8m0 scale is above 2, so that it takes a second product.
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
        spread(piece, j, w[h]);
#pragma unroll
        for (int i = 0; i < 4; i++) {
          if (SCALES_WEIGHTS || !HALF) w[h][i] = times(w[h][i], factor(piece, j));
          if (LARGE) w[h][i] = times(w[h][i], piece.scales == 255 ? 0x7FC07FC0 : (max(piece.scales, 128u) - 1) * 0x00800080);
        }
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
    const i64 value = a.offsets_type == INT64 ? static_cast<const i64*>(a.offsets)[g] : static_cast<const int*>(a.offsets)[g];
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

// From sm_90 a launch may overlap the previous kernel's end. Until this returns, only prefetching is safe.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

// The grid is (weight tiles, token tiles); if GROUPED, (weight tiles, M), and a group's every TOKENS-th row does the work.
extern "C" __global__ void __launch_bounds__(WARPS * 32) few_rows(const Arguments a) {
  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const int N = a.N, K = a.K, first_row = blockIdx.x * 16 * TILES, row_bytes = K / (8 / BITS);
  int expert = 0, first_token = blockIdx.y * (GROUPED ? 1 : TOKENS), start = 0, stop = a.M;
#if __CUDA_ARCH__ >= 900
  if (!GROUPED && threadIdx.x < 16 * TILES && first_row + threadIdx.x < N) {
    const u8* row = a.codes + i64(first_row + threadIdx.x) * row_bytes;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(row), "r"(min(row_bytes, PREFETCH)));
  }
#endif
  wait_for_previous_kernel();
  if (GROUPED) {
    expert = find_group(a, first_token, start, stop);
    if (expert < 0 && threadIdx.x < 16 * TILES && first_row + threadIdx.x < N)
      store_float(a.out, i64(first_token) * N + first_row + threadIdx.x, a.out_type, 0);
    if (expert < 0 || (first_token - start) % TOKENS) return;
  }
  const int n_tokens = min(stop - first_token, TOKENS);

  // Tokens and weight rows beyond the last repeat it, and their sums are not stored.
  const uint4* tokens[TOKEN_TILES];
#pragma unroll
  for (int t = 0; t < TOKEN_TILES; t++) tokens[t] = pinned(a.x + i64(first_token + min(8 * t + group, n_tokens - 1)) * (K / 8));
  const u8 *codes[ROWS], *scales[ROWS];
#pragma unroll
  for (int r = 0; r < ROWS; r++) {
    const int row = min(first_row + 8 * r + group, N - 1);
    const i64 first_scale = expert * a.scale_group_stride + (row >> a.scale_row_shift) * a.scale_row_stride;
    codes[r] = pinned(a.codes + (i64(expert) * N + row) * row_bytes);
    scales[r] = pinned(a.scales + first_scale * (SCALE_TYPE == FLOAT32 ? 4 : SCALES_CHUNKS ? 2 : 1));
  }

  Piece ahead[DEPTH][ROWS];
  const auto fetch_rows = [&](Piece* pieces, int k) {
#pragma unroll
    for (int r = 0; r < ROWS; r++) pieces[r] = fetch(codes[r], scales[r], a.scale_k_shift, K, k, member);
  };
#pragma unroll
  for (int d = 0; d < DEPTH; d++)
    if ((warp + d * WARPS) * CHUNK < K) fetch_rows(ahead[d], (warp + d * WARPS) * CHUNK);

  Sums sums = {};
  u32 nans[ROWS] = {};  // bit 7 of a byte is set once a weight was NaN, which `spread` takes for 480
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
#pragma unroll
        for (int i = 0; i < (BITS == 8 ? 8 : 0); i++) nans[r] |= (pieces[r].words[i] & 0x7F7F7F7F) + 0x01010101;
      }
      if (k + DEPTH * WARPS * CHUNK < K) fetch_rows(ahead[d], k + DEPTH * WARPS * CHUNK);
      if (SCALE_TYPE == E8M0 && SCALES_WEIGHTS && __any_sync(~0u, largest > 128)) add_chunk<true>(pieces, tokens, K, k, sums);
      else add_chunk<false>(pieces, tokens, K, k, sums);
    }
  }

  __shared__ float partial[WARPS][TOKENS][TILES * 16 + 1];
#pragma unroll
  for (int r = 0; r < ROWS; r++) {
    const bool nan = BITS == 8 && (__ballot_sync(~0u, nans[r] & 0x80808080) >> 4 * group & 0xF);
#pragma unroll
    for (int t = 0; t < 2 * TOKEN_TILES; t++)
      partial[warp][t / 2 * 8 + 2 * member + t % 2][8 * r + group] =
          nan ? __uint_as_float(0x7FC00000) : sums.values[r / 2][t / 2][r % 2 * 2 + t % 2];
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
