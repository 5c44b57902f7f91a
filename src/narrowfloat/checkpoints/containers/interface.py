"""The types that all containers share."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from narrowfloat.checkpoints.containers import mapping
from narrowfloat.formats.spellings import SAFETENSORS_NAMES

FLOATS = {name: dtype for dtype, name in SAFETENSORS_NAMES.items()}
NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    **{name: dtype.numpy for name, dtype in FLOATS.items() if dtype.bits >= 8},
    **{f"{kind}{bits}": np.dtype(f"{kind.lower()}{bits // 8}") for kind in "IU" for bits in (8, 16, 32, 64)},
    "BOOL": np.dtype(np.bool_),
    "C64": np.dtype(np.complex64),
}
BITS = {name: 8 * dtype.itemsize for name, dtype in NUMPY_DTYPES.items()} | {
    name: dtype.bits for name, dtype in FLOATS.items()
}
DTYPE_NAMES = {dtype.name: name for table in (NUMPY_DTYPES, FLOATS) for name, dtype in table.items()}
MAX_DIMENSIONS = 64  # NumPy's limit

Data = NDArray[Any] | Iterable[NDArray[Any]]
"""A tensor's data: one row-major array, or consecutive chunks."""


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """The dtype and shape of a stored tensor.

    Attributes:
        dtype: The name that safetensors uses, in any container. It is a key of `BITS`.
        shape: The shape in elements, whether or not they are packed.
        opaque: Whether the tensor is raw U8 bytes that encode something else. ExecuTorch stores those as a blob.
    """

    dtype: str
    shape: tuple[int, ...]
    opaque: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * BITS[self.dtype] // 8


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """A tensor in a mapped file. Nothing is read until its bytes are used.

    Attributes:
        order: The axes as they are stored, outermost first, if that is not row-major.
    """

    spec: TensorSpec
    file: NDArray[np.uint8] = field(repr=False)
    start: int
    order: tuple[int, ...] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the tensor's position in the file rather than its data. The other process maps the file itself."""
        return _find_again, (mapping.version_of(self.file), self.spec, self.start, self.order)

    @property
    def data(self) -> NDArray[np.uint8]:
        """The stored bytes."""
        mapping.check_whole(self.file)
        return self.file[self.start : self.start + self.spec.nbytes]

    def to_numpy(self) -> NDArray[Any]:
        """Returns the values, whose dtype must be a byte or wider. They are copied only if they are misaligned."""
        shape, values = self.spec.shape, self.data.view(NUMPY_DTYPES[self.spec.dtype])
        if not values.flags.aligned:
            values = values.copy()
        if self.order is None:
            return values.reshape(shape)
        return values.reshape([shape[axis] for axis in self.order]).transpose(np.argsort(self.order))


@dataclass(frozen=True)
class File:
    """An opened file.

    Attributes:
        tensors: The tensors, in stored order.
        inputs: The inputs of an ExecuTorch program.
        external: The constants that an ExecuTorch program looks up in another file.
    """

    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    inputs: dict[str, TensorSpec] = field(default_factory=dict)
    external: dict[str, TensorSpec] = field(default_factory=dict)


class Writer(Protocol):
    """Writes a new file. Its tensors are declared first, and then written one at a time in any order.

    Use it as a context manager; leaving it normally checks that no tensor was left out.
    """

    def __init__(self, path: Path, specs: Mapping[str, TensorSpec], metadata: Mapping[str, str]) -> None: ...

    def __enter__(self) -> Self: ...

    def write(self, name: str, data: Data) -> None:
        """Stores `data` as the tensor `name`."""

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None: ...


def _find_again(version: mapping.FileVersion, spec: TensorSpec, start: int, order: tuple[int, ...] | None) -> Tensor:
    return Tensor(spec, mapping.map_again(version), start, order)
