"""Splits a large tensor into chunks of rows, so that it is never dequantized all at once."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowfloat.arrays.array import Array
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.formats.dtypes import DType, float32
from narrowfloat.ops.dequantize import dequantize

_CHUNK_SIZE = 1 << 21  # elements


def row_chunks(value: Any, multiple: int = 1) -> Iterator[Any]:
    """Yields views that make up a `Quantized`, an `Array` or a NumPy array, in row-major order.

    A matrix is split at multiples of `multiple` rows. One that cannot be split cheaply is yielded whole.
    """
    is_quantized = isinstance(value, Quantized)
    elements = value.elements if is_quantized else value
    size = math.prod(value.shape)
    if size <= _CHUNK_SIZE or value.ndim < 2 or (is_quantized and value.axis < -2):
        yield value
    elif value.ndim > 2:
        step = _CHUNK_SIZE * len(value) // size
        for start in range(0, len(value), step or 1):
            yield from [value[start : start + step]] if step else row_chunks(value[start], multiple)
    elif isinstance(elements, Array) and elements.tiling:
        yield value
    else:
        step = _rows_per_chunk(value, multiple)
        value = value.with_layout("plain") if is_quantized else value  # its scales may be tiled
        is_transposed = isinstance(elements, Array) and elements.transposed  # slicing as stored avoids unpacking
        for start in range(0, len(value), step):
            yield value.T[:, start : start + step].T if is_transposed else value[start : start + step]


def _rows_per_chunk(matrix: Any, multiple: int) -> int:
    elements = matrix.elements if isinstance(matrix, Quantized) else matrix
    if isinstance(elements, Array) and elements.transposed:  # so that the cuts fall between bytes
        multiple = math.lcm(multiple, 64)
    if isinstance(matrix, Quantized):
        multiple = math.lcm(multiple, matrix.scheme.block_shape(2, matrix.axis)[0] or 1, 16 if matrix.transform else 1)
    return multiple * max(1, _CHUNK_SIZE // (multiple * int(matrix.shape[1])))


def values_of(chunk: Any, dtype: DType = float32) -> NDArray[Any]:
    """Returns a chunk's values, dequantized and rounded to `dtype`."""
    return np.asarray(dequantize(chunk, dtype) if isinstance(chunk, Array | Quantized) else chunk, dtype.numpy)
