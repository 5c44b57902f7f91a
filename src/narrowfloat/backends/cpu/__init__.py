"""The CPU back end: allocates the results, and has the C++ kernels in csrc/ fill them."""

import math
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from narrowfloat.backends.cpu import _native, descriptions, machine
from narrowfloat.backends.cpu._native import settings
from narrowfloat.backends.cpu.machine import describe, targets, use_target
from narrowfloat.backends.interface import (
    Buffer,
    Gemm,
    GptqPanel,
    Operand,
    Parts,
    QuantDesc,
    QuantTask,
    Rounding,
    Shape3,
)
from narrowfloat.formats.dtypes import DType

__all__ = [
    "bind_decode",
    "bind_encode",
    "bind_matmul",
    "copy_into",
    "decode",
    "dequantize",
    "describe",
    "encode",
    "gptq_panel",
    "kernel_name",
    "matmul",
    "pack",
    "quantize",
    "settings",
    "targets",
    "tensor_scale",
    "unpack",
    "use_target",
]

_BYTE, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)
_NO_TYPE = _native.ValueType.float32  # stands in where there are no ordinary values
_CACHE_LINE, _HUGE_PAGE = 64, 2 << 20


def encode(x: Buffer, dtype: DType, rounding: Rounding, saturate: bool, packed: bool) -> Buffer:
    return bind_encode(x.shape, x.dtype, dtype, rounding, saturate, packed)(x)


def decode(data: Buffer, dtype: DType, columns: int, packed: bool, out: DType) -> Buffer:
    return bind_decode((len(data), columns), dtype, packed, out)(data)


def bind_encode(
    shape: tuple[int, ...], source: np.dtype[Any], dtype: DType, rounding: Rounding, saturate: bool, packed: bool
) -> Callable[[Buffer], Buffer]:
    """Returns `encode` as a function of values of this shape and dtype, under the current settings."""
    cpu, (rows, columns) = machine.current(), _as_matrix(shape, dtype, packed)
    value_type, element, native_rounding = (
        descriptions.value_type(source),
        descriptions.dtype(dtype),
        descriptions.rounding(rounding),
    )
    allocate = _allocator((*shape[:-1], dtype.row_bytes(shape[-1], packed)), _BYTE)

    def run(x: Buffer) -> Buffer:
        out = allocate()
        _native.encode(cpu, x, value_type, element, rows, columns, packed, native_rounding, saturate, out)
        return out

    return run


def bind_decode(shape: tuple[int, ...], dtype: DType, packed: bool, out: DType) -> Callable[[Buffer], Buffer]:
    """Returns `decode` as a function of the stored data, under the current settings."""
    cpu, (rows, columns) = machine.current(), _as_matrix(shape, dtype, packed)
    element, value_type = descriptions.dtype(dtype), descriptions.value_type(out.numpy)
    allocate = _allocator(shape, out.numpy)

    def run(data: Buffer) -> Buffer:
        values = allocate()
        _native.decode(cpu, data, element, rows, columns, packed, value_type, values)
        return values

    return run


def _as_matrix(shape: tuple[int, ...], dtype: DType, packed: bool) -> tuple[int, int]:
    """Returns (rows, columns) for the kernel. The data is one long row, unless its rows end mid-byte."""
    return (math.prod(shape[:-1]), shape[-1]) if packed and shape[-1] * dtype.bits % 8 else (1, math.prod(shape))


