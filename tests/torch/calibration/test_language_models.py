"""`quantize_checkpoint(calibrate=True)`, with the real calibrator."""

import json
import signal
import subprocess
import sys

import pytest
import tiny_models
import torch
from decoding_support import make_tokenizer
from safetensors.torch import load_file, save_file

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.checkpoints import quantize_checkpoint
from narrowfloat.checkpoints.loading import open_checkpoint
from narrowfloat.checkpoints.pipeline.calibration.interface import CalibrationSettings, open_calibrator
from narrowfloat.torch.calibration.blocks import Blocks
from narrowfloat.torch.calibration.language_models import memory

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CHATS = "{% for m in messages %}<s>[{{ m.role }}]{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    tiny_models.save(folder := tmp_path_factory.mktemp("llama"), "llama")
    make_tokenizer(chat_template=CHATS).save_pretrained(folder)
    return folder


def calibrate(source, output, scheme="nvfp4", **options):
    return quantize_checkpoint(source, scheme, output, **{"calibrate": True, "calibration_tokens": 1024} | options)


def text_of(source, folder, **settings):
    folder.mkdir(exist_ok=True)
    return open_calibrator(open_checkpoint(source), CalibrationSettings(folder, tokens=1024, **settings)).text()


def weight_bytes(report):
    return (report.output / "model.safetensors").read_bytes()


