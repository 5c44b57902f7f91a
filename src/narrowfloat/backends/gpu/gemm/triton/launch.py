"""Configures and launches the Triton GEMM."""

from functools import lru_cache
from typing import Any

from narrowfloat.backends.gpu.gemm.triton.heuristics import (
    BLOCK_SCALED_NAMES,
    DOT_TYPES,
    PROMOTE_EVERY,
    OperandType,
    TileConfig,
    choose_method,
    choose_tiles,
)
from narrowfloat.backends.gpu.gemm.triton.kernels import OperandBuffers, gemm_kernel, split_k_reduce_kernel
from narrowfloat.backends.gpu.runtime.device import Target
from narrowfloat.backends.gpu.runtime.launch import empty, launch, tiling_constants
from narrowfloat.backends.interface import Buffer, Gemm, Operand
from narrowfloat.formats import dtypes
from narrowfloat.formats.hardware import hardware
from narrowfloat.triton.compile_time import Constants, scheme_constants
from narrowfloat.triton.native import TRITON_TYPES

_MAX_SPLIT_K = 8


def kernel_name(gemm: Gemm, target: Target) -> str:
    return f"Triton, {_setup(gemm, target)[1]} products"


def matmul(gemm: Gemm, target: Target) -> Buffer:
    tiles, _, config = _setup(gemm, target)
    m, (groups, n, k), bias = gemm.x.shape[1], gemm.w.shape, gemm.bias
    token_tiles, row_tiles, n_steps = -(-m // tiles.tile_m), -(-n // tiles.tile_n), -(-k // tiles.tile_k)
    split_k = 1
    if gemm.offsets is None:
        split_k = max(
            min(tiles.programs_per_sm * target.n_sms // (token_tiles * row_tiles), n_steps // 4, _MAX_SPLIT_K), 1
        )
    else:
        token_tiles = min(token_tiles + groups + 1, m)
    steps = -(-n_steps // split_k)
    split_k = -(-n_steps // steps)

    like = gemm.x.parts.elements
    out = empty(like, (m, n), gemm.out)
    sums = out if split_k == 1 else empty(like, (split_k, m, n), dtypes.float32)
    operands = _buffers(gemm.x), _buffers(gemm.w), bias, n * (bias is not None and len(bias) > 1), gemm.offsets
    arguments = *operands, sums, m, n, k, groups, steps, config
    launch(gemm_kernel, (token_tiles, row_tiles, split_k), like, arguments, tiles.warps, stages=tiles.stages, fuse=True)
    if split_k > 1:
        launch(split_k_reduce_kernel, (-(-m * n // 1024),), like, (sums, out, m * n, split_k, _MAX_SPLIT_K, 1024), 4)
    return out


def recompute(gemm: Gemm, target: Target, out: Buffer, x_marks: Buffer, w_marks: Buffer) -> None:
    """Overwrites the tiles of an ungrouped GEMM's result that hold a marked row of either operand."""
    tiles, _, config = _setup(gemm, target)
    m, (_, n, k) = gemm.x.shape[1], gemm.w.shape
    x, w = _buffers(gemm.x)._replace(marks=x_marks), _buffers(gemm.w)._replace(marks=w_marks)
    arguments = x, w, gemm.bias, 0, None, out, m, n, k, 1, -(-k // tiles.tile_k), config
    grid = -(-m // tiles.tile_m), -(-n // tiles.tile_n), 1
    launch(gemm_kernel, grid, out, arguments, tiles.warps, stages=tiles.stages, fuse=True)


def _buffers(operand: Operand) -> OperandBuffers:
    (elements, scales, t), desc = operand.parts, operand.desc
    if desc is None:
        return OperandBuffers(elements, elements.shape[2])
    row_length = desc.scheme.element.row_bytes(desc.shape[2], desc.packed)
    along_k = desc.n_blocks[1 if operand.transposed else 2]
    return OperandBuffers(elements, row_length, scales, along_k, t, int(t is not None and len(t) > 1))


def _setup(gemm: Gemm, target: Target) -> tuple[TileConfig, str, Constants]:
    x, w = (OperandType(side.desc, side.parts.elements.dtype, side.transposed) for side in (gemm.x, gemm.w))
    m, (groups, _, k) = gemm.x.shape[1], gemm.w.shape
    slots = 0 if gemm.offsets is None else 1 << (groups + 1).bit_length()
    return _configure(x, w, min(-(-m // groups), 256), k, slots, gemm.float32_sums, target)


@lru_cache(maxsize=1024)
def _configure(
    x: OperandType, w: OperandType, m: int, k: int, slots: int, float32_sums: bool, target: Target
) -> tuple[TileConfig, str, Constants]:
    method = choose_method(x, w, k, float32_sums, target)
    scales_steps = "step" in (x.scaling(PROMOTE_EVERY), w.scaling(PROMOTE_EVERY))
    tiles = choose_tiles(m, method, x.desc is not None, scales_steps, target)
    config = Constants(
        x=_constants(x, tiles.tile_m, tiles.tile_k, k, method, target, unaligned=slots > 0),
        w=_constants(w, tiles.tile_n, tiles.tile_k, k, method, target, unaligned=False),
        tile_k=tiles.tile_k,
        stages=tiles.stages,
        method=method,
        precision={"tf32": "tf32", "float32": "ieee"}.get(method),
        promote_every=tiles.tile_k if method == "FP8" else None,
        group_slots=slots,
    )
    return tiles, method, config


def _constants(
    operand: OperandType, tile_rows: int, tile_k: int, k: int, method: str, target: Target, unaligned: bool
) -> Constants:
    """Returns an operand's compile-time constants. Pass `unaligned` if a tile may start on any row."""
    desc = operand.desc
    fields: dict[str, Any] = {
        "tile_rows": tile_rows,
        "tile_k": tile_k,
        "transposed": operand.transposed,
        "whole_steps": k % tile_k == 0,
        "dot_type": DOT_TYPES.get(method),
        "scaling": operand.scaling(tile_k),
    }
    if desc is None:
        return Constants(**fields, scheme=None, per_item=1, gathered=False, tiling=None)
    scheme, layout, (block_rows, block_k) = desc.scheme, desc.layout, operand.block
    element, bits = scheme.element, scheme.element.bits if desc.packed else 8
    gathered = bits == 6 or (bits == 4 and (desc.shape[2] % 2 == 1 or (unaligned and operand.transposed)))
    native = element.bits == 8 and target.name != "interpreter" and hardware(target.name).casts_natively(element)
    native_type = TRITON_TYPES.get(element.name) if native else None
    piece = min(block_k & -block_k or tile_k, tile_k)
    if method == "FP8":
        fields["dot_type"] = native_type
    if method == "block-scaled":
        fields["scaling"] = None
    is_mx_fp4 = bits == 4 and element == dtypes.float4_e2m1fn
    by_pairs = is_mx_fp4 and not (gathered or operand.transposed or scheme.signed_scales) and piece > 1
    return Constants(
        **fields,
        scheme=scheme_constants(scheme, desc.rule.name),
        bits=bits,
        gathered=gathered,
        per_item=1 if gathered else 8 // bits,
        native_type=native_type,
        short_name=BLOCK_SCALED_NAMES.get(element),
        fp4_pairs=by_pairs and method == "bfloat16" and fields["scaling"] == "values",
        tiling=tiling_constants(layout.elements),
        block_rows=block_rows,
        block_k=block_k,
        piece=piece,
        blocked_along_k=operand.blocked_along_k,
        spans_batch=desc.block[0] > 1,
        scales_transposed=desc.axis == -2 and not layout.scales,
        scales_tiling=tiling_constants(layout.scales),
        repeat=layout.scales.repeat if layout.scales else 1,
    )
