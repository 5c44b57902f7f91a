"""Quantizing a checkpoint: plan everything from the headers, then stream the tensors through one at a time."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from narrowfloat.checkpoints import extras, layers, planning, sources
from narrowfloat.checkpoints.containers.interface import FLOATS
from narrowfloat.checkpoints.devices import check_device
from narrowfloat.checkpoints.dialects import DIALECTS
from narrowfloat.checkpoints.dialects.encoder import Encoder
from narrowfloat.checkpoints.dialects.interface import Model, Weight
from narrowfloat.checkpoints.jobs import SHARD_BYTES, Job, Work
from narrowfloat.checkpoints.layers import Layer, Role, Selection
from narrowfloat.checkpoints.loaders import LoaderError, Verdict, check, parse_loaders, refusal, targets
from narrowfloat.checkpoints.loaders.interface import Output, listed
from narrowfloat.checkpoints.loading import Checkpoint, interpret
from narrowfloat.checkpoints.quantizer import Quantizer, choose_rule
from narrowfloat.checkpoints.report import Report
from narrowfloat.checkpoints.steps import Copy, Quantize, Step
from narrowfloat.checkpoints.tasks import Progress
from narrowfloat.errors import CheckpointError, check_choice
from narrowfloat.formats.schemes import SCHEMES, Scheme, parse_scheme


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
        source: a safetensors file, a model's folder or a hub id. It is only read.
        output: a folder that does not exist yet, or is empty.
        scale_rule: one of `scheme.rules`; by default the first, but "search" for NVFP4.
        device: "cpu", "cuda" or "cuda:N". Only a GPU needs torch.
        include: globs for more matrices to quantize, such as "lm_head". They match whole dotted parts of a name.
        exclude: globs for tensors to keep as they are, which win over `include`.
        loaders: the programs that must load the output, such as "vllm". By default, the dialect's usual ones.
        executor: writes each shard as a task. Its workers must see `source` and `output` at the same paths.
        progress: called with the source's bytes done and in all, once before the first tensor and after each.

    Raises:
        CheckpointError: if the source is unreadable or not finite, or the loaders would not load the result correctly.
    """
    scheme = parse_scheme("quantize", scheme)
    quantizer = Quantizer(choose_rule("quantize", scheme, scale_rule), check_device("quantize", device))
    dialect = check_choice("quantize", "dialect", dialect, DIALECTS)
    request = _Request(scheme, dialect, _as_tuple(include), _as_tuple(exclude), parse_loaders("quantize", loaders))
    job = Job(Path(output).expanduser(), max_shard_bytes, executor, progress)
    job.check("quantize")

    checkpoint = _open_unquantized(source)
    classified = planning.classify(checkpoint)
    try:
        verdict, selection = _choose(checkpoint, classified, request)
    except LoaderError as error:
        raise refusal(
            "quantize", error, request.loaders, _alternatives(checkpoint, classified, request, error)
        ) from None
    encoder, model = verdict.output.encoder, verdict.output.model

    sources_of = {weight.name: layer.name for weight, layer in zip(model.weights, selection.chosen, strict=True)}
    steps: list[Step] = [Copy(checkpoint.entries[layer.name], layer) for layer in model.kept]
    for group in planning.sharing_a_tensor_scale(model.weights, encoder.architecture):
        names = [sources_of[weight.name] for weight in group]
        entries = [checkpoint.entries[name] for name in names]
        steps.append(Quantize(group, entries, names, quantizer, turned=group[0].role is Role.STACKED_EXPERTS))

    documents = planning.documents(checkpoint, verdict)
    embedded = planning.files_from_header("quantize", checkpoint, dialect, request.loaders)
    work = Work(encoder, model, steps, documents, embedded, verify=planning.reads_back("quantize", verdict.output))
    tensors, n_resumed = job.run(checkpoint.source, work, (dialect, scheme, quantizer.rule))
    left_out = checkpoint.source.left_out
    notes = (*_notes(selection), *encoder.notes(model), *verdict.notes, *extras.notes_on_left_out(left_out))
    return Report(job.output, dialect, scheme, quantizer.rule, tensors, notes, n_resumed, verdict.loaders, left_out)


@dataclass(frozen=True)
class _Request:
    scheme: Scheme
    dialect: str
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    loaders: tuple[str, ...]


def _as_tuple(patterns: Sequence[str]) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def _choose(checkpoint: Checkpoint, classified: list[Layer], request: _Request) -> tuple[Verdict, Selection]:
    """Chooses the weights, and checks that the dialect holds them and that the loaders take them."""
    encoder = planning.make_encoder(DIALECTS[request.dialect].Encoder, checkpoint)
    selection = layers.select(classified, encoder.config, encoder.ROLES, request.include, request.exclude)
    weights = [_weight(encoder, layer, encoder.for_quantizing(request.scheme)) for layer in selection.chosen]
    _check_held(request.dialect, encoder, request.scheme, weights)
    return check(Output(request.dialect, encoder, Model(weights, selection.kept)), request.loaders), selection


