"""GPTQ's loop over the columns of one panel. A program takes a few rows under all the candidate scales."""

import torch
import triton
import triton.language as tl

from narrowfloat.backends.gpu.runtime.launch import launch
from narrowfloat.backends.interface import Buffer, GptqPanel

_ROWS = 16  # for each program


def gptq_panel(panel: GptqPanel) -> tuple[Buffer, Buffer]:
    n_blocks, n_candidates, n_rows = panel.candidates.shape
    element, lanes = panel.element, triton.next_power_of_2(n_candidates)
    rounded = torch.empty_like(panel.weights)
    choices = torch.empty((n_blocks, n_rows), dtype=torch.int32, device=rounded.device)
    buffers = panel.weights, panel.adjusted, panel.feedback, panel.candidates, rounded, choices
    sizes = n_rows, n_blocks, n_candidates, len(rounded) // n_blocks, lanes, _ROWS
    grid = element.max, element.smallest_normal, 1.5 * 2.0 ** (23 - element.mantissa_bits)
    launch(_gptq_kernel, (triton.cdiv(n_rows, _ROWS),), rounded, (*buffers, *sizes, grid), warps=4)
    return rounded, choices


@triton.jit(do_not_specialize=["n_rows"])
def _gptq_kernel(
    weights: tl.tensor,
    adjusted: tl.tensor,
    feedback: tl.tensor,
    candidates: tl.tensor,
    rounded: tl.tensor,
    choices: tl.tensor,
    n_rows: tl.tensor,
    n_blocks: tl.constexpr,
    n_candidates: tl.constexpr,
    size: tl.constexpr,  # of a block
    lanes: tl.constexpr,  # `n_candidates`, rounded up to a power of two
    tile_rows: tl.constexpr,
    grid: tl.tuple,  # as `_nearest` takes it
) -> None:
    # Lanes past the end repeat the last row or the last candidate, so no load or store needs a mask.
    rows = tl.minimum(tl.program_id(0) * tile_rows + tl.arange(0, tile_rows), n_rows - 1)[None, None, :]
    candidate = tl.minimum(tl.arange(0, lanes), n_candidates - 1)[None, :, None]
    n_columns = n_blocks * size
    for block in range(n_blocks):
        column = block * size + tl.arange(0, size)[:, None, None]
        start = tl.load(adjusted + column * n_rows + rows)
        for i in range(block * size):
            error = tl.load(weights + i * n_rows + rows) - tl.load(rounded + i * n_rows + rows)
            start += tl.load(feedback + i * n_columns + column) * error

        scale = tl.load(candidates + (block * n_candidates + candidate) * n_rows + rows)
        reciprocal = tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
        values, cost = tl.broadcast_to(start, size, lanes, tile_rows), tl.zeros_like(scale)
        for j in range(block * size, (block + 1) * size):
            value = tl.sum(tl.where(column == j, values, 0.0), 0, keep_dims=True)
            result = _nearest(value * reciprocal, grid) * scale
            miss = (value - result) * tl.load(feedback + j * n_columns + j)
            cost += miss * miss
            error = tl.load(weights + j * n_rows + rows) - result
            later = values + tl.load(feedback + j * n_columns + column) * error
            values = tl.where(column > j, later, tl.where(column == j, result, values))

        best = tl.argmin(cost, 1, keep_dims=True)
        is_best = tl.arange(0, lanes)[None, :, None] == best
        tl.store(rounded + column * n_rows + rows, tl.sum(tl.where(is_best, values, 0.0), 1, keep_dims=True))
        tl.store(choices + block * n_rows + rows, best)
        tl.debug_barrier()  # other threads read these columns for the next block


@triton.jit
def _nearest(x: tl.tensor, grid: tl.tuple) -> tl.tensor:
    """Rounds to an element format, ties to even, by adding a number whose last bit is worth one step of the format."""
    largest, smallest_normal, shift = grid
    x = tl.minimum(tl.maximum(x, -largest), largest)
    binade = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    magic = tl.maximum(binade, smallest_normal) * shift
    return (x + magic) - magic
