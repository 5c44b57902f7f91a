"""Chooses the CUDA kernel and its config for a GEMM. The choices are fixed, and come from measurements on an H100."""

from functools import lru_cache, partial

from narrowfloat.backends.gpu.gemm.cuda.configs import Config, Sm75MmaConfig, Sm90TmaConfig, Sm90WgmmaConfig
from narrowfloat.backends.gpu.gemm.cuda.weights import WeightDesc
from narrowfloat.backends.gpu.runtime.device import Target

MAX_INDEXED_ROWS = 128  # up to here a grouped GEMM runs on the mma kernel, which also takes unsorted rows
_MAX_SCRATCH_BYTES = 120_000_000


@lru_cache(maxsize=4096)
def choose_config(
    w: WeightDesc, m: int, x_is_fp16: bool, grouped: bool, scales_aligned: bool, target: Target
) -> Config | None:
    """Returns None where cuBLAS or the Triton kernel is faster."""
    has_wgmma = target.capability == 90 and not (x_is_fp16 and w.is_mx)
    if grouped and m <= MAX_INDEXED_ROWS:
        return Sm75MmaConfig(row_tiles=1, token_tiles=1, warps=8, grouped=True)
    if grouped:
        return _grouped_wgmma_config(w, m) if has_wgmma else None
    rows_per_sm = w.n / target.n_sms
    if target.capability == 90:
        if scales_aligned and Sm90TmaConfig.accepts(w) and m <= (_max_tma_tokens(w, rows_per_sm) if has_wgmma else 64):
            return _tma_config(w, m, target)
        if has_wgmma and m > (8 if rows_per_sm > 128 and not w.is_mx else 16):
            return _wgmma_config(w, m, x_is_fp16, target)
    return _mma_config(w, m, rows_per_sm) if m <= 32 else None


def _max_tma_tokens(w: WeightDesc, rows_per_sm: float) -> int:
    """Returns the M beyond which wgmma wins. Every thread block reads all of x, and wgmma needs fewer of them."""
    if rows_per_sm > 64:
        return 32
    return 64 if rows_per_sm <= 32 or (w.bits == 8 and not w.float_scales_vary) else 48


