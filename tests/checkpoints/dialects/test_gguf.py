"""The GGUF dialect against the gguf package, and against transformers' reader of GGUF."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import gguf
import ml_dtypes
import numpy as np
import pytest
import small_checkpoints
import tiny_models
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoModelForCausalLM

import narrowfloat as nf
from narrowfloat.checkpoints import compare_checkpoints, convert_checkpoint, quantize_checkpoint
from narrowfloat.errors import CheckpointError

SCHEMES = {"mxfp4": Type.MXFP4, "nvfp4": Type.NVFP4}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}
TABLES = ["embed_tokens", "lm_head"]
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
TOKENIZER = {
    "added_tokens": [{"id": 3, "content": "<s>", "special": True}, {"id": 4, "content": "<t>", "special": False}],
    "pre_tokenizer": BYTE_LEVEL,
    "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
}


def they_write(path, tensors, architecture="bert", fields=None):
    """`tensors` are arrays, or pairs of a type and its bytes."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, (value, kind, *items) in (fields or {}).items():
        writer.add_key_value(key, value, kind, *items)
    for name, tensor in tensors.items():
        kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def they_read(folder):
    tensors = [each for path in folder.glob("*.gguf") for each in gguf.GGUFReader(path).tensors]
    return {each.name: gguf.dequantize(each.data, each.tensor_type) for each in tensors}


def rewritten(source, path, changes=None):
    """The same file as another program would have written it: without our own field."""
    reader = gguf.GGUFReader(source)
    kept = {key: each for key, each in reader.fields.items() if key.startswith(("llama.", "tokenizer."))}
    fields = {key: (each.contents(), *each.types) for key, each in kept.items()} | (changes or {})
    return they_write(path, {each.name: (each.tensor_type, each.data) for each in reader.tensors}, "llama", fields)


def values(tensor):
    return nf.dequantize(tensor, "float32") if isinstance(tensor, nf.Quantized) else tensor.astype(np.float32)


def floats(*numbers):
    return np.array(numbers, np.float32)


def converted(tmp_path, tensors, **options):
    nf.save(tmp_path / "in.safetensors", tensors)
    return convert_checkpoint(tmp_path / "in.safetensors", "gguf", tmp_path / "out", **options)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model = tiny_models.build("llama", attention_bias=True, rope_parameters=LLAMA3, max_position_embeddings=16384)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_()
    model.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<s>", "chat_template": "é"}), "utf-8-sig")
    return folder


def test_nibble_order(tmp_path):
    x = floats(*[0, 0.5, 1, 1.5, 2, 3, 4, 6] * 2, *[-6] * 16)[None]
    converted(tmp_path, {"a.weight": nf.quantize(x, "mxfp4")})
    (stored,) = gguf.GGUFReader(tmp_path / "out/model.gguf").tensors
    assert stored.data.tobytes().hex() == "7f" + "f0f1f2f3f4f5f6f7" * 2
    assert np.array_equal(values(nf.load(tmp_path / "out")["a.weight"]), x)


@pytest.mark.parametrize("shape", [(64,), (3, 64), (4, 5, 128), (1100, 512)])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_we_read_what_they_write_and_write_it_back(tmp_path, scheme, shape):
    kind, random = SCHEMES[scheme], np.random.default_rng(0)
    data = random.integers(0, 256, gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)
    scales = data.reshape(-1, 17)[:, :1] if scheme == "mxfp4" else data.reshape(-1, 36)[:, :4]
    scales %= 253 if scheme == "mxfp4" else 127
    tensors, expected = {"a.weight": (kind, data)}, gguf.dequantize(data, kind)
    if scheme == "nvfp4":
        factors = tensors["a.scale"] = floats(0.5, 2, 4, 8)[: 4 if len(shape) == 3 else 1]
        expected *= factors.reshape(-1, *[1] * (len(shape) - 1))
    path = they_write(tmp_path / "a.gguf", tensors)
    assert np.array_equal(values(nf.load(path)["a.weight"]), expected)
    if len(shape) > 1:
        first = convert_checkpoint(path, "narrowfloat", tmp_path / "ours")
        second = convert_checkpoint(tmp_path / "ours", "gguf", tmp_path / "back")
        assert "llama.cpp's 'bert'" in first.notes[0] and "tensors only" in second.notes[0]
        before, after = (gguf.GGUFReader(each).tensors for each in (path, tmp_path / "back/model.gguf"))
        for one, other in zip(before, after, strict=True):
            assert (one.name, one.tensor_type) == (other.name, other.tensor_type)
            assert np.array_equal(one.data, other.data)


