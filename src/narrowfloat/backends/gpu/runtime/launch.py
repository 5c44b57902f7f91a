"""Launching a kernel over the tiles of a stack of matrices, and describing its buffers to it."""

import os
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

from narrowfloat.backends.float_modes import in_default_modes
from narrowfloat.backends.gpu.quantize.heuristics import Tile
from narrowfloat.backends.interface import Buffer, Rounding, Shape3
from narrowfloat.errors import UnavailableError
from narrowfloat.formats.dtypes import DType
from narrowfloat.formats.hardware import hardware
from narrowfloat.formats.layouts import COLUMN, Tiling
from narrowfloat.formats.transforms import Hadamard
from narrowfloat.triton.compile_time import INTERPRETING, Constants

_GRID_LIMIT = 65535  # of the second and third dimensions
_UNITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def describe() -> str:
    if INTERPRETING:
        return f"Triton {triton.__version__}'s interpreter"
    if not torch.cuda.is_available():
        raise UnavailableError(f"torch {torch.__version__} finds no GPU")
    return f"Triton {triton.__version__} on {torch.cuda.get_device_name()} ({hardware('cuda').name})"


class Target(NamedTuple):
    """A device, as the choice of a kernel sees it."""

    name: str  # as `hardware` has it, or "interpreter"
    index: int
    processors: int
    capability: int  # NVIDIA's, else 0


def target_of(buffer: Buffer) -> Target:
    if INTERPRETING:
        return Target("interpreter", -1, 4, 0)
    if not buffer.is_cuda:
        raise UnavailableError(
            "the gpu back end got data on the host", "move it to a GPU, or unset NARROWFLOAT_BACKEND"
        )
    return _target(buffer.get_device())


@cache
def _target(index: int) -> Target:
    """Triton's variable for running an earlier generation's code path holds for all our kernels."""
    name = hardware(os.environ.get("TRITON_OVERRIDE_ARCH") or index).name
    processors = torch.cuda.get_device_properties(index).multi_processor_count
    return Target(name, index, processors, int(name[3:]) if name.startswith("sm_") else 0)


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
) -> None:
    """Runs on the device of `like`. To `fuse` products into sums skips roundings that the reference makes."""
    target = target_of(like)
    if INTERPRETING:
        with np.errstate(all="ignore"):
            kernel[grid](*arguments)
        return
    limit = {"maxnreg": registers} if target.capability else {}
    with torch.cuda.device(target.index):
        kernel[grid](*arguments, num_warps=warps, num_stages=stages, enable_fp_fusion=fuse, **limit)


def launch_tiles(kernel: Any, shape: Shape3, tile: Tile, *arguments: Any) -> None:
    """Runs `kernel(*arguments, batch, rows, columns, tile)`, which finds its place with `memory.locate`."""
    batch, rows, columns = shape
    bands = batch * -(-rows // tile.rows)
    groups = -(-bands // tile.group)
    layers = -(-groups // _GRID_LIMIT)
    grid = -(-columns // tile.columns) * tile.group, -(-groups // layers), layers
    whole = rows % tile.rows == 0 and columns % tile.columns == 0
    constants = _tile_constants(tile, whole, batch > 1, tile.group * grid[1] * layers > bands)
    launch(kernel, grid, arguments[0], (*arguments, batch, rows, columns, constants), tile.warps, tile.registers)


@cache
def _tile_constants(tile: Tile, whole: bool, batched: bool, overshoots: bool) -> Constants:
    fields = tile._asdict() | {"patches": tuple(Constants(**patch._asdict()) for patch in tile.patches)}
    return Constants(**fields, n_patches=len(tile.patches), whole=whole, batched=batched, overshoots=overshoots)


def empty(like: Buffer, shape: tuple[int, ...], dtype: DType | None = None, zeroed: bool = False) -> Buffer:
    """A buffer on the device of `like`: of an ordinary float dtype, or else uint8."""
    kind = torch.uint8 if dtype is None or dtype.is_narrow else getattr(torch, dtype.name)
    return (torch.zeros if zeroed else torch.empty)(shape, dtype=kind, device=like.device)


def unit_bytes(columns: int, bits: int, address: int = 0) -> int:
    """The widest integer that tiles both a run of 8 codes and a row, and is aligned at `address`."""
    common = 1 if columns * bits % 8 else bits | columns * bits // 8 | address
    return common & -common


def as_units(data: Buffer, columns: int, bits: int) -> tuple[Buffer, int]:
    """Stored rows seen as integers of `unit_bytes`, and how many of those hold a row."""
    unit = unit_bytes(columns, bits, data.storage_offset() | data.data_ptr())
    return data.view(-1).view(_UNITS[unit]), -(-columns * bits // (8 * unit))


@cache
def tiling_constants(tiling: Tiling | None, unit: int = 1) -> Constants | None:
    """A tiling with its columns counted in units of `unit` bytes."""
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
    """The seed in device memory. As an integer argument, Triton would compile anew for some of its values."""
    if rounding.mode != "stochastic":
        return None
    if not isinstance(rounding.seed, int):
        return rounding.seed
    signed = rounding.seed - (rounding.seed >> 63 << 64)
    return torch.full((1,), signed, dtype=torch.int64, device=like.device)


def signs_argument(transform: Hadamard | None, like: Buffer) -> Buffer | None:
    """In device memory, as the seed is."""
    return transform and torch.full((1,), transform.sign_bits, dtype=torch.int32, device=like.device)
