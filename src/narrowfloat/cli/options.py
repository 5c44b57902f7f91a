"""The arguments that several commands take."""

import re
from pathlib import Path
from typing import Annotated

import typer

from narrowfloat.checkpoints.jobs import SHARD_BYTES
from narrowfloat.checkpoints.loaders import LOADERS, OURS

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
