"""Which CUDA kernel takes a product, and in what shape. The choices are fixed, from measurements on an H100."""

from functools import lru_cache

from narrowfloat.backends.gpu.gemm.cuda.configs import FewRows, Hopper, Shape, Staged
from narrowfloat.backends.gpu.gemm.cuda.weights import Weight
from narrowfloat.backends.gpu.runtime.launch import Target

_MOST_SCRATCH = 120_000_000


@lru_cache(maxsize=4096)
def choose_shape(w: Weight, m: int, half: bool, grouped: bool, scales_aligned: bool, target: Target) -> Shape | None:
    """None where another kind of kernel is faster."""
    if grouped:
        return FewRows(1, 1, 8, grouped=True) if m <= 128 else None
    rows_each = w.n / target.processors
    if target.capability == 90:
        has_wgmma = not (half and w.is_mx)
        if scales_aligned and Staged.takes(w) and m <= (_most_staged_tokens(w, rows_each) if has_wgmma else 64):
            return _staged(w, m, target)
        if has_wgmma and m > (8 if rows_each > 128 and not w.is_mx else 16):
            return _hopper(w, m, target)
    return _few_rows(w, m, rows_each) if m <= 32 else None


def _most_staged_tokens(w: Weight, rows_each: float) -> int:
    """Each thread block reads all of x, and those of the wgmma kernel take more weight rows."""
    if rows_each > 64:
        return 32
    return 64 if rows_each <= 32 or (w.bits == 8 and not w.scales_vary) else 48


def _staged(w: Weight, m: int, target: Target) -> Staged:
    """One thread block on each multiprocessor where the weight is short enough, and else waves of them."""
    rows_each, is_fp4 = w.n / target.processors, w.bits == 4
    token_tiles = next(count for count in (1, 2, 4, 6, 8) if m <= 8 * count)
    if m > 16:
        if rows_each > 64:
            return Staged(2, token_tiles, 4, 2, 1, 2 if is_fp4 and m <= 32 else 1)
        gains_from_splitting_k = rows_each > 16 and w.k > 8192 and (is_fp4 or (m > 32 and not w.scales_vary))
        tiles = 2 if rows_each > 32 or gains_from_splitting_k else 1
        return Staged(tiles, token_tiles, 2, 4, 1, 1, parts=_parts(target.processors, -(-w.n // (32 * tiles)), 4))
    resident = 2 if is_fp4 and m <= 8 else 1
    if rows_each <= 16:
        return Staged(1, token_tiles, 1, 8, 1, resident)
    if not is_fp4 and (w.k <= 4096 or 32 < rows_each <= 64):
        return Staged(1, token_tiles, 2, 4, 1, 2)
    if not is_fp4 or rows_each <= 32:
        return Staged(2, token_tiles, 1, 8, 1, resident)
    return Staged(2, token_tiles, 2, 4, 2 if rows_each > 64 and m <= 8 else 1, 2)


def _few_rows(w: Weight, m: int, rows_each: float) -> FewRows:
    """About 16 warps on each multiprocessor at once, or else many small thread blocks."""
    warps = 16 if rows_each <= 32 else 8 if rows_each <= (128 if w.bits == 8 else 96) else 4
    if m > 8:
        return FewRows(2, 2, warps)
    if w.bits == 8:
        return FewRows(2, 1, 16) if rows_each <= 32 else FewRows(1, 1, 4, 2) if rows_each <= 64 else FewRows(1, 1, 8)
    return FewRows(1 if rows_each <= 32 else 2, 1, warps)


def _hopper(w: Weight, m: int, target: Target) -> Hopper | None:
    row_tiles = -(-w.n // 128)
    most_tokens = 128 if w.scales_vary or 4 * row_tiles * -(-m // 256) <= target.processors else 256
    tokens = next(size for size in (16, 64, 128, 256) if m <= size or size == most_tokens)
    tiles = row_tiles * -(-m // tokens)
    if tokens <= 64 and not target.processors // 3 < tiles <= target.processors:
        stages, depth = (3, 3) if w.bits == 8 else (4, 4)
        resident = 2
    else:
        stages, depth, resident = (3, 1, 1) if tokens == 256 else (4, 4 if tokens <= 64 else 2, 1)
    shape = Hopper(tokens, stages, depth, resident, parts=_parts(resident * target.processors, tiles, 8))
    too_many = shape.scratch_bytes(m, w) > _MOST_SCRATCH or (w.scales_vary and m > 512) or m > 65535
    return None if too_many else shape


def _parts(places: int, tiles: int, most: int) -> int:
    """Of K, so that the thread blocks fill their places. Clusters of more than two do not reach all of them."""
    return max(min(places // tiles, 2), min(places * 4 // 5 // tiles, most), 1)
