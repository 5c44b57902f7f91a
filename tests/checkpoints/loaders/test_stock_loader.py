"""What we write, loaded by stock transformers and compressed-tensors."""

import json
from dataclasses import replace

import pytest
import tiny_models
import torch
import transformers
from safetensors.torch import load_file, save_file
from small_checkpoints import SCHEMES, unchecked

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.checkpoints import quantize_checkpoint
from narrowfloat.checkpoints.dialects.compressed_tensors.write import Encoder
from narrowfloat.checkpoints.loaders import transformers as transformers_loader


def expected_weights(folder, report, dtype):
    """The source's tensors, with those that the report calls quantized put through the array API."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "source/model.safetensors").items()}
    written = {k: v for path in (folder / "out").glob("*.safetensors") for k, v in load_file(path).items()}
    scheme = report.scheme if report.scheme.scale.is_narrow else replace(report.scheme, scale=dtype)
    for name in (tensor.name for tensor in report.tensors if tensor.quantized):
        scale = 1 / written[f"{name}_global_scale"][0] if scheme.tensor_scaled else None
        is_shared = scheme.block == (None, None) and ".experts." in name  # by the projections that vLLM fuses
        rule = {"scales": written[f"{name}_scale"][None]} if is_shared else {"scale_rule": report.scale_rule}
        values = nf.dequantize(nf.quantize(tensors[name], scheme, tensor_scale=scale, **rule))
        tensors[name] = (values.bfloat16() if scheme.scale.is_narrow else values).to(dtype)  # as the loader decodes
    return tensors


def check(folder, model, scheme, **options):
    """Quantizes folder/source. The result must load as the same model as our own values, stored densely, do."""
    report = quantize_checkpoint(folder / "source", scheme, folder / "out", **options)
    model.config.save_pretrained(folder / "dense")
    save_file(expected_weights(folder, report, model.dtype), folder / "dense/model.safetensors", {"format": "pt"})
    dense, loaded = (tiny_models.load(type(model), folder / name) for name in ("dense", "out"))
    assert loaded.dtype == model.dtype
    outputs = tiny_models.run(loaded)
    found = loaded.state_dict()
    # The loader divides by NVFP4's global scale where we multiply by its inverse, which can move a tie in bfloat16.
    tolerance = 2**-7 if scheme == "nvfp4" else 0
    for name, weight in dense.state_dict().items():
        torch.testing.assert_close(found[name], weight, rtol=tolerance, atol=0, msg=f"{name}: {{}}".format)
    torch.testing.assert_close(outputs, tiny_models.run(dense), rtol=0.02, atol=0.02)
    return loaded


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_and_dtype(tmp_path, scheme, dtype):
    check(tmp_path, tiny_models.save(tmp_path / "source", "llama", dtype, num_hidden_layers=1), scheme)


@pytest.mark.parametrize("scheme", ["fp8_row", "mxfp4"])
@pytest.mark.parametrize("model_type", [name for name in tiny_models.MODELS if name not in ("gpt2", "gpt_oss")])
def test_every_architecture(tmp_path, model_type, scheme):
    check(tmp_path, tiny_models.save(tmp_path / "source", model_type), scheme)


@pytest.mark.parametrize(
    ("model_type", "changes", "scheme", "options"),
    [
        ("llama", {"hidden_size": 192, "intermediate_size": 200}, "fp8_block", {}),
        ("llama", {"intermediate_size": 200}, "nvfp4", {"exclude": ["down_proj"]}),
        ("llama", {}, "nvfp4", {"exclude": ["layers.1.mlp", "layers.0.*.k_proj"], "max_shard_bytes": 50_000}),
        ("llama", {"tie_word_embeddings": True}, "nvfp4", {}),
        ("llama", {"tie_word_embeddings": True}, "nvfp4", {"include": ["embed_tokens"]}),
        ("llama", {"tie_word_embeddings": False}, "fp8_row", {"include": ["embed_tokens", "lm_head"]}),
        ("gpt_neox", {}, "mxfp4", {"include": ["embed_out"]}),
        ("mixtral", {}, "mxfp6", {"include": ["gate"]}),
        ("mixtral", {}, "fp8_tensor", {"exclude": ["layers.0"]}),
        ("qwen2_moe", {}, "fp8_block", {"exclude": ["experts"]}),
        ("deepseek_v3", {}, "mxfp8", {"exclude": ["experts"]}),
        ("gpt_oss", {}, "nvfp4", {"exclude": ["experts"]}),
        ("vit", {}, "nvfp4", {"exclude": ["query"]}),
        ("llava", {}, "nvfp4", {"exclude": ["language_model.model.layers.0"]}),
        ("gemma3", {}, "nvfp4", {"exclude": ["vision_tower"]}),
        ("olmo", tiny_models.LLAMA, "nvfp4", {}),  # not among the known architectures
    ],
    ids=str,
)
def test_shapes_and_choices(tmp_path, model_type, changes, scheme, options):
    check(tmp_path, tiny_models.save(tmp_path / "source", model_type, **changes), scheme, **options)


def test_a_checkpoint_without_the_base_model_s_prefix(tmp_path):
    model = tiny_models.save(tmp_path / "source", "llama", tie_word_embeddings=True)
    rewrite(tmp_path / "source", lambda tensors: {k.removeprefix("model."): v for k, v in tensors.items()})
    check(tmp_path, model, "nvfp4", exclude=["layers.0.mlp"])
    tiny_models.run(tiny_models.load(transformers.AutoModel, tmp_path / "out"))


def test_the_config_s_dtype_decides_the_scales(tmp_path):
    model = tiny_models.save(tmp_path / "source", "llama", torch.bfloat16)
    rewrite(tmp_path / "source", lambda tensors: {name: tensor.float() for name, tensor in tensors.items()})
    check(tmp_path, model, "fp8_row")


def test_a_config_without_a_dtype_gets_the_weights(tmp_path):
    model = tiny_models.save(tmp_path / "source", "llama", torch.bfloat16)
    config = json.loads((tmp_path / "source/config.json").read_text())
    del config["dtype"]
    (tmp_path / "source/config.json").write_text(json.dumps(config))
    check(tmp_path, model, "nvfp4")


@pytest.mark.parametrize("scheme", ["fp8_row", "mxfp8", "nvfp4"])
def test_float16_weights_whose_scales_would_underflow(tmp_path, scheme):
    model = tiny_models.build("llama", torch.float16)
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight.data *= 2.0 ** -(torch.arange(256)[:, None] // 10)  # down to rows of zeros
    mlp.down_proj.weight.data.zero_()
    model.save_pretrained(tmp_path / "source")
    found = check(tmp_path, model, scheme).model.layers[0].mlp
    assert not found.down_proj.weight.any()
    errors = (found.up_proj.weight - mlp.up_proj.weight).abs().amax(dim=1)
    assert scheme == "nvfp4" or (errors <= mlp.up_proj.weight.abs().amax(dim=1) / 14 + 448 * 2**-25).all()


def test_an_encoder_decoder_generates_without_a_forward_call_first(tmp_path):
    model = tiny_models.save(tmp_path / "source", "bart")
    quantize_checkpoint(tmp_path / "source", "mxfp4", tmp_path / "out")
    tiny_models.load(type(model), tmp_path / "out").generate(torch.tensor([[3, 4]]), max_new_tokens=2)


def test_conv1d_layers_are_refused(tmp_path):
    tiny_models.save(tmp_path / "source", "gpt2")
    with pytest.raises(nf.CheckpointError, match=r"Conv1D.*dialect='narrowfloat'"):
        quantize_checkpoint(tmp_path / "source", "fp8_row", tmp_path / "out")


NOMIC = {"auto_class": "AutoModelForMaskedLM", **tiny_models.TEXT}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "num_experts": 4}
KIMI = {**tiny_models.DEEPSEEK, **HYBRID, "q_lora_rank": None, "linear_num_heads": 4, "linear_head_dim": 32}
QWEN4 = {**tiny_models.MOE, **HYBRID, "shared_expert_intermediate_size": 128, "hc_lowrank": 128, "ple_layer_ids": [1]}
QWEN4 |= {"ple_embed_dim": 128, "heads_per_ngram": 2, "ngram_vocab_size_base": 200, "split_ngram_parts": 4}
QWEN4 |= {f"linear_{name}": 32 for name in ("key_head_dim", "value_head_dim")}
QWEN4 |= {f"indexer_{name}": 32 for name in ("head_dim", "budget")} | {"indexer_n_heads": 2, "indexer_kv_heads": 1}
QWEN4["indexer_compress_ratio"] = 4
LLAMA4 = {**tiny_models.MOE, "num_local_experts": 4, "intermediate_size_mlp": 256}


@pytest.mark.parametrize(
    ("model_type", "changes", "scheme", "exclude", "message"),
    [
        (
            "llama",
            {"hidden_size": 576},
            "fp8_group",
            [],
            r"576\), and \d+ more; choose from mxfp8, .* fp8_row, fp8_block",
        ),
        ("llama", {"intermediate_size": 200}, "nvfp4", [], r"exclude=\['model.layers.\*.mlp.down_proj'"),
        ("mixtral", {}, "nvfp4", [], r"drops the tensor scales.*loaders=\['vllm'\], or scheme='mxfp4'"),
        ("mixtral", {}, "mxfp8", [], "misapplies the scales"),
        ("qwen3_moe", {"hidden_size": 256}, "fp8_group", [], "misapplies the scales"),
        ("qwen3_moe", {"hidden_size": 256}, "fp8_block", [], "misapplies the scales"),
        ("mixtral", {}, "mxfp4", ["experts"], "all that it joins to be packed"),
        ("mixtral", {}, "fp8_row", ["experts.0"], "all the experts of a block quantized, or none"),
        ("nomic_bert", NOMIC, "nvfp4", [], r"rearranges .* exclude=\['[^']*Wqkv'"),
        ("llama4_text", LLAMA4, "fp8_row", ["experts"], "a module for each expert"),
        ("dinov2", {"auto_class": "AutoModel", **tiny_models.VISION}, "fp8_row", [], "any quantized dinov2"),
        ("kimi_linear", KIMI, "mxfp4", [], "all that it joins to be packed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_refused_is_what_the_loader_gets_wrong(
    tmp_path, monkeypatch, model_type, changes, scheme, exclude, message
):
    model = tiny_models.save(tmp_path / "source", model_type, **changes)
    with pytest.raises(nf.CheckpointError, match=message):
        quantize_checkpoint(tmp_path / "source", scheme, tmp_path / "out", exclude=exclude)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]

    # When this fails, the loader has been mended and the refusal can go.
    monkeypatch.setattr(Encoder, "schemes", lambda _, weight: [weight.scheme])
    monkeypatch.setattr(transformers_loader, "_loads_into_modules", lambda *_: False)
    with unchecked(), pytest.raises((AssertionError, RuntimeError, ValueError)):
        check(tmp_path, model, scheme, exclude=exclude)
    assert (tmp_path / "out").exists()


def test_modules_that_are_named_like_a_weight_load_only_while_they_are_kept(tmp_path):
    model = tiny_models.save(tmp_path / "source", "qwen4_exp_text", **QWEN4)
    options = {"exclude": ["ngram_embedding"], "include": ["block_inject_weight"]}
    with pytest.raises(nf.CheckpointError, match="itself named like a weight"):
        quantize_checkpoint(tmp_path / "source", "fp8_row", tmp_path / "out", **options)
    check(tmp_path, model, "fp8_row", exclude=["ngram_embedding"])


@pytest.mark.parametrize("scheme", ["fp8_block", "fp8_tensor"])
def test_gpt2_in_square_blocks_loads_in_transformers_and_stays_packed_in_ours(tmp_path, scheme):
    original = tiny_models.save(tmp_path / "source", "gpt2", torch.float32)
    with pytest.raises(nf.CheckpointError, match="vLLM transposes"):
        quantize_checkpoint(tmp_path / "source", scheme, tmp_path / "out", dialect="fp8")
    quantize_checkpoint(tmp_path / "source", scheme, tmp_path / "out", dialect="fp8", loaders=["transformers"])
    stock, ours = tiny_models.load(type(original), tmp_path / "out"), nft.from_pretrained(tmp_path / "out")
    weight, expected = (model.transformer.h[0].mlp.c_fc.weight for model in (stock, original))
    assert 0.01 < (weight - expected).norm() / expected.norm() < 0.04
    assert isinstance(ours.transformer.h[0].mlp.c_fc, nft.Linear)
    torch.testing.assert_close(tiny_models.run(ours), tiny_models.run(stock), atol=1e-5, rtol=1e-4)
