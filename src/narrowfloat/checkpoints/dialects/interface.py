"""The records that readers return and that encoders are given.

They use these canonical tensor names, whatever the files call them:

    <module>.weight                    a `Quantized`, (out, in) or (experts, out, in)
    <module>.input_scale               multiplies the module's quantized activations
    <attention>.k_scale, .v_scale      multiply the quantized keys and values in the KV cache
    <attention>.q_scale, .prob_scale   multiply the quantized queries and attention probabilities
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

SCALE_NAME = re.compile(r"\.(input|k|v|q|prob)_scale$")


@dataclass(frozen=True)
class Reading:
    """What a dialect's reader finds in the headers. Stored tensors that it does not mention are loaded as they are.

    Attributes:
        entries: The quantized weights, the activation and KV cache scales, and any tensors that the reader renames.
        markers: The stored tensors that only describe others, and so get no entry.
        kv_cache: The scheme for the KV cache, if that is to be quantized.
        config: The model's config in transformers' format, if no config.json holds that.
        caveats: Returns the sentences that a user should read before converting it to another dialect.
        warnings: Returns those caveats that also matter to a user who only loads it.
        foreign_layout: A clause that says why the tensors are not named and arranged as the config implies, if so.
        embedded_files: Returns the files, such as a tokenizer's, that the header holds, by name.
        transposed: The stacks that the unquantized model holds as (experts, in, out), though its family may not.
    """

    entries: dict[str, Entry]
    markers: Collection[str] = ()
    kv_cache: Scheme | None = None
    config: dict[str, Any] | None = None
    caveats: Callable[[], Iterable[str]] = tuple
    warnings: Callable[[], Iterable[str]] = tuple
    foreign_layout: str = ""
    embedded_files: Callable[[], Mapping[str, bytes]] = dict
    transposed: Collection[str] = ()


@dataclass(frozen=True, slots=True)
class OutputWeight:
    """Describes a quantized weight that is to be written.

    Attributes:
        per_matrix: Whether stacked experts have one global scale each, rather than one for the whole stack.
        activations: The scheme for the module's input, if that is to be quantized.
        has_input_scale: Whether a static scale for that input (for NVFP4, a global scale) is written too.
        convention: The convention of the global scale in the source.
        has_exponents: Whether the scales are known to be powers of two, although their dtype is not E8M0.
        exact_tensor_scale: The global scale as a multiplier, if the output's convention would round it and the header
            should keep the exact value.
        stack: The name of the stack that it was split from, if it is one expert's matrix and the source has stacks.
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
    stack: str | None = None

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
    """Describes a calibrated activation or KV cache scale in the source.

    Attributes:
        weight: For an activation scale, the quantized weight of the same module.
        kv_cache: The model's KV cache scheme.
        has_projection: For a KV cache scale, whether its attention module has a matching `k_proj` or `v_proj`.
    """

    name: str
    spec: TensorSpec
    convention: ScaleConvention
    weight: OutputWeight | None
    kv_cache: Scheme | None = None
    has_projection: bool = False


class StoredScale(NamedTuple):
    """How a dialect stores a `StaticScale`. `spec` has a float dtype and the same number of elements."""

    name: str
    spec: TensorSpec
    convention: ScaleConvention = "multiplier"


@dataclass(frozen=True)
class OutputModel:
    """Describes everything that is to be written. `kept` lists the tensors that are not quantized."""

    weights: list[OutputWeight]
    kept: list[Layer]
    scales: list[StaticScale] = field(default_factory=list)  # only those that the dialect can store
    kv_cache: Scheme | None = None
