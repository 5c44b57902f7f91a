"""The Hadamard transform of runs of 16, in the reference's order of operations."""

import triton
import triton.language as tl

from narrowfloat.triton.tensors import deinterleave, interleave


@triton.jit
def hadamard(x: tl.tensor, sign_bits: tl.tensor, inverse: tl.constexpr = False) -> tl.tensor:
    """Transforms float32 along the last axis. `sign_bits` is `Hadamard.sign_bits`."""
    parts, values = deinterleave(x, 16), ()
    for i in tl.static_range(16):
        values = values + (parts[i] * (0.25 if inverse else _sign(sign_bits, i) * 0.25),)
    for stage in tl.static_range(4):
        parts, values = values, ()
        for i in tl.static_range(16):
            if (i >> stage) & 1:
                values = values + (parts[i - (1 << stage)] - parts[i],)
            else:
                values = values + (parts[i] + parts[i + (1 << stage)],)
    if inverse:
        parts, values = values, ()
        for i in tl.static_range(16):
            values = values + (parts[i] * _sign(sign_bits, i),)
    return interleave(values)


@triton.jit
def _sign(sign_bits: tl.tensor, i: tl.constexpr) -> tl.tensor:
    return tl.where((sign_bits >> i) & 1 == 1, -1.0, 1.0)
