"""The NumPy reference. It defines the bits, and is written to be read rather than to be fast."""

import numpy as np

from narrowfloat.backends.reference.blocks import dequantize, quantize, tensor_scale
from narrowfloat.backends.reference.elements import decode, encode, pack, unpack
from narrowfloat.backends.reference.gemm import bind_matmul, kernel_name, matmul
from narrowfloat.backends.reference.gptq import gptq_panel

__all__ = [
    "bind_matmul",
    "decode",
    "dequantize",
    "describe",
    "encode",
    "gptq_panel",
    "kernel_name",
    "matmul",
    "pack",
    "quantize",
    "tensor_scale",
    "unpack",
]


def describe() -> str:
    return f"NumPy {np.__version__}"
