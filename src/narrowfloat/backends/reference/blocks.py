"""Block quantization. All arithmetic is float32, except the sum of a search's errors."""

from typing import Any

import numpy as np

from narrowfloat.backends.float_modes import in_default_modes
from narrowfloat.backends.interface import Buffer, Parts, QuantDesc, QuantTask, Rounding
from narrowfloat.backends.reference.elements import codes_of, decode, pack, values_of
from narrowfloat.backends.reference.hadamard import hadamard
from narrowfloat.backends.tiling import tile
from narrowfloat.formats.dtypes import DType, float32
from narrowfloat.formats.rules import Candidate


@in_default_modes
@np.errstate(all="ignore")
def tensor_scale(x: Buffer, desc: QuantDesc) -> Buffer:
    x = _working_values(x, desc)
    amax = np.max(np.abs(x), initial=0, where=np.isfinite(x)).reshape(1)
    return np.maximum(amax / np.float32(desc.rule.tensor_divisor), np.float32(desc.rule.lowest_tensor_scale))


def quantize(x: Buffer, tasks: list[QuantTask]) -> list[Parts]:
    return [_quantize(x, task) for task in tasks]


@in_default_modes
@np.errstate(all="ignore")
def dequantize(parts: Parts, desc: QuantDesc, out: DType) -> Buffer:
    elements = decode(parts.elements, desc.scheme.element, desc.shape[-1], desc.packed, float32)
    x = elements * _multipliers(parts.scales, parts.tensor_scale, np.signbit(elements), desc)
    if desc.transform:
        x = hadamard(x, desc.transform, desc.axis, inverse=True)
    return np.ascontiguousarray(x, out.numpy)


@in_default_modes
@np.errstate(all="ignore")
def _quantize(source: Buffer, task: QuantTask) -> Parts:
    desc, scales, t = task.desc, task.scales, task.tensor_scale
    x = _working_values(source, desc)
    if desc.scheme.tensor_scaled and t is None:
        t = tensor_scale(source, desc)
    if scales is None:
        scales = _choose_scales(x, t, desc)
    elements = _elements(x, _multipliers(scales, t, np.signbit(x), desc), desc, task.rounding)

    elements = elements.swapaxes(1, 2) if desc.transposed else elements
    elements = pack(elements, desc.scheme.element.bits) if desc.packed else elements
    scales = scales.swapaxes(1, 2) if desc.scales_transposed else scales
    return Parts(tile(elements, desc.layout.elements), tile(scales.copy(), desc.layout.scales), t)


def _working_values(x: Buffer, desc: QuantDesc) -> Buffer:
    x = x.astype(np.float32)
    return hadamard(x, desc.transform, desc.axis) if desc.transform else x


def _elements(x: Buffer, multipliers: Buffer, desc: QuantDesc, rounding: Rounding) -> Buffer:
    # Only a given scale can be zero. Dividing by infinity instead keeps 0 / 0 from becoming NaN.
    return codes_of(x / np.where(multipliers == 0, np.float32(np.inf), multipliers), desc.scheme.element, rounding)


def _scale_values(scales: Buffer, t: Buffer | None, dtype: DType) -> Buffer:
    values = values_of(dtype)[scales] if dtype.is_narrow else scales.astype(np.float32)
    return values if t is None else values * t.reshape(-1, 1, 1)


def _multipliers(scales: Buffer, t: Buffer | None, negative: Buffer, desc: QuantDesc) -> Buffer:
    """Returns each element's scale times the tensor scale."""
    values = _scale_values(scales, t, desc.scheme.scale)
    index = list(np.ix_(*(np.arange(length) // side for length, side in zip(desc.shape, desc.block, strict=True))))
    if desc.scheme.signed_scales:
        index[desc.axis] = 2 * index[desc.axis] + negative
    return values[tuple(index)]


def _per_block(reduction: Any, x: Buffer, desc: QuantDesc) -> Buffer:
    for axis, side in enumerate(desc.block):
        x = reduction.reduceat(x, np.arange(0, x.shape[axis], side), axis=axis)
    return x


def _choose_scales(x: Buffer, t: Buffer | None, desc: QuantDesc) -> Buffer:
    amax = _per_block(np.maximum, np.abs(x), desc)
    finite = np.isfinite(amax)
    if desc.scheme.signed_scales:
        sides = [_per_block(np.maximum, np.where(side > 0, side, np.float32(0)), desc) for side in (x, -x)]
        amax, finite = np.stack(sides, desc.axis).reshape(desc.scales_shape), finite.repeat(2, desc.axis)

    codes = [_candidate(np.where(finite, amax, np.float32(0)), t, desc, each) for each in desc.rule.candidates]
    best = codes[0]
    if desc.rule.is_search:
        errors = [_squared_error(x, _stored(code, desc.scheme.scale), t, desc) for code in codes]
        best = np.choose(np.argmin(errors, axis=0), codes)
    return _stored(np.where(finite, best, desc.scheme.scale.nan_code or 0), desc.scheme.scale)


def _candidate(amax: Buffer, t: Buffer | None, desc: QuantDesc, candidate: Candidate) -> Buffer:
    """Returns the code of one candidate scale for each block."""
    rule, element, scale = desc.rule, desc.scheme.element, desc.scheme.scale
    if rule.carry is not None:
        exponent = ((amax.view(np.uint32) + rule.carry) >> float32.mantissa_bits).astype(np.int32) - float32.bias
        power = np.ldexp(1.0, exponent - element.emax + candidate.step)
        return _nearest_code(np.clip(power, rule.lowest, rule.highest), scale)

    target = np.float32(candidate.target) * (np.float32(1) if t is None else t.reshape(-1, 1, 1))
    code = _nearest_code(np.clip(amax / target, rule.lowest, rule.highest), scale)
    code -= np.isinf(np.float32(candidate.target) * _scale_values(_stored(code, scale), t, scale))
    return np.clip(code + candidate.step, 1, scale.max_code)


def _nearest_code(values: Buffer, dtype: DType) -> Buffer:
    codes = codes_of(values, dtype, Rounding()) if dtype.is_narrow else values.astype(dtype.numpy)
    return codes.view(f"u{codes.itemsize}").astype(np.int64)


def _stored(codes: Buffer, dtype: DType) -> Buffer:
    return codes.astype(np.uint8) if dtype.is_narrow else codes.astype(f"u{dtype.bits // 8}").view(dtype.numpy)


def _squared_error(x: Buffer, scales: Buffer, t: Buffer | None, desc: QuantDesc) -> Buffer:
    multipliers = _multipliers(scales, t, None, desc)
    decoded = values_of(desc.scheme.element)[_elements(x, multipliers, desc, Rounding())] * multipliers
    return np.nan_to_num(_per_block(np.add, (x - decoded).astype(np.float64) ** 2, desc), nan=np.inf, posinf=np.inf)
