"""Carries out a `LoadPlan`, in one step before transformers loads the model's other tensors and one after.

transformers converts every tensor that it loads by value, so it must never see a code or a scale.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from narrowfloat.arrays.array import Array
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.loading import Checkpoint
from narrowfloat.checkpoints.stacks import Restacked
from narrowfloat.errors import CheckpointError
from narrowfloat.formats.schemes import Scheme
from narrowfloat.ops.dequantize import dequantize
from narrowfloat.recipes import LayerPlan
from narrowfloat.torch import packing
from narrowfloat.torch.integrations.transformers.load_plan import LoadPlan, ModuleLoad, mismatch_error
from narrowfloat.torch.nn.modules import is_conv1d
from narrowfloat.torch.nn.packed_weight import PackedWeight
from narrowfloat.torch.transformers_internals import has_transposed_weights


@dataclass(frozen=True)
class _LazyTensor:
    """A checkpoint's tensor that is read and dequantized when transformers indexes it, like a safetensors slice."""

    checkpoint: Checkpoint
    name: str

    def __getitem__(self, index: Any) -> Tensor:
        value = self.checkpoint[self.name]
        if not isinstance(value, Array | Quantized):
            return value[index]
        return dequantize(value.T if self.checkpoint.unquantized(self.name)[1] else value)[index]


@dataclass(frozen=True)
class _LazyStack:
    """A stack that is built from separate experts when transformers indexes it."""

    checkpoint: Checkpoint
    stack: Restacked

    def __getitem__(self, index: Any) -> Tensor:
        experts = [torch.cat([_LazyTensor(self.checkpoint, name)[...] for name in each]) for each in self.stack.members]
        return torch.stack([matrix.T if self.stack.transposed else matrix for matrix in experts])[index]


def unpacked_state(plan: LoadPlan, checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the state dict for transformers to load."""
    members = {name for stack in plan.restacked.values() for expert in stack.members for name in expert}
    state: dict[str, Any] = {key: _LazyStack(checkpoint, stack) for key, stack in plan.restacked.items()}
    return state | {key: _LazyTensor(checkpoint, name) for key, name in plan.unpacked.items() if name not in members}


def withhold_weights(model: Any, plan: LoadPlan) -> dict[str, str]:
    """Hides from transformers the weights that we read ourselves. Returns the ties that had to be removed for that."""
    withheld = {(name, key) for load in plan.packed for name in load.names for key in load.weights if load.weights[key]}
    for name, key in withheld:
        module = model.get_submodule(name)
        weight = getattr(module, key).data
        delattr(module, key)
        setattr(module, key, weight)  # it is no longer a parameter, but the model's initializer still looks for it
    names, ties = set(map(".".join, withheld)), model.all_tied_weights_keys
    return {key: ties.pop(key) for key, source in list(ties.items()) if key in names or source in names}


def check_loading_info(model: Any, checkpoint: Checkpoint, info: Mapping[str, Any]) -> None:
    """Raises if transformers reports a tensor as missing, unexpected or of the wrong shape."""
    # Speech models use this only to mask their input in training, so fine-tuned checkpoints often lack it.
    masks = {name for name in info["missing_keys"] if name.rpartition(".")[2] == "masked_spec_embed"}
    for name in masks:
        nn.init.uniform_(model.get_parameter(name))
    problems = [
        f"{min(names)}{f' and {len(names) - 1} more are' if len(names) > 1 else ' is'} {what}"
        for what, names in (
            ("missing", set(info["missing_keys"]) - masks),
            ("unexpected", info["unexpected_keys"]),
            ("of the wrong shape", [name for name, *_ in info["mismatched_keys"]]),
        )
        if names
    ]
    if problems:
        raise mismatch_error(model, checkpoint, ", ".join(problems))


def apply_load_plan(
    model: Any,
    plan: LoadPlan,
    checkpoint: Checkpoint,
    device: str,
    dtype: torch.dtype,
    activations: str | Scheme | None,
) -> None:
    """Replaces the planned modules with packed ones. `activations` is for those that are already quantized."""
    reader, replacements = _WeightReader(plan, checkpoint, device), dict[nn.Module, nn.Module]()
    originals = {name: model.get_submodule(name) for load in plan.packed for name in load.names}
    for load in plan.packed:
        weight = None
        for name in load.names:
            module = originals[name]
            if module in replacements:  # one module may have several names
                pass
            elif "weight" in load.weights:
                weight = weight or PackedWeight(reader.weight(load, "weight", module, is_conv1d(module)), dtype)
                layer_activations = plan.layers[name].activations if name in plan.layers else activations
                replacements[module] = packing.pack_module(module, weight, layer_activations)
            else:
                replacements[module] = packing.pack_experts(module, reader.experts(load, module), dtype)
            model.set_submodule(name, replacements[module])
    plan.conversions.record_in(model)


@dataclass(frozen=True)
class _WeightReader:
    """Reads weights onto the device as [..., out, in], and quantizes those that are not quantized yet."""

    plan: LoadPlan
    checkpoint: Checkpoint
    device: str
    _tensor_scales: dict[tuple[str, ...], Any] = field(default_factory=dict)

    def weight(self, load: ModuleLoad, key: str, module: nn.Module, is_transposed: bool) -> Quantized:
        """Reads a weight that is one tensor in the checkpoint, or that transformers has loaded into `module`."""
        if name := next(iter(load.weights[key]), None):
            return self._read(load, name, is_transposed)
        loaded = getattr(module, key).detach()
        return self._quantize(
            f"{load.owner}.{key}", loaded.mT if is_transposed else loaded, self.plan.layers[load.owner]
        )

    def experts(self, load: ModuleLoad, module: nn.Module) -> dict[str, Quantized]:
        """Reads the stacks. Gate and up stay apart if they are stored apart, because their scales may differ."""
        weights, names = {}, defaultdict(list)
        for key, parts in load.weights.items():
            if all(place.expert is None for place in parts.values()):
                weights[key] = self.weight(
                    load, key, module, load.owner in self.plan.layers and has_transposed_weights(module)
                )
            else:
                for name in sorted(parts, key=parts.__getitem__):
                    half = parts[name].half
                    names[key if half is None else ("gate_proj", "up_proj")[half]].append(name)
        return weights | {key: packing.stack([self._read(load, name) for name in names[key]]) for key in names}

    def _read(self, load: ModuleLoad, name: str, is_transposed: bool = False) -> Quantized:
        value = self.checkpoint[name]
        if isinstance(value, Quantized):
            return (value.T if is_transposed else value).with_layout("plain").to(self.device)
        layer, group = self.plan.layers[load.owner], self.plan.tensor_scale_groups.get(name, ())
        if group and group not in self._tensor_scales:
            weights = (self.checkpoint[each].to(self.device) for each in group)
            self._tensor_scales[group] = packing.shared_tensor_scale(weights, layer)
        return self._quantize(name, value.mT if is_transposed else value, layer, self._tensor_scales.get(group))

    def _quantize(self, name: str, weight: Tensor, layer: LayerPlan, tensor_scale: Any = None) -> Quantized:
        if weight.ndim == 3:  # only one expert at a time is on the device unquantized
            return packing.stack([self._quantize(name, matrix, layer) for matrix in weight])
        weight = weight.to(self.device)
        if not packing.is_finite(weight):
            raise CheckpointError(f"from_pretrained: {name} holds NaN or infinity", "repair it, or exclude it")
        return packing.quantize_weight(weight, layer, tensor_scale)
