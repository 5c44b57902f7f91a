"""Packs, tiles and transposes codes in JAX's operations, and undoes that."""

import math
from typing import Any

import jax.numpy as jnp

from narrowfloat.arrays.array import Array
from narrowfloat.backends.tiling import digits


def store(codes: Any, like: Array) -> Any:
    """Returns the stored bytes of an array that has these codes, and the shape and arrangement of `like`."""
    rows = (codes.reshape(like.shape).mT if like.transposed else codes.reshape(like.stored_shape)).astype(jnp.uint32)
    if like.packed and like.dtype.bits < 8:
        rows = _regroup(rows, like.dtype.bits, 8, like.dtype.row_bytes(rows.shape[-1]))
    if tiling := like.tiling:
        shape = (*rows.shape[:-2], *tiling.padded(*rows.shape[-2:]))
        split, order = digits(shape, tiling)
        rows = pad_to(rows.repeat(tiling.repeat, -2), shape).reshape(split).transpose(order).reshape(shape)
    return rows.astype(jnp.uint8)


def load(array: Array) -> Any:
    """Returns one uint32 per element, in `array.shape`. Bits above an unpacked code are as they were stored."""
    rows, shape = array._peek("data").astype(jnp.uint32), array.stored_shape
    if tiling := array.tiling:
        split, order = digits(rows.shape, tiling)
        inverse = [order.index(axis) for axis in range(len(order))]
        rows = rows.reshape([split[axis] for axis in order]).transpose(inverse).reshape(rows.shape)
        rows = rows[..., : shape[-2] * tiling.repeat : tiling.repeat, : array.dtype.row_bytes(shape[-1], array.packed)]
    if array.packed and array.dtype.bits < 8:
        rows = _regroup(rows, 8, array.dtype.bits, shape[-1])
    return rows.mT if array.transposed else rows.reshape(array.shape)


def pad_to(x: Any, shape: tuple[int, ...]) -> Any:
    return jnp.pad(x, [(0, new - old) for old, new in zip(x.shape, shape, strict=True)])


def _regroup(rows: Any, bits: int, new_bits: int, length: int) -> Any:
    """Reads each row as a little-endian bit stream, and cuts that into `length` items of another width."""
    word, leading = math.lcm(bits, new_bits), rows.shape[:-1]
    n_words = -(-rows.shape[-1] * bits // word)
    items = pad_to(rows, (*leading, n_words * word // bits)).reshape(*leading, n_words, word // bits)
    words = (items << jnp.arange(0, word, bits, jnp.uint32)).sum(-1, jnp.uint32, keepdims=True)
    items = words >> jnp.arange(0, word, new_bits, jnp.uint32) & ((1 << new_bits) - 1)
    return items.reshape(*leading, n_words * word // new_bits)[..., :length]
