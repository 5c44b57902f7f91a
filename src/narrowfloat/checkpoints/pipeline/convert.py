"""Converting a checkpoint to another dialect, keeping its codes and scales; or to ordinary floats."""

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from narrowfloat.architectures import Architecture
from narrowfloat.backends.devices import check_device
from narrowfloat.checkpoints import calibration_file
from narrowfloat.checkpoints.containers.interface import DTYPE_NAMES, TensorSpec
from narrowfloat.checkpoints.dialects import DIALECTS
from narrowfloat.checkpoints.dialects.encoder import Encoder
from narrowfloat.checkpoints.dialects.interface import OutputModel, OutputWeight, StaticScale
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.global_scales import storable
from narrowfloat.checkpoints.layers import Layer
from narrowfloat.checkpoints.loaders import LoaderError, Verdict, check, parse_loaders, refusal, targets
from narrowfloat.checkpoints.loaders.interface import PLAIN, Output
from narrowfloat.checkpoints.loading import Checkpoint, foreign_layout, open_checkpoint
from narrowfloat.checkpoints.pipeline import extras, planning, recoding
from narrowfloat.checkpoints.pipeline.jobs import SHARD_BYTES, Job, Work
from narrowfloat.checkpoints.pipeline.quantizer import Quantizer
from narrowfloat.checkpoints.pipeline.recoding import Change
from narrowfloat.checkpoints.pipeline.report import Conversion
from narrowfloat.checkpoints.pipeline.steps import Convert, Copy, Expand, MoveScale, Quantize, Step, factor_of
from narrowfloat.checkpoints.pipeline.tasks import Progress
from narrowfloat.checkpoints.sources import manifest
from narrowfloat.errors import CheckpointError, Error, InvalidValueError, check_choice, option
from narrowfloat.formats import dtypes
from narrowfloat.formats.dtypes import DType
from narrowfloat.formats.schemes import Scheme, parse_scheme
from narrowfloat.formats.spellings import parse_dtype
from narrowfloat.recipes import default_scale_rule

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

    `output`, `loaders`, `executor` and `progress` are as in `quantize_checkpoint`, and this too resumes.

    Args:
        to: a dialect; or "bfloat16", "float16" or "float32" for a checkpoint that is not quantized.
        dialect: the source's, if it is not to be told from its files.
        scheme: for every quantized weight. By default each keeps its own, or gets the nearest that `to` has.
        requantize: allows a weight whose values that scheme cannot hold to be quantized afresh, on `device` and by
            `scale_rule`, or to be expanded if the dialect cannot hold it quantized at all.

    Raises:
        CheckpointError: if the source is not understood, if precision would be lost and `requantize` is not set, or
            if the loaders would not load the result correctly.
    """
    to = _parse_target(to)
    wish = None if scheme is None else parse_scheme("convert", scheme)
    if to in PLAIN_TARGETS and wish:
        raise InvalidValueError(f"convert: {to} has no scheme, so {wish} has no use", "name a dialect, or drop it")
    if scale_rule is not None and not requantize:
        raise InvalidValueError(
            f"convert: the scale rule {scale_rule!r} is only for requantizing", f"pass {option('requantize')}"
        )
    device = check_device("convert", device)
    request = _Request(to, parse_loaders("convert", loaders), wish, bool(requantize), scale_rule, device)
    job = Job(Path(output).expanduser(), max_shard_bytes, executor, progress)
    job.check("convert")
    checkpoint = open_checkpoint(source, dialect)
    checkpoint.source.check_no_adapter("convert")
    try:
        return _run(checkpoint, request, job)
    except LoaderError as error:
        raise refusal("convert", error, request.loaders, _alternatives(checkpoint, request)) from None


def write_checkpoint(
    checkpoint: Checkpoint, to: str, loaders: tuple[str, ...], output: Path, max_shard_bytes: int
) -> Conversion:
    """The same, without loss, for entries that are in memory. Only `checkpoint.source.path` tells jobs apart."""
    job = Job(output, max_shard_bytes, None, None)
    job.check("save")
    return _run(checkpoint, _Request(to, loaders, keeps_tensor_scales=True), job)


@dataclass(frozen=True)
class _Request:
    to: str
    loaders: tuple[str, ...]
    scheme: Scheme | None = None
    requantize: bool = False
    scale_rule: str | None = None
    device: str = "cpu"
    keeps_tensor_scales: bool = False


@dataclass(frozen=True)
class _Plan:
    verdict: Verdict
    steps: list[Step]
    documents: dict[str, dict[str, Any]]
    notes: list[str]


def _parse_target(to: str) -> str:
    with suppress(Error):
        to = parse_dtype("convert", to)[0].name
    return check_choice("convert", "target", to, [*DIALECTS, *PLAIN_TARGETS])


def _plan(checkpoint: Checkpoint, request: _Request) -> _Plan:
    return _plain(checkpoint, request) if request.to in PLAIN_TARGETS else _quantized(checkpoint, request)


def _run(checkpoint: Checkpoint, request: _Request, job: Job) -> Conversion:
    to = request.to
    planning.check_no_scale_is_ignored("convert", checkpoint)
    checkpoint, homes = extras.with_quantized_second_weights(checkpoint)
    plan = _plan(checkpoint, request)
    encoder, model = plan.verdict.output.encoder, plan.verdict.output.model
    if homes and (not encoder.file_layout.can_shard or not encoder.file_layout.has_index):
        raise CheckpointError(
            f"convert: {to} has no place for the second file of weights {min(homes.values())}",
            "move it out of the folder, or choose another dialect",
        )
    files: dict[str, list[Step]] = {"": []}
    for step in plan.steps:
        files.setdefault(homes.get(next(iter(step.entries[0].parts), ""), ""), []).append(step)
    embedded = planning.files_from_header("convert", checkpoint, to, request.loaders)
    work = Work(
        encoder,
        model,
        files.pop(""),
        plan.documents,
        embedded,
        files,
        planning.reads_back("convert", plan.verdict.output),
    )
    tensors, n_resumed = job.run(checkpoint.source, work, (checkpoint.dialect, replace(request, device="cpu")))
    caveats, left_out = checkpoint.caveats() if to != checkpoint.dialect else (), checkpoint.source.left_out
    notes = (*caveats, *plan.notes, *plan.verdict.notes, *extras.notes_on_left_out(left_out))
    return Conversion(job.output, checkpoint.dialect, to, tensors, notes, n_resumed, plan.verdict.loaders, left_out)


def _alternatives(checkpoint: Checkpoint, request: _Request) -> list[str]:
    """The changes to a refused request that would be accepted. Each is tried on the headers."""

    def works(**changes: Any) -> bool:
        try:
            return bool(_plan(checkpoint, replace(request, **changes)))
        except CheckpointError:
            return False

    found = [option("requantize")] * works(requantize=True)
    if not request.scheme and works(to="bfloat16"):
        found.append(option("to", "bfloat16"))
    return found if request.loaders or request.to in PLAIN_TARGETS else [*found, option("to", "narrowfloat")]


def _quantized(checkpoint: Checkpoint, request: _Request) -> _Plan:
    encoder, entries = planning.make_encoder(DIALECTS[request.to].Encoder, checkpoint), checkpoint.entries
    if not any(entry.scheme for entry in entries.values()):
        raise CheckpointError(f"{checkpoint.path} has no quantized weight", f"quantize it to {request.to} instead")
    classified = planning.classify(checkpoint)
    candidates = (
        replace(_weight(checkpoint, each), transform=None) for each in classified if entries[each.name].scheme
    )
    if not request.scheme and not any(planning.schemes_for(encoder, weight) for weight in candidates):
        raise CheckpointError(_holds_none(checkpoint, request.to, encoder))
    steps: list[Step] = []
    keeps_tensor_scales = request.keeps_tensor_scales and request.to == "compressed-tensors"
    weights, kept, scales, notes = {}, [], [], []
    for layer in classified:
        entry = entries[layer.name]
        if planning.is_calibration(checkpoint, layer.name):
            scales.append(layer)
        elif not entry.scheme:
            kept.append(layer)
            steps.append(Copy(entry, layer))
        elif weight := _target(encoder, request, _weight(checkpoint, layer)):
            exact = _rounded_tensor_scale(entry, weight) if keeps_tensor_scales else None
            weights[layer.name] = replace(weight, has_exponents=_has_exponents(entry, weight), exact_tensor_scale=exact)
        else:
            steps.append(expand := _expand(checkpoint, layer, encoder.dtype))
            kept.append(expand.layer)
    if not weights:
        raise CheckpointError(_holds_none(checkpoint, request.to, encoder))
    architecture = encoder.architecture
    is_for_server = "vllm" in targets(request.to, request.loaders) and architecture.model_type is not None
    kept_scales: dict[str, Entry] = {}  # the weights whose tensor scales stay as they are
    for group in _groups(architecture, weights.values(), entries):
        sources = [entries[weight.name] for weight in group]
        needs_one_scale = (
            request.requantize and is_for_server and _has_unequal_tensor_scales(architecture, group, sources)
        )
        steps.append(step := _weights_step(request, group, sources, needs_one_scale))
        if isinstance(step, Convert):
            kept_scales |= {weight.name: entries[weight.name] for weight in group}
    placed, homeless = [], {}
    for layer in scales:
        entry, owner = entries[layer.name], layer.name.removesuffix(".input_scale") + ".weight"
        has_projection = f"{layer.name.removesuffix('_scale')}_proj.weight" in entries
        scale = StaticScale(layer.name, layer.spec, entry.form, weights.get(owner), checkpoint.kv_cache, has_projection)
        if place := encoder.stored_scale(scale):
            placed.append(scale)
            steps.append(MoveScale(entry, layer.name, place))
        else:
            homeless[layer.name] = factor_of(entry)
    with_inputs = {scale.weight.name for scale in placed if scale.weight}
    model = OutputModel(
        [replace(weight, has_input_scale=name in with_inputs) for name, weight in weights.items()],
        kept,
        placed,
        checkpoint.kv_cache,
    )
    layout = foreign_layout(checkpoint) if request.to != checkpoint.dialect else ""
    output = Output(request.to, encoder, model, lambda each: _tensor_scale(kept_scales.get(each.name)), layout)
    verdict = check(output, request.loaders)
    model, documents = verdict.output.model, planning.documents(checkpoint, verdict)
    if homeless or not encoder.records_calibration(model):
        documents[manifest.CALIBRATION] = calibration_file.document(homeless, model.weights, model.kv_cache)
        notes.append(
            f"How activations and caches are quantized{f', with {len(homeless)} scales,' if homeless else ''} is in "
            f"{manifest.CALIBRATION}, which only narrowfloat reads: {request.to} has no place for all of it."
        )
    return _Plan(verdict, steps, documents, [*notes, *encoder.notes(model)])


def _tensor_scale(entry: Entry | None) -> float | None:
    """That of a matrix, without reading the rest if the dialect allows."""
    if not (entry and entry.scheme and entry.scheme.tensor_scaled):
        return None
    return float((entry.factor().to("multiplier") if entry.factor else entry.read().tensor_scale).item())


def _rounded_tensor_scale(entry: Entry, weight: OutputWeight) -> float | None:
    """A matrix's tensor scale, if storing it as a divisor would not give it back."""
    if entry.scheme != weight.scheme or len(weight.shape) > 2 or (exact := _tensor_scale(entry)) is None:
        return None
    return exact if float(storable(np.array(exact, np.float32), "divisor").to("multiplier")) != exact else None


