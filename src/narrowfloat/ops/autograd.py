"""The products under torch's autograd, forward-mode AD, `torch.func` and `torch.vmap`. Importing this imports torch.

Unlike the registered operators, these take a weight of any framework.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from narrowfloat import torch_internals
from narrowfloat.arrays import frameworks
from narrowfloat.backends import buffers
from narrowfloat.errors import InvalidTypeError, InvalidValueError
from narrowfloat.formats.spellings import DTypeLike, parse_dtype
from narrowfloat.ops import gemm, gradients
from narrowfloat.ops.cast import cast
from narrowfloat.ops.torch_tensors import tensors_of, with_tensors

_X, _W, _BIAS, _OFFSETS = range(4)


def product(
    operation: str, x: Any, w: Any, bias: Any, offsets: Any, activations: Any, accumulate: Any, out_dtype: DTypeLike
) -> Any:
    if out_dtype is not None and parse_dtype(operation, out_dtype)[0].is_narrow:
        return cast(product(operation, x, w, bias, offsets, activations, accumulate, "float32"), out_dtype)
    if operation == "grouped_linear":  # a copy, since the caller may reuse its offsets before the backward pass
        offsets = frameworks.as_torch(buffers.copy(gemm.take_offsets(offsets)))
    operands = x, w, bias, offsets
    options = {"activations": activations, "accumulate": accumulate, "out_dtype": out_dtype}
    call = _Call(operation, operands, options, torch.is_grad_enabled())
    inputs = [each if isinstance(each, Tensor) else None for each in operands]
    parts = [part for each in operands if not isinstance(each, Tensor) for part in tensors_of(each)]
    if not torch._C._are_functorch_transforms_active():
        return _Product.apply(*inputs, call, *parts)
    torch_internals.refuse_functionalize(operation)
    return _TransformedProduct.apply(*inputs, call, *parts)


@dataclass(slots=True)
class _Call:
    """A product's arguments.

    The inputs of a `Function` are the four operands (None for any that is no tensor), this, and the tensors inside the
    narrow operands. A transform passes other tensors in their place, and `_operands` puts those together again.
    """

    operation: str
    operands: tuple[Any, ...]
    options: dict[str, Any]
    is_grad_enabled: bool  # under `no_grad`, a `Function` is still told that its parameters need gradients

    def run(self, operands: Sequence[Any]) -> Any:
        return gemm.run_product(self.operation, *operands, **self.options)


def _operands(inputs: Sequence[Any]) -> list[Any]:
    parts = iter(inputs[5:])
    return [
        with_tensors(original, parts) if tensor is None else tensor
        for tensor, original in zip(inputs[:4], inputs[4].operands, strict=True)
    ]


def _forward(*inputs: Any) -> Any:
    result = inputs[4].run(_operands(inputs))
    # Torch forbids changing in place a view that was made in here.
    return result.detach() if isinstance(result, Tensor) else result


def _save(context: Any, inputs: Sequence[Any], output: Any) -> None:
    """Keeps the weight as it is stored, and of the operand that learns only its shape and dtype."""
    call, operands, needs = inputs[4], _operands(inputs), context.needs_input_grad
    is_right = call.operation == "matmul" and not needs[_X] and (needs[_W] or inputs[_X] is None)
    learner, weight = (_W, _X) if is_right else (_X, _W)
    gradients.refuse_learning_weight(call.operation, call.is_grad_enabled and (needs[weight] or any(needs[5:])))
    context.set_materialize_grads(False)
    context.call, context.learner = replace(call, operands=()), learner
    context.weight, context.offsets = operands[weight], operands[_OFFSETS]
    context.versions = _versions(context.weight)
    context.shape, context.dtype = getattr(inputs[learner], "shape", None), getattr(inputs[learner], "dtype", None)
    context.bias_shape = getattr(inputs[_BIAS], "shape", None)
    if isinstance(output, Tensor) and torch.autograd.forward_ad._current_level >= 0:
        context.narrow_operands = [operands[side] if inputs[side] is None else None for side in (_X, _W)]
        context.save_for_forward(inputs[_X], inputs[_W], output)


def _versions(weight: Any) -> list[int]:
    """Torch counts the writes to a tensor, unless it was made in inference mode."""
    return [tensor._version for tensor in tensors_of(weight) if not tensor.is_inference()]


class _Derivatives(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        operation, weight, learner = context.call.operation, context.weight, context.learner
        results: list[Tensor | None] = [None] * len(context.needs_input_grad)
        if gradient is not None and context.needs_input_grad[learner]:
            if _versions(weight) != context.versions:
                raise InvalidValueError(
                    f"{operation}: the weight was changed in place after the forward pass",
                    "change it after the backward pass, or pass a copy",
                )
            prepared = gradients.prepare(operation, weight, gradient, context.dtype)
            found = gemm.backward(operation, learner == _W, len(context.shape), weight, context.offsets, prepared)
            results[learner] = found.sum_to_size(context.shape)
        if gradient is not None and context.needs_input_grad[_BIAS]:
            results[_BIAS] = gradients.of_bias(gradient, context.offsets, context.bias_shape)
        return tuple(results)

    @staticmethod
    def jvp(context: Any, *tangents: Tensor | None) -> Tensor:
        """A product is linear in each operand. As a gradient does, a tangent passes straight through `activations=`."""
        call, offsets, (*tensors, output) = context.call, context.offsets, context.saved_tensors
        x, w = (narrow if each is None else each for each, narrow in zip(tensors, context.narrow_operands, strict=True))
        if any(each is not None for each in tangents[5:]):
            raise InvalidValueError(f"{call.operation}: the scales of an operand have a tangent", "detach them")
        exact = replace(call, options={**call.options, "activations": None, "out_dtype": "float32"})
        terms = []
        if tangents[_X] is not None:
            terms.append(exact.run((tangents[_X], w, None, offsets)))
        if tangents[_W] is not None:
            terms.append(exact.run((x, tangents[_W], None, offsets)))
        if (bias := tangents[_BIAS]) is not None and offsets is not None:
            rows = torch.nn.functional.pad(bias.expand(offsets.shape[0] - 1, -1), (0, 0, 0, 1))
            terms.append(rows[gradients.group_of_each_row(offsets, output)])
        elif bias is not None:
            terms.append(bias)
        return sum(terms, output.new_zeros(output.shape, dtype=torch.float32)).to(output.dtype)


class _Product(_Derivatives):
    """Without `setup_context`, which `torch.func` needs, but which makes each call inspect a signature."""

    @staticmethod
    def forward(context: Any, *inputs: Any) -> Any:
        _save(context, inputs, output := _forward(*inputs))
        return output


class _TransformedProduct(_Derivatives):
    forward, setup_context = staticmethod(_forward), staticmethod(_save)

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], *inputs: Any) -> tuple[Tensor, int]:
        """One product serves a batch of activations. Anything else takes one for each sample."""
        call, batched = inputs[4], [place for place, axis in enumerate(axes) if axis is not None]
        moved = [each if axis is None else each.movedim(axis, 0) for each, axis in zip(inputs, axes, strict=True)]
        # A scale of the activations may span their rows, and must not span the samples.
        if batched == [_X] and call.options["activations"] is None:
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
                f"{call.operation}: torch.vmap cannot batch a {type(results[0]).__name__}", "pass torch's activations"
            )
        return torch.stack(results)[: info.batch_size], 0
