"""safetensors: the header's length as a little-endian uint64, the JSON header, then the tensors without gaps."""

import json
import math
import mmap
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowfloat.checkpoints import jsonfile
from narrowfloat.errors import CheckpointError
from narrowfloat.formats.spellings import SAFETENSORS_NAMES

FLOATS = {name: dtype for dtype, name in SAFETENSORS_NAMES.items()}
_BITS = {
    **{name: dtype.bits for name, dtype in FLOATS.items()},
    **{f"{kind}{bits}": bits for kind in "IU" for bits in (8, 16, 32, 64)},
    "BOOL": 8,
    "C64": 64,
}
_MAX_DIMENSIONS = 64  # NumPy's limit
_LENGTH_BYTES = 8
_METADATA = "__metadata__"


@dataclass(frozen=True, slots=True)
class Spec:
    """What a header says of a tensor. `dtype` is safetensors' name, and `shape` counts elements, packed or not."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * _BITS[self.dtype] // 8


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """A tensor in a mapped file. Nothing is read until its bytes are used."""

    spec: Spec
    _file: NDArray[np.uint8] = field(repr=False)
    _start: int

    @property
    def data(self) -> NDArray[np.uint8]:
        """The stored bytes, read-only."""
        return self._file[self._start : self._start + self.spec.nbytes]

    def to_numpy(self) -> NDArray[Any]:
        """The values of a float of 8 bits or more. They are copied only if the file has them misaligned."""
        values = self.data.view(FLOATS[self.spec.dtype].numpy).reshape(self.spec.shape)
        return values if values.flags.aligned else values.copy()


@dataclass(frozen=True)
class File:
    tensors: dict[str, Tensor]  # in stored order
    metadata: dict[str, str]


def read(path: Path) -> File:
    """Maps a file, having checked that its header describes every byte of it exactly once."""
    with path.open("rb") as file:
        start, file_bytes = file.read(64), path.stat().st_size
        data_start = _LENGTH_BYTES + _header_length(path, start, file_bytes)
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    header = jsonfile.parse_object(mapped[_LENGTH_BYTES:data_start].tobytes(), f"the header of {path}")

    metadata = header.pop(_METADATA, None) or {}
    if not (isinstance(metadata, dict) and all(isinstance(value, str) for value in metadata.values())):
        raise CheckpointError(f"{path}: {_METADATA} should map strings to strings")

    entries = [(*_parse_entry(path, name, entry), name) for name, entry in header.items()]
    tensors, position = {}, 0
    for (begin, end), spec, name in sorted(entries, key=lambda entry: entry[0]):
        if begin != position:
            fault = "overlaps the one before it" if begin < position else "leaves a gap before it"
            raise CheckpointError(f"{path}: tensor {name!r} {fault}: it starts at byte {begin:,}, not {position:,}")
        tensors[name], position = Tensor(spec, mapped, data_start + begin), end
    if (expected := data_start + position) != file_bytes:
        fault = "is truncated" if file_bytes < expected else "has data after its last tensor"
        raise CheckpointError(f"{path} {fault}: it has {file_bytes:,} bytes, not {expected:,}; download it again")
    return File(tensors, metadata)


def _header_length(path: Path, start: bytes, file_bytes: int) -> int:
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if length > jsonfile.MAX_BYTES or not start[_LENGTH_BYTES:].lstrip().startswith(b"{"):
        raise CheckpointError(f"{path} {jsonfile.impostor(start) or 'is not a safetensors file'}")
    if _LENGTH_BYTES + length > file_bytes:
        raise CheckpointError(f"{path} is truncated: it ends inside its header; download it again")
    return length


def _parse_entry(path: Path, name: str, entry: object) -> tuple[tuple[int, int], Spec]:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]}:
            if dtype not in _BITS:
                fault = f"has the unknown dtype {dtype!r}"
            elif len(shape) > _MAX_DIMENSIONS:
                fault = f"has {len(shape)} dimensions, and the limit is {_MAX_DIMENSIONS}"
            elif not all(type(number) is int and 0 <= number < 2**63 for number in (*shape, begin, end)):
                fault = "has a shape or offsets that are not whole numbers from 0 to 2**63"
            elif math.prod(shape) * _BITS[dtype] != 8 * (end - begin):
                fault = f"is {dtype} of shape {shape}, which does not fill its {end - begin:,} bytes exactly"
            else:
                return (begin, end), Spec(dtype, tuple(shape))
        case _:
            fault = "should have a dtype, a shape and two data_offsets"
    raise CheckpointError(f"{path}: tensor {name!r} {fault}")


class Writer:
    """Writes a new file whose tensors are declared first and then given one at a time, in any order.

    Use it as a context manager; leaving it normally checks that no tensor was left out.
    """

    def __init__(self, path: Path, specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> None:
        header: dict[str, Any] = {_METADATA: dict(metadata)} if metadata else {}
        self._pending: dict[str, tuple[int, int]] = {}
        position = 0
        # With the widest elements first and the header padded, every tensor is aligned although gaps are forbidden.
        for name, spec in sorted(specs.items(), key=lambda item: -_BITS[item[1].dtype]):
            self._pending[name] = offsets = (position, position + spec.nbytes)
            header[name] = {"dtype": spec.dtype, "shape": list(spec.shape), "data_offsets": list(offsets)}
            _parse_entry(path, name, header[name])
            position += spec.nbytes
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
        self._path = path

    def __enter__(self) -> "Writer":
        self._file = self._path.open("xb")
        return self

    def write(self, name: str, data: NDArray[Any]) -> None:
        """Stores the bytes of `data`, in row-major order, as the tensor `name`."""
        if name not in self._pending:
            raise CheckpointError(f"{self._path}: tensor {name!r} was not declared, or is already written")
        begin, end = self._pending.pop(name)
        if data.nbytes != end - begin:
            raise CheckpointError(f"{self._path}: tensor {name!r} has {data.nbytes:,} bytes, not {end - begin:,}")
        self._file.seek(len(self._header) + begin)
        self._file.write(data.ravel().view(np.uint8).data)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._file:
            if error_type is None:
                if self._pending:
                    raise CheckpointError(f"{self._path}: tensor {next(iter(self._pending))!r} was never written")
                self._file.seek(0)
                self._file.write(self._header)  # last, so that an unfinished file is not a valid one