def _has_unequal_tensor_scales(architecture: Architecture, group: list[OutputWeight], entries: list[Entry]) -> bool:
    """Whether some that are known to be fused differ in their tensor scales."""
    if len(group) == 1:
        return False
    found = {
        (architecture.fused_group(weight.module), _tensor_scale(entry))
        for weight, entry in zip(group, entries, strict=True)
    }
    return len(found) > len(dict(found))


def _holds_none(checkpoint: Checkpoint, to: str, encoder: Encoder) -> str:
    name, entry = next(each for each in checkpoint.entries.items() if each[1].scheme)
    return (
        f"{to} cannot hold {name!r}, which is {entry.scheme} of shape {entry.shape}, and can hold none of these "
        f"weights in any scheme; choose another dialect, or convert to {encoder.dtype}"
    )


def _has_exponents(entry: Entry, weight: OutputWeight) -> bool:
    """DeepSeek stores its ue8m0 scales as floats. They are looked at only if the activations suggest that."""
    is_kept = (entry.scheme, entry.transform) == (weight.scheme, weight.transform) and not weight.scheme.scale.is_narrow
    is_likely = weight.activations is not None and weight.activations.scale == dtypes.float8_e8m0fnu
    return is_kept and is_likely and recoding.has_power_of_two_scales(entry.read())


