"""Fine-grained FP8, as DeepSeek and Qwen publish it.

For a module `p`, `p.weight` is FP8 and `p.weight_scale_inv` has one scale per block, a multiplier despite its name.
The last blocks of a row or column may be partial, so the block size comes from the config. `companions.py` reads the
many variations that makers publish under this name.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from narrowfloat.architectures import Role
from narrowfloat.architectures.experts import find_stack
from narrowfloat.architectures.roles import is_embedding, is_experts_parameter
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.containers.interface import Data, TensorSpec
from narrowfloat.checkpoints.dialects import attention, companions, encoder, parts
from narrowfloat.checkpoints.dialects.companions import WHOLE, scheme_of
from narrowfloat.checkpoints.dialects.interface import (
    OutputModel,
    OutputWeight,
    Reading,
    StaticScale,
    StoredScale,
)
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.global_scales import GlobalScale
from narrowfloat.checkpoints.sources import manifest
from narrowfloat.checkpoints.sources.opening import AS_STORED, Source
from narrowfloat.errors import CheckpointError
from narrowfloat.formats import dtypes, schemes
from narrowfloat.formats.schemes import Block, Scheme
from narrowfloat.formats.spellings import SAFETENSORS_NAMES

_METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "deepseek_v4_fp8")
_INPUT_SCALES = ("activation_scale", "qscale_act", "input_scale")
_EXPONENTS = ("ue8m0", "e8m0", "float8_e8m0fnu")
_E8M0 = dtypes.float8_e8m0fnu


def recognizes(source: Source) -> bool:
    """Mistral's own files have no config.json, but nobody else uses their names."""
    config = parts.quantization_config(source)
    return config.get("quant_method") in _METHODS if config else any(parts.modules_with(source, ".qscale_weight"))


def lacks(source: Source) -> str | None:
    has_scales = any(name.endswith("_scale_inv") for name in source.tensors) or any(
        _is_quantized(source, f"{module}.weight") for module in parts.modules_with(source, ".scale")
    )
    return "a config.json with its weight_block_size" if has_scales else None


def read(source: Source) -> Reading:
    config = parts.quantization_config(source)
    for key, known in (
        ("quant_method", _METHODS),
        ("fmt", ("e4m3", "e4m3fn", "fp8_e4m3", "fp8_e4m3fn", "float8_e4m3", "float8_e4m3fn")),
        ("scale_fmt", ("float", "float32", "fp32", *_EXPONENTS)),
        ("activation_scheme", ("dynamic", "static", "none")),
    ):
        if config.get(key) is not None and _spelling(config, key) not in known:
            raise CheckpointError(f"{source.path} has the {key} {config[key]!r}, which fp8 does not know", AS_STORED)
    found = companions.weights(source)
    block = _block(source, config, found)
    is_static = _spelling(config, "activation_scheme") == "static"
    dynamic = _dynamic_activations(block, _spelling(config, "scale_fmt") in _EXPONENTS)
    has_activations = bool(config) and str(config.get("activation_scheme") or "").lower() != "none"

    entries: dict[str, Entry] = {}
    for elements, scales in found.items():
        entries |= (own := companions.read(source, elements, scales, block))
        name, module = next(iter(own)), elements.removesuffix(".weight")
        if has_activations and own[name].activations is None and not is_embedding(module.partition(".shard_")[0]):
            if is_static:
                parts.stored(source, f"{module}.activation_scale", elements)
            entries[name] = replace(own[name], activations=dynamic)
    entries |= (scales_of_attention := attention.scales(source, entries))
    parts.refuse_surplus(source, entries, (*_INPUT_SCALES, "qscale_weight", "output_scale", "kv_scale", "q_scale"))
    return Reading(
        entries,
        companions.records(source, entries),
        schemes.fp8_tensor if any(name.endswith(".k_scale") for name in scales_of_attention) else None,
        transposed=_transposed(source, found),
    )


def _spelling(config: Mapping[str, Any], key: str) -> str:
    return str(config.get(key)).lower().removeprefix("torch.")


