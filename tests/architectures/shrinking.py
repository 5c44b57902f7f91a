"""Builds a tiny random model of any causal language model in transformers, by shrinking its default config."""

import copy

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL_MODELS

MAX_PARAMETERS = 45e6
_NAMES_BY_SIZE = {
    1: "n_group topk_group first_k_dense_replace num_dense_layers depth encoder_layers bos_token_id mamba_n_groups "
    "n_groups indexer_kv_heads",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers num_experts_per_tok moe_k "
    "moe_topk moe_top_k num_experts_per_token top_k_experts zero_expert_num linear_num_key_heads eos_token_id "
    "indexer_n_heads index_n_heads num_blocks",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads kv_n_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads "
    "linear_num_heads swa_num_attention_heads swa_num_key_value_heads",
    8: "mamba_n_heads mamba_num_heads mamba_chunk_size chunk_size mamba_d_state ssm_state_size",
    16: "rotary_dim",
    32: "head_dim d_kv global_head_dim swa_head_dim mamba_d_head mamba_head_dim linear_key_head_dim "
    "linear_value_head_dim linear_head_dim hc_lowrank",
    64: "max_position_embeddings",
    128: "hidden_size intermediate_size d_model n_embd d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim q_lora_rank "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank embed_dim dim "
    "out_hidden_size projection_dim hidden_dim ffn_hidden_size expert_ffn_hidden_size intermediate_size_mlp mlp_dim "
    "word_embed_proj_dim embedding_size dense_intermediate_size d_inner emb_dim o_lora_rank ple_embed_dim dim_ff "
    "moe_shared_expert_intermediate_size indexer_head_dim output_channels ext_pw_out_channel nemo_conv_channels "
    "depthwise_separable_out_channel",
    200: "ngram_vocab_size_base",
    256: "vocab_size vocab_size_per_layer_input mamba_d_ssm",
    0: "pad_token_id num_kv_shared_layers",
}
SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_QWEN4_EXP = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 32}
_QWEN4_EXP |= {"indexer_compress_ratio": 4, "ple_layer_ids": [1], "ple_embed_dim": 128, "heads_per_ngram": 2}
_QWEN4_EXP |= {
    "eos_token_id": 2,
    "split_ngram_parts": 4,
    "hc_lowrank": 128,
    "layer_types": ["linear_attention", "full_attention"],
}

# Settings for the families whose defaults are incomplete, or whose sizes depend on each other in another way.
SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8}, "max_seq_len": 64},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "got_ocr2": {"vision_config": {"image_size": 64}},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local", "lsh"]},
    "bailing_hybrid": {"n_group": 1, "topk_group": 1, "num_experts": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    **{name: {"unpadded_vocab_size": 256} for name in ("inkling2_text", "inkling2_loop_text")},
    "zaya": {"num_experts_per_tok": 1},
    "kolibri1_1": {"index_num_heads": 1},
    "qwen4_exp": {"text_config": _QWEN4_EXP},
    "qwen4_exp_text": _QWEN4_EXP,
    "xmod": {"default_language": "en_XX"},
    **{name: {"head_dim": 32} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "nemotron": {"num_key_value_heads": 4},
}


def _shrunk(config_class, has_fewer_layers):
    default = config_class()
    settings = default.to_dict()
    sizes = {name: size for name, size in SIZES.items() if type(settings.get(name)) is int}
    if "qk_rope_head_dim" in settings:
        sizes.pop("head_dim", None)
    if not has_fewer_layers:
        sizes = {name: size for name, size in sizes.items() if "layer" not in name}
    elif kinds := list(dict.fromkeys(settings.get("layer_types") or ()))[:2]:  # one layer of each kind
        sizes |= (
            {"layer_types": (2 * kinds)[:2]} if not hasattr(getattr(config_class, "layer_types", 0), "fget") else {}
        )
    for name in config_class.sub_configs:
        if isinstance(part := getattr(default, name, None), transformers.PreTrainedConfig):
            sizes[name] = _shrunk(type(part), has_fewer_layers) | {"model_type": part.model_type}
    return sizes


def _build(model_type, has_fewer_layers):
    config_class, model_class = (
        transformers.CONFIG_MAPPING[model_type],
        getattr(transformers, CAUSAL_MODELS[model_type]),
    )
    settings = _shrunk(config_class, has_fewer_layers)
    for name, value in copy.deepcopy(SETTINGS.get(model_type, {})).items():
        settings[name] = settings.get(name, {}) | value if isinstance(value, dict) else value
    config = config_class(**settings)
    if model_class.config_class is not config_class and model_class.config_class is type(config.get_text_config()):
        config = config.get_text_config()
    with torch.device("meta"):
        if (count := model_class(copy.deepcopy(config)).num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = model_class._from_config(config, dtype=torch.float32).eval()
    for parameter in model.parameters():  # many start as zeros, or too small to matter
        if parameter.ndim > 1 and parameter.is_floating_point():
            parameter.data.normal_(0, 0.08)
    if not logits_of(model).isfinite().all():
        raise ValueError("its logits are not finite")
    return model


def build(model_type):
    """Returns a float32 model that runs. It keeps all its layers if the config does not allow fewer."""
    try:
        return _build(model_type, True)
    except Exception:
        return _build(model_type, False)


@torch.no_grad()
def logits_of(model):
    torch.manual_seed(0)  # Reformer hashes at random
    return model(input_ids=torch.arange(3, 19)[None], use_cache=False).logits.float()
