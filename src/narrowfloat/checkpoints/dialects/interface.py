"""What passes between a dialect that reads and one that writes.

Everything has one name and one meaning, whatever the files say:

    <module>.weight                    a `Quantized`, (out, in) or (experts, out, in)
    <module>.input_scale               multiplies the module's quantized activations
    <attention>.k_scale, .v_scale      multiply the quantized keys and values in the cache
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from narrowfloat.architectures import Role
from narrowfloat.checkpoints.containers.interface import TensorSpec
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.global_scales import ScaleConvention
from narrowfloat.checkpoints.layers import Layer
from narrowfloat.formats.schemes import Scheme
from narrowfloat.formats.transforms import Hadamard

SCALE_NAME = re.compile(r"\.(input|k|v)_scale$")


@dataclass(frozen=True)
class ParsedCheckpoint:
    """What a dialect makes of a checkpoint. Stored tensors that it does not mention stand for themselves.

    Attributes:
        entries: the quantized weights, the scales of activations and caches, and whatever else it renames.
        markers: stored tensors that only describe others.
        kv_cache: how keys and values are to be quantized, if they are.
        config: the model's config, if that is not in a config.json as transformers would have it.
        caveats: gives what a user who converts it to another dialect should know, in whole sentences.
        warnings: gives those of the caveats that concern anyone who looks at its tensors.
        foreign_layout: why its tensors are not named and arranged as its config implies, as a clause; or nothing.
        embedded_files: gives the tokenizer files and the like that the checkpoint holds in its own header, by name.
    """

    entries: dict[str, Entry]
    markers: Collection[str] = ()
    kv_cache: Scheme | None = None
    config: dict[str, Any] | None = None
    caveats: Callable[[], Iterable[str]] = tuple
    warnings: Callable[[], Iterable[str]] = tuple
    foreign_layout: str = ""
    embedded_files: Callable[[], Mapping[str, bytes]] = dict


@dataclass(frozen=True, slots=True)
class OutputWeight:
    """A quantized weight that is to be written.

    Attributes:
        per_matrix: whether a scale that would span the tensor is one for each expert instead.
        activations: how the module's input is to be quantized, if it is.
        has_input_scale: whether that has a fixed scale (for NVFP4, a fixed tensor scale), which is written too.
        convention: the one that its tensor scale has in the source.
        has_exponents: whether its scales are known to be powers of two, though of an ordinary dtype.
        exact_tensor_scale: the multiplier, if the dialect's form would round it and the header is to keep it.
    """

    name: str
    shape: tuple[int, ...]
    scheme: Scheme
    role: Role
    axis: int = -1
    transform: Hadamard | None = None
    per_matrix: bool = False
    activations: Scheme | None = None
    has_input_scale: bool = False
    convention: ScaleConvention = "multiplier"
    has_exponents: bool = False
    exact_tensor_scale: float | None = None

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def tensor_scale_shape(self) -> tuple[int, ...]:
        return self.shape[:-2] if self.per_matrix else ()

    @property
    def scales_shape(self) -> tuple[int, ...]:
        shape = self.scheme.scales_shape(self.shape, self.axis)
        return (*self.shape[:-2], *shape[-2:]) if self.per_matrix else shape


@dataclass(frozen=True, slots=True)
class StaticScale:
    """The scale of a module's activations, with that module's `weight`, or of a cache. `spec` is the source's.

    Attributes:
        kv_cache: the model's.
        has_projection: whether it is a cache's, in an attention module that has a `k_proj` or `v_proj` for it.
    """

    name: str
    spec: TensorSpec
    convention: ScaleConvention
    weight: OutputWeight | None
    kv_cache: Scheme | None = None
    has_projection: bool = False


class StoredScale(NamedTuple):
    """Where a `StaticScale` goes. `spec` has as many elements, of a float dtype."""

    name: str
    spec: TensorSpec
    convention: ScaleConvention = "multiplier"


@dataclass(frozen=True)
class OutputModel:
    """All that is to be written, as the headers describe it."""

    weights: list[OutputWeight]
    kept: list[Layer]
    scales: list[StaticScale] = field(default_factory=list)  # those that have a `StoredScale`
    kv_cache: Scheme | None = None
