"""Packs codes into a little-endian bit stream along the last axis, and unpacks them."""

import triton
import triton.language as tl

from narrowfloat.triton import native
from narrowfloat.triton.compile_time import architecture, describe_dtype, is_nvidia_at_least
from narrowfloat.triton.elements import codes_of
from narrowfloat.triton.tensors import bits_of, deinterleave, interleave


@triton.jit
def pack(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Packs each group of codes that fills whole bytes into one integer, with the first code lowest.

    FP4 gives a uint8 per 2 codes, and FP6 a uint32 per 4 codes, of which `store_packed` writes 3 bytes. FP8 codes are
    unchanged.
    """
    bits: tl.constexpr = describe_dtype(dtype).bits
    group = deinterleave(codes.to(tl.int32) & ((1 << bits) - 1), 4 if bits == 6 else 8 // bits)
    return join_codes(group, bits)[0].to(tl.uint32 if bits == 6 else tl.uint8)


@triton.jit
def unpack(packed: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Undoes `pack`, and returns uint8 codes."""
    bits: tl.constexpr = describe_dtype(dtype).bits
    codes = split_codes((packed.to(tl.int32),), bits, 4 if bits == 6 else 8 // bits)
    return (interleave(codes) & ((1 << bits) - 1)).to(tl.uint8)


@triton.jit
def store_packed(pointer: tl.tensor, packed: tl.tensor, dtype: tl.constexpr, mask: tl.tensor = None) -> None:
    """Stores the result of `pack`. `pointer` (to uint8) and `mask` have one entry per group, at its first byte."""
    for i in tl.static_range(3 if describe_dtype(dtype).bits == 6 else 1):
        tl.store(pointer + i, (packed >> (8 * i)).to(tl.uint8), mask=mask)


@triton.jit
def load_packed(pointer: tl.tensor, dtype: tl.constexpr, mask: tl.tensor = None) -> tl.tensor:
    """Loads what `store_packed` stored. Masked groups are zero."""
    packed = load_or_zero(pointer, mask)
    if describe_dtype(dtype).bits == 6:
        packed = packed.to(tl.uint32)
        for i in tl.static_range(1, 3):
            packed = packed | (load_or_zero(pointer + i, mask).to(tl.uint32) << (8 * i))
    return packed


@triton.jit
def load_or_zero(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer) if mask is None else tl.load(pointer, mask=mask, other=0.0)


@triton.jit
def join_codes(codes: tl.tuple, bits: tl.constexpr) -> tl.tuple:
    """Packs int32 fields of `bits` each, with no higher bits set, into the int32 words of a bit stream."""
    words = ()
    for w in tl.static_range((len(codes) * bits + 31) // 32):
        word = tl.zeros_like(codes[0])
        for i in tl.static_range(len(codes)):
            if i * bits >= 32 * w and i * bits < 32 * w + 32:
                word += codes[i] << (i * bits - 32 * w)
            elif i * bits < 32 * w and i * bits + bits > 32 * w:
                word += codes[i] >> (32 * w - i * bits)
        words = words + (word,)
    return words


@triton.jit
def split_codes(words: tl.tuple, bits: tl.constexpr, count: tl.constexpr) -> tl.tuple:
    """Undoes `join_codes`, except that the caller must ignore the bits above each field."""
    codes = ()
    for i in tl.static_range(count):
        code = (words[i * bits // 32].to(tl.uint32) >> (i * bits % 32)).to(tl.int32)
        if i * bits % 32 + bits > 32:
            code = code | (words[i * bits // 32 + 1] << (32 - i * bits % 32))
        codes = codes + (code,)
    return codes


@triton.jit
def encode_words(
    x: tl.tensor,
    dtype: tl.constexpr,
    bits: tl.constexpr,
    rounding: tl.constexpr,
    saturate: tl.constexpr,
    noise: tl.tensor,
    stored_as: tl.constexpr,
    nan_matters: tl.constexpr = True,
) -> tl.tuple:
    """Encodes and packs in one step. Returns the int32 words that hold each run of 8 values, at `bits` per code.

    `stored_as` is the integer type that the caller will split the words into to store them.
    """
    usual: tl.constexpr = rounding == "nearest_even" and (saturate or not dtype.has_nan) and bits == dtype.bits
    # ptxas 12.8 reads an undefined register for the low part of a word that it has merged from two conversions.
    merges: tl.constexpr = stored_as.primitive_bitwidth >= 32 and is_nvidia_at_least(architecture(), 0)
    if usual and merges and native.is_native(architecture(), dtype.name):
        values = deinterleave(x, 8)
        if bits == 4:
            words = (native.encode_word(values, dtype),)
        else:
            words = (native.encode_word(values[:4], dtype), native.encode_word(values[4:], dtype))
    elif usual and bits == 4:
        if nan_matters:
            x = tl.where(x != x, dtype.max, x)
        words = (fp4_word(x, 1.0, x, dtype),)
    elif rounding == "stochastic" and bits == 4 and is_nvidia_at_least(architecture(), 0):
        words = (_stochastic_fp4_word(tl.where(x != x, dtype.max, x) if nan_matters else x, noise),)
    else:
        words = join_codes(deinterleave(codes_of(x, dtype, rounding, saturate, noise, nan_matters), 8), bits)
    return words


@triton.jit
def fp4_word(x: tl.tensor, factor: tl.tensor, signs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Returns the nearest E2M1 codes of `|x| * factor`, signed like `signs`, 8 per word, in 6 instructions per value.

    `factor` is a power of two. NaN gives the largest magnitude.

    Float32 steps by 1/2 just below 2^23 and by 1 above it, as E2M1 does around 2. So up to 4, the bits of
    y + (2^23 - 2) count the codes. From 4 on those of y / 2 + 2^23 do, and the right one is always the smaller.
    """
    start: tl.constexpr = 0x4B000000 - 4  # the bits of 2^23 - 2
    low = tl.fma(tl.abs(x), factor, 2.0**23 - 2).to(tl.uint32, bitcast=True)
    high = tl.fma(tl.abs(x), factor * 0.5, 2.0**23).to(tl.uint32, bitcast=True)
    counts = deinterleave(tl.minimum(tl.minimum(low, high), tl.full([], start + dtype.max_code, tl.uint32)), 8)
    sources = deinterleave(bits_of(signs).to(tl.uint32), 8)
    magnitudes, sign_nibbles = counts[7], _push_nibble(sources[7], sources[7])
    for i in tl.static_range(6, -1, -1):
        magnitudes = (magnitudes << 4) + counts[i]
        sign_nibbles = _push_nibble(sign_nibbles, sources[i])
    return ((magnitudes - (start * 0x11111111) % 2**32) | (sign_nibbles & 0x88888888)).to(tl.int32)


@triton.jit
def _stochastic_fp4_word(x: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """Gives the codes of `codes_of`, 8 per word, in half the instructions. It needs an NVIDIA GPU.

    A magnitude y lies at min(2y, y + 2, y / 2 + 4) on the scale of the codes. Adding 128 and rounding toward zero
    leaves that place with 16 fraction bits, to which the noise is added.
    """
    places = tl.inline_asm_elementwise(
        """{ .reg .b32 y, a, b, c; abs.f32 y, $1;
        fma.rz.f32 a, y, 0f40000000, 0f43000000; add.rz.f32 b, y, 0f43020000; fma.rz.f32 c, y, 0f3F000000, 0f43040000;
        min.u32 a, a, b; min.u32 $0, a, c; }""",
        "=r,f",
        [x],
        tl.uint32,
        True,
        1,
    )
    p = deinterleave(tl.minimum(places + (noise.to(tl.uint32) & 0xFFFF), 0x4307FFFF), 8)
    even = select_bytes(select_bytes(p[0], p[2], 0x62), select_bytes(p[4], p[6], 0x62), 0x5410)
    odd = select_bytes(select_bytes(p[1], p[3], 0x62), select_bytes(p[5], p[7], 0x62), 0x5410)
    sources = deinterleave(bits_of(x).to(tl.uint32), 8)
    signs = _push_nibble(sources[7], sources[7])
    for i in tl.static_range(6, -1, -1):
        signs = _push_nibble(signs, sources[i])
    return (even + (odd << 4)) | (signs & 0x88888888).to(tl.int32)


@triton.jit
def select_bytes(a: tl.tensor, b: tl.tensor, selector: tl.constexpr) -> tl.tensor:
    """Each hexadecimal digit of `selector` picks a byte: 0 to 3 from `a`, 4 to 7 from `b`. NVIDIA only."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, selector], tl.int32, True, 1)


@triton.jit
def _push_nibble(word: tl.tensor, source: tl.tensor) -> tl.tensor:
    """Shifts the top 4 bits of `source` into the bottom of `word`. Left to itself, LLVM takes 3 instructions."""
    if is_nvidia_at_least(architecture(), 0):
        pushed = tl.inline_asm_elementwise(
            "shf.l.wrap.b32 $0, $2, $1, 4;", "=r,r,r", [word, source], tl.uint32, True, 1
        )
    else:
        pushed = (word << 4) | (source >> 28)
    return pushed
