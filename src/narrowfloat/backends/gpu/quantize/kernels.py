"""The quantize kernel, and the passes that precede it when a scale depends on more than one tile.

Each kernel quantizes along one axis or two, and loads the input once for both.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowfloat.backends.gpu.quantize import bf16x2
from narrowfloat.backends.gpu.quantize.blocking import (
    block_offset,
    find_blocks,
    load_per_block,
    load_tensor_scale,
    transform_tile,
)
from narrowfloat.backends.gpu.runtime.memory import (
    Position,
    load_values,
    locate,
    store_fp6_words,
    store_words,
    swap_axes_if,
    tile_noise,
)
from narrowfloat.triton import native
from narrowfloat.triton.blocks import (
    as_blocks,
    block_maxima,
    choose_scales,
    inverse_powers,
    multipliers,
    quotients,
    squared_error,
)
from narrowfloat.triton.compile_time import architecture, is_nvidia_at_least
from narrowfloat.triton.packing import encode_words, fp4_word
from narrowfloat.triton.scales import candidate, from_stored, to_stored
from narrowfloat.triton.tensors import EXPONENT, MAGNITUDE, bits_of, float_of, transposed_if, widen


class AxisBuffers(NamedTuple):
    """The buffers for quantizing along one axis. Those that are not needed are None."""

    elements: tl.tensor = None
    row_units: tl.tensor = None
    scales: tl.tensor = None  # an output, unless the caller supplied the scales
    tensor_scale: tl.tensor = None
    tensor_scale_stride: tl.tensor = None
    seed: tl.tensor = None
    sign_bits: tl.tensor = None
    tensor_maximum: tl.tensor = None  # the bits of the largest finite magnitude
    maxima: tl.tensor = None  # the same for each block, if blocks are larger than a tile
    errors: tl.tensor = None  # each candidate scale's squared error, for such blocks


@triton.jit
def quantize_kernel(
    x: tl.tensor,
    axes: tl.tuple,
    config: tl.constexpr,
    batches: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    tile: tl.constexpr,
) -> None:
    at = locate(rows, columns, tile)
    if tile.overshoots and at.batch >= batches:
        return
    for i in tl.static_range(config.n_axes):
        if i < tile.n_patches:
            values = load_values(x, at, tile, i)
        _quantize_axis(values, at, axes[i], config.axes[i], tile)


@triton.jit
def _pieces(
    values: tl.tensor, at: Position, buffers: AxisBuffers, blocking: tl.constexpr, tile: tl.constexpr
) -> tl.tensor:
    paired: tl.constexpr = values.dtype == tl.bfloat16 and is_nvidia_at_least(architecture(), 80)
    values = transposed_if(bf16x2.widen(bf16x2.as_pairs(values)) if paired else widen(values), blocking.transposed)
    if buffers.sign_bits is not None:
        values = transform_tile(values, buffers.sign_bits, at, tile.whole, False)
    return as_blocks(values, blocking.piece_across, blocking.piece_along)


@triton.jit
def _maxima(values: tl.tensor, pieces: tl.tensor, blocking: tl.constexpr) -> tl.tuple:
    if values.dtype == tl.bfloat16 and blocking.allows_bf16x2 and is_nvidia_at_least(architecture(), 80):
        height: tl.constexpr = blocking.piece_along if blocking.transposed else blocking.piece_across
        width: tl.constexpr = blocking.piece_across if blocking.transposed else blocking.piece_along
        maxima = (transposed_if(bf16x2.piece_maxima(bf16x2.as_pairs(values), height, width), blocking.transposed),)
    else:
        maxima = block_maxima(pieces, blocking.scheme)
    return maxima


@triton.jit
def _quantize_axis(
    values: tl.tensor, source: Position, buffers: AxisBuffers, config: tl.constexpr, tile: tl.constexpr
) -> None:
    blocking: tl.constexpr = config.blocking
    scheme: tl.constexpr = blocking.scheme
    at = swap_axes_if(source, blocking.transposed)
    pieces = _pieces(values, at, buffers, blocking, tile)
    block, inside, is_first = find_blocks(at, blocking)
    mask = None if tile.whole else inside
    t = (
        None
        if buffers.tensor_scale is None
        else load_tensor_scale(buffers.tensor_scale, buffers.tensor_scale_stride, at)
    )

    if config.given:
        stored = load_per_block(buffers.scales, block, mask, scheme.n_scales, blocking.transposed)
        scales = [from_stored(each, scheme.scale) for each in stored]
    else:
        if buffers.maxima is None:
            maxima = _maxima(values, pieces, blocking)
        else:
            maxima = load_per_block(buffers.maxima, block, mask, scheme.n_scales, False)
        errors = (
            None if buffers.errors is None else load_per_block(buffers.errors, block, mask, scheme.n_candidates, False)
        )
        scales = choose_scales(pieces, maxima, errors, t, scheme)
        _store_scales(buffers.scales, scales, block, is_first if tile.whole else is_first & inside, config)

    noise = None
    if buffers.seed is not None:
        noise = transposed_if(
            tile_noise(buffers.seed, source, tile, config.stream, config.by_eights), config.store_transposed
        )
    words = _encode(values, pieces, scales, t, noise, buffers.elements.dtype.element_ty, config)
    stored_at = swap_axes_if(source, config.store_transposed)
    if config.bits == 6 and buffers.elements.dtype.element_ty.primitive_bitwidth > 16:
        store_fp6_words(buffers.elements, words, stored_at, buffers.row_units, tile.whole)
    else:
        store_words(
            buffers.elements, words, stored_at, buffers.row_units, config.bits, tile.whole, config.tiling, config.vector
        )


@triton.jit
def _store_scales(out: tl.tensor, scales: tl.tuple, block: Position, mask: tl.tensor, config: tl.constexpr) -> None:
    scheme: tl.constexpr = config.blocking.scheme
    transposed: tl.constexpr = config.blocking.transposed != config.scales_transposed
    if config.repeat > 1:
        rows = block.row[None, :, :] * config.repeat + tl.arange(0, config.repeat)[:, None, None]
        block = Position(block.batch, rows, block.column[None, :, :], block.rows * config.repeat, block.columns)
    for i in tl.static_range(scheme.n_scales):
        offset = block_offset(block, i, scheme.n_scales, transposed, config.scales_tiling)
        tl.store(out + offset, to_stored(scales[i], scheme.scale), mask=mask, eviction_policy=config.scales_eviction)


@triton.jit
def _as_matrix(x: tl.tensor, pieces: tl.tensor, transpose: tl.constexpr) -> tl.tensor:
    """Broadcasts `x` to the pieces, and reshapes it to a matrix with one entry per value."""
    x = tl.broadcast_to(x, pieces.shape)
    return transposed_if(x.reshape(x.shape[0] * x.shape[1], x.shape[2] * x.shape[3]), transpose)


@triton.jit
def _encode(
    values: tl.tensor,
    pieces: tl.tensor,
    scales: tl.tuple,
    t: tl.tensor,
    noise: tl.tensor,
    unit: tl.constexpr,
    config: tl.constexpr,
) -> tl.tuple:
    """Returns the packed words of the elements. A NaN may get any code if its scale is computed, since that is NaN."""
    blocking: tl.constexpr = config.blocking
    scheme: tl.constexpr = blocking.scheme
    transpose: tl.constexpr = blocking.transposed != config.store_transposed
    usual_fp4: tl.constexpr = (
        scheme.element.is_mx_fp4 and config.bits == 4 and config.rounding == "nearest_even" and not config.given
    )
    paired: tl.constexpr = (
        values.dtype == tl.bfloat16 and blocking.allows_bf16x2 and is_nvidia_at_least(architecture(), 80)
    )
    if not usual_fp4 or native.is_native(architecture(), scheme.element.name):
        scaled = _as_matrix(
            quotients(pieces, scales, t, scheme, config.rounding, config.given, True), pieces, transpose
        )
        words = encode_words(scaled, scheme.element, config.bits, config.rounding, True, noise, unit, config.given)
    elif paired and scheme.tensor_scaled and scheme.scale.signed and scheme.scale.bits == 8:
        divisors = multipliers(pieces, scales, t, scheme)
        scaled, signs = bf16x2.fp4_quotients(bf16x2.as_pairs(values), divisors, t, blocking.transposed)
        words = (
            fp4_word(_as_matrix(scaled, pieces, transpose), 1.0, _as_matrix(signs, pieces, transpose), scheme.element),
        )
    elif scheme.scale.signed or scheme.n_scales == 2:
        scaled = _as_matrix(quotients(pieces, scales, t, scheme, config.rounding, False, False), pieces, transpose)
        words = (fp4_word(scaled, 1.0, _as_matrix(pieces, pieces, transpose), scheme.element),)
    elif paired:
        codes = transposed_if(scales[0], blocking.transposed)
        words = (bf16x2.fp4_word(bf16x2.as_pairs(values), codes, scheme.element, config.store_transposed),)
    else:
        matrix = _as_matrix(pieces, pieces, transpose)
        words = (fp4_word(matrix, _as_matrix(inverse_powers(scales[0]), pieces, transpose), matrix, scheme.element),)
    return words


@triton.jit
def maxima_kernel(
    x: tl.tensor,
    axes: tl.tuple,
    config: tl.constexpr,
    batches: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Updates `tensor_maximum` and `maxima`, which start at zero. Magnitudes are compared by their bits."""
    source = locate(rows, columns, tile)
    if tile.overshoots and source.batch >= batches:
        return
    for i in tl.static_range(config.n_axes):
        if i < tile.n_patches:
            values = load_values(x, source, tile, i)
        _update_maxima(values, source, axes[i], config.axes[i].blocking, tile)


