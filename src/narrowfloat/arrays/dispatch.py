"""Runs the back ends on buffers of any rank, framework and device."""

import math
from collections.abc import Callable
from typing import NamedTuple

from narrowfloat import backends, torch_internals
from narrowfloat.arrays import frameworks
from narrowfloat.backends import buffers
from narrowfloat.backends.interface import Backend, Buffer
from narrowfloat.formats.dtypes import DType


class BackendAdapter(NamedTuple):
    """A back end, and the conversions between the caller's buffers and its own."""

    backend: Backend
    uses_torch: bool
    origin: Buffer

    def send(self, buffer: Buffer) -> Buffer:
        """Returns `buffer` as the back end takes it: contiguous, and in NumPy or on the device of `origin`."""
        if self.uses_torch:
            return frameworks.as_torch(frameworks.move_like(buffer, self.origin)).contiguous()
        return buffers.contiguous(frameworks.as_numpy(buffer))

    def receive(self, buffer: Buffer) -> Buffer:
        """Returns the back end's result as the same kind of buffer as `origin`, on its device."""
        return frameworks.move_like(buffer, self.origin)


def adapter_for(buffer: Buffer) -> BackendAdapter:
    """Chooses the back end that computes on `buffer`."""
    name = backends.choose(frameworks.on_gpu(buffer))
    if name == "gpu" and not buffers.is_numpy(buffer):  # on the host, `as_numpy` refuses it
        torch_internals.refuse_jit_trace("reading a tensor")
    return BackendAdapter(backends.load(name), name == "gpu", buffer)


def map_rows(
    buffer: Buffer,
    columns: int,
    out: DType | None,
    kernel: Callable[[BackendAdapter, Buffer], Buffer],
    flat: bool = False,
) -> Buffer:
    """Applies `kernel` to `buffer` viewed as a matrix, or as one row if `flat`.

    Each row of `buffer` gives `columns` items of the dtype `out`, or bytes if `out` is None.
    """
    shape = (*buffer.shape[:-1], columns)
    if 0 in shape:
        return buffers.full(buffer, shape, 0, out)
    adapter = adapter_for(buffer)
    matrix = adapter.send(buffer).reshape(1 if flat else math.prod(shape[:-1]), -1)
    return adapter.receive(kernel(adapter, matrix)).reshape(shape)


def pack(codes: Buffer, dtype: DType) -> Buffer:
    """Packs codes [..., columns] into rows of bytes."""
    if dtype.bits == 8:
        return buffers.contiguous(codes)
    return map_rows(
        codes, dtype.row_bytes(codes.shape[-1]), None, lambda adapter, rows: adapter.backend.pack(rows, dtype.bits)
    )


def unpack(data: Buffer, dtype: DType, columns: int) -> Buffer:
    """Unpacks rows of bytes into codes [..., columns]."""
    if dtype.bits == 8:
        return data
    return map_rows(data, columns, None, lambda adapter, rows: adapter.backend.unpack(rows, dtype.bits, columns))
