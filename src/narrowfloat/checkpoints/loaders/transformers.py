"""Describes the loader of transformers 5.27 with compressed-tensors 0.21.

The tests load the outputs that are refused here, to show that they do go wrong.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from narrowfloat import architectures
from narrowfloat.architectures import Role
from narrowfloat.checkpoints.dialects import parts
from narrowfloat.checkpoints.dialects.compressed_tensors.spec import described
from narrowfloat.checkpoints.dialects.fp8 import has_exponents
from narrowfloat.checkpoints.dialects.gpt_oss import kept_experts
from narrowfloat.checkpoints.dialects.interface import OutputModel, OutputWeight
from narrowfloat.checkpoints.loaders.interface import PLAIN, Fault, Loader, Output, experts_block, listed
from narrowfloat.checkpoints.sources import manifest
from narrowfloat.formats import dtypes, schemes

_EXPERT_SCHEMES = (schemes.mxfp4, schemes.mxfp6, schemes.fp8_row, schemes.fp8_tensor)

# The three tables follow transformers' conversion mapping, which rearranges some models' tensors as they are loaded.
# These models have a conversion that splits a ".weight", and transformers raises if any quantizer is added to that.
_NEVER_QUANTIZED = frozenset(
    {"dinov2", "dinov2_with_registers", "gradium_phonon_tts", "hrm_text", "inkling_mm_model", "molmo2", "molmo2_text"}
    | {"molmo3", "molmo3_text", "nemo_speechlm", "qianfan_ocr", "sapiens2", "tipsv2", "tipsv2_vision_model"}
    | {"unlimited_ocr", "unlimited_ocr_vision_encoder"}
)
# These modules' weights are split, permuted or transposed without their scales.
_REARRANGED = {
    "ernie4_5_vl_moe": r"mlp\.gate|experts\.\d+\.\w+",
    "gte": r"qkv_proj|up_gate_proj",
    "jina_embeddings_v3": r"Wqkv",
    "kimi_k25": r"wqkv",
    "lara_mini": r"linear_attn\.in_proj",
    "minimax_m3_vl": r"(?<!\d\.)(gate|up)_proj",
    "mistral_large4": r"attention\.w[qk]",
    "nomic_bert": r"Wqkv",
    "ovis2_5": r"vte",
    "param2moe": r"query_key_value",
    "radio": r"attn\.qkv",
    "sarvam_moe": r"query_key_value",
    **dict.fromkeys(("inkling2", "inkling2_text", "inkling2_loop", "inkling2_loop_text"), r"lm_head"),
}
# These tensors are concatenated by a step that treats them as experts.
_CONCATENATED = re.compile(r"(\.[qkv]_conv1d|\.ngram_embedding\.shard_\d+|\bmoe\.(gate|up)_proj)\.weight$")


class Transformers(Loader):
    NAME = "transformers"
    DIALECTS = (PLAIN, "compressed-tensors", "fp8", "gpt-oss", "quark")

    def faults(self, output: Output) -> Iterator[Fault]:
        if output.dialect in ("compressed-tensors", "fp8"):
            if found := unmerged_experts(output):
                reason = f"transformers cannot load this family's experts quantized, such as {found[0].name!r}"
                yield Fault(reason, is_silent=True, layers=found)
            yield from _conversion_faults(output)
            yield from _stacking_faults(output.model)
            yield from _fp8_faults(output) if output.dialect == "fp8" else _compressed_tensors_faults(output)
        elif output.dialect == "gpt-oss":
            kept = kept_experts(output.model)
            if found := [weight for weight in output.model.weights if weight.module.rpartition(".")[0] in kept]:
                reason = f"transformers needs both projections of a block's experts quantized, not only {listed(found)}"
                yield Fault(reason, is_silent=True, layers=found)
        elif output.dialect == "quark":
            is_lost = (Role.EXPERT, Role.STACKED_EXPERTS, Role.EMBEDDING)
            if lost := [each for each in output.model.weights if each.scheme.tensor_scaled or each.role in is_lost]:
                reason = f"transformers loses the scales of Quark's NVFP4, experts and embeddings: {listed(lost)}"
                yield Fault(reason, is_silent=True, layers=lost)

    def takes_experts(self, output: Output) -> bool:
        return output.dialect not in ("compressed-tensors", "fp8") or not unmerged_experts(output)

    def other_dialect(self, output: Output) -> Fault:
        # It skips a quant_method that it does not know, and then loads elements without their scales, or nothing.
        return super().other_dialect(output)._replace(is_silent=output.dialect not in ("gguf", "mlx"))

    def configure(self, output: Output, config: Mapping[str, Any]) -> Mapping[str, Any]:
        if output.dialect not in ("compressed-tensors", "fp8") or _loads_into_modules(output):
            return config
        return {**config, "quantization_config": {**config["quantization_config"], "dequantize": True}}

    def make_unloadable(self, config: Mapping[str, Any], has_other_loader: bool) -> Mapping[str, Any]:
        """Sets `transformers_weights` to a message. No file has that name, so transformers raises and quotes it."""
        if "_class_name" in config:  # diffusers would pass the key to the model's constructor
            return config
        marker = {"transformers_weights": manifest.NOT_FOR_TRANSFORMERS}
        text = config.get("text_config")  # the only part that AutoModelForCausalLM may look at
        return {**config, **marker, **({"text_config": text | marker} if isinstance(text, dict) else {})}

    def notes(self, output: Output) -> Iterator[str]:
        weights = output.model.weights
        if output.dialect == "fp8" and any(weight.activations is None for weight in weights):
            yield "The fp8 dialect has no weight-only form: FP8 kernels will quantize the activations as they go."
        if output.dialect != "compressed-tensors":
            return
        if not _loads_into_modules(output):
            if output.model.kv_cache or any(weight.activations for weight in weights):
                yield (
                    "transformers will dequantize this model's weights, leave its activations and KV cache "
                    "unquantized, and report any scales for those as unexpected."
                )
        elif any(weight.activations and weight.role is Role.EXPERT for weight in weights):
            yield "transformers will leave the experts' inputs unquantized, and report any input scales as unexpected."


def _loads_into_modules(output: Output) -> bool:
    """Whether transformers' default, which loads the quantized tensors into its modules, is known to work.

    That default finds layers by module type and by their names after renaming, and fails where a model touches
    `weight` or calls its encoder first. With compressed-tensors it also rounds scales to the model's dtype, and decodes
    MX and NVFP4 to bfloat16 whatever that dtype is. With `dequantize` each tensor is decoded as it is read instead, and
    none of that matters.
    """
    encoder, architecture, weights = output.encoder, output.architecture, output.model.weights
    if any(weight.role is Role.CONV1D for weight in weights):
        return False
    if output.dialect == "fp8":
        return architecture.model_type is None or (architecture.is_decoder and architecture.model_type != "falcon")
    ends = _loadable_ends(output)
    scales = (dtypes.bfloat16 if each.scheme.scale.is_narrow else each.scheme.scale for each in weights)
    return (
        architecture.is_decoder
        and architecture.model_type not in ("falcon", "gpt_bigcode")
        and not (output.model.kv_cache and "num_key_value_heads" not in encoder.config)  # its cache asks for that
        and "auto_map" not in encoder.config  # it may be loaded with code of its own
        and all(weight.role in (Role.LINEAR, Role.EXPERT) or weight.name in ends for weight in weights)
        and all(scale == encoder.dtype for scale in scales)
    )


def _loadable_ends(output: Output) -> set[str]:
    """Returns the head and the FP8 embedding, which load into their modules unless they are tied or renamed.

    They are left to `dequantize` where that does as well, which is with one scheme for the weights and nothing else.
    """
    model = output.model
    kinds = {(described(each.scheme), each.activations) for each in model.weights}
    gains = len(kinds) > 1 or model.kv_cache or any(inputs for _, inputs in kinds)
    has_head = any(each.role is Role.HEAD for layers in (model.weights, model.kept) for each in layers)
    if not (gains and has_head) or output.encoder.config.get("tie_word_embeddings"):
        return set()
    return {
        each.name
        for each in model.weights
        if each.module == "lm_head" or (each.role is Role.EMBEDDING and not each.scheme.scale.is_narrow)
    }


def _conversion_faults(output: Output) -> Iterator[Fault]:
    weights = output.model.weights
    for model_type in architectures.model_types(output.encoder.config):
        if model_type in _NEVER_QUANTIZED:
            yield Fault(f"transformers raises an error on any quantized {model_type} model")
        pattern = _REARRANGED.get(model_type)
        if pattern and (found := [each for each in weights if re.search(rf"(^|\.)({pattern})$", each.module)]):
            yield Fault(
                f"transformers rearranges {listed(found)} as it loads, and loses the scales",
                is_silent=True,
                layers=found,
            )
    if found := [weight for weight in weights if re.search(r"weight\b", weight.module)]:
        reason = f"transformers loses the scales of a module that is itself named like a weight: {listed(found)}"
        yield Fault(reason, is_silent=True, layers=found)
    if found := [weight for weight in weights if _CONCATENATED.search(weight.name)]:
        yield Fault(f"transformers cannot concatenate the quantized {listed(found)}", is_silent=True, layers=found)


def unmerged_experts(output: Output) -> list[OutputWeight]:
    """Returns the separate experts of a family that it loads only as stacks, which it cannot decode."""
    layout = output.encoder.expert_layout
    if not (layout and layout.stacks) or (output.dialect == "compressed-tensors" and _is_llama4(output)):
        return []
    return [weight for weight in output.model.weights if weight.role is Role.EXPERT]


def _is_llama4(output: Output) -> bool:
    """With compressed-tensors, it gives each of Llama 4's experts a module of its own."""
    return output.architecture.model_type in ("llama4", "llama4_text")


