// What all the CUDA GEMMs share: decoding plain-layout weights into tensor core operands.
//
// A token is a row of x. K is processed in chunks of 128, and a run is 8 consecutive values that one thread holds. The
// four threads of a quad share a weight row. The order of the sum over K is free, so each thread loads whole words of
// the row, and x is permuted to match.
//
// The host defines BITS (4 for E2M1, 8 for E4M3FN), SCALE_TYPE (a Type), SCALE_PER_CHUNK (float scales
// multiply each chunk's sums) and RAGGED_K (K is a multiple of 32, but not of the chunk). ONE_TOKEN is for gemv.cu,
// which applies every scale to sums.

constexpr int CHUNK = 128, RUNS = 4;  // a thread holds RUNS runs of each chunk

// A scale multiplies the weights if that is exact in the type of x. Otherwise it multiplies the sums that it covers.
constexpr bool FLOAT_SCALES = SCALE_TYPE <= BFLOAT16;
constexpr bool SCALE_PER_RUN = SCALE_TYPE == E8M0 && X_IS_FP16 && !ONE_TOKEN;
constexpr bool SCALE_IN_DECODE = !FLOAT_SCALES && !SCALE_PER_RUN;

// The decoded weights are too small by this factor, which the epilogue applies.
constexpr float DECODE_CORRECTION = BITS == 8 ? (X_IS_FP16 ? 0x1p8f : 1) : SCALE_TYPE == E4M3 ? 0x1p7f : 1;

// Keeps a pointer in registers. The compiler would otherwise recompute it for every chunk.
template <typename T>
__device__ __forceinline__ T* keep_in_register(T* pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// Multiplies two pairs of values of the type of x.
__device__ __forceinline__ u32 mul_x2(u32 a, u32 b) {
  u32 product;
  if constexpr (X_IS_FP16)
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  else
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000));
  return product;
}

// Returns the index within a chunk at which a thread's run j starts.
__device__ __forceinline__ int run_start(int quad_lane, int j) {
  if (SCALE_PER_RUN || BITS == 16) return 32 * j + 8 * quad_lane;  // the quad's runs make up one scale block
  return BITS == 4 ? 32 * quad_lane + 8 * j : 64 * (j / 2) + 16 * quad_lane + 8 * (j % 2);
}

// One thread's share of a chunk of one weight row.
struct Fragment {
  u32 words[BITS];
  u32 scales;  // one-byte scales in little-endian order, or the bits of a float
};

__device__ __forceinline__ void set_words(Fragment& fragment, int vector, uint4 v) {
  u32* words = fragment.words + 4 * vector;
  words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
}

// Maps an index beyond the row's end into its last block. Those weights are then multiplied by zeros.
__device__ __forceinline__ u32 clamp_to_row(u32 start, u32 K) {
  return RAGGED_K && start >= K ? K - 32 + start % 32 : start;
}

// Returns the bits of `a` where the mask is set and those of `b` elsewhere, in one instruction.
__device__ __forceinline__ u32 select_bits(u32 mask, u32 a, u32 b) {
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xE2;" : "=r"(bits) : "r"(a), "r"(mask), "r"(b));
  return bits;
}

// Moves the fields of run j's codes to their places in four pairs of x's type. The exponent bias is not yet corrected.
__device__ __forceinline__ void unpack_run(const Fragment& fragment, int j, u32* pairs) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    if constexpr (BITS == 16) {
      pairs[i] = fragment.words[4 * j + i];
    } else if constexpr (BITS == 8) {  // bytes 0 and 2 of a word, then 1 and 3
      const u32 high = fragment.words[2 * j + i / 2] << (i % 2 ? 0 : 8);
      pairs[i] = (high & 0x80008000) | (X_IS_FP16 ? high >> 1 & 0x3F803F80 : high >> 4 & 0x07F007F0);
    } else {  // nibbles i and i + 4. Two such pairs share one shift for their signs and one for their other bits.
      constexpr int GAP = X_IS_FP16 ? 3 : 6;
      const int near = X_IS_FP16 ? 4 - i % 2 * 4 : 8 - i / 2 * 8, far = 12 - 4 * i - near;
      const u32 word = fragment.words[j], rest = near ? word << (near - GAP) : word >> GAP;
      const u32 both = select_bits(X_IS_FP16 ? 0x80808080 : 0x88008800, word << near, rest);
      pairs[i] = both << far & (X_IS_FP16 ? 0x8E008E00 : 0x81C081C0);
    }
  }
}

// Pairs the values of a run of x as `unpack_run` pairs the weights.
__device__ __forceinline__ void permute_x(uint4 v, u32* pairs) {
  const u32 second = BITS == 4 ? v.z : v.y, third = BITS == 4 ? v.y : v.z;
  pairs[0] = __byte_perm(v.x, second, 0x5410), pairs[1] = __byte_perm(v.x, second, 0x7632);
  pairs[2] = __byte_perm(third, v.w, 0x5410), pairs[3] = __byte_perm(third, v.w, 0x7632);
}

// Returns one half of `word` in both halves. The multiply instruction does this for free.
__device__ __forceinline__ u32 broadcast_half(u32 word, bool upper) {
  u32 pair;
  if (upper)
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b}; }" : "=r"(pair) : "r"(word));
  else
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a}; }" : "=r"(pair) : "r"(word));
  return pair;
}

__device__ __forceinline__ float power_of_two(u32 e8m0) {
  return __uint_as_float(e8m0 == 255 ? 0x7FC00000 : max(e8m0 << 23, 1u << 22));
}

