"""The small linear layers that models' makers leave unquantized, because their errors are amplified or change a choice.

The patterns cover each layer's name both in checkpoints and in transformers' modules.
"""

import re

_BY_NAME = re.compile(
    r"""(^|\.)(
        # The step sizes, decays and gates of state-space models and of linear attention
        (dt|x|bcdt|a|b|ba|f|f_a|f_b|g_a|g_b)_proj$ | in_proj_(a|b|ba)$ | forget_gate\.
        # Indexers and compressors, which choose what sparse attention sees
        | \w*indexer(\.|_w$) | index_\w+_proj$ | w(q|k|v|kv)_index$ | compressor\.
        # The input of a multi-token prediction layer, which vLLM mostly builds without quantization
        | eh_proj$ | mtp\.fc$
        # Hyper-connections, the scores of attention over residuals, and gated norms
        | (\w+_)?res_proj$
        | input_mix_weight_\w+$ | block_inject_weight$ | (hc_\w+|\w+_hc|\w*hyper_connection\w*|altup)\.
        | \w*norm\.(W_down|W_up|mlp\.fc[12])$
        # The layers inside a router
        | \w*router\.
    )""",
    re.VERBOSE,
)
_GATE = re.compile(r"(^|\.)(g_proj|wg|\w*gat(e|ing)\w*)$")
_MLP_GATE = re.compile(r"(?<!attn)(?<!attention)\.\w*gate(_up)?_proj$")


def is_sensitive(module: str, out_features: int, in_features: int) -> bool:
    """Whether a linear layer is kept by default. A gate is kept if it is narrow, as one with an output per head is."""
    is_gate = _GATE.search(module) and not _MLP_GATE.search(f".{module}")
    return bool(_BY_NAME.search(module) or (is_gate and 0 < 4 * out_features <= in_features))
