"""Converts an `Array` or a `Quantized` to and from raw buffers and a JSON description of them.

Files hold these descriptions, so a key or a value, once written, keeps its meaning.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from narrowfloat.arrays import frameworks
from narrowfloat.arrays.array import Array
from narrowfloat.arrays.imports import to_buffer_or_array
from narrowfloat.arrays.producer import View
from narrowfloat.backends.buffers import is_numpy
from narrowfloat.backends.interface import Buffer
from narrowfloat.errors import InvalidTypeError, InvalidValueError, check_choice
from narrowfloat.formats.dtypes import ALL_DTYPES, DType
from narrowfloat.formats.layouts import TILINGS, Tiling
from narrowfloat.formats.schemes import parse_scheme
from narrowfloat.formats.transforms import Hadamard

if TYPE_CHECKING:
    from narrowfloat.arrays.quantized import Quantized

Description = dict[str, Any]
_OPERATION = "description"
_MAX_DIMENSIONS = 64  # NumPy's limit


def describe(value: Array | Quantized) -> tuple[Description, dict[str, Buffer]]:
    """Returns the description, and views of "elements" and of any "scales" and "tensor_scale".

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
    """Returns the names of the parts that a description lists."""
    return [name for name in ("elements", "scales", "tensor_scale") if name in description]


def read_fields(description: Mapping[str, Any], buffers: Mapping[str, Buffer], framework: str) -> dict[str, Any]:
    """Inverts `describe` without reading data. Returns the arguments of `Quantized`, or an array's "elements".

    A buffer may have any shape, and any part may come as bytes. Unknown keys are ignored. Anything else that does not
    fit raises an `Error`.
    """
    kind = check_choice(_OPERATION, "kind", description.get("kind"), ("array", "quantized"))
    needed = ["elements"] if kind == "array" else {"elements", "scales", *part_names(description)}
    if missing := [name for name in needed if name not in buffers or not isinstance(description.get(name), Mapping)]:
        raise InvalidValueError(f"{_OPERATION}: the {missing[0]} are missing", "pass every part, with its description")
    parts = {name: _rebuild_part(name, description[name], buffers[name], framework) for name in needed}
    if not isinstance(parts["elements"], Array):
        raise InvalidValueError(f"{_OPERATION}: the elements are {parts['elements'].dtype}", "they must be narrow")
    if kind == "array":
        return parts
    return parts | {
        "scheme": parse_scheme(_OPERATION, _field(description, "scheme", str)),
        "axis": _field(description, "axis", int),
        "layout": _field(description, "layout", str, "plain"),
        "transform": _transform(description),
    }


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
        raise InvalidValueError(f"{_OPERATION}: the {name}, of shape {shape}, cannot be transposed or tiled")
    array = Array(buffer, dtype, shape, packed, transposed, tiling, framework)
    stored = stored_bytes_shape(dtype, array.stored_shape, packed, tiling)
    return replace(array, data=frameworks.to_storage(_shaped(name, buffer, stored), framework))


def stored_bytes_shape(
    dtype: DType, shape: tuple[int, ...], packed: bool = True, tiling: Tiling | None = None
) -> tuple[int, ...]:
    """Returns the shape of `Array.data` for this `Array.stored_shape`."""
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


def to_parts(q: Quantized, raw: bool) -> tuple[dict[str, Any], Description]:
    description, buffers = describe(q)
    parts = {}
    for name, buffer in buffers.items():
        part = getattr(q, name)
        if raw and isinstance(part, Array):
            part = frameworks.from_buffer(buffer, part.framework)
        # NumPy exports no bfloat16, and gives read-only memory only to some consumers.
        if is_numpy(part) and (part.dtype.name == "bfloat16" or not part.flags.writeable):
            part = View(part, part.dtype.name)
        parts[name] = part
    return parts, description


def fields_from_parts(parts: Mapping[str, Any], description: Mapping[str, Any]) -> dict[str, Any]:
    """Inverts `to_parts`. Returns the arguments of `Quantized`."""
    if not isinstance(parts, Mapping) or not isinstance(description, Mapping):
        raise InvalidTypeError("from_parts: the parts and the description are mappings", "pass what to_parts returns")
    names = [name for name in part_names(description) if isinstance(description[name], Mapping)]
    if description.get("kind") != "quantized" or "elements" not in names or set(parts) != set(names):
        raise InvalidValueError(
            f"from_parts: the description is of a {description.get('kind')!r} with the parts {names}, "
            f"and the parts are {list(parts)}",
            "pass both from one call of to_parts",
        )
    description, buffers, found = dict(description), {}, {}
    for name in names:
        part, found[name] = to_buffer_or_array("from_parts", parts[name])
        if isinstance(part, Array) or frameworks.dtype_name(part) != "uint8":
            _check_part(name, part, description[name])
        if isinstance(part, Array):
            if description[name].get("tiling"):
                part = part.pack()
            else:  # it may have been repacked or made row-major in transit
                description[name] = {**description[name], "packed": part.packed, "transposed": part.transposed}
            part = part.data
        buffers[name] = part
    return read_fields(description, buffers, found["elements"])


def _check_part(name: str, part: Any, described: Mapping[str, Any]) -> None:
    """Checks a typed part against its description. A tiled part may arrive in its stored shape."""
    dtype, tiled = frameworks.dtype_name(part), bool(described.get("tiling"))
    if isinstance(part, Array) and (part.tiling or (tiled and part.transposed)):
        fits = tiled and part.tiling is not None and list(part.shape) == described.get("shape")
    else:
        fits = tiled or list(part.shape) == described.get("shape")
    if not fits or dtype != described.get("dtype"):
        raise InvalidValueError(
            f"from_parts: the {name} are {dtype} of shape {tuple(part.shape)}, but are described as {dict(described)}",
            "pass them as to_parts returned them",
        )
