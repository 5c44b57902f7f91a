"""`cast`: rounds values to a narrow dtype, without scales."""

from typing import Any

import numpy as np

from narrowfloat.arrays.array import Array
from narrowfloat.backends.cpu import settings
from narrowfloat.formats.spellings import DTypeLike
from narrowfloat.ops.eager import cast as eager
from narrowfloat.ops.eager.caches import find_cast
from narrowfloat.ops.jax_arrays import is_traced_by_jax
from narrowfloat.ops.torch_tensors import without_transforms
from narrowfloat.torch_internals import is_compiling, torch_mode


def cast(
    x: Any,
    dtype: DTypeLike,
    *,
    rounding: str = "nearest_even",
    saturate: bool = True,
    seed: Any = None,
    packed: bool = True,
) -> Array:
    """Rounds `x` to a narrow dtype, directly from its own precision and so without double rounding.

    Args:
        x: An array of float64, float32, float16 or bfloat16, of any framework.
        dtype: An FP8, FP6 or FP4 dtype, or its name.
        rounding: "nearest_even", "nearest_away", "nearest_toward_zero", "toward_zero", "up", "down" or "stochastic".
        saturate: Whether overflow and infinity give the largest finite value, rather than what IEEE 754 prescribes.
            FP6 and FP4 always saturate.
        seed: The seed of stochastic rounding: an int, or an int64 tensor that a CUDA graph reads on each replay.
        packed: Whether FP6 and FP4 elements are bit-packed, rather than stored one per byte.

    Returns:
        An `Array` with the shape, framework and device of `x`.
    """
    if type(x) is np.ndarray and seed is None and not is_compiling() and x.flags.c_contiguous:
        try:
            launch = find_cast(settings(), x.shape, x.dtype, dtype, rounding, saturate, packed)
        except TypeError:  # an argument is unhashable or of the wrong type, and the full check will name it
            launch = None
        if launch:
            return launch(x)
    if (mode := torch_mode("cast", x)) == "transformed":
        return without_transforms(cast, x, dtype, rounding=rounding, saturate=saturate, seed=seed, packed=packed)
    if mode == "traced":
        from narrowfloat.ops.torch import tracing

        return tracing.cast(x, dtype, rounding, saturate, seed, packed)
    if is_traced_by_jax(x, seed):
        from narrowfloat.ops.jax import conversions

        return conversions.cast(x, dtype, rounding, saturate, seed, packed)
    return eager.cast(x, dtype, rounding, saturate, seed, packed)
