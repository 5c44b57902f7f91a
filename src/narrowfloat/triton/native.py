"""The hardware's conversions, where they exist and give the reference's bits: to nearest even, saturating."""

from typing import Any

import triton
import triton.language as tl

from narrowfloat.formats.dtypes import DTYPES
from narrowfloat.formats.hardware import hardware
from narrowfloat.triton.compile_time import architecture, compile_time, is_nvidia_at_least
from narrowfloat.triton.tensors import MAGNITUDE, bits_of

TRITON_TYPES = {
    "float8_e4m3fn": tl.float8e4nv,
    "float8_e5m2": tl.float8e5,
    "float8_e4m3fnuz": tl.float8e4b8,
    "float8_e5m2fnuz": tl.float8e5b16,
}


@compile_time
def is_native(target: str, name: str) -> bool:
    """Returns whether to use the hardware's cast.

    NVIDIA's cast to e8m0 is left out because it only rounds up or down, as are the AMD casts that Triton lacks.
    """
    if target.startswith("sm"):
        return DTYPES[name].signed and hardware(target).casts_natively(name)
    return target in ("gfx942", "gfx950") and name in TRITON_TYPES and hardware(target).casts_natively(name)


@compile_time
def _amd_type(name: str) -> Any:
    return TRITON_TYPES[name]


def _ptx_pair(name: str) -> tuple[str, str]:
    """Returns PTX's name for a pair of elements, and the register type that holds it."""
    dtype = DTYPES[name]
    return f"e{dtype.exponent_bits}m{dtype.mantissa_bits}x2", "b8" if dtype.bits == 4 else "b16"


@compile_time
def _encode_ptx(name: str, count: int) -> str:
    """Returns PTX that converts `count` operands into one word, first lowest. Triton's cast rounds twice on sm_89."""
    pair, register = _ptx_pair(name)
    if count == 1:
        body = f"cvt.rn.satfinite.{pair}.f32 p0, 0f00000000, $1; cvt.u32.u{register[1:]} $0, p0;"
    else:
        body = " ".join(f"cvt.rn.satfinite.{pair}.f32 p{i}, ${2 * i + 2}, ${2 * i + 1};" for i in range(count // 2))
        body += f" mov.b32 $0, {{{', '.join(f'p{i}' for i in range(count // 2))}}};"
    return f"{{ .reg .{register} p<4>; {body} }}"


@compile_time
def _operands(count: int) -> str:
    return "=r" + ",f" * count


@compile_time
def _decode_ptx(name: str) -> str:
    pair, register = _ptx_pair(name)
    return (
        f"{{ .reg .{register} p; .reg .b32 both; .reg .b16 low, high; cvt.u{register[1:]}.u32 p, $1; "
        f"cvt.rn.f16x2.{pair} both, p; mov.b32 {{low, high}}, both; cvt.f32.f16 $0, low; }}"
    )


@triton.jit
def encode_word(values: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    """Converts one float32 tensor, or as many as fill 32 bits, to an int32 of codes. It needs an NVIDIA GPU."""
    return tl.inline_asm_elementwise(
        _encode_ptx(dtype.name, len(values)), _operands(len(values)), values, tl.int32, True, 1
    )


@triton.jit
def encode(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if is_nvidia_at_least(architecture(), 0):
        codes = encode_word((x,), dtype)
    else:
        # Only finite values in range reach the instruction, whose handling of the rest depends on a mode register.
        in_range = tl.minimum(tl.maximum(x, -dtype.max), dtype.max)
        codes = in_range.to(_amd_type(dtype.name)).to(tl.uint8, bitcast=True).to(tl.int32)
        codes = tl.where(bits_of(x) & MAGNITUDE > 0x7F800000, dtype.nan_code, codes)
    return codes


@triton.jit
def decode(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if is_nvidia_at_least(architecture(), 0):
        if dtype.bits == 6:
            codes = codes & 63
        values = tl.inline_asm_elementwise(_decode_ptx(dtype.name), "=f,r", [codes], tl.float32, True, 1)
    else:
        values = codes.to(tl.uint8).to(_amd_type(dtype.name), bitcast=True).to(tl.float32)
    return values
