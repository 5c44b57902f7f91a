"""Whether torch is tracing or transforming a call, which then cannot go straight to a kernel. It imports no torch."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Literal, TypeVar

from narrowfloat.arrays import imported, torch_wrappers
from narrowfloat.arrays.array import Array
from narrowfloat.arrays.quantized import Quantized, assemble

_Result = TypeVar("_Result")


def torch_mode(operation: str, x: Any, w: Any = None) -> Literal["traced", "transformed"] | None:
    """How torch is watching a call. `torch.jit.trace` is refused.

    It is "traced" under `torch.compile`, and for torch's operands under a dispatch mode, such as `torch.export`'s.
    It is "transformed" under `torch.func`, `torch.vmap` and forward-mode AD.

    `torch.compiler.is_compiling` would not do: it is true in every thread, and inside an operator that a tracer runs.
    """
    if not imported.has_torch():
        return None
    torch = imported.torch
    state = torch._C
    if state._are_functorch_transforms_active():
        return "transformed"
    if torch.compiler.is_dynamo_compiling():
        return "transformed" if torch.autograd.forward_ad._current_level >= 0 else "traced"
    if state._is_tracing() and (_is_torch(x) or _is_torch(w)):
        torch_wrappers.refuse_jit_trace(operation)
    if torch.autograd.forward_ad._current_level >= 0 and state._is_fwd_grad_enabled():
        return "transformed"
    if state._len_torch_dispatch_stack() and _is_torch(x) and (w is None or _is_torch(w)):
        return "traced"
    return None


def is_watched() -> bool:
    """Whether `torch_mode` could give a mode, for a caller that would rather not look at its operands yet."""
    return bool(torch_mode("", None) or (imported.has_torch() and imported.torch._C._len_torch_dispatch_stack()))


def run_eagerly(function: Callable[..., _Result], *arguments: Any, **keywords: Any) -> _Result:
    """Keeps a call out of a compiled graph, where an operator would lose its tangent."""
    # After a graph break Dynamo is not compiling, but would start again in the next function.
    if imported.torch.compiler.is_dynamo_compiling() or "torch._dynamo" in sys.modules:
        result: _Result = imported.torch.compiler.disable(function)(*arguments, **keywords)
        return result
    return function(*arguments, **keywords)


def without_transforms(function: Callable[..., _Result], *arguments: Any, **keywords: Any) -> _Result:
    """Calls a function that has no derivative on the plain tensors behind its arguments."""
    return run_eagerly(lambda: _call_on_plain_tensors(function, arguments, keywords))


def _call_on_plain_tensors(function: Callable[..., _Result], arguments: Any, keywords: dict[str, Any]) -> _Result:
    torch = imported.torch

    def plain(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(plain, value))
        return with_tensors(value, (torch_wrappers.unwrap(function.__name__, each) for each in tensors_of(value)))

    arguments, keywords = plain(arguments), {name: plain(value) for name, value in keywords.items()}
    with (
        torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack(),
        torch.autograd.forward_ad._set_fwd_grad_enabled(False),
    ):
        return function(*arguments, **keywords)


def tensors_of(value: Any) -> list[Any]:
    """The torch tensors that an operand is made of."""
    if isinstance(value, Quantized):
        return tensors_of(value.elements) + tensors_of(value.scales) + tensors_of(value.tensor_scale)
    data = value.data if isinstance(value, Array) else value
    return [data] if imported.has_torch() and isinstance(data, imported.torch.Tensor) else []


def with_tensors(value: Any, tensors: Iterator[Any]) -> Any:
    """`value` with the next of `tensors` in place of each of its own. It is the same object if they are the same."""
    if isinstance(value, Quantized):
        parts = {name: with_tensors(getattr(value, name), tensors) for name in value._CHILDREN}
        return value if all(part is getattr(value, name) for name, part in parts.items()) else assemble(value, **parts)
    if isinstance(value, Array):
        data = with_tensors(value.data, tensors)
        return value if data is value.data else replace(value, data=data)
    return next(tensors) if isinstance(value, imported.torch.Tensor) else value


def _is_torch(x: Any) -> bool:
    x = x.elements if isinstance(x, Quantized) else x
    return x.framework == "torch" if isinstance(x, Array) else isinstance(x, imported.torch.Tensor)
