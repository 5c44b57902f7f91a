"""llama.cpp runs what we write, and we read what it writes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import gguf_models
import numpy as np
import pytest
import sentencepiece
import tiny_models
import torch
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX
from transformers.tokenization_utils_base import generate_merges

import narrowfloat as nf
from narrowfloat.checkpoints import compare_checkpoints, convert_checkpoint, quantize_checkpoint
from narrowfloat.checkpoints.containers import gguf as container
from narrowfloat.checkpoints.dialects.gguf import tokenizer as gguf_tokenizer
from narrowfloat.checkpoints.dialects.gguf import tokenizer_files

PROSE = (Path(__file__).parents[2] / "LICENSE").read_text()
AWKWARD = "It's 1234567 o'clock, WE'RE  naïve:\tx=y/2;\n\n  LicensorWork 你好 🦙 (\"the\")...\r\n end "
PROMPT = " ".join(PROSE.split()[:120])
LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 256}
VOCABULARY = 704


def run(program, *arguments, text=""):
    found = shutil.which(program, path=os.pathsep.join([str(Path(sys.prefix) / "llama/bin"), os.environ["PATH"]]))
    assert found, f"{program} is not installed; conda-forge has it in llama.cpp"
    result = subprocess.run([found, *map(str, arguments)], input=text.encode(), capture_output=True, timeout=600)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return result.stdout.decode(errors="replace")


def first_file(folder):
    return min(folder.glob("*.gguf"))


def their_tokens(folder, text):
    return json.loads(run("llama-tokenize", "-m", first_file(folder), "--ids", "--stdin", "--no-escape", text=text))


def agreement(path, tmp_path, original=None, prompt=PROMPT):
    """The SQNR of llama.cpp's last logits against those of transformers on our reading of the same file.

    llama.cpp rounds activations to 8 bits, so they are not equal. If an `original` is given, it is expanded and run
    instead, so that our reader has no part in the result.
    """
    tmp_path.mkdir(exist_ok=True)
    options = "--save-logits", "--logits-output-dir", tmp_path / "logits", "-c", 1024, "-t", 2
    run("llama-debug", "-m", path, "-p", prompt, *options)
    (tokens,) = (tmp_path / "logits").glob("*-tokens.bin")
    theirs = np.fromfile(str(tokens).replace("-tokens", ""), np.float32)
    convert_checkpoint(original or path, "float32", tmp_path / "plain", loaders="narrowfloat")
    with torch.no_grad():
        model = tiny_models.load(AutoModelForCausalLM, tmp_path / "plain")
        ours = model(torch.from_numpy(np.fromfile(tokens, np.int32))[None]).logits[0, -1].numpy()
    return 10 * np.log10(ours.var() / (ours - theirs).var())


def byte_level(*splits, use_regex=False, ignore_merges=False):
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=700, special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=alphabet)
    # Trained on text that is not split, it has merges across every boundary, so that a wrong split shows.
    tokenizer.train_from_iterator([*PROSE.splitlines(), *[AWKWARD] * 50], trainer)
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, last])
    return tokenizer


def split(pattern):
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def tiny_llama(folder, tokenizer, **changes):
    """With weights large enough for attention to matter, and norms and biases that are not neutral."""
    model = tiny_models.build("llama", vocab_size=VOCABULARY, max_position_embeddings=2048, **changes)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in name), 0.3 if parameter.ndim == 1 else 0.1)
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def smol():
    names = ["*.json", "model.safetensors"]
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=names)


@pytest.mark.parametrize(("scheme", "max_bytes"), [("mxfp4", 10**9), ("nvfp4", 70_000_000)])
def test_a_real_model_runs(smol, tmp_path, scheme, max_bytes):
    out = tmp_path / "gguf"
    assert not quantize_checkpoint(smol, scheme, out, dialect="gguf", max_shard_bytes=max_bytes).notes
    text = f"<|im_start|>user\n{AWKWARD}<|im_end|>{PROSE}"
    # Not AutoTokenizer, which puts GPT-2's pre-tokenizer in the place of this model's own.
    assert their_tokens(out, text) == Tokenizer.from_file(f"{smol}/tokenizer.json").encode(text).ids
    options = "-n", 12, "--temp", 0, "--single-turn", "--jinja", "-c", 256, "-t", 2
    assert "Paris" in run("llama-completion", "-m", first_file(out), "-p", "What is the capital of France?", *options)
    assert agreement(first_file(out), tmp_path) > 30


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize(
    ("changes", "include"),
    [
        ({}, ["lm_head"]),
        ({"rope_parameters": LLAMA3, "tie_word_embeddings": True}, []),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e3, "factor": 4.0}, "head_dim": 64}, []),
        ({"attention_bias": True}, []),
    ],
)
def test_variants_compute_the_same(tmp_path, scheme, changes, include):
    source = tiny_llama(tmp_path / "in", byte_level(use_regex=True), **changes)
    assert not quantize_checkpoint(source, scheme, tmp_path / "gguf", dialect="gguf", include=include).notes
    assert agreement(first_file(tmp_path / "gguf"), tmp_path) > 35


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("variant", gguf_models.VARIANTS)
def test_each_family_computes_the_same(tmp_path, variant, scheme):
    source = gguf_models.save(tmp_path / "in", variant, vocab_size=VOCABULARY)
    byte_level(use_regex=True).save(str(source / "tokenizer.json"))
    layers = {}
    if "ignores NVFP4's" in " ".join(quantize_checkpoint(source, scheme, tmp_path / "gguf", dialect="gguf").notes):
        quantize_checkpoint(source, scheme, tmp_path / "later", dialect="gguf", loaders="narrowfloat")
        assert not agreement(first_file(tmp_path / "later"), tmp_path) > 10  # it may be NaN
        layers = {"mlp": "mxfp4"}
    quantize_checkpoint(source, scheme, tmp_path / "ours", dialect="narrowfloat", layers=layers)
    # Where two experts nearly tie, rounding may route a token to the other one. So a mixture gets a second prompt.
    prompts = [PROMPT, PROMPT[:-50]] if "expert" in " ".join(nf.load(source)) else [PROMPT]
    path, ours = first_file(tmp_path / "gguf"), tmp_path / "ours"
    assert any(agreement(path, tmp_path / str(len(each)), ours, each) > 30 for each in prompts)


def test_llama_cpp_scales_the_biases_of_an_mlp_which_is_why_nvfp4_is_refused_there(tmp_path):
    source = tiny_llama(tmp_path / "in", byte_level(use_regex=True), mlp_bias=True)
    quantize_checkpoint(source, "mxfp4", tmp_path / "mx", dialect="gguf")
    assert agreement(first_file(tmp_path / "mx"), tmp_path / "mx") > 35
    with pytest.raises(nf.CheckpointError, match="tensor scale to the bias"):
        quantize_checkpoint(source, "nvfp4", tmp_path / "nv", dialect="gguf")
    quantize_checkpoint(source, "nvfp4", tmp_path / "nv", dialect="gguf", loaders=["narrowfloat"])
    assert agreement(first_file(tmp_path / "nv"), tmp_path / "nv") < 10


def sentence_pieces(folder, is_legacy):
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    options["remove_extra_whitespaces"] = False
    lines = iter(PROSE.splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_prefix=folder / "sp", vocab_size=700, **options
    )
    trained = sentencepiece.SentencePieceProcessor(str(folder / "sp.model"))
    ids = {trained.id_to_piece(number): number for number in range(700)}
    merges = generate_merges(ids, {piece: trained.get_score(number) for piece, number in ids.items()})
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    if is_legacy:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return tokenizer


TOKENIZERS = {
    "gpt-2": lambda _: byte_level(use_regex=True),
    "smollm": lambda _: byte_level(pre_tokenizers.Digits(True), use_regex=True),
    "llama-bpe": lambda _: byte_level(split(TikTokenConverter().pattern), ignore_merges=True),
    "smaug-bpe": lambda _: byte_level(split(TikTokenConverter().pattern)),
    "qwen2": lambda _: byte_level(split(PRETOKENIZE_REGEX)),
    "tekken": lambda _: byte_level(split(gguf_tokenizer._TEKKEN), ignore_merges=True),
    "gpt-4o": lambda _: byte_level(split(gguf_tokenizer._O200K)),
    "SentencePiece": lambda folder: sentence_pieces(folder, True),
    "Metaspace": lambda folder: sentence_pieces(folder, False),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_the_tokens_are_the_same(tmp_path, kind):
    tokenizer = TOKENIZERS[kind](tmp_path)
    if kind in ("llama-bpe", "qwen2", "SentencePiece"):
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    source = tiny_llama(tmp_path / "in", tokenizer)
    assert not quantize_checkpoint(source, "mxfp4", tmp_path / "gguf", dialect="gguf").notes
    text = AWKWARD + PROSE + "</s>" + ("" if kind == "Metaspace" else "more")
    assert their_tokens(tmp_path / "gguf", text) == tokenizer.encode(text).ids


def like_qwen(folder):
    tokenizer = TOKENIZERS["qwen2"](folder)
    tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def like_gemma(folder):
    tokenizer = sentence_pieces(folder, True)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("\n\n", "<start_of_turn>")])
    return tokenizer


def like_phi3(folder):
    tokenizer = sentence_pieces(folder, True)
    tokenizer.add_special_tokens(["<|endoftext|>", *(AddedToken(text, rstrip=True) for text in ("</s>", "<|user|>"))])
    return tokenizer


def like_phi4(_):
    return byte_level(pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "removed", invert=True))


@pytest.mark.parametrize("make", [like_qwen, like_gemma, like_phi3, like_phi4])
def test_the_families_own_tokenizers_give_the_same_tokens(tmp_path, make):
    source = tiny_llama(tmp_path / "in", tokenizer := make(tmp_path))
    quantize_checkpoint(source, "mxfp4", tmp_path / "gguf", dialect="gguf")
    text = f"{AWKWARD}<|user|>\n  Hello<start_of_turn> you</s> {PROSE}<|endoftext|> end"
    assert their_tokens(tmp_path / "gguf", text) == tokenizer.encode(text).ids


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "LlamaTokenizer", "PreTrainedTokenizerFast"])
def test_older_tokenizer_files_give_the_tokens_of_transformers(tmp_path, name):
    source = tiny_llama(tmp_path / "in", tokenizer := byte_level(use_regex=True))
    (source / "tokenizer.json").unlink()
    if name == "GPT2Tokenizer":
        tokenizer.model.save(str(source))
    else:
        sentence_pieces(tmp_path, True)
        shutil.copy(tmp_path / "sp.model", source / "tokenizer.model")
    settings = {"tokenizer_class": name, "bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    (source / "added_tokens.json").write_text(json.dumps({"<tool>": 700}))
    quantize_checkpoint(source, "mxfp4", tmp_path / "gguf", dialect="gguf")
    text = AWKWARD + PROSE + "<tool></s>"
    assert their_tokens(tmp_path / "gguf", text) == AutoTokenizer.from_pretrained(source).encode(text)


@pytest.mark.parametrize("kind", [*TOKENIZERS, *tokenizer_files.ALIASES])
def test_the_files_that_we_make_from_its_fields_give_its_tokens(tmp_path, kind):
    source = tiny_llama(tmp_path / "in", TOKENIZERS[tokenizer_files.ALIASES.get(kind, kind)](tmp_path))
    config = json.loads((source / "config.json").read_text())
    fields = gguf_tokenizer.fields({"tokenizer.json": source / "tokenizer.json"}, config)
    del fields[gguf_tokenizer.ORIGINAL], fields["tokenizer.ggml.add_bos_token"]  # so that its defaults apply
    if kind in tokenizer_files.ALIASES:
        fields["tokenizer.ggml.pre"] = kind
    with container.Writer(path := tmp_path / "model.gguf", {}, {"general.architecture": "llama", **fields}):
        pass
    for name, data in tokenizer_files.files(path, container.read(path).fields).items():
        (source / name).write_bytes(data)
    text = f" {AWKWARD}{PROSE}</s>more<s> and more"
    assert their_tokens(tmp_path, text) == AutoTokenizer.from_pretrained(source).encode(text)


def test_a_model_without_a_tokenizer_and_one_with_input_scales_load(tmp_path):
    source = tiny_llama(tmp_path / "in", byte_level(use_regex=True))
    (source / "tokenizer.json").unlink()
    quantize_checkpoint(source, "nvfp4", tmp_path / "ours", dialect="narrowfloat")
    module = "model.layers.0.mlp.up_proj"
    calibration = {"version": "1.0", "activations": {f"{module}.weight": "nvfp4"}, "kv_cache": None}
    calibration["scales"] = {f"{module}.input_scale": {"form": "divisor", "values": 4.0}}
    (tmp_path / "ours/narrowfloat_calibration.json").write_text(json.dumps(calibration))
    (note,) = convert_checkpoint(tmp_path / "ours", "gguf", tmp_path / "gguf").notes
    assert "only on token ids" in note and nf.load(tmp_path / "gguf")[f"{module}.input_scale"] == 0.25
    run("llama-bench", "-m", first_file(tmp_path / "gguf"), "-p", 4, "-n", 0, "-r", 1, "-t", 1)


def test_we_read_what_llama_quantize_and_gguf_split_write(tmp_path):
    source = tiny_llama(tmp_path / "in", byte_level(use_regex=True), rope_parameters=LLAMA3)
    quantize_checkpoint(source, "nvfp4", tmp_path / "ours", dialect="gguf")
    run("llama-gguf-split", "--split-max-tensors", 5, first_file(tmp_path / "ours"), tmp_path / "part")
    assert all(each.sqnr == np.inf for each in compare_checkpoints(tmp_path / "ours", first_file(tmp_path)).tensors)

    quantize_checkpoint(source, "mxfp4", tmp_path / "one", dialect="gguf", exclude=["layers.0"])
    types = "--tensor-type", "attn=mxfp4", "--tensor-type", "ffn=nvfp4", "--token-embedding-type", "bf16"
    types += "--output-tensor-type", "bf16"
    run("llama-quantize", "--allow-requantize", *types, first_file(tmp_path / "one"), tmp_path / "q.gguf", "Q8_0", 1)
    ours, theirs = (
        nf.load(tmp_path / "q.gguf"),
        {each.name: each for each in gguf.GGUFReader(tmp_path / "q.gguf").tensors},
    )
    for name, stored, scheme in (("self_attn.v_proj", "attn_v", nf.mxfp4), ("mlp.up_proj", "ffn_up", nf.nvfp4)):
        weight, tensor = ours[f"model.layers.0.{name}.weight"], theirs[f"blk.0.{stored}.weight"]
        assert weight.scheme == scheme
        assert np.array_equal(nf.dequantize(weight, "float32"), gguf.dequantize(tensor.data, tensor.tensor_type))
    assert min(each.sqnr for each in compare_checkpoints(source, tmp_path / "q.gguf").tensors) > 15
    assert agreement(tmp_path / "q.gguf", tmp_path) > 35
