"""Writes the compressed-tensors dialect."""

import json
import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from narrowfloat.architectures import Role
from narrowfloat.architectures.experts import find_stack
from narrowfloat.architectures.roles import HEADS
from narrowfloat.checkpoints.containers.interface import TensorSpec
from narrowfloat.checkpoints.dialects import encoder, parts
from narrowfloat.checkpoints.dialects.compressed_tensors.spec import (
    EXACT_TENSOR_SCALES,
    FLOAT_FORMAT,
    METHOD,
    NARROW_FORMATS,
    described,
    ending_pattern,
    endings,
    to_arguments,
)
from narrowfloat.checkpoints.dialects.file_layout import FileLayout
from narrowfloat.checkpoints.dialects.interface import OutputModel, OutputWeight, StaticScale, StoredScale
from narrowfloat.checkpoints.global_scales import ScaleConvention
from narrowfloat.checkpoints.sources import manifest
from narrowfloat.formats import schemes
from narrowfloat.formats.schemes import Scheme

_FP8_SCHEMES = (schemes.fp8_tensor, schemes.fp8_row, schemes.fp8_group, schemes.fp8_block)


class Encoder(encoder.Encoder):
    SPLITS_STACKS = True

    def schemes(self, weight: OutputWeight) -> Sequence[Scheme]:
        return _schemes(weight.scheme, weight.shape[-1])

    def for_quantizing(self, scheme: Scheme) -> Scheme:
        # The loader rounds ordinary scales to the model's dtype, so the elements must be chosen for the rounded ones.
        return scheme if scheme.scale.is_narrow else replace(scheme, scale=self.dtype)

    def scale_convention(self, weight: OutputWeight) -> ScaleConvention:
        return "divisor"

    def stored_scale(self, scale: StaticScale) -> StoredScale | None:
        dtype, shape = scale.spec.dtype, scale.spec.shape
        if not scale.name.endswith(".input_scale"):
            if shape[1:] == (1, 1):  # one for each head
                return StoredScale(scale.name, scale.spec)
            return StoredScale(scale.name, TensorSpec(dtype, (1,))) if scale.spec.size == 1 else None
        if not scale.weight or not (scale.spec.size == 1 or shape == scale.weight.shape[:-2]):
            return None
        activations, shape = _activations(scale.weight.activations), (scale.spec.size,)
        if activations == schemes.nvfp4:
            return StoredScale(f"{scale.weight.module}.input_global_scale", TensorSpec("F32", shape), "divisor")
        return StoredScale(scale.name, TensorSpec(dtype, shape)) if activations == schemes.fp8_tensor else None

    def documents(self, model: OutputModel) -> dict[str, dict[str, Any]]:
        return {manifest.CONFIG: {**self.config, "quantization_config": _quantization_config(model)}}

    def records_calibration(self, model: OutputModel) -> bool:
        has_cache = model.kv_cache is None or _kv_cache_scheme(model) is not None
        return has_cache and all(_activations(weight.activations) == weight.activations for weight in model.weights)

    def specs(self, weight: OutputWeight) -> dict[str, TensorSpec]:
        name = weight.name if weight.scheme.element.bits == 8 else f"{weight.name}_packed"
        result = {name: parts.elements_spec(weight), f"{weight.name}_scale": parts.scales_spec(weight, (1,))}
        if weight.scheme.tensor_scaled:
            result[f"{weight.name}_global_scale"] = TensorSpec("F32", weight.tensor_scale_shape or (1,))
        return result

    @property
    def file_layout(self) -> FileLayout:
        return FileLayout(self.stem, _metadata)


def _metadata(weights: Sequence[OutputWeight]) -> dict[str, str]:
    exact = {each.name: each.exact_tensor_scale for each in weights if each.exact_tensor_scale is not None}
    return {"format": "pt", **({EXACT_TENSOR_SCALES: json.dumps(exact)} if exact else {})}


@cache
def _schemes(requested: Scheme, width: int) -> list[Scheme]:
    """The block strategy allows a partial last block, but the group strategies need whole groups."""
    known = dict.fromkeys(filter(None, [*_FP8_SCHEMES, *NARROW_FORMATS, described(requested)]))
    fitting = [each for each in known if each.block[0] != 1 or width % (each.block[1] or 1) == 0]
    ordinary = [each for each in fitting if not each.scale.is_narrow]
    return [*fitting, *(replace(each, scale=dtype) for each in ordinary for dtype in parts.ORDINARY_SCALES)]


def _activations(scheme: Scheme | None) -> Scheme | None:
    """Returns the activation scheme that the config will record. It cannot express blocks that span tokens."""
    return described(scheme) if scheme and scheme.block[0] in (1, None) else None


