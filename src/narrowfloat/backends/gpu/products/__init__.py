"""Matrix products on a GPU. The first of three ways that takes a product runs it."""

import os
from collections.abc import Callable
from typing import Any

import torch

from narrowfloat.backends.gpu.launch import Target, target_of
from narrowfloat.backends.gpu.products import cublas, cuda, tiled
from narrowfloat.backends.interface import Buffer, Product
from narrowfloat.errors import check_choice

_CUBLAS_FIRST_ROWS = 3072  # from here on it beats wgmma, even though the weight is expanded for it


def multiply(product: Product) -> Buffer:
    way, _, target = _choose(product)
    if target.index < 0 or target.index == torch._C._cuda_getDevice():
        return way.multiply(product, target)
    with torch.cuda.device(target.index):
        return way.multiply(product, target)


def bind(product: Product, out_shape: tuple[int, ...]) -> Callable[[Buffer, Buffer], Buffer] | None:
    """A quicker way to repeat `product` on other contiguous x and bias, where a call's own time matters."""
    way, _, target = _choose(product)
    is_current = way is cuda and target.index == torch._C._cuda_getDevice()
    return cuda.bind(product, target, out_shape) if is_current else None


def name_kernel(product: Product) -> str:
    return _choose(product)[1]


def _choose(product: Product) -> tuple[Any, str, Target]:
    target = target_of(product.x.parts.elements)
    if only := os.environ.get("NARROWFLOAT_GPU_KERNEL"):
        check_choice("NARROWFLOAT_GPU_KERNEL", "kernel", only, ("triton",))
    ways = (cuda, cublas) if product.x.shape[1] < _CUBLAS_FIRST_ROWS else (cublas, cuda)
    for way in () if only else ways:
        if name := way.name(product, target):
            return way, name, target
    return tiled, tiled.name(product, target), target
