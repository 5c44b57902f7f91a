"""The user's quantization options, checked and with defaults filled in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from narrowfloat.errors import InvalidTypeError
from narrowfloat.formats.rules import parse_rule
from narrowfloat.formats.schemes import Scheme, parse_scheme
from narrowfloat.recipes.activations import paired_activations

NONE = "none"
"""Stands in place of a scheme for something that is not to be quantized."""


@dataclass(frozen=True)
class Recipe:
    """How to quantize a model. Make one with `parse`.

    Attributes:
        scale_rule: how the block scales are chosen.
        include: globs for layers to quantize besides those that are quantized by default.
        exclude: globs for layers to keep as they are. They win over `include`.
        activations: the scheme in which a linear layer's input is quantized, or "int8"; None leaves it as it is.
        layers: globs for layers, each with its own scheme or with None to keep them. The last match wins.
    """

    scheme: Scheme
    scale_rule: str
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    activations: str | Scheme | None = None
    layers: tuple[tuple[str, Scheme | None], ...] = ()

    @classmethod
    def parse(
        cls,
        operation: str,
        scheme: str | Scheme,
        scale_rule: str | None = None,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        activations: str | Scheme | None = None,
        *,
        layers: Sequence[tuple[str, str | Scheme | None]] = (),
    ) -> Self:
        """Checks the arguments of the public function `operation`."""
        scheme = parse_scheme(operation, scheme)
        if activations not in (None, "int8"):
            parse_scheme(operation, activations)
        rule = default_scale_rule(operation, scheme, scale_rule)
        mixed: dict[str, Scheme | None] = {}
        for pattern, other in layers:
            if not isinstance(pattern, str):
                raise InvalidTypeError(f"{operation}: {pattern!r} is not a pattern", "pass a glob such as 'down_proj'")
            mixed.pop(pattern, None)  # a repeated pattern takes its last place
            mixed[pattern] = None if is_none(other) else parse_scheme(operation, other)
        return cls(scheme, rule, _as_tuple(include), _as_tuple(exclude), activations, tuple(mixed.items()))

    def scale_rule_for(self, scheme: Scheme) -> str:
        """Returns the scale rule for weights in `scheme`. Any scheme but the main one gets its default."""
        return self.scale_rule if scheme == self.scheme else default_scale_rule("quantize", scheme)

    def activations_for(self, scheme: Scheme) -> str | Scheme | None:
        """Returns the scheme of the input to a layer whose weight is in `scheme`."""
        if scheme == self.scheme or self.activations in (None, "int8"):
            return self.activations
        return paired_activations(scheme, parse_scheme("quantize", self.activations))


def is_none(scheme: object) -> bool:
    return scheme is None or (isinstance(scheme, str) and scheme.lower() == NONE)


def default_scale_rule(operation: str, scheme: Scheme, rule: str | None = None) -> str:
    """Returns `rule`, or else the default for weights. They are quantized once, so NVFP4 gets the slower "search"."""
    is_nvfp4 = "four_over_six" in scheme.rules
    return parse_rule(operation, scheme, "search" if rule is None and is_nvfp4 else rule).name


def _as_tuple(patterns: Sequence[str]) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)
