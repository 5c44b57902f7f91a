"""Maps a descriptor's blocks onto a tile.

Kernels transpose a tile if needed, so that the blocked axis is last. They work on pieces: the largest power-of-two
parts of a block that never straddle a tile. For the presets a piece is the whole block, unless that spans a long row
or the tensor.
"""

import triton
import triton.language as tl

from narrowfloat.backends.gpu.runtime.launch import Tile
from narrowfloat.backends.gpu.runtime.memory import Position, address, in_bounds
from narrowfloat.backends.interface import QuantDesc
from narrowfloat.triton.compile_time import Constants, scheme_constants
from narrowfloat.triton.packing import load_or_zero
from narrowfloat.triton.transforms import hadamard


def blocking_constants(desc: QuantDesc, tile: Tile) -> tuple[Constants, bool]:
    """Returns the constants, and whether each piece is a whole block. A block side of 0 means the whole axis."""
    step = -1 if desc.axis == -2 else 1
    lengths, extents, blocks = (
        list(pair)[::step] for pair in (desc.shape[1:], (tile.rows, tile.columns), desc.block[1:])
    )
    sides = [side if declared else 0 for side, declared in zip(blocks, desc.scheme.block, strict=True)]
    pieces = [min(side & -side or extent, extent) for side, extent in zip(sides, extents, strict=True)]
    whole = desc.block[0] == 1 and all(
        piece == side or (not side and piece >= length)
        for piece, side, length in zip(pieces, sides, lengths, strict=True)
    )
    constants = Constants(
        scheme=scheme_constants(desc.scheme, desc.rule.name),
        transposed=desc.axis == -2,
        across=sides[0],
        along=sides[1],
        piece_across=pieces[0],
        piece_along=pieces[1],
        n_across=extents[0] // pieces[0],
        n_along=extents[1] // pieces[1],
        allows_bf16x2=not desc.transform and not desc.scheme.signed_scales,
        spans_batch=desc.block[0] > 1,
    )
    return constants, whole


@triton.jit
def _block_index(
    start: tl.tensor, length: tl.tensor, n: tl.constexpr, piece: tl.constexpr, side: tl.constexpr
) -> tl.tuple:
    """Returns, for n pieces along an axis: their blocks, the block count, and masks of in-bounds and first pieces."""
    i = tl.arange(0, n)
    inside = in_bounds(i * piece, length - start)
    if side == 0:
        index, count, is_first = tl.zeros([n], tl.int64), tl.full([], 1, tl.int64), start + i == 0
    else:
        count = ((length + side - 1).to(tl.uint64) // side).to(tl.int64)
        position = (start.to(tl.uint64) // piece).to(tl.int64) + i
        if side == piece:
            index, is_first = position, i >= 0
        else:
            index, is_first = position // (side // piece), position % (side // piece) == 0
    return index, count, inside, is_first


@triton.jit
def find_blocks(at: Position, blocking: tl.constexpr) -> tl.tuple:
    """Returns each piece's block as a `Position`, whether the piece is in bounds, and whether it starts its block.

    `at` has the blocked axis last.
    """
    p, n_p, p_inside, p_is_first = _block_index(
        at.row, at.rows, blocking.n_across, blocking.piece_across, blocking.across
    )
    q, n_q, q_inside, q_is_first = _block_index(
        at.column, at.columns, blocking.n_along, blocking.piece_along, blocking.along
    )
    batch, is_first = at.batch, p_is_first[:, None] & q_is_first[None, :]
    if blocking.spans_batch:
        batch, is_first = tl.zeros([], tl.int64), is_first & (at.batch == 0)
    return Position(batch, p[:, None], q[None, :], n_p, n_q), p_inside[:, None] & q_inside[None, :], is_first


@triton.jit
def block_offset(
    block: Position, i: tl.constexpr, n: tl.constexpr, transposed: tl.constexpr, tiling: tl.constexpr = None
) -> tl.tensor:
    """Returns the offset of entry i of each block, in a buffer with n consecutive entries per block.

    Pass `transposed` if that buffer has the blocked axis second to last.
    """
    along, n_along = block.column * n + i, block.columns * n
    if transposed:
        offset = address(block.batch, along, block.row, n_along, block.rows, tiling)
    else:
        offset = address(block.batch, block.row, along, block.rows, n_along, tiling)
    return offset


@triton.jit
def load_per_block(
    buffer: tl.tensor, block: Position, mask: tl.tensor, n: tl.constexpr, transposed: tl.constexpr
) -> tl.tuple:
    entries = ()
    for i in tl.static_range(n):
        entries = entries + (load_or_zero(buffer + block_offset(block, i, n, transposed), mask),)
    return entries


@triton.jit
def load_tensor_scale(pointer: tl.tensor, stride: tl.tensor, at: Position) -> tl.tensor:
    return tl.load(pointer + at.batch * stride)


@triton.jit
def transform_tile(
    x: tl.tensor, sign_bits: tl.tensor, at: Position, whole: tl.constexpr, inverse: tl.constexpr
) -> tl.tensor:
    """Applies the Hadamard transform along the tile's last axis. A last run shorter than 16 is left as it is."""
    result = hadamard(x, tl.load(sign_bits), inverse)
    if not whole:
        result = tl.where(in_bounds(tl.arange(0, x.shape[1])[None, :], (at.columns & -16) - at.column), result, x)
    return result
