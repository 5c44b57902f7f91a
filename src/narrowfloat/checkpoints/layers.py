"""Which tensors to quantize. A checkpoint has no module types, so they are told from names and shapes."""

import enum
import re
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from narrowfloat.checkpoints.containers.interface import FLOATS, Spec
from narrowfloat.errors import CheckpointError


class Role(enum.StrEnum):
    LINEAR = "linear"  # stored (out, in)
    CONV1D = "Conv1D"  # GPT-2's linear layers, stored (in, out)
    EXPERT = "expert"  # a linear layer of one expert
    STACKED_EXPERTS = "stacked experts"  # all the experts in one tensor
    EMBEDDING = "embedding"
    ROUTER = "router"
    HEAD = "output head"
    OTHER = "other"  # norms, biases, convolutions: whatever is not a module's weight matrix


CHOSEN_BY_DEFAULT = (Role.LINEAR, Role.CONV1D, Role.EXPERT)
_NOT_MATRICES = (Role.STACKED_EXPERTS, Role.OTHER)

# The values of `model_type` for which the tests compare the rules below with transformers' own modules.
DECODERS = frozenset(
    {"bloom", "cohere", "deepseek_v2", "deepseek_v3", "falcon", "gemma", "gemma2", "gemma3_text", "glm4", "gpt2"}
    | {"gpt_bigcode", "gpt_neo", "gpt_neox", "gpt_oss", "gptj", "granite", "llama", "mistral", "mixtral", "olmo2"}
    | {"olmoe", "opt", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "stablelm", "starcoder2"}
)
ARCHITECTURES = DECODERS | {
    *("bert", "distilbert", "modernbert", "roberta", "xlm-roberta", "bart", "t5", "whisper"),
    *("clip", "vit", "gemma3", "llava", "mistral3", "qwen2_vl", "qwen2_5_vl"),
}

HEADS = (
    *("lm_head", "embed_out", "proj_out", "output", "head", "decoder", "vocab_projector", "vocab_transform"),
    *("generator_lm_head", "output_projection", "output_layer", "unembed", "classifier", "pre_classifier", "score"),
    *("qa_outputs", "cls", "pooler", "classification_head"),
)
"""The last name of a module that is an output head, when it is in no numbered block."""

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_HEAD = re.compile(rf"(^|\.)({'|'.join(HEADS)})$|(^|\.)(lm_head|cls|pooler|classifier|classification_head)\.|^head\.")
_NORM = re.compile(r"(norm|\bln)(_?\w)?$", re.IGNORECASE)  # a few are matrices, with a row for each head
_EMBEDDING = re.compile(
    r"(^|\.)(\w*emb(ed(dings?|der|s)?)?(_table|_\d+)?|embed_\w+|wte|wpe|shared|relative_attention_bias)(\.\d+)?$"
)
_ROUTER = re.compile(r"(^|\.)(\w*router|gate|shared_expert_gate)(\.\w+)?$")
_EXPERT = re.compile(r"\.experts\.\d+\.")
_STACKED_EXPERTS = re.compile(r"experts|moe")
_JOINED_EXPERTS = re.compile(r"\.experts\.(gate_up|down)_proj$")
_CONV1D = re.compile(r"(^|\.)(c_attn|q_attn|c_proj|c_fc)$")

