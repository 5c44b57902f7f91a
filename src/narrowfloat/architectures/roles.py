"""Classifies a weight's role in a model from the names that most families use."""

import enum
import re

from narrowfloat.architectures.names import has_index


class Role(enum.StrEnum):
    LINEAR = "linear"  # stored (out, in)
    CONV1D = "Conv1D"  # GPT-2's linear layers, stored (in, out)
    EXPERT = "expert"  # a linear layer of one expert
    STACKED_EXPERTS = "stacked experts"  # all the experts of a block in one tensor
    EMBEDDING = "embedding"
    ROUTER = "router"
    HEAD = "output head"
    OTHER = "other"  # norms, biases, convolutions: whatever is not a module's weight matrix

    @property
    def is_matrix(self) -> bool:
        return self not in (Role.STACKED_EXPERTS, Role.OTHER)


QUANTIZED_BY_DEFAULT = (Role.LINEAR, Role.CONV1D, Role.EXPERT, Role.STACKED_EXPERTS)

HEADS = (
    *("lm_head", "embed_out", "proj_out", "output", "head", "decoder", "vocab_projector", "vocab_transform"),
    *("generator_lm_head", "output_projection", "output_layer", "unembed", "classifier", "pre_classifier", "score"),
    *("qa_outputs", "cls", "pooler", "classification_head"),
)
"""A module outside the numbered blocks is an output head if its name ends in one of these."""

_HEAD = re.compile(rf"(^|\.)({'|'.join(HEADS)})$|(^|\.)(lm_head|cls|pooler|classifier|classification_head)\.|^head\.")
_NORM = re.compile(r"(norm|\bln)(_?\w)?$", re.IGNORECASE)  # a few norms are matrices, with a row for each head
_EMBEDDING = re.compile(
    r"(^|\.)(\w*emb(ed(dings?|der|s)?)?(_table|_\d+)?|embed_\w+|wte|wpe|shared|relative_attention_bias|bias_values)(\.(shard_)?\d+)?$"
)
_ROUTER = re.compile(r"(^|\.)(\w*router|gate|shared_expert_gate)(\.\w+)?$")
_EXPERT = re.compile(r"\.experts\.\d+\.")
_STACKED_EXPERTS = re.compile(r"(experts|moe)\b(?!.*(conv|bias|norm))|\.(input|output)_linear\.weight$")
_EXPERTS_PARAMETER = re.compile(r"\.experts\.(gate_up|up|down)_proj$")
_CONCATENATED_EXPERTS = re.compile(r"\.experts\.mlp\.(w1|v1|w2)$")  # DBRX's, one below another in a matrix
_CONV1D = re.compile(r"(^|\.)(c_attn|q_attn|c_proj|c_fc)$")


def role_by_name(module: str, *, has_conv1d: bool = False, has_row_per_token: bool = False) -> Role:
    """Returns the role of a module whose weight is a matrix.

    Args:
        has_conv1d: whether the model uses GPT-2's Conv1D. Other models use the same names for linear layers.
        has_row_per_token: whether the number of rows equals the vocabulary size.
    """
    if _NORM.search(module):
        return Role.OTHER
    in_block = has_index(module.rpartition(".")[0])
    if not in_block and _HEAD.search(module):
        return Role.HEAD
    if is_embedding(module) or (not in_block and has_row_per_token):
        return Role.EMBEDDING
    if _ROUTER.search(module):
        return Role.ROUTER
    if _EXPERT.search(module):
        return Role.EXPERT
    return Role.CONV1D if has_conv1d and _CONV1D.search(module) else Role.LINEAR


def is_embedding(module: str) -> bool:
    return bool(_EMBEDDING.search(module))


def is_expert_stack(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a tensor holds one matrix for each expert of a block."""
    if len(shape) == 2:
        return bool(_CONCATENATED_EXPERTS.search(name))
    return len(shape) == 3 and bool(_STACKED_EXPERTS.search(name))


def sums_over_rows(name: str, role: Role) -> bool:
    """Whether a matrix is stored (in, out), as GPT-2's layers and DBRX's down projections are."""
    return role is Role.CONV1D or name.endswith(".experts.mlp.w2")


def is_experts_parameter(name: str) -> bool:
    """Whether transformers keeps all the experts of a block in a parameter of this name, which has no ".weight"."""
    return bool(_EXPERTS_PARAMETER.search(name))
