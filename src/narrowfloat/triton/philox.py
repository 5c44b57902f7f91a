"""The random bits that `narrowfloat.cast` and `narrowfloat.quantize` use for stochastic rounding."""

import triton
import triton.language as tl

from narrowfloat.triton.compile_time import architecture, is_nvidia_at_least
from narrowfloat.triton.tensors import interleave


@triton.jit
def noise(seed: tl.tensor, index: tl.tensor, stream: tl.constexpr = 0) -> tl.tensor:
    """Returns 16 random bits for each row-major `index`. `stream` is 0 for a cast, and -axis for a quantization."""
    a, b, c, d = _philox(seed, index.to(tl.int64) >> 3, stream)
    word = tl.where(index & 4 == 0, tl.where(index & 2 == 0, a, b), tl.where(index & 2 == 0, c, d))
    return ((word >> ((index & 1) * 16).to(tl.uint32)) & 0xFFFF).to(tl.int32)


@triton.jit
def noise_by_eights(seed: tl.tensor, group: tl.tensor, stream: tl.constexpr) -> tl.tensor:
    """Returns `noise` for indices 8 * group to 8 * group + 7 along the last axis, at an eighth of the cost.

    The caller must ignore all but the low 16 bits.
    """
    a, b, c, d = _philox(seed, group, stream)
    words = interleave((a, b, c, d))
    return interleave((words, words >> 16)).to(tl.int32)


@triton.jit
def _philox(seed: tl.tensor, group: tl.tensor, stream: tl.constexpr) -> tl.tuple:
    """Philox4x32-10. `tl.philox` computes the halves of each product apart, which doubles the multiplications."""
    key = tl.cast(seed, tl.uint64)
    key0, key1 = key.to(tl.uint32), (key >> 32).to(tl.uint32)
    a, b = group.to(tl.uint32), (group >> 32).to(tl.uint32)
    c, d = tl.full(group.shape, stream, tl.uint32), tl.zeros(group.shape, tl.uint32)
    for _ in tl.static_range(10):
        high0, low0 = _multiply_wide(a, 0xD2511F53)
        high1, low1 = _multiply_wide(c, 0xCD9E8D57)
        a, b, c, d = high1 ^ b ^ key0, low1, high0 ^ d ^ key1, low0
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return a, b, c, d


@triton.jit
def _multiply_wide(x: tl.tensor, factor: tl.constexpr) -> tl.tuple:
    """Returns the high and the low half of the product. Without the PTX, ptxas adds a needless instruction to each."""
    if is_nvidia_at_least(architecture(), 0):
        product = tl.inline_asm_elementwise("mul.wide.u32 $0, $1, $2;", "=l,r,r", [x, factor], tl.uint64, True, 1)
    else:
        product = x.to(tl.uint64) * factor
    return (product >> 32).to(tl.uint32), product.to(tl.uint32)