def pack(codes: Buffer, bits: int) -> Buffer:
    rows, columns = codes.shape
    out = _empty((rows, (columns * bits + 7) // 8), _BYTE)
    _native.repack(machine.current(), codes, rows, columns, bits, True, out)
    return out


def unpack(data: Buffer, bits: int, columns: int) -> Buffer:
    out = _empty((len(data), columns), _BYTE)
    _native.repack(machine.current(), data, len(data), columns, bits, False, out)
    return out


def copy_into(out: Buffer, source: Buffer) -> None:
    """Fills a contiguous array on all threads, whereas NumPy copies on one. Packing 8-bit codes is such a copy."""
    data = np.ascontiguousarray(source, out.dtype).reshape(-1).view(_BYTE)
    if data.size:
        _native.repack(machine.current(), data, 1, data.size, 8, True, out)


def tensor_scale(x: Buffer, desc: QuantDesc) -> Buffer:
    return _tensor_scales(machine.current(), x, [_prepare(desc).native])[0]


def quantize(x: Buffer, tasks: list[QuantTask]) -> list[Parts]:
    cpu, descs = machine.current(), [_prepare(task.desc) for task in tasks]
    tensor_scales = [task.tensor_scale for task in tasks]
    missing = [i for i, task in enumerate(tasks) if task.desc.scheme.tensor_scaled and task.tensor_scale is None]
    if missing:
        for i, t in zip(missing, _tensor_scales(cpu, x, [descs[i].native for i in missing]), strict=True):
            tensor_scales[i] = t

    results, calls = [], []
    for task, desc, t in zip(tasks, descs, tensor_scales, strict=True):
        elements, scales = _empty(desc.elements_shape, _BYTE), _empty(desc.scales_shape, desc.scales_dtype)
        results.append(Parts(elements, scales, t))
        calls.append((desc.native, descriptions.rounding(task.rounding), task.scales, t, elements, scales))
    _native.quantize(cpu, x, descriptions.value_type(x.dtype), calls)
    return results


def dequantize(parts: Parts, desc: QuantDesc, out: DType) -> Buffer:
    values = _empty(desc.shape, out.numpy)
    _native.dequantize(machine.current(), _prepare(desc).native, *parts, descriptions.value_type(values.dtype), values)
    return values


def gptq_panel(panel: GptqPanel) -> tuple[Buffer, Buffer]:
    (n_blocks, n_candidates, n_rows), element = panel.candidates.shape, panel.element
    results = np.empty_like(panel.weights), np.empty((n_blocks, n_rows), np.int32)
    torch = sys.modules.get("torch")  # its threads are still spinning after the GEMM that precedes each panel
    _native.gptq_panel(
        machine.current(),
        *panel[:4],
        *results,
        *(n_rows, len(panel.weights), n_blocks, n_candidates),
        element.mantissa_bits,
        element.max,
        element.smallest_normal,
        *((machine.torch_team(), torch.get_num_threads()) if torch else (0, 0)),
    )
    return results


def matmul(gemm: Gemm) -> Buffer:
    x, w, bias = gemm.x, gemm.w, gemm.bias
    (_, m, k), n = x.shape, w.shape[1]
    out = _empty((m, n), gemm.out.numpy)
    bias_type, out_type = (
        _NO_TYPE if bias is None else descriptions.value_type(bias.dtype),
        descriptions.value_type(out.dtype),
    )
    cpu, offsets = machine.current(), gemm.offsets
    _native.multiply(
        cpu, native_operand(x), native_operand(w), m, n, k, bias, bias_type, offsets, gemm.int8, out_type, out
    )
    return out


def bind_matmul(gemm: Gemm, out_shape: tuple[int, ...]) -> Callable[[Buffer, Buffer], Buffer] | None:
    x, w, bias = gemm.x, gemm.w, gemm.bias
    if x.desc:
        return None
    (_, m, k), torch = x.shape, sys.modules["torch"]
    x_type, out_type = descriptions.value_type(x.parts.elements.dtype), getattr(_native.ValueType, gemm.out.name)
    bias_type = _NO_TYPE if bias is None else descriptions.value_type(bias.dtype)
    bound = _native.BoundProduct(native_operand(w), m, w.shape[1], k, x_type, bias_type, out_type).run
    like, team = torch.empty(0, dtype=getattr(torch, gemm.out.name), device="cpu"), machine.torch_team()
    cpu, new_empty, team_size = machine.current(), like.new_empty, torch.get_num_threads

    def run(x: Buffer, bias: Buffer) -> Buffer:
        out = new_empty(*out_shape)  # torch parses a tuple more slowly
        bound(cpu, x.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr(), team, team_size())
        return out

    return run


def kernel_name(gemm: Gemm) -> str:
    """Lists the kernels that would run. Each group gets the one that suits its number of rows."""
    w, cpu = gemm.w, machine.current()
    heights = [gemm.x.shape[1]] if gemm.offsets is None else np.unique(np.diff(gemm.offsets)).tolist()
    desc = _prepare(w.desc).native
    bfloat16_x = gemm.x.desc is None and not gemm.x.transposed and gemm.x.parts.elements.dtype.name == "bfloat16"
    names = [_native.name_path(cpu, desc, w.transposed, rows, gemm.int8, bfloat16_x) for rows in heights if rows]
    return "; ".join(dict.fromkeys(names)) or "nothing"


def native_operand(operand: Operand) -> "_native._Operand":
    parts, desc, transposed = operand
    if desc is None:
        return None, *parts, descriptions.value_type(parts.elements.dtype), transposed
    return _prepare(desc).native, *parts, _NO_TYPE, transposed


class _Prepared(NamedTuple):
    """The values that every call derives from a descriptor."""

    native: _native.Plan
    elements_shape: Shape3
    scales_shape: Shape3
    scales_dtype: np.dtype[Any]


@lru_cache(maxsize=1024)
def _prepare(desc: QuantDesc) -> _Prepared:
    scale = desc.scheme.scale
    scales_dtype = _BYTE if scale.is_narrow else scale.numpy
    return _Prepared(descriptions.quant_desc(desc), desc.stored_elements_shape, desc.stored_scales_shape, scales_dtype)


def _tensor_scales(cpu: _native.Machine, x: Buffer, descs: list[_native.Plan]) -> Buffer:
    """Returns the float32 [1] tensor scale for each descriptor, from one pass over `x`."""
    out = _empty((len(descs), 1), _FLOAT32)
    _native.tensor_scales(cpu, x, descriptions.value_type(x.dtype), descs, out)
    return out


def _empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
    return _allocator(shape, dtype)()


def _allocator(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], Buffer]:
    """Returns a function that allocates uninitialized arrays, and aligns the large ones.

    Faulting in small pages can take longer than a kernel. NumPy asks for huge pages from 4 MiB up, but only the aligned
    part of an array gets them. The padding is never touched, so it takes no memory.
    """
    n_bytes = math.prod(shape) * dtype.itemsize
    if n_bytes < 1 << 16:
        return partial(np.empty, shape, dtype)
    alignment = _HUGE_PAGE if n_bytes >= _HUGE_PAGE else _CACHE_LINE

    def allocate() -> Buffer:
        raw = np.empty(n_bytes + alignment, _BYTE)
        return np.ndarray(shape, dtype, raw, -raw.ctypes.data % alignment)

    return allocate