def test_we_read_what_they_quantize(tmp_path):
    data = gguf.quantize(np.random.default_rng(0).normal(size=(8, 96)).astype(np.float32), Type.MXFP4)
    path = they_write(tmp_path / "a.gguf", {"a.weight": (Type.MXFP4, data)})
    assert np.array_equal(values(nf.load(path)["a.weight"]), gguf.dequantize(data, Type.MXFP4))


def nvfp4_block(scale):
    return Type.NVFP4, np.array([[scale] * 4 + [0x77] * 32], np.uint8)


@pytest.mark.parametrize(
    ("scale", "more", "expected"), [(0x7E, {"a.scale": floats(2**-12)}, 0.65625), (0x7E, {}, 2688), (0x7F, {}, 0)]
)
def test_the_tensor_scale_multiplies_and_7f_is_zero(tmp_path, scale, more, expected):
    path = they_write(tmp_path / "a.gguf", {"a.weight": nvfp4_block(scale), **more})
    assert (values(nf.load(path)["a.weight"]) == expected).all()


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"a.weight": nvfp4_block(0xB8)}, "block scale B8"),
        ({"a.weight": (Type.MXFP4, np.full((1, 17), 255, np.uint8))}, "block scale FF"),
        (
            {"a.weight": (Type.MXFP4, np.zeros((1, 17), np.uint8)), "a.scale": floats(2)},
            "scale of no NVFP4 or FP8 weight",
        ),
        ({"a.weight": floats(1), "a.scale": floats(2)}, "scale of no NVFP4 or FP8 weight"),
        ({"a.weight": nvfp4_block(1), "a.scale": floats(1, 2)}, "one F32 tensor scale"),
        ({"a.weight": (Type.Q4_0, np.zeros((1, 18), np.uint8))}, "is Q4_0"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, tensors, message):
    with pytest.raises(CheckpointError, match=message):
        dict(nf.load(they_write(tmp_path / "a.gguf", tensors)))


@pytest.mark.parametrize(("scheme", "code"), [("mxfp4", 0xFF), ("nvfp4", 0x7F), ("nvfp4", 0xB8)])
def test_a_scale_that_ggml_would_misread_is_not_written(tmp_path, scheme, code):
    weight = nf.quantize(np.ones((1, 64), np.float32), scheme)
    weight.scales.data[0, 0] = code
    with pytest.raises(CheckpointError, match=f"block scale {code:02X}"):
        converted(tmp_path, {"a.weight": weight})


@pytest.mark.parametrize(
    ("width", "more", "message"),
    [(48, {}, "cannot hold"), (64, {"b": np.ones(1, bool)}, "BOOL"), (64, {"a.scale": floats(1)}, "taken for a")],
)
def test_what_gguf_cannot_hold_is_refused(tmp_path, width, more, message):
    with pytest.raises(CheckpointError, match=message):
        converted(tmp_path, {"a.weight": nf.quantize(np.ones((1, width), np.float32), "mxfp4"), **more})


def test_a_name_that_is_too_long_for_ggml_is_noted(tmp_path):
    notes = converted(tmp_path, {"a" * 57 + ".weight": nf.quantize(np.ones((1, 32), np.float32), "mxfp4")}).notes
    assert "63 bytes" in notes[1]


