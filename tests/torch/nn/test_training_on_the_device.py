"""`TrainingLinear` on a GPU."""

import os

import pytest
import torch
from training_oracle import OPERAND_SCHEMES, assert_near, expected, make, run, same

import narrowfloat as nf
from narrowfloat.backends.gpu import backend
from narrowfloat.torch.nn import training_linear

pytestmark = pytest.mark.gpu
DEVICE = "cuda"


def whole(scheme):
    """Sizes that cuBLAS takes. All tests use them, so that they share their kernels."""
    return make(scheme, (2, 512), 512, 1536, torch.bfloat16, DEVICE)


@pytest.mark.parametrize("scheme", OPERAND_SCHEMES)
def test_the_three_gemms(scheme, monkeypatch):
    kernels, case = [], whole(scheme)

    def linear(*arguments, **keywords):
        kernels.append(nf.which_kernel(nf.linear, *arguments, **keywords))
        return nf.linear(*arguments, **keywords)

    monkeypatch.setattr(training_linear, "linear", linear)
    assert_near(run(*case, seed=1), expected(*case, seed=1), 5e-3)
    if scheme.startswith("fp8") and nf.hardware(os.environ.get("TRITON_OVERRIDE_ARCH") or DEVICE).name == "sm_90":
        assert kernels == ["cuBLAS FP8"] * 3


@pytest.mark.parametrize("scheme", ["fp8_block", "nvfp4"])
def test_ragged_sizes_under_autocast(scheme):
    layer, x, gradient = make(scheme, (3, 47), 130, 258, device=DEVICE)
    case = layer, x, gradient.bfloat16()
    with torch.autocast(DEVICE, torch.bfloat16):
        found = run(*case, seed=1)
    assert_near(found, expected(*case, seed=1), 5e-3)


def test_an_empty_batch():
    y, of_x, of_weight, of_bias = run(*make("nvfp4", (0,), device=DEVICE))
    assert (y.shape, of_x.shape) == ((0, 48), (0, 64)) and not (of_weight.any() or of_bias.any())


def assert_noise_is_fresh_and_follows_the_seed(step, wanted):
    def draw(seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        return [each.clone() for each in step()]

    first, second, again = draw(1), draw(), draw(1)
    assert same(first, again)
    assert [torch.equal(a, b) for a, b in zip(first, second, strict=True)] == [True, False, False, True]
    assert_near(second, wanted, 0.3)


def test_noise_in_a_cuda_graph():
    case, graph, stream = whole("nvfp4"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        wanted = run(*case)
    with torch.cuda.graph(graph, stream=stream):
        results = run(*case)
    assert_noise_is_fresh_and_follows_the_seed(lambda: graph.replay() or results, wanted)


def test_noise_when_compiled():
    layer, *data = whole("nvfp4")
    compiled = torch.compile(layer, fullgraph=True)
    assert_noise_is_fresh_and_follows_the_seed(lambda: run(compiled, *data), run(layer, *data))


def test_compiled_fp8_is_as_eager():
    layer, *data = whole("fp8_row")
    assert_near(run(torch.compile(layer, fullgraph=True), *data), run(layer, *data), 1e-3)


@pytest.mark.parametrize("scheme", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 5e-4), (torch.bfloat16, 5e-3)])
def test_block_scaled_operands_are_expanded_for_cublas(scheme, dtype, tolerance, monkeypatch):
    if nf.hardware(DEVICE).name in ("sm_80", "sm_86", "sm_89", "sm_90") and "TRITON_OVERRIDE_ARCH" not in os.environ:
        monkeypatch.delattr(backend, "matmul")
    case = make(scheme, (300,), 272, 288, dtype, DEVICE)
    assert_near(run(*case, seed=1), expected(*case, seed=1), tolerance)
