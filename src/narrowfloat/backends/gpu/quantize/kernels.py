"""The quantize kernel, and the passes that precede it when a scale depends on more than one tile.

Each takes one or two sides, a side being a quantization along one axis, and serves them from one load.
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
from narrowfloat.backends.gpu.runtime.memory import Place, load_values, locate, store_words, tile_noise, turned_if
from narrowfloat.triton import native
from narrowfloat.triton.blocks import as_blocks, block_maxima, choose_scales, inverse_powers, quotients, squared_error
from narrowfloat.triton.compile_time import architecture, nvidia_from
from narrowfloat.triton.packing import encode_words, fp4_word
from narrowfloat.triton.scales import candidate, from_stored, to_stored
from narrowfloat.triton.tensors import EXPONENT, MAGNITUDE, bits_of, float_of, transposed_if, widen


class Side(NamedTuple):
    """One side's buffers. Those that it does not need are None."""

    elements: tl.tensor = None
    row_units: tl.tensor = None
    scales: tl.tensor = None  # written, unless given
    tensor_scale: tl.tensor = None
    tensor_scale_stride: tl.tensor = None
    seed: tl.tensor = None
    sign_bits: tl.tensor = None
    tensor_maximum: tl.tensor = None  # the bits of the largest finite magnitude
    maxima: tl.tensor = None  # the bits of each block's, for blocks beyond a tile
    errors: tl.tensor = None  # a search's, for such blocks


@triton.jit
def quantize_kernel(
    x: tl.tensor,
    sides: tl.tuple,
    recipe: tl.constexpr,
    batches: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    tile: tl.constexpr,
) -> None:
    at = locate(rows, columns, tile)
    if tile.overshoots and at.batch >= batches:
        return
    for i in tl.static_range(recipe.n_sides):
        if i < tile.n_patches:
            values = load_values(x, at, tile, i)
        _quantize_side(values, at, sides[i], recipe.sides[i], tile)


@triton.jit
def _pieces(values: tl.tensor, at: Place, side: Side, blocking: tl.constexpr, tile: tl.constexpr) -> tl.tensor:
    paired: tl.constexpr = values.dtype == tl.bfloat16 and nvidia_from(architecture(), 80)
    values = transposed_if(bf16x2.widen(values) if paired else widen(values), blocking.turned)
    if side.sign_bits is not None:
        values = transform_tile(values, side.sign_bits, at, tile.whole, False)
    return as_blocks(values, blocking.piece_across, blocking.piece_along)


@triton.jit
def _maxima(values: tl.tensor, pieces: tl.tensor, blocking: tl.constexpr) -> tl.tuple:
    if values.dtype == tl.bfloat16 and blocking.pairs_fit and nvidia_from(architecture(), 80):
        height: tl.constexpr = blocking.piece_along if blocking.turned else blocking.piece_across
        width: tl.constexpr = blocking.piece_across if blocking.turned else blocking.piece_along
        maxima = (transposed_if(bf16x2.piece_maxima(bf16x2.as_pairs(values), height, width), blocking.turned),)
    else:
        maxima = block_maxima(pieces, blocking.scheme)
    return maxima


@triton.jit
def _quantize_side(values: tl.tensor, source: Place, side: Side, recipe: tl.constexpr, tile: tl.constexpr) -> None:
    blocking: tl.constexpr = recipe.blocking
    scheme: tl.constexpr = blocking.scheme
    at = turned_if(source, blocking.turned)
    pieces = _pieces(values, at, side, blocking, tile)
    block, inside, leads = find_blocks(at, blocking)
    mask = None if tile.whole else inside
    t = None if side.tensor_scale is None else load_tensor_scale(side.tensor_scale, side.tensor_scale_stride, at)

    if recipe.given:
        stored = load_per_block(side.scales, block, mask, scheme.n_scales, blocking.turned)
        scales = [from_stored(each, scheme.scale) for each in stored]
    else:
        if side.maxima is None:
            maxima = _maxima(values, pieces, blocking)
        else:
            maxima = load_per_block(side.maxima, block, mask, scheme.n_scales, False)
        errors = None if side.errors is None else load_per_block(side.errors, block, mask, scheme.n_candidates, False)
        scales = choose_scales(pieces, maxima, errors, t, scheme)
        _store_scales(side.scales, scales, block, leads if tile.whole else leads & inside, recipe)

    noise = None
    if side.seed is not None:
        noise = transposed_if(tile_noise(side.seed, source, tile, recipe.stream, recipe.by_eights), recipe.transposed)
    words = _encode(values, pieces, scales, t, noise, side.elements.dtype.element_ty, recipe)
    stored_at = turned_if(source, recipe.transposed)
    store_words(side.elements, words, stored_at, side.row_units, recipe.bits, tile.whole, recipe.tiling, recipe.vector)


@triton.jit
def _store_scales(out: tl.tensor, scales: tl.tuple, block: Place, mask: tl.tensor, recipe: tl.constexpr) -> None:
    scheme: tl.constexpr = recipe.blocking.scheme
    turned: tl.constexpr = recipe.blocking.turned != recipe.scales_transposed
    if recipe.repeat > 1:
        rows = block.row[None, :, :] * recipe.repeat + tl.arange(0, recipe.repeat)[:, None, None]
        block = Place(block.batch, rows, block.column[None, :, :], block.rows * recipe.repeat, block.columns)
    for i in tl.static_range(scheme.n_scales):
        offset = block_offset(block, i, scheme.n_scales, turned, recipe.scales_tiling)
        tl.store(out + offset, to_stored(scales[i], scheme.scale), mask=mask, eviction_policy=recipe.scales_eviction)


