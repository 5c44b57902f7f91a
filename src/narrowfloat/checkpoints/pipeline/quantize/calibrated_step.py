"""The step that writes calibrated weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.containers.interface import Writer
from narrowfloat.checkpoints.dialects.encoder import Encoder
from narrowfloat.checkpoints.global_scales import GlobalScale
from narrowfloat.checkpoints.loading import open_checkpoint
from narrowfloat.checkpoints.pipeline import recoding
from narrowfloat.checkpoints.pipeline.quantizer import ErrorSums, measure_errors
from narrowfloat.checkpoints.pipeline.steps import Quantize
from narrowfloat.errors import CheckpointError


@dataclass(frozen=True, slots=True)
class WriteCalibrated(Quantize):
    """Writes each weight of a group from its file in `files`, where it is [..., out, in]. Others are rounded."""

    files: Mapping[str, Path] = field(default_factory=dict)

    def write(self, encoder: Encoder, file: Writer, index: int, global_scale: GlobalScale | None) -> ErrorSums:
        write = Quantize.write_whole if self.names[index] in self.files else Quantize.write
        return write(self, encoder, file, index, global_scale)

    def quantized(self, index: int, global_scale: GlobalScale | None) -> tuple[Quantized, ErrorSums]:
        name, weight = self.names[index], self.weights[index]
        if name not in self.files:
            return Quantize.quantized(self, index, global_scale)
        value = recoding.stored_plainly(open_checkpoint(self.files[name]).entries[name].read())
        stored = value.T if weight.axis == -2 else value
        scale: Any = value.tensor_scale if value.scheme.tensor_scaled else value.scales
        has_scale = global_scale is None or np.all(np.ravel(scale) == global_scale.to("multiplier").ravel())
        if (stored.shape, stored.scheme) != (weight.shape, weight.scheme) or not has_scale:
            raise CheckpointError(
                f"quantize: {self.files[name]} has another shape, scheme or tensor scale for {name!r} than the output",
                "remove the hidden folder that holds it, and run the command again",
            )
        return stored, measure_errors(weight, self.read(self.entries[index]), value)
