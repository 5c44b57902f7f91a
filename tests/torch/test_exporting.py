"""Packed models in onnxruntime and ExecuTorch, and the decompositions that take them there, against our back ends."""

import math
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from export_size import export, file_bytes, run, weight_bytes
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.ops.torch import decompositions

RUNTIMES = ["onnx", "executorch"]
SCHEMES = [
    *nf.SCHEMES,
    "float6_e3m2fn/4x8/float16/tensor",
    "float8_e4m3fnuz/allx3/bfloat16",
    "float4_e2m1fn/allxall/float32/signed",
]


class Decomposed(TorchFunctionMode):
    """Runs each operator's decomposition on real tensors, which is much faster than exporting it."""

    n_calls = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if getattr(function, "namespace", None) == "narrowfloat":
            self.n_calls += 1
            function = decompositions.DECOMPOSITIONS[function.__name__.removesuffix(".default")]
        return function(*arguments, **keywords or {})


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def decomposed(function, *arguments):
    with FlopCounterMode(display=False), Decomposed() as mode:  # any dispatch mode traces
        result = function(*arguments)
    assert mode.n_calls
    return result


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def awkward():
    """Rows of every magnitude, of ties, of values beside the scale rules' thresholds, and of special values."""
    x = normal(40, 70) * torch.logspace(-44, 37, 40)[:, None]
    ties = torch.arange(-35, 35) / 8 * 2.0 ** torch.arange(-3, 3)[:, None]
    edges = torch.tensor([1, 1.5, 1.75, 1.875, 1.9375]).repeat_interleave(3)[:, None] * 2.0 ** -torch.arange(70)
    edges = edges.nextafter(edges * torch.tensor([0, 1, 2]).repeat(5)[:, None])
    special = normal(6, 70)
    special[0], special[1] = 0.0, -0.0
    special[2:, 3] = torch.tensor([math.nan, math.inf, -math.inf, torch.finfo().max])
    return torch.cat([x, ties, edges, special])


def parts(q):
    scales = q.scales.data if isinstance(q.scales, nf.Array) else q.scales
    return [each for each in (q.elements.data, scales, q.tensor_scale) if each is not None]


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_decomposed_quantizers_give_the_reference_bytes(scheme, reference):
    rules = [rule for rule in nf.scheme(scheme).rules if rule not in ("search", "four_over_six")]
    cases = [(awkward(), {"scale_rule": rule}) for rule in rules]
    for x, options in [*cases, (normal(3, 130, 35), {"axis": -2}), (normal(33, 2, 5), {"axis": 0}), (normal(9), {})]:
        q = nf.quantize(x, scheme, **options)
        assert_equal(parts(decomposed(lambda x, options=options: nf.quantize(x, scheme, **options), x)), parts(q))
        assert_equal(decomposed(nf.dequantize, q), nf.dequantize(q))


@pytest.mark.parametrize("dtype", [each for each in nf.DTYPES.values() if each.is_narrow], ids=str)
def test_every_code_and_every_bfloat16(dtype):
    codes = nf.Array.from_codes(torch.arange(1 << dtype.bits).byte(), dtype)
    assert_equal(decomposed(nf.dequantize, codes), torch.from_numpy(codes.to_numpy().astype(np.float32)))
    if dtype.signed:
        x = torch.arange(1 << 16).short().view(torch.bfloat16)
        assert_equal(decomposed(nf.cast, x, dtype).data, nf.cast(x, dtype).data)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_floats_are_rebuilt_from_their_bits(dtype):
    bits = torch.arange(1 << 16).short() if dtype.itemsize == 2 else awkward().view(torch.int32)
    assert_equal(decomposed(torch.ops.narrowfloat.from_bits.default, bits, dtype), bits.view(dtype))


W, STACK = nf.quantize(normal(24, 70), "nvfp4"), nf.quantize(normal(4, 24, 70), "mxfp6")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nf.linear(x.bfloat16()[None], W, normal(24), out_dtype="float32"),
        lambda x: nf.linear(x.reshape(2, 3, 70), W, activations="fp8_block"),
        lambda x: nf.linear(nf.quantize(x, "fp8_tensor", scales=torch.full((1, 1), 0.01)), W),
        lambda x: nf.linear(nf.quantize(x, "nvfp4", tensor_scale=nf.tensor_scale([x, x * 3], "nvfp4")), W),
        lambda x: nf.matmul(x, W.T),
        lambda x: nf.matmul(x, STACK.T, activations="mxfp4"),
        lambda x: nf.matmul(W, x.T, activations="mxfp8"),
        lambda x: nf.grouped_linear(x, STACK, torch.tensor([1, 3, 3, 4, 5]), normal(4, 24)),
    ],
)
def test_decomposed_matmuls(function):
    torch.testing.assert_close(decomposed(function, normal(6, 70)), function(normal(6, 70)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale_rule": "search"}, "scale_rule='search' cannot be exported.*use 'even'"),
        ({"rounding": "up"}, "rounding='up' cannot be exported"),
        ({"layout": "cublas"}, "cublas layout cannot be exported"),
        ({"transform": "hadamard"}, "Hadamard transform cannot be exported"),
    ],
)
def test_what_has_no_decomposition_is_refused_only_when_lowered(options, message):
    model, x = Call(lambda x: nf.dequantize(nf.quantize(x, "mxfp4", **options))), normal(4, 64)
    program = torch.export.export(model, (x,))
    assert_equal(program.module()(x), model(x))
    with pytest.raises(ValueError, match=message):
        program.run_decompositions()


