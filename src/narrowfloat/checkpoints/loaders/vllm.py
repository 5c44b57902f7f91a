"""Describes vLLM 0.36's loader. It does not check that every parameter was loaded, so a missing scale is silent.

The tests in tests/peers/vllm load both accepted and refused outputs in it.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from narrowfloat.architectures import Role
from narrowfloat.architectures.roles import is_experts_parameter
from narrowfloat.checkpoints.dialects import parts
from narrowfloat.checkpoints.dialects.encoder import Encoder
from narrowfloat.checkpoints.dialects.gpt_oss import kept_experts
from narrowfloat.checkpoints.dialects.interface import OutputModel, OutputWeight
from narrowfloat.checkpoints.dialects.modelopt.write import algorithm_name, implied_activations
from narrowfloat.checkpoints.loaders.interface import PLAIN, Fault, Loader, Output, experts_block, listed
from narrowfloat.formats import dtypes, schemes
from narrowfloat.formats.schemes import Scheme

_EXPERTS = (Role.EXPERT, Role.STACKED_EXPERTS)
_MODELOPT_EXPERTS = ("FP8", "NVFP4", "W4A16_NVFP4", "MXFP8")
_MODELOPT_TOWER = re.compile("vision_tower|vision_model|vit_large_projector")
_ACTIVATIONS = {
    schemes.nvfp4: (schemes.nvfp4,),
    schemes.mxfp4: (schemes.mxfp4, schemes.mxfp8, schemes.fp8_row, schemes.fp8_group),
    schemes.mxfp6: (schemes.mxfp8,),
    schemes.mxfp8: (schemes.mxfp8,),
    schemes.fp8_tensor: (schemes.fp8_tensor, schemes.fp8_row),
    schemes.fp8_row: (schemes.fp8_tensor, schemes.fp8_row),
    schemes.fp8_block: (schemes.fp8_group,),
}
"""The activation schemes that its kernels take with each weight scheme."""
_MX = (schemes.mxfp4, schemes.mxfp6, schemes.mxfp6_e3m2)
_QUARK_ACTIVATIONS = _ACTIVATIONS | dict.fromkeys(_MX, _MX) | {schemes.mxfp4: (*_MX, schemes.fp8_tensor)}


class Vllm(Loader):
    NAME = "vllm"
    DIALECTS = (PLAIN, "compressed-tensors", "fp8", "gpt-oss", "modelopt", "quark")

    def faults(self, output: Output) -> Iterator[Fault]:
        config, weights = output.encoder.config, output.model.weights
        if "image_size" in config and "vocab_size" not in config and "text_config" not in config:
            yield Fault("vLLM does not serve a model that takes only images")
        if output.dialect == "gpt-oss" and (kept := kept_experts(output.model)):
            yield Fault(f"vLLM assumes that all gpt-oss experts are quantized, but {min(kept)!r} would be kept")
        if output.dialect in (PLAIN, "gpt-oss"):
            return
        yield from self.mix_faults(output)
        if found := [weight for weight in weights if weight.role is Role.CONV1D]:
            yield Fault(
                f"vLLM transposes {listed(found)} as it loads, but not the scales", is_silent=True, layers=found
            )
        unloaded = (Role.EMBEDDING, Role.ROUTER, *[Role.HEAD] * (output.dialect in ("fp8", "quark")))
        if found := [weight for weight in weights if weight.role in unloaded]:
            yield Fault(f"vLLM has no loader for a quantized {found[0].role}: {listed(found)}", layers=found)
        if output.dialect != "fp8" and output.architecture.model_type in ("llama4", "llama4_text"):
            rotary = (each for each in weights if each.module.endswith((".q_proj", ".k_proj")))
            if found := [each for each in rotary if each.scheme.block[0] not in (1, None)]:
                yield Fault(
                    f"vLLM permutes Llama 4's rows, which FP8 blocks do not allow: {listed(found)}", layers=found
                )
        yield from {
            "compressed-tensors": _compressed_tensors_faults,
            "fp8": _fp8_faults,
            "modelopt": _modelopt_faults,
            "quark": _quark_faults,
        }[output.dialect](output)

    def mix_faults(self, output: Output) -> Iterator[Fault]:
        if output.dialect in (PLAIN, "gpt-oss"):
            return
        yield from _fusion_faults(output)
        yield from _expert_block_faults(output.model)
        if output.dialect in ("compressed-tensors", "quark"):
            yield from _activation_faults(output)

    def adapt(self, output: Output) -> OutputModel:
        """Adds dynamic activation quantization, which needs no calibration, where vLLM has no weight-only kernel."""
        weights = [
            replace(each, activations=_dynamic_activations(each.scheme))
            if each.activations is None and _needs_activations(output.dialect, each)
            else each
            for each in output.model.weights
        ]
        return replace(output.model, weights=weights)

    def wants_fused_scale(self, dialect: str, encoder: Encoder, weight: OutputWeight) -> bool:
        """With quantized activations, it rounds fused projections again, to the largest of their scales."""
        is_implied = encoder.is_for_vllm if dialect == "fp8" else _needs_activations(dialect, weight)
        has_activations = is_implied or weight.activations is not None
        return has_activations and len(weight.shape) == 2 and weight.scheme.block == (None, None)

    def make_unloadable(self, config: Mapping[str, Any], has_other_loader: bool) -> Mapping[str, Any]:
        """Sets a `quant_method` that stock vLLM refuses. Other loaders would too, so none may be a target."""
        if has_other_loader or "quant_method" not in (settings := config.get("quantization_config", {})):
            return config
        hidden = {"quant_method": "narrowfloat", parts.HIDDEN_METHOD: settings["quant_method"]}
        return {**config, "quantization_config": settings | hidden}

    def notes(self, output: Output) -> Iterator[str]:
        weights = output.model.weights
        if output.dialect in ("fp8", "quark") and output.model.kv_cache:
            yield f"In the {output.dialect} dialect, vLLM quantizes the KV cache only with --kv-cache-dtype fp8."
        dynamic = [each for each in weights if each.activations and not each.has_input_scale]
        if dynamic and output.dialect == "quark":
            yield "vLLM and Quark will quantize the activations too, with scales computed at run time."
        elif any(_needs_activations(output.dialect, each) for each in dynamic):
            yield "vLLM will quantize the experts' activations too, with scales computed at run time."
        elif output.dialect == "fp8" and output.encoder.is_for_vllm and not any(each.activations for each in weights):
            yield "vLLM will quantize the activations too, with scales computed at run time."
        is_mxfp8 = all(each.scheme == schemes.mxfp8 for each in weights)
        if output.dialect == "modelopt" and is_mxfp8 and output.encoder.dtype == dtypes.float16:
            yield "vLLM runs ModelOpt's MXFP8 only in bfloat16, so start it with --dtype bfloat16."
        implied = (each for each in weights if output.dialect == "modelopt" and implied_activations(each))
        if first := next((each for each in implied if not each.activations), None):
            yield f"{algorithm_name(first)} has servers quantize activations too, as {implied_activations(first)}."


def _unequal_tensor_scales(output: Output) -> list[OutputWeight]:
    """Returns the projections whose tensor scales differ although vLLM fuses them into a matrix with one scale."""
    groups = defaultdict(list)
    for weight in output.model.weights:
        if weight.scheme.tensor_scaled and len(weight.shape) == 2:
            groups[output.architecture.fused_group(weight.module)].append(weight)
    fused = (group for group in groups.values() if len(group) > 1)
    return [weight for group in fused if len(set(map(output.tensor_scale, group))) > 1 for weight in group]


def _fusion_faults(output: Output) -> Iterator[Fault]:
    """Yields the faults that come from vLLM fusing sibling projections, such as q, k and v, into one matrix."""
    model = output.model
    if unequal := _unequal_tensor_scales(output):
        reason = f"vLLM keeps one tensor scale for the projections that it fuses, but they differ in {listed(unequal)}"
        yield Fault(reason, is_silent=True, layers=unequal)
    kinds: dict[str, set[Scheme | None]] = defaultdict(set)
    for weight in model.weights:
        kinds[output.architecture.fused_group(weight.module)].add(_with_float32_scales(weight.scheme))
    for layer in model.kept:
        if layer.is_matrix:
            kinds[output.architecture.fused_group(layer.module)].add(None)
    if mixed := [weight for weight in model.weights if len(kinds[output.architecture.fused_group(weight.module)]) > 1]:
        reason = f"vLLM fuses {listed(mixed)} with projections that are kept, or are in another scheme"
        yield Fault(reason, layers=mixed)


def _expert_block_faults(model: OutputModel) -> Iterator[Fault]:
    experts = [weight for weight in model.weights if weight.role is Role.EXPERT]
    kinds: dict[str, set[Scheme | None]] = defaultdict(set)
    for weight in experts:
        kinds[parts.experts_of(weight.module)].add(_with_float32_scales(weight.scheme))
    for layer in model.kept:
        if block := experts_block(layer):
            kinds[block].add(None)
    if mixed := [weight for weight in experts if len(kinds[parts.experts_of(weight.module)]) > 1]:
        yield Fault(f"vLLM needs one scheme for all the experts of a block, unlike {listed(mixed)}", layers=mixed)


def _activation_faults(output: Output) -> Iterator[Fault]:
    """Yields a fault for each pair of weight and activation schemes that vLLM has no kernel for."""
    unpaired = defaultdict(list)
    for weight in output.model.weights:
        scheme = _with_float32_scales(weight.scheme)
        inputs = weight.activations and _with_float32_scales(weight.activations)
        known = (_QUARK_ACTIVATIONS if output.dialect == "quark" else _ACTIVATIONS).get(scheme)
        is_quark_fp6 = output.dialect == "quark" and scheme.element.bits == 6
        if weight.role in _EXPERTS and (scheme in (schemes.fp8_tensor, schemes.fp8_row) or is_quark_fp6):
            known = (scheme,)
        if inputs and known and inputs not in known:
            unpaired[scheme, inputs].append(weight)
    for (scheme, inputs), found in unpaired.items():
        # It chooses these kernels by the weights alone, and then quantizes the activations in their way.
        is_silent = output.dialect != "quark" and scheme in (schemes.mxfp4, schemes.mxfp8)
        reason = f"vLLM has no kernel for {scheme} weights with {inputs} activations: {listed(found)}"
        yield Fault(reason, is_silent, found)


def _compressed_tensors_faults(output: Output) -> Iterator[Fault]:
    model = output.model
    if found := [weight for weight in model.weights if len(weight.shape) > 2]:
        yield Fault(f"vLLM needs a module for each expert, not stacks such as {listed(found)}", layers=found)
    experts = [weight for weight in model.weights if weight.role is Role.EXPERT]
    if found := [each for each in experts if _is_fp8(each) and not each.activations]:
        yield Fault(f"vLLM needs quantized activations for FP8 experts: {listed(found)}", layers=found)
    fp8 = list(filter(_is_fp8, model.weights))
    if found := [weight for weight in fp8 if weight.scheme.block[0] == 1 and weight.scheme.block[1]]:
        yield Fault(f"vLLM has no FP8 weights in groups: {listed(found)}", layers=found)
    blocked = [weight for weight in fp8 if weight.scheme.block[0] not in (1, None)]
    if found := [each for each in blocked if each.scheme.block != (128, 128) and not each.activations]:
        yield Fault(
            f"vLLM assumes that weight-only FP8 blocks are 128x128: {listed(found)}", is_silent=True, layers=found
        )
    if found := [weight for weight in blocked if any(length % 128 for length in weight.shape)]:
        yield Fault(f"vLLM needs whole 128x128 blocks, unlike {listed(found)}", layers=found)


def _fp8_faults(output: Output) -> Iterator[Fault]:
    weights = [weight for weight in output.model.weights if weight.scheme != schemes.mxfp4]
    if found := [weight for weight in output.model.weights if len(weight.shape) > 2]:
        yield Fault(f"vLLM needs a module for each expert, not stacks such as {listed(found)}", layers=found)
    fp4 = [weight for weight in output.model.weights if weight.scheme == schemes.mxfp4]
    if fp4 and output.architecture.model_type != "deepseek_v4":
        yield Fault(f"vLLM takes the fp8 dialect's FP4 experts only in DeepSeek-V4, unlike {listed(fp4)}", layers=fp4)
    if any(weight.scheme.block == (None, None) for weight in weights):
        if not output.encoder.is_for_vllm:
            yield Fault("vLLM has other names than transformers for the fp8 dialect's per-tensor scales")
    elif any(weight.scheme.block[0] != weight.scheme.block[1] for weight in weights):
        yield Fault("vLLM's kernels for the fp8 dialect need square blocks")
    elif any(weight.has_input_scale for weight in weights):
        yield Fault("vLLM refuses FP8 blocks with static activations")
    else:
        yield from _misaligned_blocks(output, weights)


def _misaligned_blocks(output: Output, weights: list[OutputWeight]) -> Iterator[Fault]:
    """Yields a fault if any fused projection but the last ends in a partial block, which shifts the next one's."""
    groups = defaultdict(list)
    for weight in weights:
        groups[output.architecture.fused_group(weight.module)].append(weight)
    ordered = (
        sorted(group, key=lambda weight: output.architecture.fused_position(weight.module)) for group in groups.values()
    )
    if found := [each for group in ordered for each in group[:-1] if each.shape[-2] % (each.scheme.block[0] or 1)]:
        reason = f"vLLM misplaces the scales of fused projections whose last block is short: {listed(found)}"
        yield Fault(reason, is_silent=True, layers=found)


