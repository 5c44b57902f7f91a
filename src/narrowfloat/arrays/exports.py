"""Converts an `Array` to the form that each consumer accepts, sharing its memory wherever the layout allows."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from narrowfloat.arrays import capsules, dispatch, frameworks
from narrowfloat.arrays.frameworks import check_may_copy
from narrowfloat.arrays.producer import Export, View
from narrowfloat.backends import buffers
from narrowfloat.backends.interface import Buffer
from narrowfloat.errors import ExchangeError, InvalidTypeError, InvalidValueError, require
from narrowfloat.formats.codes import FOREIGN_CODES

if TYPE_CHECKING:
    from narrowfloat.arrays.array import Array

FP4_PAIRS = "float4_e2m1fn_x2"
# The alignment that XLA needs, in bytes, by whether the memory is on a GPU.
_JAX_ALIGNMENT = {False: 64, True: 16}


def to_dlpack(array: Array, may_pad: bool, copy: bool | None) -> Export:
    """Describes the array with one lane and its logical shape. Strides count elements, even packed ones."""
    array = _as_stored("__dlpack__", array)
    type_ = capsules.type_of(array.dtype.name)
    strides = _element_strides(array)
    if strides is None:
        check_may_copy("__dlpack__", copy, "its rows end mid-byte, or its strides are negative or split bytes")
    elif not (array.packed or may_pad):
        check_may_copy("__dlpack__", copy, "the array is unpacked, which only DLPack 1.1 can describe")
    elif not copy:
        return Export(array.data, type_, array.shape, strides, 0 if array.packed else capsules.PADDED)
    if array.packed and not array.transposed and array.stored_shape[-1] * array.dtype.bits % 8 == 0:
        stream = buffers.copy(array.data)
    else:
        codes = buffers.copy(_logical(array.unpack())).reshape(-1)
        stream = dispatch.pack(codes, array.dtype)
    return Export(stream, type_, array.shape, capsules.row_major(array.shape), capsules.IS_COPIED)


def pairs(operation: str, array: Array, copy: bool | None) -> Buffer:
    """Returns FP4 as bytes, each of which holds two neighbours in a stored row."""
    if FOREIGN_CODES[array.dtype].torch != FP4_PAIRS:
        raise InvalidTypeError(f"{operation}: only FP4 comes in pairs, not {array.dtype}", "pass the array itself")
    array = _as_stored(operation, array)
    if array.stored_shape[-1] % 2:
        raise InvalidValueError(
            f"{operation}: torch holds FP4 in pairs, and the rows of shape {array.stored_shape} are odd",
            "pad them, or use codes()",
        )
    if not array.packed:
        check_may_copy(operation, copy, "the array is unpacked")
    data = array.pack().data
    # Only strides say which axis holds the pairs: the one whose bytes are adjacent.
    if array.ndim > 1 and data.shape[-1] > 1 and (frameworks.strides(data) or (0,))[-1] != 1:
        check_may_copy(operation, copy, "the bytes of a row are not adjacent")
        copy = True
    if array.transposed and data.shape[-1] == 1:  # without gaps, its two rows would look like one long row
        check_may_copy(operation, copy, "a transposed matrix of two rows needs gaps between its pairs")
        spaced = buffers.full(data, (*data.shape[:-1], 2), 0)
        spaced[..., :1] = data
        return spaced[..., :1].swapaxes(-1, -2)
    data = buffers.copy(data) if copy and array.packed else data
    return data.swapaxes(-1, -2) if array.transposed else data


def unpacked_codes(operation: str, array: Array, copy: bool | None) -> Buffer:
    """Returns one code per byte, in the logical shape and with the unused high bits clear."""
    array = _as_stored(operation, array)
    bits = array.dtype.bits
    if bits < 8 and array.packed:
        check_may_copy(operation, copy, f"{array.dtype} is packed, and the result has a byte per element")
        return _logical(array.unpack())
    codes = _logical(array)
    if bits < 8 and array.size and int(codes.max()) >> bits:  # ml_dtypes would read those bits as a sign
        check_may_copy(operation, copy, "bits are set above the codes")
        return (codes[None] & ((1 << bits) - 1))[0, ...]
    return buffers.copy(codes) if copy else codes


def to_numpy(array: Array, copy: bool | None) -> Any:
    if frameworks.on_gpu(array.data):
        check_may_copy("to_numpy", copy, f"the array is on {array.device}")
        copy = None
    return frameworks.share_with_numpy(unpacked_codes("to_numpy", array, copy)).view(array.dtype.numpy)


def to_torch(array: Array, copy: bool | None) -> Any:
    name = FOREIGN_CODES[array.dtype].torch
    if name is None:
        raise InvalidTypeError(f"to_torch: torch has no dtype for {array.dtype}", "use codes() or dequantize")
    data = (pairs if name == FP4_PAIRS else unpacked_codes)("to_torch", array, copy)
    if copy is False and frameworks.strides(data) is None:
        check_may_copy("to_torch", copy, frameworks.UNSUPPORTED_STRIDES)
    return frameworks.view(frameworks.as_torch(data), name)


def to_jax(array: Array, copy: bool | None) -> Any:
    if array.dtype.bits == 6 or FOREIGN_CODES[array.dtype].dlpack is None:
        raise InvalidTypeError(f"to_jax: JAX has no arrays of {array.dtype}", "use codes() or dequantize")
    jax, on_gpu = require("jax", "to_jax"), frameworks.on_gpu(array.data)
    if array.dtype.bits == 4:
        check_may_copy("to_jax", copy, "JAX takes FP4 only by copying it")
        if on_gpu:
            return (
                frameworks.from_buffer(unpacked_codes("to_jax", array, None), "jax")
                .astype("uint4")
                .view(array.dtype.numpy)
            )
        return frameworks.from_buffer(to_numpy(array, None), "jax")
    codes, alignment = unpacked_codes("to_jax", array, None), _JAX_ALIGNMENT[on_gpu]
    is_dense = buffers.is_contiguous(codes) or (codes.ndim > 1 and buffers.is_contiguous(codes.swapaxes(-1, -2)))
    if array.size and (not is_dense or frameworks.address(codes) % alignment):
        check_may_copy("to_jax", copy, f"JAX shares only memory without gaps, at a multiple of {alignment} bytes")
        copy = True
    return jax.dlpack.from_dlpack(View(buffers.copy(codes) if copy else codes, array.dtype.name))


def _as_stored(operation: str, array: Array) -> Array:
    """Relabels a tiled array's bytes as a row-major array, because no consumer understands a tiling."""
    if array.tiling is None:
        return array
    *leading, n_bytes = array.data.shape
    if n_bytes * 8 % array.dtype.bits:
        raise ExchangeError(
            f"{operation}: tiled rows of {n_bytes} bytes hold no whole number of {array.dtype}",
            "use the plain layout, or the bytes in .data",
        )
    return replace(array, shape=(*leading, n_bytes * 8 // array.dtype.bits), transposed=False, tiling=None)


def _logical(array: Array) -> Buffer:
    """Returns the bytes of an untiled array that has one byte per element, in its logical shape."""
    data = array.data
    return data.swapaxes(-1, -2) if array.transposed else data if array.shape else data.reshape(())


def _element_strides(array: Array) -> tuple[int, ...] | None:
    """Returns strides in elements, or None if none describe the bytes or they would skip half-filled bytes."""
    strides, bits = frameworks.strides(array.data), array.dtype.bits
    if strides is None:
        return None
    if array.packed and bits < 8:
        *leading, columns = array.stored_shape
        n_rows = math.prod(leading)
        if n_rows * columns == 0:
            return capsules.row_major(array.shape)
        if (columns * bits % 8 and n_rows > 1) or (columns * bits > 8 and strides[-1] != 1):
            return None
        if bits == 6 and n_rows > 1 and any(n > 1 and stride % 3 for n, stride in zip(leading, strides, strict=False)):
            return None
        strides = (*[stride * 8 // bits for stride in strides[:-1]], 1)
    return (*strides[:-2], strides[-1], strides[-2]) if array.transposed else strides[: array.ndim]
