"""The random bits that `narrowfloat.cast` and `narrowfloat.quantize` use for stochastic rounding."""

import triton
import triton.language as tl

from narrowfloat.triton.tensors import interleave


@triton.jit
def noise(seed: tl.tensor, index: tl.tensor, stream: tl.constexpr = 0) -> tl.tensor:
    """Returns 16 random bits for each row-major `index`. `stream` is 0 for a cast, and -axis for a quantization."""
    a, b, c, d = _philox(seed, index.to(tl.int64) >> 3, stream)
    word = tl.where(index & 4 == 0, tl.where(index & 2 == 0, a, b), tl.where(index & 2 == 0, c, d))
    return ((word >> ((index & 1) * 16).to(tl.uint32)) & 0xFFFF).to(tl.int32)


@triton.jit
def noise_by_eights(seed: tl.tensor, group: tl.tensor, stream: tl.constexpr) -> tl.tensor:
    """Returns `noise` for indices 8 * group to 8 * group + 7 along the last axis, at an eighth of the cost."""
    a, b, c, d = _philox(seed, group, stream)
    words = interleave((a, b, c, d))
    return interleave((words & 0xFFFF, words >> 16)).to(tl.int32)


@triton.jit
def _philox(seed: tl.tensor, group: tl.tensor, stream: tl.constexpr) -> tl.tuple:
    zeros = tl.zeros(group.shape, tl.uint32)
    return tl.philox(seed, group.to(tl.uint32), (group >> 32).to(tl.uint32), zeros + stream, zeros)
