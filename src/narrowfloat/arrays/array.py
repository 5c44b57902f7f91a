"""`Array`: narrow elements without scales."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any, NoReturn, Self

import numpy as np

from narrowfloat import torch_internals
from narrowfloat.arrays import dispatch, exports, frameworks, printing
from narrowfloat.arrays.indexing import basic_index, select, take_ranges
from narrowfloat.arrays.producer import Export, Producer, View
from narrowfloat.arrays.pytrees import AxesChange, Context, Node, axes_change, fill, is_ambiguous
from narrowfloat.backends import buffers
from narrowfloat.backends.float_modes import in_default_modes
from narrowfloat.backends.interface import Buffer
from narrowfloat.backends.tiling import tile, untile
from narrowfloat.errors import InvalidIndexError, InvalidTypeError, InvalidValueError
from narrowfloat.formats.dtypes import DType, float4_e2m1fn
from narrowfloat.formats.layouts import Tiling
from narrowfloat.formats.schemes import SCHEMES, Scheme
from narrowfloat.formats.spellings import DTypeLike, parse_dtype


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Array(Node, Producer):
    """An immutable array of FP8, FP6 or FP4 elements. Make one with `cast`, `asarray`, `from_codes` or `from_bytes`.

    It is a DLPack producer and a pytree. `shape`, indexing and `codes()` are logical, and the other attributes say how
    the bytes are stored. `==`, `!=`, `in` and `bool` use the values, as in NumPy.

    Attributes:
        data: The stored bytes, as NumPy or torch uint8 of shape [..., rows, bytes per row]. Do not write to them.
        dtype: The `DType` of the elements.
        shape: The logical shape, in elements.
        packed: Whether elements are bit-packed, rather than stored in the low bits of one byte each.
        transposed: Whether the stored rows are the logical columns.
        tiling: How a hardware layout has rearranged the stored bytes, or None.
        framework: The framework of results that are computed from this array: "numpy", "torch", "jax" or "cupy".
    """

    data: Buffer
    dtype: DType
    shape: tuple[int, ...]
    packed: bool
    transposed: bool
    tiling: Tiling | None
    framework: str

    _CHILDREN = ("data",)
    _STATIC = ("dtype", "shape", "packed", "transposed", "tiling")
    __array_priority__ = 100  # NumPy then leaves `ndarray == array` to `__eq__`

    def __init__(  # the generated one would take a tenth of the time of a DLPack exchange
        self,
        data: Buffer,
        dtype: DType,
        shape: tuple[int, ...],
        packed: bool = True,
        transposed: bool = False,
        tiling: Tiling | None = None,
        framework: str = "numpy",
    ) -> None:
        fields = {
            "data": data,
            "dtype": dtype,
            "shape": shape,
            "packed": packed,
            "transposed": transposed,
            "tiling": tiling,
            "framework": framework,
        }
        fill(self, fields)

    @staticmethod
    def from_codes(codes: Any, dtype: DTypeLike, *, packed: bool = True) -> Array:
        """Makes an array from bit patterns.

        Args:
            codes: An integer array or a list, with one code per element. On a GPU it must be uint8.
            dtype: The narrow dtype that the codes belong to.
            packed: Whether to bit-pack FP6 and FP4 elements.
        """
        dtype, packed = narrow_dtype("from_codes", dtype, packed)
        buffer, framework = frameworks.to_buffer("from_codes", codes)
        if "int" not in frameworks.dtype_name(buffer) and not isinstance(codes, int | list | tuple):
            raise InvalidTypeError(f"from_codes: codes are integers, not {buffer.dtype}", "for values, use cast")
        if not frameworks.on_gpu(buffer):
            host = frameworks.as_numpy(buffer)
            if (wrong := host[(host < 0) | (host > (1 << dtype.bits) - 1) | (host != host.round())]).size:
                raise InvalidValueError(
                    f"from_codes: {dtype} has codes 0 to {(1 << dtype.bits) - 1}, not {wrong[0]:g}",
                    "for packed bytes, use from_bytes",
                )
            buffer = frameworks.to_storage(host.astype(np.uint8), framework)
        elif frameworks.dtype_name(buffer) != "uint8":
            raise InvalidTypeError(f"from_codes: codes on a GPU must be uint8, not {buffer.dtype}", "convert them")
        return from_logical(buffer, dtype, framework, packed)

    @staticmethod
    def from_bytes(buffer: Any, dtype: DTypeLike, shape: Sequence[int], packed: bool = True) -> Array:
        """Makes an array from what `tobytes` returns. It shares the memory of `buffer`, unless rows end mid-byte.

        Args:
            buffer: A bytes-like object or a uint8 array.
            dtype: The narrow dtype of the elements.
            shape: The logical shape, in elements.
            packed: Whether `buffer` holds FP6 and FP4 elements bit-packed, rather than one per byte.
        """
        dtype, packed = narrow_dtype("from_bytes", dtype, packed)
        shape = _check_shape(shape)
        if not hasattr(buffer, "dtype"):
            try:
                buffer = np.frombuffer(buffer, np.uint8)
            except (TypeError, BufferError) as error:
                raise InvalidTypeError(f"from_bytes: {error}", "pass bytes or a uint8 array") from error
        data, framework = frameworks.to_buffer("from_bytes", buffer)
        if frameworks.dtype_name(data) != "uint8":
            raise InvalidTypeError(f"from_bytes: the buffer holds {data.dtype}", "pass bytes, or view it as uint8")
        size, data = math.prod(shape), buffers.contiguous(data).reshape(-1)
        if data.shape[0] != dtype.row_bytes(size, packed):
            raise InvalidValueError(
                f"from_bytes: {'packed' if packed else 'unpacked'} {dtype} of shape {shape} takes "
                f"{dtype.row_bytes(size, packed)} bytes but the buffer has {data.shape[0]}",
                "check shape and packed",
            )
        *leading, columns = shape or (1,)
        if packed and columns * dtype.bits % 8 and size > columns:
            return from_logical(dispatch.unpack(data, dtype, size).reshape(shape), dtype, framework, packed)
        return Array(
            data.reshape(*leading, dtype.row_bytes(columns, packed)), dtype, shape, packed, framework=framework
        )

    def __repr__(self) -> str:
        if torch_internals.is_compiling() or (values := printing.format_array(self, "Array(")) is None:
            return self._summary()
        text, details = f"Array({values},", f"dtype={self._details()})"
        fits = len(text.rpartition("\n")[2]) + 1 + len(details) <= np.get_printoptions()["linewidth"]
        return f"{text} {details}" if fits else f"{text}\n      {details}"

    def _summary(self) -> str:
        """Describes the array in one line, without its values."""
        return f"Array({self._details()})"

    def _details(self) -> str:
        notes = ", unpacked" * (not self.packed) + ", tiled" * bool(self.tiling)
        return f"{self.dtype.name}, shape={self.shape}, {printing.location(self)}{notes}"

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise InvalidTypeError(
            "an Array is not converted to a NumPy array implicitly", "use dequantize, to_numpy or codes"
        )

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidTypeError("len: the array has no dimensions")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[i] for i in range(len(self)))

    def __eq__(self, other: object) -> Any:
        return _compare("==", operator.eq, self, other)

    def __ne__(self, other: object) -> Any:
        return _compare("!=", operator.ne, self, other)

    def __contains__(self, value: object) -> bool:
        found = self == value
        return bool(found if isinstance(found, bool) else found.any())

    def __bool__(self) -> bool:
        if self.size != 1:
            raise InvalidValueError(
                f"bool: an Array of shape {self.shape} has no single truth value", "use (a != 0).any() or a.size"
            )
        return bool(_values(self).item())

    def __float__(self) -> float:
        return self._only_value("float")

    def __int__(self) -> int:
        return int(self._only_value("int"))

    def _only_value(self, operation: str) -> float:
        if self.size != 1:
            raise InvalidValueError(
                f"{operation}: an Array of shape {self.shape} has {self.size} values", "index one, or use tolist"
            )
        return float(_exact_values(self).item())

    def __hash__(self) -> int:
        """A scalar hashes as the number that it equals. Any other array hashes by identity, as a torch tensor does."""
        if self.shape or math.isnan(value := _values(self).item()):
            return object.__hash__(self)
        return hash(value)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The number of bytes stored, including padding."""
        return math.prod((self._peek("data") if self.framework == "jax" else self.data).shape)

    @property
    def device(self) -> str:
        """The device that holds the bytes: "cpu" or "cuda:N"."""
        return frameworks.device_of(self.data)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape with its axes in storage order. A scalar has (1,)."""
        return swap_last(self.shape) if self.transposed else self.shape or (1,)

    @property
    def T(self) -> Array:
        """A view with the last two axes swapped. It copies nothing."""
        if self.ndim < 2:
            return self
        shape = swap_last(self.shape)
        if self.framework == "jax" and "data" not in self.__dict__:
            return from_leaf(self._peek("data"), self.dtype, shape, self.packed, not self.transposed, self.tiling)
        return Array(self.data, self.dtype, shape, self.packed, not self.transposed, self.tiling, self.framework)

    def __getitem__(self, index: Any) -> Array:
        """Indexes as NumPy does. Integers and slices share memory unless they cut or reorder packed bytes."""
        entries = basic_index("Array", index, self.shape)
        if entries is not None and (data := self._view(entries)) is not None:
            shape = tuple(len(entry) for entry in entries if isinstance(entry, range))
            return replace(self, data=data, shape=shape)
        try:
            codes = select(logical_codes(self), index)
        except IndexError as error:
            raise InvalidIndexError(f"Array: cannot index shape {self.shape} with {index!r}: {error}") from error
        return from_logical(codes, self.dtype, self.framework, self.packed)

    def _view(self, entries: list[int | range]) -> Buffer | None:
        """Returns the stored bytes that `entries` select, or None if that would need unpacking."""
        if not entries or not isinstance(entries[-1], range):
            return None
        if self.transposed or self.tiling:
            whole = entries[-2:] == [range(length) for length in self.shape[-2:]]
            return take_ranges(self.data, entries[:-2]) if whole else None
        columns, bits = entries[-1], self.dtype.bits if self.packed else 8
        if columns.step != 1 or columns.start * bits % 8 or (columns.stop * bits % 8 and columns.stop < self.shape[-1]):
            return None
        start = columns.start * bits // 8
        n_bytes = self.dtype.row_bytes(len(columns), self.packed)
        return take_ranges(self.data, [*entries[:-1], range(start, start + n_bytes)])

    def reshape(self, *shape: int | Sequence[int]) -> Array:
        """Returns the same elements in another shape, in row-major order. One length may be -1.

        It shares memory if the array is contiguous, unless it must move the ends of rows that end mid-byte.
        """
        asked = shape[0] if len(shape) == 1 else shape
        try:
            lengths = np.broadcast_to(np.uint8(0), self.shape).reshape(*shape).shape  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:
            raise InvalidValueError(
                f"reshape: an Array of shape {self.shape} cannot take the shape {asked}",
                f"pass integers whose product is {self.size}, or -1 for one of them",
            ) from error
        *leading, columns = lengths or (1,)
        old, bits = self.stored_shape[-1], self.dtype.bits if self.packed else 8
        if self.transposed or self.tiling or (columns != old and (columns * bits % 8 or old * bits % 8)):
            return from_logical(logical_codes(self).reshape(lengths), self.dtype, self.framework, self.packed)
        data = self.data.reshape(*leading, self.dtype.row_bytes(columns, self.packed))
        return replace(self, data=data, shape=lengths)

    def tolist(self) -> Any:
        """Returns the values as nested lists of Python floats, or as one float if the array has no axes."""
        return _exact_values(self).tolist()

    def item(self) -> float:
        """Returns the value of an array that has one element, as a Python float. `float(array)` does the same."""
        return self._only_value("item")

    def codes(self) -> Any:
        """Returns a new uint8 array with each element's bit pattern."""
        # The extra axis keeps NumPy from making a scalar.
        return frameworks.from_buffer(
            (logical_codes(self)[None] & ((1 << self.dtype.bits) - 1))[0, ...], self.framework
        )

    def tobytes(self) -> bytes:
        """Returns the elements in row-major order, as one little-endian bit stream if they are packed.

        A tiled array returns its stored bytes.
        """
        data = self.data
        if not self.tiling and (self.transposed or (self.packed and self.stored_shape[-1] * self.dtype.bits % 8)):
            data = logical_codes(self).reshape(-1)
            data = dispatch.pack(data, self.dtype) if self.packed else data
        return bytes(frameworks.as_numpy(data).tobytes())

    def pack(self) -> Array:
        """Returns the same elements, bit-packed."""
        return self if self.packed else arrange(self, True, self.transposed, self.tiling)

    def unpack(self) -> Array:
        """Returns the same elements, stored one per byte."""
        return arrange(self, self.dtype.bits == 8, self.transposed, self.tiling)

    def to(self, device: object) -> Array:
        """Returns the array on "cpu", "cuda" or "cuda:N". After a move to a GPU, its framework is torch."""
        data = frameworks.move(self.data, device)
        if frameworks.device_of(data) == self.device:
            return self
        if frameworks.on_gpu(data):
            return replace(self, data=data, framework="torch")
        return with_framework(replace(self, data=data), "numpy" if self.framework == "cupy" else self.framework)

    def to_numpy(self, *, copy: bool | None = None) -> Any:
        """Returns a NumPy array of the ml_dtypes type, with one element per byte.

        A tiled array keeps its stored order and shape.

        Args:
            copy: True always copies, False raises `ExchangeError` rather than copy, and None copies only if it must.
        """
        return exports.to_numpy(self, copy)

    def to_torch(self, *, copy: bool | None = None) -> Any:
        """Returns a tensor of torch's narrow dtype, with FP4 paired along stored rows. `copy` is as in `to_numpy`."""
        return exports.to_torch(self, copy)

    def to_jax(self, *, copy: bool | None = None) -> Any:
        """Returns a JAX array of the narrow dtype. `copy` is as in `to_numpy`."""
        return exports.to_jax(self, copy)

    def paired(self, *, copy: bool | None = None) -> View:
        """Returns FP4 as a DLPack producer with two lanes, the form that torch accepts. Its shape counts bytes."""
        return View(exports.pairs("paired", self, copy), exports.FP4_PAIRS)

    def _memory(self) -> Buffer:
        return self.data

    def _export(self, device: str | None, may_pad: bool, copy: bool | None) -> Export:
        return exports.to_dlpack(self.to(device) if device else self, may_pad, copy)

    def _to_leaf(self, value: Buffer) -> Any:
        return frameworks.from_buffer(value, self.framework)

    def _from_leaf(self, leaf: Any) -> Buffer:
        return frameworks.to_buffer("Array", leaf)[0]

    @classmethod
    def _unflatten(cls, context: Context, children: Iterable[Any]) -> Self:
        (leaf,), spec = children, context[1][0][1]
        array = cls._hold(context, leaf, None)
        if spec and (change := axes_change(leaf, spec)) and not is_ambiguous(spec[0], change, array._n_fixed_axes()):
            return cls._hold(context, leaf, change)
        return array

    @classmethod
    def _hold(cls, context: Context, leaf: Any, change: AxesChange | None) -> Self:
        """Returns the array of `context` around an unread leaf, with `change` applied to its shape."""
        array = super()._unflatten(context, [leaf])
        array.__dict__["framework"] = frameworks.name_of(leaf)
        if change and len(array.shape) > len(change.lost):
            leaves = {"data": (leaf, (tuple(leaf.shape), "uint8"))}
            array.__dict__.update(shape=change.apply(array.shape), _leaves=leaves, _context=context)
        return array

    def _n_fixed_axes(self) -> int:
        """Returns how many of the last axes of the stored bytes are not plain axes of the array."""
        return 2 if self.transposed or self.tiling else int(self.packed and self.dtype.bits < 8)


