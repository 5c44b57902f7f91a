"""The reference's block schemes against torchao, gguf, and the definitions written out one block at a time."""

from dataclasses import replace
from fractions import Fraction

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from support import PRESET_RULES, assert_same_bits, awkward, codes, values
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

import narrowfloat as nf

pytestmark = pytest.mark.usefixtures("reference")
F32 = np.float32
TORCHAO_ELEMENTS = {
    "mxfp8": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp4": torch.float4_e2m1fn_x2,
}


def weights(shape=(128, 512), dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    sizes = 2.0 ** torch.randint(-20, 20, (shape[0], 1), generator=generator)
    return (torch.randn(shape, generator=generator) * sizes).to(dtype)


def torchao_mx(x, scheme, rule):
    scales, elements = to_mx(x, TORCHAO_ELEMENTS[scheme], 32, ScaleCalculationMode[rule.upper()])
    return scales.view(torch.uint8).numpy(), elements.view(torch.uint8).numpy()


@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rule", ["floor", "ceil", "even", "rceil"])
@pytest.mark.parametrize("scheme", TORCHAO_ELEMENTS)
def test_mx_bytes_equal_torchao(scheme, rule, source):
    x = weights(dtype=source)
    scales, elements = torchao_mx(x, scheme, rule)
    q = nf.quantize(x, scheme, scale_rule=rule)
    assert q.scales.tobytes() == scales.tobytes()
    assert (q.elements.unpack() if "fp6" in scheme else q.elements).tobytes() == elements.tobytes()


def test_where_we_differ_from_torchao_on_purpose():
    def block(*first):
        return torch.tensor([[*first] + [0.0] * (32 - len(first))])

    above = block(float(np.nextafter(F32(6 * 2**20), F32(np.inf))))
    assert torchao_mx(above, "mxfp4", "rceil")[0].item() == 147  # its logarithm rounds down, so the maximum clips
    assert codes(nf.quantize(above, "mxfp4", scale_rule="rceil").scales).item() == 148

    tiny = block(2.0**-126)
    assert torchao_mx(tiny, "mxfp4", "floor")[1][0, 0] == 2  # 1 under the scale 2^-127: half the value
    assert values(nf.quantize(tiny, "mxfp4", scale_rule="floor"))[0, 0] == 2.0**-126

    infinite = block(np.inf, 1.0)
    assert torchao_mx(infinite, "mxfp4", "floor")[0].item() != 255
    assert codes(nf.quantize(infinite, "mxfp4", scale_rule="floor").scales).item() == 255


@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16], ids=str)
def test_nvfp4_differs_from_torchao_only_at_ties(source):
    x = torch.randn(256, 1024, generator=torch.Generator().manual_seed(0)).to(source)
    t = per_tensor_amax_to_scale(x.abs().max().float())
    scales, elements = nvfp4_quantize(x, 16, t)
    theirs = nf.Quantized(nf.Array.from_bytes(elements, "e2m1", x.shape), scales, "nvfp4", tensor_scale=t)
    ours = nf.quantize(x, "nvfp4")
    assert ours.tensor_scale == t
    same_scale = codes(ours.scales) == codes(theirs.scales)
    differs = codes(ours.elements) != codes(theirs.elements)
    assert same_scale.mean() > 0.99 and differs.mean() < 0.01
    differs &= same_scale.repeat(16, 1)
    midpoints = (values(ours) + values(theirs))[differs] / 2
    np.testing.assert_allclose(x.float().numpy()[differs], midpoints, rtol=1e-6)


def test_mxfp4_floor_equals_gguf_away_from_ties():
    x = weights().numpy()
    kind = gguf.GGMLQuantizationType.MXFP4
    theirs = gguf.dequantize(gguf.quantize(x, kind), kind)
    np.testing.assert_array_equal(values(nf.quantize(x, "mxfp4", scale_rule="floor")), theirs)


def rounded(x, dtype):
    largest = F32(ml_dtypes.finfo(dtype.numpy).max)
    return np.clip(F32(x), -largest, largest).astype(dtype.numpy).astype(F32)


def least_error(block, multipliers, element):
    decoded = [rounded(block / each, element) * each for each in multipliers]
    errors = [
        sum((Fraction(float(a)) - Fraction(float(b))) ** 2 for a, b in zip(block, y, strict=True)) for y in decoded
    ]
    return decoded[errors.index(min(errors))]