@torch.no_grad()
def divergence(original, quantized, tokens):
    p, q = (each(input_ids=tokens).logits.double().log_softmax(-1) for each in (original, quantized))
    return float((p.exp() * (p - q)).sum(-1).mean())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model_type", "scheme"),
    [("llama", "nvfp4"), ("gpt2", "mxfp4"), ("mixtral", "nvfp4"), ("gpt_oss", "mxfp4"), ("gemma3", "fp8_row")],
)
def test_the_written_model_is_as_close_as_reported(tmp_path, model_type, scheme, device):
    original = tiny_models.save(source := tmp_path / "source", model_type, torch.float32)
    report = calibrate(source, tmp_path / "calibrated", scheme, dialect="narrowfloat", device=device)
    quantize_checkpoint(source, scheme, tmp_path / "nearest", dialect="narrowfloat")
    held_out = text_of(source, tmp_path / "text", device=device).held_out
    for name in ("calibrated", "nearest"):
        measured = divergence(original, nft.from_pretrained(tmp_path / name), held_out)
        assert measured == pytest.approx(getattr(report.calibration, name).kl, rel=0.1 if device == "cuda" else 0.01)
    assert report.calibration.calibrated.kl < 0.85 * report.calibration.nearest.kl
    assert any("vision_tower" in note or "projector" in note for note in report.notes) == (model_type == "gemma3")


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
@pytest.mark.parametrize("device", DEVICES)
def test_the_seed_decides_the_bytes(tmp_path, model_type, device):
    tiny_models.save(source := tmp_path / "source", model_type)
    options = {"dialect": "narrowfloat", "activations": "nvfp4", "device": device}
    state = torch.get_rng_state()
    first, again, other = (calibrate(source, tmp_path / str(n), seed=n // 2, **options) for n in range(3))
    assert weight_bytes(first) == weight_bytes(again) != weight_bytes(other)
    assert torch.equal(state, torch.get_rng_state())


def test_static_scales_cover_what_the_model_computes(llama, tmp_path):
    report = calibrate(llama, tmp_path / "out", activations="nvfp4", kv_cache="fp8", dialect="narrowfloat")
    model, written, largest = nft.from_pretrained(llama, dtype="float32"), nf.load(report.output), {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(lambda _, x, name=name: largest.update({name: x[0].abs().max().item()}))
    cache = model(text_of(llama, tmp_path / "text").calibration, use_cache=True).past_key_values
    for name, amax in largest.items():
        assert 1.49 < float(written[f"{name}.input_scale"].item()) * 6 * 448 / amax < 2
    for index, layer in enumerate(cache.layers):
        for kind, values in (("k", layer.keys), ("v", layer.values)):
            scale = float(written[f"model.layers.{index}.self_attn.{kind}_scale"].item())
            assert scale * 448 == pytest.approx(1.5 * values.abs().max().item(), rel=0.01)


def test_a_budget_goes_to_the_sensitive_layers(tmp_path):
    model = tiny_models.build("llama")
    model.model.layers[1].mlp.down_proj.weight.data *= 20
    model.model.layers[1].self_attn.o_proj.weight.data *= 0.01
    model.save_pretrained(tmp_path / "source")
    report = calibrate(tmp_path / "source", tmp_path / "out", bits=5.2)
    schemes = {tensor.name: tensor.scheme for tensor in report.tensors}
    assert schemes["model.layers.1.mlp.down_proj.weight"] != "nvfp4"
    assert schemes["model.layers.1.self_attn.o_proj.weight"] == "nvfp4"


KILLED = """
import os, signal, sys
from narrowfloat.checkpoints import quantize_checkpoint
def progress(stage, done, total):
    if (stage, done) == ("Calibrating blocks", 1):
        os.kill(os.getpid(), signal.SIGKILL)
quantize_checkpoint(sys.argv[1], "nvfp4", sys.argv[2], calibrate=True, calibration_tokens=1024, stage_progress=progress)
"""


def test_it_carries_on_after_a_kill(llama, tmp_path, monkeypatch):
    expected = weight_bytes(calibrate(llama, tmp_path / "whole"))
    assert subprocess.run([sys.executable, "-c", KILLED, llama, tmp_path / "out"]).returncode == -signal.SIGKILL
    factored, cholesky, stages = [], torch.linalg.cholesky_ex, set()
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda matrix: factored.append(1) or cholesky(matrix))
    report = calibrate(llama, tmp_path / "out", stage_progress=lambda stage, *_: stages.add(stage))
    assert weight_bytes(report) == expected
    assert len(factored) == 4 and not stages & {"Writing text", "Taking gradients"}  # the second block's inputs alone
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "whole"]


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_that_does_not_fit_has_one_block_loaded_at_a_time(tmp_path, monkeypatch, device):
    tiny_models.save(tmp_path / "source", "mixtral", num_hidden_layers=3)
    plan_sizes, enter, counts = memory.plan_sizes, Blocks.enter, []

    def counting(self, block, **options):
        enter(self, block, **options)
        counts.append(sum(any(each.ndim > 1 and any(each.stride()) for each in b.parameters()) for b in self.modules))

    whole = calibrate(tmp_path / "source", tmp_path / "whole", dialect="narrowfloat", device=device)
    monkeypatch.setattr(memory, "plan_sizes", lambda *arguments: plan_sizes(*arguments)._replace(fits_whole=False))
    monkeypatch.setattr(Blocks, "enter", counting)
    streamed = calibrate(tmp_path / "source", tmp_path / "streamed", dialect="narrowfloat", device=device)
    assert set(counts) == {1} and weight_bytes(streamed) == weight_bytes(whole)


def test_too_little_memory_is_refused_early_with_a_remedy_that_works(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_capacity", lambda device: 100e6)
    stages = []
    with pytest.raises(
        nf.UnavailableError, match=r"too little memory: it needs about .* calibration_tokens=\d+"
    ) as error:
        calibrate(llama, tmp_path / "out", calibration_tokens=None, stage_progress=lambda *step: stages.append(step))
    assert not stages and not any(tmp_path.iterdir())
    tokens = int(error.value.remedy.partition("calibration_tokens=")[2].partition(",")[0])
    assert calibrate(llama, tmp_path / "out", calibration_tokens=tokens).calibration.tokens == tokens


@pytest.mark.parametrize(
    ("name", "where"),
    [
        ("model.layers.1.post_attention_layernorm.weight", "the input of model.layers.1.mlp.gate_proj"),
        ("lm_head.weight", "the model's output"),
    ],
)
def test_a_non_finite_activation_is_refused_early_with_its_cause(tmp_path, name, where):
    model, stages = tiny_models.build("llama"), []
    model.get_parameter(name).data.view(-1)[3] = torch.inf
    model.save_pretrained(tmp_path / "source")
    with pytest.raises(nf.CheckpointError, match=f"{where} holds NaN.*so does the tensor '{name}'"):
        calibrate(tmp_path / "source", tmp_path / "out", stage_progress=lambda *step: stages.append(step))
    assert not stages and [path.name for path in tmp_path.iterdir()] == ["source"]


def test_a_tied_head_that_is_stored_too_is_a_weight_of_its_own(tmp_path):
    original = tiny_models.save(source := tmp_path / "source", "qwen3", torch.float32, tie_word_embeddings=True)
    tensors = {name: each.clone() for name, each in original.state_dict().items()}
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    with torch.inference_mode():  # which must not keep it from taking gradients
        report = calibrate(source, tmp_path / "out", include=["lm_head"], dialect="narrowfloat")
    measured = divergence(original, nft.from_pretrained(report.output), text_of(source, tmp_path / "text").held_out)
    assert measured == pytest.approx(report.calibration.calibrated.kl, rel=0.01)
    assert not report.notes


def test_models_that_cannot_write_or_lack_a_tensor_are_refused(tmp_path):
    tiny_models.save(tmp_path / "bert", "bert")
    with pytest.raises(nf.CheckpointError, match=r"needs a causal language model.*quantize_model"):
        calibrate(tmp_path / "bert", tmp_path / "out")
    tiny_models.save(tmp_path / "llama", "llama")
    tensors = load_file(file := tmp_path / "llama/model.safetensors")
    save_file({name: each.clone() for name, each in tensors.items() if name != "model.norm.weight"}, file)
    with pytest.raises(nf.CheckpointError, match=r"model.norm.weight is missing"):
        calibrate(tmp_path / "llama", tmp_path / "out")


def decoded(source, text):
    return nft.load_tokenizer(source).batch_decode(text.calibration, clean_up_tokenization_spaces=False)


def test_long_text_fills_half_and_short_text_is_topped_up(llama, tmp_path):
    (long := tmp_path / "long.txt").write_text("abc" * 5000)
    text = text_of(llama, tmp_path / "a", text=long)
    assert ["abcabcabc" in each.replace(" ", "") for each in decoded(llama, text)] == [True, False] * 8
    (short := tmp_path / "short.txt").write_bytes("abcdef<s>".encode("utf-8-sig"))
    text = text_of(llama, tmp_path / "b", text=short)
    assert text.calibration.shape == (16, 64) and text.user_tokens == 9
    assert sum("abcdef<s>" in each.replace(" ", "") for each in decoded(llama, text)) == 1


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": [{"text": "Yes"}]}]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]},
        {"prompt": "Hi", "completion": "Yes"},
    ],
)
def test_chats_go_through_the_template(llama, tmp_path, record):
    (file := tmp_path / "chats").write_bytes(json.dumps(record).encode() + b"\r\n\r\n")
    first = decoded(llama, text_of(llama, tmp_path / "work", text=file))[0].replace(" ", "")
    assert first.startswith("<s>[user]Hi<s>[assistant]Yes")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.jsonl", b'{"text": ""}\n', "holds no text"),
        ("a.txt", "text".encode("utf-16"), "is not UTF-8 text"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-16"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2 of .* is not JSON"),
        ("a.jsonl", b'{"question": "a"}\n', "line 1 of .* is neither a chat nor a text"),
    ],
)
def test_bad_text_is_refused_by_its_cause(llama, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(nf.InvalidValueError, match=message):
        calibrate(llama, tmp_path / "out", calibration_text=tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [name]
