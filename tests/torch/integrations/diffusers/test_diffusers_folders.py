"""Quantizing and converting whole pipelines, and ComfyUI's names."""

import json
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import diffusers
import flux_picture
import pytest
import tiny_diffusion as tiny
import torch
from diffusers.loaders import single_file_utils
from safetensors.torch import save_file
from typer.testing import CliRunner

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint
from narrowfloat.cli import app

ABSENT = dict.fromkeys(("text_encoder", "tokenizer", "tokenizer_2"))
EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    tiny.pipeline().save_pretrained(folder := tmp_path_factory.mktemp("pipeline"))
    save_file({"weight": torch.ones(2)}, folder / "flux1-dev.safetensors")
    return folder


def files(folder, *ignored):
    found = (path for path in folder.rglob("*") if path.is_file() and path.relative_to(folder).parts[0] not in ignored)
    return {path.relative_to(folder): path.read_bytes() for path in found}


def test_the_command_quantizes_a_pipeline_s_transformer_without_torch(source, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from narrowfloat.cli import main; main()"
    command = [sys.executable, "-c", script, "quantize", source, "--scheme", "nvfp4", "-o", tmp_path / "out"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "flux1-dev.safetensors" in said
    assert files(tmp_path / "out", "transformer") == files(source, "transformer", "flux1-dev.safetensors")
    assert nf.load(tmp_path / "out/transformer")["transformer_blocks.0.attn.to_q.weight"].scheme == nf.nvfp4


@pytest.mark.parametrize("dialect", ["compressed-tensors", "comfyui", "narrowfloat"])
def test_a_pipeline_runs_packed_and_converts_back_for_stock_diffusers(source, tmp_path, dialect):
    out = tmp_path / "out"
    report = quantize_checkpoint(source, "nvfp4", out, dialect=dialect, text_encoders=True, include=["modulation"])
    assert {name.partition("/")[0] for name in report.schemes} == {"transformer", "text_encoder_2"}
    with pytest.raises((ValueError, OSError)):
        diffusers.FluxPipeline.from_pretrained(out, text_encoder_2=None, **ABSENT)
    parts = {name: nft.from_pretrained(out / name) for name in ("transformer", "text_encoder_2")}
    pipe = diffusers.FluxPipeline.from_pretrained(out, **parts, **ABSENT)
    floats = convert_checkpoint(out, "float32", tmp_path / "floats").output
    stock = diffusers.FluxPipeline.from_pretrained(floats, **ABSENT)
    torch.testing.assert_close(tiny.picture(pipe), tiny.picture(stock), rtol=0, atol=1e-4)
    texts = [each.text_encoder_2(torch.arange(8)[None])[0] for each in (pipe, stock)]
    torch.testing.assert_close(*texts, rtol=0, atol=1e-4)
    pipe.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(tiny.values(tmp_path / "saved/text_encoder_2"), tiny.values(out / "text_encoder_2"))


def test_the_command_shows_the_progress_of_each_model(source, tmp_path):
    options = ["--scheme", "nvfp4", "--text-encoders", "-o", str(tmp_path / "out")]
    assert CliRunner().invoke(app, ["quantize", str(source), *options]).output.count(": 100% of") == 2


def test_a_refused_pipeline_leaves_nothing(source, tmp_path):
    with pytest.raises(nf.CheckpointError, match="matches no"):
        quantize_checkpoint(source, "nvfp4", tmp_path / "out", text_encoders=True, exclude=["absent"])
    with pytest.raises(nf.Error, match="diffusion model cannot run on"):
        quantize_checkpoint(source, "nvfp4", tmp_path / "out", calibrate=True)
    with pytest.raises(nf.Error, match="is for a diffusers pipeline"):
        quantize_checkpoint(source / "transformer", "nvfp4", tmp_path / "out", text_encoders=True)
    with pytest.raises(nf.CheckpointError, match=r"pass one, such as .*transformer"):
        nft.from_pretrained(source)
    assert not list(tmp_path.iterdir())


def narrow_flux(folder):
    """diffusers' converter assumes FLUX.1's heights, so this has those, with only 16 columns."""
    with torch.device("meta"):
        model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, guidance_embeds=True)
    model.save_config(folder)
    tensors = {name: torch.randn(len(each), *[16] * (each.ndim - 1)) for name, each in model.state_dict().items()}
    save_file(tensors, folder / "diffusion_pytorch_model.safetensors")


def wan(folder):
    options = {"text_dim": 32, "ffn_dim": 64, "num_layers": 2, "image_dim": 32, "added_kv_proj_dim": 32}
    model = diffusers.WanTransformer3DModel(num_attention_heads=1, attention_head_dim=32, **options)
    tiny.randomized(model).save_pretrained(folder)


@pytest.mark.parametrize(
    ("write", "convert"),
    [
        (narrow_flux, single_file_utils.convert_flux_transformer_checkpoint_to_diffusers),
        (wan, single_file_utils.convert_wan_transformer_to_diffusers),
    ],
)
def test_diffusers_converter_undoes_our_original_names(tmp_path, write, convert):
    write(tmp_path / "source")
    ours = quantize_checkpoint(tmp_path / "source", "nvfp4", tmp_path / "ours", dialect="narrowfloat").output
    found, wanted = tiny.values(convert_checkpoint(ours, "comfyui", tmp_path / "comfy").output), tiny.values(ours)
    assert all(name.startswith("patch_embedding") or ".norm3." in name for name in found.keys() & wanted.keys())
    original = {name.replace("y_norm.weight", "y_norm.scale"): each for name, each in found.items()}
    torch.testing.assert_close(convert(original), wanted, **EXACT)


def test_comfyui_converts_back_exactly(source, tmp_path):
    ours = quantize_checkpoint(source, "nvfp4", tmp_path / "ours", dialect="narrowfloat").output
    comfy = convert_checkpoint(ours, "comfyui", tmp_path / "comfy").output
    assert files(convert_checkpoint(comfy, "narrowfloat", tmp_path / "back").output) == files(ours)
    direct = quantize_checkpoint(source, "nvfp4", tmp_path / "direct", dialect="comfyui").output
    torch.testing.assert_close(tiny.values(direct / "transformer"), tiny.values(comfy / "transformer"), **EXACT)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"scheme": "fp8_tensor"}, "different tensor scales"), ({"scheme": "nvfp4", "exclude": ["to_k"]}, "formats")],
)
def test_projections_that_cannot_be_joined_exactly_are_refused(source, tmp_path, options, reason):
    quantize_checkpoint(source, output=tmp_path / "ours", dialect="narrowfloat", **options)
    with pytest.raises(nf.CheckpointError, match=reason):
        convert_checkpoint(tmp_path / "ours", "comfyui", tmp_path / "comfy")


