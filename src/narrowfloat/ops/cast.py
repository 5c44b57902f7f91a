"""`cast`: values to a narrow dtype, without scales."""

from typing import Any

import numpy as np

from narrowfloat.arrays import dispatch
from narrowfloat.arrays.array import Array, narrow_dtype
from narrowfloat.backends.cpu import settings
from narrowfloat.backends.interface import Buffer
from narrowfloat.formats.spellings import DTypeLike
from narrowfloat.ops import shortcuts
from narrowfloat.ops.arguments import check_rounding, send_rounding, to_float_buffer
from narrowfloat.ops.torch_tensors import without_transforms
from narrowfloat.torch_internals import torch_mode


def cast(
    x: Any,
    dtype: DTypeLike,
    *,
    rounding: str = "nearest_even",
    saturate: bool = True,
    seed: Any = None,
    packed: bool = True,
) -> Array:
    """Rounds `x` to a narrow dtype, once, from its own precision.

    Args:
        x: float64, float32, float16 or bfloat16 values of any framework.
        rounding: nearest_even, nearest_away, nearest_toward_zero, toward_zero, up, down or stochastic.
        saturate: whether overflow and infinity give the largest finite value, rather than what IEEE 754 says.
            FP6 and FP4 always saturate.
        seed: for stochastic rounding, an int, or an int64 tensor that a CUDA graph reads on each replay.
        packed: whether FP6 and FP4 take their own width, rather than a byte each.
    """
    if mode := torch_mode("cast", x):
        if mode == "transformed":
            return without_transforms(cast, x, dtype, rounding=rounding, saturate=saturate, seed=seed, packed=packed)
        from narrowfloat.ops import traced

        return traced.cast(x, dtype, rounding, saturate, seed, packed)
    if type(x) is np.ndarray and seed is None and x.flags.c_contiguous:
        try:
            shortcut = shortcuts.for_cast(settings(), x.shape, x.dtype, dtype, rounding, saturate, packed)
        except TypeError:  # an argument of the wrong kind, which the checks below name
            shortcut = None
        if shortcut:
            return shortcut(x)
    dtype, packed = narrow_dtype("cast", dtype, packed)
    how = check_rounding("cast", rounding, seed, stream=0)
    values, framework = to_float_buffer("cast", x)
    shape = tuple(values.shape)
    columns = shape[-1] if shape else 1

    def encode(adapter: dispatch.BackendAdapter, rows: Buffer) -> Buffer:
        return adapter.backend.encode(rows, dtype, send_rounding(adapter, how), bool(saturate), packed)

    flat = not packed or columns * dtype.bits % 8 == 0
    data = dispatch.map_rows(values if shape else values[None], dtype.row_bytes(columns, packed), None, encode, flat)
    return Array(data, dtype, shape, packed, framework=framework)
