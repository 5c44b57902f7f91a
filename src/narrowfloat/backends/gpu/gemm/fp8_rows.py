"""Requantizes MXFP4 to FP8 with a scale for each row, which tensor cores multiply from Ada on."""

import triton
import triton.language as tl

from narrowfloat.backends.gpu.runtime.launch import Tile, as_units, empty, launch_tiles
from narrowfloat.backends.gpu.runtime.memory import load_codes, locate, store_words
from narrowfloat.backends.interface import Buffer, Parts, QuantDesc
from narrowfloat.formats import dtypes, schemes
from narrowfloat.triton.compile_time import scheme_constants
from narrowfloat.triton.elements import values_of
from narrowfloat.triton.packing import encode_words

_BIAS = tl.constexpr(127)  # of an e8m0 scale
# E4M3 holds every E2M1 value times 2^-8 to 2^6.
_LOWEST_SHIFT, _HIGHEST_SHIFT = tl.constexpr(-8), tl.constexpr(6)
# With row scales from 2^-63 to 2^63, a sum times both scales overflows or underflows only if the result does.
_SAFE_EXPONENT = tl.constexpr(63)


def as_fp8_rows(parts: Parts, desc: QuantDesc, inexact: Buffer | None = None) -> tuple[Buffer, Buffer]:
    """Returns the elements and the row scales. Blocks within 2^14 of their row's largest scale stay exact.

    Args:
        inexact: zeros, one for each row. A row's is set to 1 if an FP8 GEMM could not use its exact values.
    """
    _, n, k = desc.shape
    elements, scales = empty(parts.elements, (n, k)), empty(parts.elements, (n, 1), dtypes.float32)
    constants = (scheme_constants(scheme, scheme.default_rule) for scheme in (desc.scheme, schemes.fp8_row))
    arguments = *as_units(parts.elements, k, 4), parts.scales, *as_units(elements, k, 8), scales, inexact, *constants
    launch_tiles(
        _requantize_kernel, desc.shape, Tile(rows=1, columns=4096, warps=4), *arguments, triton.next_power_of_2(k // 32)
    )
    return elements, scales


@triton.jit
def _requantize_kernel(
    data: tl.tensor,
    data_units: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    out_units: tl.tensor,
    row_scales: tl.tensor,
    inexact: tl.tensor,
    source: tl.constexpr,
    result: tl.constexpr,
    slots: tl.constexpr,
    batches: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    tile: tl.constexpr,
) -> None:
    at = locate(rows, columns, tile)
    if tile.overshoots and at.batch >= batches:
        return
    n_blocks = columns // source.along
    scales += at.row * n_blocks
    all_blocks = tl.arange(0, slots)
    largest = tl.max(tl.load(scales + all_blocks, mask=all_blocks < n_blocks, other=0).to(tl.int32))
    tile_blocks = at.column // source.along + tl.arange(0, tile.columns // source.along)
    codes = tl.load(scales + tile_blocks, mask=tile_blocks < n_blocks, other=0).to(tl.int32)
    values = values_of(load_codes(data, at, data_units, source.element.bits, tile), source.element)
    blocks = values.reshape(tile.columns // source.along, source.along)

    if inexact is not None:
        middle = _BIAS + _HIGHEST_SHIFT
        largest = tl.minimum(tl.maximum(largest, middle - _SAFE_EXPONENT), middle + _SAFE_EXPONENT)
    shifts = codes - largest + _HIGHEST_SHIFT
    if inexact is not None:
        is_lost = (shifts > _HIGHEST_SHIFT) | ((shifts < _LOWEST_SHIFT) & (tl.max(tl.abs(blocks), 1) > 0))
        tl.store(inexact + at.row + tl.zeros_like(shifts), 1, mask=is_lost)

    values = (blocks * values_of(tl.maximum(shifts + _BIAS, 0), source.scale)[:, None]).reshape(values.shape)
    words = encode_words(values, result.element, 8, "nearest_even", True, None, out.dtype.element_ty, False)
    store_words(out, words, at, out_units, 8, tile.whole)
    tl.store(row_scales + at.row, values_of(largest, source.scale) * 0.5**_HIGHEST_SHIFT)
