"""Models whose checkpoints stack their experts, against the transformers model that they were saved from."""

import json

import pytest
import tiny_models
import torch
from safetensors.torch import load_file, save_file
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.architectures.experts import LAYOUTS
from narrowfloat.checkpoints import compare_checkpoints, convert_checkpoint, quantize_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*dequantized")

MOE = {**tiny_models.MOE, "num_hidden_layers": 1, "num_key_value_heads": 4, "moe_intermediate_size": 256}
LOCAL = {**MOE, "num_local_experts": 3}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 2}
FAMILIES = {
    "qwen3_5_moe_text": {**MOE, "num_experts": 3, "layer_types": ["full_attention"]},
    "mixtral": {},
    "gemma4_text": {**MOE, "enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "global_head_dim": 32}
    | {"hidden_size_per_layer_input": 0, "layer_types": ["full_attention"]},
    "llama4_text": {**LOCAL, "intermediate_size_mlp": 128},
    "granitemoe": LOCAL,
    "aria_text": {**MOE, "moe_num_experts": 3},
    "qwen3_vl_moe": {
        "auto_class": "AutoModelForImageTextToText",
        "text_config": {**tiny_models.QWEN_VL, **MOE, "num_experts": 3},
        "vision_config": {
            **VISION,
            "out_hidden_size": 128,
            "deepstack_visual_indexes": [],
            "num_position_embeddings": 4,
        },
    },
    "gpt_oss": {},
    "jetmoe": {**LOCAL, "kv_channels": 32},
    "dbrx": {"d_model": 128, "n_heads": 4, "n_layers": 1, "vocab_size": tiny_models.VOCABULARY}
    | {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}}
    | {"ffn_config": {"ffn_hidden_size": 256, "moe_num_experts": 3, "moe_top_k": 2}},
}
NEVER_SPLIT = ("gpt_oss", "jetmoe", "dbrx")


def save(folder, family):
    model = tiny_models.build(family, **FAMILIES[family])
    model.save_pretrained(folder, save_original_format=family not in ("qwen3_5_moe_text", "mixtral", "qwen3_vl_moe"))
    if family == "qwen3_vl_moe":  # as it is published
        tensors = load_file(folder / "model.safetensors")
        tensors = {
            name: (each.mT if ".experts." in name else each).contiguous().clone() for name, each in tensors.items()
        }
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return model


def stacks_of(model):
    found = dict(model.named_parameters())
    return {name: each for name, each in found.items() if each.ndim == 3 or ".experts.mlp." in name}


