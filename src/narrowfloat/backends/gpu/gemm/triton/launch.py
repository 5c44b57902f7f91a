"""Chooses the Triton product's arithmetic and tiles, and launches it. It takes every product."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton.language as tl

from narrowfloat.backends.gpu.gemm.triton.kernels import Buffers, add_parts_kernel, product_kernel
from narrowfloat.backends.gpu.runtime.launch import Target, empty, launch, tiling_constants
from narrowfloat.backends.interface import Buffer, Gemm, Operand, QuantDesc
from narrowfloat.formats import dtypes
from narrowfloat.formats.hardware import hardware
from narrowfloat.triton.compile_time import Constants, scheme_constants
from narrowfloat.triton.native import TRITON_TYPES

_MOST_PARTS = 8
_PROMOTE_EVERY = 128  # values of K that an FP8 tensor core may sum before float32 takes over
_METHODS = {"bfloat16": tl.bfloat16, "float16": tl.float16, "tf32": tl.float32, "float32": tl.float32}
_BLOCK_SCALED = {dtypes.float8_e4m3fn: "e4m3", dtypes.float8_e5m2: "e5m2", dtypes.float4_e2m1fn: "e2m1"}


class Tiles(NamedTuple):
    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int
    programs: int = 2  # per multiprocessor, that splitting K aims for


class _Kind(NamedTuple):
    """What the kernel must know of an operand when it is compiled."""

    desc: QuantDesc | None
    dtype: torch.dtype
    transposed: bool

    @property
    def block(self) -> tuple[int, int]:
        """A block's extent over rows and along K; 0 for a whole axis."""
        across, along = self.desc.scheme.block if self.desc else (None, None)
        return (across or 0, along or 0) if self.blocked_along_k else (along or 0, across or 0)

    @property
    def blocked_along_k(self) -> bool:
        return self.desc is not None and (self.desc.axis == -1) != self.transposed

    def scaling(self, depth: int) -> str | None:
        """Where the scales are applied: to the values, to each step's sums, or at the end."""
        if self.desc is None:
            return None
        scheme = self.desc.scheme
        if scheme.signed_scales or self.block[1] % depth:
            return "values"
        return "step" if self.block[1] else "end"

    def exact_methods(self, depth: int) -> set[str]:
        """The arithmetic that holds this operand's values without rounding."""
        if self.desc is None:
            return {"float32"} | (
                set() if self.dtype == torch.float32 else {"tf32", str(self.dtype).removeprefix("torch.")}
            )
        element, scale = self.desc.scheme.element, self.desc.scheme.scale
        if self.scaling(depth) != "values":
            return set(_METHODS)
        digits = element.mantissa_bits + 1 + (scale.mantissa_bits + 1) * scale.has_zero
        in_range = element.max * scale.max <= dtypes.float16.max
        in_range &= element.smallest_subnormal * scale.smallest_subnormal >= dtypes.float16.smallest_subnormal
        holds = {"bfloat16": digits <= 8, "float16": digits <= 11 and in_range, "tf32": digits <= 11, "float32": True}
        return {method for method in holds if holds[method]}


def name(gemm: Gemm, target: Target) -> str:
    return f"Triton, {_setup(gemm, target)[1]} products"


