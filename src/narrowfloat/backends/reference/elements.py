"""Rounds values to codes, decodes codes, and packs them."""

from functools import cache

import numpy as np

from narrowfloat.backends.float_modes import in_default_modes
from narrowfloat.backends.interface import Buffer, Rounding
from narrowfloat.backends.reference.noise import noise
from narrowfloat.formats.dtypes import DType
from narrowfloat.formats.rules import NOISE_BITS


@cache
def values_of(dtype: DType) -> Buffer:
    """Returns the float32 value of each byte. Bits above the code are ignored."""
    return np.array([dtype.value(code % (1 << dtype.bits)) for code in range(256)], np.float32)


@np.errstate(all="ignore")
def codes_of(x: Buffer, dtype: DType, rounding: Rounding, saturate: bool = True) -> Buffer:
    """Returns the code of each value. Every step in float64 is exact, so nothing is rounded twice."""
    x = x.astype(np.float64)
    negative = np.signbit(x)

    # The finite magnitudes in order, and then the one that would follow if the range went on.
    grid = values_of(dtype)[: dtype.max_code + 1].astype(np.float64)
    grid = np.append(grid, dtype.max + 2.0**dtype.emax * dtype.eps)
    magnitude = np.clip(np.nan_to_num(np.abs(x)), grid[0], grid[-1])
    below = np.minimum(np.searchsorted(grid, magnitude, side="right") - 1, dtype.max_code)
    fraction = (magnitude - grid[below]) / (grid[below + 1] - grid[below])
    fraction = np.where((fraction == 0) & (magnitude > grid[below]), 2.0**-1000, fraction)  # it underflowed

    truncated = {"toward_zero": np.True_, "up": negative, "down": ~negative}.get(rounding.mode, np.False_)
    match rounding.mode:
        case "nearest_even" if dtype.has_zero:
            away = (fraction > 0.5) | ((fraction == 0.5) & (below % 2 == 1))
        case "nearest_even" | "nearest_away":  # a bare exponent has no even mantissa to prefer
            away = fraction >= 0.5
        case "nearest_toward_zero":
            away = fraction > 0.5
        case "stochastic":
            bits = noise(x.size, rounding.seed, rounding.stream).reshape(x.shape)
            away = np.floor(fraction * 2**NOISE_BITS) + bits >= 2**NOISE_BITS
        case _:
            away = (fraction > 0) & ~truncated
    code = np.where(np.isinf(x), dtype.max_code + 1, below + away)  # max_code + 1 is infinity, or else NaN

    if saturate or not dtype.has_nan:
        code = np.minimum(code, dtype.max_code)
    if dtype.signed:
        code |= np.where(negative & (dtype.has_negative_zero | (code > 0)), dtype.sign_mask, 0)
    invalid = np.isnan(x) if dtype.signed else np.isnan(x) | (x < 0) | ((x == 0) & (not saturate))
    return np.where(invalid, dtype.nan_code or dtype.max_code, code).astype(np.uint8)


def pack(codes: Buffer, bits: int) -> Buffer:
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(stream.reshape(*codes.shape[:-1], -1), axis=-1, bitorder="little")


def unpack(data: Buffer, bits: int, columns: int) -> Buffer:
    stream = np.unpackbits(data, axis=-1, count=columns * bits, bitorder="little")
    return np.packbits(stream.reshape(*data.shape[:-1], columns, bits), axis=-1, bitorder="little")[..., 0]


@in_default_modes
def encode(x: Buffer, dtype: DType, rounding: Rounding, saturate: bool, packed: bool) -> Buffer:
    codes = codes_of(x, dtype, rounding, saturate)
    return pack(codes, dtype.bits) if packed else codes


@in_default_modes
@np.errstate(all="ignore")
def decode(data: Buffer, dtype: DType, columns: int, packed: bool, out: DType) -> Buffer:
    return values_of(dtype)[unpack(data, dtype.bits, columns) if packed else data].astype(out.numpy)
