"""Dialects: how a checkpoint names and arranges a quantized weight. Each module here that has `recognizes` is one."""

import importlib
import pkgutil
from typing import Protocol

from narrowfloat.checkpoints.dialects import encoder
from narrowfloat.checkpoints.dialects.interface import Reading
from narrowfloat.checkpoints.sources.opening import Source


class Dialect(Protocol):
    """A module of this folder. Its name is that of the file, with hyphens for underscores."""

    @property
    def Encoder(self) -> type[encoder.Encoder]: ...

    def recognizes(self, source: Source) -> bool:
        """Whether the config or the headers show that this is the dialect, and no other."""

    def lacks(self, source: Source) -> str | None:
        """If the tensors' names would suit this dialect, what is missing to be sure of it."""

    def read(self, source: Source) -> Reading:
        """Reads headers, and raises `CheckpointError` for anything that is not understood or would be a guess.

        It is also called without `recognizes`, when the user names the dialect. `Entry.read` must pickle.
        """


_MODULES = {each.name: importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)}
DIALECTS: dict[str, Dialect] = {
    name.replace("_", "-"): module for name, module in sorted(_MODULES.items()) if hasattr(module, "recognizes")
}
