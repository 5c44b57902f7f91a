"""The eager matmuls. `check` turns the arguments into a `Call`, and `run` passes that to a back end."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from narrowfloat import backends
from narrowfloat.arrays import dispatch, frameworks
from narrowfloat.arrays.array import swap_last
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.backends import buffers
from narrowfloat.backends.interface import Buffer, Gemm
from narrowfloat.errors import InvalidTypeError, InvalidValueError, check_choice
from narrowfloat.formats.dtypes import DType, float32
from narrowfloat.formats.schemes import Scheme, parse_scheme
from narrowfloat.formats.spellings import DTypeLike, parse_dtype
from narrowfloat.ops import geometry
from narrowfloat.ops.eager import caches
from narrowfloat.ops.eager.cast import cast
from narrowfloat.ops.eager.operands import Input, check_input, check_pair, is_cached, to_operand
from narrowfloat.ops.eager.quantize import quantize


class Call(NamedTuple):
    """A checked matmul, with the weight on the right."""

    x: Input
    w: Input
    w_axis: int  # the axis of w that is summed: -1 or -2
    bias: Buffer | None
    offsets: Buffer | None
    activations: str | Scheme | None
    float32_sums: bool
    shape: tuple[int, ...]  # of the kernel's result
    out: DType  # of the kernel's result
    like: Input  # the operand whose framework and device the result gets
    narrow_dtype: DTypeLike  # what the result is then cast to, if anything
    is_swapped: bool  # the operands changed places, so the result is then transposed
    is_vector: bool  # b became a column, so the result then loses its last axis
    cache_under: tuple[Any, Any, Any] | None  # the caller's x, bias and offsets, if the launch may be cached


def gemm(
    operation: str, x: Any, w: Any, bias: Any, offsets: Any, activations: Any, accumulate: Any, out_dtype: Any
) -> Any:
    """Runs "linear", "matmul" or "grouped_linear", by a cached launch if there is one."""
    may_cache = operation == "linear" and activations is accumulate is out_dtype is None
    if may_cache and (result := caches.run_linear(x, w, bias)) is not None:
        return result
    return run(check(operation, x, w, bias, offsets, activations, accumulate, out_dtype))


def check(
    operation: str,
    first: Any,
    second: Any,
    bias: Any = None,
    offsets: Any = None,
    activations: str | Scheme | None = None,
    accumulate: str | None = None,
    out_dtype: DTypeLike = None,
) -> Call:
    """Checks the arguments of a matmul, and quantizes the activations if they ask for it."""
    is_matmul = operation == "matmul"
    names, w_axis = (("a", "b"), -2) if is_matmul else (("x", "w"), -1)
    x, w = check_input(operation, names[0], first), check_input(operation, names[1], second)
    _check_ranks(operation, x, w)
    may_cache = not is_matmul and activations is accumulate is out_dtype is None
    cache_under = (first, bias, offsets) if may_cache else None
    if operation == "grouped_linear":
        offsets = _check_offsets(offsets, x, w)
    if is_vector := is_matmul and len(w.shape) == 1:
        w = w.with_value(w.value[:, None])
    left, right = x, w

    like = w if x.is_narrow and not w.is_narrow else x
    if is_swapped := is_matmul and like is not x and len(x.shape) > 1:
        if activations is None or x.shape[-1] != w.shape[-2]:  # quantizing b may yet give it the transform of a
            check_pair(operation, names, x, w, w_axis)
        names, x, w, w_axis = ("b.T", "a"), w.transposed(), x, -1

    out, narrow_dtype = float32 if like.is_narrow else like.dtype, None
    if out_dtype is not None:
        out = parse_dtype(operation, out_dtype)[0]
        if out.bits > 32:
            raise InvalidValueError(f"{operation}: out_dtype is {out}, but sums are float32", "convert the result")
        if out.is_narrow:
            out, narrow_dtype = float32, out_dtype
    if float32_sums := accumulate is not None:
        check_choice(operation, "accumulate", accumulate, ("float32",))
    if activations is not None:
        x = _quantize_activations(operation, activations, x, w, w_axis)
    check_pair(operation, names, x, w, w_axis)
    if bias is not None:
        bias = _check_bias(operation, bias, w)

    try:
        shape = geometry.gemm_shape(operation, left.shape, right.shape, np.broadcast_shapes)
    except ValueError:
        raise InvalidValueError(
            f"{operation}: the leading axes of {left} and of {right} do not broadcast", "reshape one"
        ) from None
    kernel = x, w, w_axis, bias, offsets, activations, float32_sums, swap_last(shape) if is_swapped else shape, out
    return Call(*kernel, like, narrow_dtype, is_swapped, is_vector, cache_under)


def run(call: Call) -> Any:
    """Runs a checked matmul, and returns the result in the caller's framework."""
    if _is_empty(call):
        values = _bias_only(call)
    elif _is_one_gemm(call):
        values = _launch(call)
    else:
        values = buffers.full(call.x.buffer, call.shape, 0, call.out)
        for index, part in _split_batch(call):
            values[index] = _launch(part)
    result = frameworks.from_buffer(frameworks.move_like(values, call.like.buffer), call.like.framework)
    if call.narrow_dtype is not None:
        result = cast(result, call.narrow_dtype)
    if call.is_swapped:
        result = transpose(result)
    return result[..., 0] if call.is_vector else result


