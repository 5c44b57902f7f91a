"""Chooses the Triton GEMM's arithmetic and tile sizes. The choices are fixed: nothing autotunes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl

from narrowfloat.backends.gpu.runtime.device import Target
from narrowfloat.backends.interface import QuantDesc
from narrowfloat.formats import dtypes
from narrowfloat.formats.hardware import hardware

PROMOTE_EVERY = 128  # values of K that an FP8 tensor core may sum before float32 takes over
DOT_TYPES = {"bfloat16": tl.bfloat16, "float16": tl.float16, "tf32": tl.float32, "float32": tl.float32}
BLOCK_SCALED_NAMES = {dtypes.float8_e4m3fn: "e4m3", dtypes.float8_e5m2: "e5m2", dtypes.float4_e2m1fn: "e2m1"}


@dataclass(frozen=True, kw_only=True)
class TileConfig:
    tile_m: int
    tile_n: int
    tile_k: int
    warps: int
    stages: int
    programs_per_sm: int = 2  # the occupancy that split-K aims for


class OperandType(NamedTuple):
    """What the kernel must know of an operand when it is compiled."""

    desc: QuantDesc | None
    dtype: torch.dtype
    transposed: bool

    @property
    def block(self) -> tuple[int, int]:
        """A block's extent across rows and along K, with 0 for a whole axis."""
        across, along = self.desc.scheme.block if self.desc else (None, None)
        return (across or 0, along or 0) if self.blocked_along_k else (along or 0, across or 0)

    @property
    def blocked_along_k(self) -> bool:
        return self.desc is not None and (self.desc.axis == -1) != self.transposed

    def scaling(self, tile_k: int) -> str | None:
        """Returns where the scales are applied: to the "values", to the sums of each K "step", or at the "end"."""
        if self.desc is None:
            return None
        scheme = self.desc.scheme
        if scheme.signed_scales or self.block[1] % tile_k:
            return "values"
        return "step" if self.block[1] else "end"

    def exact_methods(self, tile_k: int) -> set[str]:
        """Returns the dot types that hold this operand's values without rounding."""
        if self.desc is None:
            return {"float32"} | (
                set() if self.dtype == torch.float32 else {"tf32", str(self.dtype).removeprefix("torch.")}
            )
        element, scale = self.desc.scheme.element, self.desc.scheme.scale
        if self.scaling(tile_k) != "values":
            return set(DOT_TYPES)
        digits = element.mantissa_bits + 1 + (scale.mantissa_bits + 1) * scale.has_zero
        in_range = element.max * scale.max <= dtypes.float16.max
        in_range &= element.smallest_subnormal * scale.smallest_subnormal >= dtypes.float16.smallest_subnormal
        holds = {"bfloat16": digits <= 8, "float16": digits <= 11 and in_range, "tf32": digits <= 11, "float32": True}
        return {method for method in holds if holds[method]}


def choose_method(x: OperandType, w: OperandType, k: int, float32_sums: bool, target: Target) -> str:
    """Chooses the fastest kind of dot that represents both operands exactly."""
    if target.name == "interpreter":  # which has neither bfloat16 nor FP8
        return "float32"
    device, tile_k = hardware(target.name), PROMOTE_EVERY
    if x.desc and w.desc and not float32_sums:
        a, b = x.desc.scheme, w.desc.scheme
        along_rows = all(side.blocked_along_k and not side.transposed for side in (x, w))
        typed = all(each.element in BLOCK_SCALED_NAMES and each.scale.is_narrow for each in (a, b))
        if (
            along_rows
            and typed
            and x.desc.packed
            and w.desc.packed
            and k % 32 == 0
            and device.multiplies_natively(a, b)
        ):
            return "block-scaled"
        unscaled = "values" not in (x.scaling(tile_k), w.scaling(tile_k))
        if unscaled and a.element.bits == b.element.bits == 8 and device.multiplies_natively(a.element, b.element):
            return "FP8"
    absent = {"tf32"} if target.capability < 80 else set()
    absent |= {"bfloat16"} if not device.multiplies_natively("bfloat16", "bfloat16") else set()
    return next(method for method in DOT_TYPES if method in x.exact_methods(tile_k) & w.exact_methods(tile_k) - absent)


def choose_tiles(m: int, method: str, narrow_x: bool, scales_steps: bool, target: Target) -> TileConfig:
    """Chooses tile sizes from a few classes of M, so that a new batch size rarely compiles a new kernel."""
    tokens = next((size for size in (16, 64, 128) if m <= size), 256)
    if method in ("float32", "tf32") or target.capability < 80:
        return TileConfig(tile_m=min(tokens, 64), tile_n=64, tile_k=32, warps=4, stages=2)
    if method == "block-scaled":
        return TileConfig(tile_m=128, tile_n=128, tile_k=128, warps=4, stages=3)
    if narrow_x or scales_steps or target.capability != 90:
        tokens = min(tokens, 128)
    if target.capability != 90:  # these fit the 100 KB of shared memory that most GPUs have
        tile_n, warps = (64, 4) if tokens < 128 else (128, 8)
        return TileConfig(tile_m=tokens, tile_n=tile_n, tile_k=64, warps=warps, stages=3)
    if tokens < 128:
        return TileConfig(tile_m=tokens, tile_n=64, tile_k=128, warps=4, stages=3)
    tile_k = 128 if tokens == 128 else 64
    return TileConfig(tile_m=tokens, tile_n=128, tile_k=tile_k, warps=8, stages=3, programs_per_sm=1)
