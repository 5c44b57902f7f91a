"""Sibling projections that read the same input, and that servers therefore concatenate into one matrix."""

import re

FUSED_PROJECTIONS = (
    (
        *("q_proj", "k_proj", "v_proj", "g_proj", "b_proj", "f_a_proj", "g_a_proj"),
        *("output_gate_proj", "index_q_proj", "index_k_proj"),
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
"""The usual names, each group in the order of its rows in the fused matrix."""

FUSED_IN_FAMILY = {
    "olmo_hybrid": (("b_proj", "a_proj"),),
    **dict.fromkeys(("dots3_note", "dots3_note_text", "laguna", "step3p5", "step3p7"), (("g_proj",),)),
}
"""The groups of the families in which servers fuse those names otherwise, or not at all."""

_CROSS_ATTENTION_QUERY = re.compile(
    r"(^|\.)(encoder_attn|cross_attn|cross_?attention|EncDecAttention|attn2)(\.self|\.attention)?"
    r"\.(q|q_proj|q_lin|query|query_net|to_q|wq)$"
)


def stored_name(module: str, model_type: str | None) -> str:
    """Undoes transformers' nesting of some projections that are siblings of q, k and v in checkpoints."""
    if model_type and model_type.startswith("minimax_m3"):
        module = module.replace(".indexer.", ".index_")
    return module.replace(".forget_gate.", ".")


def is_cross_attention_query(module: str) -> bool:
    """Whether a module is a cross-attention query. It reads the decoder's states, while k and v read the encoder's."""
    return bool(_CROSS_ATTENTION_QUERY.search(module))
