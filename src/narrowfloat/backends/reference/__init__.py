"""The NumPy reference. It defines the bits, and is written to be read rather than to be fast."""

import numpy as np

from narrowfloat.backends.reference.blocks import dequantize, quantize, tensor_scale
from narrowfloat.backends.reference.elements import decode, encode, pack, unpack

__all__ = ["decode", "dequantize", "describe", "encode", "pack", "quantize", "tensor_scale", "unpack"]


def describe() -> str:
    return f"NumPy {np.__version__}"
