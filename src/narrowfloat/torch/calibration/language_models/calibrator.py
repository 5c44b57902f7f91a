"""The calibrator of a checkpoint: it writes the text, runs the stages, and keeps their results for a later run."""

import json
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from narrowfloat.architectures.names import with_wildcards
from narrowfloat.checkpoints.loading import Checkpoint, load
from narrowfloat.checkpoints.pipeline.calibration.interface import (
    CalibratedWeights,
    CalibrationReport,
    CalibrationSettings,
    Nearest,
    WeightRequest,
)
from narrowfloat.checkpoints.saving import save
from narrowfloat.errors import CheckpointError, Error, first_line, option
from narrowfloat.torch.calibration import fisher
from narrowfloat.torch.calibration.language_models import kv_cache, memory, user_text
from narrowfloat.torch.calibration.language_models.held_out import HeldOutComparison, check_logits
from narrowfloat.torch.calibration.language_models.streamed_model import load_streamed, other_ways
from narrowfloat.torch.calibration.language_models.text import Text, random_tokens, write_text
from narrowfloat.torch.calibration.layers import SEPARATE_EXPERT, Layer, Weight, group_by_module
from narrowfloat.torch.calibration.probe import Wiring, probe
from narrowfloat.torch.calibration.sequential import Fitted, SequentialCalibration, Stream, Variant, is_observable
from narrowfloat.torch.calibration.statistics import NonFiniteError
from narrowfloat.torch.decoding.models import check_tokens, context_length, without_cudnn_attention
from narrowfloat.torch.decoding.tokenizer import tokenizer_of
from narrowfloat.torch.packing import is_finite

_PROBE_TOKENS = 32
_SENSITIVITY_BATCHES = 12


