"""Compiles and launches the CUDA GEMMs."""

import math
from array import array
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch

from narrowfloat.backends.gpu.gemm.cuda.configs import Config, Sm90TmaConfig
from narrowfloat.backends.gpu.gemm.cuda.heuristics import MAX_INDEXED_ROWS, choose_config
from narrowfloat.backends.gpu.gemm.cuda.parameters import Arguments, TensorMaps
from narrowfloat.backends.gpu.gemm.cuda.weights import CHUNK, WeightDesc, describe_weight
from narrowfloat.backends.gpu.runtime import nvrtc, tma
from narrowfloat.backends.gpu.runtime.arguments import (
    TORCH_TYPES,
    TYPES,
    address_of,
    declare,
    descriptor_slice,
    pack,
    scalar_index,
)
from narrowfloat.backends.gpu.runtime.device import Target
from narrowfloat.backends.interface import Buffer, Gemm
from narrowfloat.torch_internals import current_cuda_stream, empty_strided_cuda

_MAX_PLANS = 64  # for each weight

# These parameters change from one call to the next.
_X, _PACKED_X, _BIAS, _OUT, _OFFSETS, _REPEATS, _ROW_WEIGHTS, _ROW_WEIGHTS_TYPE = (
    scalar_index(Arguments, name)
    for name in ("x", "packed_x", "bias", "out", "offsets", "repeats", "row_weights", "row_weights_type")
)
_M, _X_MAP = scalar_index(Arguments, "M"), descriptor_slice(Arguments, TensorMaps, "x")


def macros(config: Config, w: WeightDesc, x_dtype: torch.dtype) -> dict[str, object]:
    return {
        "ARGUMENT_FIELDS": declare(Arguments),
        "TENSOR_MAP_FIELDS": declare(TensorMaps),
        "BITS": w.bits,
        "ONE_TOKEN": 0,
        "RAGGED_K": int(w.k % CHUNK > 0),
        "X_TYPE": TORCH_TYPES[x_dtype],
        "SCALE_TYPE": TYPES.index(w.scale.name),
        **config.macros(w),
    }


def paths(files: tuple[str, ...]) -> tuple[Path, ...]:
    return tuple(Path(__file__).with_name(name) for name in ("common.cuh", *files))


def kernel_name(gemm: Gemm, target: Target) -> str | None:
    config = _config(gemm, target)
    return f"CUDA, {config.label}" if config else None


def matmul(gemm: Gemm, target: Target) -> Buffer:
    return BoundGemm(gemm, target).run(gemm.x.parts.elements[0], gemm.bias, gemm.offsets)


class _Plan(NamedTuple):
    """How to multiply by an x of one shape."""

    m: int
    out_shape: tuple[int, ...]
    out_strides: tuple[int, ...]
    words: "array[int]"
    launches: list[nvrtc.Launch]
    x_box: tma.Box | None
    scratch_bytes: int


