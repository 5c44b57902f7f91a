"""`emulate_fp8`: other people's E4M3 kernels on NVIDIA GPUs below sm_89."""

import threading
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Self

import triton

from narrowfloat.errors import UnavailableError
from narrowfloat.triton import emulated_casts

_lock = threading.Lock()
_patches = ExitStack()
_holders: set["Emulation"] = set()


class Emulation:
    """What `emulate_fp8` returns. As a context manager, it calls `undo` at the end."""

    def undo(self) -> None:
        """Restores Triton and torch, once every other call of `emulate_fp8` has been undone too."""
        with _lock:
            _holders.discard(self)
            if not _holders:
                _patches.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def emulate_fp8() -> Emulation:
    """Lets unmodified Triton kernels, `torch.compile` and `torch._scaled_mm` use E4M3 on NVIDIA GPUs below sm_89.

    Conversions give the hardware's bits, and `tl.dot` multiplies in float16. It applies to the whole process until it
    is undone, needs no GPU, and does not change what is compiled for a later GPU.

    Raises:
        UnavailableError: if this version of Triton has not been tested with it.
    """
    if ".".join(triton.__version__.split(".")[:2]) not in emulated_casts.TESTED_VERSIONS:
        raise UnavailableError(
            f"emulate_fp8: it patches Triton's compiler, and has not been tested with Triton {triton.__version__}",
            f"install triton=={emulated_casts.TESTED_VERSIONS[-1]}.*",
        )
    global _patches
    with _lock:
        if not _holders:
            with ExitStack() as undo:
                emulated_casts.patch(undo)
                if find_spec("torch"):
                    from narrowfloat.triton import emulated_torch

                    emulated_torch.patch(undo)
                _patches = undo.pop_all()
        _holders.add(holder := Emulation())
    return holder
