"""`linear`, `matmul` and `grouped_linear`: products that read narrow operands as they are stored."""

import itertools
import math
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from narrowfloat import backends
from narrowfloat.arrays import dispatch, frameworks
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.backends import buffers
from narrowfloat.backends.interface import Buffer, Gemm
from narrowfloat.errors import InvalidTypeError, InvalidValueError, check_choice
from narrowfloat.formats.dtypes import DType, float32
from narrowfloat.formats.schemes import Scheme, parse_scheme
from narrowfloat.formats.spellings import DTypeLike, parse_dtype
from narrowfloat.ops import shortcuts
from narrowfloat.ops.cast import cast
from narrowfloat.ops.dequantize import dequantize
from narrowfloat.ops.gradients import needs_gradient
from narrowfloat.ops.operands import Side, check_pair, is_kept, take_side, to_operand
from narrowfloat.ops.quantize import quantize
from narrowfloat.torch_internals import run_eagerly, torch_mode

_ASKED: ContextVar[list[str] | None] = ContextVar("asked", default=None)  # collects names instead of running


class _Options(NamedTuple):
    operation: str
    activations: str | Scheme | None
    accumulate: str | None
    out_dtype: DTypeLike
    remember: Callable[[Callable[[], shortcuts.Shortcut | None]], None] | None = None


def linear(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    activations: str | Scheme | None = None,
    accumulate: str | None = None,
    out_dtype: DTypeLike = None,
) -> Any:
    """`x @ w.T + bias` for `x` [..., K] and `w` [N, K], summed in float32. `w` is never expanded whole.

    Either operand is a `Quantized`, an `Array`, or float32, float16 or bfloat16 values. The ordinary one decides the
    result's framework and dtype, which is float32 if both are narrow.

    Args:
        activations: allows `x` to be rounded first, for speed: "int8" on a CPU, or a scheme such as "fp8_row".
        accumulate: "float32" keeps off FP8 tensor cores, which sum more narrowly.
        out_dtype: the result's dtype. A narrow one gives an `Array`.
    """
    if (mode := torch_mode("linear", x, w)) == "traced":
        from narrowfloat.ops import traced

        return traced.product("linear", x, w, bias, None, activations, accumulate, out_dtype)
    if mode or needs_gradient(x, w, bias):
        return _differentiable(mode, "linear", x, w, bias, None, activations, accumulate, out_dtype)
    is_usual = activations is None and accumulate is None and out_dtype is None and _ASKED.get() is None
    if is_usual and (shortcut := shortcuts.for_linear(x, w, bias)):
        return shortcut(x, bias)
    left, right = take_side("linear", "x", x), take_side("linear", "w", w)
    if right.value.ndim != 2 or not left.value.ndim:
        raise InvalidValueError(f"linear: x is {left} and w is {right}", "w must be a matrix and x at least a vector")
    remember = partial(shortcuts.remember_linear, x, w, bias) if is_usual else None
    return _multiply(
        _Options("linear", activations, accumulate, out_dtype, remember), ("x", "w"), left, right, -1, bias
    )


def matmul(
    a: Any,
    b: Any,
    *,
    activations: str | Scheme | None = None,
    accumulate: str | None = None,
    out_dtype: DTypeLike = None,
) -> Any:
    """`a @ b` for `a` [..., M, K] and `b` [..., K, N], with leading axes broadcast. Otherwise as `linear`.

    `matmul(grad, w)` is the backward direction of `linear(x, w)`, from the same bytes.
    """
    if (mode := torch_mode("matmul", a, b)) == "traced":
        from narrowfloat.ops import traced

        return traced.product("matmul", a, b, None, None, activations, accumulate, out_dtype)
    if mode or needs_gradient(a, b):
        return _differentiable(mode, "matmul", a, b, None, None, activations, accumulate, out_dtype)
    keywords: dict[str, Any] = {"activations": activations, "accumulate": accumulate, "out_dtype": out_dtype}
    left, right = take_side("matmul", "a", a), take_side("matmul", "b", b)
    options = _Options("matmul", activations, accumulate, out_dtype)
    if not (left.value.ndim and right.value.ndim):
        raise InvalidValueError(f"matmul: a is {left} and b is {right}", "each must be at least a vector")
    if right.value.ndim == 1:
        if right.dtype.is_narrow:
            raise InvalidValueError(f"matmul: b is {right}", "quantize it as a row, x[None], and use linear")
        return matmul(a, frameworks.from_buffer(right.value[:, None], right.framework), **keywords)[..., 0]
    if left.dtype.is_narrow and left.value.ndim > 1 and not right.dtype.is_narrow:  # the weight is on the left
        if activations is None or left.shape[-1] != right.shape[-2]:  # quantizing b may yet give it a's transform
            check_pair("matmul", ("a", "b"), left, right, -2)
        return _turned(_multiply(options, ("b.T", "a"), right.turned(), left, -1))
    return _multiply(options, ("a", "b"), left, right, -2)