def expanded_linear(x: Quantized, w: Quantized, bias: Any, out_dtype: DTypeLike) -> Any:
    """Runs `linear` on two matrices, and lets a GPU expand both of them whole if that is faster."""
    call = check("linear", x, w, bias, out_dtype=out_dtype)
    if not _is_empty(call):
        adapter, description = to_gemm(call)
        matmul = getattr(adapter.backend, "expanded_matmul", None)
        if matmul and (values := matmul(description)) is not None:
            return adapter.receive(values)
    return run(call)


def kernel_name(call: Call) -> str:
    """Asks the back end which kernels `run` would launch."""
    if _is_empty(call):
        return "nothing"
    parts = [call] if _is_one_gemm(call) else [part for _, part in _split_batch(call)]
    return "; ".join(dict.fromkeys(adapter.backend.kernel_name(each) for adapter, each in map(to_gemm, parts)))


def transpose(x: Any) -> Any:
    """Swaps the last two axes of a framework's array, an `Array` or a `Quantized`."""
    return x.swapaxes(-1, -2) if hasattr(x, "swapaxes") else x.T


def offsets_buffer(offsets: Any) -> Buffer:
    if isinstance(offsets, list | tuple):
        try:
            offsets = np.asarray(offsets)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InvalidTypeError(f"grouped_linear: offsets are not integers ({error})", "pass one array") from error
    return frameworks.to_buffer("grouped_linear", offsets)[0]


def _launch(call: Call) -> Buffer:
    adapter, gemm = to_gemm(call)
    if call.cache_under and is_cached(call.w) and (call.offsets is None or frameworks.on_gpu(call.x.buffer)):
        caches.add_linear(*call.cache_under, call.w.value, lambda: adapter.backend.bind_matmul(gemm, call.shape))
    values = adapter.receive(adapter.backend.matmul(gemm))
    return values if len(call.shape) == 2 else values.reshape(call.shape)


def to_gemm(call: Call) -> tuple[dispatch.BackendAdapter, Gemm]:
    """Chooses the back end, and describes the call in its terms."""
    x, w, w_axis, bias, offsets, activations, float32_sums, shape, out = call[:9]
    adapter = dispatch.adapter_for(x.buffer)
    if not (w.is_narrow or adapter.uses_torch):  # NumPy's BLAS is fast for ordinary floats
        adapter = adapter._replace(backend=backends.load("reference"))
    if not x.is_narrow and len(x.shape) > 2:
        x = x.with_value(x.value.reshape(-1, x.shape[-1]))
    if offsets is None and len(w.shape) > 2:  # a batch runs as groups of equal size
        offsets = buffers.arange(x.buffer, math.prod(shape[:-2]) + 1) * shape[-2]
    return adapter, Gemm(
        to_operand(x, adapter),
        to_operand(w, adapter, w_axis),
        out,
        None if bias is None else adapter.send(bias).reshape(-1, shape[-1]),
        None if offsets is None else adapter.send(offsets),
        activations == "int8",
        activations not in (None, "int8"),
        float32_sums,
    )


def _is_empty(call: Call) -> bool:
    return 0 in call.x.shape or 0 in call.w.shape


