"""The layout that ExecuTorch's .pte and .ptd share: a FlatBuffer with a header inserted at byte 8, then segments."""

import math
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from narrowfloat.checkpoints.containers.flatbuffer import FlatBuffer, Table
from narrowfloat.checkpoints.containers.interface import BITS, MAX_DIMENSIONS, Tensor, TensorSpec
from narrowfloat.checkpoints.containers.mapping import map_file
from narrowfloat.checkpoints.storage import jsonfile
from narrowfloat.checkpoints.storage.jsonfile import RESTORE
from narrowfloat.errors import CheckpointError
from narrowfloat.formats.codes import FOREIGN_CODES

VERSION = 0  # of both schemas
IDENTIFIERS = {".pte": b"ET12", ".ptd": b"FT01"}
SCALAR_TYPES = {"U8": 0, "I8": 1, "I16": 2, "I32": 3, "I64": 4, "BOOL": 11, "U16": 27, "U32": 28, "U64": 29} | {
    codes.safetensors: codes.executorch
    for codes in FOREIGN_CODES.values()
    if codes.safetensors and codes.executorch is not None
}
# The runtime has complex64 but the schemas only reserve its number, so it is read and never written.
_DTYPES = {number: dtype for dtype, number in SCALAR_TYPES.items()} | {9: "C64"}
# Bytes per element of the types that have no name in safetensors: complex32, complex128, qint* and bits*.
_OPAQUE_BYTES = {8: 4, 10: 16, 12: 1, 13: 1, 14: 4, 16: 1, 17: 1, 18: 1, 19: 1, 20: 1, 21: 1, 22: 2}


class Span(NamedTuple):
    """A range of bytes in a file."""

    start: int
    n_bytes: int

    @property
    def end(self) -> int:
        return self.start + self.n_bytes


def blob(n_bytes: int) -> TensorSpec:
    return TensorSpec("U8", (n_bytes,), opaque=True)


