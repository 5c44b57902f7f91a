"""The weights from whose stored shapes ComfyUI works out a model's type and sizes.

It looks before it decodes anything, so it sees NVFP4's widths halved, and padded rows and columns as real ones. The
names follow its `comfy/model_detection.py`, for all the families there.
"""

import re

_WIDTHS = (
    # Inputs and embedders
    *("img_in", "txt_in", "txt_in.input_embedder", "vector_in.in_layer", "latent_in", "cond_in", "input_proj", "first"),
    *("x_embedder", "x_embedder.proj", "x_embedder.proj.1", "y_embedder.mlp.0", "context_embedder", "cap_embedder.1"),
    *("extra_embedder.0", "cond_seq_linear", "patch_embed.proj", "patch_embed.text_proj", "ofs_embedding_linear_1"),
    *("visual_embeddings.in_layer", "txtfusion.projector", "dec_net.input_embedder.embedder.0", "cam_dec.fc_t"),
    *("label_emb.0.0", "class_embedding.linear_1", "add_embedding.linear_1"),
    *("to_global_embed.0", "to_cond_embed.0", "transformer.project_in"),
    # One layer of a first block
    *("transformer_blocks.0.attn2.to_k", "blocks.0.norm1.linear", "down_blocks.1.0.channelwise.0"),
    *("transformer.layers.0.self_attn.to_qkv", "transformer.layers.0.to_local_embed.0"),
)
_HEIGHTS = (
    *("final_layer.linear", "head.head", "proj_out", "clip_txt_mapper", "to_timestep_embed.0", "vision_in.proj.0"),
    *("dec_net.cond_embed", "cam_enc.pose_branch.fc2", "blocks.0.ffn.0", "blocks.0.attn.wq", "blocks.0.attn.wk"),
    *("blocks.block0.blocks.0.block.attn.to_q.0", "visual_transformer_blocks.0.feed_forward.in_layer"),
    *(
        f"{stack}.layers.0.{name}"
        for stack in ("decoder", "lyric_encoder")
        for name in ("mlp.gate_proj", "self_attn.q_proj")
    ),
)
_WIDTH, _HEIGHT = (re.compile(rf"(^|\.)({'|'.join(map(re.escape, each))})$") for each in (_WIDTHS, _HEIGHTS))


def is_misread(module: str, shape: tuple[int, ...], stored: tuple[int, ...]) -> bool:
    """Whether ComfyUI would get a size of the model wrong if this weight were stored in another shape."""
    return bool((stored != shape and _WIDTH.search(module)) or (stored[0] != shape[0] and _HEIGHT.search(module)))