class BoundGemm:
    """A GEMM that can be repeated on any number of rows, with all that depends only on the weight already packed.

    Its arguments must be contiguous, on the current device, and like those of `gemm` apart from x's leading axes.
    """

    def __init__(self, gemm: Gemm, target: Target, max_rows: float = math.inf) -> None:
        (codes, scales, t), bias, offsets = gemm.w.parts, gemm.bias, gemm.offsets
        w = gemm.w.desc and describe_weight(gemm.w.desc)
        assert w
        self._w, self._target, self._max_rows, self._keep_alive = w, target, max_rows, gemm.w.parts
        self._x_dtype, self._dtype = gemm.x.parts.elements.dtype, getattr(torch, gemm.out.name)
        self._is_grouped, self._empty = offsets is not None, empty_strided_cuda()
        self._plans: dict[tuple[int, ...], _Plan] = {}
        self._words: dict[Config, array[int]] = {}
        self._arguments = Arguments(
            codes=codes.data_ptr(),
            scales=scales.data_ptr(),
            tensor_scale=address_of(t),
            bias_type=0 if bias is None else TORCH_TYPES[bias.dtype],
            bias_stride=w.n if bias is not None and bias.shape[0] > 1 else 0,
            offsets_type=0 if offsets is None else TORCH_TYPES[offsets.dtype],
            out_type=TORCH_TYPES[self._dtype],
            tensor_scale_stride=int(t is not None and t.shape[0] > 1),
            N=w.n,
            K=w.k,
            groups=w.groups,
            scale_group_stride=w.scale_group_stride,
            scale_row_stride=w.scale_row_stride,
            scale_row_shift=w.scale_row_shift,
            scale_k_shift=w.scale_k_shift,
        )

    def run(self, x: Buffer, bias: Buffer, offsets: Buffer = None) -> Buffer | None:
        """Returns None if another implementation should take this many rows."""
        if (plan := self._plans.get(x.shape) or self._plan(x.shape)) is None:
            return None
        m, out_shape, out_strides, words, launches, x_box, scratch_bytes = plan
        out, words = self._empty(out_shape, out_strides, self._dtype), words[:]
        words[_X], words[_OUT] = x.data_ptr(), out.data_ptr()
        if x_box:
            words[_X_MAP] = tma.describe(words[_X], m, 2 * self._w.k, x_box)
        elif scratch_bytes:
            scratch = self._empty((scratch_bytes,), (1,), torch.uint8)
            words[_PACKED_X] = scratch.data_ptr()
        if bias is not None:
            words[_BIAS] = bias.data_ptr()
        if offsets is not None:
            words[_OFFSETS] = offsets.data_ptr()
        stream = current_cuda_stream(self._target.index)
        for launch in launches:
            launch(stream, words)
        return out

    def run_indexed(self, x: Buffer, bias: Buffer, experts: Buffer, row_weights: Buffer) -> Buffer:
        """Runs a grouped GEMM on unsorted rows, and returns [tokens, k, N].

        Args:
            x: [tokens, k, K], or [tokens, K] if all of a token's experts have the same input.
            experts: [tokens, k], at most `MAX_INDEXED_ROWS` in all. One that is out of range gives zeros.
            row_weights: floats [tokens, k] that multiply the results, or None.
        """
        shape = (*experts.shape, self._w.k)
        plan = self._plans.get(shape) or self._plan(shape)
        assert plan and plan.m <= MAX_INDEXED_ROWS
        out, words = self._empty(plan.out_shape, plan.out_strides, self._dtype), plan.words[:]
        words[_X], words[_OUT], words[_BIAS] = x.data_ptr(), out.data_ptr(), address_of(bias)
        words[_OFFSETS], words[_REPEATS] = experts.data_ptr(), shape[1] if x.ndim == 2 else 1
        if row_weights is not None:
            words[_ROW_WEIGHTS], words[_ROW_WEIGHTS_TYPE] = row_weights.data_ptr(), TORCH_TYPES[row_weights.dtype]
        plan.launches[0](current_cuda_stream(self._target.index), words)
        return out

    def _plan(self, shape: tuple[int, ...]) -> _Plan | None:
        w, m, arguments = self._w, math.prod(shape[:-1]), self._arguments
        choice = m, self._x_dtype == torch.float16, self._is_grouped, arguments.scales % 16 == 0, self._target
        if not 0 < m <= self._max_rows or not (config := choose_config(w, *choice)):
            return None
        if (template := self._words.get(config)) is None:
            maps = config.weight_maps(arguments.codes, arguments.scales, w) if isinstance(config, Sm90TmaConfig) else ()
            template = self._words[config] = pack(arguments, maps)
        words, out_shape = template[:], (*shape[:-1], w.n)
        words[_M] = m
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        plan = self._plans[shape] = _Plan(
            m, out_shape, _strides(out_shape), words, *_launches(config, w, m, self._x_dtype, self._target)
        )
        return plan


@lru_cache(maxsize=256)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _config(gemm: Gemm, target: Target) -> Config | None:
    """Returns None if no CUDA kernel accepts the operands, or if another implementation is faster."""
    desc, (codes, scales, _) = gemm.w.desc, gemm.w.parts
    if gemm.x.desc or not desc or gemm.w.transposed or target.capability < 75 or not (w := describe_weight(desc)):
        return None
    x = gemm.x.parts.elements
    x_is_fp16 = x.dtype == torch.float16
    if (
        not (x_is_fp16 or (x.dtype == torch.bfloat16 and target.capability >= 80))
        or (x.data_ptr() | codes.data_ptr()) % 16
        or (desc.scheme.tensor_scaled and scales.data_ptr() % 2)
        or not nvrtc.is_available()
    ):
        return None
    return choose_config(w, x.shape[1], x_is_fp16, gemm.offsets is not None, scales.data_ptr() % 16 == 0, target)


@lru_cache(maxsize=4096)
def _launches(
    config: Config, w: WeightDesc, m: int, x_dtype: torch.dtype, target: Target
) -> tuple[list[nvrtc.Launch], tma.Box | None, int]:
    """Returns the last three fields of a `_Plan`."""
    module = nvrtc.load(paths(config.files), tuple(macros(config, w, x_dtype).items()), target)
    launches = [nvrtc.Launch(module, target.capability, *grid) for grid in config.grids(m, w)]
    return launches, config.x_box(m) if isinstance(config, Sm90TmaConfig) else None, config.scratch_bytes(m, w)
