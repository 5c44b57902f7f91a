"""The record of each family that we know. A family that only uses the usual names needs no more than its name here."""

from dataclasses import replace
from functools import partial

from narrowfloat.architectures.architecture import Architecture
from narrowfloat.architectures.original_names import FLUX
from narrowfloat.architectures.roles import Role

_decoder = partial(Architecture, is_decoder=True)
_SAME_IN_MLX: dict[str, dict[str, str]] = {"mlx": {}}
_mlx_decoder = partial(_decoder, dialect_names=_SAME_IN_MLX)

_RECORDS = (
    # Dense decoders
    _mlx_decoder("llama", gguf_architecture="llama", llama_like_classes="Llama"),
    _mlx_decoder("mistral", gguf_architecture="llama", llama_like_classes="Mistral"),
    _mlx_decoder("qwen2", gguf_architecture="qwen2", llama_like_classes="Qwen2"),
    _mlx_decoder("qwen3", gguf_architecture="qwen3", llama_like_classes="Qwen3"),
    _mlx_decoder("phi3", gguf_architecture="phi3"),
    _decoder("gemma3_text", gguf_architecture="gemma3"),
    *map(_mlx_decoder, ("cohere", "gemma", "gemma2", "granite")),
    *map(_decoder, ("bloom", "falcon", "glm4", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gptj")),
    *map(_decoder, ("olmo2", "opt", "phi", "smollm3", "stablelm", "starcoder2")),
    # Mixtures of experts
    *map(_mlx_decoder, ("deepseek_v2", "olmoe")),
    _mlx_decoder("qwen2_moe", llama_like_classes="Qwen2Moe"),
    _mlx_decoder("qwen3_moe", gguf_architecture="qwen3moe", llama_like_classes="Qwen3Moe"),
    _decoder("deepseek_v3"),
    _decoder(
        "mixtral",
        gguf_architecture="llama",
        llama_like_classes="Mixtral",
        dialect_names={
            "mlx": {},
            "quark": {".block_sparse_moe.": ".mlp.", ".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."},
        },
    ),
    _decoder("gpt_oss", gguf_architecture="gpt-oss", has_transposed_experts=True),
    Architecture("llama4", is_described=False, has_transposed_experts=True),
    Architecture("llama4_text", is_described=False, has_transposed_experts=True),
    # Encoders and encoder-decoders
    *map(Architecture, ("bert", "distilbert", "modernbert", "roberta", "xlm-roberta", "bart", "t5", "whisper")),
    # Vision and vision-language models
    *map(Architecture, ("clip", "vit", "gemma3", "llava", "mistral3", "qwen2_vl", "qwen2_5_vl")),
)
FAMILIES = {str(record.model_type): record for record in _RECORDS}

DIFFUSION = Architecture(None, is_diffusion=True, fused=(("add_q_proj", "add_k_proj", "add_v_proj"),))
"""The record of any diffusers model. It has no `model_type`, because no server of language models loads it."""
DIFFUSION_FAMILIES = {
    FLUX: replace(DIFFUSION, fused_across={"proj_mlp": "attn.to_q"}),
    "Krea2Transformer2DModel": replace(DIFFUSION, roles={"ff.gate": Role.LINEAR}),
}
