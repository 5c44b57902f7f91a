"""The CUDA kernel for a few rows of activations, where the time is that of reading the weights."""

from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import torch

from narrowfloat.backends.gpu.launch import Target, empty
from narrowfloat.backends.gpu.products import nvrtc
from narrowfloat.backends.interface import Buffer, Plan, Product
from narrowfloat.formats import dtypes, schemes
from narrowfloat.formats.layouts import PLAIN

_TYPES = ("float32", "float16", "bfloat16", "float8_e8m0fnu", "float8_e4m3fn", "int32", "int64")  # as in the source
_TORCH_TYPES = {getattr(torch, name): number for number, name in enumerate(_TYPES)}
_CHUNK, _WHOLE_AXIS = 128, 31
_MOST_ROWS, _MOST_GROUPED_ROWS = 32, 128


class Shape(NamedTuple):
    """What a thread block takes. The fields are explained in the source."""

    tiles: int
    token_tiles: int
    warps: int
    depth: int = 1
    prefetch: int = 1024


def name(product: Product, target: Target) -> str | None:
    x, w = product.x, product.w
    if x.plan or not w.plan or w.sums_rows or target.capability < 75 or not _weight_fields(w.plan):
        return None
    values = x.parts.elements
    if (
        values.shape[1] > (_MOST_ROWS if product.offsets is None else _MOST_GROUPED_ROWS)
        or not (values.dtype == torch.float16 or (values.dtype == torch.bfloat16 and target.capability >= 80))
        or (values.data_ptr() | w.parts.elements.data_ptr()) % 16
        or (w.plan.scheme.tensor_scaled and w.parts.scales.data_ptr() % 2)
        or not nvrtc.is_available()
    ):
        return None
    return "CUDA, few rows"


def multiply(product: Product, target: Target) -> Buffer:
    x, (codes, scales, t), plan = product.x.parts.elements, product.w.parts, product.w.plan
    assert plan is not None
    bias, offsets, m, n = product.bias, product.offsets, x.shape[1], plan.shape[1]
    shape = choose_shape(plan, m if offsets is None else 1, target)
    out = empty(x, (m, n), product.out)
    fields = (
        x.data_ptr(),
        codes.data_ptr(),
        scales.data_ptr(),
        0 if t is None else t.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        0 if offsets is None else offsets.data_ptr(),
        out.data_ptr(),
        m,
        *((0, 0) if bias is None else (_TORCH_TYPES[bias.dtype], n * (bias.shape[0] > 1))),
        0 if offsets is None else _TORCH_TYPES[offsets.dtype],
        _TORCH_TYPES[out.dtype],
        t is not None and t.shape[0] > 1,
        *_weight_fields(plan),
    )
    ragged = plan.shape[2] % _CHUNK > 0
    kernel = _kernel(
        plan.scheme.element.bits, plan.scheme.scale.name, x.dtype, shape, offsets is not None, ragged, target
    )
    token_tiles = -(-m // (8 * shape.token_tiles)) if offsets is None else m
    kernel(-(-n // (16 * shape.tiles)), token_tiles, torch._C._cuda_getCurrentRawStream(target.index), fields)
    return out


def choose_shape(plan: Plan, m: int, target: Target) -> Shape:
    n = plan.shape[1]
    return Shape(1 if n < 48 * target.processors else 2, 1 if m <= 8 else 2, 8)


@lru_cache(maxsize=1024)
def _weight_fields(plan: Plan) -> tuple[int, ...]:
    """The last of the kernel's arguments, or none if it does not take such a weight."""
    scheme, (groups, n, k) = plan.scheme, plan.shape
    (depth, height, width), (_, scale_rows, scale_columns) = plan.block, plan.n_blocks
    if scheme.element == dtypes.float8_e4m3fn and not scheme.scale.is_narrow:
        rows_fit = scale_rows == 1 or height.bit_count() == 1
        fits = rows_fit and (scale_columns == 1 or (width.bit_count() == 1 and width >= _CHUNK))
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


def source() -> str:
    return Path(__file__).with_suffix(".cu").read_text()


def macros(bits: int, scale: str, x_dtype: torch.dtype, shape: Shape, grouped: bool, ragged: bool) -> dict[str, object]:
    sizes = {field.upper(): value for field, value in shape._asdict().items()}
    return {
        "BITS": bits,
        "X_TYPE": _TORCH_TYPES[x_dtype],
        "SCALE_TYPE": _TYPES.index(scale),
        "GROUPED": int(grouped),
        "RAGGED": int(ragged),
    } | sizes


@cache
def _kernel(
    bits: int, scale: str, x_dtype: torch.dtype, shape: Shape, grouped: bool, ragged: bool, target: Target
) -> nvrtc.Kernel:
    return nvrtc.Kernel(
        source(), "few_rows", macros(bits, scale, x_dtype, shape, grouped, ragged), target.capability, 32 * shape.warps
    )
