"""Between the names in a checkpoint and those in a transformers model, by transformers' own table of conversions."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers import core_model_loading as core
from transformers.conversion_mapping import get_model_conversion_mapping

_LAST_NUMBER = re.compile(r".*\.(\d+)\.")


class Route(NamedTuple):
    """Where a checkpoint's tensor goes.

    Attributes:
        target: the parameter's name, which the model may not have.
        expert: its index, if the tensor is one expert's.
        half: 0 or 1 if it is an expert's gate or up projection, which transformers would join.
        is_rearranged: whether transformers does anything else to it, such as splitting it.
    """

    target: str
    expert: int | None = None
    half: int | None = None
    is_rearranged: bool = False


class Names:
    def __init__(self, model: Any, conversions: Sequence[Any]) -> None:
        self.model, self.conversions = model, conversions
        self.renamings = [each for each in conversions if isinstance(each, core.WeightRenaming)]
        self.converters = [each for each in conversions if isinstance(each, core.WeightConverter)]

    def _converter(self, pattern: str) -> Any:
        return next(each for each in self.converters if pattern in each.source_patterns)


class Loading(Names):
    """From the checkpoint to the model."""

    def __init__(self, model: Any) -> None:
        super().__init__(model, get_model_conversion_mapping(model))
        self.state: Mapping[str, torch.Tensor] = model.state_dict()

    def route(self, name: str) -> Route:
        prefix = self.model.base_model_prefix
        target, pattern = core.rename_source_key(name, self.renamings, self.converters, prefix, self.state)
        if target not in self.state and name in self.state:
            return Route(name)
        if pattern is None:
            return Route(target)
        converter, number = self._converter(pattern), _LAST_NUMBER.match(name)
        if not (number and _stacks_experts(converter.operations, converter.source_patterns)):
            return Route(target, is_rearranged=True)
        half = converter.source_patterns.index(pattern) if len(converter.source_patterns) > 1 else None
        return Route(target, int(number[1]), half)

    def used(self) -> list[Any]:
        """The conversions that saving has to undo."""
        return [each for each in self.conversions if each.was_used()]


class Saving(Names):
    """From the model to a checkpoint like the one that it came from."""

    def __init__(self, model: Any) -> None:
        if (used := getattr(model, "_weight_conversions", None)) is None:
            used = get_model_conversion_mapping(model, add_legacy=False)
            used = [each for each in used if not isinstance(each, core.PrefixChange)]
        super().__init__(model, [each.reverse_transform() for each in reversed(used)])

    def tensors(self, state: Mapping[str, torch.Tensor], packed: Iterable[str] = ()) -> dict[str, torch.Tensor]:
        """One that would be joined with a `packed` weight keeps its own name, as that does."""
        apart = {self._reversed(name)[0] for name in packed}
        kept = {name: each for name, each in state.items() if self._reversed(name)[0] in apart}
        rest = {name: each for name, each in state.items() if name not in kept}
        return {**core.revert_weight_conversion(self.model, rest), **kept}

    def _reversed(self, name: str) -> tuple[str, str | None]:
        renamed, pattern = core.rename_source_key(name, self.renamings, self.converters, reverse=True)
        return renamed, pattern

    def whole(self, name: str) -> str:
        """For a weight that is not rearranged. If it ought to be, it keeps its own name, which also loads."""
        renamed, pattern = self._reversed(name)
        return name if pattern else renamed

    def experts(self, name: str, count: int) -> dict[str, tuple[int, int | None]]:
        """For a stack that is stored expert by expert, each name with its expert and half. Otherwise nothing."""
        if (pattern := self._reversed(name)[1]) is None:
            return {}
        converter = self._converter(pattern)
        if not _stacks_experts([each.reverse_op for each in reversed(converter.operations)], converter.target_patterns):
            return {}
        width = len(converter.target_patterns)
        places = self.tensors({name: torch.arange(count * width).reshape(count, width, 1)})
        return {key: (int(at) // width, int(at) % width if width > 1 else None) for key, at in places.items()}


def _stacks_experts(operations: Sequence[Any], patterns: Sequence[str]) -> bool:
    found = [(type(each), getattr(each, "dim", None)) for each in operations]
    return len(patterns) <= 2 and found == [(core.MergeModulelist, 0), (core.Concatenate, 1)][: len(patterns)]
