"""The parts of a product's gradient that eager calls and the registered operators share."""

import sys
from typing import Any

from narrowfloat.arrays.pytrees import Node
from narrowfloat.errors import InvalidValueError
from narrowfloat.ops.operands import take_side


def needs_gradient(*arguments: Any) -> bool:
    for argument in arguments:
        if not isinstance(argument, Node) and getattr(argument, "requires_grad", False):  # a node is slow to say no
            return bool(sys.modules["torch"].is_grad_enabled())
    return False


def refuse_learning_weight(operation: str, learns: bool) -> None:
    if learns:
        raise InvalidValueError(f"{operation}: a weight gets no gradient here", "detach it, or use torch's own product")


def prepare(operation: str, w: Any, gradient: Any, x_dtype: Any) -> Any:
    """`gradient`, fit to be multiplied by `w`."""
    weight = take_side(operation, "w", w)
    if getattr(weight.value, "transform", None) is not None:
        raise InvalidValueError(
            f"{operation}: the weight is {weight} with a transform, which does not cancel in the backward direction",
            "for gradients, quantize it without one",
        )
    if gradient.dtype == x_dtype:
        return gradient
    # It has out_dtype, which may not hold the result or go with the weight.
    return gradient.to(getattr(sys.modules["torch"], "float32" if weight.dtype.is_narrow else weight.dtype.name))


def of_bias(gradient: Any, offsets: Any, shape: tuple[int, ...]) -> Any:
    """Sums the rows of each group.

    A product with a matrix of zeros and ones sums in a fixed order, but would spread NaN and infinity to the other
    groups. So those are added apart, where the order makes no difference.
    """
    import torch

    total = gradient.float()
    if offsets is not None:
        groups, n_groups = group_of_each_row(offsets, gradient), offsets.shape[0] - 1
        member, is_finite = torch.arange(n_groups, device=groups.device)[:, None] == groups, total.isfinite()
        rest = total.new_zeros(n_groups + 1, total.shape[1]).index_add(0, groups, total.where(~is_finite, 0))
        with torch.autocast(gradient.device.type, enabled=False):
            total = member.float() @ total.where(is_finite, 0) + rest[:n_groups]
    return total.sum_to_size(shape)


def group_of_each_row(offsets: Any, rows: Any) -> Any:
    """For a row that is in no group, it is the number of groups."""
    import torch

    row = torch.arange(rows.shape[0], device=rows.device)
    return ((offsets.to(rows.device)[:, None] <= row).sum(0) - 1) % offsets.shape[0]
