"""The CUDA kernels: 16-bit activations times an MXFP4, NVFP4 or FP8 weight."""

from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from narrowfloat.backends.gpu.launch import Target
from narrowfloat.backends.gpu.products import nvrtc
from narrowfloat.backends.gpu.products.cuda_shapes import CHUNK, FewRows, Hopper, choose_shape
from narrowfloat.backends.interface import Buffer, Plan, Product
from narrowfloat.formats import dtypes, schemes
from narrowfloat.formats.layouts import PLAIN

_TYPES = ("float32", "float16", "bfloat16", "float8_e8m0fnu", "float8_e4m3fn", "int32", "int64")  # as in weights.cuh
_TORCH_TYPES = {getattr(torch, name): number for number, name in enumerate(_TYPES)}
_WHOLE_AXIS = 31


class Variant(NamedTuple):
    """One compiled kernel."""

    bits: int
    scale: str
    x_dtype: torch.dtype
    ragged: bool
    shape: FewRows | Hopper

    def source(self) -> str:
        return "".join((Path(__file__).parent / name).read_text() for name in ("weights.cuh", self.shape.file))

    def macros(self) -> dict[str, object]:
        types = {"X_TYPE": _TORCH_TYPES[self.x_dtype], "SCALE_TYPE": _TYPES.index(self.scale)}
        return {"BITS": self.bits, "RAGGED": int(self.ragged), **types, **self.shape.macros()}


def name(product: Product, target: Target) -> str | None:
    shape = _shape(product, target)
    return shape and f"CUDA, {shape.label}"


def multiply(product: Product, target: Target) -> Buffer:
    x = product.x.parts.elements
    return bind(product, target, (x.shape[1], product.w.shape[1]))(x, product.bias)


def bind(product: Product, target: Target, out_shape: tuple[int, ...]) -> Callable[[Buffer, Buffer], Buffer]:
    """The product as a function of the memory of x and of the bias, with all else worked out."""
    x, (codes, scales, t), plan = product.x.parts.elements, product.w.parts, product.w.plan
    shape, bias, offsets = _shape(product, target), product.bias, product.offsets
    assert plan is not None and shape is not None
    m, (_, n, k), device, dtype = x.shape[1], plan.shape, x.device, getattr(torch, product.out.name)
    variant = Variant(plan.scheme.element.bits, plan.scheme.scale.name, x.dtype, k % CHUNK > 0, shape.compiled())
    launches, scratch_bytes = _launches(variant, shape, m, n, k, target), shape.scratch_bytes(m, k)
    held = codes, scales, t, offsets
    fixed = (
        *(0 if buffer is None else buffer.data_ptr() for buffer in held),
        m,
        *((0, 0) if bias is None else (_TORCH_TYPES[bias.dtype], n * (bias.shape[0] > 1))),
        0 if offsets is None else _TORCH_TYPES[offsets.dtype],
        _TORCH_TYPES[dtype],
        t is not None and t.shape[0] > 1,
        *_weight_fields(plan),
    )

    def run(x: Buffer, bias: Buffer, keeps_alive: object = held) -> Buffer:
        out = torch.empty(out_shape, dtype=dtype, device=device)
        scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=device) if scratch_bytes else out
        fields = x.data_ptr(), scratch.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr(), *fixed
        stream = torch._C._cuda_getCurrentRawStream(target.index)
        for launch in launches:
            launch(stream, fields)
        return out

    return run


def _shape(product: Product, target: Target) -> FewRows | Hopper | None:
    x, w = product.x, product.w
    if x.plan or not w.plan or w.sums_rows or target.capability < 75 or not _weight_fields(w.plan):
        return None
    values = x.parts.elements
    if (
        not (values.dtype == torch.float16 or (values.dtype == torch.bfloat16 and target.capability >= 80))
        or (values.data_ptr() | w.parts.elements.data_ptr()) % 16
        or (w.plan.scheme.tensor_scaled and w.parts.scales.data_ptr() % 2)
        or not nvrtc.is_available()
    ):
        return None
    return choose_shape(w.plan, values.shape[1], values.dtype == torch.float16, product.offsets is not None, target)


@lru_cache(maxsize=1024)
def _weight_fields(plan: Plan) -> tuple[int, ...]:
    """The last of the kernel's arguments, or none if it does not take such a weight."""
    scheme, (groups, n, k) = plan.scheme, plan.shape
    (depth, height, width), (_, scale_rows, scale_columns) = plan.block, plan.n_blocks
    if scheme.element == dtypes.float8_e4m3fn and not scheme.scale.is_narrow:
        rows_fit = scale_rows == 1 or height.bit_count() == 1
        fits = rows_fit and (scale_columns == 1 or (width.bit_count() == 1 and width >= CHUNK))
    else:
        like = next((each for each in (schemes.mxfp4, schemes.nvfp4) if each.scale == scheme.scale), None)
        fits = like is not None and scheme.element == like.element and width == like.block[1]
        fits = fits and height.bit_count() == 1 and depth == 1
    if not fits or scheme.signed_scales or plan.layout != PLAIN or not plan.packed or k % 32 or max(n, k) >= 1 << 24:
        return ()
    shifts = (
        _WHOLE_AXIS if count == 1 else side.bit_length() - 1
        for count, side in ((scale_rows, height), (scale_columns, width))
    )
    return n, k, groups, scale_rows * scale_columns * (depth == 1), scale_columns, *shifts


@cache
def _module(variant: Variant, target: Target) -> Any:
    return nvrtc.load(variant.source(), variant.macros(), target.capability)


@lru_cache(maxsize=4096)
def _launches(variant: Variant, shape: FewRows | Hopper, m: int, n: int, k: int, target: Target) -> list[nvrtc.Launch]:
    module = _module(variant, target)
    return [
        nvrtc.Launch(module, function, grid, threads, target.capability, shared_bytes)
        for function, grid, threads, shared_bytes in shape.grids(m, n, k, variant.bits)
    ]
