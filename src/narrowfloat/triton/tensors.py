"""Reshaping and float conversions that Triton lacks, or that its interpreter gets wrong."""

from typing import Any

import triton
import triton.language as tl

from narrowfloat.errors import InvalidValueError
from narrowfloat.triton.compile_time import INTERPRETING, compile_time

MAGNITUDE = tl.constexpr(0x7FFFFFFF)
EXPONENT = tl.constexpr(0x7F800000)  # also the bits of infinity
QUIET_NAN = tl.constexpr(0x7FC00000)
SIGN = tl.constexpr(-0x80000000)


@triton.jit
def bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """Converts any wide float to float32, rounding to nearest."""
    if x.dtype == tl.bfloat16:
        wide = float_of(x.to(tl.uint16, bitcast=True).to(tl.int32) << 16)
    else:
        tl.static_assert(x.dtype.is_standard_floating(), "pass float64, float32, float16 or bfloat16 values")
        wide = x.to(tl.float32)
    return wide


@triton.jit
def widen_to_odd(x: tl.tensor) -> tl.tensor:
    """Converts to float32 with round-to-odd, so that rounding the result again equals rounding `x` once."""
    wide = widen(x)
    if x.dtype == tl.float64:
        back = wide.to(tl.float64)
        truncated = bits_of(wide) - (tl.abs(back) > tl.abs(x)).to(tl.int32)
        wide = float_of(truncated | (back != x).to(tl.int32))
    return wide


@triton.jit
def convert(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Converts float32 to any wide float, rounding to nearest even."""
    if INTERPRETING and dtype == tl.bfloat16:
        bits = tl.where(x != x, QUIET_NAN, bits_of(x))
        result = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16).to(dtype, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@compile_time
def _in_pairs(shape: Any) -> tuple[int, ...]:
    if not shape or shape[-1] < 2:
        raise InvalidValueError("narrowfloat.triton: the last axis is shorter than one group of packed elements")
    return (*shape[:-1], shape[-1] // 2, 2)


@compile_time
def log2(n: int) -> int:
    return n.bit_length() - 1


@triton.jit
def deinterleave(x: tl.tensor, n: tl.constexpr) -> tl.tuple:
    """Returns the n tensors `x[..., i::n]`, for a power of two n. It is free if a thread holds n neighbours."""
    parts = (x,)
    for _ in tl.static_range(log2(n)):
        evens, odds = (), ()
        for i in tl.static_range(len(parts)):
            even, odd = tl.split(tl.reshape(parts[i], _in_pairs(parts[i].shape)))
            evens, odds = evens + (even,), odds + (odd,)
        parts = evens + odds
    return parts


@triton.jit
def interleave(parts: tl.tuple) -> tl.tensor:
    """Undoes `deinterleave`. The values that become neighbours stay in one thread."""
    for _ in tl.static_range(log2(len(parts))):
        joined = ()
        for i in tl.static_range(len(parts) // 2):
            joined = joined + (tl.interleave(parts[i], parts[i + len(parts) // 2]),)
        parts = joined
    return parts[0]


@triton.jit
def transposed_if(x: tl.tensor, condition: tl.constexpr) -> tl.tensor:
    if condition:
        x = tl.trans(x)
    return x
