"""A grouped GEMM on rows that are not sorted by expert. For a few tokens, sorting would take longer than the GEMM."""

from typing import Any

from narrowfloat.backends.interface import Buffer
from narrowfloat.ops.eager import gemm
from narrowfloat.ops.eager.caches import WeightCache, is_readable, linear_key
from narrowfloat.ops.eager.operands import is_cached
from narrowfloat.torch_internals import torch_mode

MAX_ROWS = 32  # each row reads its expert's weight anew

_LAUNCHES = WeightCache()


def indexed_linear(x: Any, w: Any, bias: Any, experts: Any, row_weights: Any = None) -> Buffer | None:
    """Multiplies each token by each of its experts. Returns [tokens, k, N], or None if no kernel can.

    Args:
        x: a tensor [tokens, k, K], or [tokens, K] if all of a token's experts have the same input.
        w: the weights [experts, N, K].
        bias: a tensor [experts, N], or None.
        experts: integers [tokens, k]. One that is out of range gives zeros.
        row_weights: a tensor [tokens, k] that multiplies the results, or None.
    """
    if not x.is_cuda or torch_mode("grouped_linear", x, w) or not (key := linear_key(x, bias, experts)):
        return None
    shape = experts.shape
    if len(shape) != 2 or not 0 < experts.numel() <= MAX_ROWS or x.shape[:-1] not in (shape, shape[:1]):
        return None
    if row_weights is not None:
        is_float = row_weights.is_floating_point() and row_weights.itemsize in (2, 4)
        if not (
            is_float and is_readable(row_weights) and row_weights.shape == shape and row_weights.device == x.device
        ):
            return None
    launches = _LAUNCHES.find_or_add(w)
    if key not in launches:
        launches[key] = _bind(x, w, bias, experts)
    return launch(x, bias, experts, row_weights) if (launch := launches[key]) else None


def _bind(x: Any, w: Any, bias: Any, experts: Any) -> Any:
    """Checks the arguments as those of a `grouped_linear`, whose kernel also takes unsorted rows."""
    if experts.itemsize < 4:
        return None
    call = gemm.check("grouped_linear", x.flatten(0, -2), w, bias, experts.new_zeros(w.shape[0] + 1))
    adapter, description = gemm.to_gemm(call)
    bind = getattr(adapter.backend, "bind_indexed", None)
    return bind(description) if bind and is_cached(call.w) else None