def test_mixed_precision_and_calibration_survive(tmp_path):
    tensors = {"a.weight": nvfp4_block(1), "a.input_scale": floats(0.25), "attn.k_scale": floats(3)}
    tensors |= {"b.weight": (Type.MXFP4, np.ones((1, 17), np.uint8)), "c.weight": np.ones((2, 2), np.float16)}
    convert_checkpoint(they_write(tmp_path / "a.gguf", tensors), "gguf", tmp_path / "out")
    assert they_read(tmp_path / "out")["a.input_scale"] == 0.25
    for path in (tmp_path / "out", tmp_path / "out/model.gguf"):
        found = nf.load(path)
        assert (found["a.input_scale"], found["attn.k_scale"], found["c.weight"].dtype) == (0.25, 3, np.float16)
        assert (found.entries["a.weight"].activations, found.entries["b.weight"].scheme) == (nf.nvfp4, nf.mxfp4)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_llama_has_their_names_and_order_of_rows(llama, tmp_path, scheme):
    assert not quantize_checkpoint(llama, scheme, tmp_path / "gguf", dialect="gguf", exclude=TABLES).notes
    quantize_checkpoint(llama, scheme, tmp_path / "ours", dialect="narrowfloat")
    theirs, names = they_read(tmp_path / "gguf"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    again = nf.load(tmp_path / "gguf")
    assert again.config == json.loads((llama / "config.json").read_text())
    for name, tensor in nf.load(tmp_path / "ours").items():
        stored = names.get_name(name, (".weight", ".bias"))
        found = theirs.pop(stored) * theirs.pop(stored.removesuffix(".weight") + ".scale", 1)
        if ".attn_q." in stored or ".attn_k." in stored:
            found = found[[head + row for head in range(0, len(found), 32) for row in np.r_[0:32:2, 1:32:2]]]
        np.testing.assert_allclose(found, values(tensor), rtol=2**-22)
        assert np.array_equal(values(again[name]), values(tensor))
    assert list(theirs) == ["rope_freqs.weight"] and len(again) == len(nf.load(llama))


def test_transformers_reads_our_llama_as_we_do(tmp_path):
    tiny_models.save(tmp_path / "in", "llama")
    (tmp_path / "in/tokenizer.json").write_text(json.dumps(TOKENIZER))
    quantize_checkpoint(tmp_path / "in", "mxfp4", tmp_path / "gguf", dialect="gguf")
    convert_checkpoint(tmp_path / "gguf", "float32", tmp_path / "plain")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "gguf", gguf_file="model.gguf", dtype=torch.float32)
    ours = tiny_models.load(AutoModelForCausalLM, tmp_path / "plain")
    assert torch.equal(tiny_models.run(theirs), tiny_models.run(ours))


def test_a_config_is_made_from_the_fields(llama, tmp_path):
    quantize_checkpoint(llama, "nvfp4", tmp_path / "gguf", dialect="gguf")
    foreign = rewritten(tmp_path / "gguf/model.gguf", tmp_path / "foreign.gguf")
    assert not convert_checkpoint(foreign, "bfloat16", tmp_path / "made").notes
    convert_checkpoint(tmp_path / "gguf", "bfloat16", tmp_path / "kept")
    made, kept = (tiny_models.load(AutoModelForCausalLM, tmp_path / name) for name in ("made", "kept"))
    assert made.config.rope_parameters == LLAMA3
    assert torch.equal(tiny_models.run(made), tiny_models.run(kept))
    assert 18 < min(each.sqnr for each in compare_checkpoints(llama, foreign).tensors) < 25


def test_fields_outrank_a_stale_config_and_are_never_dropped(llama, tmp_path):
    quantize_checkpoint(llama, "mxfp4", tmp_path / "gguf", dialect="gguf")
    path = tmp_path / "gguf/model.gguf"
    stale = {"narrowfloat.config": (nf.load(path).metadata["narrowfloat.config"], gguf.GGUFValueType.STRING)}
    rewritten(path, tmp_path / "a.gguf", stale | {"llama.context_length": (99, gguf.GGUFValueType.UINT32)})
    assert nf.load(tmp_path / "a.gguf").config["max_position_embeddings"] == 99
    rewritten(path, tmp_path / "b.gguf", stale | {"llama.rope.dimension_count": (16, gguf.GGUFValueType.UINT32)})
    assert "dimension_count = 16" in convert_checkpoint(tmp_path / "b.gguf", "bfloat16", tmp_path / "plain").notes[0]
    assert not (tmp_path / "plain/config.json").exists()


