"""Whole models in GGUF, and its 8-bit types. tests/peers runs the same models in llama.cpp."""

import json

import gguf
import gguf_models
import ml_dtypes
import numpy as np
import pytest
import tiny_models
import torch
from gguf import GGMLQuantizationType as Type
from test_gguf import TABLES, TOKENIZER, floats, they_read, they_write, values
from transformers import AutoModelForCausalLM
from transformers.convert_slow_tokenizer import TikTokenConverter

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint
from narrowfloat.errors import CheckpointError


def stored(folder):
    return {each.name: each for path in folder.glob("*.gguf") for each in gguf.GGUFReader(path).tensors}


def contents(folder):
    return {name: (each.tensor_type, each.data.tobytes()) for name, each in stored(folder).items()}


def as_llama_cpp_writes_it(folder, path, is_q8_0=lambda name: False):
    """The same model without our own fields, and with more tensors in Q8_0."""
    reader = gguf.GGUFReader(folder / "model.gguf")
    architecture = reader.fields["general.architecture"].contents()
    fields = {
        key: (each.contents(), *each.types) for key, each in reader.fields.items() if key.startswith(architecture)
    }
    tensors = {
        each.name: (Type.Q8_0, gguf.quantize(each.data, Type.Q8_0))
        if is_q8_0(each.name)
        else (each.tensor_type, each.data)
        for each in reader.tensors
    }
    return they_write(path, tensors, architecture, fields)


@torch.no_grad()
def logits(model):
    return model(torch.arange(3, 43)[None]).logits


def expanded(source, folder):
    convert_checkpoint(source, "float32", folder)
    return logits(tiny_models.load(AutoModelForCausalLM, folder))


