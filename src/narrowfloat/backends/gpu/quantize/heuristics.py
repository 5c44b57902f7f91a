"""How much of a matrix one program takes. The choices are fixed, from measurements on an H100; nothing autotunes."""

from typing import NamedTuple

from narrowfloat.backends.interface import QuantDesc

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
    return _wide(columns, 2048, 4)


def for_dequantize(desc: QuantDesc, columns: int) -> Tile:
    return Tile(32, 128, 4) if desc.transform and desc.axis == -2 else for_cast(columns)


def for_quantize(descs: list[QuantDesc], light: bool) -> Tile:
    """Holds whole blocks where that is practical. Otherwise their maxima take a pass of their own.

    `light` if the values have 16 bits and are rounded to nearest even, which takes the fewest registers.
    """
    desc = descs[-1]
    scheme, columns = desc.scheme, desc.shape[2]
    across, along = scheme.block
    if desc.axis == -2:
        return _for_columns(descs, light)
    if across == 1 and along is None and columns <= _LONGEST_ROW:
        width = max(_ceil_power(columns), _SHORTEST_SIDE)
        return Tile(max(4096 // width, 1), width, max(width // 2048, 4), (Patch(1, 16),))
    if across and 1 < across <= _LONGEST_BLOCK:
        return Tile(max(_ceil_power(across), 32), 128, 8 if across > 32 else 4, (Patch(1, 16),))
    if scheme.element.bits == 6:
        return _wide(columns, 1024, 1, 16)
    return _wide(columns, 2048 if desc.rule.is_search else 4096, 4, 16)


def _for_columns(descs: list[QuantDesc], light: bool) -> Tile:
    """Row-major scales are written a few bytes at a time, which costs the more the smaller the tile."""
    desc = descs[-1]
    scheme = desc.scheme
    short_blocks = all(side and side <= 32 for side in scheme.block)
    if desc.transform or desc.rule.is_search or not light:
        # These would not fit in registers for both sides at once, so the second takes the tile anew from the L1 cache.
        return Tile(128, 64 if short_blocks else 128, 8, (Patch(1, 16), Patch(16, 2))[-len(descs) :], group=16)
    if short_blocks and scheme.scale.signed:  # bound by arithmetic
        return Tile(128, 64, 4, (Patch(8, 8),), group=16, registers=128)
    if desc.layout.scales:
        return Tile(64, 128, 4, (Patch(8, 8, panels=2),), group=16)
    if short_blocks and scheme.element.bits == 4:
        return Tile(128, 128, 4, (Patch(8, 16),), group=32)
    return Tile(128, 128, 8, (Patch(8, 8, panels=2),), group=32, registers=128)