@pytest.mark.parametrize("change", [{"_class_name": "SD3Transformer2DModel"}, {"axes_dims_rope": [32, 48, 48]}])
def test_what_comfyui_would_misread_is_refused(tmp_path, change):
    tiny.flux().save_pretrained(folder := tmp_path / "source")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    with pytest.raises(nf.CheckpointError, match="ComfyUI"):
        quantize_checkpoint(folder, "nvfp4", tmp_path / "out", dialect="comfyui")
    quantize_checkpoint(folder, "nvfp4", tmp_path / "out", dialect="comfyui", loaders=["narrowfloat"])


def test_the_guide_runs(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(source, "black-forest-labs/FLUX.1-schnell")
    guide = (Path(__file__).parents[4] / "docs/guides/diffusion.md").read_text()
    for command in re.findall(r"(?m)^narrowfloat (.*)", guide):
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        assert result.exit_code == 0, result.output
    without_tokenizers = partial(diffusers.FluxPipeline.from_pretrained, **ABSENT)
    monkeypatch.setattr(diffusers.FluxPipeline, "from_pretrained", without_tokenizers)
    exec(re.search(r"(?s)```python\n(.*?)```", guide)[1], found := {})
    assert found["pipeline"].transformer.transformer_blocks[0].attn.to_q.scheme == nf.nvfp4
    assert tiny.step(diffusers.FluxTransformer2DModel.from_pretrained("flux-transformer")).isfinite().all()


def test_the_example_draws_two_pictures_that_are_alike(tmp_path):
    assert 25 < flux_picture.main(["--output", str(tmp_path / "picture.png")]) < float("inf")
    assert diffusers.utils.load_image(str(tmp_path / "picture.png")).size == (64, 32)
