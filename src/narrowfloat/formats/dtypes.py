"""Element encodings. Each is described once; its limits and special codes follow from the description."""

import enum
import math
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from importlib import import_module
from typing import Any

import numpy as np

from narrowfloat.errors import InvalidTypeError, InvalidValueError


class Specials(enum.Enum):
    """Which codes are not finite numbers."""

    IEEE = "ieee"  # the top exponent holds infinity (mantissa 0) and NaNs
    NAN_AT_TOP = "nan_at_top"  # all ones is NaN; there is no infinity
    NAN_AT_NEGATIVE_ZERO = "nan_at_negative_zero"  # the sign bit alone is NaN; no infinity and no -0
    NONE = "none"


_E8M0 = 8, 0, 127, Specials.NAN_AT_TOP


@dataclass(frozen=True, repr=False)
class DType:
    """One element's encoding: a sign bit (highest), then exponent, then mantissa.

    The limits have the names and meanings that `numpy.finfo` gives them.
    """

    name: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Specials
    signed: bool = True

    def __post_init__(self) -> None:
        """Rejects encodings that the kernels would get wrong. They treat any unsigned dtype as e8m0."""
        if not self.signed:
            is_supported = (self.exponent_bits, self.mantissa_bits, self.bias, self.specials) == _E8M0
        elif self.is_narrow:
            has_width = self.bits in (4, 6) or (self.bits == 8 and self.has_nan)
            has_fields = self.mantissa_bits > 0 and 2 <= self.exponent_bits <= 5
            is_supported = has_width and has_fields and 0 < self.bias <= 1 << self.exponent_bits
        else:
            is_supported = self.name in ("bfloat16", "float16", "float32", "float64")
        if not is_supported:
            raise InvalidValueError(
                f"DType: no kernel encodes {self.name}",
                "give it a sign, a mantissa, 2 to 5 exponent bits, a bias from "
                "1 to 2^exponent_bits, and 4 or 6 bits in all, or 8 with a NaN",
            )

    def __repr__(self) -> str:
        return f"narrowfloat.{self.name}"

    def __str__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        return hash(self.name)

    @cached_property
    def bits(self) -> int:
        return self.signed + self.exponent_bits + self.mantissa_bits

    @cached_property
    def is_narrow(self) -> bool:
        """Whether an element fits in a byte, unlike the four ordinary floats."""
        return self.bits <= 8

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy dtype with the same encoding. NumPy gives FP4 and FP6 a whole byte."""
        return numpy_dtype(self.name)

    @property
    def has_infinity(self) -> bool:
        return self.specials is Specials.IEEE

    @property
    def has_nan(self) -> bool:
        return self.specials is not Specials.NONE

    @property
    def has_zero(self) -> bool:
        """Whether zero is a value. It is not in e8m0, whose code 0 is one more power of two."""
        return self.mantissa_bits > 0

    @property
    def has_negative_zero(self) -> bool:
        return self.signed and self.specials is not Specials.NAN_AT_NEGATIVE_ZERO

    @cached_property
    def sign_mask(self) -> int:
        return self.signed << (self.bits - 1)

    @cached_property
    def magnitude_mask(self) -> int:
        return (1 << (self.exponent_bits + self.mantissa_bits)) - 1

    @cached_property
    def max_code(self) -> int:
        """The code of the largest finite value. In a dtype with NaN, the next code is what overflow gives."""
        reserved = {Specials.IEEE: 1 << self.mantissa_bits, Specials.NAN_AT_TOP: 1}
        return self.magnitude_mask - reserved.get(self.specials, 0)

    @property
    def infinity_code(self) -> int | None:
        return self.max_code + 1 if self.has_infinity else None

    @cached_property
    def nan_code(self) -> int | None:
        """The NaN that we write: the quiet one, where there are several."""
        if not self.has_nan:
            return None
        return self.max_code + 1 + (1 << (self.mantissa_bits - 1) if self.has_infinity else 0)

    @cached_property
    def emax(self) -> int:
        """The exponent of the largest value: floor(log2(max))."""
        return (self.max_code >> self.mantissa_bits) - self.bias

    @cached_property
    def minexp(self) -> int:
        """The exponent of the smallest normal value."""
        return self.has_zero - self.bias

    @property
    def maxexp(self) -> int:
        """The exponent of the smallest power of two that overflows."""
        return self.emax + 1

    @cached_property
    def max(self) -> float:
        return self.value(self.max_code)

    @property
    def min(self) -> float:
        return -self.max if self.signed else self.smallest_normal

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1, self.minexp)

    @property
    def smallest_subnormal(self) -> float:
        return math.ldexp(1, self.minexp - self.mantissa_bits)

    @property
    def eps(self) -> float:
        """The distance from 1 to the next larger value."""
        return math.ldexp(1, -self.mantissa_bits)

    @property
    def tiny(self) -> float:
        return self.smallest_normal

    @property
    def nexp(self) -> int:
        return self.exponent_bits

    @property
    def nmant(self) -> int:
        return self.mantissa_bits

    def value(self, code: int) -> float:
        """Returns the number that `code` stands for."""
        magnitude, sign = code & self.magnitude_mask, -1.0 if code & self.sign_mask else 1.0
        if magnitude == self.infinity_code:
            return sign * math.inf
        if magnitude > self.max_code or code == self.nan_code:
            return math.nan
        exponent, mantissa = divmod(magnitude, 1 << self.mantissa_bits)
        if exponent == 0 and self.has_zero:
            return sign * mantissa * self.smallest_subnormal
        return sign * math.ldexp(1 + mantissa * self.eps, exponent - self.bias)

    def row_bytes(self, length: int, packed: bool = True) -> int:
        """Returns the bytes that a stored row of `length` elements takes."""
        return (length * self.bits + 7) // 8 if packed or not self.is_narrow else length


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """Returns NumPy's dtype of this name, or else ml_dtypes', which is imported late because it is slow to load."""
    scalar: type[np.generic] | None = getattr(np if hasattr(np, name) else import_module("ml_dtypes"), name, None)
    if scalar is None:
        raise InvalidTypeError(f"neither NumPy nor ml_dtypes has a dtype for {name}", "use codes() or dequantize")
    return np.dtype(scalar)


float8_e3m4 = DType("float8_e3m4", 3, 4, 3, Specials.IEEE)
float8_e4m3 = DType("float8_e4m3", 4, 3, 7, Specials.IEEE)
float8_e4m3b11fnuz = DType("float8_e4m3b11fnuz", 4, 3, 11, Specials.NAN_AT_NEGATIVE_ZERO)
float8_e4m3fn = DType("float8_e4m3fn", 4, 3, 7, Specials.NAN_AT_TOP)
float8_e4m3fnuz = DType("float8_e4m3fnuz", 4, 3, 8, Specials.NAN_AT_NEGATIVE_ZERO)
float8_e5m2 = DType("float8_e5m2", 5, 2, 15, Specials.IEEE)
float8_e5m2fnuz = DType("float8_e5m2fnuz", 5, 2, 16, Specials.NAN_AT_NEGATIVE_ZERO)
float8_e8m0fnu = DType("float8_e8m0fnu", 8, 0, 127, Specials.NAN_AT_TOP, signed=False)
float6_e2m3fn = DType("float6_e2m3fn", 2, 3, 1, Specials.NONE)
float6_e3m2fn = DType("float6_e3m2fn", 3, 2, 3, Specials.NONE)
float4_e2m1fn = DType("float4_e2m1fn", 2, 1, 1, Specials.NONE)

bfloat16 = DType("bfloat16", 8, 7, 127, Specials.IEEE)
float16 = DType("float16", 5, 10, 15, Specials.IEEE)
float32 = DType("float32", 8, 23, 127, Specials.IEEE)
float64 = DType("float64", 11, 52, 1023, Specials.IEEE)

ALL_DTYPES = {value.name: value for value in list(globals().values()) if isinstance(value, DType)}
DTYPES = {name: value for name, value in ALL_DTYPES.items() if value.is_narrow}
"""The narrow dtypes by name."""


@lru_cache(maxsize=256)
def from_numpy(dtype: np.dtype[Any]) -> DType | None:
    """Returns the matching `DType`, or None if there is none or the byte order is not native."""
    return ALL_DTYPES.get(dtype.name) if dtype.isnative else None
