"""GGUF: a magic, a version, two counts, typed fields, the tensors' descriptions, and then their aligned bytes.

The `gguf` package's reader trusts its input and takes seconds over a vocabulary, so headers are parsed here.
"""

import math
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from narrowfloat.checkpoints.containers import interface
from narrowfloat.checkpoints.containers.interface import MAX_DIMENSIONS, Tensor, TensorSpec
from narrowfloat.checkpoints.containers.mapping import map_file
from narrowfloat.checkpoints.containers.offset_writer import OffsetWriter
from narrowfloat.checkpoints.storage import jsonfile
from narrowfloat.checkpoints.storage.jsonfile import RESTORE
from narrowfloat.errors import CheckpointError

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 100_000_000  # a vocabulary of 250,000 tokens takes about 15 MB
MAX_TENSORS = 1_000_000
MAX_FIELDS = 100_000
MAX_STRINGS = 4_000_000  # in all the arrays together
SPLIT = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")

DTYPES = frozenset({"F64", "F32", "F16", "BF16", "I64", "I32", "I16", "I8"})  # ggml and safetensors name these alike
_LENGTH = struct.Struct("<Q")


class GgmlType(NamedTuple):
    """A ggml tensor type, which stores each block of `size` values in `nbytes` bytes."""

    number: int
    name: str
    size: int
    nbytes: int


_F8_E4M3 = GgmlType(43, "F8_E4M3", 1, 1)  # newer than the gguf package 0.19


@cache
def tables() -> Any:
    """Returns the `gguf` package, for its constants. It is imported on first use, so other formats start no slower."""
    import gguf

    return gguf


@cache
def ggml_type(key: int | str) -> GgmlType:
    """Returns a type by its number or name. Raises `ValueError` for an unknown number."""
    if key in _F8_E4M3[:2]:
        return _F8_E4M3
    types = tables().GGMLQuantizationType
    kind = types[key] if isinstance(key, str) else types(key)
    return GgmlType(kind.value, kind.name, *tables().GGML_QUANT_SIZES[kind])


@cache
def _scalar_types() -> dict[int, np.dtype[Any]]:
    return {int(kind): np.dtype(scalar) for kind, scalar in tables().GGUFReader.gguf_scalar_to_np.items()}


def _scalar_type_number(dtype: np.dtype[Any]) -> int:
    return next(number for number, each in _scalar_types().items() if each == dtype)


