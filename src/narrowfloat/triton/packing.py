"""Packs codes into a little-endian bit stream along the last axis, and unpacks them."""

import triton
import triton.language as tl

from narrowfloat.formats.dtypes import DTYPES, float8_e4m3fn, float8_e5m2
from narrowfloat.formats.rules import float32_bits
from narrowfloat.triton import native
from narrowfloat.triton.compile_time import architecture, compile_time, describe_dtype, is_nvidia_at_least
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
    if usual and dtype.is_mx_fp6 and is_nvidia_at_least(architecture(), 89):
        words = _fp6_words(tl.where(x != x, dtype.max, x) if nan_matters else x, dtype)
    elif usual and merges and native.is_native(architecture(), dtype.name):
        values = deinterleave(x, 8)
        if bits == 4:
            words = (native.encode_word(values, dtype),)
        else:
            words = (native.encode_word(values[:4], dtype), native.encode_word(values[4:], dtype))
    elif usual and dtype.is_mx_fp4:
        if nan_matters:
            x = tl.where(x != x, dtype.max, x)
        words = (fp4_word(x, 1.0, x, dtype),)
    elif rounding == "stochastic" and bits == 4 and dtype.is_mx_fp4 and is_nvidia_at_least(architecture(), 0):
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
    """Gives the codes of `codes_of`, 8 per word, in a third of the instructions. It needs an NVIDIA GPU.

    Times 2^-126, E2M1's subnormals are float32's, so bits 22 to 24 hold the code and the bits below hold the fraction
    to which the noise is added.
    """
    clamps_pairs: tl.constexpr = is_nvidia_at_least(architecture(), 86)
    rounded = tl.inline_asm_elementwise(
        "{ .reg .b32 y; mul.rz.f32 y, $1, 0f00800000; dp2a.lo.u32.u32 $0, $2, 64, y; }",
        "=r,f,r",
        [x if clamps_pairs else tl.clamp(x, -6.0, 6.0), noise.to(tl.int32)],
        tl.int32,
        True,
        1,
    )
    v = deinterleave(rounded, 8)
    p0, p1 = _signed_codes(v[0], v[4], clamps_pairs), _signed_codes(v[1], v[5], clamps_pairs)
    p2, p3 = _signed_codes(v[2], v[6], clamps_pairs), _signed_codes(v[3], v[7], clamps_pairs)
    even, odd = select_bytes(p0, p2, 0x7351), select_bytes(p1, p3, 0x7351)
    return (even >> 4 & 0x0F0F0F0F) | (odd & ~0x0F0F0F0F)


@triton.jit
def _signed_codes(low: tl.tensor, high: tl.tensor, clamps: tl.constexpr) -> tl.tensor:
    """Returns a word with a code in the top nibble of each half. Multiplying by 65 copies it to just below its sign."""
    pair = select_bytes(low, high, 0x7632)
    if clamps:
        largest: tl.constexpr = 0x01C001C0
        pair = tl.inline_asm_elementwise(
            "min.xorsign.abs.bf16x2 $0, $1, $2;", "=r,r,r", [pair, largest], tl.int32, True, 1
        )
    return (pair.to(tl.uint32) & 0x81C081C0) * 65


@compile_time
def _fp6_ptx(name: str) -> str:
    """Returns PTX that encodes four values into 24 bits, through the FP8 dtype that has as many mantissa bits.

    Once the subnormals of the two dtypes coincide, their codes differ only in the place of the sign.
    """
    dtype = DTYPES[name]
    wider = float8_e4m3fn if dtype.mantissa_bits == 3 else float8_e5m2
    limit, factor = (f"0f{float32_bits(each):08X}" for each in (dtype.max, 2.0 ** (wider.minexp - dtype.minexp)))
    convert = f"cvt.rn.satfinite.e{wider.exponent_bits}m{wider.mantissa_bits}x2.f32"
    scale = " ".join(f"min.xorsign.abs.f32 v{i}, ${i + 1}, {limit}; mul.f32 v{i}, v{i}, {factor};" for i in range(4))
    return f"""{{ .reg .b32 v<4>, codes, signs, low, high; .reg .b16 first, second; {scale}
        {convert} first, v1, v0; {convert} second, v3, v2; mov.b32 codes, {{first, second}};
        and.b32 signs, codes, 0x80808080; shr.u32 signs, signs, 2; lop3.b32 codes, codes, 0x1F1F1F1F, signs, 0xEA;
        dp2a.lo.u32.u32 low, 0x00400001, codes, 0; dp2a.hi.u32.u32 high, 0x00400001, codes, 0;
        mad.lo.u32 $0, high, 4096, low; }}"""


@triton.jit
def _fp6_words(x: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """Gives the nearest codes of `codes_of`, packed, in half the instructions. It needs sm_89."""
    halves = tl.inline_asm_elementwise(_fp6_ptx(dtype.name), "=r,f,f,f,f", deinterleave(x, 4), tl.int32, True, 1)
    first, second = deinterleave(halves, 2)
    return first + (second << 24), second >> 8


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