@pytest.mark.parametrize("variant", gguf_models.VARIANTS)
def test_a_model_comes_back_from_the_fields_alone(tmp_path, variant):
    source = gguf_models.save(tmp_path / "in", variant)
    quantize_checkpoint(source, "mxfp4", tmp_path / "ours", dialect="narrowfloat")
    convert_checkpoint(tmp_path / "ours", "gguf", tmp_path / "gguf")
    assert nf.load(tmp_path / "gguf").config["transformers_version"]
    foreign = as_llama_cpp_writes_it(tmp_path / "gguf", tmp_path / "foreign.gguf")
    expected = expanded(tmp_path / "ours", tmp_path / "expected")
    torch.testing.assert_close(expanded(foreign, tmp_path / "found"), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", ["mixtral", "qwen3_moe"])
def test_experts_are_stacked_with_their_scales_across_shards(tmp_path, variant):
    source = gguf_models.save(tmp_path / "in", variant)
    quantize_checkpoint(source, "nvfp4", tmp_path / "ours", dialect="narrowfloat")
    convert_checkpoint(tmp_path / "ours", "gguf", tmp_path / "gguf", loaders="narrowfloat", max_shard_bytes=30_000)
    ours, theirs, again = nf.load(tmp_path / "ours"), they_read(tmp_path / "gguf"), nf.load(tmp_path / "gguf")
    up = "block_sparse_moe.experts.{}.w3" if variant == "mixtral" else "mlp.experts.{}.up_proj"
    expected = [values(ours[f"model.layers.1.{up.format(index)}.weight"]) for index in range(4)]
    found = theirs["blk.1.ffn_up_exps.weight"] * theirs["blk.1.ffn_up_exps.scale"][:, None, None]
    np.testing.assert_allclose(found, expected, rtol=2**-22)
    assert again.keys() == ours.keys() and all(np.array_equal(values(again[name]), values(ours[name])) for name in ours)


@pytest.mark.parametrize("variant", ["mixtral", "qwen3_moe"])
def test_a_source_with_stacked_experts_gives_the_same_file(tmp_path, variant):
    for name, is_original in (("apart", True), ("stacked", False)):
        source = gguf_models.save(tmp_path / f"{name}-in", variant, is_original)
        quantize_checkpoint(source, "mxfp4", tmp_path / name, dialect="gguf", exclude=["layers.0"])
    assert contents(tmp_path / "stacked") == contents(tmp_path / "apart")


@pytest.mark.parametrize(
    ("variant", "options"),
    [("qwen2", {}), ("gpt_oss", {}), ("phi3", {"calibrate": True, "calibration_tokens": 128})],
)
def test_mlps_whose_tensor_scale_llama_cpp_ignores_are_mxfp4(tmp_path, variant, options):
    source = gguf_models.save(tmp_path / "in", variant)
    report = quantize_checkpoint(source, "nvfp4", tmp_path / "out", dialect="gguf", **options)
    assert report.loaders == ("llama.cpp",) and "stored in mxfp4" in " ".join(report.notes)
    quantize_checkpoint(source, "nvfp4", tmp_path / "later", dialect="gguf", loaders="narrowfloat")
    found, later = ({name: kind for name, (kind, _) in contents(tmp_path / each).items()} for each in ("out", "later"))
    fp4 = [name for name, kind in later.items() if kind == Type.NVFP4]
    assert [found[name] for name in fp4] == [Type.MXFP4 if "ffn" in name else Type.NVFP4 for name in fp4]
    assert {found[name] for name in fp4} == {Type.MXFP4, Type.NVFP4}
    with pytest.raises(CheckpointError, match="ignores NVFP4's tensor scale"):
        quantize_checkpoint(source, "nvfp4", tmp_path / "named", dialect="gguf", layers={"mlp": "nvfp4"})


def test_phi_4s_tokenizer_is_written_once_its_tokens_keep_their_spaces(tmp_path):
    split = {"type": "Split", "pattern": {"Regex": TikTokenConverter().pattern}, "behavior": "Removed", "invert": True}
    steps = [split, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}]
    source = gguf_models.save(tmp_path / "in", "phi3")

    def write(strips):
        added = {"id": 3, "content": "<|im_sep|>", "special": True, "lstrip": strips, "rstrip": strips}
        model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]}
        tokenizer = {"added_tokens": [added], "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
        (source / "tokenizer.json").write_text(json.dumps(tokenizer | {"model": model}))
        quantize_checkpoint(source, "mxfp4", tmp_path / "out", dialect="gguf")

    with pytest.raises(CheckpointError, match="set lstrip to false"):
        write(True)
    write(False)
    assert gguf.GGUFReader(tmp_path / "out/model.gguf").fields["tokenizer.ggml.pre"].contents() == "smaug-bpe"


def test_experts_of_different_types_are_refused(tmp_path):
    source = gguf_models.save(tmp_path / "in", "mixtral")
    with pytest.raises(CheckpointError, match=r"4 experts in one tensor.*same scheme"):
        quantize_checkpoint(source, "mxfp4", tmp_path / "out", dialect="gguf", exclude=["experts.2"])


def test_the_usual_gpt_oss_file_opens_converts_and_runs(tmp_path):
    source = gguf_models.save(tmp_path / "in", "gpt_oss")
    quantize_checkpoint(source, "mxfp4", tmp_path / "hub", dialect="gpt-oss")
    convert_checkpoint(tmp_path / "hub", "gguf", tmp_path / "gguf", requantize=True)
    attention = tuple(f"attn_{kind}.weight" for kind in ("q", "k", "v", "output"))
    path = as_llama_cpp_writes_it(tmp_path / "gguf", tmp_path / "usual.gguf", lambda name: name.endswith(attention))
    hub, theirs = nf.load(tmp_path / "hub"), they_read(tmp_path / "gguf")
    both = values(hub["model.layers.0.mlp.experts.gate_up_proj.weight"])
    assert np.array_equal(theirs["blk.0.ffn_up_exps.weight"], both[:, 1::2])

    expected = expanded(path, tmp_path / "plain")
    assert (expected - expanded(tmp_path / "hub", tmp_path / "hub-plain")).abs().mean() < 0.05 * expected.std()
    torch.testing.assert_close(logits(nft.from_pretrained(path, dtype=torch.float32)), expected, atol=1e-3, rtol=0)
    convert_checkpoint(path, "gpt-oss", tmp_path / "back")
    assert np.array_equal(values(nf.load(tmp_path / "back")["model.layers.0.mlp.experts.gate_up_proj.weight"]), both)


def test_a_multimodal_gemma_gives_its_language_model(tmp_path):
    text = tiny_models.LLAMA | gguf_models.GEMMA
    model = tiny_models.save(tmp_path / "in", "gemma3", torch.float32, text_config=text)
    report = quantize_checkpoint(tmp_path / "in", "mxfp4", tmp_path / "gguf", dialect="gguf")
    assert "language model alone" in " ".join(report.notes)
    assert (
        torch.corrcoef(torch.stack([expanded(tmp_path / "gguf", tmp_path / "out"), logits(model)]).flatten(1)).min()
        > 0.9
    )


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("qwen3", {"attention_bias": True}, "refuses the tensor .*bias"),
        ("gemma3", {"query_pre_attn_scalar": 7}, "query_pre_attn_scalar is 7, and llama.cpp would use 32"),
        ("gpt_oss", {"layer_types": ["full_attention", "sliding_attention"]}, "fixed period"),
        ("gpt_oss", {"rope_parameters": gguf_models.YARN | {"beta_fast": 8.0}}, "beta_fast = 8.0"),
    ],
)
def test_settings_that_llama_cpp_lacks_are_refused(tmp_path, variant, changes, message):
    with pytest.raises(CheckpointError, match=message):
        source = gguf_models.save(tmp_path / "in", variant, **changes)
        quantize_checkpoint(source, "mxfp4", tmp_path / "out", dialect="gguf")


