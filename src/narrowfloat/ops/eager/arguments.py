"""Checks that `cast` and `quantize` share."""

import math
import operator
from typing import Any

from narrowfloat.arrays import frameworks
from narrowfloat.arrays.array import Array
from narrowfloat.arrays.dispatch import BackendAdapter
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.backends.interface import Buffer, Rounding
from narrowfloat.errors import InvalidTypeError, InvalidValueError
from narrowfloat.formats.rules import parse_rounding


def to_float_buffer(operation: str, x: Any) -> tuple[Buffer, str]:
    """Returns `x` as a buffer of ordinary floats, and the name of its framework."""
    if isinstance(x, Array | Quantized):
        raise InvalidTypeError(f"{operation}: the input is already narrow ({x._summary()})", "dequantize it first")
    buffer, framework = frameworks.to_buffer(operation, x)
    dtype = frameworks.dtype_of(buffer)
    if dtype is None or dtype.is_narrow:
        raise InvalidTypeError(
            f"{operation}: the input is {buffer.dtype}",
            ("dequantize it first" if dtype else "convert it to float64, float32, float16 or bfloat16"),
        )
    return buffer, framework


def check_rounding(operation: str, mode: object, seed: Any, stream: int) -> Rounding:
    mode = parse_rounding(operation, mode)
    if mode != "stochastic":
        if seed is not None:
            raise InvalidValueError(
                f"{operation}: a seed has no effect on {mode} rounding", "pass rounding='stochastic'"
            )
        return Rounding(mode)
    if seed is None:
        raise InvalidValueError(f"{operation}: stochastic rounding needs a seed", "pass an int or an int64 tensor")
    if getattr(seed, "is_cuda", False):
        if frameworks.dtype_name(seed) == "int64" and seed.numel() == 1:
            return Rounding(mode, seed, stream)
    elif "int" in str(getattr(seed, "dtype", "")) and math.prod(seed.shape) == 1:
        return Rounding(mode, seed.item() % (1 << 64), stream)
    elif isinstance(seed, int) and -(1 << 63) <= seed < 1 << 64:
        return Rounding(mode, operator.index(seed) % (1 << 64), stream)
    raise InvalidValueError(f"{operation}: seed is {seed!r}", "pass an int of up to 64 bits, or one in an int64 tensor")


def send_rounding(adapter: BackendAdapter, rounding: Rounding) -> Rounding:
    """Returns `rounding` with its seed where the back end can read it."""
    if isinstance(rounding.seed, int):
        return rounding
    seed = adapter.send(rounding.seed)
    return rounding._replace(seed=seed if adapter.uses_torch else seed.item() % (1 << 64))
