"""File formats. A container stores names, dtypes, shapes and bytes, and knows nothing about quantization."""

from pathlib import Path
from typing import Protocol

from narrowfloat.checkpoints.containers import gguf, ptd, pte, safetensors
from narrowfloat.checkpoints.containers.interface import File, Writer
from narrowfloat.errors import CheckpointError

_SIGNATURES = {"ptd": (4, b"FT"), "pte": (4, b"ET"), "gguf": (0, b"GGUF")}  # (offset, magic); safetensors has none


class Container(Protocol):
    """A module that can write its format. `DTYPES` are the `TensorSpec` dtypes that the format supports."""

    DTYPES: frozenset[str]

    @property
    def Writer(self) -> type[Writer]: ...


_READERS = {"safetensors": safetensors.read, "gguf": gguf.read, "ptd": ptd.read, "pte": pte.read}
_WRITERS: dict[str, Container] = {"safetensors": safetensors, "ptd": ptd}


def identify(path: Path) -> str:
    """Returns the name of a file's container, detected from its first bytes."""
    with path.open("rb") as file:
        start = file.read(16)
    return next((name for name, (at, mark) in _SIGNATURES.items() if start.startswith(mark, at)), "safetensors")


def read(path: Path) -> File:
    """Memory-maps a file and validates its header. The suffix decides the container if the file has no signature."""
    name = identify(path)
    if name == "safetensors" and path.suffix[1:].lower() in _SIGNATURES:
        name = path.suffix[1:].lower()
    return _READERS[name](path)


def for_writing(path: Path) -> Container:
    """Returns the container for the path's suffix."""
    if (name := path.suffix[1:].lower()) not in _WRITERS:
        raise CheckpointError(f"save: the suffix of {path} names no container", "end it in .safetensors or .ptd")
    return _WRITERS[name]
