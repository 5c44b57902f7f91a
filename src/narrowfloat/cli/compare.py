"""`narrowfloat compare`."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from narrowfloat.checkpoints import Comparison, compare_checkpoints, load
from narrowfloat.checkpoints.loading import open_checkpoint
from narrowfloat.checkpoints.sources import hub
from narrowfloat.cli import display, models, options, plot
from narrowfloat.cli.progress import Progress
from narrowfloat.errors import CheckpointError, InvalidValueError

_MAX_TOKENS, _WINDOW = 8192, 512
_CHARACTERS_PER_TOKEN = 64  # far more than any text's average; the rest of a large file is not read


class _TextResult(NamedTuple):
    """`quantized_inputs` counts the weights of A and of B whose inputs were quantized."""

    scores: Any
    quantized_inputs: dict[str, int]
    notes: list[str]


@hub.one_commit()
def compare(
    a: Annotated[str, typer.Argument(metavar="A", help="The reference: a file, a model's folder or a hub id.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The checkpoint to measure against it.")],
    as_json: options.Json = False,
    chart: Annotated[
        Path | None, typer.Option("--plot", metavar="FILE", help="Draw the error by layer: .png, .svg or .pdf.")
    ] = None,
    min_sqnr: Annotated[
        float | None, typer.Option(metavar="DB", help="Exit with 1 if any tensor is below this, or is flagged.")
    ] = None,
    dialect_a: Annotated[str | None, typer.Option("--from-a", help="A's dialect, if its files do not show it.")] = None,
    dialect_b: Annotated[str | None, typer.Option("--from-b", help="B's dialect, if its files do not show it.")] = None,
    text_file: Annotated[
        Path | None, typer.Option("--text", metavar="FILE", help="Also run both on this UTF-8 text. It needs torch.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=2, metavar="N", help="How much of --text is used.")] = _MAX_TOKENS,
    window: Annotated[int, typer.Option(min=2, metavar="N", help="How many tokens are run at once.")] = _WINDOW,
    device: options.Device = "cpu",
    dtype: models.Dtype = None,
) -> None:
    """Give each tensor's SQNR and largest error, the worst first; with --text, perplexity and KL too."""
    if not text_file and (max_tokens, window, device, dtype) != (_MAX_TOKENS, _WINDOW, "cpu", None):
        raise typer.BadParameter("--max-tokens, --window, --device and --dtype have no effect without --text")
    if min_sqnr is not None and math.isnan(min_sqnr):
        raise typer.BadParameter("--min-sqnr is not a number")
    chart, text_file = chart and chart.expanduser(), text_file and text_file.expanduser()
    if chart:
        plot.check(chart)
    on_text = None
    if text_file:
        sources = (a, dialect_a), (b, dialect_b)
        on_text = _compare_on_text(
            sources, _read(text_file, max_tokens), max_tokens, window, device=device, dtype=dtype
        )
    with Progress("Comparing") as progress:
        comparison = compare_checkpoints(
            load(a, dialect=dialect_a), load(b, dialect=dialect_b), progress=progress.update
        )
    if chart:  # before the table, because a closed pipe ends the command
        plot.error_by_layer(comparison, f"{b} against {a}", chart)
    if as_json:
        print(json.dumps(_as_json(comparison, on_text), indent=1, allow_nan=False))
    else:
        _show(comparison)
        if on_text:
            _show_text(on_text)
    if min_sqnr is not None and (failed := comparison.below(min_sqnr)):
        worst = failed[0].problem or f"{failed[0].sqnr:.2f} dB"
        raise CheckpointError(
            f"{len(failed)} of {len(comparison.tensors)} tensors are below --min-sqnr {min_sqnr:g}",
            f"the worst is {failed[0].name!r} ({worst})",
        )


def _read(file: Path, max_tokens: int) -> str:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            pieces = iter(lambda: stream.read(_CHARACTERS_PER_TOKEN), "")
            return "".join(piece for _, piece in zip(range(max_tokens), pieces, strict=False))
    except UnicodeDecodeError as error:
        raise InvalidValueError(f"{file} is not UTF-8 text ({error.reason})", "pass a plain text file") from error


