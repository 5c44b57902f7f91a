"""Implements the array API standard's `__dlpack__` for anything that is held in a buffer."""

import sys
from typing import Any, NamedTuple

from narrowfloat.arrays import _dlpack, capsules, frameworks
from narrowfloat.arrays.capsules import Device, Type
from narrowfloat.backends import buffers
from narrowfloat.backends.interface import Buffer
from narrowfloat.errors import ExchangeError


class Export(NamedTuple):
    """The fields of a capsule that describes `buffer`. Strides count items, and none is negative."""

    buffer: Buffer
    type: Type
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    flags: int


class Producer:
    """Implements the DLPack protocol for a subclass that defines `_memory` and `_export`."""

    def _memory(self) -> Buffer:
        raise NotImplementedError

    def _export(self, device: str | None, may_pad: bool, copy: bool | None) -> Export:
        """Describes the memory, after moving it to any `device` and copying it if `copy` or DLPack demands."""
        raise NotImplementedError

    def __dlpack_device__(self) -> Device:
        return _device(self._memory())

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Returns a capsule that describes the memory.

        Args:
            stream: The consumer's stream, which is made to wait for torch's current stream. -1 skips the wait.
            max_version: The newest DLPack that the consumer reads. The capsule is versioned from (1, 0), and unpacked
                FP6 and FP4 can be shared from (1, 1).
            dl_device: The device on which the consumer wants the memory.
            copy: True always copies, False raises `ExchangeError` rather than copy, and None copies only if it must.
        """
        version, target = tuple(max_version or ()), None
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            target = _device_name(dl_device)
            frameworks.check_may_copy("__dlpack__", copy, f"the memory is not on {target}")
        export = self._export(target, version >= capsules.VERSION, None if target else copy)
        device = _device(export.buffer)
        if device != capsules.HOST:
            _make_wait(stream, device)
        elif stream not in (None, -1) and target is None:
            raise ExchangeError(f"__dlpack__: stream is {stream!r}, but the memory is on the CPU", "pass None")
        flags = None
        if version >= (1,):
            flags = export.flags | capsules.IS_COPIED * bool(target)
            flags |= 0 if flags & capsules.IS_COPIED else capsules.READ_ONLY
        address = frameworks.address(export.buffer)
        return _dlpack.produce(export.buffer, address, device, export.type, export.shape, export.strides, flags)


class View(Producer):
    """A DLPack producer that presents a buffer's items as `name`, a dtype of the same width."""

    def __init__(self, buffer: Buffer, name: str) -> None:
        self._buffer, self._name = buffer, name

    def __repr__(self) -> str:
        return f"<DLPack producer of {self._name}, shape={tuple(self._buffer.shape)}>"

    def _memory(self) -> Buffer:
        return self._buffer

    def _export(self, device: str | None, may_pad: bool, copy: bool | None) -> Export:
        buffer, copied = self._buffer, bool(copy)
        if device:
            buffer = frameworks.move(buffer, device)
        if frameworks.strides(buffer) is None:
            frameworks.check_may_copy("__dlpack__", copy, frameworks.UNSUPPORTED_STRIDES)
            copied = True
        buffer = buffers.copy(buffer) if copied else buffer
        strides = frameworks.strides(buffer) or ()
        return Export(buffer, capsules.type_of(self._name), tuple(buffer.shape), strides, capsules.IS_COPIED * copied)


def _device(buffer: Buffer) -> Device:
    if not frameworks.on_gpu(buffer):
        return capsules.HOST
    return capsules.gpu_type(sys.modules["torch"]), buffer.get_device()


def _device_name(device: tuple[int, int]) -> str:
    kind, index = device
    if (kind, index) == capsules.HOST:
        return "cpu"
    if kind in (capsules.CUDA, capsules.ROCM):
        torch = capsules.torch_for(f"__dlpack__: dl_device {device}")
        if kind == capsules.gpu_type(torch) and 0 <= index < torch.cuda.device_count():
            return f"cuda:{index}"
    raise ExchangeError(f"__dlpack__: dl_device is {device}", "pass (1, 0) for the CPU, or a GPU that torch finds")


def _make_wait(stream: int | None, device: Device) -> None:
    """Makes the consumer's `stream` wait for the work that is queued on torch's current stream."""
    if stream == -1:
        return
    default, reserved = (1, (0,)) if device[0] == capsules.CUDA else (0, (1, 2))
    if stream is not None and (not isinstance(stream, int) or stream < 0 or stream in reserved):
        raise ExchangeError(
            f"__dlpack__: stream is {stream!r}", f"pass a stream's address, or {default} for the default"
        )
    cuda = sys.modules["torch"].cuda
    current = cuda.current_stream(device[1])
    address = 0 if stream in (None, default) else stream
    if address == 2:  # CUDA's per-thread stream, for which torch has no handle
        current.synchronize()
    elif address != current.cuda_stream:
        consumer = cuda.ExternalStream(address, device=device[1]) if address else cuda.default_stream(device[1])
        consumer.wait_stream(current)
