"""Calibrates a model that is in memory, on the caller's batches."""

import inspect
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from narrowfloat import torch_internals
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.errors import Error, InvalidTypeError, InvalidValueError, first_line
from narrowfloat.torch.calibration import fisher
from narrowfloat.torch.calibration.blocks import Blocks
from narrowfloat.torch.calibration.fitting import FEWEST_TOKENS
from narrowfloat.torch.calibration.layers import Weight, group_by_module
from narrowfloat.torch.calibration.probe import probe
from narrowfloat.torch.calibration.sequential import Fitted, SequentialCalibration, Stream, Variant
from narrowfloat.torch.decoding.models import evaluating

_FORMS = "pass a list of the model's inputs: each a tensor, a tuple of arguments or a dict of keyword arguments"
_GRADIENT_BATCHES = 32


def calibrate_model(model: nn.Module, weights: Sequence[Weight], batches: Iterable[Any]) -> dict[str, Quantized]:
    """Returns the calibrated weights by name, without those that no batch reaches. The model is left as it was."""
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise InvalidTypeError(f"quantize_model: calibration is a {type(batches).__name__}", _FORMS)
    if not (batches := list(batches)):
        raise InvalidValueError("quantize_model: calibration has no batches", _FORMS)
    runs = [partial(_call_checked, model, number, batch) for number, batch in enumerate(batches)]
    blocks, layers, results = Blocks(model), group_by_module(model, weights), dict[str, Fitted]()
    with torch.inference_mode(False), _frozen(model):
        wiring, fishers, no_gradients = probe(blocks, runs[0]), {}, None
        try:
            fishers = fisher.output_fishers(blocks, layers, runs[:_GRADIENT_BATCHES], seed=0, keep_all=True)
        except (RuntimeError, InvalidTypeError) as error:
            for run in runs:  # If a batch is at fault rather than the backward pass, this says which.
                run()
            no_gradients = first_line(error.__cause__ or error)
        streams = [
            Stream(run, variant, number, _padding_mask(batches[number]))
            for variant in (Variant.ORIGINAL, Variant.CALIBRATED)
            for number, run in enumerate(runs)
        ]
        calibration = SequentialCalibration(blocks, layers, wiring, fishers, results)
        calibration.run(streams)
    if no_gradients:
        warnings.warn(f"quantize_model: calibrated without gradients, and so less well ({no_gradients})", stacklevel=4)
    if starved := calibration.starved:
        warnings.warn(
            f"quantize_model: {len(starved)} layers, such as {starved[0]}, got fewer than {FEWEST_TOKENS} "
            "inputs and were rounded to nearest; pass more batches",
            stacklevel=4,
        )
    return {name: weight for fitted in results.values() for name, weight in fitted.weights.items()}


def _call_checked(model: nn.Module, number: int, batch: Any) -> Any:
    try:
        return _call(model, batch)
    except (RuntimeError, ValueError, TypeError, LookupError, AttributeError) as error:
        if isinstance(error, Error | torch.OutOfMemoryError):
            raise
        raise InvalidTypeError(
            f"quantize_model: the model refuses calibration batch {number} ({error})", _FORMS
        ) from error


def _call(model: nn.Module, batch: Any) -> Any:
    """Calls the model on a copy of the batch, which the model may then change in place."""
    device = next(model.parameters()).device
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    batch = torch_internals.tree_map_only(Tensor, lambda tensor: tensor.detach().to(device, copy=True), batch)
    options = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    if isinstance(batch, dict):
        return model(**batch | options)
    return model(*batch, **options) if isinstance(batch, tuple | list) else model(batch, **options)


def _padding_mask(batch: Any) -> Tensor | None:
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    return mask if isinstance(mask, Tensor) and mask.ndim == 2 else None


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    """Turns off dropout, running statistics and the parameters' gradients for the time being."""
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        with evaluating(model.requires_grad_(False)):
            yield
    finally:
        for parameter in learning:
            parameter.requires_grad_()
