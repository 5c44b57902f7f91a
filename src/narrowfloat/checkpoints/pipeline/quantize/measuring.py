"""Runs a calibrator for a job: chooses the mix of schemes, measures the static scales and fits the weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from narrowfloat.checkpoints.loaders.interface import listed
from narrowfloat.checkpoints.pipeline.calibration.interface import CalibrationReport, Calibrator, Nearest, WeightRequest
from narrowfloat.checkpoints.pipeline.quantize.mixing import Budget
from narrowfloat.checkpoints.pipeline.quantize.planning import Job
from narrowfloat.checkpoints.pipeline.quantize.remedies import checked
from narrowfloat.errors import CheckpointError, option


@dataclass(frozen=True)
class Measured:
    """A job whose every choice is made, with the values to write.

    Attributes:
        files: the file of each calibrated weight that is to be written.
        scales: the multiplier for each key of `job.static_scales`.
    """

    job: Job
    files: Mapping[str, Path] = field(default_factory=dict)
    scales: Mapping[str, float] = field(default_factory=dict)
    report: CalibrationReport | None = None
    notes: tuple[str, ...] = ()


def measure(job: Job, calibrator: Calibrator, device: str) -> Measured:
    request, scales = job.request, dict[str, float]()
    unused = calibrator.unused(list(job.weights)) if request.calibrate else set()
    job, notes = _without_static_inputs(job, unused)
    if request.kv_cache:
        if not (scales := calibrator.cache_scales()):
            raise CheckpointError(
                "quantize: the model has no KV cache that can be measured", f"pass {option('kv_cache', 'none')}"
            )
        checked(job := replace(job, cache_scales=list(scales)))
    if not request.calibrate:
        return Measured(job, scales=scales)
    if request.bits is not None:
        job, remarks = Budget.of(job, request.bits, unused).spend(calibrator, partial(_roundings, device=device))
        notes += remarks
        checked(job)
    nearest = _roundings(job, device)
    result = calibrator.calibrate(
        [WeightRequest(name, nearest[name], weight.activations) for name, weight in job.weights.items()]
    )
    scales = {**scales, **result.input_scales}
    if missing := [name for name in job.static_scales if name not in scales]:
        raise CheckpointError(
            f"quantize: the input of {missing[0]!r} was never observed, so it has no static scale",
            f"pass {option('exclude', missing[:1])}, or activations with dynamic scales",
        )
    notes += result.notes
    if not result.report.is_used:
        notes.append("Calibration did worse than nearest rounding on held-out text, so nearest rounding was written.")
    return Measured(job, result.files if result.report.is_used else {}, scales, result.report, tuple(notes))


def _without_static_inputs(job: Job, unused: set[str]) -> tuple[Job, list[str]]:
    """Makes the `unused` layers that need a static scale weight-only, or keeps them if the loaders need that."""
    names = [name for name, weight in job.weights.items() if name in unused and weight.has_input_scale]
    if not names:
        return job, []
    layers = listed([job.weights[name] for name in names])
    cause = f"Calibration cannot observe the inputs of {layers}, so no input scale can be measured"
    if (weight_only := replace(job, weight_only=names)).is_loaded_like(job):
        return weight_only, [f"{cause}. Only the weights are quantized there."]
    checked(kept := replace(job, overrides={**job.overrides, **dict.fromkeys(names)}))
    return kept, [f"{cause}. Those layers are not quantized."]


def _roundings(job: Job, device: str) -> dict[str, Nearest]:
    """Returns a function for each weight that rounds it to nearest. A shared tensor scale is computed only once."""
    found: dict[str, Nearest] = {}
    for step in job.quantize_steps(device):
        global_scale = cache(partial(step.global_scale, job.encoder))
        found |= {name: partial(step.nearest, index, global_scale) for index, name in enumerate(step.names)}
    return found