def _weight(checkpoint: Checkpoint, layer: Layer) -> OutputWeight:
    entry = checkpoint.entries[layer.name]
    assert entry.scheme
    return OutputWeight(
        layer.name,
        entry.shape,
        entry.scheme,
        layer.role,
        entry.axis,
        entry.transform,
        entry.per_matrix,
        entry.activations,
        f"{layer.module}.input_scale" in checkpoint,
        entry.form,
    )


def _target(encoder: Encoder, request: _Request, source: OutputWeight) -> OutputWeight | None:
    """`source` as the dialect will hold it; None if it is to be expanded."""

    def choices(weight: OutputWeight) -> Sequence[Scheme]:
        if request.scheme is None:
            return planning.schemes_for(encoder, weight)
        wishes = dict.fromkeys([request.scheme, encoder.for_quantizing(request.scheme)])
        return [each for each in wishes if each in planning.schemes_for(encoder, replace(weight, scheme=each))]

    def distance(scheme: Scheme) -> tuple[int, int]:
        return recoding.change(source.scheme, scheme), abs(scheme.element.bits - source.scheme.element.bits)

    if source.scheme in (held := choices(source)):
        return source
    what = f"{source.name!r}, which is {source.scheme} of shape {source.shape}"
    what += f", blocked along axis {source.axis}" * (source.axis != -1) + ", transformed" * bool(source.transform)
    is_matrix = len(source.shape) > 1 and source.axis >= -2 and 0 not in source.shape
    best = min(held, key=distance, default=None)
    if best and is_matrix and not source.transform and recoding.change(source.scheme, best) < Change.REQUANTIZING:
        keeps_span = source.scheme.tensor_scaled if best.tensor_scaled else best.block == (None, None)
        return replace(source, scheme=best, per_matrix=source.per_matrix and keeps_span)
    best = min(choices(replace(source, transform=None)), key=distance, default=None) if is_matrix else None
    if best is None and request.scheme:
        raise CheckpointError(f"{request.to} has no {request.scheme} for {what}", "choose another scheme, or none")
    if not request.requantize:
        raise CheckpointError(
            f"{request.scheme or request.to} cannot hold {what}, without losing precision",
            f"pass {option('requantize')} to store "
            f"it as {best or encoder.dtype}, or {'name no scheme' if request.scheme else 'convert to narrowfloat'}",
        )
    return planning.to_be_quantized(encoder, replace(source, scheme=best)) if best else None


