"""The operations as a tracer sees them. Each flattens its arguments, calls its operator and wraps the results.

Dynamo traces all of this but the functions marked `dynamo_constant`, which it calls. Those take and return only
strings and numbers, because Dynamo keeps any other result in a global that the next compilation overwrites.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from narrowfloat.arrays.array import Array, narrow_dtype, swap_last
from narrowfloat.arrays.pytrees import fill
from narrowfloat.arrays.quantized import Quantized, assemble, check_axis
from narrowfloat.errors import InvalidTypeError, InvalidValueError
from narrowfloat.formats.dtypes import ALL_DTYPES, DType
from narrowfloat.formats.layouts import LAYOUTS, Tiling, parse_layout
from narrowfloat.formats.schemes import SCHEMES, Scheme, parse_scheme
from narrowfloat.formats.spellings import DTypeLike, parse_dtype
from narrowfloat.formats.transforms import Hadamard, parse_transform
from narrowfloat.ops.torch import operators  # noqa: F401
from narrowfloat.ops.torch.flattening import flatten, write_format
from narrowfloat.torch_internals import dynamo_constant

_OPERATORS = torch.ops.narrowfloat


def cast(x: Any, dtype: DTypeLike, rounding: str, saturate: bool, seed: Any, packed: bool) -> Array:
    x = _detached("cast", x)
    name, packed = _narrow_dtype(_spelling(dtype), bool(packed))
    data = _OPERATORS.cast.default(x, name, packed, rounding, bool(saturate), _seed("cast", seed, x))
    return Array(data, ALL_DTYPES[name], tuple(x.shape), packed, framework="torch")


def quantize(
    x: Any,
    scheme: str | Scheme,
    axis: int,
    rule: str | None,
    scales: Any,
    t: Any,
    rounding: str,
    seed: Any,
    layout: str,
    transform: Hadamard | str | None,
) -> Quantized:
    x = _detached("quantize", x)
    result = _QuantizeResult("quantize", x, scheme, axis, layout, transform, False)
    given: tuple[Any, ...] = (None, None, None, [], "")
    if scales is not None:
        data, *rest = flatten("quantize", "scales", scales)
        given = (data.detach().to(x.device), *rest)
    t, seed = _tensor_scale("quantize", t, x), _seed("quantize", seed, x)
    return result.wrap(_OPERATORS.quantize.default(x, result.format, rule, t, rounding, seed, *given))


def quantize_both(
    x: Any,
    scheme: str | Scheme,
    store_transposed: bool,
    rule: str | None,
    t: Any,
    rounding: str,
    seed: Any,
    layout: str,
    transform: Hadamard | str | None,
) -> tuple[Quantized, Quantized]:
    operation = "quantize_both"
    x = _detached(operation, x)
    rows = _QuantizeResult(operation, x, scheme, -1, layout, None, False)
    columns = _QuantizeResult(operation, x, scheme, -2, layout, transform, bool(store_transposed))
    ts = [_tensor_scale(operation, each, x) for each in (t if isinstance(t, tuple) and len(t) == 2 else (t, t))]
    parts = _OPERATORS.quantize_both.default(
        x, rows.format, columns.format, *ts, rule, rounding, _seed(operation, seed, x)
    )
    return rows.wrap(parts[: len(parts) // 2]), columns.wrap(parts[len(parts) // 2 :])


def tensor_scale(arrays: list[Any], scheme: str | Scheme, rule: str | None) -> Tensor:
    return _OPERATORS.tensor_scale.default([_detached("tensor_scale", x) for x in arrays], _spelling(scheme), rule)


def dequantize(x: Any, dtype: DTypeLike) -> Tensor:
    elements = x.elements if isinstance(x, Quantized) else x
    if isinstance(elements, Array) and elements.transposed and (x is elements or x.axis >= -2):
        return dequantize(x.T, dtype).mT  # the stored order saves a copy
    name, is_narrow = _dtype("dequantize", _spelling(dtype))
    if is_narrow:
        raise InvalidValueError(f"dequantize: dtype is {name}", "choose float64, float32, float16 or bfloat16")
    return _OPERATORS.dequantize.default(*flatten("dequantize", "the input", x), getattr(torch, name))


def gemm(
    operation: str,
    x: Any,
    w: Any,
    bias: Any,
    offsets: Any,
    activations: str | Scheme | None,
    accumulate: str | None,
    out_dtype: DTypeLike,
) -> Any:
    left, right = flatten(operation, "the first operand", x), flatten(operation, "the second operand", w)
    if offsets is not None:
        offsets = torch.as_tensor(offsets).to(left[0].device)
    out, is_narrow = None, False
    if out_dtype is not None:
        name, is_narrow = _dtype(operation, _spelling(out_dtype))
        out = torch.float32 if is_narrow else getattr(torch, name)
    y = getattr(_OPERATORS, operation).default(*left, *right, bias, offsets, _spelling(activations), accumulate, out)
    return cast(y, out_dtype, "nearest_even", True, None, True) if is_narrow else y


class _QuantizeResult:
    """Everything about the result of a quantization except its tensors."""

    def __init__(
        self, operation: str, x: Tensor, scheme: Any, axis: int, layout: str, transform: Any, transposed: bool
    ) -> None:
        self.shape, self.scheme, self.layout = tuple(x.shape), _scheme(operation, scheme), layout
        self.axis = check_axis(operation, operator.index(axis), self.shape)
        self.transform = parse_transform(operation, transform)
        repeat = _scales_repeat(operation, layout, self.scheme.composed_name, x.ndim, self.axis)
        self.tiling, tiling = LAYOUTS[layout].elements, LAYOUTS[layout].scales
        self.scales_tiling = tiling if tiling is None or repeat == 1 else Tiling(tiling.digits, tiling.multiple, repeat)
        self.transposed = transposed or (self.axis == -2 and self.tiling is not None)
        self.scales_transposed = self.transposed if tiling is None else self.axis == -2
        self.format = (
            write_format(self.scheme, self.axis, layout, self.transform)
            + (" transposed" if self.transposed else "")
            + (" scales_transposed" if self.scales_transposed else "")
        )

    def wrap(self, parts: list[Tensor]) -> Quantized:
        scheme, scales = self.scheme, parts[1]
        if scales.dtype == torch.uint8:
            if self.scales_tiling is not None or not self.shape:
                scales_shape = scheme.scales_shape(self.shape, self.axis)
            else:
                scales_shape = swap_last(tuple(scales.shape)) if self.scales_transposed else tuple(scales.shape)
            scales = Array(
                scales, scheme.scale, scales_shape, True, self.scales_transposed, self.scales_tiling, "torch"
            )
        elif self.scales_transposed:
            scales = scales.mT
        return assemble(
            elements=Array(parts[0], scheme.element, self.shape, True, self.transposed, self.tiling, "torch"),
            scales=scales,
            scheme=scheme,
            axis=self.axis,
            tensor_scale=parts[2] if len(parts) > 2 else None,
            layout=self.layout,
            transform=self.transform,
        )


def _detached(operation: str, x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        raise InvalidTypeError(
            f"{operation}: a {type(x).__name__} cannot be traced", "pass a tensor of ordinary floats"
        )
    return x.detach()


def _seed(operation: str, seed: Any, x: Tensor) -> Tensor | None:
    """Returns the seed as a tensor on the device of `x`, because a CUDA graph would not read the host again."""
    if seed is None or isinstance(seed, Tensor):
        return None if seed is None else seed.to(x.device)
    if not (isinstance(seed, int | torch.SymInt) and -(1 << 63) <= seed < 1 << 64):
        raise InvalidValueError(f"{operation}: seed is {seed!r}", "pass an int of up to 64 bits, or an int64 tensor")
    return torch.full((), seed - (1 << 64) if seed >= 1 << 63 else seed, dtype=torch.int64, device=x.device)


def _tensor_scale(operation: str, t: Any, x: Tensor) -> Tensor | None:
    if t is None or isinstance(t, Tensor):
        return None if t is None else t.detach().to(x.device)
    if not (isinstance(t, int | float) and 2.0**-149 <= t <= torch.finfo(torch.float32).max):
        raise InvalidValueError(f"{operation}: tensor_scale is {t!r}", "pass a positive, finite float, or a tensor")
    return torch.full((), t, dtype=torch.float32, device=x.device)


def _spelling(spec: Any) -> Any:
    """Returns the name of a scheme or a dtype, which a constant function or an operator can take."""
    if isinstance(spec, Scheme):
        return spec.composed_name
    return spec.name if isinstance(spec, DType) else spec


def _scheme(operation: str, spec: Any) -> Scheme:
    if isinstance(spec, Scheme):
        return spec
    name, element, block, scale, tensor_scaled, signed_scales = _scheme_fields(operation, spec)
    if name in SCHEMES:
        return SCHEMES[name]
    scheme = object.__new__(Scheme)
    fill(scheme, {"element": ALL_DTYPES[element], "block": block, "scale": ALL_DTYPES[scale], "composed_name": name})
    fill(scheme, {"tensor_scaled": tensor_scaled, "signed_scales": signed_scales})
    return scheme


@dynamo_constant
def _scheme_fields(operation: str, spec: Any) -> tuple[Any, ...]:
    scheme = parse_scheme(operation, spec)
    return scheme.name, scheme.element.name, scheme.block, scheme.scale.name, scheme.tensor_scaled, scheme.signed_scales


@dynamo_constant
def _scales_repeat(operation: str, layout: str, scheme: str, ndim: int, axis: int) -> int:
    """Checks the layout, and returns how many times it stores each row of scales."""
    tiling = parse_layout(operation, layout, parse_scheme(operation, scheme), ndim, axis).scales
    return tiling.repeat if tiling else 1


@dynamo_constant
def _dtype(operation: str, spec: DTypeLike) -> tuple[str, bool]:
    dtype = parse_dtype(operation, spec)[0]
    return dtype.name, dtype.is_narrow


@dynamo_constant
def _narrow_dtype(spec: DTypeLike, packed: bool) -> tuple[str, bool]:
    dtype, packed = narrow_dtype("cast", spec, packed)
    return dtype.name, packed
