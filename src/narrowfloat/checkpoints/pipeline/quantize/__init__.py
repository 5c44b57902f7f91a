"""Quantizes a checkpoint: plans from the headers, calibrates if asked, and then writes one tensor at a time."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path

from narrowfloat.architectures import Role
from narrowfloat.backends.devices import check_device
from narrowfloat.checkpoints.containers.interface import FLOATS
from narrowfloat.checkpoints.loaders.interface import listed
from narrowfloat.checkpoints.loading import Checkpoint, interpret
from narrowfloat.checkpoints.pipeline import extras, preparation
from narrowfloat.checkpoints.pipeline.calibration import interface
from narrowfloat.checkpoints.pipeline.calibration.interface import CalibrationSettings, StageProgress
from narrowfloat.checkpoints.pipeline.calibration.work_folder import work_folder
from narrowfloat.checkpoints.pipeline.diffusion import components, renaming
from narrowfloat.checkpoints.pipeline.quantize import coverage
from narrowfloat.checkpoints.pipeline.quantize.contents import output_contents
from narrowfloat.checkpoints.pipeline.quantize.measuring import Measured, measure
from narrowfloat.checkpoints.pipeline.quantize.mixing import Budget
from narrowfloat.checkpoints.pipeline.quantize.planning import Job
from narrowfloat.checkpoints.pipeline.quantize.remedies import checked, with_substitutes
from narrowfloat.checkpoints.pipeline.quantize.request import DEFAULT_DIALECT, Request, parse_request
from narrowfloat.checkpoints.pipeline.report import Report
from narrowfloat.checkpoints.pipeline.tasks import Progress
from narrowfloat.checkpoints.pipeline.writing import SHARD_BYTES, CheckpointWriter, identity
from narrowfloat.checkpoints.sources import hub, manifest, opening, pipelines
from narrowfloat.errors import CheckpointError, InvalidTypeError, InvalidValueError, option
from narrowfloat.formats.schemes import Scheme


class _Default(str):
    """A default that a recipe file replaces, unlike the same string passed by the caller."""


_DEFAULT_DIALECT = _Default(DEFAULT_DIALECT)


def quantize_checkpoint(
    source: str | os.PathLike[str],
    scheme: str | Scheme | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    dialect: str | None = _DEFAULT_DIALECT,
    scale_rule: str | None = None,
    device: str = "cpu",
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    loaders: str | Sequence[str] | None = None,
    calibrate: bool | None = None,
    calibration_text: str | os.PathLike[str] | None = None,
    calibration_tokens: int | None = None,
    seed: int | None = None,
    activations: str | Scheme | None = None,
    kv_cache: str | None = None,
    layers: Mapping[str, str | Scheme | None] | None = None,
    bits: float | None = None,
    recipe: str | os.PathLike[str] | None = None,
    text_encoders: bool = False,
    max_shard_bytes: int = SHARD_BYTES,
    executor: Executor | None = None,
    progress: Progress | None = None,
    stage_progress: StageProgress | None = None,
) -> Report:
    """Writes a copy of a model with its linear weights quantized. The copy appears whole or not at all.

    If the job is stopped, the same call carries on from its finished calibration work and shards.

    Args:
        source: a safetensors file, a model's folder or a name on the hub. It is only read. Of a diffusers pipeline,
            the transformer is quantized and the rest is copied.
        scheme: the weights' scheme. It is required unless `recipe` has one.
        output: a folder that does not exist yet, or is empty. It is required.
        dialect: the output's dialect. A recipe's dialect replaces the default.
        scale_rule: one of `scheme.rules`; by default the first, but "search" for NVFP4.
        device: "cpu", "cuda" or "cuda:N". Only a GPU or calibration needs torch.
        include: globs for more matrices to quantize, such as "lm_head". They match whole dotted parts of a name.
            In a diffusion model, "modulation" stands for all the modulation layers.
        exclude: globs for tensors to keep as they are, which win over `include`.
        loaders: the programs that must load the output, such as "vllm". By default, the dialect's usual ones.
        calibrate: whether to run the model and fit the weights to its activations. By default it is on only if
            `calibration_text`, `bits` or a static scale for `activations` asks for it.
        calibration_text: a file of plain text, or of chats in JSON Lines. Without it the model writes its own text.
        calibration_tokens: how many tokens to calibrate on. By default it depends on the device and the model.
        seed: the seed for the calibration text, by default 0.
        activations: the scheme in which servers are to quantize the layers' inputs.
        kv_cache: "fp8" measures and writes the scales for an FP8 KV cache.
        layers: maps globs to other schemes, or to "none" to keep those layers. The last match wins.
        bits: the most bits for each quantized weight on average, scales included. The layers that gain most get wider
            schemes than `scheme`.
        recipe: a TOML file with any of the options from `scheme` to `bits`, except `output` and `device`. Arguments
            override it, and `layers` is added after its own.
        text_encoders: whether a pipeline's text encoders are quantized too. They get only the scheme and its rule.
        executor: writes each shard as a task. Its workers must see `source` and `output` at the same paths.
        progress: called with the source bytes done and their total, before the first tensor and after each one.
        stage_progress: called with the name of a stage of calibration, its steps done and their total.

    Raises:
        CheckpointError: if the source is unreadable or not finite, or the loaders would not load the result correctly.
    """
    if output is None:
        raise InvalidTypeError("quantize: no output is given", "pass output, a new or empty folder")
    request = parse_request(
        recipe,
        scheme=scheme,
        dialect=None if dialect is _DEFAULT_DIALECT else dialect,
        scale_rule=scale_rule,
        include=include,
        exclude=exclude,
        loaders=loaders,
        calibrate=calibrate,
        calibration_text=calibration_text,
        calibration_tokens=calibration_tokens,
        seed=seed,
        activations=activations,
        kv_cache=kv_cache,
        layers=layers,
        bits=bits,
    )
    device = check_device("quantize", device)
    writer = CheckpointWriter(Path(output).expanduser(), max_shard_bytes, executor, progress)
    writer.check("quantize")

    with hub.one_commit():
        if pipeline := pipelines.find(source):
            return _quantize_pipeline(pipeline, text_encoders, request, writer, device)
        if text_encoders:
            raise InvalidValueError(
                f"quantize: {option('text_encoders')} is for a diffusers pipeline, and {source} has no "
                f"{manifest.PIPELINE_INDEX}",
                "pass the pipeline's folder, or leave it out",
            )
        return _quantize_model(source, request, writer, device, stage_progress)


def _quantize_pipeline(
    pipeline: pipelines.Pipeline, text_encoders: bool, request: Request, writer: CheckpointWriter, device: str
) -> Report:
    _check_no_calibration(request)
    plain = replace(request, recipe=replace(request.recipe, include=(), exclude=(), layers=(), activations=None))
    requests = dict.fromkeys(pipeline.text_encoders() if text_encoders else (), plain)
    requests |= dict.fromkeys(pipeline.denoisers(), request)
    return components.write_pipeline(
        pipeline,
        list(requests),
        writer,
        lambda name, own: _quantize_model(f"{pipeline.where}/{name}", requests[name], own, device, None),
    )


def _check_no_calibration(request: Request) -> None:
    if request.runs_model:
        raise InvalidValueError(
            "quantize: these options need calibration on text, which a diffusion model cannot run on",
            f"round to nearest, with no activations or with dynamic ones such as {option('activations', 'fp8_row')}",
        )


def _quantize_model(
    source: str | os.PathLike[str],
    request: Request,
    writer: CheckpointWriter,
    device: str,
    stage_progress: StageProgress | None,
) -> Report:
    checkpoint = renaming.named_for(request.dialect, request.loaders, _open_unquantized(source))
    if preparation.is_diffusers(checkpoint.config or {}):
        _check_no_calibration(request)
    job = with_substitutes(Job(checkpoint, preparation.classify(checkpoint), request))
    checked(job)
    if not request.runs_model:
        return _write(writer, Measured(job), device, request)

    # Whatever the headers can refuse is refused now, and not after hours of calibration.
    if request.bits is not None:
        Budget.of(job, request.bits)
    draft = output_contents(Measured(job, scales=dict.fromkeys(job.static_scales, 1.0)), device)
    n_bytes = writer.check_contents(checkpoint.source, draft)
    if request.calibrate:  # the calibrated weights are on disk twice
        n_weight_bytes = sum(map(job.n_bytes, job.weights))
        n_bytes += 2 * max(n_weight_bytes, int(min(request.bits or 0, 8.25) * job.n_values / 8)) - n_weight_bytes
    key = identity(checkpoint.source, replace(request, text=None, is_recorded=True), device)
    with work_folder(writer.output, key, n_bytes) as folder:
        settings = CalibrationSettings(folder, device, request.text, request.tokens, request.seed, stage_progress)
        measured = measure(job, interface.open_calibrator(checkpoint, settings), device)
        return _write(writer, measured, device, (key, measured.report, measured.scales))


def _write(writer: CheckpointWriter, measured: Measured, device: str, options: object) -> Report:
    job = measured.job
    source, request, recipe = job.checkpoint.source, job.request, job.request.recipe
    tensors, n_resumed = writer.write(source, output_contents(measured, device), options)
    return Report(
        writer.output,
        request.dialect,
        recipe.scheme,
        recipe.scale_rule,
        tensors,
        (*_notes(job), *measured.notes, *extras.notes_on_left_out(source.left_out)),
        n_resumed,
        job.verdict.loaders,
        source.left_out,
        schemes=job.plan.requested,
        bits=job.bits,
        activations=recipe.activations if isinstance(recipe.activations, Scheme) else None,
        kv_cache=request.kv_cache,
        calibration=measured.report,
        can_calibrate=_can_calibrate(job),
    )


def _open_unquantized(source: str | os.PathLike[str]) -> Checkpoint:
    """Opens the source. Refuses a quantized one, whose elements would be mistaken for weights."""
    opened = opening.open_source(source)
    opened.check_no_adapter("quantize")
    evidence = opening.quantization_evidence(opened)
    for name, tensor in opened.tensors.items():
        dtype = FLOATS.get(tensor.spec.dtype)
        if dtype.is_narrow if dtype else name.endswith((".weight", ".elements")):
            evidence = evidence or f"it has the {tensor.spec.dtype} tensor {name!r}"
    if evidence:
        raise CheckpointError(
            f"{opened.path} is already quantized: {evidence}", "start from the original model, or use convert"
        )
    return interpret(opened)


def _can_calibrate(job: Job) -> bool:
    config = job.encoder.config
    classes = str(config.get("architectures"))
    is_causal = job.encoder.architecture.is_decoder or "ForCausalLM" in classes or "LMHeadModel" in classes
    has_language_half = "text_config" in config and "ForConditionalGeneration" in classes
    return (is_causal or has_language_half) and not any(each.signed_scales for each in job.plan.requested.values())


def _notes(job: Job) -> Iterator[str]:
    architecture, model = job.encoder.architecture, job.verdict.output.model
    if not architecture.is_tested:
        which = f" {architecture.model_type!r}" if architecture.model_type else ""
        yield (
            f"The architecture{which} is unknown, so layers were chosen by name and shape alone. Check the choice, and "
            f"correct it with {option('include', ['PATTERN'])} and {option('exclude', ['PATTERN'])}."
        )
    if stacked := [layer for layer in model.kept if layer.role is Role.STACKED_EXPERTS]:
        yield f"The stacked experts {listed(stacked)} are not quantized."
    yield from job.notes
    yield from coverage.notes(job.layers, job.plan)
    yield from job.encoder.notes(model)
    yield from job.verdict.notes
    if job.needs_calibration_file:
        yield f"How activations and caches are quantized is in {manifest.CALIBRATION}, which only narrowfloat reads."
