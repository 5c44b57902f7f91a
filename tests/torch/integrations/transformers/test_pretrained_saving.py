"""`save_pretrained`. That each dialect comes back byte for byte is tested with loading."""

import json
import shutil
from pathlib import Path

import pytest
import tiny_models
import torch
from pretrained_support import assert_matches_stock, edit, packed_names, quantized
from small_checkpoints import stored

import narrowfloat as nf
import narrowfloat.torch as nft

pytestmark = pytest.mark.filterwarnings("error:(from|save)_pretrained")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("kind", "scheme", "changes", "name"),
    [
        ("gpt2", "fp8_row", {}, "transformer.h.0.attn.c_attn"),
        ("mixtral", "nvfp4", {}, "model.layers.0.block_sparse_moe.experts.3.w3"),
        ("qwen3_moe", "fp8_tensor", {}, "model.layers.0.mlp.experts.3.up_proj"),
        ("qwen3_moe", "fp8_block", {"moe_intermediate_size": 96}, "model.layers.0.mlp.experts.gate_up_proj"),
        ("granitemoe", "mxfp4", tiny_models.MOE, "model.layers.0.block_sparse_moe.experts.3.up_proj"),
        ("gpt_oss", "nvfp4", {}, "model.layers.0.mlp.experts.gate_up_proj"),
    ],
)
def test_a_model_that_was_quantized_in_memory(tmp_path, kind, scheme, changes, name):
    model = tiny_models.build(kind, torch.float32, **changes)
    nft.quantize_model(model, scheme, include=["lm_head"])
    model.tie_weights()
    model.save_pretrained(saved := tmp_path / "saved")
    assert nf.load(saved).entries[f"{name}.weight"].scheme == nf.scheme(scheme)
    assert_matches_stock(model, saved)
    assert_matches_stock(nft.from_pretrained(saved), saved)


