"""The operations in JAX's ordinary ones, for any platform. They follow `backends/reference`, and give its bytes.

Each takes checked operands and options, and `like`, which is its result with shapes in place of the leaves. It returns
the leaves.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from narrowfloat.arrays.array import Array
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.formats.dtypes import DType, float32, from_numpy
from narrowfloat.formats.rules import Candidate, ScaleRule, parse_rule
from narrowfloat.formats.schemes import Scheme
from narrowfloat.formats.transforms import Hadamard
from narrowfloat.ops.jax import softfloat, storage
from narrowfloat.ops.jax.softfloat import INFINITY, MAGNITUDE, SIGN, Bits, constant, decode, divide, encode, multiply


def cast(like: Array, x: Any, seed: Any, *, rounding: str, saturate: bool) -> list[Any]:
    codes = encode(softfloat.bits_of(x), from_numpy(x.dtype), like.dtype, rounding, saturate, _noise(x.shape, seed, 0))
    return [storage.store(codes, like)]


def quantize(like: Quantized, x: Any, scales: Any, t: Any, seed: Any, *, rule: str, rounding: str) -> list[Any]:
    scheme, values = like.scheme, jnp.atleast_1d(_values(x))
    blocks = _Blocks(scheme, like.axis, values.shape)
    checked_rule = parse_rule("quantize", scheme, rule)
    values = _hadamard(values, like.transform, like.axis)
    if t is not None:
        t = softfloat.bits_of(t)
    elif scheme.tensor_scaled:
        amax = jnp.where(values & MAGNITUDE < INFINITY, values & MAGNITUDE, 0).max(initial=0)
        t = jnp.maximum(divide(amax, constant(checked_rule.tensor_divisor)), constant(checked_rule.lowest_tensor_scale))
    codes = blocks.choose_scales(values, t, checked_rule) if scales is None else _codes(scales)
    multipliers = blocks.multipliers(codes, t, values)
    elements = blocks.elements(values, multipliers, rounding, _noise(values.shape, seed, -like.axis))

    if scheme.scale.is_narrow:
        stored = storage.store(codes, like.scales)
    else:
        stored = softfloat.floats_of(codes, scheme.scale).reshape(like.scales.shape)
    return [storage.store(elements, like.elements), stored, *([] if t is None else [softfloat.floats_of(t)])]


def dequantize(like: Any, x: Array | Quantized) -> list[Any]:
    values = _values(x)
    if isinstance(x, Quantized):
        values = _hadamard(jnp.atleast_1d(values), x.transform, x.axis, inverse=True)
    return [_convert(values, like.dtype).reshape(like.shape)]


def gemm(like: Any, x: Any, w: Any, bias: Any, *, operation: str) -> list[Any]:
    """Multiplies the stored values, because the operands' transforms cancel."""
    a, b = (
        softfloat.floats_of(_values(each)) if isinstance(each, Array | Quantized) else each.astype(jnp.float32)
        for each in (x, w)
    )
    y = jnp.matmul(a, b.T if operation == "linear" else b, precision=lax.Precision.HIGHEST)
    return [
        (y if bias is None else y + bias.astype(jnp.float32).reshape(*[1] * (y.ndim - 1), y.shape[-1])).astype(
            like.dtype
        )
    ]


