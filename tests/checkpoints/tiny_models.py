"""Tiny random transformers models, and what the stock loader makes of a checkpoint."""

import copy

import torch
import transformers
from transformers import AutoConfig

VOCABULARY = 160
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
LLAMA = {**TEXT, "num_key_value_heads": 2, "head_dim": 32}
MOE = {**LLAMA, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
DEEPSEEK = {
    **{**MOE, "num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1},
    **{"first_k_dense_replace": 1, "q_lora_rank": 128, "kv_lora_rank": 128},
    **{"qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32},
}
SEQ2SEQ = {
    **{"vocab_size": VOCABULARY, "d_model": 128, "encoder_layers": 1, "decoder_layers": 1},
    **{"encoder_attention_heads": 4, "decoder_attention_heads": 4, "encoder_ffn_dim": 256, "decoder_ffn_dim": 256},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1},
}
VISION = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
VISION |= {"image_size": 16, "patch_size": 8}
QWEN_VL = {**LLAMA, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}

LLAMAS = ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi", "phi3", "glm4", "cohere"]
LLAMAS += ["granite", "olmo2", "smollm3", "stablelm", "starcoder2"]

# model_type: (class, config)
MODELS = {
    **dict.fromkeys(LLAMAS, ("AutoModelForCausalLM", LLAMA)),
    **dict.fromkeys(("gpt2", "gpt_bigcode", "gpt_neox", "falcon", "bloom"), ("AutoModelForCausalLM", TEXT)),
    "gptj": ("AutoModelForCausalLM", {**TEXT, "rotary_dim": 16}),
    "gpt_neo": ("AutoModelForCausalLM", {**TEXT, "attention_types": [[["global", "local"], 1]]}),
    "opt": ("AutoModelForCausalLM", {**TEXT, "ffn_dim": 256, "word_embed_proj_dim": 256}),
    "mixtral": ("AutoModelForCausalLM", {**MOE, "num_local_experts": 4}),
    "gpt_oss": ("AutoModelForCausalLM", {**MOE, "num_local_experts": 4}),
    "olmoe": ("AutoModelForCausalLM", {**MOE, "num_experts": 4}),
    "qwen2_moe": ("AutoModelForCausalLM", {**MOE, "num_experts": 4, "shared_expert_intermediate_size": 128}),
    "qwen3_moe": ("AutoModelForCausalLM", {**MOE, "num_experts": 4}),
    "deepseek_v2": ("AutoModelForCausalLM", DEEPSEEK),
    "deepseek_v3": ("AutoModelForCausalLM", DEEPSEEK),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), ("AutoModelForMaskedLM", TEXT)),
    "modernbert": ("AutoModelForMaskedLM", {**TEXT, "cls_token_id": 1, "sep_token_id": 2}),
    "distilbert": ("AutoModelForMaskedLM", {**TEXT, "hidden_dim": 256}),
    "bart": ("AutoModelForSeq2SeqLM", SEQ2SEQ),
    "t5": (
        "AutoModelForSeq2SeqLM",
        {"vocab_size": VOCABULARY, "d_model": 128, "d_kv": 32, "d_ff": 256, "num_layers": 1, "num_heads": 4}
        | {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0},
    ),
    "whisper": ("AutoModelForSpeechSeq2Seq", {**SEQ2SEQ, "num_mel_bins": 8, "max_source_positions": 8}),
    "vit": ("AutoModelForImageClassification", VISION),
    "clip": ("AutoModel", {"text_config": TEXT, "vision_config": VISION, "projection_dim": 128}),
    "llava": (
        "AutoModelForImageTextToText",
        {
            "text_config": {**LLAMA, "model_type": "llama"},
            "vision_config": {**VISION, "model_type": "clip_vision_model"},
        },
    ),
    "gemma3": (
        "AutoModelForImageTextToText",
        {"text_config": LLAMA, "vision_config": VISION, "mm_tokens_per_image": 4},
    ),
    "mistral3": (
        "AutoModelForImageTextToText",
        {"text_config": {**LLAMA, "model_type": "mistral"}, "vision_config": {**VISION, "model_type": "pixtral"}},
    ),
    "qwen2_vl": (
        "AutoModelForImageTextToText",
        {"text_config": QWEN_VL, "vision_config": {"depth": 1, "embed_dim": 128, "hidden_size": 128, "num_heads": 4}},
    ),
    "qwen2_5_vl": (
        "AutoModelForImageTextToText",
        {"text_config": QWEN_VL, "vision_config": {**VISION, "depth": 1, "out_hidden_size": 128, "num_heads": 4}},
    ),
}


def build(model_type, dtype=torch.bfloat16, auto_class=None, **changes):
    default_class, config = MODELS.get(model_type, ("AutoModelForCausalLM", {}))
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **copy.deepcopy({**config, **changes}))
    return getattr(transformers, auto_class or default_class).from_config(config, dtype=dtype).eval()


def save(folder, *arguments, **keywords):
    model = build(*arguments, **keywords)
    model.save_pretrained(folder)
    return model


def load(model_class, folder):
    """The model, having checked that every tensor found its place."""
    model, info = model_class.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


@torch.no_grad()
def run(model):
    """The first output for a fixed input. The loader decompresses the weights during the first call."""
    tokens = torch.arange(3, 11)[None]
    image = torch.linspace(-1, 1, 3 * 16 * 16, dtype=model.dtype).reshape(1, 3, 16, 16)
    inputs = {
        "vit": {"pixel_values": image},
        "clip": {"input_ids": tokens, "pixel_values": image},
        "whisper": {"input_features": image[:, 0, :8]},
    }.get(model.config.model_type, {"input_ids": tokens})
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    return model(**inputs)[0]
