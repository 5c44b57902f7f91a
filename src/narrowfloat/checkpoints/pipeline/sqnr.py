"""Measures the signal-to-quantization-noise ratio (SQNR)."""

import math
from typing import Any

import numpy as np

from narrowfloat.arrays.quantized import Quantized
from narrowfloat.formats.dtypes import bfloat16
from narrowfloat.ops.dequantize import dequantize

_HOST_CHUNK = 1 << 19  # elements: few enough to stay in cache, and enough to outweigh Python's overhead
_DEVICE_CHUNK = 1 << 26
_MAX_CHUNKS = 8


def decibels(signal: float, noise: float) -> float:
    if not noise:
        return math.inf
    return 10 * (math.log10(signal) - math.log10(noise)) if signal else -math.inf


@np.errstate(all="ignore")
def measure(values: Any, weight: Quantized) -> tuple[float, float, bool]:
    """Returns the sums of squares of a matrix and of its errors, and whether they were estimated from a sample.

    It runs on the matrix's device, one chunk of rows at a time. On the CPU, measuring a chunk takes three times as long
    as quantizing it, so a large matrix is sampled at a few evenly spaced chunks.
    """
    rows, columns = weight.shape
    side = weight.scheme.block[0] or 1
    chunk = _HOST_CHUNK if isinstance(values, np.ndarray) else _DEVICE_CHUNK
    step = side * max(1, chunk // (side * columns))
    starts = range(0, rows, step)
    signal = noise = n_rows = 0.0
    for start in starts[:: math.ceil(len(starts) / _MAX_CHUNKS)]:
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
