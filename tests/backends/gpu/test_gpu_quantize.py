"""Casts and quantization on a real GPU: CUDA graphs, streams, large tensors and other frameworks' arrays."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support import PRESET_RULES, assert_same_bits, assert_same_values, awkward, codes, host

import narrowfloat as nf
from narrowfloat.arrays.frameworks import as_torch

pytestmark = pytest.mark.gpu

CALLS = {
    "cast": lambda x, seed: nf.cast(x, "e2m3", rounding="stochastic", seed=seed),
    "int seed": lambda x, seed: nf.cast(x, "e2m1", rounding="stochastic", seed=5),
    "nvfp4": lambda x, seed: nf.quantize(x, "nvfp4", rounding="stochastic", seed=seed),
    "float tensor scale": lambda x, seed: nf.quantize(x, "nvfp4", tensor_scale=0.01),
    "float scale": lambda x, seed: nf.quantize(x, "fp8_tensor", scales=0.01),
    "fp8_tensor": lambda x, seed: nf.quantize(x, "fp8_tensor"),
    "both": lambda x, seed: nf.quantize_both(x, "nvfp4", layout="aiter", transform="hadamard")[1],
}


@pytest.mark.parametrize("name", CALLS)
def test_a_graph_replays_on_new_values_and_a_new_seed(name):
    call, x, seed = CALLS[name], torch.randn(100, 96, device="cuda"), torch.tensor(1, device="cuda")
    nf.dequantize(call(x, seed))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # capture fails on any wait for the device
        narrow = call(x, seed)
        decoded = nf.dequantize(narrow)
    x.normal_(std=3)
    seed.fill_(-2)
    graph.replay()
    expected = call(x.cpu(), -2)
    assert_same_bits(narrow, expected)
    assert_same_values(decoded, nf.dequantize(expected))


def test_work_goes_on_the_current_stream():
    x = torch.zeros(4096, device="cuda")
    nf.cast(x, "e4m3fn")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.fill_(1)
        assert set(codes(nf.cast(x, "e4m3fn"))) == {0x38}


@pytest.mark.parametrize(("scheme", "rule"), PRESET_RULES)
def test_large_tensors_equal_the_cpu(scheme, rule):
    x = as_torch(awkward((1024, 4096), ml_dtypes.bfloat16, finite=scheme in ("fp8_tensor", "fp8_row", "fp8_block")))
    found = nf.quantize(x.cuda(), scheme, scale_rule=rule), *nf.quantize_both(x.cuda(), scheme, scale_rule=rule)
    rows, columns = nf.quantize_both(x, scheme, scale_rule=rule)
    for actual, expected in zip(found, (rows, rows, columns), strict=True):
        assert_same_values(nf.dequantize(actual), nf.dequantize(expected))


@pytest.mark.parametrize("element", ["e4m3fn", "e2m1"])
def test_the_short_division_is_exact_for_every_divisor(element):
    """Every float32 significand as a scale, with values at and beside ties times it."""
    dtype = nf.dtype(element)
    scheme = nf.Scheme(element=dtype, block=(1, 32), scale="float32")
    scales = (torch.arange(1 << 23, device="cuda", dtype=torch.int32) + 0x3F800000).view(torch.float32)[:, None]
    grid = torch.tensor([dtype.value(code) for code in range(dtype.max_code + 1)], device="cuda")
    ties = ((grid[1:] + grid[:-1]) / 2)[torch.randint(dtype.max_code, (1 << 23, 32), device="cuda")]
    x = ((ties * scales).view(torch.int32) + torch.randint(-1, 2, ties.shape, device="cuda").int()).view(torch.float32)
    assert torch.equal(nf.quantize(x, scheme, scales=scales).elements.data, nf.cast(x / scales, dtype).data)


@pytest.mark.parametrize("field", [10, 38, 127, 186, 240])
def test_bfloat16_is_divided_exactly_by_every_tensor_scale(field):
    """The block's scale is 1, and its other values are the nearest to each tie."""
    t = (torch.arange(1 << 23, device="cuda", dtype=torch.int32) + (field << 23)).view(torch.float32)
    quotients = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6], device="cuda")
    x = (torch.cat([quotients, -quotients]) * t[:, None, None]).bfloat16()
    expected = nf.cast(x.float() / t[:, None, None], "e2m1")
    assert torch.equal(nf.quantize(x, "nvfp4", tensor_scale=t).elements.data, expected.data)


def test_float32_scales_are_exact_quotients():
    for field in (9, 10, 127, 254):
        amax = (torch.arange(1 << 23, device="cuda", dtype=torch.int32) + (field << 23)).view(torch.float32)[:, None]
        assert torch.equal(nf.quantize(amax, "fp8_row").scales.cpu(), nf.quantize(amax.cpu(), "fp8_row").scales)


def test_unaligned_views():
    x = torch.randn(9, 257, device="cuda", dtype=torch.bfloat16)
    flat = x.view(-1)[1 : 1 + 8 * 256].view(8, 256)
    assert_same_bits(nf.quantize(flat, "mxfp4"), nf.quantize(flat.cpu(), "mxfp4"))
    array = nf.cast(x.view(-1), "e4m3fn")
    assert_same_values(nf.dequantize(array[3:2051]), host(nf.dequantize(array))[3:2051])


def test_a_negative_tensor_scale_on_the_device_gives_nan():
    q = nf.quantize(torch.randn(4, 32, device="cuda"), "nvfp4", tensor_scale=torch.tensor(-1.0, device="cuda"))
    assert bool(nf.dequantize(q).isnan().all())


def test_jax_arrays_stay_on_the_gpu():
    import jax

    x = awkward((8, 64), finite=True)
    q = nf.quantize(jax.device_put(x, jax.devices("gpu")[0]), "nvfp4")
    y = nf.dequantize(q)
    assert isinstance(y, jax.Array) and q.device == "cuda:0" and y.device.platform == "gpu"
    assert_same_values(np.asarray(y), nf.dequantize(nf.quantize(x, "nvfp4")))
    assert np.array_equal(np.asarray(q.elements.to_jax()), q.elements.to_numpy())


def test_cupy_arrays_stay_on_the_gpu():
    import cupy

    x = awkward((8, 64), finite=True)
    y = nf.dequantize(nf.quantize(cupy.asarray(x), "fp8_row"))
    assert isinstance(y, cupy.ndarray)
    assert_same_values(y.get(), nf.dequantize(nf.quantize(x, "fp8_row")))
