"""`quantize` and `quantize_both`: values to elements and block scales."""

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
from narrowfloat.backends.reference.elements import codes_of, values_of
from narrowfloat.errors import InvalidTypeError, InvalidValueError
from narrowfloat.formats.dtypes import DType, float32
from narrowfloat.formats.layouts import parse_layout
from narrowfloat.formats.rules import parse_rule
from narrowfloat.formats.schemes import Scheme, parse_scheme
from narrowfloat.formats.transforms import Hadamard, parse_transform
from narrowfloat.ops import geometry
from narrowfloat.ops.arguments import check_rounding, send_rounding, to_float_buffer
from narrowfloat.ops.dequantize import scales_buffer
from narrowfloat.ops.torch_tensors import without_transforms
from narrowfloat.torch_internals import may_intercept, torch_mode


class _Request(NamedTuple):
    """One quantization's checked arguments."""

    axis: int
    plan: QuantDesc
    rounding: Rounding
    scales: Buffer | None
    tensor_scale: Buffer | None


def quantize(
    x: Any,
    scheme: str | Scheme,
    *,
    axis: int = -1,
    scale_rule: str | None = None,
    scales: Any = None,
    tensor_scale: Any = None,
    rounding: str = "nearest_even",
    seed: Any = None,
    layout: str = "plain",
    transform: Hadamard | str | None = None,
) -> Quantized:
    """Splits `x` into blocks along `axis`, gives each a scale, and rounds `x / scale` to the element dtype.

    Args:
        x: float64, float32, float16 or bfloat16 values of any framework. The work is done in float32.
        scale_rule: one of `scheme.rules`; by default the first.
        scales: used as given, instead of a rule. They have the scheme's scale dtype and the shape of `q.scales`.
        tensor_scale: for NVFP4, a float32 to use instead of computing one; or one for each leading index.
        rounding: how elements are rounded, as in `cast`. It has no effect on the scales.
        seed: for stochastic rounding, as in `cast`.
        layout: "plain", or one that matrix hardware reads: "cublas", "aiter" or "aiter_scales".
        transform: "hadamard" or a `Hadamard`, applied along `axis` first and recorded in the result.
    """
    if mode := torch_mode("quantize", x):
        if mode == "transformed":
            options = {"scale_rule": scale_rule, "scales": scales, "tensor_scale": tensor_scale, "rounding": rounding}
            return without_transforms(
                quantize, x, scheme, axis=axis, seed=seed, layout=layout, transform=transform, **options
            )
        from narrowfloat.ops import traced

        return traced.quantize(x, scheme, axis, scale_rule, scales, tensor_scale, rounding, seed, layout, transform)
    values, framework = to_float_buffer("quantize", x)
    axis = check_axis("quantize", axis, tuple(values.shape))
    request = _check(
        "quantize", values, scheme, axis, scale_rule, scales, tensor_scale, rounding, seed, layout, transform
    )
    return _run(values, framework, [request])[0]


def quantize_both(
    x: Any,
    scheme: str | Scheme,
    *,
    store_transposed: bool = True,
    scale_rule: str | None = None,
    tensor_scale: Any = None,
    rounding: str = "nearest_even",
    seed: Any = None,
    layout: str = "plain",
    transform: Hadamard | str | None = None,
) -> tuple[Quantized, Quantized]:
    """`quantize` along axis -1 and along axis -2, reading `x` once (twice if a scale spans a row or the tensor).

    Both results have the shape of `x`, and equal those of two separate calls bit for bit.

    Args:
        store_transposed: whether the second result is stored so that its `.T` is the contiguous one.
        tensor_scale: one for both results, or a tuple with one (or None) for each.
        transform: applies to the second result only.
    """
    if mode := torch_mode("quantize_both", x):
        if mode == "transformed":
            options = {"store_transposed": store_transposed, "scale_rule": scale_rule, "tensor_scale": tensor_scale}
            return without_transforms(
                quantize_both, x, scheme, rounding=rounding, seed=seed, layout=layout, transform=transform, **options
            )
        from narrowfloat.ops import traced

        return traced.quantize_both(
            x, scheme, store_transposed, scale_rule, tensor_scale, rounding, seed, layout, transform
        )
    values, framework = to_float_buffer("quantize_both", x)
    if values.ndim < 2:
        raise InvalidValueError(f"quantize_both: shape {tuple(values.shape)} has no columns", "use quantize")
    shared = not (isinstance(tensor_scale, tuple) and len(tensor_scale) == 2)
    sides = ((-1, None, False), (-2, transform, bool(store_transposed)))
    requests = [
        _check("quantize_both", values, scheme, axis, scale_rule, None, t, rounding, seed, layout, applied, transposed)
        for (axis, applied, transposed), t in zip(sides, (tensor_scale, None) if shared else tensor_scale, strict=True)
    ]
    if shared:
        requests[1] = requests[1]._replace(tensor_scale=requests[0].tensor_scale)
    rows, columns = _run(values, framework, requests)
    return rows, columns


