"""Decomposes the operators into ordinary operations, when an exported program is lowered to ONNX or ExecuTorch.

`torch.export` itself and `torch.compile` keep the operators. A decomposed matmul expands its whole weight to float32
each time that it runs, so the file holds only the packed bytes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from narrowfloat import torch_internals
from narrowfloat.errors import InvalidValueError
from narrowfloat.formats.codes import FOREIGN_CODES
from narrowfloat.formats.dtypes import ALL_DTYPES, DType
from narrowfloat.formats.rules import parse_rule
from narrowfloat.formats.schemes import Scheme, parse_scheme
from narrowfloat.ops.torch import operators, portable
from narrowfloat.ops.torch.flattening import N_ARGUMENTS, Format, read_format, write_format

_OPERATORS = torch.ops.narrowfloat
_TYPED = "_narrowfloat_typed"  # an attribute of a fake tensor


def view_floats(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `bits.view(dtype)`. An exported program gets an operator instead, because its runtimes lack that view."""
    if torch_internals.is_exporting() and not bits.is_floating_point():
        return _OPERATORS.from_bits.default(bits, dtype)
    return bits.view(dtype)


def view_elements(data: Tensor, dtype: DType) -> Tensor:
    """Returns a weight's bytes, or while `torch.onnx.export` traces, a constant of ONNX's FP8 type if it has one."""
    if not (_is_traced_for_onnx() and dtype.bits == 8 and FOREIGN_CODES[dtype].onnx):
        return data
    if _TYPED not in vars(data):  # a tied weight is stored once
        vars(data)[_TYPED] = torch_internals.real_view(data, getattr(torch, dtype.name))
    return data if (typed := vars(data)[_TYPED]) is None else typed


def keep_bytes(data: Tensor) -> None:
    """Makes `view_elements` leave an embedding's table as bytes for a tied head, because ONNX cannot gather FP8."""
    if _is_traced_for_onnx():
        vars(data).setdefault(_TYPED, None)


def _is_traced_for_onnx() -> bool:
    return torch_internals.is_exporting() and not torch_internals.is_compiling() and torch.onnx.is_in_onnx_export()


def _from_bits(bits: Tensor, dtype: torch.dtype) -> Tensor:
    return portable.from_bits(bits, ALL_DTYPES[str(dtype).removeprefix("torch.")]).to(dtype)


def _refuse(operation: str, what: str, remedy: str) -> NoReturn:
    """The remedy is part of the first argument, because torch's graph interpreter drops an exception's others."""
    raise InvalidValueError(
        f"{operation}: {what} cannot be exported as ordinary operations; {remedy}, "
        "or run the result of torch.export.export as it is, with narrowfloat installed"
    )


def _read_plain_format(operation: str, text: str) -> Format:
    parsed = read_format(text)
    if parsed.layout.name != "plain":
        _refuse(operation, f"the {parsed.layout.name} layout", "use layout='plain'")
    if parsed.transform:
        _refuse(operation, "a Hadamard transform", "quantize without one")
    return parsed


def _check_input(operation: str, x: Tensor, rounding: str) -> Tensor:
    if rounding != "nearest_even":
        _refuse(operation, f"rounding={rounding!r}", "use the default rounding")
    if x.dtype == torch.float64 or not x.ndim:
        _refuse(operation, f"an input of {x.dtype} {tuple(x.shape)}", "pass float32 with at least one axis")
    return x.float()


def _multipliers(scales: Tensor, t: Tensor | None, scheme: Scheme) -> Tensor:
    """Returns the float32 products of the stored scales and the tensor scale, which may be one for each matrix."""
    values = portable.decode(scales, scheme.scale, scales.shape[-1]) if scheme.scale.is_narrow else scales.float()
    return values if t is None else values * (t[..., None, None] if t.ndim else t)


def _values(operation: str, data: Tensor, scales: Any, t: Tensor | None, shape: Sequence[int], text: str) -> Tensor:
    """Returns a flattened operand as float32."""
    if not text:
        return data.float()
    parsed = _read_plain_format(operation, text)
    if not shape:
        _refuse(operation, "a narrow scalar", "give it an axis")
    scheme, is_typed = parsed.scheme, data.is_floating_point()
    if scheme is not None:
        scales = _multipliers(scales.mT if parsed.scales_transposed else scales, t, scheme)
        is_per_row = scheme.block_shape(len(shape), parsed.axis) in ((1, None), (None, None))
        if is_typed and is_per_row and not (parsed.transposed or scheme.signed_scales):
            return _dequantize_linear(data, scales.flatten())
    if is_typed:
        values = _dequantize_linear(data, data.new_ones((), dtype=torch.float32))
    else:
        values = portable.decode(data, parsed.element, shape[-2 if parsed.transposed else -1], not parsed.unpacked)
    values = values.mT if parsed.transposed else values
    return values if scheme is None else portable.apply_scales(values, scales, scheme, parsed.axis)


def _dequantize_linear(elements: Tensor, scales: Tensor) -> Tensor:
    """Takes one scale, or one for each row. The blocked form would need a later opset than the exporter's default."""
    options = {"dtype": torch.float32, "shape": elements.shape}
    return torch.onnx.ops.symbolic("DequantizeLinear", (elements, scales), {"axis": 0}, **options).to(elements.device)


def _dequantize(*arguments: Any) -> Tensor:
    return _values("dequantize", *arguments[:N_ARGUMENTS]).to(arguments[N_ARGUMENTS]).contiguous()


