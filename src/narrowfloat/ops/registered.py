"""The operators `torch.ops.narrowfloat.*`. Importing this registers them.

Each runs the eager function, which checks the arguments and takes any strides. Its shape function only says what a
valid call gives, and puts no condition on a length, so that one graph serves every number of rows.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from narrowfloat.arrays.array import Array, arrange, narrow_view, swap_last
from narrowfloat.arrays.description import stored_bytes_shape
from narrowfloat.arrays.pytrees import register_pytrees
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.errors import InvalidTypeError, InvalidValueError
from narrowfloat.formats.dtypes import ALL_DTYPES, DType
from narrowfloat.formats.layouts import Tiling
from narrowfloat.ops import gemm, gradients
from narrowfloat.ops.cast import cast
from narrowfloat.ops.dequantize import dequantize
from narrowfloat.ops.flattening import WIDTH, Format, read_format, schema, unflatten, unflatten_weight
from narrowfloat.ops.quantize import quantize, quantize_both, tensor_scale

_LIBRARY = torch.library.Library("narrowfloat", "DEF")
_X, _W, _BIAS, _OFFSETS = 0, WIDTH, 2 * WIDTH, 2 * WIDTH + 1  # among a product's arguments


def _register(name: str, signature: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _LIBRARY.define(name + signature, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"narrowfloat::{name}", fake, lib=_LIBRARY)


def _register_without_gradient(name: str, signature: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _register(name, signature, real, fake)
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")


def _fresh(tensor: Tensor) -> Tensor:
    """Row-major from the start of its memory, as shape functions promise, and not a view in autograd's eyes."""
    if tensor.storage_offset() or not tensor.is_contiguous():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.detach() if tensor._is_view() else tensor


def _seen(*flat: Any) -> Any:
    """An operand with its logical shape, which a tensor of FP4 pairs does not have."""
    value = unflatten(*flat)
    narrow = narrow_view(value, "torch") if isinstance(value, Tensor) else None
    return value if narrow is None else narrow


def _stored(
    like: Tensor, dtype: DType, shape: Sequence[int], packed: bool, transposed: bool, tiling: Tiling | None
) -> Tensor:
    """Stands for `Array.data`."""
    stored = swap_last(tuple(shape)) if transposed else tuple(shape) or (1,)
    return like.new_empty(stored_bytes_shape(dtype, stored, packed, tiling), dtype=torch.uint8)


def _cast(x: Tensor, dtype: str, packed: bool, rounding: str, saturate: bool, seed: Tensor | None) -> Tensor:
    return _fresh(cast(x, dtype, rounding=rounding, saturate=saturate, seed=seed, packed=packed).data)


def _cast_shape(x: Tensor, dtype: str, packed: bool, *_: Any) -> Tensor:
    return _stored(x, ALL_DTYPES[dtype], x.shape, packed, False, None)


def _parts(q: Quantized, form: Format) -> list[Tensor]:
    """The tensors of a result, each row-major as it is stored."""
    if isinstance(q.scales, Array):
        scales = arrange(q.scales, True, form.scales_transposed, q.scales.tiling).data
    else:
        scales = q.scales.mT if form.scales_transposed else q.scales
    return [_fresh(part) for part in (q.elements.data, scales, q.tensor_scale) if part is not None]


def _parts_shapes(x: Tensor, text: str, t: Tensor | None, given: Any = None) -> list[Tensor]:
    form, shape = read_format(text), tuple(x.shape)
    scheme = form.scheme
    assert scheme is not None
    own = scheme.scales_shape(shape, form.axis)
    if given is not None and scheme.block == (None, None) and len(given.shape) == len(own):
        own = tuple(given.shape)  # perhaps one for each matrix
    if scheme.scale.is_narrow:
        scales = _stored(x, scheme.scale, own, True, form.scales_transposed, form.layout.scales)
    else:
        scales = x.new_empty(swap_last(own) if form.scales_transposed else own, dtype=getattr(torch, scheme.scale.name))
    parts = [_stored(x, form.element, shape, True, form.transposed, form.layout.elements), scales]
    if scheme.tensor_scaled:
        is_per_matrix = t is not None and form.axis >= -2 and t.shape == shape[:-2]
        parts.append(x.new_empty(shape[:-2] if is_per_matrix else (), dtype=torch.float32))
    return parts