def _modelopt_faults(output: Output) -> Iterator[Fault]:
    weights = output.model.weights
    is_mixed = len(set(map(algorithm_name, weights))) > 1
    experts = [weight for weight in weights if weight.role in _EXPERTS]
    if found := [weight for weight in experts if algorithm_name(weight) not in _MODELOPT_EXPERTS]:
        yield Fault(f"vLLM has no {algorithm_name(found[0])} for experts: {listed(found)}", layers=found)
    if experts and output.architecture.model_type == "gpt_oss":
        yield Fault("vLLM's ModelOpt experts have no biases, which gpt-oss needs", layers=experts)
    stacks = [weight for weight in weights if len(weight.shape) > 2]
    if found := [each for each in stacks if not output.architecture.is_transposed_stack(each.module)]:
        yield Fault(f"vLLM needs a module for each expert, not stacks such as {listed(found)}", layers=found)
    if stacks and output.encoder.config.get("model_type") == "llama4_text":
        yield Fault(f"vLLM does not find the scales of a text-only Llama 4's {listed(stacks)}", layers=stacks)
    if found := [weight for weight in stacks if weight.per_matrix]:
        yield Fault(f"vLLM expects one scale for a stack of experts, unlike {listed(found)}", layers=found)
    if not is_mixed and (found := [weight for weight in weights if _MODELOPT_TOWER.search(weight.module)]):
        yield Fault(f"vLLM assumes that a vision tower is unquantized: {listed(found)}", layers=found)
    if found := [each for each in weights if each.scheme == schemes.fp8_block and each.shape[-1] % 128]:
        yield Fault(f"vLLM needs widths that divide by 128, unlike {listed(found)}", layers=found)
    yield from _misaligned_blocks(output, [weight for weight in weights if weight.scheme == schemes.fp8_block])