def _alternatives(checkpoint: Checkpoint, classified: list[Layer], request: _Request, error: LoaderError) -> list[str]:
    """The changes to a refused request that would be accepted. Each is tried on the headers."""

    def works(**changes: Any) -> bool:
        try:
            verdict, _ = _choose(checkpoint, classified, replace(request, **changes))
        except CheckpointError:
            return False
        return "exclude" not in changes or verdict.loaders == targets(request.dialect, request.loaders)

    found = []
    if names := [name for name, scheme in SCHEMES.items() if works(scheme=scheme)]:
        names.sort(key=lambda name: abs(SCHEMES[name].element.bits - request.scheme.element.bits))
        found.append(f"--scheme {names[0]}" + f" (or {', '.join(names[1:])})" * (len(names) > 1))
    patterns = list(dict.fromkeys(layers.family(each.module) for each in error.problem.layers))
    if 0 < len(patterns) <= 4 and works(exclude=(*request.exclude, *patterns)):
        found.append(" ".join(f"--exclude {pattern!r}" for pattern in patterns))
    others = ("compressed-tensors", "fp8", "modelopt", "gguf", "mlx") if request.loaders else ("compressed-tensors",)
    found += [f"--dialect {name}" for name in others if works(dialect=name)][:1]
    return found if request.loaders else [*found, "--dialect narrowfloat"]


def _open_unquantized(source: str | os.PathLike[str]) -> Checkpoint:
    """Quantized elements mean nothing without their scales, and are not to be taken for weights."""
    opened = sources.open_source(source)
    opened.check_no_adapter("quantize")
    evidence = sources.quantization_evidence(opened)
    for name, tensor in opened.tensors.items():
        dtype = FLOATS.get(tensor.spec.dtype)
        if dtype.is_narrow if dtype else name.endswith((".weight", ".elements")):
            evidence = evidence or f"it has the {tensor.spec.dtype} tensor {name!r}"
    if evidence:
        raise CheckpointError(
            f"{opened.path} is already quantized: {evidence}", "start from the original model, or use convert"
        )
    return interpret(opened)


def _weight(encoder: Encoder, layer: Layer, scheme: Scheme) -> Weight:
    name, shape = layer.name, layer.spec.shape
    if layer.role is Role.STACKED_EXPERTS:  # those that can be chosen are stored (experts, in, out)
        name, shape = f"{name}.weight", (shape[0], shape[2], shape[1])
    axis = -2 if layer.role is Role.CONV1D else -1
    return planning.to_be_quantized(encoder, Weight(name, shape, scheme, layer.role, axis))


def _check_held(dialect: str, encoder: Encoder, scheme: Scheme, weights: list[Weight]) -> None:
    def refused(candidate: Scheme) -> Iterator[Weight]:
        stored = encoder.for_quantizing(candidate)
        return (each for each in weights if stored not in planning.schemes_for(encoder, replace(each, scheme=stored)))

    if not (misfits := list(refused(scheme))):
        return
    if misfits[0].role is Role.CONV1D:
        raise CheckpointError(
            f"{dialect} cannot hold {listed(misfits)}, stored (in, out) like GPT-2's Conv1D, so that its loaders "
            "scale them correctly",
            "pass --dialect narrowfloat",
        )
    fitting = [name for name, other in SCHEMES.items() if next(refused(other), None) is None]
    remedies = [f"choose from {', '.join(fitting)}"] if fitting else []
    if len(patterns := dict.fromkeys(layers.family(each.module) for each in misfits)) <= 3 and misfits != weights:
        remedies.append(f"pass {' '.join(f'--exclude {each!r}' for each in patterns)}")
    raise CheckpointError(
        f"{dialect} has no {scheme} for {misfits[0].name!r}, of shape {misfits[0].shape}"
        + f", and {len(misfits) - 1} more" * (len(misfits) > 1)
        + f"; {', or '.join([*remedies, 'pass --dialect narrowfloat'])}"
    )


def _notes(selection: Selection) -> Iterator[str]:
    if selection.architecture not in layers.ARCHITECTURES:
        which = f" {selection.architecture!r}" if selection.architecture else ""
        yield (
            f"The architecture{which} is unknown, so layers were chosen by name and shape alone. "
            "Check the choice, and correct it with --include and --exclude."
        )
    if stacked := [layer for layer in selection.kept if layer.role is Role.STACKED_EXPERTS]:
        yield f"Experts that are stacked in one tensor, such as {stacked[0].name}, are not quantized."