def _quantize(
    x: Tensor, text: str, rule: str | None, t: Tensor | None, rounding: str, seed: Tensor | None, *scales: Any
) -> list[Tensor]:
    form = read_format(text)
    assert form.scheme is not None
    q = quantize(
        x,
        form.scheme,
        axis=form.axis,
        scale_rule=rule,
        scales=unflatten(*scales),
        tensor_scale=t,
        rounding=rounding,
        seed=seed,
        layout=form.layout.name,
        transform=form.transform,
    )
    return _parts(q, form)


def _quantize_shapes(x: Tensor, text: str, rule: Any, t: Any, rounding: str, seed: Any, *scales: Any) -> list[Tensor]:
    return _parts_shapes(x, text, t, unflatten(*scales))


def _quantize_both(
    x: Tensor, of_rows: str, of_columns: str, rows_t: Any, columns_t: Any, rule: str | None, rounding: str, seed: Any
) -> list[Tensor]:
    form = read_format(of_columns)
    assert form.scheme is not None
    rows, columns = quantize_both(
        x,
        form.scheme,
        store_transposed=form.transposed,
        scale_rule=rule,
        tensor_scale=(rows_t, columns_t),
        rounding=rounding,
        seed=seed,
        layout=form.layout.name,
        transform=form.transform,
    )
    first, second = _parts(rows, read_format(of_rows)), _parts(columns, form)
    taken = {part.untyped_storage().data_ptr() for part in first}  # an operator's results may not share memory
    return first + [part.clone() if part.untyped_storage().data_ptr() in taken else part for part in second]


def _quantize_both_shapes(x: Tensor, rows: str, columns: str, rows_t: Any, columns_t: Any, *_: Any) -> list[Tensor]:
    return _parts_shapes(x, rows, rows_t) + _parts_shapes(x, columns, columns_t)


def _tensor_scale(arrays: list[Tensor], scheme: str, rule: str | None) -> Tensor:
    return _fresh(tensor_scale(arrays, scheme, scale_rule=rule))


def _tensor_scale_shape(arrays: list[Tensor], *_: Any) -> Tensor:
    return arrays[0].new_empty((), dtype=torch.float32)


def _dequantize(*arguments: Any) -> Tensor:
    return _fresh(dequantize(unflatten(*arguments[:WIDTH]), arguments[WIDTH]))


def _dequantize_shape(*arguments: Any) -> Tensor:
    return arguments[0].new_empty(_seen(*arguments[:WIDTH]).shape, dtype=arguments[WIDTH])


def _product(operation: str, *arguments: Any) -> Tensor:
    if torch.autograd.forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
        raise InvalidTypeError(
            f"{operation}: an exported or compiled graph would drop the tangents of forward-mode AD",
            "call the original module or function",
        )
    bias, offsets, activations, accumulate, out_dtype = arguments[_BIAS:]
    x = unflatten(*arguments[:_W])
    # By narrow activations, as in training, the weight is usually new as well.
    w = (unflatten_weight if x is arguments[_X] else unflatten)(*arguments[_W:_BIAS])
    options = {"activations": activations, "accumulate": accumulate, "out_dtype": out_dtype}
    y = gemm.run_product(operation, x, w, bias, offsets, **options)
    is_transposed = operation == "matmul" and _is_turned(_seen(*arguments[:_W]), _seen(*arguments[_W:_BIAS]))
    return _fresh(y.mT).mT if is_transposed else _fresh(y)


def _is_turned(a: Any, b: Any) -> bool:
    """With the weight on the left, `matmul` computes the transpose."""
    return not isinstance(a, Tensor) and isinstance(b, Tensor) and min(a.ndim, b.ndim) > 1


