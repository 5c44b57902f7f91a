"""Encodes, decodes, packs and unpacks elements without scales."""

import triton
import triton.language as tl

from narrowfloat.backends.gpu.quantize import heuristics
from narrowfloat.backends.gpu.runtime.launch import as_units, empty, launch_tiles, seed_argument
from narrowfloat.backends.gpu.runtime.memory import (
    load_codes,
    load_values,
    locate,
    store_values,
    store_words,
    tile_noise,
)
from narrowfloat.backends.interface import Buffer, Rounding
from narrowfloat.formats.dtypes import DType
from narrowfloat.triton.compile_time import dtype_constants
from narrowfloat.triton.elements import values_of
from narrowfloat.triton.packing import encode_words, join_codes
from narrowfloat.triton.tensors import convert, deinterleave, widen_to_odd


def encode(x: Buffer, dtype: DType, rounding: Rounding, saturate: bool, packed: bool) -> Buffer:
    rows, columns = x.shape
    bits = dtype.bits if packed else 8
    data = empty(x, (rows, dtype.row_bytes(columns, packed)))
    options = dtype_constants(dtype), bits, rounding.mode, saturate, rows == 1 or columns % 8 == 0
    arguments = x, *as_units(data, columns, bits), seed_argument(rounding, x), *options
    launch_tiles(_encode_kernel, (1, rows, columns), heuristics.for_cast(columns), *arguments)
    return data


def decode(data: Buffer, dtype: DType, columns: int, packed: bool, out: DType) -> Buffer:
    return _decode(data, dtype, columns, dtype.bits if packed else 8, out)


def unpack(data: Buffer, bits: int, columns: int) -> Buffer:
    return _decode(data, None, columns, bits, None)


def pack(codes: Buffer, bits: int) -> Buffer:
    rows, columns = codes.shape
    data = empty(codes, (rows, -(-columns * bits // 8)))
    arguments = *as_units(codes, columns, 8), *as_units(data, columns, bits), bits
    launch_tiles(_pack_kernel, (1, rows, columns), heuristics.for_cast(columns), *arguments)
    return data


def _decode(data: Buffer, dtype: DType | None, columns: int, bits: int, out: DType | None) -> Buffer:
    result = empty(data, (data.shape[0], columns), out)
    arguments = *as_units(data, columns, bits), result, dtype and dtype_constants(dtype), bits
    launch_tiles(_decode_kernel, (1, data.shape[0], columns), heuristics.for_cast(columns), *arguments)
    return result


@triton.jit
def _encode_kernel(
    x: tl.tensor,
    data: tl.tensor,
    row_units: tl.tensor,
    seed: tl.tensor,
    dtype: tl.constexpr,
    bits: tl.constexpr,
    rounding: tl.constexpr,
    saturate: tl.constexpr,
    by_eights: tl.constexpr,
    batches: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    tile: tl.constexpr,
) -> None:
    at = locate(rows, columns, tile)
    if tile.overshoots and at.batch >= batches:
        return
    noise = None if seed is None else tile_noise(seed, at, tile, 0, by_eights)
    values = widen_to_odd(load_values(x, at, tile))
    words = encode_words(values, dtype, bits, rounding, saturate, noise, data.dtype.element_ty)
    store_words(data, words, at, row_units, bits, tile.whole, None, tile.patches[0].columns // 8)


@triton.jit
def _decode_kernel(
    data: tl.tensor,
    row_units: tl.tensor,
    out: tl.tensor,
    dtype: tl.constexpr,
    bits: tl.constexpr,
    batches: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Decodes the codes, or only unpacks them if `dtype` is None."""
    at = locate(rows, columns, tile)
    if tile.overshoots and at.batch >= batches:
        return
    codes = load_codes(data, at, row_units, bits, tile)
    if dtype is None:
        store_values(out, (codes & ((1 << bits) - 1)).to(tl.uint8), at, tile)
    else:
        store_values(out, convert(values_of(codes, dtype), out.dtype.element_ty), at, tile)


@triton.jit
def _pack_kernel(
    codes: tl.tensor,
    code_units: tl.tensor,
    data: tl.tensor,
    row_units: tl.tensor,
    bits: tl.constexpr,
    batches: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    tile: tl.constexpr,
) -> None:
    at = locate(rows, columns, tile)
    if tile.overshoots and at.batch >= batches:
        return
    loaded = load_codes(codes, at, code_units, 8, tile) & ((1 << bits) - 1)
    store_words(data, join_codes(deinterleave(loaded, 8), bits), at, row_units, bits, tile.whole)
