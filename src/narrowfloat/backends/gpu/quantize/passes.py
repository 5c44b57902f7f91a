"""Allocates the outputs of a quantization, and launches the passes that it needs."""

import itertools
import math
from functools import lru_cache
from typing import NamedTuple

import torch

from narrowfloat.backends.gpu.quantize import heuristics
from narrowfloat.backends.gpu.quantize.blocking import blocking_constants
from narrowfloat.backends.gpu.quantize.kernels import (
    AxisBuffers,
    errors_kernel,
    maxima_kernel,
    quantize_kernel,
    tensor_scale_kernel,
)
from narrowfloat.backends.gpu.runtime.launch import (
    Tile,
    as_units,
    empty,
    launch,
    launch_tiles,
    seed_argument,
    signs_argument,
    tiling_constants,
    unit_bytes,
)
from narrowfloat.backends.interface import Buffer, Parts, QuantDesc, QuantTask
from narrowfloat.backends.tiling import tile as retile
from narrowfloat.formats.dtypes import float32
from narrowfloat.triton.compile_time import Constants


class _Setup(NamedTuple):
    """The launch settings that depend only on the descriptors."""

    tile: Tile
    config: Constants
    blocks_fit: tuple[bool, ...]
    runs: tuple[int, ...]  # for each axis, the codes that a thread packs together


def quantize(x: Buffer, tasks: list[QuantTask]) -> list[Parts]:
    shape = tasks[0].desc.shape
    tile, config, blocks_fit, runs = _setup(
        x.itemsize, *((task.desc, task.rounding.mode, task.rounding.stream, task.scales is not None) for task in tasks)
    )
    axes = [_statistics(x, task, fits) for task, fits in zip(tasks, blocks_fit, strict=True)]
    # Without a transform both axes have the same tensor scale.
    shared = all(buffers.tensor_maximum is not None and buffers.sign_bits is None for buffers in axes)
    if shared:
        axes[1:] = [buffers._replace(tensor_maximum=None) for buffers in axes[1:]]
    if any(buffers.tensor_maximum is not None or buffers.maxima is not None for buffers in axes):
        launch_tiles(maxima_kernel, shape, tile, x, tuple(axes), config)

    results: list[Parts] = []
    for i, (task, buffers) in enumerate(zip(tasks, axes, strict=True)):
        t = results[0].tensor_scale if shared and results else task.tensor_scale
        if buffers.tensor_maximum is not None:
            t = _finish_tensor_scale(buffers.tensor_maximum, task.desc)
        results.append(parts := _allocate(x, task, t))
        elements, row_units = as_units(parts.elements, *_stored_row(task.desc), runs[i])
        axes[i] = buffers._replace(
            elements=elements,
            row_units=row_units,
            scales=parts.scales if task.scales is None else task.scales,
            tensor_scale=t,
            tensor_scale_stride=int(t is not None and len(t) > 1),
            seed=seed_argument(task.rounding, x),
            tensor_maximum=None,
        )
    if any(buffers.errors is not None for buffers in axes):
        launch_tiles(errors_kernel, shape, tile, x, tuple(axes), config)
    launch_tiles(quantize_kernel, shape, tile, x, tuple(axes), config)
    return results


def tensor_scale(x: Buffer, desc: QuantDesc) -> Buffer:
    tile, config, *_ = _setup(x.itemsize, (desc, "nearest_even", 0, False))
    buffers = _statistics(x, QuantTask(desc), blocks_fit=True)
    launch_tiles(maxima_kernel, desc.shape, tile, x, (buffers,), config)
    return _finish_tensor_scale(buffers.tensor_maximum, desc)


def _stored_row(desc: QuantDesc) -> tuple[int, int]:
    """Returns the elements in a stored row, and the bits that each takes."""
    return desc.shape[1 if desc.transposed else 2], desc.scheme.element.bits if desc.packed else 8