@in_default_modes
def _values(array: Array) -> Buffer:
    """Returns the values as float32, which holds every narrow value exactly."""
    from narrowfloat.backends.reference.elements import values_of  # here, to keep `import narrowfloat` fast

    codes = logical_codes(array)[None]  # the extra axis stops NumPy from returning a scalar
    table = frameworks.move_like(values_of(array.dtype), codes)
    return table[codes if buffers.is_numpy(codes) else codes.int()][0, ...]


@in_default_modes
def _exact_values(array: Array) -> Buffer:
    """Returns the values as float64 in NumPy. E8M0's smallest is then normal, so that no thread flushes it to zero."""
    return frameworks.as_numpy(_values(array)).astype(np.float64)


@in_default_modes
def _compare(operation: str, compare: Callable[[Any, Any], Any], array: Array, other: Any) -> Any:
    """Compares element by element. The result is in the framework of `array`."""
    if isinstance(other, Array):
        other = _values(other)
    elif isinstance(other, Node) or not is_numeric(other):
        return NotImplemented
    elif not isinstance(other, int | float | complex):
        other, framework = frameworks.to_buffer(operation, other)
        narrow = narrow_view(other, framework)
        other = buffers.copy(other) if narrow is None else _values(narrow)
    values = _values(array)
    if hasattr(other, "shape"):
        try:
            np.broadcast_shapes(array.shape, tuple(other.shape))
        except ValueError:
            raise InvalidValueError(
                f"{operation}: the shapes {array.shape} and {tuple(other.shape)} do not broadcast", "reshape one"
            ) from None
        other = frameworks.move_like(other, values)
    result = compare(values, other)
    return result if isinstance(result, np.generic) else frameworks.from_buffer(result, array.framework)


