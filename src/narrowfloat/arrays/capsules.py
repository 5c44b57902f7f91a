"""Reads DLPack capsules. Every field is checked, here or in csrc/dlpack.cpp, before any memory is viewed."""

import importlib
import math
from typing import Any, NamedTuple

import numpy as np

from narrowfloat.arrays import _dlpack
from narrowfloat.backends.interface import Buffer
from narrowfloat.errors import ExchangeError, MissingPackageError, require
from narrowfloat.formats.codes import FOREIGN_CODES
from narrowfloat.formats.dtypes import DType, numpy_dtype

Device = tuple[int, int]  # type, index
Type = tuple[int, int, int]  # code, bits, lanes

VERSION = (1, 1)  # the first version with narrow floats and the PADDED flag
READ_ONLY, IS_COPIED, PADDED = 1, 2, 4
CPU, CUDA, ROCM = 1, 2, 10
HOST = (CPU, 0)
_READ_AS = {CPU: CPU, CUDA: CUDA, 3: CPU, ROCM: ROCM, 11: CPU, 13: CUDA}  # 3 and 11 are pinned, and 13 is managed

TYPES: dict[str, Type] = {
    **{dtype.name: (codes.dlpack, dtype.bits, 1) for dtype, codes in FOREIGN_CODES.items() if codes.dlpack},
    **{f"{kind}{bits}": (code, bits, 1) for code, kind in enumerate(("int", "uint")) for bits in (8, 16, 32, 64)},
    "bool": (6, 8, 1),
    "float4_e2m1fn_x2": (17, 4, 2),
}
_NAMES = {type_: name for name, type_ in TYPES.items()}
_NARROW = {codes.dlpack: dtype for dtype, codes in FOREIGN_CODES.items() if dtype.is_narrow}


class Received(NamedTuple):
    """The memory behind a consumed capsule. Its producer gets it back when `owner` and all views are gone."""

    owner: object
    address: int  # of the first item
    device: Device
    type: Type
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in items
    item_bits: int  # lanes and padding included
    flags: int

    @property
    def dtype_name(self) -> str:
        return _NAMES[self.type]

    @property
    def narrow_dtype(self) -> DType | None:
        return _NARROW.get(self.type[0])

    def view(self, name: str, shape: tuple[int, ...], strides: tuple[int, ...], start: int = 0) -> Buffer:
        """Views the memory from `address + start` as the dtype `name`: in NumPy on the host, in torch on a GPU."""
        type_, address = TYPES[name], self.address + start
        if self.device == HOST:
            if 0 in shape:
                return np.empty(shape, numpy_dtype(name))
            array = _dlpack.host_view(self.owner, address, type_[1], shape, strides, bool(self.flags & READ_ONLY))
            return array if name == "uint8" else array.view(numpy_dtype(name))
        torch = importlib.import_module("torch")
        if 0 in shape:
            return torch.empty(shape, dtype=getattr(torch, name), device=self.device[1])
        # Torch has no negative strides, so those axes are viewed from their other end, and then flipped in a copy.
        backwards = [axis for axis, stride in enumerate(strides) if stride < 0]
        address += extent(shape, strides)[0] * type_[1] // 8
        capsule = _dlpack.produce(self.owner, address, self.device, type_, shape, list(map(abs, strides)), None)
        tensor = torch.from_dlpack(capsule)
        return tensor.flip(backwards) if backwards else tensor


def type_of(name: str) -> Type:
    if name not in TYPES:
        raise ExchangeError(f"__dlpack__: DLPack has no type for {name}", "pass its codes(), or dequantize it")
    return TYPES[name]


def is_source(obj: object) -> bool:
    """Returns whether `obj` is a DLPack producer or a capsule."""
    return hasattr(obj, "__dlpack__") or type(obj).__name__ == "PyCapsule"


def receive(operation: str, source: Any, copy: bool | None = None) -> Received:
    """Consumes a capsule, or first asks a producer for one that is ready on torch's current stream."""
    try:
        received = _check(*_dlpack.consume(_request(source, copy) if hasattr(source, "__dlpack__") else source))
    except ExchangeError as error:
        raise ExchangeError(f"{operation}: {error.problem}", error.remedy) from error
    except BufferError as error:
        raise ExchangeError(f"{operation}: {error}") from error
    if copy is False and received.flags & IS_COPIED:
        raise ExchangeError(f"{operation}: copy=False, but the producer has made a copy", "leave copy out")
    return received


def extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    """Returns the lowest and the highest offset of an item. The shape must not be empty."""
    low = high = 0
    for length, stride in zip(shape, strides, strict=True):
        if stride < 0:
            low += (length - 1) * stride
        else:
            high += (length - 1) * stride
    return low, high


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def torch_for(purpose: str) -> Any:
    """Imports torch, which holds all GPU memory. If it is missing, DLPack's consumers expect a BufferError."""
    try:
        return require("torch", purpose, "gpu")
    except MissingPackageError as error:
        raise ExchangeError(*error.args) from error


def gpu_type(torch: Any) -> int:
    return ROCM if torch.version.hip else CUDA


def _request(producer: Any, copy: bool | None) -> object:
    stream = None
    if hasattr(producer, "__dlpack_device__") and (device := _readable_device(producer.__dlpack_device__())) != HOST:
        stream = importlib.import_module("torch").cuda.current_stream(device[1]).cuda_stream
        if stream == 0 and device[0] == CUDA:
            stream = 1  # DLPack's name for CUDA's default stream
    try:
        return producer.__dlpack__(stream=stream, max_version=VERSION, copy=False if copy is False else None)
    except TypeError:  # a producer from before DLPack 1.0
        return producer.__dlpack__() if stream is None else producer.__dlpack__(stream=stream)


def _readable_device(device: Device) -> Device:
    """Returns the device that reads this memory: the CPU for pinned memory, and CUDA for managed memory."""
    kind, index = _READ_AS.get(device[0]), device[1]
    if kind == CPU:
        return HOST
    if kind is None:
        raise ExchangeError(f"DLPack's device type {device[0]} is not the CPU, CUDA or ROCm", "move the array to one")
    name = f"{'CUDA' if kind == CUDA else 'ROCm'} device {index}"
    torch = torch_for(f"memory on {name}")
    if kind != gpu_type(torch) or not 0 <= index < torch.cuda.device_count():
        raise ExchangeError(f"the memory is on {name}, which torch does not find", "move it to the CPU")
    return kind, index


def _check(
    owner: object,
    address: int,
    device: Device,
    type_: Type,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    item_bits: int,
    flags: int,
) -> Received:
    code, bits, lanes = type_
    if type_ not in _NAMES:
        problem = f"DLPack's type (code {code}, {bits} bits, {lanes} lanes) has no dtype here"
        if dtype := _NARROW.get(code):
            raise ExchangeError(problem, f"describe {dtype} with {dtype.bits} bits and 1 lane")
        raise ExchangeError(problem, "convert the array to real floats or integers")
    if unknown := flags & ~(READ_ONLY | IS_COPIED | PADDED):
        raise ExchangeError(f"the unknown flags {unknown:#x} may change what the bytes mean", "ask for DLPack 1.1")
    if flags & PADDED and lanes != 1:
        raise ExchangeError(
            "the capsule has pairs of FP4 and also says that they are padded", "describe them with 1 lane"
        )
    if (device := _readable_device(device)) != HOST and bits > 8 and address % (bits // 8):
        raise ExchangeError(f"a GPU cannot read {_NAMES[type_]} at the address {address:#x}", "pass an aligned copy")
    return Received(owner, address, device, type_, shape, strides, item_bits, flags)
