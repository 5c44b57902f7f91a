"""Calls and a model to trace, on the CPU and on a GPU."""

import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import narrowfloat as nf
import narrowfloat.torch as nft

TILES = "float4_e2m1fn/16x16/float8_e4m3fn/tensor"


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


W, STACK = nf.quantize(normal(24, 64), "nvfp4"), nf.quantize(normal(3, 24, 64), "mxfp4")
SEED, OFFSETS = torch.tensor(7), torch.tensor([0, 2, 2, 4])


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def assert_same(found, expected):
    """Bytes, and everything that says what they mean."""
    (found, found_tree), (expected, expected_tree) = pytree.tree_flatten(found), pytree.tree_flatten(expected)
    assert found_tree == expected_tree
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def with_gradients(function, *inputs, learners=()):
    y = function(*inputs)
    learners = [each for each in (*inputs, *learners) if each.requires_grad]
    return y, torch.autograd.grad(y, learners, normal(*y.shape, seed=5).to(y))


def quantizations(x):
    stack = x.reshape(x.shape[0], 4, 16)
    per_matrix = x.new_ones(x.shape[0])
    return [
        nf.cast(x, "e2m1", rounding="stochastic", seed=2**64 - 3).T,
        nf.cast(x[:, :7], nf.float6_e3m2fn, packed=False),
        nf.cast(x[0, 0], torch.float8_e5m2, saturate=False),
        nf.quantize(x.T, "mxfp6", rounding="stochastic", seed=SEED),
        nf.quantize(x, nf.amxfp4, axis=0).T,
        nf.quantize(x, "mxfp4", axis=0, layout="aiter", scale_rule="floor"),
        nf.quantize(x, TILES, layout="cublas", transform=nf.Hadamard(2**63 + 1), tensor_scale=0.1),
        nf.quantize(x, "nvfp4", tensor_scale=nf.tensor_scale([x, 3 * x], "nvfp4")),
        nf.quantize(x, "mxfp8", scales=nf.quantize(2 * x, "mxfp8").scales),
        nf.quantize(stack, "nvfp4", tensor_scale=per_matrix),
        nf.quantize(stack, "fp8_tensor", scales=per_matrix[:, None, None]),
        nf.quantize(stack[..., :5], TILES, axis=0),
        nf.quantize(x[0, 0], "mxfp4"),
        *nf.quantize_both(x, "fp8_group"),
        *nf.quantize_both(x, "nvfp4", transform="hadamard", rounding="stochastic", seed=SEED),
        *nf.quantize_both(x[:0], "mxfp8"),
        *nf.quantize_both(stack, "mxfp8", store_transposed=False, layout="cublas"),
    ]


def round_trips(x):
    results = quantizations(x)
    return [nf.dequantize(q, torch.bfloat16) for q in results], results


def gemms(x, bias, w=W, stack=STACK):
    return [
        nf.linear(x, w, bias),
        nf.linear(x[None], w, activations=nf.fp8_row, out_dtype="bfloat16"),
        nf.linear(x[0], w.elements, accumulate="float32"),
        nf.matmul(x, stack.T),
        nf.matmul(w, x.T),
        nf.matmul(w, x[0]),
        nf.grouped_linear(x, stack, OFFSETS, bias),
        nf.grouped_linear(x, stack, [0, 1, 2, 3], bias.expand(3, 24), activations="mxfp8"),
    ]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "narrowfloat":
            self.seen.append((operator, arguments))
        return operator(*arguments, **keywords or {})


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nft.Embedding(nf.quantize(normal(50, 64), "fp8_row"))
        self.first = nft.Linear(nf.quantize(normal(64, 64) / 8, "nvfp4"), normal(64))
        up = nft.GroupedLinear(STACK, normal(3, 24))
        down = nft.GroupedLinear(nf.quantize(normal(3, 64, 24), "fp8_block"))
        self.experts = nft.Experts({"up_proj": up, "down_proj": down}, nn.ReLU())
        self.head = nft.Linear(self.embedding.weight)

    def forward(self, tokens):
        x = self.first(self.embedding(tokens))
        return self.head(self.experts(x, torch.stack([tokens % 3, tokens % 2], 1), x[:, :2]))
