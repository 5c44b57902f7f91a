"""The GPU back end's operations. They launch on torch's current stream, and never wait for the device."""

from narrowfloat.backends.gpu.gemm.dispatch import bind_indexed, bind_matmul, kernel_name, matmul
from narrowfloat.backends.gpu.gemm.expanded import expanded_matmul
from narrowfloat.backends.gpu.quantize.casts import decode, encode, pack, unpack
from narrowfloat.backends.gpu.quantize.dequantize import dequantize
from narrowfloat.backends.gpu.quantize.gptq import gptq_panel
from narrowfloat.backends.gpu.quantize.passes import quantize, tensor_scale
from narrowfloat.backends.gpu.runtime.device import describe

__all__ = [
    "bind_indexed",
    "bind_matmul",
    "decode",
    "dequantize",
    "describe",
    "encode",
    "expanded_matmul",
    "gptq_panel",
    "kernel_name",
    "matmul",
    "pack",
    "quantize",
    "tensor_scale",
    "unpack",
]
