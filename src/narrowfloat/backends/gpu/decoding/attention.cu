// Attention for one token over a cache, and the rotary embedding of a prompt. The host defines HEAD_SIZE (a multiple of
// 32), GROUP (the query heads that share a key head) and WARPS.
//
// The cache is [2][kv heads][capacity][HEAD_SIZE], with the keys before the values.

constexpr int HALF = HEAD_SIZE / 2, PAIRS = (HALF + 31) / 32;  // a lane rotates PAIRS pairs of a head
constexpr int BLOCK_HEADS = GROUP < 8 ? GROUP : 8, BLOCKS_PER_GROUP = (GROUP + 7) / 8;
constexpr int KEY_VECTORS = HEAD_SIZE / 32, VALUE_WORDS = HEAD_SIZE / 16;  // what a thread loads of one token
constexpr int SPLIT_TOKENS = 16 * WARPS;  // the fewest tokens in a split. Twice as many are not yet worth splitting.
constexpr float LOWEST = -1e30f;

// Two values of a head that are HALF apart, for each of this lane's pairs.
struct Head {
  float2 pairs[PAIRS];

  __device__ Head(const void* from, i64 first, int type) {
#pragma unroll
    for (int i = 0; i < PAIRS; i++) {
      const int d = threadIdx.x % 32 + 32 * i;
      pairs[i] = {};
      if (from && d < HALF) pairs[i] = {load_float(from, first + d, type), load_float(from, first + d + HALF, type)};
    }
  }

  __device__ void store(void* to, i64 first) const {
#pragma unroll
    for (int i = 0; i < PAIRS; i++) {
      const int d = threadIdx.x % 32 + 32 * i;
      if (d < HALF)
        store_float(to, first + d, X_TYPE, pairs[i].x), store_float(to, first + d + HALF, X_TYPE, pairs[i].y);
    }
  }

  __device__ float dot(const Head& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < PAIRS; i++) sum += pairs[i].x * other.pairs[i].x + pairs[i].y * other.pairs[i].y;
    return warp_sum(sum);
  }

  __device__ void normalize(const Head& gain, float epsilon) {
    const float inverse = rsqrtf(dot(*this) / HEAD_SIZE + epsilon);
#pragma unroll
    for (int i = 0; i < PAIRS; i++) pairs[i].x *= inverse * gain.pairs[i].x, pairs[i].y *= inverse * gain.pairs[i].y;
  }

  // The pairs of `rotation` are cosines and sines.
  __device__ void rotate(const Head& rotation) {
#pragma unroll
    for (int i = 0; i < PAIRS; i++) {
      const float2 v = pairs[i], turn = rotation.pairs[i];
      pairs[i] = {round_to_x(v.x * turn.x - v.y * turn.y), round_to_x(v.y * turn.x + v.x * turn.y)};
    }
  }
};

__device__ __forceinline__ i64 cache_index(const Arguments& a, bool is_value, int kv_head, int position) {
  return ((is_value * a.kv_heads + kv_head) * a.capacity + position) * HEAD_SIZE;
}

// Rotates a prompt's queries in place, and writes its keys and values to the cache. The grid is (tokens, heads /
// WARPS), where the key and value heads are counted after the query heads.
extern "C" __global__ void __launch_bounds__(32 * WARPS) rotate_and_store(const Arguments a) {
  const int kv_heads = a.kv_heads, position = a.first_position + blockIdx.x;
  const int head = blockIdx.y * WARPS + threadIdx.x / 32, after_queries = head - GROUP * kv_heads;
  wait_for_previous_kernel();
  if (after_queries >= 2 * kv_heads) return;
  const bool is_query = after_queries < 0, is_value = after_queries >= kv_heads;
  const int kv_head = after_queries - is_value * kv_heads;
  const i64 first =
      (is_query ? i64(blockIdx.x) * GROUP * kv_heads + head : i64(blockIdx.x) * kv_heads + kv_head) * HEAD_SIZE;
  Head values(is_query ? a.q : is_value ? a.v : a.k, first, X_TYPE);
  if (!is_value) {
    const void* gain = is_query ? a.q_gain : a.k_gain;
    if (gain) values.normalize(Head(gain, 0, X_TYPE), is_query ? a.q_epsilon : a.k_epsilon);
    values.rotate(Head(a.rotations, i64(position) * HEAD_SIZE, FLOAT32));
  }
  if (is_query)
    values.store(a.q, first);
  else
    values.store(a.cache, cache_index(a, is_value, kv_head, position));
}

