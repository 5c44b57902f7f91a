"""mlx-lm and transformers run the same tiny models, so names, bytes and the config are all put to the test."""

import mlx.core as mx
import numpy as np
import pytest
import tiny_models
import torch
from mlx_lm import utils
from transformers import AutoModelForCausalLM

import narrowfloat as nf
from narrowfloat.architectures.families import FAMILIES
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint
from narrowfloat.checkpoints.dialects.mlx import _older_keys

FAMILIES_IN_MLX = [name for name, family in FAMILIES.items() if "mlx" in family.dialect_names]
MODES = ["mxfp4", "mxfp8", "nvfp4"]
CASES = [*(("llama", mode) for mode in MODES), *((each, "mxfp4") for each in FAMILIES_IN_MLX if each != "llama")]
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
ROPES = {"llama": {"rope_type": "default", "rope_theta": 100.0}, "deepseek_v2": YARN | {"rope_theta": 1e4}}


def original(tmp_path, architecture):
    changes = {"rope_parameters": ROPES[architecture]} if architecture in ROPES else {}
    tiny_models.save(tmp_path / "original", architecture, torch.float32, initializer_range=0.1, **changes)
    return tmp_path / "original"


def their_checkpoint(tmp_path, architecture, mode, choose=None, **options):
    """What `mlx_lm.convert` does, but for the tokenizer. Routers are left alone, or it would make them affine."""
    folder = original(tmp_path, architecture)
    model, config = utils.load_model(folder, model_config=_older_keys(utils.load_config(folder)))
    choose = choose or (lambda path, _: not path.endswith(".gate"))
    model, config = utils.quantize_model(model, config, None, None, mode, quant_predicate=choose, **options)
    utils.save_model(tmp_path / "mlx", model)
    utils.save_config(config, tmp_path / "mlx/config.json")
    return tmp_path / "mlx"


def assert_same_logits(folder, tmp_path):
    """mlx-lm's of `folder`, and transformers' of our expansion of it."""
    convert_checkpoint(folder, "float32", tmp_path / "plain")
    expected = tiny_models.run(tiny_models.load(AutoModelForCausalLM, tmp_path / "plain")).numpy()
    model = utils.load_model(folder)[0]
    found = np.array(model(mx.arange(3, 11)[None]).astype(mx.float32))
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(("architecture", "mode"), CASES)
def test_transformers_runs_what_they_quantize(tmp_path, architecture, mode):
    folder = their_checkpoint(tmp_path, architecture, mode, lambda path, _: not path.endswith((".gate", "_tokens")))
    assert_same_logits(folder, tmp_path)


@pytest.mark.parametrize(("architecture", "mode"), [*CASES, ("gpt_oss", "mxfp4"), ("mixtral", "nvfp4")])
def test_they_run_what_we_quantize(tmp_path, architecture, mode):
    quantize_checkpoint(
        original(tmp_path, architecture), mode, tmp_path / "ours", dialect="mlx", max_shard_bytes=50_000
    )
    assert_same_logits(tmp_path / "ours", tmp_path)


def test_they_run_experts_that_were_stacked_in_the_source(tmp_path):
    config = {**tiny_models.LLAMA, "num_local_experts": 4, "num_experts_per_tok": 2, "initializer_range": 0.1}
    tiny_models.save(tmp_path / "original", "granitemoe", torch.float32, **config)
    quantize_checkpoint(tmp_path / "original", "mxfp4", tmp_path / "ours", dialect="mlx")
    assert "model.layers.0.block_sparse_moe.switch_mlp.up_proj.scales" in nf.load(tmp_path / "ours", dialect="plain")
    assert_same_logits(tmp_path / "ours", tmp_path)


def test_mixed_modes_and_an_embedding_both_ways(tmp_path):
    overrides = {"down_proj": {"group_size": 32, "bits": 8, "mode": "mxfp8"}, "o_proj": False}
    overrides["embed_tokens"] = {"group_size": 16, "bits": 4, "mode": "nvfp4"}
    theirs = their_checkpoint(tmp_path, "llama", "mxfp4", lambda path, _: overrides.get(path.split(".")[-1], True))
    checkpoint, model = nf.load(theirs), utils.load_model(theirs)[0]
    quantized = {name: module for name, module in model.named_modules() if "scales" in module}
    assert {module.mode for module in quantized.values()} == set(MODES)
    for name, module in quantized.items():
        expected = mx.dequantize(module.weight, module.scales, mode=module.mode, dtype=mx.float32)
        np.testing.assert_array_equal(nf.dequantize(checkpoint[f"{name}.weight"], "float32"), expected)

    convert_checkpoint(theirs, "narrowfloat", tmp_path / "between")
    convert_checkpoint(tmp_path / "between", "mlx", tmp_path / "back")
    tokens = mx.arange(3, 11)[None]
    assert mx.array_equal(utils.load_model(tmp_path / "back")[0](tokens), model(tokens))


def test_global_scales_both_ways(tmp_path):
    """MLX multiplies with them only on a GPU, but it decodes them anywhere."""
    theirs = their_checkpoint(tmp_path, "qwen3_moe", "nvfp4", global_scale=True)
    convert_checkpoint(theirs, "narrowfloat", tmp_path / "between")
    convert_checkpoint(tmp_path / "between", "mlx", tmp_path / "back")
    stack, back = (utils.load_model(each)[0].layers[1].mlp.switch_mlp.up_proj for each in (theirs, tmp_path / "back"))
    assert all(mx.array_equal(stack[part], back[part]) for part in ("weight", "scales", "global_scale"))
    for index, amax in enumerate(stack.global_scale):
        expected = mx.dequantize(
            stack.weight[index], stack.scales[index], mode="nvfp4", global_scale=amax, dtype=mx.float32
        )
        found = nf.load(theirs)[f"model.layers.1.mlp.experts.{index}.up_proj.weight"]
        np.testing.assert_allclose(nf.dequantize(found, "float32"), expected, rtol=2**-21)


@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_moe"])
def test_8_bit_affine_modules_beside_fp4_experts(tmp_path, architecture):
    folder = original(tmp_path, architecture)
    if architecture == "gpt_oss":  # mlx-lm takes it only from the published dialect
        quantize_checkpoint(folder, "mxfp4", folder := tmp_path / "published", dialect="gpt-oss")
    model, config = utils.load_model(folder, model_config=_older_keys(utils.load_config(folder)))
    affine = {"group_size": 64, "bits": 8, "mode": "affine"}
    model, config = utils.quantize_model(
        model, config, None, None, "mxfp4", quant_predicate=lambda path, _: "switch_mlp" in path or affine
    )
    utils.save_model(tmp_path / "mlx", model)
    utils.save_config(config, tmp_path / "mlx/config.json")
    assert nf.load(tmp_path / "mlx").entries["lm_head.weight"].parts[-1] == "lm_head.biases"
    assert_same_logits(tmp_path / "mlx", tmp_path)


def test_their_default_mode_is_refused(tmp_path):
    with pytest.raises(nf.CheckpointError, match="affine"):
        nf.load(their_checkpoint(tmp_path, "llama", "affine"))
