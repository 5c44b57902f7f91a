"""`narrowfloat quantize`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich import filesize
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from narrowfloat.checkpoints import Report, TensorReport, quantize_checkpoint
from narrowfloat.checkpoints.dialects import DIALECTS
from narrowfloat.checkpoints.layers import family
from narrowfloat.checkpoints.report import pooled_sqnr
from narrowfloat.cli import display


def quantize(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A safetensors file, a model's folder or a hub id.")],
    scheme: Annotated[str, typer.Option(help="Such as nvfp4, mxfp4 or fp8_row; see `narrowfloat info`.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    dialect: Annotated[str, typer.Option(help=f"One of: {', '.join(DIALECTS)}.")] = "compressed-tensors",
    scale_rule: Annotated[
        str | None, typer.Option(help="How scales are chosen. By default the scheme's first rule; search for nvfp4.")
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    include: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Also quantize these, such as lm_head. Repeatable.")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Keep these, such as 'layers.0.*_proj'. Repeatable.")
    ] = None,
) -> None:
    """Write a copy of a model with its linear weights quantized."""
    with _Progress() as progress:
        report = quantize_checkpoint(
            source,
            scheme,
            output,
            dialect=dialect,
            scale_rule=scale_rule,
            device=device,
            include=include or (),
            exclude=exclude or (),
            progress=progress.update,
        )
    _show(report)


class _Progress:
    """A bar on a terminal, and a line for each tenth in a log. It starts after any download, which has its own."""

    def __init__(self) -> None:
        columns = ("Quantizing", BarColumn(), DownloadColumn(), TimeRemainingColumn())
        self._bar = Progress(*columns, console=display.console(stderr=True), transient=True)
        self._task = self._bar.add_task("")
        self._tenths = 0

    def __enter__(self) -> "_Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def update(self, done: int, total: int) -> None:
        if self._bar.console.is_interactive:
            self._bar.update(self._task, completed=done, total=total)
            self._bar.start()
        elif (tenths := 10 * done // total) > self._tenths:
            self._tenths = tenths
            self._bar.console.print(f"Quantizing: {10 * tenths}% of {filesize.decimal(total)}")


def _show(report: Report) -> None:
    quantized: dict[str, list[TensorReport]] = defaultdict(list)
    kept: dict[str, list[TensorReport]] = defaultdict(list)
    for tensor in report.tensors:
        name = family(tensor.name).removesuffix(".weight")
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
    for line in ("", *legend, *(f"Note: {note}" for note in report.notes), summary):
        out.print(display.printable(line), soft_wrap=True)


def _row(label: str, tensors: Sequence[TensorReport]) -> tuple[object, ...]:
    before = filesize.decimal(sum(tensor.source_bytes for tensor in tensors))
    after = filesize.decimal(sum(tensor.output_bytes for tensor in tensors))
    if not any(tensor.quantized for tensor in tensors):
        return label, len(tensors), before, "kept"
    ratios = (pooled_sqnr(tensors), min(tensor.sqnr for tensor in tensors))
    about = "~" * any(tensor.sampled for tensor in tensors)
    return label, len(tensors), before, after, *(f"{about}{ratio:.2f}" for ratio in ratios)
