"""Views other libraries' narrow arrays as `Array`s: those of NumPy, torch and JAX, and any DLPack producer."""

import math
from dataclasses import replace
from typing import Any

from narrowfloat.arrays import capsules, frameworks
from narrowfloat.arrays.array import Array, from_logical, narrow_view, swap_last
from narrowfloat.arrays.capsules import Received
from narrowfloat.backends import buffers
from narrowfloat.backends.interface import Buffer
from narrowfloat.errors import ExchangeError, InvalidTypeError
from narrowfloat.formats.dtypes import DType

_REMEDY = "use cast for values, or Array.from_codes for bit patterns"


def asarray(obj: Any) -> Array:
    """Views a framework's array of a narrow dtype, or a DLPack producer of one, as an `Array`.

    The result shares the memory of `obj` wherever its strides allow. To round ordinary floats, use `cast`.
    """
    array = to_buffer_or_array("asarray", obj)[0]
    if not isinstance(array, Array):
        raise InvalidTypeError(f"asarray: {array.dtype} is not a narrow dtype", _REMEDY)
    return array


def from_dlpack(obj: Any, /, *, device: object = None, copy: bool | None = None) -> Array:
    """Imports a DLPack producer or capsule of a narrow dtype as an `Array`.

    Args:
        obj: An object with `__dlpack__`, or a capsule.
        device: "cpu", "cuda" or "cuda:N". None leaves the memory where it is.
        copy: True always copies, False raises `ExchangeError` rather than copy, and None copies only if it must.

    Raises:
        ExchangeError: The dtype is not narrow, or the capsule is malformed.
    """
    if not capsules.is_source(obj):
        raise InvalidTypeError(f"from_dlpack: a {type(obj).__name__} has no __dlpack__", "pass an array or a capsule")
    array = to_buffer_or_array("from_dlpack", obj, copy)[0]
    if not isinstance(array, Array):
        raise ExchangeError(f"from_dlpack: {array.dtype} is not a narrow dtype", _REMEDY)
    if device is not None and (moved := array.to(device)) is not array:
        frameworks.check_may_copy("from_dlpack", copy, f"the memory is on {array.device}, not {device}")
        return moved
    return replace(array, data=buffers.copy(array.data)) if copy else array


def to_buffer_or_array(operation: str, x: Any, copy: bool | None = None) -> tuple[Array | Buffer, str]:
    """Like `frameworks.to_buffer`, but returns anything narrow as an `Array`."""
    if isinstance(x, Array):
        return x, x.framework
    if not frameworks.needs_dlpack(x):
        buffer, framework = frameworks.to_buffer(operation, x)
        if copy is False and len(getattr(x, "devices", tuple)()) > 1:
            frameworks.check_may_copy(operation, copy, "the array is spread over several devices")
        array = narrow_view(buffer, framework)
        return buffer if array is None else array, framework
    received = capsules.receive(operation, x, copy)
    framework = frameworks.framework_of(x, received)
    if (dtype := received.narrow_dtype) is None:
        return received.view(received.dtype_name, received.shape, received.strides), framework
    return _from_received(operation, received, dtype, framework, copy), framework


def _from_received(operation: str, received: Received, dtype: DType, framework: str, copy: bool | None) -> Array:
    shape, strides, bits = received.shape or (1,), received.strides or (1,), received.item_bits
    if copy is False and received.device != capsules.HOST and min(strides) < 0:
        frameworks.check_may_copy(operation, copy, "torch, which holds GPU memory, has no negative strides")
    # Rows are stored along the axis whose items are adjacent. As in torch, nothing else says where pairs are.
    transposed = len(shape) > 1 and strides[-2] == 1 and strides[-1] != 1 and 0 not in shape
    if bits < 8 and len(shape) > 1 and strides[-2] == 1 and shape[-1] == 1:
        transposed = True  # a column, whose stride along the rows means nothing
    if transposed:
        shape, strides = swap_last(shape), swap_last(strides)
    *leading, columns = shape

    if bits == 8:
        data = received.view("uint8", shape, strides)
    elif 0 in shape or (
        (columns == 1 or strides[-1] == 1)
        and (math.prod(leading) == 1 or (columns * bits % 8 == 0 and _rows_start_on_bytes(leading, strides, bits)))
    ):
        byte_strides = (*[stride * bits // 8 for stride in strides[:-1]], 1)
        data = received.view("uint8", (*leading, dtype.row_bytes(columns)), byte_strides)
    else:
        frameworks.check_may_copy(operation, copy, f"the rows of this {dtype} are not runs of whole bytes")
        return from_logical(_gather(received, dtype), dtype, framework, True)

    packed = bits < 8 or dtype.bits == 8 or received.type[2] == 2
    shape = (*leading, columns * received.type[2])
    if not received.shape and received.type[2] == 1:
        shape = ()
    return Array(data, dtype, swap_last(shape) if transposed else shape, packed, transposed, None, framework)


def _rows_start_on_bytes(leading: list[int], strides: tuple[int, ...], bits: int) -> bool:
    return all(length == 1 or stride * bits % 8 == 0 for length, stride in zip(leading, strides, strict=False))


def _gather(received: Received, dtype: DType) -> Buffer:
    """Returns the codes of packed elements that have any strides. It reads only bytes that hold part of one."""
    shape, bits = received.shape, dtype.bits
    low, high = capsules.extent(shape, received.strides)
    start = low * bits // 8
    stream = received.view("uint8", (dtype.row_bytes(high + 1) - start,), (1,), start)
    in_order = zip(shape, received.strides, capsules.row_major(shape), strict=True)
    if all(length == 1 or stride == usual for length, stride, usual in in_order):
        return Array.from_bytes(stream, dtype, (high + 1,)).unpack().data.reshape(shape)
    position: Buffer = buffers.arange(stream, 1).reshape(()) - 8 * start
    for length, stride in zip(shape, received.strides, strict=True):
        position = position[..., None] + buffers.arange(stream, length) * (stride * bits)
    shift = position & 7
    codes = buffers.full(stream, shape, 0)
    codes[...] = (stream[position >> 3] >> shift | stream[(position + bits - 1) >> 3] << (8 - shift)) & (2**bits - 1)
    return codes