# Siblings that read the same input, and that servers therefore join into one matrix.
_FUSED = (
    (
        "q_proj",
        "k_proj",
        "v_proj",
        "g_proj",
        "b_proj",
        "f_a_proj",
        "g_a_proj",
        "output_gate_proj",
        "index_q_proj",
        "index_k_proj",
    ),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("wq", "wk", "wv", "weights_proj"),
    ("wq_a", "wkv", "wgate"),
    ("wq_du", "wk_dv", "wv_dv", "wr_du"),
    ("key_proj", "value_proj"),
    ("query_net", "key_net", "value_net"),
    ("input_mix_weight_down", "block_inject_weight"),
    ("q_lin", "k_lin", "v_lin"),
    ("to_q", "to_k", "to_v"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj", "dense_h_to_4h"),
    ("fc1", "fc3"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
    ("c_fc_0", "c_fc_1"),
)
_FUSED_WITH = {member: family[0] for family in _FUSED for member in family}
_FUSED_POSITION = {member: position for family in _FUSED for position, member in enumerate(family)}


@dataclass(frozen=True, slots=True)
class Layer:
    """A tensor, and what it is taken to be."""

    name: str
    spec: Spec
    role: Role

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def is_matrix(self) -> bool:
        """Whether it is a module's weight matrix, and so can be quantized."""
        return self.role not in _NOT_MATRICES


@dataclass(frozen=True)
class Selection:
    """A model's tensors, split into those to quantize and those to keep. `config` is empty for a lone file."""

    config: Mapping[str, Any]
    chosen: list[Layer]
    kept: list[Layer]

    @property
    def architecture(self) -> str | None:
        return str(self.config["model_type"]) if self.config.get("model_type") else None


def select(
    layers: Sequence[Layer],
    config: Mapping[str, Any],
    roles: Collection[Role] = CHOSEN_BY_DEFAULT,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
) -> Selection:
    """Chooses the layers of `roles`, plus the matrices that match `include`, minus whatever matches `exclude`."""
    specs = {layer.name: layer.spec for layer in layers}
    known = [layer for layer in layers if layer.is_matrix or is_turned_stack(layer.name, config, specs)]
    included = matching("--include", include, "weight matrix", [layer.name for layer in layers if layer.is_matrix])
    excluded = matching("--exclude", exclude, "tensor", list(specs))
    names = ({layer.name for layer in known if layer.role in roles} | included) - excluded
    if not names:
        raise CheckpointError(
            "nothing to quantize: --exclude leaves no layer"
            if excluded
            else "nothing to quantize: this dialect is for experts that are stacked as gpt-oss's are; choose another"
            if Role.LINEAR not in roles
            else f"nothing to quantize: none of the {len(specs)} tensors is a linear layer's weight, a float matrix "
            "named '<module>.weight'; add an embedding, router or head with --include"
        )
    chosen = [layer for layer in layers if layer.name in names]
    return Selection(config, chosen, [layer for layer in layers if layer.name not in names])


def classify(specs: Mapping[str, Spec], config: Mapping[str, Any]) -> list[Layer]:
    # Other models have GPT-2's names on ordinary linear layers, but then the projection to q, k and v is tall.
    conv1d = any(
        name.endswith("c_attn.weight") and len(spec.shape) == 2 and spec.shape[0] < spec.shape[1]
        for name, spec in specs.items()
    )
    vocabulary = None if str(config.get("model_type")) in ARCHITECTURES else config.get("vocab_size")
    return [Layer(name, spec, _role(name, spec, conv1d, vocabulary)) for name, spec in specs.items()]


def _role(name: str, spec: Spec, conv1d: bool, vocabulary: object) -> Role:
    module, _, parameter = name.rpartition(".")
    if len(spec.shape) == 3 and _STACKED_EXPERTS.search(name):
        return Role.STACKED_EXPERTS
    if not (module and parameter == "weight" and len(spec.shape) == 2 and spec.size and spec.dtype in FLOATS):
        return Role.OTHER
    if _NORM.search(module):
        return Role.OTHER
    in_block = _NUMBER.search(module.rpartition(".")[0])
    if not in_block and _HEAD.search(module):
        return Role.HEAD
    if _EMBEDDING.search(module) or (not in_block and spec.shape[0] == vocabulary):
        return Role.EMBEDDING
    if _ROUTER.search(module):
        return Role.ROUTER
    if _EXPERT.search(module):
        return Role.EXPERT
    return Role.CONV1D if conv1d and _CONV1D.search(module) else Role.LINEAR


def is_embedding(module: str) -> bool:
    return bool(_EMBEDDING.search(module))


def is_joined_stack(name: str) -> bool:
    """Whether transformers has a parameter of this name, without ".weight", for all the experts of a block."""
    return bool(_JOINED_EXPERTS.search(name))


def is_turned_stack(name: str, config: Mapping[str, Any], names: Container[str]) -> bool:
    """Whether such a parameter is known to be (experts, in, out). Only gpt-oss's have biases among `names`."""
    is_known = config.get("model_type") in ("gpt_oss", "llama4", "llama4_text") or f"{name}_bias" in names
    return is_known and is_joined_stack(name)


def matching(flag: str, patterns: Sequence[str], what: str, names: list[str]) -> set[str]:
    """The names in which a glob matches a run of whole dotted parts: `layers.1` is not in `layers.10`."""
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (matches := {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}):
            kinds = list(dict.fromkeys(map(family, names)))
            raise CheckpointError(
                f"{flag} {pattern!r} matches no {what}",
                "patterns are globs over whole parts of names such as "
                + ", ".join(map(repr, kinds[:4]))
                + (" (a head that is tied to the embedding is not stored)" if pattern.strip("*.") in HEADS else ""),
            )
        found |= matches
    return found


def family(name: str) -> str:
    """A pattern for the same tensor in every block: `layers.*.mlp.up_proj.weight`."""
    return _NUMBER.sub("*", name)


def natural_order(name: str) -> str:
    """A sort key that puts `layers.2` before `layers.10`."""
    return _NUMBER.sub(lambda number: number[0].zfill(9), name)


def fused_name(module: str) -> str:
    """One name for the projections that servers fuse, and for any other module its own."""
    parent, dot, last = module.rpartition(".")
    return parent + dot + _FUSED_WITH.get(last, last)


def fused_position(module: str) -> int:
    """The place of a projection's rows in the matrix into which servers fuse it."""
    return _FUSED_POSITION.get(module.rpartition(".")[2], 0)


def tensor_scale_group(module: str, in_features: int, architecture: str | None) -> object:
    """A key that is equal for the modules that must share a tensor scale, because a server may fuse them.

    In an architecture that we do not know, any siblings may be fused that could read the same input.
    """
    if architecture is None or architecture in ARCHITECTURES:
        return fused_name(module), in_features
    return module.rpartition(".")[0], in_features


def model_types(config: Mapping[str, Any]) -> list[str]:
    """The `model_type` of a model, and those of its parts."""
    own = [str(config["model_type"])] if config.get("model_type") else []
    return own + [each for part in config.values() if isinstance(part, dict) for each in model_types(part)]
