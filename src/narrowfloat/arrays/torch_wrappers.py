"""Torch tensors that stand for others under `torch.func`, `torch.vmap` or `torch.jit.trace`.

A kernel reads memory, which these transforms do not see. Call these functions only once torch has been imported.
"""

import sys
from typing import Any

from narrowfloat.errors import InvalidTypeError


def layers(tensor: Any) -> list[Any]:
    """`tensor`, and then what each of `torch.func`'s wrappers holds. The last one has the memory."""
    functorch, found = sys.modules["torch"]._C._functorch, [tensor]
    while functorch.is_functorch_wrapped_tensor(found[-1]):
        found.append(functorch.get_unwrapped(found[-1]))
    return found


def is_batched(tensor: Any) -> bool:
    return any(map(sys.modules["torch"]._C._functorch.is_batchedtensor, layers(tensor)))


def unwrap(operation: str, tensor: Any) -> Any:
    """The tensor that holds the values of `tensor`, without the wrappers that track derivatives."""
    functorch = sys.modules["torch"]._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor):
        if functorch.is_batchedtensor(tensor):
            raise InvalidTypeError(
                f"{operation}: torch.vmap cannot batch this call, whose input has the shape {tuple(tensor.shape)}",
                "call it outside vmap, on the whole batch or on each sample",
            )
        if functorch.is_functionaltensor(tensor):
            raise functionalize_error(operation)
        tensor = functorch.get_unwrapped(tensor)
    return tensor


def functionalize_error(operation: str) -> InvalidTypeError:
    return InvalidTypeError(f"{operation}: torch.func.functionalize cannot follow this call", "use torch.export")


def refuse_jit_trace(operation: str) -> None:
    if sys.modules["torch"]._C._is_tracing():
        raise InvalidTypeError(
            f"{operation}: torch.jit.trace would record the result as a constant", "use torch.export or torch.compile"
        )