def _stacking_faults(model: OutputModel) -> Iterator[Fault]:
    if stacked := [weight for weight in model.weights if len(weight.shape) > 2]:
        reason = f"transformers decodes experts only if each has its own tensors, not stacks such as {listed(stacked)}"
        yield Fault(reason, is_silent=True, layers=stacked)
    experts = [weight for weight in model.weights if weight.role is Role.EXPERT]
    blocks = {parts.experts_of(weight.module) for weight in experts}
    if found := [each for each in model.kept if experts_block(each) in blocks]:
        reason = f"transformers needs all the experts of a block quantized, or none, but {listed(found)} would be kept"
        yield Fault(reason, is_silent=True, layers=experts)


def _compressed_tensors_faults(output: Output) -> Iterator[Fault]:
    """Yields faults that mostly concern experts, which transformers stacks with a decoder that knows few schemes."""
    model = output.model
    experts = [weight for weight in model.weights if weight.role is Role.EXPERT and not _is_llama4(output)]
    dense = {described(weight.scheme) for weight in model.weights if weight.role is not Role.EXPERT or not experts}
    if len(dense) > 1 and not _loads_into_modules(output):
        usual = Counter(described(each.scheme) for each in model.weights).most_common(1)[0][0]
        others = [each for each in model.weights if each.role is not Role.EXPERT and described(each.scheme) != usual]
        reason = f"transformers decodes this model's layers by one scheme, but they have {len(dense)}"
        yield Fault(reason, is_silent=True, layers=others)
    grouped = (each for each in model.weights if each.activations and each.role is not Role.EXPERT)
    ragged = [each for each in grouped if each.activations and each.shape[-1] % (each.activations.block[1] or 1)]
    if ragged and _loads_into_modules(output):
        yield Fault(f"transformers needs whole groups of activations, unlike those of {listed(ragged)}", layers=ragged)
    if len(found := {described(each.scheme) for each in experts}) > 1:
        yield Fault(f"transformers decodes all experts by one scheme, but they have {len(found)}", is_silent=True)
    scheme = described((experts or model.weights)[0].scheme)
    if experts and scheme and scheme not in _EXPERT_SCHEMES:
        fault = "drops the tensor scales" if scheme.tensor_scaled else "misapplies the scales"
        yield Fault(
            f"transformers {fault} of {scheme} experts, such as {experts[0].name!r}", is_silent=True, layers=experts
        )
    joined = [each for each in model.kept if each.role is Role.EXPERT or _CONCATENATED.search(each.name)]
    if joined and scheme and scheme.element.bits < 8:
        yield Fault(f"in {scheme}, transformers expects all that it joins to be packed, but not {listed(joined)}")
    if _is_llama4(output) and any(layer.role is Role.STACKED_EXPERTS for layer in model.kept):
        yield Fault(
            "transformers expects a compressed Llama 4 to have a module for each expert, not stacks", is_silent=True
        )


