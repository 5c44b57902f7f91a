"""Allocates for the quantize kernels and launches the passes that a plan needs."""

import itertools
import math
from functools import lru_cache
from typing import NamedTuple

import torch

from narrowfloat.backends.gpu import tiles
from narrowfloat.backends.gpu.blocking import blocking_constants
from narrowfloat.backends.gpu.launch import (
    as_units,
    empty,
    launch,
    launch_tiles,
    seed_argument,
    signs_argument,
    tiling_constants,
    unit_bytes,
)
from narrowfloat.backends.gpu.quantize_kernels import (
    Side,
    errors_kernel,
    maxima_kernel,
    quantize_kernel,
    tensor_scale_kernel,
)
from narrowfloat.backends.interface import Buffer, Job, Parts, Plan
from narrowfloat.backends.tiling import tile as retile
from narrowfloat.formats.dtypes import float32
from narrowfloat.triton.compile_time import Constants


class _Setup(NamedTuple):
    """What follows from the plans alone."""

    tile: tiles.Tile
    recipe: Constants
    blocks_fit: tuple[bool, ...]


def quantize(x: Buffer, jobs: list[Job]) -> list[Parts]:
    shape = jobs[0].plan.shape
    tile, recipe, blocks_fit = _setup(
        x.itemsize, *((job.plan, job.rounding.mode, job.rounding.stream, job.scales is not None) for job in jobs)
    )
    sides = [_statistics(x, job, fits) for job, fits in zip(jobs, blocks_fit, strict=True)]
    # Without a transform both sides have the same tensor scale.
    shared = all(side.tensor_maximum is not None and side.sign_bits is None for side in sides)
    if shared:
        sides[1:] = [side._replace(tensor_maximum=None) for side in sides[1:]]
    if any(side.tensor_maximum is not None or side.maxima is not None for side in sides):
        launch_tiles(maxima_kernel, shape, tile, x, tuple(sides), recipe)

    results: list[Parts] = []
    for i, (job, side) in enumerate(zip(jobs, sides, strict=True)):
        t = results[0].tensor_scale if shared and results else job.tensor_scale
        if side.tensor_maximum is not None:
            t = _finish_tensor_scale(side.tensor_maximum, job.plan)
        results.append(parts := _allocate(x, job, t))
        elements, row_units = as_units(parts.elements, *_stored_row(job.plan))
        sides[i] = side._replace(
            elements=elements,
            row_units=row_units,
            scales=parts.scales if job.scales is None else job.scales,
            tensor_scale=t,
            tensor_scale_stride=int(t is not None and len(t) > 1),
            seed=seed_argument(job.rounding, x),
            tensor_maximum=None,
        )
    if any(side.errors is not None for side in sides):
        launch_tiles(errors_kernel, shape, tile, x, tuple(sides), recipe)
    launch_tiles(quantize_kernel, shape, tile, x, tuple(sides), recipe)
    return results


def tensor_scale(x: Buffer, plan: Plan) -> Buffer:
    tile, recipe, _ = _setup(x.itemsize, (plan, "nearest_even", 0, False))
    side = _statistics(x, Job(plan), blocks_fit=True)
    launch_tiles(maxima_kernel, plan.shape, tile, x, (side,), recipe)
    return _finish_tensor_scale(side.tensor_maximum, plan)


def _stored_row(plan: Plan) -> tuple[int, int]:
    """The elements in a stored row, and the bits that each takes."""
    return plan.shape[1 if plan.transposed else 2], plan.scheme.element.bits if plan.packed else 8


@lru_cache(maxsize=1024)
def _setup(source_bytes: int, *sides: tuple[Plan, str, int, bool]) -> _Setup:
    """Each side is a plan, a rounding mode, a noise stream, and whether its scales are given."""
    light = source_bytes == 2 and sides[0][1] == "nearest_even"
    tile = tiles.for_quantize([side[0] for side in sides], light)
    has_columns = sides[-1][0].axis == -2
    recipe, blocks_fit = [], []
    for (plan, rounding, stream, given), patch in zip(sides, itertools.cycle(tile.patches)):
        blocking, fits = blocking_constants(plan, tile)
        length, bits = _stored_row(plan)
        unit, stochastic = unit_bytes(length, bits), rounding == "stochastic"
        blocks_fit.append(fits or given)
        recipe.append(
            Constants(
                blocking=blocking,
                given=given,
                rounding=rounding,
                stream=stream if stochastic else 0,
                by_eights=stochastic and plan.shape[2] % 8 == 0,
                bits=bits,
                transposed=plan.transposed,
                vector=16 // unit if patch.rows > 1 else min(patch.columns // 8, 16 // unit),
                tiling=tiling_constants(plan.layout.elements, unit),
                scales_transposed=plan.scales_transposed,
                scales_tiling=tiling_constants(plan.layout.scales),
                # Where tiles fill a sector a few bytes at a time, it must stay in the L2 cache until it is whole.
                scales_eviction="evict_last" if has_columns and not plan.layout.scales else "",
                repeat=plan.layout.scales.repeat if plan.layout.scales else 1,
            )
        )
    return _Setup(tile, Constants(sides=tuple(recipe), n_sides=len(recipe)), tuple(blocks_fit))


def _statistics(x: Buffer, job: Job, blocks_fit: bool) -> Side:
    """The zeroed buffers that the passes before quantizing fill."""
    plan = job.plan

    def zeros(needed: bool, size: int, dtype: torch.dtype) -> Buffer | None:
        return torch.zeros(size, dtype=dtype, device=x.device) if needed else None

    n_scales = 0 if blocks_fit else math.prod(plan.scales_shape)
    return Side(
        sign_bits=signs_argument(plan.transform, x),
        tensor_maximum=zeros(plan.scheme.tensor_scaled and job.tensor_scale is None, 1, torch.int32),
        maxima=zeros(not blocks_fit, n_scales, torch.int32),
        errors=zeros(not blocks_fit and plan.rule.is_search, n_scales * len(plan.rule.candidates), torch.float64),
    )


def _finish_tensor_scale(maximum: Buffer, plan: Plan) -> Buffer:
    t = empty(maximum, (1,), float32)
    launch(tensor_scale_kernel, (1,), t, (maximum, t, plan.rule.tensor_divisor, plan.rule.lowest_tensor_scale), 1)
    return t


def _allocate(x: Buffer, job: Job, t: Buffer | None) -> Parts:
    """Outputs with their padding, which the kernel does not write, already zero."""
    plan = job.plan
    shape, bits = plan.stored_elements_shape, _stored_row(plan)[1]
    padded = plan.layout.elements is not None and 8 * math.prod(shape) != math.prod(plan.shape) * bits
    elements = empty(x, shape, zeroed=padded)
    if job.scales is not None:
        given = job.scales.swapaxes(1, 2) if plan.scales_transposed else job.scales
        return Parts(elements, retile(given.clone(), plan.layout.scales), t)
    shape, tiling = plan.stored_scales_shape, plan.layout.scales
    padded = tiling is not None and math.prod(shape) != math.prod(plan.scales_shape) * tiling.repeat
    return Parts(elements, empty(x, shape, plan.scheme.scale, padded), t)
