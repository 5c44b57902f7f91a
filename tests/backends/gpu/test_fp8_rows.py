"""MXFP4 on FP8 tensor cores, as training runs it: rows that FP8 cannot hold are found and computed again."""

import pytest
import torch

import narrowfloat as nf
from narrowfloat.backends.gpu.gemm.fp8_rows import as_fp8_rows
from narrowfloat.backends.gpu.gemm.triton.launch import recompute
from narrowfloat.backends.gpu.runtime.device import target_of
from narrowfloat.ops.eager.gemm import check, expanded_linear, to_gemm

pytestmark = pytest.mark.triton


@pytest.fixture(autouse=True)
def _gpu_backend(monkeypatch):
    monkeypatch.setenv("NARROWFLOAT_BACKEND", "gpu")


def describe(x, w, bias=None):
    return to_gemm(check("linear", x, w, bias, out_dtype="bfloat16"))[1]


def test_the_rows_that_fp8_cannot_hold_are_marked(device):
    is_inexact = {  # by the factors of a row's first block, of its last, and of the others
        (1, 1, 1): False,
        (1, 2**-14, 1): False,
        (1, 2**-15, 1): True,
        (2**-15, 1, 0): True,
        (1, 0, 0): False,
        (0, 0, 0): False,
        (2**-60, 2**-60, 0): False,
        (2**60, 2**60, 0): False,
        (2**-100, 2**-100, 0): True,
        (2**100, 2**100, 0): True,
        (1, 2**-127, 1): True,
        (1, torch.nan, 1): True,
        (0, torch.inf, 0): True,
    }
    block = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6] * 4) * torch.tensor([1] * 16 + [-1] * 16)
    factors = torch.tensor([[first, *[middle] * 130, last] for first, last, middle in is_inexact], dtype=torch.float32)
    q = nf.quantize((factors[:, :, None] * block).flatten(1).to(device), "mxfp4")
    x, marks = describe(q, q).x, torch.zeros(len(is_inexact), dtype=torch.uint8, device=device)
    elements, scales = as_fp8_rows(x.parts, x.desc, marks)
    assert marks.tolist() == list(is_inexact.values())
    assert torch.equal((elements.view(torch.float8_e4m3fn).float() * scales)[marks == 0], nf.dequantize(q)[marks == 0])


def test_only_tiles_with_a_marked_row_are_computed_again(device):
    torch.manual_seed(0)
    x, w = (nf.quantize(torch.randn(rows, 96, device=device), "mxfp4") for rows in (300, 272))
    bias, out = torch.randn(272, device=device).bfloat16(), torch.zeros(300, 272, dtype=torch.bfloat16, device=device)
    x_marks, w_marks = (torch.zeros(rows, dtype=torch.uint8, device=device) for rows in out.shape)
    x_marks[299] = w_marks[3] = 1
    recompute(describe(x, w, bias), target_of(out), out, x_marks, w_marks)
    expected = (nf.dequantize(x).double() @ nf.dequantize(w).double().T + bias).bfloat16()
    torch.testing.assert_close(out[299], expected[299])
    torch.testing.assert_close(out[:, 3], expected[:, 3])
    assert not out[:256, 128:].any()


@pytest.mark.gpu
@pytest.mark.parametrize(("large", "small", "other"), [(1, 2**-20, 1), (2**-110, 2**-110, 2.0**110), (1, 2**-14, 1)])
@pytest.mark.parametrize("is_swapped", [False, True])
def test_small_blocks_keep_their_values_even_in_a_graph(large, small, other, is_swapped):
    """The other operand is zero beside the large block, so that only the small ones reach the result."""

    def step():
        a, b = (nf.quantize(each, "mxfp4") for each in ((w, x) if is_swapped else (x, w)))
        return a, b, expanded_linear(a, b, None, "bfloat16")

    torch.manual_seed(0)
    x, w = torch.randn(2, 512, 512, device="cuda")
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        a, b, found = step()
    x[200, :32] *= large
    x[200, 32:] *= small
    w[:, :32] = 0
    w *= other
    graph.replay()
    expected = nf.dequantize(a).double() @ nf.dequantize(b).double().T
    axis = 0 if is_swapped else 1
    assert ((found - expected).norm(dim=axis) < 4e-3 * expected.norm(dim=axis)).all()
