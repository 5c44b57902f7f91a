"""Encodes and decodes narrow values with the operations that both onnxruntime and ExecuTorch run.

Neither can reinterpret bits, and ExecuTorch has no narrow dtype, so codes are looked up in tables and computed from
logarithms. The results are the reference back end's, bit for bit. Each operation becomes a node in an exported file.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional

from narrowfloat.formats.dtypes import DType, float32
from narrowfloat.formats.rules import ScaleRule
from narrowfloat.formats.schemes import Scheme

Sides = Sequence[int | None]  # a block's extent along each axis, with None for the whole axis
_T = TypeVar("_T")

_MAX_FOLDED = 8192  # the ONNX exporter evaluates a node if its inputs are constants of at most this many elements


def decode(data: Tensor, dtype: DType, columns: int, packed: bool = True) -> Tensor:
    """Returns the float32 values of rows of bytes."""
    data, n_values = _unfoldable(data), 2 if packed and dtype.bits == 4 else 1
    codes = _regroup(data, 8, 6) if packed and dtype.bits == 6 else data
    values = functional.embedding(codes.int(), _byte_values(dtype, n_values, data.device))
    return _crop(values.flatten(-2), -1, columns)


def encode(x: Tensor, dtype: DType, packed: bool = True) -> Tensor:
    """Returns the rows of bytes for float32 values, rounded to nearest even and saturated. `dtype` must be signed."""
    is_nan = x != x
    exponent, steps = _round(torch.where(is_nan, 0.0, x.abs()).clamp(max=dtype.max), dtype)
    codes = (exponent - dtype.minexp) * (1 << dtype.mantissa_bits) + steps
    is_negative = _sign_bit(x) if dtype.has_negative_zero else (x < 0) & (codes > 0)
    codes = torch.where(is_negative, codes + dtype.sign_mask, codes)
    codes = torch.where(is_nan, float(dtype.nan_code or dtype.max_code), codes)
    if packed:
        codes = _crop(_regroup(codes, dtype.bits, 8), -1, (x.shape[-1] * dtype.bits + 7) // 8)
    return codes.to(torch.uint8)


def from_bits(bits: Tensor, dtype: DType) -> Tensor:
    """Returns the float32 value of each code. The codes of an ordinary float dtype are signed integers."""
    bits, n_fractions = bits.int(), 1 << dtype.mantissa_bits
    magnitude, fraction = bits & dtype.magnitude_mask, bits & (n_fractions - 1)
    field = (magnitude - fraction).float() / n_fractions
    significand = fraction.float() / n_fractions + field.clamp(max=1) if dtype.has_zero else 1.0
    values = significand * _power_of_two((field - dtype.bias).clamp(dtype.minexp, dtype.emax))
    infinity, nan = _infinity_and_nan(bits.device)
    values = torch.where(magnitude > dtype.max_code, nan, values)
    if dtype.infinity_code is not None:
        values = torch.where(magnitude == dtype.infinity_code, infinity, values)
    if dtype.signed and not dtype.has_negative_zero:
        values = torch.where(bits == dtype.sign_mask, nan, values)
    return torch.where(bits == magnitude, values, -values)


def apply_scales(x: Tensor, scales: Tensor, scheme: Scheme, axis: int, inverse: bool = False) -> Tensor:
    """Multiplies each block of `x` by its scale, or with `inverse` divides it."""
    sides = scheme.block_shape(x.ndim, axis)
    blocks = _split(x, sides)
    if inverse:  # dividing by infinity in place of zero keeps 0 / 0 from becoming NaN
        scales = torch.where(scales == 0, _infinity_and_nan(x.device)[0], scales)
    if scheme.signed_scales:
        positive, negative = (_per_block(each, sides) for each in scales.unflatten(axis, (-1, 2)).unbind(axis))
        scales = torch.where(_sign_bit(blocks), negative, positive)
    else:
        scales = _per_block(scales, sides)
    result = _divide(blocks, scales) if inverse else blocks * scales
    for dim, side in enumerate(sides):
        if _is_split(side):
            result = _crop(result.flatten(dim, dim + 1), dim, x.shape[dim])
    return result


def tensor_scale(arrays: Sequence[Tensor], rule: ScaleRule) -> Tensor:
    """Returns the tensor scale that float32 `arrays` share."""
    maxima = [torch.where(x.abs() <= float32.max, x.abs(), 0.0).flatten().amax(0) for x in arrays]
    amax = maxima[0] if len(maxima) == 1 else torch.stack(maxima).amax(0)
    return _divide(amax, rule.tensor_divisor).clamp(min=rule.lowest_tensor_scale)


def choose_scales(x: Tensor, t: Tensor | None, scheme: Scheme, axis: int, rule: ScaleRule) -> Tensor:
    """Returns the scales of `x` as they are stored: as bytes if they are narrow. The rule must not be a search."""
    sides, scale = scheme.block_shape(x.ndim, axis), scheme.scale
    # A runtime's maximum may skip NaN, so NaN becomes infinity first.
    is_finite, (infinity, nan) = x.abs() <= float32.max, _infinity_and_nan(x.device)
    if scheme.signed_scales:
        maxima = [_block_max(torch.where(is_finite, side.clamp(min=0), infinity), sides) for side in (x, -x)]
        amax = torch.stack(maxima, axis).flatten(axis - 1, axis)
    else:
        amax = _block_max(torch.where(is_finite, x.abs(), infinity), sides)
    is_finite = amax <= float32.max

    if rule.carry is not None:
        threshold = 2 - rule.carry / (1 << float32.mantissa_bits)  # the significand at which the exponent rises
        exponent = (amax / threshold).log2().round().clamp(float32.minexp, float32.emax)
        exponent = exponent + (amax >= threshold * _power_of_two(exponent)).float() - scheme.element.emax
        exponent = exponent.clamp(math.log2(rule.lowest), math.log2(rule.highest))
        if not scale.has_zero:
            return torch.where(is_finite, exponent + scale.bias, float(scale.nan_code or 0)).to(torch.uint8)
        values = _power_of_two(exponent)
    else:
        target = scheme.element.max if t is None else scheme.element.max * t
        values = _nearest(_divide(amax, target).clamp(rule.lowest, rule.highest), scale)
        overflows = scheme.element.max * (values if t is None else values * t) > float32.max
        values = torch.where(overflows, values - values * (scale.eps / 2), values)  # this rounds to one code lower
    values = torch.where(is_finite, values if scale.is_narrow else _nearest(values, scale), nan)
    return encode(values, scale) if scale.is_narrow else values.to(getattr(torch, scale.name))


def _divide(x: Tensor, divisor: Tensor | float) -> Tensor:
    """ExecuTorch multiplies by the reciprocal of a single number. In float64 that still rounds to the right float32."""
    return (x.double() / (divisor.double() if isinstance(divisor, Tensor) else divisor)).float()


def _round(magnitude: Tensor, dtype: DType) -> tuple[Tensor, Tensor]:
    """Returns the exponent of each magnitude, and the nearest number of that exponent's steps.

    The logarithm can be wrong by one only next to a power of two, which both exponents then round to.
    """
    exponent = magnitude.log2().floor().clamp(dtype.minexp, dtype.emax)
    return exponent, (magnitude / _power_of_two(exponent) * (1 << dtype.mantissa_bits)).round()


def _nearest(magnitude: Tensor, dtype: DType) -> Tensor:
    """Rounds without a conversion to `dtype`, which a runtime may leave out if a conversion back follows."""
    if dtype == float32:
        return magnitude
    exponent, steps = _round(magnitude, dtype)
    return steps / (1 << dtype.mantissa_bits) * _power_of_two(exponent)


def _power_of_two(exponent: Tensor) -> Tensor:
    return functional.embedding((exponent + float32.bias).int(), _powers(exponent.device)).reshape(exponent.shape)


def _sign_bit(x: Tensor) -> Tensor:
    return (x < 0) | (x.reciprocal() < 0)


def _regroup(numbers: Tensor, old_bits: int, new_bits: int) -> Tensor:
    """Reads each row as a little-endian bit stream and cuts it anew. A whole group fits float32's 24 bits."""
    if old_bits == new_bits:
        return numbers
    n_bits = math.lcm(old_bits, new_bits)
    groups = _split(numbers.float(), (*[1] * (numbers.ndim - 1), n_bits // old_bits))
    groups = groups[..., None] if n_bits == old_bits else groups
    words = (groups * _place_values(n_bits, old_bits, numbers.device)).sum(-1, keepdim=True)
    shifted = words / _place_values(n_bits, new_bits, numbers.device)
    return (shifted.int() & ((1 << new_bits) - 1)).flatten(-2)


def _is_split(side: int | None) -> bool:
    return side not in (1, None)


def _split(x: Tensor, sides: Sides) -> Tensor:
    """Pads `x` with zeros to whole blocks, and gives each blocked axis a second axis that runs within a block."""
    counts = [(n + side - 1) // side if side else 1 for n, side in zip(x.shape, sides, strict=True)]
    padding = [count * side - n if side else 0 for n, count, side in zip(x.shape, counts, sides, strict=True)]
    if not all(isinstance(n, int) and n == 0 for n, side in zip(padding, sides, strict=True) if _is_split(side)):
        x = functional.pad(x, [each for n in reversed(padding) for each in (0, n)])
    shape = [(count, side) if _is_split(side) else (n,) for n, count, side in zip(x.shape, counts, sides, strict=True)]
    return x.reshape([n for lengths in shape for n in lengths])


def _per_block(scales: Tensor, sides: Sides) -> Tensor:
    """Reshapes scales to broadcast against the result of `_split`."""
    shape = [(n, 1) if _is_split(side) else (n,) for n, side in zip(scales.shape, sides, strict=True)]
    return scales.reshape([n for lengths in shape for n in lengths])


def _block_max(x: Tensor, sides: Sides) -> Tensor:
    x = _split(x, sides)
    for dim, side in enumerate(sides):
        if side != 1:
            x = x.amax(dim + 1) if side else x.amax(dim, keepdim=True)
    return x


def _crop(x: Tensor, dim: int, length: int) -> Tensor:
    is_whole = isinstance(x.shape[dim], int) and isinstance(length, int) and x.shape[dim] == length
    return x if is_whole else x.narrow(dim, 0, length)


def _unfoldable(data: Tensor) -> Tensor:
    """Keeps the ONNX exporter from storing a small tensor decoded."""
    if torch.onnx.is_in_onnx_export() and isinstance(data.numel(), int) and data.numel() <= _MAX_FOLDED:
        return torch.maximum(data, _unfoldable_zero(data.device))
    return data


def _once_per_graph(function: Callable[..., _T]) -> Callable[..., _T]:
    """Shares a result among all its users in a graph. A decomposition cannot add constants, so tables are computed."""
    graphs: WeakKeyDictionary[Any, dict[Any, _T]] = WeakKeyDictionary()

    def shared(*arguments: Any) -> _T:
        from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

        results = {} if (tracer := get_proxy_mode()) is None else graphs.setdefault(tracer, {})
        if arguments not in results:
            results[arguments] = function(*arguments)
        return results[arguments]

    return shared


@_once_per_graph
def _unfoldable_zero(device: torch.device) -> Tensor:
    """The ONNX exporter never evaluates a ConstantOfShape."""
    shape = torch.ones(1, dtype=torch.int64, device=device)
    return torch.onnx.ops.symbolic("ConstantOfShape", (shape,), dtype=torch.float32, shape=(1,)).to(device, torch.uint8)


@_once_per_graph
def _infinity_and_nan(device: torch.device) -> tuple[Tensor, Tensor]:
    infinity = torch.full((), math.inf, dtype=torch.float32, device=device)
    return infinity, infinity - infinity  # ExecuTorch cannot store NaN as a scalar


@_once_per_graph
def _powers(device: torch.device) -> Tensor:
    """Returns 2^-127 to 2^127 as a column. They are products, because a runtime's `pow` need not be exact."""
    exponents = torch.arange(-float32.bias, float32.emax + 1, device=device)[:, None]
    sizes, powers = exponents.abs(), torch.ones_like(exponents, dtype=torch.float32)
    for bit in range(float32.emax.bit_length()):
        powers = torch.where((sizes & (1 << bit)) == 0, powers, powers * 2.0 ** (1 << bit))
    return torch.where(exponents < 0, powers.reciprocal(), powers)


@_once_per_graph
def _place_values(n_bits: int, step: int, device: torch.device) -> Tensor:
    return _power_of_two(torch.arange(0, n_bits, step, device=device))


@_once_per_graph
def _byte_values(dtype: DType, n_values: int, device: torch.device) -> Tensor:
    """Returns the one or two values in each byte, as [256, n_values]. Bits above the codes are ignored."""
    codes = torch.arange(256, device=device)[:, None]
    return from_bits(_regroup(codes, 8, 4) if n_values == 2 else codes & ((1 << dtype.bits) - 1), dtype)