def tensor_scale(arrays: Iterable[Any], scheme: str | Scheme, *, scale_rule: str | None = None) -> Any:
    """The tensor scale that `arrays` would get as one tensor, such as projections that a server fuses.

    It is a float32 of shape (), in the framework and on the device of the first array.
    """
    arrays = [arrays] if hasattr(arrays, "shape") or not isinstance(arrays, Iterable) else arrays
    if may_intercept() and (arrays := list(arrays)) and (mode := torch_mode("tensor_scale", arrays[0])):
        if mode == "transformed":
            return without_transforms(tensor_scale, arrays, scheme, scale_rule=scale_rule)
        from narrowfloat.ops import traced

        return traced.tensor_scale(arrays, scheme, scale_rule)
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
            plan, adapter = geometry.make_plan(scheme, tuple(values.shape), -1, rule.name), dispatch.adapter_for(values)
            own = adapter.backend.tensor_scale(adapter.send(values).reshape(plan.shape), plan)
            largest = largest.clip(min=frameworks.move_like(own, largest))
    if largest is None:
        raise InvalidValueError("tensor_scale: there are no arrays", "pass at least one")
    return frameworks.from_buffer(largest.reshape(()), framework)


@in_default_modes
def _check(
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
            raise InvalidValueError(f"{operation}: given {scheme} scales mean nothing alone", "pass tensor_scale too")
        scales = _given_scales(scales, scheme, shape, axis)
    if tensor_scale is not None:
        given = frameworks.to_buffer(operation, tensor_scale)[0]
        on_host = not frameworks.on_gpu(given)
        if on_host and not buffers.is_numpy(given):
            tensor_scale = frameworks.as_numpy(given)
        like = np.empty(0) if on_host else values
        tensor_scale = check_tensor_scale(operation, tensor_scale, scheme, shape, axis, like)
        if on_host and not (np.isfinite(tensor_scale) & (tensor_scale > 0)).all():
            raise InvalidValueError(f"{operation}: tensor_scale is {tensor_scale}", "pass a positive, finite float32")
        # A copy, because delayed scaling updates the caller's in place while the result is still in use.
        tensor_scale = frameworks.move_like(buffers.copy(tensor_scale), values)
    plan = geometry.make_plan(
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
    return _Request(axis, plan, check_rounding(operation, rounding, seed, stream=-axis), scales, tensor_scale)


def _given_scales(scales: Any, scheme: Scheme, shape: tuple[int, ...], axis: int) -> Buffer:
    """Codes if the scale dtype is narrow, else values. Python numbers round to an ordinary float; nothing else does."""
    dtype = scheme.scale
    buffer: Buffer = to_buffer_or_array("quantize", scales)[0]
    array = buffer if isinstance(buffer, Array) else None
    found = frameworks.dtype_of(buffer) if array is None else array.dtype
    if found == dtype:
        buffer = buffer if array is None else logical_codes(array)
    elif found and not found.is_narrow and not frameworks.on_gpu(buffer):
        host = frameworks.as_numpy(buffer)
        rounded = _as_scales(host, dtype)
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
def _as_scales(host: Buffer, dtype: DType) -> Buffer:
    """The nearest: codes if the dtype is narrow, else values."""
    return np.asarray(codes_of(host, dtype, Rounding(), False) if dtype.is_narrow else host.astype(dtype.numpy))


@in_default_modes
def _run(values: Buffer, framework: str, requests: list[_Request]) -> list[Quantized]:
    shape, first = tuple(values.shape), requests[0]
    if 0 in shape:
        return [_empty(values, framework, request) for request in requests]
    if geometry.has_split_blocks(first.plan.scheme, first.axis):
        return [_split_blocks(values, framework, first)]
    results = _call_backend(values, requests)
    return [_result(parts, shape, framework, request) for parts, request in zip(results, requests, strict=True)]


def _call_backend(values: Buffer, requests: list[_Request]) -> list[Parts]:
    adapter = dispatch.adapter_for(values)
    jobs = [
        QuantTask(
            plan,
            send_rounding(adapter, rounding),
            None if scales is None else adapter.send(scales).reshape(plan.scales_shape),
            None if t is None else adapter.send(t).reshape(-1),
        )
        for _, plan, rounding, scales, t in requests
    ]
    results = adapter.backend.quantize(adapter.send(values).reshape(jobs[0].desc.shape), jobs)
    return [Parts(*(part if part is None else adapter.receive(part) for part in parts)) for parts in results]


def _result(parts: Parts, shape: tuple[int, ...], framework: str, request: _Request) -> Quantized:
    """Gives a back end's stacks the tensor's own shape."""
    plan, axis = request.plan, request.axis
    scheme, layout = plan.scheme, plan.layout

    def unstack(stack: Buffer, logical: tuple[int, ...]) -> Buffer:
        if axis >= -2 and len(logical) >= 2:
            return stack.reshape(*logical[:-2], *stack.shape[-2:])
        return stack.reshape(*logical[:-1], -1)

    data = unstack(parts.elements, shape)
    elements = Array(data, scheme.element, shape, plan.packed, plan.transposed, layout.elements, framework).pack()

    scales_shape = scheme.scales_shape(shape, axis) if request.scales is None else tuple(request.scales.shape)
    scales = unstack(parts.scales, scales_shape)
    if scheme.scale.is_narrow:
        scales = Array(scales, scheme.scale, scales_shape, True, plan.scales_transposed, layout.scales, framework)
    else:
        scales = frameworks.from_buffer(
            scales.swapaxes(-1, -2) if plan.transposed else scales.reshape(scales_shape), framework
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
        transform=plan.transform,
    )


def _empty(values: Buffer, framework: str, request: _Request) -> Quantized:
    """An empty tensor may still have scales, such as one per row. They are those of a block of zeros."""
    plan, shape = request.plan, tuple(values.shape)
    scheme, rule, scales, t = plan.scheme, plan.rule, request.scales, request.tensor_scale
    if scales is None:
        scales = np.full(scheme.scales_shape(shape, request.axis), _as_scales(np.array(rule.lowest), scheme.scale))
    if t is None and scheme.tensor_scaled:
        t = rule.lowest_tensor_scale
    elements = Array.from_codes(frameworks.from_buffer(buffers.full(values, shape, 0), framework), scheme.element)
    elements = arrange(elements, True, plan.transposed, None)
    scales = _wrap_scales(frameworks.move_like(buffers.copy(scales), values), scheme, framework)
    result = Quantized(elements, scales, scheme, axis=request.axis, tensor_scale=t, transform=plan.transform)
    return result.with_layout(plan.layout.name)


def _split_blocks(values: Buffer, framework: str, request: _Request) -> Quantized:
    """Finds the scales where the blocks are whole, then the elements in place, which keeps their noise."""
    plan, axis, scales, t = request.plan, request.axis, request.scales, request.tensor_scale
    scheme, shape = plan.scheme, tuple(values.shape)
    if scales is None:
        moved = values.swapaxes(axis, -2)
        whole = quantize(moved, scheme, axis=-2, scale_rule=plan.rule.name, tensor_scale=t, transform=plan.transform)
        scales, t = scales_buffer(whole).swapaxes(axis, -2), whole.tensor_scale
    request = request._replace(scales=geometry.spread_split_scales(scales, scheme, shape), tensor_scale=t)
    result = _result(_call_backend(values, [request])[0], shape, framework, request)
    return replace(result, scales=_wrap_scales(frameworks.move_like(buffers.copy(scales), values), scheme, framework))


def _wrap_scales(scales: Buffer, scheme: Scheme, framework: str) -> Any:
    if scheme.scale.is_narrow:
        return Array(scales, scheme.scale, tuple(scales.shape), framework=framework)
    return frameworks.from_buffer(scales, framework)
