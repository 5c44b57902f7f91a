"""Brings the format descriptions into Triton kernels as compile-time constants.

Of Triton's private names it uses `ConstexprFunction`, `_semantic` and `__triton_builtin__`.
"""

import hashlib
import math
from functools import cache
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.runtime.jit import ConstexprFunction

from narrowfloat.errors import InvalidValueError
from narrowfloat.formats.dtypes import DType, float4_e2m1fn, float6_e2m3fn, float6_e3m2fn, float32
from narrowfloat.formats.rules import float32_bits, parse_rounding, parse_rule
from narrowfloat.formats.schemes import Scheme, parse_scheme
from narrowfloat.formats.spellings import parse_dtype

INTERPRETING = tl.constexpr(bool(triton.knobs.runtime.interpret))
NEAREST_EVEN = tl.constexpr("nearest_even")  # a default argument cannot be a bare string

_PACKAGE = Path(__file__).parent.parent
_SOURCES = sorted([*_PACKAGE.glob("formats/*.py"), *_PACKAGE.glob("triton/*.py")])
_SOURCES_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()


class compile_time(ConstexprFunction):
    """Marks a Python function that a kernel calls while it is compiled.

    Unlike `triton.constexpr_function`, it may call ordinary Python. Triton's disk cache cannot see into such calls,
    so the key covers the sources that they reach.
    """

    @property
    def cache_key(self) -> str:
        return f"{self.src}{_SOURCES_DIGEST}"


def _wrap(value: Any) -> tl.constexpr:
    return tl.constexpr(tuple(map(_wrap, value)) if isinstance(value, tuple) else value)


class Constants:
    """Named values that travel as one `tl.constexpr` argument."""

    def __init__(self, **values: Any) -> None:
        self._key = hashlib.sha256(repr(values).encode()).hexdigest()[:20]
        self.__dict__.update(values if INTERPRETING else {name: _wrap(value) for name, value in values.items()})

    def __repr__(self) -> str:
        return f"constants_{self._key}"

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constants) and self._key == other._key


def architecture(_semantic: Any = None) -> tl.constexpr:
    """Returns the architecture that the kernel is being compiled for, such as "sm90" or "gfx942"."""
    return tl.constexpr(_semantic.builder.options.arch) if _semantic else "interpreter"


architecture.__triton_builtin__ = True  # type: ignore[attr-defined]


def capability_of(name: str) -> int:
    """Returns 90 for "sm90" or "sm90a"."""
    return int(name.removeprefix("sm").rstrip("af"))


@compile_time
def is_nvidia_at_least(name: str, capability: int) -> bool:
    return name.startswith("sm") and capability_of(name) >= capability


@compile_time
def rounding_mode(mode: str, has_noise: bool) -> str:
    if (parse_rounding("encode", mode) == "stochastic") != has_noise:
        raise InvalidValueError(f"encode: rounding is {mode!r}", "pass noise if it is stochastic, and only then")
    return mode


@compile_time
def describe_dtype(spec: Any) -> Constants:
    if isinstance(spec, Constants):
        return spec
    dtype = parse_dtype("narrowfloat.triton", spec)[0]
    if not dtype.is_narrow:
        raise InvalidValueError(f"narrowfloat.triton: {dtype} is not a narrow dtype", "convert to it with x.to()")
    return dtype_constants(dtype)


@compile_time
def describe_scheme(spec: Any, rule: str | None = None) -> Constants:
    if isinstance(spec, Constants):
        return spec
    scheme = parse_scheme("narrowfloat.triton", spec)
    return scheme_constants(scheme, parse_rule("narrowfloat.triton", scheme, rule).name)


@cache
def dtype_constants(dtype: DType) -> Constants:
    copied = ("name", "bits", "exponent_bits", "mantissa_bits", "signed", "is_narrow", "max", "max_code", "emax")
    flags = ("has_nan", "has_infinity", "has_negative_zero", "sign_mask", "magnitude_mask")
    return Constants(
        **{name: getattr(dtype, name) for name in copied + flags},
        is_mx_fp4=dtype == float4_e2m1fn,  # the shortcuts for these do not hold for other dtypes of their width
        is_mx_fp6=dtype in (float6_e2m3fn, float6_e3m2fn),
        nan_code=dtype.nan_code or dtype.max_code,
        beyond_max=dtype.max + math.ldexp(dtype.eps, dtype.emax),
        normal_field=dtype.minexp + float32.bias,  # float32's exponent field at the smallest normal value
        dropped_bits=float32.mantissa_bits - dtype.mantissa_bits,
        rebias=math.ldexp(1, float32.bias - dtype.bias),
        storage=tl.uint8 if dtype.is_narrow else getattr(tl, dtype.name),
    )


@cache
def scheme_constants(scheme: Scheme, rule_name: str) -> Constants:
    rule = parse_rule("narrowfloat.triton", scheme, rule_name)
    return Constants(
        element=dtype_constants(scheme.element),
        scale=dtype_constants(scheme.scale),
        across=scheme.block[0],
        along=scheme.block[1],
        tensor_scaled=scheme.tensor_scaled,
        n_scales=1 + scheme.signed_scales,
        carry=rule.carry,
        n_candidates=len(rule.candidates),
        candidates=tuple(Constants(target=each.target, step=each.step) for each in rule.candidates),
        lowest_bits=float32_bits(rule.lowest),
        highest_bits=float32_bits(rule.highest),
    )
