"""Caches for small calls, whose checks would take longer than their kernels.

A cached launch is a kernel bound to checked arguments. Its key holds everything that the checks and the choice of
kernel depend on, including the settings in the environment.
"""

import math
import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from narrowfloat import backends, torch_internals
from narrowfloat.arrays.array import Array, narrow_dtype
from narrowfloat.arrays.pytrees import register_pytrees
from narrowfloat.backends import cpu
from narrowfloat.backends.interface import Buffer
from narrowfloat.formats.dtypes import DType, from_numpy
from narrowfloat.formats.spellings import DTypeLike, parse_dtype
from narrowfloat.ops.eager.arguments import check_rounding
from narrowfloat.ops.torch_tensors import tensors_of

Launch = Callable[..., Buffer | None]  # what `Backend.bind_matmul` returns
_Address = tuple[Callable[[], int], int]  # a tensor's `data_ptr` method, and what it returned

_MAX_LAUNCHES_PER_WEIGHT = 64


class WeightCache:
    """A dictionary for each weight, found by the weight's identity and dropped when the weight dies.

    Its values may view the weight's memory, but must not refer to the weight. Torch moves a tensor's memory when its
    storage is resized or shared with another process, and that drops the dictionary too.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[dict[Any, Any], list[_Address], object]] = {}

    def find(self, weight: object) -> dict[Any, Any] | None:
        if (entry := self._entries.get(id(weight))) is None:
            return None
        for data_ptr, address in entry[1]:
            if data_ptr() != address:
                self._entries.pop(id(weight), None)
                return None
        return entry[0]

    def find_or_add(self, weight: object) -> dict[Any, Any]:
        if (table := self.find(weight)) is None:
            table, entries, key = {}, self._entries, id(weight)
            addresses = [(tensor.data_ptr, tensor.data_ptr()) for tensor in tensors_of(weight)]
            entries[key] = table, addresses, weakref.ref(weight, lambda _: entries.pop(key, None))
        return table


_LAUNCHES = WeightCache()


def run_linear(x: Any, w: Any, bias: Any, offsets: Any = None) -> Buffer | None:
    """Runs `linear` or `grouped_linear` by a cached launch. Returns None if there is none for these arguments."""
    launches = _LAUNCHES.find(w)
    if launches is None or (launch := launches.get(linear_key(x, bias, offsets))) is None:
        return None
    return launch(x, bias) if offsets is None else launch(x, bias, offsets)


def add_linear(x: Any, bias: Any, offsets: Any, w: Any, bind: Callable[[], Launch | None]) -> None:
    """Caches the launch that `bind` returns, unless the arguments or the back end do not allow it."""
    if torch_internals.has_torch() and (key := linear_key(x, bias, offsets)) and (launch := bind()):
        launches = _LAUNCHES.find_or_add(w)
        if len(launches) >= _MAX_LAUNCHES_PER_WEIGHT:  # prompts of many lengths must not crowd out decoding's one row
            launches.clear()
        launches[key] = launch


def linear_key(x: Any, bias: Any, offsets: Any) -> tuple[Any, ...]:
    """Returns the cache key, or () if an argument needs a gradient or cannot be read in place."""
    if not is_readable(x):
        return ()
    shape = x.shape
    key: tuple[Any, ...]
    if x.is_cuda:  # one launch serves all small numbers of rows, and another all large ones
        key = (
            cpu.settings(),
            x.dtype,
            len(shape),
            shape and (shape[-1], x.numel() > 512 * shape[-1]),
            x.get_device(),
            torch_internals.current_cuda_device(),
        )
    else:
        key = (cpu.settings(), x.dtype, shape) if x.is_cpu else ()
    if bias is None and offsets is None:
        return key
    if offsets is not None and not (x.is_cuda and is_readable(offsets) and offsets.device == x.device):
        return ()  # they must be checked or copied in every call
    if not key or not (bias is None or is_readable(bias)):
        return ()
    return *key, *(each if each is None else (each.shape, each.dtype, each.device) for each in (bias, offsets))


def is_readable(tensor: Any) -> bool:
    """Returns whether a kernel may read this argument at its address, and autograd need not know."""
    torch = torch_internals.torch
    if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
        return False
    if tensor.layout is not torch.strided or tensor.is_nested or not tensor.is_contiguous() or tensor.is_neg():
        return False
    if tensor.requires_grad and torch.is_grad_enabled():
        return False
    try:
        address = tensor.data_ptr()
    except RuntimeError:  # it wraps another tensor, and has no memory of its own
        return False
    return bool(address) and address % 16 == 0


@lru_cache(maxsize=256)
def find_cast(
    settings: object, shape: tuple[int, ...], source: Any, spec: DTypeLike, rounding: str, saturate: bool, packed: bool
) -> Callable[[Buffer], Array] | None:
    """Returns the cached launch of `cast` for contiguous NumPy arrays of this shape and dtype, without a seed."""
    dtype, packed = narrow_dtype("cast", spec, packed)
    checked_rounding = check_rounding("cast", rounding, None, stream=0)
    if not _runs_on_cpu_backend(shape, from_numpy(source)):
        return None
    encode = cpu.bind_encode(shape, source, dtype, checked_rounding, bool(saturate), packed)
    fields = vars(Array(np.empty(0), dtype, shape, packed))

    def launch(x: Buffer) -> Array:
        array = object.__new__(Array)
        array.__dict__.update(fields, data=encode(x))
        register_pytrees()
        return array

    return launch


@lru_cache(maxsize=256)
def find_dequantize(
    settings: object, shape: tuple[int, ...], dtype_name: str, packed: bool, spec: DTypeLike
) -> Callable[[Buffer], Buffer] | None:
    """Returns the cached launch of `dequantize` for the contiguous bytes of a row-major NumPy `Array`."""
    dtype, out = parse_dtype("dequantize", dtype_name)[0], parse_dtype("dequantize", spec)[0]
    return cpu.bind_decode(shape, dtype, packed, out) if _runs_on_cpu_backend(shape, out) else None


def _runs_on_cpu_backend(shape: tuple[int, ...], wide: DType | None) -> bool:
    return bool(shape and math.prod(shape) and wide and not wide.is_narrow and backends.choose(on_gpu=False) == "cpu")
