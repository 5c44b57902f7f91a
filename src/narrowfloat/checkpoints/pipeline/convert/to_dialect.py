"""Prepares a conversion to a quantized dialect: chooses each weight's scheme and the step that writes it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from narrowfloat.architectures import Architecture
from narrowfloat.checkpoints import calibration_file
from narrowfloat.checkpoints.dialects import DIALECTS, splitting
from narrowfloat.checkpoints.dialects.encoder import Encoder
from narrowfloat.checkpoints.dialects.interface import OutputModel, OutputWeight, StaticScale
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.global_scales import storable
from narrowfloat.checkpoints.layers import Layer
from narrowfloat.checkpoints.loaders import check, targets
from narrowfloat.checkpoints.loaders.interface import Output
from narrowfloat.checkpoints.loading import Checkpoint, foreign_layout
from narrowfloat.checkpoints.pipeline import preparation, recoding
from narrowfloat.checkpoints.pipeline.convert.request import PreparedConversion, Request
from narrowfloat.checkpoints.pipeline.convert.to_floats import dequantize_step
from narrowfloat.checkpoints.pipeline.quantizer import Quantizer
from narrowfloat.checkpoints.pipeline.recoding import Change
from narrowfloat.checkpoints.pipeline.steps import Convert, Copy, Quantize, Step, WriteStaticScale, static_scale_of
from narrowfloat.checkpoints.sources import manifest
from narrowfloat.errors import CheckpointError, option
from narrowfloat.formats import dtypes
from narrowfloat.formats.schemes import Scheme
from narrowfloat.recipes import default_scale_rule


def prepare(checkpoint: Checkpoint, request: Request) -> PreparedConversion:
    encoder = preparation.make_encoder(DIALECTS[request.to].Encoder, checkpoint, targets(request.to, request.loaders))
    entries = checkpoint.entries
    if not any(entry.scheme for entry in entries.values()):
        raise CheckpointError(f"{checkpoint.path} has no quantized weight", f"quantize it to {request.to} instead")
    classified = [replace(each, may_round=request.requantize) for each in preparation.classify(checkpoint)]
    candidates = (
        replace(_weight(checkpoint, each), transform=None) for each in classified if entries[each.name].scheme
    )
    if not request.scheme and not any(preparation.schemes_for(encoder, weight) for weight in candidates):
        raise _no_weight_fits(checkpoint, request.to, encoder)
    steps: list[Step] = []
    exact_tensor_scales = request.exact_tensor_scales and request.to == "compressed-tensors"
    weights, kept, scales, notes = {}, [], [], []
    for layer in classified:
        entry = entries[layer.name]
        if preparation.is_calibration(checkpoint, layer.name):
            scales.append(layer)
        elif not (entry.scheme or entry.chunks):
            kept.append(layer)
            steps.append(Copy(entry, layer))
        elif entry.scheme and (weight := _target(encoder, request, _weight(checkpoint, layer))):
            exact = _rounded_tensor_scale(entry, weight) if exact_tensor_scales else None
            weights[layer.name] = replace(weight, has_exponents=_has_exponents(entry, weight), exact_tensor_scale=exact)
        else:
            if entry.chunks and request.to == checkpoint.dialect:  # rounding it as it was rounded changes nothing
                layer = replace(layer, may_round=True)
            dtype = dtypes.float32 if encoder.rounding(layer) else encoder.dtype  # so that it is rounded only once
            steps.append(dequantize := dequantize_step(checkpoint, layer, dtype))
            kept.append(dequantize.layer)
    if not weights:
        raise _no_weight_fits(checkpoint, request.to, encoder)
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
    placed, unsupported = [], {}
    for layer in scales:
        entry, owner = entries[layer.name], layer.name.removesuffix(".input_scale") + ".weight"
        has_projection = f"{layer.name.removesuffix('_scale')}_proj.weight" in entries
        scale = StaticScale(layer.name, layer.spec, entry.form, weights.get(owner), checkpoint.kv_cache, has_projection)
        if not layer.name.endswith((".q_scale", ".prob_scale")) and (places := splitting.stored_scales(encoder, scale)):
            placed.append(scale)
            steps.append(WriteStaticScale(entry, layer.name, places))
        else:
            unsupported[layer.name] = static_scale_of(entry)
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
    model, documents = verdict.output.model, preparation.documents(checkpoint, verdict)
    if unsupported or not encoder.records_calibration(model):
        stored = verdict.output.stored.model.weights
        documents[manifest.CALIBRATION] = calibration_file.document(unsupported, stored, model.kv_cache)
        with_scales = f", with {len(unsupported)} scales," if unsupported else ""
        notes.append(
            f"How activations and caches are quantized{with_scales} is in "
            f"{manifest.CALIBRATION}, which only narrowfloat reads: {request.to} has no place for all of it."
        )
    return PreparedConversion(verdict, steps, documents, [*notes, *encoder.notes(model)])


def _tensor_scale(entry: Entry | None) -> float | None:
    """Returns a matrix's tensor scale, if it has one, without reading the elements if the dialect allows that."""
    if not (entry and entry.scheme and entry.scheme.tensor_scaled):
        return None
    return float((entry.factor().to("multiplier") if entry.factor else entry.read().tensor_scale).item())


