"""The record of one model family."""

from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

from narrowfloat.architectures import diffusion, names
from narrowfloat.architectures.fusion import FUSED_IN_FAMILY, FUSED_PROJECTIONS, is_cross_attention_query, stored_name
from narrowfloat.architectures.roles import Role, is_experts_parameter, role_by_name


@dataclass(frozen=True)
class Architecture:
    """How a family's checkpoints differ from the usual names and arrangements.

    Attributes:
        model_type: the family's name in config.json. It is None for tensors that come without a config.
        is_described: whether the record is complete, so that the family has no other fused groups or tables.
        is_decoder: whether it is a plain causal language model.
        roles: the role of each module that the name patterns would misclassify, by glob.
        kept: globs for linear layers that are too sensitive to quantize by default, besides the usual ones.
        fused: groups of sibling projections that servers fuse, besides the usual ones.
        has_transposed_experts: whether it stacks its experts as (experts, in, out).
        dialect_names: for each dialect that is known to hold the family's tensors, the parts of their names that it
            replaces. GGUF's names are the `gguf` package's, for `gguf_architecture`.
        gguf_architecture: the name of the equivalent architecture in llama.cpp.
        llama_like_classes: what the names of its transformers classes start with, if its blocks compute what Llama's
            do, apart from biases, head norms, sliding windows and softmax-routed experts. It then has a fused step.
        is_diffusion: whether it is a diffusers model, in which only attention and feed-forward layers are quantized.
        fused_across: for a projection that is fused with those of another module, the name of the first of them.
    """

    model_type: str | None
    is_described: bool = True
    is_decoder: bool = False
    roles: Mapping[str, Role] = field(default_factory=dict)
    kept: tuple[str, ...] = ()
    fused: tuple[tuple[str, ...], ...] = ()
    has_transposed_experts: bool = False
    dialect_names: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    gguf_architecture: str | None = None
    llama_like_classes: str | None = None
    is_diffusion: bool = False
    fused_across: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_tested(self) -> bool:
        """Whether the tests compare our choice of layers with transformers' modules for this family."""
        return self.is_described or self.model_type in _swept()

    def role(self, module: str, *, has_conv1d: bool = False, has_row_per_token: bool = False) -> Role:
        """Returns the role of a module whose weight is a matrix. The keywords are those of `role_by_name`."""
        given = (role for pattern, role in self.roles.items() if names.matches(module, pattern))
        has_row_per_token = has_row_per_token and not self.is_described  # then its names are enough
        return next(given, None) or role_by_name(module, has_conv1d=has_conv1d, has_row_per_token=has_row_per_token)

    def why_kept(self, module: str) -> str | None:
        """Returns why a linear layer is kept by default because of its place in a diffusion model, if it is."""
        return diffusion.why_kept(module) if self.is_diffusion else None

    def is_transposed_stack(self, name: str, tensors: Container[str] = ()) -> bool:
        """Whether a parameter is known to hold experts as (experts, in, out). Only gpt-oss's stacks have biases."""
        return (self.has_transposed_experts or f"{name}_bias" in tensors) and is_experts_parameter(name)

    def fused_group(self, module: str) -> str:
        """Returns a key that is equal for the projections that servers are known to fuse, and unique otherwise."""
        parent, dot, last = stored_name(module, self.model_type).rpartition(".")
        if is_cross_attention_query(module):
            return f"{module}.alone"
        return parent + dot + self.fused_across.get(last, self._fused_with.get(last, (last,))[0])

    def fused_position(self, module: str) -> int:
        """Returns the place of a projection's rows in the fused matrix."""
        last = module.rpartition(".")[2]
        return self._fused_with.get(last, (last,)).index(last)

    def tensor_scale_group(self, module: str, in_features: int) -> Hashable:
        """Returns a key that is equal for the modules that must share a tensor scale, because a server may fuse them.

        In a family that no record describes, any siblings that could read the same input may be fused.
        """
        if self.model_type is None or self.is_described or is_cross_attention_query(module):
            return self.fused_group(module), in_features
        return module.rpartition(".")[0], in_features

    @cached_property
    def _fused_with(self) -> dict[str, tuple[str, ...]]:
        groups = (*FUSED_PROJECTIONS, *FUSED_IN_FAMILY.get(self.model_type or "", ()), *self.fused)
        return {member: group for group in groups for member in group}


@cache
def _swept() -> frozenset[str]:
    """Returns the families that tests/architectures/sweep.py has checked. That script writes the list."""
    return frozenset(Path(__file__).with_name("swept.txt").read_text(encoding="utf-8").split())