def is_numeric(value: object) -> bool:
    """Returns whether `value` is a number or an array, rather than something unrelated such as None or a string."""
    return isinstance(value, Number | list | tuple) or (hasattr(value, "shape") and not isinstance(value, str))


def from_leaf(
    leaf: Any,
    dtype: DType,
    shape: tuple[int, ...],
    packed: bool = True,
    transposed: bool = False,
    tiling: Tiling | None = None,
) -> Array:
    """Returns the array whose stored bytes are a pytree's leaf. It does not read the leaf, which may be traced."""
    spec = tuple(leaf.shape), "uint8"
    return Array._unflatten(((dtype, shape, packed, transposed, tiling), (("data", spec),)), [leaf])


def narrow_view(buffer: Buffer, framework: str) -> Array | None:
    """Views `buffer` as an `Array`. Returns None if its dtype is not narrow."""
    dtype, shape = frameworks.dtype_of(buffer), tuple(buffer.shape)
    if dtype and dtype.is_narrow:
        data = frameworks.view(buffer, "uint8")
        return Array(data if shape else data[None], dtype, shape, dtype.bits == 8, framework=framework)
    if dtype or frameworks.dtype_name(buffer) != exports.FP4_PAIRS:
        return None
    # Torch does not record which axis holds the pairs. A transposed view has them along its contiguous one.
    transposed = len(shape) > 1 and buffer.stride(-1) != 1 and buffer.stride(-2) == 1
    data = frameworks.view(buffer.swapaxes(-1, -2) if transposed else buffer.reshape(shape or 1), "uint8")
    array = Array(data, float4_e2m1fn, (*data.shape[:-1], 2 * data.shape[-1]), framework=framework)
    return array.T if transposed else array


