"""Computes a block's scale from its largest magnitude. Internally, a scale is its bit pattern as int32."""

import triton
import triton.language as tl

from narrowfloat.triton.compile_time import describe_scheme
from narrowfloat.triton.division import divide, divide_by_constant
from narrowfloat.triton.elements import codes_of, values_of
from narrowfloat.triton.tensors import EXPONENT, MAGNITUDE, bits_of, convert, float_of, widen


@triton.jit
def block_scales(
    amax: tl.tensor, scheme: tl.constexpr, scale_rule: tl.constexpr = None, tensor_scale: tl.tensor = None
) -> tl.tensor:
    """Returns the scale for each largest magnitude, ready to store: uint8 codes, or floats of the scheme's scale dtype.

    An `amax` that is NaN or infinite gives a NaN scale. `tl.max` drops NaN; `quantize` does not.
    """
    described: tl.constexpr = describe_scheme(scheme, scale_rule)
    tl.static_assert(described.n_candidates == 1, "block_scales: a search needs the values; use quantize")
    check_tensor_scale(described, tensor_scale)
    magnitude = bits_of(widen(amax)) & MAGNITUDE
    codes = candidate(magnitude, tensor_scale, described, 0)
    return to_stored(or_nan(codes, magnitude, tensor_scale, described.scale), described.scale)


@triton.jit
def scale_values(scales: tl.tensor, scheme: tl.constexpr, tensor_scale: tl.tensor = None) -> tl.tensor:
    """Returns the float32 that each stored scale multiplies its elements by, the tensor scale included."""
    described: tl.constexpr = describe_scheme(scheme)
    check_tensor_scale(described, tensor_scale)
    return multiplier(from_stored(scales, described.scale), tensor_scale, described.scale)


@triton.jit
def check_tensor_scale(scheme: tl.constexpr, t: tl.tensor) -> None:
    tl.static_assert((t is not None) == scheme.tensor_scaled, "pass tensor_scale if the scheme has one, and only then")


@triton.jit
def to_stored(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype.bits == 32:
        stored = float_of(codes)
    else:
        stored = codes.to(tl.uint8) if dtype.is_narrow else codes.to(tl.uint16).to(dtype.storage, bitcast=True)
    return stored


@triton.jit
def from_stored(scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    tl.static_assert(scales.dtype == dtype.storage, "pass narrow scales as uint8, and others in their own dtype")
    if dtype.bits == 16:
        scales = scales.to(tl.uint16, bitcast=True)
    return bits_of(scales) if dtype.bits == 32 else scales.to(tl.int32)


@triton.jit
def multiplier(codes: tl.tensor, t: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    values = values_of(codes, dtype) if dtype.is_narrow else widen(to_stored(codes, dtype))
    if t is not None:
        values = values * t
    return values


@triton.jit
def candidate(amax: tl.tensor, t: tl.tensor, scheme: tl.constexpr, index: tl.constexpr) -> tl.tensor:
    """Returns one of the scales that the rule tries, given the bits of the largest magnitude. See `ScaleRule`."""
    scale: tl.constexpr = scheme.scale
    tried: tl.constexpr = scheme.candidates[index]
    if scheme.carry is not None:
        field = ((amax + scheme.carry) >> 23) + (tried.step - scheme.element.emax)
        codes = tl.minimum(tl.maximum(field, scheme.lowest_bits >> 23), scheme.highest_bits >> 23)
        if scale.signed:  # else the exponent field is the code
            codes = from_stored(convert(float_of(codes << 23), scale.storage), scale)
    else:
        highest = scheme.highest_bits
        if t is not None or scale.exponent_bits == 8:
            # Only the scale for the largest float32 can need the step down, so it is taken once, not per block.
            top = _rounded(tl.full([], 0x7F7FFFFF, tl.int32), highest, t, scheme, tried.target)
            top -= (multiplier(top, t, scale) * tried.target == float("inf")).to(tl.int32)
            highest = bits_of(multiplier(tl.maximum(top, 1), None, scale))
        codes = _rounded(amax, highest, t, scheme, tried.target)
        if tried.step != 0:
            codes = tl.minimum(tl.maximum(codes + tried.step, 1), scale.max_code)
    return codes


@triton.jit
def _rounded(
    amax: tl.tensor, highest: tl.tensor, t: tl.tensor, scheme: tl.constexpr, target: tl.constexpr
) -> tl.tensor:
    """Returns the code nearest to `amax / (target * t)`, from the rule's lowest up to the bits `highest`."""
    if t is None:
        quotient = divide_by_constant(float_of(amax), target)
    else:
        quotient = divide(float_of(amax), target * t, True, False)
    # As unsigned bits NaN, which an overflowing quotient may be, is larger than any number.
    bits = tl.minimum(bits_of(quotient).to(tl.uint32), tl.cast(highest, tl.uint32)).to(tl.int32)
    quotient = float_of(tl.maximum(bits, scheme.lowest_bits))
    if scheme.scale.is_narrow:
        codes = codes_of(quotient, scheme.scale, nan_matters=False)
    else:
        codes = from_stored(convert(quotient, scheme.scale.storage), scheme.scale)
    return codes


@triton.jit
def or_nan(codes: tl.tensor, amax: tl.tensor, t: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Returns NaN where a block is not finite or the tensor scale is negative, which the host cannot check."""
    return tl.where(amax < (EXPONENT if t is None else tl.where(t < 0, 0, EXPONENT)), codes, dtype.nan_code)
