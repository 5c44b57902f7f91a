"""The logical tensors of a checkpoint, in which a quantized weight and its scales count as one."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowfloat.arrays.array import Array, narrow_view
from narrowfloat.checkpoints.containers.interface import FLOATS, NUMPY_DTYPES, Tensor, TensorSpec
from narrowfloat.checkpoints.global_scales import GlobalScale, ScaleConvention
from narrowfloat.formats.schemes import Scheme
from narrowfloat.formats.transforms import Hadamard


@dataclass(frozen=True, slots=True)
class Entry:
    """Describes a checkpoint's tensor without reading its data. A quantized weight and its scales are one entry.

    Attributes:
        dtype: The name of the element dtype, or "blob" for bytes of unknown meaning.
        shape: The logical shape, in elements.
        parts: The names of the stored tensors that hold it.
        nbytes: The total size of those tensors.
        read: Returns the value as a `Quantized`, an `Array` or an ordinary array, held in NumPy.
        scheme: The quantization scheme, or None if the value is not a `Quantized`.
        axis: The quantized axis.
        layout: The memory layout, as in `Quantized.layout`.
        transform: The transform that was applied before quantizing, if any.
        per_matrix: Whether stacked experts have one global scale each, rather than one for the whole stack.
        activations: The scheme for the module's input, if that is to be quantized.
        factor: Returns the global scale as it is stored. For an entry that is itself a scale, it returns its values.
        form: The scale convention of `factor`: "multiplier", "divisor" or "amax".
        chunks: For a weight that is stored as integers and read as float32, yields its values a few rows at a time.
    """

    dtype: str
    shape: tuple[int, ...]
    parts: tuple[str, ...]
    nbytes: int
    read: Callable[[], Any] = field(repr=False)
    scheme: Scheme | None = None
    axis: int = -1
    layout: str = "plain"
    transform: Hadamard | None = None
    per_matrix: bool = False
    activations: Scheme | None = None
    factor: Callable[[], GlobalScale] | None = field(default=None, repr=False)
    form: ScaleConvention = "multiplier"
    chunks: Callable[[], Iterator[NDArray[np.float32]]] | None = field(default=None, repr=False)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)


def dtype_name(spec: TensorSpec) -> str:
    if spec.opaque:
        return "blob"
    return FLOATS[spec.dtype].name if spec.dtype in FLOATS else NUMPY_DTYPES[spec.dtype].name


def plain_entry(name: str, tensor: Tensor) -> Entry:
    """Returns the entry for a stored tensor that is loaded as it is."""
    return Entry(dtype_name(tensor.spec), tensor.spec.shape, (name,), tensor.spec.nbytes, partial(_read, tensor))


def decoded_entry(
    shape: tuple[int, ...], parts: tuple[str, ...], nbytes: int, chunks: Callable[[], Iterator[NDArray[np.float32]]]
) -> Entry:
    """Returns the entry for a weight that is stored as integers. It reads as float32, and converts to any float."""
    return Entry("float32", shape, parts, nbytes, partial(_join, shape, chunks), chunks=chunks)


def _join(shape: tuple[int, ...], chunks: Callable[[], Iterator[NDArray[np.float32]]]) -> NDArray[np.float32]:
    values, start = np.empty(math.prod(shape), np.float32), 0
    for chunk in chunks():
        values[start : start + chunk.size] = chunk.reshape(-1)
        start += chunk.size
    return values.reshape(shape)


def _read(tensor: Tensor) -> Any:
    if tensor.spec.dtype not in NUMPY_DTYPES:
        return Array.from_bytes(tensor.data, FLOATS[tensor.spec.dtype], tensor.spec.shape)
    values = tensor.to_numpy()
    array = narrow_view(values, "numpy")
    return values if array is None else array
