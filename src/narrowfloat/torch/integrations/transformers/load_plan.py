"""Plans how a checkpoint is loaded: which weights are packed, and which tensors transformers loads itself."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from narrowfloat.checkpoints import stacks
from narrowfloat.checkpoints.loading import Checkpoint
from narrowfloat.checkpoints.pipeline import preparation
from narrowfloat.errors import CheckpointError
from narrowfloat.formats.dtypes import DTYPES
from narrowfloat.recipes import LayerPlan, Recipe
from narrowfloat.recipes.plan import EXCLUDED
from narrowfloat.torch.integrations.transformers.names import Destination, find_destination
from narrowfloat.torch.selection import plan_for, skipped_modules, why_not_packable
from narrowfloat.torch.transformers_internals import (
    WeightConversions,
    expert_weight_names,
    float32_patterns,
    has_transposed_weights,
)

Parts = Mapping[str, Destination]
"""The checkpoint's tensors that fill one parameter, by their names in the checkpoint."""


@dataclass(frozen=True)
class ModuleLoad:
    """One module to pack, with those that are tied to it.

    Attributes:
        names: the names of all those modules.
        owner: the module under whose name the checkpoint stores the weights.
        weights: the parts of each weight, by its attribute name. A weight has none if transformers must first load and
            rearrange it, and it is quantized afterwards.
    """

    names: tuple[str, ...]
    owner: str
    weights: Mapping[str, Parts]


@dataclass(frozen=True)
class LoadPlan:
    """What happens to each tensor of a checkpoint.

    Attributes:
        layers: how each module is quantized, by its name. It is empty if the checkpoint's own codes are kept.
        tensor_scale_groups: for each tensor that shares a tensor scale, all the tensors that share it.
        unpacked: the tensors that transformers loads, by the name that it expects for each.
        restacked: the stacks that transformers loads in place of some of those, which are single experts.
        calibration: the scales of activations and KV caches, which the model does not use.
    """

    packed: tuple[ModuleLoad, ...]
    layers: Mapping[str, LayerPlan]
    tensor_scale_groups: Mapping[str, tuple[str, ...]]
    unpacked: Mapping[str, str]
    restacked: Mapping[str, stacks.Restacked]
    calibration: tuple[str, ...]
    conversions: WeightConversions
    warnings: tuple[str, ...]


def make_load_plan(model: Any, checkpoint: Checkpoint, recipe: Recipe | None, dtype: torch.dtype) -> LoadPlan:
    """Plans from the checkpoint's headers and a model on the meta device. It reads no values and changes neither."""
    conversions, state, entries = WeightConversions.for_loading(model), model.state_dict(), checkpoint.entries
    parts, calibration = _match_names(model, state, checkpoint, conversions)
    plan = plan_for(model, recipe, model.all_tied_weights_keys) if recipe else None
    layers = {layer.module: layer for layer in plan.layers.values()} if plan else {}
    in_float32 = float32_patterns(model, dtype)

    packed, dequantized = [], dict[str, str]()
    for load in _module_loads(model, state, parts, is_quantizing=bool(plan)):
        quantized = [name for each in load.weights.values() for name in each if entries[name].scheme]
        if not (load.owner in layers if plan else quantized):
            continue
        if reason := _why_unpacked(model, checkpoint, load, in_float32, is_quantizing=bool(plan)):
            dequantized |= dict.fromkeys(quantized, reason)
        else:
            packed.append(load)
    if plan and not packed:
        raise CheckpointError(
            f"from_pretrained: nothing in {type(model).__name__} is left to quantize",
            "exclude less, or drop the scheme",
        )

    withheld = {name for load in packed for each in load.weights.values() for name in each}
    unpacked = {name: place for each in parts.values() for name, place in each.items() if name not in withheld}
    for name, place in unpacked.items():
        if place.parameter in state:
            _check_unpacked_shape(model, checkpoint, name, place, tuple(state[place.parameter].shape))
            if entries[name].dtype in DTYPES:
                kind = type(model.get_submodule(place.parameter.rpartition(".")[0])).__name__
                dequantized.setdefault(name, f"a {kind}" if entries[name].scheme else "it has no scales")
    # Experts are the bulk of their model, so leaving them unquantized deserves a warning.
    skipped = skipped_modules(plan.kept) if plan else {}
    experts = {name: why for name, why in skipped.items() if name.endswith(".experts") and why != EXCLUDED}
    restacked = stacks.restacked({name: entries[name] for name in unpacked}, checkpoint.config)
    return LoadPlan(
        packed=tuple(packed),
        layers=layers,
        tensor_scale_groups=_tensor_scale_groups(packed, layers),
        unpacked={checkpoint.unquantized(name)[0]: name for name in entries if name in unpacked},
        restacked=restacked,
        calibration=calibration,
        conversions=conversions,
        warnings=(*_warnings("dequantized", dequantized), *_warnings("not quantized", experts)),
    )