def _quark_faults(output: Output) -> Iterator[Fault]:
    weights = output.model.weights
    if found := [weight for weight in weights if weight.scheme.tensor_scaled and not weight.has_input_scale]:
        yield Fault(f"vLLM needs calibrated activations for Quark's NVFP4: {listed(found)}", layers=found)
    if found := [each for each in weights if _needs_activations("quark", each) and not each.activations]:
        yield Fault(f"vLLM needs quantized activations for Quark's {found[0].scheme}: {listed(found)}", layers=found)
    if output.architecture.model_type == "mixtral" and not output.encoder.is_for_vllm:
        yield Fault("vLLM does not know Quark's names for Mixtral's experts")
    stacks = [weight for weight in weights if len(weight.shape) > 2]
    if output.architecture.model_type != "gpt_oss":
        if stacks:
            yield Fault(f"vLLM needs a module for each expert, not stacks such as {listed(stacks)}", layers=stacks)
        return
    if kept := [layer for layer in output.model.kept if is_experts_parameter(layer.name)]:
        yield Fault(f"in Quark's gpt-oss, vLLM leaves unquantized experts unloaded: {listed(kept)}", is_silent=True)
    if found := [weight for weight in stacks if weight.scheme.element.bits == 6]:
        yield Fault(f"vLLM has no loader for gpt-oss's experts in FP6: {listed(found)}", layers=found)


def _is_fp8(weight: OutputWeight) -> bool:
    return weight.scheme.element.bits == 8 and weight.scheme != schemes.mxfp8


def _needs_activations(dialect: str, weight: OutputWeight) -> bool:
    """Returns whether vLLM runs this weight only on quantized activations, although the dialect could declare none."""
    is_expert = weight.role in _EXPERTS
    if dialect == "quark":
        return _is_fp8(weight) or (is_expert and weight.scheme.element.bits == 6)
    return dialect == "compressed-tensors" and is_expert and _is_fp8(weight)


def _dynamic_activations(weights: Scheme) -> Scheme:
    scheme = _with_float32_scales(weights)
    return schemes.fp8_group if scheme == schemes.fp8_block else scheme


def _with_float32_scales(scheme: Scheme) -> Scheme:
    return scheme if scheme.scale.is_narrow else replace(scheme, scale=dtypes.float32)
