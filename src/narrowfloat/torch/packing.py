"""Quantizes a layer's weights as its `LayerPlan` says, and builds the packed module that replaces it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from narrowfloat.arrays.array import Array
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.formats.schemes import Scheme
from narrowfloat.ops.quantize import quantize, tensor_scale
from narrowfloat.recipes import LayerPlan
from narrowfloat.torch.nn.experts import DenseExperts, Experts, GroupedLinear
from narrowfloat.torch.nn.modules import Embedding, Linear, is_conv1d
from narrowfloat.torch.nn.packed_weight import PackedWeight
from narrowfloat.torch.transformers_internals import apply_expert_activation, expert_weight_names, is_dense_experts


def is_finite(weight: Tensor) -> bool:
    """Checks for NaN and infinity without a full-size temporary, which `aminmax` makes of a transposed view."""
    weight = weight.detach() if weight.is_contiguous() else weight.detach().mT
    return bool(torch.stack(weight.aminmax()).float().isfinite().all())


def shared_tensor_scale(weights: Iterable[Tensor], layer: LayerPlan) -> Any:
    """Returns the tensor scale for the `weights` of the layer's group."""
    return tensor_scale(weights, layer.scheme, scale_rule=layer.scale_rule)


def quantize_weight(weight: Tensor, layer: LayerPlan, shared_scale: Any = None) -> Quantized:
    """Quantizes a weight [..., out, in]. Each expert in a stack is quantized as a tensor of its own."""
    if weight.ndim == 3:
        return stack([quantize_weight(matrix, layer) for matrix in weight])
    return quantize(weight, layer.scheme, scale_rule=layer.scale_rule, tensor_scale=shared_scale)


def stack(matrices: Sequence[Quantized]) -> Quantized:
    """Stacks torch matrices of one shape and scheme, which are in the plain layout and blocked along their rows."""

    def join(parts: list[Any]) -> Any:
        if not isinstance(first := parts[0], Array):
            return None if first is None else torch.stack(parts)
        data = torch.stack([part.data for part in parts])
        return Array(data, first.dtype, (len(parts), *first.shape), framework="torch")

    elements, scales = join([q.elements for q in matrices]), join([q.scales for q in matrices])
    return Quantized(elements, scales, matrices[0].scheme, tensor_scale=join([q.tensor_scale for q in matrices]))


def pack_module(module: nn.Module, weight: PackedWeight, activations: str | Scheme | None) -> nn.Module:
    """Returns the replacement for a linear layer, a Conv1D or an embedding."""
    if type(module) is nn.Embedding:
        return Embedding(weight, padding_idx=module.padding_idx).train(module.training)
    if isinstance(module, nn.Embedding):  # a subclass does more than look rows up, so only its weight is replaced
        del module.weight
        module.weight = weight
        return module
    return Linear(weight, module.bias, activations=activations, is_conv1d=is_conv1d(module)).train(module.training)


def pack_experts(module: nn.Module, weights: Mapping[str, Quantized], dtype: torch.dtype) -> nn.Module:
    """Returns the replacement for transformers' experts. It takes over their biases, and deletes their weights.

    Args:
        weights: the stacks [experts, out, in], under the names that `Experts` takes.
    """
    projections = {
        name: GroupedLinear(weight, getattr(module, f"{name}_bias", None), dtype=dtype)
        for name, weight in weights.items()
    }
    for name in expert_weight_names(module):
        delattr(module, name)
        if hasattr(module, f"{name}_bias"):
            delattr(module, f"{name}_bias")
    kind = DenseExperts if is_dense_experts(module) else Experts
    return kind(projections, ExpertActivation(module)).train(module.training)


class ExpertActivation(nn.Module):
    """Keeps transformers' experts, without their weights, because each family has its own activation and gating."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.original = original

    def forward(self, x: Tensor) -> Tensor:
        return apply_expert_activation(self.original, x)