def test_the_context_ends_where_a_window_that_llama_cpp_lacks_would_begin(tmp_path):
    source = gguf_models.save(tmp_path / "in", "mistral")
    assert "1,024 tokens" in " ".join(quantize_checkpoint(source, "mxfp4", tmp_path / "out", dialect="gguf").notes)
    assert gguf.GGUFReader(tmp_path / "out/model.gguf").fields["llama.context_length"].contents() == 1024


def test_the_embedding_and_the_head_are_ggmls_q8_0_unless_the_user_keeps_them(tmp_path):
    model = tiny_models.build("llama", vocab_size=5000)
    model.lm_head.weight.data[:2, :32] = torch.tensor([[0.0] * 32, [127, 0.5, -1.5, 2.5] * 8])
    model.save_pretrained(source := tmp_path / "in")
    report = quantize_checkpoint(source, "mxfp4", tmp_path / "default", dialect="gguf")
    assert sum(each.inexact == "rounded to Q8_0" for each in report.tensors) == 2
    for name, ours in (("token_embd.weight", "model.embed_tokens.weight"), ("output.weight", "lm_head.weight")):
        expected = gguf.quantize(values(nf.load(source)[ours]), Type.Q8_0)
        assert contents(tmp_path / "default")[name] == (Type.Q8_0, expected.tobytes())
        assert np.array_equal(nf.load(tmp_path / "default")[ours], gguf.dequantize(expected, Type.Q8_0))
    quantize_checkpoint(source, "mxfp4", tmp_path / "kept", dialect="gguf", exclude=TABLES)
    convert_checkpoint(tmp_path / "kept", "gguf", tmp_path / "converted")
    assert stored(tmp_path / "converted")["output.weight"].tensor_type == Type.BF16
    for name in ("kept", "default"):
        convert_checkpoint(tmp_path / name, "gguf", tmp_path / f"{name}-again", requantize=True)
        assert contents(tmp_path / f"{name}-again") == contents(tmp_path / "default")

    model.lm_head.weight.data[7, 7] = torch.nan
    model.save_pretrained(source)
    with pytest.raises(CheckpointError, match=r"'lm_head\.weight' has values that are not finite"):
        quantize_checkpoint(source, "mxfp4", tmp_path / "nan", dialect="gguf")


