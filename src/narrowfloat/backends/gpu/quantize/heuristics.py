"""Chooses the quantize kernels' tiles. The choices are fixed, from measurements on an H100: nothing autotunes."""

from narrowfloat.backends.gpu.runtime.launch import Patch, Tile
from narrowfloat.backends.interface import QuantDesc

_LONGEST_BLOCK = 128
_LONGEST_ROW = 32768
_SHORTEST_SIDE = 32


def _next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _wide(columns: int, size: int, warps: int, patch_columns: int = 8) -> Tile:
    """Returns a tile of `size` values that is as wide as it can be without overhanging the rows by much."""
    width = size
    while width > 256 and -columns % width * 8 > columns:
        width //= 4
    width = max(min(width, _next_power_of_2(columns)), _SHORTEST_SIDE)
    return Tile(rows=size // width, columns=width, warps=warps, patches=(Patch(1, patch_columns),))


def for_cast(columns: int) -> Tile:
    return _wide(columns, 2048, 4)


def for_dequantize(desc: QuantDesc, columns: int) -> Tile:
    return Tile(rows=32, columns=128, warps=4) if desc.transform and desc.axis == -2 else for_cast(columns)


def for_quantize(descs: list[QuantDesc], source_bytes: int, rounding: str) -> Tile:
    """Chooses a tile that holds whole blocks if that is practical. Otherwise their maxima need a separate pass."""
    desc = descs[-1]
    scheme, columns = desc.scheme, desc.shape[2]
    across, along = scheme.block
    if desc.axis == -2:
        return _for_columns(descs, source_bytes, rounding)
    if across == 1 and along is None and columns <= _LONGEST_ROW:
        width = max(_next_power_of_2(columns), _SHORTEST_SIDE)
        return Tile(rows=max(4096 // width, 1), columns=width, warps=max(width // 2048, 4), patches=(Patch(1, 16),))
    if across and 1 < across <= _LONGEST_BLOCK:
        return Tile(
            rows=max(_next_power_of_2(across), 32), columns=128, warps=8 if across > 32 else 4, patches=(Patch(1, 16),)
        )
    if scheme.element.bits == 6:
        return _wide(columns, 1024, 1, 16)
    return _wide(columns, 2048 if desc.rule.is_search else 4096, 4, 16)


def _for_columns(descs: list[QuantDesc], source_bytes: int, rounding: str) -> Tile:
    """Chooses a tile for axis -2. Row-major scales are written a few bytes at a time, which favours large tiles."""
    desc = descs[-1]
    scheme = desc.scheme
    short_blocks = all(side and side <= 32 for side in scheme.block)
    if short_blocks and rounding == "stochastic":  # small tiles leave registers for the random bits
        if source_bytes == 2 and not (desc.transform or scheme.scale.signed):
            patches = (Patch(1, 32), Patch(16, 4))[-len(descs) :]
            return Tile(rows=64, columns=64, warps=2, patches=patches, group=32, registers=128)
        return Tile(rows=64, columns=64, warps=4, patches=(Patch(1, 16), Patch(16, 2))[-len(descs) :], group=32)
    if desc.transform or desc.rule.is_search or source_bytes > 2 or rounding != "nearest_even":
        # Both axes would not fit in registers at once, so the second reloads the tile from the L1 cache.
        patches = (Patch(1, 16), Patch(16, 2))[-len(descs) :]
        return Tile(rows=128, columns=64 if short_blocks else 128, warps=8, patches=patches, group=16)
    if short_blocks and scheme.scale.signed:  # bound by arithmetic
        if len(descs) == 2 and scheme.block[0] == 1:
            return Tile(rows=64, columns=128, warps=4, patches=(Patch(1, 16), Patch(16, 4)), group=8)
        return Tile(rows=128, columns=64, warps=4, patches=(Patch(8, 8),), group=16, registers=128)
    if short_blocks and scheme.element.bits == 6 and desc.transposed:  # 128 codes fill three memory sectors
        return Tile(rows=128, columns=128, warps=8, patches=(Patch(1, 32), Patch(16, 4))[-len(descs) :], group=32)
    if desc.layout.scales:
        return Tile(rows=64, columns=128, warps=4, patches=(Patch(8, 8, panels=2),), group=16)
    if short_blocks and scheme.element.bits == 4:
        return Tile(rows=128, columns=128, warps=4, patches=(Patch(8, 16),), group=32)
    return Tile(rows=128, columns=128, warps=8, patches=(Patch(8, 8, panels=2),), group=32, registers=128)
