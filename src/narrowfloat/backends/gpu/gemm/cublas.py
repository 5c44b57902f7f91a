"""GEMMs that cuBLAS does best: FP8 by FP8, and a large M by a weight that is dequantized one slab of N at a time."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from narrowfloat import torch_internals
from narrowfloat.backends.gpu.gemm.fp8_rows import as_fp8_rows
from narrowfloat.backends.gpu.quantize.dequantize import bind_dequantize
from narrowfloat.backends.gpu.runtime.device import Target
from narrowfloat.backends.gpu.runtime.launch import empty
from narrowfloat.backends.interface import Buffer, Gemm, Operand, Parts, QuantDesc
from narrowfloat.formats import dtypes, schemes
from narrowfloat.formats.layouts import PLAIN

_FP8 = dtypes.float8_e4m3fn
_SLAB_BYTES = 80 << 20  # with a quarter more for a partial result, scratch stays under 128 MB
_SLAB_STEP = 256
_LARGE_M = 640  # from this M on, dequantizing the weight costs less than cuBLAS saves


def kernel_name(gemm: Gemm, target: Target) -> str | None:
    x, w, bias = gemm.x, gemm.w, gemm.bias
    m, (_, n, k) = x.shape[1], w.shape
    if gemm.offsets is not None or not w.desc or w.desc.layout != PLAIN or target.name == "interpreter":
        return None
    if bias is not None and bias.dtype != getattr(torch, gemm.out.name):
        return None
    is_large = m >= _LARGE_M and n >= 1024 and 4 * _SLAB_STEP * k <= _SLAB_BYTES
    if not x.desc:
        # float16 is left out because a weight may exceed its range. cuBLAS returns the dtype of its operands.
        dtype = x.parts.elements.dtype
        has_dtype = dtype == torch.float32 or (dtype == torch.bfloat16 and not 0 < target.capability < 80)
        sliceable = not w.desc.scheme.signed_scales and all(
            _SLAB_STEP % (side or 1) == 0 for side in w.desc.scheme.block
        )
        fits = is_large and has_dtype and sliceable and dtype == getattr(torch, gemm.out.name)
        return "cuBLAS on expanded slabs" if fits else None

    aligned = not (k % 16 or n % 16 or (x.parts.elements.data_ptr() | w.parts.elements.data_ptr()) % 16)
    if gemm.float32_sums or target.capability < 89 or not aligned or x.transposed or w.transposed:
        return None
    kinds, by_rows = (_fp8_scaling(x.desc), _fp8_scaling(w.desc)), gemm.out == dtypes.bfloat16
    if kinds == ("tensor", "tensor") and (bias is None or gemm.out != dtypes.float32):
        return "cuBLAS FP8"
    if by_rows and set(kinds) <= {"tensor", "row"}:
        return "cuBLAS FP8"
    by_blocks = kinds in (("group", "block"), ("group", "group"))
    if by_blocks and target.capability == 90 and bias is None and not (k % 512 or n % 128 or m % 4):
        return "cuBLAS FP8"
    is_mxfp4 = w.desc.scheme == schemes.mxfp4 and w.desc.axis == -1 and w.desc.packed and k % 32 == 0
    if gemm.requantize and is_mxfp4 and is_large and by_rows and kinds[0] in ("tensor", "row"):
        return "cuBLAS FP8 on requantized slabs"
    return None


def matmul(gemm: Gemm, target: Target) -> Buffer:
    x, w = gemm.x, gemm.w
    assert w.desc is not None
    values, bias = x.parts.elements[0], None if gemm.bias is None else gemm.bias[0]
    if not x.desc:
        return bind_slabs(gemm)(values, bias)
    if w.desc.scheme.element == _FP8:
        return _scaled_mm(x, w.parts.elements[0], w.parts.scales[0], bias, getattr(torch, gemm.out.name))

    out = empty(values, (len(values), w.shape[1]), gemm.out)
    for columns in _slabs(w, 1):
        slab_bias = None if bias is None else bias[columns]
        _scaled_mm(x, *as_fp8_rows(*_rows(w, columns)), slab_bias, out.dtype, out[:, columns])
    return out


def bind_slabs(gemm: Gemm, min_rows: int = 0) -> Callable[..., Buffer | None]:
    """Returns the launch of "cuBLAS on expanded slabs", for x [..., K] and a bias [N]. It declines fewer rows."""
    w, (_, n, k) = gemm.w, gemm.w.shape
    assert w.desc is not None
    ranges = _slabs(w, gemm.x.parts.elements.itemsize)
    if w.transposed:
        expanders = [bind_dequantize(w.parts, w.desc, gemm.out, columns) for columns in ranges]
    else:
        expanders = [bind_dequantize(*_rows(w, columns), gemm.out) for columns in ranges]

    def run(x: Buffer, bias: Buffer | None) -> Buffer | None:
        if x.numel() < min_rows * k:
            return None
        out = x.new_empty((*x.shape[:-1], n))
        rows, out_rows = x.view(-1, k), out.view(-1, n)
        for columns, expand in zip(ranges, expanders, strict=True):
            slab = expand()[0] if w.transposed else expand()[0].T
            if bias is None:
                torch.mm(rows, slab, out=out_rows[:, columns])
            else:
                torch.addmm(bias[columns], rows, slab, out=out_rows[:, columns])
            del slab  # before the next one is allocated
        return out

    return run


def _fp8_scaling(desc: QuantDesc) -> str | None:
    presets = {
        "tensor": schemes.fp8_tensor,
        "row": schemes.fp8_row,
        "group": schemes.fp8_group,
        "block": schemes.fp8_block,
    }
    kind = next((kind for kind, scheme in presets.items() if scheme == desc.scheme), None)
    return kind if desc.axis == -1 or kind in ("tensor", "block") else None


def _scaled_mm(x: Operand, w: Buffer, w_scales: Buffer, bias: Buffer | None, dtype: Any, out: Buffer = None) -> Buffer:
    assert x.desc is not None
    a, x_scales, w_scales = x.parts.elements[0], x.parts.scales[0], w_scales.T
    if x.desc.scheme == schemes.fp8_group:
        x_scales = x_scales.T.contiguous().T
        if w_scales.shape[1] == len(w):  # cuBLAS wants 1x128 scales column-major for both operands
            w_scales = w_scales.contiguous()
    elif x_scales.numel() > 1 or w_scales.numel() > 1:
        x_scales, w_scales = x_scales.expand(len(a), 1).contiguous(), w_scales.expand(1, len(w)).contiguous()
    x_scales, w_scales = (each.clone() if each.data_ptr() % 16 else each for each in (x_scales, w_scales))
    operands = a.view(torch.float8_e4m3fn), w.view(torch.float8_e4m3fn).T, x_scales, w_scales
    if out is None or out.is_contiguous():
        return torch_internals.scaled_mm(*operands, bias=bias, out_dtype=dtype, out=out)
    step = max(_SLAB_BYTES // 4 // (2 * len(w)), 1)
    for start in range(0, len(a), step):  # scaled_mm cannot write to a strided output
        rows = slice(start, start + step)
        row_scales = x_scales[rows].clone()
        out[rows] = torch_internals.scaled_mm(
            operands[0][rows], operands[1], row_scales, w_scales, bias=bias, out_dtype=dtype
        )
    return out


def _slabs(w: Operand, item_bytes: int) -> list[slice]:
    """Splits N into equal ranges, in multiples that fill cuBLAS's tiles."""
    _, n, k = w.shape
    max_width = _SLAB_BYTES // (k * item_bytes)
    step = 4 * _SLAB_STEP if max_width >= 4 * _SLAB_STEP else _SLAB_STEP
    count = -(-n // (max_width // step * step))
    width = -(-n // (count * step)) * step
    return [slice(start, min(start + width, n)) for start in range(0, n, width)]


def _rows(w: Operand, rows: slice) -> tuple[Parts, QuantDesc]:
    assert w.desc is not None
    (elements, scales, t), desc = w.parts, replace(w.desc, shape=(1, rows.stop - rows.start, w.desc.shape[2]))
    return Parts(elements[:, rows], scales.narrow(1, rows.start // w.desc.block[1], desc.n_blocks[1]), t), desc
