"""Launches Triton kernels over the tiles of a stack of matrices, and prepares their arguments."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from narrowfloat.backends.float_modes import in_default_modes
from narrowfloat.backends.gpu.runtime.device import target_of
from narrowfloat.backends.interface import Buffer, Rounding, Shape3
from narrowfloat.formats.dtypes import DType
from narrowfloat.formats.layouts import COLUMN, Tiling
from narrowfloat.formats.transforms import Hadamard
from narrowfloat.triton.compile_time import INTERPRETING, Constants

_GRID_LIMIT = 65535  # of the second and third dimensions
_UNITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Patch(NamedTuple):
    """The neighbouring values that one thread holds."""

    rows: int = 1
    columns: int = 8
    panels: int = 1  # side-by-side parts of the tile; a warp stays within one


class Tile(NamedTuple):
    """The config of a tiled kernel: the part of a matrix that one program processes, and its resources."""

    rows: int
    columns: int
    warps: int
    patches: tuple[Patch, ...] = (Patch(),)  # one for all quantized axes, or one for each
    group: int = 1  # programs run down this many tiles before moving right, which keeps transposed writes together
    registers: int | None = None  # the limit per thread


@in_default_modes  # compiling rounds constants, and its results are kept on disk
def launch(
    kernel: Any,
    grid: tuple[int, ...],
    like: Buffer,
    arguments: tuple[Any, ...],
    warps: int,
    registers: int | None = None,
    stages: int = 1,
    fuse: bool = False,
) -> Any:
    """Runs a kernel on the device of `like`, and returns Triton's compiled kernel.

    `fuse` allows FMAs, which skip roundings that the reference makes.
    """
    target = target_of(like)
    if INTERPRETING:
        with np.errstate(all="ignore"):
            return kernel[grid](*arguments)
    limit = {"maxnreg": registers} if target.capability else {}
    with torch.cuda.device(target.index):
        return kernel[grid](*arguments, num_warps=warps, num_stages=stages, enable_fp_fusion=fuse, **limit)


def launch_tiles(kernel: Any, shape: Shape3, tile: Tile, *arguments: Any) -> Callable[..., None]:
    """Runs `kernel(*arguments, batch, rows, columns, tile)`, which finds its tile with `memory.locate`.

    Returns a faster launch for the current device, whose arguments may differ only in equally aligned addresses.
    """
    batch, rows, columns = shape
    bands = batch * -(-rows // tile.rows)
    groups = -(-bands // tile.group)
    layers = -(-groups // _GRID_LIMIT)
    grid = -(-columns // tile.columns) * tile.group, -(-groups // layers), layers
    whole = rows % tile.rows == 0 and columns % tile.columns == 0
    constants = _tile_constants(tile, whole, batch > 1, tile.group * grid[1] * layers > bands)
    compiled = launch(kernel, grid, arguments[0], (*arguments, *shape, constants), tile.warps, tile.registers)
    return lambda *others: compiled[grid](*others, *shape, constants)


@cache
def _tile_constants(tile: Tile, whole: bool, batched: bool, overshoots: bool) -> Constants:
    fields = tile._asdict() | {"patches": tuple(Constants(**patch._asdict()) for patch in tile.patches)}
    return Constants(**fields, n_patches=len(tile.patches), whole=whole, batched=batched, overshoots=overshoots)


def empty(like: Buffer, shape: tuple[int, ...], dtype: DType | None = None, zeroed: bool = False) -> Buffer:
    """Allocates a buffer on the device of `like`. It is uint8 unless `dtype` is wide."""
    kind = torch.uint8 if dtype is None or dtype.is_narrow else getattr(torch, dtype.name)
    return (torch.zeros if zeroed else torch.empty)(shape, dtype=kind, device=like.device)


def unit_bytes(columns: int, bits: int, address: int = 0, run: int = 8) -> int:
    """Returns the size of the widest integer that divides both `run` packed codes and a row, aligned at `address`."""
    common = 1 if columns * bits % 8 else (run * bits | columns * bits) // 8 | address
    return common & -common


def as_units(data: Buffer, columns: int, bits: int, run: int = 8) -> tuple[Buffer, int]:
    """Returns stored rows viewed as units (integers of `unit_bytes`), and the number of units per row."""
    unit = unit_bytes(columns, bits, data.storage_offset() | data.data_ptr(), run)
    return data.view(-1).view(_UNITS[unit]), -(-columns * bits // (8 * unit))


@cache
def tiling_constants(tiling: Tiling | None, unit: int = 1) -> Constants | None:
    """Returns a tiling with its columns counted in units of `unit` bytes."""
    if tiling is None:
        return None
    terms = tuple(
        Constants(
            axis=axis,
            step=max(step // unit, 1) if axis == COLUMN else step,
            base=base // unit if stride == 1 else base,
            stride=max(stride // unit, 1),
        )
        for axis, step, base, stride in tiling.terms
    )
    return Constants(
        terms=terms,
        n_terms=len(terms),
        rows=tiling.tile[0],
        columns=tiling.tile[1] // unit,
        row_multiple=tiling.multiple[0],
        column_multiple=tiling.multiple[1] // unit,
    )


def seed_argument(rounding: Rounding, like: Buffer) -> Buffer | None:
    """Returns the seed in device memory. As an integer argument, some values would make Triton recompile."""
    if rounding.mode != "stochastic":
        return None
    if not isinstance(rounding.seed, int):
        return rounding.seed
    signed = rounding.seed - (rounding.seed >> 63 << 64)
    return torch.full((1,), signed, dtype=torch.int64, device=like.device)


def signs_argument(transform: Hadamard | None, like: Buffer) -> Buffer | None:
    """Returns the transform's sign bits in device memory, for the same reason as `seed_argument`."""
    return transform and torch.full((1,), transform.sign_bits, dtype=torch.int32, device=like.device)
