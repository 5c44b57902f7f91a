"""Loads, saves, quantizes, converts and compares whole checkpoints, one tensor at a time and without torch."""

from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.inspection import inspect_checkpoint
from narrowfloat.checkpoints.loading import Checkpoint, load
from narrowfloat.checkpoints.pipeline.compare import Comparison, Difference, compare_checkpoints
from narrowfloat.checkpoints.pipeline.convert import convert_checkpoint
from narrowfloat.checkpoints.pipeline.quantize import quantize_checkpoint
from narrowfloat.checkpoints.pipeline.report import Conversion, Report, TensorReport
from narrowfloat.checkpoints.saving import save

__all__ = [
    "Checkpoint",
    "Comparison",
    "Conversion",
    "Difference",
    "Entry",
    "Report",
    "TensorReport",
    "compare_checkpoints",
    "convert_checkpoint",
    "inspect_checkpoint",
    "load",
    "quantize_checkpoint",
    "save",
]