def error(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


@pytest.mark.parametrize(
    ("family", "dialect", "scheme"),
    [
        *((family, "narrowfloat", "nvfp4") for family in FAMILIES),
        *((family, "compressed-tensors", "mxfp4") for family in FAMILIES if family not in NEVER_SPLIT),
        *((family, "modelopt", "nvfp4") for family in ("gemma4_text", "qwen3_vl_moe", "llama4_text")),
        ("gemma4_text", "compressed-tensors", "fp8_row"),
        ("gemma4_text", "mlx", "mxfp4"),
        ("granitemoe", "quark", "fp8_tensor"),
        ("qwen3_5_moe_text", "fp8", "fp8_block"),
    ],
)
@torch.no_grad()
def test_stacks_are_quantized_and_come_back(tmp_path, family, dialect, scheme):
    model = save(tmp_path / "source", family)
    report = quantize_checkpoint(tmp_path / "source", scheme, tmp_path / "out", dialect=dialect)
    assert report.output_bytes < (0.45 if "fp4" in scheme else 0.6) * report.source_bytes
    assert not compare_checkpoints(tmp_path / "source", tmp_path / "out").below(15)

    convert_checkpoint(tmp_path / "out", "float32", tmp_path / "floats")
    expanded = tiny_models.load(type(model), tmp_path / "floats")
    errors = [error(expanded.get_parameter(name), each) for name, each in stacks_of(model).items()]
    assert 0.01 < min(errors) <= max(errors) < (0.15 if "fp4" in scheme else 0.04)
    expected = tiny_models.run(expanded)
    assert error(tiny_models.run(nft.from_pretrained(tmp_path / "out", dtype=torch.float32)), expected) < 1e-5
    if "transformers" in report.loaders:
        assert error(tiny_models.run(tiny_models.load(type(model), tmp_path / "out")), expected) < 0.02
    elif dialect != "quark":  # which transformers opens only with Quark installed
        with pytest.raises((ValueError, RuntimeError)):
            type(model).from_pretrained(tmp_path / "out")


@pytest.mark.parametrize("family", ["gemma4_text", "aria_text"])
def test_converting_splits_stacks_without_loss(tmp_path, family):
    save(tmp_path / "source", family)
    quantize_checkpoint(tmp_path / "source", "nvfp4", tmp_path / "stacked", dialect="narrowfloat")
    convert_checkpoint(tmp_path / "stacked", "modelopt", tmp_path / "split")
    assert any(name.endswith("experts.2.up_proj.weight") for name in nf.load(tmp_path / "split"))
    assert not compare_checkpoints(tmp_path / "stacked", tmp_path / "split").below(float("inf"))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5_moe_text", {"activations": "nvfp4", "dialect": "modelopt"}),
        ("qwen3_vl_moe", {"bits": 6.0, "dialect": "narrowfloat"}),
        ("dbrx", {"dialect": "narrowfloat"}),
        ("jetmoe", {"dialect": "narrowfloat"}),
    ],
)
def test_calibration(tmp_path, family, options):
    model = save(tmp_path / "source", family)
    report = quantize_checkpoint(
        tmp_path / "source", "nvfp4", tmp_path / "out", calibrate=True, calibration_tokens=256, **options
    )
    assert report.bits <= options.get("bits", 4.6)
    assert any("rounded to nearest" in note and "mlp" in note and "visual" not in note for note in report.notes) == (
        family in NEVER_SPLIT
    )
    convert_checkpoint(tmp_path / "out", "float32", tmp_path / "floats")
    expanded = tiny_models.load(type(model), tmp_path / "floats")
    assert max(error(expanded.get_parameter(name), each) for name, each in stacks_of(model).items()) < 0.3
    if "activations" in options:
        assert "model.layers.0.mlp.experts.2.up_proj.input_scale" in load_file(tmp_path / "out/model.safetensors")


@pytest.mark.parametrize("family", ["gemma4_text", *NEVER_SPLIT])
def test_transformers_gets_stacks_that_it_cannot_decode_only_unquantized(tmp_path, family):
    model = save(tmp_path / "source", family)
    with pytest.raises(nf.CheckpointError, match=r"exclude=\[") as refusal:
        quantize_checkpoint(tmp_path / "source", "mxfp4", tmp_path / "out", loaders="transformers")
    patterns = json.loads("[" + str(refusal.value).split("exclude=[")[1].split("]")[0].replace("'", '"') + "]")
    report = quantize_checkpoint(tmp_path / "source", "mxfp4", tmp_path / "out", exclude=patterns)
    assert any("Most of the weights are not quantized" in note for note in report.notes)
    loaded = tiny_models.load(type(model), tmp_path / "out")
    assert all(torch.equal(loaded.get_parameter(name), each) for name, each in stacks_of(model).items())


@pytest.mark.parametrize("is_transposed", [False, True])
def test_an_unknown_family_keeps_its_orientation_and_is_blocked_along_its_inputs(tmp_path, is_transposed):
    stacks = {"0.experts.gate_up_proj": torch.randn(2, 128, 96), "0.experts.down_proj": torch.randn(2, 96, 64)}
    stored = {name: each.mT.contiguous() if is_transposed else each for name, each in stacks.items()}
    save_file(stored, tmp_path / "source.safetensors")
    quantize_checkpoint(tmp_path / "source.safetensors", "mxfp4", tmp_path / "out", dialect="narrowfloat")
    convert_checkpoint(tmp_path / "out", "float32", tmp_path / "floats")
    for name, found in load_file(tmp_path / "floats/model.safetensors").items():
        assert torch.equal(found.mT if is_transposed else found, nf.dequantize(nf.quantize(stacks[name], "mxfp4")))


def test_the_names_of_single_experts_are_those_that_transformers_stacks():
    for family, layout in LAYOUTS.items():
        sources = [each for rule in get_checkpoint_conversion_mapping(family) or () for each in rule.source_patterns]
        merged = {each.split(".")[-2] for each in sources if "experts.*" in each}
        assert merged <= set(() if layout.stacks else layout.projections), family
