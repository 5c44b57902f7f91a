"""`dequantize`: converts narrow elements, with or without scales, to ordinary floats."""

from typing import Any

import numpy as np

from narrowfloat.arrays.array import Array
from narrowfloat.backends.cpu import settings
from narrowfloat.formats.spellings import DTypeLike
from narrowfloat.ops.eager import dequantize as eager
from narrowfloat.ops.eager.caches import find_dequantize
from narrowfloat.ops.jax_arrays import is_traced_by_jax
from narrowfloat.ops.torch_tensors import without_transforms
from narrowfloat.torch_internals import is_compiling, torch_mode


def dequantize(x: Any, dtype: DTypeLike = "float32") -> Any:
    """Returns the values of a narrow array as ordinary floats, with any scales applied and any transform undone.

    Args:
        x: A `Quantized`, an `Array`, or a framework's array of a narrow dtype.
        dtype: float64, float32, float16 or bfloat16. The values are computed in float32 and then rounded to it.

    Returns:
        An array with the shape, framework and device of `x`.
    """
    is_numpy = type(x) is Array and x.framework == "numpy" and not is_compiling() and type(x.data) is np.ndarray
    if is_numpy and not (x.transposed or x.tiling) and x.data.flags.c_contiguous:
        try:
            launch = find_dequantize(settings(), x.shape, x.dtype.name, x.packed, dtype)
        except TypeError:  # an argument is unhashable or of the wrong type, and the full check will name it
            launch = None
        if launch:
            return launch(x.data)
    if (mode := torch_mode("dequantize", x)) == "transformed":
        return without_transforms(dequantize, x, dtype)
    if mode == "traced":
        from narrowfloat.ops.torch import tracing

        return tracing.dequantize(x, dtype)
    if is_traced_by_jax(x):
        from narrowfloat.ops.jax import conversions

        return conversions.dequantize(x, dtype)
    return eager.dequantize(x, dtype)