def _product_shape(operation: str, *arguments: Any) -> Tensor:
    x, w = _seen(*arguments[:_W]), _seen(*arguments[_W:_BIAS])
    dtype = arguments[-1] or next((each.dtype for each in (x, w) if isinstance(each, Tensor)), torch.float32)
    empty = partial(arguments[_X].new_empty, dtype=dtype)
    if not x.ndim or w.ndim < {"matmul": 1, "linear": 2, "grouped_linear": 3}[operation]:
        raise InvalidValueError(f"{operation}: the shapes {tuple(x.shape)} and {tuple(w.shape)} lack an axis", "add it")
    if operation != "matmul":
        return empty((*x.shape[:-1], w.shape[-2]))
    batch = torch.broadcast_shapes(x.shape[:-2], w.shape[:-2])
    shape = (*batch, *x.shape[-2:-1], *w.shape[1:][-1:])
    return empty(swap_last(shape)).mT if _is_turned(x, w) else empty(shape)


def _save(operation: str, ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Keeps the other operand as it is stored, and of the one that learns only its shape and dtype."""
    is_right = operation == "matmul" and not inputs[_X].requires_grad
    learner, other = (_W, _X) if is_right else (_X, _W)
    gradients.refuse_learning_weight(operation, inputs[other].requires_grad)
    ctx.save_for_backward(*inputs[other : other + 3], inputs[_OFFSETS])
    ctx.learner, ctx.other = learner, inputs[other + 3 : other + WIDTH]
    ctx.shape, ctx.dtype = inputs[learner].shape, inputs[learner].dtype
    ctx.bias_shape = getattr(inputs[_BIAS], "shape", None)


def _backward(operation: str, ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    *parts, offsets = ctx.saved_tensors
    results: list[Any] = [None] * len(ctx.needs_input_grad)
    if ctx.needs_input_grad[ctx.learner]:
        w = unflatten(*parts, *ctx.other)
        prepared = gradients.prepare(operation, w, gradient, ctx.dtype)
        of_x = gemm.backward(operation, ctx.learner == _W, len(ctx.shape), w, offsets, prepared)
        results[ctx.learner] = of_x.sum_to_size(ctx.shape)
    if ctx.needs_input_grad[_BIAS]:
        results[_BIAS] = gradients.of_bias(gradient, offsets, ctx.bias_shape)
    return tuple(results)


_register_without_gradient(
    "cast",
    "(Tensor x, str dtype, bool packed, str rounding, bool saturate, Tensor? seed) -> Tensor",
    _cast,
    _cast_shape,
)
_register_without_gradient(
    "quantize",
    "(Tensor x, str format, str? scale_rule, Tensor? tensor_scale, str rounding, Tensor? seed, "
    f"{schema('given', optional=True)}) -> Tensor[]",
    _quantize,
    _quantize_shapes,
)
_register_without_gradient(
    "quantize_both",
    "(Tensor x, str rows_format, str columns_format, Tensor? rows_tensor_scale, Tensor? columns_tensor_scale, "
    "str? scale_rule, str rounding, Tensor? seed) -> Tensor[]",
    _quantize_both,
    _quantize_both_shapes,
)
_register_without_gradient(
    "tensor_scale", "(Tensor[] arrays, str scheme, str? scale_rule) -> Tensor", _tensor_scale, _tensor_scale_shape
)
_register_without_gradient("dequantize", f"({schema('x')}, ScalarType dtype) -> Tensor", _dequantize, _dequantize_shape)
for _name in ("linear", "matmul", "grouped_linear"):
    _register(
        _name,
        f"({schema('x')}, {schema('w')}, Tensor? bias, Tensor? offsets, "
        "str? activations, str? accumulate, ScalarType? out_dtype) -> Tensor",
        partial(_product, _name),
        partial(_product_shape, _name),
    )
    torch.library.register_autograd(
        f"narrowfloat::{_name}", partial(_backward, _name), setup_context=partial(_save, _name), lib=_LIBRARY
    )
register_pytrees()
