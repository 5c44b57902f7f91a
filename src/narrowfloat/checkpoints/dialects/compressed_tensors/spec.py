"""Translates between schemes and the config's quantization arguments, and matches the config's targets."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from narrowfloat.checkpoints.dialects.parts import ORDINARY_SCALES
from narrowfloat.checkpoints.sources.opening import AS_STORED
from narrowfloat.errors import CheckpointError
from narrowfloat.formats import dtypes, schemes
from narrowfloat.formats.schemes import Block, Scheme

METHOD = "compressed-tensors"
EXACT_TENSOR_SCALES = "narrowfloat.tensor_scales"
"""The header metadata key for a JSON object of the global scales that do not survive rounding to a divisor."""
FLOAT_FORMAT = "float-quantized"
NARROW_FORMATS = {
    schemes.mxfp8: "mxfp8-quantized",
    schemes.mxfp6: "mxfp6-pack-quantized",
    schemes.mxfp4: "mxfp4-pack-quantized",
    schemes.nvfp4: "nvfp4-pack-quantized",
}
_ELEMENTS = {8: dtypes.float8_e4m3fn, 6: dtypes.float6_e2m3fn, 4: dtypes.float4_e2m1fn}
_ENDING = re.compile(r"re:\(\.\*\\\.\)\?((?:\w|\\[.-])+)\$")


@cache
def described(scheme: Scheme) -> Scheme | None:
    """Returns the scheme that a config would record for `scheme`, or None. Any FP8 but MXFP8 gets float32 scales."""
    if scheme in NARROW_FORMATS:
        return scheme
    across, along = scheme.block
    is_blocked = across == 1 or (across is None) == (along is None)
    is_fp8 = scheme.element == dtypes.float8_e4m3fn and not (scheme.tensor_scaled or scheme.signed_scales)
    return replace(scheme, scale=dtypes.float32) if is_fp8 and is_blocked else None


def to_arguments(scheme: Scheme, dynamic: bool | str = False) -> dict[str, Any]:
    """Returns the quantization arguments for a scheme that `described` returned."""
    result: dict[str, Any] = {"type": "float", "num_bits": scheme.element.bits, "symmetric": True, "dynamic": dynamic}
    match scheme.block:
        case (None, None):
            result["strategy"] = "tensor"
        case (1, None):
            result["strategy"] = "token" if dynamic else "channel"
        case (1, size):
            result |= {"strategy": "tensor_group" if scheme.tensor_scaled else "group", "group_size": size}
        case _:
            result |= {"strategy": "block", "block_structure": list(scheme.block)}
    if scheme.scale.is_narrow:
        result["scale_dtype"] = "torch.uint8" if scheme.scale == dtypes.float8_e8m0fnu else f"torch.{scheme.scale}"
    return result


def from_arguments(what: str, arguments: Mapping[str, Any], stored_as: str | None = None) -> Scheme:
    """The inverse of `to_arguments`. `stored_as` is the config's `format`, and `what` begins any error message."""
    kind, bits = str(arguments.get("type", "int")).lower(), arguments.get("num_bits", 8)
    if kind != "float" or bits not in _ELEMENTS:
        raise CheckpointError(f"{what} are {kind}{bits}, not FP8, FP6 or FP4", "start from the original model")
    if not arguments.get("symmetric", True):
        raise CheckpointError(f"{what} are asymmetric, with zero points", "start from the original model")
    if (order := arguments.get("actorder")) in (True, "group", "dynamic"):
        raise CheckpointError(f"{what} are reordered (actorder {order!r})", "start from the original model")

    size, structure = arguments.get("group_size"), arguments.get("block_structure")
    strategy = str(arguments.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group")).lower()
    blocks: dict[str, Block] = {
        **dict.fromkeys(("tensor", "attn_head"), (None, None)),
        **dict.fromkeys(("channel", "token"), (1, None)),
    }
    if size:
        blocks |= dict.fromkeys(("group", "tensor_group"), (1, size))
    if structure:
        across, along = map(int, structure.split("x")) if isinstance(structure, str) else structure
        blocks["block"] = across, along

    block, scale = blocks.get(strategy), str(arguments.get("scale_dtype")).removeprefix("torch.")
    is_float = bits == 8 and (scale == "None" or dtypes.ALL_DTYPES.get(scale) in ORDINARY_SCALES)
    if block and is_float and strategy != "tensor_group" and stored_as in (None, FLOAT_FORMAT, "naive-quantized"):
        return replace(schemes.fp8_tensor, block=block)
    for scheme, name in NARROW_FORMATS.items():
        is_match = (scheme.element, scheme.block) == (_ELEMENTS[bits], block)
        if is_match and scheme.tensor_scaled == (strategy == "tensor_group") and stored_as in (None, name):
            return scheme
    raise CheckpointError(
        f"{what} are FP{bits} with the strategy {strategy!r}, group size {size} and scale dtype {scale}"
        + f" in the format {stored_as!r}" * bool(stored_as)
        + ", which is not understood",
        AS_STORED,
    )


def endings(module: str) -> list[str]:
    """Returns the suffixes of a dotted name, shortest first: "c", "b.c", "a.b.c"."""
    parts = module.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]


def ending_pattern(ending: str) -> str:
    return rf"re:(.*\.)?{re.escape(ending)}$"


class Targets:
    """Module names, regexes and class names. Regexes from `ending_pattern` go in a dict, as there may be thousands."""

    def __init__(self, targets: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._endings: dict[str, str] = {}
        self._patterns: dict[str, re.Pattern[str]] = {}
        for target in targets:
            if literal := _ENDING.fullmatch(target):
                self._endings[literal[1].replace("\\", "")] = target
            elif target.startswith("re:"):
                try:
                    self._patterns[target] = re.compile(target.removeprefix("re:"))
                except re.error as error:
                    raise ValueError(f"the pattern {target!r}: {error}") from None
            else:
                self._names.add(target)

    def match(self, module: str, kind: str) -> str | None:
        """Returns the winning target, as in compressed-tensors: a name, then the first sorted regex, then the class."""
        if module in self._names:
            return module
        found = [target for target, pattern in self._patterns.items() if pattern.match(module)]
        if self._endings:
            found += filter(None, map(self._endings.get, endings(module)))
        return min(found, default=kind if kind in self._names else None)
