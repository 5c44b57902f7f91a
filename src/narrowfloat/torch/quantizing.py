"""`quantize_model`: packs the weights of a model that is in memory."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from narrowfloat.arrays.array import Array
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints import layers
from narrowfloat.checkpoints.quantizer import choose_rule
from narrowfloat.errors import InvalidValueError
from narrowfloat.formats.schemes import Scheme, parse_scheme
from narrowfloat.ops.quantize import quantize, tensor_scale
from narrowfloat.torch.choosing import ModelReport, choose, summarize
from narrowfloat.torch.experts import replace_experts, stacked_names
from narrowfloat.torch.modules import Embedding, Linear, check_activations, is_conv1d
from narrowfloat.torch.pretrained_saving import adopt
from narrowfloat.torch.weights import PackedWeight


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
    scheme = parse_scheme("quantize_model", scheme)
    rule = choose_rule("quantize_model", scheme, scale_rule)
    check_activations("quantize_model", activations)
    ties, skipped = choose(model, include, exclude)
    if not ties:
        raise InvalidValueError(f"quantize_model: nothing to quantize ({summarize(skipped)})")
    fused, architectures = defaultdict(list), _architectures(model)
    for names in ties:
        matrices = _matrices(model.get_submodule(names[0]))
        key: object = names[0]
        if "weight" in matrices:
            architecture = next(each for prefix, each in architectures.items() if names[0].startswith(prefix))
            key = layers.tensor_scale_group(names[0], matrices["weight"].shape[-1], architecture)
        fused[key].append(names)
        for weight in matrices.values():
            if weight.is_meta or not is_finite(weight):
                raise InvalidValueError(
                    f"quantize_model: {names[0]} has {'no values' if weight.is_meta else 'NaN or infinity'}",
                    "load or repair it, or exclude it",
                )

    for group in fused.values():
        t = None
        if scheme.tensor_scaled and len(group) > 1:
            t = tensor_scale([model.get_submodule(names[0]).weight for names in group], scheme, scale_rule=rule)
        for names in group:
            first = model.get_submodule(names[0])
            weights = {key: _quantize(each, scheme, rule, t) for key, each in _matrices(first).items()}
            dtype = next(first.parameters()).dtype
            if stacked_names(first):
                packed = {first: replace_experts(first, weights, dtype)}
            else:
                shared = PackedWeight(weights["weight"], dtype)
                packed = {each: pack(each, shared, activations) for each in set(map(model.get_submodule, names))}
            for name in names:
                model.set_submodule(name, packed[model.get_submodule(name)])
    adopt(model)
    return ModelReport(tuple(name for names in ties for name in names), skipped)


def _architectures(model: nn.Module) -> dict[str, str | None]:
    """The `model_type` of each outermost transformers model, by the prefix of its modules' names; then a default."""
    found: dict[str, str | None] = {}
    for name, module in model.named_modules():
        if hasattr(module, "all_tied_weights_keys") and not any(map(f"{name}.".startswith, found)):
            found[name and f"{name}."] = module.config.model_type or None
    return found | {"": found.get("")}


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