def _is_one_gemm(call: Call) -> bool:
    """Returns whether any batch can run as the rows of one GEMM, or as the groups of one grouped GEMM."""
    x, w = call.x, call.w
    if len(w.shape) == 2 or call.offsets is not None:
        return len(x.shape) <= 2 or not x.is_narrow
    return x.shape[:-2] == w.shape[:-2] and not x.is_narrow


def _split_batch(call: Call) -> Iterator[tuple[tuple[int, ...], Call]]:
    """Yields the index of each matrix of a batch, and the call that computes it."""
    n_axes = max(len(call.x.shape), len(call.w.shape)) - 2

    def matrix(operand: Input, index: tuple[int, ...]) -> Input:
        batch = operand.shape[:-2]
        own = tuple(i % length for i, length in zip(index[n_axes - len(batch) :], batch, strict=True))
        return operand.with_value(operand.value[own])

    whole = call._replace(shape=call.shape[n_axes:], cache_under=None)
    for index in itertools.product(*map(range, call.shape[:n_axes])):
        yield index, whole._replace(x=matrix(call.x, index), w=matrix(call.w, index))


def _bias_only(call: Call) -> Buffer:
    """Returns the result for an empty operand. If K is 0, that is the bias."""
    result, offsets = buffers.full(call.x.buffer, call.shape, 0, call.out), call.offsets
    if call.bias is not None and 0 not in call.shape:
        bias = frameworks.move_like(buffers.copy(call.bias), call.x.buffer).reshape(-1, call.shape[-1])
        for g, (start, stop) in enumerate([(0, None)] if offsets is None else itertools.pairwise(offsets.tolist())):
            result[start:stop] = bias[g % len(bias)]
    return result


def _check_ranks(operation: str, x: Input, w: Input) -> None:
    x_ndim, w_ndim = len(x.shape), len(w.shape)
    if operation == "linear":
        if w_ndim != 2 or not x_ndim:
            raise InvalidValueError(f"linear: x is {x} and w is {w}", "w must be a matrix and x at least a vector")
    elif operation == "grouped_linear":
        if (x_ndim, w_ndim) != (2, 3):
            raise InvalidValueError(f"grouped_linear: x is {x} and w is {w}", "pass [M, K] and [experts, N, K]")
    elif not (x_ndim and w_ndim):
        raise InvalidValueError(f"matmul: a is {x} and b is {w}", "each must be at least a vector")
    elif w_ndim == 1 and w.is_narrow:
        raise InvalidValueError(f"matmul: b is {w}", "quantize it as a row, x[None], and use linear")


def _quantize_activations(operation: str, activations: str | Scheme, x: Input, w: Input, w_axis: int) -> Input:
    if x.is_narrow:
        raise InvalidValueError(
            f"{operation}: the activations are already {x}", f"leave activations={activations!r} out"
        )
    if activations == "int8":  # the kernel quantizes them
        if frameworks.on_gpu(x.buffer):
            raise InvalidValueError(f"{operation}: activations='int8' is for a CPU", "on a GPU pass 'fp8_row'")
        return x
    values = x.value
    if values.ndim > 2 and len(w.shape) == 2:  # once quantized, they could not be reshaped to rows
        values = values.reshape(math.prod(values.shape[:-1]), values.shape[-1])
    transform = w.value.transform if isinstance(w.value, Quantized) and w.value.axis == w_axis else None
    return check_input(operation, "x", quantize(values, parse_scheme(operation, activations), transform=transform))


def _check_bias(operation: str, value: Any, w: Input) -> Buffer:
    bias = check_input(operation, "bias", value)
    if bias.is_narrow:
        raise InvalidTypeError(f"{operation}: bias is {bias}", "dequantize it first")
    is_on_other_device = frameworks.device_of(bias.buffer) != frameworks.device_of(w.buffer)
    if is_on_other_device or bias.shape not in (w.shape[:-1], w.shape[-2:-1]):
        raise InvalidValueError(f"{operation}: bias is {bias} and w is {w}", f"pass shape {w.shape[:-1]} on w's device")
    return bias.buffer


def _check_offsets(offsets: Any, x: Input, w: Input) -> Buffer:
    buffer = offsets_buffer(offsets)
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
