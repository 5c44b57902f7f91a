"""Passes torch's gradient through a product, to its activations and its bias."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from narrowfloat.errors import InvalidValueError
from narrowfloat.ops.operands import take_side


def needs_gradient(*arguments: Any) -> bool:
    for argument in arguments:
        if getattr(argument, "requires_grad", False):
            return bool(sys.modules["torch"].is_grad_enabled())
    return False


def with_gradient(
    operation: str,
    forward: Callable[[Any, Any], Any],
    backward: Callable[[Any], Any],
    x: Any,
    w: Any,
    bias: Any = None,
    offsets: Any = None,
) -> Any:
    """`forward(x, bias)`, where `backward(gradient)` gives the gradient of `x`."""
    if needs_gradient(w):
        raise InvalidValueError(f"{operation}: a weight gets no gradient here; detach it, or use torch's own product")

    def of_x(gradient: Any) -> Any:
        weight = take_side(operation, "w", w)
        if getattr(weight.value, "transform", None) is not None:
            raise InvalidValueError(
                f"{operation}: the weight is {weight} with a transform, which does not cancel in the backward "
                "direction; for gradients, quantize it without one"
            )
        if gradient.dtype != x.dtype:  # it has out_dtype, which may not hold the result or go with the weight
            gradient = gradient.to(
                getattr(sys.modules["torch"], "float32" if weight.dtype.is_narrow else weight.dtype.name)
            )
        return backward(gradient)

    return _function().apply(x, bias, forward, of_x, offsets)


@cache
def _function() -> Any:
    import torch

    class Product(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, x: Any, bias: Any, forward: Any, backward: Any, offsets: Any) -> Any:
            context.saved = backward, offsets, x.shape, getattr(bias, "shape", None)
            result = forward(x, bias)
            # Torch forbids changing in place a view that was made in here.
            return result.detach() if isinstance(result, torch.Tensor) else result

        @staticmethod
        def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
            backward, offsets, x_shape, bias_shape = context.saved
            of_x = of_bias = None
            if context.needs_input_grad[0]:
                of_x = backward(gradient).sum_to_size(x_shape)
            if context.needs_input_grad[1]:
                of_bias = gradient.float()
                if offsets is not None:
                    edges = torch.as_tensor(offsets, device=gradient.device)[:, None]
                    row = torch.arange(len(gradient), device=gradient.device)
                    member = (edges[:-1] <= row) & (row < edges[1:])
                    of_bias = member.float() @ of_bias.where(member.any(0)[:, None], 0)  # padding may hold NaN
                of_bias = of_bias.sum_to_size(bias_shape)
            return of_x, of_bias, None, None, None

    return Product
