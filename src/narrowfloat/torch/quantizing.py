"""`quantize_model`: packs the weights of a model that is in memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from narrowfloat.arrays.array import Array
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.errors import InvalidValueError
from narrowfloat.formats.schemes import Scheme
from narrowfloat.ops.quantize import quantize, tensor_scale
from narrowfloat.recipes import LayerPlan, Recipe
from narrowfloat.torch.integrations.transformers.save import adopt
from narrowfloat.torch.nn.experts import replace_experts, stacked_names
from narrowfloat.torch.nn.modules import Embedding, Linear, is_conv1d
from narrowfloat.torch.nn.packed_weight import PackedWeight
from narrowfloat.torch.selection import ModelReport, plan_for, skipped_modules, summarize


def quantize_model(
    model: nn.Module,
    scheme: str | Scheme,
    *,
    scale_rule: str | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    activations: str | Scheme | None = None,
) -> ModelReport:
    """Replaces linear layers, Conv1D layers and transformers' experts with packed ones, in place and on their device.

    Output heads, routers and embeddings are kept. Modules that share a weight are packed together, or not at all.
    If an argument or a weight is refused, the model is unchanged.

    Args:
        scale_rule, include, exclude: as in `quantize_checkpoint`, with globs over the modules' names.
        activations: for each `Linear`, as in `nf.linear`.
    """
    plan = plan_for(model, Recipe.parse("quantize_model", scheme, scale_rule, include, exclude, activations))
    if not plan.layers:
        raise InvalidValueError(f"quantize_model: nothing to quantize ({summarize(skipped_modules(plan.kept))})")
    for layer in plan.layers.values():
        for weight in _matrices(model.get_submodule(layer.module)).values():
            if weight.is_meta or not is_finite(weight):
                raise InvalidValueError(
                    f"quantize_model: {layer.module} has {'no values' if weight.is_meta else 'NaN or infinity'}",
                    "load or repair it, or exclude it",
                )

    for group in plan.groups():
        t = None
        if len(group) > 1:
            weights = [model.get_submodule(layer.module).weight for layer in group]
            t = tensor_scale(weights, group[0].scheme, scale_rule=group[0].scale_rule)
        for layer in group:
            _replace(model, layer, t)
    adopt(model)
    return ModelReport(tuple(layer.module for layer in plan.layers.values()), skipped_modules(plan.kept))


def _replace(model: nn.Module, layer: LayerPlan, t: Any) -> None:
    """Packs a layer, and those that are tied to it."""
    names, first = [name.removesuffix(".weight") for name in layer.tied], model.get_submodule(layer.module)
    weights = {key: _quantize(each, layer.scheme, layer.scale_rule, t) for key, each in _matrices(first).items()}
    dtype = next(first.parameters()).dtype
    if stacked_names(first):
        packed = {first: replace_experts(first, weights, dtype)}
    else:
        shared = PackedWeight(weights["weight"], dtype)
        packed = {each: pack(each, shared, layer.activations) for each in set(map(model.get_submodule, names))}
    for name in names:
        model.set_submodule(name, packed[model.get_submodule(name)])


def pack(module: nn.Module, weight: PackedWeight, activations: str | Scheme | None = None) -> nn.Module:
    """What stands in for a module without an `obstacle`, other than experts."""
    if type(module) is nn.Embedding:
        return Embedding(weight, padding_idx=module.padding_idx).train(module.training)
    if isinstance(module, nn.Embedding):  # it does more than look rows up, so only its weight is replaced
        del module.weight
        module.weight = weight
        return module
    return Linear(weight, module.bias, activations=activations, is_conv1d=is_conv1d(module)).train(module.training)


def is_finite(weight: Tensor) -> bool:
    """Without a temporary of its size, which `aminmax` would make of a transposed view."""
    weight = weight.detach() if weight.is_contiguous() else weight.detach().mT
    return bool(torch.stack(weight.aminmax()).float().isfinite().all())


def _matrices(module: nn.Module) -> dict[str, Tensor]:
    """Its weights as [..., out, in]."""
    if names := stacked_names(module):
        return {name: getattr(module, name).mT if module.is_transposed else getattr(module, name) for name in names}
    return {"weight": module.weight.T if is_conv1d(module) else module.weight}


def _quantize(weight: Tensor, scheme: Scheme, rule: str, t: Any) -> Quantized:
    """Each expert gets any tensor-wide scale for itself."""
    if weight.ndim == 2:
        return quantize(weight, scheme, scale_rule=rule, tensor_scale=t)
    return stack([quantize(matrix, scheme, scale_rule=rule) for matrix in weight])


def stack(matrices: Sequence[Quantized]) -> Quantized:
    """Matrices of one shape and scheme, held in torch in the plain layout and blocked along their rows, as experts."""

    def join(parts: list[Any]) -> Any:
        if not isinstance(first := parts[0], Array):
            return None if first is None else torch.stack(parts)
        return Array(
            torch.stack([part.data for part in parts]), first.dtype, (len(parts), *first.shape), framework="torch"
        )

    elements, scales, t = (join([getattr(each, name) for each in matrices]) for name in Quantized._CHILDREN)
    return Quantized(elements, scales, matrices[0].scheme, tensor_scale=t)
