"""Multiplies two block-scaled operands on cuBLAS, where the GPU has no tensor cores for them.

Both are expanded whole, which takes more scratch memory than `matmul` may use. Only training asks for it.
"""

import torch
import triton
import triton.language as tl

from narrowfloat import torch_internals
from narrowfloat.backends.gpu.gemm.dispatch import is_triton_forced
from narrowfloat.backends.gpu.gemm.fp8_rows import as_fp8_rows
from narrowfloat.backends.gpu.gemm.triton.launch import recompute
from narrowfloat.backends.gpu.quantize import heuristics
from narrowfloat.backends.gpu.quantize.dequantize import dequantize
from narrowfloat.backends.gpu.runtime.device import Target, target_of
from narrowfloat.backends.gpu.runtime.launch import empty, launch_tiles
from narrowfloat.backends.gpu.runtime.memory import load_values, locate, store_values
from narrowfloat.backends.interface import Buffer, Gemm
from narrowfloat.formats import dtypes, schemes
from narrowfloat.formats.hardware import hardware

_SMALLEST_SIDE = 256  # smaller GEMMs keep the Triton kernel, which needs one launch and not three


def expanded_matmul(gemm: Gemm) -> Buffer | None:
    """Multiplies two matrices with narrow scales. Returns None to leave them to `matmul`."""
    x, w, target = gemm.x, gemm.w, target_of(gemm.x.parts.elements)
    assert x.desc and w.desc
    (_, m, k), n, scheme = x.shape, w.shape[1], x.desc.scheme
    if target.capability < 80 or min(m, n, k) < _SMALLEST_SIDE or x.transposed or w.transposed or is_triton_forced():
        return None
    if hardware(target.name).multiplies_natively(scheme, w.desc.scheme):
        return None
    has_fp8 = scheme == w.desc.scheme == schemes.mxfp4 and target.capability >= 89 and not (k % 32 or n % 16)
    with torch.cuda.device(target.index):
        return _in_fp8(gemm, target) if has_fp8 and gemm.out == dtypes.bfloat16 else _in_bfloat16(gemm)


def _in_fp8(gemm: Gemm, target: Target) -> Buffer:
    """Results of rows that FP8 cannot hold are computed again. The device decides which, so the host never waits."""
    x, w, bias = gemm.x, gemm.w, None if gemm.bias is None else gemm.bias[0]
    assert x.desc and w.desc
    m, n = x.shape[1], w.shape[1]
    w_inexact, x_inexact = empty(x.parts.elements, (n + m,), zeroed=True).split([n, m])
    (a, a_scales), (b, b_scales) = as_fp8_rows(x.parts, x.desc, x_inexact), as_fp8_rows(w.parts, w.desc, w_inexact)
    a, b = a.view(torch.float8_e4m3fn), b.view(torch.float8_e4m3fn)
    out = torch_internals.scaled_mm(a, b.T, a_scales, b_scales.T, bias=bias, out_dtype=torch.bfloat16)
    recompute(gemm, target, out, x_inexact, w_inexact)
    return out


def _in_bfloat16(gemm: Gemm) -> Buffer:
    x, w, bias = gemm.x, gemm.w, None if gemm.bias is None else gemm.bias[0]
    assert x.desc and w.desc
    dtype = getattr(torch, gemm.out.name)
    # Elements times block scales are exact in bfloat16. The tensor scales are not, so they multiply the result.
    a = dequantize(x.parts._replace(tensor_scale=None), x.desc, dtypes.bfloat16)[0]
    b = dequantize(w.parts._replace(tensor_scale=None), w.desc, dtypes.bfloat16)[0]
    with torch.autocast("cuda", enabled=False):
        if dtype == torch.bfloat16 and x.parts.tensor_scale is None:
            return torch.nn.functional.linear(a, b, bias)
        sums = torch.mm(a, b.T) if dtype == torch.bfloat16 else torch.mm(a, b.T, out_dtype=torch.float32)
    out = sums if sums.dtype == dtype else torch.empty_like(sums, dtype=dtype)
    arguments = sums, out, x.parts.tensor_scale, w.parts.tensor_scale, bias
    launch_tiles(_finish_kernel, (1, len(a), len(b)), heuristics.for_cast(len(b)), *arguments)
    return out


@triton.jit
def _finish_kernel(
    sums: tl.tensor,
    out: tl.tensor,
    x_scale: tl.tensor,
    w_scale: tl.tensor,
    bias: tl.tensor,
    batches: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    tile: tl.constexpr,
) -> None:
    at = locate(rows, columns, tile)
    if tile.overshoots and at.batch >= batches:
        return
    values = load_values(sums, at, tile).to(tl.float32)
    if x_scale is not None:
        values = values * tl.load(x_scale) * tl.load(w_scale)
    if bias is not None:
        places = at.column + tl.arange(0, tile.columns)[None, :]
        values += tl.load(bias + places, mask=places < columns).to(tl.float32)
    store_values(out, values.to(out.dtype.element_ty), at, tile)
