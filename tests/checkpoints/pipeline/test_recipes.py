"""Activations, the KV cache, mixed schemes, budgets and recipe files, checked in stock transformers."""

import json
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tiny_models
import torch
from fake_calibrator import FakeCalibrator, scale_for
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint
from narrowfloat.cli import app

RECIPE = "narrowfloat_recipe.toml"
DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for model_type in ("llama", "qwen3_moe", "llava", "gpt_neox", "opt"):
        tiny_models.save(root / model_type, model_type)
    tiny_models.save(root / "tied", "llama", tie_word_embeddings=True)
    return root


@pytest.fixture(autouse=True)
def fake(monkeypatch):
    return FakeCalibrator(monkeypatch)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def rounded(values, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(values, -largest, largest).astype(dtype).astype(np.float32)


def as_nvfp4(x, scale):
    blocks = x.reshape(-1, 16)
    scales = scale * rounded(np.abs(blocks).max(axis=1, keepdims=True) / 6 / scale, ml_dtypes.float8_e4m3fn)
    return (rounded(blocks / scales, ml_dtypes.float4_e2m1fn) * scales).reshape(x.shape)


def as_fp8(x, scale):
    return rounded(x / scale, ml_dtypes.float8_e4m3fn) * scale


@pytest.mark.parametrize(
    ("scheme", "reference", "largest"), [("nvfp4", as_nvfp4, 6 * 448), ("fp8_tensor", as_fp8, 448)]
)
def test_transformers_applies_static_input_scales_as_multipliers(models, tmp_path, scheme, reference, largest):
    quantize_checkpoint(models / "llama", scheme, tmp_path, activations=scheme)
    tiny_models.run(model := tiny_models.load(AutoModelForCausalLM, tmp_path))
    scale = scale_for(f"{DOWN}.weight")
    # A third of the inputs are beyond the scale's range, so any other scale would give another result.
    x = (torch.randn(8, 256, generator=torch.manual_seed(0)) * scale * largest).bfloat16()
    expected = reference(x.float().numpy(), scale) @ nf.dequantize(nf.load(tmp_path)[f"{DOWN}.weight"]).T
    found = model.get_submodule(DOWN)(x[None])[0].float().detach().numpy()
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize("dialect", ["compressed-tensors", "modelopt", "quark", "narrowfloat"])
def test_scales_and_schemes_are_read_back(models, tmp_path, dialect):
    options = {"activations": "nvfp4", "kv_cache": "fp8", "layers": {"o_proj": "fp8_row"}}
    quantize_checkpoint(models / "llama", "nvfp4", tmp_path, dialect=dialect, **options)
    written = nf.load(tmp_path)
    assert written.kv_cache == nf.fp8_tensor
    assert written["model.layers.1.self_attn.v_scale"].item() == 2**-8
    assert written[f"{DOWN}.input_scale"].item() == pytest.approx(scale_for(f"{DOWN}.weight"), rel=1e-6)
    assert written.entries[f"{DOWN}.weight"].activations == nf.nvfp4
    assert written.entries["model.layers.0.self_attn.o_proj.weight"].activations == nf.fp8_row
    assert "model.layers.0.self_attn.o_proj.input_scale" not in written


def test_dynamic_activations_and_mixes_need_no_torch(models, tmp_path):
    script = (
        "import sys; from narrowfloat.checkpoints import quantize_checkpoint as quantize\n"
        "quantize(sys.argv[1], 'mxfp4', sys.argv[2], activations='mxfp8', layers={'down_proj': 'mxfp6'})\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, models / "llama", tmp_path], check=True)
    assert nf.load(tmp_path).entries[f"{DOWN}.weight"].activations == nf.mxfp8


def test_the_calibrator_is_told_each_layers_activations(models, fake, tmp_path):
    layers = {"down_proj": "fp8_block", "embed_tokens": "fp8_row", "o_proj": "nvfp4"}
    quantize_checkpoint(models / "llama", "mxfp4", tmp_path, activations="mxfp8", layers=layers, calibrate=True)
    found = {each.name.split(".")[-2]: each.activations for each in fake.requests}
    assert [found[name] for name in ("up_proj", *layers)] == [nf.mxfp8, nf.fp8_group, None, None]


def test_layers_that_text_does_not_reach_get_no_static_scale(models, tmp_path):
    report = quantize_checkpoint(models / "llava", "nvfp4", tmp_path / "a", activations="nvfp4")
    weights = {name: entry for name, entry in nf.load(tmp_path / "a").entries.items() if entry.scheme}
    assert {("language" in name, entry.activations) for name, entry in weights.items()} == {
        (True, nf.nvfp4),
        (False, None),
    }
    assert any("cannot observe the inputs" in note for note in report.notes)
    report = quantize_checkpoint(models / "llava", "nvfp4", tmp_path / "b", activations="nvfp4", dialect="quark")
    assert all("language" in name for name in report.schemes)  # vLLM has no weight-only NVFP4 for Quark


def test_the_cache_gets_scales_and_the_weights_stay(models, fake, tmp_path):
    quantize_checkpoint(models / "llama", "nvfp4", tmp_path / "plain")
    report = quantize_checkpoint(models / "llama", "nvfp4", tmp_path / "out", kv_cache="fp8")
    plain, written = (load_file(tmp_path / name / "model.safetensors") for name in ("plain", "out"))
    assert all(torch.equal(written[name].view(torch.uint8), value.view(torch.uint8)) for name, value in plain.items())
    assert report.calibration is None
    model = tiny_models.load(AutoModelForCausalLM, tmp_path / "out")
    assert model.model.layers[1].self_attn.k_scale.item() == 2**-7
    expected = tiny_models.run(tiny_models.load(AutoModelForCausalLM, tmp_path / "plain")).float()
    assert 0 < (tiny_models.run(model) - expected).norm() < 0.06 * expected.norm()


def test_transformers_loads_a_model_whose_cache_it_cannot_quantize(models, tmp_path):
    report = quantize_checkpoint(models / "opt", "mxfp4", tmp_path, kv_cache="fp8")
    assert any("KV cache unquantized" in note for note in report.notes)
    assert tiny_models.run(AutoModelForCausalLM.from_pretrained(tmp_path)).isfinite().all()


@pytest.mark.parametrize(
    ("source", "scheme", "options"),
    [
        ("llama", "nvfp4", {"layers": {"mlp": "fp8_row", "layers.0.self_attn": "mxfp6", "1.mlp.down_proj": None}}),
        ("llama", "mxfp4", {"layers": {"lm_head": "nvfp4", "embed_tokens": "fp8_row"}}),
        ("tied", "nvfp4", {"layers": {"embed_tokens": "nvfp4"}}),
        ("qwen3_moe", "nvfp4", {"layers": {"experts": "mxfp4"}}),
        ("llama", "mxfp4", {"bits": 6}),
    ],
)
def test_transformers_loads_a_mix_with_the_right_values(models, tmp_path, source, scheme, options):
    quantize_checkpoint(models / source, scheme, tmp_path / "out", **options)
    convert_checkpoint(tmp_path / "out", "bfloat16", tmp_path / "floats")
    found, expected = (
        tiny_models.run(tiny_models.load(AutoModelForCausalLM, tmp_path / each)) for each in ("out", "floats")
    )
    assert torch.equal(found, expected)


def test_the_last_pattern_wins_and_a_wide_one_includes_nothing(models, tmp_path):
    layers = {"down_proj": "mxfp6", "layers.0": "mxfp8", "0.self_attn.o_proj": "none", "lm_head": "fp8_row"}
    report = quantize_checkpoint(models / "qwen3_moe", "mxfp4", tmp_path, layers=layers, dialect="narrowfloat")
    found = {name: entry.scheme for name, entry in nf.load(tmp_path).entries.items()}
    assert report.schemes == {name: scheme for name, scheme in found.items() if scheme}
    assert found["lm_head.weight"] == nf.fp8_row
    for block, expected in enumerate([(nf.mxfp8, nf.mxfp8, None, None), (nf.mxfp6, nf.mxfp4, nf.mxfp4, None)]):
        modules = ("mlp.experts.0.down_proj", "mlp.experts.0.up_proj", "self_attn.o_proj", "mlp.gate")
        assert tuple(found[f"model.layers.{block}.{module}.weight"] for module in modules) == expected


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("llama", "--layer q_proj=fp8_row", "vLLM fuses"),
        ("llama", "--layer up_proj=none", "vLLM fuses"),
        ("tied", "--layer embed_tokens=fp8_row", "by one scheme"),
        ("gpt_neox", "--layer embed_out=fp8_row", "by one scheme"),
        ("qwen3_moe", "--layer experts.*.down_proj=mxfp6 --for vllm", "all the experts of a block"),
        ("llama", "--activations nvfp4", "no kernel for mxfp4 weights with nvfp4 activations"),
        ("llama", "--activations mxfp8 --dialect gguf", "cannot record mxfp8 activations"),
    ],
)
def test_a_refused_combination_has_remedies_that_work(models, tmp_path, source, flags, message):
    command = ["quantize", str(models / source), "--scheme", "mxfp4", *flags.split(), "-o"]
    error = CliRunner().invoke(app, [*command, str(tmp_path / "out")]).exception
    assert message in error.problem
    remedies = [each for each in error.remedy.removeprefix("pass ").split(", or ") if not each.endswith("instead")]
    for number, remedy in enumerate(remedies):
        arguments = shlex.split(re.sub(r" \(or .*| after the others", "", remedy))
        assert CliRunner().invoke(app, [*command, str(tmp_path / str(number)), *arguments]).exit_code == 0, remedy


