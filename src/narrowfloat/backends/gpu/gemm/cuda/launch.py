"""Compiles and launches the CUDA GEMMs."""

from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch

from narrowfloat.backends.gpu.gemm.cuda.configs import Config, Sm90TmaConfig
from narrowfloat.backends.gpu.gemm.cuda.heuristics import choose_config
from narrowfloat.backends.gpu.gemm.cuda.parameters import Arguments, TensorMaps
from narrowfloat.backends.gpu.gemm.cuda.weights import CHUNK, WeightDesc, describe_weight
from narrowfloat.backends.gpu.runtime import nvrtc, tma
from narrowfloat.backends.gpu.runtime.arguments import declare, descriptor_slice, pack, scalar_index
from narrowfloat.backends.gpu.runtime.device import Target
from narrowfloat.backends.interface import Buffer, Gemm
from narrowfloat.torch_internals import current_cuda_stream

_TYPES = ("float32", "float16", "bfloat16", "float8_e8m0fnu", "float8_e4m3fn", "int32", "int64")  # as in common.cuh
_TORCH_TYPES = {getattr(torch, name): number for number, name in enumerate(_TYPES)}

# These parameters change from one call to the next.
_X, _PACKED_X, _BIAS, _OUT = (scalar_index(Arguments, name) for name in ("x", "packed_x", "bias", "out"))
_X_MAP = descriptor_slice(Arguments, TensorMaps, "x")


def macros(config: Config, w: WeightDesc, x_dtype: torch.dtype) -> dict[str, object]:
    return {
        "ARGUMENT_FIELDS": declare(Arguments),
        "TENSOR_MAP_FIELDS": declare(TensorMaps),
        "BITS": w.bits,
        "RAGGED_K": int(w.k % CHUNK > 0),
        "X_TYPE": _TORCH_TYPES[x_dtype],
        "SCALE_TYPE": _TYPES.index(w.scale.name),
        **config.macros(w),
    }


def source(files: tuple[str, ...]) -> str:
    return "".join((Path(__file__).parent / name).read_text() for name in ("common.cuh", *files))


def kernel_name(gemm: Gemm, target: Target) -> str | None:
    config = _config(gemm, target)
    return f"CUDA, {config.label}" if config else None


def matmul(gemm: Gemm, target: Target) -> Buffer:
    x = gemm.x.parts.elements
    return bind_matmul(gemm, target, (x.shape[1], gemm.w.shape[1]))(x, gemm.bias)


def bind_matmul(gemm: Gemm, target: Target, out_shape: tuple[int, ...]) -> Callable[[Buffer, Buffer], Buffer]:
    """Returns the GEMM as a function of x and the bias, with every other parameter already packed."""
    x, (codes, scales, t), desc = gemm.x.parts.elements, gemm.w.parts, gemm.w.desc
    config, bias, offsets = _config(gemm, target), gemm.bias, gemm.offsets
    w = desc and describe_weight(desc)
    assert w and config
    m, device, dtype = x.shape[1], x.device, getattr(torch, gemm.out.name)
    launches, scratch_bytes = _launches(config, w, m, x.dtype, target), config.scratch_bytes(m, w)
    arguments = Arguments(
        x=0,
        packed_x=0,
        bias=0,
        out=0,
        codes=codes.data_ptr(),
        scales=scales.data_ptr(),
        tensor_scale=0 if t is None else t.data_ptr(),
        offsets=0 if offsets is None else offsets.data_ptr(),
        M=m,
        bias_type=0 if bias is None else _TORCH_TYPES[bias.dtype],
        bias_stride=w.n if bias is not None and bias.shape[0] > 1 else 0,
        offsets_type=0 if offsets is None else _TORCH_TYPES[offsets.dtype],
        out_type=_TORCH_TYPES[dtype],
        tensor_scale_stride=int(t is not None and t.shape[0] > 1),
        N=w.n,
        K=w.k,
        groups=w.groups,
        scale_group_stride=w.scale_group_stride,
        scale_row_stride=w.scale_row_stride,
        scale_row_shift=w.scale_row_shift,
        scale_k_shift=w.scale_k_shift,
    )
    if isinstance(config, Sm90TmaConfig):
        template, x_box = pack(arguments, config.weight_maps(arguments.codes, arguments.scales, w)), config.x_box(m)
    else:
        template, x_box = pack(arguments), None

    def run(x: Buffer, bias: Buffer, keep_alive: object = (codes, scales, t, offsets)) -> Buffer:
        out = torch.empty(out_shape, dtype=dtype, device=device)
        scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=device) if scratch_bytes else out
        words = template.copy()
        words[_X], words[_PACKED_X], words[_OUT] = x.data_ptr(), scratch.data_ptr(), out.data_ptr()
        if bias is not None:
            words[_BIAS] = bias.data_ptr()
        if x_box:
            words[_X_MAP] = tma.describe(words[_X], m, 2 * w.k, x_box)
        stream = current_cuda_stream(target.index)
        for launch in launches:
            launch(stream, words)
        return out

    return run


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


@cache
def _module(files: tuple[str, ...], defined: tuple[tuple[str, object], ...], target: Target) -> Any:
    return nvrtc.load(source(files), dict(defined), target.capability)


@lru_cache(maxsize=4096)
def _launches(config: Config, w: WeightDesc, m: int, x_dtype: torch.dtype, target: Target) -> list[nvrtc.Launch]:
    module = _module(config.files, tuple(macros(config, w, x_dtype).items()), target)
    return [nvrtc.Launch(module, target.capability, *grid) for grid in config.grids(m, w)]
