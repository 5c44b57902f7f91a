"""The few array operations that NumPy and torch spell differently."""

from collections.abc import Sequence

import numpy as np

from narrowfloat.backends.interface import Buffer
from narrowfloat.formats.dtypes import DType


def is_numpy(buffer: Buffer) -> bool:
    return isinstance(buffer, np.ndarray)


def contiguous(buffer: Buffer) -> Buffer:
    """C-contiguous and aligned to its items; a copy only if needed."""
    if not is_numpy(buffer):
        return buffer.contiguous()
    flags = buffer.flags
    return buffer if flags.c_contiguous and flags.aligned else buffer.copy()


def copy(buffer: Buffer) -> Buffer:
    return buffer.copy() if is_numpy(buffer) else buffer.contiguous().clone()


def permute(buffer: Buffer, order: Sequence[int]) -> Buffer:
    return buffer.transpose(order) if is_numpy(buffer) else buffer.permute(*order)


def repeat(buffer: Buffer, count: int, axis: int) -> Buffer:
    """Each entry `count` times in a row."""
    return buffer.repeat(count, axis) if is_numpy(buffer) else buffer.repeat_interleave(count, axis)


def full(like: Buffer, shape: Sequence[int], value: float, dtype: DType | None = None) -> Buffer:
    """A buffer beside `like`, of an ordinary float dtype, or else uint8."""
    name = "uint8" if dtype is None or dtype.is_narrow else dtype.name
    if is_numpy(like):
        return np.full(shape, value, name)
    import torch

    return torch.full(tuple(shape), value, dtype=getattr(torch, name), device=like.device)
