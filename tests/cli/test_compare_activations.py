"""`compare --text` on checkpoints with static input scales, against compressed-tensors' own rounding."""

import json

import pytest
import tiny_models
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from decoding_support import TEXT, directly, ids, make_tokenizer
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint
from narrowfloat.cli import app
from narrowfloat.torch.integrations.transformers.input_rounding import round_inputs

STATIC = {"NVFP4": ("nvfp4", "input_global_scale"), "FP8": ("fp8_tensor", "input_scale")}


def write_static(folder, model_type, preset):
    """Writes plain, static and expanded. Each layer has its own input scale, and some of them clip."""
    scheme, suffix = STATIC[preset]
    tiny_models.save(folder / "plain", model_type, torch.float32, initializer_range=0.1)
    make_tokenizer().save_pretrained(folder / "plain")
    quantize_checkpoint(
        folder / "plain",
        scheme,
        folder / "static",
        loaders="transformers" if model_type == "llama" or preset == "FP8" else "vllm",
    )
    convert_checkpoint(folder / "static", "float32", folder / "expanded")
    tensors = load_file(folder / "static/model.safetensors")
    modules = [name.removesuffix(".weight_scale") for name in sorted(tensors) if name.endswith(".weight_scale")]
    for index, module in enumerate(modules):
        limit = 1.03 + 0.37 * (index % 7)
        tensors[f"{module}.{suffix}"] = torch.tensor([448 * 6 / limit if preset == "NVFP4" else limit / 448])
    save_file(tensors, folder / "static/model.safetensors", {"format": "pt"})
    config = json.loads((folder / "static/config.json").read_text())
    config["quantization_config"].pop("dequantize", None)  # with it, transformers leaves the activations alone
    for group in config["quantization_config"]["config_groups"].values():
        group["input_activations"] = preset_name_to_scheme(preset, []).input_activations.model_dump(mode="json")
    (folder / "static/config.json").write_text(json.dumps(config))
    (folder / "text").write_text(TEXT[:100])
    return {module: tensors[f"{module}.{suffix}"] for module in modules}


@pytest.mark.parametrize("preset", STATIC)
def test_compare_rounds_activations_as_stock_transformers_does(tmp_path, preset):
    scales = write_static(tmp_path, "llama", preset)
    plain, expanded = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("plain", "expanded"))
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "static")
    stock.hf_quantizer.compressor.decompress_model(stock)
    torch.nn.Module.float(stock)
    for name in scales:  # compressed-tensors rounds FP4 weights to bfloat16, which would flip some activations' codes
        stock.get_submodule(name).weight.data = expanded.get_submodule(name).weight.data
    windows = [[1, *ids(part)] for part in (TEXT[:63], TEXT[63:100])]
    expected = directly(plain, stock, windows)
    assert expected["kl"] > 1.5 * directly(plain, expanded, windows)["kl"]

    arguments = ["compare", *(str(tmp_path / each) for each in ("plain", "static")), "--text", str(tmp_path / "text")]
    found = json.loads(CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False).stdout)["text"]
    assert (found.pop("quantized_inputs"), found.pop("notes")) == ({"a": 0, "b": len(scales)}, [])
    assert found["kl"] == pytest.approx(expected["kl"], rel=1e-2)
    assert found["perplexity_b"] == pytest.approx(expected["perplexity_b"], rel=1e-2)
    output = " ".join(CliRunner().invoke(app, arguments).stdout.split())
    assert f"B ran with quantized activations in {len(scales)} layers" in output
    assert f"(standard error {found['kl_standard_error']:.2g})" in output


@pytest.mark.parametrize("preset", STATIC)
@torch.no_grad()
def test_each_packed_expert_rounds_with_its_own_scales(tmp_path, preset):
    scales = write_static(tmp_path, "qwen3_moe", preset)
    model, weights = nft.from_pretrained(tmp_path / "static"), load_file(tmp_path / "expanded/model.safetensors")
    applied, skipped = round_inputs(model, nf.load(tmp_path / "static"))
    assert (len(applied), skipped) == (len(scales), ())

    def project(x, expert, projection):
        name, layer = f"model.layers.0.mlp.experts.{expert}.{projection}", torch.nn.Module()
        layer.quantization_status = None
        setattr(layer, STATIC[preset][1], scales[name])
        rounded = forward_quantize(layer, x[None], "input", preset_name_to_scheme(preset, []).input_activations)[0]
        return rounded @ weights[f"{name}.weight"].T

    x, routes = torch.randn(6, model.config.hidden_size), torch.tensor([3, 0, 1, 3, 0, 3])  # expert 2 gets no token
    expected = torch.empty_like(x)
    for expert in routes.unique().tolist():
        gate, up = (project(x[routes == expert], expert, each) for each in ("gate_proj", "up_proj"))
        expected[routes == expert] = project(torch.nn.functional.silu(gate) * up, expert, "down_proj")
    found = model.model.layers[0].mlp.experts(x, routes[:, None], torch.ones(6, 1))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
