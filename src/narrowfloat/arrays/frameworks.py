"""Converts between frameworks' arrays and buffers.

A buffer is a NumPy array or a torch tensor. A tensor stays a tensor, and any other array is viewed through NumPy on the
host and through torch on a GPU. Nothing here imports a framework that the caller has not already used or asked for.
"""

import sys
from typing import Any

import numpy as np

from narrowfloat import torch_internals
from narrowfloat.arrays import _dlpack, capsules
from narrowfloat.backends.buffers import is_numpy
from narrowfloat.backends.interface import Buffer
from narrowfloat.errors import ExchangeError, InvalidTypeError, InvalidValueError, UnavailableError, require
from narrowfloat.formats.codes import FOREIGN_CODES
from narrowfloat.formats.dtypes import ALL_DTYPES, DType, bfloat16, from_numpy, numpy_dtype

UNSUPPORTED_STRIDES = "its strides are negative, or not a multiple of the item size"


def to_buffer(operation: str, x: Any) -> tuple[Buffer, str]:
    """Returns a buffer that shares the memory of `x`, and the name of its framework.

    Some DLPack types, such as packed FP6, fit no buffer. `to_buffer_or_array` accepts those too.
    """
    if isinstance(x, np.ndarray):
        if type(x).__name__ == "MaskedArray":
            raise InvalidTypeError(f"{operation}: a masked array's mask would be lost", "pass x.filled(value)")
        return np.asarray(x) if x.dtype.isnative else x.astype(x.dtype.newbyteorder("=")), "numpy"
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and isinstance(x, torch.Tensor):
        if x.layout != torch.strided or x.is_nested or not (x.is_cuda or x.is_cpu):
            raise InvalidTypeError(
                f"{operation}: cannot read a {x.layout} tensor on {x.device}",
                "pass a dense one on the CPU or a CUDA GPU",
            )
        if type(x).__module__.startswith("torchao."):
            raise InvalidTypeError(f"{operation}: a {type(x).__name__} has scales", "use Quantized.from_torchao")
        return torch_internals.readable(operation, x), "torch"
    if jax and isinstance(x, jax.Array):
        if isinstance(x, jax.core.Tracer):
            raise InvalidTypeError(
                f"{operation}: a traced JAX value has no memory",
                "call this outside jit, vmap and grad. Inside them, use cast, quantize, dequantize, linear and matmul",
            )
        if _on_jax_cpu(x):
            return np.asarray(x), "jax"
    if capsules.is_source(x):
        received = capsules.receive(operation, x)
        dtype = received.narrow_dtype
        if dtype and (dtype.bits < 8 or (received.device != capsules.HOST and not FOREIGN_CODES[dtype].torch)):
            raise InvalidTypeError(f"{operation}: the input is {dtype}", "pass it through asarray or dequantize first")
        return received.view(received.dtype_name, received.shape, received.strides), framework_of(x, received)
    if isinstance(x, np.generic):
        return np.asarray(x), "numpy"
    if isinstance(x, int | float | list | tuple):
        try:
            return np.asarray(x).astype(np.float64, casting="same_kind"), "numpy"
        except (TypeError, ValueError) as error:
            raise InvalidTypeError(f"{operation}: the input is not an array of numbers ({error})") from error
    raise InvalidTypeError(
        f"{operation}: a {type(x).__name__} is not an array", "pass a NumPy, torch, JAX or CuPy array"
    )