def _transposed(source: Source, weights: Iterable[str]) -> list[str]:
    """Returns the stacks that keep their stored order as floats. transformers would misread a square one so."""
    found = {name: source.tensors[name].spec for name in weights if source.tensors[name].spec.dtype.startswith("F8")}
    found = {name: spec for name, spec in found.items() if companions.is_transposed(source, name)}
    return [] if any(spec.shape[-1] == spec.shape[-2] for spec in found.values()) else [f"{n}.weight" for n in found]


def _is_quantized(source: Source, name: str) -> bool:
    return name in source.tensors and source.tensors[name].spec.dtype in ("F8_E4M3", "I8", "F4")


def _block(source: Source, config: Mapping[str, Any], weights: Mapping[str, str]) -> Block:
    """Returns the block size from the config, or from the shapes if they leave no doubt."""
    if declared := companions.declared_block(source):
        return declared
    if config.get("quant_method") == "fbgemm_fp8":
        return companions.ROWS
    shapes = [
        (source.tensors[elements].spec.shape, source.tensors[scales].spec)
        for elements, scales in weights.items()
        if parts.stored(source, elements, scales).spec.dtype == "F8_E4M3"
    ]
    if "weight_block_size" in config or all(scales.size == 1 for _, scales in shapes):
        return WHOLE
    if config.get("quant_method") == "mxfp8":
        return schemes.mxfp8.block
    # Use the default of 128x128 if a config omits the size, or if some weight divides into several such blocks.
    if config or any(s.size > 1 and shape[-2:] == tuple(128 * n for n in s.shape[-2:]) for shape, s in shapes):
        return schemes.fp8_block.block
    raise CheckpointError(f"{source.path}: the block size would be a guess", "restore the config.json that gives it")


def _dynamic_activations(block: Block, are_powers_of_two: bool) -> Scheme:
    """Returns the activation scheme: per-token scales, for groups as long as the weights' blocks."""
    return scheme_of(dtypes.float8_e4m3fn, (1, block[1]), _E8M0 if are_powers_of_two else dtypes.float32)


class Encoder(encoder.Encoder):
    SPLITS_STACKS = HOLDS_CONV1D = True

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
            name = scale.name if self.is_for_vllm else f"{scale.weight.module}.activation_scale"
            return StoredScale(name, TensorSpec(scale.spec.dtype, ()))
        return None

    def documents(self, model: OutputModel) -> dict[str, dict[str, Any]]:
        block = _block_of(model)
        config: dict[str, Any] = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "static" if _is_static(model) else "dynamic",
            "weight_block_size": None if block == WHOLE else list(block),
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
        if self.is_for_vllm and weight.scheme.block == WHOLE:
            return {
                weight.name: elements,
                f"{weight.name}_scale": TensorSpec(SAFETENSORS_NAMES[weight.scheme.scale], ()),
            }
        return {
            weight.name: TensorSpec("I8", elements.shape) if weight.scheme == schemes.mxfp4 else elements,
            f"{weight.name}_scale_inv": TensorSpec(
                SAFETENSORS_NAMES[weight.scheme.scale], parts.scales_spec(weight).shape
            ),
        }

    def encode(self, weight: OutputWeight, value: Quantized, global_scale: GlobalScale | None) -> Mapping[str, Data]:
        data = super().encode(weight, value, global_scale)
        return {name: np.asarray(each).T.copy() for name, each in data.items()} if weight.axis == -2 else data


@cache
def _schemes(requested: Scheme) -> list[Scheme]:
    own = [requested.block] if requested.element == dtypes.float8_e4m3fn and None not in requested.block else []
    blocks = dict.fromkeys([schemes.fp8_block.block, *own, schemes.fp8_group.block])
    blocked = [
        scheme_of(dtypes.float8_e4m3fn, block, scale) for block in blocks for scale in (*parts.ORDINARY_SCALES, _E8M0)
    ]
    return [*blocked, *(scheme_of(dtypes.float8_e4m3fn, WHOLE, scale) for scale in parts.ORDINARY_SCALES)]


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
        elif layer.role is Role.STACKED_EXPERTS and (stack := find_stack(layer.name)):
            kept[f"{stack.block}.experts"] = None
        if layer.is_matrix and layer.role is not Role.EMBEDDING:
            kept[layer.module] = None
    return list(kept)
