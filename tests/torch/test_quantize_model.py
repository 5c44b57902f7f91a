"""`quantize_model`: which modules it packs, and what they then compute."""

import copy

import pytest
import tiny_models
import torch
from torch import nn

import narrowfloat as nf
import narrowfloat.torch as nft


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def dequantized_twin(model, packed):
    """`model`, given the values of the `packed` one's weights."""
    state = model.state_dict()
    for name, weight in packed.named_modules(remove_duplicate=False):
        if isinstance(weight, nft.PackedWeight):
            owner = model.get_submodule(name.rsplit(".", weight.ndim - 1)[0])
            is_transposed = getattr(owner, "is_transposed", False) or type(owner).__name__ == "Conv1D"
            target = state[name.removesuffix(".weight") if weight.ndim == 3 else name]
            target.copy_(weight.dequantize().mT if is_transposed else weight.dequantize())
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


def test_a_language_model_that_would_stay_mostly_unpacked_is_refused_until_those_weights_are_excluded():
    model = tiny_models.build("xlnet", d_model=64, d_inner=64, n_layer=1, n_head=2, d_head=32, vocab_size=64)
    with pytest.raises(
        nf.InvalidValueError, match=r"XLNetRelativeAttention.*exclude=\['transformer.layer.\*.rel_attn'"
    ):
        nft.quantize_model(model, "mxfp4")
    assert len(nft.quantize_model(model, "mxfp4", exclude=["transformer.layer.*.rel_attn"]).quantized) == 2
