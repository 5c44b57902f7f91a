"""Loads a checkpoint as a diffusers model whose quantized weights stay packed."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.loading import Checkpoint
from narrowfloat.checkpoints.pipeline import preparation
from narrowfloat.errors import CheckpointError, InvalidTypeError
from narrowfloat.formats.schemes import Scheme
from narrowfloat.recipes import Recipe
from narrowfloat.torch import packing
from narrowfloat.torch.integrations.diffusers import internals, single_files
from narrowfloat.torch.integrations.diffusers.layer import PackedLinear
from narrowfloat.torch.integrations.diffusers.save import patch_model
from narrowfloat.torch.nn.modules import is_plain_linear
from narrowfloat.torch.nn.packed_weight import PackedWeight
from narrowfloat.torch.selection import is_diffusers_class, plan_for, skipped_modules, summarize_reasons


def is_diffusion_model(checkpoint: Checkpoint, model_class: Any, config: Any) -> bool:
    if model_class is not None and not str(getattr(model_class, "__module__", "")).startswith("diffusers."):
        return is_diffusers_class(model_class)
    configs = config, _own_config(checkpoint)
    return model_class is not None or any(
        isinstance(each, Mapping) and preparation.is_diffusers(each) for each in configs
    )


def _own_config(checkpoint: Checkpoint) -> dict[str, Any] | None:
    return preparation.plain_config(checkpoint) or single_files.flux_config(checkpoint.entries)


def load_model(
    checkpoint: Checkpoint,
    model_class: Any,
    config: Any,
    settings: Mapping[str, Any],
    recipe: Recipe | None,
    device: str,
    dtype: torch.dtype,
    activations: str | Scheme | None,
) -> Any:
    """Builds the model without weights, and then fills it one tensor at a time."""
    model = _empty_model(checkpoint, model_class, config, settings, dtype)
    stored = {
        name: each for name, each in checkpoint.entries.items() if not preparation.is_calibration(checkpoint, name)
    }
    entries = single_files.with_diffusers_names(model, stored)
    state = model.state_dict()
    _check_fit(model, state, entries, checkpoint)
    packed = _quantized(model, entries, recipe, device) if recipe else {}
    expanded = []
    for name, empty in state.items():
        module, entry = model.get_submodule(name.rpartition(".")[0]), entries[name]
        is_packable = is_plain_linear(module) and name.endswith(".weight") and not entry.transform
        is_float32 = internals.stays_in_float32(model, name)  # Wan casts its timesteps to such a parameter's dtype
        if name in packed:
            continue
        if (entry.scheme or single_files.is_cast_to_fp8(entry)) and is_packable and not is_float32:
            packed[name] = single_files.read_packed(entry).to(device)
        else:
            expanded += [name] * bool(entry.scheme)
            wanted = torch.float32 if is_float32 else dtype
            tensor = single_files.read_tensor(entry).to(
                device, wanted if empty.is_floating_point() else None, copy=True
            )
            module.load_state_dict({name.rpartition(".")[2]: tensor}, strict=False, assign=True)
    if expanded:
        warnings.warn(
            f"from_pretrained: {len(expanded)} weights, such as {expanded[0]!r}, were dequantized, because no packed "
            "layer can replace their modules",
            stacklevel=3,
        )
    is_packed = bool(packed)
    for name in list(packed):
        owner = name.removesuffix(".weight")
        module, weight = model.get_submodule(owner), PackedWeight(packed.pop(name), dtype)
        if is_plain_linear(module):
            model.set_submodule(owner, PackedLinear(weight, module.bias, activations))
        else:
            model.set_submodule(owner, packing.pack_module(module, weight, None))
    if is_packed:
        patch_model(model)
    return model.to(device).eval()


def _empty_model(
    checkpoint: Checkpoint, kind: Any, config: Any, settings: Mapping[str, Any], dtype: torch.dtype
) -> Any:
    diffusers = internals.import_diffusers("from_pretrained")
    from accelerate import init_empty_weights

    if kind is diffusers.AutoModel:
        kind = None
    if kind is not None and not is_diffusers_class(kind):
        raise InvalidTypeError(
            f"from_pretrained: model_class is {kind!r}", "pass a model's class, such as FluxTransformer2DModel"
        )
    if not isinstance(config, Mapping | None):
        raise InvalidTypeError(
            f"from_pretrained: config is a {type(config).__name__}",
            "pass the dict that the class's load_config returns",
        )
    own = _own_config(checkpoint)
    if (config := own if config is None else config) is None:
        raise CheckpointError(
            f"from_pretrained: there is no diffusers config for {checkpoint.path}",
            "pass config=, such as what model_class.load_config returns",
        )
    name = config.get("_class_name") or (own or {}).get("_class_name")
    if kind is None and not is_diffusers_class(kind := getattr(diffusers, str(name), None)):
        raise CheckpointError(
            f"from_pretrained: diffusers {diffusers.__version__} has no model {name!r}, and a "
            "checkpoint's own code is never run",
            "upgrade diffusers, or import the model's class and pass model_class=",
        )
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)  # as diffusers does, for the buffers that checkpoints do not hold
    try:
        with init_empty_weights():
            model = kind.from_config(
                {key: each for key, each in config.items() if key != "quantization_config"}, **settings
            )
    finally:
        torch.set_default_dtype(previous)
    if unknown := settings.keys() - inspect.signature(type(model)).parameters.keys():
        raise InvalidTypeError(
            f"from_pretrained: {min(unknown)!r} is neither an argument nor a setting of {type(model).__name__}",
            {"torch_dtype": "pass dtype=", "device_map": "pass device="}.get(min(unknown), "drop it"),
        )
    return model


def _check_fit(model: Any, state: Mapping[str, Any], entries: Mapping[str, Entry], checkpoint: Checkpoint) -> None:
    problems = [f"lacks {name!r}" for name in state if name not in entries]
    for name, entry in entries.items():
        if name in state and entry.shape != state[name].shape:
            problems.append(f"has {name!r} in the shape {entry.shape}, not {tuple(state[name].shape)}")
        elif name not in state and not internals.is_ignored_on_load(model, name):
            problems.append(f"has the unexpected tensor {name!r}")
    if problems:
        raise CheckpointError(
            f"from_pretrained: {checkpoint.path} does not fit this {type(model).__name__}: it {problems[0]}"
            + f", and has {len(problems) - 1} more such faults" * (len(problems) > 1),
            "pass the model's own config=",
        )


def _quantized(model: Any, entries: Mapping[str, Entry], recipe: Recipe, device: str) -> dict[str, Quantized]:
    """Quantizes the planned weights from the checkpoint. Only those that share a tensor scale are read together."""
    plan, result = plan_for(model, recipe), dict[str, Quantized]()
    if not plan.layers:
        reasons = summarize_reasons(skipped_modules(plan.kept))
        raise CheckpointError(f"from_pretrained: there is nothing to quantize ({reasons})")
    for group in plan.groups():
        weights = [single_files.read_tensor(entries[layer.name]).to(device) for layer in group]
        for layer, weight in zip(group, weights, strict=True):
            if not packing.is_finite(weight):
                raise CheckpointError(
                    f"from_pretrained: {layer.name!r} has NaN or infinity", "repair it, or exclude it"
                )
        shared_scale = packing.shared_tensor_scale(weights, group[0]) if len(group) > 1 else None
        for layer, weight in zip(group, weights, strict=True):
            result |= dict.fromkeys(layer.tied, packing.quantize_weight(weight, layer, shared_scale))
    return result
