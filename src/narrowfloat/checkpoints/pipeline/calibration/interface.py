"""What the pipeline asks of a calibrator, which runs the model and so needs torch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.loading import Checkpoint
from narrowfloat.errors import require
from narrowfloat.formats.schemes import Scheme

StageProgress = Callable[[str, int, int], None]
"""Is called with the name of a stage, and with the steps that are done and that there are in that stage."""

Nearest = Callable[[], Quantized]
"""Rounds a weight to nearest, with the tensor scale that it will be stored with. It is [..., out, in]."""


@dataclass(frozen=True)
class CalibrationSettings:
    """How to calibrate.

    Attributes:
        folder: holds finished work, which a later calibrator with the same model and requests reuses.
        text: the user's plain text, or chats in JSON Lines.
        tokens: how many to calibrate on. None chooses by the device and the model's size.
    """

    folder: Path
    device: str = "cpu"
    text: Path | None = None
    tokens: int | None = None
    seed: int = 0
    progress: StageProgress | None = None


class WeightRequest(NamedTuple):
    """A weight to calibrate, by its name in the source. `activations` is the scheme of its layer's input."""

    name: str
    nearest: Nearest
    activations: Scheme | None = None


class Divergence(NamedTuple):
    """How far a model's predictions are from the original's: the mean KL in nats, and the top-1 agreement."""

    kl: float
    top1_agreement: float


@dataclass(frozen=True)
class CalibrationReport:
    """What calibration achieved, measured on `held_out_tokens` that were not among the `tokens` it calibrated on.

    Both divergences include the rounding of activations, but not that of the KV cache. `user_tokens` is how many of
    `tokens` came from the user's text.
    """

    calibrated: Divergence
    nearest: Divergence
    tokens: int
    user_tokens: int
    held_out_tokens: int

    @property
    def is_used(self) -> bool:
        """Whether the calibrated weights were written. If they did worse, the nearest rounding was."""
        return self.calibrated.kl <= self.nearest.kl


@dataclass(frozen=True)
class CalibratedWeights:
    """The result of `Calibrator.calibrate`. Everything is by the weight's name in the source.

    Attributes:
        files: for each weight that was calibrated, the file that holds it under its name, for `nf.load`. It has the
            shape, scheme and tensor scale of its nearest rounding. Any other weight is to be rounded to nearest.
        input_scales: the multiplier for each layer's input whose scheme has a static scale. Experts that are stacked
            in one weight share one.
    """

    files: Mapping[str, Path]
    input_scales: Mapping[str, float]
    report: CalibrationReport
    notes: tuple[str, ...] = ()


class Calibrator(Protocol):
    """Runs one model. Each method writes the calibration text first, unless that is done."""

    def unused(self, names: Collection[str]) -> set[str]:
        """Returns the weights whose layers' inputs cannot be observed on text, such as a vision encoder's.

        They are rounded to nearest, and can have no static input scale. This alone needs no calibration text.
        """

    def sensitivities(self, options: Mapping[str, Sequence[Nearest]]) -> dict[str, list[float]]:
        """Estimates how much the KL would grow with each way to quantize each weight."""

    def cache_scales(self) -> dict[str, float]:
        """Returns the multipliers for an FP8 KV cache, as the source's `<attention>.k_scale` and `.v_scale`."""

    def calibrate(self, requests: Sequence[WeightRequest]) -> CalibratedWeights:
        """Fits the weights, and measures the result."""


def open_calibrator(checkpoint: Checkpoint, settings: CalibrationSettings) -> Calibrator:
    """Checks the model, the text and the memory, and returns a calibrator. Only this function loads torch."""
    for package in ("torch", "transformers", "greenlet", "psutil"):
        require(package, "calibration", extra="models")
    module = require("narrowfloat.torch.calibration.language_models.calibrator", "calibration")
    calibrator: Calibrator = module.CheckpointCalibrator(checkpoint, settings)
    return calibrator


def has_static_scale(activations: Scheme) -> bool:
    """Returns whether activations in this scheme need a scale that spans the tensor, which calibration measures."""
    return activations.tensor_scaled or activations.block == (None, None)
