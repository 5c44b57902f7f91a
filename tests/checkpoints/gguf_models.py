"""Tiny models of the families that are written to GGUF whole. Each setting and each tensor affects their logits."""

import tiny_models
import torch

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 256}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1 + i / 4 for i in range(12)], "long_factor": [1.0 + i for i in range(12)]}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}
GEMMA = {"query_pre_attn_scalar": 32, "sliding_window": 16, "rope_parameters": GEMMA_ROPE}
VARIANTS = {
    "llama with YaRN": ("llama", {"rope_parameters": YARN}),
    "mistral": ("mistral", {"sliding_window": 1024}),
    "mixtral": ("mixtral", {}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True, "moe_intermediate_size": 64}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6}),
    "gemma3 with another period": (
        "gemma3_text",
        GEMMA | {"layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 3.0},
    ),
    "phi3": ("phi3", {}),
    "phi3 with LongRoPE": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 1024}),
    "gpt_oss": ("gpt_oss", {"sliding_window": 16, "rope_parameters": YARN}),
}


def save(folder, variant, save_original_format=True, **changes):
    model_type, settings = VARIANTS[variant]
    model = tiny_models.build(model_type, torch.float32, **{"max_position_embeddings": 2048} | settings | changes)
    for name, parameter in model.named_parameters():
        is_gain = "norm" in name and model_type != "gemma3_text"
        parameter.data.normal_(float(is_gain), 0.3 if parameter.ndim == 1 else 0.08)
    model.save_pretrained(folder, save_original_format=save_original_format)
    return folder
