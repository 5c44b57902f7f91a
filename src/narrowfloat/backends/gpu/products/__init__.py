"""Matrix products on a GPU. The first of three ways that takes a product runs it."""

import os
from typing import Any

import torch

from narrowfloat.backends.gpu.launch import Target, target_of
from narrowfloat.backends.gpu.products import cublas, few_rows, tiled
from narrowfloat.backends.interface import Buffer, Product
from narrowfloat.errors import check_choice


def multiply(product: Product) -> Buffer:
    way, _, target = _choose(product)
    if target.index < 0 or target.index == torch._C._cuda_getDevice():
        return way.multiply(product, target)
    with torch.cuda.device(target.index):
        return way.multiply(product, target)


def name_kernel(product: Product) -> str:
    return _choose(product)[1]


def _choose(product: Product) -> tuple[Any, str, Target]:
    target = target_of(product.x.parts.elements)
    if only := os.environ.get("NARROWFLOAT_GPU_KERNEL"):
        check_choice("NARROWFLOAT_GPU_KERNEL", "kernel", only, ("triton",))
    for way in () if only else (few_rows, cublas):
        if name := way.name(product, target):
            return way, name, target
    return tiled, tiled.name(product, target), target
