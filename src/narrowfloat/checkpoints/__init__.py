"""Whole checkpoints, streamed without torch."""

from narrowfloat.checkpoints.pipeline import quantize_checkpoint
from narrowfloat.checkpoints.report import Report, TensorReport

__all__ = ["Report", "TensorReport", "quantize_checkpoint"]
