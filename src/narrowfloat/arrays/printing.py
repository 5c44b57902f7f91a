"""Formats the values of an `Array` or a `Quantized`. It reads only the bytes that it shows, in any layout."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from narrowfloat import torch_internals
from narrowfloat.arrays import frameworks
from narrowfloat.arrays.pytrees import Node
from narrowfloat.backends.float_modes import in_default_modes
from narrowfloat.backends.interface import Buffer
from narrowfloat.errors import Error
from narrowfloat.formats.layouts import COLUMN, ROW

if TYPE_CHECKING:
    from narrowfloat.arrays.array import Array
    from narrowfloat.arrays.quantized import Quantized

_CORNER = 36  # a `Quantized` with more values than this is shortened
_MOST_VALUES = 100_000  # NumPy never shortens short axes, however many there are


class _Unreadable(Exception):
    """The bytes do not exist, or reading them would disturb a trace."""


def location(array: Array) -> str:
    """Says where the bytes are, or else what stands in for them."""
    try:
        data = array._peek("data")
    except Error:
        data = None
    if isinstance(data, np.ndarray) or frameworks.name_of(data) == "torch":
        return f"device={frameworks.device_of(data)!r}"
    if frameworks.name_of(data) == "jax" and _has_jax_memory(data):
        names = {"cpu" if each.platform == "cpu" else str(each) for each in data.devices()}
        return f"device={', '.join(sorted(names))!r}"
    return f"leaf={type(array._flatten()[0][0]).__name__}"


def format_array(array: Array, prefix: str) -> str | None:
    """Formats the values as NumPy does after `prefix`. Returns None if they cannot be read."""
    return _format(array.shape, lambda indices: _values(array, indices), prefix, math.inf)


def format_quantized(q: Quantized) -> str | None:
    """Formats the corners of the dequantized values. Returns None if they cannot be read."""
    return _format(q.shape, lambda indices: _scaled_values(q, indices), "", _CORNER)


@in_default_modes
@np.errstate(all="ignore")
def _format(shape: tuple[int, ...], read: Callable[[list[Buffer]], Buffer], prefix: str, limit: float) -> str | None:
    if not all(isinstance(length, Integral) for length in shape):  # comparing a symbolic length would constrain it
        return None
    if 0 in shape:
        return "[]"
    options = np.get_printoptions()
    edge, is_shortened = options["edgeitems"], math.prod(shape) > min(options["threshold"], limit)
    # A shortened axis keeps one entry between its edges, which NumPy replaces with "...".
    indices = [np.r_[: edge + 1, n - edge : n] if is_shortened and n > 2 * edge else np.arange(n) for n in shape]
    if is_shortened and math.prod(map(len, indices)) > _MOST_VALUES:
        return None
    try:
        values = read(indices or [np.arange(1)]).reshape([len(index) for index in indices])
    except (Error, _Unreadable):
        return None
    return np.array2string(values, separator=", ", prefix=prefix, threshold=0 if is_shortened else sys.maxsize)


def _scaled_values(q: Quantized, indices: list[Buffer]) -> Buffer:
    """Returns the values at every combination of these indices, one array of which belongs to each axis."""
    from narrowfloat.backends.reference.hadamard import hadamard  # here, to keep `import narrowfloat` fast

    shape, wanted, indices = q.shape or (1,), indices[q.axis], list(indices)
    if q.transform:  # it is undone on whole runs
        runs = np.add.outer(np.unique(wanted - wanted % q.transform.size), np.arange(q.transform.size))
        indices[q.axis] = runs[runs < shape[q.axis]]
    elements = _values(q.elements, indices)

    sides, counts = q.scheme.block_shape(len(shape), q.axis), q.scales.shape or (1,)
    blocks = [index // (side or n) for index, side, n in zip(indices, sides, shape, strict=True)]
    if q.scheme.block == (None, None) and q.axis >= -2:  # each matrix may have its own scale
        blocks[:-2] = [index % count for index, count in zip(indices[:-2], counts, strict=False)]
    if q.scheme.signed_scales:
        blocks[q.axis] = 2 * blocks[q.axis]
    scales = _values(q.scales, blocks)
    if q.scheme.signed_scales:
        blocks[q.axis] = blocks[q.axis] + 1
        scales = np.where(np.signbit(elements), _values(q.scales, blocks), scales)
    if (t := q.tensor_scale) is not None:
        scales = scales * (_values(t, indices[:-2])[..., None, None] if t.shape else _values(t, []))

    if not q.transform:
        return elements * scales
    values = hadamard(elements * scales, q.transform, q.axis, inverse=True)
    return values.take(np.searchsorted(indices[q.axis], wanted), q.axis)


def _values(part: Any, indices: Sequence[Buffer]) -> Buffer:
    """Returns the float32 values of an `Array`, or of a framework's array, at every combination of the indices."""
    from narrowfloat.backends.reference.elements import values_of

    if not isinstance(part, Node):
        return _gather(part, np.ix_(*indices) if part.shape else ()).astype(np.float32)
    array: Any = part
    data, index = array._peek("data"), list(np.ix_(*indices))
    if array.transposed:
        index[-2:] = index[-1], index[-2]
    bits = array.dtype.bits if array.packed else 8
    start = index[-1] * bits
    low, high = (_stored_bytes(array, data, [*index[:-1], bit // 8]) for bit in (start, start + bits - 1))
    return values_of(array.dtype)[(low | high << 8) >> start % 8 & 255]


def _stored_bytes(array: Array, data: Any, index: list[Buffer]) -> Buffer:
    """Reads the bytes that would be at `index` without a tiling."""
    if tiling := array.tiling:
        at, (height, width), n_columns = (index[-2] * tiling.repeat, index[-1]), tiling.tile, data.shape[-1]
        offset = at[ROW] // height * height * n_columns + at[COLUMN] // width * height * width
        offset = offset + sum(at[axis] // step % base * stride for axis, step, base, stride in tiling.terms)
        index[-2:] = divmod(offset, n_columns)
    return _gather(data, index).astype(np.int64)


def _gather(source: Any, index: Sequence[Buffer]) -> Buffer:
    """Returns `source[index]` in NumPy. A device sends only those items."""
    index = tuple(index)
    if frameworks.name_of(source) == "jax":
        if not _has_jax_memory(source):
            raise _Unreadable
        if [each.platform for each in source.devices()] != ["cpu"]:
            with sys.modules["jax"].ensure_compile_time_eval():
                return np.asarray(source[index])
    elif frameworks.name_of(source) == "torch" and (torch_internals.may_intercept() or not _has_torch_memory(source)):
        raise _Unreadable
    buffer = frameworks.to_buffer("repr", source)[0]
    if frameworks.on_gpu(buffer):
        return frameworks.as_numpy(buffer[tuple(frameworks.as_torch(each).to(buffer.device) for each in index)])
    return np.asarray(frameworks.as_numpy(buffer)[index])


def _has_jax_memory(x: Any) -> bool:
    return not frameworks.is_instance(x, "jax.core", "Tracer") and not x.is_deleted() and x.is_fully_addressable


def _has_torch_memory(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or len(torch_internals.wrapper_chain(tensor)) > 1:
        return False
    return bool(tensor.untyped_storage().nbytes()) and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
