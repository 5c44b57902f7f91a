"""Orthogonal transforms applied along the blocked axis before quantizing."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import ClassVar

from narrowfloat.errors import InvalidTypeError, InvalidValueError, check_choice

_TRANSFORMER_ENGINE_SIGNS = "+++-+------+-+--"


@dataclass(frozen=True)
class Hadamard:
    """Multiplies each run of 16 values by `diag(signs) @ H / 4`, which spreads an outlier over the run.

    `H[i, j]` is -1 to the number of bits in `i & j`. A last run shorter than 16 is left as it is.

    Attributes:
        seed: chooses the signs. None gives the fixed ones of NVIDIA's Transformer Engine.
    """

    seed: int | None = None
    size: ClassVar[int] = 16

    def __post_init__(self) -> None:
        if self.seed is None:
            return
        if not (isinstance(self.seed, Integral) and 0 <= int(self.seed) < 1 << 64):
            raise InvalidValueError(f"Hadamard: seed is {self.seed!r}", "pass None or an int from 0 to 2**64 - 1")
        object.__setattr__(self, "seed", int(self.seed))

    @cached_property
    def sign_bits(self) -> int:
        """Bit i is set where sign i is -1. With a seed, these are the low bits of SplitMix64's first output."""
        if self.seed is None:
            return sum(1 << i for i, sign in enumerate(_TRANSFORMER_ENGINE_SIGNS) if sign == "-")
        state = (self.seed + 0x9E3779B97F4A7C15) % (1 << 64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            state = (state ^ state >> shift) * factor % (1 << 64)
        return (state ^ state >> 31) % (1 << self.size)

    @property
    def signs(self) -> tuple[int, ...]:
        return tuple(-1 if self.sign_bits >> i & 1 else 1 for i in range(self.size))


def parse_transform(operation: str, spec: object) -> Hadamard | None:
    if spec is None or isinstance(spec, Hadamard):
        return spec
    if not isinstance(spec, str):
        raise InvalidTypeError(f"{operation}: transform is {spec!r}", "pass None, 'hadamard' or Hadamard(seed)")
    check_choice(operation, "transform", spec, ("hadamard",))
    return Hadamard()
