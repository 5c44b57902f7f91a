"""Defines the operators `torch.ops.narrowfloat.*`. Exported programs depend on their names and schemas.

Each runs the eager function, which checks the arguments and accepts any strides. Its fake implementation only gives
the shapes of a valid call. It puts no condition on a length, so that one graph serves every number of rows.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from narrowfloat import torch_internals
from narrowfloat.arrays.array import Array, arrange, narrow_view, swap_last
from narrowfloat.arrays.description import stored_bytes_shape
from narrowfloat.arrays.pytrees import register_pytrees
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.errors import InvalidTypeError, InvalidValueError
from narrowfloat.formats.dtypes import ALL_DTYPES, DType
from narrowfloat.formats.layouts import Tiling
from narrowfloat.ops import geometry
from narrowfloat.ops.eager.cast import cast
from narrowfloat.ops.eager.dequantize import dequantize
from narrowfloat.ops.eager.gemm import expanded_linear, gemm
from narrowfloat.ops.eager.quantize import quantize, quantize_both, tensor_scale
from narrowfloat.ops.torch.flattening import N_ARGUMENTS, Format, read_format, schema, unflatten, unflatten_weight

LIBRARY = torch.library.Library("narrowfloat", "DEF")
GEMMS = "linear", "matmul", "grouped_linear"
PLACES = _X, _W, _BIAS, _OFFSETS = (
    0,
    N_ARGUMENTS,
    2 * N_ARGUMENTS,
    2 * N_ARGUMENTS + 1,
)  # indices among the arguments of a matmul


def _register(name: str, signature: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    LIBRARY.define(name + signature, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"narrowfloat::{name}", fake, lib=LIBRARY)


def _register_without_gradient(name: str, signature: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _register(name, signature, real, fake)
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")


def _standalone(tensor: Tensor) -> Tensor:
    """Returns `tensor` as the fake implementations promise it: contiguous, at offset 0, and not a view."""
    if tensor.storage_offset() or not tensor.is_contiguous():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.detach() if torch_internals.is_view(tensor) else tensor


def _logical_operand(*flat: Any) -> Any:
    """Rebuilds an operand with its logical shape, which a tensor of FP4 pairs does not have."""
    value = unflatten(*flat)
    narrow = narrow_view(value, "torch") if isinstance(value, Tensor) else None
    return value if narrow is None else narrow


def _empty_bytes(
    like: Tensor, dtype: DType, shape: Sequence[int], packed: bool, transposed: bool, tiling: Tiling | None
) -> Tensor:
    """Returns an empty tensor with the shape of `Array.data`."""
    stored = swap_last(tuple(shape)) if transposed else tuple(shape) or (1,)
    return like.new_empty(stored_bytes_shape(dtype, stored, packed, tiling), dtype=torch.uint8)


def _cast(x: Tensor, dtype: str, packed: bool, rounding: str, saturate: bool, seed: Tensor | None) -> Tensor:
    return _standalone(cast(x, dtype, rounding, saturate, seed, packed).data)


def _fake_cast(x: Tensor, dtype: str, packed: bool, *_: Any) -> Tensor:
    return _empty_bytes(x, ALL_DTYPES[dtype], x.shape, packed, False, None)


def _parts(q: Quantized, parsed: Format) -> list[Tensor]:
    """Returns the tensors of a result, each contiguous in its stored order."""
    if isinstance(q.scales, Array):
        scales = arrange(q.scales, True, parsed.scales_transposed, q.scales.tiling).data
    else:
        scales = q.scales.mT if parsed.scales_transposed else q.scales
    return [_standalone(part) for part in (q.elements.data, scales, q.tensor_scale) if part is not None]


def _fake_parts(x: Tensor, text: str, t: Tensor | None, given: Any = None) -> list[Tensor]:
    parsed, shape = read_format(text), tuple(x.shape)
    scheme = parsed.scheme
    assert scheme is not None
    scales_shape = scheme.scales_shape(shape, parsed.axis)
    if given is not None and scheme.block == (None, None) and len(given.shape) == len(scales_shape):
        scales_shape = tuple(given.shape)  # there may be one scale per matrix
    if scheme.scale.is_narrow:
        scales = _empty_bytes(x, scheme.scale, scales_shape, True, parsed.scales_transposed, parsed.layout.scales)
    else:
        scales = x.new_empty(
            swap_last(scales_shape) if parsed.scales_transposed else scales_shape,
            dtype=getattr(torch, scheme.scale.name),
        )
    parts = [_empty_bytes(x, parsed.element, shape, True, parsed.transposed, parsed.layout.elements), scales]
    if scheme.tensor_scaled:
        is_per_matrix = t is not None and parsed.axis >= -2 and t.shape == shape[:-2]
        parts.append(x.new_empty(shape[:-2] if is_per_matrix else (), dtype=torch.float32))
    return parts


def _quantize(
    x: Tensor, text: str, rule: str | None, t: Tensor | None, rounding: str, seed: Tensor | None, *scales: Any
) -> list[Tensor]:
    parsed = read_format(text)
    assert parsed.scheme is not None
    q = quantize(
        x,
        parsed.scheme,
        axis=parsed.axis,
        scale_rule=rule,
        scales=unflatten(*scales),
        tensor_scale=t,
        rounding=rounding,
        seed=seed,
        layout=parsed.layout.name,
        transform=parsed.transform,
    )
    return _parts(q, parsed)


def _fake_quantize(x: Tensor, text: str, rule: Any, t: Any, rounding: str, seed: Any, *scales: Any) -> list[Tensor]:
    return _fake_parts(x, text, t, unflatten(*scales))


def _quantize_both(
    x: Tensor,
    rows_format: str,
    columns_format: str,
    rows_t: Any,
    columns_t: Any,
    rule: str | None,
    rounding: str,
    seed: Any,
) -> list[Tensor]:
    parsed = read_format(columns_format)
    assert parsed.scheme is not None
    rows, columns = quantize_both(
        x,
        parsed.scheme,
        store_transposed=parsed.transposed,
        scale_rule=rule,
        tensor_scale=(rows_t, columns_t),
        rounding=rounding,
        seed=seed,
        layout=parsed.layout.name,
        transform=parsed.transform,
    )
    first, second = _parts(rows, read_format(rows_format)), _parts(columns, parsed)
    taken = {part.untyped_storage().data_ptr() for part in first}  # an operator's results may not share memory
    return first + [part.clone() if part.untyped_storage().data_ptr() in taken else part for part in second]


def _fake_quantize_both(x: Tensor, rows: str, columns: str, rows_t: Any, columns_t: Any, *_: Any) -> list[Tensor]:
    return _fake_parts(x, rows, rows_t) + _fake_parts(x, columns, columns_t)


def _tensor_scale(arrays: list[Tensor], scheme: str, rule: str | None) -> Tensor:
    return _standalone(tensor_scale(arrays, scheme, rule))


def _fake_tensor_scale(arrays: list[Tensor], *_: Any) -> Tensor:
    return arrays[0].new_empty((), dtype=torch.float32)


def _dequantize(*arguments: Any) -> Tensor:
    return _standalone(dequantize(unflatten(*arguments[:N_ARGUMENTS]), arguments[N_ARGUMENTS]))


def _fake_dequantize(*arguments: Any) -> Tensor:
    return arguments[0].new_empty(_logical_operand(*arguments[:N_ARGUMENTS]).shape, dtype=arguments[N_ARGUMENTS])


def _gemm(operation: str, *arguments: Any) -> Tensor:
    if torch_internals.is_forward_ad_enabled():
        raise InvalidTypeError(
            f"{operation}: an exported or compiled graph would drop the tangents of forward-mode AD",
            "call the original module or function",
        )
    x = unflatten(*arguments[:_W])
    # With narrow activations, as in training, the weight is usually new too, and not worth caching.
    w = (unflatten_weight if x is arguments[_X] else unflatten)(*arguments[_W:_BIAS])
    y = gemm(operation, x, w, *arguments[_BIAS:])
    is_transposed = operation == "matmul" and _swaps_operands(
        _logical_operand(*arguments[:_W]), _logical_operand(*arguments[_W:_BIAS])
    )
    return _standalone(y.mT).mT if is_transposed else _standalone(y)


def _expanded_linear(*arguments: Any) -> Tensor:
    return _standalone(expanded_linear(unflatten(*arguments[:_W]), unflatten(*arguments[_W:_BIAS]), *arguments[_BIAS:]))


def _swaps_operands(a: Any, b: Any) -> bool:
    """Returns whether the weight is on the left, in which case `matmul` computes the transposed result."""
    return not isinstance(a, Tensor) and isinstance(b, Tensor) and min(a.ndim, b.ndim) > 1


def _fake_gemm(operation: str, *arguments: Any) -> Tensor:
    x, w = _logical_operand(*arguments[:_W]), _logical_operand(*arguments[_W:_BIAS])
    dtype = arguments[-1] or next((each.dtype for each in (x, w) if isinstance(each, Tensor)), torch.float32)
    empty = partial(arguments[_X].new_empty, dtype=dtype)
    if not x.ndim or w.ndim < {"matmul": 1, "linear": 2, "grouped_linear": 3}[operation]:
        raise InvalidValueError(f"{operation}: the shapes {tuple(x.shape)} and {tuple(w.shape)} lack an axis", "add it")
    shape = geometry.gemm_shape(operation, x.shape, w.shape, torch.broadcast_shapes)
    return empty(swap_last(shape)).mT if operation == "matmul" and _swaps_operands(x, w) else empty(shape)


_register_without_gradient(
    "cast",
    "(Tensor x, str dtype, bool packed, str rounding, bool saturate, Tensor? seed) -> Tensor",
    _cast,
    _fake_cast,
)
_register_without_gradient(
    "quantize",
    "(Tensor x, str format, str? scale_rule, Tensor? tensor_scale, str rounding, Tensor? seed, "
    f"{schema('given', optional=True)}) -> Tensor[]",
    _quantize,
    _fake_quantize,
)
_register_without_gradient(
    "quantize_both",
    "(Tensor x, str rows_format, str columns_format, Tensor? rows_tensor_scale, Tensor? columns_tensor_scale, "
    "str? scale_rule, str rounding, Tensor? seed) -> Tensor[]",
    _quantize_both,
    _fake_quantize_both,
)
_register_without_gradient(
    "tensor_scale", "(Tensor[] arrays, str scheme, str? scale_rule) -> Tensor", _tensor_scale, _fake_tensor_scale
)
_register_without_gradient("dequantize", f"({schema('x')}, ScalarType dtype) -> Tensor", _dequantize, _fake_dequantize)
_register_without_gradient(
    "expanded_linear",
    f"({schema('x')}, {schema('w')}, Tensor? bias, ScalarType out_dtype) -> Tensor",
    _expanded_linear,
    partial(_fake_gemm, "linear"),
)
for _name in GEMMS:
    _register(
        _name,
        f"({schema('x')}, {schema('w')}, Tensor? bias, Tensor? offsets, "
        "str? activations, str? accumulate, ScalarType? out_dtype) -> Tensor",
        partial(_gemm, _name),
        partial(_fake_gemm, _name),
    )
register_pytrees()
