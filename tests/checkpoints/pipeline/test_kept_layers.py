"""What `quantize` keeps by default, and what it does when that is most of the model."""

import numpy as np
import pytest
import tiny_models
from safetensors.numpy import save_file

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint

HYBRID = {**tiny_models.MOE, "layer_types": ["linear_attention", "full_attention"], "num_experts": 2}
DELTA = {**HYBRID, "linear_key_head_dim": 32, "linear_value_head_dim": 32, "shared_expert_intermediate_size": 128}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
KIMI = {**HYBRID, **tiny_models.DEEPSEEK, "q_lora_rank": None, "linear_num_heads": 4, "linear_head_dim": 32}
SPARSE = {**tiny_models.DEEPSEEK, "index_n_heads": 2, "index_head_dim": 64, "first_k_dense_replace": 2}


def write(folder, shapes):
    generator = np.random.default_rng(0)
    tensors = {name: generator.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "source.safetensors")
    return folder / "source.safetensors"


def quantized(report):
    return {each.name.removesuffix(".weight") for each in report.tensors if each.quantized}


@pytest.mark.parametrize(
    ("family", "config", "kept", "packed"),
    [
        ("mamba", {**tiny_models.TEXT, "time_step_rank": 32}, ["dt_proj", "x_proj"], ["in_proj"]),
        ("qwen3_next", DELTA, ["in_proj_ba", "shared_expert_gate"], ["in_proj_qkvz", "shared_expert.gate_proj"]),
        ("qwen3_5_moe_text", DELTA, ["in_proj_a", "in_proj_b"], ["in_proj_qkv", "in_proj_z"]),
        ("kimi_linear", KIMI, [".b_proj", "f_a_proj", "f_b_proj", "g_b_proj", "0.self_attn.q_proj"], ["kv_b_proj"]),
        ("glm_moe_dsa", SPARSE, ["indexer.wq_b", "indexer.wk", "weights_proj"], ["q_b_proj", "mlp.gate_proj"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_sensitive_layers_are_kept_alike_on_disk_and_in_memory(tmp_path, family, config, kept, packed):
    model = tiny_models.save(tmp_path / "source", family, **config)
    present = [name for name, _ in model.named_modules()]
    assert all(any(name.endswith(ending) for name in present) for ending in kept)
    loaded = nft.from_pretrained(tmp_path / "source", scheme="fp8_row")
    for found in (
        quantized(quantize_checkpoint(tmp_path / "source", "fp8_row", tmp_path / "out", dialect="narrowfloat")),
        [name for name, module in loaded.named_modules() if isinstance(module, nft.Linear)],
        nft.quantize_model(model, "fp8_row").quantized,
    ):
        assert {ending for ending in kept + packed if any(name.endswith(ending) for name in found)} == set(packed)


def test_including_a_sensitive_layer_includes_those_that_servers_fuse_with_it(tmp_path):
    shapes = {f"layers.0.attn.{name}.weight": (32, 64) for name in ("in_proj_a", "in_proj_b", "dt_proj", "out_proj")}
    report = quantize_checkpoint(write(tmp_path, shapes), "mxfp4", tmp_path / "out", include=["in_proj_a"])
    assert {name.rpartition(".")[2] for name in quantized(report)} == {"in_proj_a", "in_proj_b", "out_proj"}


def test_only_narrow_gates_are_kept_and_never_an_mlp_s(tmp_path):
    heights = {"a.attn.g_proj": 4, "a.attn.gate_proj": 4, "b.attn.g_proj": 128, "a.mlp.gate_proj": 4}
    source = write(tmp_path, {f"{name}.weight": (rows, 128) for name, rows in heights.items()})
    assert quantized(quantize_checkpoint(source, "mxfp4", tmp_path / "out")) == {"b.attn.g_proj", "a.mlp.gate_proj"}


def test_sensitive_layers_of_families_that_only_vllm_runs_are_kept(tmp_path):
    kept = ["layers.0.mlp_res_proj", "layers.0.attn.wk_index", "layers.0.attn.sparse_indexer_w", "layers.1.eh_proj"]
    others = {"layers.0.query_features_proj", "mtp.layers.0.mlp.fc"}
    source = write(tmp_path, {f"{name}.weight": (64, 64) for name in (*kept, "mtp.fc", *others)})
    assert quantized(quantize_checkpoint(source, "mxfp4", tmp_path / "out")) == others


def test_a_model_that_is_mostly_unknown_tensors_is_refused_until_they_are_excluded(tmp_path):
    source = write(tmp_path, {"layers.0.attn.o_proj.weight": (64, 64), "layers.0.moe.bank": (8, 64, 64)})
    with pytest.raises(nf.CheckpointError, match=r"89% of the weights would stay.*exclude=\['moe.bank'\]"):
        quantize_checkpoint(source, "mxfp4", tmp_path / "out")
    report = quantize_checkpoint(source, "mxfp4", tmp_path / "out", exclude=["moe.bank"])
    assert "Most of the weights are not quantized: 89% in excluded layers." in report.notes


def test_a_large_embedding_is_only_pointed_out(tmp_path):
    source = write(tmp_path, {"layers.0.attn.o_proj.weight": (64, 64), "embed_tokens.weight": (192, 64)})
    assert any("75% in embeddings" in note for note in quantize_checkpoint(source, "mxfp4", tmp_path / "out").notes)


SIZING = {
    "model.diffusion_model.input_blocks.1.1.transformer_blocks.0.attn2.to_k.weight": (64, 96),
    "model.diffusion_model.label_emb.0.0.weight": (64, 96),
    "img_in.weight": (64, 64),
    "cap_embedder.1.weight": (64, 32),
    "net.x_embedder.proj.1.weight": (64, 72),
    "final_layer.linear.weight": (12, 64),
}
BLOCKS = {"transformer_blocks.1.attn2.to_k.weight": (64, 96), "blocks.0.ffn.0.weight": (256, 64)}


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp8", "fp8_tensor"])
def test_comfyui_finds_the_true_shapes_where_it_looks(tmp_path, scheme):
    report = quantize_checkpoint(write(tmp_path, SIZING | BLOCKS), scheme, tmp_path / "out", dialect="comfyui")
    stored = nf.load(tmp_path / "out", dialect="plain").entries
    assert {name: stored[name].shape for name in SIZING} == SIZING
    assert quantized(report) >= {name.removesuffix(".weight") for name in BLOCKS}


def test_converting_for_comfyui_does_not_halve_them_either(tmp_path):
    quantize_checkpoint(write(tmp_path, SIZING | BLOCKS), "nvfp4", tmp_path / "ours", dialect="narrowfloat")
    with pytest.raises(nf.CheckpointError, match="requantize"):
        convert_checkpoint(tmp_path / "ours", "comfyui", tmp_path / "out")
    convert_checkpoint(tmp_path / "ours", "comfyui", tmp_path / "out", requantize=True)
    stored = nf.load(tmp_path / "out", dialect="plain").entries
    assert {name: stored[name].shape for name in SIZING} == SIZING
