"""safetensors: the header's length as a little-endian uint64, the JSON header, then the tensors without gaps."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from narrowfloat.checkpoints.containers.interface import BITS, MAX_DIMENSIONS, File, Tensor, TensorSpec
from narrowfloat.checkpoints.containers.mapping import map_file
from narrowfloat.checkpoints.containers.offset_writer import OffsetWriter
from narrowfloat.checkpoints.storage import jsonfile
from narrowfloat.errors import CheckpointError

DTYPES = frozenset(BITS)
_LENGTH_BYTES = 8
_METADATA = "__metadata__"


def read(path: Path) -> File:
    """Memory-maps a file, and checks that its tensors cover its data without gaps or overlaps."""
    mapped = map_file(path)
    file_bytes = len(mapped)
    data_start = _LENGTH_BYTES + _header_length(path, mapped[:64].tobytes(), file_bytes)
    header = jsonfile.parse_object(mapped[_LENGTH_BYTES:data_start].data, f"the header of {path}", may_repeat=False)

    metadata = header.pop(_METADATA, None) or {}
    if not (isinstance(metadata, dict) and all(isinstance(value, str) for value in metadata.values())):
        raise CheckpointError(f"{path}: {_METADATA} should map strings to strings")

    entries = [(*_parse_entry(path, name, entry), name) for name, entry in header.items()]
    tensors, position = {}, 0
    for (begin, end), spec, name in sorted(entries, key=lambda entry: entry[0]):
        if begin != position:
            problem = "overlaps the one before it" if begin < position else "leaves a gap before it"
            raise CheckpointError(f"{path}: tensor {name!r} {problem}: it starts at byte {begin:,}, not {position:,}")
        tensors[name], position = Tensor(spec, mapped, data_start + begin), end
    if (expected := data_start + position) != file_bytes:
        problem = "is truncated" if file_bytes < expected else "has data after its last tensor"
        raise CheckpointError(f"{path} {problem}: it has {file_bytes:,} bytes, not {expected:,}", jsonfile.RESTORE)
    return File(tensors, metadata)


def _header_length(path: Path, start: bytes, file_bytes: int) -> int:
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if not start[_LENGTH_BYTES:].lstrip().startswith(b"{"):
        raise jsonfile.wrong_format(path, start, "is not a safetensors file")
    if length > jsonfile.MAX_BYTES:
        too_long = f"claims a header of {length:,} bytes, and the limit is {jsonfile.MAX_BYTES:,}"
        raise jsonfile.wrong_format(path, start, too_long)
    if _LENGTH_BYTES + length > file_bytes:
        raise CheckpointError(f"{path} is truncated: it ends inside its header", jsonfile.RESTORE)
    return length


def _parse_entry(path: Path, name: str, entry: object) -> tuple[tuple[int, int], TensorSpec]:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]}:
            if dtype not in BITS:
                problem = f"has the unknown dtype {dtype!r}"
            elif len(shape) > MAX_DIMENSIONS:
                problem = f"has {len(shape)} dimensions, and the limit is {MAX_DIMENSIONS}"
            elif not all(type(number) is int and 0 <= number < 2**63 for number in (*shape, begin, end)):
                problem = "has a shape or offsets that are not whole numbers from 0 to 2**63"
            elif math.prod(filter(None, shape)) >= 2**56:
                problem = f"has the shape {shape}, which is too large even for an empty tensor"
            elif math.prod(shape) * BITS[dtype] != 8 * (end - begin):
                problem = f"is {dtype} of shape {shape}, which does not fill its {end - begin:,} bytes exactly"
            else:
                return (begin, end), TensorSpec(dtype, tuple(shape))
        case _:
            problem = "should have a dtype, a shape and two data_offsets"
    raise CheckpointError(f"{path}: tensor {name!r} {problem}")


class Writer(OffsetWriter):
    def __init__(self, path: Path, specs: Mapping[str, TensorSpec], metadata: Mapping[str, str]) -> None:
        if _METADATA in specs:
            raise CheckpointError(f"safetensors keeps the name {_METADATA!r} for itself", "rename that tensor")
        header: dict[str, Any] = {_METADATA: dict(metadata)} if metadata else {}
        spans, position = {}, 0
        # With the widest elements first and the header padded, every tensor is aligned although gaps are forbidden.
        for name, spec in sorted(specs.items(), key=lambda item: -BITS[item[1].dtype]):
            spans[name] = offsets = (position, position + spec.nbytes)
            header[name] = {"dtype": spec.dtype, "shape": list(spec.shape), "data_offsets": list(offsets)}
            _parse_entry(path, name, header[name])
            position += spec.nbytes
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        if len(text) > jsonfile.MAX_BYTES:
            raise CheckpointError(f"the header would take {len(text):,} bytes, over the limit", "write several files")
        super().__init__(path, len(text).to_bytes(_LENGTH_BYTES, "little") + text, spans, position)
