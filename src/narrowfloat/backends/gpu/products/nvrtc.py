"""Compiles CUDA source with NVRTC and launches it through the driver, both by way of cuda-bindings."""

import os
from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from narrowfloat.errors import UnavailableError


@cache
def is_available() -> bool:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError):
        return False
    return not torch.version.hip


def _checked(results: tuple[Any, ...]) -> Any:
    status, *values = results
    if status:
        raise UnavailableError(f"CUDA reported {status!r}; set NARROWFLOAT_GPU_KERNEL=triton to do without NVRTC")
    return values[0] if values else None


def build(source: str, macros: dict[str, object], capability: int, as_ptx: bool = False) -> bytes:
    """Machine code for one architecture, or PTX, which the driver also runs on later ones."""
    from cuda.bindings import nvrtc

    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"narrowfloat.cu", 0, [], []))
    flags = [f"-arch={'compute' if as_ptx else 'sm'}_{capability}", "-std=c++17"]
    flags += [f"-D{name}={value}" for name, value in macros.items()]

    def read(size: Any, contents: Any) -> bytes:
        result = b" " * _checked(size(program))
        _checked(contents(program, result))
        return result

    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])[0]:
            log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
            raise UnavailableError(f"NVRTC failed; set NARROWFLOAT_GPU_KERNEL=triton to do without it\n{log}")
        return (
            read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
            if as_ptx
            else read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        )
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernel:
    """A function whose one parameter is a structure of 64-bit fields, loaded on the current device."""

    def __init__(self, source: str, name: str, macros: dict[str, object], capability: int, threads: int) -> None:
        from cuda.bindings import driver

        image = build(source, macros, capability, as_ptx="TRITON_OVERRIDE_ARCH" in os.environ)
        self._driver, self._threads = driver, threads
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(torch.cuda.current_device()))
        _checked(driver.cuCtxSetCurrent(self._context))
        self._function = _checked(driver.cuModuleGetFunction(_checked(driver.cuModuleLoadData(image)), name.encode()))
        self._overlaps = capability >= 90
        self._configurations: dict[tuple[int, int, int], Any] = {}

    def __call__(self, grid_x: int, grid_y: int, stream: int, fields: Sequence[int]) -> None:
        configuration = self._configurations.get((grid_x, grid_y, stream)) or self._configure(grid_x, grid_y, stream)
        parameters = array("Q", (0, *fields))  # a list of one pointer, followed by what it points to
        address = parameters.buffer_info()[0]
        parameters[0] = address + parameters.itemsize
        if self._driver.cuLaunchKernelEx(configuration, self._function, address, 0)[0]:
            _checked(self._driver.cuCtxSetCurrent(self._context))  # a new thread has no context yet
            _checked(self._driver.cuLaunchKernelEx(configuration, self._function, address, 0))

    def _configure(self, grid_x: int, grid_y: int, stream: int) -> Any:
        driver = self._driver
        overlap = driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        configuration = driver.CUlaunchConfig()
        configuration.gridDimX, configuration.gridDimY, configuration.gridDimZ = grid_x, grid_y, 1
        configuration.blockDimX, configuration.blockDimY, configuration.blockDimZ = self._threads, 1, 1
        configuration.hStream = driver.CUstream(stream)
        configuration.attrs, configuration.numAttrs = [overlap], int(self._overlaps)
        if len(self._configurations) > 4096:
            self._configurations.clear()
        self._configurations[grid_x, grid_y, stream] = configuration
        return configuration
