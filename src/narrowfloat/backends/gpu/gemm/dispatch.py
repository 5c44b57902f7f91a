"""Runs a GEMM on the first implementation that accepts it: our CUDA kernels, cuBLAS, or the Triton kernel.

Each implementation is a module with `matmul` and `kernel_name`. The latter returns None to decline a GEMM.
"""

import math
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


def matmul(gemm: Gemm) -> Buffer:
    implementation, _, target = _choose(gemm)
    if target.index < 0 or target.index == current_cuda_device():
        return implementation.matmul(gemm, target)
    with torch.cuda.device(target.index):
        return implementation.matmul(gemm, target)


def bind_matmul(gemm: Gemm, out_shape: tuple[int, ...]) -> Callable[..., Buffer | None] | None:
    """Returns a launch that repeats `gemm` on other numbers of rows, if x is not quantized and Triton is not used."""
    implementation, _, target = _choose(gemm)
    if implementation is cublas and not gemm.x.desc and target.index == current_cuda_device():
        return cublas.bind_slabs(gemm, min(gemm.x.shape[1], _cublas_first_m(gemm)))
    bound = _bind(gemm, implementation, target)
    return bound.run if bound else None


def bind_indexed(gemm: Gemm) -> Callable[..., Buffer] | None:
    """Returns `BoundGemm.run_indexed` for a grouped GEMM's weight, or None if no CUDA kernel accepts that."""
    implementation, _, target = _choose(gemm)
    bound = _bind(gemm, implementation, target)
    return bound.run_indexed if bound else None


def _bind(gemm: Gemm, implementation: Any, target: Target) -> cuda_gemm.BoundGemm | None:
    if implementation is not cuda_gemm or target.index != current_cuda_device():
        return None
    return cuda_gemm.BoundGemm(gemm, target, _cublas_first_m(gemm) - 1 if gemm.offsets is None else math.inf)


def kernel_name(gemm: Gemm) -> str:
    return _choose(gemm)[1]


def is_triton_forced() -> bool:
    if forced := os.environ.get("NARROWFLOAT_GPU_KERNEL"):
        check_choice("NARROWFLOAT_GPU_KERNEL", "kernel", forced, ("triton",))
    return bool(forced)


def _cublas_first_m(gemm: Gemm) -> int:
    """Returns the M from which cuBLAS beats wgmma. The first must dequantize the weight, and the second rearrange x."""
    return max(3072, gemm.w.shape[1] // 6)


def _choose(gemm: Gemm) -> tuple[Any, str, Target]:
    """Returns the implementation, the name of its kernel, and the device."""
    target = target_of(gemm.x.parts.elements)
    preferred = (cuda_gemm, cublas) if gemm.x.shape[1] < _cublas_first_m(gemm) else (cublas, cuda_gemm)
    for implementation in () if is_triton_forced() else preferred:
        if name := implementation.kernel_name(gemm, target):
            return implementation, name, target
    return triton_gemm, triton_gemm.kernel_name(gemm, target), target
