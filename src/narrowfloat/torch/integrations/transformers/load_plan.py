"""Decides which of a checkpoint's weights are packed, keeps them from transformers' loader, and puts them in place.

That loader converts what it is given by value, so it never sees a code or a scale.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from narrowfloat import architectures
from narrowfloat.arrays.array import Array
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.loading import Checkpoint
from narrowfloat.checkpoints.pipeline import planning
from narrowfloat.errors import CheckpointError
from narrowfloat.formats import dtypes
from narrowfloat.formats.schemes import Scheme
from narrowfloat.ops.dequantize import dequantize
from narrowfloat.ops.quantize import quantize, tensor_scale
from narrowfloat.recipes import Recipe
from narrowfloat.torch.integrations.transformers.names import Loading, Route
from narrowfloat.torch.integrations.transformers.origin import Origin
from narrowfloat.torch.integrations.transformers.save import adopt
from narrowfloat.torch.nn.experts import replace_experts, stacked_names
from narrowfloat.torch.nn.modules import is_conv1d
from narrowfloat.torch.nn.packed_weight import PackedWeight
from narrowfloat.torch.quantizing import is_finite, pack, stack
from narrowfloat.torch.selection import obstacle, plan_for, skipped_modules


@dataclass(frozen=True)
class _Lazy:
    """A tensor as a stock model has it, read when transformers indexes it, as it does a slice of a file."""

    checkpoint: Checkpoint
    name: str

    def __getitem__(self, index: Any) -> Tensor:
        value = self.checkpoint[self.name]
        if not isinstance(value, Array | Quantized):
            return value[index]
        return dequantize(value.T if self.checkpoint.unquantized(self.name)[1] else value)[index]


class Loader:
    """`prepare` the empty model, let transformers load `state` into it, and `finish`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        recipe: Recipe | None,
        device: str,
        dtype: torch.dtype,
        activations: str | Scheme | None,
    ) -> None:
        self.checkpoint, self.recipe, self.device, self.dtype = checkpoint, recipe, device, dtype
        self.activations = activations
        self.state: dict[str, _Lazy] = {}
        self._parts: dict[str, dict[str, Route]] = defaultdict(dict)  # for each parameter, the entries that fill it
        self._packed: dict[str, str] = {}  # for each module to pack, the one whose weight it has: itself, unless tied
        self._experts: dict[str, tuple[str, str]] = {}  # those of them that are experts, with their stacks
        self._withheld: set[str] = set()  # parameters
        self._expanded: dict[str, str] = {}  # entries, with the reason
        self._left: dict[str, str] = {}  # experts, the bulk of their model, that cannot be quantized
        self._fused: dict[object, list[str]] = defaultdict(list)  # entries that are to share a tensor scale
        self._tensor_scales: dict[object, Any] = {}
        self._scales: list[str] = []

    def prepare(self, model: Any) -> None:
        """Plans from the headers alone: every tensor that is made here is on the meta device."""
        self._names, self._ties = Loading(model), dict(model.all_tied_weights_keys)
        entries, keys = self.checkpoint.entries, {}
        for name, entry in entries.items():
            key = self.checkpoint.unquantized(name)[0]
            route = self._names.route(key.removesuffix(".weight") if entry.scheme and len(entry.shape) == 3 else key)
            if route.target not in self._names.state:
                route = self._names.route(key)
            if route.target not in self._names.state and planning.is_calibration(self.checkpoint, name):
                self._scales.append(name)
                continue
            keys[name] = key
            self._parts[route.target][name] = route
        self._choose(model)

        for name, owner in self._packed.items():
            module = model.get_submodule(name)
            if stacks := stacked_names(module):
                self._experts[name] = stacks
            for key in stacks or ("weight",):
                parts = self._parts.get(f"{owner}.{key}", {})
                if self.recipe and _is_indirect(parts):
                    continue  # it is quantized once transformers has rearranged it
                self._withheld.add(f"{name}.{key}")
                if key in module._parameters:  # it is no longer state, but `_init_weights` looks for it
                    setattr(module, key, module._parameters.pop(key).data)
                for part in parts if name == owner else ():
                    del keys[part]
                    if len(entries[part].shape) == 2:
                        self._fused[self._group(part)].append(part)
        self._untied = {key: tie for key, tie in self._ties.items() if not self._withheld.isdisjoint((key, tie))}
        for key in self._untied:
            del model.all_tied_weights_keys[key]
        for target in self._parts.keys() & self._names.state.keys():
            for name in keys.keys() & self._parts[target].keys():
                self._check_plain_shape(name, self._parts[target][name])
                if entries[name].dtype in dtypes.DTYPES:
                    kind = type(model.get_submodule(target.rpartition(".")[0])).__name__
                    self._expanded.setdefault(name, f"a {kind}" if entries[name].scheme else "it has no scales")
        self.state.update({key: _Lazy(self.checkpoint, name) for name, key in keys.items()})

    def _choose(self, model: Any) -> None:
        modules = dict(model.named_modules(remove_duplicate=False))
        sharing = defaultdict(list)
        for name, module in modules.items():
            if name and (first := f"{name}.{_weight_names(module)[0]}") in self._names.state:
                sharing[self._owner(first).rpartition(".")[0]].append(name)
        wanted = self._wanted(model) if self.recipe else None
        wide = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(self.dtype)]
        for owner, names in sharing.items():
            parts = [part for key in _weight_names(modules[owner]) for part in self._parts.get(f"{owner}.{key}", ())]
            quantized = [part for part in parts if self.checkpoint.entries[part].scheme]
            if not (quantized if wanted is None else owner in wanted):
                continue
            reason = next(filter(None, (obstacle(modules[name]) for name in names)), None)
            if any(re.search(pattern, f"{name}.weight") for pattern in wide for name in names):
                reason = "the model keeps it in float32"
            if reason := reason or self._misfit(owner, [modules[name] for name in names], modules[owner]):
                self._expanded |= dict.fromkeys(quantized, reason)
            else:
                self._packed |= dict.fromkeys(names, owner)
        if self.recipe and not self._packed:
            raise CheckpointError(f"from_pretrained: nothing in {type(model).__name__} is left to quantize")

    def _owner(self, parameter: str) -> str:
        """The parameter under whose name the checkpoint has this one's values."""
        root = self._ties.get(parameter, parameter)
        tied = (parameter, root, *(key for key, source in self._ties.items() if source == root))
        return next((name for name in tied if name in self._parts), parameter)

    def _wanted(self, model: Any) -> set[str]:
        assert self.recipe
        for key, source in self._ties.items():  # `choose` goes by identity
            module, _, attribute = key.rpartition(".")
            setattr(model.get_submodule(module), attribute, model.get_parameter_or_buffer(source))
        plan = plan_for(model, self.recipe)
        skipped = skipped_modules(plan.kept)
        self._left = {name: why for name, why in skipped.items() if name.endswith(".experts") and why != "excluded"}
        return {layer.module for layer in plan.layers.values()}

    def _misfit(self, owner: str, sharing: Collection[nn.Module], module: nn.Module) -> str | None:
        """Why the checkpoint's tensors for a module cannot be packed as they are."""
        for key in _weight_names(module):
            parts = self._parts.get(f"{owner}.{key}", {})
            entries = [self.checkpoint.entries[name] for name in parts]
            if _is_indirect(parts):
                if self.recipe:
                    continue
                if len(parts) != 1 or not (stacked_names(module) and len(entries[0].shape) == 3):
                    return "transformers rearranges it"
            is_split = any(route.expert is not None for route in parts.values())
            if is_split and (not stacked_names(module) or module.is_transposed or hasattr(module, f"{key}_bias")):
                return "transformers rearranges it"
            self._check_shapes(f"{owner}.{key}", module)
            if self.recipe:
                continue
            if not all(entry.scheme for entry in entries):
                return "only some of its block's experts are quantized"
            if any(entry.transform or entry.axis < -2 for entry in entries):
                return "it is transformed, or blocked across matrices"
            kinds = {(route.half, entry.scheme) for route, entry in zip(parts.values(), entries, strict=True)}
            if len(kinds) > len(dict(kinds)):
                return "its block's experts have different schemes"
            needs_rows = is_split or any(isinstance(each, nn.Embedding) for each in sharing)
            if needs_rows and any(entry.axis != -1 for entry in entries):
                return "it is blocked along its columns"
        return None

    def _check_shapes(self, parameter: str, module: nn.Module) -> None:
        parts, shape = self._parts[parameter], tuple(self._names.state[parameter].shape)
        first, places = next(iter(parts.values())), [(route.expert, route.half) for route in parts.values()]
        expected: set[tuple[int | None, int | None]] = {(None, None)}
        if first.expert is not None:
            halves: Sequence[int | None] = (None,) if first.half is None else (0, 1)
            expected = {(expert, half) for expert in range(shape[0]) for half in halves}
            shape = (shape[1] // len(halves), shape[2])
        elif stacked_names(module) and module.is_transposed and not self.recipe:
            shape = (shape[0], shape[2], shape[1])
        if len(places) != len(expected) or set(places) != expected:
            raise self._refusal(
                f"{parameter} is made of {len(expected)} tensors, but the checkpoint's {len(parts)} are not those"
            )
        for name in parts:
            if (found := self.checkpoint.entries[name].shape) != shape:
                raise self._refusal(f"{name} has the shape {found}, but the model's is {shape}")

    def _check_plain_shape(self, name: str, route: Route) -> None:
        """transformers 5.17 compares no shapes when it has a quantizer."""
        entry, shape = self.checkpoint.entries[name], tuple(self._names.state[route.target].shape)
        is_direct = route.expert is None and not route.is_rearranged and not self.checkpoint.unquantized(name)[1]
        if is_direct and entry.shape != shape:
            raise self._refusal(f"{name} is of the wrong shape, {entry.shape} where the model's is {shape}")

    def _refusal(self, problem: str) -> CheckpointError:
        return CheckpointError(
            f"from_pretrained: {self.checkpoint.path} does not fit {type(self._names.model).__name__}: {problem}",
            "check its config and its files, or pass another model_class",
        )

    def finish(self, model: Any, report: Mapping[str, Any]) -> Any:
        # Speech models use this only to mask their input in training, so fine-tuned checkpoints often lack it.
        masks = {name for name in report["missing_keys"] if name.rpartition(".")[2] == "masked_spec_embed"}
        for name in masks:
            nn.init.uniform_(model.get_parameter(name))
        problems = [
            f"{min(names)}{f' and {len(names) - 1} more are' if len(names) > 1 else ' is'} {what}"
            for what, names in (
                ("missing", set(report["missing_keys"]) - masks),
                ("unexpected", report["unexpected_keys"]),
                ("of the wrong shape", [name for name, *_ in report["mismatched_keys"]]),
            )
            if names
        ]
        if problems:
            raise self._refusal(", ".join(problems))
        for what, reasons in (("expanded", self._expanded), ("not quantized", self._left)):
            for reason in dict.fromkeys(reasons.values()):
                names = [name for name, why in reasons.items() if why == reason]
                more = f" and {len(names) - 1} more were" if len(names) > 1 else " was"
                warnings.warn(f"from_pretrained: {names[0]}{more} {what} ({reason})", stacklevel=3)

        shared: dict[str, PackedWeight] = {}
        replaced: dict[nn.Module, nn.Module] = {}
        for name, module in [(name, model.get_submodule(name)) for name in self._packed]:
            if module not in replaced:
                replaced[module] = self._pack(name, module, shared)
            model.set_submodule(name, replaced[module])
        model.all_tied_weights_keys |= self._untied
        if self._packed:
            adopt(model, Origin.of(self.checkpoint, self._scales))
        else:
            model.hf_quantizer.remove_quantization_config(model)
        model._weight_conversions = self._names.used()
        return model.to(self.device)

    def _pack(self, name: str, module: nn.Module, shared: dict[str, PackedWeight]) -> nn.Module:
        owner = self._packed[name]
        if name in self._experts:
            weights: dict[str, Quantized] = {}
            for key in self._experts[name]:
                weights |= self._stacks(owner, key, module)
                if f"{name}.{key}" in self._withheld:
                    delattr(module, key)
            return replace_experts(module, weights, self.dtype)
        if owner not in shared:
            value = self._whole(f"{owner}.weight", module.weight, is_conv1d(module))
            shared[owner] = PackedWeight(value, self.dtype)
        return pack(module, shared[owner], self.activations)

    def _stacks(self, owner: str, key: str, module: nn.Module) -> dict[str, Quantized]:
        """Gate and up stay apart if the checkpoint has them so, since their scales need not agree."""
        parts = self._parts[f"{owner}.{key}"]
        if all(route.expert is None for route in parts.values()):
            return {
                key: self._whole(f"{owner}.{key}", getattr(module, key), bool(self.recipe) and module.is_transposed)
            }
        stacks = defaultdict(list)
        for name, route in sorted(parts.items(), key=lambda part: part[1]):
            stacks[key if route.half is None else ("gate_proj", "up_proj")[route.half]].append(name)
        return {key: stack([self._read(name) for name in names]) for key, names in stacks.items()}

    def _whole(self, parameter: str, loaded: Tensor, is_turned: bool) -> Quantized:
        if parameter in self._withheld:
            return self._read(next(iter(self._parts[parameter])), is_turned)
        return self._quantize(parameter, loaded.detach().mT if is_turned else loaded.detach())

    def _read(self, name: str, is_turned: bool = False) -> Quantized:
        """An entry as [..., out, in], on the device."""
        value = self.checkpoint[name]
        if isinstance(value, Quantized):
            return (value.T if is_turned else value).with_layout("plain").to(self.device)
        return self._quantize(name, value.mT if is_turned else value, self._tensor_scale(name))

    def _group(self, name: str) -> object:
        architecture, width = (
            architectures.find({"model_type": self._names.model.config.model_type}),
            self.checkpoint.entries[name].shape[-1],
        )
        return architecture.tensor_scale_group(name.removesuffix(".weight"), width)

    def _tensor_scale(self, name: str) -> Any:
        assert self.recipe
        key = self._group(name)
        if self.recipe.scheme.tensor_scaled and len(self._fused[key]) > 1 and key not in self._tensor_scales:
            weights = (self.checkpoint[each].to(self.device) for each in self._fused[key])
            self._tensor_scales[key] = tensor_scale(weights, self.recipe.scheme, scale_rule=self.recipe.scale_rule)
        return self._tensor_scales.get(key)

    def _quantize(self, name: str, weight: Tensor, t: Any = None) -> Quantized:
        assert self.recipe
        if weight.ndim == 3:
            return stack([self._quantize(name, matrix) for matrix in weight])
        weight = weight.to(self.device)
        if not is_finite(weight):
            raise CheckpointError(f"from_pretrained: {name} holds NaN or infinity", "repair it, or exclude it")
        return quantize(weight, self.recipe.scheme, scale_rule=self.recipe.scale_rule, tensor_scale=t)


def _is_indirect(parts: Mapping[str, Route]) -> bool:
    """Of the parameters that one tensor is split into, only the first has a route to it."""
    return not parts or any(route.is_rearranged for route in parts.values())


def _weight_names(module: nn.Module) -> tuple[str, ...]:
    return stacked_names(module) or ("weight",)
