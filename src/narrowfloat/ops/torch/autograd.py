"""The matmuls under torch's autograd, forward-mode AD, `torch.func` and `torch.vmap`.

There is one backward formula: `_setup_backward` and `_backward`. A traced call reaches it through its operator. An
eager call reaches it through a `Function`, which skips torch's dispatcher and takes a weight of any framework.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from narrowfloat import torch_internals
from narrowfloat.arrays import frameworks
from narrowfloat.backends import buffers
from narrowfloat.errors import InvalidTypeError, InvalidValueError
from narrowfloat.formats.spellings import parse_dtype
from narrowfloat.ops.eager import gemm as eager
from narrowfloat.ops.eager.cast import cast
from narrowfloat.ops.eager.dequantize import dequantize
from narrowfloat.ops.eager.operands import check_input
from narrowfloat.ops.torch import operators, tracing
from narrowfloat.ops.torch.flattening import N_ARGUMENTS, unflatten
from narrowfloat.ops.torch_tensors import needs_gradient, tensors_of, with_tensors, without_transforms

_X, _W, _BIAS, _OFFSETS = range(4)
_DEFAULTS = None, None, None  # of the options: activations, accumulate and out_dtype


def gemm(operation: str, x: Any, w: Any, bias: Any, offsets: Any, *options: Any) -> Any:
    """Runs a matmul as an operator if torch traces it, as a `Function` if it needs derivatives, or else eagerly."""
    if (mode := torch_internals.torch_mode(operation, x, w)) == "traced":
        return tracing.gemm(operation, x, w, bias, offsets, *options)
    if mode:
        return torch_internals.run_eagerly(_apply, operation, x, w, bias, offsets, options)
    if needs_gradient(x, w, bias):
        return _apply(operation, x, w, bias, offsets, options)
    return eager.gemm(operation, x, w, bias, offsets, *options)


def _setup_backward(ctx: Any, operation: str, tensors: Sequence[Any], needs: Sequence[bool], checks: bool) -> int:
    """Chooses the operand that gets a gradient, records its shape and dtype, and returns the index of the other one.

    Args:
        tensors: x, w and the bias, with None for any that is not a tensor.
        needs: Whether x and w need gradients, and then whether any tensor inside a narrow operand does.
        checks: Whether to refuse a weight that needs a gradient.
    """
    is_right = operation == "matmul" and not needs[_X] and (needs[_W] or tensors[_X] is None)
    ctx.operation, ctx.input, weight = operation, _W if is_right else _X, _X if is_right else _W
    if checks and (needs[weight] or any(needs[2:])):
        raise InvalidValueError(f"{operation}: a weight gets no gradient here", "detach it, or use torch's own matmul")
    ctx.shape, ctx.dtype = getattr(tensors[ctx.input], "shape", None), getattr(tensors[ctx.input], "dtype", None)
    ctx.bias_shape = getattr(tensors[_BIAS], "shape", None)
    return weight


def _backward(ctx: Any, weight: Any, offsets: Any, gradient: Tensor, places: Sequence[int]) -> tuple[Any, ...]:
    """Returns the gradients of all inputs, among which x, w and the bias have the indices `places`."""
    results: list[Any] = [None] * len(ctx.needs_input_grad)
    if ctx.needs_input_grad[places[ctx.input]]:
        results[places[ctx.input]] = _input_gradient(ctx, weight, offsets, gradient).sum_to_size(ctx.shape)
    if ctx.needs_input_grad[places[_BIAS]]:
        results[places[_BIAS]] = _bias_gradient(gradient, offsets).sum_to_size(ctx.bias_shape)
    return tuple(results)


def _input_gradient(ctx: Any, weight: Any, offsets: Any, gradient: Tensor) -> Tensor:
    """Returns the gradient of the operand that is not the weight, before it is summed over broadcast axes."""
    operation, is_vector = ctx.operation, len(ctx.shape) == 1
    checked = check_input(operation, "w", weight)
    if getattr(checked.value, "transform", None) is not None:
        raise InvalidValueError(
            f"{operation}: the weight is {checked} with a transform, which does not cancel in the backward direction",
            "for gradients, quantize it without one",
        )
    if gradient.dtype != ctx.dtype:  # it has out_dtype, which may be too narrow for the result or clash with the weight
        gradient = gradient.to(getattr(torch, "float32" if checked.dtype.is_narrow else checked.dtype.name))
    if operation == "linear":
        return _matmul(gradient, weight)
    if operation == "grouped_linear":
        return gemm(operation, gradient, eager.transpose(weight), None, offsets, *_DEFAULTS)

    # In `a @ b`, a vector counts as a matrix of one row if it is a, and of one column if it is b.
    if ctx.input == _X:
        if weight.ndim == 1:
            weight, gradient = weight[:, None], gradient[..., None]
        return _matmul(gradient[..., None, :] if is_vector else gradient, eager.transpose(weight))
    if is_vector:
        gradient = gradient[..., None]
    if weight.ndim == 1:
        if checked.dtype.is_narrow:  # a narrow vector cannot be viewed as a matrix
            weight, gradient = _dequantize(weight), gradient.float()
        weight = frameworks.move_like(frameworks.to_buffer(operation, weight)[0], gradient)[None]
        gradient = gradient[..., None, :]
    result = _matmul(eager.transpose(weight), gradient)
    return result[..., 0] if is_vector else result


def _matmul(a: Any, b: Any) -> Tensor:
    return gemm("matmul", a, b, None, None, *_DEFAULTS)


def _dequantize(weight: Any) -> Any:
    if (mode := torch_internals.torch_mode("dequantize", weight)) == "transformed":
        return without_transforms(dequantize, weight, "float32")
    return (tracing.dequantize if mode else dequantize)(weight, "float32")


def _bias_gradient(gradient: Tensor, offsets: Tensor | None) -> Tensor:
    """Returns `gradient` in float32, with the rows of each group summed if there are groups.

    A matmul with a matrix of zeros and ones sums in a fixed order, but would spread NaN and infinity to the other
    groups. So those values are added separately, where the order makes no difference.
    """
    total = gradient.float()
    if offsets is None:
        return total
    groups, n_groups = _group_of_each_row(offsets, gradient), offsets.shape[0] - 1
    member, is_finite = torch.arange(n_groups, device=groups.device)[:, None] == groups, total.isfinite()
    rest = total.new_zeros(n_groups + 1, total.shape[1]).index_add(0, groups, total.where(~is_finite, 0))
    with torch.autocast(gradient.device.type, enabled=False):
        return member.float() @ total.where(is_finite, 0) + rest[:n_groups]


def _group_of_each_row(offsets: Tensor, rows: Tensor) -> Tensor:
    """Returns each row's group index. A row in no group gets the number of groups."""
    row = torch.arange(rows.shape[0], device=rows.device)
    return ((offsets.to(rows.device)[:, None] <= row).sum(0) - 1) % offsets.shape[0]


