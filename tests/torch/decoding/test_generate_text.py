"""`generate_text`, against greedy decoding by hand and transformers' own sampling."""

import copy
import math

import peft
import pytest
import tiny_models
import torch
from decoding_support import LETTERS, continuation, ids, make_tokenizer
from tokenizers import decoders

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.torch.decoding.models import without_cudnn_attention
from narrowfloat.torch.decoding.streaming import TextStream


@pytest.fixture(scope="module")
def llama():
    return tiny_models.build("llama", torch.float32, initializer_range=0.1)


@torch.no_grad()
def likeliest(model, tokens, count):
    """Greedy decoding without transformers' `generate`."""
    for _ in range(count):
        tokens = [*tokens, int(model(torch.tensor([tokens])).logits[0, -1].argmax())]
    return tokens[-count:]


def spelled(tokens):
    return "".join(LETTERS[token - 3] for token in tokens if token > 2)


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 0.1},
        {"no_repeat_ngram_size": 1, "encoder_repetition_penalty": 9.0},
        {"suppress_tokens": list(range(3, 150))},
        {"begin_suppress_tokens": list(range(3, 150)), "forced_eos_token_id": 5},
        {"bad_words_ids": [[token] for token in range(3, 150)]},
        {"sequence_bias": [[[7], 50.0]]},
        {"penalty_alpha": 0.6, "top_k": 4},
        {"do_sample": True, "min_p": 0.9, "typical_p": 0.1, "eta_cutoff": 0.5, "top_k": 2},
        {"num_return_sequences": 3},
        {"num_beams": 4, "num_beam_groups": 2, "guidance_scale": 3.0},
        {"max_time": 1e-9, "max_length": 5, "stop_strings": ["a"], "token_healing": True},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_the_generation_config_has_no_say_in_the_choice_of_tokens(llama, settings):
    model, tokenizer, prompt = copy.deepcopy(llama), make_tokenizer(), [1, *ids("Hi")]
    torch.manual_seed(3)
    sampled = continuation(model, prompt, 12, do_sample=True, top_k=0)
    config = model.generation_config
    vars(config).update(settings)
    before = copy.deepcopy(vars(config))
    assert nft.generate_text(model, tokenizer, "Hi", max_tokens=12) == spelled(likeliest(model, prompt, 12))
    assert nft.generate_text(model, tokenizer, "Hi", max_tokens=12, temperature=1, seed=3) == sampled
    assert model.generation_config is config and vars(config) == before


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: nft.add_lora(model, init_lora_weights=False, lora_dropout=0.5),
        lambda model: nft.add_lora(model, init_lora_weights=False, lora_dropout=0.5, task_type="CAUSAL_LM"),
        lambda model: peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
        lambda model: torch.compile(model, backend=lambda graph, _: graph),
    ],
    ids=["lora", "lora for a task", "prompt tuning", "compiled"],
)
@torch.compiler.set_stance("force_eager")
def test_a_wrapped_model_in_training_mode_takes_the_likeliest_token_too(llama, wrap):
    inner = copy.deepcopy(llama)
    config, model = inner.generation_config, wrap(inner).eval()
    expected = likeliest(model, [1, *ids("Hi")], 8)
    config.suppress_tokens = expected
    model.train()
    inner.model.norm.eval()
    modes = [module.training for module in model.modules()]
    assert nft.generate_text(model, make_tokenizer(), "Hi", max_tokens=8) == spelled(expected)
    assert [module.training for module in model.modules()] == modes
    assert inner.generation_config is config and config.suppress_tokens == expected


@pytest.mark.parametrize("owner", ["tokenizer", "config", "generation config"])
def test_every_end_token_stops_generation(llama, owner):
    model, tokenizer = copy.deepcopy(llama), make_tokenizer()
    tokens = likeliest(model, [1, *ids("Hi")], 12)
    end = next(token for token in tokens if token != tokens[0])
    tokenizer.add_special_tokens({"extra_special_tokens": [spelled([end])]})
    model.generation_config.min_new_tokens = 12
    if owner == "tokenizer":
        tokenizer.eos_token = spelled([end])
    else:
        (model.config if owner == "config" else model.generation_config).eos_token_id = [2, end]
    assert nft.generate_text(model, tokenizer, "Hi", max_tokens=12) == spelled(tokens[: tokens.index(end)])


def test_streaming_keeps_indentation_and_characters_that_span_tokens(llama):
    pieces = ["x", "\n", "▁▁y", "<0xC3>", "<0xA9>"]
    tokenizer = make_tokenizer(pieces)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.backend_tokenizer.decoder = decoders.Sequence(steps)  # as Llama 2 decodes
    script, received = iter([3, 4, 5, 6, 7, 2]), []

    def say_next(module, inputs, logits):
        logits[..., next(script)] = 1e4

    with llama.lm_head.register_forward_hook(say_next):
        text = nft.generate_text(llama, tokenizer, "x", on_text=received.append)
    assert (text, received) == ("x\n  yé", ["x", "\n", "  y", "é"])


def test_text_arrives_while_the_model_runs_and_stops_at_the_end_of_its_context(llama):
    model, events = llama, []
    tokenizer = make_tokenizer([f"{letter} " for letter in LETTERS[1:]] + ["x"])
    with model.register_forward_hook(lambda *_: events.append(None)):
        text = nft.generate_text(model, tokenizer, "x" * 37, on_text=events.append)
    assert events.count(None) == 64 - 38
    assert events.index(next(filter(None, events))) < 20, events
    assert "".join(filter(None, events)) == text


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "has 0 tokens"),
        ("x" * 64, {}, "the 64 that the model takes"),
        ("\udcff", {}, "Unicode"),
        ("字", {}, "token 160"),
        ("x", {"max_tokens": 0}, "max_tokens is 0"),
        ("x", {"temperature": math.nan}, "temperature is nan"),
        ("x", {"temperature": 1, "top_p": 0}, "top_p is 0"),
        ("x", {"top_k": 5}, "no effect"),
    ],
)
def test_generate_text_refuses(llama, prompt, options, message):
    with pytest.raises(nf.Error, match=message):
        nft.generate_text(llama, make_tokenizer([*LETTERS, "字"], False), prompt, **options)


def test_a_text_that_ends_inside_a_character_keeps_the_characters_before_it():
    tokenizer, received = make_tokenizer(["<0x0A>", "<0xC3>", "<0xA9>"]), []
    tokenizer.backend_tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    for on_text in (None, received.append):
        stream = TextStream(tokenizer, on_text)
        for token in (3, 4, 5, 4):
            stream.put(token)
        assert stream.end() == "\né\ufffd"
    assert received == ["\n", "é", "\ufffd"]


def test_nothing_follows_the_end_token_if_transformers_stops_late(llama, monkeypatch):
    model = copy.deepcopy(llama)
    tokens = likeliest(model, [1, *ids("Hi")], 12)
    model.config.eos_token_id = end = next(token for token in tokens if token != tokens[0])
    generate = type(model).generate

    def generate_past_the_end(self, *, generation_config, **options):
        generation_config.eos_token_id = None
        return generate(self, generation_config=generation_config, **options)

    monkeypatch.setattr(type(model), "generate", generate_past_the_end)
    text = nft.generate_text(model, make_tokenizer(), "Hi", max_tokens=12, decoder="eager")
    assert text == spelled(tokens[: tokens.index(end) + 1])


def test_overlapping_calls_keep_cudnn_attention_off_and_then_restore_it():
    first, second = without_cudnn_attention(), without_cudnn_attention()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    second.__exit__(None, None, None)
    assert torch.backends.cuda.cudnn_sdp_enabled()
