"""Finds, replaces and unwraps the torch tensors inside an operand. This module does not import torch."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from narrowfloat import torch_internals
from narrowfloat.arrays.array import Array
from narrowfloat.arrays.pytrees import Node
from narrowfloat.arrays.quantized import Quantized, assemble

_Result = TypeVar("_Result")


def needs_gradient(*arguments: Any) -> bool:
    """Returns whether torch's autograd would record a call on these arguments."""
    for argument in arguments:
        if not isinstance(argument, Node) and getattr(argument, "requires_grad", False):  # a Node's getattr is slow
            return bool(torch_internals.torch.is_grad_enabled())
    return False


def tensors_of(value: Any) -> list[Any]:
    """Returns the torch tensors that an operand is made of."""
    if value is None or not torch_internals.has_torch():
        return []
    tensors = []
    for part in (value.elements, value.scales, value.tensor_scale) if isinstance(value, Quantized) else (value,):
        if isinstance(data := part.data if isinstance(part, Array) else part, torch_internals.torch.Tensor):
            tensors.append(data)
    return tensors


def with_tensors(value: Any, tensors: Iterator[Any]) -> Any:
    """Returns `value` with the next of `tensors` in place of each of its own, or `value` itself if none differs."""
    if isinstance(value, Quantized):
        parts = {name: with_tensors(getattr(value, name), tensors) for name in value._CHILDREN}
        return value if all(part is getattr(value, name) for name, part in parts.items()) else assemble(value, **parts)
    if isinstance(value, Array):
        data = with_tensors(value.data, tensors)
        return value if data is value.data else replace(value, data=data)
    return next(tensors) if isinstance(value, torch_internals.torch.Tensor) else value


def without_transforms(function: Callable[..., _Result], *arguments: Any, **keywords: Any) -> _Result:
    """Calls a function that has no derivative outside `torch.func` and forward-mode AD, on unwrapped tensors."""

    def unwrap(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(unwrap, value))
        return with_tensors(value, (torch_internals.unwrap(function.__name__, each) for each in tensors_of(value)))

    def call() -> _Result:
        plain, plain_keywords = unwrap(arguments), {name: unwrap(value) for name, value in keywords.items()}
        with torch_internals.transforms_suspended():
            return function(*plain, **plain_keywords)

    return torch_internals.run_eagerly(call)
