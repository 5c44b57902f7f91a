"""Converts a checkpoint to another dialect, keeping its codes and scales, or dequantizes it."""

import os
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from narrowfloat.backends.devices import check_device
from narrowfloat.checkpoints.dialects import DIALECTS
from narrowfloat.checkpoints.loaders import LoaderError, parse_loaders, refusal
from narrowfloat.checkpoints.loading import Checkpoint, interpret, open_checkpoint
from narrowfloat.checkpoints.pipeline import extras, preparation
from narrowfloat.checkpoints.pipeline.convert import to_dialect, to_floats
from narrowfloat.checkpoints.pipeline.convert.request import PreparedConversion, Request
from narrowfloat.checkpoints.pipeline.diffusion import components, renaming
from narrowfloat.checkpoints.pipeline.report import Conversion
from narrowfloat.checkpoints.pipeline.steps import Step
from narrowfloat.checkpoints.pipeline.tasks import Progress
from narrowfloat.checkpoints.pipeline.writing import SHARD_BYTES, CheckpointWriter, OutputContents
from narrowfloat.checkpoints.sources import hub, opening, pipelines
from narrowfloat.errors import CheckpointError, Error, InvalidValueError, check_choice, option
from narrowfloat.formats.schemes import Scheme, parse_scheme
from narrowfloat.formats.spellings import parse_dtype

PLAIN_TARGETS = ("bfloat16", "float16", "float32")


def convert_checkpoint(
    source: str | os.PathLike[str],
    to: str,
    output: str | os.PathLike[str],
    *,
    dialect: str | None = None,
    scheme: str | Scheme | None = None,
    requantize: bool = False,
    scale_rule: str | None = None,
    device: str = "cpu",
    loaders: str | Sequence[str] | None = None,
    max_shard_bytes: int = SHARD_BYTES,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """Writes a quantized model in another dialect. Codes and block scales keep their values, or the job is refused.

    `output`, `loaders`, `executor` and `progress` are as in `quantize_checkpoint`, and an interrupted call resumes.
    Of a diffusers pipeline, the quantized components are converted and the rest is copied.

    Args:
        to: a dialect; or "bfloat16", "float16" or "float32" for a checkpoint that is not quantized.
        dialect: the source's dialect, if it cannot be detected from its files.
        scheme: the scheme for every quantized weight. By default each keeps its own, or gets the nearest that `to` has.
        requantize: allows a weight whose values that scheme cannot hold to be requantized, on `device` and by
            `scale_rule`, or to be dequantized if the dialect cannot hold it quantized at all. In GGUF it also stores
            the embedding and the head in Q8_0.

    Raises:
        CheckpointError: if the source is not understood, if precision would be lost and `requantize` is not set, or
            if the loaders would not load the result correctly.
    """
    to = _parse_target(to)
    requested = None if scheme is None else parse_scheme("convert", scheme)
    if to in PLAIN_TARGETS and requested:
        raise InvalidValueError(f"convert: {to} has no scheme, so {requested} has no use", "name a dialect, or drop it")
    if scale_rule is not None and not requantize:
        raise InvalidValueError(
            f"convert: the scale rule {scale_rule!r} is only for requantizing", f"pass {option('requantize')}"
        )
    device = check_device("convert", device)
    request = Request(to, parse_loaders("convert", loaders), requested, bool(requantize), scale_rule, device)
    writer = CheckpointWriter(Path(output).expanduser(), max_shard_bytes, executor, progress)
    writer.check("convert")
    with hub.one_commit():
        if not (pipeline := pipelines.find(source)):
            return _convert_model(open_checkpoint(source, dialect), request, writer)
        sources = {name: opening.open_source(f"{pipeline.where}/{name}") for name in pipeline.models}
        names = [name for name, each in sources.items() if opening.quantization_evidence(each)] or pipeline.denoisers()
        return components.write_pipeline(
            pipeline, names, writer, lambda name, own: _convert_model(interpret(sources[name], dialect), request, own)
        )


def _convert_model(checkpoint: Checkpoint, request: Request, writer: CheckpointWriter) -> Conversion:
    checkpoint.source.check_no_adapter("convert")
    try:
        return _run(checkpoint, request, writer)
    except LoaderError as error:
        raise refusal("convert", error, request.loaders, _alternatives(checkpoint, request)) from None


def write_checkpoint(
    checkpoint: Checkpoint, to: str, loaders: tuple[str, ...], output: Path, max_shard_bytes: int
) -> Conversion:
    """Converts a checkpoint that is in memory, losslessly. Only `checkpoint.source.path` identifies it for resuming."""
    writer = CheckpointWriter(output, max_shard_bytes, None, None)
    writer.check("save")
    return _run(checkpoint, Request(to, loaders, exact_tensor_scales=True), writer)


def _parse_target(to: str) -> str:
    with suppress(Error):
        to = parse_dtype("convert", to)[0].name
    return check_choice("convert", "target", to, [*DIALECTS, *PLAIN_TARGETS])


def _prepare(checkpoint: Checkpoint, request: Request) -> PreparedConversion:
    prepare = to_floats.prepare if request.to in PLAIN_TARGETS else to_dialect.prepare
    return prepare(renaming.named_for(request.to, request.loaders, checkpoint), request)


def _run(checkpoint: Checkpoint, request: Request, writer: CheckpointWriter) -> Conversion:
    to = request.to
    preparation.check_no_scale_is_ignored("convert", checkpoint)
    checkpoint, file_of_tensor = extras.with_quantized_extra_weights(checkpoint)
    prepared = _prepare(checkpoint, request)
    encoder, model = prepared.verdict.output.encoder, prepared.verdict.output.model
    if file_of_tensor and (not encoder.file_layout.can_shard or not encoder.file_layout.has_index):
        raise CheckpointError(
            f"convert: {to} has no place for the extra weight file {min(file_of_tensor.values())}",
            "move it out of the folder, or choose another dialect",
        )
    files: dict[str, list[Step]] = {"": []}
    for step in prepared.steps:
        files.setdefault(file_of_tensor.get(next(iter(step.entries[0].parts), ""), ""), []).append(step)
    embedded = preparation.files_from_header("convert", checkpoint, to, request.loaders)
    contents = OutputContents(
        encoder,
        model,
        files.pop(""),
        prepared.documents,
        embedded,
        files,
        preparation.read_back_check("convert", prepared.verdict.output),
    )
    tensors, n_resumed = writer.write(checkpoint.source, contents, (checkpoint.dialect, replace(request, device="cpu")))
    caveats, left_out = checkpoint.caveats() if to != checkpoint.dialect else (), checkpoint.source.left_out
    notes = (*caveats, *prepared.notes, *prepared.verdict.notes, *extras.notes_on_left_out(left_out))
    return Conversion(
        writer.output, checkpoint.dialect, to, tensors, notes, n_resumed, prepared.verdict.loaders, left_out
    )


def _alternatives(checkpoint: Checkpoint, request: Request) -> list[str]:
    """Returns the options that would get a refused request accepted. Each is tried on the headers."""

    def works(**changes: Any) -> bool:
        try:
            return bool(_prepare(checkpoint, replace(request, **changes)))
        except CheckpointError:
            return False

    found = [option("requantize")] * works(requantize=True)
    if not request.scheme and works(to="bfloat16"):
        found.append(option("to", "bfloat16"))
    return found if request.loaders or request.to in PLAIN_TARGETS else [*found, option("to", "narrowfloat")]
