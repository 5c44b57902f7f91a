"""Device functions that move tiles to and from memory. Offsets are 64-bit."""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowfloat.triton.packing import join_codes, load_or_zero, split_codes
from narrowfloat.triton.philox import noise, noise_by_eights
from narrowfloat.triton.tensors import deinterleave, interleave


class Position(NamedTuple):
    """The index of a tile's first element, and the size of its matrix."""

    batch: tl.tensor
    row: tl.tensor
    column: tl.tensor
    rows: tl.tensor
    columns: tl.tensor


@triton.jit
def locate(rows: tl.tensor, columns: tl.tensor, tile: tl.constexpr) -> Position:
    """Returns the position of this program's tile. If `tile.overshoots`, it may lie beyond the last matrix."""
    across = tl.program_id(0).to(tl.uint32)
    band = (tl.program_id(1) + tl.program_id(2) * tl.num_programs(1)).to(tl.uint32) * tile.group + across % tile.group
    batch = tl.zeros([], tl.uint32)
    if tile.batched or tile.overshoots:
        bands = tl.cast((rows - 1) // tile.rows + 1, tl.uint32)
        batch, band = band // bands, band % bands
    row, column = band.to(tl.int64) * tile.rows, (across // tile.group).to(tl.int64) * tile.columns
    return Position(batch.to(tl.int64), row, column, tl.cast(rows, tl.int64), tl.cast(columns, tl.int64))


@triton.jit
def swap_axes_if(at: Position, condition: tl.constexpr) -> Position:
    """Returns the same position in the transposed matrix if `condition` is true."""
    return Position(at.batch, at.column, at.row, at.columns, at.rows) if condition else at


@triton.jit
def in_bounds(indices: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Returns `indices < limit` for indices within a tile, compared in 32 bits."""
    return indices < tl.minimum(limit, 1 << 30).to(tl.int32)


@triton.jit
def load_values(x: tl.tensor, at: Position, tile: tl.constexpr, patch_index: tl.constexpr = 0) -> tl.tensor:
    """Loads the tile, with zeros beyond the edge of the matrix.

    Triton would give a thread 16 bytes of one row. Joining several loads gives it the tile's `Patch`
    instead, so that most of a block's maximum, and all packing, need no other thread.
    """
    patch: tl.constexpr = tile.patches[patch_index]
    vector: tl.constexpr = min(128 // x.dtype.element_ty.primitive_bitwidth, patch.columns)
    down: tl.constexpr = patch.rows
    along: tl.constexpr = patch.columns // vector
    height: tl.constexpr = tile.rows // down
    width: tl.constexpr = tile.columns // patch.panels
    m, k = tl.arange(0, patch.panels * height)[:, None], tl.arange(0, width // along)[None, :]
    r, c = m % height * down, m // height * width + (k // vector * patch.columns + k % vector)
    first = x + ((at.batch * at.rows + at.row) * at.columns + at.column) + (r * at.columns + c)
    parts = ()
    for i in tl.static_range(down):
        for j in tl.static_range(along):
            mask = None
            if not tile.whole:
                mask = in_bounds(r + i, at.rows - at.row) & in_bounds(c + j * vector, at.columns - at.column)
            parts = parts + (load_or_zero(tl.max_contiguous(first + (i * at.columns + j * vector), [1, vector]), mask),)
    patches = interleave(parts).reshape(patch.panels, height, width // patch.columns, vector, down, along)
    return patches.permute(1, 4, 0, 2, 5, 3).reshape(tile.rows, tile.columns)


@triton.jit
def store_values(out: tl.tensor, values: tl.tensor, at: Position, tile: tl.constexpr) -> None:
    r, c = tl.arange(0, tile.rows)[:, None], tl.arange(0, tile.columns)[None, :]
    mask = None
    if not tile.whole:
        mask = in_bounds(r, at.rows - at.row) & in_bounds(c, at.columns - at.column)
    tl.store(out + ((at.batch * at.rows + at.row) * at.columns + at.column) + (r * at.columns + c), values, mask=mask)


@triton.jit
def address(
    batch: tl.tensor, r: tl.tensor, c: tl.tensor, rows: tl.tensor, columns: tl.tensor, tiling: tl.constexpr
) -> tl.tensor:
    """Returns the offset of entry (r, c) in a stack of matrices, row-major or tiled."""
    if tiling is None:
        offset = (batch * rows + r) * columns + c
    else:
        rows = (rows + tiling.row_multiple - 1) // tiling.row_multiple * tiling.row_multiple
        columns = (columns + tiling.column_multiple - 1) // tiling.column_multiple * tiling.column_multiple
        down = (batch * rows + (r & -tiling.rows)) * columns
        along = (c & -tiling.columns) * tiling.rows
        for i in tl.static_range(tiling.n_terms):
            if tiling.terms[i].axis == 0:
                down += _term(r, tiling, i)
            else:
                along += _term(c, tiling, i)
        offset = down + along
    return offset


@triton.jit
def _term(index: tl.tensor, tiling: tl.constexpr, i: tl.constexpr) -> tl.tensor:
    term: tl.constexpr = tiling.terms[i]
    return (index.to(tl.uint32) // term.step % term.base * term.stride).to(tl.int32)


@triton.jit
def store_words(
    out: tl.tensor,
    words: tl.tuple,
    at: Position,
    row_units: tl.tensor,
    bits: tl.constexpr,
    whole: tl.constexpr,
    tiling: tl.constexpr = None,
    vector: tl.constexpr = 1,
) -> None:
    """Stores the packed words of each run of 8 codes. `out` and `row_units` come from `launch.as_units`.

    A thread stores `vector` neighbouring units at once. If it holds fewer, threads must exchange data.
    """
    unit: tl.constexpr = out.dtype.element_ty.primitive_bitwidth
    per_run: tl.constexpr = 8 * bits // unit
    units = (_as_int64(words[0], words[1]),) if unit == 64 else split_codes(words, unit, per_run)

    r = tl.arange(0, words[0].shape[0])[:, None]
    first = at.column // 8 * per_run
    for i in tl.static_range(per_run):
        c = tl.arange(0, words[0].shape[1])[None, :] * per_run + i
        value, mask = units[i], None
        if not whole:
            mask = in_bounds(r, at.rows - at.row) & in_bounds(c, row_units - first)
            if unit == 8 and bits < 8:  # a row may end mid-byte
                value = value & ((1 << tl.minimum(tl.maximum(at.columns * bits - 8 * (first + c), 0), 8)) - 1)
        offset = address(at.batch, at.row + r, first + c, at.rows, row_units, tiling)
        value = value.to(out.dtype.element_ty)
        if per_run == 1 and vector > 1:
            tl.store(tl.max_contiguous(out + offset, [1, vector]), value, mask=mask)
        else:
            tl.store(out + _flatten(offset), _flatten(value), mask=None if whole else _flatten(mask))


@triton.jit
def store_fp6_words(out: tl.tensor, words: tl.tuple, at: Position, row_units: tl.tensor, whole: tl.constexpr) -> None:
    """Does what `store_words` does, for row-major FP6 in units of 32 or 64 bits, so that each store fills its sectors.

    Two or four runs make three units. Triton's shapes are powers of two, so a fourth unit is added and masked.
    """
    unit: tl.constexpr = out.dtype.element_ty.primitive_bitwidth
    low, high = deinterleave(words[0], 2), deinterleave(words[1], 2)
    a, b, c = low[0], high[0] + (low[1] << 16), (low[1].to(tl.uint32) >> 16).to(tl.int32) + (high[1] << 16)
    if unit == 64:
        first, second, third = deinterleave(a, 2), deinterleave(b, 2), deinterleave(c, 2)
        a, b, c = _as_int64(first[0], second[0]), _as_int64(third[0], first[1]), _as_int64(second[1], third[1])
    units = interleave((a, b, c, c))

    r, slot = tl.arange(0, units.shape[0])[:, None], tl.arange(0, units.shape[1])[None, :]
    start, column = at.column // 16 * 96 // unit, slot - slot // 4
    mask = tl.broadcast_to(slot % 4 < 3, units.shape)
    if not whole:
        mask = mask & in_bounds(r, at.rows - at.row) & in_bounds(column, row_units - start)
    pointer = out + address(at.batch, at.row, start, at.rows, row_units, None)
    tl.store(pointer + _flatten(r.to(tl.int64) * row_units + column), _flatten(units), mask=_flatten(mask))


@triton.jit
def _as_int64(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return (high.to(tl.int64) << 32) | low.to(tl.uint32).to(tl.int64)


@triton.jit
def _flatten(x: tl.tensor) -> tl.tensor:
    """Flattens `x` so that neighbouring threads take neighbouring units. Otherwise Triton may go down columns."""
    return x.reshape(x.numel)


@triton.jit
def load_codes(
    data: tl.tensor, at: Position, row_units: tl.tensor, bits: tl.constexpr, tile: tl.constexpr
) -> tl.tensor:
    """Loads the tile's codes as int32, 8 neighbours per thread. The caller must ignore the bits above each code."""
    unit: tl.constexpr = data.dtype.element_ty.primitive_bitwidth
    per_run: tl.constexpr = 8 * bits // unit
    r = tl.arange(0, tile.rows)[:, None]
    first = at.column // 8 * per_run
    units = ()
    for i in tl.static_range(per_run):
        c = tl.arange(0, tile.columns // 8)[None, :] * per_run + i
        mask = None
        if not tile.whole:
            mask = in_bounds(r, at.rows - at.row) & in_bounds(c, row_units - first)
        offset = address(at.batch, at.row + r, first + c, at.rows, row_units, None)
        loaded = load_or_zero(data + _flatten(offset), None if tile.whole else _flatten(mask)).reshape(offset.shape)
        if unit == 64:
            units = (loaded.to(tl.int32), (loaded >> 32).to(tl.int32))
        else:
            units = units + ((loaded.to(tl.uint16) if unit == 16 else loaded).to(tl.int32),)
    return interleave(split_codes(join_codes(units, min(unit, 32)), bits, 8))


@triton.jit
def tile_noise(
    seed: tl.tensor, at: Position, tile: tl.constexpr, stream: tl.constexpr, by_eights: tl.constexpr
) -> tl.tensor:
    """Returns the tile's random bits. Pass `by_eights` if every row starts at a multiple of 8, which is faster."""
    first, r = (at.batch * at.rows + at.row) * at.columns + at.column, tl.arange(0, tile.rows)[:, None]
    if by_eights:
        groups = (first >> 3) + r * (at.columns >> 3) + tl.arange(0, tile.columns // 8)[None, :]
        bits = noise_by_eights(tl.load(seed), groups, stream)
    else:
        bits = noise(tl.load(seed), first + r * at.columns + tl.arange(0, tile.columns)[None, :], stream)
    return bits
