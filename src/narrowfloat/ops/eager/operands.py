"""Checks the operands of a matmul, and describes them to a back end without copying them."""

from typing import Any, NamedTuple

from narrowfloat.arrays import frameworks
from narrowfloat.arrays.array import Array
from narrowfloat.arrays.dispatch import BackendAdapter
from narrowfloat.arrays.imports import to_buffer_or_array
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.backends import buffers
from narrowfloat.backends.interface import Buffer, Operand, Parts
from narrowfloat.errors import InvalidTypeError, InvalidValueError
from narrowfloat.formats.dtypes import DType, float32
from narrowfloat.formats.layouts import parse_layout
from narrowfloat.formats.schemes import Scheme
from narrowfloat.ops import geometry
from narrowfloat.ops.eager.caches import WeightCache
from narrowfloat.ops.eager.dequantize import scales_buffer

# A weight's `Operand` is built once, not on every call. It only views the weight's memory.
_OPERANDS = WeightCache()


class Input(NamedTuple):
    """A checked operand of a matmul."""

    value: Any  # a Quantized, an Array, or a buffer of ordinary floats
    buffer: Buffer  # the memory of the values, or of the elements if it is narrow
    dtype: DType  # of the values or elements
    framework: str
    shape: tuple[int, ...]
    is_narrow: bool

    def with_value(self, value: Any) -> "Input":
        """Returns the operand for `value`, which is a view of this one's."""
        return Input(value, self.buffer, self.dtype, self.framework, tuple(value.shape), self.is_narrow)

    def transposed(self) -> "Input":
        """Returns the operand with its last two axes swapped."""
        return self.with_value(self.value.T if self.is_narrow else self.value.swapaxes(-1, -2))

    def __str__(self) -> str:
        kind = self.value.scheme if isinstance(self.value, Quantized) else self.dtype
        return f"{kind} {self.shape} on {frameworks.device_of(self.buffer)}"


def check_input(operation: str, name: str, value: Any) -> Input:
    if not isinstance(value, Quantized):
        value, framework = to_buffer_or_array(operation, value)
        if not isinstance(value, Array):
            dtype = frameworks.dtype_of(value)
            if dtype and 16 <= dtype.bits <= 32:
                return Input(value, value, dtype, framework, tuple(value.shape), False)
            raise InvalidTypeError(
                f"{operation}: {name} is {value.dtype}", "sums are float32, so pass float32, float16 or bfloat16"
            )
    elements = value.elements if isinstance(value, Quantized) else value
    if not elements.dtype.signed:
        raise InvalidTypeError(f"{operation}: {name} is {elements.dtype}, which holds scales", "dequantize it first")
    return Input(value, elements.data, elements.dtype, elements.framework, elements.shape, True)


def check_pair(operation: str, names: tuple[str, str], a: Input, b: Input, b_axis: int) -> None:
    """Checks that the last axis of `a` can be contracted with `b_axis` of `b`."""
    if a.shape[-1] != b.shape[b_axis]:
        fits_transposed = a.shape[-1] == b.shape[-3 - b_axis]
        problem = f"cannot sum {a.shape[-1]} values with {b.shape[b_axis]}"
        remedy = f"pass {names[1]}.T if it is stored transposed" if fits_transposed else "check the shapes"
    elif frameworks.device_of(a.buffer) != frameworks.device_of(b.buffer):
        problem, remedy = "they are on different devices", "move one with .to(device)"
    elif not (a.is_narrow or b.is_narrow or a.dtype == b.dtype):
        raise InvalidTypeError(
            f"{operation}: {names[0]} is {a} and {names[1]} is {b}", "convert one to the other's dtype"
        )
    elif (transform := _transform(a, -1)) != _transform(b, b_axis) or transform is NotImplemented:
        problem, remedy = "their transforms do not cancel", "quantize both with one transform, along the summed axis"
    elif any(isinstance(each.value, Quantized) and each.value.axis < -2 for each in (a, b)):
        problem, remedy = "blocks must run along one of the last two axes", "quantize with axis=-1"
    else:
        return
    raise InvalidValueError(f"{operation}: {names[0]} is {a} and {names[1]} is {b}: {problem}", remedy)


def _transform(checked: Input, summed_axis: int) -> Any:
    """Returns the operand's transform, or NotImplemented if that runs along an axis that is not summed."""
    transform = getattr(checked.value, "transform", None)
    return transform if transform is None or checked.value.axis == summed_axis else NotImplemented


def to_operand(checked: Input, adapter: BackendAdapter, summed_axis: int = -1) -> Operand:
    """Returns the operand as the stack of matrices that a back end takes."""
    value = checked.value
    if not checked.is_narrow:
        rows, columns = (1, *value.shape)[-2:]
        return Operand(Parts(adapter.send(value).reshape(-1, rows, columns), None, None), None, summed_axis == -2)
    operand: Operand | None = (_OPERANDS.find(value) or {}).get(adapter.uses_torch)
    if operand is None:
        operand, copied = _describe(value, adapter)
        if not copied:
            _OPERANDS.find_or_add(value)[adapter.uses_torch] = operand
    return operand if summed_axis == -1 else operand._replace(transposed=not operand.transposed)


def is_cached(checked: Input) -> bool:
    """Returns whether the weight's `Operand` is cached, which means that it views the weight and holds no copy."""
    return checked.is_narrow and _OPERANDS.find(checked.value) is not None


def _describe(value: Quantized | Array, adapter: BackendAdapter) -> tuple[Operand, bool]:
    """Returns the `Operand` that sums the last axis, and whether building it allocated memory."""
    transposed = (value.elements if isinstance(value, Quantized) else value).transposed
    q = value.T if transposed else value
    if isinstance(q, Array):
        scheme = Scheme(element=q.dtype, block=(None, None), scale=float32)
        q = Quantized(q, buffers.full(q.data, (1,) * q.ndim, 1, float32), scheme)
    layout = parse_layout("matmul", q.layout, q.scheme, q.ndim, q.axis)
    per_matrix = geometry.scales_are_per_matrix(q.scales.shape, q.axis)
    desc = geometry.make_desc(q.scheme, q.shape, q.axis, packed=q.elements.packed, layout=layout, per_matrix=per_matrix)
    t = None if q.tensor_scale is None else frameworks.to_buffer("matmul", q.tensor_scale)[0]
    stored = q.elements.data, q.scales.data if layout.scales else scales_buffer(q), t
    shapes = desc.stored_elements_shape, desc.stored_scales_shape, (-1,)
    parts = Parts(
        *(
            part if part is None else adapter.send(part).reshape(shape)
            for part, shape in zip(stored, shapes, strict=True)
        )
    )
    # An Array's scale of 1 counts as a copy too: under CUDA graph capture it would never have been written.
    copied = isinstance(value, Array) or not all(part is None or buffers.is_contiguous(part) for part in stored)
    moved = frameworks.on_gpu(q.elements.data) and not adapter.uses_torch
    return Operand(parts, desc, transposed), copied or moved
