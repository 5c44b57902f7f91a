"""`linear` and `matmul` as JAX traces them, with the derivatives that they have in torch."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from narrowfloat.arrays.array import Array, swap_last
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.errors import InvalidValueError
from narrowfloat.formats.schemes import parse_scheme
from narrowfloat.ops.eager import gemm as eager
from narrowfloat.ops.jax import conversions, lowering
from narrowfloat.ops.jax.operands import stand_in, take
from narrowfloat.ops.jax.primitive import Call, bind, define

_GEMM = define("gemm")


def gemm(
    operation: str,
    x: Any,
    w: Any,
    bias: Any = None,
    activations: Any = None,
    accumulate: Any = None,
    out_dtype: Any = None,
) -> Any:
    x, w, bias = (take(operation, each) for each in (x, w, bias))
    checked = eager.check(operation, stand_in(x), stand_in(w), stand_in(bias), None, activations, accumulate, out_dtype)
    shape = swap_last(checked.shape) if checked.is_swapped else checked.shape
    if activations not in (None, "int8"):
        activations = parse_scheme(operation, activations)
    call = Call(
        operation,
        _run,
        _lowered,
        (("operation", operation), ("activations", activations), ("accumulate", accumulate)),
        # With `activations=`, a scale may span several rows, and it must not span samples.
        takes_batch=not _is_narrow(x) and w.ndim == 2 and activations is None,
        needs_kernels=("activations='int8'", "pass 'fp8_row', or leave it out") if activations == "int8" else None,
    )
    y = bind(
        _GEMM, call, jax.ShapeDtypeStruct(shape[:-1] if checked.is_vector else shape, checked.out.numpy), x, w, bias
    )
    if checked.narrow_dtype is None:
        return y
    is_transposed = checked.is_swapped and not checked.is_vector  # as the eager result is stored
    narrow = conversions.cast(y.mT if is_transposed else y, checked.narrow_dtype, "nearest_even", True, None, True)
    return narrow.T if is_transposed else narrow


def _run(like: Any, x: Any, w: Any, bias: Any, *, operation: str, activations: Any, accumulate: Any) -> Any:
    return eager.run(eager.check(operation, x, w, bias, None, activations, accumulate, like.dtype))


def _lowered(like: Any, x: Any, w: Any, bias: Any, *, operation: str, activations: Any, accumulate: Any) -> list[Any]:
    def quantized(values: Any, weight: Any, summed_axis: int) -> Quantized:
        """Quantizes the activations as `eager.check` does."""
        if values.ndim > 2 and weight.ndim == 2:
            values = values.reshape(np.prod(values.shape[:-1]), values.shape[-1])
        transform = weight.transform if isinstance(weight, Quantized) and weight.axis == summed_axis else None
        return conversions.quantize(values, activations, transform=transform)

    if activations is None:
        return lowering.gemm(like, x, w, bias, operation=operation)
    if not _is_narrow(x):
        x = quantized(x, w[:, None] if w.ndim == 1 else w, -1 if operation == "linear" else -2)
        return [lowering.gemm(like, x, w, bias, operation=operation)[0].reshape(like.shape)]
    rows = quantized(w[None] if w.ndim == 1 else w.mT, x, -1)
    (y,) = lowering.gemm(like, rows, x.T, None, operation="matmul")
    return [y[..., 0, :] if w.ndim == 1 else y.reshape(swap_last(like.shape)).mT]


def _jvp(leaves: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    """A matmul is linear in each operand. A tangent passes straight through `activations=`."""
    (y,), (x, w, _) = _GEMM.bind(*leaves, call=call), call.operands.unflatten(leaves)
    known = [None if isinstance(each, ad.Zero) or each.dtype == jax.dtypes.float0 else each for each in tangents]
    dx, dw, d_bias = call.operands.unflatten(known)
    terms = [] if d_bias is None else [jnp.broadcast_to(d_bias.astype(jnp.float32), y.shape)]
    for tangent, other, pair in ((dx, w, (dx, w)), (dw, x, (x, dw))):
        if not jax.tree.leaves(tangent):
            continue
        if _is_narrow(tangent):
            raise InvalidValueError(
                f"{call.name}: the scales of an operand get no gradient", "pass it through jax.lax.stop_gradient"
            )
        if getattr(other, "transform", None) is not None:
            raise InvalidValueError(
                f"{call.name}: the weight is {other.scheme} with a transform, which does not cancel in a derivative",
                "for gradients, quantize it without one",
            )
        terms.append(gemm(call.name, *pair, None, None, dict(call.options)["accumulate"], y.dtype))
    if not terms:
        return [y], [ad.Zero(jax.typeof(y).to_tangent_aval())]
    total = sum((term.astype(jnp.float32) for term in terms[1:]), terms[0].astype(jnp.float32))
    return [y], [total.astype(y.dtype)]


def _transpose(gradients: Sequence[Any], *leaves: Any, call: Call) -> list[Any]:
    """Returns the gradient of the one operand that is undefined. `_jvp` leaves out the bias."""
    x, w, _ = call.operands.unflatten(leaves)
    is_left = ad.is_undefined_primal(x)
    if not is_left and call.name == "linear":
        raise InvalidValueError(
            "linear: a weight gets no gradient here", "pass it through jax.lax.stop_gradient, or use JAX's own matmul"
        )
    wanted, weight = (x.aval, w) if is_left else (w.aval, x)
    gradient = ad.instantiate_zeros(gradients[0])
    if gradient.dtype != wanted.dtype:  # it has out_dtype, which may be too narrow or clash with the weight
        gradient = gradient.astype(jnp.float32 if _is_narrow(weight) else weight.dtype)
    if call.name == "linear":
        result = gemm("matmul", gradient, weight)
    else:
        result = _matmul_gradient(gradient, weight, is_left, wanted.ndim == 1)
    n_extra = result.ndim - wanted.ndim
    broadcast = [*range(n_extra), *(n_extra + i for i, length in enumerate(wanted.shape) if length == 1)]
    result = result.sum(broadcast).reshape(wanted.shape).astype(wanted.dtype)
    return [result if ad.is_undefined_primal(leaf) else None for leaf in leaves]


def _matmul_gradient(gradient: Any, weight: Any, is_left: bool, is_vector: bool) -> Any:
    """In `a @ b`, a vector counts as a matrix of one row if it is a, and of one column if it is b."""
    if is_left:
        if weight.ndim == 1:
            weight, gradient = weight[:, None], gradient[..., None]
        return gemm("matmul", gradient[..., None, :] if is_vector else gradient, eager.transpose(weight))
    if is_vector:
        gradient = gradient[..., None]
    if weight.ndim == 1:
        if _is_narrow(weight):  # a narrow vector cannot be viewed as a matrix
            weight, gradient = conversions.dequantize(weight, "float32"), gradient.astype(jnp.float32)
        weight, gradient = weight[None], gradient[..., None, :]
    result = gemm("matmul", eager.transpose(weight), gradient)
    return result[..., 0] if is_vector else result


def _is_narrow(operand: Any) -> bool:
    return isinstance(operand, Array | Quantized)


ad.primitive_jvps[_GEMM] = _jvp
ad.primitive_transposes[_GEMM] = _transpose
