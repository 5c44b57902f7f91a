"""Describes the GPU that a buffer is on."""

import os
from functools import cache
from typing import NamedTuple

import torch
import triton

from narrowfloat.backends.interface import Buffer
from narrowfloat.errors import UnavailableError
from narrowfloat.formats.hardware import hardware
from narrowfloat.triton.compile_time import INTERPRETING


def describe() -> str:
    if INTERPRETING:
        return f"Triton {triton.__version__}'s interpreter"
    if not torch.cuda.is_available():
        raise UnavailableError(f"torch {torch.__version__} finds no GPU")
    return f"Triton {triton.__version__} on {torch.cuda.get_device_name()} ({hardware('cuda').name})"


class Target(NamedTuple):
    """The properties of a device that decide which kernel runs."""

    name: str  # a `Hardware.name`, or "interpreter"
    index: int
    n_sms: int
    capability: int  # the compute capability on NVIDIA, else 0


def target_of(buffer: Buffer) -> Target:
    if INTERPRETING:
        return Target("interpreter", -1, 4, 0)
    if not buffer.is_cuda:
        raise UnavailableError(
            "the gpu back end got data on the host", "move it to a GPU, or unset NARROWFLOAT_BACKEND"
        )
    return target_at(buffer.get_device())


@cache
def target_at(index: int) -> Target:
    """Honours TRITON_OVERRIDE_ARCH for all our kernels, so that a GPU can run an earlier generation's code."""
    name = hardware(os.environ.get("TRITON_OVERRIDE_ARCH") or index).name
    n_sms = torch.cuda.get_device_properties(index).multi_processor_count
    return Target(name, index, n_sms, int(name[3:]) if name.startswith("sm_") else 0)
