"""Lets a model's code use a packed weight as it would a tensor.

A read dequantizes the weight into a temporary. A write would change only that temporary, so it is refused.
"""

import operator
import sys
import traceback
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from narrowfloat import torch_internals
from narrowfloat.errors import InvalidTypeError
from narrowfloat.torch_internals import disable_dynamo, shares_memory, tree_map_only

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_ADDRESSES = ("data_ptr", "const_data_ptr", "storage", "untyped_storage")  # a temporary's address would dangle


def refuse_write(operation: str) -> NoReturn:
    raise InvalidTypeError(
        f"{operation}: a packed weight cannot be changed in place",
        "exclude its module from quantizing, or set module.weight = nft.PackedWeight(nf.quantize(values, scheme))",
    )


class ReadOnlyTensor(Tensor):
    """A packed weight's dequantized values, or a view of them. Results computed from it are ordinary tensors."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in torch.overrides.get_default_nowrap_functions():  # wrapping `_base` would make an endless chain
            return super().__torch_function__(function, types, arguments, keywords)
        return call_read_only(function, arguments, keywords or {})

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


@disable_dynamo  # a compiled graph would not notice the write
def call_read_only(function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Calls `function` with the values of each packed weight, and raises if it writes to them."""
    name = getattr(function, "__name__", str(function))
    if name == "__set__":
        refuse_write(f"setting .{function.__self__.__name__}")  # type: ignore[attr-defined]
    guarded: list[Tensor] = []
    tree_map_only(ReadOnlyTensor, guarded.append, (arguments, keywords))

    def dequantize(weight: TensorLike) -> Tensor:
        with torch.inference_mode(False):  # torch counts no writes to an inference tensor
            guarded.append(weight._as_tensor())
        return guarded[-1]

    def protect(result: Tensor) -> Tensor:
        is_view = any(shares_memory(result, each) for each in guarded)
        return result.as_subclass(ReadOnlyTensor) if is_view and type(result) is Tensor else result

    arguments, keywords = tree_map_only(TensorLike, dequantize, (arguments, keywords))
    with torch_internals.subclass_overrides_disabled():
        versions = torch_internals.versions(guarded)
        result = function(*arguments, **keywords)
        if versions != torch_internals.versions(guarded):
            refuse_write(name)
        if isinstance(result, np.ndarray):
            result.flags.writeable = False
        return tree_map_only(Tensor, protect, result) if isinstance(result, Tensor | tuple | list) else result


class TensorLike(nn.Module):
    """A module that has a tensor's methods and operators, which act on the result of `_as_tensor`."""

    shape: torch.Size

    def _as_tensor(self) -> Tensor:
        raise NotImplementedError

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return int(self.shape.numel())

    def __len__(self) -> int:
        return int(self.shape[0])

    def __bool__(self) -> bool:
        return True  # like any other module, whatever its length

    def __iter__(self) -> Any:
        return iter(self.data)

    def __eq__(self, other: object) -> Any:
        return self._as_tensor() == other if isinstance(other, Tensor | Number) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return self._as_tensor() != other if isinstance(other, Tensor | Number) else NotImplemented

    __hash__ = nn.Module.__hash__

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            refuse_write("setting .data")
        super().__setattr__(name, value)


def _method(name: str) -> Callable[..., Any]:
    def method(self: TensorLike, *arguments: Any, **keywords: Any) -> Any:
        return call_read_only(getattr(Tensor, name), (self, *arguments), keywords)

    return method


def _view(name: str) -> property:
    return property(lambda self: call_read_only(operator.attrgetter(name), (self,), {}))


def _arithmetic(apply: Callable[[Any, Any], Any], is_reflected: bool) -> Callable[..., Any]:
    """Returns an operator. Its result is new memory, so it needs no write guard and `torch.compile` can trace it."""

    def method(self: TensorLike, other: Any) -> Any:
        other = other._as_tensor() if isinstance(other, TensorLike) else other
        return apply(other, self._as_tensor()) if is_reflected else apply(self._as_tensor(), other)

    return method


def _conversion(name: str) -> Callable[..., Any]:
    """Returns a method such as `to`, which acts as a tensor's inside a forward pass and as a module's elsewhere."""

    def method(self: TensorLike, *arguments: Any, **keywords: Any) -> Any:
        if _is_inside_forward() or (name == "type" and not (arguments or keywords)):
            return call_read_only(getattr(Tensor, name), (self, *arguments), keywords)
        return getattr(nn.Module, name)(self, *arguments, **keywords)

    return disable_dynamo(method)


def _is_inside_forward() -> bool:
    """Returns whether the caller is a model's own code, which assumes that its weights are tensors."""
    return any(frame.f_code.co_name in ("forward", "_call_impl") for frame, _ in traceback.walk_stack(sys._getframe()))


def _add_tensor_methods() -> None:
    for name in _ARITHMETIC:
        setattr(TensorLike, f"__{name}__", _arithmetic(getattr(operator, name), False))
        setattr(TensorLike, f"__r{name}__", _arithmetic(getattr(operator, name), True))
    for name in ("T", "mT", "H", "mH", "data"):
        setattr(TensorLike, name, _view(name))
    for name in ("to", "type", "float", "double", "half", "bfloat16", "cpu", "cuda"):
        setattr(TensorLike, name, _conversion(name))
    special = ("getitem", "setitem", "neg", "abs", "lt", "le", "gt", "ge", "iadd", "isub", "ipow")
    public = (name for name in dir(Tensor) if not name.startswith("_") and callable(getattr(Tensor, name)))
    for name in (*(f"__{name}__" for name in special), *(name for name in public if not hasattr(TensorLike, name))):
        if name not in _ADDRESSES:
            setattr(TensorLike, name, _method(name))


_add_tensor_methods()