@lru_cache(maxsize=1024)
def _setup(source_bytes: int, *axes: tuple[QuantDesc, str, int, bool]) -> _Setup:
    """Takes, for each axis: its descriptor, rounding mode and noise stream, and whether its scales are given."""
    tile = heuristics.for_quantize([desc for desc, *_ in axes], source_bytes, axes[0][1])
    has_columns = axes[-1][0].axis == -2
    configs, blocks_fit, runs = [], [], []
    for (desc, rounding, stream, given), patch in zip(axes, itertools.cycle(tile.patches)):
        blocking, fits = blocking_constants(desc, tile)
        length, bits = _stored_row(desc)
        unit, stochastic = unit_bytes(length, bits), rounding == "stochastic"
        blocks_fit.append(fits or given)
        joins_runs = bits == 6 and has_columns and not desc.layout.elements
        runs.append(max(patch.rows if desc.transposed else patch.columns, 8) if joins_runs else 8)
        configs.append(
            Constants(
                blocking=blocking,
                given=given,
                rounding=rounding,
                stream=stream if stochastic else 0,
                by_eights=stochastic and desc.shape[2] % 8 == 0,
                bits=bits,
                store_transposed=desc.transposed,
                vector=16 // unit if patch.rows > 1 else min(patch.columns // 8, 16 // unit),
                tiling=tiling_constants(desc.layout.elements, unit),
                scales_transposed=desc.scales_transposed,
                scales_tiling=tiling_constants(desc.layout.scales),
                # Tiles fill a sector a few bytes at a time, so it should stay in the L2 cache until it is complete.
                scales_eviction="evict_last" if has_columns and not desc.layout.scales else "",
                repeat=desc.layout.scales.repeat if desc.layout.scales else 1,
            )
        )
    return _Setup(tile, Constants(axes=tuple(configs), n_axes=len(configs)), tuple(blocks_fit), tuple(runs))


def _statistics(x: Buffer, task: QuantTask, blocks_fit: bool) -> AxisBuffers:
    """Allocates the zeroed buffers that the passes before the quantize kernel fill."""
    desc = task.desc

    def zeros(needed: bool, size: int, dtype: torch.dtype) -> Buffer | None:
        return torch.zeros(size, dtype=dtype, device=x.device) if needed else None

    n_scales = 0 if blocks_fit else math.prod(desc.scales_shape)
    return AxisBuffers(
        sign_bits=signs_argument(desc.transform, x),
        tensor_maximum=zeros(desc.scheme.tensor_scaled and task.tensor_scale is None, 1, torch.int32),
        maxima=zeros(not blocks_fit, n_scales, torch.int32),
        errors=zeros(not blocks_fit and desc.rule.is_search, n_scales * len(desc.rule.candidates), torch.float64),
    )


def _finish_tensor_scale(maximum: Buffer, desc: QuantDesc) -> Buffer:
    t = empty(maximum, (1,), float32)
    launch(tensor_scale_kernel, (1,), t, (maximum, t, desc.rule.tensor_divisor, desc.rule.lowest_tensor_scale), 1)
    return t


def _allocate(x: Buffer, task: QuantTask, t: Buffer | None) -> Parts:
    """Allocates the outputs. They are zeroed if they have padding, which the kernel does not write."""
    desc = task.desc
    shape, bits = desc.stored_elements_shape, _stored_row(desc)[1]
    padded = desc.layout.elements is not None and 8 * math.prod(shape) != math.prod(desc.shape) * bits
    elements = empty(x, shape, zeroed=padded)
    if task.scales is not None:
        given = task.scales.swapaxes(1, 2) if desc.scales_transposed else task.scales
        return Parts(elements, retile(given.clone(), desc.layout.scales), t)
    shape, tiling = desc.stored_scales_shape, desc.layout.scales
    padded = tiling is not None and math.prod(shape) != math.prod(desc.scales_shape) * tiling.repeat
    return Parts(elements, empty(x, shape, desc.scheme.scale, padded), t)
