"""Whether a call is being traced by torch, and so must go through a registered operator. It imports no framework."""

from typing import Any

from narrowfloat.arrays import imported
from narrowfloat.arrays.array import Array
from narrowfloat.arrays.quantized import Quantized


def is_traced(x: Any, w: Any = None) -> bool:
    """True under `torch.compile`, and for torch's operands under a dispatch mode, such as `torch.export`'s.

    `torch.compiler.is_compiling` would not do: it is true in every thread, and inside an operator that a tracer runs.
    """
    if not imported.has_torch():
        return False
    torch = imported.torch
    if torch.compiler.is_dynamo_compiling():
        return True
    return torch._C._len_torch_dispatch_stack() > 0 and _is_torch(x) and (w is None or _is_torch(w))


def is_tracing() -> bool:
    """Whether `is_traced` could be true, for a caller that would rather not look at its operands yet."""
    if not imported.has_torch():
        return False
    return bool(imported.torch.compiler.is_dynamo_compiling() or imported.torch._C._len_torch_dispatch_stack())


def _is_torch(x: Any) -> bool:
    x = x.elements if isinstance(x, Quantized) else x
    return x.framework == "torch" if isinstance(x, Array) else isinstance(x, imported.torch.Tensor)
