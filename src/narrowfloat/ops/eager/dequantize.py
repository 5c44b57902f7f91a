"""The eager `dequantize`."""

from typing import Any

from narrowfloat.arrays import dispatch, frameworks
from narrowfloat.arrays.array import Array, logical_codes, plain_rows
from narrowfloat.arrays.imports import to_buffer_or_array
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.backends import buffers
from narrowfloat.backends.interface import Buffer, Parts
from narrowfloat.errors import InvalidTypeError, InvalidValueError
from narrowfloat.formats.dtypes import DType
from narrowfloat.formats.spellings import DTypeLike, parse_dtype
from narrowfloat.ops import geometry


def dequantize(x: Any, dtype: DTypeLike) -> Any:
    x, out = check(x, dtype)
    if isinstance(x, Quantized):
        return frameworks.from_buffer(_scaled_values(x, out), x.elements.framework)
    return frameworks.from_buffer(_values(x, out), x.framework)


def check(x: Any, dtype: DTypeLike) -> tuple[Array | Quantized, DType]:
    out = parse_dtype("dequantize", dtype)[0]
    if out.is_narrow:
        raise InvalidValueError(f"dequantize: dtype is {out}", "choose float64, float32, float16 or bfloat16")
    narrow = x if isinstance(x, Quantized) else to_buffer_or_array("dequantize", x)[0]
    if not isinstance(narrow, Array | Quantized):
        raise InvalidTypeError(
            f"dequantize: the input is {getattr(x, 'dtype', type(x).__name__)}",
            "pass a Quantized or a narrow array (Array.from_codes makes one from bit patterns)",
        )
    return narrow, out


def _values(array: Array, out: DType) -> Buffer:
    dtype, packed, columns = array.dtype, array.packed, array.stored_shape[-1]
    flat = not packed or columns * dtype.bits % 8 == 0

    def decode(adapter: dispatch.BackendAdapter, rows: Buffer) -> Buffer:
        return adapter.backend.decode(rows, dtype, array.size if flat else columns, packed, out)

    values = dispatch.map_rows(plain_rows(array), columns, out, decode, flat)
    return values.swapaxes(-1, -2) if array.transposed else values.reshape(array.shape)


def _scaled_values(q: Quantized, out: DType) -> Buffer:
    elements, split = q.elements, geometry.has_split_blocks(q.scheme, q.axis)
    if elements.size == 0:
        return buffers.full(elements.data, q.shape, 0, out)
    if elements.transposed and not split:
        return _scaled_values(q.T, out).swapaxes(-1, -2)

    packed = elements.packed and not elements.transposed and geometry.stack_can_pack(q.scheme, q.shape, q.axis)
    data = plain_rows(elements) if packed else logical_codes(elements)
    scales = scales_buffer(q)
    per_matrix = geometry.scales_are_per_matrix(scales.shape, q.axis)
    desc = geometry.make_desc(q.scheme, q.shape, q.axis, None, q.transform, packed=packed, per_matrix=per_matrix)
    if split:
        scales = geometry.spread_split_scales(scales, q.scheme, q.shape)

    adapter = dispatch.adapter_for(data)
    parts = Parts(
        adapter.send(data).reshape(desc.stored_elements_shape),
        adapter.send(scales).reshape(desc.scales_shape),
        None
        if q.tensor_scale is None
        else adapter.send(frameworks.to_buffer("dequantize", q.tensor_scale)[0]).reshape(-1),
    )
    return adapter.receive(adapter.backend.dequantize(parts, desc, out)).reshape(q.shape)


def scales_buffer(q: Quantized) -> Buffer:
    """Returns the scales in their logical shape: codes if their dtype is narrow, or else values."""
    return logical_codes(q.scales) if isinstance(q.scales, Array) else frameworks.to_buffer("dequantize", q.scales)[0]
