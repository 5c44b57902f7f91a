"""Rounds a layer's input as a server that quantizes activations does, to show what that does to a model."""

import torch
from torch import Tensor

from narrowfloat.formats.schemes import Scheme
from narrowfloat.ops.dequantize import dequantize
from narrowfloat.ops.quantize import quantize


def round_activations(x: Tensor, scheme: Scheme, static_scale: float | None = None) -> Tensor:
    """Returns `x` [..., in] quantized to `scheme` and back.

    Args:
        static_scale: the tensor scale, or the one scale of a scheme that has no other. By default it follows `x`.
    """
    if not x.numel():
        return x
    rows, options = x.reshape(-1, x.shape[-1]), {}
    if static_scale is not None and scheme.tensor_scaled:
        options["tensor_scale"] = torch.full((), static_scale, device=x.device, dtype=torch.float32)
    elif static_scale is not None:
        options["scales"] = torch.full((1, 1), static_scale, device=x.device, dtype=getattr(torch, scheme.scale.name))
    return dequantize(quantize(rows, scheme, **options), x.dtype).reshape(x.shape)
