"""Tokenizers cross GGUF both ways with the ids that transformers gives, and fields that change weights are refused."""

import io
import json
import pickle
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import pytest
import sentencepiece
from huggingface_hub import snapshot_download
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, GenerationConfig
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

import narrowfloat as nf
from narrowfloat.checkpoints import inspect_checkpoint
from narrowfloat.checkpoints.containers import gguf as container
from narrowfloat.checkpoints.dialects.gguf import read as dialect
from narrowfloat.checkpoints.dialects.gguf import tokenizer as gguf_tokenizer
from narrowfloat.checkpoints.dialects.gguf.spec import Unsupported
from narrowfloat.checkpoints.sources.opening import open_source

PROSE = (Path(__file__).parents[3] / "LICENSE").read_text()
AWKWARD = "It's 1234567 o'clock, WE'RE  naïve:\tx=y/2;\n\n  LicensorWork 你好 🦙 (\"the\")...\r\n   42 end "
MARKED = "<s>the</s> the <unk>[INST]the <tool> the<|endoftext|>the<|user|> the<pad>the"
TEXTS = [AWKWARD, PROSE, MARKED, " the", "   the", ""]
TEMPLATE = "{{ bos_token }}{% for each in messages %}é {{ each.content }}{{ eos_token }}{% endfor %}"
CHAT = [{"role": "user", "content": AWKWARD}]
SIZE = 700
CONFIG = {"model_type": "llama", "vocab_size": SIZE + 20}
GPT2, LLAMA = {"tokenizer_class": "GPT2Tokenizer"}, {"tokenizer_class": "LlamaTokenizer"}


@cache
def trained_bpe():
    """Trained on text that is not split, it has merges across every boundary, so that a wrong split shows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    options = {"special_tokens": ["<unk>", "<s>", "</s>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    trainer = trainers.BpeTrainer(vocab_size=SIZE, show_progress=False, **options)
    tokenizer.train_from_iterator([*PROSE.splitlines(), *[AWKWARD] * 50], trainer)
    return tokenizer.to_str()


@cache
def trained_sentencepiece(**changes):
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    options |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True, "control_symbols": "[INST]"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=(model := io.BytesIO()),
        vocab_size=SIZE,
        num_threads=1,
        **options | changes,
    )
    return model.getvalue()


def write(folder, **documents):
    folder.mkdir(exist_ok=True)
    for name, document in ({"config": CONFIG} | documents).items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    return folder


def with_merges(folder, **documents):
    Tokenizer.from_str(trained_bpe()).model.save(str(write(folder, **documents)))
    return folder


def with_sentencepiece(folder, training=None, **documents):
    (write(folder, **documents) / "tokenizer.model").write_bytes(trained_sentencepiece(**training or {}))
    return folder


def fields_of(folder):
    extra_files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*.*")}
    return gguf_tokenizer.fields(extra_files, json.loads((folder / "config.json").read_text()))


def without_our_field(fields):
    return {key: value for key, value in fields.items() if key != gguf_tokenizer.ORIGINAL}


def embedded_files(path):
    return pickle.loads(pickle.dumps(dialect.read(open_source(path)).embedded_files))()


def extracted(folder, fields, config=CONFIG):
    """The folder that a GGUF file with these fields gives."""
    with container.Writer(path := folder.with_suffix(".gguf"), {}, fields):
        pass
    write(folder, config=config)
    for name, data in embedded_files(path).items():
        (folder / name).write_bytes(data)
    return folder


def they_write(path, fill, architecture="llama"):
    writer = gguf.GGUFWriter(path, architecture)
    fill(writer)
    writer.add_tensor("blk.0.ffn_up.weight", np.ones((2, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def assert_same_tokenizer(found, expected):
    found, expected = AutoTokenizer.from_pretrained(found), AutoTokenizer.from_pretrained(expected)
    assert found.get_vocab() == expected.get_vocab()
    assert (found.special_tokens_map, found.chat_template) == (expected.special_tokens_map, expected.chat_template)
    for text in TEXTS:
        assert found.encode(text) == (ids := expected.encode(text))
        assert found.decode(ids, skip_special_tokens=True) == expected.decode(ids, skip_special_tokens=True)
    if expected.chat_template:
        assert found.apply_chat_template(CHAT) == expected.apply_chat_template(CHAT)


def assert_crosses(source, tmp_path, texts=TEXTS):
    """Our own field gives the tokenizer back, and llama.cpp's fields alone give the same ids for `texts`."""
    fields, config = fields_of(source), json.loads((source / "config.json").read_text())
    assert_same_tokenizer(extracted(tmp_path / "ours", fields, config), source)
    found = AutoTokenizer.from_pretrained(extracted(tmp_path / "theirs", without_our_field(fields), config))
    expected = AutoTokenizer.from_pretrained(source)
    assert found(texts).input_ids == expected(texts).input_ids
    assert found.chat_template == expected.chat_template


