"""Converts FP8 tensors between the OCP encodings and the fnuz encodings of AMD's MI300, losslessly."""

from dataclasses import replace
from typing import Any

import numpy as np

from narrowfloat.arrays import frameworks
from narrowfloat.arrays.array import Array, arrange
from narrowfloat.arrays.quantized import Quantized, assemble
from narrowfloat.backends import buffers
from narrowfloat.backends.float_modes import in_default_modes
from narrowfloat.errors import InvalidTypeError, InvalidValueError
from narrowfloat.formats import dtypes
from narrowfloat.formats.dtypes import DType
from narrowfloat.ops.cast import cast
from narrowfloat.ops.dequantize import dequantize

_FNUZ_OF = {dtypes.float8_e4m3fn: dtypes.float8_e4m3fnuz, dtypes.float8_e5m2: dtypes.float8_e5m2fnuz}
_OCP_OF = {fnuz: ocp for ocp, fnuz in _FNUZ_OF.items()}


def to_fnuz(q: Quantized) -> Quantized:
    """Converts OCP FP8 elements to the fnuz encoding of AMD's MI300, keeping every value.

    The same bits mean half as much in fnuz, so the scales double, and -0 becomes 0. The call waits for the device.

    Args:
        q: A `Quantized` with e4m3fn or e5m2 elements. One that is already fnuz is returned as it is.

    Raises:
        InvalidValueError: An element is infinite, or a doubled scale does not fit its dtype.
    """
    return _convert("to_fnuz", q, _FNUZ_OF)


def to_ocp(q: Quantized) -> Quantized:
    """Converts fnuz FP8 elements to the OCP encoding, keeping every value. It is the inverse of `to_fnuz`.

    Args:
        q: A `Quantized` with e4m3fnuz or e5m2fnuz elements. One that is already OCP is returned as it is.

    Raises:
        InvalidValueError: An element's bits are NaN or infinity in OCP, or a halved scale does not fit its dtype.
    """
    return _convert("to_ocp", q, _OCP_OF)


@in_default_modes
def _convert(operation: str, q: Quantized, counterparts: dict[DType, DType]) -> Quantized:
    if not isinstance(q, Quantized):
        raise InvalidTypeError(f"{operation}: a {type(q).__name__} has no scale to change", "pass a Quantized")
    old = q.scheme.element
    if old in counterparts.values():
        return q
    if old not in counterparts:
        raise InvalidValueError(
            f"{operation}: {old} elements cannot be converted", "only e4m3 and e5m2 have OCP and fnuz forms"
        )
    new = counterparts[old]
    factor = 2.0 ** (new.bias - old.bias)
    changes = {"elements": _recode(operation, q.elements, new, factor), "scheme": replace(q.scheme, element=new)}
    if q.scheme.tensor_scaled:
        return assemble(q, **changes, tensor_scale=_multiply_exactly(operation, q.tensor_scale, factor))
    return assemble(q, **changes, scales=_multiply_exactly(operation, q.scales, factor))


def _recode(operation: str, elements: Array, new: DType, factor: float) -> Array:
    """Relabels the elements as `new`, and changes the few codes whose meaning differs by more than `factor`."""
    old, data = elements.dtype, buffers.copy(elements.data)
    for code in range(256):
        value = old.value(code)
        if new.value(code) * factor == value:
            continue
        found = elements.data == code
        if value == 0 or np.isnan(value):
            data[found] = 0 if value == 0 else new.nan_code
        elif found.any():
            raise InvalidValueError(
                f"{operation}: the element {value:g} has no code in {new} at this scale",
                "dequantize and quantize again",
            )
    return replace(elements, data=data, dtype=new)


@np.errstate(all="ignore")
def _multiply_exactly(operation: str, scales: Any, factor: float) -> Any:
    """Returns `scales * factor` in the same dtype and layout. Raises if that is not exact."""
    if isinstance(scales, Array):
        before = frameworks.to_buffer(operation, dequantize(scales))[0]
        narrow = arrange(cast(before * factor, scales.dtype), True, scales.transposed, scales.tiling)
        result, after = replace(narrow, framework=scales.framework), dequantize(narrow)
    else:
        before, framework = frameworks.to_buffer(operation, scales)
        after = frameworks.to_buffer(operation, before * buffers.full(before, (), factor, frameworks.dtype_of(before)))[
            0
        ]
        result = frameworks.from_buffer(after, framework)
    wrong = before[(after / factor != before) & (before == before)]
    if len(wrong):
        raise InvalidValueError(
            f"{operation}: the scale {float(wrong[0]):g} times {factor:g} does not fit its dtype",
            "dequantize and quantize again",
        )
    return result
