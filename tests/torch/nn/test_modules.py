"""Packed modules, run eagerly, against torch's own modules on the dequantized weights."""

import copy
import io
import subprocess
import sys

import pytest
import tiny_models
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


def dequantized_twin(model, packed):
    """`model`, given the values of the `packed` one's weights."""
    state = model.state_dict()
    for name, weight in packed.named_modules(remove_duplicate=False):
        if isinstance(weight, nft.PackedWeight):
            owner = model.get_submodule(name.rsplit(".", weight.ndim - 1)[0])
            is_turned = getattr(owner, "is_transposed", False) or type(owner).__name__ == "Conv1D"
            target = state[name.removesuffix(".weight") if weight.ndim == 3 else name]
            target.copy_(weight.dequantize().mT if is_turned else weight.dequantize())
    return model


@pytest.mark.parametrize(
    ("model_type", "include"),
    [
        *((name, []) for name in ("llama", "gpt2", "falcon", "gpt_oss", "mixtral", "deepseek_v3", "t5", "bert", "vit")),
        *((name, ["lm_head"]) for name in ("llama", "gpt2", "gemma2")),
    ],
    ids=str,
)
def test_quantize_model_computes_what_its_weights_say(model_type, include):
    model = tiny_models.build(model_type, torch.float32)
    packed = copy.deepcopy(model)
    report = nft.quantize_model(packed, "nvfp4", include=include)
    assert not any(type(packed.get_submodule(name)) is nn.Linear for name in report.quantized)
    assert {
        name.rpartition(".")[0] for name, each in packed.named_parameters() if each.ndim > 1 and "bias" not in name[-4:]
    } <= {*report.skipped}
    original = tiny_models.run(model)
    expected = tiny_models.run(dequantized_twin(model, packed))
    torch.testing.assert_close(tiny_models.run(packed), expected, rtol=1e-3, atol=1e-4)
    assert not torch.allclose(original, expected, rtol=1e-3, atol=1e-4)


def test_tied_weights_are_packed_together_or_not_at_all():
    model = tiny_models.build("llama", tie_word_embeddings=True)
    report = nft.quantize_model(copy.deepcopy(model), "mxfp4", include="embed_tokens", exclude=["lm_head", "layers.0"])
    assert (report.skipped["model.embed_tokens"], report.skipped["lm_head"]) == ("tied to lm_head", "excluded")
    assert len(report.quantized) == 7 and "skipped model.layers.*.mlp.up_proj: excluded" in str(report)
    nft.quantize_model(model, "mxfp4", include="lm_head")
    model = copy.deepcopy(model).float()
    assert model.lm_head.weight is model.model.embed_tokens.weight and isinstance(model.lm_head, nft.Linear)


def test_conv1d_has_a_scale_for_each_output_and_fused_layers_share_a_tensor_scale():
    gpt2, llama = tiny_models.build("gpt2"), tiny_models.build("llama", torch.float32)
    nft.quantize_model(gpt2, "fp8_row")
    assert gpt2.transformer.h[0].attn.c_attn.weight.scales.shape == (3 * 128, 1)
    nft.quantize_model(llama, "nvfp4")
    attention = llama.model.layers[0].self_attn
    q, k, v, o = (float(getattr(attention, f"{name}_proj").weight.value.tensor_scale) for name in "qkvo")
    assert q == k == v != o


def test_what_is_skipped_in_an_ordinary_model_and_why():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    twice, hooked = nn.Linear(32, 32), nn.Linear(32, 32)
    hooked.register_forward_hook(lambda *_: None)
    block = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(32, 32))
    model = nn.Sequential(twice, Doubling(32, 32), hooked, nn.Conv1d(4, 4, 1), block, twice, normed).eval()
    x = torch.randn(2, 4, 32)
    with torch.no_grad():
        expected, report = model(x), nft.quantize_model(model, "mxfp8")
        torch.testing.assert_close(model(x), expected, rtol=0.1, atol=0.1)
    assert report.quantized == ("0", "5", "4.linear1", "4.linear2") and model[0] is model[5]
    assert {*"1236", "4.self_attn", "4.self_attn.out_proj"} <= report.skipped.keys()


def test_a_layer_is_kept_if_packing_would_drop_a_part_of_it():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))
    model[0].register_buffer("mask", torch.ones(32))
    model[1].register_full_backward_hook(lambda *_: None)
    model[2].forward = torch.relu
    assert nft.quantize_model(model, "mxfp8").quantized == ("3",)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "1 has NaN or infinity"), ({"exclude": "2"}, "matches no"), ({"exclude": "*"}, "nothing to quantize")],
)
def test_a_refusal_leaves_the_model_as_it_was(options, message):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight.data[3, 3] = torch.nan
    with pytest.raises(nf.Error, match=message):
        nft.quantize_model(model, "nvfp4", **options)
    assert [type(each) for each in model] == [nn.Linear] * 2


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
