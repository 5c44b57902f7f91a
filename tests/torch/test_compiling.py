"""Traced calls give the bits of eager ones, which the rest of the suite holds to independent code."""

import gc
import subprocess
import sys

import pytest
import torch
from compiling_cases import SEED, Calls, Model, W, assert_same, compiled, gemms, normal, round_trips, with_gradients
from torch._dynamo.testing import CompileCounterWithBackend
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.ops.eager import operands

HOST, LEARNER = W.to_numpy(), torch.ones(1, requires_grad=True)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_every_call_has_the_shapes_and_strides_that_were_promised():
    x = normal(5, 64)
    with Calls() as calls:
        round_trips(x), gemms(x.requires_grad_(), normal(24).requires_grad_())
        nf.linear(x.detach(), nf.cast(x, "e2m1").to_torch(), out_dtype="e4m3fn")
    for operator, arguments in calls.seen:
        torch.library.opcheck(operator, arguments, test_utils="test_faketensor")
    last_of_each = dict(calls.seen[:-3])
    assert len(last_of_each) == 8
    for operator, arguments in last_of_each.items():
        torch.library.opcheck(operator, arguments)


def test_quantizing_compiles_once_for_any_number_of_rows():
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(round_trips, counter)
    for rows in (130, 133, 256):
        x = normal(rows, 64)
        torch._dynamo.mark_dynamic(x, 0)
        (values, results), (expected_values, expected) = function(x), round_trips(x)
        assert_same(values, expected_values)
        del results[-3], expected[-3]  # it is empty, and its scales may count as transposed or not
        assert_same(results, expected)
    assert counter.frame_count == 1


def test_gemms_and_their_gradients_compile_once():
    def function(x, bias):
        return torch.cat([y.flatten() for y in gemms(x, bias)])

    counter = CompileCounterWithBackend("aot_eager")
    ours = compiled(function, counter, dynamic=True)
    for rows in (5, 6, 33):
        inputs = normal(rows, 64).requires_grad_(), normal(24).requires_grad_()
        torch.testing.assert_close(with_gradients(ours, *inputs), with_gradients(function, *inputs))
    assert counter.frame_count == 1


@pytest.mark.parametrize("scheme", ["fp8_row", "nvfp4"])
def test_all_three_gemms_of_training_trace_in_a_function(scheme):
    class Gemm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            (x_rows, ctx.x), (w_rows, ctx.w) = nf.quantize_both(x, scheme), nf.quantize_both(w, scheme)
            return nf.linear(x_rows, w_rows)

        @staticmethod
        def backward(ctx, gradient):
            rows, columns = nf.quantize_both(gradient, scheme, rounding="stochastic", seed=SEED)
            return nf.matmul(rows, ctx.w), nf.matmul(columns.T, ctx.x)

    counter = CompileCounterWithBackend("aot_eager")
    ours = compiled(lambda x, w: Gemm.apply(x, w), counter, dynamic=True)
    for rows in (40, 57):
        inputs = normal(rows, 64).requires_grad_(), normal(24, 64).requires_grad_()
        assert_same(with_gradients(ours, *inputs), with_gradients(Gemm.apply, *inputs))
    assert counter.frame_count == 1


def test_modules_compile_once_forward_and_backward():
    model, counter = Model(), CompileCounterWithBackend("aot_eager")
    ours = compiled(model, counter, dynamic=True)
    for rows in (5, 9, 40):
        found, expected = (with_gradients(f, torch.arange(rows), learners=model.parameters()) for f in (ours, model))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-2)
    assert counter.frame_count == 1


def test_inductor_agrees_on_every_stride():
    """It asserts them. Nothing here needs a kernel of its own, which would take long to build."""
    layer = nft.Linear(nf.quantize(normal(64, 64), "fp8_row"))

    def function(x):
        y = layer(x.T)
        rows, columns = nf.quantize_both(y, "fp8_group")
        return y, nf.matmul(W, y.detach().T), nf.matmul(columns.T, rows), nf.dequantize(columns), columns.scales

    ours = compiled(function, "inductor", dynamic=True)
    for rows in (130, 200):
        x = normal(64, rows).requires_grad_()
        found, expected = ours(x), function(x)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)
        assert_same(*(torch.autograd.grad(each[0], x, normal(rows, 64)) for each in (found, expected)))


def test_an_operator_keeps_nothing_that_a_cuda_graph_would_own():
    x = normal(5, 64)
    w = nf.quantize(x, "nvfp4")
    with Calls() as calls:
        results = nf.linear(x, w), nf.linear(w, w), nf.matmul(x, w.T)
    memory = [StorageWeakRef(each.untyped_storage()) for each in pytree.tree_leaves((x, w, results))]
    del x, w, results, calls
    assert all(each.expired() for each in memory)


