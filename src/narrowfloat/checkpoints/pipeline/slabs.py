"""A large tensor's values a few rows at a time, so that they are never all in memory."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowfloat.arrays.array import Array
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.formats.dtypes import DType, float32
from narrowfloat.ops.dequantize import dequantize

_SLAB = 1 << 21  # elements


def slabs(value: Any, multiple: int = 1) -> Iterator[Any]:
    """Views of a `Quantized`, an `Array` or a NumPy array that make it up in row-major order.

    A matrix is cut at multiples of `multiple` rows. One that cannot be cut cheaply comes whole.
    """
    is_quantized = isinstance(value, Quantized)
    elements = value.elements if is_quantized else value
    size = math.prod(value.shape)
    if size <= _SLAB or value.ndim < 2 or (is_quantized and value.axis < -2):
        yield value
    elif value.ndim > 2:
        step = _SLAB * len(value) // size
        for start in range(0, len(value), step or 1):
            yield from [value[start : start + step]] if step else slabs(value[start], multiple)
    elif isinstance(elements, Array) and elements.tiling:
        yield value
    else:
        step = _step(value, multiple)
        value = value.with_layout("plain") if is_quantized else value  # its scales may be tiled
        is_turned = isinstance(elements, Array) and elements.transposed  # which is cut without unpacking only as stored
        for start in range(0, len(value), step):
            yield value.T[:, start : start + step].T if is_turned else value[start : start + step]


def _step(matrix: Any, multiple: int) -> int:
    elements = matrix.elements if isinstance(matrix, Quantized) else matrix
    if isinstance(elements, Array) and elements.transposed:  # so that the cuts fall between bytes
        multiple = math.lcm(multiple, 64)
    if isinstance(matrix, Quantized):
        multiple = math.lcm(multiple, matrix.scheme.block_shape(2, matrix.axis)[0] or 1, 16 if matrix.transform else 1)
    return multiple * max(1, _SLAB // (multiple * int(matrix.shape[1])))


def values_of(slab: Any, dtype: DType = float32) -> NDArray[Any]:
    """A slab's values, rounded to `dtype`."""
    return np.asarray(dequantize(slab, dtype) if isinstance(slab, Array | Quantized) else slab, dtype.numpy)
