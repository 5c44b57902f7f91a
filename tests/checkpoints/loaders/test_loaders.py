"""Outputs are written for loaders: what one would misread is refused, and each remedy works when it is followed."""

import json
import re
import shlex

import ml_dtypes
import numpy as np
import pytest
import tiny_models
import torch
import transformers
from small_checkpoints import CONFIG, DOWN, K, Q, V, stored, weights, write
from transformers import conversion_mapping, core_model_loading
from typer.testing import CliRunner

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.checkpoints import compare_checkpoints, convert_checkpoint, quantize_checkpoint
from narrowfloat.checkpoints.loaders import transformers as transformers_loader
from narrowfloat.cli import app


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def settings(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def stock_logits(folder):
    return tiny_models.run(tiny_models.load(transformers.AutoModelForCausalLM, folder)).float()


def assert_right_or_raises_in_transformers(folder, must_load):
    if not must_load:
        with pytest.raises(ValueError, match="transformers would load wrong values"):
            transformers.AutoModelForCausalLM.from_pretrained(folder)
        return
    expected = stock_logits(convert_checkpoint(folder, "bfloat16", folder.with_suffix(".dense")).output)
    assert (stock_logits(folder) - expected).norm() < 0.02 * expected.norm()


WIDE = {"hidden_size": 192, "head_dim": 48, "intermediate_size": 256}


@pytest.mark.parametrize(
    ("model_type", "changes", "scheme", "command"),
    [
        ("qwen3_moe", {}, "nvfp4", "quantize --scheme nvfp4"),
        ("qwen3_moe", {}, "nvfp4", "convert --to compressed-tensors"),
        ("qwen3_moe", {}, "fp8_tensor", "quantize --scheme fp8_tensor --dialect modelopt"),
        ("llama", WIDE, "fp8_block", "quantize --scheme fp8_block --dialect fp8"),
        ("llama", WIDE, "fp8_block", "convert --to fp8"),
        ("llama", {}, "nvfp4", "quantize --scheme nvfp4 --dialect quark"),
        ("llama", {}, "fp8_group", "quantize --scheme fp8_group --for vllm"),
        ("olmo2", {}, "mxfp4", "convert --to gguf"),
        ("qwen2", {}, "nvfp4", "convert --to gguf"),
    ],
)
def test_every_remedy_of_a_refusal_works(tmp_path, model_type, changes, scheme, command):
    tiny_models.save(source := tmp_path / "source", model_type, num_hidden_layers=1, **changes)
    verb, *options = command.split()
    if verb == "convert":
        source = quantize_checkpoint(source, scheme, tmp_path / "ours", dialect="narrowfloat").output
    before = set(tmp_path.iterdir())
    with pytest.raises(nf.CheckpointError) as refusal:
        run(verb, source, *options, "-o", tmp_path / "out")
    assert set(tmp_path.iterdir()) == before

    remedies = re.sub(r" \(or .*?\)", "", str(refusal.value).rpartition("; pass ")[2]).split(", or ")
    assert len(remedies) > 1
    for number, remedy in enumerate(remedies):
        kept = options[:-2] if remedy.endswith(" instead") else options
        said = run(
            verb, source, *kept, *shlex.split(remedy.removesuffix(" instead")), "-o", out := tmp_path / str(number)
        )
        assert not compare_checkpoints(source, out).below(15), remedy
        if "Written for transformers" in said:
            assert_right_or_raises_in_transformers(out, must_load=True)
        elif (out / "config.json").exists() and settings(out)["quant_method"] != "quark" and "fp8_group" not in command:
            assert_right_or_raises_in_transformers(out, must_load=False)


@pytest.mark.parametrize("dialect", ["narrowfloat", "modelopt", "comfyui"])
@pytest.mark.parametrize("model_type", ["llama", "gemma3"])
def test_transformers_raises_on_a_dialect_that_it_does_not_read(tmp_path, model_type, dialect):
    model = tiny_models.save(tmp_path / "source", model_type)
    out = quantize_checkpoint(
        tmp_path / "source",
        "fp8_tensor",
        tmp_path / "out",
        dialect=dialect,
        exclude="*_tower" if model_type == "gemma3" else (),
    ).output
    for model_class in (type(model), transformers.AutoModelForCausalLM):
        with pytest.raises(ValueError, match=r"narrowfloat\.torch\.from_pretrained"):
            model_class.from_pretrained(out)
    dense = tiny_models.load(type(model), convert_checkpoint(out, "float32", tmp_path / "dense").output)
    torch.testing.assert_close(tiny_models.run(nft.from_pretrained(out, dtype="fp32")), tiny_models.run(dense))


def test_an_output_that_only_we_read_has_a_quant_method_that_vllm_refuses(tmp_path):
    source = write(tmp_path / "source")  # k and v have 64 rows
    out = quantize_checkpoint(source, "fp8_block", tmp_path / "out", dialect="modelopt", loaders="narrowfloat").output
    assert settings(out)["quant_method"] == "narrowfloat"
    assert nf.load(out).dialect == "modelopt" and not compare_checkpoints(source, out).below(25)


def test_the_report_says_who_takes_the_output(tmp_path):
    source = write(tmp_path / "source")
    assert "Written for transformers and vllm." in run("quantize", source, "--scheme", "nvfp4", "-o", tmp_path / "a")
    said = run("quantize", source, "--scheme", "fp8_group", "-o", tmp_path / "b")
    assert "Written for transformers." in said and "vLLM has no FP8 weights in groups" in said
    said = run("convert", tmp_path / "a", "--to", "MODELOPT", "--for", "vLLM", "-o", tmp_path / "c")
    assert "Written for vllm." in said
    with pytest.raises(nf.Error, match="did you mean 'vllm'"):
        quantize_checkpoint(source, "nvfp4", tmp_path / "d", loaders=["vlm"])
    with pytest.raises(nf.Error, match=r"does not read the compressed-tensors dialect.*dialect='mlx'"):
        quantize_checkpoint(source, "mxfp4", tmp_path / "d", loaders=["mlx-lm"])


def test_nothing_is_refused_for_a_loader_without_a_model_s_config(tmp_path):
    nf.save(source := tmp_path / "a.safetensors", {Q: weights()[Q][:, :96].repeat(2, 1), K: weights()[K]})
    assert quantize_checkpoint(source, "fp8_block", tmp_path / "out", dialect="fp8").loaders == ()


def test_fp8_for_servers_needs_no_scale_that_is_not_there(tmp_path):
    source = write(tmp_path / "source")
    out = quantize_checkpoint(source, "fp8_tensor", tmp_path / "modelopt", dialect="modelopt").output
    assert settings(out)["quant_algo"] == "W8A16_FP8"
    for loader, inputs in (("vllm", {"is_dynamic": True, "qscheme": "per_channel"}), ("quark", None)):
        out = quantize_checkpoint(source, "fp8_row", tmp_path / loader, dialect="quark", loaders=loader).output
        found = settings(out)["global_quant_config"]["input_tensors"]
        assert found is None if inputs is None else found.items() >= inputs.items()


@pytest.mark.parametrize(
    ("config", "names"),
    [({"model_type": "new"}, "wq_a wkv"), ({"model_type": "new"}, "unheard of"), ({}, "wq_a wkv"), ({}, "fc1 fc3")],
)
def test_siblings_that_a_server_may_fuse_share_a_tensor_scale(tmp_path, config, names):
    first, second = (f"layers.0.attn.{name}.weight" for name in names.split())
    tensors = {first: weights()[Q], second: weights()[V], "layers.0.attn.wo.weight": weights()[DOWN]}
    out = quantize_checkpoint(write(tmp_path / "source", tensors, config), "nvfp4", tmp_path / "out").output
    scales = [stored(out)[f"{name}_global_scale"] for name in tensors]
    assert scales[0] == scales[1] != scales[2]


def test_siblings_share_a_tensor_scale_in_memory_too(tmp_path):
    model = tiny_models.save(tmp_path / "source", "olmo", torch.float32, **tiny_models.LLAMA)  # not a known one
    nft.quantize_model(model, "nvfp4")
    for packed in (model, nft.from_pretrained(tmp_path / "source", scheme="nvfp4")):
        attention = packed.model.layers[0].self_attn
        assert len({float(each.weight.value.tensor_scale) for each in attention.children()}) == 1


def test_unequal_tensor_scales_are_not_converted_for_vllm_unless_requantized(tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "config.json").write_text(json.dumps(CONFIG))
    nf.save(source / "model.safetensors", {name: nf.quantize(weights()[name], "nvfp4") for name in (Q, K, V, DOWN)})
    with pytest.raises(nf.CheckpointError, match=r"vLLM keeps one tensor scale.*requantize=True"):
        convert_checkpoint(source, "modelopt", tmp_path / "out")
    conversion = convert_checkpoint(source, "modelopt", tmp_path / "out", requantize=True)
    assert {each.name for each in conversion.inexact} == {Q, K, V}
    assert len({stored(tmp_path / "out")[f"{name}_scale_2"] for name in (Q, K, V)}) == 1


@pytest.mark.parametrize(
    ("dialect", "scheme", "dtype", "deviation"),
    [
        ("mlx", "nvfp4", ml_dtypes.bfloat16, 1e-4),
        ("mlx", "nvfp4", ml_dtypes.bfloat16, 1e4),
        ("compressed-tensors", "fp8_row", np.float16, 1.3e-5),
    ],
)
def test_weights_beyond_the_range_of_the_scales_are_refused(tmp_path, dialect, scheme, dtype, deviation):
    values = np.random.default_rng(0).normal(0, deviation, (64, 128)).astype(dtype)
    source = write(tmp_path / "source", {Q: values}, CONFIG | {"dtype": np.dtype(dtype).name})
    with pytest.raises(nf.CheckpointError, match="too small or too large") as refusal:
        quantize_checkpoint(source, scheme, tmp_path / "out", dialect=dialect)
    wider = re.search(r"scheme='(\w+)'", str(refusal.value))[1]
    assert quantize_checkpoint(source, wider, tmp_path / "out", dialect=dialect).sqnr > 17


def test_the_tables_cover_every_conversion_that_splits_a_matrix_in_transformers():
    known = {*transformers_loader._NEVER_QUANTIZED, *transformers_loader._REARRANGED}
    for key, conversions in conversion_mapping._build_checkpoint_conversion_mapping().items():
        for conversion in conversions or ():
            splits = isinstance(conversion, core_model_loading.WeightConverter) and len(conversion.target_patterns) > 1
            # Biases, and torch's own in_proj_weight, are not named like a module's weight and are never quantized.
            if splits and not re.search(r"bias|in_proj_weight|w13_weight|experts", conversion.source_patterns[0]):
                plain_key = re.sub(r"Model$|Backbone$|_", "", key).lower()
                assert any(re.sub(r"_model$|_", "", each) == plain_key for each in known) or key in known, key
