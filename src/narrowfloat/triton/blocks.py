"""Quantizes a tile that is already in registers.

Internally, a tile [P, Q] is viewed as blocks [P / across, across, Q / along, along]. Scales and maxima are tuples of
[P / across, Q / along] tensors: one, or with signed scales two.
"""

import triton
import triton.language as tl

from narrowfloat.triton.compile_time import (
    NEAREST_EVEN,
    architecture,
    describe_scheme,
    is_nvidia_at_least,
    rounding_mode,
)
from narrowfloat.triton.division import divide
from narrowfloat.triton.elements import codes_of, values_of
from narrowfloat.triton.scales import candidate, check_tensor_scale, from_stored, multiplier, or_nan, to_stored
from narrowfloat.triton.tensors import EXPONENT, MAGNITUDE, bits_of, deinterleave, float_of, interleave, widen


@triton.jit
def quantize(
    x: tl.tensor,
    scheme: tl.constexpr,
    scale_rule: tl.constexpr = None,
    tensor_scale: tl.tensor = None,
    rounding: tl.constexpr = NEAREST_EVEN,
    noise: tl.tensor = None,
) -> tl.tuple:
    """Returns the uint8 codes and the scales of a 2-D tile, blocked along its last axis, as `nf.quantize` would.

    The tile must hold whole blocks, with zeros beyond the tensor's edge. A block of a whole axis spans the tile.
    """
    described: tl.constexpr = describe_scheme(scheme, scale_rule)
    check_tensor_scale(described, tensor_scale)
    blocks = _as_whole_blocks(widen(x), described)
    scales = choose_scales(blocks, block_maxima(blocks, described), None, tensor_scale, described)
    mode: tl.constexpr = rounding_mode(rounding, noise is not None)
    values = quotients(blocks, scales, tensor_scale, described, mode, False, True).reshape(x.shape)
    codes = codes_of(values, described.element, mode, True, noise, False)
    return codes.to(tl.uint8), to_stored(interleave(scales), described.scale)


@triton.jit
def dequantize(codes: tl.tensor, scales: tl.tensor, scheme: tl.constexpr, tensor_scale: tl.tensor = None) -> tl.tensor:
    """Returns the float32 values of a 2-D tile of codes, with scales shaped as `quantize` returns them."""
    described: tl.constexpr = describe_scheme(scheme)
    check_tensor_scale(described, tensor_scale)
    blocks = _as_whole_blocks(values_of(codes.to(tl.int32), described.element), described)
    by_sign = deinterleave(from_stored(scales, described.scale), described.n_scales)
    return (blocks * multipliers(blocks, by_sign, tensor_scale, described)).reshape(codes.shape)


@triton.jit
def _as_whole_blocks(x: tl.tensor, scheme: tl.constexpr) -> tl.tensor:
    tl.static_assert(len(x.shape) == 2, "pass a 2-D tile; for one row, x[None, :]")
    across: tl.constexpr = x.shape[0] if scheme.across is None else scheme.across
    along: tl.constexpr = x.shape[1] if scheme.along is None else scheme.along
    tl.static_assert(x.shape[0] % across == 0 and x.shape[1] % along == 0, "the tile must hold whole blocks")
    return as_blocks(x, across, along)


