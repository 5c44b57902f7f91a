"""Declares and packs the parameters of a CUDA kernel from one list of fields, so that host and device agree.

The list is a `NamedTuple` in which every field is annotated with its C type. Scalars and pointers take one 64-bit word.
"""

import struct
from array import array
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, get_type_hints

import torch

from narrowfloat.backends.gpu.runtime import tma

Int64 = Annotated[int, "i64"]
Float64 = Annotated[int, "double"]  # the result of `float_bits`
TensorMap = Annotated[Sequence[int], "TensorMap"]

TYPES = ("float32", "float16", "bfloat16", "float8_e8m0fnu", "float8_e4m3fn", "int32", "int64")  # as in prelude.cuh
TORCH_TYPES = {getattr(torch, name): number for number, name in enumerate(TYPES)}


def float_bits(value: float) -> int:
    return int.from_bytes(struct.pack("<d", value), "little")


def address_of(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else int(tensor.data_ptr())


@cache
def declare(fields: type[Any]) -> str:
    """Returns the members of the C struct, on one line for use as a macro."""
    hints = get_type_hints(fields, include_extras=True)
    return " ".join(f"{hint.__metadata__[0]} {name};" for name, hint in hints.items())


def pack(scalars: Sequence[int], descriptors: Sequence[Sequence[int]] = ()) -> "array[int]":
    """Returns the words of a struct that holds the scalars and then, aligned, the TMA descriptors."""
    words = array("Q", scalars)
    for descriptor in descriptors:
        words.extend([0] * (-len(words) % tma.ALIGNMENT_WORDS))
        words.extend(descriptor)
    return words


def scalar_index(scalars: type[Any], name: str) -> int:
    """Returns where `pack` puts a scalar field."""
    return int(scalars._fields.index(name))


def descriptor_slice(scalars: type[Any], descriptors: type[Any], name: str) -> slice:
    """Returns where `pack` puts a TMA descriptor."""
    stop = len(pack([0] * len(scalars._fields), [tma.UNUSED] * (descriptors._fields.index(name) + 1)))
    return slice(stop - len(tma.UNUSED), stop)
