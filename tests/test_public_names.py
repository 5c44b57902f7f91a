"""Released names and arguments keep working, and docs/api.md matches the docstrings."""

import importlib
import inspect
from pathlib import Path

import generate_api
import pytest
import typer

import narrowfloat as nf
from narrowfloat.cli import app

LINES = Path(__file__).with_name("released_api.txt").read_text().splitlines()
COMMANDS = [line for line in LINES if line.startswith("narrowfloat ")]
NAMES = [line for line in LINES if line.startswith("narrowfloat.")]


def check_signature(released, current):
    """Fails unless every call that fits the released signature means the same under the current one."""
    old, new = released.parameters, current.parameters
    for name, each in old.items():  # a required parameter may become optional, but no default may change
        assert name in new
        assert (new[name].replace(default=each.empty) if each.default is each.empty else new[name]) == each
    positional = [name for name, each in old.items() if each.kind < each.KEYWORD_ONLY]
    assert list(new)[: len(positional)] == positional
    for added in (each for name, each in new.items() if name not in old):
        assert added.default is not added.empty or added.kind is added.VAR_KEYWORD, f"{added} is required"


@pytest.mark.parametrize("line", NAMES, ids=lambda line: line.partition("(")[0])
def test_released_names_keep_their_signatures(line):
    path, _, arguments = line.removesuffix(")").partition("(")
    module = importlib.import_module(max((m for m in generate_api.MODULES if path.startswith(f"{m}.")), key=len))
    name, _, member = path.removeprefix(f"{module.__name__}.").partition(".")
    assert name in module.__all__
    value = getattr(module, name)
    if member:
        assert hasattr(value, member) or member in generate_api.members(value)
    if inspect.isclass(value) and issubclass(value, Exception):
        assert set(arguments.split(", ")) <= {base.__name__ for base in value.__mro__}
    elif line.endswith(")"):
        released = inspect.signature(eval(f"lambda {arguments}: None"))
        check_signature(released, generate_api.signature(getattr(value, member) if member else value))


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line.split()[1])
def test_released_commands_keep_their_options(line):
    _, name, *words = line.replace("|", " ").split()
    parameters = typer.main.get_command(app).commands[name].params
    options = {option for each in parameters for option in each.opts if option.startswith("-")}
    arguments = [each.name.upper() for each in parameters if not each.opts[0].startswith("-")]
    assert [word for word in words if word not in options] == arguments


def test_the_api_page_is_current():
    is_current = generate_api.PAGE.read_text() == generate_api.page()
    assert is_current, "docs/api.md is stale; run `python docs/generate_api.py`"


def test_every_dtype_and_preset_is_exported():
    assert {*nf.DTYPES, *nf.SCHEMES} <= set(nf.__all__)
