"""`cast`, `quantize` and `dequantize` as JAX traces them. As in torch, their results have no derivatives."""

import math
from typing import Any

import jax
import numpy as np

from narrowfloat.arrays.array import Array, from_leaf, narrow_dtype
from narrowfloat.arrays.quantized import Quantized, assemble, check_axis
from narrowfloat.errors import InvalidTypeError
from narrowfloat.formats.dtypes import from_numpy
from narrowfloat.formats.schemes import Scheme, parse_scheme
from narrowfloat.formats.spellings import DTypeLike
from narrowfloat.formats.transforms import Hadamard
from narrowfloat.ops.eager import cast as eager_cast
from narrowfloat.ops.eager import dequantize as eager_dequantize
from narrowfloat.ops.eager import quantize as eager_quantize
from narrowfloat.ops.eager.arguments import to_float_buffer
from narrowfloat.ops.jax import lowering, operands
from narrowfloat.ops.jax.operands import is_traced, seed_number, shaped_array, stand_in, take
from narrowfloat.ops.jax.primitive import Call, bind, define

_CAST, _QUANTIZE, _DEQUANTIZE = map(define, ("cast", "quantize", "dequantize"))


def cast(x: Any, spec: DTypeLike, rounding: str, saturate: bool, seed: Any, packed: bool) -> Array:
    dtype, packed = narrow_dtype("cast", spec, packed)
    x, seed = _floats("cast", x), operands.seed_words("cast", rounding, seed)
    options = ("rounding", rounding), ("saturate", bool(saturate))
    call = Call("cast", _run_cast, lowering.cast, options, takes_batch=seed is None and x.ndim > 0)
    result: Array = bind(_CAST, call, shaped_array(dtype, x.shape, packed), x, seed)
    return result


def _run_cast(like: Array, x: Any, seed: Any, *, rounding: str, saturate: bool) -> Array:
    return eager_cast.cast(x, like.dtype, rounding, saturate, seed_number(seed), like.packed)


def quantize(
    x: Any,
    scheme: str | Scheme,
    axis: int = -1,
    rule: str | None = None,
    scales: Any = None,
    t: Any = None,
    rounding: str = "nearest_even",
    seed: Any = None,
    layout: str = "plain",
    transform: Hadamard | str | None = None,
) -> Quantized:
    x, scheme = _floats("quantize", x), parse_scheme("quantize", scheme)
    axis, seed = check_axis("quantize", axis, x.shape), operands.seed_words("quantize", rounding, seed)
    traced = [_traced_scales(scales, scheme), _traced_numbers(t)]
    given = [each if own is None else stand_in(own) for each, own in zip((scales, t), traced, strict=True)]
    request = eager_quantize.check(
        "quantize", stand_in(x), scheme, axis, rule, given[0], given[1], "nearest_even", None, layout, transform
    )
    desc, scales_shape = request.desc, scheme.scales_shape(x.shape, axis)
    if request.scales is not None:
        scales_shape, scales = tuple(request.scales.shape), traced[0]
        if scales is None or scales.shape != scales_shape:
            scales = _given_scales(request.scales, scales, scheme)
    if request.tensor_scale is not None:
        t = request.tensor_scale if traced[1] is None else traced[1].reshape(request.tensor_scale.shape)

    if scheme.scale.is_narrow:
        scales_like: Any = shaped_array(scheme.scale, scales_shape, True, desc.scales_transposed, desc.layout.scales)
    else:
        scales_like = jax.ShapeDtypeStruct(scales_shape, scheme.scale.numpy)
    like = assemble(
        elements=shaped_array(scheme.element, x.shape, True, desc.transposed, desc.layout.elements),
        scales=scales_like,
        scheme=scheme,
        axis=axis,
        tensor_scale=jax.ShapeDtypeStruct(np.shape(t), np.float32) if scheme.tensor_scaled else None,
        layout=desc.layout.name,
        transform=desc.transform,
    )
    blocks_stay_in_sample = scheme.block != (None, None) and x.ndim >= (1 if scheme.block[0] == 1 else 2)
    call = Call(
        "quantize",
        _run_quantize,
        lowering.quantize,
        (("rule", desc.rule.name), ("rounding", rounding)),
        takes_batch=blocks_stay_in_sample and not scheme.tensor_scaled and scales is None and seed is None,
        needs_float64=desc.rule.is_search and scales is None,
    )
    result: Quantized = bind(_QUANTIZE, call, like, x, scales, t, seed)
    return result


def _run_quantize(like: Quantized, x: Any, scales: Any, t: Any, seed: Any, *, rule: str, rounding: str) -> Quantized:
    own_rule = rule if scales is None else None
    return eager_quantize.quantize(
        x, like.scheme, like.axis, own_rule, scales, t, rounding, seed_number(seed), like.layout, like.transform
    )


def _traced_numbers(value: Any) -> Any:
    """Returns a traced argument as an operand, and None for any other."""
    if not is_traced(value):
        return None
    return take("quantize", jax.numpy.asarray(value) if isinstance(value, list | tuple) else value)


def _traced_scales(value: Any, scheme: Scheme) -> Any:
    """As on a GPU, scales whose values cannot be checked must have the scheme's dtype already."""
    scales = _traced_numbers(value)
    if isinstance(scales, jax.Array) and from_numpy(scales.dtype) != scheme.scale:
        raise InvalidTypeError(
            f"quantize: the scales of {scheme} are {scheme.scale}, but these traced ones are {scales.dtype}",
            "convert them with cast" if scheme.scale.is_narrow else "convert them with astype",
        )
    return scales


def _given_scales(checked: Any, traced: Any, scheme: Scheme) -> Any:
    """Returns the caller's scales in the shape that the check gave them. If they are traced, there is only one."""
    buffer = take("quantize", checked) if traced is None else jax.tree.leaves(traced)[0]
    if not scheme.scale.is_narrow:
        return buffer.reshape(checked.shape)
    shape = tuple(checked.shape)
    return from_leaf(buffer.ravel()[: math.prod(shape)].reshape(shape or (1,)), scheme.scale, shape)


def dequantize(x: Any, dtype: DTypeLike) -> Any:
    x = take("dequantize", x)
    out = eager_dequantize.check(stand_in(x), dtype)[1].numpy
    operands.check_precision("dequantize", out)
    call = Call("dequantize", _run_dequantize, lowering.dequantize)
    return bind(_DEQUANTIZE, call, jax.ShapeDtypeStruct(x.shape, out), x)


def _run_dequantize(like: Any, x: Array | Quantized) -> Any:
    return eager_dequantize.dequantize(x, like.dtype)


def _floats(operation: str, x: Any) -> Any:
    x = take(operation, x)
    operands.check_precision(operation, to_float_buffer(operation, stand_in(x))[0].dtype)
    return x