__device__ __forceinline__ u32 e4m3_pair_to_halves(u32 codes) {
  u32 both;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(both) : "h"(u16(codes)));
#else
  const u32 high = __byte_perm(codes, 0, 0x1404);
  const u32 nan = (((high & 0x7F007F00) + 0x01000100) >> 15 & 0x00010001) * 0x7E00;
  asm("mul.rn.f16x2 %0, %1, %2;"
      : "=r"(both)
      : "r"((high & 0x80008000) | (high >> 1 & 0x3F803F80) | nan), "r"(0x5C005C00));
#endif
  return both;
}

// Returns the pair that multiplies unpacked run j: its scale, and as much of the bias correction as fits.
template <bool LARGE>
__device__ __forceinline__ u32 decode_multiplier(const Fragment& fragment, int j) {
  if (SCALE_TYPE == E8M0) return ((LARGE ? min(fragment.scales, 128u) : fragment.scales) + 126) * 0x00800080;
  if (SCALE_TYPE != E4M3) return 0x7B807B80;  // 2^120, for E4M3FN weights
  const u32 both = e4m3_pair_to_halves(fragment.scales);
  if (X_IS_FP16) return broadcast_half(mul_x2(both, 0x58005800), j >= 2);
  return broadcast_half(__float_as_uint(half_to_float(j < 2 ? both : both >> 16) * 0x1p119f), true);
}

// Returns whether the warp has an e8m0 scale of 2 or more. Real weights have none, so that case has its own branch.
template <int N>
__device__ __forceinline__ bool has_large_scale(const Fragment* fragments) {
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < N; i++) bits |= fragments[i].scales;
  return SCALE_TYPE == E8M0 && SCALE_IN_DECODE && __any_sync(~0u, bits >= 128);
}

// Decodes run j for the tensor cores. If LARGE, a second multiply applies what `decode_multiplier` cannot hold.
template <bool LARGE>
__device__ __forceinline__ void decode(const Fragment& fragment, int j, u32* pairs) {
  const u32 rest = fragment.scales == 255 ? 0x7FC07FC0 : (max(fragment.scales, 128u) - 1) * 0x00800080;
  unpack_run(fragment, j, pairs);
#pragma unroll
  for (int i = 0; i < 4; i++) {
    if (SCALE_IN_DECODE || !X_IS_FP16) pairs[i] = mul_x2(pairs[i], decode_multiplier<LARGE>(fragment, j));
    if (LARGE) pairs[i] = mul_x2(pairs[i], rest);
  }
}

// Sets bit 7 of a byte if a weight is NaN, which `unpack_run` would decode as 480.
__device__ __forceinline__ void detect_nans(const Fragment& fragment, u32& nans) {
#pragma unroll
  for (int i = 0; i < (BITS == 8 ? BITS : 0); i++) nans |= (fragment.words[i] & 0x7F7F7F7F) + 0x01010101;
}

// Returns NaN if any thread of the quad has detected one, and `value` otherwise.
__device__ __forceinline__ float propagate_nans(u32 nans, float value) {
  const bool any = BITS == 8 && (__ballot_sync(~0u, nans & 0x80808080) >> (threadIdx.x & 28) & 0xF);
  return any ? __uint_as_float(0x7FC00000) : value;
}

__device__ __forceinline__ uint4 load_streaming(const u8* from) {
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

struct Row {
  const u8 *codes, *scales;
};

constexpr int SCALE_SIZE = SCALE_TYPE == FLOAT32 ? 4 : FLOAT_SCALES ? 2 : 1;
constexpr int BLOCK = SCALE_TYPE == E4M3 ? 16 : 32;  // the FP4 elements that share a scale

// Returns the address of the scale of element k, which is a multiple of 32.
__device__ __forceinline__ const u8* scale_of(const Row& row, u32 k, u32 float_scale_shift) {
  return row.scales + (FLOAT_SCALES ? (k >> float_scale_shift) * SCALE_SIZE : k / BLOCK);
}

// A row beyond N is clamped to the last one, and its sums are not stored.
template <typename Weight>
__device__ __forceinline__ Row find_row(const Weight& a, int expert, int row) {
  row = min(row, int(a.N) - 1);
  const i64 first_scale = expert * a.scale_group_stride + (row >> a.scale_row_shift) * a.scale_row_stride;
  return {keep_in_register(a.codes + (expert * a.N + row) * (a.K * BITS >> 3)),
          keep_in_register(a.scales + first_scale * SCALE_SIZE)};
}

template <typename Grouped>
__device__ __forceinline__ i64 load_offset(const Grouped& a, int i) {
  return a.offsets_type == INT64 ? static_cast<const i64*>(a.offsets)[i] : static_cast<const int*>(a.offsets)[i];
}

// Returns the first row of x that belongs to group g of a grouped GEMM, clamped to the rows that exist.
template <typename Grouped>
__device__ __forceinline__ int group_start(const Grouped& a, int g) {
  return min(max(load_offset(a, g), 0ll), a.M);
}

// Loads the scales of this thread's fragment of the chunk at k.
__device__ __forceinline__ u32 load_scales(const Row& row, u32 k, u32 K, u32 float_scale_shift) {
  if (SCALE_PER_CHUNK) return __float_as_uint(load_float(scale_of(row, k, float_scale_shift), 0, SCALE_TYPE));
  if (FLOAT_SCALES) return 0;
  const u8* from = scale_of(row, clamp_to_row(k + run_start(threadIdx.x % 4, 0), K), 0);
  return SCALE_TYPE == E8M0 ? __ldg(from) : __ldg(reinterpret_cast<const u16*>(from));
}
