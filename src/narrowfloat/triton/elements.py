"""Converts values to codes and back, for every narrow dtype, on any GPU."""

import triton
import triton.language as tl

from narrowfloat.triton import native
from narrowfloat.triton.compile_time import INTERPRETING, NEAREST_EVEN, architecture, describe_dtype, rounding_mode
from narrowfloat.triton.tensors import EXPONENT, MAGNITUDE, QUIET_NAN, SIGN, bits_of, float_of, widen_to_odd


@triton.jit
def encode(
    x: tl.tensor,
    dtype: tl.constexpr,
    rounding: tl.constexpr = NEAREST_EVEN,
    saturate: tl.constexpr = True,
    noise: tl.tensor = None,
) -> tl.tensor:
    """Returns the uint8 code of each value, as `narrowfloat.cast` gives it.

    Args:
        x: float64, float32, float16 or bfloat16.
        dtype: a name such as "float8_e4m3fn", or a `DType` passed to the kernel as a constexpr.
        noise: for stochastic rounding, integers of the shape of `x` whose low 16 bits are random.
    """
    mode: tl.constexpr = rounding_mode(rounding, noise is not None)
    return codes_of(widen_to_odd(x), describe_dtype(dtype), mode, saturate, noise).to(tl.uint8)


@triton.jit
def decode(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Returns the float32 value of each integer code. Bits above the code are ignored."""
    tl.static_assert(codes.dtype.is_int(), "decode: pass integer codes; load the bytes as uint8")
    return values_of(codes.to(tl.int32), describe_dtype(dtype))


@triton.jit
def codes_of(
    x: tl.tensor,
    dtype: tl.constexpr,
    rounding: tl.constexpr = NEAREST_EVEN,
    saturate: tl.constexpr = True,
    noise: tl.tensor = None,
    nan_matters: tl.constexpr = True,
) -> tl.tensor:
    """Rounds float32 to int32 codes. Unless `nan_matters`, a NaN gives an arbitrary valid code."""
    clamps: tl.constexpr = saturate or not dtype.has_nan
    if rounding == "nearest_even" and clamps and native.is_native(architecture(), dtype.name):
        codes = native.encode(x, dtype)
    else:
        if rounding == "nearest_even" and dtype.signed:
            codes = _nearest_magnitude(x, dtype, dtype.max if clamps else dtype.beyond_max)
        else:
            codes = _rounded_magnitude(x, dtype, rounding, clamps, noise)
        if dtype.signed:
            sign = (bits_of(x) >> (32 - dtype.bits)) & dtype.sign_mask
            codes = codes | (sign if dtype.has_negative_zero else tl.where(codes == 0, 0, sign))
        else:
            codes = tl.where(x < 0 if clamps else x <= 0, dtype.nan_code, codes)
        if nan_matters:
            codes = tl.where(x != x, dtype.nan_code, codes)
    return codes


@triton.jit
def _nearest_magnitude(x: tl.tensor, dtype: tl.constexpr, limit: tl.constexpr) -> tl.tensor:
    """Adds a power of two so large that float32's own rounding leaves the dtype's significand in the low bits."""
    magnitude = tl.minimum(tl.abs(x), limit)
    if INTERPRETING:  # the interpreter's minimum propagates NaN
        magnitude = tl.where(x != x, limit, magnitude)
    binade = float_of(tl.maximum(bits_of(magnitude) & EXPONENT, dtype.normal_field << 23))
    total = bits_of(tl.fma(binade, (1 << dtype.dropped_bits) * 1.0, magnitude))
    first: tl.constexpr = (dtype.normal_field + dtype.dropped_bits) << dtype.mantissa_bits
    return (total + (total >> dtype.dropped_bits) - first) & 0xFF


@triton.jit
def _rounded_magnitude(
    x: tl.tensor, dtype: tl.constexpr, rounding: tl.constexpr, clamps: tl.constexpr, noise: tl.tensor
) -> tl.tensor:
    """Rounds in any mode: forms the code in fixed point with 16 fraction bits, adds an increment and truncates."""
    magnitude = bits_of(x) & MAGNITUDE
    if dtype.signed:
        field = tl.minimum(tl.maximum(magnitude >> 23, 1), dtype.normal_field)
        exact = magnitude - ((field - 1) << 23)
        shift = tl.minimum(dtype.dropped_bits - 16 + dtype.normal_field - field, 31)
    else:  # code 0 is float32's subnormal 2^-127
        exact = tl.where(magnitude >= 1 << 23, magnitude, tl.maximum(magnitude - (1 << 22), 0) << 1)
        shift = dtype.dropped_bits - 16
    fixed = exact >> shift
    if rounding != "stochastic":
        fixed = fixed | (fixed << shift != exact).to(tl.int32)

    limit = dtype.max_code if clamps else dtype.max_code + 1
    if rounding == "stochastic":
        fixed += noise.to(tl.int32) & 0xFFFF
    elif rounding == "nearest_toward_zero":
        fixed += 0x7FFF
    elif rounding == "nearest_away" or rounding == "nearest_even":  # the latter only for e8m0, whose ties go up
        fixed += 0x8000
    else:
        outward = (x > 0) if rounding == "up" else ((x < 0) if rounding == "down" else (x != x))
        fixed += tl.where(outward, 0xFFFF, 0)
        limit = tl.where(outward | (magnitude == EXPONENT), limit, dtype.max_code)
    return tl.minimum(fixed >> 16, limit)


@triton.jit
def values_of(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Decodes int32 codes to float32."""
    if native.is_native(architecture(), dtype.name):
        values = native.decode(codes, dtype)
    elif dtype.signed:
        # With the fields where float32 has them, one multiply corrects the bias and normalises subnormals.
        spread = (codes << (32 - dtype.bits)) >> (8 - dtype.exponent_bits)
        bits = spread & (SIGN | (dtype.magnitude_mask << dtype.dropped_bits))
        values = float_of(bits) * dtype.rebias
        if not dtype.has_negative_zero:
            values = float_of(tl.where(bits == SIGN, QUIET_NAN, bits_of(values)))
        elif dtype.has_nan:
            values = tl.where(tl.abs(values) > dtype.max, float_of(bits | EXPONENT), values)
    else:
        bits = (codes & 0xFF) << 23
        values = float_of(tl.where(bits == EXPONENT, QUIET_NAN, tl.maximum(bits, 1 << 22)))
    return values
