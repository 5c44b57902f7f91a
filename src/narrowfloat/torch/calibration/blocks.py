"""Finds a model's blocks, and keeps the weights of only one of them on the device."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """Returns the members of the outermost lists of modules, such as a transformer's layers."""
    found: list[nn.Module] = []
    for child in module.children():
        is_block = isinstance(module, _CONTAINERS) and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        found += [child] if is_block else find_blocks(child)
    return [block for block in dict.fromkeys(found) if next(block.parameters(), None) is not None]


def placeholder(like: Tensor, device: torch.device | str) -> Tensor:
    """Returns a tensor that takes no memory. It is NaN, so that using it by mistake cannot go unnoticed."""
    return torch.full((), torch.nan, dtype=like.dtype, device=device).expand(like.shape)


class Blocks:
    """A model's blocks. A parameter that has a reader holds a placeholder, except while its block is entered."""

    def __init__(self, model: nn.Module, readers: Mapping[nn.Parameter, Callable[[], Tensor]] | None = None) -> None:
        self.model, self.modules, self._readers = model, find_blocks(model), readers or {}
        self._loaded: set[nn.Parameter] = set()

    def enter(self, block: nn.Module, *, keep_others: bool = False) -> None:
        """Loads the block's weights. They stay until another block is entered, as a backward pass needs them to."""
        needed = [parameter for parameter in block.parameters() if parameter in self._readers]
        if not keep_others:
            self._unload(self._loaded.difference(needed))
        for parameter in needed:
            if parameter not in self._loaded:
                parameter.data = self._readers[parameter]()
                self._loaded.add(parameter)

    def unload(self) -> None:
        self._unload(set(self._loaded))

    def _unload(self, parameters: set[nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.data = placeholder(parameter, parameter.device)
        self._loaded -= parameters

    @contextmanager
    def loading_on_demand(self, *, keep_all: bool = False) -> Iterator[None]:
        """Lets the model be called as usual. Each block is entered when it runs."""

        def load_and_run(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.enter(block, keep_others=keep_all)
            return forward(*args, **kwargs)

        with ExitStack() as stack:
            stack.callback(self.unload)
            for block in self.modules:
                stack.enter_context(replaced_forward(block, partial(load_and_run, block, block.forward)))
            yield


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    previous = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if previous is not None:
            module.forward = previous


def first_float(*values: Any) -> Tensor | None:
    """Returns the first float tensor among the values and their members: a module's main input or output."""
    for value in values:
        if isinstance(value, Tensor) and value.is_floating_point():
            return value
        members = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
        if (found := first_float(*members)) is not None:
            return found
    return None
