"""A `Quantized` as DLPack producers and a description, and back."""

from collections.abc import Mapping
from typing import Any

from narrowfloat.arrays import frameworks
from narrowfloat.arrays.array import Array
from narrowfloat.arrays.description import Description, describe, part_names, rebuild
from narrowfloat.arrays.imports import to_buffer_or_array
from narrowfloat.arrays.producer import View
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.backends.buffers import is_numpy
from narrowfloat.errors import InvalidTypeError, InvalidValueError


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


def from_parts(parts: Mapping[str, Any], description: Mapping[str, Any]) -> Quantized:
    if not isinstance(parts, Mapping) or not isinstance(description, Mapping):
        raise InvalidTypeError("from_parts: the parts and the description are mappings", "pass what to_parts gives")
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
            _check(name, part, description[name])
        if isinstance(part, Array):
            if description[name].get("tiling"):
                part = part.pack()
            else:  # it may have been repacked or made row-major on its way
                description[name] = {**description[name], "packed": part.packed, "transposed": part.transposed}
            part = part.data
        buffers[name] = part
    result = rebuild(description, buffers, found["elements"])
    assert isinstance(result, Quantized)
    return result


def _check(name: str, part: Any, described: Mapping[str, Any]) -> None:
    """That a part which has a dtype of its own is the one described. A tiled one has crossed in its stored shape."""
    dtype, tiled = frameworks.dtype_name(part), bool(described.get("tiling"))
    if isinstance(part, Array) and (part.tiling or (tiled and part.transposed)):
        fits = tiled and part.tiling is not None and list(part.shape) == described.get("shape")
    else:
        fits = tiled or list(part.shape) == described.get("shape")
    if not fits or dtype != described.get("dtype"):
        raise InvalidValueError(
            f"from_parts: the {name} are {dtype} of shape {tuple(part.shape)}, but are described as {dict(described)}",
            "pass them as to_parts gave them",
        )
