"""The arguments that several commands take."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from narrowfloat.checkpoints.loaders import LOADERS, OURS
from narrowfloat.checkpoints.pipeline.writing import SHARD_BYTES
from narrowfloat.errors import OPTION_SPELLING

Source = Annotated[str, typer.Argument(metavar="SOURCE", help="A file, a model's folder or a hub id.")]
SourceDialect = Annotated[str | None, typer.Option("--from", help="The source's dialect, if its files do not show it.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")]
ScaleRule = Annotated[
    str | None, typer.Option(help="How scales are chosen. By default the scheme's first rule; search for nvfp4.")
]
Loaders = Annotated[
    list[str] | None,
    typer.Option(
        "--for",
        metavar="LOADER",
        help=f"Who must load it: {', '.join([*LOADERS, OURS])}. Repeatable. By default the dialect's usual loaders.",
    ),
]
Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
MaxShardSize = Annotated[str, typer.Option(metavar="SIZE", help="Of each file, such as 500MB.")]
DEFAULT_SHARD_SIZE = f"{SHARD_BYTES / 1e9:g}GB"


def parse_size(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([KMGT])(I?))?B?", text.upper())):
        raise typer.BadParameter(f"{text!r} is not a size; pass one such as 500MB or 2GiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


def parse_layers(rules: list[str]) -> dict[str, str]:
    """Returns the scheme of each PATTERN=SCHEME, in the order in which each pattern was last given."""
    found: dict[str, str] = {}
    for rule in rules:
        pattern, _, scheme = map(str.strip, rule.rpartition("="))
        if not (pattern and scheme):
            raise typer.BadParameter(f"{rule!r} is not PATTERN=SCHEME; pass one such as down_proj=fp8_row")
        found.pop(pattern, None)
        found[pattern] = scheme
    return found


class Command(TyperCommand):
    """A command that makes the library's messages name command-line flags instead of Python keywords."""

    def invoke(self, ctx: Any) -> Any:
        token = OPTION_SPELLING.set(self._spell)
        try:
            return super().invoke(ctx)
        finally:
            OPTION_SPELLING.reset(token)

    def _spell(self, name: str, value: object) -> str:
        parameter = next((each for each in self.params if each.name == name), None)
        if parameter is None:
            return f"{name}={value!r}"
        if isinstance(value, bool):
            return (parameter.opts if value else parameter.secondary_opts)[0]
        if isinstance(value, dict):
            value = [f"{key}={each}" for key, each in value.items()]
        values = value if isinstance(value, list) else [value]
        return " ".join(f"{parameter.opts[0]} {shlex.quote(str(each))}" for each in values)
