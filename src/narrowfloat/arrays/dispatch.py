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
    """A back end, and the way to and from the buffers that it works on."""

    backend: Backend
    uses_torch: bool
    origin: Buffer

    def send(self, buffer: Buffer) -> Buffer:
        if self.uses_torch:
            return frameworks.as_torch(frameworks.move_like(buffer, self.origin)).contiguous()
        return buffers.contiguous(frameworks.as_numpy(buffer))

    def receive(self, buffer: Buffer) -> Buffer:
        return frameworks.move_like(buffer, self.origin)


def adapter_for(buffer: Buffer) -> BackendAdapter:
    """How to compute on `buffer`. Results come back as its kind of buffer, on its device."""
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
    """Applies `kernel` to `buffer` seen as a matrix, or if `flat` as one row. Each row gives `columns` items of `out`.

    `out` is None for bytes.
    """
    shape = (*buffer.shape[:-1], columns)
    if 0 in shape:
        return buffers.full(buffer, shape, 0, out)
    adapter = adapter_for(buffer)
    matrix = adapter.send(buffer).reshape(1 if flat else math.prod(shape[:-1]), -1)
    return adapter.receive(kernel(adapter, matrix)).reshape(shape)


def pack(codes: Buffer, dtype: DType) -> Buffer:
    """Codes [..., columns] to packed rows."""
    if dtype.bits == 8:
        return buffers.contiguous(codes)
    return map_rows(
        codes, dtype.row_bytes(codes.shape[-1]), None, lambda adapter, rows: adapter.backend.pack(rows, dtype.bits)
    )


def unpack(data: Buffer, dtype: DType, columns: int) -> Buffer:
    """Packed rows to codes [..., columns]."""
    if dtype.bits == 8:
        return data
    return map_rows(data, columns, None, lambda adapter, rows: adapter.backend.unpack(rows, dtype.bits, columns))