@triton.jit
def _update_maxima(
    values: tl.tensor, source: Position, buffers: AxisBuffers, blocking: tl.constexpr, tile: tl.constexpr
) -> None:
    at = swap_axes_if(source, blocking.transposed)
    pieces = _pieces(values, at, buffers, blocking, tile)
    if buffers.tensor_maximum is not None:
        magnitudes = bits_of(pieces) & MAGNITUDE
        tl.atomic_max(buffers.tensor_maximum, tl.max(tl.where(magnitudes < EXPONENT, magnitudes, 0)), sem="relaxed")
    if buffers.maxima is not None:
        block, inside, _ = find_blocks(at, blocking)
        maxima = _maxima(values, pieces, blocking)
        for i in tl.static_range(len(maxima)):
            tl.atomic_max(buffers.maxima + block_offset(block, i, len(maxima), False), maxima[i], inside, sem="relaxed")


@triton.jit
def errors_kernel(
    x: tl.tensor,
    axes: tl.tuple,
    config: tl.constexpr,
    batches: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Accumulates each candidate scale's squared error in `errors`, which start at zero."""
    source = locate(rows, columns, tile)
    if tile.overshoots and source.batch >= batches:
        return
    for i in tl.static_range(config.n_axes):
        if i < tile.n_patches:
            values = load_values(x, source, tile, i)
        if axes[i].errors is not None:
            _add_errors(values, source, axes[i], config.axes[i].blocking, tile)


@triton.jit
def _add_errors(
    values: tl.tensor, source: Position, buffers: AxisBuffers, blocking: tl.constexpr, tile: tl.constexpr
) -> None:
    scheme: tl.constexpr = blocking.scheme
    at = swap_axes_if(source, blocking.transposed)
    pieces = _pieces(values, at, buffers, blocking, tile)
    block, inside, _ = find_blocks(at, blocking)
    amax = load_per_block(buffers.maxima, block, inside, 1, False)[0]
    t = (
        None
        if buffers.tensor_scale is None
        else load_tensor_scale(buffers.tensor_scale, buffers.tensor_scale_stride, at)
    )
    for i in tl.static_range(scheme.n_candidates):
        error = squared_error(pieces, candidate(amax, t, scheme, i), t, scheme)
        offset = block_offset(block, i, scheme.n_candidates, False)
        tl.atomic_add(buffers.errors + offset, error, inside, sem="relaxed")


@triton.jit
def tensor_scale_kernel(maximum: tl.tensor, out: tl.tensor, divisor: tl.constexpr, lowest: tl.constexpr) -> None:
    tl.store(out, tl.maximum(tl.div_rn(float_of(tl.load(maximum)), divisor), lowest))