class CheckpointCalibrator:
    """Implements `Calibrator`."""

    def __init__(self, checkpoint: Checkpoint, settings: CalibrationSettings) -> None:
        self._settings, self._device, self._tokens = settings, torch.device(settings.device), settings.tokens or 0
        if self._device.type == "cuda" and self._device.index is None:
            self._device = torch.device("cuda", torch.cuda.current_device())
        self._checkpoint = replace(checkpoint, framework="torch")
        documents = user_text.read_documents(settings.text) if settings.text else []
        with self._running():
            self._tokenizer = tokenizer_of(checkpoint)
            if documents and self._tokenizer is None:
                raise CheckpointError(
                    f"calibration: {checkpoint.path} has no tokenizer for {settings.text}",
                    f"add its tokenizer's files, or pass {option('calibrate')} in place of the text",
                )
            self._blocks, self._destinations = load_streamed(self._checkpoint, self._device)
            self._model = model = self._blocks.model
            context = context_length("calibration", model)
            self._wiring, cache = self._probe(min(_PROBE_TOKENS, context or _PROBE_TOKENS))
            self._sizes = memory.plan_sizes(self._blocks, self._wiring, cache, self._device, settings.tokens, context)
        plan = self._sizes.text
        self._tokens, self._user = plan.sequences * plan.length, list[int]()
        if documents:
            limit = (plan.sequences + plan.held_out) * plan.length // 2
            self._user = user_text.sample_tokens(documents, self._tokenizer, limit, settings.seed)
            check_tokens("calibration", model, torch.tensor([0, *self._user]))

    def _probe(self, n_tokens: int) -> tuple[Wiring, memory.CacheSize]:
        sample, outputs = random_tokens(self._model, self._tokenizer, n_tokens).to(self._device), []
        with self._calling_the_model():
            wiring = probe(self._blocks, lambda: outputs.append(self._model(input_ids=sample, use_cache=True)))
        check_logits(outputs[0].logits)
        return wiring, memory.CacheSize.of(outputs[0], n_tokens)

    def text(self) -> Text:
        def write() -> dict[str, Tensor]:
            with self._calling_the_model(), self._blocks.loading_on_demand(keep_all=self._sizes.fits_whole):
                progress = partial(self._progress, "Writing text")
                text = write_text(
                    self._model, self._tokenizer, self._user, self._sizes.text, self._settings.seed, progress
                )
            return text._asdict() | {"user_tokens": torch.tensor(text.user_tokens)}

        with self._running():
            stored = self._remembered("text", write)
        return Text(stored["calibration"].clone(), stored["held_out"].clone(), int(stored["user_tokens"]))

    def unused(self, names: Collection[str]) -> set[str]:
        layers = self._layers([WeightRequest(name, NotImplemented) for name in names])
        observable = (layer for layer in layers if is_observable(self._model, layer, self._wiring))
        return set(names) - {weight.name for layer in observable for weight in layer.weights}

    def sensitivities(self, options: Mapping[str, Sequence[Nearest]]) -> dict[str, list[float]]:
        def measure() -> dict[str, Tensor]:
            layers = self._layers([WeightRequest(name, each[0]) for name, each in options.items()])
            tokens = self.text().calibration[: self._sizes.gradient_sequences]
            batches = tokens.split(self._sizes.gradient_batch)[:_SENSITIVITY_BATCHES]
            runs = self._runs("Measuring layers", batches)
            costs = fisher.sensitivities(
                self._blocks, layers, options, runs, self._settings.seed, self._sizes.fits_whole
            )
            n_tokens = sum(batch.numel() for batch in batches)
            return {name: torch.tensor(each, dtype=torch.float64) / n_tokens for name, each in costs.items()}

        with self._running():
            return {name: costs.tolist() for name, costs in self._remembered("sensitivities", measure).items()}

    def cache_scales(self) -> dict[str, float]:
        kv_cache.check_has_plain_cache(self._model)
        with self._running():
            tokens = self.text().calibration[: self._sizes.gradient_sequences]
            batches = self._counted("Measuring the cache", tokens.split(self._sizes.gradient_batch))
            with self._blocks.loading_on_demand(keep_all=self._sizes.fits_whole):
                return kv_cache.cache_scales(self._model, batches, self._destinations)

    def calibrate(self, requests: Sequence[WeightRequest]) -> CalibratedWeights:
        text, layers, notes = self.text(), self._layers(requests), list[str]()
        results = _StoredResults(self._settings.folder, str(self._device))
        with self._running():
            fishers = self._remembered("fishers", partial(self._fishers, layers, text, notes))
            held_out = HeldOutComparison(
                lambda tokens: self._call(tokens).logits, text.held_out.split(max(self._sizes.batch // 4, 1))
            )
            streams = [
                Stream(partial(self._call, tokens), variant, number)
                for variant in (Variant.ORIGINAL, Variant.CALIBRATED)
                for number, tokens in enumerate(text.calibration.split(self._sizes.batch))
            ]
            calibration = SequentialCalibration(self._blocks, layers, self._wiring, fishers, results)
            calibration.run([*streams, *held_out.streams], partial(self._progress, "Calibrating blocks"))

        done = [layer for layer in layers if results.path(layer.name).exists()]
        files = {weight.name: results.path(layer.name) for layer in done for weight in layer.weights}
        divergences = held_out.divergence(Variant.CALIBRATED), held_out.divergence(Variant.NEAREST)
        report = CalibrationReport(*divergences, text.calibration.numel(), text.user_tokens, held_out.tokens)
        notes += self._notes([request for request in requests if request.name not in files])
        return CalibratedWeights(files, _input_scales(layers), report, tuple(notes))

    def _fishers(self, layers: Sequence[Layer], text: Text, notes: list[str]) -> dict[str, Tensor]:
        batches = text.calibration[: self._sizes.gradient_sequences].split(self._sizes.gradient_batch)
        runs = self._runs("Taking gradients", batches)
        try:
            return fisher.output_fishers(self._blocks, layers, runs, self._settings.seed, self._sizes.fits_whole)
        except RuntimeError as error:
            if _is_out_of_memory(error):
                raise
            notes.append(
                f"The model has no backward pass ({first_line(error)}), so it was calibrated without gradients."
            )
            return {}

    def _notes(self, requests: Sequence[WeightRequest]) -> Iterator[str]:
        def patterns(names: Sequence[str]) -> str:
            found = list(dict.fromkeys(with_wildcards(name).removesuffix(".weight") for name in names))
            return ", ".join(found[:3]) + f" and {len(found) - 3} more" * (len(found) > 3)

        if uncalibrated := [request.name for request in requests]:
            yield f"These were rounded to nearest, because their inputs cannot be observed: {patterns(uncalibrated)}."
        if rounded := [request.name for request in requests if request.activations]:
            yield f"The KL leaves out the rounding of the inputs of these: {patterns(rounded)}."
        if moved := [name for name in uncalibrated if name in self._destinations and not self._is_placed(name)]:
            yield f"The KL leaves out the rounding of these, which transformers rearranges: {patterns(moved)}."

    def _is_placed(self, name: str) -> bool:
        return name in self._destinations and not self._destinations[name].is_rearranged

    def _layers(self, requests: Sequence[WeightRequest]) -> list[Layer]:
        placed = ((request, self._destinations[request.name]) for request in requests if self._is_placed(request.name))
        weights = [
            Weight(name, place.parameter, nearest, activations, place.expert, place.half)
            for (name, nearest, activations), place in placed
        ]
        return group_by_module(self._model, weights)

    def _call(self, tokens: Tensor) -> Any:
        return self._model(input_ids=tokens.to(self._device), use_cache=False)

    def _runs(self, stage: str, batches: Sequence[Tensor]) -> Iterator[fisher.Run]:
        return (partial(self._call, tokens) for tokens in self._counted(stage, batches))

    def _counted(self, stage: str, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        for done, batch in enumerate(batches):
            self._progress(stage, done, len(batches))
            yield batch
        self._progress(stage, len(batches), len(batches))

    def _progress(self, stage: str, done: int, total: int) -> None:
        if self._settings.progress:
            self._settings.progress(stage, done, total)

    def _remembered(self, stage: str, compute: Callable[[], Mapping[str, Tensor]]) -> Mapping[str, Tensor]:
        """Returns a stage's result from its file, which is written first unless an earlier run has done so."""
        path = self._settings.folder / f"{stage}.safetensors"
        if not path.exists():
            if not (tensors := compute()):
                return {}
            save(path, tensors)
        return load(path, framework="torch", dialect="narrowfloat")

    @contextmanager
    def _calling_the_model(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError, TypeError, LookupError, AttributeError, StopIteration) as error:
            if isinstance(error, Error) or _is_out_of_memory(error):
                raise
            raise CheckpointError(
                f"calibration cannot run {type(self._model).__name__} on text, one block at a time "
                f"({type(error).__name__}: {first_line(error)})",
                other_ways(),
            ) from error

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Sets torch and transformers up for calibration, and turns their errors into ours."""
        from transformers.utils import logging

        matmul, verbosity, has_bars = (
            torch.backends.cuda.matmul,
            logging.get_verbosity(),
            logging.is_progress_bar_enabled(),
        )
        precision, matmul.fp32_precision = matmul.fp32_precision, "tf32"
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            with torch.inference_mode(False), torch.no_grad(), without_cudnn_attention():
                yield
        except NonFiniteError as error:
            for name, tensor in self._checkpoint.items():
                if tensor.is_floating_point() and tensor.numel() and not is_finite(torch.atleast_2d(tensor)):
                    raise CheckpointError(
                        f"{error.problem}, and so does the tensor {name!r}, so the source is probably damaged",
                        "repair it",
                    ) from None
            raise
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, Error) or not _is_out_of_memory(error):
                raise
            raise memory.too_little_memory(self._device, "ran out", self._tokens // 2048 * 1024) from error
        finally:
            matmul.fp32_precision = precision
            logging.set_verbosity(verbosity)
            if has_bars:
                logging.enable_progress_bar()


class _StoredResults:
    """Keeps each calibrated layer in a file of its own, which appears whole or not at all."""

    def __init__(self, folder: Path, device: str) -> None:
        self._folder, self._device = folder, device

    def path(self, name: str) -> Path:
        return self._folder / f"{name[-100:]}.{zlib.crc32(name.encode()):08x}.safetensors"

    def get(self, name: str) -> Fitted | None:
        if not self.path(name).exists():
            return None
        stored = load(self.path(name), framework="torch", device=self._device)
        return Fitted(dict(stored), json.loads(stored.metadata["input_scales"]))

    def __setitem__(self, name: str, fitted: Fitted) -> None:
        save(self.path(name), fitted.weights, metadata={"input_scales": json.dumps(fitted.input_scales)})


def _input_scales(layers: Sequence[Layer]) -> dict[str, float]:
    """Returns each weight's input scale. Experts that are modules of their own take the largest among their block's."""
    largest: dict[str, float] = {}
    keys = {
        weight.name: SEPARATE_EXPERT.sub("experts", weight.parameter) for layer in layers for weight in layer.weights
    }
    for layer in layers:
        for weight in layer.weights:
            if scale := layer.input_scales.get(weight.attribute):
                largest[keys[weight.name]] = max(largest.get(keys[weight.name], 0.0), scale)
    return {name: largest[key] for name, key in keys.items() if key in largest}


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
