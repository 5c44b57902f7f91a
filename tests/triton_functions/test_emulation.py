"""`emulate_fp8`. On a GPU, the kernels run as sm_80 code."""

import json
import os
import subprocess
import sys

import e4m3_kernels
import ml_dtypes
import numpy as np
import pytest
import torch
import triton

import narrowfloat as nf
from narrowfloat.triton import emulate_fp8, emulated_casts, emulated_torch

E4M3 = torch.float8_e4m3fn


def test_it_acts_below_sm_89_and_until_it_is_undone():
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("TRITON_INT", "TRITON_OVER"))}
    done = subprocess.run([sys.executable, e4m3_kernels.__file__], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    stages = json.loads(done.stdout.splitlines()[-1])
    assert stages["before"][0] == stages["after"][0] == [None] * 4  # although the cache now has emulated kernels
    assert [uses_fp8 for _, uses_fp8 in stages["during"][0]] == [False] * 4
    assert stages["before"][1] == stages["during"][1] == stages["after"][1]
    assert [uses_fp8 for _, uses_fp8 in stages["during"][1]] == [True] * 4


def test_an_untested_triton_is_refused(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.60.0")
    with pytest.raises(nf.UnavailableError, match=r"Triton 3\.60\.0.*install triton==3\.6"):
        emulate_fp8()


def operands(device, by_rows):
    torch.manual_seed(0)
    a, b = (torch.randn(rows, 256, device=device).mul(20).to(E4M3) for rows in (48, 64))
    scales = [torch.rand(shape if by_rows else (), device=device) / 9 for shape in ((48, 1), (1, 64))]
    return a, b.T, *scales


@pytest.mark.parametrize("by_rows", [False, True])
def test_the_arithmetic_of_scaled_mm(by_rows):
    a, b, a_scales, b_scales = arguments = operands("cpu", by_rows)
    expected = a.double() * a_scales @ (b.double() * b_scales) + torch.arange(64)
    found = emulated_torch.scaled_mm(*arguments, torch.arange(64), out_dtype=torch.float32)
    torch.testing.assert_close(found, expected.float(), rtol=1e-5, atol=1e-4)


def test_block_scales_are_refused():
    a, b, *_ = operands("cpu", False)
    with pytest.raises(nf.InvalidValueError, match=r"\(48, 2\) and \(2, 1\)"):
        emulated_torch.scaled_mm(a, b, torch.ones(48, 2), torch.ones(2, 1))


@pytest.fixture
def sm80(monkeypatch):
    monkeypatch.setenv("TRITON_OVERRIDE_ARCH", "sm80")
    emulated_casts.forget_compiled_kernels()
    with emulate_fp8():
        yield


def converted(x, dtype, size=1024):
    out = torch.empty_like(x, dtype=dtype)
    kernel = e4m3_kernels.convert[(len(x) // size,)](x, out, size)
    return out, ".e4m3" in kernel.asm["ptx"]


def every_value(dtype):
    if dtype.itemsize == 1:
        return torch.arange(1024, device="cuda").to(torch.uint8).view(dtype)
    if dtype.itemsize == 2:
        return torch.arange(2**16, device="cuda").short().view(dtype)
    nearby = torch.arange(2**16, device="cuda")[:, None] * 2**16 + torch.tensor([-1, 0, 1, 2**15], device="cuda")
    return nearby.flatten().int().view(dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("wide", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("encodes", [False, True])
def test_conversions_give_the_hardware_s_bits(wide, encodes, request):
    x, dtype = (every_value(wide), E4M3) if encodes else (every_value(E4M3), wide)
    if encodes:
        clipped = x.float().clamp(-448, 448).cpu().numpy()
        expected = torch.from_numpy(clipped.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)).view(E4M3).cuda()
    else:
        expected = x.to(wide)
    has_hardware = nf.hardware(os.environ.get("TRITON_OVERRIDE_ARCH") or "cuda").name not in ("sm_75", "sm_80", "sm_86")
    native = converted(x, dtype) if has_hardware else None
    request.getfixturevalue("sm80")
    for size in (1024, 1):
        found, uses_fp8 = converted(x, dtype, size)
        assert not uses_fp8
        torch.testing.assert_close(found.float(), expected.float(), rtol=0, atol=0, equal_nan=True)
        if native:
            assert native[1] and torch.equal(found.view(torch.uint8), native[0].view(torch.uint8))


@pytest.mark.gpu
def test_implicit_conversions_and_dots(sm80):
    torch.manual_seed(0)
    a, b = torch.randn(2, 64, 64, device="cuda").to(E4M3)
    out = torch.empty(64, dtype=E4M3, device="cuda")
    e4m3_kernels.masked_copy[(1,)](a, out, 9, 64)
    assert out.float().tolist() == (a[0, :9].float() * 2).tolist() + [3] * 55
    for other in (b, b.float().to(torch.float8_e5m2)):
        e4m3_kernels.dot[(1,)](a, other, sums := torch.empty(64, 64, device="cuda"), 64)
        torch.testing.assert_close(sums, (a.double() @ other.double()).float())


@pytest.mark.gpu
def test_torchao_s_blockwise_kernels(sm80, monkeypatch):
    from torchao.kernel import blockwise_quantization as theirs

    autotune = triton.autotune  # 3 of the 48 configs save a minute
    monkeypatch.setattr(triton, "autotune", lambda configs, **keywords: autotune(configs[::16], **keywords))
    torch.manual_seed(0)
    x, w = torch.randn(2, 256, 256, device="cuda")
    (a, a_scales), (b, b_scales) = theirs.fp8_blockwise_act_quant(x), theirs.fp8_blockwise_weight_quant(w)
    rounded_x = a.float() * a_scales.repeat_interleave(128, 1)
    rounded_w = b.float() * b_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    assert (rounded_x - x).norm() < 0.03 * x.norm() and (rounded_w - w).norm() < 0.03 * w.norm()
    torch.testing.assert_close(theirs.fp8_blockwise_weight_dequant(b, b_scales), rounded_w)
    found, expected = theirs.blockwise_fp8_gemm(a, a_scales, b, b_scales), rounded_x @ rounded_w.T
    assert (found - expected).norm() < 3e-3 * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("by_rows", [False, True])
def test_scaled_mm_and_compiled_casts(by_rows, sm80, tmp_path, monkeypatch):
    def step(x, b, *scales):
        return torch._scaled_mm((x * 2).to(E4M3), b, *scales, out_dtype=torch.float32)

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    a, b, a_scales, b_scales = operands("cuda", by_rows)
    expected = (a.double() * a_scales @ (b.double() * b_scales)).float()
    for function in (step, torch.compile(step, fullgraph=True)):
        # FP8 tensor cores, which sum with less precision, would not come this close.
        torch.testing.assert_close(function(a.float() / 2, b, a_scales, b_scales), expected, rtol=1e-5, atol=1e-4)
    kernels = [path.read_text() for path in tmp_path.rglob("*.ptx")]
    assert kernels and not any(".e4m3" in text for text in kernels)