def test_converting_a_calibrated_model_gives_the_file_that_calibrating_for_gguf_does(tmp_path):
    tiny_models.save(source := tmp_path / "in", "llama")
    options = {"calibrate": True, "calibration_tokens": 512}
    quantize_checkpoint(source, "nvfp4", tmp_path / "direct", dialect="gguf", **options)
    quantize_checkpoint(source, "nvfp4", tmp_path / "first", **options)
    convert_checkpoint(tmp_path / "first", "gguf", tmp_path / "second", requantize=True)
    quantize_checkpoint(source, "nvfp4", tmp_path / "rounded", dialect="gguf")
    assert contents(tmp_path / "direct") == contents(tmp_path / "second") != contents(tmp_path / "rounded")


def test_only_weights_with_fp4_activations_may_have_them_rounded(tmp_path):
    source = gguf_models.save(tmp_path / "in", "mixtral")
    quantize_checkpoint(source, "mxfp4", tmp_path / "out", dialect="gguf")
    fields = gguf.GGUFReader(tmp_path / "out/model.gguf").fields
    names, allowed = (fields[f"general.tensor_extra.{key}"] for key in ("name", "prec_a4"))
    fp4 = [name for name, each in stored(tmp_path / "out").items() if each.tensor_type == Type.MXFP4]
    assert sorted(names.contents()) == sorted(fp4) and allowed.contents() == [False] * len(fp4)
    assert allowed.types[-1] == gguf.GGUFValueType.BOOL

    tiny_models.save(tmp_path / "dense", "llama")
    options = {"activations": "nvfp4", "calibration_tokens": 256}
    quantize_checkpoint(tmp_path / "dense", "nvfp4", tmp_path / "w4a4", dialect="gguf", **options)
    assert "general.tensor_extra.name" not in gguf.GGUFReader(tmp_path / "w4a4/model.gguf").fields


@pytest.mark.parametrize(("shape", "scale"), [((3, 40), None), ((3, 40), [0.5]), ((2, 3, 40), [0.5, 4])])
def test_fp8_is_read_with_its_scale(tmp_path, shape, scale):
    codes = np.random.default_rng(0).integers(0, 127, shape, np.uint8)
    writer = gguf.GGUFWriter(path := tmp_path / "a.gguf", "bert")
    writer.add_tensor("a.weight", codes.view(np.int8), raw_dtype=43)  # the gguf package has no name for it
    if scale:
        writer.add_tensor("a.scale", floats(*scale))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    factors = floats(*scale or [1]).reshape(-1, *[1] * (len(shape) - 1))
    expected = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32) * factors
    convert_checkpoint(path, "narrowfloat", tmp_path / "ours")
    for found in (nf.load(path), nf.load(tmp_path / "ours")):
        assert list(found) == ["a.weight"] and np.array_equal(values(found["a.weight"]), expected)


def test_gemmas_runs_of_spaces_stay_pieces_and_its_image_token_is_left_out(tmp_path):
    vocabulary = {token: number for number, token in enumerate(["▁", "▁▁", *(f"<0x{i:02X}>" for i in range(256))])}
    tokenizer = TOKENIZER | {
        "added_tokens": [{"id": 1, "content": "▁▁", "special": False}, {"id": 258, "content": "<i>", "special": True}],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "pre_tokenizer": {
            "type": "Split",
            "pattern": {"String": " "},
            "behavior": "MergedWithPrevious",
            "invert": False,
        },
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": [["▁", "▁"]]},
    }
    source = gguf_models.save(tmp_path / "in", "gemma3 with another period", vocab_size=258)
    (source / "tokenizer.json").write_text(json.dumps(tokenizer))
    quantize_checkpoint(source, "mxfp4", tmp_path / "out", dialect="gguf")
    types = gguf.GGUFReader(tmp_path / "out/model.gguf").fields["tokenizer.ggml.token_type"].contents()
    assert types == [gguf.TokenType.NORMAL] * 2 + [gguf.TokenType.BYTE] * 256
