"""ExecuTorch's .ptd: named tensors and blobs, which a program looks up when it is loaded.

The FlatBuffer's tables, with their fields in order:

    FlatTensor    version, segments, named_data
    DataSegment   offset, size
    NamedData     key, segment_index, tensor_layout (absent for a blob)
    TensorLayout  scalar_type, sizes, dim_order

The format has no place for metadata, so ours is a blob of JSON.
"""

import json
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from narrowfloat.checkpoints.containers import executorch, flatbuffer
from narrowfloat.checkpoints.containers.executorch import MappedFile, Span
from narrowfloat.checkpoints.containers.interface import BITS, MAX_DIMENSIONS, File, Tensor, TensorSpec
from narrowfloat.checkpoints.containers.offset_writer import OffsetWriter
from narrowfloat.checkpoints.storage import jsonfile
from narrowfloat.errors import CheckpointError

DTYPES = frozenset(executorch.SCALAR_TYPES)
_METADATA = "__metadata__"
_MAGIC = b"FH01"
# Magic, length, the FlatBuffer's offset and size, the data's offset and size, and padding that the length leaves out.
_HEADER = struct.Struct("<4sI4Q8x")
_ALIGNMENT = 128  # ExecuTorch's default for segments


def read(path: Path) -> File:
    """Memory-maps a file, and checks that every tensor fills its segment exactly."""
    file = MappedFile(path, ".ptd")
    file.check_size(8 + _HEADER.size)
    if (header := file.header(_MAGIC, 4)) is None:
        raise file.error(f"it has no {_MAGIC.decode()} header")
    header_bytes = header[0] + header[1]
    root = file.root(header_bytes)
    segments = file.segments(root.tables(1), header_bytes, Span(*header[2:]))
    tensors = file.named_data(root.tables(2), segments, layouts=True)
    metadata = _parse_metadata(path, tensors.pop(_METADATA)) if _METADATA in tensors else {}
    return File(executorch.in_stored_order(tensors), metadata)


def _parse_metadata(path: Path, blob: Tensor) -> dict[str, str]:
    if blob.spec.nbytes > jsonfile.MAX_BYTES:
        raise CheckpointError(f"{path}: {_METADATA} is larger than {jsonfile.MAX_BYTES:,} bytes, the limit")
    metadata = jsonfile.parse_object(blob.data.tobytes(), f"{path}: {_METADATA}", may_repeat=False)
    if not all(isinstance(value, str) for value in metadata.values()):
        raise CheckpointError(f"{path}: {_METADATA} should map strings to strings")
    return metadata


class Writer(OffsetWriter):
    def __init__(self, path: Path, specs: Mapping[str, TensorSpec], metadata: Mapping[str, str]) -> None:
        for name, spec in specs.items():
            _check(path, name, spec)
        text = json.dumps(dict(metadata), separators=(",", ":")).encode() if metadata else b""
        entries = {_METADATA: executorch.blob(len(text)), **specs} if metadata else specs
        too_large = f"{path}: its header would be too large to be read", "split the tensors among several files"
        if 3 * len(entries) > flatbuffer.MAX_TABLES or len(text) > jsonfile.MAX_BYTES:
            raise CheckpointError(*too_large)

        offsets, end = {}, 0
        for name, spec in entries.items():
            offsets[name] = _aligned(end)
            end = offsets[name] + spec.nbytes
        body = _build(flatbuffer.runtime(path).Builder(), entries, offsets)
        if len(body) > flatbuffer.MAX_BYTES:
            raise CheckpointError(*too_large)

        data_start = _aligned(_HEADER.size + len(body))
        root = int.from_bytes(body[:4], "little") + _HEADER.size  # every other offset is relative, and survives
        spliced = _HEADER.pack(_MAGIC, _HEADER.size - 8, _HEADER.size, len(body), data_start, end)
        header = (root.to_bytes(4, "little") + body[4:8] + spliced + body[8:]).ljust(data_start, b"\0") + text
        starts = {name: offsets[name] - len(text) for name in specs}
        spans = {name: (start, start + specs[name].nbytes) for name, start in starts.items()}
        super().__init__(path, header, spans, end - len(text))


def _check(path: Path, name: str, spec: TensorSpec) -> None:
    if name == _METADATA:
        problem = "has the name that is kept for the file's metadata"
        remedy = "rename it"
    elif "\0" in name or name.encode(errors="replace").decode() != name:
        problem = "has a name with a NUL or a lone surrogate, which ExecuTorch could not look up"
        remedy = "rename it"
    elif spec.opaque:
        return
    elif spec.dtype not in DTYPES:
        problem = f"is {spec.dtype}, for which ExecuTorch has no scalar type"
        remedy = "store its bytes as a blob"
    elif not executorch.is_valid_shape(spec.shape, BITS[spec.dtype] // 8):
        problem = f"has the shape {spec.shape}, but a .ptd holds up to {MAX_DIMENSIONS} sizes below 2**31"
        remedy = "reshape it"
    else:
        return
    raise CheckpointError(f"{path}: tensor {name!r} {problem}", remedy)


def _aligned(position: int) -> int:
    return position + -position % _ALIGNMENT


def _build(builder: Any, specs: Mapping[str, TensorSpec], offsets: Mapping[str, int]) -> bytes:
    """Returns the FlatBuffer, with one segment for each tensor."""
    integer, child = builder.PrependUint32Slot, builder.PrependUOffsetTRelativeSlot

    def table(*fields: tuple[Any, int]) -> Any:
        builder.StartObject(len(fields))
        for field, (prepend, value) in enumerate(fields):
            prepend(field, value, 0)  # leaves out a 0
        return builder.EndObject()

    def vector(tables: list[int]) -> Any:
        builder.StartVector(4, len(tables), 4)
        for each in reversed(tables):
            builder.PrependUOffsetTRelative(each)
        return builder.EndVector()

    def layout(spec: TensorSpec) -> Any:
        return table(
            (builder.PrependInt8Slot, executorch.SCALAR_TYPES[spec.dtype]),
            (child, builder.CreateNumpyVector(np.array(spec.shape, np.int32))),
            (child, builder.CreateByteVector(bytes(range(len(spec.shape))))),
        )

    segments = [
        table((builder.PrependUint64Slot, offsets[name]), (builder.PrependUint64Slot, spec.nbytes))
        for name, spec in specs.items()
    ]
    named_data = [
        table((child, builder.CreateString(name)), (integer, index), (child, 0 if spec.opaque else layout(spec)))
        for index, (name, spec) in enumerate(specs.items())
    ]
    root = table((integer, executorch.VERSION), (child, vector(segments)), (child, vector(named_data)))
    builder.Finish(root, executorch.IDENTIFIERS[".ptd"])
    return bytes(builder.Output())
