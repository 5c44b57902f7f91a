"""File formats. A container knows names, dtypes, shapes and bytes, and nothing of what they mean."""

from pathlib import Path
from typing import Protocol

from narrowfloat.checkpoints.containers import gguf, ptd, pte, safetensors
from narrowfloat.checkpoints.containers.interface import File, Writer
from narrowfloat.errors import CheckpointError

_SIGNATURES = {"ptd": (4, b"FT"), "pte": (4, b"ET"), "gguf": (0, b"GGUF")}  # (offset, magic); safetensors has none


class Container(Protocol):
    """A module that writes one format. `DTYPES` are the `Spec` dtypes that it has a name or a number for."""

    DTYPES: frozenset[str]

    @property
    def Writer(self) -> type[Writer]: ...


_READERS = {"safetensors": safetensors.read, "gguf": gguf.read, "ptd": ptd.read, "pte": pte.read}
_WRITERS: dict[str, Container] = {"safetensors": safetensors, "ptd": ptd}


def identify(path: Path) -> str:
    """The name of a file's container, told from its first bytes."""
    with path.open("rb") as file:
        start = file.read(16)
    return next((name for name, (at, mark) in _SIGNATURES.items() if start.startswith(mark, at)), "safetensors")


def read(path: Path) -> File:
    """Maps a file of any container, and checks its header. One that has no signature is read as its suffix says."""
    name = identify(path)
    if name == "safetensors" and path.suffix[1:].lower() in _SIGNATURES:
        name = path.suffix[1:].lower()
    return _READERS[name](path)


def for_writing(path: Path) -> Container:
    """The container that a suffix stands for."""
    if (name := path.suffix[1:].lower()) not in _WRITERS:
        raise CheckpointError(f"save: the suffix of {path} names no container", "end it in .safetensors or .ptd")
    return _WRITERS[name]
