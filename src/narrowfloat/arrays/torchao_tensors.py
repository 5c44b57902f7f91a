"""Converts to and from torchao's `MXTensor` and `NVFP4Tensor`, as of torchao 0.18.

Both keep blocks along contiguous rows, and only their strides say whether they are a transposed view. FP4 is stored as
pairs in uint8, and FP6 as one uint8 each. Their swizzled scales are our cublas layout, except that all the rows of a
stack are swizzled as one matrix.
"""

from __future__ import annotations

import math
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from narrowfloat.arrays import exports, frameworks
from narrowfloat.arrays.array import Array, arrange
from narrowfloat.backends.tiling import untile
from narrowfloat.errors import InvalidTypeError, InvalidValueError, require
from narrowfloat.formats import dtypes
from narrowfloat.formats.layouts import LAYOUTS
from narrowfloat.formats.schemes import Scheme, nvfp4
from narrowfloat.formats.spellings import DTypeLike, parse_dtype

if TYPE_CHECKING:
    from narrowfloat.arrays.quantized import Quantized

_MX_MODULE, _NVFP4_MODULE = (f"torchao.prototype.mx_formats.{name}_tensor" for name in ("mx", "nvfp4"))
_MX_ELEMENTS = {
    dtypes.float8_e4m3fn: "float8_e4m3fn",
    dtypes.float8_e5m2: "float8_e5m2",
    dtypes.float6_e2m3fn: "fp6_e2m3",
    dtypes.float6_e3m2fn: "fp6_e3m2",
    dtypes.float4_e2m1fn: exports.FP4_PAIRS,
}
_SWIZZLE_ROWS = 128


