"""FP8, FP6 and FP4 tensors on the hardware you have. Importing this loads no framework."""

from typing import TYPE_CHECKING

from narrowfloat.arrays.array import Array
from narrowfloat.arrays.imports import asarray, from_dlpack
from narrowfloat.arrays.pytrees import register_pytrees
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.backends import backends_available
from narrowfloat.errors import (
    CheckpointError,
    Error,
    ExchangeError,
    InvalidIndexError,
    InvalidTypeError,
    InvalidValueError,
    UnavailableError,
)
from narrowfloat.formats.codes import FOREIGN_CODES
from narrowfloat.formats.dtypes import (
    DTYPES,
    DType,
    bfloat16,
    float4_e2m1fn,
    float6_e2m3fn,
    float6_e3m2fn,
    float8_e3m4,
    float8_e4m3,
    float8_e4m3b11fnuz,
    float8_e4m3fn,
    float8_e4m3fnuz,
    float8_e5m2,
    float8_e5m2fnuz,
    float8_e8m0fnu,
    float16,
    float32,
    float64,
)
from narrowfloat.formats.hardware import Hardware, hardware
from narrowfloat.formats.schemes import (
    SCHEMES,
    Scheme,
    amxfp4,
    fp8_block,
    fp8_group,
    fp8_row,
    fp8_tensor,
    mxfp4,
    mxfp6,
    mxfp6_e3m2,
    mxfp8,
    mxfp8_e5m2,
    nvfp4,
    scheme,
)
from narrowfloat.formats.spellings import dtype
from narrowfloat.formats.transforms import Hadamard
from narrowfloat.ops.cast import cast
from narrowfloat.ops.dequantize import dequantize
from narrowfloat.ops.fnuz import to_fnuz, to_ocp
from narrowfloat.ops.gemm import grouped_linear, linear, matmul, which_kernel
from narrowfloat.ops.quantize import quantize, quantize_both, tensor_scale
from narrowfloat.version import __version__ as __version__

if TYPE_CHECKING:
    from narrowfloat.checkpoints import load, save
else:

    def __getattr__(name: str) -> object:
        """Imports the checkpoint code on first use, which keeps `import narrowfloat` fast."""
        if name not in ("load", "save"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from narrowfloat import checkpoints

        return getattr(checkpoints, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "DTYPES",
    "FOREIGN_CODES",
    "SCHEMES",
    "Array",
    "CheckpointError",
    "DType",
    "Error",
    "ExchangeError",
    "Hadamard",
    "Hardware",
    "InvalidIndexError",
    "InvalidTypeError",
    "InvalidValueError",
    "Quantized",
    "Scheme",
    "UnavailableError",
    "amxfp4",
    "asarray",
    "backends_available",
    "bfloat16",
    "cast",
    "dequantize",
    "dtype",
    "float4_e2m1fn",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3b11fnuz",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float16",
    "float32",
    "float64",
    "fp8_block",
    "fp8_group",
    "fp8_row",
    "fp8_tensor",
    "from_dlpack",
    "grouped_linear",
    "hardware",
    "linear",
    "load",
    "matmul",
    "mxfp4",
    "mxfp6",
    "mxfp6_e3m2",
    "mxfp8",
    "mxfp8_e5m2",
    "nvfp4",
    "quantize",
    "quantize_both",
    "register_pytrees",
    "save",
    "scheme",
    "tensor_scale",
    "to_fnuz",
    "to_ocp",
    "which_kernel",
]