def needs_dlpack(x: Any) -> bool:
    """Returns whether sharing the memory of `x` takes a DLPack capsule."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if isinstance(x, np.ndarray) or (torch and isinstance(x, torch.Tensor)):
        return False
    if jax and isinstance(x, jax.Array):
        if isinstance(x, jax.core.Tracer) or len(x.devices()) > 1:
            return False
        return not _on_jax_cpu(x) or x.dtype.name == "float4_e2m1fn"  # which NumPy would get unpacked, in a copy
    return capsules.is_source(x)


def is_instance(x: Any, module: str, name: str) -> bool:
    """Returns whether `x` is an instance of `module.name`, without importing the module."""
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def name_of(x: Any, otherwise: str = "numpy") -> str:
    """Returns the name of the framework that `x` belongs to."""
    for name, kind in (("torch", "Tensor"), ("jax", "Array"), ("cupy", "ndarray")):
        if is_instance(x, name, kind):
            return name
    return otherwise


def framework_of(source: Any, received: capsules.Received) -> str:
    """Returns the framework of results that are computed from a DLPack producer or capsule."""
    if is_instance(source, "jax", "Array"):
        return "jax"
    return "numpy" if received.device == capsules.HOST else name_of(source, "torch")


def _on_jax_cpu(x: Any) -> bool:
    return all(device.platform == "cpu" for device in x.devices())


def check_may_copy(operation: str, copy: bool | None, reason: str) -> None:
    """Raises if the caller has forbidden a copy, which `reason` makes necessary."""
    if copy is False:
        raise ExchangeError(f"{operation}: copy=False, but {reason}", "leave copy out to allow one")


def from_buffer(buffer: Buffer, framework: str) -> Any:
    """Returns `buffer` as an array of `framework`."""
    if framework == "jax":
        jax = require("jax", "to_jax")
        if buffer.itemsize == 8 and not jax.config.jax_enable_x64 and (name := dtype_name(buffer)) != "complex64":
            raise InvalidValueError(f"JAX would cut {name} to 32 bits", "ask for fewer, or set jax_enable_x64")
        if on_gpu(buffer):
            return jax.dlpack.from_dlpack(buffer.contiguous())
        return jax.device_put(share_with_numpy(buffer), jax.devices("cpu")[0])
    if framework == "cupy":
        return require("cupy", "a CuPy result").from_dlpack(buffer)
    return as_torch(buffer) if framework == "torch" else share_with_numpy(buffer)


def to_storage(buffer: Buffer, framework: str) -> Buffer:
    """Returns `buffer` as the kind of buffer in which an `Array` of `framework` stores its bytes."""
    if framework == "torch" or (framework != "numpy" and on_gpu(buffer)):
        return as_torch(buffer)
    return share_with_numpy(buffer)


def dtype_of(buffer: Buffer) -> DType | None:
    """Returns the buffer's `DType`, or None if it has none, as integers and torch's FP4 pairs do not."""
    return from_numpy(buffer.dtype) if is_numpy(buffer) else ALL_DTYPES.get(dtype_name(buffer))


def dtype_name(buffer: Buffer) -> str:
    return str(buffer.dtype).removeprefix("torch.")


def view(buffer: Buffer, name: str) -> Buffer:
    """Views the same bytes as another dtype of the same width."""
    return buffer.view(numpy_dtype(name) if is_numpy(buffer) else getattr(sys.modules["torch"], name))


def address(buffer: Buffer) -> int:
    """Returns the address of the first item."""
    return int(buffer.ctypes.data if is_numpy(buffer) else buffer.data_ptr())


def strides(buffer: Buffer) -> tuple[int, ...] | None:
    """Returns the strides in items, or None if they are negative or fractional, which torch does not allow."""
    if not is_numpy(buffer):
        return tuple(buffer.stride())
    in_bytes, size = buffer.strides, buffer.itemsize
    if min(in_bytes, default=0) < 0 or (size > 1 and any(stride % size for stride in in_bytes)):
        return None
    return tuple(in_bytes if size == 1 else [stride // size for stride in in_bytes])


def on_gpu(buffer: Buffer) -> bool:
    return not is_numpy(buffer) and bool(buffer.is_cuda)


def device_of(buffer: Buffer) -> str:
    return "cpu" if is_numpy(buffer) else str(buffer.device)


def as_numpy(buffer: Buffer) -> Buffer:
    """Returns a NumPy array for immediate use. It shares memory on the host, and is a copy from a GPU.

    The view is valid only until the tensor's storage is resized, as FSDP does to free a parameter. `Tensor.numpy` would
    forbid that for good, so it is not used.
    """
    if is_numpy(buffer):
        return buffer
    tensor, dtype = _on_host(buffer), numpy_dtype(dtype_name(buffer))
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), dtype)
    if dtype.kind == "c":  # no kernel reads these, and they may be too wide for `host_view`
        return tensor.clone().numpy()
    bits = _dlpack.host_view(tensor, tensor.data_ptr(), 8 * dtype.itemsize, tensor.shape, tensor.stride(), False)
    return bits.view(dtype)


def share_with_numpy(buffer: Buffer) -> Buffer:
    """Like `as_numpy`, for an array that the caller keeps. Torch then refuses to resize its storage."""
    if is_numpy(buffer):
        return buffer
    if dtype_name(buffer) == "bfloat16":
        return view(_on_host(view(buffer, "int16")).numpy(), "bfloat16")
    return _on_host(buffer).numpy()


def _on_host(tensor: Buffer) -> Buffer:
    """Returns a plain CPU tensor whose memory holds the values."""
    operation = "reading a tensor"
    torch_internals.refuse_jit_trace(operation)
    tensor = torch_internals.unwrap(operation, tensor.cpu().resolve_neg())
    if type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__:
        raise InvalidTypeError(f"{operation}: a {type(tensor).__name__} has no plain memory", "pass an ordinary tensor")
    if not tensor.untyped_storage().nbytes() and tensor.numel():
        raise InvalidValueError(
            f"{operation}: the storage of this {tensor.dtype} {tuple(tensor.shape)} has been freed", "restore it first"
        )
    return tensor


def as_torch(buffer: Buffer) -> Buffer:
    """Returns `buffer` as a tensor, which shares its memory if torch allows its strides."""
    if not is_numpy(buffer):
        return buffer
    torch = require("torch", "to_torch")
    is_bfloat16 = from_numpy(buffer.dtype) is bfloat16
    if is_bfloat16:
        buffer = buffer.view(np.int16)
    if strides(buffer) is None:
        buffer = buffer.copy()
    # from_numpy warns of read-only memory, which nothing here writes to.
    tensor = torch.from_numpy(buffer) if buffer.flags.writeable else torch.from_dlpack(buffer)
    return tensor.view(torch.bfloat16) if is_bfloat16 else tensor


def move(buffer: Buffer, device: object) -> Buffer:
    """Returns `buffer` on `device`. The result is a torch tensor, unless a NumPy array stays on the host."""
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    if name == "cpu":
        return buffer if is_numpy(buffer) else buffer.cpu()
    kind, _, index = name.partition(":")
    if kind != "cuda" or (index and not index.isdigit()):
        raise InvalidValueError(f"to: unknown device {device!r}", "pass 'cpu', 'cuda' or 'cuda:N'")
    n_devices = require("torch", "GPU work", "gpu").cuda.device_count()
    if int(index or 0) >= n_devices:
        raise UnavailableError(f"to: there is no device {name!r}", f"torch finds {n_devices} GPUs here")
    return as_torch(buffer).to(name)


def move_like(buffer: Buffer, other: Buffer) -> Buffer:
    """Returns `buffer` as the same kind of buffer as `other`, on the same device."""
    if is_numpy(other):
        return share_with_numpy(buffer)
    tensor = as_torch(buffer)
    if other.is_cuda and tensor.is_cpu and tensor.numel() == 1:  # a copy would wait for the GPU, and a fill does not
        return other.new_full(tensor.shape, tensor.item(), dtype=tensor.dtype)
    return tensor.to(other.device)