def mismatch_error(model: Any, checkpoint: Checkpoint, problem: str) -> CheckpointError:
    return CheckpointError(
        f"from_pretrained: {checkpoint.path} does not fit {type(model).__name__}: {problem}",
        "check its config and its files, or pass another model_class",
    )


def _match_names(
    model: Any, state: Mapping[str, Any], checkpoint: Checkpoint, conversions: WeightConversions
) -> tuple[dict[str, dict[str, Destination]], tuple[str, ...]]:
    """Returns the parts of each parameter, and the names of the calibration scales."""
    parts: dict[str, dict[str, Destination]] = {}
    calibration, prefix = [], model.base_model_prefix
    for name, entry in checkpoint.entries.items():
        key, is_stack = checkpoint.unquantized(name)[0], entry.scheme and len(entry.shape) == 3
        place = find_destination(key.removesuffix(".weight") if is_stack else key, conversions, prefix, state)
        if place.parameter not in state:
            place = find_destination(key, conversions, prefix, state)
        if place.parameter not in state and preparation.is_calibration(checkpoint, name):
            calibration.append(name)
        else:
            parts.setdefault(place.parameter, {})[name] = place
    return parts, tuple(calibration)


def _module_loads(
    model: Any, state: Mapping[str, Any], parts: Mapping[str, Parts], is_quantizing: bool
) -> Iterator[ModuleLoad]:
    """Yields each module that has a weight. A tied module counts separately if the checkpoint stores its own weight."""
    ties, names_by_owner = model.all_tied_weights_keys, defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if name and (parameter := f"{name}.{_weight_names(module)[0]}") in state:
            root = ties.get(parameter, parameter)
            tied = (parameter, root, *(key for key, source in ties.items() if source == root))
            stored = next((each for each in tied if each in parts), parameter)
            names_by_owner[stored.rpartition(".")[0]].append(name)
    for owner, names in names_by_owner.items():
        weights = {key: parts.get(f"{owner}.{key}", {}) for key in _weight_names(model.get_submodule(owner))}
        if is_quantizing:
            weights = {key: {} if _is_rearranged(each) else each for key, each in weights.items()}
        yield ModuleLoad(tuple(names), owner, weights)


def _weight_names(module: nn.Module) -> tuple[str, ...]:
    return expert_weight_names(module) or ("weight",)


def _is_rearranged(parts: Parts) -> bool:
    """When transformers splits a tensor into several parameters, all but the first have no parts."""
    return not parts or any(place.is_rearranged for place in parts.values())


