"""How a plan's blocks fall on a tile.

Kernels turn a tile so that the blocked axis is last. They work on pieces: the largest power-of-two parts of a block
that never straddle a tile. For the presets a piece is the block, unless that spans a long row or the tensor.
"""

import triton
import triton.language as tl

from narrowfloat.backends.gpu.quantize.heuristics import Tile
from narrowfloat.backends.gpu.runtime.memory import Place, address, within
from narrowfloat.backends.interface import QuantDesc
from narrowfloat.triton.compile_time import Constants, scheme_constants
from narrowfloat.triton.packing import load_or_zero
from narrowfloat.triton.transforms import hadamard


def blocking_constants(desc: QuantDesc, tile: Tile) -> tuple[Constants, bool]:
    """The constants, and whether each piece is a whole block. A block side of 0 is the whole axis."""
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
        turned=desc.axis == -2,
        across=sides[0],
        along=sides[1],
        piece_across=pieces[0],
        piece_along=pieces[1],
        n_across=extents[0] // pieces[0],
        n_along=extents[1] // pieces[1],
        pairs_fit=not desc.transform and not desc.scheme.signed_scales,
        spans_batch=desc.block[0] > 1,
    )
    return constants, whole


@triton.jit
def _block_index(
    start: tl.tensor, length: tl.tensor, n: tl.constexpr, piece: tl.constexpr, side: tl.constexpr
) -> tl.tuple:
    """For n pieces along one axis: their blocks, the count of blocks, which are inside, and which come first."""
    i = tl.arange(0, n)
    inside = within(i * piece, length - start)
    if side == 0:
        index, count, leads = tl.zeros([n], tl.int64), tl.full([], 1, tl.int64), start + i == 0
    else:
        count = ((length + side - 1).to(tl.uint64) // side).to(tl.int64)
        position = (start.to(tl.uint64) // piece).to(tl.int64) + i
        if side == piece:
            index, leads = position, i >= 0
        else:
            index, leads = position // (side // piece), position % (side // piece) == 0
    return index, count, inside, leads


@triton.jit
def find_blocks(at: Place, blocking: tl.constexpr) -> tl.tuple:
    """For each piece of a turned tile: its block as a `Place` among the blocks, whether it is in the matrix, and
    whether it is its block's first."""
    p, n_p, p_inside, p_leads = _block_index(at.row, at.rows, blocking.n_across, blocking.piece_across, blocking.across)
    q, n_q, q_inside, q_leads = _block_index(
        at.column, at.columns, blocking.n_along, blocking.piece_along, blocking.along
    )
    batch, leads = at.batch, p_leads[:, None] & q_leads[None, :]
    if blocking.spans_batch:
        batch, leads = tl.zeros([], tl.int64), leads & (at.batch == 0)
    return Place(batch, p[:, None], q[None, :], n_p, n_q), p_inside[:, None] & q_inside[None, :], leads


@triton.jit
def block_offset(
    block: Place, i: tl.constexpr, n: tl.constexpr, turned: tl.constexpr, tiling: tl.constexpr = None
) -> tl.tensor:
    """Where entry i of each block's n is, in a buffer that has them in turn along the blocked axis.

    `turned` if that buffer has the blocked axis second to last.
    """
    along, n_along = block.column * n + i, block.columns * n
    if turned:
        offset = address(block.batch, along, block.row, n_along, block.rows, tiling)
    else:
        offset = address(block.batch, block.row, along, block.rows, n_along, tiling)
    return offset


@triton.jit
def load_per_block(buffer: tl.tensor, block: Place, mask: tl.tensor, n: tl.constexpr, turned: tl.constexpr) -> tl.tuple:
    entries = ()
    for i in tl.static_range(n):
        entries = entries + (load_or_zero(buffer + block_offset(block, i, n, turned), mask),)
    return entries


@triton.jit
def load_tensor_scale(pointer: tl.tensor, stride: tl.tensor, at: Place) -> tl.tensor:
    return tl.load(pointer + at.batch * stride)


@triton.jit
def transform_tile(
    x: tl.tensor, sign_bits: tl.tensor, at: Place, whole: tl.constexpr, inverse: tl.constexpr
) -> tl.tensor:
    """The Hadamard transform of a turned tile, except for a short last run."""
    result = hadamard(x, tl.load(sign_bits), inverse)
    if not whole:
        result = tl.where(within(tl.arange(0, x.shape[1])[None, :], (at.columns & -16) - at.column), result, x)
    return result
