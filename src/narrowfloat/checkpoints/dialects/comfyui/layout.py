"""ComfyUI's MXFP8 and NVFP4 bytes: padded, with `cublas` scales and the first element in the high nibble."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowfloat.arrays.array import Array
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.containers.interface import Data, Tensor
from narrowfloat.checkpoints.dialects import parts
from narrowfloat.formats.layouts import TILINGS
from narrowfloat.formats.schemes import Scheme

_SLAB = 1 << 17  # bytes, which stay in the cache between passes

Bytes = NDArray[np.uint8]


def read(scheme: Scheme, elements: Tensor, scales: Tensor, global_scale: Any, shape: tuple[int, ...]) -> Quantized:
    rows, columns = shape[-2:]
    data = elements.data.reshape(elements.spec.shape)[..., :rows, : scheme.element.row_bytes(columns)]
    data = np.ascontiguousarray(data)
    if scheme.element.bits == 4:
        swapped = np.empty_like(data)
        for start in range(0, data.size, _SLAB):
            _swap_nibbles(data.reshape(-1)[start : start + _SLAB], swapped.reshape(-1)[start : start + _SLAB])
        data = swapped
        if columns % 2:
            data[..., -1] &= 0x0F
    blocks = _unswizzled(scales.data.reshape(scales.spec.shape))[..., :rows, : scheme.scales_shape(shape)[-1]]
    return Quantized(
        Array(data, scheme.element, shape),
        np.ascontiguousarray(blocks).view(scheme.scale.numpy),
        scheme,
        tensor_scale=global_scale and parts.read_multiplier(global_scale),
    )


def write(value: Quantized) -> tuple[Data, Bytes]:
    """Returns the elements and scales as they are stored."""
    scheme = value.scheme
    *leading, columns = padded(scheme, value.shape)
    flat = _zero_padded(value.elements.data, (*leading, scheme.element.row_bytes(columns))).reshape(-1)
    swapped = (_swap_nibbles(flat[start : start + _SLAB]) for start in range(0, flat.size, _SLAB))
    scales = _swizzled(_zero_padded(parts.scales_data(value), tiled_shape(scheme, value.shape)))
    return swapped if scheme.element.bits == 4 else flat, scales


def padded(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Rounds both the rows and the columns up to a multiple of the block length."""
    return (*shape[:-2], *(length + -length % (scheme.block[1] or 1) for length in shape[-2:]))


def tiled_shape(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], *TILINGS["cublas_scales"].padded(*scheme.scales_shape(shape)[-2:]))


def _swap_nibbles(data: Bytes, out: Bytes | None = None) -> Bytes:
    swapped: Bytes = np.multiply(data, 16, out=out)  # NumPy vectorises this, but not a left shift of bytes
    swapped |= data >> 4
    return swapped


def _swizzled(scales: Bytes) -> Bytes:
    """Returns padded scales in the `cublas` layout. That keeps four neighbours together, so they move as one word."""
    words = scales.view(np.uint32).reshape(-1, 4, 32, scales.shape[-1] // 4)
    return np.ascontiguousarray(words.swapaxes(1, 3)).view(np.uint8).reshape(scales.shape)


def _unswizzled(scales: Bytes) -> Bytes:
    words = scales.view(np.uint32).reshape(-1, scales.shape[-1] // 4, 32, 4)
    return np.ascontiguousarray(words.swapaxes(1, 3)).view(np.uint8).reshape(scales.shape)


def _zero_padded(data: Bytes, shape: tuple[int, ...]) -> Bytes:
    if data.shape == shape:
        return np.ascontiguousarray(data)
    return np.pad(data, [(0, new - old) for old, new in zip(data.shape, shape, strict=True)])