def _why_unpacked(
    model: Any, checkpoint: Checkpoint, load: ModuleLoad, in_float32: Sequence[str], is_quantizing: bool
) -> str | None:
    """Returns why the module cannot be packed from the checkpoint's tensors, or None if it can."""
    owner, modules = model.get_submodule(load.owner), [model.get_submodule(name) for name in load.names]
    if any(re.search(pattern, f"{name}.weight") for pattern in in_float32 for name in load.names):
        return "the model keeps it in float32"
    if reason := next(filter(None, map(why_not_packable, modules)), None):
        return reason
    is_experts = bool(expert_weight_names(owner))
    for key, parts in load.weights.items():
        if is_quantizing and not parts:
            continue
        entries = [checkpoint.entries[name] for name in parts]
        is_whole_stack = is_experts and len(entries) == 1 and len(entries[0].shape) == 3
        if _is_rearranged(parts) and not (is_whole_stack and all(each.is_only_transposed for each in parts.values())):
            return "transformers rearranges it"
        is_per_expert = any(place.expert is not None for place in parts.values())
        if is_per_expert and (not is_experts or hasattr(owner, f"{key}_bias")):
            return "transformers rearranges it"
        shape = tuple(getattr(owner, key).shape)
        # A quantized stack is [experts, out, in], and so are separate experts.
        if is_experts and has_transposed_weights(owner) and (is_per_expert or not is_quantizing):
            shape = (shape[0], shape[2], shape[1])
        _check_parts(model, checkpoint, f"{load.owner}.{key}", parts, shape)
        if is_quantizing:
            continue
        if not all(entry.scheme for entry in entries):
            return "only some of its block's experts are quantized"
        if any(entry.transform or entry.axis < -2 for entry in entries):
            return "it is transformed, or blocked across matrices"
        schemes = {(place.half, checkpoint.entries[name].scheme) for name, place in parts.items()}
        if len(schemes) > len({half for half, _ in schemes}):
            return "its block's experts have different schemes"
        needs_rows = is_per_expert or any(isinstance(module, nn.Embedding) for module in modules)
        if needs_rows and any(entry.axis != -1 for entry in entries):
            return "it is blocked along its columns"
    return None


def _check_parts(model: Any, checkpoint: Checkpoint, parameter: str, parts: Parts, shape: tuple[int, ...]) -> None:
    """Checks that the parts fill a parameter of this shape exactly once."""
    first, found = next(iter(parts.values())), [(place.expert, place.half) for place in parts.values()]
    expected: set[tuple[int | None, int | None]] = {(None, None)}
    if first.expert is not None:
        halves: Sequence[int | None] = (None,) if first.half is None else (0, 1)
        expected = {(expert, half) for expert in range(shape[0]) for half in halves}
        shape = (shape[1] // len(halves), shape[2])
    if len(found) != len(expected) or set(found) != expected:
        problem = f"{parameter} is made of {len(expected)} tensors, but the checkpoint's {len(parts)} are not those"
        raise mismatch_error(model, checkpoint, problem)
    for name in parts:
        if (stored := checkpoint.entries[name].shape) != shape:
            raise mismatch_error(model, checkpoint, f"{name} has the shape {stored}, but the model's is {shape}")


def _check_unpacked_shape(
    model: Any, checkpoint: Checkpoint, name: str, place: Destination, shape: tuple[int, ...]
) -> None:
    """transformers 5.17 compares no shapes when it has a quantizer."""
    is_loaded_as_stored = place.expert is None and not place.is_rearranged and not checkpoint.unquantized(name)[1]
    if is_loaded_as_stored and (stored := checkpoint.entries[name].shape) != shape:
        raise mismatch_error(model, checkpoint, f"{name} is of the wrong shape, {stored} where the model's is {shape}")


def _tensor_scale_groups(packed: Sequence[ModuleLoad], layers: Mapping[str, LayerPlan]) -> dict[str, tuple[str, ...]]:
    """Translates the layers' groups into the checkpoint's names.

    In a stack each expert's matrix has its own tensor scale, which covers both halves if they are stored apart.
    """
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for load in packed:
        if (layer := layers.get(load.owner)) and layer.scheme.tensor_scaled:
            for key, parts in load.weights.items():
                for name, place in parts.items():
                    groups[layer.group, key, place.expert].append(name)
    return {name: tuple(names) for names in groups.values() if len(names) > 1 for name in names}


def _warnings(outcome: str, reasons: Mapping[str, str]) -> Iterator[str]:
    for reason in dict.fromkeys(reasons.values()):
        first, *others = (name for name, why in reasons.items() if why == reason)
        yield f"{first} {f'and {len(others)} more were' if others else 'was'} {outcome} ({reason})"
