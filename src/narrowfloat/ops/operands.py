"""The sides of a product: what they may be, and how they reach a back end without being copied."""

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
from narrowfloat.ops.caches import WeightCache
from narrowfloat.ops.dequantize import scales_buffer

# A weight is described once, not on every call. The entries only view its memory.
_DESCRIBED = WeightCache[Operand]()


class Side(NamedTuple):
    """An argument of a product."""

    value: Any  # a Quantized, an Array, or a buffer of ordinary floats
    buffer: Buffer  # its memory, or that of its elements
    dtype: DType  # likewise
    framework: str

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    def turned(self) -> "Side":
        """With the last two axes swapped."""
        return self._replace(value=self.value.T if self.dtype.is_narrow else self.value.swapaxes(-1, -2))

    def __str__(self) -> str:
        kind = self.value.scheme if isinstance(self.value, Quantized) else self.dtype
        return f"{kind} {self.shape} on {frameworks.device_of(self.buffer)}"


def take_side(operation: str, name: str, value: Any) -> Side:
    if not isinstance(value, Quantized):
        value, framework = to_buffer_or_array(operation, value)
        if not isinstance(value, Array):
            dtype = frameworks.dtype_of(value)
            if dtype and 16 <= dtype.bits <= 32:
                return Side(value, value, dtype, framework)
            raise InvalidTypeError(
                f"{operation}: {name} is {value.dtype}", "sums are float32, so pass float32, float16 or bfloat16"
            )
    elements = value.elements if isinstance(value, Quantized) else value
    if not elements.dtype.signed:
        raise InvalidTypeError(f"{operation}: {name} is {elements.dtype}, which holds scales", "dequantize it first")
    return Side(value, elements.data, elements.dtype, elements.framework)


def check_pair(operation: str, names: tuple[str, str], a: Side, b: Side, b_axis: int) -> None:
    """That `a`'s last axis can be summed with `b_axis` of `b`."""
    if a.value.shape[-1] != b.value.shape[b_axis]:
        fits_turned = a.value.shape[-1] == b.value.shape[-3 - b_axis]
        problem = f"cannot sum {a.value.shape[-1]} values with {b.value.shape[b_axis]}"
        problem += f"; pass {names[1]}.T if it is stored the other way" if fits_turned else "; check the shapes"
    elif frameworks.device_of(a.buffer) != frameworks.device_of(b.buffer):
        problem = "they are on different devices; move one with .to(device)"
    elif not (a.dtype.is_narrow or b.dtype.is_narrow or a.dtype == b.dtype):
        raise InvalidTypeError(
            f"{operation}: {names[0]} is {a} and {names[1]} is {b}", "convert one to the other's dtype"
        )
    elif (transform := _transform(a, -1)) != _transform(b, b_axis) or transform is NotImplemented:
        problem = "their transforms do not cancel; quantize both with one transform, along the summed axis"
    elif any(isinstance(side.value, Quantized) and side.value.axis < -2 for side in (a, b)):
        problem = "blocks must run along one of the last two axes; quantize with axis=-1"
    else:
        return
    raise InvalidValueError(f"{operation}: {names[0]} is {a} and {names[1]} is {b}: {problem}")


def _transform(side: Side, summed_axis: int) -> Any:
    transform = getattr(side.value, "transform", None)
    return transform if transform is None or side.value.axis == summed_axis else NotImplemented


def to_operand(side: Side, adapter: BackendAdapter, summed_axis: int = -1) -> Operand:
    """`side` as a stack of matrices."""
    value = side.value
    if not side.dtype.is_narrow:
        rows, columns = (1, *value.shape)[-2:]
        return Operand(Parts(adapter.send(value).reshape(-1, rows, columns), None, None), None, summed_axis == -2)
    operand = (_DESCRIBED.find(value) or {}).get(adapter.uses_torch)
    if operand is None:
        operand, copied = _describe(value, adapter)
        if not copied:
            _DESCRIBED.find_or_add(value)[adapter.uses_torch] = operand
    return operand if summed_axis == -1 else operand._replace(transposed=not operand.transposed)


def is_kept(side: Side) -> bool:
    """Whether its operand only views its memory, and so stays right."""
    return side.dtype.is_narrow and _DESCRIBED.find(side.value) is not None


def _describe(value: Quantized | Array, adapter: BackendAdapter) -> tuple[Operand, bool]:
    """The operand that sums the last axis, and whether making it took new memory."""
    transposed = (value.elements if isinstance(value, Quantized) else value).transposed
    q = value.T if transposed else value
    if isinstance(q, Array):
        scheme = Scheme(element=q.dtype, block=(None, None), scale=float32)
        q = Quantized(q, buffers.full(q.data, (1,) * q.ndim, 1, float32), scheme)
    layout = parse_layout("matmul", q.layout, q.scheme, q.ndim, q.axis)
    per_matrix = geometry.scales_are_per_matrix(q.scales.shape, q.axis)
    plan = geometry.make_plan(q.scheme, q.shape, q.axis, packed=q.elements.packed, layout=layout, per_matrix=per_matrix)
    t = None if q.tensor_scale is None else frameworks.to_buffer("matmul", q.tensor_scale)[0]
    stored = q.elements.data, q.scales.data if layout.scales else scales_buffer(q), t
    shapes = plan.stored_elements_shape, plan.stored_scales_shape, (-1,)
    parts = Parts(
        *(
            part if part is None else adapter.send(part).reshape(shape)
            for part, shape in zip(stored, shapes, strict=True)
        )
    )
    # An Array's scale of 1 is not kept either: under graph capture it would never have been written.
    copied = isinstance(value, Array) or not all(part is None or buffers.is_contiguous(part) for part in stored)
    moved = frameworks.on_gpu(q.elements.data) and not adapter.uses_torch
    return Operand(parts, plan, transposed), copied or moved
