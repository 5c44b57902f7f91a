"""The names and numbers that other projects have for our dtypes."""

from dataclasses import dataclass

from narrowfloat.formats import dtypes
from narrowfloat.formats.dtypes import DType
from narrowfloat.formats.spellings import SAFETENSORS_NAMES


@dataclass(frozen=True)
class ForeignCodes:
    """How other projects identify one dtype. None means that the project does not have it.

    Attributes:
        dlpack: `DLDataType.code`, which goes with `bits` equal to the dtype's.
        torch: the name in the `torch` module. For FP4 it names a packed pair.
        torch_number: `c10::ScalarType`.
        onnx: `TensorProto.DataType`.
        safetensors: a header's `dtype`.
        executorch: `ScalarType` in .pte and .ptd files.
        executorch_serde: `ScalarType` in ExecuTorch's serialized graphs, which number it differently.
    """

    dlpack: int | None
    torch: str | None
    torch_number: int | None
    onnx: int | None
    safetensors: str | None
    executorch: int | None
    executorch_serde: int | None


_NUMBERS: dict[DType, tuple[int | None, ...]] = {
    # DLPack, torch, ONNX, ExecuTorch's runtime and serde
    dtypes.float8_e3m4: (7, None, None, None, None),
    dtypes.float8_e4m3: (8, None, None, None, None),
    dtypes.float8_e4m3b11fnuz: (9, None, None, None, None),
    dtypes.float8_e4m3fn: (10, 24, 17, 24, 16),
    dtypes.float8_e4m3fnuz: (11, 26, 18, 26, None),
    dtypes.float8_e5m2: (12, 23, 19, 23, 15),
    dtypes.float8_e5m2fnuz: (13, 25, 20, 25, None),
    dtypes.float8_e8m0fnu: (14, 44, 24, None, None),
    dtypes.float6_e2m3fn: (15, None, 27, None, None),
    dtypes.float6_e3m2fn: (16, None, 28, None, None),
    dtypes.float4_e2m1fn: (17, 45, 23, None, None),
    dtypes.bfloat16: (4, 15, 16, 15, 13),
    dtypes.float16: (2, 5, 10, 5, 6),
    dtypes.float32: (2, 6, 1, 6, 7),
    dtypes.float64: (2, 7, 11, 7, 8),
}


def _codes(dtype: DType) -> ForeignCodes:
    dlpack, torch, onnx, executorch, serde = _NUMBERS.get(dtype, (None,) * 5)
    name = None if torch is None else dtype.name + "_x2" * (dtype.bits == 4)
    return ForeignCodes(dlpack, name, torch, onnx, SAFETENSORS_NAMES.get(dtype), executorch, serde)


FOREIGN_CODES = {dtype: _codes(dtype) for dtype in dtypes.ALL_DTYPES.values()}
"""Each dtype's `ForeignCodes`."""