def test_scales_of_activations_and_caches_are_not_applied_and_survive(tmp_path):
    def calibrate(tensors):
        for index, name in enumerate([name for name in tensors if name.endswith("weight_global_scale")]):
            tensors[name.replace("weight_", "input_")] = torch.tensor([41.0 + index])
            tensors[name] = torch.tensor([31000.0 + 7 * index])  # some are not the reciprocal of their reciprocal
        for name in [f"model.layers.{layer}.self_attn.{part}_scale" for layer in (0, 1) for part in "kv"]:
            tensors[name] = torch.tensor([0.3])

    source = quantized(tmp_path, dialect="compressed-tensors")
    config = json.loads((source / "config.json").read_text())["quantization_config"]
    for group in config["config_groups"].values():
        group["input_activations"] = group["weights"] | {"dynamic": "local"}
    config["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}
    edit(source, calibrate, quantization_config=config)
    model = nft.from_pretrained(source)
    assert_matches_stock(model, source)
    model.save_pretrained(tmp_path / "saved", loaders="transformers")
    assert stored(tmp_path / "saved") == stored(source)
    saved = nf.load(tmp_path / "saved")
    assert saved.kv_cache == nf.fp8_tensor
    assert saved.entries["model.layers.0.mlp.up_proj.weight"].activations == nf.nvfp4


def test_the_dialect_is_chosen_or_falls_back(tmp_path):
    model = nft.from_pretrained(source := quantized(tmp_path, "gpt_oss", "mxfp4", "gpt-oss"))
    assert nft.save_pretrained(model, tmp_path / "ours", dialect="narrowfloat").target == "narrowfloat"
    assert_matches_stock(nft.from_pretrained(tmp_path / "ours"), source)
    nft.quantize_model(model, "fp8_row")
    with pytest.raises(nf.Error, match=r"gpt-oss cannot hold .*; pass dialect='narrowfloat'"):
        model.save_pretrained(tmp_path / "saved", dialect="gpt-oss")
    assert not (tmp_path / "saved").exists()
    with pytest.warns(UserWarning, match="writing the dialect 'narrowfloat'"):
        model.save_pretrained(tmp_path / "saved")
    assert_matches_stock(model, tmp_path / "saved")


def test_a_merged_adapter_replaces_the_model_that_it_was_trained_on(tmp_path):
    source = quantized(tmp_path, dialect="compressed-tensors", max_shard_bytes=100_000)
    (source / "notes.txt").write_text("mine")
    untouched = nft.from_pretrained(source)
    before = tiny_models.run(untouched)
    adapted = nft.add_lora(nft.from_pretrained(source), r=4, init_lora_weights=False)
    with pytest.raises(nf.Error, match=r"call nft\.merge_lora first"):
        adapted.get_base_model().save_pretrained(source)
    model = nft.merge_lora(adapted).eval()
    model.generation_config.max_length = 7
    model.save_pretrained(source)
    assert set(contents(source)) == {"config.json", "generation_config.json", "model.safetensors", "notes.txt"}
    assert nf.load(source).dialect == "compressed-tensors"
    assert_matches_stock(model, source)
    again = nft.from_pretrained(source)
    assert (again.generation_config.max_length, packed_names(again)) == (7, packed_names(untouched))
    assert not torch.allclose(tiny_models.run(again), before, atol=0.01)
    assert torch.equal(tiny_models.run(untouched), before)


def test_a_failure_leaves_the_old_model(tmp_path, monkeypatch):
    model = nft.from_pretrained(source := quantized(tmp_path))
    before, replace = contents(source), Path.replace

    def failing(path, target):
        if path.parent.name == "new" and path.name == "model.safetensors":
            raise KeyboardInterrupt
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises(KeyboardInterrupt):
        model.save_pretrained(source, dialect="modelopt")
    assert contents(source) == before


def test_the_next_save_removes_what_a_killed_one_left(tmp_path, monkeypatch):
    model = nft.from_pretrained(source := quantized(tmp_path))
    killed, replace = tmp_path / "killed", Path.replace

    def copying(path, target):
        if path.parent.name == "new" and path.name == "model.safetensors":
            shutil.copytree(source, killed)
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying)
        model.save_pretrained(source, dialect="modelopt")
    with pytest.raises(nf.CheckpointError, match="between two models"):
        nf.load(killed)
    model.save_pretrained(killed, dialect="modelopt")
    assert not list(killed.glob(".*")) and contents(killed) == contents(source)


def test_the_tokenizer_comes_along_unless_the_folder_has_one(tmp_path):
    source = quantized(tmp_path)
    (source / "tokenizer.json").write_text("old")
    model = nft.from_pretrained(source)
    model.save_pretrained(saved := tmp_path / "saved", max_shard_size="100KB")
    assert (saved / "tokenizer.json").read_text() == "old"
    assert (saved / "model.safetensors.index.json").exists()
    (saved / "tokenizer.json").write_text("new")
    model.save_pretrained(saved)
    assert (saved / "tokenizer.json").read_text() == "new"


def test_what_cannot_be_saved_is_refused(tmp_path):
    model = nft.from_pretrained(source := quantized(tmp_path))
    for call, message in [
        (lambda: model.save_pretrained(source / "config.json"), "is a file"),
        (lambda: model.save_pretrained(tmp_path / "models--a--b/snapshots/0"), "the hub's cache"),
        (lambda: model.save_pretrained(tmp_path / "out", variant="fp16"), "variant is not supported"),
        (lambda: model.save_pretrained(tmp_path / "out", dialect="awq"), "unknown dialect"),
        (lambda: nft.save_pretrained(tiny_models.build("llama"), tmp_path / "out"), "no packed weight"),
        (lambda: nft.save_pretrained(model.lm_head, tmp_path / "out"), "pass a transformers or diffusers model"),
    ]:
        with pytest.raises(nf.Error, match=message):
            call()
    assert not (tmp_path / "out").exists()
