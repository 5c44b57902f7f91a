"""The CUDA GEMM that loads its operands with TMA, which only takes weights with aligned rows."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from gemm_checks import BF16, assert_product, check_linear, exact, narrow, normal, weight
from support import Backend, host

import narrowfloat as nf
from narrowfloat.backends.gpu.gemm.cuda import launch

GPU = Backend("gpu", "cuda")
HALVES = pytest.mark.parametrize("dtype", [BF16, np.float16], ids=["bfloat16", "float16"])
pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _on_hopper():
    if nf.hardware(os.environ.get("TRITON_OVERRIDE_ARCH")).name != "sm_90":
        pytest.skip("needs sm_90")


def check_tma(x, w, bias=None, out_dtype="float32"):
    found, kernel = check_linear(GPU, x, w, bias, out_dtype=out_dtype)
    assert "staged" in kernel
    return host(found)


@HALVES
@pytest.mark.parametrize("rows_per_sm", [3, 14, 30, 60, 100])
@pytest.mark.parametrize(("scheme", "k"), [("mxfp4", 9728), ("nvfp4", 8960), ("fp8_row", 8832), ("fp8_block", 8704)])
def test_every_config(scheme, k, rows_per_sm, dtype, monkeypatch):
    """Pretending to have 4 SMs lets small weights reach every config. K wraps the ring and ends within a stage."""
    choose = launch.choose_config
    monkeypatch.setattr(launch, "choose_config", lambda *given: choose(*given[:-1], given[-1]._replace(n_sms=4)))
    w, bias = weight(scheme, 4 * rows_per_sm - 1, k), normal(4 * rows_per_sm - 1)
    for m in (1, 8, 11, 27, 41, 64):
        kernel = check_linear(GPU, normal(m, k, dtype=dtype), w, bias, out_dtype="float32")[1]
        assert "staged" in kernel or m > 32


@pytest.mark.parametrize(
    ("scheme", "k"),
    [
        ("fp8_tensor", 128),
        ("fp8_group", 1536),
        (replace(nf.fp8_row, scale="bfloat16"), 384),
        (replace(nf.fp8_group, scale="float16"), 2048),
        (replace(nf.fp8_block, scale="bfloat16"), 3072),
        (replace(nf.fp8_group, block=(4, 128)), 512),
        (replace(nf.nvfp4, block=(16, 16)), 768),
        (replace(nf.mxfp4, block=(2, 32)), 1536),
    ],
    ids=str,
)
def test_other_scales(scheme, k):
    for m, n, out_dtype in ((3, 301, "float32"), (20, 300, "bfloat16"), (3, 5000, "float16")):
        check_tma(normal(m, k, dtype=BF16), weight(scheme, n, k), normal(n, dtype=BF16), out_dtype)


@HALVES
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_every_scale_byte(name, dtype):
    scheme, rng = nf.scheme(name), np.random.default_rng(0)
    scales = np.full(scheme.scales_shape((256, 512)), 0x38 if name == "nvfp4" else 0, np.uint8)
    scales[np.arange(256), rng.integers(0, scales.shape[1], 256)] = np.arange(256)
    elements = narrow(rng.integers(-3, 4, (256, 512)) / 2, "e2m1")
    t = 0.3 if scheme.tensor_scaled else None
    w = nf.Quantized(elements, nf.Array.from_codes(scales, scheme.scale), scheme, tensor_scale=t)
    check_tma((normal(5, 512) / 256).astype(dtype), w)


@HALVES
@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "fp8_row", "fp8_block"])
def test_nan_reaches_its_row_and_column_only(scheme, dtype):
    x, w = normal(3, 1536, dtype=dtype), weight(scheme, 24, 1536)
    x[1, 1500] = np.nan
    if w.scheme.element.bits == 8:
        w.elements.data[9, 3] = 0xFF
    else:
        w.scales.data[9, 3] = 0xFF
    assert np.isnan(check_tma(x, w)).sum() == 24 + 3 - 1


def test_misaligned_scales_take_another_kernel():
    x, w = normal(2, 512, dtype=BF16), weight("mxfp4", 40, 512)
    on_gpu = w.to("cuda")
    shifted = torch.nn.functional.pad(on_gpu.scales.data.flatten(), (4, 0))[4:]
    moved = nf.Quantized(on_gpu.elements, nf.Array.from_bytes(shifted, w.scheme.scale, w.scales.shape), w.scheme)
    assert "few rows" in nf.which_kernel(nf.linear, GPU.put(x), moved)
    assert_product(nf.linear(GPU.put(x), moved), exact(x), exact(w).T, kernel="CUDA")


def test_a_weight_written_just_before_is_read_afresh():
    """The kernel starts, and prefetches, while the one that makes its weight still runs."""
    x, wide = (torch.randn(n, 2048, device="cuda", dtype=torch.bfloat16) for n in (4, 4096))
    expected = []
    for sign in (1, -3):
        w = nf.quantize(wide * sign, "mxfp4")
        torch.cuda.synchronize()
        expected.append(nf.linear(x, w))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = [nf.linear(x, nf.quantize(wide * sign, "mxfp4")) for sign in (1, -3) * 20]
    graph.replay()
    assert all(map(torch.equal, found, expected * 20))


def test_repeated_calls_follow_x_from_any_thread():
    w = weight("nvfp4", 64, 512)
    on_gpu, batches = w.to("cuda"), [normal(2, 3, 512, seed=seed, dtype=BF16) for seed in range(3)]
    for x, there in zip(batches, [GPU.put(x) for x in batches], strict=True):
        with ThreadPoolExecutor(1) as pool:
            assert_product(pool.submit(nf.linear, there, on_gpu).result(), exact(x), exact(w).T, kernel="CUDA")