def _cast(x: Tensor, dtype: str, packed: bool, rounding: str, saturate: bool, seed: Tensor | None) -> Tensor:
    if not (saturate and ALL_DTYPES[dtype].signed):
        _refuse("cast", f"{dtype} with saturate={saturate}", "cast to a signed dtype with saturate=True")
    return portable.encode(_check_input("cast", x, rounding), ALL_DTYPES[dtype], packed).contiguous()


def _tensor_scale(arrays: list[Tensor], scheme: str, rule: str | None) -> Tensor:
    parsed = parse_scheme("tensor_scale", scheme)
    if not parsed.tensor_scaled:
        _refuse("tensor_scale", f"the tensor scale of {parsed}", "pass a scheme that has one, such as nvfp4")
    return portable.tensor_scale([x.float() for x in arrays], parse_rule("tensor_scale", parsed, rule))


def _quantize(
    x: Tensor,
    text: str,
    rule_name: str | None = None,
    t: Tensor | None = None,
    rounding: str = "nearest_even",
    seed: Tensor | None = None,
    scales: Tensor | None = None,
    *_: Any,
) -> list[Tensor]:
    x, parsed = _check_input("quantize", x, rounding), _read_plain_format("quantize", text)
    scheme, axis = parsed.scheme, parsed.axis
    assert scheme is not None
    if (rule := parse_rule("quantize", scheme, rule_name)).is_search:
        _refuse("quantize", f"scale_rule={rule.name!r}", f"use {scheme.default_rule!r}")
    if t is not None and not (scheme.tensor_scaled and t.numel() == 1):
        _refuse("quantize", f"a tensor_scale of shape {tuple(t.shape)} for {scheme}", "leave it out")
    if scheme.tensor_scaled:
        t = portable.tensor_scale([x], rule) if t is None else t.float().reshape(())

    if scales is None:
        scales = portable.choose_scales(x, t, scheme, axis, rule)
    elif scheme.scale.is_narrow or str(scales.dtype) != f"torch.{scheme.scale}" or scales.numel() != 1:
        _refuse("quantize", f"scales of {scales.dtype} {tuple(scales.shape)} for {scheme}", "leave them out")
    else:
        scales = scales.reshape(()).expand(scheme.scales_shape(tuple(x.shape), axis))
    scaled = portable.apply_scales(x, _multipliers(scales, t, scheme), scheme, axis, inverse=True)
    return [part.contiguous() for part in (portable.encode(scaled, scheme.element), scales, t) if part is not None]


def _quantize_both(*_: Any) -> NoReturn:
    _refuse("quantize_both", "this operation for training", "call quantize for each axis")


def _rounded(operation: str, x: Tensor, activations: str, as_rows: bool) -> Tensor:
    """Returns `x` quantized along its last axis and back."""
    rows = x.reshape(-1, x.shape[-1]) if as_rows else x
    text = write_format(parse_scheme(operation, activations), -1, "plain", None)
    elements, scales, *t = _quantize(rows, text)
    return _values(operation, elements, scales, t[0] if t else None, rows.shape, text).reshape(x.shape)


def _gemm(operation: str, *arguments: Any) -> Tensor:
    first, second = arguments[:N_ARGUMENTS], arguments[N_ARGUMENTS : 2 * N_ARGUMENTS]
    bias, offsets, activations, _, dtype = arguments[2 * N_ARGUMENTS :]
    is_wide = [not each[-1] and each[0].itemsize > 1 for each in (first, second)]
    dtype = dtype or (first[0].dtype if is_wide[0] else second[0].dtype if is_wide[1] else torch.float32)
    x, w = _values(operation, *first), _values(operation, *second)
    is_swapped = operation == "matmul" and is_wide == [False, True] and min(x.ndim, w.ndim) > 1
    if is_swapped:
        x, w = w.mT, x.mT
    if activations not in (None, "int8"):  # int8 only permits a faster kernel
        if not any(is_wide[: 1 + is_swapped]):
            _refuse(operation, f"activations={activations!r} with a narrow first operand", "leave it out")
        x = _rounded(operation, x, activations, w.ndim == 2)

    if operation == "grouped_linear":
        y = _grouped_linear(x, w, bias, offsets)
    else:
        y = x @ w if operation == "matmul" else functional.linear(x, w, None if bias is None else bias.float())
    y = y.to(dtype).contiguous()
    return y.mT if is_swapped else y


def _grouped_linear(x: Tensor, w: Tensor, bias: Tensor | None, offsets: Tensor) -> Tensor:
    """Multiplies each row by every expert and keeps one result, so that no shape depends on the offsets."""
    y = functional.linear(x, w.flatten(0, 1)).unflatten(1, w.shape[:2])
    y = y if bias is None else y + bias.float()
    row = torch.arange(x.shape[0], device=x.device)[:, None]
    is_member = (offsets[:-1] <= row) & (row < offsets[1:])
    return torch.where(is_member[..., None], y, 0.0).sum(1)


operators.LIBRARY.define("from_bits(Tensor bits, ScalarType dtype) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
operators.LIBRARY.impl("from_bits", lambda bits, dtype: bits.view(dtype).clone(), "CompositeExplicitAutograd")
torch.library.register_fake(
    "narrowfloat::from_bits", lambda bits, dtype: torch.empty_like(bits, dtype=dtype), lib=operators.LIBRARY
)

DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "cast": _cast,
    "quantize": _quantize,
    "quantize_both": _quantize_both,
    "tensor_scale": _tensor_scale,
    "dequantize": _dequantize,
    "from_bits": _from_bits,
    **{name: partial(_gemm, name) for name in operators.GEMMS},
}
for _name, _decomposition in DECOMPOSITIONS.items():
    torch_internals.register_export_decomposition(getattr(_OPERATORS, _name).default, _decomposition)
