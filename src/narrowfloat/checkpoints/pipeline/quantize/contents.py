"""Turns a finished plan into the steps and files of the output."""

from functools import partial

import numpy as np

from narrowfloat.checkpoints import calibration_file
from narrowfloat.checkpoints.dialects import splitting
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.global_scales import GlobalScale
from narrowfloat.checkpoints.pipeline import preparation
from narrowfloat.checkpoints.pipeline.quantize.calibrated_step import WriteCalibrated
from narrowfloat.checkpoints.pipeline.quantize.measuring import Measured
from narrowfloat.checkpoints.pipeline.steps import Copy, Step, WriteStaticScale
from narrowfloat.checkpoints.pipeline.writing import OutputContents
from narrowfloat.checkpoints.sources import filenames, manifest


def output_contents(measured: Measured, device: str) -> OutputContents:
    job = measured.job
    checkpoint, request, verdict = job.checkpoint, job.request, job.verdict
    encoder, model = verdict.output.encoder, verdict.output.model

    steps: list[Step] = [Copy(checkpoint.entries[layer.name], layer) for layer in model.kept]
    for step in job.quantize_steps(device, dict(zip(job.weights, model.weights, strict=True))):
        files = {name: measured.files[name] for name in step.names if name in measured.files}
        steps.append(WriteCalibrated(step.weights, step.entries, step.names, step.quantizer, step.transposed, files))
    unplaced = {}
    for key, scale in job.static_scales.items():
        read = partial(np.array, measured.scales[key], np.float32)
        if places := splitting.stored_scales(encoder, scale):
            steps.append(WriteStaticScale(Entry("float32", (), (), 0, read), scale.name, places))
        else:
            unplaced[scale.name] = GlobalScale(read())

    documents = preparation.documents(checkpoint, verdict)
    if job.needs_calibration_file:
        stored = verdict.output.stored.model.weights
        documents[manifest.CALIBRATION] = calibration_file.document(unplaced, stored, model.kv_cache)
    generated = preparation.files_from_header("quantize", checkpoint, request.dialect, request.loaders)
    if request.is_recorded:
        chosen = {name: scheme for name in job.weights if (scheme := job.overrides.get(name))}
        generated[filenames.RECIPE] = request.recipe_file(chosen)
    verify = preparation.read_back_check("quantize", verdict.output)
    return OutputContents(encoder, model, steps, documents, generated, verify=verify)