DECLARED = {"added_tokens_decoder": {str(SIZE): {"content": "<tool>", "special": False}}}


@pytest.mark.parametrize(
    "documents",
    [
        {"tokenizer_config": GPT2},
        {"config": CONFIG | GPT2},
        {"tokenizer_config": GPT2 | DECLARED | {"bos_token": "<s>", "add_bos_token": True, "chat_template": TEMPLATE}},
        {"tokenizer_config": GPT2 | {"bos_token": None, "eos_token": "</s>", "add_eos_token": True}},
        {"tokenizer_config": GPT2 | {"additional_special_tokens": ["<|user|>"], "tool_token": "<tool>"}},
        {"tokenizer_config": GPT2 | DECLARED, "special_tokens_map": {"eos_token": "</s>"}},
        {
            "tokenizer_config": {"tokenizer_class": "GPT2TokenizerFast", "eos_token": "<s>"},
            "special_tokens_map": {"eos_token": {"content": "</s>"}, "additional_special_tokens": ["<|user|>"]},
            "added_tokens": {"<pad>": SIZE + 1, "<tool>": SIZE},
        },
    ],
)
def test_a_vocabulary_with_merges(tmp_path, documents):
    assert_crosses(with_merges(tmp_path / "in", **documents), tmp_path)


# llama.cpp puts a space before every run of text. Metaspace may leave it out after a special token or before a space.
UNMARKED = [AWKWARD, PROSE.strip(), ""]


@pytest.mark.parametrize(
    ("training", "documents", "texts"),
    [
        ({}, {}, TEXTS),
        ({}, {"tokenizer_config": {"add_bos_token": True, "legacy": False}}, UNMARKED),
        ({"add_dummy_prefix": False}, {}, TEXTS),
        ({}, {"tokenizer_config": LLAMA | DECLARED, "config": CONFIG | {"model_type": "mistral"}}, TEXTS),
        ({}, {"tokenizer_config": LLAMA}, UNMARKED),
        (
            {},
            {"tokenizer_config": LLAMA | {"add_bos_token": True, "legacy": True, "chat_template": TEMPLATE}},
            UNMARKED,
        ),
        ({}, {"tokenizer_config": LLAMA | {"add_prefix_space": False, "additional_special_tokens": []}}, TEXTS),
        ({"user_defined_symbols": "<tool>"}, {"tokenizer_config": LLAMA | {"add_prefix_space": False}}, TEXTS),
        (
            {"remove_extra_whitespaces": True},
            {"tokenizer_config": LLAMA, "added_tokens": {"<pad>": SIZE}, "special_tokens_map": {"pad_token": "<pad>"}},
            UNMARKED,
        ),
    ],
)
def test_a_sentencepiece_model(tmp_path, training, documents, texts):
    assert_crosses(with_sentencepiece(tmp_path / "in", training, **documents), tmp_path, texts)


