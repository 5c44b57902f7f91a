"""`generate` and `compare --text`, against stock transformers on the expanded checkpoint."""

import copy
import json
import math
import shutil
import subprocess
import sys

import peft
import pytest
import tiny_models
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from typer.testing import CliRunner

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint
from narrowfloat.cli import app

LETTERS = [chr(code) for code in (*range(32, 127), *range(0x410, 0x44E))]
TEXT = "The quick brown fox jumps over the lazy dog. " * 3
TEMPLATE = "<s>[{{ messages[0].content }}]{% if add_generation_prompt %}={% endif %}"


def make_tokenizer(letters=LETTERS, adds_start=True, **options):
    """One token for each letter, after the three special ones."""
    inner = Tokenizer(models.BPE({text: i for i, text in enumerate(["<pad>", "<s>", "</s>", *letters])}, []))
    inner.decoder = decoders.Fuse()
    if adds_start:
        inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=inner, **special, **options)


def ids(text):
    return [3 + LETTERS.index(letter) for letter in text]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """plain, packed, and packed again as expanded."""
    folder = tmp_path_factory.mktemp("models")
    tiny_models.save(folder / "plain", "llama", torch.float32, initializer_range=0.1)
    make_tokenizer(chat_template=TEMPLATE).save_pretrained(folder / "plain")
    quantize_checkpoint(folder / "plain", "nvfp4", folder / "packed")
    convert_checkpoint(folder / "packed", "float32", folder / "expanded")
    (folder / "text").write_text(TEXT)
    return folder


@pytest.fixture(scope="module")
def stock(folder):
    return {name: AutoModelForCausalLM.from_pretrained(folder / name) for name in ("plain", "expanded")}