class _Blocks:
    """The blocks of a tensor that has at least one axis. Its scales are codes, and its values float32 bit patterns."""

    def __init__(self, scheme: Scheme, axis: int, shape: tuple[int, ...]) -> None:
        self.scheme, self.axis, self.shape = scheme, axis, shape
        self.sides = scheme.block_shape(len(shape), axis)

    def scale_values(self, codes: Bits, t: Bits | None) -> Bits:
        values = decode(codes, self.scheme.scale)
        return values if t is None else multiply(values, _per_matrix(t))

    def multipliers(self, codes: Bits, t: Bits | None, signs: Bits) -> Bits:
        """Returns each element's scale times the tensor scale."""
        values = self.scale_values(jnp.atleast_1d(codes), t)
        if not (self.scheme.signed_scales and values.size):
            return self._spread(values)
        positive, negative = (self._spread(lax.slice_in_dim(values, i, None, 2, self.axis)) for i in (0, 1))
        return jnp.where(signs & SIGN != 0, negative, positive)

    def elements(self, x: Bits, multipliers: Bits, rounding: str = "nearest_even", noise: Any = None) -> Bits:
        quotients = divide(x, jnp.where(multipliers & MAGNITUDE == 0, INFINITY, multipliers))
        return encode(quotients, float32, self.scheme.element, rounding, True, noise)

    def choose_scales(self, x: Bits, t: Bits | None, rule: ScaleRule) -> Bits:
        amax = self._reduce(jnp.max, x & MAGNITUDE)  # magnitudes are ordered as their bits are, and NaN is highest
        is_finite = amax < INFINITY
        if self.scheme.signed_scales:
            sides = [self._reduce(jnp.max, jnp.where(x & SIGN == sign, x & MAGNITUDE, 0)) for sign in (0, SIGN)]
            is_finite = is_finite.repeat(2, self.axis)
            amax = jnp.stack(sides, self.axis).reshape(is_finite.shape)
        codes = jnp.stack([self._candidate(jnp.where(is_finite, amax, 0), t, rule, each) for each in rule.candidates])
        best = codes[0]
        if rule.is_search:
            errors = lax.map(lambda each: self._squared_error(x, each, t), codes)
            best = jnp.take_along_axis(codes, errors.argmin(0)[None], 0)[0]
        return jnp.where(is_finite, best, np.uint32(self.scheme.scale.nan_code or 0))

    def _candidate(self, amax: Bits, t: Bits | None, rule: ScaleRule, candidate: Candidate) -> Bits:
        scale, limits = self.scheme.scale, (constant(rule.lowest), constant(rule.highest))
        if rule.carry is not None:
            field = ((amax + rule.carry) >> 23).astype(jnp.int32) - self.scheme.element.emax + candidate.step
            power = jnp.where(field > 0, jnp.minimum(field, 255) << 23, 0).astype(jnp.uint32)
            return encode(jnp.clip(power, *limits), float32, scale)
        target = constant(candidate.target)
        ideal = divide(amax, target if t is None else multiply(target, _per_matrix(t)))
        code = encode(jnp.clip(ideal, *limits), float32, scale)
        code = code.astype(jnp.int32) - (multiply(target, self.scale_values(code, t)) == INFINITY)
        return jnp.clip(code + candidate.step, 1, scale.max_code).astype(jnp.uint32)

    def _squared_error(self, x: Bits, codes: Bits, t: Bits | None) -> Any:
        multipliers = self.multipliers(codes, t, x)
        decoded = multiply(decode(self.elements(x, multipliers), self.scheme.element), multipliers)
        return self._reduce(jnp.sum, softfloat.square_as_float64(softfloat.add(x, decoded ^ SIGN)))

    def _reduce(self, reduction: Any, x: Any) -> Any:
        pairs = [
            (-(-n // side), min(side, n)) if side else (1, n) for n, side in zip(self.shape, self.sides, strict=True)
        ]
        x = storage.pad_to(x, tuple(map(math.prod, pairs))).reshape([n for pair in pairs for n in pair])
        return reduction(x, tuple(range(1, x.ndim, 2)), initial=0)

    def _spread(self, scales: Bits) -> Bits:
        for axis, (length, side) in enumerate(zip(self.shape, self.sides, strict=True)):
            if side and side > 1:
                scales = lax.slice_in_dim(scales.repeat(min(side, length), axis), 0, length, axis=axis)
        return jnp.broadcast_to(scales, self.shape)


def _per_matrix(t: Bits) -> Bits:
    return t[..., None, None] if t.ndim else t


def _codes(x: Any) -> Bits:
    return storage.load(x) if isinstance(x, Array) else softfloat.bits_of(x)


def _values(x: Any) -> Bits:
    """Returns the values of any operand, with its transform still applied."""
    if not isinstance(x, Quantized):
        dtype: Any = x.dtype if isinstance(x, Array) else from_numpy(x.dtype)
        return decode(_codes(x), dtype)
    elements = jnp.atleast_1d(_values(x.elements))
    t = None if x.tensor_scale is None else softfloat.bits_of(x.tensor_scale)
    multipliers = _Blocks(x.scheme, x.axis, elements.shape).multipliers(_codes(x.scales), t, elements)
    return multiply(elements, multipliers).reshape(x.shape)


def _convert(values: Bits, numpy_dtype: Any) -> Any:
    dtype: DType = from_numpy(numpy_dtype) or float32
    return softfloat.floats_of(encode(values, float32, dtype), dtype)


def _hadamard(x: Bits, transform: Hadamard | None, axis: int, inverse: bool = False) -> Bits:
    if transform is None:
        return x
    x = jnp.moveaxis(x, axis, -1)
    length = x.shape[-1] // transform.size * transform.size
    runs = x[..., :length].reshape(math.prod(x.shape[:-1]) * length // transform.size, transform.size)
    signs = np.array([[SIGN * (sign < 0) for sign in transform.signs]], np.uint32)
    runs = multiply(runs if inverse else runs ^ signs, constant(0.25))
    for distance in (1, 2, 4, 8):
        pairs = runs.reshape(runs.size // (2 * distance), 2, distance)
        # Without the barrier, XLA would fuse the stages and compute each sum again for every use.
        sums = softfloat.add(pairs[:, :1], pairs[:, 1:] ^ np.array([[[0], [SIGN]]], np.uint32))
        runs = lax.optimization_barrier(sums.reshape(runs.shape))
    whole = (runs ^ signs if inverse else runs).reshape(*x.shape[:-1], length)
    return jnp.moveaxis(jnp.concatenate([whole, x[..., length:]], -1), -1, axis)


def _noise(shape: tuple[int, ...], seed: Any, stream: int) -> Any:
    """Returns the random bits of `backends/reference/noise.py`, from the seed's low and high words."""
    if seed is None:
        return None

    def wide_product(x: Any, factor: int) -> tuple[Any, Any]:
        (x1, x0), (f1, f0) = (x >> 16, x & 0xFFFF), divmod(factor, 1 << 16)
        first = x1 * f0 + (x0 * f0 >> 16)
        return x1 * f1 + (first >> 16) + (x0 * f1 + (first & 0xFFFF) >> 16), x * np.uint32(factor)

    def one_round(_: Any, state: tuple[Any, ...]) -> tuple[Any, ...]:
        a, b, c, d, key = state
        (high0, low0), (high1, low1) = wide_product(a, 0xD2511F53), wide_product(c, 0xCD9E8D57)
        return high1 ^ b ^ key[0], low1, high0 ^ d ^ key[1], low0, key + np.array([0x9E3779B9, 0xBB67AE85], np.uint32)

    size = math.prod(shape)
    group = jnp.arange(-(-size // 8), dtype=jnp.uint32) + seed[0] * 0  # it varies wherever the seed does
    words = jnp.stack(lax.fori_loop(0, 10, one_round, (group, group * 0, group * 0 + stream, group * 0, seed))[:4], -1)
    return jnp.stack([words & 0xFFFF, words >> 16], -1).ravel()[:size].reshape(shape).astype(jnp.int32)
