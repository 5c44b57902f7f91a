"""Matrix products on a GPU. The first of three ways that takes a product runs it."""

import os
from collections.abc import Callable
from typing import Any

import torch

from narrowfloat.backends.gpu.gemm import cublas
from narrowfloat.backends.gpu.gemm.cuda import launch as cuda_gemm
from narrowfloat.backends.gpu.gemm.triton import launch as triton_gemm
from narrowfloat.backends.gpu.runtime.launch import Target, target_of
from narrowfloat.backends.interface import Buffer, Gemm
from narrowfloat.errors import check_choice

_CUBLAS_FIRST_ROWS = 3072  # from here on it beats wgmma, even though the weight is expanded for it


def matmul(gemm: Gemm) -> Buffer:
    way, _, target = _choose(gemm)
    if target.index < 0 or target.index == torch._C._cuda_getDevice():
        return way.matmul(gemm, target)
    with torch.cuda.device(target.index):
        return way.matmul(gemm, target)


def bind_matmul(gemm: Gemm, out_shape: tuple[int, ...]) -> Callable[[Buffer, Buffer], Buffer] | None:
    """A quicker way to repeat `gemm` on other contiguous x and bias, where a call's own time matters."""
    way, _, target = _choose(gemm)
    is_current = way is cuda_gemm and target.index == torch._C._cuda_getDevice()
    return cuda_gemm.bind_matmul(gemm, target, out_shape) if is_current else None


def kernel_name(gemm: Gemm) -> str:
    return _choose(gemm)[1]


def _choose(gemm: Gemm) -> tuple[Any, str, Target]:
    target = target_of(gemm.x.parts.elements)
    if only := os.environ.get("NARROWFLOAT_GPU_KERNEL"):
        check_choice("NARROWFLOAT_GPU_KERNEL", "kernel", only, ("triton",))
    ways = (cuda_gemm, cublas) if gemm.x.shape[1] < _CUBLAS_FIRST_ROWS else (cublas, cuda_gemm)
    for way in () if only else ways:
        if name := way.name(gemm, target):
            return way, name, target
    return triton_gemm, triton_gemm.name(gemm, target), target
