"""Translates between the names in a checkpoint and those in a transformers model."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowfloat.architectures.experts import find_member
from narrowfloat.torch.transformers_internals import WeightConversions, revert_conversions

_LAST_NUMBER = re.compile(r".*\.(\d+)\.")


class Destination(NamedTuple):
    """Where a checkpoint's tensor goes in the model.

    Attributes:
        parameter: the name of the parameter, which the model may not have.
        expert: the expert's index, if the tensor is one expert's slice of a stacked parameter.
        half: 0 for an expert's gate projection and 1 for its up projection, if transformers concatenates the two.
        is_rearranged: whether transformers converts the tensor in any other way, such as by splitting it.
        is_only_transposed: whether that conversion at most swaps its axes.
    """

    parameter: str
    expert: int | None = None
    half: int | None = None
    is_rearranged: bool = False
    is_only_transposed: bool = False


def find_destination(
    name: str, conversions: WeightConversions, prefix: str, state: Mapping[str, Tensor]
) -> Destination:
    """Returns where the tensor `name` goes in a model that has this base model `prefix` and this `state`."""
    parameter, pattern = conversions.rename(name, prefix, state)
    if parameter not in state and name in state:
        return Destination(name)
    if pattern is None:
        member = None if parameter in state else find_member(parameter)  # transformers has no rule for stacking it
        if member and (stack := find_destination(member[0], conversions, prefix, state).parameter) in state:
            return Destination(stack, *member[1:])
        return Destination(parameter)
    patterns, number = conversions.expert_patterns(pattern), _LAST_NUMBER.match(name)
    if not (number and patterns):
        return Destination(parameter, is_rearranged=True, is_only_transposed=conversions.only_transposes(pattern))
    return Destination(parameter, int(number[1]), patterns.index(pattern) if len(patterns) > 1 else None)


class CheckpointNames:
    """Names a model's tensors as the checkpoint that it came from does."""

    def __init__(self, model: Any) -> None:
        self._model, self._conversions = model, WeightConversions.for_saving(model)

    def convert(self, state: Mapping[str, Tensor], packed: Iterable[str] = ()) -> dict[str, Tensor]:
        """Converts ordinary tensors. One that would be concatenated with a `packed` weight stays as it is."""
        blocked = {self._conversions.rename(name)[0] for name in packed}
        kept = {name: tensor for name, tensor in state.items() if self._conversions.rename(name)[0] in blocked}
        rest = {name: tensor for name, tensor in state.items() if name not in kept}
        return revert_conversions(self._model, rest) | kept

    def packed_name(self, name: str) -> str:
        """Renames a packed weight. One that transformers would rearrange keeps the model's name, which also loads."""
        renamed, pattern = self._conversions.rename(name)
        return name if pattern else renamed

    def expert_names(self, name: str, count: int) -> dict[str, tuple[int, int | None]]:
        """Returns the expert and half for each name in the checkpoint, if it stores this stack expert by expert."""
        pattern = self._conversions.rename(name)[1]
        if pattern is None or not (width := len(self._conversions.expert_patterns(pattern))):
            return {}
        indices = self.convert({name: torch.arange(count * width).reshape(count, width, 1)})
        return {key: (int(at) // width, int(at) % width if width > 1 else None) for key, at in indices.items()}
