"""Floating-point arithmetic on bit patterns, which are uint32 and hold a float32 unless a dtype is named.

XLA's own arithmetic would not give the reference's bytes. It flushes subnormals, divides approximately on a GPU, fuses
multiplications with additions, and skips conversions that it takes to be redundant.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from narrowfloat.backends.reference.elements import values_of
from narrowfloat.formats.dtypes import DType, float32
from narrowfloat.formats.rules import NOISE_BITS, float32_bits

Bits = Any
SIGN, MAGNITUDE, INFINITY = np.uint32(1 << 31), np.uint32((1 << 31) - 1), np.uint32(0x7F800000)
_FRACTION_BITS = 24  # how many of the bits that rounding drops are kept apart


class _Number(NamedTuple):
    """The value `significand * 2 ** (exponent - 23)`, with a sign. A significand that is not 0 has 24 bits."""

    is_negative: Any
    significand: Any
    exponent: Any
    is_infinite: Any
    is_nan: Any


def constant(value: float) -> Bits:
    return np.uint32(float32_bits(value))


def bits_of(x: Any) -> Bits:
    """Returns the bit patterns of ordinary floats, in their own dtype."""
    return lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}").astype(jnp.uint32)


def floats_of(bits: Bits, dtype: DType = float32) -> Any:
    """Inverts `bits_of`."""
    return lax.bitcast_convert_type(bits.astype(f"uint{dtype.bits}"), dtype.numpy)


def _split(bits: Bits, dtype: DType = float32) -> _Number:
    width, magnitude = dtype.mantissa_bits, (bits & np.uint32(dtype.magnitude_mask)).astype(jnp.int32)
    field = magnitude >> width
    significand = magnitude & ((1 << width) - 1) | jnp.minimum(field, 1) << width
    shift = lax.clz(significand) - 8
    exponent = jnp.maximum(field, 1) - shift + (23 - width - dtype.bias)
    top = dtype.max_code + 1
    return _Number(bits >> (dtype.bits - 1) != 0, significand << shift, exponent, magnitude == top, magnitude > top)


def _round(x: _Number, dtype: DType, mode: str = "nearest_even", saturate: bool = False, noise: Any = None) -> Bits:
    """Returns the code of `x`, whose significand may have up to 30 bits. Its lowest stands for all that are lower."""
    top = 31 - lax.clz(x.significand)
    exponent = x.exponent + top - 23
    step = jnp.maximum(exponent, dtype.minexp)
    # The significand is moved up to 31 bits, of which the code takes the highest.
    full, n_dropped = x.significand << (30 - top), jnp.minimum(30 - dtype.mantissa_bits + step - exponent, 55)
    kept = full >> jnp.minimum(n_dropped, 31)
    rest, excess = full - (kept << jnp.minimum(n_dropped, 31)), n_dropped - _FRACTION_BITS
    down = jnp.maximum(excess, 0)
    fraction = rest >> down << jnp.maximum(-excess, 0) | (rest >> down << down != rest)
    below = kept + (jnp.clip(step, max=dtype.emax) - dtype.minexp << dtype.mantissa_bits) - (not dtype.has_zero)

    one, half = 1 << _FRACTION_BITS, 1 << (_FRACTION_BITS - 1)
    overflows, is_zero = (exponent > dtype.emax) | (below > dtype.max_code), (x.significand == 0) | (below < 0)
    below = jnp.where(is_zero, 0, jnp.where(overflows, dtype.max_code, below))
    fraction = jnp.where(is_zero, 0, jnp.where(overflows, one, fraction))
    match mode:
        case "nearest_even" if dtype.has_zero:
            away = fraction + (below & 1) > half
        case "nearest_even" | "nearest_away":
            away = fraction >= half
        case "nearest_toward_zero":
            away = fraction > half
        case "stochastic":
            away = (fraction >> (_FRACTION_BITS - NOISE_BITS)) + noise >= 1 << NOISE_BITS
        case _:
            away = (fraction > 0) & {"toward_zero": False, "up": ~x.is_negative, "down": x.is_negative}[mode]
    code = jnp.where(x.is_infinite, dtype.max_code + 1, below + away).astype(jnp.uint32)

    if saturate or not dtype.has_nan:
        code = jnp.minimum(code, dtype.max_code)
    is_invalid = x.is_nan
    if dtype.signed:
        code |= (x.is_negative & (dtype.has_negative_zero | (code > 0))) * np.uint32(dtype.sign_mask)
    else:
        is_invalid |= jnp.where(x.significand == 0, not saturate, x.is_negative)
    return jnp.where(is_invalid, np.uint32(dtype.nan_code or dtype.max_code), code)


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
def encode(
    bits: Bits, source: DType, dtype: DType, mode: str = "nearest_even", saturate: bool = False, noise: Any = None
) -> Bits:
    """Rounds codes of an ordinary float dtype to codes of any dtype."""
    return bits if source == dtype else _round(_split(bits, source), dtype, mode, saturate, noise)


def decode(codes: Bits, dtype: DType) -> Bits:
    """Returns the float32 that each code of any dtype stands for."""
    if dtype.is_narrow:
        return jnp.asarray(values_of(dtype).view(np.uint32)).at[codes].get(mode="promise_in_bounds")
    return codes << 16 if dtype.name == "bfloat16" else encode(codes, dtype, float32)


@jax.jit
def multiply(left: Bits, right: Bits) -> Bits:
    a, b = _split(left), _split(right)
    (a1, a0), (b1, b0) = ((each.significand >> 12, each.significand & 0xFFF) for each in (a, b))
    middle = a1 * b0 + a0 * b1
    low = a0 * b0 + ((middle & 0xFF) << 12)
    product = (a1 * b1 << 4) + (middle >> 8) + (low >> 20) | (low & 0xFFFFF != 0)  # without its lowest 20 bits
    is_infinite = a.is_infinite | b.is_infinite
    is_nan = a.is_nan | b.is_nan | (is_infinite & (product == 0))
    return _round(
        _Number(a.is_negative != b.is_negative, product, a.exponent + b.exponent - 3, is_infinite, is_nan), float32
    )


@jax.jit
def divide(left: Bits, right: Bits) -> Bits:
    """Divides by anything but zero."""
    a, b = _split(left), _split(right)
    divisor = jnp.maximum(b.significand, 1)
    # The platform's quotient is within a few ulps, so the remainder fits in 32 bits although its terms wrap around.
    guess = (a.significand.astype(jnp.float32) / divisor.astype(jnp.float32) * 2.0**26).astype(jnp.int32)
    correction, remainder = jnp.divmod((a.significand << 26) - guess * divisor, divisor)
    quotient = jnp.where(b.is_infinite, 0, guess + correction | (remainder != 0))
    is_nan = a.is_nan | b.is_nan | (a.is_infinite & b.is_infinite)
    return _round(
        _Number(a.is_negative != b.is_negative, quotient, a.exponent - b.exponent - 3, a.is_infinite, is_nan), float32
    )


@jax.jit
def add(left: Bits, right: Bits) -> Bits:
    """Uses the platform's addition, which is correct unless both terms are tiny. Those are added at a larger scale."""
    lift, smallest_normal = np.uint32(64 << 23), np.uint32(1 << 23)

    def raised(bits: Bits) -> Bits:
        magnitude = bits & MAGNITUDE
        subnormal = bits_of(magnitude.astype(jnp.float32) * 2.0 ** (64 - 149))
        return jnp.where(
            is_tiny, bits & SIGN | jnp.where(magnitude < smallest_normal, subnormal, magnitude + lift), bits
        )

    is_tiny = jnp.maximum(left & MAGNITUDE, right & MAGNITUDE) < constant(2.0**-100)
    total = bits_of(floats_of(raised(left)) + floats_of(raised(right)))
    magnitude = total & MAGNITUDE
    subnormal = (floats_of(magnitude) * 2.0 ** (149 - 64)).astype(jnp.uint32)
    lowered = total & SIGN | jnp.where(magnitude < lift + smallest_normal, subnormal, magnitude - lift)
    return jnp.where(is_tiny, lowered, total)


def square_as_float64(bits: Bits) -> Any:
    """Returns the exact square, or infinity for NaN. It needs `jax.enable_x64`."""
    x = _split(bits)
    power = lax.bitcast_convert_type((2 * (x.exponent - 23) + 1023).astype(jnp.int64) << 52, jnp.float64)
    return jnp.where(x.is_nan | x.is_infinite, jnp.inf, x.significand.astype(jnp.float64) ** 2 * power)
