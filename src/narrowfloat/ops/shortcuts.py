"""Repeats a call without checking its arguments again, which takes longer than a small kernel does.

Each is remembered under all that its checks and its kernel depend on, the environment's settings included.
"""

import math
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from narrowfloat import backends
from narrowfloat.arrays.array import Array, narrow_dtype
from narrowfloat.arrays.pytrees import register_pytrees
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.backends import cpu
from narrowfloat.backends.interface import Buffer
from narrowfloat.formats.dtypes import DType, from_numpy
from narrowfloat.formats.spellings import DTypeLike, parse_dtype
from narrowfloat.ops.arguments import check_rounding
from narrowfloat.ops.caches import WeightCache

Shortcut = Callable[[Buffer, Buffer], Buffer]

_KNOWN = WeightCache[Shortcut]()
_MOST_PER_WEIGHT = 64


@lru_cache(maxsize=256)
def for_cast(
    settings: object, shape: tuple[int, ...], source: Any, spec: DTypeLike, rounding: str, saturate: bool, packed: bool
) -> Callable[[Buffer], Array] | None:
    """Of a contiguous NumPy array, without a seed."""
    dtype, packed = narrow_dtype("cast", spec, packed)
    how = check_rounding("cast", rounding, None, stream=0)
    if not _suits_the_cpu(shape, from_numpy(source)):
        return None
    encode = cpu.bind_encode(shape, source, dtype, how, bool(saturate), packed)
    fields = vars(Array(np.empty(0), dtype, shape, packed))

    def run(x: Buffer) -> Array:
        array = object.__new__(Array)
        vars(array).update(fields, data=encode(x))
        register_pytrees()
        return array

    return run


@lru_cache(maxsize=256)
def for_decode(
    settings: object, shape: tuple[int, ...], name: str, packed: bool, spec: DTypeLike
) -> Callable[[Buffer], Buffer] | None:
    """Of the contiguous bytes of a row-major NumPy `Array` whose dtype has that name."""
    dtype, out = parse_dtype("dequantize", name)[0], parse_dtype("dequantize", spec)[0]
    return cpu.bind_decode(shape, dtype, packed, out) if _suits_the_cpu(shape, out) else None


def _suits_the_cpu(shape: tuple[int, ...], wide: DType | None) -> bool:
    return bool(shape and math.prod(shape) and wide and not wide.is_narrow and backends.choose(on_gpu=False) == "cpu")


def for_linear(x: Any, w: Any, bias: Any) -> Shortcut | None:
    """Of torch tensors, once `remember_linear` has seen their like."""
    known = _KNOWN.find(w)
    return None if known is None else known.get(_signature(x, bias))


def remember_linear(x: Any, w: Quantized, bias: Any, bind: Callable[[], Shortcut | None]) -> None:
    signature = "torch" in sys.modules and _signature(x, bias)
    if signature and (shortcut := bind()):
        known = _KNOWN.find_or_add(w)
        if len(known) >= _MOST_PER_WEIGHT:  # prompts of many lengths must not crowd out the one row of decoding
            known.clear()
        known[signature] = shortcut


def _signature(x: Any, bias: Any) -> tuple[Any, ...]:
    """Empty if an argument would have to be copied."""
    torch = sys.modules["torch"]
    signature: tuple[Any, ...] = cpu.settings()
    for tensor in (x,) if bias is None else (x, bias):
        is_plain = type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter
        if not is_plain or tensor.layout != torch.strided or tensor.is_nested or not tensor.is_contiguous():
            return ()
        try:
            address = tensor.data_ptr()
        except RuntimeError:  # it stands for another tensor, and has no memory
            return ()
        if not (tensor.is_cpu or tensor.is_cuda) or tensor.is_neg() or not address or address % 16:
            return ()
        signature += (tensor.shape, tensor.dtype, tensor.get_device())
    return (*signature, torch._C._cuda_getDevice()) if x.is_cuda else signature
