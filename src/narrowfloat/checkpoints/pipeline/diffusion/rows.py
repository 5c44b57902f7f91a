"""Makes a tensor out of rows of others, with their codes and scales unchanged."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from narrowfloat.arrays.array import Array
from narrowfloat.arrays.quantized import Quantized, assemble
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.pipeline import recoding
from narrowfloat.errors import CheckpointError, option


class Rows(NamedTuple):
    entry: Entry
    start: int
    stop: int


def joined(name: str, pieces: Sequence[Rows]) -> Entry:
    """Returns the entry `name` that has these rows, one piece after another. Raises if that would change a value."""
    first = pieces[0].entry
    if len(pieces) == 1 and pieces[0][1:] == (0, first.shape[0]):
        return first
    if obstacle := _obstacle(pieces):
        raise CheckpointError(
            f"{name!r} cannot be made from the stored weights exactly, because {obstacle}",
            f"quantize the original model with the {option('dialect', 'NAME')} that you need",
        )
    return replace(
        first,
        shape=(sum(each.stop - each.start for each in pieces), *first.shape[1:]),
        parts=tuple(dict.fromkeys(part for each in pieces for part in each.entry.parts)),
        nbytes=sum(entry.nbytes * (stop - start) // entry.shape[0] for entry, start, stop in pieces),
        read=partial(_read, tuple(pieces)),
        chunks=None,
    )


def _obstacle(pieces: Sequence[Rows]) -> str | None:
    entries = [each.entry for each in pieces]
    if len({(each.dtype, each.scheme, each.activations, each.shape[1:]) for each in entries}) > 1:
        return "its parts are in different formats"
    if not (scheme := entries[0].scheme):
        return None
    height = scheme.block[0] or 1
    if any(each.axis != -1 or each.transform for each in entries) or any(
        start % height or stop % height for _, start, stop in pieces
    ):
        return "a block of scales spans its parts"
    is_shared = scheme.tensor_scaled or scheme.block[0] is None
    if is_shared and len(set(map(id, entries))) > 1 and len(set(map(_shared_scales, entries))) > 1:
        return "its parts have different tensor scales"
    return None


def _shared_scales(entry: Entry) -> tuple[bytes, ...]:
    """Returns the scales that cover all the rows."""
    value = entry.read()
    shared = value.tensor_scale, value.scales if value.scheme.block[0] is None else None
    return tuple(each.tobytes() for each in shared if each is not None)


def _read(pieces: Sequence[Rows]) -> Any:
    values = [entry.read() for entry, _, _ in pieces]
    if not isinstance(values[0], Quantized):
        return _concatenate([value[start:stop] for value, (_, start, stop) in zip(values, pieces, strict=True)])
    values = [
        recoding.stored_plainly(value)[start:stop] for value, (_, start, stop) in zip(values, pieces, strict=True)
    ]
    scales = values[0].scales if values[0].scheme.block[0] is None else _concatenate([each.scales for each in values])
    return assemble(values[0], elements=_concatenate([each.elements for each in values]), scales=scales)


def _concatenate(parts: Sequence[Any]) -> Any:
    if not isinstance(parts[0], Array):
        return np.concatenate(parts)
    data = np.concatenate([part.pack().data for part in parts])
    return Array(data, parts[0].dtype, (len(data), *parts[0].shape[1:]))
