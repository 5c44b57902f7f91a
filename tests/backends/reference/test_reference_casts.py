"""The reference's casts against ml_dtypes, gfloat and exact fractions."""

import math
from fractions import Fraction

import gfloat
import ml_dtypes
import numpy as np
import pytest
from gfloat import Domain, FormatInfo, RoundMode
from support import ROUNDINGS, assert_same_values, codes, every_16_bit, ties_and_neighbours, values

import narrowfloat as nf
from narrowfloat.backends.reference.noise import noise, philox

pytestmark = pytest.mark.usefixtures("reference")
SIGNED = [dtype for dtype in nf.DTYPES.values() if dtype.signed]
GFLOAT_MODES = {
    "nearest_even": RoundMode.TiesToEven,
    "nearest_away": RoundMode.TiesToAway,
    "toward_zero": RoundMode.TowardZero,
    "up": RoundMode.TowardPositive,
    "down": RoundMode.TowardNegative,
}


def inputs(dtype):
    yield from (every_16_bit(np.float16), every_16_bit(ml_dtypes.bfloat16))
    yield from (ties_and_neighbours(dtype, np.float32), ties_and_neighbours(dtype, np.float64))


@pytest.mark.parametrize("dtype", nf.DTYPES.values(), ids=str)
@np.errstate(all="ignore")
def test_without_saturation_it_equals_ml_dtypes(dtype):
    for x in inputs(dtype):
        if not dtype.has_nan:
            x = x[~np.isnan(x)]  # NaN is our maximum, as in PTX, and its -0
        theirs = (x.astype(np.float32) if x.itemsize == 2 else x).astype(dtype.numpy)
        assert_same_values(values(nf.cast(x, dtype, saturate=False)), theirs.astype(np.float32))


def gfloat_format(dtype):
    name = dtype.name
    ieee = name in ("float8_e3m4", "float8_e4m3", "float8_e5m2")
    return FormatInfo(
        name,
        k=dtype.bits,
        precision=dtype.mantissa_bits + 1,
        bias=1 - int(ml_dtypes.finfo(dtype.numpy).minexp),
        is_signed=True,
        domain=Domain.Extended if ieee else Domain.Finite,
        has_nz="fnuz" not in name,
        num_high_nans=2**dtype.mantissa_bits - 1 if ieee else int(name == "float8_e4m3fn"),
        has_subnormals=True,
        is_twos_complement=False,
    )


@pytest.mark.parametrize("saturate", [True, False])
@pytest.mark.parametrize("rounding", GFLOAT_MODES)
@pytest.mark.parametrize("dtype", SIGNED, ids=str)
@np.errstate(all="ignore")
def test_rounding_modes_equal_gfloat(dtype, rounding, saturate):
    for x in inputs(dtype):
        x = x[np.isfinite(x)]
        sat = saturate or not dtype.has_nan
        theirs = gfloat.round_ndarray(gfloat_format(dtype), x.astype(np.float64), GFLOAT_MODES[rounding], sat)
        np.testing.assert_array_equal(values(nf.cast(x, dtype, rounding=rounding, saturate=saturate)), theirs)


def exactly_rounded(x, grid, rounding, bits):
    """One positive or negative number, saturating, by the definition of each mode."""
    size = min(max(abs(Fraction(x)), grid[0]), grid[-1])
    low, high = max(v for v in grid if v <= size), min(v for v in grid if v >= size)
    share = (size - low) / (high - low) if high > low else 0
    even_is_high = grid.index(low) % 2 == 1 or grid[0] > 0
    outward = {
        "nearest_even": share > 0.5 or (share == 0.5 and even_is_high),
        "nearest_away": share >= 0.5,
        "nearest_toward_zero": share > 0.5,
        "toward_zero": False,
        "up": x > 0,
        "down": x < 0,
        "stochastic": math.floor(share * 65536) + int(bits) >= 65536,
    }[rounding]
    return math.copysign(high if outward else low, x)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("dtype", [nf.float8_e4m3fnuz, nf.float8_e8m0fnu, nf.float6_e3m2fn, nf.float4_e2m1fn], ids=str)
def test_rounding_modes_equal_exact_fractions(dtype, rounding):
    every = np.arange(1 << dtype.bits, dtype=np.uint8).view(dtype.numpy).astype(np.float64)
    grid = sorted({Fraction(v) for v in every if v >= 0})
    x = ties_and_neighbours(dtype, np.float64)[:: 1 if dtype.bits < 8 else 5]
    x = x[np.isfinite(x) & (dtype.signed | (x > 0))]
    expected = [exactly_rounded(float(v), grid, rounding, bits) for v, bits in zip(x, noise(len(x), 7, 0), strict=True)]
    cast = nf.cast(x, dtype, rounding=rounding, seed=7 if rounding == "stochastic" else None)
    np.testing.assert_array_equal(values(cast, "float64"), expected)


@pytest.mark.parametrize("dtype", nf.DTYPES.values(), ids=str)
def test_infinity_and_nan(dtype):
    x = np.array([np.inf, np.nan, -np.nan])
    nan = np.nan if dtype.has_nan else dtype.max
    overflow = np.inf if dtype.has_infinity else nan
    np.testing.assert_array_equal(values(nf.cast(x, dtype)), np.float32([dtype.max, nan, nan]))
    np.testing.assert_array_equal(
        values(nf.cast(x, dtype, rounding="toward_zero", saturate=False)), [overflow, nan, nan]
    )


def test_e8m0_has_no_sign_and_no_zero():
    x = np.array([-1, -0.0, 0, 2.0**-140])
    assert codes(nf.cast(x, "e8m0")).tolist() == [255, 0, 0, 0]
    assert codes(nf.cast(x, "e8m0", saturate=False)).tolist() == [255, 255, 255, 0]


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ([0] * 4, 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, 2**64 - 1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox_gives_its_published_answers(counter, key, expected):
    assert [int(word[0]) for word in philox([np.uint64([word]) for word in counter], key)] == expected
