"""The GPU back end: Triton kernels launched on torch's current stream, never waiting for the device."""

from narrowfloat.backends.gpu.casts import decode, encode, pack, unpack
from narrowfloat.backends.gpu.dequantizing import dequantize
from narrowfloat.backends.gpu.launch import describe
from narrowfloat.backends.gpu.products import bind, multiply, name_kernel
from narrowfloat.backends.gpu.quantizing import quantize, tensor_scale

__all__ = [
    "bind",
    "decode",
    "dequantize",
    "describe",
    "encode",
    "multiply",
    "name_kernel",
    "pack",
    "quantize",
    "tensor_scale",
    "unpack",
]
