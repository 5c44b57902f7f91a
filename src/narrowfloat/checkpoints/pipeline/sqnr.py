"""How much of a tensor's signal survived."""

import math
from typing import Any

import numpy as np

from narrowfloat.arrays.quantized import Quantized
from narrowfloat.formats.dtypes import bfloat16
from narrowfloat.ops.dequantize import dequantize

_HOST_SLAB = 1 << 19  # elements: few enough to stay in cache, and enough to outweigh Python's share
_DEVICE_SLAB = 1 << 26
_MAX_SLABS = 8


def decibels(signal: float, noise: float) -> float:
    if not noise:
        return math.inf
    return 10 * (math.log10(signal) - math.log10(noise)) if signal else -math.inf


@np.errstate(all="ignore")
def measure(values: Any, weight: Quantized) -> tuple[float, float, bool]:
    """The sums of the squares of a matrix and of its errors, and whether they are estimated from some of its rows.

    The work is done where the matrix is, a slab of rows at a time. On the host a slab takes three times as long to
    measure as to quantize, so of a large matrix only a few, evenly spaced, are measured.
    """
    rows, columns = weight.shape
    side = weight.scheme.block[0] or 1
    slab = _HOST_SLAB if isinstance(values, np.ndarray) else _DEVICE_SLAB
    step = side * max(1, slab // (side * columns))
    starts = range(0, rows, step)
    signal = noise = n_rows = 0.0
    for start in starts[:: math.ceil(len(starts) / _MAX_SLABS)]:
        original = _as_float32(values[start : start + step].reshape(-1))
        error = dequantize(weight[start : start + step]).reshape(-1)
        error -= original
        signal, noise = signal + sum_of_squares(original), noise + sum_of_squares(error)
        n_rows += min(step, rows - start)
    return signal * rows / n_rows, noise * rows / n_rows, n_rows < rows


def _as_float32(vector: Any) -> Any:
    if not isinstance(vector, np.ndarray):
        return vector.float()
    if vector.dtype == bfloat16.numpy:  # over twice as fast as astype
        return np.left_shift(vector.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return vector.astype(np.float32, copy=False)


def sum_of_squares(vector: Any) -> float:
    total = float(vector @ vector)
    if not 1e-25 < total < math.inf:  # the squares may have left float32's range
        vector = vector.astype(np.float64) if isinstance(vector, np.ndarray) else vector.double()
        total = float(vector @ vector)
    return total
