"""`generate` and `compare --text`, against stock transformers on the expanded checkpoint."""

import json
import shutil
import subprocess
import sys

import pytest
import tiny_models
import torch
import transformers
from decoding_support import LETTERS, TEMPLATE, TEXT, continuation, directly, ids, make_tokenizer
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint
from narrowfloat.cli import app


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


def test_a_model_cannot_send_control_codes(run, folder, tmp_path):
    shutil.copytree(folder / "plain", tmp_path, dirs_exist_ok=True)
    make_tokenizer(["x", *(f"\x1b[2J\x9b\r\x07\u202e\té\u00a0{i}\n" for i in range(156))]).save_pretrained(tmp_path)
    output = run("generate", tmp_path, "x", "--no-chat", "--max-tokens", 3)
    assert output.startswith("\\x1b[2J\\x9b\\r\\x07\\u202e\té\u00a0")
    assert {char for char in output if not char.isprintable()} == set("\t\n\u00a0")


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


def test_compare_adds_perplexity_and_kl(run, stock):
    # The two windows' mean KLs must differ clearly, or rounding dominates the standard error.
    expected = directly(*stock.values(), [[1, *ids(part)] for part in (TEXT[:63], TEXT[63:80])])
    arguments = ["compare", "plain", "packed", "--text", "text", "--max-tokens", 80]
    found = json.loads(run(*arguments, "--json"))
    assert (found["text"].pop("quantized_inputs"), found["text"].pop("notes")) == ({"a": 0, "b": 0}, [])
    assert found.pop("text") == pytest.approx(expected, rel=1e-4)
    assert found == json.loads(run("compare", "plain", "packed", "--json"))
    assert f"KL {expected['kl']:.3f}"[:-1] in run(*arguments).splitlines()[-1]


def test_compare_refuses(run, stock, tmp_path):
    for content, message in ((b"", "0 tokens"), (b"\xff\xfe", "not UTF-8")):
        (tmp_path / "text").write_bytes(content)
        with pytest.raises(nf.Error, match=message):
            run("compare", "plain", "packed", "--text", tmp_path / "text")
    assert CliRunner().invoke(app, ["compare", "plain", "packed", "--window", "8"]).exit_code == 2
    for other, message in (
        (tiny_models.build("llama", vocab_size=200), "the same vocabulary"),
        (tiny_models.build("llama").train(), "training mode"),
        (tiny_models.build("bert"), "causal language model"),
    ):
        with pytest.raises(nf.Error, match=message):
            nft.compare_models(stock["plain"], other, make_tokenizer(), TEXT)
