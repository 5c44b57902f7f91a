"""`linear`, `matmul` and `grouped_linear`: matmuls that read narrow operands as they are stored."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from narrowfloat.errors import InvalidTypeError
from narrowfloat.formats.schemes import Scheme
from narrowfloat.formats.spellings import DTypeLike
from narrowfloat.ops.eager import gemm as eager
from narrowfloat.ops.eager.caches import run_linear
from narrowfloat.ops.jax_arrays import is_traced_by_jax
from narrowfloat.ops.torch_tensors import needs_gradient
from narrowfloat.torch_internals import torch_mode


def linear(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    activations: str | Scheme | None = None,
    accumulate: str | None = None,
    out_dtype: DTypeLike = None,
) -> Any:
    """Computes `x @ w.T + bias`, accumulating in float32. The weight is never dequantized as a whole.

    Each operand is a `Quantized`, an `Array`, or an array of float32, float16 or bfloat16. Under torch's autograd
    and `jax.grad`, `x` and `bias` get gradients. A weight that requires one is refused.

    Args:
        x: The activations, of shape [..., K].
        w: The weight, of shape [N, K].
        bias: Floats of shape [N].
        activations: Allows `x` to be quantized first, for speed: "int8" on a CPU, or a scheme such as "fp8_row".
        accumulate: "float32" rules out FP8 tensor cores, which accumulate with less precision.
        out_dtype: The dtype of the result. A narrow dtype gives an `Array`.

    Returns:
        An array of shape [..., N]. It has the framework and, by default, the dtype of the operand that is not narrow.
        If both are narrow, it is float32 in the framework of `x`.
    """
    mode = torch_mode("linear", x, w)
    if not mode and activations is accumulate is out_dtype is None and (result := run_linear(x, w, bias)) is not None:
        return result
    return _dispatch(mode, "linear", x, w, bias, None, activations, accumulate, out_dtype)


def matmul(
    a: Any,
    b: Any,
    *,
    activations: str | Scheme | None = None,
    accumulate: str | None = None,
    out_dtype: DTypeLike = None,
) -> Any:
    """Computes `a @ b`, accumulating in float32. Leading axes are broadcast.

    The operands may be of any kind that `linear` takes. `matmul(grad, w)` is the input gradient of `linear(x, w)`,
    and reads the same stored bytes.

    Args:
        a: The left operand, of shape [..., M, K] or [K].
        b: The right operand, of shape [..., K, N]. If it is not narrow, it may also be a vector [K].
        activations: Allows the operand that is not narrow to be quantized first, as in `linear`.
        accumulate: "float32" rules out FP8 tensor cores, which accumulate with less precision.
        out_dtype: The dtype of the result. A narrow dtype gives an `Array`.

    Returns:
        An array of shape [..., M, N], with its framework and dtype chosen as in `linear`.
    """
    return _dispatch(torch_mode("matmul", a, b), "matmul", a, b, None, None, activations, accumulate, out_dtype)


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
    """Computes `linear` for a mixture of experts: rows `offsets[e]:offsets[e + 1]` of `x` use the weight `w[e]`.

    Args:
        x: The activations, of shape [M, K], sorted by expert.
        w: The weights, of shape [experts, N, K].
        offsets: experts + 1 ascending integers. Groups may be empty, and rows in no group give zeros. Offsets on a
            GPU are read there, and clamped to [0, M].
        bias: Floats of shape [experts, N] or [N].
        activations: Allows `x` to be quantized first, as in `linear`.
        accumulate: "float32" rules out FP8 tensor cores, which accumulate with less precision.
        out_dtype: The dtype of the result. A narrow dtype gives an `Array`.

    Returns:
        An array of shape [M, N], with its framework and dtype chosen as in `linear`.
    """
    mode = torch_mode("grouped_linear", x, w)
    may_be_cached = not mode and activations is accumulate is out_dtype is None and offsets is not None
    if may_be_cached and (result := run_linear(x, w, bias, offsets)) is not None:
        return result
    return _dispatch(mode, "grouped_linear", x, w, bias, offsets, activations, accumulate, out_dtype)


def which_kernel(product: Callable[..., Any], *arguments: Any, **keywords: Any) -> str:
    """Returns the name of the kernel that a matmul would run, as in `which_kernel(linear, x, w)`, without running it.

    Args:
        product: `linear`, `matmul` or `grouped_linear`, or a `functools.partial` of one.
        *arguments: The positional arguments of the call.
        **keywords: The keyword arguments of the call.

    Returns:
        A name such as "cuBLAS FP8". Several kernels are separated by "; ", and an empty matmul gives "nothing".
    """
    if isinstance(product, partial):
        return which_kernel(product.func, *product.args, *arguments, **(product.keywords | keywords))
    if not any(product is each for each in (linear, matmul, grouped_linear)):
        raise InvalidTypeError(
            f"which_kernel: the first argument is a {type(product).__name__}", "pass linear, matmul or grouped_linear"
        )
    bound = inspect.signature(product).bind(*arguments, **keywords)
    rest = map(bound.arguments.get, ("bias", "offsets", "activations", "accumulate", "out_dtype"))
    return eager.kernel_name(eager.check(product.__name__, *bound.args[:2], *rest))


def _dispatch(mode: str | None, operation: str, x: Any, w: Any, bias: Any, *rest: Any) -> Any:
    if mode or needs_gradient(x, w, bias):
        from narrowfloat.ops.torch import autograd

        return autograd.gemm(operation, x, w, bias, *rest)
    if operation != "grouped_linear" and is_traced_by_jax(x, w, bias):
        from narrowfloat.ops.jax import gemm

        return gemm.gemm(operation, x, w, bias, *rest[1:])
    return eager.run(eager.check(operation, x, w, bias, *rest))
