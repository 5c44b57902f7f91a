"""Runs a GEMM on the first implementation that accepts it: our CUDA kernels, cuBLAS, or the Triton kernel.

Each implementation is a module with `matmul` and `kernel_name`. The latter returns None to decline a GEMM.
"""

import os
from collections.abc import Callable
from typing import Any

import torch

from narrowfloat.backends.gpu.gemm import cublas
from narrowfloat.backends.gpu.gemm.cuda import launch as cuda_gemm
from narrowfloat.backends.gpu.gemm.triton import launch as triton_gemm
from narrowfloat.backends.gpu.runtime.device import Target, target_of
from narrowfloat.backends.interface import Buffer, Gemm
from narrowfloat.errors import check_choice
from narrowfloat.torch_internals import current_cuda_device

_CUBLAS_FIRST_M = 3072  # from this M on, cuBLAS beats wgmma even though the weight must be dequantized for it


def matmul(gemm: Gemm) -> Buffer:
    implementation, _, target = _choose(gemm)
    if target.index < 0 or target.index == current_cuda_device():
        return implementation.matmul(gemm, target)
    with torch.cuda.device(target.index):
        return implementation.matmul(gemm, target)


def bind_matmul(gemm: Gemm, out_shape: tuple[int, ...]) -> Callable[[Buffer, Buffer], Buffer] | None:
    """Returns a cached launch that repeats `gemm` on another contiguous x and bias. Only the CUDA kernels have one."""
    implementation, _, target = _choose(gemm)
    can_bind = implementation is cuda_gemm and target.index == current_cuda_device()
    return cuda_gemm.bind_matmul(gemm, target, out_shape) if can_bind else None


def kernel_name(gemm: Gemm) -> str:
    return _choose(gemm)[1]


def _choose(gemm: Gemm) -> tuple[Any, str, Target]:
    """Returns the implementation, the name of its kernel, and the device."""
    target = target_of(gemm.x.parts.elements)
    if forced := os.environ.get("NARROWFLOAT_GPU_KERNEL"):
        check_choice("NARROWFLOAT_GPU_KERNEL", "kernel", forced, ("triton",))
    preferred = (cuda_gemm, cublas) if gemm.x.shape[1] < _CUBLAS_FIRST_M else (cublas, cuda_gemm)
    for implementation in () if forced else preferred:
        if name := implementation.kernel_name(gemm, target):
            return implementation, name, target
    return triton_gemm, triton_gemm.kernel_name(gemm, target), target
