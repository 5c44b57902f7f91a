"""An `Array` or a `Quantized` as raw buffers, and the JSON that says how they belong together.

Files hold these descriptions, so a key or a value, once written, keeps its meaning. docs/files.md specifies them.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from narrowfloat.arrays import frameworks
from narrowfloat.arrays.array import Array
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.backends.interface import Buffer
from narrowfloat.errors import InvalidValueError, check_choice
from narrowfloat.formats.dtypes import ALL_DTYPES, DType
from narrowfloat.formats.layouts import TILINGS, Tiling
from narrowfloat.formats.schemes import parse_scheme
from narrowfloat.formats.transforms import Hadamard

Description = dict[str, Any]
_OPERATION = "description"
_MAX_DIMENSIONS = 64  # NumPy's limit


def describe(value: Array | Quantized) -> tuple[Description, dict[str, Buffer]]:
    """The description, and the buffers of "elements" and of any "scales" and "tensor_scale". They share memory.

    A narrow part's buffer is its stored bytes. Any other holds its values, in their logical shape.
    """
    if isinstance(value, Array):
        description: Description = {"kind": "array"}
        parts = {"elements": value}
    else:
        description = {"kind": "quantized", "scheme": value.scheme.composed_name, "axis": value.axis}
        if value.layout != "plain":
            description["layout"] = value.layout
        if value.transform:
            description["transform"] = {"name": "hadamard", "seed": value.transform.seed}
        parts = {"elements": value.elements, "scales": value.scales, "tensor_scale": value.tensor_scale}
    buffers = {}
    for name, part in parts.items():
        if isinstance(part, Array):
            description[name], buffers[name] = _describe_array(part), part.data
        elif part is not None:
            buffers[name] = buffer = frameworks.to_buffer(_OPERATION, part)[0]
            description[name] = {"dtype": frameworks.dtype_name(buffer), "shape": list(buffer.shape)}
    return description, buffers


def _describe_array(array: Array) -> Description:
    description: Description = {"dtype": array.dtype.name, "shape": list(array.shape)}
    if not array.packed:
        description["packed"] = False
    if array.transposed:
        description["transposed"] = True
    if array.tiling:
        once = replace(array.tiling, repeat=1)
        description["tiling"] = next(name for name, tiling in TILINGS.items() if tiling == once)
        if array.tiling.repeat > 1:
            description["repeat"] = array.tiling.repeat
    return description


def part_names(description: Mapping[str, Any]) -> list[str]:
    """The parts that a description speaks of."""
    return [name for name in ("elements", "scales", "tensor_scale") if name in description]


def rebuild(description: Mapping[str, Any], buffers: Mapping[str, Buffer], framework: str) -> Array | Quantized:
    """The inverse of `describe`, reading no data. A buffer may have any shape, and any part may come as its bytes.

    Keys that it does not know are passed over. Anything else that does not fit raises an `Error`.
    """
    kind = check_choice(_OPERATION, "kind", description.get("kind"), ("array", "quantized"))
    needed = ["elements"] if kind == "array" else {"elements", "scales", *part_names(description)}
    if missing := [name for name in needed if name not in buffers or not isinstance(description.get(name), Mapping)]:
        raise InvalidValueError(f"{_OPERATION}: the {missing[0]} are missing", "pass every part, with its description")
    parts = {name: _rebuild_part(name, description[name], buffers[name], framework) for name in needed}
    if not isinstance(parts["elements"], Array):
        raise InvalidValueError(f"{_OPERATION}: the elements are {parts['elements'].dtype}", "they must be narrow")
    if kind == "array":
        return parts["elements"]
    return Quantized(
        parts["elements"],
        parts["scales"],
        parse_scheme(_OPERATION, _field(description, "scheme", str)),
        axis=_field(description, "axis", int),
        tensor_scale=parts.get("tensor_scale"),
        layout=_field(description, "layout", str, "plain"),
        transform=_transform(description),
    )


def _rebuild_part(name: str, part: Mapping[str, Any], buffer: Buffer, framework: str) -> Any:
    dtype = ALL_DTYPES[check_choice(_OPERATION, "dtype", part.get("dtype"), ALL_DTYPES)]
    shape = tuple(_field(part, "shape", list))
    if len(shape) > _MAX_DIMENSIONS or not all(type(length) is int and length >= 0 for length in shape):
        raise InvalidValueError(f"{_OPERATION}: the {name} have shape {shape}", f"give up to {_MAX_DIMENSIONS} lengths")
    if not dtype.is_narrow:
        if frameworks.dtype_name(buffer) == "uint8":
            buffer = frameworks.view(_shaped(name, buffer, (math.prod(shape) * dtype.bits // 8,)), dtype.name)
        _check_dtype(name, buffer, dtype.name)
        return frameworks.from_buffer(_shaped(name, buffer, shape), framework)

    _check_dtype(name, buffer, "uint8")
    packed = _field(part, "packed", bool, True) or dtype.bits == 8
    transposed, tiling = _field(part, "transposed", bool, False), _tiling(part)
    if (transposed or tiling) and (len(shape) < 2 or (tiling and not packed)):
        raise InvalidValueError(f"{_OPERATION}: the {name}, of shape {shape}, are not matrices that can be so arranged")
    array = Array(buffer, dtype, shape, packed, transposed, tiling, framework)
    stored = stored_bytes_shape(dtype, array.stored_shape, packed, tiling)
    return replace(array, data=frameworks.to_storage(_shaped(name, buffer, stored), framework))


def stored_bytes_shape(
    dtype: DType, shape: tuple[int, ...], packed: bool = True, tiling: Tiling | None = None
) -> tuple[int, ...]:
    """The shape of `Array.data`, for this `Array.stored_shape`."""
    stored = (*shape[:-1], dtype.row_bytes(shape[-1], packed))
    return (*stored[:-2], *tiling.padded(*stored[-2:])) if tiling else stored


def _tiling(part: Mapping[str, Any]) -> Tiling | None:
    if part.get("tiling") is None:
        return None
    repeat = _field(part, "repeat", int, 1)
    if repeat < 1:
        raise InvalidValueError(f"{_OPERATION}: repeat is {repeat}", "it must be positive")
    return replace(TILINGS[check_choice(_OPERATION, "tiling", part["tiling"], TILINGS)], repeat=repeat)


def _transform(description: Mapping[str, Any]) -> Hadamard | None:
    if description.get("transform") is None:
        return None
    transform = _field(description, "transform", dict)
    check_choice(_OPERATION, "transform", transform.get("name"), ("hadamard",))
    return Hadamard(transform.get("seed"))


def _field(description: Mapping[str, Any], key: str, kind: type, default: object = None) -> Any:
    value = description.get(key, default)
    if type(value) is not kind:
        raise InvalidValueError(f"{_OPERATION}: {key!r} is {value!r}", f"it must be a {kind.__name__}")
    return value


def _check_dtype(name: str, buffer: Buffer, expected: str) -> None:
    if frameworks.dtype_name(buffer) != expected:
        raise InvalidValueError(f"{_OPERATION}: the {name} come as {buffer.dtype}", f"pass them as {expected}")


def _shaped(name: str, buffer: Buffer, shape: tuple[int, ...]) -> Buffer:
    if math.prod(buffer.shape) != math.prod(shape) or math.prod(filter(None, shape)) >= 1 << 56:
        raise InvalidValueError(
            f"{_OPERATION}: the {name} should fill the shape {shape}, but come in the shape {tuple(buffer.shape)}"
        )
    return buffer.reshape(shape)
