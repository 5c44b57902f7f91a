// What the CUDA products share: their arguments, and reading plain-layout weights into tensor core operands.
//
// K is taken in chunks of 128. A sum may take K in any order, so a thread loads whole words of a weight row, and the
// tokens (the rows of x) are permuted to match.
//
// The host defines BITS (4 for E2M1, 8 for E4M3FN), X_TYPE and SCALE_TYPE (each a Type), SCALES_VARY (if float scales
// are applied chunk by chunk) and RAGGED (if K is not a whole number of chunks; it is a multiple of 32).

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;

enum Type { FLOAT32, FLOAT16, BFLOAT16, E8M0, E4M3, INT32, INT64 };

struct Arguments {  // all of 64 bits, so that the host fills them as one array
  const uint4* x;
  uint4* arranged;   // x as the Hopper kernel reads it
  const void* bias;  // or null
  void* out;
  const u8* codes;
  const u8* scales;
  const float* tensor_scale;  // or null
  const void* offsets;
  i64 M, bias_type, bias_stride, offsets_type, out_type, tensor_scale_stride;
  i64 N, K, groups;
  i64 scale_group_stride, scale_row_stride, scale_row_shift, scale_k_shift;
};

constexpr int CHUNK = 128, RUNS = 4;  // a run is 8 values of one thread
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

__device__ __forceinline__ void set_words(Piece& piece, int vector, uint4 v) {
  u32* words = piece.words + 4 * vector;
  words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
}

// Beyond the row's end it repeats the last block, which then meets zeros.
__device__ __forceinline__ u32 within_row(u32 start, u32 K) {
  return RAGGED && start >= K ? K - 32 + start % 32 : start;
}

// `a` where the mask is set, and else `b`, in one instruction.
__device__ __forceinline__ u32 select_bits(u32 mask, u32 a, u32 b) {
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xE2;" : "=r"(bits) : "r"(a), "r"(mask), "r"(b));
  return bits;
}

// Run j as four pairs of the tokens' type, each field moved to where that type has it. The bias is not corrected.
__device__ __forceinline__ void spread(const Piece& piece, int j, u32* pairs) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    if constexpr (BITS == 8) {  // bytes 0 and 2 of a word, then 1 and 3
      const u32 high = piece.words[2 * j + i / 2] << (i % 2 ? 0 : 8);
      pairs[i] = (high & 0x80008000) | (HALF ? high >> 1 & 0x3F803F80 : high >> 4 & 0x07F007F0);
    } else {  // nibbles i and i + 4. Two such pairs at once take their signs from one shift and the rest from another.
      constexpr int GAP = HALF ? 3 : 6;
      const int near = HALF ? 4 - i % 2 * 4 : 8 - i / 2 * 8, far = 12 - 4 * i - near;
      const u32 word = piece.words[j], rest = near ? word << (near - GAP) : word >> GAP;
      const u32 both = select_bits(HALF ? 0x80808080 : 0x88008800, word << near, rest);
      pairs[i] = both << far & (HALF ? 0x8E008E00 : 0x81C081C0);
    }
  }
}

// A run of tokens, paired as `spread` pairs the weights.
__device__ __forceinline__ void permute(uint4 v, u32* pairs) {
  const u32 second = BITS == 4 ? v.z : v.y, third = BITS == 4 ? v.y : v.z;
  pairs[0] = __byte_perm(v.x, second, 0x5410), pairs[1] = __byte_perm(v.x, second, 0x7632);
  pairs[2] = __byte_perm(third, v.w, 0x5410), pairs[3] = __byte_perm(third, v.w, 0x7632);
}

// A pair of one half of `word`. A product takes it at no cost.
__device__ __forceinline__ u32 twice(u32 word, bool upper) {
  u32 pair;
  if (upper) asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b}; }" : "=r"(pair) : "r"(word));
  else asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a}; }" : "=r"(pair) : "r"(word));
  return pair;
}

