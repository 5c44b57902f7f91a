"""Saves any tensors to one file, losslessly."""

import os
from collections.abc import Container, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from narrowfloat.arrays import frameworks
from narrowfloat.arrays.array import Array
from narrowfloat.arrays.imports import to_buffer_or_array
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints import containers
from narrowfloat.checkpoints.containers.interface import DTYPE_NAMES, TensorSpec
from narrowfloat.checkpoints.dialects.narrowfloat.spec import KEY as NARROWFLOAT_KEY
from narrowfloat.checkpoints.dialects.narrowfloat.write import StoredTensor, file_metadata, store
from narrowfloat.checkpoints.loading import Checkpoint
from narrowfloat.checkpoints.storage import staging
from narrowfloat.errors import InvalidTypeError, InvalidValueError

_STORAGE_KEYS = ("_quantization_metadata", "quantization_config")  # ComfyUI's and ModelOpt's


def save(
    path: str | os.PathLike[str], tensors: Mapping[str, Any], *, metadata: Mapping[str, str] | None = None
) -> None:
    """Writes tensors to one file, from which `load` returns them bit for bit. An old file is replaced atomically.

    Args:
        path: Ends in .safetensors, or in .ptd for ExecuTorch. It may be the file that `tensors` were loaded from.
        tensors: Maps names to `Quantized`, `Array` or ordinary arrays, of any framework and device.
        metadata: Strings to store in the header, which come back as `load(path).metadata`. If `tensors` is a
            `Checkpoint`, the default is its metadata.
    """
    path = Path(path).expanduser()
    container = containers.for_writing(path)
    strings = _check_metadata(metadata or {})
    if not isinstance(tensors, Mapping):
        raise InvalidTypeError(f"save: tensors is a {type(tensors).__name__}", "pass a mapping of names to tensors")

    # Each tensor is looked up twice, so that a lazy mapping never has more than one in memory.
    specs: dict[str, TensorSpec] = {}
    descriptions = {}
    for name in tensors:
        stored = _store(name, tensors, container.DTYPES)
        specs |= stored.specs
        if stored.description:
            descriptions[name] = stored.description
    strings |= file_metadata(descriptions)
    if metadata is None and isinstance(tensors, Checkpoint):
        strings |= _kept_metadata(tensors, specs)
    unchanged = tensors.source.unchanged() if isinstance(tensors, Checkpoint) else nullcontext()
    with staging.staged_file(path) as temporary, unchanged, container.Writer(temporary, specs, strings) as file:
        for name in tensors:
            for part, buffer in _store(name, tensors, container.DTYPES).buffers.items():
                file.write(part, frameworks.as_numpy(buffer))


def _store(name: object, tensors: Mapping[str, Any], dtypes: Container[str]) -> StoredTensor:
    if not _is_text(name):
        raise InvalidTypeError(f"save: the name {name!r} is not text", "use strings that UTF-8 can encode")
    assert isinstance(name, str)
    value, operation = tensors[name], f"save: tensor {name!r}"
    if not isinstance(value, Array | Quantized):
        if isinstance(value, int | float | list | tuple) and not hasattr(value, "dtype"):
            raise InvalidTypeError(f"{operation} is a {type(value).__name__}, which has no dtype", "make it an array")
        value = to_buffer_or_array(operation, getattr(value, "resolve_conj", lambda: value)())[0]
        if not isinstance(value, Array):
            if (dtype := DTYPE_NAMES.get(frameworks.dtype_name(value))) not in dtypes:
                raise InvalidTypeError(f"{operation} is {value.dtype}, which the file has no name for", "convert it")
            return StoredTensor({}, {name: TensorSpec(str(dtype), tuple(value.shape))}, {name: value})
    return store(name, value, dtypes, tensors)


def _kept_metadata(loaded: Checkpoint, specs: Mapping[str, TensorSpec]) -> dict[str, str]:
    """Returns the metadata to carry over. Keys that describe the storage are dropped if the storage changes."""
    if loaded.dialect != "plain":
        return {key: value for key, value in loaded.metadata.items() if key not in _STORAGE_KEYS}
    stored = {name: tensor.spec for name, tensor in loaded.source.tensors.items()}
    return loaded.source.metadata if len(loaded.source.files) == 1 and specs == stored else loaded.metadata


def _check_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    if not (isinstance(metadata, Mapping) and all(_is_text(key) and _is_text(metadata[key]) for key in metadata)):
        raise InvalidTypeError(f"save: metadata is {metadata!r}", "pass a mapping of strings to strings")
    if NARROWFLOAT_KEY in metadata:
        raise InvalidValueError(f"save: the metadata key {NARROWFLOAT_KEY!r} holds our description", "choose another")
    return dict(metadata)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value.encode(errors="ignore").decode() == value
