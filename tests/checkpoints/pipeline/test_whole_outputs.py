"""What a job writes beside the main weights: extra weight files, a tokenizer from a header, diffusers' names."""

import json
import re

import diffusers
import ml_dtypes
import numpy as np
import pytest
import tiny_models
import tokenizers
import torch
import transformers
from safetensors.numpy import load_file, save_file
from small_checkpoints import CONFIG, DOWN, Q, weights, write

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint

DRAFT = "mtp.layers.0.eh_proj.weight"


def test_an_extra_weight_file_is_kept_and_the_config_says_that_it_is_not_quantized(tmp_path):
    source = write(tmp_path / "source")
    save_file({DRAFT: weights()[Q]}, source / "mtp.safetensors")
    (source / "pytorch_model.bin").write_bytes(b"PK")
    report = quantize_checkpoint(source, "nvfp4", out := tmp_path / "out")
    assert (out / "mtp.safetensors").read_bytes() == (source / "mtp.safetensors").read_bytes()
    ignored = json.loads((out / "config.json").read_text())["quantization_config"]["ignore"]
    assert any(re.match(each.removeprefix("re:"), DRAFT.removesuffix(".weight")) for each in ignored)
    assert list(report.left_out) == ["pytorch_model.bin"] and "pytorch_model.bin" in report.notes[-1]


def test_a_quantized_extra_weight_file_is_converted_with_the_model(tmp_path):
    def fp8(name):
        return {name: np.full((2, 128), 3, ml_dtypes.float8_e4m3fn), f"{name}_scale_inv": np.float32([[0.5]])}

    config = CONFIG | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    source = write(tmp_path / "source", fp8(DOWN), config)
    save_file(fp8(DRAFT), source / "mtp.safetensors")
    convert_checkpoint(source, "compressed-tensors", tmp_path / "between")
    out = convert_checkpoint(tmp_path / "between", "float32", tmp_path / "out").output
    for file, name in (("model.safetensors", DOWN), ("mtp.safetensors", DRAFT)):
        assert {key: each.tolist() for key, each in load_file(out / file).items()} == {name: [[1.5] * 128] * 2}
    with pytest.raises(nf.CheckpointError, match=r"no place for the extra weight file mtp\.safetensors"):
        convert_checkpoint(source, "comfyui", tmp_path / "one", requantize=True)


def test_a_lone_gguf_gives_its_tokenizer_to_floats_and_to_generation(tmp_path):
    tiny_models.save(source := tmp_path / "source", "llama", vocab_size=300)
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(["the cat sat on the mat"] * 4, 280, special_tokens=["<pad>", "<s>", "</s>"])
    original = transformers.PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="</s>")
    original.save_pretrained(source)
    quantize_checkpoint(source, "mxfp4", tmp_path / "gguf", dialect="gguf")
    lone = (tmp_path / "gguf/model.gguf").rename(tmp_path / "lone.gguf")
    convert_checkpoint(lone, "bf16", tmp_path / "floats")
    nft.from_pretrained(lone).save_pretrained(tmp_path / "saved", dialect="compressed-tensors")
    found = [transformers.AutoTokenizer.from_pretrained(tmp_path / name) for name in ("floats", "saved")]
    for tokenizer in (*found, nft.load_tokenizer(lone)):
        assert (tokenizer.encode("the cat sat"), tokenizer.eos_token_id) == (original.encode("the cat sat"), 2)


@pytest.mark.parametrize("dialect", ["narrowfloat", "compressed-tensors", "comfyui", "modelopt"])
def test_diffusers_raises_on_a_quantized_folder_and_loads_its_expansion(tmp_path, dialect):
    model = diffusers.PriorTransformer(2, 16, 1, 32, 4, time_embed_dim=32)
    model.save_pretrained(tmp_path / "source")
    out = quantize_checkpoint(tmp_path / "source", "fp8_tensor", tmp_path / "out", dialect=dialect).output
    with pytest.raises((OSError, TypeError, ValueError)):
        diffusers.PriorTransformer.from_pretrained(out)
    if dialect != "comfyui":  # whose file has a name of its own
        convert_checkpoint(out, "float32", tmp_path / "floats", max_shard_bytes=20_000)
        found = diffusers.PriorTransformer.from_pretrained(tmp_path / "floats").state_dict()
        for name, weight in model.state_dict().items():
            torch.testing.assert_close(found[name], weight, rtol=0.07, atol=1e-3)


def test_the_config_s_own_name_for_the_weights_is_not_carried_over(tmp_path):
    model = tiny_models.save(source := tmp_path / "source", "llama")
    (source / "model.safetensors").rename(source / "best.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"transformers_weights": "best.safetensors"}
    (source / "config.json").write_text(json.dumps(config))
    loaded = tiny_models.load(type(model), quantize_checkpoint(source, "fp8_row", tmp_path / "out").output)
    torch.testing.assert_close(tiny_models.run(loaded), tiny_models.run(model), atol=0.1, rtol=0)
