"""Configures and launches attention.cu."""

from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from narrowfloat.backends.gpu.runtime import nvrtc
from narrowfloat.backends.gpu.runtime.arguments import (
    TORCH_TYPES,
    Float64,
    Int64,
    address_of,
    declare,
    float_bits,
    pack,
)
from narrowfloat.backends.gpu.runtime.device import Target
from narrowfloat.torch_internals import current_cuda_stream

FILES = (Path(__file__).with_name("attention.cu"),)
HEAD_SIZES = range(32, 129, 32)
_WARPS = 8
_BLOCK_HEADS = 8  # the query heads that one thread block can take

HeadNorm = tuple[Tensor, float] | None  # a gain and an epsilon


class Arguments(NamedTuple):
    q: Annotated[int, "void*"]
    k: Annotated[int, "const void*"]
    v: Annotated[int, "const void*"]
    q_gain: Annotated[int, "const void*"]  # may be null
    q_epsilon: Float64
    k_gain: Annotated[int, "const void*"]  # may be null
    k_epsilon: Float64
    rotations: Annotated[int, "const float*"]
    cache: Annotated[int, "u16*"]
    kv_heads: Int64
    capacity: Int64
    first_position: Int64 = 0  # the prompt's kernel takes this, and the step's takes the rest
    position: Annotated[int, "const i64*"] = 0
    window: Int64 = 0
    scaling: Float64 = 0
    out: Annotated[int, "void*"] = 0
    partials: Annotated[int, "float*"] = 0
    counters: Annotated[int, "u32*"] = 0  # they are zero between launches


def macros(dtype: torch.dtype, head_size: int, group: int) -> dict[str, object]:
    return {
        "ARGUMENT_FIELDS": declare(Arguments),
        "X_TYPE": TORCH_TYPES[dtype],
        "HEAD_SIZE": head_size,
        "GROUP": group,
        "WARPS": _WARPS,
    }


class AttentionKernels:
    """The kernels for one shape of attention, and their scratch memory.

    Their arguments are q [tokens, heads, head size], k and v [tokens, kv heads, head size], the norms of q and k, a
    layer's cache [2, kv heads, capacity, head size], and the rotations [capacity, head size]. All are contiguous.
    """

    def __init__(self, target: Target, dtype: torch.dtype, n_heads: int, n_kv_heads: int, head_size: int) -> None:
        group = n_heads // n_kv_heads
        self._target, self._n_all_heads = target, n_heads + 2 * n_kv_heads
        self._module = nvrtc.load(FILES, tuple(macros(dtype, head_size, group).items()), target)
        blocks, partial_floats = n_kv_heads * -(-group // _BLOCK_HEADS), head_size + 4
        splits = max(target.n_sms // blocks, 1)
        shared_bytes = 4 * (_WARPS + 1) * min(group, _BLOCK_HEADS) * partial_floats
        self._attend = _launch(self._module, target, "attend", (blocks, splits, 1), shared_bytes)
        self._partials = torch.empty(n_heads * splits * partial_floats, dtype=torch.float32, device=target.index)
        self._counters = torch.zeros(blocks, dtype=torch.int32, device=target.index)

    def rotate_and_store(self, *operands: Any, start: int) -> None:
        """Rotates a prompt's queries in place, and writes its keys and values to the cache from position `start`."""
        grid = len(operands[0]), -(-self._n_all_heads // _WARPS), 1
        launch = _launch(self._module, self._target, "rotate_and_store", grid, 0)
        launch(current_cuda_stream(self._target.index), pack(_arguments(*operands)._replace(first_position=start)))

    def bind_step(
        self, *operands: Any, position: Tensor, window: int, scaling: float, out: Tensor
    ) -> Callable[[int], None]:
        """Returns one token's attention as a function of the stream. The caller keeps the tensors alive.

        The kernel reads `position` and the earlier tokens while the kernel before it is still running.
        """
        arguments = _arguments(*operands)._replace(
            position=position.data_ptr(),
            window=window,
            scaling=float_bits(scaling),
            out=out.data_ptr(),
            partials=self._partials.data_ptr(),
            counters=self._counters.data_ptr(),
        )
        return partial(self._attend, words=pack(arguments))


def _arguments(
    q: Tensor, k: Tensor, v: Tensor, q_norm: HeadNorm, k_norm: HeadNorm, cache: Tensor, rotations: Tensor
) -> Arguments:
    (q_gain, q_epsilon), (k_gain, k_epsilon) = q_norm or (None, 0), k_norm or (None, 0)
    return Arguments(
        q=q.data_ptr(),
        k=k.data_ptr(),
        v=v.data_ptr(),
        q_gain=address_of(q_gain),
        q_epsilon=float_bits(q_epsilon),
        k_gain=address_of(k_gain),
        k_epsilon=float_bits(k_epsilon),
        rotations=rotations.data_ptr(),
        cache=cache.data_ptr(),
        kv_heads=cache.shape[1],
        capacity=cache.shape[2],
    )


@lru_cache(maxsize=64)
def _launch(module: Any, target: Target, name: str, grid: tuple[int, int, int], shared_bytes: int) -> nvrtc.Launch:
    return nvrtc.Launch(module, target.capability, name, grid, 32 * _WARPS, shared_bytes)
