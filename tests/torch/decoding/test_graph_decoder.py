"""The graph decoder, with graphs emulated on the CPU, against one forward pass without a cache."""

import pytest
import tiny_models
import torch
from decoding_support import assert_greedy, generate_tokens, varied_model
from emulated_graphs import emulated_graphs

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.torch.decoding import request
from narrowfloat.torch.decoding.graphs.static_forward import ALSO_TESTED

CAUSAL = [name for name, (auto_class, _) in tiny_models.MODELS.items() if auto_class == "AutoModelForCausalLM"]
WINDOWED = ("mistral", "gemma2", "gemma3_text", "gpt_oss", "phi3", "starcoder2", "mixtral")


@pytest.fixture(autouse=True)
def _graphs_and_a_small_cache(monkeypatch):
    monkeypatch.setattr(request, "_SPARE_TOKENS", 4)
    with emulated_graphs():
        yield


@pytest.mark.parametrize("model_type", [*(name for name in CAUSAL if name != "gpt_neo"), *ALSO_TESTED])
def test_replays_give_the_likeliest_tokens_past_the_window_and_the_first_cache(model_type):
    changes = tiny_models.TEXT | {"eos_token_id": None} if model_type in ALSO_TESTED else {}
    model = varied_model(
        model_type, torch.float32, **changes, **{"sliding_window": 5} if model_type in WINDOWED else {}
    )
    tokens = generate_tokens(model, [5, 6, 7], 20, decoder="graph")
    assert len(tokens) == 20
    assert_greedy(model, [5, 6, 7], tokens, 1e-4)


def test_sampling_and_stopping_are_those_of_the_eager_decoder():
    model, options = varied_model("gpt2", torch.float32), {"temperature": 1.5, "top_p": 0.9, "top_k": 40, "seed": 2}
    tokens = generate_tokens(model, [5], 12, decoder="eager", **options)
    for count in (1, 2, 3, 12):
        assert generate_tokens(model, [5], count, decoder="graph", **options) == tokens[:count]
    model.config.eos_token_id = tokens[6]
    assert generate_tokens(model, [5], 12, **options) == tokens[: tokens.index(tokens[6]) + 1]


class Counting(torch.nn.Module):
    steps = 0

    def forward(self, x):
        self.steps += 1
        return x.roll(self.steps, -1)


class Reading(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: setattr(model.transformer, "drop", Counting()), "keeps state in Python"),
        (lambda model: setattr(model.transformer, "drop", Reading()), "a value was read"),
        (lambda model: model.lm_head.register_forward_hook(lambda *_: None), "lm_head has a hook"),
        (lambda model: setattr(model, "generate", model.generate), "generate method of its own"),
    ],
)
def test_a_step_that_needs_python_runs_eagerly_and_says_why(change, reason):
    model = varied_model("gpt2", torch.float32)
    assert nft.which_decoder(model) == "graph (not fused: gpt2 has no fused step)"
    change(model)
    assert nft.which_decoder(model).startswith("eager") and reason in nft.which_decoder(model)
    with pytest.raises(nf.UnavailableError, match=f"{reason}.*decoder='eager'"):
        generate_tokens(model, [5], 9, decoder="graph")
    if not isinstance(model.transformer.drop, Counting):
        options = {"temperature": 1, "seed": 1}
        assert generate_tokens(model, [5], 9, **options) == generate_tokens(model, [5], 9, decoder="eager", **options)


def test_a_family_that_misreads_a_static_cache_runs_eagerly():
    model = varied_model("gpt_neo", torch.float32, window_size=5)
    assert "gpt_neo may be wrong on a static cache" in nft.which_decoder(model)
    assert_greedy(model, [5], generate_tokens(model, [5], 20), 1e-4)


def test_lora_on_packed_weights_is_replayed():
    model = varied_model("qwen3_moe", torch.float32)
    nft.quantize_model(model, "nvfp4")
    model = nft.add_lora(model, init_lora_weights=False).eval()
    assert nft.which_decoder(model).startswith("graph")
    assert_greedy(model, [5], generate_tokens(model, [5], 8), 1e-4)


@pytest.mark.parametrize("setting", [{"sliding_window": 4}, {"is_causal": False}])
def test_a_setting_that_only_the_dynamic_cache_applies_runs_eagerly(setting):
    assert nft.which_decoder(varied_model("olmo2", torch.float32, **setting)).startswith("eager")
