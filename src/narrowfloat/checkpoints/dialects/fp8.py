"""Fine-grained FP8, as DeepSeek and Qwen publish it.

For a module `p`, `p.weight` is FP8 and `p.weight_scale_inv` has one scale per block, a multiplier despite its name.
The last blocks of a row or column may be partial, so the block size comes from the config.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from narrowfloat import architectures
from narrowfloat.architectures import Role
from narrowfloat.architectures.roles import is_experts_parameter
from narrowfloat.checkpoints.containers.interface import TensorSpec
from narrowfloat.checkpoints.dialects import encoder, parts
from narrowfloat.checkpoints.dialects.interface import (
    OutputModel,
    OutputWeight,
    Reading,
    StaticScale,
    StoredScale,
)
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.sources import manifest
from narrowfloat.checkpoints.sources.opening import AS_STORED, Source
from narrowfloat.errors import CheckpointError
from narrowfloat.formats import dtypes, schemes
from narrowfloat.formats.dtypes import DType
from narrowfloat.formats.schemes import Block, Scheme
from narrowfloat.formats.spellings import SAFETENSORS_NAMES

_METHODS = ("fp8", "mxfp8")
_WEIGHT_SCALES = ("weight_scale_inv", "scale", "qscale_weight", "weight_scale")  # DeepSeek-V3, V4, Mistral, AutoFP8
_INPUT_SCALES = ("activation_scale", "qscale_act", "input_scale")
_E8M0 = dtypes.float8_e8m0fnu
_WHOLE: Block = (None, None)


def recognizes(source: Source) -> bool:
    return parts.quantization_config(source).get("quant_method") in _METHODS


def lacks(source: Source) -> str | None:
    has_scales = any(name.endswith("_scale_inv") for name in source.tensors) or any(
        _is_quantized(source, f"{module}.weight") for module in parts.modules_with(source, ".scale")
    )
    return "a config.json with its weight_block_size" if has_scales else None


def read(source: Source) -> Reading:
    config = parts.quantization_config(source)
    for key, known in (
        ("quant_method", _METHODS),
        ("fmt", ("e4m3",)),
        ("scale_fmt", ("float", "ue8m0")),
        ("activation_scheme", ("dynamic", "static")),
    ):
        if config.get(key) is not None and str(config[key]).lower() not in known:
            raise CheckpointError(f"{source.path} has the {key} {config[key]!r}, which fp8 does not know", AS_STORED)
    found = _weights(source)
    block = _block(source, config, found)
    is_static = str(config.get("activation_scheme")).lower() == "static"
    may_be_static = is_static or not config or manifest.CALIBRATION in source.documents
    dynamic = _dynamic_activations(block, config.get("scale_fmt") == "ue8m0") if config else None

    entries = parts.cache_scales(source)
    kv_cache = schemes.fp8_tensor if entries else None
    for elements, scales in found.items():
        module, activations = elements.removesuffix(".weight"), dynamic
        inputs = [f"{module}.{name}" for name in _INPUT_SCALES] + [f"{module}_activation_scale"]
        name = next(filter(source.tensors.__contains__, inputs), inputs[0])
        if is_static or (may_be_static and name in source.tensors):
            parts.stored(source, name, elements)
            entries[f"{module}.input_scale"], activations = parts.scale_entry(source, name), schemes.fp8_tensor
        entries[f"{module}.weight"] = _entry(source, elements, scales, block, activations)
    parts.refuse_surplus(source, entries, (*_INPUT_SCALES, "qscale_weight", "output_scale", "kv_scale", "q_scale"))
    return Reading(entries, kv_cache=kv_cache)


def _is_quantized(source: Source, name: str) -> bool:
    return name in source.tensors and source.tensors[name].spec.dtype in ("F8_E4M3", "I8", "F4")


def _weights(source: Source) -> dict[str, str]:
    """Maps the stored name of each weight's elements to that of its scales."""
    found: dict[str, str] = {}
    for name in source.tensors:
        module, _, parameter = name.rpartition(".")
        if parameter in _WEIGHT_SCALES and (parameter != "scale" or _is_quantized(source, f"{module}.weight")):
            elements = f"{module}.weight"
        elif name.endswith("_scale_inv") and is_experts_parameter(name.removesuffix("_scale_inv")):
            elements = name.removesuffix("_scale_inv")
        else:
            continue
        if not _is_quantized(source, elements):
            dtype = parts.stored(source, elements, name).spec.dtype
            raise CheckpointError(f"{source.path}: {elements!r} has scales, but is {dtype} and not F8_E4M3", AS_STORED)
        if found.setdefault(elements, name) != name:
            raise CheckpointError(
                f"{source.path}: {elements!r} has both {found[elements]!r} and {name!r}", "remove one"
            )
    return found