def test_weights_are_static_inputs_and_autocast_applies():
    model, static = Model(), []

    def backend(graph, inputs):
        nodes = graph.graph.find_nodes(op="placeholder")
        static.extend(x for node, x in zip(nodes, inputs, strict=True) if node.meta["tensor_dict"])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    with torch.autocast("cpu", torch.bfloat16):
        found, expected = (f(torch.arange(6)) for f in (compiled(model, backend), model))
    assert found.dtype == torch.bfloat16
    assert_same(found, expected)
    assert_same(*(torch.autograd.grad(y.sum(), list(model.parameters())) for y in (found, expected)))
    parts = {id(part) for name, part in model.named_buffers() if not name.endswith(("format", "_like"))}
    assert parts <= set(map(id, static))


def test_the_backward_pass_keeps_only_the_packed_weight():
    layer, saved = nft.Linear(W), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiled(layer)(normal(5, 64).requires_grad_())
    assert {x.data_ptr() for x in saved} == {x.data_ptr() for x in pytree.tree_leaves(layer.weight.value)}


def test_a_weight_is_described_once_read_afresh_and_not_kept_alive(monkeypatch):
    layer, x, described = nft.Linear(nf.quantize(normal(19, 64), "nvfp4")), normal(5, 64), []
    describe, ours = operands._describe, compiled(layer)
    monkeypatch.setattr(operands, "_describe", lambda *arguments: described.append(1) or describe(*arguments))
    before = ours(x)
    layer.weight.tensor_scale.view(torch.float32).mul_(2)
    assert_same(ours(x), 2 * before)
    assert len(described) == 1

    memory = [StorageWeakRef(part.untyped_storage()) for part in layer.buffers()]
    del layer, ours
    torch.compiler.reset()
    gc.collect()
    assert all(each.expired() for each in memory)


def test_a_quantized_crosses_the_edges_of_graphs():
    def function(x, w):
        q = nf.quantize(x, "mxfp8")
        torch._dynamo.graph_break()
        return nf.matmul(q, w.T)

    ours, x = torch.compile(function, backend="eager"), normal(5, 64)
    for w in (W, nf.quantize(normal(24, 64), "mxfp4"), nf.quantize(normal(24, 64), "mxfp4", axis=0)):
        assert_same(ours(x, w), function(x, w))


def test_eager_calls_bypass_the_operators():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        Model()(torch.arange(4)).sum().backward()
    assert not [event.name for event in profile.events() if "narrowfloat::" in event.name]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nf.linear(x[:, :8], W), "cannot sum 8 values with 64"),
        (lambda x: nf.linear(x, x * LEARNER), "a weight gets no gradient"),
        (lambda x: nf.linear(x, HOST), "is not torch's"),
        (lambda x: nf.quantize(x, "mxfp5"), "unknown scheme 'mxfp5'"),
        (lambda x: nf.quantize(x, "mxfp4", seed=SEED), "a seed has no effect"),
        (lambda x: nf.quantize(x, "nvfp4", tensor_scale=0.0), "tensor_scale is"),
    ],
)
def test_what_is_refused_stays_refused(call, message):
    with pytest.raises(Exception, match=message):
        compiled(call)(normal(5, 64))


FRESH = """
import sys
import narrowfloat as nf
assert "torch" not in sys.modules
import torch

x = torch.linspace(-1, 1, 64)
assert not hasattr(torch.ops.narrowfloat, "cast")
def trip(x): return nf.dequantize(nf.quantize(x, "mxfp4"))
assert torch.equal(torch.compile(trip, fullgraph=True, backend="eager")(x), trip(x))
"""
LOAD = """
import torch, narrowfloat.torch
for name in ("strict", "loose"):
    assert torch.equal(torch.export.load(name + ".pt2").module()(torch.arange(11)), torch.load("expected.pt"))
"""


def test_exported_programs_load_in_a_fresh_process(tmp_path):
    model, rows = Model(), torch.export.Dim("rows", min=2, max=1000)
    for name, strict in (("strict", True), ("loose", False)):
        program = torch.export.export(model, (torch.arange(5),), dynamic_shapes=({0: rows},), strict=strict)
        assert not program.constants.keys() - {name for name, _ in model.named_buffers(remove_duplicate=False)}
        torch.export.save(program, tmp_path / f"{name}.pt2")
    torch.save(model(torch.arange(11)).detach(), tmp_path / "expected.pt")
    subprocess.run([sys.executable, "-c", LOAD], cwd=tmp_path, check=True)


def test_tracing_registers_the_operators_itself():
    subprocess.run([sys.executable, "-c", FRESH], check=True)


def test_tracing_never_reads_sys_modules():
    """Dynamo walks through each dictionary that it meets, and fails if another thread imports something meanwhile."""
    model = Model()

    def function(x, bias, tokens):
        return round_trips(x.detach()), gemms(x, bias), model(tokens), nf.tensor_scale([x.detach()], "nvfp4")

    guards = torch._dynamo.explain(function)(normal(5, 64), normal(24).requires_grad_(), torch.arange(5)).out_guards
    assert guards and not {guard.name for guard in guards if "sys.modules" in guard.name.replace("']", "")}
