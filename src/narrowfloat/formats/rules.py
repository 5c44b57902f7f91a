"""Rounding modes, and scale rules reduced to the few numbers that a kernel needs."""

import math
import struct
from dataclasses import dataclass
from functools import cache

from narrowfloat.errors import InvalidValueError, check_exact_choice, suggest
from narrowfloat.formats.dtypes import float32
from narrowfloat.formats.schemes import Scheme

ROUNDINGS = ("nearest_even", "nearest_away", "nearest_toward_zero", "toward_zero", "up", "down", "stochastic")

NOISE_BITS = 16
"""Random bits per element in stochastic rounding."""


@dataclass(frozen=True)
class Candidate:
    """One scale that a rule tries: the code for `target`, moved by `step` codes."""

    target: float  # the element value that the block's maximum is mapped to; unused for powers of two
    step: int = 0


@dataclass(frozen=True)
class ScaleRule:
    """How a block's scale follows from its largest magnitude `amax` and the tensor scale `t` (or 1).

    With a `carry` the scale is 2^e, where e is the exponent field of `bits(amax) + carry`, unbiased, minus the
    element's `emax`. Otherwise it is `amax / (target * t)` rounded to the scale dtype, and one code lower if the
    element's maximum would then decode to infinity. Either is first kept within [lowest, highest], and so is a step.
    Of several candidates the one with the least squared error wins, the first on a tie.
    """

    name: str
    carry: int | None
    candidates: tuple[Candidate, ...]
    lowest: float
    highest: float
    tensor_divisor: float  # t = max(finite amax of the tensor / tensor_divisor, lowest_tensor_scale)
    lowest_tensor_scale: float

    @property
    def is_search(self) -> bool:
        return len(self.candidates) > 1


def parse_rule(operation: str, scheme: Scheme, name: str | None) -> ScaleRule:
    if name is None:
        name = scheme.default_rule
    name = name.lower().replace("-", "_") if isinstance(name, str) else name
    if name not in scheme.rules:
        hint = suggest(str(name), scheme.rules)
        choices = f" (its rules are {', '.join(scheme.rules)})" if "?" in hint else ""
        raise InvalidValueError(f"{operation}: {scheme} has no scale rule {name!r}{choices}", hint)
    return _rule(scheme, name)


def parse_rounding(operation: str, rounding: object) -> str:
    return check_exact_choice(operation, "rounding", rounding, ROUNDINGS)


def float32_bits(value: float) -> int:
    return int(struct.unpack("<I", struct.pack("<f", value))[0])


@cache
def _rule(scheme: Scheme, name: str) -> ScaleRule:
    element, scale = scheme.element, scheme.scale
    fraction = (1 << float32.mantissa_bits) - 1
    # What must be added to amax's bits for the exponent to rise exactly when the rule rounds up.
    carry = {
        "floor": 0,
        "ceil": fraction,
        "rceil": fraction - (float32_bits(element.max) & fraction),
        "even": 1 << (float32.mantissa_bits - 1 - element.mantissa_bits),
        "search": None if scale.has_zero else 0,
    }.get(name)

    candidates, top_scale = [Candidate(element.max)], scale.max
    if name == "search":
        candidates += [Candidate(element.max, step) for step in ((-2, -1, 1, 2, 3, 4, 5, 6) if carry is None else (1,))]
    elif name == "four_over_six":
        candidates.append(Candidate(element.value(element.max_code - 1)))
        top_scale = math.ldexp(1, scale.emax)  # leaves room above for the second candidate

    return ScaleRule(
        name=name,
        carry=carry,
        candidates=tuple(candidates),
        lowest=max(scale.smallest_subnormal, float32.smallest_normal) if scale.has_zero else scale.smallest_normal,
        highest=scale.max if carry is None else math.ldexp(1, min(scale.emax, float32.emax - element.emax)),
        tensor_divisor=element.max * top_scale if scheme.tensor_scaled else 1.0,
        lowest_tensor_scale=float32.smallest_normal / scale.smallest_subnormal if scheme.tensor_scaled else 1.0,
    )
