"""Opens any checkpoint as a lazy mapping."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from narrowfloat.architectures.experts import find_stack
from narrowfloat.architectures.names import natural_order
from narrowfloat.architectures.roles import is_experts_parameter
from narrowfloat.arrays import frameworks
from narrowfloat.arrays.array import Array, with_framework
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.backends.devices import check_device
from narrowfloat.checkpoints import recognition, stacks
from narrowfloat.checkpoints.dialects import DIALECTS
from narrowfloat.checkpoints.dialects.interface import Reading
from narrowfloat.checkpoints.dialects.narrowfloat.spec import KEY as NARROWFLOAT_KEY
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.sources.opening import Source, open_source
from narrowfloat.errors import check_choice, require
from narrowfloat.formats.schemes import Scheme

_FRAMEWORKS = ("numpy", "torch", "jax")


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint(Mapping[str, Any]):
    """A read-only mapping of names to tensors, returned by `load`. Each tensor is read when it is looked up.

    Attributes:
        dialect: The convention in which the files store quantized weights, or "plain" if they have none.
        entries: Each tensor's dtype, shape, scheme and size, taken from the headers.
        config: The model's config, from config.json or from the file itself. It is None if there is neither.
        kv_cache: The scheme for the model's KV cache, if that is to be quantized.
        caveats: Returns the sentences that a user should read before converting it to another dialect.
    """

    source: Source
    dialect: str
    entries: Mapping[str, Entry]
    config: dict[str, Any] | None = None
    kv_cache: Scheme | None = None
    caveats: Callable[[], Iterable[str]] = tuple
    framework: str = "numpy"
    device: str | None = None
    _parsed: Reading = field(default_factory=lambda: Reading({}))

    @property
    def path(self) -> Path:
        """The file or folder that was opened."""
        return self.source.path

    @property
    def metadata(self) -> dict[str, str]:
        """The strings in the files' headers, without narrowfloat's own description of the tensors."""
        return {key: value for key, value in self.source.metadata.items() if key != NARROWFLOAT_KEY}

    def unquantized(self, name: str) -> tuple[str, bool]:
        """Returns a tensor's name in the unquantized model, and whether its last two axes are transposed there.

        Only stacked experts have another name or orientation there.
        """
        module, entry = name.removesuffix(".weight"), self.entries[name]
        if not (entry.scheme and module != name and len(entry.shape) == 3 and find_stack(name)):
            return name, False
        is_gpt_oss = self.dialect == "gpt-oss" or f"{module}_bias" in self
        is_transposed = is_gpt_oss or name in self._parsed.transposed or stacks.is_transposed_in_model(self.config)
        return module if is_experts_parameter(module) else name, is_transposed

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
    """Opens a checkpoint as a mapping of names to tensors, reading only its headers.

    A quantized weight and its scales load as one `Quantized`, narrow elements without scales as an `Array`, and other
    tensors as the framework's arrays. On the CPU they are views of the memory-mapped files wherever possible.

    Args:
        source: A file, a model's folder or a Hugging Face Hub id.
        framework: "numpy", "torch" or "jax". With a GPU `device`, "numpy" is taken as "torch".
        device: "cpu", "cuda" or "cuda:N". Each tensor is copied there when it is looked up.
        dialect: The dialect to read, instead of detecting it. "plain" returns the tensors as they are stored.

    Raises:
        CheckpointError: If a file is damaged, or its meaning is unknown or ambiguous.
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
    """Like `load`, but issues no warnings, so that the caller can put them in a report."""
    if dialect is not None:
        dialect = check_choice("load", "dialect", dialect, [*DIALECTS, "plain"])
    return interpret(open_source(source), dialect)


def interpret(source: Source, dialect: str | None = None) -> Checkpoint:
    """Reads an opened source as `dialect`, or as the detected dialect. Entries are sorted by name."""
    dialect = (
        check_choice("load", "dialect", dialect, [*DIALECTS, "plain"]) if dialect else recognition.recognize(source)
    )
    parsed = recognition.read(source, dialect)
    entries = {name: parsed.entries[name] for name in sorted(parsed.entries, key=natural_order)}
    config = parsed.config or source.config
    return Checkpoint(source, dialect, entries, config, parsed.kv_cache, parsed.caveats, _parsed=parsed)


def foreign_layout(checkpoint: Checkpoint) -> str:
    """Returns why the tensors are not named and arranged as the config implies, as a clause, or an empty string."""
    return checkpoint._parsed.foreign_layout


def embedded_files(checkpoint: Checkpoint) -> Mapping[str, bytes]:
    """Returns the files, such as a tokenizer's, that the checkpoint holds in its own header, by name."""
    return checkpoint._parsed.embedded_files()
