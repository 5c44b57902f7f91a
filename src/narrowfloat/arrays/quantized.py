"""`Quantized`: narrow elements with their scales."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from narrowfloat import torch_internals
from narrowfloat.arrays import frameworks, printing
from narrowfloat.arrays.array import Array, arrange, is_numeric, swap_last, with_framework
from narrowfloat.arrays.imports import to_buffer_or_array
from narrowfloat.arrays.indexing import basic_index, take_ranges
from narrowfloat.arrays.pytrees import AxesChange, Context, Node, axes_change, fill, is_ambiguous, register_pytrees
from narrowfloat.backends import buffers
from narrowfloat.backends.float_modes import in_default_modes
from narrowfloat.backends.interface import Buffer
from narrowfloat.errors import Error, InvalidIndexError, InvalidTypeError, InvalidValueError, require
from narrowfloat.formats.dtypes import DType, float32
from narrowfloat.formats.layouts import Tiling, parse_layout
from narrowfloat.formats.schemes import Scheme, parse_scheme
from narrowfloat.formats.spellings import DTypeLike
from narrowfloat.formats.transforms import Hadamard, parse_transform


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Quantized(Node):
    """An immutable block-scaled tensor. An element's value is `element * (scale * tensor_scale)`.

    `quantize` makes one from values. The constructor wraps existing elements and scales: it checks their shapes and
    dtypes, and reads no data. With a hardware `layout`, an argument that is not already a tiled `Array` is taken to be
    the stored bytes. To rearrange plain ones, use `with_layout`.

    Attributes:
        elements: The narrow elements, as an `Array`.
        scales: One scale per block, with as many axes as the elements. It is an `Array` if the scale dtype is narrow,
            and otherwise an array of the elements' framework.
        scheme: The `Scheme`, which gives the element dtype, the block shape and the scale dtype.
        axis: The axis that blocks run along, as a negative index.
        tensor_scale: A float32 of shape (), or one per leading index. It is None if the scheme has no tensor scale.
        layout: How the bytes are arranged: "plain", "cublas", "aiter" or "aiter_scales".
        transform: The transform that was applied along `axis` before quantizing, or None. `dequantize` undoes it.
    """

    elements: Array
    scales: Any
    scheme: Scheme
    axis: int
    tensor_scale: Any
    layout: str
    transform: Hadamard | None

    _CHILDREN = ("elements", "scales", "tensor_scale")
    _STATIC = ("scheme", "axis", "layout", "transform")

    def __init__(
        self,
        elements: Any,
        scales: Any,
        scheme: str | Scheme,
        *,
        axis: int = -1,
        tensor_scale: Any = None,
        layout: str = "plain",
        transform: Hadamard | str | None = None,
    ) -> None:
        scheme = parse_scheme("Quantized", scheme)
        elements = _check_part("elements", elements, scheme.element, scheme, None)
        axis = check_axis("Quantized", axis, elements.shape)
        tilings = parse_layout("Quantized", layout, scheme, elements.ndim, axis)
        elements = _check_tiling("elements", elements, elements.shape, axis, tilings.elements, layout)

        scales = _check_part("scales", scales, scheme.scale, scheme, elements)
        shape = scheme.scales_shape(elements.shape, axis)
        if isinstance(scales, Array):
            scales = _check_tiling("scales", scales, shape, axis, tilings.scales, layout)
        elif math.prod(scales.shape) == math.prod(shape) == 1:
            scales = scales.reshape(shape)
        check_scales_shape("Quantized", tuple(scales.shape), scheme, elements.shape, axis)

        if tensor_scale is None and scheme.tensor_scaled:
            raise InvalidValueError(f"Quantized: {scheme} needs a tensor_scale", "pass 1.0 if the tensor has none")
        if tensor_scale is not None:
            tensor_scale = check_tensor_scale("Quantized", tensor_scale, scheme, elements.shape, axis, elements.data)
            tensor_scale = frameworks.from_buffer(tensor_scale, elements.framework)
        self.__dict__.update(
            elements=elements,
            scales=scales,
            scheme=scheme,
            axis=axis,
            tensor_scale=tensor_scale,
            layout=layout,
            transform=parse_transform("Quantized", transform),
        )

    def __repr__(self) -> str:
        if torch_internals.is_compiling():
            return self._summary()
        values = printing.format_quantized(self)
        return self._summary() if values is None else f"{self._summary()}\n{values}"

    def _summary(self) -> str:
        """Describes the tensor in one line, without its values."""
        try:
            size = f"nbytes={self.nbytes}, "
        except (Error, AttributeError, RuntimeError):  # a leaf is no array, or its shape is symbolic
            size = ""
        defaults = {"axis": -1, "layout": "plain", "transform": None}
        notes = "".join(f", {key}={getattr(self, key)!r}" for key in defaults if getattr(self, key) != defaults[key])
        return f"Quantized({self.scheme.name}, shape={self.shape}, {size}{printing.location(self.elements)}{notes})"

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise InvalidTypeError("a Quantized is not converted to a NumPy array implicitly", "use dequantize")

    def __len__(self) -> int:
        return len(self.elements)

    def __iter__(self) -> Iterator[Quantized]:
        # Python's own fallback would mistake a refused index for the end, and yield nothing.
        return (self[i] for i in range(len(self)))

    def __eq__(self, other: object) -> bool:
        """Compares by identity, so that it can be a key. A comparison of values would dequantize it, and is refused."""
        if other is self:
            return True
        if not is_numeric(other):
            return NotImplemented
        raise self._no_values_error("==")

    __hash__ = object.__hash__

    def __contains__(self, value: object) -> NoReturn:
        raise self._no_values_error("in")

    def __bool__(self) -> NoReturn:
        raise self._no_values_error("bool")

    def _no_values_error(self, operation: str) -> InvalidTypeError:
        return InvalidTypeError(
            f"{operation}: {self._summary()} is not dequantized implicitly",
            "apply it to nf.dequantize(q), or use `is` to test identity",
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape, in elements."""
        return self.elements.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.elements.ndim

    @property
    def device(self) -> str:
        """The device that holds the bytes: "cpu" or "cuda:N"."""
        return self.elements.device

    @property
    def nbytes(self) -> int:
        """The number of bytes stored for the elements, the scales and the tensor scale."""
        return sum(part.nbytes for part in (self.elements, self.scales, self.tensor_scale) if part is not None)

    @property
    def T(self) -> Quantized:
        """A view with the last two axes swapped. It copies nothing."""
        if self.ndim < 2:
            return self
        if self.axis < -2 and self.scheme.block[0] != 1 and self.scheme.block != (None, None):
            raise InvalidValueError(
                f"T: blocks of {self.scheme} along axis {self.axis} also span the last axis, which cannot move",
                "transpose before quantizing",
            )
        scales = self.scales.T if isinstance(self.scales, Array) else self.scales.swapaxes(-1, -2)
        return assemble(self, elements=self.elements.T, scales=scales, axis={-1: -2, -2: -1}.get(self.axis, self.axis))

    def __getitem__(self, index: Any) -> Quantized:
        """Indexes with integers and slices. A selection that would split or reorder blocks is refused."""
        entries = basic_index("Quantized", index, self.shape)
        if entries is None:
            raise InvalidIndexError(f"Quantized: cannot index with {index!r}", "use integers and slices")
        if self.layout != "plain" and entries[-2:] != [range(length) for length in self.shape[-2:]]:
            raise InvalidIndexError(
                f"Quantized: {index!r} cuts a matrix in the {self.layout} layout", "call with_layout('plain') first"
            )
        if not entries:
            return self
        if isinstance(entries[self.axis], int):
            raise InvalidIndexError(f"Quantized: {index!r} removes the blocked axis", "slice it on block boundaries")
        blocks = [self._blocks(axis - self.ndim, entry) for axis, entry in enumerate(entries)]
        axis = -sum(isinstance(entry, range) for entry in entries[self.axis :])

        def select(part: Any, ranges: list[int | range]) -> Any:
            if isinstance(part, Array):
                return part[tuple(_as_slice(entry) if isinstance(entry, range) else entry for entry in ranges)]
            return self._map(part, lambda buffer: take_ranges(buffer, ranges), self.elements.framework)

        elements, tensor_scale = select(self.elements, entries), self.tensor_scale
        if tensor_scale is not None and tensor_scale.shape:
            tensor_scale = select(tensor_scale, entries[:-2])
        try:
            result = replace(
                self, elements=elements, scales=select(self.scales, blocks), axis=axis, tensor_scale=tensor_scale
            )
        except InvalidValueError as error:
            raise InvalidIndexError(f"Quantized: {index!r} leaves scales that do not fit", "slice instead") from error
        return result

    def _blocks(self, axis: int, entry: int | range) -> int | range:
        """Returns the index of the scales that belong to `entry` along the negative `axis`."""
        length, block_length = self.shape[axis], self.scheme.block_shape(self.ndim, self.axis)[axis]
        per_block = 2 if self.scheme.signed_scales and axis == self.axis else 1
        transform_size = self.transform.size if self.transform and axis == self.axis else 1
        if block_length is None and self.scales.shape[axis] > per_block:
            block_length = 1  # one scale per leading index
        if isinstance(entry, int):
            if block_length == 1 or self.scheme.block == (None, None) or self.ndim == 2:
                return entry // block_length if block_length else 0
        elif block_length == 1 and transform_size * per_block == 1:
            return entry
        elif block_length is None and transform_size == 1:
            return range(per_block)
        elif not entry or (
            entry.step == 1
            and entry.start % math.lcm(block_length or 1, transform_size) == 0
            and (entry.stop % transform_size == 0 or entry.stop == length)
        ):
            return (
                range(entry.start // block_length * per_block, -(-entry.stop // block_length) * per_block)
                if block_length
                else range(per_block)
            )
        raise InvalidIndexError(
            f"Quantized: {entry} of axis {axis} splits the blocks of {self.scheme}",
            f"slice with step 1 on multiples of {math.lcm(block_length or 1, transform_size)}, or dequantize first",
        )

    def with_layout(self, name: str) -> Quantized:
        """Returns the tensor with its bytes rearranged to "plain", "cublas", "aiter" or "aiter_scales"."""
        layout = parse_layout("with_layout", name, self.scheme, self.ndim, self.axis)
        if name == self.layout:
            return self

        def retile(part: Array, tiling: Tiling | None) -> Array:
            if tiling is None:
                return arrange(part, part.packed, part.transposed, None)
            return arrange(part, True, self.axis == -2, tiling)

        elements, scales = retile(self.elements, layout.elements), retile(self.scales, layout.scales)
        return assemble(self, elements=elements, scales=scales, layout=name)

    def to(self, device: object) -> Quantized:
        """Returns the tensor on "cpu", "cuda" or "cuda:N". After a move to a GPU, its framework is torch."""
        return self._with_elements(self.elements.to(device))

    def to_numpy(self, *, copy: bool | None = None) -> Quantized:
        """Returns a `Quantized` whose framework is NumPy.

        Args:
            copy: True always copies, False raises `ExchangeError` rather than copy, and None copies only if it must.
        """
        return self._to_framework("numpy", copy)

    def to_torch(self, *, copy: bool | None = None) -> Quantized:
        """Returns a `Quantized` whose framework is torch. `copy` is as in `to_numpy`."""
        return self._to_framework("torch", copy)

    def to_jax(self, *, copy: bool | None = None) -> Quantized:
        """Returns a `Quantized` whose framework is JAX. `copy` is as in `to_numpy`."""
        require("jax", "to_jax")
        return self._to_framework("jax", copy)

    def to_parts(self, *, raw: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
        """Takes the tensor apart for exchange with another library, sharing its memory.

        Args:
            raw: Whether to return the narrow parts as their stored bytes, in uint8, which every consumer accepts.

        Returns:
            DLPack producers of "elements", "scales" and any "tensor_scale", and a description that JSON can hold.
        """
        from narrowfloat.arrays.description import to_parts

        return to_parts(self, raw)

    @staticmethod
    def from_parts(parts: Mapping[str, Any], description: Mapping[str, Any]) -> Quantized:
        """Inverts `to_parts`, sharing memory. Each part may be an array, a DLPack producer or a capsule."""
        from narrowfloat.arrays.description import fields_from_parts

        return Quantized(**fields_from_parts(parts, description))

    def to_torchao(self, dtype: DTypeLike = "bfloat16") -> Any:
        """Returns torchao's `MXTensor` or `NVFP4Tensor`, sharing memory wherever the layouts agree.

        Args:
            dtype: The dtype that the result reports and dequantizes to.
        """
        from narrowfloat.arrays.torchao_tensors import to_torchao

        return to_torchao(self, dtype)

    @staticmethod
    def from_torchao(tensor: Any) -> Quantized:
        """Views torchao's `MXTensor` or `NVFP4Tensor` as a `Quantized`. Its activation settings are ignored."""
        from narrowfloat.arrays.torchao_tensors import fields_from_torchao

        fields, transposed = fields_from_torchao(tensor)
        q = Quantized(**fields)
        return q.T if transposed else q

    @classmethod
    def _unflatten(cls, context: Context, children: Iterable[Any]) -> Quantized:
        """The parts follow a change of leading axes together, or not at all."""
        q: Quantized = super()._unflatten(context, children)
        parts = q.__dict__["_leaves"]
        elements = parts["elements"][0]
        if not isinstance(elements, Array) or elements.framework == "torch":
            return q
        arrays = {name: part._flatten() for name, (part, _) in parts.items() if isinstance(part, Array)}
        leaves = parts | {name: (leaf, own[1][0][1]) for name, ((leaf,), own) in arrays.items()}
        changes = {name: axes_change(*each) for name, each in leaves.items()}
        if not any(changes.values()):
            return q

        def rebuilt(change: AxesChange | None) -> Quantized:
            result = super(Quantized, cls)._unflatten(context, [part for part, _ in parts.values()])
            for name, (leaf, spec) in leaves.items():
                if name in arrays:
                    result.__dict__["_leaves"][name] = Array._hold(arrays[name][1], leaf, change), None
                elif change and changes[name]:
                    result.__dict__["_leaves"][name] = leaf, (change.apply(spec[0]), spec[1])
            result.__dict__["_context"] = context
            return result

        change = changes["elements"]
        if change is None or changes["scales"] != change or changes.get("tensor_scale") not in (None, change):
            return rebuilt(None)
        ndim = rebuilt(None).ndim
        n_fixed = max(
            elements._n_fixed_axes(), 1 if q.axis == -1 and q.scheme.block[0] == 1 and q.layout == "plain" else 2
        )
        if q.axis < -2 or ndim - len(change.lost) < n_fixed:
            return rebuilt(None)
        if all(is_ambiguous(leaves[name][1][0], change, n_fixed) for name in ("elements", "scales")):
            return rebuilt(None)
        q = rebuilt(change)
        try:
            check_scales_shape("Quantized", tuple(q.scales.shape), q.scheme, q.shape, q.axis)
            fits = q.tensor_scale is None or q.tensor_scale.shape in ((), q.shape[:-2])
        except InvalidValueError:
            fits = False
        return q if fits else rebuilt(None)

    def _to_framework(self, framework: str, copy: bool | None) -> Quantized:
        result = self._with_elements(with_framework(self.elements, framework))
        if copy is None:
            return result
        parts = {name: part for name in self._CHILDREN if (part := getattr(result, name)) is not None}
        if copy:
            return assemble(result, **{name: self._map(part, buffers.copy, framework) for name, part in parts.items()})
        for name, part in parts.items():
            if 0 not in part.shape and _address(part) != _address(getattr(self, name)):
                frameworks.check_may_copy(f"to_{framework}", copy, f"{framework} cannot share the {name} in place")
        return result

    def _with_elements(self, elements: Array) -> Quantized:
        def move(part: Any) -> Any:
            return self._map(part, lambda buffer: frameworks.move_like(buffer, elements.data), elements.framework)

        return assemble(self, elements=elements, scales=move(self.scales), tensor_scale=move(self.tensor_scale))

    @staticmethod
    def _map(part: Any, function: Callable[[Buffer], Buffer], framework: str) -> Any:
        if isinstance(part, Array):
            return replace(part, data=function(part.data), framework=framework)
        return (
            part
            if part is None
            else frameworks.from_buffer(function(frameworks.to_buffer("Quantized", part)[0]), framework)
        )


def assemble(like: Quantized | None = None, **fields: Any) -> Quantized:
    """Builds a `Quantized` without checks from fields that are known to fit. Missing fields come from `like`."""
    result = object.__new__(Quantized)
    if like is not None:
        fields = {name: getattr(like, name) for name in like._CHILDREN + like._STATIC} | fields
    fill(result, fields)
    return result


def rebuild(description: Mapping[str, Any], buffers: Mapping[str, Buffer], framework: str) -> Array | Quantized:
    """Returns the value that `description.describe` took apart. It reads no data."""
    from narrowfloat.arrays.description import read_fields

    fields = read_fields(description, buffers, framework)
    return Quantized(**fields) if "scheme" in fields else fields["elements"]


def check_axis(operation: str, axis: Any, shape: tuple[int, ...]) -> int:
    """Returns `axis` as a negative index."""
    ndim = len(shape) or 1
    if not isinstance(axis, int | np.integer) or not -ndim <= axis < ndim:
        raise InvalidValueError(
            f"{operation}: axis is {axis!r} but the shape is {shape}", f"pass {-ndim} to {ndim - 1}"
        )
    return int(axis) % ndim - ndim


def check_scales_shape(
    operation: str, found: tuple[int, ...], scheme: Scheme, shape: tuple[int, ...], axis: int
) -> None:
    expected = scheme.scales_shape(shape, axis)
    per_matrix = scheme.block == (None, None) and axis >= -2 and found == (*shape[:-2], *expected[-2:])
    if found != expected and not per_matrix:
        raise InvalidValueError(
            f"{operation}: {scheme} of shape {shape} along axis {axis} has scales of shape {expected}, not {found}",
            "check the scheme and the axis, or reshape the scales",
        )


def check_tensor_scale(
    operation: str, value: Any, scheme: Scheme, shape: tuple[int, ...], axis: int, like: Buffer
) -> Buffer:
    """Returns `value` as a float32 buffer of the same kind and device as `like`."""
    if not scheme.tensor_scaled:
        raise InvalidValueError(f"{operation}: {scheme} has no tensor scale", "leave tensor_scale out")
    buffer = frameworks.to_buffer(operation, value)[0]
    if isinstance(value, int | float | list | tuple):
        buffer = _from_numbers(buffer, float32, like)
    if frameworks.dtype_of(buffer) != float32:
        raise InvalidTypeError(f"{operation}: tensor_scale is {buffer.dtype}", "pass a float or a float32 array")
    leading = shape[:-2] if axis >= -2 else ()
    if buffer.shape != leading and math.prod(buffer.shape) == 1:
        buffer = buffer.reshape(())
    if buffer.shape not in ((), leading):
        raise InvalidValueError(
            f"{operation}: tensor_scale has shape {tuple(buffer.shape)}",
            "pass one value" + (f", or one per leading index, of shape {leading}" if leading else ""),
        )
    return frameworks.move_like(buffer, like)


@in_default_modes
@np.errstate(over="ignore")
def _from_numbers(numbers: Buffer, dtype: DType, like: Buffer) -> Buffer:
    """Rounds Python floats, which have no dtype of their own, to `dtype`."""
    return frameworks.move_like(numbers.astype(dtype.numpy), like)


def _check_part(name: str, value: Any, dtype: DType, scheme: Scheme, elements: Array | None) -> Any:
    """Checks that `value` has `dtype`, and returns it in the framework of the elements."""
    taken = to_buffer_or_array("Quantized", value)[0]
    array, buffer = (taken, taken.data) if isinstance(taken, Array) else (None, taken)
    if elements is not None and isinstance(value, int | float | list | tuple) and not dtype.is_narrow:
        buffer = _from_numbers(buffer, dtype, elements.data)
    found = frameworks.dtype_of(buffer) if array is None else array.dtype
    if found != dtype:
        remedy = "use a Scheme that has them"
        if found is None:
            remedy = "wrap bit patterns with Array.from_codes or Array.from_bytes"
        elif elements is None and not found.is_narrow:
            remedy = "for values, use quantize"
        raise InvalidTypeError(f"Quantized: the {name} of {scheme} are {dtype}, not {found or buffer.dtype}", remedy)
    if elements is None:
        return array
    if (device := frameworks.device_of(buffer)) != elements.device:
        raise InvalidValueError(
            f"Quantized: the elements are on {elements.device} but the {name} on {device}", "move one"
        )
    return (
        frameworks.from_buffer(buffer, elements.framework)
        if array is None
        else with_framework(array, elements.framework)
    )


def _check_tiling(
    name: str, part: Array, shape: tuple[int, ...], axis: int, tiling: Tiling | None, layout: str
) -> Array:
    """Returns `part` in `tiling`. The bytes of a part without a tiling are taken to be tiled already."""
    transposed = axis == -2
    if part.tiling == tiling and (tiling is None or part.transposed == transposed):
        return part
    if part.tiling or tiling is None:
        raise InvalidValueError(
            f"Quantized: the {name} are not in the {layout} layout", "pass the layout that they have"
        )
    *leading, rows, columns = swap_last(shape) if transposed else shape
    stored = (*leading, *tiling.padded(rows, part.dtype.row_bytes(columns)))
    if part.nbytes != math.prod(stored) or not part.packed:
        raise InvalidValueError(
            f"Quantized: in the {layout} layout the {name} take {math.prod(stored)} packed bytes, not {part.nbytes}",
            f"if they are row-major, leave layout out and call with_layout({layout!r})",
        )
    if not buffers.is_contiguous(part.data):
        raise InvalidValueError(
            f"Quantized: the {name} are a strided view, so their order in the {layout} layout is unclear",
            "pass the stored bytes, and take .T of the result if you need it",
        )
    return Array(part.data.reshape(stored), part.dtype, shape, True, transposed, tiling, part.framework)


def _address(part: Any) -> int:
    return frameworks.address(part.data if isinstance(part, Array) else frameworks.to_buffer("Quantized", part)[0])


def _as_slice(entry: range) -> slice:
    return slice(entry.start, entry.stop if entry.stop >= 0 else None, entry.step)


register_pytrees()