def to_torchao(q: Quantized, dtype: DTypeLike) -> Any:
    scheme, block = q.scheme, q.scheme.block[1] or 0
    is_mx = scheme.element in _MX_ELEMENTS and scheme == _mx_scheme(scheme.element, block or 1)
    if not is_mx and replace(scheme, tensor_scaled=scheme.scale == nvfp4.scale) != nvfp4:
        raise InvalidValueError(f"to_torchao: torchao has no tensor for {scheme}", "use an MX scheme or nvfp4")
    if q.transform:
        raise InvalidValueError(f"to_torchao: torchao would not undo {q.transform}", "quantize without a transform")
    _check_shape(q, is_mx, block)
    if (values := parse_dtype("to_torchao", dtype)[0]).is_narrow:
        raise InvalidValueError(f"to_torchao: dtype is {values}", "pass the dtype of the values, such as bfloat16")
    require("torchao", "to_torchao")
    torch, module = sys.modules["torch"], require(_MX_MODULE if is_mx else _NVFP4_MODULE, "to_torchao")

    rows = (q.T if q.axis == -2 else q).to_torch()
    swizzled = q.layout == "cublas" and _swizzles_alike(rows.shape)
    rows = rows if swizzled else rows.with_layout("plain")
    elements = arrange(rows.elements, scheme.element.bits != 6, False, None)
    data = exports.unpacked_codes("to_torchao", elements, None) if scheme.element.bits == 6 else elements.data
    data = frameworks.view(data.contiguous(), scheme.element.name if scheme.element.bits == 8 else "uint8")
    scales = rows.scales.to_torch().contiguous()
    if swizzled:  # torchao counts a tile of 128 x 4 as 32 x 16
        scales = scales.view(*scales.shape[:-2], scales.shape[-2] // 4, scales.shape[-1] * 4)
    if q.axis == -2:
        data, scales = data.mT, scales.mT

    orig_dtype = getattr(torch, values.name)
    if is_mx:
        name = _MX_ELEMENTS[scheme.element]
        element = getattr(torch, name, name)
        return module.MXTensor(
            data, scales, element, block, orig_dtype, module.KernelPreference.EMULATED, None, swizzled
        )
    t = rows.tensor_scale
    t = t[:, None, None] if t is not None and t.ndim else t
    return module.NVFP4Tensor(data, scales, block, orig_dtype, t, is_swizzled_scales=swizzled)


def fields_from_torchao(tensor: Any) -> tuple[dict[str, Any], bool]:
    """Returns the arguments of a `Quantized` blocked along its rows, and whether `tensor` is its transpose."""
    t = None
    if frameworks.is_instance(tensor, _MX_MODULE, "MXTensor"):
        elements_by_name = {name: element for element, name in _MX_ELEMENTS.items()}
        element = elements_by_name.get(str(tensor.elem_dtype).removeprefix("torch."))
        if element is None:
            raise InvalidValueError(f"from_torchao: unknown elements {tensor.elem_dtype}", "dequantize the tensor")
        scheme = _mx_scheme(element, tensor.block_size)
    elif frameworks.is_instance(tensor, _NVFP4_MODULE, "NVFP4Tensor"):
        scheme = replace(nvfp4, block=(1, tensor.block_size))
        t = 1.0 if tensor.per_tensor_scale is None else tensor.per_tensor_scale.reshape(-1)
    else:
        raise InvalidTypeError(
            f"from_torchao: the input is a {type(tensor).__name__}", "pass an MXTensor or NVFP4Tensor"
        )

    data, scales = (frameworks.to_buffer("from_torchao", part)[0] for part in (tensor.qdata, tensor.scale))
    data, scales = frameworks.view(data, "uint8"), frameworks.view(scales, "uint8")
    if transposed := data.ndim > 1 and data.stride(-2) < data.stride(-1):
        data, scales = data.mT, scales.mT
    shape = (*data.shape[:-1], data.shape[-1] * (2 if scheme.element.bits == 4 else 1))
    elements = Array(data, scheme.element, shape, scheme.element.bits != 6, framework="torch")
    if (elements.T if transposed else elements).shape != tuple(tensor.shape):
        raise InvalidValueError(
            f"from_torchao: a tensor of shape {tuple(tensor.shape)} has data of shape {tuple(tensor.qdata.shape)} and "
            f"strides {tensor.qdata.stride()}, so its blocked axis is unclear",
            "convert it before taking views",
        )

    layout = "cublas" if tensor.is_swizzled_scales else "plain"
    if tensor.is_swizzled_scales:
        scales = scales.contiguous()
        if not _swizzles_alike(shape):
            tiling, (*rows, n_blocks) = LAYOUTS["cublas"].scales, scheme.scales_shape(shape, -1)
            assert tiling is not None
            stored = scales.reshape(tiling.padded(math.prod(rows), n_blocks))
            scales, layout = untile(stored, tiling, math.prod(rows), n_blocks).reshape(*rows, n_blocks), "plain"
    scales = frameworks.view(scales, scheme.scale.name)
    return {"elements": elements, "scales": scales, "scheme": scheme, "tensor_scale": t, "layout": layout}, transposed


def _mx_scheme(element: dtypes.DType, block: int) -> Scheme:
    return Scheme(element=element, block=(1, block), scale=dtypes.float8_e8m0fnu)


def _swizzles_alike(shape: tuple[int, ...]) -> bool:
    """Returns whether padding each matrix of a stack, as we do, equals padding the stack as one matrix."""
    return math.prod(shape[:-2]) == 1 or shape[-2] % _SWIZZLE_ROWS == 0


def _check_shape(q: Quantized, is_mx: bool, block: int) -> None:
    if q.axis < -2 or (is_mx and q.axis == -2 and q.ndim > 2):
        problem, remedy = f"cannot block axis {q.axis} of {q.ndim}", "quantize with axis=-1"
    elif q.ndim == 0 or 0 in q.shape or q.shape[q.axis] % block:
        problem, remedy = f"takes only whole blocks of {block}", "pad it before quantizing"
    elif not is_mx and q.ndim not in (2, 3):
        problem, remedy = "has NVFP4 of two or three dimensions only", "reshape it before quantizing"
    elif q.axis == -2 and q.shape[-1] == 1:
        problem, remedy = "cannot tell a single column from a row", "convert q.T instead"
    else:
        return
    raise InvalidValueError(f"to_torchao: the shape is {q.shape}, and torchao {problem}", remedy)
