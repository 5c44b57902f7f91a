"""Finds the options that would get a refused job accepted. Each is tried on the headers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from narrowfloat.checkpoints.loaders import OURS, LoaderError, Verdict, refusal, targets
from narrowfloat.checkpoints.pipeline.calibration.interface import has_static_scale
from narrowfloat.checkpoints.pipeline.quantize.planning import Job, patterns_for
from narrowfloat.errors import option
from narrowfloat.formats.schemes import SCHEMES
from narrowfloat.recipes.recipe import NONE

_ACTIVATIONS = ("nvfp4", "mxfp4", "mxfp8", "fp8_row", "fp8_group", "fp8_tensor")


def checked(job: Job) -> Verdict:
    """Returns the loaders' verdict, or raises an error that lists the alternatives."""
    try:
        return job.verdict
    except LoaderError as error:
        raise refusal("quantize", error, job.request.loaders, list(_alternatives(job, error))) from None


def with_substitutes(job: Job) -> Job:
    """Returns the job with another scheme for the weights that a loader would misread, if its fault names one.

    Schemes that the user chose for those very layers, or for their activations, are never replaced.
    """
    try:
        _ = job.verdict
    except LoaderError as error:
        fault = error.fault
        stored = {getattr(each, "stack", None) or each.name for each in fault.layers}
        names = {name for name, weight in job.weights.items() if weight.name in stored}
        if fault.substitute and not job.request.recipe.activations and names.isdisjoint(job.plan.pinned):
            keep = option("loaders", [OURS])
            note = f"{fault.reason}. Those weights are stored in {fault.substitute} unless you pass {keep}."
            changed = replace(job, overrides=dict.fromkeys(sorted(names), fault.substitute), notes=(note,))
            return changed if changed.accepting_loaders() else job
    return job


def _alternatives(job: Job, error: LoaderError) -> Iterator[str]:
    request, recipe = job.request, job.request.recipe
    all_loaders = targets(request.dialect, request.loaders)

    def accepting(dialect: str = request.dialect, **changes: Any) -> tuple[str, ...]:
        changed = replace(request, dialect=dialect, recipe=replace(recipe, **changes))
        return Job(job.checkpoint, job.layers, changed).accepting_loaders() or ()

    patterns = patterns_for(error.fault.layers)
    named = dict.fromkeys([*(scheme for _, scheme in reversed(recipe.layers)), recipe.scheme])
    for scheme in named if recipe.layers and 0 < len(patterns) <= 4 else ():
        if accepting(layers=(*recipe.layers, *((pattern, scheme) for pattern in patterns))):
            yield option("layers", dict.fromkeys(patterns, str(scheme or NONE))) + " after the others"
            break
    if recipe.activations:
        names = [name for name in _ACTIVATIONS if accepting(activations=SCHEMES[name])]
        names.sort(key=lambda name: has_static_scale(SCHEMES[name]))
        if names := names + [NONE] * bool(accepting(activations=None)):
            yield _one_of("activations", names)
    if request.kv_cache and replace(job, request=replace(request, kv_cache=None)).accepting_loaders():
        yield option("kv_cache", NONE)
    usable = {name: scheme for name, scheme in SCHEMES.items() if not (request.calibrate and scheme.signed_scales)}
    if names := [name for name, scheme in usable.items() if accepting(scheme=scheme)]:
        names.sort(key=lambda name: abs(SCHEMES[name].element.bits - recipe.scheme.element.bits))
        yield _one_of("scheme", names)
    if job.encoder.architecture.model_type == "gpt_oss" and accepting("gpt-oss", scheme=SCHEMES["mxfp4"]):
        yield f"{option('dialect', 'gpt-oss')} with {option('scheme', 'mxfp4')}"
    if 0 < len(patterns) <= 4 and accepting(exclude=(*recipe.exclude, *patterns)) == all_loaders:
        yield option("exclude", patterns)
    others = ("compressed-tensors", "fp8", "modelopt", "gguf", "mlx") if request.loaders else ("compressed-tensors",)
    yield from [option("dialect", name) for name in others if accepting(name)][:1]
    if not request.loaders:
        yield option("dialect", "narrowfloat")


def _one_of(keyword: str, names: list[str]) -> str:
    return option(keyword, names[0]) + f" (or {', '.join(names[1:])})" * (len(names) > 1)
