"""Compiled graphs and CUDA graphs on a GPU."""

import pytest
import torch
from compiling_cases import Calls, Model, assert_same, compiled, normal, with_gradients
from torch import nn
from torch._dynamo.utils import counters

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.ops.eager import operands

pytestmark = pytest.mark.gpu
DEVICE = "cuda"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def values(*shape, seed=0):
    return normal(*shape, seed=seed).to(DEVICE, torch.bfloat16)


def layers():
    first, second = (nf.quantize(values(512, 512) / 16, scheme) for scheme in ("nvfp4", "fp8_row"))
    return nn.Sequential(nft.Linear(first, values(512)), nn.ReLU(), nft.Linear(second))


def test_results_have_the_promised_strides():
    x = values(128, 512)
    with Calls() as calls:
        for scheme in ("nvfp4", "fp8_row"):
            rows, columns = nf.quantize_both(x, scheme)
            nf.linear(x[:1], rows), nf.linear(rows, rows, out_dtype="bfloat16"), nf.dequantize(columns)
    for operator, arguments in calls.seen:
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


def test_a_compiled_graph_describes_each_weight_once(monkeypatch):
    model, x, described, describe = layers(), values(1, 512), [], operands._describe
    with torch.inference_mode():
        ours, expected = compiled(model, "inductor"), model(x)
        assert_same(ours(x), expected)
        monkeypatch.setattr(operands, "_describe", lambda *arguments: described.append(1) or describe(*arguments))
        assert_same(ours(x), expected)
    assert not described


def test_reduce_overhead_reads_the_weights_where_they_lie():
    model = layers()
    ours = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for step in range(5):
            model[0].weight.tensor_scale.view(torch.float32).mul_(1.5)
            x = values(1, 512, seed=step)
            assert_same(ours(x).clone(), model(x))
    assert not counters["inductor"]["cudagraph_skips"]
    assert counters["inductor"]["cudagraph_recorded_non_static_inputs"] == 1


def test_reduce_overhead_passes_gradients():
    model = layers()
    ours = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for step in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        x = values(8, 512, seed=step).requires_grad_()
        assert_same(with_gradients(ours, x), with_gradients(model, x))
    assert not counters["inductor"]["cudagraph_skips"]


def test_reduce_overhead_reads_a_seed_afresh():
    def function(x, seed):
        return nf.linear(x, nf.quantize(x, "nvfp4", rounding="stochastic", seed=seed))

    ours, x = torch.compile(function, fullgraph=True, mode="reduce-overhead"), values(128, 512)
    for step in range(4):
        seed = torch.tensor(step, device=DEVICE)
        assert_same(ours(x, seed).clone(), function(x, seed))
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_cuda_graph_replays_the_modules(is_compiled):
    model, tokens = Model().to(DEVICE), torch.arange(8, device=DEVICE)
    ours = compiled(model) if is_compiled else model
    with torch.no_grad():
        ours(tokens)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = ours(tokens)
        tokens += 7
        graph.replay()
        assert_same(y, model(tokens))


def test_modules_compile_with_inductor():
    model = Model().to(DEVICE)
    ours = compiled(model, "inductor", dynamic=True)
    for rows in (5, 9):
        tokens = torch.arange(rows, device=DEVICE)
        found, expected = (with_gradients(f, tokens, learners=model.parameters()) for f in (ours, model))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=0.1)
    assert counters["stats"]["unique_graphs"] == 1


def test_autocast_applies_in_a_compiled_graph():
    model, x = layers(), values(8, 512).float()
    with torch.autocast(DEVICE, torch.bfloat16):
        found, expected = compiled(model)(x), model(x)
    assert found.dtype == torch.bfloat16
    assert_same(found, expected)
