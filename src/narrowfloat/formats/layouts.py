"""Where bytes sit in memory. Each hardware layout is a tiling of a byte matrix, described by its address digits."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from narrowfloat.errors import InvalidValueError, check_exact_choice
from narrowfloat.formats.schemes import Scheme

ROW, COLUMN = 0, 1


@dataclass(frozen=True)
class Tiling:
    """A byte matrix, padded with zeros and cut into tiles that follow each other in row-major order.

    Attributes:
        digits: the address within a tile, most significant digit first. (axis, step, base) is the digit
            `index[axis] // step % base`.
        multiple: what the rows and the columns are padded to multiples of.
        repeat: how many times each row is stored. Hardware wants a scale for every row of a block.
    """

    digits: tuple[tuple[int, int, int], ...]
    multiple: tuple[int, int]
    repeat: int = 1

    @cached_property
    def tile(self) -> tuple[int, int]:
        rows, columns = (math.prod(base for on, _, base in self.digits if on == axis) for axis in (ROW, COLUMN))
        return rows, columns

    def padded(self, rows: int, columns: int) -> tuple[int, int]:
        """Returns the shape in which a matrix is stored."""
        rows *= self.repeat
        return rows + -rows % self.multiple[ROW], columns + -columns % self.multiple[COLUMN]

    @cached_property
    def terms(self) -> tuple[tuple[int, int, int, int], ...]:
        """The (axis, step, base, stride in bytes) of each digit."""
        return tuple(
            (*digit, math.prod(base for _, _, base in self.digits[i + 1 :])) for i, digit in enumerate(self.digits)
        )


@dataclass(frozen=True)
class Layout:
    """The tilings of a quantized matrix whose blocks run along its rows. None is row-major."""

    name: str
    scales: Tiling | None = None
    elements: Tiling | None = None


_CUBLAS_SCALES = Tiling(((ROW, 1, 32), (ROW, 32, 4), (COLUMN, 1, 4)), multiple=(128, 4))
_AITER_SCALES = Tiling(((COLUMN, 1, 4), (ROW, 1, 16), (COLUMN, 4, 2), (ROW, 16, 2)), multiple=(256, 8))
_AITER_WEIGHTS = Tiling(((ROW, 1, 16), (COLUMN, 1, 16)), multiple=(16, 32))

TILINGS = {"cublas_scales": _CUBLAS_SCALES, "aiter_scales": _AITER_SCALES, "aiter_elements": _AITER_WEIGHTS}
"""The tilings, by the names that stored files use."""

PLAIN = Layout("plain")
LAYOUTS = {
    layout.name: layout
    for layout in (
        PLAIN,
        Layout("cublas", _CUBLAS_SCALES),
        Layout("aiter", _AITER_SCALES, _AITER_WEIGHTS),
        Layout("aiter_scales", _AITER_SCALES),
    )
}


def parse_layout(operation: str, name: object, scheme: Scheme, ndim: int, axis: int) -> Layout:
    """Returns the layout for a tensor of this scheme, blocked along the negative `axis`."""
    layout = LAYOUTS[check_exact_choice(operation, "layout", name, LAYOUTS)]
    if layout.scales is None:
        return layout
    across, along = scheme.block
    if (
        not scheme.scale.is_narrow
        or scheme.signed_scales
        or not along
        or not across
        or layout.scales.multiple[ROW] % across
    ):
        raise InvalidValueError(
            f"{operation}: the {name} layout holds one byte of scale per block, as MX and NVFP4 have, "
            f"and {scheme} does not fit it",
            "use layout='plain'",
        )
    if ndim < 2 or axis < -2:
        raise InvalidValueError(
            f"{operation}: the {name} layout is for matrices blocked along one of their last two axes, "
            f"not axis {axis} of {ndim}",
            "reshape the tensor or use layout='plain'",
        )
    return layout if across == 1 else replace(layout, scales=replace(layout.scales, repeat=across))