def _setup_operator(operation: str, ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Saves the weight as it is stored."""
    tensors = [inputs[place] for place in operators.PLACES]
    needs = [each.requires_grad for each in tensors[:_BIAS]]
    start = operators.PLACES[_setup_backward(ctx, operation, tensors, needs, True)]
    ctx.save_for_backward(*inputs[start : start + 3], tensors[_OFFSETS])
    ctx.shape_and_format = inputs[start + 3 : start + N_ARGUMENTS]


def _operator_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    *parts, offsets = ctx.saved_tensors
    return _backward(ctx, unflatten(*parts, *ctx.shape_and_format), offsets, gradient, operators.PLACES)


for _name in operators.GEMMS:
    torch.library.register_autograd(
        f"narrowfloat::{_name}",
        _operator_backward,
        setup_context=partial(_setup_operator, _name),
        lib=operators.LIBRARY,
    )


def _apply(operation: str, x: Any, w: Any, bias: Any, offsets: Any, options: tuple[Any, ...]) -> Any:
    """Runs a matmul as a `Function`."""
    out_dtype = options[2]
    if out_dtype is not None and parse_dtype(operation, out_dtype)[0].is_narrow:  # the result has no derivative
        return _cast(_apply(operation, x, w, bias, offsets, (*options[:2], "float32")), out_dtype)
    if operation == "grouped_linear":  # the caller may overwrite its offsets before the backward pass
        offsets = frameworks.as_torch(buffers.copy(eager.offsets_buffer(offsets)))
    operands = x, w, bias, offsets
    call = _Arguments(operation, operands, options, torch.is_grad_enabled())
    inputs = [each if isinstance(each, Tensor) else None for each in operands]
    parts = [part for each in operands if not isinstance(each, Tensor) for part in tensors_of(each)]
    if not torch_internals.are_transforms_active():
        return _Gemm.apply(*inputs, call, *parts)
    torch_internals.refuse_functionalize(operation)
    return _TransformedGemm.apply(*inputs, call, *parts)


def _cast(y: Any, dtype: Any) -> Any:
    return without_transforms(cast, y, dtype) if torch_internals.torch_mode("cast", y) else cast(y, dtype)


@dataclass(slots=True)
class _Arguments:
    """The arguments of a matmul.

    The inputs of a `Function` are the four operands (None for any that is not a tensor), this record, and the tensors
    inside the narrow operands. A transform substitutes other tensors, from which `_operands` rebuilds the operands.
    """

    operation: str
    operands: tuple[Any, ...]
    options: tuple[Any, ...]
    is_grad_enabled: bool  # under `no_grad`, a `Function` is still told that parameters need gradients

    def run(self, operands: Sequence[Any]) -> Any:
        return gemm(self.operation, *operands, *self.options)


def _operands(inputs: Sequence[Any]) -> list[Any]:
    parts = iter(inputs[5:])
    return [
        with_tensors(original, parts) if tensor is None else tensor
        for tensor, original in zip(inputs[:4], inputs[4].operands, strict=True)
    ]


def _forward(call: _Arguments, operands: Sequence[Any]) -> Any:
    result = call.run(operands)
    # Torch forbids in-place changes to a view that was made inside a `Function`.
    return result.detach() if isinstance(result, Tensor) else result


def _setup_function(ctx: Any, inputs: Sequence[Any], operands: Sequence[Any], output: Any) -> None:
    """Saves the weight as it is stored. Forward-mode AD needs both operands."""
    call, needs = inputs[4], ctx.needs_input_grad
    ctx.weight = operands[_setup_backward(ctx, call.operation, inputs, needs[:2] + needs[5:], call.is_grad_enabled)]
    ctx.versions = torch_internals.versions(tensors_of(ctx.weight))
    ctx.offsets, ctx.accumulate = operands[_OFFSETS], call.options[1]
    ctx.set_materialize_grads(False)
    if isinstance(output, Tensor) and torch_internals.has_dual_level():
        ctx.narrow_operands = [operands[i] if inputs[i] is None else None for i in (_X, _W)]
        ctx.save_for_forward(inputs[_X], inputs[_W], output)


class _Derivatives(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        if ctx.needs_input_grad[ctx.input] and torch_internals.versions(tensors_of(ctx.weight)) != ctx.versions:
            raise InvalidValueError(
                f"{ctx.operation}: the weight was changed in place after the forward pass",
                "change it after the backward pass, or pass a copy",
            )
        return _backward(ctx, ctx.weight, ctx.offsets, gradient, (_X, _W, _BIAS))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        """A matmul is linear in each operand. Like a gradient, a tangent passes straight through `activations=`."""
        offsets, (*tensors, output) = ctx.offsets, ctx.saved_tensors
        x, w = (narrow if each is None else each for each, narrow in zip(tensors, ctx.narrow_operands, strict=True))
        if any(each is not None for each in tangents[5:]):
            raise InvalidValueError(f"{ctx.operation}: the scales of an operand have a tangent", "detach them")
        terms = [
            gemm(ctx.operation, a, b, None, offsets, None, ctx.accumulate, "float32")
            for a, b in ((tangents[_X], w), (x, tangents[_W]))
            if a is not None and b is not None
        ]
        if (bias := tangents[_BIAS]) is not None and offsets is not None:
            rows = torch.nn.functional.pad(bias.expand(offsets.shape[0] - 1, -1), (0, 0, 0, 1))
            terms.append(rows[_group_of_each_row(offsets, output)])
        elif bias is not None:
            terms.append(bias)
        return sum(terms, output.new_zeros(output.shape, dtype=torch.float32)).to(output.dtype)


class _Gemm(_Derivatives):
    """Omits `setup_context`, which `torch.func` needs but which makes every call inspect a signature."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        call = inputs[4]  # without a transform, the inputs are the caller's own tensors
        output = _forward(call, call.operands)
        _setup_function(ctx, inputs, call.operands, output)
        return output


class _TransformedGemm(_Derivatives):
    @staticmethod
    def forward(*inputs: Any) -> Any:
        return _forward(inputs[4], _operands(inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        _setup_function(ctx, inputs, _operands(inputs), output)

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], *inputs: Any) -> tuple[Tensor, int]:
        """Runs a batch of activations as one matmul, and any other batch as one matmul per sample."""
        call, batched = inputs[4], [place for place, axis in enumerate(axes) if axis is not None]
        moved = [each if axis is None else each.movedim(axis, 0) for each, axis in zip(inputs, axes, strict=True)]
        # With `activations=`, a scale may span several rows, and it must not span samples.
        if batched == [_X] and call.options[0] is None:
            x, w, bias, offsets = _operands(moved)
            if call.operation == "grouped_linear" and x.ndim == 3 and info.batch_size:
                rows = call.run((x.transpose(0, 1).flatten(0, 1), w, bias, offsets * info.batch_size))
                return rows.unflatten(0, (x.shape[1], info.batch_size)), 1
            if call.operation != "grouped_linear" and x.ndim > 1 and len(getattr(w, "shape", ())) == 2:
                return call.run((x, w, bias, None)), 0

        if not info.batch_size:  # a sample of zeros gives the result's shape
            moved = [each.new_zeros(1, *each.shape[1:]) if i in batched else each for i, each in enumerate(moved)]
        results = [
            call.run(_operands([each[sample] if place in batched else each for place, each in enumerate(moved)]))
            for sample in range(info.batch_size or 1)
        ]
        if not isinstance(results[0], Tensor):
            raise InvalidTypeError(
                f"{call.operation}: torch.vmap cannot batch a {type(results[0]).__name__}",
                "pass the activations as a torch tensor",
            )
        return torch.stack(results)[: info.batch_size], 0