@dataclass(frozen=True, slots=True, kw_only=True)
class BlockSpec(TensorSpec):
    """The spec of a tensor of a quantized ggml type. `shape` counts bytes, and `values_shape` counts values."""

    type: GgmlType

    @classmethod
    def of(cls, kind: GgmlType, shape: tuple[int, ...]) -> Self:
        return cls("U8", (*shape[:-1], shape[-1] // kind.size * kind.nbytes), opaque=True, type=kind)

    @property
    def values_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-1], self.shape[-1] // self.type.nbytes * self.type.size)


@dataclass(frozen=True)
class LazyArray:
    """An array in a header, which is decoded only on request. `data` begins with the type of its items."""

    length: int
    data: bytes = field(repr=False)

    @property
    def holds_strings(self) -> bool:
        return self.data.startswith(struct.pack("<I", tables().GGUFValueType.STRING))

    def tolist(self, errors: str = "strict") -> list[Any]:
        """Decodes the items. `errors` handles strings that are not UTF-8, as in `bytes.decode`."""
        (kind, _), end = struct.unpack_from("<IQ", self.data), struct.calcsize("<IQ")
        if kind != tables().GGUFValueType.STRING:
            return list(np.frombuffer(self.data, _scalar_types()[kind], self.length, end).tolist())
        strings = []
        for _ in range(self.length):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(self.data, end)[0]
            strings.append(self.data[start:end].decode(errors=errors))
        return strings


Value = str | np.generic | NDArray[Any] | Sequence[str] | LazyArray
"""The value of a field. Numbers are NumPy scalars, because llama.cpp requires each field's exact type."""


@dataclass(frozen=True)
class File(interface.File):
    """An opened GGUF file. `metadata` repeats, as text, the `fields` that are not arrays."""

    fields: dict[str, Value] = field(default_factory=dict)


class _Truncated(CheckpointError):
    pass


class _Header:
    """Parses a header. Each count is checked against the remaining bytes before it is used."""

    def __init__(self, path: Path, data: memoryview) -> None:
        self.path, self._data, self.end, self._n_strings = path, data[:MAX_HEADER_BYTES], 0, 0
        if data[:4] != MAGIC:
            raise jsonfile.wrong_format(path, bytes(data[:64]), "is not a GGUF file")
        _, version, n_tensors, n_fields = self._unpack("<4sIQQ")
        if version in (1 << 24, 2 << 24, 3 << 24):
            raise self._error("is big-endian", "convert it with gguf-convert-endian")
        if version not in (2, 3):
            raise self._error(f"is in version {version} of GGUF, and only 2 and 3 are understood", "convert it again")
        self._limit(n_tensors, MAX_TENSORS, "tensors")
        self._limit(n_fields, MAX_FIELDS, "fields")
        self.fields: dict[str, Value] = {}
        self.tensors: dict[str, tuple[int, TensorSpec]] = {}
        for _ in range(n_fields):
            key = self._name(self.fields, "fields")
            self.fields[key] = self._value(key)
        for _ in range(n_tensors):
            name = self._name(self.tensors, "tensors")
            self.tensors[name] = self._tensor(name)

    def _error(self, problem: str, remedy: str = "") -> CheckpointError:
        return CheckpointError(f"{self.path} {problem}", remedy)

    def _limit(self, count: int, limit: int, what: str) -> None:
        if count > limit:
            raise self._error(f"claims {count:,} {what}, and the limit is {limit:,}", RESTORE)

    def _skip(self, n_bytes: int) -> int:
        start, self.end = self.end, self.end + n_bytes
        if self.end > len(self._data):
            self._limit(self.end, MAX_HEADER_BYTES, "bytes of header")
            raise _Truncated(f"{self.path} is truncated: it ends inside its header", RESTORE)
        return start

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from(layout, self._data, self._skip(struct.calcsize(layout)))

    def _string(self) -> bytes:
        start = self._skip(self._unpack("<Q")[0])
        return bytes(self._data[start : self.end])

    def _name(self, taken: Mapping[str, object], what: str) -> str:
        try:
            name = self._string().decode()
        except UnicodeDecodeError:
            raise self._error(f"has {what} with names that are not UTF-8", RESTORE) from None
        if name in taken:
            raise self._error(f"has two {what} named {name!r}")
        return name

    def _value(self, key: str) -> Value:
        (kind,) = self._unpack("<I")
        if kind == tables().GGUFValueType.STRING:
            return self._string().decode(errors="replace")  # such as a description, cut in mid-character
        if (dtype := _scalar_types().get(kind)) is not None:
            number: np.generic = np.frombuffer(self._data, dtype, 1, self._skip(dtype.itemsize))[0]
            return number
        if kind != tables().GGUFValueType.ARRAY:
            raise self._error(f"has the field {key!r} of the unknown type {kind}")
        start, (kind, length) = self.end, self._unpack("<IQ")
        if kind == tables().GGUFValueType.STRING:
            self._skip_strings(length)
        elif kind in _scalar_types():
            self._skip(length * _scalar_types()[kind].itemsize)
        else:
            raise self._error(f"has the array {key!r} with items of type {kind}, not numbers or strings")
        return LazyArray(length, bytes(self._data[start : self.end]))

    def _skip_strings(self, count: int) -> None:
        self._n_strings += count
        self._limit(self._n_strings, MAX_STRINGS, "strings")
        data, end, length = self._data, self.end, _LENGTH.unpack_from
        try:
            for _ in range(count):
                end += 8 + length(data, end)[0]
        except (struct.error, OverflowError):
            end += 8
        self._skip(end - self.end)

    def _tensor(self, name: str) -> tuple[int, TensorSpec]:
        (ndim,) = self._unpack("<I")
        self._limit(ndim, MAX_DIMENSIONS, f"dimensions for {name!r}")
        *lengths, number, offset = self._unpack(f"<{ndim}QIQ")
        shape = tuple(reversed(lengths))
        if math.prod(filter(None, shape)) >= 2**56:
            raise self._error(f"has the tensor {name!r} of shape {shape}, which is too large")
        try:
            kind = ggml_type(number)
        except ValueError:
            raise self._error(
                f"has the tensor {name!r} of the unknown ggml type {number}",
                "start from the original model, or upgrade the gguf package if you only want the tensors listed",
            ) from None
        if kind.name in DTYPES:
            return offset, TensorSpec(kind.name, shape)
        if not shape or shape[-1] % kind.size:
            raise self._error(f"has the {kind.name} tensor {name!r} of shape {shape}, not in blocks of {kind.size}")
        return offset, BlockSpec.of(kind, shape)


def read(path: Path) -> File:
    """Memory-maps a file, and checks that its tensors lie inside it without gaps or overlaps."""
    mapped = map_file(path)
    header = _Header(path, mapped.data)
    alignment = header.fields.get("general.alignment", np.uint32(tables().GGUF_DEFAULT_ALIGNMENT))
    if not (isinstance(alignment, np.uint32) and alignment.bit_count() == 1):
        raise CheckpointError(f"{path} has the alignment {alignment}, which is not a uint32 power of two")
    data_start, tensors, position = _aligned(header.end, int(alignment)), {}, 0
    for name, (offset, spec) in sorted(header.tensors.items(), key=lambda item: (item[1][0], item[1][1].nbytes)):
        if offset != position:  # ggml's own rule
            problem = "overlaps the one before it" if offset < position else "leaves a gap before it"
            raise CheckpointError(f"{path}: tensor {name!r} {problem}: it starts at byte {offset:,}, not {position:,}")
        if (end := data_start + offset + spec.nbytes) > len(mapped):
            raise CheckpointError(
                f"{path} is truncated: it has {len(mapped):,} bytes, and {name!r} ends at {end:,}", RESTORE
            )
        tensors[name] = Tensor(spec, mapped, data_start + offset)
        position = _aligned(offset + spec.nbytes, int(alignment))
    if len(mapped) > data_start + position:
        raise CheckpointError(f"{path} has data after its last tensor", RESTORE)
    metadata = {key: str(value) for key, value in header.fields.items() if not isinstance(value, LazyArray)}
    return File(tensors, metadata, fields=header.fields)


def read_start(path: Path, stream: IO[bytes]) -> bytes:
    """Reads `stream` until it has the whole header, whose length is not stored."""
    start = b""
    while more := stream.read(max(len(start), 1 << 20)):
        start += more
        try:
            _Header(path, memoryview(start))
        except _Truncated:
            continue
        break
    return start


def split_names(name: str) -> list[str]:
    """Returns the names of all files in the split that `name` belongs to, or just `name` if it is not split."""
    if not (match := SPLIT.search(name)):
        return [name]
    return [f"{name[: match.start()]}-{number + 1:05}-of-{match[2]}.gguf" for number in range(int(match[2]))] or [name]


def split_fields(index: int, count: int, n_tensors: int) -> dict[str, Value]:
    """Returns the fields that identify one file of a split."""
    if count >= 1 << 16:
        raise CheckpointError(f"GGUF cannot be split into {count:,} files", "raise the shard size")
    return {"split.no": np.uint16(index), "split.count": np.uint16(count), "split.tensors.count": np.int32(n_tensors)}


def read_split(path: Path) -> dict[Path, File]:
    """Opens `path` and, if it is part of a split, all the other parts."""
    first = read(path)
    if first.metadata.get("split.count", "1") in ("0", "1"):
        return {path: first}
    files, names = {}, set[str]()
    for part in map(path.with_name, split_names(path.name)):
        if not part.is_file():
            raise CheckpointError(
                f"{part} is missing, though {path.name} is a part of the same model", "put all the parts in one folder"
            )
        files[part] = first if part == path else read(part)
        if twice := names.intersection(files[part].tensors):
            raise CheckpointError(f"tensor {min(twice)!r} is in {part} and also in another shard")
        names.update(files[part].tensors)
    for index, (part, file) in enumerate(files.items()):
        for key, value in split_fields(index, len(files), len(names)).items():
            if (found := file.metadata.get(key)) != str(value):
                raise CheckpointError(
                    f"{part} has {key} = {found}, but the files make it {value}",
                    "a split model needs all its own parts, named like model-00001-of-00002.gguf",
                )
    return files


class Writer(OffsetWriter):
    def __init__(self, path: Path, specs: Mapping[str, TensorSpec], metadata: Mapping[str, Value]) -> None:
        header = [struct.pack("<4sIQQ", MAGIC, 3, len(specs), len(metadata))]
        header += [_text(key) + encode(value) for key, value in metadata.items()]
        spans, position, alignment = {}, 0, tables().GGUF_DEFAULT_ALIGNMENT
        for name, spec in specs.items():
            if isinstance(spec, BlockSpec):
                shape, number = spec.values_shape, spec.type.number
            else:
                shape, number = spec.shape, ggml_type(spec.dtype).number
            header.append(_text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], number, position))
            spans[name] = position, position + spec.nbytes
            position = _aligned(position + spec.nbytes, alignment)
        text = b"".join(header)
        if len(text) > MAX_HEADER_BYTES or len(specs) > MAX_TENSORS:
            raise CheckpointError(f"the header would take {len(text):,} bytes, over the limit", "write several files")
        super().__init__(path, text.ljust(_aligned(len(text), alignment), b"\0"), spans, position)


def _aligned(position: int, alignment: int) -> int:
    return position + -position % alignment


def _text(text: str) -> bytes:
    try:
        data = text.encode()
    except UnicodeEncodeError:
        raise CheckpointError(f"GGUF holds only UTF-8, and {text[:100]!r} has a lone surrogate", "rename it") from None
    return _LENGTH.pack(len(data)) + data


def encode(value: Value) -> bytes:
    """Returns a field's type and value as a header stores them."""
    kinds = tables().GGUFValueType
    if isinstance(value, str):
        return struct.pack("<I", kinds.STRING) + _text(value)
    if isinstance(value, np.generic):
        return struct.pack("<I", _scalar_type_number(value.dtype)) + value.tobytes()
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", kinds.ARRAY, _scalar_type_number(value.dtype), len(value)) + value.tobytes()
    if isinstance(value, LazyArray):
        return struct.pack("<I", kinds.ARRAY) + value.data
    return struct.pack("<IIQ", kinds.ARRAY, kinds.STRING, len(value)) + b"".join(map(_text, value))
