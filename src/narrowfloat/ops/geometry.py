"""Shapes: of a matmul's result, and of a tensor viewed as the stack of matrices that a back end works on."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

from narrowfloat.backends import buffers
from narrowfloat.backends.interface import Buffer, QuantDesc, Shape3
from narrowfloat.formats.layouts import PLAIN, Layout
from narrowfloat.formats.rules import parse_rule
from narrowfloat.formats.schemes import Scheme
from narrowfloat.formats.transforms import Hadamard


def gemm_shape(
    operation: str, x: Sequence[int], w: Sequence[int], broadcast: Callable[..., Sequence[int]]
) -> tuple[int, ...]:
    """Returns the shape of a matmul's result. `broadcast` is NumPy's `broadcast_shapes`, or torch's for symbols."""
    if operation != "matmul":
        return (*x[:-1], w[-2])
    batch = broadcast(x[:-2], w[:-2]) if len(w) > 2 else x[:-2]
    return (*batch, *x[-2:-1], *w[1:][-1:])


def as_stack(shape: tuple[int, ...], axis: int) -> Shape3:
    """Returns a 3-D shape that keeps the order of the elements and makes `axis` one of the last two axes."""
    if axis < -2:
        return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    rows, columns = (1, 1, *shape)[-2:]
    return math.prod(shape[:-2]), rows, columns


def has_split_blocks(scheme: Scheme, axis: int) -> bool:
    """Returns whether 2-D blocks span two axes that are not adjacent, so that no stack holds them whole."""
    return axis < -2 and scheme.block[0] != 1 and scheme.block != (None, None)


def spread_split_scales(scales: Buffer, scheme: Scheme, shape: tuple[int, ...]) -> Buffer:
    """Repeats the scales of split blocks for each index of the last axis, as `make_desc` expects."""
    return buffers.repeat(scales, min(scheme.block[0] or shape[-1], shape[-1]), -1)[..., : shape[-1]]


def scales_are_per_matrix(scales_shape: tuple[int, ...], axis: int) -> bool:
    """Returns the `per_matrix` argument of `make_desc` for existing scales of this shape."""
    return axis >= -2 and math.prod(scales_shape[:-2]) > 1


@lru_cache(maxsize=1024)
def make_desc(
    scheme: Scheme,
    shape: tuple[int, ...],
    axis: int,
    rule: str | None = None,
    transform: Hadamard | None = None,
    *,
    packed: bool = True,
    transposed: bool = False,
    layout: Layout = PLAIN,
    per_matrix: bool = False,
) -> QuantDesc:
    """Describes a tensor to a back end. `per_matrix` gives a per-tensor scheme one scale per leading index."""
    stack = batch, rows, columns = as_stack(shape, axis)
    across, along = (1, scheme.block[1]) if has_split_blocks(scheme, axis) else scheme.block
    height, width = (across, along) if axis == -1 else (along, across)
    depth = batch if scheme.block == (None, None) and not per_matrix else 1
    block = depth, height or rows, width or columns
    checked_rule = parse_rule("quantize", scheme, rule)
    return QuantDesc(scheme, stack, max(axis, -2), block, checked_rule, packed, transposed, layout, transform)


def stack_can_pack(scheme: Scheme, shape: tuple[int, ...], axis: int) -> bool:
    """Returns whether the stack's packed rows are the tensor's, which fails if it joins rows that end mid-byte."""
    return axis >= -2 or shape[-1] * scheme.element.bits % 8 == 0