def grouped_linear(
    x: Any,
    w: Any,
    offsets: Any,
    bias: Any = None,
    *,
    activations: str | Scheme | None = None,
    accumulate: str | None = None,
    out_dtype: DTypeLike = None,
) -> Any:
    """`linear` for experts: rows `offsets[e]:offsets[e + 1]` of `x` [M, K] use `w[e]` of `w` [experts, N, K].

    Args:
        offsets: experts + 1 ascending integers. On a GPU they are read there, and kept within [0, M].
            Groups may be empty, and rows in no group give zeros.
        bias: [experts, N] or [N].
    """
    if (mode := torch_mode("grouped_linear", x, w)) == "traced":
        from narrowfloat.ops import traced

        return traced.product("grouped_linear", x, w, bias, offsets, activations, accumulate, out_dtype)
    if mode or needs_gradient(x, w, bias):
        return _differentiable(mode, "grouped_linear", x, w, bias, offsets, activations, accumulate, out_dtype)
    left, right = take_side("grouped_linear", "x", x), take_side("grouped_linear", "w", w)
    if (left.value.ndim, right.value.ndim) != (2, 3):
        raise InvalidValueError(f"grouped_linear: x is {left} and w is {right}", "pass [M, K] and [experts, N, K]")
    options = _Options("grouped_linear", activations, accumulate, out_dtype)
    return _multiply(options, ("x", "w"), left, right, -1, bias, _check_offsets(offsets, left, right))


def which_kernel(product: Callable[..., Any], *arguments: Any, **keywords: Any) -> str:
    """What `product(*arguments, **keywords)` would run, such as `which_kernel(linear, x, w)`. It multiplies nothing."""
    if not callable(product):
        raise InvalidTypeError(
            f"which_kernel: the first argument is a {type(product).__name__}", "pass linear, matmul or grouped_linear"
        )
    names: list[str] = []
    token = _ASKED.set(names)
    try:
        product(*arguments, **keywords)
    finally:
        _ASKED.reset(token)
    return "; ".join(dict.fromkeys(names)) or "nothing"


def _differentiable(mode: str | None, *arguments: Any) -> Any:
    from narrowfloat.ops import autograd

    return run_eagerly(autograd.product, *arguments) if mode else autograd.product(*arguments)


def run_product(operation: str, x: Any, w: Any, bias: Any, offsets: Any, **options: Any) -> Any:
    """The product of that name."""
    if operation == "linear":
        return linear(x, w, bias, **options)
    return matmul(x, w, **options) if operation == "matmul" else grouped_linear(x, w, offsets, bias, **options)


def backward(operation: str, is_right: bool, ndim: int, other: Any, offsets: Any, gradient: Any) -> Any:
    """The gradient of the operand that has `ndim` axes, before it is summed over those that were broadcast."""
    if operation == "linear":
        return matmul(gradient, other)
    if operation == "grouped_linear":
        return grouped_linear(gradient, _turned(other), offsets)
    return _gradient_of_b(other, ndim, gradient) if is_right else _gradient_of_a(ndim, other, gradient)


def _turned(x: Any) -> Any:
    return x.swapaxes(-1, -2) if hasattr(x, "swapaxes") else x.T


def _gradient_of_a(a_ndim: int, b: Any, gradient: Any) -> Any:
    """With the batch's leading axes. A vector counts as a matrix of one row (a) or one column (b)."""
    if b.ndim == 1:
        b, gradient = b[:, None], gradient[..., None]
    return matmul(gradient[..., None, :] if a_ndim == 1 else gradient, _turned(b))