@triton.jit
def as_blocks(x: tl.tensor, across: tl.constexpr, along: tl.constexpr) -> tl.tensor:
    return x.reshape(x.shape[0] // across, across, x.shape[1] // along, along)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def block_maxima(blocks: tl.tensor, scheme: tl.constexpr) -> tl.tuple:
    """Returns the bits of each block's largest magnitude: at least those of infinity if the block is not finite."""
    if scheme.n_scales == 1 and is_nvidia_at_least(architecture(), 80):
        maxima = (bits_of(tl.reduce(tl.reduce(tl.abs(blocks), 3, _larger), 1, _larger)),)
    else:
        magnitudes = bits_of(blocks) & MAGNITUDE
        maxima = ()
        for negative in tl.static_range(scheme.n_scales):
            counted = magnitudes
            if scheme.n_scales == 2:
                counted = tl.where(((bits_of(blocks) < 0) == negative) | (magnitudes >= EXPONENT), magnitudes, 0)
            maxima = maxima + (tl.max(tl.max(counted, 3), 1),)
    return maxima


@triton.jit
def choose_scales(
    blocks: tl.tensor, maxima: tl.tuple, errors: tl.tuple, t: tl.tensor, scheme: tl.constexpr
) -> tl.tuple:
    """Returns each block's scale. If `blocks` are only parts of blocks, `errors` holds each candidate's total."""
    scales = ()
    for side in tl.static_range(scheme.n_scales):
        best = candidate(maxima[side], t, scheme, 0)
        if scheme.n_candidates > 1:
            least = squared_error(blocks, best, t, scheme) if errors is None else errors[0]
            for index in tl.static_range(1, scheme.n_candidates):
                codes = candidate(maxima[side], t, scheme, index)
                error = squared_error(blocks, codes, t, scheme) if errors is None else errors[index]
                best = tl.where(error < least, codes, best)
                least = tl.where(error < least, error, least)
        scales = scales + (or_nan(best, maxima[side], t, scheme.scale),)
    return scales


@triton.jit
def squared_error(blocks: tl.tensor, codes: tl.tensor, t: tl.tensor, scheme: tl.constexpr) -> tl.tensor:
    """Returns each block's error in float64, where neither overflow nor the order of the sum changes a choice."""
    elements = codes_of(quotients(blocks, (codes,), t, scheme, "nearest_even", False, True), scheme.element)
    # This is a separate step, so that FMA fusion in the caller's kernel cannot skip the multiply's rounding.
    decoded = tl.abs(values_of(elements, scheme.element) * multipliers(blocks, (codes,), t, scheme))
    difference = (tl.abs(blocks) - decoded).to(tl.float64)
    error = tl.sum(tl.sum(difference * difference, 3), 1)
    return tl.where(error == error, error, float("inf"))


@triton.jit
def multipliers(blocks: tl.tensor, scales: tl.tuple, t: tl.tensor, scheme: tl.constexpr) -> tl.tensor:
    """Returns scale times tensor scale, shaped to multiply `blocks`. Their signs choose between signed scales."""
    values = multiplier(scales[0], t, scheme.scale)[:, None, :, None]
    if scheme.n_scales == 2:
        values = tl.where(bits_of(blocks) < 0, multiplier(scales[1], t, scheme.scale)[:, None, :, None], values)
    return values


@triton.jit
def inverse_powers(codes: tl.tensor) -> tl.tensor:
    """Returns the reciprocals of computed e8m0 scales, which are never large enough to need a subnormal."""
    return float_of((254 - codes) << 23)[:, None, :, None]


@triton.jit
def quotients(
    blocks: tl.tensor,
    scales: tl.tuple,
    t: tl.tensor,
    scheme: tl.constexpr,
    rounding: tl.constexpr,
    given: tl.constexpr,
    overflow_matters: tl.constexpr,
) -> tl.tensor:
    """Returns values that round to the same elements as `blocks / (scale * t)`.

    Args:
        given: whether the caller supplied the scales, which may then have any value.
        overflow_matters: False if NaN will do for a quotient beyond float32.
    """
    if not scheme.scale.signed and scheme.n_scales == 1:
        inverse = values_of(254 - scales[0], scheme.scale)[:, None, :, None] if given else inverse_powers(scales[0])
        result = blocks * inverse
    else:
        divisor = multipliers(blocks, scales, t, scheme)
        if rounding == "up" or rounding == "down":  # these also tell a tiny quotient from zero
            result = tl.div_rn(blocks, tl.where(divisor == 0, float("inf"), divisor))
        else:
            limited: tl.constexpr = given or scheme.scale.exponent_bits < 8
            result = divide(blocks, divisor, given, limited and overflow_matters)
    return result
