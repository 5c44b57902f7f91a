"""Moves byte matrices [..., rows, columns] into and out of a tiling, in NumPy or torch."""

import math

from narrowfloat.backends import buffers
from narrowfloat.backends.interface import Buffer
from narrowfloat.formats.layouts import COLUMN, ROW, Tiling


def tile(matrix: Buffer, tiling: Tiling | None) -> Buffer:
    """Returns the matrix in tiled order, padded with zeros to whole tiles."""
    if tiling is None:
        return buffers.contiguous(matrix)
    *leading, rows, columns = matrix.shape
    padded = buffers.full(matrix, (*leading, *tiling.padded(rows, columns)), 0)
    padded[..., : rows * tiling.repeat, :columns] = buffers.repeat(matrix, tiling.repeat, -2)
    split, order = digits(padded.shape, tiling)
    return buffers.contiguous(buffers.permute(padded.reshape(split), order)).reshape(padded.shape)


def untile(stored: Buffer, tiling: Tiling | None, rows: int, columns: int) -> Buffer:
    """Undoes `tile`."""
    if tiling is None:
        return stored
    split, order = digits(stored.shape, tiling)
    split_up = stored.reshape([split[axis] for axis in order])
    padded = buffers.permute(split_up, [order.index(axis) for axis in range(len(order))]).reshape(stored.shape)
    return buffers.contiguous(padded[..., : rows * tiling.repeat : tiling.repeat, :columns])


def digits(shape: tuple[int, ...], tiling: Tiling) -> tuple[list[int], list[int]]:
    """Returns a padded matrix's shape with one axis per address digit, and the storage order of those axes."""
    split, position = [math.prod(shape[:-2])], {}
    tile_axes = []
    for axis in (ROW, COLUMN):
        tile_axes.append(len(split))
        split.append(shape[axis - 2] // tiling.tile[axis])
        for digit in sorted((digit for digit in tiling.digits if digit[0] == axis), reverse=True):
            position[digit] = len(split)
            split.append(digit[2])
    return split, [0, *tile_axes, *(position[digit] for digit in tiling.digits)]
