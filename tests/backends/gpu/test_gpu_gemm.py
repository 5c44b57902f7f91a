"""Each GPU GEMM kernel on a real GPU, at the sizes that select it."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gemm_checks import (
    BF16,
    assert_product,
    check_grouped,
    check_linear,
    check_matmul,
    exact,
    narrow,
    normal,
    weight,
)
from support import Backend

import narrowfloat as nf
from narrowfloat.backends.gpu.gemm import cublas
from narrowfloat.backends.gpu.gemm.triton import launch as triton_gemm
from narrowfloat.backends.gpu.runtime import nvrtc
from narrowfloat.ops.eager import gemm as eager

pytestmark = pytest.mark.gpu
GPU = Backend("gpu", "cuda")
TUNED = ["mxfp4", "nvfp4", "fp8_row", "fp8_block"]


def has(capability):
    return int(nf.hardware(os.environ.get("TRITON_OVERRIDE_ARCH")).name.removeprefix("sm_")) >= capability


@pytest.mark.parametrize("dtype", [BF16, np.float16], ids=["bfloat16", "float16"])
@pytest.mark.parametrize("scheme", TUNED)
def test_every_size_class(scheme, dtype):
    w = weight(scheme, 1024, 1152)
    for m in (1, 9, 32, 64, 100, 300):
        _, kernel = check_linear(GPU, normal(m, 1152, dtype=dtype), w, normal(1024), out_dtype="float32")
        has_wgmma = has(90) and (scheme, dtype) != ("mxfp4", np.float16)
        assert kernel.startswith("CUDA" if has_wgmma or (m <= 32 and (dtype == np.float16 or has(80))) else "Triton")
        assert ("staged" in kernel) == (
            has(90) and scheme == "fp8_row" and m <= 64
        )  # the others are not aligned for TMA


@pytest.mark.parametrize("m", [1, 16, 50, 300])
@pytest.mark.parametrize("scheme", TUNED)
def test_many_weight_rows(scheme, m):
    for n in (8000, 20001):
        check_linear(GPU, normal(m, 160, dtype=BF16), weight(scheme, n, 160), out_dtype="float32")


@pytest.mark.parametrize("dtype", [BF16, np.float32], ids=["bfloat16", "float32"])
@pytest.mark.parametrize("scheme", [*TUNED, "mxfp6"])
def test_many_rows_go_through_slabs(scheme, dtype, monkeypatch):
    monkeypatch.setattr(cublas, "_SLAB_BYTES", 1100 * 1024)
    w = weight(scheme, 1101, 1030)
    kernels = (
        check_linear(GPU, normal(700, 1030, dtype=dtype), w, normal(1101, dtype=dtype))[1],
        check_matmul(GPU, normal(700, 1024, dtype=dtype), w[:1024]),
    )
    assert all("slabs" in kernel for kernel in kernels) == (dtype == np.float32 or has(80))


def test_slabs_take_over_from_wgmma():
    w = weight("nvfp4", 1024, 64)
    kernels = [check_linear(GPU, normal(m, 64, dtype=BF16), w)[1] for m in (1024, 3072)]
    assert ("wgmma" in kernels[0]) == has(90) and ("slabs" in kernels[1]) == has(80)


@pytest.mark.parametrize(
    ("left", "right", "out"),
    [
        ("fp8_tensor", "fp8_tensor", "float32"),
        ("fp8_row", "fp8_row", "bfloat16"),
        ("fp8_row", "fp8_tensor", "bfloat16"),
        ("fp8_group", "fp8_block", "float32"),
        ("fp8_group", "fp8_block", "bfloat16"),
        ("fp8_group", "fp8_group", "bfloat16"),
    ],
)
def test_fp8_goes_to_cublas(left, right, out):
    kernel = check_linear(GPU, weight(left, 260, 1024), weight(right, 384, 1024), out_dtype=out)[1]
    assert (kernel == "cuBLAS FP8") == has(90)


@pytest.mark.parametrize("slab_bytes", [80 << 20, 300 << 10])
def test_mxfp4_with_fp8_activations(slab_bytes, monkeypatch):
    monkeypatch.setattr(cublas, "_SLAB_BYTES", slab_bytes)
    x, w, bias = normal(700, 288, dtype=BF16), weight("mxfp4", 1200, 288), normal(1200, dtype=BF16)
    arguments = GPU.put(x), w.to("cuda"), GPU.put(bias)
    kernel = nf.which_kernel(nf.linear, *arguments, activations="fp8_row")
    assert ("requantized" in kernel) == has(89)
    assert_product(
        nf.linear(*arguments, activations="fp8_row"), exact(narrow(x, "fp8_row")), exact(w).T, exact(bias), kernel
    )


@pytest.mark.parametrize(("left", "right"), [("mxfp8", "mxfp4"), ("mxfp4", "mxfp4"), ("mxfp8_e5m2", "mxfp8")])
def test_the_block_scaled_path_under_tritons_emulation(left, right, monkeypatch):
    if not has(89):
        pytest.skip("Triton's emulation needs FP8 hardware")
    monkeypatch.setattr(triton_gemm, "choose_method", lambda *arguments: "block-scaled")
    triton_gemm._configure.cache_clear()
    assert "block-scaled" in check_linear(GPU, weight(left, 130, 352), weight(right, 140, 352, layout="cublas"))[1]
    triton_gemm._configure.cache_clear()


@pytest.mark.parametrize("m", [4, 600])
def test_experts_of_a_real_shape(m):
    offsets = np.sort(np.random.default_rng(0).integers(0, m + 1, 33)).astype(np.int32)
    check_grouped(GPU, normal(m, 2880, dtype=BF16), weight("mxfp4", 32, 96, 2880), offsets, normal(32, 96, dtype=BF16))


@pytest.mark.parametrize("m", [2, 200, 700])
def test_a_graph_replays_on_new_activations_and_offsets(m):
    x, offsets = (
        torch.randn(m, 256, device="cuda", dtype=torch.float16 if m == 2 else torch.bfloat16),
        torch.tensor([0, 1, m], device="cuda"),
    )
    experts = weight("nvfp4", 2, 1024, 256).to("cuda")

    def call():
        hidden = nf.linear(x, experts[0])[:, :256].contiguous()
        return nf.grouped_linear(nf.linear(hidden, experts[1, :256]), experts, offsets)

    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = call()
    x.normal_(std=0.01), offsets[1].fill_(m)
    graph.replay()
    assert torch.equal(replayed, call())


def test_a_chain_of_overlapping_launches_sees_each_result():
    w, x = (
        narrow(np.roll(np.eye(4096, dtype=np.float32), 1, 0), "mxfp4").to("cuda"),
        torch.randn(1, 4096, device="cuda").half(),
    )
    nf.linear(x, w)
    graph, y = torch.cuda.CUDAGraph(), x
    with torch.cuda.graph(graph):
        for _ in range(200):
            y = nf.linear(y, w)
    graph.replay()
    assert torch.equal(y, x.roll(200, 1))


def test_new_batch_sizes_compile_little():
    modules = nvrtc.load.cache_info().currsize
    w, kernels = weight("mxfp4", 512, 4096).to("cuda"), triton_gemm.gemm_kernel.device_caches[0][0]
    before = len(kernels)
    for m in (*range(128, 4097, 128), *range(33, 300, 7)):
        nf.linear(torch.ones(m, 4096, device="cuda", dtype=torch.bfloat16), w)
    assert len(kernels) - before + nvrtc.load.cache_info().currsize - modules <= 8


def test_scratch_stays_under_128_megabytes():
    w = nf.quantize(torch.randn(16384, 8192, device="cuda", dtype=torch.bfloat16), "mxfp4")
    x, g = (torch.randn(1024, n, device="cuda", dtype=torch.bfloat16) for n in (8192, 16384))
    for call in (lambda: nf.linear(x, w), lambda: nf.matmul(g, w), lambda: nf.linear(x, w, activations="fp8_row")):
        call()
        torch.cuda.reset_peak_memory_stats()
        result = call()
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 128e6
        del result


def test_a_repeated_call_follows_its_arguments():
    w, bias = weight("nvfp4", 64, 128), normal(64, dtype=np.float16)
    on_gpu = w.to("cuda")
    for seed in range(3):
        for shape in ((2, 3, 128), (2, 128), (50, 128)):
            x = normal(*shape, seed=seed, dtype=np.float16)
            shifted = GPU.put(np.append(x, x[..., 0])).roll(1)[1 : 1 + x.size].view(shape)
            for same in (GPU.put(x), shifted, GPU.put(x).mT.contiguous().mT):
                assert_product(nf.linear(same, on_gpu), exact(x), exact(w).T, kernel="CUDA")
                assert_product(
                    nf.linear(same, on_gpu, GPU.put(bias + seed)), exact(x), exact(w).T, exact(bias + seed), "CUDA"
                )


@pytest.mark.parametrize("scheme", TUNED)
def test_triton_stands_behind_the_cuda_kernels(scheme, monkeypatch):
    monkeypatch.setenv("NARROWFLOAT_GPU_KERNEL", "triton")
    for m in (2, 200):
        assert check_linear(GPU, normal(m, 2080, dtype=BF16), weight(scheme, 200, 2080))[1].startswith("Triton")


def test_other_threads_and_devices():
    x, w = GPU.put(normal(1, 128, dtype=np.float16)), weight("mxfp4", 64, 128)
    expected = nf.linear(x, on_gpu := w.to("cuda"))
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(nf.linear, x, on_gpu).result(), expected)
    with pytest.raises(nf.Error, match=r"on cuda:0 and w is mxfp4 \(64, 128\) on cpu"):
        nf.linear(x, w)


@pytest.mark.parametrize("m", [150, 900, 3000])
@pytest.mark.parametrize("scheme", TUNED)
def test_experts_with_many_rows(scheme, m):
    offsets = np.sort(np.random.default_rng(0).integers(9, m - 9, 41)).astype(np.int64)
    offsets[3:6] = offsets[3]
    check_grouped(GPU, normal(m, 288, dtype=BF16), weight(scheme, 40, 200, 288), offsets, normal(40, 200, dtype=BF16))


def test_block_scales_of_any_size_with_many_rows():
    exponents = np.random.default_rng(0).integers(-75, 25, (34, 9)).repeat(128, 0).repeat(128, 1)
    w = narrow((normal(4352, 1152) * 2.0**exponents * (exponents % 7 > 0)).astype(np.float32), "fp8_block")
    check_linear(GPU, normal(256, 1152, dtype=BF16), w, out_dtype="float32")
    check_linear(GPU, np.eye(1152, dtype=BF16), w, out_dtype="float32")


@pytest.mark.parametrize("scheme", TUNED)
def test_cached_launches_take_any_number_of_rows_and_new_offsets(scheme):
    stack, bias = weight(scheme, 3, 1024, 256).to("cuda"), torch.randn(3, 1024, device="cuda").half()
    w, values = stack[0], nf.dequantize(stack).double()
    for shape in [(1, 1), (2, 9), (1, 300), (0, 4), (2, 1600), (1, 1), (3, 3), (5,), (40,), (200,), (5,), (700,)]:
        x = torch.randn(*shape, 256, device="cuda").half()
        found, expected = nf.linear(x, w, bias[0]), x.double() @ values[0].T + bias[0]
        assert found.is_contiguous()
        torch.testing.assert_close(found.double(), expected, rtol=2e-3, atol=2e-2)
        if len(shape) == 1:
            cut = shape[0] // 3
            expected[cut:] = x[cut:].double() @ values[2].T + bias[2]
            for device in ("cuda", "cpu"):
                offsets = torch.tensor([0, cut, cut, shape[0]], device=device, dtype=torch.int32)
                found = nf.grouped_linear(x, stack, offsets, bias)
                torch.testing.assert_close(found.double(), expected, rtol=2e-3, atol=2e-2)


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8_block"])
def test_slabs_have_a_cached_launch_too(scheme, monkeypatch):
    monkeypatch.setattr(cublas, "_SLAB_BYTES", 1100 * 1024)
    torch.manual_seed(0)
    w, bias = nf.quantize(torch.randn(2304, 512, device="cuda"), scheme), torch.randn(2304, device="cuda").bfloat16()
    checked, check = [], eager.check
    monkeypatch.setattr(eager, "check", lambda *arguments: checked.append(arguments[1].shape[1]) or check(*arguments))
    for m in (2000, 1, 2000, 1, 2500, 2000, 300):
        x = torch.randn(2, m, 512, device="cuda").bfloat16()
        expected = x.double() @ nf.dequantize(w).double().T + bias
        assert (nf.linear(x, w, bias) - expected).norm() < 4e-3 * expected.norm()
    assert checked == [2000, 1, 300] or not has(80)


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8_row", "fp8_block"])
@pytest.mark.parametrize(("n", "k"), [(3584, 8320), (18944, 256), (6144, 512)])
def test_shapes_that_fill_the_gpu_unevenly(scheme, n, k):
    torch.manual_seed(0)
    w, x = nf.quantize(torch.randn(n, k, device="cuda"), scheme), torch.randn(250, k, device="cuda").bfloat16()
    expected = x.double() @ nf.dequantize(w).double().T
    assert (nf.linear(x, w) - expected).norm() < 4e-3 * expected.norm()
