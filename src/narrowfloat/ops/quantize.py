"""`quantize` and `quantize_both`: convert values to narrow elements and block scales."""

from collections.abc import Iterable
from typing import Any

from narrowfloat.arrays.quantized import Quantized
from narrowfloat.formats.schemes import Scheme
from narrowfloat.formats.transforms import Hadamard
from narrowfloat.ops.eager import quantize as eager
from narrowfloat.ops.jax_arrays import is_traced_by_jax
from narrowfloat.ops.torch_tensors import without_transforms
from narrowfloat.torch_internals import may_intercept, torch_mode


def quantize(
    x: Any,
    scheme: str | Scheme,
    *,
    axis: int = -1,
    scale_rule: str | None = None,
    scales: Any = None,
    tensor_scale: Any = None,
    rounding: str = "nearest_even",
    seed: Any = None,
    layout: str = "plain",
    transform: Hadamard | str | None = None,
) -> Quantized:
    """Splits `x` into blocks along `axis`, gives each block a scale, and rounds `x / scale` to the element dtype.

    Args:
        x: An array of float64, float32, float16 or bfloat16, of any framework. The arithmetic is float32.
        scheme: A `Scheme`, or a name such as "nvfp4".
        axis: The axis that blocks run along, which is the one that a matmul will sum over.
        scale_rule: How a block's scale is chosen: one of `scheme.rules`, by default the first.
        scales: Scales to use in place of a rule. They have the scheme's scale dtype and the shape of `q.scales`.
        tensor_scale: For NVFP4, a float32 to use in place of the computed tensor scale, or one per leading index.
        rounding: How elements are rounded, as in `cast`. It has no effect on the scales.
        seed: The seed of stochastic rounding, as in `cast`.
        layout: "plain", or a layout that matrix hardware reads: "cublas", "aiter" or "aiter_scales".
        transform: "hadamard" or a `Hadamard`. It is applied along `axis` first, and recorded in the result.

    Returns:
        A `Quantized` with the shape, framework and device of `x`.
    """
    if (mode := torch_mode("quantize", x)) == "transformed":
        options = {"scale_rule": scale_rule, "scales": scales, "tensor_scale": tensor_scale, "rounding": rounding}
        return without_transforms(
            quantize, x, scheme, axis=axis, seed=seed, layout=layout, transform=transform, **options
        )
    if mode == "traced":
        from narrowfloat.ops.torch import tracing

        return tracing.quantize(x, scheme, axis, scale_rule, scales, tensor_scale, rounding, seed, layout, transform)
    if is_traced_by_jax(x, scales, tensor_scale, seed):
        from narrowfloat.ops.jax import conversions

        return conversions.quantize(
            x, scheme, axis, scale_rule, scales, tensor_scale, rounding, seed, layout, transform
        )
    return eager.quantize(x, scheme, axis, scale_rule, scales, tensor_scale, rounding, seed, layout, transform)


def quantize_both(
    x: Any,
    scheme: str | Scheme,
    *,
    store_transposed: bool = True,
    scale_rule: str | None = None,
    tensor_scale: Any = None,
    rounding: str = "nearest_even",
    seed: Any = None,
    layout: str = "plain",
    transform: Hadamard | str | None = None,
) -> tuple[Quantized, Quantized]:
    """Quantizes `x` along axis -1 and along axis -2, as training needs, with the bits of two `quantize` calls.

    It reads `x` once, or twice if a scale spans a row or the whole tensor.

    Args:
        x: An array of float64, float32, float16 or bfloat16 with at least two axes, of any framework.
        scheme: A `Scheme`, or a name such as "mxfp8".
        store_transposed: Whether the second result is stored so that its `.T` is contiguous.
        scale_rule: How a block's scale is chosen, as in `quantize`.
        tensor_scale: One tensor scale for both results, or a tuple with one (or None) for each.
        rounding: How elements are rounded, as in `cast`.
        seed: The seed of stochastic rounding, as in `cast`.
        layout: The layout of both results, as in `quantize`.
        transform: "hadamard" or a `Hadamard`, which applies to the second result only.

    Returns:
        The result along axis -1 and the result along axis -2. Both have the shape of `x`.
    """
    if (mode := torch_mode("quantize_both", x)) == "transformed":
        options = {"store_transposed": store_transposed, "scale_rule": scale_rule, "tensor_scale": tensor_scale}
        return without_transforms(
            quantize_both, x, scheme, rounding=rounding, seed=seed, layout=layout, transform=transform, **options
        )
    arguments = x, scheme, store_transposed, scale_rule, tensor_scale, rounding, seed, layout, transform
    if mode == "traced":
        from narrowfloat.ops.torch import tracing

        return tracing.quantize_both(*arguments)
    return eager.quantize_both(*arguments)


def tensor_scale(arrays: Iterable[Any], scheme: str | Scheme, *, scale_rule: str | None = None) -> Any:
    """Returns the tensor scale that `arrays` would get as one tensor, such as projections that a server fuses.

    Args:
        arrays: One array of ordinary floats, or an iterable of them.
        scheme: A scheme that has a tensor scale, such as "nvfp4".
        scale_rule: The rule that the arrays will be quantized with, as in `quantize`.

    Returns:
        A float32 of shape (), in the framework and on the device of the first array.
    """
    arrays = [arrays] if hasattr(arrays, "shape") or not isinstance(arrays, Iterable) else arrays
    if may_intercept() and (arrays := list(arrays)) and (mode := torch_mode("tensor_scale", arrays[0])):
        if mode == "transformed":
            return without_transforms(tensor_scale, arrays, scheme, scale_rule=scale_rule)
        from narrowfloat.ops.torch import tracing

        return tracing.tensor_scale(arrays, scheme, scale_rule)
    return eager.tensor_scale(arrays, scheme, scale_rule)
