"""The manual's pages about commands. A tiny model in a folder stands in for the hub's, so that every example runs."""

import re
import shlex
from pathlib import Path

import pytest
import tiny_models
import transformers
import typer
from decoding_support import TEMPLATE, make_tokenizer
from typer.testing import CliRunner

from narrowfloat.cli import app
from narrowfloat.torch.calibration.language_models import memory

DOCS = Path(__file__).parents[2] / "docs"
HUB_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGES = ["index.md", "guides/quantize.md", "guides/calibrate.md", "guides/convert.md", "guides/run.md"]


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRANSFORMERS_VERBOSITY", "warning")
    monkeypatch.setattr(memory, "_ON_CPU", memory._ON_CPU._replace(tokens=512))
    monkeypatch.setattr(memory, "_FEWEST_TOKENS", 512)
    tiny_models.save(HUB_ID, "llama", max_position_embeddings=48)
    make_tokenizer(chat_template=TEMPLATE).save_pretrained(HUB_ID)
    blocks = re.findall(r"(?ms)(?<!-->\n)^```(sh|python)\n(.*?)^```$", (DOCS / page).read_text())
    assert {language for language, _ in blocks} == {"sh", "python"}
    for language, text in blocks:
        if language == "python":
            exec(text, {})
            continue
        lines = (line for line in text.splitlines() if not line.startswith("pip "))
        for program, *arguments in (shlex.split(line, comments=True) for line in lines):
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert (program, result.exit_code) == ("narrowfloat", 0), result.output
    transformers.logging.enable_progress_bar()


def test_the_reference_has_every_option_and_no_other():
    sections = dict(each.split("\n", 1) for each in (DOCS / "reference/cli.md").read_text().split("\n## "))
    for name, command in typer.main.get_command(app).commands.items():
        options = {(each.secondary_opts or each.opts)[0] for each in command.params}
        options |= {each.opts[0] for each in command.params if each.default is None}  # a switch with no default
        mentioned = set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", sections[name]))
        assert mentioned == {each for each in options if each.startswith("--")}, name
