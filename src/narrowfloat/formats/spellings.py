"""The names that other libraries have for our dtypes."""

import re
from typing import Any

import numpy as np

from narrowfloat.errors import InvalidTypeError, InvalidValueError, suggest
from narrowfloat.formats import dtypes
from narrowfloat.formats.dtypes import ALL_DTYPES, DTYPES, DType

DTypeLike = Any
"""A name, a `DType`, or a NumPy, ml_dtypes, torch or JAX dtype."""

SAFETENSORS_NAMES = {
    dtypes.float8_e4m3fn: "F8_E4M3",
    dtypes.float8_e4m3fnuz: "F8_E4M3FNUZ",
    dtypes.float8_e5m2: "F8_E5M2",
    dtypes.float8_e5m2fnuz: "F8_E5M2FNUZ",
    dtypes.float8_e8m0fnu: "F8_E8M0",
    dtypes.float6_e2m3fn: "F6_E2M3",
    dtypes.float6_e3m2fn: "F6_E3M2",
    dtypes.float4_e2m1fn: "F4",
    dtypes.bfloat16: "BF16",
    dtypes.float16: "F16",
    dtypes.float32: "F32",
    dtypes.float64: "F64",
}

_NAMES: dict[str, DType] = {
    **ALL_DTYPES,
    # Without the width: "e4m3fn". The one that would be "e4m3" is ambiguous.
    **{name.partition("_")[2]: value for name, value in DTYPES.items() if value is not dtypes.float8_e4m3},
    "e8m0": dtypes.float8_e8m0fnu,
    "e2m3": dtypes.float6_e2m3fn,
    "e3m2": dtypes.float6_e3m2fn,
    "e2m1": dtypes.float4_e2m1fn,
    "fp16": dtypes.float16,
    "half": dtypes.float16,
    "fp32": dtypes.float32,
    "float": dtypes.float32,  # as in torch and C. Python's and NumPy's float is float64
    "fp64": dtypes.float64,
    "double": dtypes.float64,
    **{name.lower(): value for value, name in SAFETENSORS_NAMES.items()},
}
_PREFIX = re.compile(r"^(?:torch|t|narrowfloat)\.")
_LANES = re.compile(r"(float\d_\w+?)_?x(?:2|4|8|16|32|64)")  # TileLang's float4_e2m1fnx2, torch's float4_e2m1fn_x2
_UNPACKED = re.compile(r"(?:custom\[)?float\d_(\w+?)_unpacked(?:\]8)?")


def dtype(spec: DTypeLike) -> DType:
    """Returns the `DType` for a name, a `DType`, or a NumPy, ml_dtypes, torch or JAX dtype.

    Names are ml_dtypes', with or without the leading width (`e4m3fn`), safetensors' or TileLang's, in any
    letter case. `fp16`, `half`, `fp32` and `float` mean what they do in torch.
    """
    return parse_dtype("dtype", spec)[0]


def parse_dtype(operation: str, spec: DTypeLike) -> tuple[DType, bool | None]:
    """Returns the dtype, and whether the spelling says that it is packed (None where it does not say)."""
    if isinstance(spec, DType):
        return spec, None
    spelling = _spelling(operation, spec)
    name = _PREFIX.sub("", spelling.lower())
    if spelling == "f4":
        raise InvalidValueError(
            f"{operation}: 'f4' is ambiguous", "say 'float32' (what NumPy means) or 'float4_e2m1fn' (safetensors' F4)"
        )
    if name in _NAMES:
        return _NAMES[name], None
    for pattern, packed in ((_LANES, True), (_UNPACKED, False)):
        if (match := pattern.fullmatch(name)) and match[1] in _NAMES:
            found = _NAMES[match[1]]
            return found, packed if found.bits < 8 else None
    if name in ("e4m3", "fp8_e4m3"):
        raise InvalidValueError(
            f"{operation}: {spelling!r} is ambiguous",
            "say 'float8_e4m3fn' (maximum 448, no infinity: what PTX and "
            "safetensors mean) or 'float8_e4m3' (maximum 240, with infinity: what ml_dtypes and DLPack mean)",
        )
    raise InvalidValueError(f"{operation}: unknown dtype {spelling!r}", f"{_remedy(name)}")


def _remedy(name: str) -> str:
    width = re.fullmatch(r"(?:fp?|float)(\d+)", name)
    if width and (same_width := [each.name for each in ALL_DTYPES.values() if each.bits == int(width[1])]):
        return suggest("", same_width)
    hint = suggest(name, _NAMES)
    return hint if "?" in hint else suggest("", ALL_DTYPES)


def _spelling(operation: str, spec: object) -> str:
    if isinstance(spec, str) or type(spec).__module__ == "torch":
        return str(spec)
    if isinstance(spec, np.dtype):
        return spec.name
    if isinstance(spec, type) and (issubclass(spec, np.generic) or isinstance(getattr(spec, "dtype", None), np.dtype)):
        return np.dtype(spec).name  # a scalar type of NumPy, ml_dtypes or JAX
    raise InvalidTypeError(
        f"{operation}: a {type(spec).__name__} is not a dtype",
        "pass a name such as 'float8_e4m3fn', or a NumPy, ml_dtypes, torch or JAX dtype",
    )
