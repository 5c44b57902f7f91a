"""Device functions for Triton kernels: FP8, FP6 and FP4 on any GPU, with the bits that narrowfloat gives elsewhere.

import narrowfloat.triton as nt

@triton.jit
def kernel(...):
    codes, scales = nt.quantize(tile, "mxfp4")
    tl.store(out, nt.pack(codes, "float4_e2m1fn"))
"""

from narrowfloat.errors import require

require("triton", "narrowfloat.triton", "gpu")

from narrowfloat.triton.blocks import dequantize, quantize  # noqa: E402
from narrowfloat.triton.elements import decode, encode  # noqa: E402
from narrowfloat.triton.emulation import Emulation, emulate_fp8  # noqa: E402
from narrowfloat.triton.packing import load_packed, pack, store_packed, unpack  # noqa: E402
from narrowfloat.triton.philox import noise  # noqa: E402
from narrowfloat.triton.scales import block_scales, scale_values  # noqa: E402
from narrowfloat.triton.transforms import hadamard  # noqa: E402

__all__ = [
    "Emulation",
    "block_scales",
    "decode",
    "dequantize",
    "emulate_fp8",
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
