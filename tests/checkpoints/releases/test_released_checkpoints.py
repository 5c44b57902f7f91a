"""Checkpoints that release 0.1.0 wrote, in every dialect, still give the values that it read from them."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny_models
from released_checkpoints import logits, summary
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.checkpoints import convert_checkpoint
from narrowfloat.checkpoints.dialects.gguf import read
from narrowfloat.checkpoints.sources.opening import open_source

DATA = Path(__file__).parent / "data" / "release-0.1.0"
EXPECTED = json.loads((DATA / "expected.json").read_text())
LLAMAS = ["llama-gguf-split", "llama-saved", "llama-sharded"]


def assert_has_the_releases_logits(model):
    np.testing.assert_allclose(logits(model), np.load(DATA / "logits.npy"), rtol=0, atol=1e-4)


def test_the_files_cover_every_dialect_of_the_release():
    dialects = {"compressed-tensors", "fp8", "gpt-oss", "modelopt", "quark", "comfyui", "mlx", "gguf", "narrowfloat"}
    assert {each["dialect"] for each in EXPECTED.values()} == dialects


@pytest.mark.parametrize("name", EXPECTED)
def test_values_schemes_and_calibration(name):
    assert summary(nf.load(DATA / name)) == EXPECTED[name]


@pytest.mark.parametrize("name", ["tensors.safetensors", "tensors.ptd"])
def test_metadata(name):
    assert nf.load(DATA / name).metadata == {"purpose": "a permanent test"}


@pytest.mark.parametrize("name", LLAMAS)
def test_a_llama_runs_packed(name):
    model = nft.from_pretrained(DATA / name, dtype="float32")
    assert isinstance(model.model.layers[0].mlp.up_proj, nft.Linear)
    assert_has_the_releases_logits(model)


@pytest.mark.parametrize("name", LLAMAS)
def test_a_llama_expands_for_transformers(name, tmp_path):
    convert_checkpoint(DATA / name, "float32", tmp_path / "out")
    assert load_file(tmp_path / "out/model.safetensors")["model.layers.0.mlp.up_proj.weight"].dtype == np.float32
    assert_has_the_releases_logits(tiny_models.load(AutoModelForCausalLM, tmp_path / "out").float())


def test_the_tokenizer_comes_out_of_a_gguf_file():
    files = read.read(open_source(DATA / "llama-gguf-split")).embedded_files()
    assert Tokenizer.from_buffer(files["tokenizer.json"]).encode("cabo").ids == [2, 15, 14]