def _block(source: Source, config: Mapping[str, Any], weights: Mapping[str, str]) -> Block:
    """Returns the block size from the config, or from the shapes if they leave no doubt."""
    if size := config.get("weight_block_size"):
        return replace(schemes.fp8_block, block=size).block
    shapes = [
        (source.tensors[elements].spec.shape, source.tensors[scales].spec)
        for elements, scales in weights.items()
        if source.tensors[elements].spec.dtype == "F8_E4M3"
    ]
    if "weight_block_size" in config or all(scales.size == 1 for _, scales in shapes):
        return _WHOLE
    if config.get("quant_method") == "mxfp8":
        return schemes.mxfp8.block
    # Use the default of 128x128 if a config omits the size, or if some weight divides into several such blocks.
    if config or any(s.size > 1 and shape[-2:] == tuple(128 * n for n in s.shape[-2:]) for shape, s in shapes):
        return schemes.fp8_block.block
    raise CheckpointError(f"{source.path}: the block size would be a guess", "restore the config.json that gives it")


def _entry(source: Source, elements: str, scales: str, block: Block, activations: Scheme | None) -> Entry:
    scale = parts.scale_dtype(source, scales, elements)
    if scale.is_narrow and scale != _E8M0:
        raise CheckpointError(f"{source.path}: the scales {scales!r} are {scale}, which fp8 does not have", AS_STORED)
    if source.tensors[elements].spec.dtype == "F8_E4M3":
        scheme = _scheme(dtypes.float8_e4m3fn, block, scale)
    else:
        scheme = _scheme(dtypes.float4_e2m1fn, schemes.mxfp4.block, scale)
    entry = parts.weight_entry(source, scheme, elements, scales, activations=activations)
    if not elements.endswith(".weight"):
        config = source.config or {}
        hidden = (config.get("text_config") or config).get("hidden_size")
        is_transposed = elements.endswith("gate_up_proj") and hidden not in (None, entry.shape[-1])
        if is_transposed or architectures.find(config).is_transposed_stack(elements, source.tensors):
            raise CheckpointError(f"{source.path}: {elements!r} may be stored (experts, in, out)", AS_STORED)
    return entry


@cache
def _scheme(element: DType, block: Block, scale: DType) -> Scheme:
    return Scheme(element=element, block=block, scale=scale)


def _dynamic_activations(block: Block, are_powers_of_two: bool) -> Scheme:
    """Returns the activation scheme: per-token scales, for groups as long as the weights' blocks."""
    return _scheme(dtypes.float8_e4m3fn, (1, block[1]), _E8M0 if are_powers_of_two else dtypes.float32)


