"""The fused step is chosen only for a model that it fully understands, and `generate_text` is right either way."""

import dataclasses
import functools
import math

import pytest
import torch
import transformers
from decoding_support import assert_greedy, generate_tokens, varied_model
from torch import nn

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.architectures import FAMILIES
from narrowfloat.torch.decoding import request
from narrowfloat.torch.decoding.fused import prompt

LLAMA_LIKE = [name for name, record in FAMILIES.items() if record.llama_like_classes]


@pytest.mark.parametrize("model_type", LLAMA_LIKE)
def test_llama_like_models_are_fused_through_a_growing_cache_to_the_end_of_the_context(model_type, monkeypatch):
    monkeypatch.setattr(request, "_SPARE_TOKENS", 4)
    monkeypatch.setattr(prompt, "PIECE_TOKENS", 4)
    window = {"sliding_window": 6, "use_sliding_window": True, "max_window_layers": 1} if model_type != "llama" else {}
    model, start = varied_model(model_type, torch.float32, **window), list(range(3, 14))
    nft.quantize_model(model, "nvfp4")
    model(torch.tensor([start]), output_hidden_states=True)  # this leaves transformers' own hooks on the layers
    assert nft.which_decoder(model) == "fused"
    tokens = generate_tokens(model, start, 100)
    assert len(tokens) == 64 - len(start)
    assert_greedy(model, start, tokens, 1e-3)
    options = {"temperature": 1.5, "top_p": 0.9, "seed": 2}
    assert generate_tokens(model, start, 8, **options) == generate_tokens(model, start, 8, decoder="eager", **options)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("settings", "change", "reason"),
    [
        ({"hidden_act": "gelu"}, None, "act_fn is a GELUActivation"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, None, "rotary embedding"),
        ({"is_causal": False}, None, "sets is_causal to False"),
        ({"sliding_window": 4}, None, "sets sliding_window to 4"),
        ({}, lambda model: setattr(model, "lm_head", Doubling(128, 160)), "lm_head is a Doubling"),
        (
            {},
            lambda model: setattr(model.model.layers[1], "input_layernorm", nn.SiLU()),
            "SiLU in place of its RMSNorm",
        ),
        ({}, lambda model: model.model.layers[0].register_forward_pre_hook(lambda *_: None), "layers.0 has a hook"),
        ({}, lambda model: model.model.layers[1].input_layernorm.half(), "both torch.float32 and torch.float16"),
    ],
)
def test_anything_else_runs_the_models_own_code(settings, change, reason):
    model = varied_model("llama", torch.float32, **settings)
    if change:
        change(model)
    assert nft.which_decoder(model).startswith("eager (not fused: ") and reason in nft.which_decoder(model)
    with pytest.raises(nf.UnavailableError, match=reason):
        generate_tokens(model, [5], 4, decoder="fused")


def test_a_setting_that_a_later_transformers_adds_is_declined_unless_it_has_its_default():
    @dataclasses.dataclass(kw_only=True, repr=False)
    class LaterConfig(transformers.LlamaConfig):
        logit_cap: float | None = None

    model = varied_model("llama", torch.float32)
    model.config.__class__ = LaterConfig
    assert nft.which_decoder(model) == "fused"
    model.config.logit_cap = 30.0
    assert "sets logit_cap to 30.0" in nft.which_decoder(model)


def test_a_patched_class_is_declined(monkeypatch):
    model = varied_model("llama", torch.float32)
    kind = type(model.model.norm)
    monkeypatch.setattr(kind, "forward", functools.wraps(kind.forward)(lambda self, x: x))
    assert "LlamaRMSNorm.forward has been replaced" in nft.which_decoder(model)


@pytest.mark.parametrize("decoder", ["fused", "eager"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_logits_are_an_error(decoder, temperature):
    model = varied_model("llama", torch.float32)
    model.model.norm.weight.data[3] = math.nan
    with pytest.raises(nf.InvalidValueError, match="logits are NaN at new token 1"):
        generate_tokens(model, [5], 12, decoder=decoder, temperature=temperature)


def test_an_unknown_decoder_is_refused():
    with pytest.raises(nf.InvalidValueError, match=r"'fast'.*fused"):
        generate_tokens(varied_model("llama", torch.float32), [5], 4, decoder="fast")
