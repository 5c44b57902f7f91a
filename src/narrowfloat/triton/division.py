"""Divides many values by one divisor with IEEE 754 rounding, at the cost of four multiplications each.

Multiplying by a reciprocal would move ties, and one correction by the exact remainder repairs that. This is the
sequence that NVIDIA's own division runs, with the reciprocal shared and the range checks replaced by normalising the
divisor. On other GPUs these functions use plain division.
"""

import triton
import triton.language as tl

from narrowfloat.triton.compile_time import architecture, is_nvidia_at_least
from narrowfloat.triton.tensors import EXPONENT, SIGN, bits_of, float_of


@triton.jit
def divide(x: tl.tensor, divisor: tl.tensor, any_divisor: tl.constexpr, may_overflow: tl.constexpr) -> tl.tensor:
    """Returns `x / divisor`, exact from 2^-60 to 2^60. Other quotients keep their sign and stay outside that range.

    A divisor of zero counts as infinity.

    Args:
        any_divisor: whether it may be negative or infinite.
        may_overflow: False if the caller takes NaN for a quotient beyond float32, or knows that there is none.
    """
    if is_nvidia_at_least(architecture(), 0):
        vanishes = divisor == 0
        unit = 0x7F000000 - tl.minimum(bits_of(divisor) & EXPONENT, 0x7E800000)
        if any_divisor:
            sign = tl.where(vanishes, 0, bits_of(divisor) & SIGN)
            vanishes = vanishes | (tl.abs(divisor) == float("inf"))
            unit = float_of(tl.where(vanishes, 0, unit) | sign)
        else:
            unit = float_of(tl.where(vanishes, 0, unit))
        denominator = tl.where(vanishes, 1.0, divisor * unit)
        estimate = estimate_reciprocal(denominator)
        reciprocal = tl.fma(tl.fma(denominator * -1.0, estimate, 1.0), estimate, estimate)

        numerator = x * unit
        if may_overflow:
            numerator = tl.clamp(numerator, -(2.0**70), 2.0**70, propagate_nan=tl.PropagateNan.ALL)
        quotient = _corrected(numerator, denominator, reciprocal)
    else:
        quotient = tl.div_rn(x, tl.where(divisor == 0, float("inf"), divisor))
    return quotient


@triton.jit
def divide_by_constant(x: tl.tensor, divisor: tl.constexpr) -> tl.tensor:
    """Returns `x / divisor` for finite `x`, exact unless the quotient is subnormal."""
    if is_nvidia_at_least(architecture(), 0) and divisor == int(divisor):  # the remainder then cannot underflow
        quotient = _corrected(x, divisor, 1.0 / divisor)
    else:
        quotient = tl.div_rn(x, divisor)
    return quotient


@triton.jit
def estimate_reciprocal(x: tl.tensor) -> tl.tensor:
    """Returns `1 / x` to within one unit in the last place, if both are normal. It needs an NVIDIA GPU."""
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def _corrected(numerator: tl.tensor, denominator: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    quotient = numerator * reciprocal
    excess = tl.fma(quotient, denominator, numerator * -1.0)  # negated like this, a zero keeps its sign
    return tl.fma(excess * -1.0, reciprocal, quotient)
