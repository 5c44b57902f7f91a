"""The eager `quantize`, `quantize_both` and `tensor_scale`."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from narrowfloat.arrays import dispatch, frameworks
from narrowfloat.arrays.array import Array, arrange, logical_codes
from narrowfloat.arrays.imports import to_buffer_or_array
from narrowfloat.arrays.quantized import Quantized, assemble, check_axis, check_scales_shape, check_tensor_scale
from narrowfloat.backends import buffers
from narrowfloat.backends.float_modes import in_default_modes
from narrowfloat.backends.interface import Buffer, Parts, QuantDesc, QuantTask, Rounding
from narrowfloat.errors import InvalidTypeError, InvalidValueError
from narrowfloat.formats.dtypes import DType, float32
from narrowfloat.formats.layouts import parse_layout
from narrowfloat.formats.rules import parse_rule
from narrowfloat.formats.schemes import Scheme, parse_scheme
from narrowfloat.formats.transforms import Hadamard, parse_transform
from narrowfloat.ops import geometry
from narrowfloat.ops.eager.arguments import check_rounding, send_rounding, to_float_buffer
from narrowfloat.ops.eager.dequantize import scales_buffer


class _Request(NamedTuple):
    """The checked arguments of one quantization."""

    axis: int
    desc: QuantDesc
    rounding: Rounding
    scales: Buffer | None
    tensor_scale: Buffer | None


def quantize(
    x: Any,
    scheme: str | Scheme,
    axis: int = -1,
    scale_rule: str | None = None,
    scales: Any = None,
    tensor_scale: Any = None,
    rounding: str = "nearest_even",
    seed: Any = None,
    layout: str = "plain",
    transform: Hadamard | str | None = None,
) -> Quantized:
    values, framework = to_float_buffer("quantize", x)
    axis = check_axis("quantize", axis, tuple(values.shape))
    request = check(
        "quantize", values, scheme, axis, scale_rule, scales, tensor_scale, rounding, seed, layout, transform
    )
    return _run(values, framework, [request])[0]


def quantize_both(
    x: Any,
    scheme: str | Scheme,
    store_transposed: bool,
    scale_rule: str | None,
    tensor_scale: Any,
    rounding: str,
    seed: Any,
    layout: str,
    transform: Hadamard | str | None,
) -> tuple[Quantized, Quantized]:
    values, framework = to_float_buffer("quantize_both", x)
    if values.ndim < 2:
        raise InvalidValueError(f"quantize_both: shape {tuple(values.shape)} has no columns", "use quantize")
    shared = not (isinstance(tensor_scale, tuple) and len(tensor_scale) == 2)
    variants = ((-1, None, False), (-2, transform, bool(store_transposed)))
    requests = [
        check("quantize_both", values, scheme, axis, scale_rule, None, t, rounding, seed, layout, applied, transposed)
        for (axis, applied, transposed), t in zip(
            variants, (tensor_scale, None) if shared else tensor_scale, strict=True
        )
    ]
    if shared:
        requests[1] = requests[1]._replace(tensor_scale=requests[0].tensor_scale)
    rows, columns = _run(values, framework, requests)
    return rows, columns


def tensor_scale(arrays: Iterable[Any], scheme: str | Scheme, scale_rule: str | None) -> Any:
    scheme = parse_scheme("tensor_scale", scheme)
    if not scheme.tensor_scaled:
        raise InvalidValueError(f"tensor_scale: {scheme} has no tensor scale", "only schemes like nvfp4 do")
    rule = parse_rule("tensor_scale", scheme, scale_rule)
    largest, framework = None, "numpy"
    for x in arrays:
        values, name = to_float_buffer("tensor_scale", x)
        if largest is None:
            largest, framework = buffers.full(values, (1,), rule.lowest_tensor_scale, float32), name
        if 0 not in values.shape:
            desc, adapter = geometry.make_desc(scheme, tuple(values.shape), -1, rule.name), dispatch.adapter_for(values)
            own = adapter.backend.tensor_scale(adapter.send(values).reshape(desc.shape), desc)
            largest = largest.clip(min=frameworks.move_like(own, largest))
    if largest is None:
        raise InvalidValueError("tensor_scale: there are no arrays", "pass at least one")
    return frameworks.from_buffer(largest.reshape(()), framework)


@in_default_modes
def check(
    operation: str,
    values: Buffer,
    scheme: str | Scheme,
    axis: int,
    scale_rule: str | None,
    scales: Any,
    tensor_scale: Any,
    rounding: str,
    seed: Any,
    layout: str,
    transform: Hadamard | str | None,
    transposed: bool = False,
) -> _Request:
    scheme, shape = parse_scheme(operation, scheme), tuple(values.shape)
    tilings = parse_layout(operation, layout, scheme, len(shape), axis)
    if scales is not None:
        if scale_rule is not None:
            raise InvalidValueError(
                f"{operation}: scales are given, so scale_rule={scale_rule!r} has no use", "drop one"
            )
        if scheme.tensor_scaled and tensor_scale is None:
            raise InvalidValueError(
                f"{operation}: the scales of {scheme} are relative to a tensor scale", "pass tensor_scale too"
            )
        scales = _check_scales(scales, scheme, shape, axis)
    if tensor_scale is not None:
        given = frameworks.to_buffer(operation, tensor_scale)[0]
        on_host = not frameworks.on_gpu(given)
        if on_host and not buffers.is_numpy(given):
            tensor_scale = frameworks.as_numpy(given)
        like = np.empty(0) if on_host else values
        tensor_scale = check_tensor_scale(operation, tensor_scale, scheme, shape, axis, like)
        if on_host and not (np.isfinite(tensor_scale) & (tensor_scale > 0)).all():
            raise InvalidValueError(f"{operation}: tensor_scale is {tensor_scale}", "pass a positive, finite float32")
        # It is copied, because delayed scaling updates the caller's in place while the result is still in use.
        tensor_scale = frameworks.move_like(buffers.copy(tensor_scale), values)
    desc = geometry.make_desc(
        scheme,
        shape,
        axis,
        parse_rule(operation, scheme, scale_rule).name,
        parse_transform(operation, transform),
        packed=geometry.stack_can_pack(scheme, shape, axis),
        transposed=transposed or (axis == -2 and tilings.elements is not None),
        layout=tilings,
        per_matrix=scales is not None and geometry.scales_are_per_matrix(scales.shape, axis),
    )
    return _Request(axis, desc, check_rounding(operation, rounding, seed, stream=-axis), scales, tensor_scale)


def _check_scales(scales: Any, scheme: Scheme, shape: tuple[int, ...], axis: int) -> Buffer:
    """Returns the caller's scales as codes if their dtype is narrow, or else as values.

    They must be exact in that dtype, except that Python numbers may round to an ordinary float dtype.
    """
    dtype = scheme.scale
    buffer: Buffer = to_buffer_or_array("quantize", scales)[0]
    array = buffer if isinstance(buffer, Array) else None
    found = frameworks.dtype_of(buffer) if array is None else array.dtype
    if found == dtype:
        buffer = buffer if array is None else logical_codes(array)
    elif found and not found.is_narrow and not frameworks.on_gpu(buffer):
        from narrowfloat.backends.reference.elements import values_of  # here, to keep `import narrowfloat` fast

        host = frameworks.as_numpy(buffer)
        rounded = _round_scales(host, dtype)
        before = host.astype(np.float64)
        after = np.asarray(values_of(dtype)[rounded] if dtype.is_narrow else rounded, np.float64)
        may_round = not dtype.is_narrow and not hasattr(scales, "dtype")
        changed = host[(after != before) & ~(may_round & np.isfinite(after) & (after != 0))]
        if changed.size:
            raise InvalidValueError(
                f"quantize: the scale {changed[0]} is not a {dtype}", "round the scales to it first"
            )
        buffer = rounded
    else:
        raise InvalidTypeError(
            f"quantize: the scales of {scheme} are {dtype}, not {found or buffer.dtype}",
            ("convert them" if found else "wrap bit patterns with Array.from_codes"),
        )
    expected = scheme.scales_shape(shape, axis)
    if math.prod(buffer.shape) == math.prod(expected) == 1:
        buffer = buffer.reshape(expected)
    check_scales_shape("quantize", tuple(buffer.shape), scheme, shape, axis)
    return buffer


@np.errstate(all="ignore")
def _round_scales(host: Buffer, dtype: DType) -> Buffer:
    """Rounds to the nearest scale. Returns codes if the dtype is narrow, or else values."""
    from narrowfloat.backends.reference.elements import codes_of

    return np.asarray(codes_of(host, dtype, Rounding(), False) if dtype.is_narrow else host.astype(dtype.numpy))


@in_default_modes
def _run(values: Buffer, framework: str, requests: list[_Request]) -> list[Quantized]:
    shape, first = tuple(values.shape), requests[0]
    if 0 in shape:
        return [_empty(values, framework, request) for request in requests]
    if geometry.has_split_blocks(first.desc.scheme, first.axis):
        return [_split_blocks(values, framework, first)]
    results = _call_backend(values, requests)
    return [_result(parts, shape, framework, request) for parts, request in zip(results, requests, strict=True)]


def _call_backend(values: Buffer, requests: list[_Request]) -> list[Parts]:
    adapter = dispatch.adapter_for(values)
    tasks = [
        QuantTask(
            desc,
            send_rounding(adapter, rounding),
            None if scales is None else adapter.send(scales).reshape(desc.scales_shape),
            None if t is None else adapter.send(t).reshape(-1),
        )
        for _, desc, rounding, scales, t in requests
    ]
    results = adapter.backend.quantize(adapter.send(values).reshape(tasks[0].desc.shape), tasks)
    return [Parts(*(part if part is None else adapter.receive(part) for part in parts)) for parts in results]


def _result(parts: Parts, shape: tuple[int, ...], framework: str, request: _Request) -> Quantized:
    """Reshapes a back end's stacks to the tensor's own shape, and wraps them in a `Quantized`."""
    desc, axis = request.desc, request.axis
    scheme, layout = desc.scheme, desc.layout

    def unstack(stack: Buffer, logical: tuple[int, ...]) -> Buffer:
        if axis >= -2 and len(logical) >= 2:
            return stack.reshape(*logical[:-2], *stack.shape[-2:])
        return stack.reshape(*logical[:-1], -1)

    data = unstack(parts.elements, shape)
    elements = Array(data, scheme.element, shape, desc.packed, desc.transposed, layout.elements, framework).pack()

    scales_shape = scheme.scales_shape(shape, axis) if request.scales is None else tuple(request.scales.shape)
    scales = unstack(parts.scales, scales_shape)
    if scheme.scale.is_narrow:
        scales = Array(scales, scheme.scale, scales_shape, True, desc.scales_transposed, layout.scales, framework)
    else:
        scales = frameworks.from_buffer(
            scales.swapaxes(-1, -2) if desc.transposed else scales.reshape(scales_shape), framework
        )

    t = parts.tensor_scale
    if t is not None:
        t = frameworks.from_buffer(
            t.reshape(() if request.tensor_scale is None else request.tensor_scale.shape), framework
        )
    return assemble(
        elements=elements,
        scales=scales,
        scheme=scheme,
        axis=axis,
        tensor_scale=t,
        layout=layout.name,
        transform=desc.transform,
    )


def _empty(values: Buffer, framework: str, request: _Request) -> Quantized:
    """Quantizes an empty tensor. It may still have scales, such as one per row: those of a block of zeros."""
    desc, shape = request.desc, tuple(values.shape)
    scheme, rule, scales, t = desc.scheme, desc.rule, request.scales, request.tensor_scale
    if scales is None:
        scales = np.full(scheme.scales_shape(shape, request.axis), _round_scales(np.array(rule.lowest), scheme.scale))
    if t is None and scheme.tensor_scaled:
        t = rule.lowest_tensor_scale
    elements = Array.from_codes(frameworks.from_buffer(buffers.full(values, shape, 0), framework), scheme.element)
    elements = arrange(elements, True, desc.transposed, None)
    scales = _wrap_scales(frameworks.move_like(buffers.copy(scales), values), scheme, framework)
    result = Quantized(elements, scales, scheme, axis=request.axis, tensor_scale=t, transform=desc.transform)
    return result.with_layout(desc.layout.name)


def _split_blocks(values: Buffer, framework: str, request: _Request) -> Quantized:
    """Quantizes with 2-D blocks whose axes are not adjacent.

    The scales come from a view in which the axes are adjacent. The elements are then rounded in their own order, so
    that stochastic rounding gives each its usual random bits.
    """
    desc, axis, scales, t = request.desc, request.axis, request.scales, request.tensor_scale
    scheme, shape = desc.scheme, tuple(values.shape)
    if scales is None:
        moved = values.swapaxes(axis, -2)
        whole = quantize(moved, scheme, axis=-2, scale_rule=desc.rule.name, tensor_scale=t, transform=desc.transform)
        scales, t = scales_buffer(whole).swapaxes(axis, -2), whole.tensor_scale
    request = request._replace(scales=geometry.spread_split_scales(scales, scheme, shape), tensor_scale=t)
    result = _result(_call_backend(values, [request])[0], shape, framework, request)
    return replace(result, scales=_wrap_scales(frameworks.move_like(buffers.copy(scales), values), scheme, framework))


def _wrap_scales(scales: Buffer, scheme: Scheme, framework: str) -> Any:
    if scheme.scale.is_narrow:
        return Array(scales, scheme.scale, tuple(scales.shape), framework=framework)
    return frameworks.from_buffer(scales, framework)
