"""A checkpoint's tensors as their users think of them: a weight and its scales are one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from narrowfloat.arrays.array import Array, narrow_view
from narrowfloat.checkpoints.containers.interface import FLOATS, NUMPY_DTYPES, Tensor, TensorSpec
from narrowfloat.checkpoints.global_scales import GlobalScale, ScaleConvention
from narrowfloat.formats.schemes import Scheme
from narrowfloat.formats.transforms import Hadamard


@dataclass(frozen=True, slots=True)
class Entry:
    """What the headers say of one tensor.

    Attributes:
        dtype: the name of the elements' dtype, or "blob" for bytes of unknown meaning.
        parts: the names of the stored tensors that make it up.
        nbytes: the size of those.
        read: gives a `Quantized`, an `Array` or an ordinary array, held in NumPy.
        scheme: None unless it is a `Quantized`, as for the four attributes after it.
        per_matrix: whether a scale that would span the tensor is one for each expert instead.
        activations: how the module's input is meant to be quantized, if it is.
        factor: gives its tensor scale (or its own values, if it is a scale) in the `form` that the files have.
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

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def dtype_name(spec: TensorSpec) -> str:
    if spec.opaque:
        return "blob"
    return FLOATS[spec.dtype].name if spec.dtype in FLOATS else NUMPY_DTYPES[spec.dtype].name


def plain_entry(name: str, tensor: Tensor) -> Entry:
    """A stored tensor that stands for itself."""
    return Entry(dtype_name(tensor.spec), tensor.spec.shape, (name,), tensor.spec.nbytes, partial(_read, tensor))


def _read(tensor: Tensor) -> Any:
    if tensor.spec.dtype not in NUMPY_DTYPES:
        return Array.from_bytes(tensor.data, FLOATS[tensor.spec.dtype], tensor.spec.shape)
    values = tensor.to_numpy()
    array = narrow_view(values, "numpy")
    return values if array is None else array
