"""Inputs and comparisons that the tests share."""

import os
from dataclasses import dataclass
from unittest import mock

import ml_dtypes
import numpy as np

import narrowfloat as nf
from narrowfloat.arrays import frameworks
from narrowfloat.formats.rules import ROUNDINGS  # noqa: F401

SOURCES = (np.float64, np.float32, np.float16, ml_dtypes.bfloat16)
PRESET_RULES = [(scheme.name, rule) for scheme in nf.SCHEMES.values() for rule in scheme.rules]


@dataclass(frozen=True)
class Backend:
    name: str
    device: str

    def put(self, x, dtype=None):
        """Values on this back end's device. Lists become float32."""
        x = np.asarray(x, dtype or getattr(x, "dtype", np.float32))
        return x if self.device == "cpu" else frameworks.as_torch(x).to(self.device)


def on_reference():
    return mock.patch.dict(os.environ, NARROWFLOAT_BACKEND="reference")


def host(x):
    return frameworks.as_numpy(frameworks.to_buffer("test", x)[0])


def codes(array):
    return host(array.codes())


def values(x, dtype="float32"):
    return host(nf.dequantize(x, dtype))


def seeded(rounding):
    return {"rounding": rounding, "seed": 0xFEEDFACE12345678 if rounding == "stochastic" else None}


def every_16_bit(dtype):
    return np.arange(1 << 16, dtype=np.uint16).view(dtype)


def ties_and_neighbours(dtype, source):
    """Each value of `dtype` and each midpoint, the one past the maximum too, with the `source` on either side."""
    grid = np.arange(256, dtype=np.uint8).view(dtype.numpy).astype(np.float64)
    grid = np.unique(np.abs(grid[np.isfinite(grid)]))
    grid = np.append(grid, grid[-1] + 2.0 ** np.floor(np.log2(grid[-1]) - dtype.mantissa_bits))
    info = np.finfo(source)
    extremes = [0, info.smallest_subnormal, info.smallest_normal, info.max, np.inf, np.nan, grid[0] / 2, grid[0] / 4]
    with np.errstate(over="ignore"):
        points = np.concatenate([grid, (grid[1:] + grid[:-1]) / 2, extremes]).astype(source)
        points = np.concatenate([points, np.nextafter(points, source(np.inf)), np.nextafter(points, source(0))])
    return np.concatenate([points, -points])


def awkward(shape, source=np.float32, seed=0, finite=False):
    """Rows of very different sizes, with outliers, ties, zeros of both signs, subnormals and non-finite values."""
    rng = np.random.default_rng(seed)
    x = rng.standard_t(3, shape)
    rows = x.reshape(-1, shape[-1]) if x.ndim and x.size else x.reshape(1, -1)
    span = 12 if source == np.float16 else 140
    rows[1::3] = np.round(rows[1::3] * 8) / 8
    rows[2::5] *= 2.0 ** rng.integers(-span, span - 14 + 12 * (span == 12), (len(rows[2::5]), 1))
    rows[3::11, :40] = 0
    rows[rng.random(rows.shape) < 0.02] = -0.0
    if not finite:
        for special in (np.nan, np.inf, -np.inf):
            rows[rng.random(rows.shape) < 0.0005] = special
    largest = float(ml_dtypes.finfo(np.float32 if source == np.float64 else source).max)
    return np.where(np.isfinite(x), np.clip(x, -largest, largest), x).astype(source)


def assert_same_values(actual, expected):
    """Bit for bit, except that any NaN equals any other."""
    actual, expected = host(actual), host(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    with np.errstate(invalid="ignore"):
        bits = f"u{actual.itemsize}"
        wrong = (actual.view(bits) != expected.view(bits)) & ~(np.isnan(actual) & np.isnan(expected))
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} differ, first at {np.argwhere(wrong)[:3].tolist()}: "
        f"{actual[wrong][:3]} instead of {expected[wrong][:3]}"
    )


def assert_same_bits(actual, expected):
    """Two results hold the same bytes, but for the bits of a NaN and the elements under a NaN scale."""
    actual, expected = actual.to("cpu"), expected.to("cpu")
    with on_reference():
        if isinstance(expected, nf.Array):
            assert (actual.shape, actual.dtype, actual.packed) == (expected.shape, expected.dtype, expected.packed)
            assert_same_values(values(actual), values(expected))
            if not np.isnan(values(expected)).any():
                assert actual.tobytes() == expected.tobytes()
                assert actual.transposed != expected.transposed or np.array_equal(actual.data, expected.data)
            return
        for name in ("scheme", "shape", "axis", "layout", "transform"):
            assert getattr(actual, name) == getattr(expected, name)
        same = assert_same_bits if isinstance(expected.scales, nf.Array) else assert_same_values
        same(actual.scales, expected.scales)
        if expected.tensor_scale is not None:
            assert_same_values(actual.tensor_scale, expected.tensor_scale)
        assert_same_values(values(actual), decoded := values(expected))
        if not np.isnan(decoded).any():
            assert_same_bits(actual.elements, expected.elements)


def assert_matches_reference(fast, function, x, *arguments, **options):
    """Runs `function` on both back ends, then decodes the reference's result on both."""
    with on_reference():
        expected = function(x, *arguments, **options)
    actual = function(fast.put(x), *arguments, **options)
    for got, wanted in zip(*(r if isinstance(r, tuple) else (r,) for r in (actual, expected)), strict=True):
        assert_same_bits(got, wanted)
        with on_reference():
            decoded = nf.dequantize(wanted, x.dtype)
        assert_same_values(nf.dequantize(wanted.to(fast.device), x.dtype), decoded)
