"""Teaches Triton's front end to convert E4M3 in software. With compile_time.py, it holds all our uses of its internals.

Triton moves E4M3 through memory on any GPU, and only its conversions and dots need sm_89. So those are replaced while
a kernel's IR is being built.
"""

import gc
import hashlib
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.backends.nvidia.compiler import CUDABackend
from triton.language.semantic import TritonSemantic

from narrowfloat.errors import InvalidValueError
from narrowfloat.triton.compile_time import capability_of

TESTED_VERSIONS = ("3.6",)
FIRST_NATIVE = 89

# It is listed among a compilation's FP8 types. That marks it as emulated, and gives it cache entries of its own.
_MARK = f"emulated by narrowfloat {hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]}"

# Four codes become two pairs of float16. A code's fields are placed as if the exponent had float16's bias, which the
# multiplication corrects. Adding 1 to the magnitude and to the sign carries the sign into its place. The bit that it
# leaves, the exponent's highest, is set only for NaN, which is the one magnitude that carries too.
_DECODE_PAIR = """prmt.b32 codes, all, 0, {selector};
    mad.lo.u32 placed, codes, 128, 0x80008000; mad.lo.u32 carried, codes, 128, 0x40804080;
    lop3.b32 placed, placed, carried, 0xC000C000, 0xD2; mul.rn.f16x2 {result}, placed, factor;"""
_DECODE = f"""{{ .reg .b32 all, codes, placed, carried, factor; mov.b32 all, $2; mov.b32 factor, 0x5C005C00;
    {_DECODE_PAIR.format(selector=0x4140, result="$0")} {_DECODE_PAIR.format(selector=0x4342, result="$1")} }}"""

# Triton chooses its own E5M2 conversion once per process, which fails if it has compiled for a later GPU before.
_DECODE_E5M2 = "prmt.b32 $1, 0, $2, 0x7362; prmt.b32 $0, 0, $2, 0x5140;"

# Adding 2^20 times the value's binade leaves its rounded significand in the low bits, as in `_nearest_magnitude`.
_ENCODE = """{ .reg .b32 magnitude, binade, total, code, sign; .reg .pred is_nan;
    abs.f32 magnitude, $1; min.f32 magnitude, magnitude, 0f43E00000;
    and.b32 binade, magnitude, 0x7F800000; max.u32 binade, binade, 0x3C800000;
    fma.rn.f32 total, binade, 0f49800000, magnitude;
    shr.u32 code, total, 20; add.u32 code, code, total; sub.u32 code, code, 1128;
    mov.b32 sign, $1; shr.u32 sign, sign, 24; lop3.b32 code, sign, 0x80, code, 0xE2;
    setp.nan.f32 is_nan, $1, $1; selp.b32 $0, 0x7F, code, is_nan; }"""


def current_capability(device_capability: Callable[[], tuple[int, int]]) -> int:
    """Returns the capability that kernels are compiled for, which `TRITON_OVERRIDE_ARCH` may make an earlier one."""
    return capability_of(triton.knobs.runtime.override_arch or "sm{}{}".format(*device_capability()))


def patch(undo: ExitStack) -> None:
    """Patches Triton, and adds what reverses that to `undo`."""
    undo.callback(forget_compiled_kernels)
    for owner, name, replacement in (
        (CUDABackend, "parse_options", _parse_options),
        (TritonSemantic, "cast", _cast),
        (TritonSemantic, "dot", _dot),
    ):
        original = getattr(owner, name)
        setattr(owner, name, _wrapping(original, replacement))
        undo.callback(setattr, owner, name, original)


def _wrapping(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    return wraps(original)(lambda *arguments, **keywords: replacement(original, *arguments, **keywords))


def forget_compiled_kernels() -> None:
    """Unlike the cache on disk, a kernel's own cache is not keyed by the target's options."""
    for kernel in gc.get_objects():
        if type(kernel) is triton.JITFunction:
            kernel.device_caches.clear()


def _parse_options(original: Callable[..., Any], backend: Any, given: Any) -> Any:
    options = original(backend, given)
    if capability_of(options.arch) >= FIRST_NATIVE:
        return options
    return replace(options, supported_fp8_dtypes=tuple(sorted({*options.supported_fp8_dtypes, "fp8e4nv", _MARK})))


def _is_emulated(semantic: Any, *dtypes: Any) -> bool:
    return tl.float8e4nv in dtypes and _MARK in semantic.builder.options.supported_fp8_dtypes


def _cast(
    original: Callable[..., Any], semantic: Any, input: Any, dst_ty: Any, fp_downcast_rounding: Any = None
) -> Any:
    source, target = input.type.scalar, dst_ty.scalar
    if source == target or not _is_emulated(semantic, source, target):
        return original(semantic, input, dst_ty, fp_downcast_rounding)
    if source == tl.float8e4nv:
        return original(semantic, _as_float16(semantic, input), target)
    if fp_downcast_rounding not in (None, "rtne"):
        raise InvalidValueError(f"emulate_fp8: the rounding is {fp_downcast_rounding!r}", "E4M3 has only 'rtne'")
    floats = original(semantic, input, tl.float32)
    codes = tl.inline_asm_elementwise(_ENCODE, "=r,f", [floats], tl.int32, True, 1, _semantic=semantic)
    return semantic.bitcast(original(semantic, codes, tl.uint8), tl.float8e4nv)


def _dot(original: Callable[..., Any], semantic: Any, lhs: Any, rhs: Any, *rest: Any, **keywords: Any) -> Any:
    if lhs.dtype.is_fp8() and rhs.dtype.is_fp8() and _is_emulated(semantic, lhs.dtype, rhs.dtype):
        # Triton would move a pure conversion behind the exchange through shared memory, where several warps repeat it.
        lhs, rhs = (_as_float16(semantic, each, is_pure=False) for each in (lhs, rhs))
    return original(semantic, lhs, rhs, *rest, **keywords)


def _as_float16(semantic: Any, x: Any, is_pure: bool = True) -> Any:
    """Converts any FP8 type to float16, which holds all its values."""
    if x.dtype not in (tl.float8e4nv, tl.float8e5):
        return semantic.cast(x, tl.float16)
    assembly = _DECODE if x.dtype == tl.float8e4nv else _DECODE_E5M2
    decode = partial(tl.inline_asm_elementwise, assembly, "=r,=r,r", is_pure=is_pure, _semantic=semantic)
    codes = semantic.bitcast(x, tl.uint8)
    if math.prod(map(int, x.shape)) >= 4:
        return decode([codes], dtype=tl.float16, pack=4)
    pairs = decode([semantic.cast(codes, tl.uint32)], dtype=(tl.uint32, tl.uint32), pack=1)
    return semantic.bitcast(semantic.cast(pairs[0], tl.uint16), tl.float16)
