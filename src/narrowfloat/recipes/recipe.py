"""The user's quantization options, checked and with defaults filled in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from narrowfloat.formats.rules import parse_rule
from narrowfloat.formats.schemes import Scheme, parse_scheme


@dataclass(frozen=True)
class Recipe:
    """How to quantize a model. Make one with `parse`.

    Attributes:
        scale_rule: how the block scales are chosen.
        include: globs for layers to quantize besides those that are quantized by default.
        exclude: globs for layers to keep as they are. They win over `include`.
        activations: the scheme in which a linear layer's input is quantized, or "int8"; None leaves it as it is.
    """

    scheme: Scheme
    scale_rule: str
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    activations: str | Scheme | None = None

    @classmethod
    def parse(
        cls,
        operation: str,
        scheme: str | Scheme,
        scale_rule: str | None = None,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        activations: str | Scheme | None = None,
    ) -> Self:
        """Checks the arguments of the public function `operation`."""
        scheme = parse_scheme(operation, scheme)
        if activations not in (None, "int8"):
            parse_scheme(operation, activations)
        rule = default_scale_rule(operation, scheme, scale_rule)
        return cls(scheme, rule, _as_tuple(include), _as_tuple(exclude), activations)


def default_scale_rule(operation: str, scheme: Scheme, rule: str | None = None) -> str:
    """Returns `rule`, or else the default for weights. They are quantized once, so NVFP4 gets the slower "search"."""
    is_nvfp4 = "four_over_six" in scheme.rules
    return parse_rule(operation, scheme, "search" if rule is None and is_nvfp4 else rule).name


def _as_tuple(patterns: Sequence[str]) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)