def _groups(
    architecture: Architecture, weights: Iterable[OutputWeight], entries: Mapping[str, Entry]
) -> list[list[OutputWeight]]:
    """Returns the weights that will share each tensor scale. Those of a group are all converted in the same way."""
    groups: dict[object, list[OutputWeight]] = {}
    for weight in weights:
        key: object = weight.name
        if weight.scheme.tensor_scaled and len(weight.shape) == 2:
            entry, siblings = (
                entries[weight.name],
                architecture.tensor_scale_group(weight.module, weight.shape[weight.axis]),
            )
            key = siblings, weight.scheme, entry.scheme, entry.transform == weight.transform, weight.axis
        groups.setdefault(key, []).append(weight)
    return list(groups.values())


def _weights_step(request: _Request, weights: list[OutputWeight], entries: list[Entry], is_redone: bool) -> Step:
    source, target = entries[0].scheme, weights[0].scheme
    assert source
    is_redone = is_redone or entries[0].transform != weights[0].transform
    change = Change.REQUANTIZING if is_redone else recoding.change(source, target)
    if not request.requantize or change < Change.NARROWER_SCALES:
        return Convert(weights, entries, None)
    quantizer = Quantizer(default_scale_rule("convert", target, request.scale_rule), request.device)
    if change is Change.REQUANTIZING:
        return Quantize(weights, entries, [weight.name for weight in weights], quantizer)
    return Convert(weights, entries, quantizer)


def _plain(checkpoint: Checkpoint, request: _Request) -> _Plan:
    """Narrow tensors and those of the model's own dtype get the new dtype. Any kept wider on purpose stay so."""
    dtype = dtypes.ALL_DTYPES[request.to]
    old, config = planning.model_dtype(checkpoint), planning.plain_config(checkpoint)
    steps: list[Step] = []
    n_dropped = 0
    for layer in planning.classify(checkpoint):
        entry = checkpoint.entries[layer.name]
        found = dtypes.ALL_DTYPES.get(entry.dtype)
        is_expanded = found and found != dtype and (found.is_narrow or found == old)
        if planning.is_calibration(checkpoint, layer.name):
            n_dropped += 1
        else:
            steps.append(_expand(checkpoint, layer, dtype) if is_expanded else Copy(entry, layer))
    encoder = Encoder(_with_dtype(config, dtype, not planning.is_diffusers(config)) if config else {}, dtype, {})
    encoder.stem = checkpoint.source.weights_stem
    output = Output(PLAIN, encoder, OutputModel([], []), foreign_layout=foreign_layout(checkpoint))
    verdict = check(output, request.loaders)
    notes = [f"{n_dropped} scales of activations and caches have no use here, and were left out."] if n_dropped else []
    return _Plan(verdict, steps, planning.documents(checkpoint, verdict), notes)


def _expand(checkpoint: Checkpoint, layer: Layer, dtype: DType) -> Expand:
    entry = checkpoint.entries[layer.name]
    name, turned = checkpoint.unquantized(layer.name)
    shape = (*entry.shape[:-2], entry.shape[-1], entry.shape[-2]) if turned else entry.shape
    return Expand(entry, Layer(name, TensorSpec(DTYPE_NAMES[dtype.name], shape), layer.role), layer.name, turned)


def _with_dtype(config: dict[str, Any], dtype: DType, is_top: bool = True) -> dict[str, Any]:
    """A model of several parts has a config, with a dtype, for each."""
    keys = [key for key in ("dtype", "torch_dtype") if config.get(key)] or ["dtype"] * is_top
    parts = {key: value for key, value in config.items() if key.endswith("_config") and isinstance(value, dict)}
    return (
        config | {key: _with_dtype(part, dtype, False) for key, part in parts.items()} | dict.fromkeys(keys, dtype.name)
    )