def _gradient_of_b(a: Any, b_ndim: int, gradient: Any) -> Any:
    if b_ndim == 1:
        gradient = gradient[..., None]
    if a.ndim == 1:
        if take_side("matmul", "a", a).dtype.is_narrow:  # it has no view as a matrix
            a, gradient = dequantize(a), gradient.float()
        a, gradient = frameworks.move_like(frameworks.to_buffer("matmul", a)[0], gradient)[None], gradient[..., None, :]
    result = matmul(_turned(a), gradient)
    return result[..., 0] if b_ndim == 1 else result


def _multiply(
    options: _Options, names: tuple[str, str], x: Side, w: Side, w_axis: int, bias: Any = None, offsets: Buffer = None
) -> Any:
    operation, activations, accumulate, out_dtype, _ = options
    ordinary = w if x.dtype.is_narrow and not w.dtype.is_narrow else x
    out = float32 if ordinary.dtype.is_narrow else ordinary.dtype
    if out_dtype is not None:
        out = parse_dtype(operation, out_dtype)[0]
        if out.bits > 32:
            raise InvalidValueError(f"{operation}: out_dtype is {out}, but sums are float32", "convert the result")
    if accumulate is not None:
        check_choice(operation, "accumulate", accumulate, ("float32",))
    leading = None
    if activations is not None:
        if not x.dtype.is_narrow and x.value.ndim > 2 and w.value.ndim == 2:  # once narrow, it could not be reshaped
            leading = x.shape[:-1]
            x = x._replace(value=x.value.reshape(math.prod(leading), x.shape[-1]))
        x = _round_activations(operation, activations, x, w, w_axis)
    check_pair(operation, names, x, w, w_axis)
    if bias is not None:
        bias = _check_bias(operation, bias, w)

    values = _run(options, x, w, w_axis, float32 if out.is_narrow else out, bias, offsets)
    if leading is not None:
        values = values.reshape(*leading, values.shape[-1])
    result = frameworks.from_buffer(frameworks.move_like(values, ordinary.buffer), ordinary.framework)
    return cast(result, out_dtype) if out.is_narrow else result


def _run(options: _Options, x: Side, w: Side, w_axis: int, out: DType, bias: Buffer, offsets: Buffer) -> Buffer:
    """One call of a back end, or one for each matrix of a batch that cannot be seen as rows."""
    x_shape, w_shape = x.value.shape, w.value.shape
    leading = w_shape[:-2] if offsets is None else ()
    if leading or (x.dtype.is_narrow and len(x_shape) > 2):
        return _run_batch(options, x, w, w_axis, out, bias)
    shape = (*x_shape[:-1], w_shape[-3 - w_axis])
    if 0 in x_shape or 0 in w_shape:
        return _without_terms(x, shape, out, bias, offsets)

    adapter = dispatch.adapter_for(x.buffer)
    if not (w.dtype.is_narrow or adapter.uses_torch):  # NumPy's BLAS does that well
        adapter = adapter._replace(backend=backends.load("reference"))
    if not x.dtype.is_narrow and len(x_shape) > 2:
        x = x._replace(value=x.value.reshape(-1, x_shape[-1]))
    product = Gemm(
        to_operand(x, adapter),
        to_operand(w, adapter, w_axis),
        out,
        None if bias is None else adapter.send(bias).reshape(-1, shape[-1]),
        None if offsets is None else adapter.send(offsets),
        options.activations == "int8",
        options.activations not in (None, "int8"),
        options.accumulate is not None,
    )
    if (asked := _ASKED.get()) is not None:
        asked.append(adapter.backend.kernel_name(product))
        return buffers.full(x.buffer, shape, 0, out)
    if options.remember and is_kept(w):
        options.remember(partial(adapter.backend.bind_matmul, product, shape))
    values = adapter.receive(adapter.backend.matmul(product))
    return values if len(shape) == 2 else values.reshape(shape)


