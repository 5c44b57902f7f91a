"""Configures and launches gemv.cu."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from narrowfloat.backends.gpu.gemm.cuda.launch import paths
from narrowfloat.backends.gpu.gemm.cuda.weights import CHUNK, WHOLE_AXIS, WeightDesc, describe_weight
from narrowfloat.backends.gpu.runtime import nvrtc
from narrowfloat.backends.gpu.runtime.arguments import (
    TORCH_TYPES,
    TYPES,
    Float64,
    Int64,
    address_of,
    declare,
    float_bits,
    pack,
)
from narrowfloat.backends.gpu.runtime.device import Target
from narrowfloat.backends.interface import Parts, QuantDesc
from narrowfloat.formats.dtypes import float32

FILES = (*paths(()), Path(__file__).with_name("gemv.cu"))
MAX_WEIGHTS = 3
_WARPS = 16
_MAX_TILES = 2 * _WARPS  # a thread block has a thread for each of its weight rows


class Ending(IntEnum):
    """What becomes of the products."""

    STORE = 0  # they are written one after another
    GATE = 1  # silu of the first is multiplied by the second
    ADD = 2  # the only one is added to the output


class Matrix(NamedTuple):
    """A weight [experts, n, k] that the kernel accepts."""

    desc: WeightDesc
    parts: Parts
    bias: Tensor | None
    first_row: int = 0  # where an up projection starts, if it is stacked under its gate

    @property
    def format(self) -> tuple[object, ...]:
        """What the weights of one launch must have in common."""
        return self.desc.bits, self.desc.scale, self.desc.k, self.desc.scale_k_shift


class Routing(NamedTuple):
    """Chooses experts. The kernel before a launch that ends in `ADD` must not be the one that writes the logits."""

    logits: Tensor
    top_k: int
    normalizes: bool


class Shape(NamedTuple):
    """What the kernel is compiled for. Each field becomes a macro with its name in capitals."""

    bits: int
    scale_type: int
    x_type: int
    width: int
    normalizes: bool
    ending: int
    experts: int  # 0 if the weights have none
    top_k: int
    max_tiles: int

    @property
    def item_k(self) -> int:
        return 2 * CHUNK if self.bits == 4 else CHUNK

    @property
    def shared_bytes(self) -> int:
        """A bound on the size of `Shared`."""
        x_bytes = 2 * (self.width + -self.width % self.item_k) * (self.top_k if self.ending == Ending.ADD else 1)
        return x_bytes + self.max_tiles * (448 + 64 * _WARPS) + 4 * self.experts + 2048

    def macros(self) -> dict[str, object]:
        return {name.upper(): int(value) for name, value in self._asdict().items()} | {
            "ARGUMENT_FIELDS": declare(Arguments),
            "WEIGHT_FIELDS": declare(Weight),
            "ONE_TOKEN": 1,
            "WARPS": _WARPS,
            "RAGGED_K": int(self.width % self.item_k > 0),
            "SCALE_PER_CHUNK": int(self.bits == 8),
            "SHARED_BYTES": self.shared_bytes,
        }


class Arguments(NamedTuple):
    x: Annotated[int, "const uint4*"]
    gain: Annotated[int, "const u8*"]
    epsilon: Float64
    router_logits: Annotated[int, "const void*"]
    normalizes: Int64  # whether the experts' weights are divided by their sum
    gate_logit: Annotated[int, "const void*"]  # may be null
    out: Annotated[int, "void*"]
    out_type: Int64
    outputs: Int64  # for each expert
    tiles: Int64
    scale_k_shift: Int64


class Weight(NamedTuple):
    codes: Annotated[int, "const u8*"] = 0
    scales: Annotated[int, "const u8*"] = 0
    tensor_scale: Annotated[int, "const float*"] = 0  # may be null
    bias: Annotated[int, "const void*"] = 0  # may be null
    N: Int64 = 0
    K: Int64 = 0
    first_row: Int64 = 0
    tensor_scale_stride: Int64 = 0
    scale_group_stride: Int64 = 0
    scale_row_stride: Int64 = 0
    scale_row_shift: Int64 = 0


def matrix_of(parts: Parts, desc: QuantDesc | None, bias: Tensor | None) -> Matrix | None:
    """Returns None unless the kernel accepts this contiguous weight. Without `desc`, it has the type of x."""
    if desc is None:
        groups, n, k = (1, *parts.elements.shape)[-3:]
        w = WeightDesc(16, float32, n, k, groups, 0, 0, WHOLE_AXIS, WHOLE_AXIS)
    else:
        w = describe_weight(desc) if desc.axis == -1 else None
    is_aligned = parts.elements.data_ptr() % 16 == 0 and address_of(parts.scales) % 4 == 0
    return Matrix(w, parts, bias) if w and w.k % 64 == 0 and is_aligned else None


def bind(
    target: Target,
    x: Tensor,
    matrices: Sequence[Matrix],
    out: Tensor,
    ending: Ending,
    *,
    gain: Tensor | None = None,
    epsilon: float = 0.0,
    routing: Routing | None = None,
    gate_logit: Tensor | None = None,
) -> Callable[[int], None] | None:
    """Returns the launch as a function of the stream, or None if it does not fit. The caller keeps the tensors alive.

    Args:
        x: the input. With `routing`, the output of a `GATE` and the input of an `ADD` are [top_k, size].
        gain: that of an RMSNorm, if x is to be normalized first.
        gate_logit: a value whose sigmoid multiplies what is added.
    """
    w, top_k = matrices[0].desc, routing.top_k if routing else 1
    if len({each.format for each in matrices}) > 1 or top_k > _MAX_TILES or address_of(gain) % 16:
        return None
    outputs, summed = out.shape[-1], top_k if ending == Ending.ADD else 1
    tiles = top_k * -(-outputs // 8) if ending == Ending.GATE else sum(-(-each.desc.n // 16) for each in matrices)
    waves = -(-tiles // (_MAX_TILES // summed * target.n_sms))
    blocks = min(tiles, waves * target.n_sms)
    types, experts = (TYPES.index(w.scale.name), TORCH_TYPES[x.dtype]), w.groups if routing else 0
    shape = Shape(w.bits, *types, w.k, gain is not None, ending, experts, top_k, -(-tiles // blocks) * summed)
    if (launch := _launch(shape, blocks, target)) is None:
        return None
    arguments = Arguments(
        x=x.data_ptr(),
        gain=address_of(gain),
        epsilon=float_bits(epsilon),
        router_logits=address_of(routing.logits if routing else None),
        normalizes=bool(routing and routing.normalizes),
        gate_logit=address_of(gate_logit),
        out=out.data_ptr(),
        out_type=TORCH_TYPES[out.dtype],
        outputs=outputs,
        tiles=tiles,
        scale_k_shift=w.scale_k_shift,
    )
    words = pack(arguments)
    for weight in (*map(_weight, matrices), *[Weight()] * (MAX_WEIGHTS - len(matrices))):
        words.extend(weight)
    return partial(launch, words=words)


def _weight(matrix: Matrix) -> Weight:
    w, (codes, scales, t) = matrix.desc, matrix.parts
    return Weight(
        codes=codes.data_ptr(),
        scales=address_of(scales),
        tensor_scale=address_of(t),
        bias=address_of(matrix.bias),
        N=w.n,
        K=w.k,
        first_row=matrix.first_row,
        tensor_scale_stride=t is not None and t.numel() > 1,
        scale_group_stride=w.scale_group_stride,
        scale_row_stride=w.scale_row_stride,
        scale_row_shift=w.scale_row_shift,
    )


@lru_cache(maxsize=256)
def _launch(shape: Shape, blocks: int, target: Target) -> nvrtc.Launch | None:
    if shape.shared_bytes > torch.cuda.get_device_properties(target.index).shared_memory_per_block_optin:
        return None
    module = nvrtc.load(FILES, tuple(shape.macros().items()), target)
    return nvrtc.Launch(module, target.capability, "gemv", (blocks, 1, 1), 32 * _WARPS, shape.shared_bytes)
