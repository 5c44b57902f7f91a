"""The reports that quantizing and converting return."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from narrowfloat.architectures import Role
from narrowfloat.checkpoints.pipeline.calibration.interface import CalibrationReport
from narrowfloat.checkpoints.pipeline.sqnr import decibels
from narrowfloat.formats.schemes import Scheme


@dataclass(frozen=True, slots=True)
class TensorReport:
    """What happened to one tensor of the source.

    `signal` and `noise` are the sums of squares of its values and errors, and zero if it was kept. If `sampled`, they
    are estimates. `scheme` is the scheme that it was written in. `inexact` says how converting changed it, if it did.
    """

    name: str
    role: Role
    shape: tuple[int, ...]
    quantized: bool
    source_bytes: int
    output_bytes: int
    signal: float = 0.0
    noise: float = 0.0
    sampled: bool = False
    scheme: str | None = None
    inexact: str = ""

    @property
    def sqnr(self) -> float:
        """The signal-to-quantization-noise ratio in dB; infinite if nothing was lost."""
        return pooled_sqnr([self])


@dataclass(frozen=True)
class Report:
    """The result of `quantize_checkpoint`. `notes` say what was assumed or left undone.

    `resumed_shards` is the number of files that an earlier, stopped run had finished. `loaders` are those
    that the output was written for and that load it. `left_out` gives the reason for each file of the source that was
    neither replaced nor copied.

    `schemes` has each quantized weight's scheme, and `bits` is their average size for each value, scales included.
    `activations` is the scheme of the inputs to the layers in `scheme`. `calibration` is None unless the weights were
    calibrated. `can_calibrate` says whether the source is a causal language model in schemes that can be calibrated.
    """

    output: Path
    dialect: str
    scheme: Scheme
    scale_rule: str
    tensors: tuple[TensorReport, ...]
    notes: tuple[str, ...]
    resumed_shards: int = 0
    loaders: tuple[str, ...] = ()
    left_out: Mapping[str, str] = field(default_factory=dict)
    schemes: Mapping[str, Scheme] = field(default_factory=dict)
    bits: float = 0.0
    activations: Scheme | None = None
    kv_cache: Scheme | None = None
    calibration: CalibrationReport | None = None
    can_calibrate: bool = False

    @property
    def source_bytes(self) -> int:
        return sum(tensor.source_bytes for tensor in self.tensors)

    @property
    def output_bytes(self) -> int:
        return sum(tensor.output_bytes for tensor in self.tensors)

    @property
    def sqnr(self) -> float:
        """The SQNR in dB of all the quantized weights, taken as one vector."""
        return pooled_sqnr(self.tensors)


@dataclass(frozen=True)
class Conversion:
    """The result of `convert_checkpoint`, with `notes`, `resumed_shards`, `loaders` and `left_out` as in `Report`."""

    output: Path
    source_dialect: str
    target: str
    tensors: tuple[TensorReport, ...]
    notes: tuple[str, ...]
    resumed_shards: int = 0
    loaders: tuple[str, ...] = ()
    left_out: Mapping[str, str] = field(default_factory=dict)

    @property
    def inexact(self) -> tuple[TensorReport, ...]:
        """The tensors whose values may have changed at all."""
        return tuple(tensor for tensor in self.tensors if tensor.inexact)


def pooled_sqnr(tensors: Iterable[TensorReport]) -> float:
    signal = noise = 0.0
    for tensor in tensors:
        signal, noise = signal + tensor.signal, noise + tensor.noise
    return decibels(signal, noise)
