"""Finds the orientation of a checkpoint's stacked experts, and the stacks that its separate experts belong in."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from narrowfloat import architectures
from narrowfloat.architectures import experts
from narrowfloat.architectures.roles import is_expert_stack
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.errors import CheckpointError


class Restacked(NamedTuple):
    """A stack of the unquantized model that is stored expert by expert.

    Attributes:
        members: the names of each expert's matrices, which are (out, in), in the order of their rows.
        shape: its shape in the unquantized model, where it is (experts, in, out) if `transposed`.
    """

    members: list[list[str]]
    shape: tuple[int, ...]
    transposed: bool


def orientations(entries: Mapping[str, Entry], config: Mapping[str, Any] | None) -> dict[str, bool]:
    """Returns whether each unquantized stack is (experts, in, out). Those of which that is unknown are left out."""
    shapes = {name: each.shape for name, each in entries.items() if len(each.shape) == 3 and not each.scheme}
    by_shape, found = experts.transposed_by_shape(shapes), {}
    hidden = _text_config(config).get("hidden_size")
    for name, shape in shapes.items():
        if not is_expert_stack(name, shape):
            continue
        stack = experts.find_stack(name)
        if name in by_shape:
            found[name] = by_shape[name]
        elif stack and (is_always_transposed(config) or f"{name}_bias" in entries):
            found[name] = True
        elif name.endswith("weight"):  # a module's weight follows torch's Linear
            found[name] = False
        elif stack and hidden in shape[1:] and shape[1] != shape[2]:
            found[name] = (shape[1] == hidden) != (stack.projections == (experts.DOWN,))
        elif stack and architectures.expert_layout(config):
            found[name] = False
    return found


def is_always_transposed(config: Mapping[str, Any] | None) -> bool:
    return not experts.TRANSPOSED.isdisjoint(architectures.model_types(config or {}))


def is_transposed_in_model(config: Mapping[str, Any] | None) -> bool:
    """Whether the loaders of an unquantized model want its stacks as (experts, in, out).

    vLLM wants Qwen3-VL-MoE's so. transformers takes them either way, but it never transposes a square matrix.
    """
    text = _text_config(config)
    if "qwen3_vl_moe" in architectures.model_types(config or {}) and (inner := text.get("moe_intermediate_size")):
        return text.get("hidden_size") not in (inner, 2 * inner)
    return is_always_transposed(config)


def restacked(entries: Mapping[str, Entry], config: Mapping[str, Any] | None) -> dict[str, Restacked]:
    """Returns the stacks that must replace separate experts, because transformers loads this family's only so."""
    layout, found = architectures.expert_layout(config), {}
    transposed = is_transposed_in_model(config)
    for name, members in (layout.restacked(entries) if layout else {}).items():
        first = members[0][0]
        for member in (each for expert in members for each in expert):
            if (
                member not in entries
                or len(entries[member].shape) != 2
                or entries[member].shape != entries[first].shape
            ):
                raise CheckpointError(
                    f"{member!r} is missing or has another shape than the other experts of {name!r}",
                    "restore the model's files",
                )
        rows, columns = len(members[0]) * entries[first].shape[0], entries[first].shape[1]
        shape = (len(members), columns, rows) if transposed else (len(members), rows, columns)
        found[name] = Restacked(members, shape, transposed)
    return found


def _text_config(config: Mapping[str, Any] | None) -> Mapping[str, Any]:
    return (config or {}).get("text_config") or config or {}