def _tma_config(w: WeightDesc, m: int, target: Target) -> Sm90TmaConfig:
    """Aims for one thread block per SM if N is small enough, and for several waves otherwise."""
    rows_per_sm, is_fp4 = w.n / target.n_sms, w.bits == 4
    config = partial(Sm90TmaConfig, token_tiles=next(count for count in (1, 2, 4, 6, 8) if m <= 8 * count))
    if m > 16:
        if rows_per_sm > 64:
            return config(row_tiles=2, row_warps=4, k_warps=2, blocks_per_sm=2 if is_fp4 and m <= 32 else 1)
        gains_from_split_k = rows_per_sm > 16 and w.k > 8192 and (is_fp4 or (m > 32 and not w.float_scales_vary))
        row_tiles = 2 if rows_per_sm > 32 or gains_from_split_k else 1
        split_k = _split_k(target.n_sms, -(-w.n // (32 * row_tiles)), limit=4)
        return config(row_tiles=row_tiles, row_warps=2, k_warps=4, blocks_per_sm=1, split_k=split_k)
    blocks_per_sm = 2 if is_fp4 and m <= 8 else 1
    if rows_per_sm <= 16:
        return config(row_tiles=1, row_warps=1, k_warps=8, blocks_per_sm=blocks_per_sm)
    if not is_fp4 and (w.k <= 4096 or 32 < rows_per_sm <= 64):
        return config(row_tiles=1, row_warps=2, k_warps=4, blocks_per_sm=2)
    if not is_fp4 or rows_per_sm <= 32:
        return config(row_tiles=2, row_warps=1, k_warps=8, blocks_per_sm=blocks_per_sm)
    return config(row_tiles=2, row_warps=2, k_warps=4, steps=2 if rows_per_sm > 64 and m <= 8 else 1, blocks_per_sm=2)


def _mma_config(w: WeightDesc, m: int, rows_per_sm: float) -> Sm75MmaConfig:
    """Aims for about 16 resident warps per SM, or for many small thread blocks if N is large."""
    warps = 16 if rows_per_sm <= 32 else 8 if rows_per_sm <= (128 if w.bits == 8 else 96) else 4
    if m > 8:
        return Sm75MmaConfig(row_tiles=2, token_tiles=2, warps=warps)
    if w.bits == 4:
        return Sm75MmaConfig(row_tiles=1 if rows_per_sm <= 32 else 2, token_tiles=1, warps=warps)
    if rows_per_sm <= 32:
        return Sm75MmaConfig(row_tiles=2, token_tiles=1, warps=16)
    if rows_per_sm <= 64:
        return Sm75MmaConfig(row_tiles=1, token_tiles=1, warps=4, prefetch_depth=2)
    return Sm75MmaConfig(row_tiles=1, token_tiles=1, warps=8)


def _wgmma_config(w: WeightDesc, m: int, x_is_fp16: bool, target: Target) -> Sm90WgmmaConfig | None:
    row_tiles = -(-w.n // 128)
    wide_tiles = row_tiles * -(-m // 256)
    # Splitting a long K by four fills the GPU only if its clusters, which cannot use every SM, all fit at once.
    fills_in_fours = m > 128 and w.k > 8192 and 0.72 <= 4 * wide_tiles / target.n_sms <= 0.85
    is_small = 4 * wide_tiles <= target.n_sms and not fills_in_fours
    ends_in_a_thin_wave = 1 <= wide_tiles // target.n_sms <= 2 and 0 < wide_tiles % target.n_sms <= target.n_sms // 3
    max_tokens = 128 if is_small or ends_in_a_thin_wave or (w.float_scales_vary and x_is_fp16) else 256
    tokens = next(size for size in (16, 64, 128, 256) if m <= size or size == max_tokens)
    n_tiles = row_tiles * -(-m // tokens)
    if tokens <= 64 and not target.n_sms // 3 < n_tiles <= target.n_sms:
        stages, depth = (3, 3) if w.bits == 8 else (4, 4)
        blocks_per_sm = 2
    elif m > 128 and ends_in_a_thin_wave and not w.float_scales_vary:
        stages, depth, blocks_per_sm = 2, 2, 2
    else:
        stages, depth = (3, 1) if tokens == 256 else (4, 4 if tokens <= 64 else 2)
        blocks_per_sm = 1
    split_k = 4 if fills_in_fours and tokens == 256 else _split_k(blocks_per_sm * target.n_sms, n_tiles, limit=8)
    config = Sm90WgmmaConfig(
        tokens=tokens,
        stages=stages,
        prefetch_depth=depth,
        blocks_per_sm=blocks_per_sm,
        split_k=split_k,
        rescales=w.float_scales_vary and tokens == 256,
    )
    m_is_too_large = config.scratch_bytes(m, w) > _MAX_SCRATCH_BYTES or (w.float_scales_vary and m > 512) or m > 65535
    return None if m_is_too_large else config


def _grouped_wgmma_config(w: WeightDesc, m: int) -> Sm90WgmmaConfig | None:
    """Two thread blocks share an SM, because an expert's K is often too short to hide their starts and ends."""
    tokens = 16 if m <= 12 * w.groups else 64 if m <= 64 * w.groups or w.float_scales_vary else 128
    stages, depth = (2, 2) if tokens == 128 else (3, 3)
    config = Sm90WgmmaConfig(tokens=tokens, stages=stages, prefetch_depth=depth, blocks_per_sm=2, grouped=True)
    fits = config.scratch_bytes(m, w) <= _MAX_SCRATCH_BYTES + 2 * m * w.k and config.token_tiles(m, w) <= 65535
    return config if fits else None


def _split_k(resident_blocks: int, n_tiles: int, limit: int) -> int:
    """Chooses the split-K factor that fills the SMs. Clusters of more than two thread blocks cannot use every SM."""
    return max(min(resident_blocks // n_tiles, 2), min(resident_blocks * 4 // 5 // n_tiles, limit), 1)