def matmul(gemm: Gemm, target: Target) -> Buffer:
    tiles, _, recipe = _setup(gemm, target)
    m, (groups, n, k), bias = gemm.x.shape[1], gemm.w.shape, gemm.bias
    token_tiles, row_tiles, n_steps = -(-m // tiles.tokens), -(-n // tiles.rows), -(-k // tiles.depth)
    parts = 1
    if gemm.offsets is None:
        parts = max(min(tiles.programs * target.processors // (token_tiles * row_tiles), n_steps // 4, _MOST_PARTS), 1)
    else:
        token_tiles = min(token_tiles + groups + 1, m)
    steps = -(-n_steps // parts)
    parts = -(-n_steps // steps)

    like = gemm.x.parts.elements
    out = empty(like, (m, n), gemm.out)
    sums = out if parts == 1 else empty(like, (parts, m, n), dtypes.float32)
    operands = _buffers(gemm.x), _buffers(gemm.w), bias, n * (bias is not None and len(bias) > 1), gemm.offsets
    arguments = *operands, sums, m, n, k, groups, steps, recipe
    launch(
        product_kernel, (token_tiles, row_tiles, parts), like, arguments, tiles.warps, stages=tiles.stages, fuse=True
    )
    if parts > 1:
        launch(add_parts_kernel, (-(-m * n // 1024),), like, (sums, out, m * n, parts, _MOST_PARTS, 1024), 4)
    return out


def choose_tiles(m: int, method: str, narrow_x: bool, scales_steps: bool, target: Target) -> Tiles:
    """A few classes of M, so that a new batch size rarely compiles."""
    tokens = next((size for size in (16, 64, 128) if m <= size), 256)
    if method in ("float32", "tf32") or target.capability < 80:
        return Tiles(min(tokens, 64), 64, 32, 4, 2)
    if method == "block-scaled":
        return Tiles(128, 128, 128, 4, 3)
    if narrow_x or scales_steps or target.capability != 90:
        tokens = min(tokens, 128)
    if target.capability != 90:  # within the 100 KB of shared memory that most have
        return Tiles(tokens, 64 if tokens < 128 else 128, 64, 4 if tokens < 128 else 8, 3)
    return Tiles(tokens, 64, 128, 4, 3) if tokens < 128 else Tiles(tokens, 128, 128 if tokens == 128 else 64, 8, 3, 1)


def _buffers(operand: Operand) -> Buffers:
    (elements, scales, t), desc = operand.parts, operand.desc
    if desc is None:
        return Buffers(elements, elements.shape[2])
    row_length = desc.scheme.element.row_bytes(desc.shape[2], desc.packed)
    along_k = desc.n_blocks[1 if operand.transposed else 2]
    return Buffers(elements, row_length, scales, along_k, t, int(t is not None and len(t) > 1))


def _setup(gemm: Gemm, target: Target) -> tuple[Tiles, str, Constants]:
    x, w = (_Kind(side.desc, side.parts.elements.dtype, side.transposed) for side in (gemm.x, gemm.w))
    m, (groups, _, k) = gemm.x.shape[1], gemm.w.shape
    slots = 0 if gemm.offsets is None else 1 << (groups + 1).bit_length()
    return _recipe(x, w, min(-(-m // groups), 256), k, slots, gemm.float32_sums, target)


@lru_cache(maxsize=1024)
def _recipe(
    x: _Kind, w: _Kind, m: int, k: int, slots: int, float32_sums: bool, target: Target
) -> tuple[Tiles, str, Constants]:
    method = _choose_method(x, w, k, float32_sums, target)
    scales_steps = "step" in (x.scaling(_PROMOTE_EVERY), w.scaling(_PROMOTE_EVERY))
    tiles = choose_tiles(m, method, x.desc is not None, scales_steps, target)
    recipe = Constants(
        x=_constants(x, tiles.tokens, tiles.depth, k, method, target, unaligned=slots > 0),
        w=_constants(w, tiles.rows, tiles.depth, k, method, target, unaligned=False),
        depth=tiles.depth,
        stages=tiles.stages,
        method=method,
        precision={"tf32": "tf32", "float32": "ieee"}.get(method),
        promote_every=tiles.depth if method == "FP8" else None,
        group_slots=slots,
    )
    return tiles, method, recipe


def _choose_method(x: _Kind, w: _Kind, k: int, float32_sums: bool, target: Target) -> str:
    if target.name == "interpreter":  # which has neither bfloat16 nor FP8
        return "float32"
    device, depth = hardware(target.name), _PROMOTE_EVERY
    if x.desc and w.desc and not float32_sums:
        a, b = x.desc.scheme, w.desc.scheme
        along_rows = all(side.blocked_along_k and not side.transposed for side in (x, w))
        typed = all(each.element in _BLOCK_SCALED and each.scale.is_narrow for each in (a, b))
        if (
            along_rows
            and typed
            and x.desc.packed
            and w.desc.packed
            and k % 32 == 0
            and device.multiplies_natively(a, b)
        ):
            return "block-scaled"
        unscaled = "values" not in (x.scaling(depth), w.scaling(depth))
        if unscaled and a.element.bits == b.element.bits == 8 and device.multiplies_natively(a.element, b.element):
            return "FP8"
    absent = {"tf32"} if target.capability < 80 else set()
    absent |= {"bfloat16"} if not device.multiplies_natively("bfloat16", "bfloat16") else set()
    return next(method for method in _METHODS if method in x.exact_methods(depth) & w.exact_methods(depth) - absent)


def _constants(kind: _Kind, height: int, depth: int, k: int, method: str, target: Target, unaligned: bool) -> Constants:
    """`unaligned` if a tile may start on any row."""
    desc = kind.desc
    fields: dict[str, Any] = {
        "height": height,
        "depth": depth,
        "transposed": kind.transposed,
        "whole_steps": k % depth == 0,
        "dot_type": _METHODS.get(method),
        "scaling": kind.scaling(depth),
    }
    if desc is None:
        return Constants(**fields, scheme=None, per_item=1, gathered=False, tiling=None)
    scheme, layout, (block_height, block_depth) = desc.scheme, desc.layout, kind.block
    element, bits = scheme.element, scheme.element.bits if desc.packed else 8
    gathered = bits == 6 or (bits == 4 and (desc.shape[2] % 2 == 1 or (unaligned and kind.transposed)))
    native = element.bits == 8 and target.name != "interpreter" and hardware(target.name).casts_natively(element)
    native_type = TRITON_TYPES.get(element.name) if native else None
    piece = min(block_depth & -block_depth or depth, depth)
    if method == "FP8":
        fields["dot_type"] = native_type
    if method == "block-scaled":
        fields["scaling"] = None
    by_pairs = bits == 4 and not (gathered or kind.transposed or scheme.signed_scales) and piece > 1
    return Constants(
        **fields,
        scheme=scheme_constants(scheme, desc.rule.name),
        bits=bits,
        gathered=gathered,
        per_item=1 if gathered else 8 // bits,
        native_type=native_type,
        short_name=_BLOCK_SCALED.get(element),
        fp4_pairs=by_pairs and method == "bfloat16" and fields["scaling"] == "values",
        tiling=tiling_constants(layout.elements),
        block_height=block_height,
        block_depth=block_depth,
        piece=piece,
        blocked_along_k=kind.blocked_along_k,
        spans_batch=desc.block[0] > 1,
        scales_turned=desc.axis == -2 and not layout.scales,
        scales_tiling=tiling_constants(layout.scales),
        repeat=layout.scales.repeat if layout.scales else 1,
    )
