"""`narrowfloat quantize`."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich import filesize

from narrowfloat.architectures.names import with_wildcards
from narrowfloat.checkpoints import Report, TensorReport, quantize_checkpoint
from narrowfloat.checkpoints.dialects import DIALECTS
from narrowfloat.checkpoints.dialects.interface import SCALE_NAME
from narrowfloat.checkpoints.pipeline.calibration.interface import CalibrationReport
from narrowfloat.checkpoints.pipeline.report import pooled_sqnr
from narrowfloat.cli import display, options
from narrowfloat.cli.progress import Stages


def quantize(
    source: options.Source,
    output: options.Output,
    scheme: Annotated[
        str | None,
        typer.Option(help="Such as nvfp4, mxfp4 or fp8_row; see `narrowfloat info`. Required without --recipe."),
    ] = None,
    dialect: Annotated[
        str | None, typer.Option(help=f"One of: {', '.join(DIALECTS)}. By default compressed-tensors.")
    ] = None,
    scale_rule: options.ScaleRule = None,
    device: options.Device = "cpu",
    include: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Also quantize these, such as lm_head. Repeatable.")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Keep these, such as 'layers.0.*_proj'. Repeatable.")
    ] = None,
    loaders: options.Loaders = None,
    calibrate: Annotated[
        bool | None, typer.Option(help="Run the model and fit the weights to it. Slower, and more accurate.")
    ] = None,
    calibration_text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Your own text, or chats in JSON Lines. Implies --calibrate.")
    ] = None,
    calibration_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="How many to calibrate on. By default it depends on the device.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="For the calibration text. By default 0.")] = None,
    activations: Annotated[
        str | None, typer.Option(metavar="SCHEME", help="Have servers quantize the layers' inputs too, as in W4A4.")
    ] = None,
    kv_cache: Annotated[str | None, typer.Option(metavar="fp8", help="Write the scales for an FP8 KV cache.")] = None,
    layers: Annotated[
        list[str] | None,
        typer.Option(
            "--layer", metavar="GLOB=SCHEME", help="Another scheme for these, or none. Repeatable; the last match wins."
        ),
    ] = None,
    bits: Annotated[
        float | None, typer.Option(help="An average such as 5.5, spent on the layers that gain most. Calibrates.")
    ] = None,
    recipe: Annotated[
        Path | None, typer.Option(metavar="FILE", help="These options in TOML. Flags override the file.")
    ] = None,
    text_encoders: Annotated[
        bool,
        typer.Option("--text-encoders", help="In a diffusers pipeline, quantize these as well as the transformer."),
    ] = False,
    max_shard_size: options.MaxShardSize = options.DEFAULT_SHARD_SIZE,
) -> None:
    """Write a copy of a model with its linear weights quantized."""
    if scheme is None and recipe is None:
        raise typer.BadParameter("pass one such as nvfp4, or a --recipe that has one", param_hint="--scheme")
    with Stages("Quantizing") as progress:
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
            calibrate=calibrate,
            calibration_text=calibration_text,
            calibration_tokens=calibration_tokens,
            seed=seed,
            activations=activations,
            kv_cache=kv_cache,
            layers=options.parse_layers(layers or []),
            bits=bits,
            recipe=recipe,
            text_encoders=text_encoders,
            max_shard_bytes=options.parse_size(max_shard_size),
            progress=progress.update_bytes,
            stage_progress=progress.update_stage,
        )
    _show(report)


def _show(report: Report) -> None:
    quantized: dict[str, list[TensorReport]] = defaultdict(list)
    kept: dict[str, list[TensorReport]] = defaultdict(list)
    counts = Counter(report.schemes.values())
    for tensor in report.tensors:
        name = with_wildcards(tensor.name).removesuffix(".weight")
        if tensor.quantized:
            quantized[name if len(counts) == 1 else f"{name} ({report.schemes[tensor.name]})"].append(tensor)
        elif not tensor.source_bytes and SCALE_NAME.search(tensor.name):
            kept["scales of activations and caches"].append(tensor)
        else:
            kept["norms, biases and the like" if tensor.role == "other" else f"{name} ({tensor.role})"].append(tensor)

    if len(counts) > 1:  # a layer's schemes go together
        quantized = dict(sorted(quantized.items()))

    headings = ("tensors", "count", "before", "after", "SQNR dB", "worst")
    sections = [[_row(*item) for item in groups.items()] for groups in (quantized, kept, {"total": report.tensors})]
    out = display.console()
    out.print(display.table(headings, *sections, numeric=headings[1:]))
    contents = " and ".join(f"{count} weights in {scheme}" for scheme, count in counts.most_common())
    is_calibrated = report.calibration and report.calibration.is_used
    contents += ", calibrated" if is_calibrated else f" by {report.scale_rule}" * (list(counts) == [report.scheme])
    contents += f", {report.bits:.2f} bits per weight" * (len(counts) > 1)
    if report.activations:
        contents += f", with {report.activations} activations" + f" for those in {report.scheme}" * (len(counts) > 1)
    contents += ", with scales for an FP8 KV cache" * bool(report.kv_cache)
    n_kept = sum(math.prod(tensor.shape) for tensor in report.tensors if not tensor.quantized)
    share = n_kept / sum(math.prod(tensor.shape) for tensor in report.tensors)
    summary = (
        f"Wrote {report.output} ({report.dialect}): {contents}, "
        f"{report.output_bytes / report.source_bytes:.0%} of the source's size."
    ) + f" It is mostly unquantized: {share:.0%} of its values were kept." * (share > 0.5)
    legend = ["~ estimated from evenly spaced rows"] if any(tensor.sampled for tensor in report.tensors) else []
    print("", *legend, sep="\n")
    display.say_notes(report.notes, report.resumed_shards)
    if report.can_calibrate and not report.calibration:
        display.say("The weights were rounded to nearest. --calibrate is slower and more accurate, and needs no data.")
    display.say_loaders(report.loaders)
    display.say(summary)
    if report.calibration:
        _show_calibration(report.calibration)


def _show_calibration(report: CalibrationReport) -> None:
    own = f" ({report.user_tokens:,} from your text)" * bool(report.user_tokens)
    display.say(
        f"Calibrated on {report.tokens:,} tokens{own}. Against the original, on {report.held_out_tokens:,} others:"
    )
    results = ("calibrated", report.calibrated, report.is_used), ("nearest", report.nearest, not report.is_used)
    rows = [
        (label + " (written)" * is_written, f"{each.kl:.4g}", f"{each.top1_agreement:.1%}")
        for label, each, is_written in results
    ]
    display.print_columns(("rounding", "KL", "top-1 agreement"), rows, n_numeric=2)


def _row(label: str, tensors: Sequence[TensorReport]) -> tuple[object, ...]:
    before = filesize.decimal(sum(tensor.source_bytes for tensor in tensors))
    after = filesize.decimal(sum(tensor.output_bytes for tensor in tensors))
    if not any(tensor.quantized for tensor in tensors):
        is_new = not any(tensor.source_bytes for tensor in tensors) and any(tensor.output_bytes for tensor in tensors)
        return label, len(tensors), before, after if is_new else "kept"
    ratios = (pooled_sqnr(tensors), min(tensor.sqnr for tensor in tensors))
    about = "~" * any(tensor.sampled for tensor in tensors)
    return label, len(tensors), before, after, *(f"{about}{ratio:.2f}" for ratio in ratios)