// A warp's 16 tokens, as the tensor cores take them. A token from `stop` on is replaced by the last one.
struct Tile {
  struct alignas(VALUE_WORDS % 4 ? 8 : 16) Words {
    u32 words[VALUE_WORDS];
  };
  uint4 keys[2][KEY_VECTORS];  // of tokens quad and quad + 8
  Words values[4];             // of tokens 2 * quad_lane and the next, and of those 8 later

  __device__ void load(const u16* all_keys, const u16* all_values, int first, int stop) {
    const int quad = threadIdx.x % 32 / 4, quad_lane = threadIdx.x % 4;
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const uint4* key = reinterpret_cast<const uint4*>(all_keys + min(first + 8 * h + quad, stop - 1) * HEAD_SIZE);
#pragma unroll
      for (int i = 0; i < KEY_VECTORS; i++) keys[h][i] = key[4 * i + quad_lane];
    }
#pragma unroll
    for (int t = 0; t < 4; t++) {
      const int token = min(first + t / 2 * 8 + 2 * quad_lane + t % 2, stop - 1);
      values[t] = reinterpret_cast<const Words*>(all_values + token * HEAD_SIZE)[quad];
    }
  }
};

// A running softmax, in base 2, and the values weighted by it. Each quad has the softmax of one head.
struct Running {
  float top = LOWEST, total = 0;
  float mixed[VALUE_WORDS][4] =
      {};  // [i][2 * e + c] is value 2 * (VALUE_WORDS * quad + i) + e of head 2 * quad_lane + c

  __device__ void add(const uint4* query, const Tile& tile, int n_tokens, float scaling) {
    float scores[4], tile_top = LOWEST;
#pragma unroll
    for (int h = 0; h < 2; h++) {
      float d[4] = {};
#pragma unroll
      for (int i = 0; i < KEY_VECTORS; i++) {
        const uint4 q = query[4 * i], k = tile.keys[h][i];
        mma(d, q.x, 0, q.y, 0, k.x, k.y);
        mma(d, q.z, 0, q.w, 0, k.z, k.w);
      }
#pragma unroll
      for (int c = 0; c < 2; c++) {
        scores[2 * h + c] = 8 * h + 2 * int(threadIdx.x % 4) + c < n_tokens ? d[c] * scaling : LOWEST;
        tile_top = fmaxf(tile_top, scores[2 * h + c]);
      }
    }
    const float new_top = fmaxf(top, warp_max<4>(tile_top)), decay = exp2f(top - new_top);
    top = new_top, total *= decay;
#pragma unroll
    for (int t = 0; t < 4; t++) total += scores[t] = exp2f(scores[t] - top);
    const u32 weights[2] = {pack_pair(scores[0], scores[1]), pack_pair(scores[2], scores[3])};
    const float decays[2] = {__shfl_sync(~0u, decay, threadIdx.x % 4 * 8),
                             __shfl_sync(~0u, decay, threadIdx.x % 4 * 8 + 4)};
#pragma unroll
    for (int i = 0; i < VALUE_WORDS; i++) {
      const auto pair = [&](int t, int e) {
        return __byte_perm(tile.values[t].words[i], tile.values[t + 1].words[i], e ? 0x7632 : 0x5410);
      };
#pragma unroll
      for (int j = 0; j < 4; j++) mixed[i][j] *= decays[j % 2];
      mma(mixed[i], pair(0, 0), pair(0, 1), pair(2, 0), pair(2, 1), weights[0], weights[1]);
    }
  }
};