def narrow_dtype(operation: str, spec: DTypeLike, packed: bool) -> tuple[DType, bool]:
    """Returns the dtype and whether it is packed. A name such as `float4_e2m1_unpacked` overrides the default."""
    if isinstance(spec, Scheme) or str(spec).lower() in SCHEMES:
        raise InvalidValueError(f"{operation}: '{spec}' is a scheme, with scales", "use quantize, or pass a dtype")
    dtype, spelled = parse_dtype(operation, spec)
    if not dtype.is_narrow:
        raise InvalidValueError(
            f"{operation}: {dtype} is not a narrow dtype", "choose FP8, FP6 or FP4, such as 'e4m3fn'"
        )
    if spelled and not packed:
        raise InvalidValueError(f"{operation}: {spec} is packed, but packed=False", f"pass {dtype.name!r} instead")
    return dtype, dtype.bits == 8 or (bool(packed) if spelled is None else spelled)


def swap_last(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])


def from_logical(codes: Buffer, dtype: DType, framework: str, packed: bool) -> Array:
    """Returns the row-major array that has these codes."""
    shape = tuple(codes.shape)
    rows = codes if shape else codes[None]
    return Array(
        dispatch.pack(rows, dtype) if packed else buffers.contiguous(rows), dtype, shape, packed, framework=framework
    )