@pytest.fixture
def run(folder, monkeypatch):
    """Runs a command in this process, which has already imported transformers, and gives its output."""
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TRANSFORMERS_VERBOSITY", "warning")

    def run(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    yield run
    transformers.logging.enable_progress_bar()


def continuation(model, tokens, count, **options):
    found = model.generate(torch.tensor([tokens]), max_new_tokens=count, **options)[0, len(tokens) :]
    return "".join(LETTERS[token - 3] for token in found if token > 2)


@pytest.mark.parametrize(
    ("arguments", "seen"),
    [(["packed"], "[Hi]="), (["packed", "--no-chat"], "Hi"), (["plain", "--scheme", "nvfp4"], "[Hi]=")],
)
def test_generate_says_what_stock_transformers_does(run, stock, arguments, seen):
    expected = continuation(stock["expanded"], [1, *ids(seen)], 12)
    assert expected != continuation(stock["plain"], [1, *ids(seen)], 12)
    assert run("generate", *arguments, "Hi", "--max-tokens", 12) == expected + "\n"


def test_sampling_follows_its_options_and_leaves_the_generator_alone(run, stock):
    torch.manual_seed(7)
    expected = continuation(stock["plain"], [1, *ids("[Hi]=")], 12, do_sample=True, temperature=2.0, top_k=9, top_p=0.7)
    state = torch.get_rng_state()
    options = {"max_tokens": 12, "temperature": 2, "top_k": 9, "top_p": 0.7, "seed": 7}
    assert nft.generate_text(stock["plain"], nft.load_tokenizer("plain"), "Hi", **options) == expected
    assert torch.equal(torch.get_rng_state(), state)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert run("generate", "plain", "Hi", *flags) == expected + "\n"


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
def test_the_generation_config_has_no_say_in_the_choice_of_tokens(stock, settings):
    model, tokenizer, prompt = copy.deepcopy(stock["plain"]), make_tokenizer(), [1, *ids("Hi")]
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
def test_a_wrapped_model_in_training_mode_takes_the_likeliest_token_too(stock, wrap):
    inner = copy.deepcopy(stock["plain"])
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
def test_every_end_token_stops_generation(stock, owner):
    model, tokenizer = copy.deepcopy(stock["plain"]), make_tokenizer()
    tokens = likeliest(model, [1, *ids("Hi")], 12)
    end = next(token for token in tokens if token != tokens[0])
    tokenizer.add_special_tokens({"extra_special_tokens": [spelled([end])]})
    model.generation_config.min_new_tokens = 12
    if owner == "tokenizer":
        tokenizer.eos_token = spelled([end])
    else:
        (model.config if owner == "config" else model.generation_config).eos_token_id = [2, end]
    assert nft.generate_text(model, tokenizer, "Hi", max_tokens=12) == spelled(tokens[: tokens.index(end)])


def test_streaming_keeps_indentation_and_characters_that_span_tokens(stock):
    pieces = ["x", "\n", "▁▁y", "<0xC3>", "<0xA9>"]
    tokenizer = make_tokenizer(pieces)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.backend_tokenizer.decoder = decoders.Sequence(steps)  # as Llama 2 decodes
    script, received = iter([3, 4, 5, 6, 7, 2]), []

    def say_next(module, inputs, logits):
        logits[..., next(script)] = 1e4

    with stock["plain"].lm_head.register_forward_hook(say_next):
        text = nft.generate_text(stock["plain"], tokenizer, "x", on_text=received.append)
    assert (text, received) == ("x\n  yé", ["x", "\n", "  y", "é"])


def test_text_arrives_while_the_model_runs_and_stops_at_the_end_of_its_context(stock):
    model, events = stock["plain"], []
    tokenizer = make_tokenizer([f"{letter} " for letter in LETTERS[1:]] + ["x"])
    with model.register_forward_hook(lambda *_: events.append(None)):
        text = nft.generate_text(model, tokenizer, "x" * 37, on_text=events.append)
    assert events.count(None) == 64 - 38
    assert events.index(next(filter(None, events))) < 20, events
    assert "".join(filter(None, events)) == text


def test_a_model_cannot_send_control_codes(run, folder, tmp_path):
    shutil.copytree(folder / "plain", tmp_path, dirs_exist_ok=True)
    make_tokenizer(["x", *(f"\x1b[2J\x9b\r\x07\u202e\té\u00a0{i}\n" for i in range(156))]).save_pretrained(tmp_path)
    output = run("generate", tmp_path, "x", "--no-chat", "--max-tokens", 3)
    assert output.startswith("\\x1b[2J\\x9b\\r\\x07\\u202e\té\u00a0")
    assert {char for char in output if not char.isprintable()} == set("\t\n\u00a0")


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
def test_generate_text_refuses(stock, prompt, options, message):
    with pytest.raises(nf.Error, match=message):
        nft.generate_text(stock["plain"], make_tokenizer([*LETTERS, "字"], False), prompt, **options)


def test_a_missing_damaged_or_different_tokenizer_is_refused(run, folder, tmp_path):
    shutil.copytree(folder / "plain", tmp_path, dirs_exist_ok=True)
    make_tokenizer(LETTERS[::-1]).save_pretrained(tmp_path)
    with pytest.raises(nf.Error, match="different vocabularies"):
        run("compare", "plain", tmp_path, "--text", "text")
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(nf.Error, match="does not load"):
        run("generate", tmp_path, "Hi")
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(nf.Error, match="has no tokenizer"):
        run("generate", tmp_path, "Hi")
    assert "KL 0 nats" in run("compare", "plain", tmp_path, "--text", "text")


@pytest.mark.parametrize(
    ("missing", "arguments"),
    [("torch", ["generate", "packed", "Hi"]), ("transformers", ["compare", "plain", "packed", "--text", "text"])],
)
def test_a_missing_package_gets_one_message(folder, missing, arguments):
    script = f"import sys; sys.modules[{missing!r}] = None\n"
    script += "import narrowfloat.__main__"
    result = subprocess.run([sys.executable, "-c", script, *arguments], cwd=folder, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert f"needs {missing}; install it with `pip install 'narrowfloat[models]'`" in result.stderr


@torch.no_grad()
def directly(a, b, windows):
    """From transformers' own loss and torch's distributions."""
    sums = torch.zeros(4)
    for tokens in windows:
        x = torch.tensor([tokens])
        outputs = [model(x, labels=x) for model in (a, b)]
        p, q = (torch.distributions.Categorical(logits=each.logits[0, :-1]) for each in outputs)
        losses = [each.loss * (len(tokens) - 1) for each in outputs]
        sums += torch.stack([*losses, torch.distributions.kl_divergence(p, q).sum(), (p.mode == q.mode).sum()])
    count = sum(len(tokens) - 1 for tokens in windows)
    loss_a, loss_b, kl, same = (sums / count).tolist()
    figures = {"perplexity_a": math.exp(loss_a), "perplexity_b": math.exp(loss_b), "kl": kl, "top1_agreement": same}
    return figures | {"tokens": count, "window": len(windows[0])}


def test_compare_adds_perplexity_and_kl(run, stock):
    expected = directly(*stock.values(), [[1, *ids(part)] for part in (TEXT[:63], TEXT[63:100])])
    arguments = ["compare", "plain", "packed", "--text", "text", "--max-tokens", 100]
    found = json.loads(run(*arguments, "--json"))
    assert found.pop("text") == pytest.approx(expected, rel=1e-4)
    assert found == json.loads(run("compare", "plain", "packed", "--json"))
    assert f"KL {expected['kl']:.3f}"[:-1] in run(*arguments).splitlines()[-1]


def test_compare_models_in_long_windows_without_a_start_token():
    a, b = (tiny_models.build("gpt2", torch.float32, n_positions=80, max_position_embeddings=80) for _ in "ab")
    b.transformer.ln_f.weight.data *= 3
    found = nft.compare_models(a, b, make_tokenizer(adds_start=False), TEXT, window=67)
    expected = directly(a, b, [ids(TEXT[:67]), ids(TEXT[67:134])])  # the one token left over predicts nothing
    assert vars(found) == pytest.approx(expected, rel=1e-4)


def test_compare_refuses(run, stock, tmp_path):
    for content, message in ((b"", "0 tokens"), (b"\xff\xfe", "not UTF-8")):
        (tmp_path / "text").write_bytes(content)
        with pytest.raises(nf.Error, match=message):
            run("compare", "plain", "packed", "--text", tmp_path / "text")
    assert CliRunner().invoke(app, ["compare", "plain", "packed", "--window", "8"]).exit_code == 2
    for other, message in (
        (tiny_models.build("llama", vocab_size=200), "one vocabulary"),
        (tiny_models.build("llama").train(), "training mode"),
        (tiny_models.build("bert"), "causal language model"),
    ):
        with pytest.raises(nf.Error, match=message):
            nft.compare_models(stock["plain"], other, make_tokenizer(), TEXT)
