"""Infers the role of each tensor from its name and shape, because a checkpoint does not record module types."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from narrowfloat import architectures
from narrowfloat.architectures.roles import Role, is_expert_stack
from narrowfloat.checkpoints.containers.interface import FLOATS, TensorSpec


@dataclass(frozen=True, slots=True)
class Layer:
    """A tensor of a checkpoint, and its role in the model.

    With `may_round`, a dialect that does not quantize it may still store it with less precision.
    """

    name: str
    spec: TensorSpec
    role: Role
    may_round: bool = False

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def is_matrix(self) -> bool:
        """Whether it is a module's weight matrix, and so can be quantized."""
        return self.role.is_matrix


def classify(specs: Mapping[str, TensorSpec], config: Mapping[str, Any]) -> list[Layer]:
    architecture, vocabulary = architectures.find(config), config.get("vocab_size")
    # GPT-2's Conv1D stores the QKV projection as (in, 3 * in). Models that reuse its name for a Linear have (out, in).
    has_conv1d = any(
        name.endswith("c_attn.weight") and len(spec.shape) == 2 and spec.shape[0] < spec.shape[1]
        for name, spec in specs.items()
    )

    def role(name: str, spec: TensorSpec) -> Role:
        module, _, parameter = name.rpartition(".")
        if is_expert_stack(name, spec.shape):
            return Role.STACKED_EXPERTS
        if not (module and parameter == "weight" and len(spec.shape) == 2 and spec.size and spec.dtype in FLOATS):
            return Role.OTHER
        return architecture.role(module, has_conv1d=has_conv1d, has_row_per_token=spec.shape[0] == vocabulary)

    return [Layer(name, spec, role(name, spec)) for name, spec in specs.items()]
