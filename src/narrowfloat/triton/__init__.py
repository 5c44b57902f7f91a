"""Device functions for Triton kernels: FP8, FP6 and FP4 on any GPU, with the bits that narrowfloat gives elsewhere.

import narrowfloat.triton as nt

@triton.jit
def kernel(...):
    codes, scales = nt.quantize(tile, "mxfp4")
    tl.store(out, nt.pack(codes, "float4_e2m1fn"))
"""

try:
    import triton  # noqa: F401
except ImportError as error:
    raise ImportError("narrowfloat.triton needs Triton 3.6 or later; install it with `pip install triton`") from error

from narrowfloat.triton.blocks import dequantize, quantize
from narrowfloat.triton.elements import decode, encode
from narrowfloat.triton.packing import load_packed, pack, store_packed, unpack
from narrowfloat.triton.philox import noise
from narrowfloat.triton.scales import block_scales, scale_values
from narrowfloat.triton.transforms import hadamard

__all__ = [
    "block_scales",
    "decode",
    "dequantize",
    "encode",
    "hadamard",
    "load_packed",
    "noise",
    "pack",
    "quantize",
    "scale_values",
    "store_packed",
    "unpack",
]