// The pair that multiplies `spread`'s run j: the scale, and as much of the bias correction as fits.
template <bool LARGE>
__device__ __forceinline__ u32 factor(const Piece& piece, int j) {
  if (SCALE_TYPE == E8M0) return ((LARGE ? min(piece.scales, 128u) : piece.scales) + 126) * 0x00800080;
  if (SCALE_TYPE != E4M3) return 0x7B807B80;  // 2^120, for E4M3FN weights
  u32 both;                                   // the two scales as float16
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(both) : "h"(u16(piece.scales)));
#else
  const u32 high = __byte_perm(piece.scales, 0, 0x1404);
  const u32 nan = (((high & 0x7F007F00) + 0x01000100) >> 15 & 0x00010001) * 0x7E00;
  asm("mul.rn.f16x2 %0, %1, %2;"
      : "=r"(both)
      : "r"((high & 0x80008000) | (high >> 1 & 0x3F803F80) | nan), "r"(0x5C005C00));
#endif
  if (HALF) return twice(times(both, 0x58005800), j >= 2);
  return twice(__float_as_uint(half_to_float(j < 2 ? both : both >> 16) * 0x1p119f), true);
}

// Whether the warp has an e8m0 scale of 2 or more. Real weights have none, so callers branch around what it takes.
template <int N>
__device__ __forceinline__ bool has_large_scale(const Piece* pieces) {
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < N; i++) bits |= pieces[i].scales;
  return SCALE_TYPE == E8M0 && SCALES_WEIGHTS && __any_sync(~0u, bits >= 128);
}

// Run j as the tensor cores take it. If LARGE, a second product applies what `factor` cannot hold.
template <bool LARGE>
__device__ __forceinline__ void decode(const Piece& piece, int j, u32* pairs) {
  const u32 rest = piece.scales == 255 ? 0x7FC07FC0 : (max(piece.scales, 128u) - 1) * 0x00800080;
  spread(piece, j, pairs);
#pragma unroll
  for (int i = 0; i < 4; i++) {
    if (SCALES_WEIGHTS || !HALF) pairs[i] = times(pairs[i], factor<LARGE>(piece, j));
    if (LARGE) pairs[i] = times(pairs[i], rest);
  }
}

// Sets bit 7 of a byte if a weight is NaN, which `spread` takes for 480.
__device__ __forceinline__ void note_nans(const Piece& piece, u32& nans) {
#pragma unroll
  for (int i = 0; i < (BITS == 8 ? BITS : 0); i++) nans |= (piece.words[i] & 0x7F7F7F7F) + 0x01010101;
}

// NaN if any member of this thread's row has noted one, else `value`.
__device__ __forceinline__ float unless_nans(u32 nans, float value) {
  const bool any = BITS == 8 && (__ballot_sync(~0u, nans & 0x80808080) >> (threadIdx.x & 28) & 0xF);
  return any ? __uint_as_float(0x7FC00000) : value;
}

struct Row {
  const u8 *codes, *scales;
};

constexpr int SCALE_SIZE = SCALE_TYPE == FLOAT32 ? 4 : SCALES_CHUNKS ? 2 : 1;
constexpr int BLOCK = SCALE_TYPE == E4M3 ? 16 : 32;  // of FP4

// The first scale of the values from k on, k being a multiple of 32.
__device__ __forceinline__ const u8* scale_of(const Row& row, u32 k, u32 float_scale_shift) {
  return row.scales + (SCALES_CHUNKS ? (k >> float_scale_shift) * SCALE_SIZE : k / BLOCK);
}

// A row beyond the last repeats it, and its sums are not stored.
__device__ __forceinline__ Row find_row(const Arguments& a, int expert, int row) {
  row = min(row, int(a.N) - 1);
  const i64 first_scale = expert * a.scale_group_stride + (row >> a.scale_row_shift) * a.scale_row_stride;
  return {pinned(a.codes + (expert * a.N + row) * (a.K * BITS >> 3)),
          pinned(a.scales + first_scale * SCALE_SIZE)};
}

// The scales of a thread's piece of the chunk at k.
__device__ __forceinline__ u32 load_scales(const Row& row, u32 k, u32 K, u32 float_scale_shift) {
  if (SCALES_VARY) return __float_as_uint(load_float(scale_of(row, k, float_scale_shift), 0, SCALE_TYPE));
  if (SCALES_CHUNKS) return 0;
  const u8* from = scale_of(row, within_row(k + run_start(threadIdx.x % 4, 0), K), 0);
  return SCALE_TYPE == E8M0 ? __ldg(from) : __ldg(reinterpret_cast<const u16*>(from));
}

// From sm_90 a kernel may start while the one before it ends. It may only prefetch until it has waited for that one.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
