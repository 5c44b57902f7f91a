"""Writes a file that has a header followed by tensors at known offsets."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from narrowfloat.checkpoints.containers.interface import Data
from narrowfloat.errors import CheckpointError

_FLUSH_BYTES = 32 << 20


class OffsetWriter:
    """Implements `Writer`. A subclass builds the header and lays out the tensors.

    Args:
        spans: Each tensor's begin and end offsets, counted from the end of the header.
        n_bytes: The size of everything after the header, including padding.
    """

    def __init__(self, path: Path, header: bytes, spans: Mapping[str, tuple[int, int]], n_bytes: int) -> None:
        self._path, self._header, self._pending, self._n_bytes = path, header, dict(spans), n_bytes

    def __enter__(self) -> Self:
        self._file, self._n_unflushed = self._path.open("xb"), 0
        return self

    def divide(self, name: str, pieces: Sequence[str]) -> None:
        """Splits the declared tensor `name` into equal slices, which are then written under the names `pieces`."""
        begin, end = self._pending.pop(name)
        size = (end - begin) // len(pieces)
        self._pending |= {piece: (begin + i * size, begin + (i + 1) * size) for i, piece in enumerate(pieces)}

    def write(self, name: str, data: Data) -> None:
        if name not in self._pending:
            raise CheckpointError(f"{self._path}: tensor {name!r} was not declared, or is already written")
        begin, end = self._pending.pop(name)
        self._file.seek(len(self._header) + begin)
        chunks = [data] if isinstance(data, np.ndarray | np.generic) else data
        n_bytes = sum(self._file.write(chunk.ravel().view(np.uint8).data) for chunk in chunks)
        if n_bytes != end - begin:
            raise CheckpointError(f"{self._path}: tensor {name!r} has {n_bytes:,} bytes, not {end - begin:,}")
        self._n_unflushed += n_bytes
        if self._n_unflushed > _FLUSH_BYTES and sys.platform == "linux":
            # Starts writeback early, and keeps the output from evicting the source from the page cache.
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._n_unflushed = 0

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._file:
            if error_type is None:
                if self._pending:
                    raise CheckpointError(f"{self._path}: tensor {next(iter(self._pending))!r} was never written")
                self._file.truncate(len(self._header) + self._n_bytes)
                self._file.seek(0)
                self._file.write(self._header)  # last, so that an unfinished file is not a valid one
