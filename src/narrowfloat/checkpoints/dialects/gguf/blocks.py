"""Packs and unpacks ggml's blocks. Q8_0 has a float16 scale and 32 signed bytes.

An FP4 block has the scales' bytes, then for each scale n bytes of which byte j is `x[j] | x[j + n] << 4`.

Ours hold `x[2j] | x[2j + 1] << 4`. Bytes i of the two halves of our run therefore make up bytes 2i and 2i + 1 of
theirs, once two nibbles have changed places. The work is done in slabs that stay in the cache.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowfloat.errors import CheckpointError

Bytes = NDArray[np.uint8]
Rows = NDArray[np.intp]

_SLAB = 1 << 18  # bytes
_HALF: dict[str, Any] = {"MXFP4": np.uint64, "NVFP4": np.uint32}  # half of the codes under one scale
_RECORD: dict[str, np.dtype[Any]] = {
    "MXFP4": np.dtype([("scales", "u1"), ("codes", "V16")]),
    "NVFP4": np.dtype([("scales", "u4"), ("codes", "V32")]),
}
_Q8_0 = np.dtype([("scale", "f2"), ("codes", "i1", 32)])
_BELOW_HALF = np.nextafter(np.float32(0.5), np.float32(0))


def join(type_name: str, elements: Bytes, scales: Bytes, order: Rows | None) -> Iterator[Bytes]:
    """Yields ggml blocks for 2-D packed elements and scales. Output row i is input row `order[i]`."""
    record = _RECORD[type_name]
    for slab in _slabs(elements if order is None else elements[: len(order)]):
        rows = slab if order is None else order[slab]
        halves = elements[rows].ravel().view(_HALF[type_name])
        even, odd = _exchange(halves[0::2].copy().view(np.uint8), halves[1::2].copy().view(np.uint8))
        pairs = odd.astype(np.uint16)
        pairs <<= 8
        pairs |= even
        blocks = np.empty(pairs.nbytes // record["codes"].itemsize, record)
        blocks["codes"] = pairs.view(record["codes"])
        blocks["scales"] = scales[rows].ravel().view(record["scales"])
        yield blocks.view(np.uint8)


def separate(type_name: str, data: Bytes) -> tuple[Bytes, Bytes]:
    """Returns the packed elements and scales of a matrix of ggml blocks."""
    record, n_blocks = _RECORD[type_name], data.shape[1] // _RECORD[type_name].itemsize
    elements = np.empty((len(data), n_blocks * record["codes"].itemsize), np.uint8)
    scales = np.empty((len(data), n_blocks * record["scales"].itemsize), np.uint8)
    for slab in _slabs(data):
        blocks = data[slab].ravel().view(record)
        scales[slab].ravel().view(record["scales"])[:] = blocks["scales"]
        pairs = blocks["codes"].copy().view(np.uint16)
        first, second = _exchange(pairs.astype(np.uint8), (pairs >> 8).astype(np.uint8))
        halves = elements[slab].ravel().view(_HALF[type_name])
        halves[0::2], halves[1::2] = first.view(halves.dtype), second.view(halves.dtype)
    return elements, scales


def to_q8_0(name: str, matrix: NDArray[Any]) -> Iterator[Bytes]:
    """Yields the Q8_0 blocks that ggml's own quantizer makes of a matrix."""
    for slab in _slabs(matrix):
        values = matrix[slab].astype(np.float32).reshape(-1, 32)
        blocks = np.empty(len(values), _Q8_0)
        with np.errstate(all="ignore"):
            largest = np.abs(values).ravel()
            for _ in range(5):  # NumPy's own reduction is slow over so short an axis
                largest = np.maximum(largest[::2], largest[1::2])
            blocks["scale"] = scales = largest / np.float32(127)
            if not np.isfinite(blocks["scale"]).all():
                raise CheckpointError(f"{name!r} has values that are not finite, or too large for Q8_0", "repair it")
            values *= np.nan_to_num(1 / scales, posinf=0)[:, None]
        values += np.copysign(_BELOW_HALF, values)  # so that truncating rounds ties away from zero
        blocks["codes"] = values
        yield blocks.view(np.uint8)


def from_q8_0(data: Bytes) -> Iterator[NDArray[np.float32]]:
    """Yields the exact values of a matrix of Q8_0 blocks, a few rows at a time."""
    for slab in _slabs(data):
        blocks = data[slab].view(_Q8_0)
        yield (blocks["codes"] * blocks["scale"].astype(np.float32)[..., None]).reshape(len(blocks), -1)


def _slabs(matrix: NDArray[Any]) -> Iterator[slice]:
    if matrix.size:
        step = max(1, _SLAB // matrix.shape[1])
        yield from (slice(start, start + step) for start in range(0, len(matrix), step))


def _exchange(first: Bytes, second: Bytes) -> tuple[Bytes, Bytes]:
    """Swaps, in place, the high nibbles of `first` with the low ones of `second`."""
    a, b = first.view(np.uint64), second.view(np.uint64)
    difference = a >> 4
    difference ^= b
    difference &= 0x0F0F0F0F0F0F0F0F
    b ^= difference
    difference <<= 4
    a ^= difference
    return first, second
