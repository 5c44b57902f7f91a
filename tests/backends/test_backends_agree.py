"""Every fast back end against the reference."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support import (
    PRESET_RULES,
    ROUNDINGS,
    SOURCES,
    assert_matches_reference,
    assert_same_bits,
    assert_same_values,
    awkward,
    codes,
    every_16_bit,
    on_reference,
    seeded,
    ties_and_neighbours,
    values,
)

import narrowfloat as nf

BF16 = ml_dtypes.bfloat16
COMPOSED = [
    replace(nf.nvfp4, block=(16, 16)),
    replace(nf.nvfp4, tensor_scaled=False),
    replace(nf.nvfp4, element="e4m3fn", block=(3, 48)),
    replace(nf.nvfp4, scale="float16", block=(1, None)),
    replace(nf.mxfp4, block=(None, None)),
    replace(nf.mxfp4, block=(32, 32)),
    replace(nf.mxfp4, block=(1, 1)),
    replace(nf.mxfp6, block=(None, 2), signed_scales=True),
    replace(nf.mxfp8, element="e3m4", block=(1, 512)),
    replace(nf.fp8_row, element="e4m3fnuz", scale="bfloat16"),
    replace(nf.fp8_group, element="e2m3", scale="float32"),
    replace(nf.fp8_block, element="e5m2fnuz", scale="float16"),
]


def name(value):
    return getattr(value, "__name__", str(value))


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("dtype", nf.DTYPES.values(), ids=str)
def test_ties_and_their_neighbours(fast, dtype, rounding):
    for source, saturate in ((np.float32, True), (np.float32, False), (np.float64, False)):
        x = np.resize(ties_and_neighbours(dtype, source), 4096)
        assert_matches_reference(fast, nf.cast, x, dtype, saturate=saturate, **seeded(rounding))


@pytest.mark.parametrize("source", [np.float16, BF16], ids=name)
@pytest.mark.parametrize("dtype", nf.DTYPES.values(), ids=str)
def test_every_16_bit_input(fast, dtype, source):
    interpreted = fast.name == "gpu" and fast.device == "cpu"  # a sixth of a second for each 4096 values
    for rounding in ROUNDINGS[:1] if interpreted else ROUNDINGS:
        x = every_16_bit(source)
        with on_reference():
            expected = nf.cast(x, dtype, **seeded(rounding))
        assert_same_bits(nf.cast(fast.put(x), dtype, **seeded(rounding)), expected)


@pytest.mark.parametrize("dtype", nf.DTYPES.values(), ids=str)
@np.errstate(all="ignore")
def test_every_code_decodes_as_in_ml_dtypes(backend, dtype):
    every = np.arange(1 << dtype.bits, dtype=np.uint8)
    for out, packed in zip(SOURCES, (True, False, True, True), strict=True):
        array = nf.Array.from_codes(backend.put(every), dtype, packed=packed)
        assert_same_values(nf.dequantize(array, out), every.view(dtype.numpy).astype(np.float32).astype(out))


@pytest.mark.parametrize("columns", [1, 3, 6, 12, 37])
@pytest.mark.parametrize("dtype", [nf.float4_e2m1fn, nf.float6_e2m3fn, nf.float8_e4m3fn], ids=str)
def test_rows_that_do_not_fill_words(backend, dtype, columns):
    original = np.random.default_rng(columns).integers(0, min(1 << dtype.bits, 127), (3, columns), np.uint8)
    stream = sum(int(code) << dtype.bits * i for i, code in enumerate(original.ravel()))
    array = nf.Array.from_codes(backend.put(original), dtype)
    assert array.tobytes() == stream.to_bytes(dtype.row_bytes(original.size), "little")
    assert array.nbytes == 3 * dtype.row_bytes(columns)
    np.testing.assert_array_equal(codes(array), original)
    assert_same_bits(nf.cast(nf.dequantize(array), dtype), array.to("cpu"))


@pytest.mark.parametrize("source", [np.float32, BF16], ids=name)
@pytest.mark.parametrize(("scheme", "rule"), PRESET_RULES)
def test_every_rule(fast, scheme, rule, source):
    x = awkward((32, 256), source, finite="fp8_" in scheme[:4] and scheme != "fp8_group")
    assert_matches_reference(fast, nf.quantize, x, scheme, scale_rule=rule)


@pytest.mark.parametrize("source", [np.float64, np.float16], ids=name)
@pytest.mark.parametrize("scheme", nf.SCHEMES)
def test_ragged_stacks(fast, scheme, source):
    x = awkward((2, 35, 131), source, finite=True)
    assert_matches_reference(fast, nf.quantize, x, scheme, axis=-1 if source == np.float16 else -2)


@pytest.mark.parametrize("scheme", ["mxfp6", "nvfp4", "fp8_block", replace(nf.nvfp4, block=(2, 3))], ids=str)
def test_far_axes(fast, scheme):
    assert_matches_reference(
        fast, nf.quantize, awkward((40, 3, 5), finite=True), scheme, axis=0, **seeded("stochastic")
    )


@pytest.mark.parametrize("rounding", ROUNDINGS[1:])
@pytest.mark.parametrize("scheme", ["mxfp4", "mxfp6", "nvfp4", "fp8_group"])
def test_every_rounding(fast, scheme, rounding):
    assert_matches_reference(fast, nf.quantize, awkward((16, 256)), scheme, **seeded(rounding))


@pytest.mark.parametrize("scheme", COMPOSED, ids=str)
def test_composed_schemes(fast, scheme):
    x = np.random.default_rng(0).standard_t(3, (2, 33, 140)).astype(BF16)
    for axis, rule in ((-1, scheme.rules[0]), (-2, scheme.rules[0]), (-1, scheme.rules[-1])):
        assert_matches_reference(fast, nf.quantize, x, scheme, axis=axis, scale_rule=rule)


@pytest.mark.parametrize("scheme", ["mxfp4", "mxfp8", "nvfp4", "fp8_group", "amxfp4"])
def test_given_scales_may_be_anything(fast, scheme):
    scheme, x = nf.scheme(scheme), awkward((64, 256))
    shape, rng = scheme.scales_shape(x.shape), np.random.default_rng(0)
    if scheme.scale.is_narrow:
        scales = nf.Array.from_codes(np.resize(np.arange(256, dtype=np.uint8), shape), scheme.scale)
    else:
        scales = rng.integers(0, 1 << 32, shape, np.uint32).view(np.float32)
        scales[:4] = [[0, -0.0], [np.inf, -np.inf], [1e-45, 1e-40], [3e38, -1]]
    t = 0.37 if scheme.tensor_scaled else None
    assert_matches_reference(fast, nf.quantize, x, scheme, scales=scales, tensor_scale=t)


@pytest.mark.parametrize("t", [1.0, 2.0**-149, 2.0**-120, 3e-3, 2.0**120, 3e38])
def test_given_tensor_scales(fast, t):
    x = awkward((64, 64))
    x[5] = np.finfo(np.float32).max
    assert_matches_reference(fast, nf.quantize, x, "nvfp4", tensor_scale=t)


def test_a_scale_for_each_expert(fast):
    x, per_expert = awkward((3, 5, 32), finite=True), np.float32([0.5, 0.01, 3])
    assert_matches_reference(fast, nf.quantize, x, "nvfp4", tensor_scale=per_expert)
    assert_matches_reference(fast, nf.quantize, x, "fp8_tensor", scales=per_expert.reshape(3, 1, 1))


@pytest.mark.parametrize(("scheme", "rule"), PRESET_RULES)
def test_finite_input_decodes_finite(backend, scheme, rule):
    x = np.zeros((32, 256), np.float32)
    x[:, 0] = np.finfo(np.float32).max * np.linspace(1, 0.5, 32, dtype=np.float32)
    x[:, 128] = np.finfo(np.float32).smallest_subnormal
    y = values(nf.quantize(backend.put(x), scheme, scale_rule=rule))
    assert np.isfinite(y).all() and (y[x == 0] == 0).all()
    assert scheme == "amxfp4" or (y[:, 0] > 0.7 * x[:, 0]).all()  # its e5m2 scales end at 57344


@pytest.mark.parametrize("scheme", ["mxfp8", "nvfp4", "fp8_row"])
def test_hadamard(fast, scheme):
    for axis, shape in ((-1, (8, 64)), (-2, (2, 37, 20))):
        x = np.random.default_rng(0).standard_t(2, shape).astype(BF16)
        assert_matches_reference(fast, nf.quantize, x, scheme, axis=axis, transform=nf.Hadamard(5))


def test_quotients_next_to_ties(fast):
    """A kernel may avoid the division, but not change its result."""
    rng = np.random.default_rng(0)
    scales = (rng.uniform(1, 2, (64, 1)) * 2.0 ** rng.integers(-126, 118, (64, 1))).astype(np.float32)
    scales[:4, 0] = [1, 1.75, np.nextafter(np.float32(2), np.float32(0)), np.nextafter(np.float32(1), np.float32(2))]
    for element in (nf.float8_e4m3fn, nf.float4_e2m1fn):
        ties = ties_and_neighbours(element, np.float32)
        x = rng.choice(ties[np.abs(ties) <= element.max], (64, 256)) * scales
        assert_matches_reference(fast, nf.quantize, x, replace(nf.fp8_row, element=element), scales=scales)