// One head's result over some of the tokens, not yet divided by `total`.
struct alignas(16) Partial {
  float mixed[HEAD_SIZE], top, total;
};

// Returns `mixed` d to d + 3 of the partial results together, which are `stride` apart, and sets their top and total.
template <int MOST>
__device__ __forceinline__ float4 combine(const Partial* parts, int stride, int count, int d, float& top,
                                          float& total) {
  float4 sum = {};
  top = LOWEST, total = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += MOST) {
    float4 mixed[MOST];
    float2 softmax[MOST];
    float new_top = top;
#pragma unroll
    for (int i = 0; i < MOST; i++) {
      const Partial& part = parts[min(first + i, count - 1) * stride];
      mixed[i] = *reinterpret_cast<const float4*>(part.mixed + d), softmax[i] = {part.top, part.total};
      new_top = fmaxf(new_top, softmax[i].x);
    }
    const float decay = exp2f(top - new_top);
    top = new_top, total *= decay, sum = {sum.x * decay, sum.y * decay, sum.z * decay, sum.w * decay};
#pragma unroll
    for (int i = 0; i < MOST; i++) {
      const float weight = first + i < count ? exp2f(softmax[i].x - top) : 0;
      total += weight * softmax[i].y;
      sum.x += weight * mixed[i].x, sum.y += weight * mixed[i].y, sum.z += weight * mixed[i].z,
          sum.w += weight * mixed[i].w;
    }
  }
  return sum;
}

// The grid is (kv heads * BLOCKS_PER_GROUP, splits). The earlier tokens are divided among as many splits as their
// number calls for, and the other thread blocks leave at once. The first split also takes the new token and stores it.
// The last split to finish combines all their results, in a fixed order.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 2) attend(const Arguments a) {
  extern __shared__ Partial parts[];  // [WARPS + 1][BLOCK_HEADS], of which the last are the new token's
  __shared__ uint4 queries[BLOCK_HEADS][HEAD_SIZE / 8 + 4];  // padded against bank conflicts
  __shared__ bool is_last;
  const int warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, quad_lane = threadIdx.x % 4;
  const int kv_head = blockIdx.x / BLOCKS_PER_GROUP, first_in_group = blockIdx.x % BLOCKS_PER_GROUP * 8;
  const int first_head = kv_head * GROUP + first_in_group, n_heads = min(GROUP - first_in_group, 8);

  // The position and the earlier tokens were written before the previous kernel started.
  const int position = *a.position, earlier = min(position, int(a.window) - 1);
  const int even_share = (earlier + 16 * gridDim.y - 1) / (16 * gridDim.y) * 16;
  const int per_split = max(even_share, earlier <= 2 * SPLIT_TOKENS ? 2 * SPLIT_TOKENS : SPLIT_TOKENS);
  const int n_splits = max((earlier + per_split - 1) / per_split, 1);
  let_next_kernel_start();  // the output projection loads its weights meanwhile
  if (blockIdx.y >= n_splits) return;
  const int start = position - earlier + blockIdx.y * per_split, stop = min(start + per_split, position);
  const u16 *keys = a.cache + cache_index(a, false, kv_head, 0), *values = a.cache + cache_index(a, true, kv_head, 0);
  Tile tile;
  if (start + 16 * warp < stop) tile.load(keys, values, start + 16 * warp, stop);
  for (int first = start + 16 * (WARPS + threadIdx.x / 2); first < stop; first += 16 * 16 * WARPS)
    prefetch_range((threadIdx.x % 2 ? values : keys) + first * HEAD_SIZE, min(stop - first, 16) * HEAD_SIZE * 2);
  const Head rotation(a.rotations, i64(position) * HEAD_SIZE, FLOAT32);
  const Head q_gain(a.q_gain, 0, X_TYPE), k_gain(a.k_gain, 0, X_TYPE);
  const float scaling = a.scaling * 1.4426950408889634;

  wait_for_previous_kernel();
