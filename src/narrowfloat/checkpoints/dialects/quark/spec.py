"""The names and tables that the reader and the encoder share."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from narrowfloat.formats import dtypes
from narrowfloat.formats.dtypes import DType
from narrowfloat.formats.schemes import Scheme

ELEMENTS = {
    "fp8_e4m3": dtypes.float8_e4m3fn,
    "fp8_e5m2": dtypes.float8_e5m2,
    "fp6_e2m3": dtypes.float6_e2m3fn,
    "fp6_e3m2": dtypes.float6_e3m2fn,
    "fp4": dtypes.float4_e2m1fn,
}


class TensorSettings(NamedTuple):
    """How one tensor of a layer is quantized. `suffix` follows "input" or "output" in a static scale's name."""

    scheme: Scheme
    suffix: str | None = None


class LayerSettings(NamedTuple):
    weight: TensorSettings | None
    inputs: TensorSettings | None = None
    outputs: TensorSettings | None = None


def renamed(name: str, changes: Mapping[str, str]) -> str:
    name += "."
    for old, new in changes.items():
        name = name.replace(old, new)
    return name[:-1]


@cache
def with_scale(scheme: Scheme, dtype: DType) -> Scheme:
    """Returns `scheme` with scales of `dtype`, unless either scale dtype is narrow."""
    return scheme if scheme.scale.is_narrow or dtype.is_narrow else replace(scheme, scale=dtype)
