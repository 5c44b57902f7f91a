"""Packed bfloat16 arithmetic for NVIDIA from sm_80. Each function has a float32 equivalent with the same bits.

In float32, quantizing along both axes is limited by arithmetic and registers. With these it is limited by memory.
"""

import triton
import triton.language as tl

from narrowfloat.triton.blocks import as_blocks
from narrowfloat.triton.compile_time import compile_time
from narrowfloat.triton.division import estimate_reciprocal
from narrowfloat.triton.packing import select_bytes
from narrowfloat.triton.tensors import bits_of, deinterleave, float_of, interleave, transposed_if


@triton.jit
def as_pairs(x: tl.tensor) -> tl.tensor:
    """Views bfloat16 [R, C] as int32 [R, C / 2]. It is free, because the values were loaded in pairs."""
    low, high = deinterleave(x, 2)
    return tl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [low, high], tl.int32, True, 1)


@triton.jit
def widen(pairs: tl.tensor) -> tl.tensor:
    """Does what `tensors.widen` does, in one instruction per value."""
    return float_of(interleave((pairs << 16, pairs & -0x10000)))


@triton.jit
def fp4_quotients(pairs: tl.tensor, divisors: tl.tensor, t: tl.tensor, transposed: tl.constexpr) -> tl.tuple:
    """Does what `blocks.quotients` does for rounding to the nearest E2M1, in two instructions per value and not four.

    `divisors` are FP8 scales times `t`. Each reciprocal is split into two float32 terms. A bfloat16 has so few bits
    that its quotient then falls on the right side of every tie, except under a divisor whose significand is all ones.
    Enlarging the reciprocal by 2^-40 of itself mends that. Returns the quotients, and values that have their signs.
    """
    if (t < 2.0**-90) | (t > 2.0**60):  # a term would overflow or underflow
        unit = tl.where(t > 1, 2.0**-64, 2.0**64)
        factor = (bits_of(unit) >> 16) * 0x10001
        pairs = tl.inline_asm_elementwise(
            "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [pairs, factor, -0x7FFF8000], tl.int32, True, 1
        )
        divisors *= unit
    high = tl.where(divisors == 0, 0.0, estimate_reciprocal(divisors))
    low = (tl.fma(divisors * -1.0, high, 1.0) + 2.0**-40) * high
    x = transposed_if(widen(pairs), transposed)
    pieces = as_blocks(x, x.shape[0] // divisors.shape[0], x.shape[1] // divisors.shape[2])
    return tl.fma(pieces, high, pieces * low), pieces


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("max.NaN.bf16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1)


@triton.jit
def _magnitudes(pairs: tl.tensor, height: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    """Groups magnitudes into pieces of `height` by `width` values. With a width of 1, a pair spans two pieces."""
    along: tl.constexpr = (width + 1) // 2
    return (pairs & 0x7FFF7FFF).reshape(pairs.shape[0] // height, height, pairs.shape[1] // along, along)


@triton.jit
def piece_maxima(pairs: tl.tensor, height: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    """Does what `block_maxima` does, on pairs."""
    both = tl.reduce(tl.reduce(_magnitudes(pairs, height, width), 3, _larger), 1, _larger)
    maxima = interleave((both << 16, both)) if width == 1 else _larger(both, both << 16)
    return maxima & 0x7FFF0000


@compile_time
def _count_ptx(max_code: int) -> str:
    return f"""{{ .reg .b32 low, high, constant;
        mov.b32 constant, 0x42FC42FC; fma.rn.bf16x2 low, $1, $2, constant;
        mov.b32 constant, 0x43004300; fma.rn.bf16x2 high, $1, $3, constant;
        mov.b32 constant, {(0x42FC + max_code) * 0x10001};
        min.bf16x2 low, low, high; min.bf16x2 $0, low, constant; }}"""


@triton.jit
def fp4_word(pairs: tl.tensor, scales: tl.tensor, dtype: tl.constexpr, transposed: tl.constexpr) -> tl.tensor:
    """Does what `packing.fp4_word` does, with the constants 126 and 128. `scales` are e8m0 codes, one per piece."""
    height: tl.constexpr = pairs.shape[0] // scales.shape[0]
    width: tl.constexpr = 2 * pairs.shape[1] // scales.shape[1]
    scales = tl.minimum(scales, 253)  # under NaN any factor will do, if it leaves its neighbour alone
    if width == 1:
        left, right = deinterleave(scales, 2)
        factor = 0x7F007F00 - (left << 7) - (right << 23)
    else:
        factor = 0x7F007F00 - scales * 0x00800080
    factor = factor[:, None, :, None]
    operands = [_magnitudes(pairs, height, width), factor, factor - 0x00800080]
    counts = tl.inline_asm_elementwise(_count_ptx(dtype.max_code), "=r,r,r,r", operands, tl.int32, True, 1)
    signs = ((pairs.to(tl.uint32) & 0x80008000) >> 12).to(tl.int32)
    codes = transposed_if(counts.reshape(pairs.shape) + signs - 0x42FC42FC, transposed)  # in bits 0 to 3 and 16 to 19
    if transposed:  # packing before the exchange between threads moves an eighth as much
        c = deinterleave(codes, 8)
        top = c[0] + (c[1] << 4) + (c[2] << 8) + (c[3] << 12)
        bottom = c[4] + (c[5] << 4) + (c[6] << 8) + (c[7] << 12)
        even, odd = select_bytes(top, bottom, 0x5410), select_bytes(top, bottom, 0x7632)
        word = tl.trans(interleave((tl.trans(even), tl.trans(odd))))
    else:
        c = deinterleave(codes, 4)
        left, right = c[0] + (c[1] << 8), c[2] + (c[3] << 8)
        word = select_bytes(left, right, 0x5410) + (select_bytes(left, right, 0x7632) << 4)
    return word
