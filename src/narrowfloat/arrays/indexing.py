"""Resolves integer and slice indices against a shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from narrowfloat.arrays import frameworks
from narrowfloat.backends.interface import Buffer
from narrowfloat.errors import InvalidIndexError


def basic_index(owner: str, index: Any, shape: tuple[int, ...]) -> list[int | range] | None:
    """Returns one integer or range per axis, or None unless `index` has only integers, slices and an ellipsis."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(
        item is ... or (isinstance(item, slice | int | np.integer) and not isinstance(item, bool)) for item in items
    ):
        return None
    at = next((i for i, item in enumerate(items) if item is ...), len(items))
    rest = items[at + 1 :]
    if at + len(rest) > len(shape) or any(item is ... for item in rest):
        raise InvalidIndexError(f"{owner}: {index!r} has too many indices for shape {shape}")
    items = [*items[:at], *[slice(None)] * (len(shape) - at - len(rest)), *rest]
    try:
        entries: list[int | range] = [range(length)[item] for length, item in zip(shape, items, strict=True)]
    except (IndexError, TypeError, ValueError) as error:
        raise InvalidIndexError(f"{owner}: cannot index shape {shape} with {index!r}: {error}") from error
    return [range(0) if entry == range(0) else entry for entry in entries]


def take_ranges(buffer: Buffer, entries: Sequence[int | range]) -> Buffer:
    """Indexes the leading axes of `buffer`. A negative step gathers, because torch's slices have none."""
    for axis, entry in reversed(list(enumerate(entries))):
        item: Any = entry
        if isinstance(entry, range):
            item = slice(entry.start, entry.stop, entry.step) if entry.step > 0 else list(entry)
        buffer = buffer[(*[slice(None)] * axis, item, ...)]
    return buffer


def select(buffer: Buffer, index: Any) -> Buffer:
    """Returns `buffer[index]` by NumPy's rules, but never a NumPy scalar. On a GPU, index arrays follow torch's."""
    items = index if isinstance(index, tuple) else (index,)
    entries = basic_index("Array", tuple(item for item in items if item is not None), tuple(buffer.shape))
    if entries is not None:
        return take_ranges(buffer, entries).reshape(np.broadcast_to(0, buffer.shape)[index].shape)
    if frameworks.on_gpu(buffer):
        return buffer[items]
    items = tuple(np.asarray(item) if hasattr(item, "shape") else item for item in items)
    return frameworks.move_like(np.asarray(frameworks.as_numpy(buffer)[items]), buffer)