def _compare_on_text(
    sources: Sequence[tuple[str, str | None]], text: str, max_tokens: int, window: int, **loading: Any
) -> _TextResult:
    nft = models.import_torch_api("compare --text")
    from narrowfloat.torch.integrations.transformers.input_rounding import round_inputs

    (a, dialect_a), (b, dialect_b) = sources
    tokenizer, other = models.tokenizer_of(a, dialect_a), nft.load_tokenizer(b, dialect=dialect_b)
    if other is not None and other.get_vocab() != tokenizer.get_vocab():
        raise CheckpointError(f"{a} and {b} have different vocabularies, so KL means nothing", "leave out --text")
    pair = [nft.from_pretrained(source, dialect=dialect, **loading) for source, dialect in sources]
    counts, notes = {}, []
    for side, model, (source, dialect) in zip("AB", pair, sources, strict=True):
        checkpoint = open_checkpoint(source, dialect)
        applied, skipped = round_inputs(model, checkpoint)
        counts[side.lower()] = len(applied)
        if skipped:
            notes.append(f"The inputs of {len(skipped)} weights of {side}, such as {skipped[0]}, were not quantized.")
        if checkpoint.kv_cache:
            notes.append(f"The KV cache of {side} was not quantized, although its checkpoint asks for that.")
    with Progress("Running", unit="windows") as progress:
        scores = nft.compare_models(
            *pair, tokenizer, text, max_tokens=max_tokens, window=window, progress=progress.update
        )
    return _TextResult(scores, counts, notes)


def _as_json(comparison: Comparison, on_text: _TextResult | None) -> dict[str, Any]:
    """Returns the report for --json. JSON has no infinity, so such an SQNR is null, and `identical` marks +inf."""

    def finite(number: float) -> float | None:
        return number if math.isfinite(number) else None

    tensors = [
        {key: value for key, value in asdict(each).items() if key not in ("signal", "noise")}
        | {"sqnr": finite(each.sqnr), "identical": each.sqnr == math.inf}
        for each in comparison.tensors
    ]
    report = {
        "dialects": comparison.dialects,
        "sqnr": finite(comparison.sqnr),
        "tensors": tensors,
        "unmatched_scales": comparison.unmatched_scales,
    }
    if on_text is None:
        return report
    scores = {key: finite(value) for key, value in asdict(on_text.scores).items()}
    return report | {"text": scores | {"quantized_inputs": on_text.quantized_inputs, "notes": on_text.notes}}


def _show_text(result: _TextResult) -> None:
    display.say_notes(result.notes)
    for side, count in result.quantized_inputs.items():
        if count:
            display.say(
                f"{side.upper()} ran with quantized activations in {count} layers, as its checkpoint specifies."
            )
    scores = result.scores
    error = f" (standard error {scores.kl_standard_error:.2g})" if math.isfinite(scores.kl_standard_error) else ""
    display.say(
        f"On {scores.tokens:,} tokens, in windows of {scores.window}: perplexity {scores.perplexity_a:.3f} "
        f"for A and {scores.perplexity_b:.3f} for B, KL {scores.kl:.4g} nats{error}, "
        f"the same likeliest token {scores.top1_agreement:.1%} of the time."
    )


def _show(comparison: Comparison) -> None:
    flagged = [each for each in comparison.tensors if each.problem]
    measured = [each for each in comparison.tensors if not each.problem]
    display.print_columns(("flagged", "problem"), [(each.name, each.problem) for each in flagged])
    rows = [(each.name, *map(str, each.kinds), f"{each.sqnr:.2f}", f"{each.max_error:.3g}") for each in measured]
    display.print_columns(("tensor", "A", "B", "SQNR dB", "largest error"), rows, n_numeric=2)
    print()
    if scales := comparison.unmatched_scales:
        display.say_notes(
            [f"{len(scales)} scales of activations and caches, such as {scales[0]}, are on one side only."]
        )
    n_different = sum(each.sqnr < math.inf for each in measured)
    display.say(
        "{} against {}: ".format(*comparison.dialects[::-1])
        + f"{len(measured) - n_different} tensors are identical, {len(flagged)} are flagged, and {n_different} differ"
        + (f", at {comparison.sqnr:.2f} dB together." if n_different else ".")
    )