class _GroupKey(NamedTuple):
    """The settings that the modules of a config group share."""

    weights: Scheme
    activations: Scheme | None
    has_input_scale: bool
    is_expert: bool


def _config_groups(model: OutputModel) -> dict[_GroupKey, list[OutputWeight]]:
    """Groups the weights. Experts come first, since transformers gives them the first group matching "experts"."""
    kinds: dict[_GroupKey, list[OutputWeight]] = {}
    for weight in model.weights:
        scheme, activations = described(weight.scheme) or weight.scheme, _activations(weight.activations)
        kind = _GroupKey(scheme, activations, weight.has_input_scale, weight.role is Role.EXPERT)
        kinds.setdefault(kind, []).append(weight)
    if len({kind._replace(is_expert=False) for kind in kinds}) == 1:
        return {next(iter(kinds))._replace(is_expert=False): model.weights}
    return dict(sorted(kinds.items(), key=lambda item: (not item[0].is_expert, -len(item[1]))))


def _quantization_config(model: OutputModel) -> dict[str, Any]:
    kinds, groups = _config_groups(model), []
    most_common = next((kind for kind in kinds if not kind.is_expert), None)
    for kind, weights in kinds.items():
        if kind == most_common:
            # vLLM's head is no Linear, and the pattern also finds it inside a wrapper.
            heads = (ending_pattern(each.module.rpartition(".")[2]) for each in weights if each.role is Role.HEAD)
            targets = ["Linear", *(weight.module for weight in weights if weight.role is Role.EMBEDDING), *heads]
        elif kind.is_expert and sum(other.is_expert for other in kinds) == 1:
            targets = [r"re:.*\.experts\.\d+\."]
        else:
            taken = _taken(weight for other in kinds if other != kind for weight in kinds[other])
            targets = _patterns((weight.module for weight in weights), taken)
        inputs = None
        if kind.activations:
            is_local = kind.has_input_scale and kind.activations.tensor_scaled
            inputs = to_arguments(kind.activations, "local" if is_local else not kind.has_input_scale)
        name = NARROW_FORMATS.get(kind.weights, FLOAT_FORMAT)
        groups.append(
            {"targets": targets, "weights": to_arguments(kind.weights), "input_activations": inputs, "format": name}
        )
    return {
        "quant_method": METHOD,
        "quantization_status": "compressed",
        "format": groups[0]["format"] if len({group["format"] for group in groups}) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": _ignored(model),
        **({"kv_cache_scheme": kv_cache} if (kv_cache := _kv_cache_scheme(model)) else {}),
    }


def _kv_cache_scheme(model: OutputModel) -> dict[str, Any] | None:
    scales = [scale for scale in model.scales if not scale.name.endswith(".input_scale")]
    if model.kv_cache not in (schemes.fp8_tensor, *(() if scales else (schemes.fp8_row,))):
        return None
    assert model.kv_cache
    is_per_head = any(scale.spec.shape[1:] == (1, 1) for scale in scales)
    return to_arguments(model.kv_cache, not scales) | ({"strategy": "attn_head"} if is_per_head else {})


def _ignored(model: OutputModel) -> list[str]:
    """Returns the targets for the unquantized modules.

    Every head is listed, because neither a tied head nor a head that is added for a new task is in the checkpoint.
    """
    taken = _taken(model.weights)
    kept = (layer.module for layer in model.kept if layer.is_matrix and layer.role is not Role.EMBEDDING)
    heads = "|".join(head for head in HEADS if head not in taken)
    # vLLM looks unquantized stacks up by the names that their experts would have. A wrapper renames what is above.
    stacks = (find_stack(layer.name) for layer in model.kept if layer.role is Role.STACKED_EXPERTS)
    blocks = dict.fromkeys(re.sub(r"^.*?\.(?=\w+\.\d)", "", stack.block) for stack in stacks if stack)
    experts = (rf"re:(.*\.)?{re.escape(block)}\.experts(\..*)?$" for block in blocks)
    return [rf"re:(.*\.)?({heads})$", *_patterns(kept, taken), *experts]


def _taken(weights: Iterable[OutputWeight]) -> set[str]:
    return {ending for weight in weights for ending in endings(weight.module)}


def _patterns(modules: Iterable[str], taken: Container[str]) -> list[str]:
    """Targets each module by its shortest suffix not in `taken`, which still matches if the model is wrapped."""
    patterns: dict[str, None] = {}
    for module in modules:
        ending = next((ending for ending in endings(module) if ending not in taken), None)
        patterns[ending_pattern(ending) if ending else module] = None
    return list(patterns)