def split(pattern):
    return [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]


PRE_TOKENIZERS = {
    "gpt-2": [pre_tokenizers.ByteLevel(False)],
    "smollm": [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)],
    "llama-bpe": split(TikTokenConverter().pattern),
    "smaug-bpe": split(TikTokenConverter().pattern),
    "qwen2": split(PRETOKENIZE_REGEX),
    "tekken": split(gguf_tokenizer._TEKKEN),
    "gpt-4o": split(gguf_tokenizer._O200K),
}


def with_tokenizer_json(folder, name="gpt-2", **documents):
    tokenizer = Tokenizer.from_str(trained_bpe())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(PRE_TOKENIZERS[name])
    tokenizer.model.ignore_merges = name in ("llama-bpe", "tekken")
    if name in ("llama-bpe", "qwen2"):
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_tokens(["<tool>"])
    return write(folder, tokenizer=json.loads(tokenizer.to_str()), **documents)


@pytest.mark.parametrize("name", dict.fromkeys(gguf_tokenizer.PRE_TOKENIZERS.values()))
def test_every_pre_tokenizer(tmp_path, name):
    templates = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": "tools"}]
    settings = {"eos_token": "</s>", "pad_token": "<pad>", "chat_template": templates}
    source = with_tokenizer_json(tmp_path / "in", name, tokenizer_config=settings, config=CONFIG | {"bos_token_id": 80})
    assert fields_of(source)["tokenizer.ggml.pre"] == name
    assert_crosses(source, tmp_path)


@pytest.mark.parametrize("left_out", ["tokenizer.json", "merges.txt"])
def test_a_published_tokenizer(tmp_path, left_out):
    published = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "merges.txt"])
    source = shutil.copytree(published, tmp_path / "in", ignore=shutil.ignore_patterns(left_out, "*.safetensors"))
    # AutoTokenizer puts GPT-2's pre-tokenizer in the place of this model's own, which differs at spaces before digits.
    assert_crosses(source, tmp_path, [" ".join(PROSE.split()), MARKED, "<|im_start|>user\n1234<|im_end|>"])
    if left_out != "tokenizer.json":
        expected = Tokenizer.from_file(f"{published}/tokenizer.json").encode(AWKWARD).ids
        assert AutoTokenizer.from_pretrained(tmp_path / "theirs").encode(AWKWARD) == expected
    assert GenerationConfig.from_pretrained(tmp_path / "ours") == GenerationConfig.from_pretrained(published)


def test_every_end_token_is_kept(tmp_path):
    settings = {"eos_token": "</s>", "additional_special_tokens": ["<|im_end|>"]}
    generation = {"eos_token_id": [SIZE + 1, 1, 0], "do_sample": True, "temperature": 0.5}
    fields = fields_of(with_tokenizer_json(tmp_path / "in", tokenizer_config=settings, generation_config=generation))
    ours = GenerationConfig.from_pretrained(extracted(tmp_path / "ours", fields))
    theirs = GenerationConfig.from_pretrained(extracted(tmp_path / "theirs", without_our_field(fields)))
    assert sorted(ours.eos_token_id) == sorted(theirs.eos_token_id) == [0, 1, 2, SIZE + 1]
    assert ours.temperature == 0.5


def test_fields_that_a_tool_has_edited_win_over_ours(tmp_path):
    fields = fields_of(with_tokenizer_json(tmp_path / "in", tokenizer_config={"eos_token": "</s>"}))
    edited = fields | {"tokenizer.ggml.eos_token_id": np.uint32(1), "tokenizer.chat_template": "new"}
    found = AutoTokenizer.from_pretrained(extracted(tmp_path / "out", edited))
    assert (found.eos_token, found.chat_template) == ("<s>", "new")
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == 1


