"""gpt-oss, whose stacked experts are MXFP4 and whose other tensors are not quantized.

`<experts>.gate_up_proj_blocks` is (experts, out, in / 32, 16) bytes, and `<experts>.gate_up_proj_scales` has an e8m0
byte for each block; likewise `down_proj`. OpenAI's original files are read under the names that the hub's have.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from narrowfloat.architectures import Role
from narrowfloat.architectures.roles import is_experts_parameter
from narrowfloat.checkpoints.containers.interface import TensorSpec
from narrowfloat.checkpoints.dialects import encoder, parts
from narrowfloat.checkpoints.dialects.interface import OutputModel, OutputWeight, Reading
from narrowfloat.checkpoints.entries import Entry, plain_entry
from narrowfloat.checkpoints.sources import manifest
from narrowfloat.checkpoints.sources.opening import AS_STORED, Source
from narrowfloat.errors import CheckpointError
from narrowfloat.formats.schemes import Scheme, mxfp4

_METHOD = "mxfp4"
_PART = re.compile(
    r"(.*\bexperts\.(?:gate_up|down)_proj)_(?:blocks|scales)|(.*\bmlp\.mlp[12]_weight)\.(?:blocks|scales)"
)
_BLOCK = re.compile(r"block\.(\d+)\.(.+)")
_HUB_NAMES = {
    "embedding.weight": "model.embed_tokens.weight",
    "norm.scale": "model.norm.weight",
    "unembedding.weight": "lm_head.weight",
}
_HUB_NAMES_IN_A_BLOCK = {
    "attn.norm.scale": "input_layernorm.weight",
    "attn.sinks": "self_attn.sinks",
    "attn.out.weight": "self_attn.o_proj.weight",
    "attn.out.bias": "self_attn.o_proj.bias",
    "mlp.norm.scale": "post_attention_layernorm.weight",
    "mlp.gate.weight": "mlp.router.weight",
    "mlp.gate.bias": "mlp.router.bias",
    "mlp.mlp1_weight": "mlp.experts.gate_up_proj.weight",
    "mlp.mlp1_bias": "mlp.experts.gate_up_proj_bias",
    "mlp.mlp2_weight": "mlp.experts.down_proj.weight",
    "mlp.mlp2_bias": "mlp.experts.down_proj_bias",
}
_SHARED_KEYS = (
    *("num_hidden_layers", "vocab_size", "hidden_size", "intermediate_size", "swiglu_limit", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "sliding_window"),
)


def recognizes(source: Source) -> bool:
    """Needs no config, because the tensor names are unique to this dialect and the shapes are unambiguous."""
    return parts.quantization_config(source).get("quant_method", _METHOD) == _METHOD and any(_parts(source))


def lacks(source: Source) -> str | None:
    return None


def read(source: Source) -> Reading:
    entries: dict[str, Entry] = {}
    is_original = False
    for hub, original in dict.fromkeys(match.groups() for match in _parts(source)):
        if hub:
            entries[f"{hub}.weight"] = _experts(source, f"{hub}_blocks", f"{hub}_scales")
        else:
            entries[_hub_name(original)] = _experts(source, f"{original}.blocks", f"{original}.scales")
            is_original = True
    if not entries:
        raise CheckpointError(f"{source.path} has no experts in blocks, so it is not in the gpt-oss dialect")
    if not is_original:
        return Reading(entries)
    joined = []
    for name, tensor in source.tensors.items():
        if _BLOCK.fullmatch(name) and name.endswith((".attn.qkv.weight", ".attn.qkv.bias")):
            entries |= _projections(source, name)
            joined.append(name)
        elif (renamed := _hub_name(name)) != name:
            entries[renamed] = plain_entry(name, tensor)
    config = source.config
    return Reading(entries, joined, config=_hub_config(config) if config and "model_type" not in config else None)


def _parts(source: Source) -> Iterator[re.Match[str]]:
    return filter(None, (_PART.fullmatch(name) for name in source.tensors if name.endswith(("blocks", "scales"))))


def _experts(source: Source, blocks: str, scales: str) -> Entry:
    spec = parts.stored(source, blocks, scales).spec
    if spec.dtype != "U8" or len(spec.shape) != 4 or spec.shape[-1] != 16:
        raise CheckpointError(
            f"{source.path}: {blocks!r} is {spec.dtype} {spec.shape}, and not U8 (experts, out, in / 32, 16)",
            AS_STORED,
        )
    return parts.weight_entry(source, mxfp4, blocks, scales, shape=(*spec.shape[:2], 32 * spec.shape[2]))


def _hub_name(name: str) -> str:
    if (match := _BLOCK.fullmatch(name)) and match[2] in _HUB_NAMES_IN_A_BLOCK:
        return f"model.layers.{match[1]}.{_HUB_NAMES_IN_A_BLOCK[match[2]]}"
    return _HUB_NAMES.get(name, name)


def _projections(source: Source, name: str) -> dict[str, Entry]:
    """Splits a fused QKV tensor by rows. The output projection's input size gives the number of query rows."""
    _, number, *_, parameter = name.split(".")
    whole = plain_entry(name, source.tensors[name])
    n_queries = parts.stored(source, f"block.{number}.attn.out.weight", name).spec.shape[-1]
    n_keys, odd = divmod(whole.shape[0] - n_queries, 2)
    if n_keys < 1 or odd:
        raise CheckpointError(f"{source.path}: {name!r}, of shape {whole.shape}, cannot hold {n_queries} queries")
    spans = {"q": (0, n_queries), "k": (n_queries, n_keys), "v": (n_queries + n_keys, n_keys)}
    return {
        f"model.layers.{number}.self_attn.{letter}_proj.{parameter}": replace(
            whole,
            shape=(count, *whole.shape[1:]),
            parts=(),
            nbytes=whole.nbytes // whole.shape[0] * count,
            read=partial(_read_rows, whole, start, count),
        )
        for letter, (start, count) in spans.items()
    }


