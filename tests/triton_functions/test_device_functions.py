"""`narrowfloat.triton` inside a user's kernel, and the examples."""

import fp8_gemm
import numpy as np
import pytest
import rmsnorm_mxfp4
import torch
import user_kernels
from support import (
    PRESET_RULES,
    assert_same_bits,
    assert_same_values,
    awkward,
    codes,
    host,
    ties_and_neighbours,
    values,
)

import narrowfloat as nf
from narrowfloat.backends.reference.hadamard import hadamard
from narrowfloat.testing import assert_close

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def blank(shape, device, dtype=None):
    kind = torch.uint8 if dtype is None or dtype.is_narrow else getattr(torch, dtype.name)
    return torch.empty(shape, dtype=kind, device=device)


@pytest.mark.parametrize("mode", ["nearest_even", "down", "stochastic"])
@pytest.mark.parametrize("dtype", nf.DTYPES.values(), ids=str)
def test_encode_pack_and_back(dtype, mode, device):
    x = np.resize(ties_and_neighbours(dtype, np.float64 if mode == "down" else np.float32), 4096)
    expected = nf.cast(x, dtype, rounding=mode, seed=77 if mode == "stochastic" else None)
    found, packed, decoded = blank(4096, device), blank(expected.nbytes, device), blank(4096, device, nf.float32)
    spec = dtype if mode == "down" else dtype.name
    user_kernels.round_trip[(1,)](
        torch.from_numpy(x).to(device), found, packed, decoded, 77, spec, dtype.bits, mode, 4096
    )
    assert_same_bits(nf.Array.from_codes(found, dtype), expected)
    assert_same_bits(nf.Array.from_bytes(packed, dtype, (4096,)), expected)
    assert_same_values(decoded, values(expected))


@pytest.mark.parametrize(("name", "rule"), PRESET_RULES)
def test_quantize_a_tile(name, rule, device):
    scheme = nf.scheme(name)
    shape = (128, 128) if name == "fp8_block" else (16, 128)
    x = awkward(shape, finite=name in ("fp8_block", "fp8_tensor"))
    expected = nf.quantize(x, scheme, scale_rule=rule)
    t = expected.to_torch().to(device).tensor_scale
    found, scales = blank(shape, device), blank(expected.scales.shape, device, scheme.scale)
    decoded = blank(shape, device, nf.float32)
    user_kernels.quantize_tile[(1,)](torch.from_numpy(x).to(device), found, scales, decoded, t, name, rule, *shape)
    scales = nf.Array.from_codes(scales, scheme.scale) if scheme.scale.is_narrow else scales
    assert_same_bits(nf.Quantized(nf.Array.from_codes(found, scheme.element), scales, scheme, tensor_scale=t), expected)
    assert_same_values(decoded, values(expected))


@pytest.mark.parametrize(("name", "rule"), [("mxfp4", None), ("mxfp8", "ceil"), ("nvfp4", None), ("fp8_row", None)])
def test_scales_from_maxima(name, rule, device):
    scheme = nf.scheme(name)
    amax = np.random.default_rng(0).integers(0, 1 << 31, 4096, np.uint32).view(np.float32)
    t = torch.tensor(2.0**60 / 7, device=device) if scheme.tensor_scaled else None
    q = nf.quantize(amax[:, None], scheme, scale_rule=rule, tensor_scale=None if t is None else t.item())
    scales, multipliers = blank(4096, device, scheme.scale), blank(4096, device, nf.float32)
    user_kernels.scales_from_maxima[(1,)](torch.from_numpy(amax).to(device), scales, multipliers, t, scheme, rule, 4096)
    if scheme.scale.is_narrow:
        np.testing.assert_array_equal(host(scales), codes(q.scales)[:, 0])
    expected = values(q.scales) if scheme.scale.is_narrow else q.scales
    assert_same_values(multipliers, expected[:, 0] * (1 if t is None else q.tensor_scale))


def test_hadamard(device):
    x, out, transform = torch.randn(256, device=device), blank(256, device, nf.float32), nf.Hadamard(4)
    user_kernels.rotate[(1,)](x, out, transform.sign_bits, 256)
    assert_same_values(out, hadamard(host(x), transform, -1))


def test_a_wrong_name_is_refused_with_our_message(device):
    x = torch.zeros(8, device=device)
    with pytest.raises(Exception, match=r".") as caught:
        user_kernels.round_trip[(1,)](x, x, x, x, 0, "e4m3", 8, "nearest_even", 8)
    error = caught.value
    while not isinstance(error, nf.Error):
        error = error.__cause__
    assert "'e4m3' is ambiguous" in str(error)


@pytest.mark.parametrize("columns", [2880, 70])
def test_the_rmsnorm_example(columns, device):
    torch.manual_seed(0)
    x, weight = torch.randn(5, columns, device=device, dtype=torch.float16), torch.randn(columns, device=device)
    exact = torch.nn.functional.rms_norm(x.double(), (columns,), weight.double(), 1e-6)
    assert_close(rmsnorm_mxfp4.rmsnorm_mxfp4(x, weight), exact, rtol=1e-5)


@pytest.mark.parametrize(("m", "n", "k"), [(70, 130, 200), (3, 2, 5)])
def test_the_gemm_example(m, n, k, device):
    torch.manual_seed(0)
    a, b = (nf.quantize(torch.randn(rows, k, device=device), "fp8_row") for rows in (m, n))
    left, right = values(a, "float64"), values(b, "float64")
    bound = (k + 4) * 2.0**-23 * (np.abs(left) @ np.abs(right).T)
    assert (np.abs(host(fp8_gemm.fp8_gemm(a, b)) - left @ right.T) <= bound).all()