class Encoder(encoder.Encoder):
    SPLITS_STACKS = True

    def schemes(self, weight: OutputWeight) -> Sequence[Scheme]:
        is_expert = weight.role in (Role.EXPERT, Role.STACKED_EXPERTS)
        if weight.scheme == schemes.mxfp4 and is_expert and parts.has_whole_blocks(weight, schemes.mxfp4):
            return (schemes.mxfp4,)
        return _schemes(weight.scheme)

    def stored_scale(self, scale: StaticScale) -> StoredScale | None:
        if scale.spec.size != 1:
            return None
        if not scale.name.endswith(".input_scale"):
            return StoredScale(scale.name, TensorSpec(scale.spec.dtype, ()))
        if scale.weight and scale.weight.activations == schemes.fp8_tensor:
            return StoredScale(f"{scale.weight.module}.activation_scale", TensorSpec(scale.spec.dtype, ()))
        return None

    def documents(self, model: OutputModel) -> dict[str, dict[str, Any]]:
        block = _block_of(model)
        config: dict[str, Any] = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "static" if _is_static(model) else "dynamic",
            "weight_block_size": None if block == _WHOLE else list(block),
            "modules_to_not_convert": _kept_modules(model),
        }
        if has_exponents(model):
            config["scale_fmt"] = "ue8m0"
        if any(weight.scheme == schemes.mxfp4 for weight in model.weights):
            config["expert_dtype"] = "fp4"
        return {manifest.CONFIG: {**self.config, "quantization_config": config}}

    def records_calibration(self, model: OutputModel) -> bool:
        has_cache_scales = any(not scale.name.endswith(".input_scale") for scale in model.scales)
        implied = (None, _dynamic_activations(_block_of(model), has_exponents(model)))
        return model.kv_cache in (None, schemes.fp8_tensor if has_cache_scales else None) and (
            _is_static(model) or all(each.activations in implied and not each.has_input_scale for each in model.weights)
        )

    def specs(self, weight: OutputWeight) -> dict[str, TensorSpec]:
        elements = parts.elements_spec(weight)
        return {
            weight.name: TensorSpec("I8", elements.shape) if weight.scheme == schemes.mxfp4 else elements,
            f"{weight.name}_scale_inv": TensorSpec(
                SAFETENSORS_NAMES[weight.scheme.scale], parts.scales_spec(weight).shape
            ),
        }


@cache
def _schemes(requested: Scheme) -> list[Scheme]:
    own = [requested.block] if requested.element == dtypes.float8_e4m3fn and None not in requested.block else []
    blocks = dict.fromkeys([schemes.fp8_block.block, *own, schemes.fp8_group.block])
    blocked = [
        _scheme(dtypes.float8_e4m3fn, block, scale) for block in blocks for scale in (*parts.ORDINARY_SCALES, _E8M0)
    ]
    return [*blocked, *(_scheme(dtypes.float8_e4m3fn, _WHOLE, scale) for scale in parts.ORDINARY_SCALES)]


def _block_of(model: OutputModel) -> Block:
    found = {weight.scheme.block: weight for weight in model.weights if weight.scheme != schemes.mxfp4}
    if len(found) > 1:
        one, other, *_ = found.values()
        raise CheckpointError(
            f"fp8 has one block size for a model, but {one.name!r} would be {one.scheme} and {other.name!r} "
            f"{other.scheme}",
            "name one scheme for all, or convert to compressed-tensors",
        )
    return next(iter(found), schemes.fp8_block.block)


def _is_static(model: OutputModel) -> bool:
    return all(weight.has_input_scale for weight in model.weights)


def has_exponents(model: OutputModel) -> bool:
    """Returns whether every weight's scales are powers of two."""
    return all(weight.has_exponents or weight.scheme.scale == _E8M0 for weight in model.weights)


def _kept_modules(model: OutputModel) -> list[str]:
    """Returns the unquantized modules, including a tied head, which is not in the checkpoint."""
    kept = dict.fromkeys([] if any(weight.role is Role.HEAD for weight in model.weights) else ["lm_head"])
    for layer in model.kept:
        if layer.role is Role.EXPERT or is_experts_parameter(layer.name):
            kept[parts.experts_of(layer.module)] = None
        if layer.is_matrix and layer.role is not Role.EMBEDDING:
            kept[layer.module] = None
    return list(kept)
