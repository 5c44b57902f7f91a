"""Inputs that other libraries have got wrong, with the right results written out, on every back end."""

import numpy as np
import pytest
from support import assert_same_bits, codes, host, values

import narrowfloat as nf

E4M3, INF, NAN = "float8_e4m3fn", np.inf, np.nan


def hexadecimal(array):
    return codes(array).tobytes().hex(" ").upper()


@pytest.mark.parametrize(
    ("x", "dtype", "options", "expected"),
    [
        (np.float64([1.0625 + 2**-40, -(432 - 2**-44)]), E4M3, {}, "39 FD"),
        ([1.0625 + 2**-23], E4M3, {}, "39"),
        ([464, 465, -1000, INF], E4M3, {}, "7E 7E FE 7E"),
        ([464, 465, -1000, INF], E4M3, {"saturate": False}, "7E 7F FF 7F"),
        ([61439, 61440], "e5m2", {}, "7B 7B"),
        ([61439, 61440], "e5m2", {"saturate": False}, "7B 7C"),
        ([126.24, 1.97, 1.0625, 1], E4M3, {}, "70 40 38 38"),
        ([2**-10, 2**-10 * (1 + 2**-23), 3 * 2**-10, 7.5 * 2**-9], E4M3, {}, "00 01 02 08"),
        ([-0.0, -0.1], "e2m1", {}, "08 08"),
        ([-1e-7], "e4m3fnuz", {}, "00"),
        ([1.125, 1.25, 5], "e8m0", {"rounding": "up"}, "80 80 82"),
        ([1.25 * 2**-127, 2**-130, 0], "e8m0", {}, "00 00 00"),
    ],
)
def test_casts(backend, x, dtype, options, expected):
    assert hexadecimal(nf.cast(backend.put(x), dtype, **options)) == expected


@pytest.mark.parametrize(
    ("x", "scheme", "options", "scale", "expected"),
    [
        ([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], "mxfp4", {}, 127, "07 00 02 02 04 04 06 06"),
        ([8 - 2**-21, 1], "mxfp4", {"scale_rule": "floor"}, 127, "07 02"),
        ([458752.0625, 1024], "mxfp8", {}, 138, "76 30"),
        ([957, 1], "mxfp8", {"scale_rule": "floor"}, 128, "7E 30"),
        ([957, 1], "mxfp8", {}, 129, "77 28"),
        ([11.25, 2.34375, 4.6875, 9.375], "nvfp4", {"tensor_scale": 1.0}, 0x3F, "07 02 04 06"),
    ],
)
def test_blocks(backend, x, scheme, options, scale, expected):
    q = nf.quantize(backend.put(x), scheme, **options)
    assert (codes(q.scales).tolist(), hexadecimal(q.elements)) == ([scale], expected)


def test_out_of_e8m0(backend):
    scales = nf.Array.from_codes([0, 134, 255], "e8m0").to(backend.device)
    np.testing.assert_array_equal(values(scales), [2.0**-127, 128, NAN])
    q = nf.Quantized(nf.cast(backend.put([448]), E4M3), scales[:1], "mxfp8")
    assert values(q).tolist() == [1.75 * 2.0**-119]


@pytest.mark.parametrize("scheme", nf.SCHEMES)
def test_zeros_decode_to_zeros_under_finite_scales(backend, scheme):
    q = nf.quantize(backend.put(np.zeros((2, 32), np.float32)), scheme)
    assert np.isfinite(values(q.scales) if isinstance(q.scales, nf.Array) else host(q.scales)).all()
    assert not values(q).any()


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "fp8_row", "amxfp4"])
def test_nan_and_infinity_are_not_hidden_and_do_not_spread(backend, scheme):
    y = values(nf.quantize(backend.put([[NAN, 1, 2], [INF, 1, 2], [-INF, 1, 2], [6, 3, 1.5]]), scheme))
    assert np.isnan(y[:3]).all()
    np.testing.assert_allclose(y[3], [6, 3, 1.5], rtol=1e-6)


def test_small_nvfp4_blocks_keep_a_subnormal_scale(backend):
    x = np.float32([2688] * 16 + [0.01171875] * 16)
    q = nf.quantize(backend.put(x), "nvfp4")
    assert (float(q.tensor_scale), hexadecimal(q.scales)) == (1, "7E 01")
    np.testing.assert_array_equal(values(q), x)


def test_the_block_size_is_not_guessed_from_the_scales(backend):
    elements = nf.Array.from_codes(backend.put(np.full((130, 128), 0x38, np.uint8)), E4M3)
    y = values(nf.Quantized(elements, backend.put([[1], [4]]), "fp8_block"))
    assert (y[:128] == 1).all() and (y[128:] == 4).all()


def test_ragged_strided_and_empty(backend):
    x = backend.put(np.random.default_rng(0).standard_normal((33, 2)))
    q = nf.quantize(x.T, "mxfp4")
    assert q.scales.shape == (2, 2)
    assert_same_bits(q, nf.quantize(backend.put(host(x).T.copy()), "mxfp4"))
    for scheme in nf.SCHEMES:
        for shape in ((0, 32), (3, 0), (0,)):
            assert values(nf.quantize(backend.put(np.zeros(shape, np.float32)), scheme)).shape == shape


def test_nibble_order_and_odd_length(backend):
    assert nf.cast(backend.put([0, 0.5, 1, 1.5, 2, 3, 4, 6]), "e2m1").tobytes().hex(" ") == "10 32 54 76"
    assert nf.cast(backend.put([0.5, 1, 6]), "e2m1").tobytes().hex(" ") == "21 07"
    assert nf.Array.from_codes(backend.put(np.uint8([1, 2, 3, 63, 5])), "e2m3").tobytes().hex(" ") == "81 30 fc 05"


def test_small_updates_do_not_vanish(backend):
    x = backend.put(np.full(16384, 1 + 1 / 32, np.float32))
    first, second = (codes(nf.cast(x, E4M3, rounding="stochastic", seed=seed)) for seed in (1, 2))
    assert set(first) == {0x38, 0x39}
    assert abs((first == 0x39).mean() - 1 / 4) < 0.015
    assert abs(((first == 0x39) & (second == 0x39)).mean() - 1 / 16) < 0.01