def stored_bits(folder):
    tensors = load_file(folder / "model.safetensors")
    n_values = sum(entry.size for entry in nf.load(folder).entries.values() if entry.scheme)
    return 8 * sum(value.nbytes for name, value in tensors.items() if "_proj." in name) / n_values


@pytest.mark.parametrize("bits", [4.51, 5, 5.5, 7])
def test_a_budget_goes_to_the_sensitive_layers_and_is_never_exceeded(models, fake, tmp_path, bits):
    fake.sensitive = "1.self_attn.k_proj"
    report = quantize_checkpoint(models / "llama", "nvfp4", tmp_path, bits=bits, layers={"0.mlp.down_proj": "nvfp4"})
    assert bits - 0.2 < stored_bits(tmp_path) == report.bits <= bits
    assert report.loaders == ("transformers", "vllm")
    [fused] = {report.schemes[f"model.layers.1.self_attn.{each}_proj.weight"] for each in "qkv"}
    assert (fused != nf.nvfp4) == (bits >= 5)
    assert report.schemes["model.layers.0.mlp.down_proj.weight"] == nf.nvfp4


def test_a_budget_uses_only_what_the_loaders_read(models, tmp_path):
    def expert_schemes(name, scheme="mxfp4", **options):
        report = quantize_checkpoint(models / "qwen3_moe", scheme, tmp_path / name, bits=16, **options)
        assert any("widest mix" in note for note in report.notes)
        return {scheme for name, scheme in report.schemes.items() if "experts" in name}

    assert expert_schemes("both") == {nf.fp8_row}
    assert expert_schemes("modelopt", "nvfp4", dialect="modelopt") == {nf.mxfp8}
    assert expert_schemes("transformers", loaders="transformers") == {nf.fp8_row}