def test_the_tokenizer_is_written_and_survives_quantizing_a_gguf(llama, tmp_path):
    quantize_checkpoint(llama, "mxfp4", tmp_path / "first", dialect="gguf")
    reader = gguf.GGUFReader(tmp_path / "first/model.gguf")
    fields = {key: (each.contents(), *each.types) for key, each in reader.fields.items() if key[:3] in ("lla", "tok")}
    tokenizer = {key.rpartition(".")[2]: value for key, (value, *_) in fields.items() if key.startswith("tokenizer")}
    assert tokenizer.pop("tokens") == ["a", "b", "ab", "<s>", "<t>", *(f"[PAD{i}]" for i in range(5, 160))]
    assert tokenizer.pop("token_type") == [1, 1, 1, 3, 4, *[5] * 155]
    assert tokenizer == {
        **{"model": "gpt2", "pre": "gpt-2", "merges": ["a b"], "chat_template": "é"},
        **{"bos_token_id": 1, "eos_token_id": 3, "eot_token_id": 2, "padding_token_id": 0},
        **{"add_bos_token": False, "add_eos_token": False},
    }
    plain = they_write(tmp_path / "plain.gguf", they_read(tmp_path / "first"), "llama", fields)
    assert not quantize_checkpoint(plain, "mxfp4", tmp_path / "second", dialect="gguf").notes
    first, second = they_read(tmp_path / "first"), they_read(tmp_path / "second")
    assert first.keys() == second.keys() and all(np.array_equal(first[name], second[name]) for name in first)
    again = gguf.GGUFReader(tmp_path / "second/model.gguf").fields
    assert all(again[key].contents() == value for key, (value, *_) in fields.items())
    with pytest.raises(CheckpointError, match="already quantized"):
        quantize_checkpoint(tmp_path / "second", "nvfp4", tmp_path / "third")


@pytest.mark.parametrize(
    ("config", "tokenizer", "note"),
    [
        ({"model_type": "olmo2"}, {}, "cannot run this model as we write it: its architecture is 'olmo2'"),
        ({"hidden_act": "gelu"}, {}, "'gelu', not 'silu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, {}, "rope scaling is 'dynamic'"),
        ({"hidden_size": "128"}, {}, "hidden_size = '128'"),
        ({"num_hidden_layers": 3}, {}, "needs the tensor 'model.layers.2"),
        ({}, {"normalizer": {"type": "NFKC"}}, "normalizes or splits"),
        ({}, {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}}, "normalizes or splits"),
        ({}, {"model": {"type": "Unigram"}}, "Unigram model"),
        ({}, {"model": []}, "not understood"),
        ({}, {"post_processor": {"type": "BertProcessing"}}, "BertProcessing"),
        ({"vocab_size": 2}, {}, "distinct ids among the model's 2"),
    ],
)
def test_what_llama_cpp_would_not_run_is_refused_unless_it_is_for_us(tmp_path, config, tokenizer, note):
    tiny_models.save(source := tmp_path / "in", "llama")
    (source / "config.json").write_text(json.dumps({"model_type": "llama", **tiny_models.LLAMA, **config}))
    (source / "tokenizer.json").write_text(json.dumps(TOKENIZER | tokenizer))
    with pytest.raises(CheckpointError, match=rf"{note}.*loaders=\['narrowfloat'\]"):
        quantize_checkpoint(source, "mxfp4", tmp_path / "out", dialect="gguf")
    quantize_checkpoint(source, "mxfp4", tmp_path / "out", dialect="gguf", loaders="narrowfloat", exclude=TABLES)
    found = nf.load(tmp_path / "out")
    assert found.keys() == nf.load(source).keys() and found["model.embed_tokens.weight"].dtype == ml_dtypes.bfloat16


def test_heads_that_do_not_fit_the_rows_are_refused(tmp_path):
    config = {"model_type": "llama", **tiny_models.LLAMA, "num_key_value_heads": 3}
    with pytest.raises(CheckpointError, match="not that of 3 heads"):
        source = small_checkpoints.write(tmp_path / "in", config=config)
        quantize_checkpoint(source, "mxfp4", tmp_path / "out", dialect="gguf", loaders="narrowfloat")


def test_nvfp4_is_refused_where_llama_cpp_would_scale_a_bias(tmp_path):
    tiny_models.save(tmp_path / "in", "llama", mlp_bias=True)
    with pytest.raises(CheckpointError, match=r"to the bias too, in 'model\.layers\.0\.mlp\.down_proj"):
        quantize_checkpoint(tmp_path / "in", "nvfp4", tmp_path / "out", dialect="gguf")


def test_other_processes_write_a_split_model(llama, tmp_path):
    quantize_checkpoint(llama, "nvfp4", tmp_path / "whole", dialect="gguf")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        convert_checkpoint(tmp_path / "whole", "gguf", tmp_path / "split", max_shard_bytes=100_000, executor=pool)
    assert (tmp_path / "split/model-00003-of-00003.gguf").exists()
    whole, split = they_read(tmp_path / "whole"), they_read(tmp_path / "split")
    assert whole.keys() == split.keys() and all(np.array_equal(whole[name], split[name]) for name in whole)
    assert nf.load(tmp_path / "split").config == nf.load(tmp_path / "whole").config
