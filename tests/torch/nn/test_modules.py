"""Packed modules, run eagerly, against torch's own modules on the dequantized weights."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import narrowfloat as nf
import narrowfloat.torch as nft

SCHEMES = [*nf.SCHEMES, "e4m3fn/16x32/bfloat16", "e2m1/16x16/e4m3fn/tensor"]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def layer(scheme="nvfp4", device="cpu"):
    return nft.Linear.from_module(nn.Linear(96, 40, device=device), scheme)


def bits(module):
    return {name: (each.dtype, each.tolist()) for name, each in module.weight.state_dict().items()}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_linear_and_its_gradients(scheme):
    module, x = layer(scheme), torch.randn(2, 3, 96, requires_grad=True)
    ours, theirs = module(x), functional.linear(x, nf.dequantize(module.weight.value), module.bias)
    torch.testing.assert_close(ours, theirs)
    gradient = torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, module.bias), gradient) for y in (ours, theirs)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_repeated_call_gives_the_bits_of_the_first_whatever_came_between(dtype, has_bias):
    q, bias = nf.quantize(torch.randn(40, 96), "nvfp4"), torch.randn(40) if has_bias else None
    wide = torch.randn(4, 192, dtype=dtype)
    inputs = [wide[0, :96], wide[:, :96], wide[:, 96:].contiguous(), wide[:, :96].contiguous(), wide[:1, 1:97]]
    for x in inputs * 2:
        assert torch.equal(nf.linear(x, q, bias), nf.linear(x, q[:], bias))
    assert nf.linear(inputs[2].float().numpy(), q).shape == (4, 40)


def test_a_repeated_call_on_torch_s_threads_keeps_subnormals_and_survives_a_fork():
    program = """
import os, torch, narrowfloat as nf
q, x = nf.quantize(torch.randn(960, 576), "mxfp4"), torch.randn(1, 576) * 1e-40
torch.set_flush_denormal(True)  # the team's threads inherit it
torch.set_num_threads(3)
torch.ones(1 << 20).sum()
first, again = (nf.linear(x, q).numpy().tobytes() for _ in range(2))
assert first == again and any(first[0::4])
if not os.fork():
    os._exit(nf.linear(x, q).numpy().tobytes() != first)
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8_row", "e4m3fn/16x32/bfloat16"])
def test_no_change_of_dtype_alters_a_code_or_a_scale(scheme):
    module = layer(scheme)
    before = bits(module)
    for change in (nn.Module.half, nn.Module.double, lambda m: m.type(torch.float16), lambda m: m.to(torch.bfloat16)):
        assert bits(change(module)) == before
    assert module.weight.dtype == module.bias.dtype == module(torch.ones(96).bfloat16()).dtype == torch.bfloat16
    assert module.to("meta").weight.elements.is_meta


def test_copies_and_states_are_whole_and_apart():
    module, other, x = layer(), layer(), torch.randn(3, 96)
    with torch.inference_mode():
        expected, different = module(x), other(x)
    torch.save(module, file := io.BytesIO())
    twins = [copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    module.load_state_dict(other.state_dict())
    assert torch.equal(module(x), different) and all(torch.equal(twin(x), expected) for twin in twins)
    module.load_state_dict(twins[0].state_dict(), assign=True)
    assert torch.equal(module(x), expected) and torch.equal(other.share_memory()(x), different)
    other(x.requires_grad_()).sum().backward()


def test_a_state_with_another_meaning_is_refused():
    module = layer("mxfp8")
    before = bits(module)
    with pytest.raises(RuntimeError, match=r"is float8_e4m3fn/1x32.* but the state is float8_e5m2"):
        module.load_state_dict(layer("mxfp8_e5m2").state_dict())
    with pytest.raises(RuntimeError, match=r"holds bits as torch\.uint8, but the state has torch\.bfloat16"):
        module.load_state_dict({name: each.bfloat16() for name, each in layer("mxfp8").state_dict().items()})
    assert bits(module) == before


def test_autocast():
    module, x = layer(), torch.randn(3, 96, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = module(x)
    assert y.dtype == torch.bfloat16
    torch.testing.assert_close(y.float(), module(x), rtol=0.02, atol=0.02)
    y.sum().backward()
    assert x.grad.dtype == module.bias.grad.dtype == torch.float32


@pytest.mark.parametrize("scheme", SCHEMES)
def test_embedding(scheme):
    q, index = nf.quantize(torch.randn(150, 70), scheme), torch.tensor([[149, 0, 17], [128, 17, 3]])
    assert torch.equal(nft.Embedding(q)(index), nf.dequantize(q)[index])
    with pytest.raises(IndexError):
        nft.Embedding(q)(torch.tensor([-1]))


def experts_and_expectation(device):
    shapes = {"gate_proj": (5, 48, 64), "up_proj": (5, 48, 64), "down_proj": (5, 64, 48)}
    weights = {name: nf.quantize(torch.randn(shape, device=device) / 8, "nvfp4") for name, shape in shapes.items()}
    gate, up, down = map(nf.dequantize, weights.values())

    def expectation(x, index, share):
        hidden = functional.silu(torch.einsum("tk,tenk->ten", x, gate[index])) * torch.einsum(
            "tk,tenk->ten", x, up[index]
        )
        return torch.einsum("tek,tenk,te->tn", hidden, down[index], share)

    projections = {name: nft.GroupedLinear(weight) for name, weight in weights.items()}
    return nft.Experts(projections, lambda y: functional.silu(y[:, :48]) * y[:, 48:]), expectation


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_experts_and_their_gradients(device):
    experts, expectation = experts_and_expectation(device)
    x, share = (torch.randn(7, width, device=device, requires_grad=True) for width in (64, 2))
    index = torch.randint(1, 5, (7, 2), device=device)
    ours, theirs = experts(x, index, share), expectation(x, index, share)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    gradients = (torch.autograd.grad(y.square().sum(), (x, share)) for y in (ours, theirs))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_importing_loads_neither_transformers_nor_peft():
    program = "import sys, narrowfloat.torch; print(*{'transformers', 'peft', 'jax'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout.strip() == b""


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "fp8_block"])
def test_moving_to_a_gpu_and_back(scheme):
    module, x = layer(scheme), torch.randn(3, 96)
    expected, before = module(x), bits(module)
    module.to("cuda", torch.bfloat16)
    for _ in range(2):
        with torch.no_grad():
            torch.testing.assert_close(module(x.cuda().bfloat16()).float().cpu(), expected, rtol=0.03, atol=0.03)
    on_gpu = x.cuda().requires_grad_()
    with torch.autocast("cuda", torch.bfloat16):
        module(on_gpu).sum().backward()
    torch.testing.assert_close(on_gpu.grad[0], nf.dequantize(module.weight.value).sum(0), rtol=0.03, atol=0.03)
    assert bits(module.cpu()) == before
