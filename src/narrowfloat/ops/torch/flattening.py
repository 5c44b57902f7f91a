"""Flattens an operand into the arguments of a torch operator: three tensors, a logical shape and a format.

The format is text, since exported programs keep it. It is empty for an ordinary tensor. Otherwise it is a dtype's or a
scheme's name and then options, as in "float4_e2m1fn/1x32/float8_e8m0fnu axis=-2 layout=plain transposed".
"""

import operator
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from narrowfloat.arrays.array import Array, swap_last
from narrowfloat.arrays.quantized import Quantized, assemble
from narrowfloat.errors import InvalidTypeError, InvalidValueError
from narrowfloat.formats.dtypes import ALL_DTYPES, DType
from narrowfloat.formats.layouts import PLAIN, Layout, parse_layout
from narrowfloat.formats.schemes import Scheme, parse_scheme
from narrowfloat.formats.transforms import Hadamard
from narrowfloat.torch_internals import tensor_at

Flat = tuple[Tensor, Tensor | None, Tensor | None, Sequence[int], str]
N_ARGUMENTS = 5  # for each operand

_FLAGS = ("unpacked", "transposed", "scales_transposed")
_MAX_CACHED_WEIGHTS = 8192


class Format(NamedTuple):
    """A parsed format string."""

    element: DType
    scheme: Scheme | None
    axis: int
    layout: Layout
    transform: Hadamard | None
    unpacked: bool
    transposed: bool
    scales_transposed: bool


def schema(name: str, optional: bool = False) -> str:
    """Returns the part of an operator's schema that declares one operand."""
    return (
        f"Tensor{'?' * optional} {name}, Tensor? {name}_scales, Tensor? {name}_tensor_scale, "
        f"SymInt[] {name}_shape, str {name}_format"
    )


def flatten(operation: str, name: str, value: Any) -> Flat:
    """Returns the operator arguments for one operand. Dynamo traces this function."""
    if isinstance(value, Tensor):
        return value, None, None, [], ""
    elements = value.elements if isinstance(value, Quantized) else value
    if not isinstance(elements, Array) or elements.framework != "torch":
        raise InvalidTypeError(
            f"{operation}: {name} is not torch's, so it cannot be traced",
            "pass a tensor, or call .to_torch() beforehand",
        )
    words = (" unpacked" if not elements.packed else "") + (" transposed" if elements.transposed else "")
    if isinstance(value, Array):
        if value.tiling is not None:
            raise InvalidValueError(
                f"{operation}: {name} is a tiled Array, which cannot be traced", "pass its Quantized"
            )
        return value.data, None, None, list(value.shape), value.dtype.name + words
    scales = value.scales
    if isinstance(scales, Array):
        scales, words = scales.data, words + (" scales_transposed" if scales.transposed else "")
    text = write_format(value.scheme, value.axis, value.layout, value.transform) + words
    return elements.data, scales, value.tensor_scale, list(elements.shape), text


def write_format(scheme: Scheme, axis: int, layout: str, transform: Hadamard | None) -> str:
    """Returns a format string. `operator.index` specializes integers that Dynamo may hold as symbols."""
    text = f"{scheme.composed_name} axis={operator.index(axis)} layout={layout}"
    if transform is None:
        return text
    return text + (" hadamard=" if transform.seed is None else f" hadamard={operator.index(transform.seed)}")


@cache
def read_format(text: str) -> Format:
    name, *words = text.split()
    found = {key: value for key, _, value in (word.partition("=") for word in words)}
    if unknown := found.keys() - {"axis", "layout", "hadamard", *_FLAGS}:
        raise InvalidValueError(f"the format {text!r} has the unknown {min(unknown)!r}", "upgrade narrowfloat")
    unpacked, transposed, scales_transposed = (flag in found for flag in _FLAGS)
    if name in ALL_DTYPES:
        return Format(ALL_DTYPES[name], None, -1, PLAIN, None, unpacked, transposed, False)
    scheme, axis, seed = parse_scheme("format", name), int(found["axis"]), found.get("hadamard")
    layout = parse_layout("format", found["layout"], scheme, max(2, -axis), axis)
    transform = None if seed is None else Hadamard(int(seed) if seed else None)
    return Format(scheme.element, scheme, axis, layout, transform, unpacked, transposed, scales_transposed)


def unflatten(data: Tensor, scales: Any, t: Tensor | None, shape: Sequence[int], text: str) -> Any:
    """Rebuilds the operand that `flatten` took apart, from real or fake tensors."""
    if not text:
        return data
    parsed, shape = read_format(text), tuple(shape)
    scheme, layout = parsed.scheme, parsed.layout
    elements = Array(data, parsed.element, shape, not parsed.unpacked, parsed.transposed, layout.elements, "torch")
    if scheme is None:
        return elements
    if scheme.scale.is_narrow:
        if layout.scales or not shape:
            scales_shape = scheme.scales_shape(shape, parsed.axis)
        else:
            scales_shape = swap_last(tuple(scales.shape)) if parsed.scales_transposed else tuple(scales.shape)
        scales = Array(scales, scheme.scale, scales_shape, True, parsed.scales_transposed, layout.scales, "torch")
    return assemble(
        elements=elements,
        scales=scales,
        scheme=scheme,
        axis=parsed.axis,
        tensor_scale=t,
        layout=layout.name,
        transform=parsed.transform,
    )


def unflatten_weight(data: Tensor, scales: Tensor | None, t: Tensor | None, shape: Sequence[int], text: str) -> Any:
    """Unflattens a weight to the same object for the same memory, so that its cached launch is found.

    That object does not own the memory, and so keeps neither a freed weight nor a CUDA graph's pool alive. It is
    valid only while the caller holds these tensors, and is found again only by tensors at the same addresses.
    """
    if scales is None or not data.numel():
        return unflatten(data, scales, t, shape, text)
    return _cached_weight(
        _memory_key(data), _memory_key(scales), None if t is None else _memory_key(t), tuple(shape), text
    )


def _memory_key(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()


@lru_cache(maxsize=_MAX_CACHED_WEIGHTS)
def _cached_weight(data: Any, scales: Any, t: Any, shape: tuple[int, ...], text: str) -> Any:
    return unflatten(tensor_at(*data), tensor_at(*scales), t and tensor_at(*t), shape, text)
