"""Multiplies matrices by dequantizing both operands. Unlike the other back ends, its scratch memory has no bound."""

import itertools
from dataclasses import replace

import numpy as np

from narrowfloat.backends.float_modes import in_default_modes
from narrowfloat.backends.interface import Buffer, Gemm, Operand, Parts
from narrowfloat.backends.reference.blocks import dequantize
from narrowfloat.backends.tiling import untile
from narrowfloat.formats.dtypes import float32
from narrowfloat.formats.layouts import PLAIN


def bind_matmul(gemm: Gemm, out_shape: tuple[int, ...]) -> None:
    return None


def kernel_name(gemm: Gemm) -> str:
    return "NumPy float32 matmul"


@in_default_modes
@np.errstate(all="ignore")
def matmul(gemm: Gemm) -> Buffer:
    x, w, bias = _as_float32(gemm.x)[0], _as_float32(gemm.w), gemm.bias
    out = np.zeros((len(x), w.shape[1]), np.float32)
    for g, (start, stop) in enumerate(itertools.pairwise((0, len(x)) if gemm.offsets is None else gemm.offsets)):
        out[start:stop] = x[start:stop] @ w[g].T
        if bias is not None:
            out[start:stop] += bias[g % len(bias)].astype(np.float32)
    return out.astype(gemm.out.numpy)


def _as_float32(operand: Operand) -> Buffer:
    """Returns the operand as float32 [batch, N, K]."""
    (elements, scales, t), desc = operand.parts, operand.desc
    if desc:
        plain = replace(desc, layout=PLAIN)
        elements = untile(elements, desc.layout.elements, *plain.stored_elements_shape[1:])
        if desc.scales_transposed:
            scales = untile(scales, desc.layout.scales, *desc.scales_shape[:0:-1]).swapaxes(1, 2)
        else:
            scales = untile(scales, desc.layout.scales, *desc.scales_shape[1:])
        elements = dequantize(Parts(elements, scales, t), plain, float32)
    return (elements.swapaxes(1, 2) if operand.transposed else elements).astype(np.float32, copy=False)
