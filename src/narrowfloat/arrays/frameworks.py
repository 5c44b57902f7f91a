"""Other frameworks' arrays. We hold torch tensors as they are, and the rest as NumPy (host) or torch (GPU) views.

Nothing here imports a framework that the caller has not already used or asked for.
"""

import importlib
import sys
from typing import Any

import numpy as np

from narrowfloat.backends.buffers import is_numpy
from narrowfloat.backends.interface import Buffer
from narrowfloat.errors import InvalidTypeError, InvalidValueError, UnavailableError
from narrowfloat.formats.dtypes import ALL_DTYPES, DType

_NUMPY_DTYPES = {dtype.numpy: dtype for dtype in ALL_DTYPES.values()}
_DLPACK_CPU = 1


def require(package: str, purpose: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise UnavailableError(f"{purpose} needs {package}; install it with `pip install {package}`") from error


def take(operation: str, x: Any) -> tuple[Buffer, str]:
    """A buffer that shares `x`'s memory, and the name of `x`'s framework."""
    if isinstance(x, np.ndarray):
        if type(x).__name__ == "MaskedArray":
            raise InvalidTypeError(f"{operation}: a masked array's mask would be lost; pass x.filled(value)")
        return np.asarray(x) if x.dtype.isnative else x.astype(x.dtype.newbyteorder("=")), "numpy"
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and isinstance(x, torch.Tensor):
        if x.layout != torch.strided or x.is_nested or not (x.is_cuda or x.is_cpu):
            raise InvalidTypeError(
                f"{operation}: cannot read a {x.layout} tensor on {x.device}; pass a dense one on the CPU or a CUDA GPU"
            )
        return x.detach().resolve_neg(), "torch"
    if jax and isinstance(x, jax.Array):
        if isinstance(x, jax.core.Tracer):
            raise InvalidTypeError(f"{operation}: a traced JAX value has no memory; call this outside jit and grad")
        if all(device.platform == "cpu" for device in x.devices()):
            return np.asarray(x), "jax"
        return require("torch", "GPU work").from_dlpack(x), "jax"
    if hasattr(x, "__dlpack_device__"):
        if x.__dlpack_device__()[0] == _DLPACK_CPU:
            return np.from_dlpack(x), "numpy"
        return require("torch", "GPU work").from_dlpack(x), "cupy" if type(x).__module__ == "cupy" else "torch"
    if isinstance(x, np.generic):
        return np.asarray(x), "numpy"
    if isinstance(x, int | float | list | tuple):
        try:
            return np.asarray(x).astype(np.float64, casting="same_kind"), "numpy"
        except (TypeError, ValueError) as error:
            raise InvalidTypeError(f"{operation}: the input is not an array of numbers ({error})") from error
    raise InvalidTypeError(f"{operation}: a {type(x).__name__} is not an array; pass a NumPy, torch, JAX or CuPy array")


def give(buffer: Buffer, framework: str) -> Any:
    """`buffer` as an array of `framework`."""
    if framework == "jax":
        jax = require("jax", "to_jax")
        if buffer.itemsize == 8 and not jax.config.jax_enable_x64:
            raise InvalidValueError("JAX would turn float64 into float32; ask for float32, or set jax_enable_x64")
        if on_gpu(buffer):
            return jax.dlpack.from_dlpack(buffer.contiguous())
        return jax.device_put(as_numpy(buffer), jax.devices("cpu")[0])
    if framework == "cupy":
        return require("cupy", "a CuPy result").from_dlpack(buffer)
    return as_torch(buffer) if framework == "torch" else as_numpy(buffer)


def hold(buffer: Buffer, framework: str) -> Buffer:
    """`buffer` in the form in which an array of `framework` is held."""
    if framework == "torch" or (framework != "numpy" and on_gpu(buffer)):
        return as_torch(buffer)
    return as_numpy(buffer)


def dtype_of(buffer: Buffer) -> DType | None:
    """None if it is not one of our floats. Torch's FP4 pairs are not."""
    return _NUMPY_DTYPES.get(buffer.dtype) if is_numpy(buffer) else ALL_DTYPES.get(dtype_name(buffer))


def dtype_name(buffer: Buffer) -> str:
    return str(buffer.dtype).removeprefix("torch.")


def view(buffer: Buffer, name: str) -> Buffer:
    """The same bytes under another dtype of the same width."""
    return buffer.view(name if is_numpy(buffer) else getattr(sys.modules["torch"], name))


def on_gpu(buffer: Buffer) -> bool:
    return not is_numpy(buffer) and bool(buffer.is_cuda)


def device_of(buffer: Buffer) -> str:
    return "cpu" if is_numpy(buffer) else str(buffer.device)


def as_numpy(buffer: Buffer) -> Buffer:
    """Shares memory on the host, and copies from a GPU."""
    if is_numpy(buffer):
        return buffer
    if dtype_name(buffer) == "bfloat16":
        return view(view(buffer, "int16").cpu().numpy(), "bfloat16")
    return buffer.cpu().numpy()


def as_torch(buffer: Buffer) -> Buffer:
    """Shares memory, unless strides are negative."""
    if not is_numpy(buffer):
        return buffer
    torch = require("torch", "to_torch")
    name = buffer.dtype.name
    if name == "bfloat16":
        buffer = buffer.view(np.int16)
    if any(stride < 0 or stride % buffer.itemsize for stride in buffer.strides):
        buffer = buffer.copy()
    # from_numpy warns of read-only memory, which nothing here writes to.
    tensor = torch.from_numpy(buffer) if buffer.flags.writeable else torch.from_dlpack(buffer)
    return tensor.view(getattr(torch, name))


def move(buffer: Buffer, device: object) -> Buffer:
    """`buffer` on `device`: a torch tensor, unless it stays on the host."""
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    if name == "cpu":
        return buffer if is_numpy(buffer) else buffer.cpu()
    kind, _, index = name.partition(":")
    if kind != "cuda" or (index and not index.isdigit()):
        raise InvalidValueError(f"to: unknown device {device!r}; pass 'cpu', 'cuda' or 'cuda:N'")
    n_devices = require("torch", "GPU work").cuda.device_count()
    if int(index or 0) >= n_devices:
        raise UnavailableError(f"to: there is no device {name!r}; torch finds {n_devices} GPUs here")
    return as_torch(buffer).to(name)


def beside(buffer: Buffer, other: Buffer) -> Buffer:
    """`buffer` as the same kind of buffer as `other`, on its device."""
    if is_numpy(other):
        return as_numpy(buffer)
    tensor = as_torch(buffer)
    if other.is_cuda and tensor.is_cpu and tensor.numel() == 1:  # a copy would wait for the GPU, and a fill does not
        return other.new_full(tensor.shape, tensor.item(), dtype=tensor.dtype)
    return tensor.to(other.device)
