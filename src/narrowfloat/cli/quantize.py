"""`narrowfloat quantize`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated

import typer
from rich import filesize

from narrowfloat.architectures.names import with_wildcards
from narrowfloat.checkpoints import Report, TensorReport, quantize_checkpoint
from narrowfloat.checkpoints.dialects import DIALECTS
from narrowfloat.checkpoints.pipeline.report import pooled_sqnr
from narrowfloat.cli import display, options
from narrowfloat.cli.progress import Progress


def quantize(
    source: options.Source,
    scheme: Annotated[str, typer.Option(help="Such as nvfp4, mxfp4 or fp8_row; see `narrowfloat info`.")],
    output: options.Output,
    dialect: Annotated[str, typer.Option(help=f"One of: {', '.join(DIALECTS)}.")] = "compressed-tensors",
    scale_rule: options.ScaleRule = None,
    device: options.Device = "cpu",
    include: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Also quantize these, such as lm_head. Repeatable.")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Keep these, such as 'layers.0.*_proj'. Repeatable.")
    ] = None,
    loaders: options.Loaders = None,
    max_shard_size: options.MaxShardSize = options.DEFAULT_SHARD_SIZE,
) -> None:
    """Write a copy of a model with its linear weights quantized."""
    with Progress("Quantizing") as progress:
        report = quantize_checkpoint(
            source,
            scheme,
            output,
            dialect=dialect,
            scale_rule=scale_rule,
            device=device,
            include=include or (),
            exclude=exclude or (),
            loaders=loaders,
            max_shard_bytes=options.parse_size(max_shard_size),
            progress=progress.update,
        )
    _show(report)


def _show(report: Report) -> None:
    quantized: dict[str, list[TensorReport]] = defaultdict(list)
    kept: dict[str, list[TensorReport]] = defaultdict(list)
    for tensor in report.tensors:
        name = with_wildcards(tensor.name).removesuffix(".weight")
        if tensor.quantized:
            quantized[name].append(tensor)
        else:
            kept["norms, biases and the like" if tensor.role == "other" else f"{name} ({tensor.role})"].append(tensor)

    headings = ("tensors", "count", "before", "after", "SQNR dB", "worst")
    sections = [[_row(*item) for item in groups.items()] for groups in (quantized, kept, {"total": report.tensors})]
    out = display.console()
    out.print(display.table(headings, *sections, numeric=headings[1:]))
    n_quantized = sum(map(len, quantized.values()))
    summary = (
        f"Wrote {report.output} ({report.dialect}): {n_quantized} weights in {report.scheme} by {report.scale_rule}, "
        f"{report.output_bytes / report.source_bytes:.0%} of the source's size."
    )
    legend = ["~ estimated from evenly spaced rows"] if any(tensor.sampled for tensor in report.tensors) else []
    print("", *legend, sep="\n")
    display.say_notes(report.notes, report.resumed_shards)
    display.say_loaders(report.loaders)
    display.say(summary)


def _row(label: str, tensors: Sequence[TensorReport]) -> tuple[object, ...]:
    before = filesize.decimal(sum(tensor.source_bytes for tensor in tensors))
    after = filesize.decimal(sum(tensor.output_bytes for tensor in tensors))
    if not any(tensor.quantized for tensor in tensors):
        return label, len(tensors), before, "kept"
    ratios = (pooled_sqnr(tensors), min(tensor.sqnr for tensor in tensors))
    about = "~" * any(tensor.sampled for tensor in tensors)
    return label, len(tensors), before, after, *(f"{about}{ratio:.2f}" for ratio in ratios)
