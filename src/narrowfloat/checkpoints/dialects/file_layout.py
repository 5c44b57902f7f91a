"""How an encoder's tensors are put into files."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from narrowfloat.checkpoints.containers import safetensors
from narrowfloat.checkpoints.containers.interface import TensorSpec, Writer
from narrowfloat.checkpoints.dialects.interface import OutputModel, OutputWeight

ShardContents = tuple[Mapping[str, TensorSpec], Sequence[OutputWeight]]
"""The stored tensors of one file, and the quantized weights that they include."""


def _torch_metadata(weights: Sequence[OutputWeight]) -> dict[str, str]:
    return {"format": "pt"}


@dataclass(frozen=True)
class FileLayout:
    """Safetensors shards with an index. A dialect subclasses this if its files differ in more than their metadata.

    Attributes:
        stem: The base name of the files, such as "model".
        metadata: Returns the header metadata of a file, given the quantized weights in it.
        can_shard: Whether the model may be split over several files.
        has_index: Whether several files are listed in a safetensors index.
    """

    stem: str
    metadata: Callable[[Sequence[OutputWeight]], dict[str, str]] = _torch_metadata
    can_shard: bool = True
    has_index: bool = True

    def file_names(self, count: int) -> list[str]:
        if count == 1:
            return [f"{self.stem}.safetensors"]
        return [f"{self.stem}-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]

    def stored_name(self, name: str) -> str:
        """Returns the tensor of the file that holds the encoded tensor `name`. Those that share one share a shard."""
        return name

    def headers(self, model: OutputModel, shards: Sequence[ShardContents]) -> Iterable[Any]:
        """Returns a picklable header for each file, which is later passed to `writer`."""
        return [self.metadata(weights) for _, weights in shards]

    def writer(self, path: Path, specs: Mapping[str, TensorSpec], header: Any) -> Writer:
        return safetensors.Writer(path, specs, header)
