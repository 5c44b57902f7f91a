"""Reads a FlatBuffer that may be damaged. The `flatbuffers` runtime checks no bounds, so they are checked here."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from narrowfloat.checkpoints.storage.jsonfile import RESTORE
from narrowfloat.errors import CheckpointError, require

MAX_TABLES = 1_000_000  # as in FlatBuffers' C++ verifier
MAX_BYTES = 100_000_000  # of tables, vectors and strings read
MAX_REUSE = 4  # Offsets may share a target, so a small file could otherwise describe an enormous tree.


def runtime(path: Path) -> Any:
    """Returns the optional `flatbuffers` package."""
    return require("flatbuffers", f"the ExecuTorch file {path}")


class FlatBuffer:
    """The bytes of a FlatBuffer, with a budget that limits how much of it is read."""

    def __init__(self, path: Path, data: memoryview) -> None:
        self.path, self.data, self.runtime = path, data, runtime(path)
        self._n_tables = self._n_bytes = 0

    def root(self) -> "Table":
        return Table(self, self.follow(0))

    def check(self, start: int, n_bytes: int) -> None:
        if not 0 <= start <= len(self.data) - n_bytes:
            raise self.damaged(f"refers to {n_bytes:,} bytes at {start:,}, outside its {len(self.data):,}")

    def unpack(self, code: str, start: int, count: int = 1) -> tuple[int, ...]:
        """Reads `count` integers of the `struct` type `code`."""
        self.check(start, count * struct.calcsize(code))
        return struct.unpack_from(f"<{count}{code}", self.data, start)

    def follow(self, position: int) -> int:
        """Returns the position to which the offset at `position` points."""
        return position + self.unpack("I", position)[0]

    def spend(self, n_bytes: int, n_tables: int = 0) -> None:
        """Charges a read to the budget, and raises an error if that is exceeded."""
        self._n_bytes += n_bytes
        self._n_tables += n_tables
        if self._n_tables > MAX_TABLES or self._n_bytes > MAX_BYTES:
            limits = f"{MAX_TABLES:,} tables and {MAX_BYTES:,} bytes"
            raise CheckpointError(f"{self.path} has a header that is over the limits of {limits}")
        if self._n_bytes > MAX_REUSE * len(self.data):
            raise self.damaged(f"reuses its own parts to describe over {MAX_REUSE} times what it holds")

    def damaged(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.path} is damaged or truncated: its header {problem}", RESTORE)


class Table:
    """A table whose fields are read by their index in the schema. An absent field is zero or empty."""

    def __init__(self, buffer: FlatBuffer, position: int) -> None:
        vtable = position - buffer.unpack("i", position)[0]
        vtable_bytes, self._n_bytes = buffer.unpack("H", vtable, 2)
        if vtable_bytes < 4 or vtable_bytes % 2 or self._n_bytes < 4:
            raise buffer.damaged(f"has no table at {position:,}, where one should be")
        buffer.check(vtable, vtable_bytes)
        buffer.check(position, self._n_bytes)
        buffer.spend(self._n_bytes)
        self._buffer, self._table = buffer, buffer.runtime.table.Table(buffer.data, position)

    def integer(self, field: int, code: str) -> int:
        """Reads an integer of the `struct` type `code`."""
        position = self._find(field, struct.calcsize(code))
        return 0 if position is None else self._buffer.unpack(code, position)[0]

    def integers(self, field: int, code: str, limit: int = MAX_TABLES) -> tuple[int, ...]:
        start, count = self.vector(field, struct.calcsize(code))
        if count > limit:
            raise self._buffer.damaged(f"has a list of {count:,} numbers where the limit is {limit:,}")
        self._buffer.spend(count * struct.calcsize(code))
        return self._buffer.unpack(code, start, count)

    def string(self, field: int) -> str:
        start, count = self.vector(field)
        self._buffer.spend(count)
        try:
            return str(self._buffer.data[start : start + count], "utf-8")
        except UnicodeDecodeError:
            raise self._buffer.damaged("has a name that is not UTF-8") from None

    def table(self, field: int) -> "Table | None":
        if (position := self._find(field, 4)) is None:
            return None
        self._buffer.spend(0, n_tables=1)
        return Table(self._buffer, self._buffer.follow(position))

    def tables(self, field: int) -> Iterator["Table"]:
        start, count = self.vector(field, 4)
        self._buffer.spend(4 * count, n_tables=count)
        return (Table(self._buffer, self._buffer.follow(start + 4 * index)) for index in range(count))

    def vector(self, field: int, item_bytes: int = 1) -> tuple[int, int]:
        """Returns the position of a vector's first item and the number of items, without reading them."""
        if (position := self._find(field, 4)) is None:
            return 0, 0
        start = self._buffer.follow(position) + 4
        (count,) = self._buffer.unpack("I", start - 4)
        self._buffer.check(start, count * item_bytes)
        return start, count

    def _find(self, field: int, n_bytes: int) -> int | None:
        if not (offset := self._table.Offset(4 + 2 * field)):
            return None
        if not 4 <= offset <= self._n_bytes - n_bytes:
            raise self._buffer.damaged(f"has a field outside its table at {self._table.Pos:,}")
        return int(self._table.Pos + offset)
