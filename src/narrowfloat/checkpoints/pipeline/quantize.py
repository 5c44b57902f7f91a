"""Quantizes a checkpoint: plans from the headers, and then processes one tensor at a time."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from narrowfloat.architectures import Architecture, Role
from narrowfloat.architectures.names import with_wildcards
from narrowfloat.backends.devices import check_device
from narrowfloat.checkpoints.containers.interface import FLOATS
from narrowfloat.checkpoints.dialects import DIALECTS
from narrowfloat.checkpoints.dialects.encoder import Encoder
from narrowfloat.checkpoints.dialects.interface import OutputModel, OutputWeight
from narrowfloat.checkpoints.layers import Layer
from narrowfloat.checkpoints.loaders import LoaderError, Verdict, check, parse_loaders, refusal, targets
from narrowfloat.checkpoints.loaders.interface import Output, listed
from narrowfloat.checkpoints.loading import Checkpoint, interpret
from narrowfloat.checkpoints.pipeline import extras, preparation
from narrowfloat.checkpoints.pipeline.quantizer import Quantizer
from narrowfloat.checkpoints.pipeline.report import Report
from narrowfloat.checkpoints.pipeline.steps import Copy, Quantize, Step
from narrowfloat.checkpoints.pipeline.tasks import Progress
from narrowfloat.checkpoints.pipeline.writing import SHARD_BYTES, CheckpointWriter, OutputContents
from narrowfloat.checkpoints.sources import opening
from narrowfloat.errors import CheckpointError, check_choice, option
from narrowfloat.formats.schemes import SCHEMES, Scheme
from narrowfloat.recipes import Candidate, LayerPlan, Plan, Recipe, make_plan
from narrowfloat.recipes.plan import EXCLUDED


def quantize_checkpoint(
    source: str | os.PathLike[str],
    scheme: str | Scheme,
    output: str | os.PathLike[str],
    *,
    dialect: str = "compressed-tensors",
    scale_rule: str | None = None,
    device: str = "cpu",
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    loaders: str | Sequence[str] | None = None,
    max_shard_bytes: int = SHARD_BYTES,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Report:
    """Writes a copy of a model with its linear weights quantized. The copy appears whole or not at all.

    If the job is stopped, the same call carries on from the last finished shard.

    Args:
        source: a safetensors file, a model's folder or a name on the hub. It is only read.
        output: a folder that does not exist yet, or is empty.
        scale_rule: one of `scheme.rules`; by default the first, but "search" for NVFP4.
        device: "cpu", "cuda" or "cuda:N". Only a GPU needs torch.
        include: globs for more matrices to quantize, such as "lm_head". They match whole dotted parts of a name.
        exclude: globs for tensors to keep as they are, which win over `include`.
        loaders: the programs that must load the output, such as "vllm". By default, the dialect's usual ones.
        executor: writes each shard as a task. Its workers must see `source` and `output` at the same paths.
        progress: called with the source bytes done and their total, before the first tensor and after each one.

    Raises:
        CheckpointError: if the source is unreadable or not finite, or the loaders would not load the result correctly.
    """
    recipe, device = Recipe.parse("quantize", scheme, scale_rule, include, exclude), check_device("quantize", device)
    target = _Target(check_choice("quantize", "dialect", dialect, DIALECTS), parse_loaders("quantize", loaders))
    writer = CheckpointWriter(Path(output).expanduser(), max_shard_bytes, executor, progress)
    writer.check("quantize")

    checkpoint = _open_unquantized(source)
    layers = preparation.classify(checkpoint)
    try:
        plan, verdict = _plan(checkpoint, layers, recipe, target)
    except LoaderError as error:
        alternatives = _alternatives(checkpoint, layers, recipe, target, error)
        raise refusal("quantize", error, target.loaders, alternatives) from None
    encoder, model = verdict.output.encoder, verdict.output.model

    weights = dict(zip(plan.layers, model.weights, strict=True))
    steps: list[Step] = [Copy(checkpoint.entries[layer.name], layer) for layer in model.kept]
    for group in plan.groups():
        names, quantizer = [layer.name for layer in group], Quantizer(group[0].scale_rule, device)
        entries, transposed = [checkpoint.entries[name] for name in names], group[0].role is Role.STACKED_EXPERTS
        steps.append(Quantize([weights[name] for name in names], entries, names, quantizer, transposed))

    documents = preparation.documents(checkpoint, verdict)
    embedded = preparation.files_from_header("quantize", checkpoint, target.dialect, target.loaders)
    contents = OutputContents(
        encoder, model, steps, documents, embedded, verify=preparation.read_back_check("quantize", verdict.output)
    )
    tensors, n_resumed = writer.write(checkpoint.source, contents, (target.dialect, recipe))
    left_out = checkpoint.source.left_out
    notes = (*_notes(encoder.architecture, model), *encoder.notes(model), *verdict.notes)
    notes += tuple(extras.notes_on_left_out(left_out))
    return Report(
        writer.output,
        target.dialect,
        recipe.scheme,
        recipe.scale_rule,
        tensors,
        notes,
        n_resumed,
        verdict.loaders,
        left_out,
    )


@dataclass(frozen=True)
class _Target:
    """The dialect to write, and the loaders that the user named."""

    dialect: str
    loaders: tuple[str, ...]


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


def _plan(checkpoint: Checkpoint, layers: list[Layer], recipe: Recipe, target: _Target) -> tuple[Plan, Verdict]:
    """Plans the layers, and checks that the dialect can store them and that the loaders accept them."""
    encoder = preparation.make_encoder(DIALECTS[target.dialect].Encoder, checkpoint)
    candidates = [_candidate(layer, encoder.architecture, checkpoint) for layer in layers]
    plan = make_plan(recipe, candidates, encoder.ROLES, encoder.for_quantizing)
    if not plan.layers:
        raise _nothing_to_quantize(plan, encoder)
    weights = [_weight(encoder, layer, checkpoint.entries[name].shape) for name, layer in plan.layers.items()]
    _check_storable(target.dialect, encoder, recipe.scheme, weights)
    model = OutputModel(weights, [layer for layer in layers if layer.name in plan.kept])
    return plan, check(Output(target.dialect, encoder, model), target.loaders)


def _candidate(layer: Layer, architecture: Architecture, checkpoint: Checkpoint) -> Candidate:
    if layer.is_matrix:
        in_features = layer.spec.shape[0 if layer.role is Role.CONV1D else 1]
        return Candidate(layer.name, layer.role, architecture, in_features)
    is_known_stack = layer.role is Role.STACKED_EXPERTS and architecture.is_transposed_stack(layer.name, checkpoint)
    return Candidate(layer.name, layer.role, architecture, obstacle=None if is_known_stack else "not a weight matrix")


def _weight(encoder: Encoder, layer: LayerPlan, shape: tuple[int, ...]) -> OutputWeight:
    name = layer.name
    if layer.role is Role.STACKED_EXPERTS:  # the source has these as (experts, in, out)
        name, shape = f"{name}.weight", (shape[0], shape[2], shape[1])
    axis = -2 if layer.role is Role.CONV1D else -1
    return preparation.to_be_quantized(encoder, OutputWeight(name, shape, layer.scheme, layer.role, axis))


def _nothing_to_quantize(plan: Plan, encoder: Encoder) -> CheckpointError:
    if EXCLUDED in plan.kept.values():
        return CheckpointError("nothing to quantize: every layer is excluded", "exclude fewer")
    if Role.LINEAR not in encoder.ROLES:
        return CheckpointError(
            "nothing to quantize: this dialect is for experts that are stacked as gpt-oss's are", "choose another"
        )
    return CheckpointError(
        f"nothing to quantize: none of the {len(plan.kept)} tensors is a linear layer's weight, a float matrix named "
        "'<module>.weight'",
        f"add an embedding, router or head with {option('include', ['PATTERN'])}",
    )


def _check_storable(dialect: str, encoder: Encoder, scheme: Scheme, weights: list[OutputWeight]) -> None:
    """Refuses weights that the dialect cannot store in `scheme`."""

    def refused(candidate: Scheme) -> Iterator[OutputWeight]:
        stored = encoder.for_quantizing(candidate)
        return (
            each for each in weights if stored not in preparation.schemes_for(encoder, replace(each, scheme=stored))
        )

    if not (unfit := list(refused(scheme))):
        return
    our_dialect = f"pass {option('dialect', 'narrowfloat')}"
    if unfit[0].role is Role.CONV1D:
        raise CheckpointError(
            f"loaders of {dialect} would not scale {listed(unfit)}, stored (in, out) like GPT-2's Conv1D", our_dialect
        )
    fitting = [name for name, other in SCHEMES.items() if next(refused(other), None) is None]
    remedies = [f"choose from {', '.join(fitting)}"] if fitting else []
    if len(patterns := _patterns(unfit)) <= 3 and unfit != weights:
        remedies.append(f"pass {option('exclude', patterns)}")
    raise CheckpointError(
        f"{dialect} has no {scheme} for {unfit[0].name!r}, of shape {unfit[0].shape}"
        + f", and {len(unfit) - 1} more" * (len(unfit) > 1),
        ", or ".join([*remedies, our_dialect]),
    )


def _alternatives(
    checkpoint: Checkpoint, layers: list[Layer], recipe: Recipe, target: _Target, error: LoaderError
) -> list[str]:
    """Returns the options that would get a refused job accepted. Each is tried on the headers."""

    def accepting(dialect: str = target.dialect, **changes: Any) -> tuple[str, ...]:
        try:
            return _plan(checkpoint, layers, replace(recipe, **changes), replace(target, dialect=dialect))[1].loaders
        except CheckpointError:
            return ()

    found = []
    if names := [name for name, scheme in SCHEMES.items() if accepting(scheme=scheme)]:
        names.sort(key=lambda name: abs(SCHEMES[name].element.bits - recipe.scheme.element.bits))
        found.append(option("scheme", names[0]) + f" (or {', '.join(names[1:])})" * (len(names) > 1))
    patterns = _patterns(error.fault.layers)
    all_loaders = targets(target.dialect, target.loaders)
    if 0 < len(patterns) <= 4 and accepting(exclude=(*recipe.exclude, *patterns)) == all_loaders:
        found.append(option("exclude", patterns))
    others = ("compressed-tensors", "fp8", "modelopt", "gguf", "mlx") if target.loaders else ("compressed-tensors",)
    found += [option("dialect", name) for name in others if accepting(name)][:1]
    return found if target.loaders else [*found, option("dialect", "narrowfloat")]


def _patterns(layers: Sequence[OutputWeight | Layer]) -> list[str]:
    return list(dict.fromkeys(with_wildcards(each.module) for each in layers))


def _notes(architecture: Architecture, model: OutputModel) -> Iterator[str]:
    if not architecture.is_tested:
        which = f" {architecture.model_type!r}" if architecture.model_type else ""
        yield (
            f"The architecture{which} is unknown, so layers were chosen by name and shape alone. Check the choice, and "
            f"correct it with {option('include', ['PATTERN'])} and {option('exclude', ['PATTERN'])}."
        )
    if stacked := [layer for layer in model.kept if layer.role is Role.STACKED_EXPERTS]:
        yield f"Experts that are stacked in one tensor, such as {stacked[0].name}, are not quantized."