def test_only_lowering_replaces_the_operators():
    def operators(graph):
        return [str(node.target) for node in graph.nodes if "narrowfloat" in str(node.target)]

    def record(module, _):
        compiled.extend(operators(module.graph))
        return module

    layer, x, compiled = nft.Linear(W), normal(6, 70), []
    torch.compile(layer, backend=aot_autograd(fw_compiler=record), fullgraph=True)(x)
    assert compiled == ["narrowfloat.linear.default"]
    program = torch.export.export(layer, (x,), strict=True)
    assert "narrowfloat.linear.default" in operators(program.run_decompositions({}).graph)
    assert not operators(program.run_decompositions().graph)


class Mixture(nn.Module):
    """Has each kind of packed module, tied weights, and each width of element."""

    def __init__(self):
        super().__init__()
        self.embedding = nft.Embedding(nf.quantize(normal(4000, 256), "mxfp8"))
        self.head = nft.Linear(self.embedding.weight)
        self.first = nft.Linear(nf.quantize(normal(70, 256) / 16, "fp8_row"), normal(70))
        self.second = nft.Linear(nf.quantize(normal(130, 70) / 8, "fp8_block"))
        up, down = nf.quantize(normal(3, 32, 130) / 8, "nvfp4"), nf.quantize(normal(3, 256, 32) / 8, "mxfp6")
        self.experts = nft.Experts({"up_proj": nft.GroupedLinear(up), "down_proj": nft.GroupedLinear(down)}, torch.relu)

    def forward(self, tokens, experts, x):
        hidden = self.second(self.first(self.embedding(tokens)))
        quantized = [part for scheme in ("mxfp4", "fp8_row") for part in parts(nf.quantize(x, scheme))]
        return self.head(self.experts(hidden, experts, hidden[:, :2])), *quantized


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_packed_modules_run_without_us(runtime, tmp_path, reference):
    model, rows = Mixture().eval(), {0: torch.export.Dim("rows", min=2, max=64)}
    example = torch.arange(3), torch.zeros(3, 2, dtype=torch.int64), torch.zeros_like(awkward())
    path = export(model, example, runtime, tmp_path, dynamic_shapes=(rows, rows, None))
    inputs = torch.tensor([3999, 0, 7, 7, 512]), torch.tensor([[2, 0], [1, 2], [-1, 0], [0, 3], [2, 1]]), awkward()
    (logits, *quantized), expected = run(path, inputs), model(*inputs)
    torch.testing.assert_close(logits, expected[0], rtol=1e-4, atol=1e-4)
    assert_equal(quantized, list(expected[1:]))
    if runtime == "executorch":
        assert file_bytes(path) < 1.2 * weight_bytes(model)
        return
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    assert sum(len(each.raw_data) for each in graph.initializer) < weight_bytes(model) + 12_000  # for the tables
    fp8 = [tuple(each.dims) for each in graph.initializer if each.data_type == onnx.TensorProto.FLOAT8E4M3FN]
    assert sorted(fp8) == [(70, 256), (130, 70)]
    assert [node.op_type for node in graph.node].count("DequantizeLinear") == 2


INDUCTOR_LAST = """
import sys
import torch
import narrowfloat as nf, narrowfloat.torch

assert "torch._inductor.decomposition" not in sys.modules
q, x = nf.quantize(torch.randn(8, 32), "nvfp4"), torch.randn(3, 32)
found = torch.compile(lambda x: (nf.linear(x, q), nf.dequantize(q)), fullgraph=True)(x)
assert torch.equal(found[0], nf.linear(x, q)) and torch.equal(found[1], nf.dequantize(q))
"""


def test_inductor_keeps_the_operators_if_it_is_imported_after_them(tmp_path):
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", INDUCTOR_LAST], env=environment, check=True)