#pragma unroll 1
  for (int head = warp; head < n_heads; head += WARPS) {
    Head q(a.q, (first_head + head) * HEAD_SIZE, X_TYPE), k(a.k, kv_head * HEAD_SIZE, X_TYPE);
    const Head v(a.v, kv_head * HEAD_SIZE, X_TYPE);
    if (a.q_gain) q.normalize(q_gain, a.q_epsilon);
    if (a.k_gain) k.normalize(k_gain, a.k_epsilon);
    q.rotate(rotation), k.rotate(rotation);
    q.store(queries[head], 0);
    Partial& own = parts[WARPS * BLOCK_HEADS + head];
    own.top = q.dot(k) * scaling, own.total = 1;
#pragma unroll
    for (int i = 0; i < PAIRS; i++) {
      const int d = threadIdx.x % 32 + 32 * i;
      if (d < HALF) own.mixed[d] = v.pairs[i].x, own.mixed[d + HALF] = v.pairs[i].y;
    }
    if (blockIdx.y == 0 && first_in_group + head == 0)
      k.store(a.cache, cache_index(a, false, kv_head, position)),
          v.store(a.cache, cache_index(a, true, kv_head, position));
  }
  __syncthreads();

  Running running;
#pragma unroll 1
  for (int first = start + 16 * warp; first < stop; first += 16 * WARPS) {
    running.add(queries[min(quad, n_heads - 1)] + quad_lane, tile, stop - first, scaling);
    if (first + 16 * WARPS < stop) tile.load(keys, values, first + 16 * WARPS, stop);
  }
  const float warp_total = warp_sum<4>(running.total);
  Partial* own = parts + warp * BLOCK_HEADS;
  if (quad < n_heads && quad_lane == 0) own[quad].top = running.top, own[quad].total = warp_total;
#pragma unroll
  for (int i = 0; i < 4 * VALUE_WORDS; i++) {
    const int head = 2 * quad_lane + i % 2;
    if (head < n_heads) own[head].mixed[2 * VALUE_WORDS * quad + i / 2] = running.mixed[i / 4][i % 4];
  }
  __syncthreads();

  Partial* splits = reinterpret_cast<Partial*>(a.partials) + first_head * gridDim.y;  // [heads][splits]
  const auto finish = [&](int head, int d, float4 sum, float total) {
    const uint2 words = {pack_pair(sum.x / total, sum.y / total), pack_pair(sum.z / total, sum.w / total)};
    static_cast<uint2*>(a.out)[((first_head + head) * HEAD_SIZE + d) / 4] = words;
  };
  for (int i = 4 * threadIdx.x; i < n_heads * HEAD_SIZE; i += 4 * 32 * WARPS) {
    const int head = i / HEAD_SIZE, d = i % HEAD_SIZE;
    float top, total;
    const float4 sum = combine<WARPS + 1>(parts + head, BLOCK_HEADS, WARPS + (blockIdx.y == 0), d, top, total);
    Partial& split = splits[head * gridDim.y + blockIdx.y];
    if (n_splits == 1)
      finish(head, d, sum, total);
    else
      *reinterpret_cast<float4*>(split.mixed + d) = sum;
    if (n_splits > 1 && d == 0) split.top = top, split.total = total;
  }
  if (n_splits == 1) return;
  __syncthreads();
  if (threadIdx.x == 0) {
    u32 finished;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(finished)
                 : "l"(a.counters + blockIdx.x), "r"(n_splits - 1)
                 : "memory");
    is_last = finished == n_splits - 1;
  }
  __syncthreads();
  for (int i = 4 * threadIdx.x; is_last && i < n_heads * HEAD_SIZE; i += 4 * 32 * WARPS) {
    float top, total;
    const float4 sum = combine<16>(splits + i / HEAD_SIZE * gridDim.y, 1, n_splits, i % HEAD_SIZE, top, total);
    finish(i / HEAD_SIZE, i % HEAD_SIZE, sum, total);
  }
}