def plain_rows(array: Array) -> Buffer:
    """Returns the stored rows, with any tiling undone."""
    if array.tiling is None:
        return array.data
    rows, columns = array.stored_shape[-2:]
    return untile(array.data, array.tiling, rows, array.dtype.row_bytes(columns, array.packed))


def logical_codes(array: Array) -> Buffer:
    """Returns one byte per element, in `array.shape`. The result may share memory and may be strided."""
    rows = plain_rows(array)
    codes = dispatch.unpack(rows, array.dtype, array.stored_shape[-1]) if array.packed else rows
    return codes.swapaxes(-1, -2) if array.transposed else codes if array.shape else codes.reshape(())


def arrange(array: Array, packed: bool, transposed: bool, tiling: Tiling | None) -> Array:
    """Returns the same elements with this packing, order and tiling."""
    if (packed, transposed, tiling) == (array.packed, array.transposed, array.tiling):
        return array
    if (packed, transposed) == (array.packed, array.transposed):
        rows = plain_rows(array)
    else:
        rows = from_logical(logical_codes(array.T if transposed else array), array.dtype, array.framework, packed).data
    return replace(array, data=tile(rows, tiling), packed=packed, transposed=transposed, tiling=tiling)


def with_framework(array: Array, framework: str) -> Array:
    return replace(array, data=frameworks.to_storage(array.data, framework), framework=framework)


def _check_shape(shape: Any) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, shape if hasattr(shape, "__iter__") else (shape,)))
    except TypeError:
        lengths = (-1,)
    if any(length < 0 for length in lengths):
        raise InvalidValueError(f"from_bytes: shape is {shape!r}", "pass a tuple of lengths, none negative")
    return lengths
