"""What llama.cpp computes for each family that we write whole, in the terms of transformers' configs and modules."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from narrowfloat import architectures

_NORMS = ("input_layernorm.weight", "post_attention_layernorm.weight")
_ATTENTION = (*_NORMS, *(f"self_attn.{letter}_proj.weight" for letter in "qkvo"))
_HEAD_NORMS = ("self_attn.q_norm.weight", "self_attn.k_norm.weight")
_MLP = tuple(f"mlp.{kind}_proj.weight" for kind in ("gate", "up", "down"))
_ATTENTION_BIASES = tuple(f"self_attn.{letter}_proj.bias" for letter in "qkvo")
_SILU = {"hidden_act": ("silu", "swish")}
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}


@dataclass(frozen=True)
class Family:
    """A family's tensors and settings. Its name in llama.cpp is in its `Architecture`.

    Attributes:
        classes: what the names of its transformers classes start with.
        tensors: those that each block must have, apart from its experts.
        optional: those that a block may also have.
        defaults: transformers' values for the settings that a config leaves out.
        fixed: the settings for which llama.cpp has no field, each with the values that it implements.
        scalings: the kinds of RoPE scaling that are written.
        experts: the module that holds a block's experts.
        experts_key: the setting that counts them.
        window_period: every how many blocks one sees the whole context, if llama.cpp has the sliding window.
        norm_offset: what transformers adds to a norm's weights as it runs, and llama.cpp expects to have been added.
        ignores_mlp_scales: whether llama.cpp b9222 loads NVFP4's tensor scales in the MLP and then ignores them.
    """

    model_type: str
    classes: str
    tensors: tuple[str, ...]
    optional: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=_SILU.copy)
    scalings: tuple[str, ...] = ("linear", "yarn")
    experts: str = ""
    experts_key: str = "num_local_experts"
    window_period: int = 0
    norm_offset: float = 0.0
    ignores_mlp_scales: bool = False

    @property
    def record(self) -> architectures.Architecture:
        return architectures.FAMILIES[self.model_type]

    @property
    def architecture(self) -> str:
        return str(self.record.gguf_architecture)


_LLAMA = Family(
    "llama",
    "Llama",
    (*_ATTENTION, *_MLP),
    optional=(*_ATTENTION_BIASES, *(name.replace("weight", "bias") for name in _MLP)),
    scalings=("linear", "yarn", "llama3"),
)
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_RECORDS = (
    _LLAMA,
    replace(_LLAMA, model_type="mistral", classes="Mistral", defaults=_MISTRAL | {"sliding_window": 4096}),
    Family(
        "mixtral",
        "Mixtral",
        (*_ATTENTION, "block_sparse_moe.gate.weight"),
        defaults=_MISTRAL | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_local_experts": 8, "num_experts_per_tok": 2},
        experts="block_sparse_moe.experts",
    ),
    Family("qwen2", "Qwen2", (*_ATTENTION, *_ATTENTION_BIASES[:3], *_MLP), defaults=_QWEN, ignores_mlp_scales=True),
    Family("qwen3", "Qwen3", (*_ATTENTION, *_HEAD_NORMS, *_MLP), defaults=_QWEN | {"head_dim": 128}),
    Family(
        "qwen3_moe",
        "Qwen3Moe",
        (*_ATTENTION, *_HEAD_NORMS, "mlp.gate.weight"),
        defaults=_QWEN | {"num_key_value_heads": 4, "num_experts_per_tok": 8, "norm_topk_prob": False},
        fixed=_SILU | {"norm_topk_prob": (True,), "decoder_sparse_step": (1,), "mlp_only_layers": ([],)},
        experts="mlp.experts",
        experts_key="num_experts",
    ),
    Family(
        "gemma3_text",
        "Gemma3",
        (*_ATTENTION, *_HEAD_NORMS, *_MLP, "pre_feedforward_layernorm.weight", "post_feedforward_layernorm.weight"),
        defaults={
            **{"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
            **{"max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
            **{"query_pre_attn_scalar": 256, "sliding_window": 4096, "tie_word_embeddings": True},
        },
        fixed={
            "hidden_activation": ("gelu_pytorch_tanh",),
            "attn_logit_softcapping": (None,),
            "use_bidirectional_attention": (False,),
        },
        scalings=("linear",),
        window_period=6,
        norm_offset=1.0,
        ignores_mlp_scales=True,
    ),
    Family(
        "phi3",
        "Phi3",
        (
            *_NORMS,
            *(
                "self_attn.qkv_proj.weight",
                "self_attn.o_proj.weight",
                "mlp.gate_up_proj.weight",
                "mlp.down_proj.weight",
            ),
        ),
        defaults={"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
        scalings=("longrope",),
        ignores_mlp_scales=True,
    ),
    Family(
        "gpt_oss",
        "GptOss",
        (*_ATTENTION, *_ATTENTION_BIASES, "self_attn.sinks", "mlp.router.weight", "mlp.router.bias"),
        defaults={
            **{"num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5},
            **{"rope_theta": 150000.0, "sliding_window": 128, "num_experts_per_tok": 4},
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 32.0,
                "original_max_position_embeddings": 4096,
                "truncate": False,
            },
        },
        fixed={"swiglu_limit": (7.0,), "swiglu_alpha": (1.702,), "tie_word_embeddings": (False,)},
        experts="mlp.experts",
        window_period=2,
        ignores_mlp_scales=True,
    ),
)
FAMILIES = {record.model_type: record for record in _RECORDS}
