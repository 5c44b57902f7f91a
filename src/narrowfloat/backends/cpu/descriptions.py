"""Converts formats, rules and descriptors to the structs that the kernels take (csrc/descriptors.h)."""

from functools import cache, lru_cache
from typing import Any

import numpy as np

from narrowfloat.backends.cpu import _native
from narrowfloat.backends.interface import QuantDesc, Rounding, Shape3
from narrowfloat.errors import InvalidTypeError
from narrowfloat.formats.dtypes import ALL_DTYPES, DType, from_numpy
from narrowfloat.formats.layouts import COLUMN, ROW, Tiling
from narrowfloat.formats.rules import ScaleRule

_VALUE_TYPES: dict[DType | None, _native.ValueType] = {ALL_DTYPES[member.name]: member for member in _native.ValueType}


def value_type(values: np.dtype[Any]) -> _native.ValueType:
    try:
        return _VALUE_TYPES[from_numpy(values)]
    except KeyError:
        raise InvalidTypeError(
            f"the CPU back end takes float64, float32, float16 or bfloat16 in native byte order, not {values}"
        ) from None


@lru_cache(maxsize=64)
def rounding(how: Rounding) -> _native.Rounding:
    return _native.Rounding(_native.RoundingMode[how.mode], how.seed, how.stream)


@cache
def dtype(described: DType) -> _native.Format:
    return _native.Format(
        bits=described.bits,
        mantissa_bits=described.mantissa_bits,
        bias=described.bias,
        max_code=described.max_code,
        nan_code=described.nan_code or described.max_code,
        has_sign=described.signed,
        has_infinity=described.has_infinity,
        has_negative_zero=described.has_negative_zero,
    )


def quant_desc(described: QuantDesc) -> _native.Plan:
    scheme, layout = described.scheme, described.layout
    return _native.Plan(
        element=dtype(scheme.element),
        scale=dtype(scheme.scale),
        shape=_native.Shape(*described.shape),
        block=_native.Shape(*map(min, described.block, described.shape)),
        along_rows=described.axis == -1,
        signed_scales=scheme.signed_scales,
        packed=described.packed,
        hadamard_signs=described.transform.sign_bits if described.transform else -1,
        rule=_rule(described.rule),
        elements=_storage(described.stored_elements_shape, described.transposed, layout.elements),
        scales=_storage(described.stored_scales_shape, described.scales_transposed, layout.scales),
    )


def _rule(rule: ScaleRule) -> _native.ScaleRule:
    return _native.ScaleRule(
        carry=-1 if rule.carry is None else rule.carry,
        candidates=[(candidate.target, candidate.step) for candidate in rule.candidates],
        lowest=rule.lowest,
        highest=rule.highest,
        tensor_divisor=rule.tensor_divisor,
        lowest_tensor_scale=rule.lowest_tensor_scale,
    )


def _storage(shape: Shape3, transposed: bool, tiling: Tiling | None) -> _native.Storage:
    _, rows, columns = shape
    if tiling is None:
        return _native.Storage(rows, columns, transposed, 1, [0], [0])
    return _native.Storage(rows, columns, transposed, tiling.repeat, _offsets(tiling, ROW), _offsets(tiling, COLUMN))


@cache
def _offsets(tiling: Tiling, axis: int) -> list[int]:
    """Returns the address offset of each row or each column of a tile."""
    terms = [(step, base, stride) for on, step, base, stride in tiling.terms if on == axis]
    return [sum(index // step % base * stride for step, base, stride in terms) for index in range(tiling.tile[axis])]