@pytest.mark.parametrize(
    "options", [{"activations": "fp8_row"}, {"dialect": "quark"}, {"dialect": "fp8", "loaders": "vllm"}]
)
def test_fused_projections_share_the_largest_scale_if_vllm_would_round_them_again(models, tmp_path, options):
    def scales(name, **options):
        quantize_checkpoint(models / "llama", "fp8_tensor", tmp_path / name, **options)
        found = nf.load(tmp_path / name)
        return [float(found[f"model.layers.0.self_attn.{each}_proj.weight"].scales.item()) for each in "qkvo"]

    *fused, alone = scales("apart")
    assert len(set(fused)) > 1
    assert scales("shared", **options) == pytest.approx([max(fused)] * 3 + [alone], rel=2**-8)


def test_the_recorded_recipe_repeats_the_output_and_names_no_folder(models, fake, tmp_path):
    (text := tmp_path / "notes.txt").write_text("abc")
    options = {"bits": 6, "activations": "nvfp4", "kv_cache": "fp8", "layers": {"o_proj": None}, "seed": 7}
    options |= {"scale_rule": "amax", "exclude": ["0.mlp"], "loaders": "vllm", "calibration_tokens": 999}
    report = quantize_checkpoint(models / "llama", "nvfp4", tmp_path / "a", calibration_text=text, **options)
    recorded = tomllib.loads((recipe := tmp_path / "a" / RECIPE).read_text())
    assert recorded["calibration_text"] == "notes.txt"
    assert recorded["calibration_text_sha256"].startswith("ba7816bf")  # FIPS 180-2's example
    assert recorded["chosen"] == {name[:-7]: each.name for name, each in report.schemes.items() if each != nf.nvfp4}
    quantize_checkpoint(models / "llama", output=tmp_path / "b", recipe=recipe, calibration_text=text)
    assert files(tmp_path / "a") == files(tmp_path / "b")
    assert (fake.opened[-1].seed, fake.opened[-1].tokens) == (7, 999)
    (tmp_path / "a" / "notes.txt").write_text("another text")
    with pytest.raises(nf.InvalidValueError, match="not the text that the recipe records"):
        quantize_checkpoint(models / "llama", output=tmp_path / "c", recipe=recipe)


