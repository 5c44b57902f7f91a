"""Multiplies elements by their scales."""

from collections.abc import Callable
from functools import lru_cache

import triton
import triton.language as tl

from narrowfloat.backends.gpu.quantize import heuristics
from narrowfloat.backends.gpu.quantize.blocking import (
    blocking_constants,
    find_blocks,
    load_per_block,
    load_tensor_scale,
    transform_tile,
)
from narrowfloat.backends.gpu.runtime.launch import Tile, as_units, empty, launch_tiles, signs_argument
from narrowfloat.backends.gpu.runtime.memory import Position, load_codes, locate, store_values, swap_axes_if
from narrowfloat.backends.interface import Buffer, Parts, QuantDesc
from narrowfloat.formats.dtypes import DType
from narrowfloat.triton.blocks import as_blocks, multipliers
from narrowfloat.triton.compile_time import Constants
from narrowfloat.triton.elements import values_of
from narrowfloat.triton.scales import from_stored
from narrowfloat.triton.tensors import convert, transposed_if


def dequantize(parts: Parts, desc: QuantDesc, out: DType, columns: slice | None = None) -> Buffer:
    """Dequantizes the whole stack, or only `columns`, which must start at a multiple of 256 and of the block."""
    return bind_dequantize(parts, desc, out, columns)()


def bind_dequantize(parts: Parts, desc: QuantDesc, out: DType, columns: slice | None = None) -> Callable[[], Buffer]:
    """Returns a function that calls `dequantize`. Later calls are faster, and must be made on the weight's device."""
    bits, t = desc.scheme.element.bits if desc.packed else 8, parts.tensor_scale
    shape = desc.shape if columns is None else (*desc.shape[:2], columns.stop - columns.start)
    tile, blocking = _prepare(desc, shape[2])
    units, signs = as_units(parts.elements, desc.shape[2], bits), signs_argument(desc.transform, parts.elements)
    inputs = *units, parts.scales, t, int(t is not None and len(t) > 1), signs
    options = None if columns is None else (columns.start, desc.shape[2]), bits, blocking
    repeat = None

    def run() -> Buffer:
        nonlocal repeat
        result = empty(parts.elements, shape, out)
        if repeat:
            repeat(*inputs, result, *options)
        else:
            repeat = launch_tiles(_dequantize_kernel, shape, tile, *inputs, result, *options)
        return result

    return run


@lru_cache(maxsize=1024)
def _prepare(desc: QuantDesc, columns: int) -> tuple[Tile, Constants]:
    tile = heuristics.for_dequantize(desc, columns)
    return tile, blocking_constants(desc, tile)[0]


@triton.jit
def _dequantize_kernel(
    data: tl.tensor,
    row_units: tl.tensor,
    scales: tl.tensor,
    tensor_scale: tl.tensor,
    tensor_scale_stride: tl.tensor,
    sign_bits: tl.tensor,
    out: tl.tensor,
    window: tl.tuple,  # (the first column to dequantize, the number of stored columns), or None for all
    bits: tl.constexpr,
    blocking: tl.constexpr,
    batches: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    tile: tl.constexpr,
) -> None:
    scheme: tl.constexpr = blocking.scheme
    target = locate(rows, columns, tile)
    if tile.overshoots and target.batch >= batches:
        return
    source = target
    if window is not None:
        source = Position(
            target.batch, target.row, target.column + window[0], target.rows, tl.cast(window[1], tl.int64)
        )
    at = swap_axes_if(source, blocking.transposed)
    elements = transposed_if(
        values_of(load_codes(data, source, row_units, bits, tile), scheme.element), blocking.transposed
    )

    block, inside, _ = find_blocks(at, blocking)
    stored = load_per_block(scales, block, None if tile.whole else inside, scheme.n_scales, blocking.transposed)
    t = None if tensor_scale is None else load_tensor_scale(tensor_scale, tensor_scale_stride, at)
    pieces = as_blocks(elements, blocking.piece_across, blocking.piece_along)
    values = pieces * multipliers(pieces, [from_stored(each, scheme.scale) for each in stored], t, scheme)
    values = values.reshape(elements.shape)
    if sign_bits is not None:
        values = transform_tile(values, sign_bits, at, tile.whole, True)
    store_values(out, convert(transposed_if(values, blocking.transposed), out.dtype.element_ty), target, tile)
