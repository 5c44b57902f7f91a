"""`quantize_model`: packs the weights of a model that is in memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from narrowfloat.arrays.quantized import Quantized
from narrowfloat.errors import InvalidValueError, require
from narrowfloat.formats.schemes import Scheme
from narrowfloat.recipes import LayerPlan, Plan, Recipe
from narrowfloat.torch import packing
from narrowfloat.torch.calibration.layers import Weight
from narrowfloat.torch.integrations.transformers.save import patch_model
from narrowfloat.torch.nn.modules import is_conv1d
from narrowfloat.torch.nn.packed_weight import PackedWeight
from narrowfloat.torch.selection import ModelReport, plan_for, skipped_modules, summarize_reasons
from narrowfloat.torch.transformers_internals import expert_weight_names, has_transposed_weights


def quantize_model(
    model: nn.Module,
    scheme: str | Scheme,
    *,
    scale_rule: str | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    activations: str | Scheme | None = None,
    calibration: Iterable[Any] | None = None,
) -> ModelReport:
    """Replaces linear layers, Conv1D layers and transformers' experts with packed ones, in place and on their device.

    Output heads, routers and embeddings are kept unless they are included. Modules that share a weight are packed
    together, or not at all. If an argument or a weight is refused, the model is unchanged.

    Args:
        model: any torch module that has no PEFT adapter. Add an adapter afterwards, with `add_lora`.
        scheme: the weights' scheme, such as "nvfp4".
        scale_rule: how block scales are chosen. The default is "search" for NVFP4, and otherwise the scheme's own.
        include: globs over module names, for modules to quantize besides the default ones.
        exclude: globs for modules to keep as they are. They win over `include`.
        activations: the scheme, or "int8", to which each `Linear` may round its input.
        calibration: batches of the model's inputs, to which the weights are fitted rather than rounded to nearest. Each
            is a tensor, a tuple of arguments or a dict of keyword arguments. All their activations are held at once.

    Returns:
        The modules that were packed, and why the others were not.
    """
    recipe = Recipe.parse("quantize_model", scheme, scale_rule, include, exclude, activations)
    _check_no_adapter(model)
    plan = plan_for(model, recipe)
    skipped = skipped_modules(plan.kept)
    if not plan.layers:
        raise InvalidValueError(f"quantize_model: there is nothing to quantize ({summarize_reasons(skipped)})")
    for layer in plan.layers.values():
        for weight in _weights(model.get_submodule(layer.module)).values():
            if weight.is_meta or not packing.is_finite(weight):
                raise InvalidValueError(
                    f"quantize_model: {layer.module} has {'no values' if weight.is_meta else 'NaN or infinity'}",
                    "load or repair it, or exclude it",
                )

    nearest = list(_nearest_weights(model, plan))
    calibrated: Mapping[str, Quantized] = {}
    if calibration is not None:
        calibrated = _calibrate(model, recipe.scheme, [each for _, weights in nearest for each in weights], calibration)
    for layer, weights in nearest:
        packed = {
            each.attribute: calibrated[each.name] if each.name in calibrated else each.nearest() for each in weights
        }
        _replace(model, plan, layer.tied, packed)
    patch_model(model)
    return ModelReport(tuple(layer.module for layer in plan.layers.values()), skipped)


def _nearest_weights(model: nn.Module, plan: Plan) -> Iterator[tuple[LayerPlan, list[Weight]]]:
    """Yields each layer with its weights. They refer to the model by name, so a replaced module can be freed."""

    def round_to_nearest(layer: LayerPlan, attribute: str, shared_scale: Any) -> Quantized:
        return packing.quantize_weight(_weights(model.get_submodule(layer.module))[attribute], layer, shared_scale)

    for group in plan.groups():
        matrices = (model.get_submodule(layer.module).weight for layer in group)
        shared_scale = packing.shared_tensor_scale(matrices, group[0]) if len(group) > 1 else None
        for layer in group:
            names = {key: f"{layer.module}.{key}" for key in _weights(model.get_submodule(layer.module))}
            yield (
                layer,
                [
                    Weight(name, name, partial(round_to_nearest, layer, key, shared_scale))
                    for key, name in names.items()
                ],
            )


def _calibrate(model: nn.Module, scheme: Scheme, weights: Sequence[Weight], batches: Any) -> dict[str, Quantized]:
    if scheme.signed_scales:
        raise InvalidValueError(
            f"quantize_model: {scheme} has signed scales, which cannot be calibrated", "choose mxfp4 or nvfp4"
        )
    require("greenlet", "calibration", extra="torch")
    from narrowfloat.torch.calibration.in_memory import calibrate_model

    return calibrate_model(model, weights, batches)


def _check_no_adapter(model: nn.Module) -> None:
    """An adapter must stay unquantized, and only `add_lora` prepares PEFT's layers for a packed base layer."""
    if any(hasattr(module, "peft_config") or hasattr(module, "adapter_layer_names") for module in model.modules()):
        raise InvalidValueError(
            "quantize_model: the model has a PEFT adapter",
            "quantize the base model alone and then call narrowfloat.torch.add_lora(model, adapter_folder), or first "
            "merge the adapter with PeftModel.merge_and_unload",
        )


def _replace(model: nn.Module, plan: Plan, tied: Sequence[str], weights: Mapping[str, Quantized]) -> None:
    """Packs the layers that share one weight."""
    layers = [plan.layers[name] for name in tied]
    modules = {model.get_submodule(layer.module): layer for layer in layers}
    first = model.get_submodule(layers[0].module)
    dtype = next(first.parameters()).dtype
    if expert_weight_names(first):
        packed = {first: packing.pack_experts(first, weights, dtype)}
    else:
        weight = PackedWeight(weights["weight"], dtype)
        packed = {module: packing.pack_module(module, weight, layer.activations) for module, layer in modules.items()}
    for layer in layers:
        model.set_submodule(layer.module, packed[model.get_submodule(layer.module)])


def _weights(module: nn.Module) -> dict[str, Tensor]:
    """Returns the module's weights as [..., out, in], by their attribute names."""
    if names := expert_weight_names(module):
        return {
            name: getattr(module, name).mT if has_transposed_weights(module) else getattr(module, name)
            for name in names
        }
    return {"weight": module.weight.T if is_conv1d(module) else module.weight}