class MappedFile:
    """A memory-mapped .pte or .ptd file, as `suffix` says, with validating readers for its parts."""

    def __init__(self, path: Path, suffix: str) -> None:
        self.path = path
        self.mapped: NDArray[np.uint8] = map_file(path)
        start, expected = self.mapped[:64].tobytes(), IDENTIFIERS[suffix]
        if (found := start[4:8]) != expected:
            if found in IDENTIFIERS.values():
                raise CheckpointError(f"{path} is ExecuTorch's other kind of file, not a {suffix}", "rename it")
            if found[:2] == expected[:2] and found[2:].isdigit():
                raise CheckpointError(
                    f"{path} has the format {found.decode()}, and narrowfloat reads {expected.decode()}"
                )
            raise jsonfile.wrong_format(path, start, f"is not an ExecuTorch {suffix} file")

    def error(self, problem: str, remedy: str = "") -> CheckpointError:
        return CheckpointError(f"{self.path}: {problem}", remedy)

    def check_size(self, n_bytes: int) -> None:
        if len(self.mapped) < n_bytes:
            sizes = f"it has {len(self.mapped):,} bytes, not {n_bytes:,}"
            raise CheckpointError(f"{self.path} is truncated: {sizes}", RESTORE)

    def header(self, magic: bytes, min_fields: int) -> list[int] | None:
        """Returns up to four uint64 fields of the header, or None if the header does not begin with `magic`."""
        if self.mapped[8:12].tobytes() != magic:
            return None
        self.check_size(16)
        length = int.from_bytes(self.mapped[12:16].tobytes(), "little")
        if (count := (length - 8) // 8) < min_fields:
            raise self.error(f"its {magic.decode()} header has {length} bytes, which is too few")
        self.check_size(8 + length)
        return [int(number) for number in self.mapped[16:][: 8 * min(count, 4)].view("<u8")]

    def root(self, n_bytes: int) -> Table:
        """Returns the root table of the FlatBuffer in the first `n_bytes`."""
        self.check_size(n_bytes)
        root = FlatBuffer(self.path, self.mapped[:n_bytes].data).root()
        if (version := root.integer(0, "I")) > VERSION:
            raise self.error(f"its schema has version {version}, and narrowfloat reads up to {VERSION}", "upgrade it")
        return root

    def segments(self, tables: Iterable[Table], header_bytes: int, area: Span) -> list[Span]:
        """Returns the span of each `DataSegment`, and checks that it lies within `area`."""
        self.check_size(area.end)
        if area.n_bytes and area.start < header_bytes:
            raise self.error(f"its data starts at byte {area.start:,}, inside its header")
        spans = [Span(area.start + table.integer(0, "Q"), table.integer(1, "Q")) for table in tables]
        for index, span in enumerate(spans):
            if (excess := span.end - area.end) > 0:
                raise self.error(f"segment {index} ends {excess:,} bytes past the end of the data")
        self.check_no_overlap(spans, "segment")
        return spans

    def check_no_overlap(self, spans: list[Span], kind: str) -> None:
        """Checks that any two spans are either identical or disjoint."""
        for first, second in pairwise(sorted({span for span in spans if span.n_bytes})):
            if second.start < first.end:
                raise self.error(f"{kind} {spans.index(second)} overlaps {kind} {spans.index(first)}")

    def named_data(self, entries: Iterable[Table], segments: list[Span], *, layouts: bool) -> dict[str, Tensor]:
        """Reads `NamedData` tables: a key, a segment and, if the schema has `layouts`, an optional `TensorLayout`."""
        tensors = {}
        for entry in entries:
            name = entry.string(0)
            if name in tensors:
                raise self.error(f"the name {name!r} is used twice")
            start, n_bytes = self.pick(segments, entry.integer(1, "I"), f"tensor {name!r}", "segment")
            layout = entry.table(2) if layouts else None
            spec, order = self.layout(name, layout, sizes_field=1) if layout else (blob(n_bytes), None)
            if spec.nbytes != n_bytes:
                raise self.error(f"tensor {name!r} takes {spec.nbytes:,} bytes, but its segment has {n_bytes:,}")
            tensors[name] = Tensor(spec, self.mapped, start, order)
        return tensors

    def pick(self, spans: list[Span], index: int, owner: str, kind: str) -> Span:
        if index >= len(spans):
            raise self.error(f"{owner} is in {kind} {index:,}, but there are only {len(spans):,}")
        return spans[index]

    def layout(self, name: str, table: Table, *, sizes_field: int) -> tuple[TensorSpec, tuple[int, ...] | None]:
        """Reads a spec and an axis order. The table starts with `scalar_type`, and `dim_order` follows `sizes`."""
        number = table.integer(0, "b")
        shape = table.integers(sizes_field, "i", MAX_DIMENSIONS)
        order = table.integers(sizes_field + 1, "B", MAX_DIMENSIONS)
        row_major = tuple(range(len(shape)))
        if number not in _DTYPES and number not in _OPAQUE_BYTES:
            raise self.error(f"tensor {name!r} has the unknown scalar type {number}")
        item_bytes = _OPAQUE_BYTES.get(number) or BITS[_DTYPES[number]] // 8
        if not is_valid_shape(shape, item_bytes):
            raise self.error(f"tensor {name!r} has the impossible shape {list(shape)}")
        if tuple(sorted(order)) != row_major:
            raise self.error(f"tensor {name!r} has {len(shape)} dimensions, but the dim_order {list(order)}")
        if number in _OPAQUE_BYTES:
            return blob(math.prod(shape) * item_bytes), None
        return TensorSpec(_DTYPES[number], shape), None if order == row_major else order


def is_valid_shape(shape: tuple[int, ...], item_bytes: int) -> bool:
    """Returns whether both ExecuTorch (int32 sizes) and NumPy can represent `shape`, even if it is empty."""
    return (
        len(shape) <= MAX_DIMENSIONS
        and all(0 <= size < 2**31 for size in shape)
        and math.prod(filter(None, shape)) * item_bytes < 2**63
    )


def in_stored_order(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return dict(sorted(tensors.items(), key=lambda item: item[1].start))
