"""The CUDA kernels: 16-bit activations times an MXFP4, NVFP4 or FP8 weight."""

from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch

from narrowfloat.backends.gpu.gemm.cuda.configs import Shape, Staged
from narrowfloat.backends.gpu.gemm.cuda.heuristics import choose_shape
from narrowfloat.backends.gpu.gemm.cuda.weights import CHUNK, Weight, weight_of
from narrowfloat.backends.gpu.runtime import nvrtc, tma
from narrowfloat.backends.gpu.runtime.launch import Target
from narrowfloat.backends.interface import Buffer, Gemm

_TYPES = ("float32", "float16", "bfloat16", "float8_e8m0fnu", "float8_e4m3fn", "int32", "int64")  # as in weights.cuh
_TORCH_TYPES = {getattr(torch, name): number for number, name in enumerate(_TYPES)}
_MAP_ALIGNMENT = 8  # in fields


def macros(shape: Shape, w: Weight, x_dtype: torch.dtype) -> dict[str, object]:
    types = {"X_TYPE": _TORCH_TYPES[x_dtype], "SCALE_TYPE": _TYPES.index(w.scale.name)}
    return {"BITS": w.bits, "RAGGED": int(w.k % CHUNK > 0), **types, **shape.macros(w)}


def source(files: tuple[str, ...]) -> str:
    return "".join((Path(__file__).parent / name).read_text() for name in ("weights.cuh", *files))


def name(gemm: Gemm, target: Target) -> str | None:
    shape = _shape(gemm, target)
    return f"CUDA, {shape.label}" if shape else None


def matmul(gemm: Gemm, target: Target) -> Buffer:
    x = gemm.x.parts.elements
    return bind_matmul(gemm, target, (x.shape[1], gemm.w.shape[1]))(x, gemm.bias)


def bind_matmul(gemm: Gemm, target: Target, out_shape: tuple[int, ...]) -> Callable[[Buffer, Buffer], Buffer]:
    """The product as a function of the memory of x and of the bias, with all else worked out."""
    x, (codes, scales, t), desc = gemm.x.parts.elements, gemm.w.parts, gemm.w.desc
    shape, bias, offsets = _shape(gemm, target), gemm.bias, gemm.offsets
    w = desc and weight_of(desc)
    assert w and shape
    m, device, dtype = x.shape[1], x.device, getattr(torch, gemm.out.name)
    launches, scratch_bytes = _launches(shape, w, m, x.dtype, target), shape.scratch_bytes(m, w)
    held = codes, scales, t, offsets
    fixed = (
        *(0 if buffer is None else buffer.data_ptr() for buffer in held),
        m,
        *((0, 0) if bias is None else (_TORCH_TYPES[bias.dtype], w.n * (bias.shape[0] > 1))),
        0 if offsets is None else _TORCH_TYPES[offsets.dtype],
        _TORCH_TYPES[dtype],
        t is not None and t.shape[0] > 1,
        *w.arguments,
    )
    x_box = None
    if isinstance(shape, Staged):
        fixed += (0,) * (-(4 + len(fixed)) % _MAP_ALIGNMENT) + shape.weight_maps(codes.data_ptr(), scales.data_ptr(), w)
        x_box = shape.x_box(m)

    def run(x: Buffer, bias: Buffer, keeps_alive: object = held) -> Buffer:
        out = torch.empty(out_shape, dtype=dtype, device=device)
        scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=device) if scratch_bytes else out
        fields = x.data_ptr(), scratch.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr(), *fixed
        if x_box:
            fields += tma.describe(x.data_ptr(), m, 2 * w.k, x_box)
        stream = torch._C._cuda_getCurrentRawStream(target.index)
        for launch in launches:
            launch(stream, fields)
        return out

    return run


def _shape(gemm: Gemm, target: Target) -> Shape | None:
    desc, (codes, scales, _) = gemm.w.desc, gemm.w.parts
    if gemm.x.desc or not desc or gemm.w.transposed or target.capability < 75 or not (w := weight_of(desc)):
        return None
    x = gemm.x.parts.elements
    half = x.dtype == torch.float16
    if (
        not (half or (x.dtype == torch.bfloat16 and target.capability >= 80))
        or (x.data_ptr() | codes.data_ptr()) % 16
        or (desc.scheme.tensor_scaled and scales.data_ptr() % 2)
        or not nvrtc.is_available()
    ):
        return None
    return choose_shape(w, x.shape[1], half, gemm.offsets is not None, scales.data_ptr() % 16 == 0, target)


@cache
def _module(files: tuple[str, ...], defined: tuple[tuple[str, object], ...], target: Target) -> Any:
    return nvrtc.load(source(files), dict(defined), target.capability)


@lru_cache(maxsize=4096)
def _launches(shape: Shape, w: Weight, m: int, x_dtype: torch.dtype, target: Target) -> list[nvrtc.Launch]:
    module = _module(shape.files, tuple(macros(shape, w, x_dtype).items()), target)
    return [nvrtc.Launch(module, target.capability, *grid) for grid in shape.grids(m, w)]
