"""The few array operations that NumPy and torch spell differently."""

import itertools
from collections.abc import Sequence

import numpy as np

from narrowfloat.backends.interface import Buffer
from narrowfloat.formats.dtypes import DType, numpy_dtype

_TILE = 360  # the side of a tile that fits the L2 cache, and whose rows map to different cache sets


def is_numpy(buffer: Buffer) -> bool:
    return isinstance(buffer, np.ndarray)


def is_contiguous(buffer: Buffer) -> bool:
    return bool(buffer.flags.c_contiguous and buffer.flags.aligned if is_numpy(buffer) else buffer.is_contiguous())


def contiguous(buffer: Buffer) -> Buffer:
    """Returns the buffer C-contiguous and aligned to its items, and copies it only if needed."""
    if is_contiguous(buffer):
        return buffer
    if not is_numpy(buffer):
        return buffer.contiguous()
    is_transposed = buffer.ndim > 1 and abs(buffer.strides[-2]) < abs(buffer.strides[-1])
    return _copy_by_tiles(buffer) if is_transposed and min(buffer.shape[-2:]) >= 128 else buffer.copy()


def _copy_by_tiles(buffer: Buffer) -> Buffer:
    """Copies a transposed matrix one tile at a time, because NumPy's own copy misses the cache on every item."""
    out: Buffer = np.empty(buffer.shape, buffer.dtype)
    sides = ([slice(start, start + _TILE) for start in range(0, side, _TILE)] for side in buffer.shape[-2:])
    for tile in itertools.product(*map(range, buffer.shape[:-2]), *sides):
        out[tile] = buffer[tile].copy("K")
    return out


def copy(buffer: Buffer) -> Buffer:
    return buffer.copy() if is_numpy(buffer) else buffer.contiguous().clone()


def permute(buffer: Buffer, order: Sequence[int]) -> Buffer:
    return buffer.transpose(order) if is_numpy(buffer) else buffer.permute(*order)


def repeat(buffer: Buffer, count: int, axis: int) -> Buffer:
    """Repeats each entry `count` times along `axis`."""
    return buffer.repeat(count, axis) if is_numpy(buffer) else buffer.repeat_interleave(count, axis)


def arange(like: Buffer, count: int) -> Buffer:
    """Returns 0 to `count - 1` as int64, in the framework and on the device of `like`."""
    if is_numpy(like):
        return np.arange(count, dtype=np.int64)
    import torch

    return torch.arange(count, device=like.device)


def full(like: Buffer, shape: Sequence[int], value: float, dtype: DType | None = None) -> Buffer:
    """Returns a filled buffer in the framework and on the device of `like`. It is uint8 unless `dtype` is wide."""
    name = "uint8" if dtype is None or dtype.is_narrow else dtype.name
    if is_numpy(like):
        return np.full(shape, value, numpy_dtype(name))
    import torch

    return torch.full(tuple(shape), value, dtype=getattr(torch, name), device=like.device)