def _fp8_faults(output: Output) -> Iterator[Fault]:
    weights = output.model.weights
    if output.encoder.is_for_vllm and any(weight.scheme.block == (None, None) for weight in weights):
        yield Fault("transformers has other names than vLLM for the fp8 dialect's per-tensor scales", is_silent=True)
    if ragged := [weight for weight in weights if _has_short_blocks(weight)]:
        reason = (
            "without FP8 kernels transformers infers the block size from the shapes, which goes wrong where the last "
            f"block is short: {listed(ragged)}"
        )
        yield Fault(reason, is_silent=True, layers=ragged)
    if found := [weight for weight in weights if weight.role in (Role.EMBEDDING, Role.ROUTER)]:
        yield Fault(
            f"transformers' FP8 kernels do not scale embeddings or most routers: {listed(found)}",
            is_silent=True,
            layers=found,
        )
    elements = {weight.scheme.element for weight in weights if weight.role is Role.EXPERT}
    if dtypes.float4_e2m1fn in elements and (len(elements) > 1 or not has_exponents(output.model)):
        yield Fault(
            "transformers' kernels need all experts to be FP4, or none, and then e8m0 scales throughout", is_silent=True
        )


def _has_short_blocks(weight: OutputWeight) -> bool:
    sides = zip(weight.shape[-2:], weight.scheme.block, strict=True)
    return any(side and length > side and length % side for length, side in sides)
