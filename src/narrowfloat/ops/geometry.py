"""Sees a tensor of any rank, blocked along any axis, as the stack of matrices that a back end works on."""

import math
from functools import lru_cache

from narrowfloat.backends import buffers
from narrowfloat.backends.interface import Buffer, QuantDesc, Shape3
from narrowfloat.formats.layouts import PLAIN, Layout
from narrowfloat.formats.rules import parse_rule
from narrowfloat.formats.schemes import Scheme
from narrowfloat.formats.transforms import Hadamard


def as_stack(shape: tuple[int, ...], axis: int) -> Shape3:
    """Reshaping to this keeps the elements' order, and makes `axis` one of the last two."""
    if axis < -2:
        return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    rows, columns = (1, 1, *shape)[-2:]
    return math.prod(shape[:-2]), rows, columns


def has_split_blocks(scheme: Scheme, axis: int) -> bool:
    """Whether blocks span `axis` and the last axis with others in between, so that no stack holds them whole."""
    return axis < -2 and scheme.block[0] != 1 and scheme.block != (None, None)


def spread_split_scales(scales: Buffer, scheme: Scheme, shape: tuple[int, ...]) -> Buffer:
    """The scales of split blocks, repeated for each index of the last axis, as `make_plan` expects them."""
    return buffers.repeat(scales, min(scheme.block[0] or shape[-1], shape[-1]), -1)[..., : shape[-1]]


def scales_are_per_matrix(scales_shape: tuple[int, ...], axis: int) -> bool:
    """The `per_matrix` of `make_plan`, for scales that exist already."""
    return axis >= -2 and math.prod(scales_shape[:-2]) > 1


@lru_cache(maxsize=1024)
def make_plan(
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
    """`per_matrix` gives a tensor-wide scheme one scale for each leading index."""
    stack = batch, rows, columns = as_stack(shape, axis)
    across, along = (1, scheme.block[1]) if has_split_blocks(scheme, axis) else scheme.block
    height, width = (across, along) if axis == -1 else (along, across)
    depth = batch if scheme.block == (None, None) and not per_matrix else 1
    block = depth, height or rows, width or columns
    checked_rule = parse_rule("quantize", scheme, rule)
    return QuantDesc(scheme, stack, max(axis, -2), block, checked_rule, packed, transposed, layout, transform)


def stack_can_pack(scheme: Scheme, shape: tuple[int, ...], axis: int) -> bool:
    """Whether the stack's packed rows are the tensor's. They are not where it joins rows that end mid-byte."""
    return axis >= -2 or shape[-1] * scheme.element.bits % 8 == 0
