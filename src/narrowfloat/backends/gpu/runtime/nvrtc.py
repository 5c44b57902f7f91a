"""Compiles CUDA source with NVRTC and launches it through the driver, using cuda-bindings for both."""

import os
from array import array
from functools import cache
from pathlib import Path
from typing import Any

import torch

from narrowfloat.backends.gpu.runtime import disk_cache
from narrowfloat.backends.gpu.runtime.device import Target
from narrowfloat.errors import UnavailableError

_FLAGS = ("-std=c++17",)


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
        raise UnavailableError(f"CUDA reported {status!r}", "set NARROWFLOAT_GPU_KERNEL=triton to do without NVRTC")
    return values[0] if values else None


def build(source: str, macros: dict[str, object], capability: int, as_ptx: bool = False) -> bytes:
    """Compiles to a cubin for one architecture, or to PTX, which the driver also runs on later ones."""
    from cuda.bindings import nvrtc

    source = "".join(f"#define {name} {value}\n" for name, value in macros.items()) + source
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"narrowfloat.cu", 0, [], []))
    flags = [f"-arch={'compute' if as_ptx else 'sm'}_{capability}{'a' * (capability == 90)}", *_FLAGS]

    def read(size: Any, contents: Any) -> bytes:
        result = b" " * int(_checked(size(program)))
        _checked(contents(program, result))
        return result

    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])[0]:
            log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
            raise UnavailableError("NVRTC failed", f"set NARROWFLOAT_GPU_KERNEL=triton to do without it\n{log}")
        return (
            read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
            if as_ptx
            else read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        )
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def source_of(*files: Path) -> str:
    """Returns the text of a kernel's files, after the prelude that every kernel starts with."""
    return "".join(path.read_text(encoding="utf-8") for path in (Path(__file__).with_name("prelude.cuh"), *files))


@cache
def load(files: tuple[Path, ...], macros: tuple[tuple[str, object], ...], target: Target) -> Any:
    """Loads a module on the current device, which is `target`. It is compiled unless it is in the disk cache."""
    from cuda.bindings import driver, nvrtc

    request = source_of(*files), dict(macros), target.capability, "TRITON_OVERRIDE_ARCH" in os.environ
    image = disk_cache.find_or_build(repr((request, _FLAGS, nvrtc.nvrtcVersion()[1:])), lambda: build(*request))
    _use_primary_context()
    return _checked(driver.cuModuleLoadData(image))


def call(function: Any, *arguments: object) -> Any:
    """Calls a driver function that needs a context, and returns its result."""
    results = function(*arguments)
    if results[0]:
        _use_primary_context()
        results = function(*arguments)
    return _checked(results)


def _use_primary_context() -> None:
    """Makes the device's primary context current. A thread that has made no CUDA call yet has none."""
    from cuda.bindings import driver

    _checked(driver.cuCtxSetCurrent(_checked(driver.cuDevicePrimaryCtxRetain(torch.cuda.current_device()))))


class Launch:
    """A kernel with its launch dimensions. Its one parameter is a struct of 64-bit words."""

    def __init__(
        self, module: Any, capability: int, name: str, grid: tuple[int, int, int], threads: int, shared_bytes: int
    ) -> None:
        """From sm_90, the grid's third dimension is a cluster, and the launch is a programmatic dependent launch."""
        from cuda.bindings import driver

        self._driver, self._grid, self._threads, self._shared_bytes = driver, grid, threads, shared_bytes
        self._function = _checked(driver.cuModuleGetFunction(module, name.encode()))
        if shared_bytes:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))
        overlap, cluster = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = 1, 1, grid[2]
        self._attributes = [overlap, cluster][: (capability >= 90) + (grid[2] > 1)]
        self._launch = driver.cuLaunchKernelEx
        self._by_stream: dict[int, Any] = {}

    def __call__(self, stream: int, words: "array[int]") -> None:
        configuration = self._by_stream.get(stream) or self._configure(stream)
        parameters = array("Q", (words.buffer_info()[0],))
        arguments = configuration, self._function, parameters.buffer_info()[0], 0
        if self._launch(*arguments)[0]:
            call(self._launch, *arguments)

    def _configure(self, stream: int) -> Any:
        configuration = self._driver.CUlaunchConfig()
        configuration.gridDimX, configuration.gridDimY, configuration.gridDimZ = self._grid
        configuration.blockDimX, configuration.blockDimY, configuration.blockDimZ = self._threads, 1, 1
        configuration.sharedMemBytes, configuration.hStream = self._shared_bytes, self._driver.CUstream(stream)
        if self._attributes:
            configuration.attrs, configuration.numAttrs = self._attributes, len(self._attributes)
        self._by_stream[stream] = configuration
        return configuration
