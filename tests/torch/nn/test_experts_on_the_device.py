"""`Experts` on a GPU, where a few tokens are not sorted by expert."""

import math

import pytest
import torch
from torch.nn import functional

import narrowfloat as nf
import narrowfloat.torch as nft

pytestmark = pytest.mark.gpu


def gated(x):
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


@pytest.mark.parametrize("tokens", [1, 5, 40])
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "fp8_block", "mxfp6"])
@pytest.mark.parametrize("inputs", [{"gate_up_proj": 192}, {"gate_proj": 96, "up_proj": 96}], ids=["joined", "apart"])
@torch.no_grad()
def test_each_token_gets_its_own_experts(inputs, scheme, tokens, monkeypatch):
    torch.manual_seed(0)
    shapes = {name: (6, rows, 160) for name, rows in inputs.items()} | {"down_proj": (6, 160, 96)}
    layers = {
        name: nft.GroupedLinear(
            nf.quantize(torch.randn(shape).cuda() / 10, scheme), torch.randn(shape[:2]).cuda().half()
        )
        for name, shape in shapes.items()
    }
    x, index, weights = (
        torch.randn(tokens, 160).cuda().half(),
        torch.randint(6, (tokens, 3)).cuda(),
        torch.rand(tokens, 3).cuda(),
    )
    index[0, :2], weights[0, :2] = torch.tensor([6, -1]), math.nan

    def project(name, x, expert):
        return nf.dequantize(layers[name].weight.value)[expert] @ x + layers[name].bias[expert]

    expected = torch.zeros(tokens, 160, device="cuda")
    for token, slot in ((index >= 0) & (index < 6)).nonzero().tolist():
        hidden = torch.cat([project(name, x[token].float(), index[token, slot]) for name in inputs])
        expected[token] += weights[token, slot] * project("down_proj", gated(hidden), index[token, slot])
    if tokens <= 5 and scheme != "mxfp6":
        monkeypatch.setattr(torch, "sort", None)
    experts = nft.Experts(layers, gated)
    for _ in range(2):  # the second call uses cached launches
        torch.testing.assert_close(experts(x, index, weights).float(), expected, rtol=0.01, atol=0.02)