def _run_batch(options: _Options, x: Side, w: Side, w_axis: int, out: DType, bias: Buffer) -> Buffer:
    x_batch, w_batch = x.shape[:-2], w.shape[:-2]
    try:
        batch = np.broadcast_shapes(x_batch, w_batch)
    except ValueError:
        raise InvalidValueError(
            f"{options.operation}: the leading axes of {x} and of {w} do not broadcast", "reshape one"
        ) from None
    shape = (*batch, *x.shape[-2:-1], w.shape[-3 - w_axis])
    if x_batch == w_batch and not x.dtype.is_narrow and 0 not in x.shape:  # groups of equal size
        offsets = buffers.arange(x.buffer, math.prod(batch) + 1) * x.shape[-2]
        return _run(options, x, w, w_axis, out, bias, offsets)

    def matrix(side: Side, index: tuple[int, ...]) -> Side:
        own = side.shape[:-2]
        return side._replace(
            value=side.value[tuple(i % n for i, n in zip(index[len(batch) - len(own) :], own, strict=True))]
        )

    result = buffers.full(x.buffer, shape, 0, out)
    for index in itertools.product(*map(range, batch)):
        result[index] = _run(options, matrix(x, index), matrix(w, index), w_axis, out, bias, None)
    return result


def _without_terms(x: Side, shape: tuple[int, ...], out: DType, bias: Buffer, offsets: Buffer) -> Buffer:
    """An empty result, or with K = 0 one that is all bias."""
    result = buffers.full(x.buffer, shape, 0, out)
    if bias is not None and 0 not in shape:
        bias = frameworks.move_like(buffers.copy(bias), x.buffer).reshape(-1, shape[-1])
        for g, (start, stop) in enumerate([(0, None)] if offsets is None else itertools.pairwise(offsets.tolist())):
            result[start:stop] = bias[g % len(bias)]
    return result


def _round_activations(operation: str, activations: str | Scheme, x: Side, w: Side, w_axis: int) -> Side:
    if x.dtype.is_narrow:
        raise InvalidValueError(
            f"{operation}: the activations are already {x}", f"leave activations={activations!r} out"
        )
    if activations == "int8":
        if frameworks.on_gpu(x.buffer):
            raise InvalidValueError(f"{operation}: activations='int8' is for a CPU", "on a GPU pass 'fp8_row'")
        return x
    transform = w.value.transform if isinstance(w.value, Quantized) and w.value.axis == w_axis else None
    scheme = parse_scheme(operation, activations)
    return take_side(operation, "x", quantize(x.value, scheme, transform=transform))


def _check_bias(operation: str, bias: Any, w: Side) -> Buffer:
    side = take_side(operation, "bias", bias)
    if side.dtype.is_narrow:
        raise InvalidTypeError(f"{operation}: bias is {side}", "dequantize it first")
    if side.shape not in (w.shape[:-1], w.shape[-2:-1]) or frameworks.device_of(side.buffer) != frameworks.device_of(
        w.buffer
    ):
        raise InvalidValueError(f"{operation}: bias is {side} and w is {w}", f"pass shape {w.shape[:-1]} on w's device")
    return side.buffer


def take_offsets(offsets: Any) -> Buffer:
    if isinstance(offsets, list | tuple):
        try:
            offsets = np.asarray(offsets)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InvalidTypeError(f"grouped_linear: offsets are not integers ({error})", "pass one array") from error
    return frameworks.to_buffer("grouped_linear", offsets)[0]


def _check_offsets(offsets: Any, x: Side, w: Side) -> Buffer:
    buffer = take_offsets(offsets)
    if frameworks.dtype_name(buffer) not in ("int32", "int64") or buffer.shape != (w.shape[0] + 1,):
        raise InvalidValueError(
            f"grouped_linear: offsets are {buffer.dtype} {tuple(buffer.shape)} and w is {w}",
            f"pass {w.shape[0] + 1} int32 or int64 values: where each group starts, and where the last one ends",
        )
    if frameworks.on_gpu(buffer) and frameworks.on_gpu(x.buffer):
        return buffer
    host = frameworks.as_numpy(buffer).astype(np.int64)
    if (np.diff(host, prepend=0, append=x.shape[0]) < 0).any():
        raise InvalidValueError(f"grouped_linear: offsets are {host} and x is {x}", "they must ascend within its rows")
    return host
