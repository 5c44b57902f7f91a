"""docs/api.md lists every public name with its arguments, so a change to either has to be made on purpose.

Run this file to rewrite the page. Its lines may then have gained optional arguments, and there may be new ones.
"""

import dataclasses
import importlib
import inspect
from functools import cached_property
from pathlib import Path

import typer

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = ("narrowfloat", "narrowfloat.checkpoints", "narrowfloat.torch", "narrowfloat.testing", "narrowfloat.triton")
INTRODUCTION = """# Reference

Every public name, with its arguments. `help()` has the details, and the [other pages](../README.md#documentation) have
examples. Anything else, such as a submodule, may change in any release.
"""


def signature(function):
    found = inspect.signature(getattr(function, "fn", function))
    parameters = [each.replace(annotation=each.empty) for each in found.parameters.values() if each.name != "self"]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def summary(value):
    first = " ".join((inspect.getdoc(getattr(value, "fn", value)) or "").partition("\n\n")[0].split())
    return f": {first}" if first else ""


def members(kind):
    """Those that we define, and not torch or Python."""
    names = {}
    for base in reversed(
        [each for each in kind.__mro__ if each.__module__.startswith("narrowfloat") and each.__name__ != "TensorLike"]
    ):
        names |= dict.fromkeys(vars(base).get("__annotations__", ())) | vars(base)
    for name, member in names.items():
        if not name.startswith("_"):
            is_method = inspect.isroutine(member) and not isinstance(member, cached_property)
            yield f"`{name}{signature(getattr(kind, name)) if is_method else ''}`"


def describe(module):
    constants = []
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value) and issubclass(value, Exception):
            yield f"- `{name}({', '.join(base.__name__ for base in value.__bases__)})`{summary(value)}"
        elif callable(value):
            is_result = dataclasses.is_dataclass(value) and module.__name__ != "narrowfloat"  # users make none
            yield f"- `{name}{'' if is_result else signature(value)}`{summary(value)}"
            if inspect.isclass(value) and (listed := ", ".join(members(value))):
                yield f"  - {listed}"
        else:
            constants.append(f"`{name}`")
    if constants:
        yield f"- Constants: {', '.join(constants)}"


def commands():
    from narrowfloat.cli import app

    for name, command in typer.main.get_command(app).commands.items():
        words = ("|".join(each.opts) if each.opts[0][0] == "-" else each.name.upper() for each in command.params)
        yield f"- `narrowfloat {name} {' '.join(words)}`: {command.help.splitlines()[0]}"


def page():
    sections = {name: describe(importlib.import_module(name)) for name in MODULES} | {"Commands": commands()}
    return INTRODUCTION + "".join(f"\n## {title}\n\n" + "\n".join(lines) + "\n" for title, lines in sections.items())


def test_the_reference_is_the_interface():
    assert PAGE.read_text().splitlines() == page().splitlines()


def test_every_dtype_and_preset_is_exported():
    import narrowfloat as nf

    assert {*nf.DTYPES, *nf.SCHEMES} <= set(nf.__all__)


if __name__ == "__main__":
    PAGE.write_text(page())
