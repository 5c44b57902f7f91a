"""The plug-in's layers without vLLM, against float64: eager, compiled and in CUDA graphs."""

import pytest
import torch
from emulated_graphs import Recorder
from torch.nn import functional

import narrowfloat as nf
from narrowfloat.torch.integrations.vllm.layers import Activation, JoinedLinear, fused_experts, fused_linear

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
WIDTH, EXPERTS = 256, 4


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def parts(schemes, heights=(128, 64, 64), seed=0):
    """Each part has its own range, and so its own tensor scale."""
    values = [normal(height, WIDTH, seed=seed + i) * (1 + 0.7 * i) / 16 for i, height in enumerate(heights)]
    return [nf.quantize(each, scheme) if scheme else each for each, scheme in zip(values, schemes, strict=True)]


def exact(matrices):
    return torch.cat([(nf.dequantize(each) if isinstance(each, nf.Quantized) else each).double() for each in matrices])


def assert_near(found, expected):
    """Allows for a few roundings to the result's dtype."""
    tolerance = 2e-2 if found.dtype == torch.bfloat16 else 1e-5
    torch.testing.assert_close(found.cpu().double(), expected, rtol=tolerance, atol=tolerance * expected.std().item())


def linear_case(device, dtype):
    weights, bias = parts(["nvfp4"] * 3), normal(256).to(device, dtype)
    layer = fused_linear(weights, dtype).to(device)

    def inputs(rows, seed):
        return [normal(rows, WIDTH, seed=seed).to(device, dtype)]

    return lambda x: layer(x, bias), inputs, lambda x: x.cpu().double() @ exact(weights).T + bias.cpu()


def experts_case(device, dtype, schemes=("nvfp4", "nvfp4")):
    ups = [parts(schemes, (WIDTH, WIDTH), 10 * e) for e in range(EXPERTS)]
    downs = [parts(schemes[:1], (WIDTH,), 100 + e) for e in range(EXPERTS)]
    biases = normal(EXPERTS, 2 * WIDTH, seed=1).to(dtype), normal(EXPERTS, WIDTH, seed=2).to(dtype)
    layer = fused_experts(ups, downs, biases, Activation("silu"), dtype).to(device)

    def inputs(rows, seed):
        weights, index = normal(rows, EXPERTS, seed=seed).softmax(-1).topk(2)
        return [normal(rows, WIDTH, seed=seed).to(device, dtype), index.to(device), weights.to(device)]

    def expected(x, index, weights):
        y = 0
        for e in range(EXPERTS):
            gate, up = (x.cpu().double() @ exact(ups[e]).T + biases[0][e]).chunk(2, -1)
            share = (weights * (index == e)).sum(-1, keepdim=True).cpu()
            y += share * (functional.silu(gate) * up @ exact(downs[e]).T + biases[1][e])
        return y

    return layer, inputs, expected


def captured(function, device):
    if device == "cpu":
        return Recorder().capture(function, None)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", [linear_case, experts_case])
def test_a_layer_compiles_once_and_is_captured(case, device):
    torch.compiler.reset()
    layer, inputs, expected = case(device, torch.bfloat16)
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    with torch.inference_mode() if device == "cuda" else torch.no_grad():  # the stand-in needs decomposed operators
        first = inputs(7, 0)
        for each in first:
            torch._dynamo.mark_dynamic(each, 0)
        assert_near(compiled(*first), expected(*first))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_near(compiled(*inputs(5, 1)), expected(*inputs(5, 1)))
            # vLLM captures linear layers compiled, and experts as they are. The CPU's stand-in sees only operators.
            for function in (compiled, layer) if device == "cuda" else (layer,):
                static, results = inputs(7, 2), []
                function(*static)
                replay = captured(lambda: results.append(function(*static)), device)  # noqa: B023
                replay()
                for old, new in zip(static, inputs(7, 3), strict=True):
                    old.copy_(new)
                replay()
                assert_near(results[0], expected(*static))


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8_tensor", "fp8_block", "fp8_row", "mxfp6", "amxfp4"])
def test_parts_of_one_scheme_are_one_matmul_with_their_own_scales(scheme):
    weights = parts([scheme] * 3)
    layer = fused_linear(weights, torch.float32)
    assert isinstance(layer, JoinedLinear)
    torch.testing.assert_close(layer(torch.eye(WIDTH)).T.double(), exact(weights), rtol=2**-22, atol=0)


def test_parts_of_different_schemes_keep_them():
    weights, x, bias = parts(["nvfp4", None, "mxfp4"]), normal(3, WIDTH), normal(256)
    assert_near(fused_linear(weights, torch.float32)(x, bias), x.double() @ exact(weights).T + bias)


@pytest.mark.parametrize("schemes", [("mxfp4", "mxfp4"), ("fp8_tensor", "fp8_tensor"), ("mxfp6", None), (None, None)])
def test_experts_of_any_schemes(schemes):
    layer, inputs, expected = experts_case("cpu", torch.float32, schemes)
    assert_near(layer(*inputs(9, 0)), expected(*inputs(9, 0)))


def test_an_unknown_activation_is_refused():
    with pytest.raises(nf.UnavailableError, match="activation situ"):
        Activation("situ")


def test_the_benchmark_checks_its_results():
    from serving_gpu import measure

    rows = measure("cpu", 128, (1, 3), lambda function, inputs: function(inputs[-1]).numel())
    assert [row.cells()[-1].endswith("met") for row in rows] == [True] * 6
