"""How much of a matrix one program takes. The choices are fixed, from measurements on an H100; nothing autotunes."""

from typing import NamedTuple

from narrowfloat.backends.interface import Plan

_LONGEST_BLOCK = 128
_LONGEST_ROW = 32768
_SHORTEST_SIDE = 32


class Patch(NamedTuple):
    """The neighbouring values that one thread holds."""

    rows: int = 1
    columns: int = 8
    panels: int = 1  # side-by-side parts of the tile; a warp stays within one


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    patches: tuple[Patch, ...] = (Patch(),)  # one for all sides, or one for each
    group: int = 1  # programs run down this many tiles before moving right, which keeps transposed writes together
    registers: int | None = None  # per thread, at most


def _ceil_power(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _wide(columns: int, size: int, warps: int, patch_columns: int = 8) -> Tile:
    """A tile of `size` values for work along rows: wide, unless much of it would lie beyond the rows' end."""
    width = size
    while width > 256 and -columns % width * 8 > columns:
        width //= 4
    width = max(min(width, _ceil_power(columns)), _SHORTEST_SIDE)
    return Tile(size // width, width, warps, (Patch(1, patch_columns),))


def for_cast(columns: int) -> Tile:
    return _wide(columns, 4096, 4)


def for_decode(columns: int) -> Tile:
    return _wide(columns, 2048, 4)


def for_dequantize(plan: Plan) -> Tile:
    return Tile(32, 128, 4) if plan.transform and plan.axis == -2 else for_decode(plan.shape[2])


def for_quantize(plans: list[Plan]) -> Tile:
    """Holds whole blocks where that is practical. Otherwise their maxima take a pass of their own."""
    plan = plans[-1]
    scheme, columns = plan.scheme, plan.shape[2]
    across, along = scheme.block
    if plan.axis == -2:
        if plan.transform or plan.rule.is_search:
            return Tile(128, 64, 8, (Patch(1, 16), Patch(16, 2))[-len(plans) :], group=8)
        return Tile(128, 128, 8, (Patch(8, 8, panels=2),), group=8, registers=128)
    if across == 1 and along is None and columns <= _LONGEST_ROW:
        width = max(_ceil_power(columns), _SHORTEST_SIDE)
        return Tile(max(4096 // width, 1), width, max(width // 2048, 4), (Patch(1, 16),))
    if across and 1 < across <= _LONGEST_BLOCK:
        return Tile(max(_ceil_power(across), 32), 128, 8 if across > 32 else 4, (Patch(1, 16),))
    if scheme.element.bits == 6:
        return _wide(columns, 1024, 1, 16)
    return _wide(columns, 2048 if plan.rule.is_search else 4096, 4, 16)