def test_sentencepiece_fields_that_the_gguf_package_writes(tmp_path):
    """As in Llama 2, the runs of spaces share the worst score."""
    model = ModelProto.FromString(trained_sentencepiece())
    for piece in model.pieces:
        if len(piece.piece) > 1 and not piece.piece.strip("▁"):
            piece.score = -1e9

    def fill(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list([piece.piece for piece in model.pieces])
        writer.add_token_scores([piece.score for piece in model.pieces])
        writer.add_token_types([piece.type for piece in model.pieces])

    for name, data in embedded_files(they_write(tmp_path / "a.gguf", fill)).items():
        (write(tmp_path / "out") / name).write_bytes(data)
    found = AutoTokenizer.from_pretrained(tmp_path / "out")
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
    for text in [AWKWARD, PROSE, *(" " * count + "the" for count in range(40))]:
        assert found.encode(text) == expected.encode(text, add_bos=True)
        assert found.decode(found.encode(text), skip_special_tokens=True) == text


@pytest.mark.parametrize(
    ("make", "arguments", "reason"),
    [
        (write, {}, "no tokenizer.json, no tokenizer.model"),
        (with_merges, {}, '"tokenizer_class": "GPT2Tokenizer"'),
        (with_merges, {"tokenizer_config": {"tokenizer_class": "Qwen2Tokenizer"}}, "as Qwen2Tokenizer does"),
        (with_merges, {"tokenizer_config": GPT2 | {"add_prefix_space": True}}, "normalizes or splits"),
        (with_merges, {"tokenizer_config": GPT2 | {"auto_map": {"AutoTokenizer": ["a.B", None]}}}, "own code"),
        (with_merges, {"tokenizer_config": GPT2, "added_tokens": {"<tool>": SIZE + 3}}, "both the ids"),
        (with_merges, {"tokenizer_config": GPT2 | {"eos_token": {"content": "</s>", "rstrip": True}}}, "has rstrip"),
        (with_sentencepiece, {"training": {"model_type": "unigram", "hard_vocab_limit": False}}, "not a BPE model"),
        (with_sentencepiece, {"training": {"byte_fallback": False}, "tokenizer_config": LLAMA}, "byte fallback"),
        (with_sentencepiece, {"training": {"remove_extra_whitespaces": True}}, "normalizes text"),
        (with_sentencepiece, {"training": {"user_defined_symbols": "<tool>"}}, "own symbol '<tool>'"),
        (with_tokenizer_json, {"generation_config": {"eos_token_id": [0, 1, 2, 3]}}, "only three"),
    ],
)
def test_what_llama_cpp_may_tokenize_differently_is_not_written(tmp_path, make, arguments, reason):
    with pytest.raises(Unsupported, match=reason):
        fields_of(make(tmp_path / "in", **arguments))


def test_a_tokenizer_model_that_cannot_be_read(tmp_path, monkeypatch):
    (write(tmp_path) / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")
    with pytest.raises(Unsupported, match=r"tokenizer\.model is not a"):
        fields_of(tmp_path)
    monkeypatch.setitem(sys.modules, "sentencepiece.sentencepiece_model_pb2", None)
    with pytest.raises(Unsupported, match="pip install sentencepiece protobuf"):
        fields_of(tmp_path)


@pytest.mark.parametrize(
    ("make", "changes", "reason"),
    [
        (with_tokenizer_json, {"model": "bert"}, "its model is 'bert'"),
        (with_tokenizer_json, {"pre": "default"}, "its pre-tokenizer is 'default'"),
        (with_tokenizer_json, {"merges": ["a nothing"]}, "its merge 'a nothing'"),
        (with_tokenizer_json, {"tokens": ["a"] * (SIZE + 20)}, "the token 'a' twice"),
        (with_tokenizer_json, {"token_type": np.ones(3, np.int32)}, "3 token types"),
        (with_tokenizer_json, {"tokens": np.uint32(3)}, "not understood"),
        (with_sentencepiece, {"scores": np.full(SIZE + 20, -1000, np.float32)}, "have the same score"),
        (with_sentencepiece, {"remove_extra_whitespaces": np.True_}, "remove_extra_whitespaces"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_only_when_asked_for(tmp_path, make, changes, reason):
    fields = fields_of(make(tmp_path / "in")) | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    with pytest.raises(nf.CheckpointError, match=reason):
        extracted(tmp_path / "out", fields)
    assert not nf.load(tmp_path / "out.gguf")


def test_a_file_without_a_tokenizer_gives_no_files(tmp_path):
    assert embedded_files(they_write(tmp_path / "a.gguf", lambda writer: writer.add_tokenizer_model("none"))) == {}


def test_neither_way_needs_a_framework(tmp_path):
    folders = with_sentencepiece(tmp_path / "a"), with_merges(tmp_path / "b", tokenizer_config=GPT2)
    program = f"""
import sys
from pathlib import Path
sys.modules.update(torch=None, transformers=None, tokenizers=None)
from narrowfloat.checkpoints.containers import gguf
from narrowfloat.checkpoints.dialects.gguf import tokenizer as gguf_tokenizer
from narrowfloat.checkpoints.dialects.gguf import tokenizer_files
for folder in map(Path, sys.argv[1:]):
    fields = gguf_tokenizer.fields({{path.name: path for path in folder.iterdir()}}, {CONFIG})
    with gguf.Writer(path := folder / "model.gguf", {{}}, fields):
        pass
    assert "tokenizer.json" in tokenizer_files.files(path, gguf.read(path).fields)
"""
    subprocess.run([sys.executable, "-c", program, *folders], check=True)


@pytest.mark.parametrize(
    ("architecture", "fill", "message"),
    [
        ("llama", lambda writer: writer.add_uint32("prism.hadamard.block_size", 32), r"prism\.hadamard\.block_size"),
        ("llama", lambda writer: writer.add_type("adapter"), "is a LoRA adapter"),
        ("llama", lambda writer: writer.add_string("adapter.type", "lora"), "is a LoRA adapter"),
        ("llama", lambda writer: writer.add_type("imatrix"), "is an importance matrix"),
        ("controlvector", lambda writer: None, "is a control vector"),
        ("llama", lambda writer: writer.add_array("other.folded", ["blk.0.ffn_up.weight"]), r"other\.folded"),
        ("flux", lambda writer: writer.add_array("comfy.gguf.orig_shape.blk.0.ffn_up.weight", [8, 8]), "orig_shape"),
    ],
)
def test_fields_that_change_what_tensors_mean_are_refused(tmp_path, architecture, fill, message):
    path = they_write(tmp_path / "a.gguf", fill, architecture)
    with pytest.raises(nf.CheckpointError, match=f"{message}.*dialect='plain'"):
        nf.load(path)
    assert (nf.load(path, dialect="plain")["blk.0.ffn_up.weight"] == 1).all()
    assert [each["name"] for each in inspect_checkpoint(path)["tensors"]] == ["blk.0.ffn_up.weight"]


def test_other_fields_are_no_obstacle(tmp_path):
    def fill(writer):
        writer.add_string("publisher.quantized_on", "a laptop")
        writer.add_array("general.tensor_extra.name", ["blk.0.ffn_up.weight"])

    assert len(nf.load(they_write(tmp_path / "a.gguf", fill))) == 1


@pytest.mark.parametrize("is_causal", [True, False])
def test_only_a_causal_llama_gets_a_config(tmp_path, is_causal):
    def fill(writer):
        for add in (writer.add_embedding_length, writer.add_feed_forward_length, writer.add_context_length):
            add(32)
        writer.add_block_count(1)
        writer.add_head_count(1)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_causal_attention(is_causal)
        writer.add_tensor("token_embd.weight", np.ones((2, 32), np.float32))

    assert (nf.load(they_write(tmp_path / "a.gguf", fill)).config is not None) == is_causal