@triton.jit
def _as_matrix(x: tl.tensor, pieces: tl.tensor, turn: tl.constexpr) -> tl.tensor:
    """Something that broadcasts to the pieces, with an entry for each value."""
    x = tl.broadcast_to(x, pieces.shape)
    return transposed_if(x.reshape(x.shape[0] * x.shape[1], x.shape[2] * x.shape[3]), turn)


@triton.jit
def _encode(
    values: tl.tensor,
    pieces: tl.tensor,
    scales: tl.tuple,
    t: tl.tensor,
    noise: tl.tensor,
    unit: tl.constexpr,
    recipe: tl.constexpr,
) -> tl.tuple:
    """The elements' words. Under a computed scale, what NaN becomes does not matter: the scale is NaN too."""
    blocking: tl.constexpr = recipe.blocking
    scheme: tl.constexpr = blocking.scheme
    turn: tl.constexpr = blocking.turned != recipe.transposed
    usual_fp4: tl.constexpr = recipe.bits == 4 and recipe.rounding == "nearest_even" and not recipe.given
    if not usual_fp4 or native.is_native(architecture(), scheme.element.name):
        scaled = _as_matrix(quotients(pieces, scales, t, scheme, recipe.rounding, recipe.given, True), pieces, turn)
        words = encode_words(scaled, scheme.element, recipe.bits, recipe.rounding, True, noise, unit, recipe.given)
    elif scheme.scale.signed or scheme.n_scales == 2:
        scaled = _as_matrix(quotients(pieces, scales, t, scheme, recipe.rounding, False, False), pieces, turn)
        words = (fp4_word(scaled, 1.0, _as_matrix(pieces, pieces, turn), scheme.element),)
    elif values.dtype == tl.bfloat16 and blocking.pairs_fit and nvidia_from(architecture(), 80):
        codes = transposed_if(scales[0], blocking.turned)
        words = (bf16x2.fp4_word(bf16x2.as_pairs(values), codes, scheme.element, recipe.transposed),)
    else:
        matrix = _as_matrix(pieces, pieces, turn)
        words = (fp4_word(matrix, _as_matrix(inverse_powers(scales[0]), pieces, turn), matrix, scheme.element),)
    return words


@triton.jit
def maxima_kernel(
    x: tl.tensor,
    sides: tl.tuple,
    recipe: tl.constexpr,
    batches: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Raises `tensor_maximum` and `maxima`, which start at zero. Magnitudes order as their bits do."""
    source = locate(rows, columns, tile)
    if tile.overshoots and source.batch >= batches:
        return
    for i in tl.static_range(recipe.n_sides):
        if i < tile.n_patches:
            values = load_values(x, source, tile, i)
        _raise_maxima(values, source, sides[i], recipe.sides[i].blocking, tile)


@triton.jit
def _raise_maxima(values: tl.tensor, source: Place, side: Side, blocking: tl.constexpr, tile: tl.constexpr) -> None:
    at = turned_if(source, blocking.turned)
    pieces = _pieces(values, at, side, blocking, tile)
    if side.tensor_maximum is not None:
        magnitudes = bits_of(pieces) & MAGNITUDE
        tl.atomic_max(side.tensor_maximum, tl.max(tl.where(magnitudes < EXPONENT, magnitudes, 0)), sem="relaxed")
    if side.maxima is not None:
        block, inside, _ = find_blocks(at, blocking)
        maxima = _maxima(values, pieces, blocking)
        for i in tl.static_range(len(maxima)):
            tl.atomic_max(side.maxima + block_offset(block, i, len(maxima), False), maxima[i], inside, sem="relaxed")


@triton.jit
def errors_kernel(
    x: tl.tensor,
    sides: tl.tuple,
    recipe: tl.constexpr,
    batches: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Adds to `errors`, which start at zero."""
    source = locate(rows, columns, tile)
    if tile.overshoots and source.batch >= batches:
        return
    for i in tl.static_range(recipe.n_sides):
        if i < tile.n_patches:
            values = load_values(x, source, tile, i)
        if sides[i].errors is not None:
            _add_errors(values, source, sides[i], recipe.sides[i].blocking, tile)


@triton.jit
def _add_errors(values: tl.tensor, source: Place, side: Side, blocking: tl.constexpr, tile: tl.constexpr) -> None:
    scheme: tl.constexpr = blocking.scheme
    at = turned_if(source, blocking.turned)
    pieces = _pieces(values, at, side, blocking, tile)
    block, inside, _ = find_blocks(at, blocking)
    amax = load_per_block(side.maxima, block, inside, 1, False)[0]
    t = None if side.tensor_scale is None else load_tensor_scale(side.tensor_scale, side.tensor_scale_stride, at)
    for i in tl.static_range(scheme.n_candidates):
        error = squared_error(pieces, candidate(amax, t, scheme, i), t, scheme)
        offset = block_offset(block, i, scheme.n_candidates, False)
        tl.atomic_add(side.errors + offset, error, inside, sem="relaxed")


@triton.jit
def tensor_scale_kernel(maximum: tl.tensor, out: tl.tensor, divisor: tl.constexpr, lowest: tl.constexpr) -> None:
    tl.store(out, tl.maximum(tl.div_rn(float_of(tl.load(maximum)), divisor), lowest))