@pytest.mark.parametrize("rule", nf.nvfp4.rules)
def test_nvfp4_follows_its_definition(rule):
    x = np.random.default_rng(1).standard_t(2, (150, 16)).astype(F32)
    x[:10] *= F32(1e-5)
    t = np.abs(x).max() / F32(1536 if rule == "four_over_six" else 2688)
    grid = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(F32)
    expected = []
    for block in x:
        six, four = (max(rounded(np.abs(block).max() / (F32(n) * t), nf.float8_e4m3fn), grid[1]) for n in (6, 4))
        nearby = [grid[min(max(list(grid).index(six) + step, 1), 126)] for step in (0, -2, -1, 1, 2, 3, 4, 5, 6)]
        tried = {"amax": [six], "four_over_six": [six, four], "search": nearby}[rule]
        expected.append(least_error(block, [s * t for s in tried], nf.float4_e2m1fn))
    q = nf.quantize(x, "nvfp4", scale_rule=rule)
    assert q.tensor_scale == t == nf.tensor_scale([x[:70], x[70:]], "nvfp4", scale_rule=rule)
    np.testing.assert_array_equal(values(q), expected)


def test_mx_search_follows_its_definition():
    x = np.random.default_rng(2).standard_normal((100, 32)).astype(F32)
    floors = [F32(2) ** (np.frexp(np.abs(block).max())[1] - 3) for block in x]
    expected = [least_error(block, [s, 2 * s], nf.float4_e2m1fn) for block, s in zip(x, floors, strict=True)]
    np.testing.assert_array_equal(values(nf.quantize(x, "mxfp4", scale_rule="search")), expected)


@pytest.mark.parametrize("scale", [nf.float32, nf.bfloat16, nf.float16], ids=str)
@pytest.mark.parametrize("name", ["fp8_tensor", "fp8_row", "fp8_group", "fp8_block"])
def test_fp8_follows_its_definition(name, scale):
    x = np.random.default_rng(3).standard_normal((130, 260)).astype(F32)
    height, width = (side or 999 for side in nf.scheme(name).block)
    expected = np.empty_like(x)
    for i in range(0, 130, height):
        for j in range(0, 260, width):
            block = x[i : i + height, j : j + width]
            s = rounded(np.abs(block).max() / F32(448), scale)
            expected[i : i + height, j : j + width] = rounded(block / s, nf.float8_e4m3fn) * s
    np.testing.assert_array_equal(values(nf.quantize(x, replace(nf.scheme(name), scale=scale))), expected)


def test_amxfp4_follows_its_definition():
    x = np.random.default_rng(4).gamma(2, 1, (50, 32)).astype(F32) - F32(1.5)
    up, down = (rounded(side.max(1, keepdims=True) / F32(6), nf.float8_e5m2) for side in (x, -x))
    s = np.where(x < 0, down, up)
    q = nf.quantize(x, "amxfp4")
    np.testing.assert_array_equal(values(q.scales), np.hstack([up, down]))
    np.testing.assert_array_equal(values(q), rounded(x / s, nf.float4_e2m1fn) * s)


@pytest.mark.parametrize("scheme", [*nf.SCHEMES.values(), replace(nf.nvfp4, block=(2, 3))], ids=str)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_any_axis_is_the_last_axis_moved(scheme, axis):
    x = awkward((35, 3, 34, 5), finite=True)
    expected = np.moveaxis(values(nf.quantize(np.moveaxis(x, axis, -1), scheme)), -1, axis)
    q = nf.quantize(x, scheme, axis=axis)
    assert q.axis == axis - 4 and q.scales.shape == scheme.scales_shape(x.shape, axis)
    np.testing.assert_array_equal(values(q), expected)
    assert_same_bits(nf.quantize(x, scheme, axis=axis, scales=q.scales, tensor_scale=q.tensor_scale), q)


@pytest.mark.parametrize(("scheme", "rule"), PRESET_RULES)
def test_scales_do_not_depend_on_the_rounding(scheme, rule):
    x = awkward((8, 64), finite=True)
    nearest, noisy = (
        nf.quantize(x, scheme, scale_rule=rule, **how) for how in ({}, {"rounding": "stochastic", "seed": 1})
    )
    assert_same_bits(replace(noisy, elements=nearest.elements), nearest)


def test_the_hadamard_transform_is_its_matrix():
    signs = np.array([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])
    matrix = signs[:, None] * np.array([[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)]) / 4
    x = np.random.default_rng(5).integers(-99, 99, (6, 35)).astype(F32)  # so that every sum is exact
    transformed = np.hstack([x[:, :16] @ matrix, x[:, 16:32] @ matrix, x[:, 32:]])
    q, plain = nf.quantize(x, "mxfp8", transform="hadamard"), nf.quantize(transformed, "mxfp8")
    assert_same_bits(replace(q, transform=None), plain)
    y = values(plain)
    np.testing.assert_array_equal(values(q), np.hstack([y[:, :16] @ matrix.T, y[:, 16:32] @ matrix.T, y[:, 32:]]))
    assert nf.Hadamard(0).sign_bits == 0xE220A8397B1DCDAF & 0xFFFF  # SplitMix64's first output from 0
    assert len({nf.Hadamard(seed).signs for seed in range(20)}) == 20
