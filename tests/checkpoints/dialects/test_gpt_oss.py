"""The gpt-oss dialect, against transformers and on literal bytes."""

import pickle

import numpy as np
import pytest
import tiny_models
import torch
from literal_checkpoints import E2M1, E2M1_BYTES, assert_same_weights, decoded, f32, u8, write
from safetensors.numpy import save_file
from small_checkpoints import stored
from transformers import Mxfp4Config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import narrowfloat as nf
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint

CONFIG = {"quant_method": "mxfp4"}
DOWN = "model.layers.0.mlp.experts.down_proj"
TENSORS = {f"{DOWN}_blocks": u8(E2M1_BYTES, (2, 1, 1, 16)), f"{DOWN}_scales": u8([[[127]], [[129]]])}
VALUES = [[E2M1 * 4], [[4 * value for value in E2M1 * 4]]]


def test_nibble_order_with_scales_in_another_shard(tmp_path):
    checkpoint = nf.load(write(tmp_path / "a", TENSORS, CONFIG, n_shards=2))
    assert (checkpoint.dialect, list(checkpoint)) == ("gpt-oss", [f"{DOWN}.weight"])
    assert decoded(checkpoint, f"{DOWN}.weight").tolist() == VALUES


def test_any_bytes_decode_as_in_transformers(tmp_path):
    random = np.random.default_rng(0)
    blocks, scales = random.integers(0, 256, (3, 5, 2, 16), np.uint8), random.integers(2, 250, (3, 5, 2), np.uint8)
    save_file({f"{DOWN}_blocks": blocks, f"{DOWN}_scales": scales}, tmp_path / "lone.safetensors")
    expected = convert_moe_packed_tensors(torch.from_numpy(blocks), torch.from_numpy(scales), dtype=torch.float32)
    assert torch.equal(decoded(nf.load(tmp_path / "lone.safetensors"), f"{DOWN}.weight"), expected.mT)


@pytest.mark.parametrize("exclude", [[], ["layers.0"]])
def test_we_write_and_transformers_reads(tmp_path, exclude):
    """The experts' matrices are square for down_proj, as in the real models, so only values show a missed turn."""
    model = tiny_models.save(tmp_path / "source", "gpt_oss", intermediate_size=128)
    report = quantize_checkpoint(tmp_path / "source", "mxfp4", tmp_path / "out", dialect="gpt-oss", exclude=exclude)
    names = [tensor.name for tensor in report.tensors if tensor.quantized]
    assert len(names) == 4 - 2 * len(exclude)
    for weight in map(model.get_parameter, names):
        weight.data = nf.dequantize(nf.quantize(weight.data.mT.contiguous(), "mxfp4")).mT.bfloat16()
    config = Mxfp4Config(dequantize=True)
    found, info = type(model).from_pretrained(tmp_path / "out", quantization_config=config, output_loading_info=True)
    assert not any(info.values())
    assert_same_weights(found, model)
    convert_checkpoint(tmp_path / "out", "bfloat16", tmp_path / "dense")
    assert_same_weights(tiny_models.load(type(model), tmp_path / "dense"), model)

    convert_checkpoint(tmp_path / "out", "compressed-tensors", tmp_path / "between", loaders="narrowfloat")
    convert_checkpoint(tmp_path / "between", "gpt-oss", tmp_path / "back")
    assert stored(tmp_path / "back") == stored(tmp_path / "out")


def test_the_original_names_become_the_hub_s(tmp_path):
    tensors = {f"block.0.mlp.mlp2_weight.{part}": TENSORS[f"{DOWN}_{part}"] for part in ("blocks", "scales")}
    tensors |= {
        "block.0.attn.qkv.bias": f32([1, 2, 3, 4]),
        "block.0.attn.out.weight": f32([[0, 0]]),
        "norm.scale": f32([5]),
    }
    save_file(tensors, tmp_path / "lone.safetensors")
    checkpoint = nf.load(tmp_path / "lone.safetensors")
    assert decoded(checkpoint, f"{DOWN}.weight").tolist() == VALUES
    entries = pickle.loads(pickle.dumps(checkpoint.entries))
    assert {name: entry.read().tolist() for name, entry in entries.items() if not entry.scheme} == {
        "model.layers.0.self_attn.q_proj.bias": [1, 2],
        "model.layers.0.self_attn.k_proj.bias": [3],
        "model.layers.0.self_attn.v_proj.bias": [4],
        "model.layers.0.self_attn.o_proj.weight": [[0, 0]],
        "model.norm.weight": [5],
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{DOWN}_scales": None}, "missing its .*_scales"),
        ({f"{DOWN}_blocks": None}, "missing its .*_blocks"),
        ({f"{DOWN}_blocks": u8(0, (2, 1, 16))}, r"not U8 \(experts"),
        ({f"{DOWN}_scales": u8(0, (2, 1, 2))}, "does not describe"),
        ({f"{DOWN}_scales": f32([[[1]], [[1]]])}, "is F32"),
        ({"a.weight_scale": f32(1)}, "no meaning"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_to_read(tmp_path, changes, message):
    with pytest.raises(nf.CheckpointError, match=message):
        nf.load(write(tmp_path / "a", TENSORS | changes, CONFIG))


@pytest.mark.parametrize(
    ("model_type", "scheme", "exclude", "message"),
    [
        ("gpt_oss", "nvfp4", [], "choose from mxfp4"),
        ("gpt_oss", "mxfp4", ["down_proj"], "needs both projections"),
        ("mixtral", "mxfp4", [], "stacked as gpt-oss's are"),
    ],
)
def test_refusals_to_write(tmp_path, model_type, scheme, exclude, message):
    tiny_models.save(tmp_path / "source", model_type, num_hidden_layers=1)
    with pytest.raises(nf.CheckpointError, match=message):
        quantize_checkpoint(tmp_path / "source", scheme, tmp_path / "out", dialect="gpt-oss", exclude=exclude)
