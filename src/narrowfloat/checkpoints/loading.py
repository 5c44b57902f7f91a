"""`load`: any checkpoint as a lazy mapping."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from narrowfloat import architectures
from narrowfloat.architectures.names import natural_order
from narrowfloat.architectures.roles import is_experts_parameter
from narrowfloat.arrays import frameworks
from narrowfloat.arrays.array import Array, with_framework
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.backends.devices import check_device
from narrowfloat.checkpoints import recognition
from narrowfloat.checkpoints.dialects import DIALECTS
from narrowfloat.checkpoints.dialects.interface import ParsedCheckpoint
from narrowfloat.checkpoints.dialects.narrowfloat.spec import KEY as NARROWFLOAT_KEY
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.sources.opening import Source, open_source
from narrowfloat.errors import check_choice, require
from narrowfloat.formats.schemes import Scheme

_FRAMEWORKS = ("numpy", "torch", "jax")


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint(Mapping[str, Any]):
    """What `load` gives: tensors by name, each read when it is looked up.

    Attributes:
        dialect: how the files arrange quantized weights, or "plain" if they have none.
        entries: each tensor's dtype, shape, scheme and size, from the headers alone.
        config: the model's, from config.json or from the file itself; None if it has none.
        kv_cache: how the model's keys and values are meant to be quantized, if they are.
        caveats: gives what a user who converts it to another dialect should know.
    """

    source: Source
    dialect: str
    entries: Mapping[str, Entry]
    config: dict[str, Any] | None = None
    kv_cache: Scheme | None = None
    caveats: Callable[[], Iterable[str]] = tuple
    framework: str = "numpy"
    device: str | None = None
    _parsed: ParsedCheckpoint = field(default_factory=lambda: ParsedCheckpoint({}))

    @property
    def path(self) -> Path:
        return self.source.path

    @property
    def metadata(self) -> dict[str, str]:
        """The strings in the files' headers, but for our own description."""
        return {key: value for key, value in self.source.metadata.items() if key != NARROWFLOAT_KEY}

    def unquantized(self, name: str) -> tuple[str, bool]:
        """The name that a tensor has in a model that is not quantized, and whether its last two axes are swapped there.

        Only stacked experts differ.
        """
        module, entry = name.removesuffix(".weight"), self.entries[name]
        if not (entry.scheme and module != name and len(entry.shape) == 3 and is_experts_parameter(module)):
            return name, False
        return module, self.dialect == "gpt-oss" or architectures.find(self.config).is_transposed_stack(module, self)

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.path)!r}, dialect={self.dialect!r}, {len(self)} tensors)"

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __getitem__(self, name: str) -> Any:
        value, framework = self.entries[name].read(), self.framework
        if not isinstance(value, Array | Quantized):
            return frameworks.from_buffer(frameworks.move(value, self.device or "cpu"), framework)
        if self.device:
            value = value.to(self.device)
        return with_framework(value, framework) if isinstance(value, Array) else getattr(value, f"to_{framework}")()


def load(
    source: str | os.PathLike[str], *, framework: str = "numpy", device: object = None, dialect: str | None = None
) -> Checkpoint:
    """Opens a file, a model's folder or a hub id as a mapping of names to tensors. Only headers are read.

    A weight and its scales are one `Quantized`, narrow elements without scales are an `Array`, and the rest are the
    framework's arrays. On the CPU they view the mapped files wherever the bytes allow.

    Args:
        framework: "numpy", "torch" or "jax". On a GPU, "numpy" gives torch's.
        device: "cpu", "cuda" or "cuda:N"; each tensor is copied there when it is looked up.
        dialect: read as this one, whatever the files look like. "plain" gives the stored tensors as they are.

    Raises:
        CheckpointError: if a file is damaged, or holds something that could be misread.
    """
    framework = check_choice("load", "framework", framework, _FRAMEWORKS)
    place = None if device is None else check_device("load", device)
    if place not in (None, "cpu") and framework == "numpy":
        framework = "torch"
    require(framework, f"load with framework={framework!r}")
    checkpoint = open_checkpoint(source, dialect)
    for warning in checkpoint._parsed.warnings():
        warnings.warn(f"load: {warning}", stacklevel=2)
    return replace(checkpoint, framework=framework, device=place)


def open_checkpoint(source: str | os.PathLike[str], dialect: str | None = None) -> Checkpoint:
    """`load` for a job, which puts any warning in its report."""
    if dialect is not None:
        dialect = check_choice("load", "dialect", dialect, [*DIALECTS, "plain"])
    return interpret(open_source(source), dialect)


def interpret(source: Source, dialect: str | None = None) -> Checkpoint:
    """`source` as `dialect`, or as the one that it shows. Its tensors come in the order of their names."""
    dialect = (
        check_choice("load", "dialect", dialect, [*DIALECTS, "plain"]) if dialect else recognition.recognize(source)
    )
    reading = recognition.read(source, dialect)
    entries = {name: reading.entries[name] for name in sorted(reading.entries, key=natural_order)}
    config = reading.config or source.config
    return Checkpoint(source, dialect, entries, config, reading.kv_cache, reading.caveats, _parsed=reading)


def foreign_layout(checkpoint: Checkpoint) -> str:
    """Returns why the tensors are not named and arranged as the config implies, as a clause, or an empty string."""
    return checkpoint._parsed.foreign_layout


def embedded_files(checkpoint: Checkpoint) -> Mapping[str, bytes]:
    """Returns the files, such as a tokenizer's, that the checkpoint holds in its own header, by name."""
    return checkpoint._parsed.embedded_files()
