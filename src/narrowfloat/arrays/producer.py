"""The producer's side of DLPack: `__dlpack__` as the array API standard has it, for anything held in a buffer."""

import sys
from typing import Any, NamedTuple

from narrowfloat.arrays import _dlpack, capsules, frameworks
from narrowfloat.arrays.capsules import Device, Type
from narrowfloat.backends import buffers
from narrowfloat.backends.interface import Buffer
from narrowfloat.errors import ExchangeError


class Export(NamedTuple):
    """What a capsule will say of `buffer`'s memory. Strides count items, and none is negative."""

    buffer: Buffer
    type: Type
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    flags: int


class Producer:
    """Gives a class the DLPack protocol. It supplies `_memory` and `_export`."""

    def _memory(self) -> Buffer:
        raise NotImplementedError

    def _export(self, device: str | None, may_pad: bool, copy: bool | None) -> Export:
        """The memory, moved to `device` if there is one, and copied if `copy` or if DLPack cannot describe it."""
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
        """A capsule. It is versioned if `max_version` is at least (1, 0), and may be padded only from (1, 1).

        Args:
            stream: the consumer's, which is made to wait for torch's current one. -1 asks for no waiting.
            dl_device: where the consumer wants the memory.
            copy: True always copies, False raises `ExchangeError` rather than copy, and None copies only if it must.
        """
        version, target = tuple(max_version or ()), None
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            target = _device_name(dl_device)
            frameworks.check_may_copy("__dlpack__", copy, f"the memory is not on {target}")
        offer = self._export(target, version >= capsules.VERSION, None if target else copy)
        device = _device(offer.buffer)
        if device != capsules.HOST:
            _make_wait(stream, device)
        elif stream not in (None, -1) and target is None:
            raise ExchangeError(f"__dlpack__: stream is {stream!r}, but the memory is on the CPU", "pass None")
        flags = None
        if version >= (1,):
            flags = offer.flags | capsules.IS_COPIED * bool(target)
            flags |= 0 if flags & capsules.IS_COPIED else capsules.READ_ONLY
        address = frameworks.address(offer.buffer)
        return _dlpack.produce(offer.buffer, address, device, offer.type, offer.shape, offer.strides, flags)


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
            frameworks.check_may_copy("__dlpack__", copy, frameworks.ODD_STRIDES)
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
    """Puts what comes next on the consumer's `stream` after what is on torch's current stream."""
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
        theirs = cuda.ExternalStream(address, device=device[1]) if address else cuda.default_stream(device[1])
        theirs.wait_stream(current)
