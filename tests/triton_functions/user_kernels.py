"""Kernels such as a user would write around the device functions."""

import triton
import triton.language as tl

import narrowfloat.triton as nt


@triton.jit
def round_trip(
    x, codes, packed, decoded, seed, DTYPE: tl.constexpr, BITS: tl.constexpr, MODE: tl.constexpr, N: tl.constexpr
):
    i = tl.arange(0, N)
    noise = nt.noise(seed, i) if MODE == "stochastic" else None
    encoded = nt.encode(tl.load(x + i), DTYPE, MODE, True, noise)
    tl.store(codes + i, encoded)
    groups = nt.pack(encoded, DTYPE)
    first_bytes = packed + tl.arange(0, groups.shape[0]) * (3 if BITS == 6 else 1)
    nt.store_packed(first_bytes, groups, DTYPE)
    tl.debug_barrier()
    tl.store(decoded + i, nt.decode(nt.unpack(nt.load_packed(first_bytes, DTYPE), DTYPE), DTYPE))


@triton.jit
def quantize_tile(
    x, codes, scales, decoded, t, SCHEME: tl.constexpr, RULE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    i = tl.arange(0, ROWS * COLUMNS).reshape(ROWS, COLUMNS)
    tensor_scale = None if t is None else tl.load(t)
    elements, block_scales = nt.quantize(tl.load(x + i), SCHEME, RULE, tensor_scale)
    tl.store(codes + i, elements)
    tl.store(scales + tl.arange(0, block_scales.numel).reshape(block_scales.shape), block_scales)
    tl.store(decoded + i, nt.dequantize(elements, block_scales, SCHEME, tensor_scale))


@triton.jit
def scales_from_maxima(amax, scales, multipliers, t, SCHEME: tl.constexpr, RULE: tl.constexpr, N: tl.constexpr):
    i = tl.arange(0, N)
    tensor_scale = None if t is None else tl.load(t)
    chosen = nt.block_scales(tl.load(amax + i), SCHEME, RULE, tensor_scale)
    tl.store(scales + i, chosen)
    tl.store(multipliers + i, nt.scale_values(chosen, SCHEME, tensor_scale))


@triton.jit
def rotate(x, out, sign_bits, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(out + i, nt.hadamard(tl.load(x + i), sign_bits))