def test_arguments_override_the_file(models, fake, tmp_path):
    (recipe := tmp_path / "r.toml").write_text(
        'scheme = "nvfp4"\nactivations = "nvfp4"\ncalibrate = true\n[layers]\ndown_proj = "mxfp6"\nmlp = "mxfp8"'
    )
    options = {"activations": "none", "calibrate": False, "layers": {"down_proj": "fp8_row"}}
    report = quantize_checkpoint(models / "llama", "mxfp4", tmp_path / "out", recipe=recipe, **options)
    assert set(report.schemes.values()) == {nf.mxfp4, nf.mxfp8, nf.fp8_row}
    assert not fake.opened
    config = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    assert not any(group["input_activations"] for group in config["config_groups"].values())


def test_the_files_dialect_replaces_only_the_default(models, tmp_path):
    (recipe := tmp_path / "r.toml").write_text('scheme = "nvfp4"\ndialect = "modelopt"')
    assert quantize_checkpoint(models / "llama", output=tmp_path / "a", recipe=recipe).dialect == "modelopt"
    report = quantize_checkpoint(models / "llama", output=tmp_path / "b", recipe=recipe, dialect="compressed-tensors")
    assert report.dialect == "compressed-tensors"


def test_the_recipe_stays_with_the_output_that_it_made(models, tmp_path):
    quantize_checkpoint(models / "llama", "nvfp4", tmp_path / "out", calibrate=True)
    assert RECIPE in convert_checkpoint(tmp_path / "out", "bfloat16", tmp_path / "floats").left_out
    model = nft.from_pretrained(tmp_path / "out")
    for folder in ("saved", "out"):
        nft.save_pretrained(model, tmp_path / folder)
    assert not list(tmp_path.rglob(RECIPE))


def test_the_guides_examples_run(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[3] / "docs/guides/recipes.md").read_text()
    page = page.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(models / "tied"))
    for language, text in re.findall(r"(?ms)^```(\w+)\n(.*?)^```$", page):
        if language == "toml":
            Path("recipe.toml").write_text(text)
        elif language == "python":
            exec(text, {})
        else:
            for line in text.splitlines():
                assert CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False).exit_code == 0
    assert files(tmp_path / "first") == files(tmp_path / "second")
