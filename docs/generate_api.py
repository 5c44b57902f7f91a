"""Writes docs/api.md from the signatures and docstrings of the public names. Run it after changing either.

The page is committed as ordinary Markdown, so it reads the same in the repository as on the site.
"""

import dataclasses
import importlib
import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import ModuleType

from narrowfloat.torch.nn.tensor_protocol import TensorLike

PAGE = Path(__file__).with_name("api.md")
MODULES = ("narrowfloat", "narrowfloat.checkpoints", "narrowfloat.torch", "narrowfloat.testing", "narrowfloat.triton")
INTRODUCTION = """# Python API

<!-- Generated from the docstrings by `python docs/generate_api.py`. Do not edit. -->

This page lists every public name. Anything else, such as a submodule, may change in any release.
The [guides](index.md#guides) have examples."""


def signature(function) -> inspect.Signature:
    """Returns the signature without `self` and annotations. A Triton kernel keeps its function in `fn`."""
    found = inspect.signature(getattr(function, "fn", function))
    parameters = [
        each.replace(annotation=each.empty, default=getattr(each.default, "value", each.default))  # tl.constexpr
        for each in found.parameters.values()
        if each.name != "self"
    ]
    return found.replace(parameters=parameters, return_annotation=found.empty)


def members(cls: type) -> dict[str, object]:
    """Returns the public members that narrowfloat defines, except those that only imitate a torch tensor's."""
    found = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("narrowfloat") and base is not TensorLike:
            found |= dict.fromkeys(vars(base).get("__annotations__", ())) | vars(base)
    return {name: member for name, member in found.items() if not name.startswith("_")}


def paragraphs(value) -> Iterator[str]:
    """Yields a docstring as Markdown paragraphs. A section such as `Args:` becomes a list."""
    text = inspect.cleandoc(getattr(value, "fn", value).__doc__ or "")
    for paragraph in filter(None, text.split("\n\n")):
        if section := re.fullmatch(r"(?s)(Args|Attributes|Raises):\n(.*)", paragraph):
            items = (" ".join(item.split()).partition(": ") for item in re.split(r"\n {4}(?=\S)", section[2]))
            yield f"{section[1].replace('Args', 'Arguments')}:"
            yield "\n".join(f"- `{name}`: {meaning}" for name, _, meaning in items)
        else:
            yield re.sub(r"^Returns:\s+", "Returns: ", paragraph)


def describe_members(cls: type) -> Iterator[str]:
    documented, others = [], []
    for name, member in members(cls).items():
        is_property = isinstance(member, property | cached_property)
        is_method = inspect.isroutine(member) and not is_property
        label = f"`{name}{signature(getattr(cls, name)) if is_method else ''}`"
        if (is_method or is_property) and member.__doc__:
            documented.append(f"- {label}: " + "\n\n".join(paragraphs(member)).replace("\n", "\n    "))
        elif f" {name}: " not in (cls.__doc__ or ""):
            others.append(label)
    if documented:
        yield from ("Methods and properties:", re.sub(r"(?m) +$", "", "\n".join(documented)))
    if others:
        yield f"Other members: {', '.join(others)}."


def describe(module: ModuleType) -> Iterator[str]:
    yield f"## {module.__name__}"
    values = {name: getattr(module, name) for name in module.__all__}
    if constants := [f"`{name}`" for name, value in values.items() if not callable(value)]:
        yield f"Constants: {', '.join(constants)}."
    for name, value in sorted(values.items(), key=lambda item: inspect.isclass(item[1])):
        if not callable(value):
            continue
        yield f"### {name}"
        if inspect.isclass(value) and issubclass(value, Exception):
            yield f"`class {name}({', '.join(base.__name__ for base in value.__bases__)})`"
        elif not dataclasses.is_dataclass(value) or module.__name__ == "narrowfloat":  # users construct no reports
            yield f"`{name}{signature(value)}`"
        yield from paragraphs(value)
        if inspect.isclass(value):
            yield from describe_members(value)


def page() -> str:
    sections = (block for name in MODULES for block in describe(importlib.import_module(name)))
    return "\n\n".join([INTRODUCTION, *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
