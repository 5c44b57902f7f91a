"""`narrowfloat convert`."""

from collections import defaultdict
from typing import Annotated

import typer
from rich import filesize

from narrowfloat.checkpoints import Conversion, convert_checkpoint
from narrowfloat.checkpoints.dialects import DIALECTS
from narrowfloat.checkpoints.pipeline.convert import PLAIN_TARGETS
from narrowfloat.checkpoints.pipeline.report import pooled_sqnr
from narrowfloat.cli import display, options
from narrowfloat.cli.progress import Progress


def convert(
    source: options.Source,
    to: Annotated[str, typer.Option(help=f"One of: {', '.join([*DIALECTS, *PLAIN_TARGETS])}.")],
    output: options.Output,
    dialect: options.SourceDialect = None,
    scheme: Annotated[
        str | None, typer.Option(help="For every quantized weight. By default its own, or the nearest there is.")
    ] = None,
    requantize: Annotated[bool, typer.Option("--requantize", help="Allow a conversion that loses precision.")] = False,
    scale_rule: options.ScaleRule = None,
    device: options.Device = "cpu",
    loaders: options.Loaders = None,
    max_shard_size: options.MaxShardSize = options.DEFAULT_SHARD_SIZE,
) -> None:
    """Write a quantized model in another dialect, with the same values, or as ordinary floats."""
    with Progress("Converting") as progress:
        conversion = convert_checkpoint(
            source,
            to,
            output,
            dialect=dialect,
            scheme=scheme,
            requantize=requantize,
            scale_rule=scale_rule,
            device=device,
            loaders=loaders,
            max_shard_bytes=options.parse_size(max_shard_size),
            progress=progress.update,
        )
    _show(conversion)


def _show(conversion: Conversion) -> None:
    kinds, changes = defaultdict(list), defaultdict(list)
    for tensor in conversion.tensors:
        kinds[tensor.scheme or "not quantized"].append(tensor)
        changes[tensor.inexact].append(tensor)
    rows = []
    for kind, group in [*kinds.items(), ("total", list(conversion.tensors))]:
        sizes = (sum(each.source_bytes for each in group), sum(each.output_bytes for each in group))
        rows.append((kind, f"{len(group):,}", *map(filesize.decimal, sizes)))
    display.print_columns(("written as", "tensors", "before", "after"), rows, n_numeric=3)
    print()
    for change, group in changes.items():
        if change:
            loss = f", at an SQNR of {pooled_sqnr(group):.2f} dB" if any(each.signal for each in group) else ""
            display.say(f"Inexact: {group[0].name}{f' and {len(group) - 1} more' * (len(group) > 1)}: {change}{loss}.")
    display.say_notes(conversion.notes, conversion.resumed_shards)
    display.say_loaders(conversion.loaders)
    exactness = "" if conversion.inexact else ", exactly"
    display.say(f"Wrote {conversion.output} ({conversion.target}) from {conversion.source_dialect}{exactness}.")