def _rounded_tensor_scale(entry: Entry, weight: OutputWeight) -> float | None:
    """Returns a matrix's tensor scale if storing it as a divisor would round it, and otherwise None."""
    if entry.scheme != weight.scheme or len(weight.shape) > 2 or (exact := _tensor_scale(entry)) is None:
        return None
    return exact if float(storable(np.array(exact, np.float32), "divisor").to("multiplier")) != exact else None


def _has_unequal_tensor_scales(architecture: Architecture, group: list[OutputWeight], entries: list[Entry]) -> bool:
    """Whether any weights of the group that servers are known to fuse have different tensor scales."""
    if len(group) == 1:
        return False
    found = {
        (architecture.fused_group(weight.module), _tensor_scale(entry))
        for weight, entry in zip(group, entries, strict=True)
    }
    return len(found) > len(dict(found))


def _no_weight_fits(checkpoint: Checkpoint, to: str, encoder: Encoder) -> CheckpointError:
    name, entry = next(each for each in checkpoint.entries.items() if each[1].scheme)
    return CheckpointError(
        f"{to} cannot hold {name!r}, which is {entry.scheme} of shape {entry.shape}, and can hold none of these "
        "weights in any scheme",
        f"choose another dialect, or convert to {encoder.dtype}",
    )


def _has_exponents(entry: Entry, weight: OutputWeight) -> bool:
    """Whether float scales are all powers of two, as DeepSeek's are. It reads them only for e8m0-scaled activations."""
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


def _target(encoder: Encoder, request: Request, source: OutputWeight) -> OutputWeight | None:
    """Returns `source` as the dialect will store it, or None if it has to be dequantized."""

    def choices(weight: OutputWeight) -> Sequence[Scheme]:
        if request.scheme is None:
            return preparation.schemes_for(encoder, weight)
        variants = dict.fromkeys([request.scheme, encoder.for_quantizing(request.scheme)])
        return [each for each in variants if each in preparation.schemes_for(encoder, replace(weight, scheme=each))]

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
    return preparation.to_be_quantized(encoder, replace(source, scheme=best)) if best else None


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


def _weights_step(request: Request, weights: list[OutputWeight], entries: list[Entry], must_requantize: bool) -> Step:
    source, target = entries[0].scheme, weights[0].scheme
    assert source
    must_requantize = must_requantize or entries[0].transform != weights[0].transform
    change = Change.REQUANTIZING if must_requantize else recoding.change(source, target)
    if not request.requantize or change < Change.NARROWER_SCALES:
        return Convert(weights, entries, None)
    quantizer = Quantizer(default_scale_rule("convert", target, request.scale_rule), request.device)
    if change is Change.REQUANTIZING:
        return Quantize(weights, entries, [weight.name for weight in weights], quantizer)
    return Convert(weights, entries, quantizer)