def _read_rows(whole: Entry, start: int, count: int) -> Any:
    return whole.read()[start : start + count]


def _hub_config(original: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "model_type": "gpt_oss",
        "architectures": ["GptOssForCausalLM"],
        **{key: original[key] for key in _SHARED_KEYS},
        "num_local_experts": original["num_experts"],
        "num_experts_per_tok": original["experts_per_token"],
        "max_position_embeddings": int(original["initial_context_length"] * original["rope_scaling_factor"]),
        "rope_theta": float(original["rope_theta"]),
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": float(original["rope_scaling_factor"]),
            "beta_fast": float(original["rope_ntk_beta"]),
            "beta_slow": float(original["rope_ntk_alpha"]),
            "original_max_position_embeddings": original["initial_context_length"],
            "truncate": False,
        },
        "tie_word_embeddings": False,
        "quantization_config": {"quant_method": _METHOD},
    }


class Encoder(encoder.Encoder):
    ROLES = (Role.STACKED_EXPERTS,)

    def schemes(self, weight: OutputWeight) -> Sequence[Scheme]:
        is_stack = len(weight.shape) == 3 and is_experts_parameter(weight.module)
        # A reader would transpose the experts of any other model wrongly.
        is_known = self.architecture.model_type in (None, "gpt_oss")
        return (mxfp4,) if is_stack and is_known and parts.has_whole_blocks(weight, mxfp4) else ()

    def documents(self, model: OutputModel) -> dict[str, dict[str, Any]]:
        kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        config = {"quant_method": _METHOD, "modules_to_not_convert": [*kept, *kept_experts(model)]}
        return {manifest.CONFIG: {**self.config, "quantization_config": config}}

    def specs(self, weight: OutputWeight) -> dict[str, TensorSpec]:
        shape = weight.scales_shape
        return {
            f"{weight.module}_blocks": TensorSpec("U8", (*shape, 16)),
            f"{weight.module}_scales": TensorSpec("U8", shape),
        }


def kept_experts(model: OutputModel) -> dict[str, None]:
    """Returns the modules whose stacked experts are not quantized, as an ordered set."""
    return {layer.name.rpartition(".")[0]: None for layer in model.kept if is_experts_parameter(layer.name)}
