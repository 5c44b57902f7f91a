import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import small_checkpoints as small

import narrowfloat as nf
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint

RAMP = [0, 0.5, 1, 1.5, 2, 3, 4, 6] * 2 + [-6] * 16
WORDS = np.array([[0x76543210] * 2 + [0xFFFFFFFF] * 2], np.uint32)
MXFP4 = {"group_size": 32, "bits": 4, "mode": "mxfp4"}
NVFP4 = {"group_size": 16, "bits": 4, "mode": "nvfp4"}
STACK, EXPERT = "model.layers.0.mlp.switch_mlp.up_proj", "model.layers.0.mlp.experts.{}.up_proj.weight"


def write(tmp_path, tensors, settings=MXFP4, n_shards=1, **config):
    tensors = {name: value for name, value in tensors.items() if value is not None}
    return small.write(tmp_path / "in", tensors, small.CONFIG | {"quantization": settings} | config, n_shards)


def mxfp4():
    return {"a.weight": WORDS, "a.scales": np.array([[128]], np.uint8)}


def experts():
    tensors = {"weight": np.stack([WORDS] * 2), "scales": np.full((2, 1, 2), 0x7E, np.uint8)}
    tensors["global_scale"] = np.array([6, 0.65625], np.float32)
    return {f"{STACK}.{part}": value for part, value in tensors.items()}


def values(value):
    return nf.dequantize(value, "float32")


def ours(tmp_path, weights, model_type="llama"):
    folder = tmp_path / "in"
    folder.mkdir()
    nf.save(folder / "model.safetensors", weights)
    (folder / "config.json").write_text(json.dumps(small.CONFIG | {"model_type": model_type}))
    return folder


def test_mixed_modes_with_scales_in_other_shards(tmp_path):
    tensors = mxfp4() | {"b.weight": WORDS, "b.scales": np.array([[0x38, 0x40]], np.uint8)}
    tensors |= {"c.weight": np.full((1, 8), 0x7E403800, np.uint32), "c.scales": np.array([[118]], np.uint8)}
    checkpoint = nf.load(write(tmp_path, tensors, MXFP4 | {"b": NVFP4}, n_shards=2))
    assert checkpoint.dialect == "mlx"
    assert [each.scheme for each in checkpoint.values()] == [nf.mxfp4, nf.nvfp4, nf.mxfp8]
    assert values(checkpoint["a.weight"])[0].tolist() == [2 * each for each in RAMP]
    assert values(checkpoint["b.weight"])[0].tolist() == RAMP[:16] + [-12] * 16
    assert values(checkpoint["c.weight"])[0, :4].tolist() == [0, 2**-9, 2**-8, 0.875]

    convert_checkpoint(checkpoint.path, "mlx", tmp_path / "out")
    assert small.stored(tmp_path / "out") == small.stored(checkpoint.path)
    settings = json.loads((tmp_path / "out/config.json").read_text())["quantization"]
    assert settings == MXFP4 | {"b": NVFP4, "c": {"group_size": 32, "bits": 8, "mode": "mxfp8"}}


def test_without_a_config_it_has_to_be_named(tmp_path):
    folder = small.write(tmp_path / "in", mxfp4())
    with pytest.raises(nf.CheckpointError, match="as mlx it lacks 'quantization'"):
        nf.load(folder)
    assert nf.load(folder, dialect="mlx")["a.weight"].scheme == nf.mxfp4


def test_experts_come_apart_and_are_stacked_again(tmp_path):
    source = write(tmp_path, experts() | mxfp4(), NVFP4, model_type="qwen3_moe")
    checkpoint = nf.load(source)
    assert list(checkpoint) == ["a.weight", EXPERT.format(0), EXPERT.format(1)]
    assert values(checkpoint[EXPERT.format(1)])[0, 7] == 0.65625  # the global scale is an amax

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        convert_checkpoint(source, "mlx", tmp_path / "out", max_shard_bytes=1, executor=executor)
    assert small.stored(tmp_path / "out") == small.stored(source)
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == small.stored(source).keys()


def test_experts_of_an_unknown_architecture_stay_stacked_and_are_not_offered_to_transformers(tmp_path):
    source = write(tmp_path, experts(), NVFP4, model_type="other")
    assert values(nf.load(source)[f"{STACK}.weight"])[1, 0, 7] == 0.65625
    with pytest.raises(nf.CheckpointError, match=r"mlx-lm renames.*loaders=\['narrowfloat'\]"):
        convert_checkpoint(source, "bfloat16", tmp_path / "plain")
    convert_checkpoint(source, "bfloat16", tmp_path / "plain", loaders="narrowfloat")
    assert nf.load(tmp_path / "plain")[f"{STACK}.weight"][1, 0, 7] == 0.65625
    convert_checkpoint(source, "mlx", tmp_path / "out")
    assert small.stored(tmp_path / "out") == small.stored(source)


def nvfp4(tensor_scale):
    elements = nf.Array.from_bytes(WORDS.tobytes(), "float4_e2m1fn", (1, 32))
    return nf.Quantized(elements, np.array([[448, 20]], ml_dtypes.float8_e4m3fn), "nvfp4", tensor_scale=tensor_scale)


def test_a_tensor_scale_is_folded_where_that_is_exact(tmp_path):
    convert_checkpoint(ours(tmp_path, {"a.weight": nvfp4(2**-8)}), "mlx", tmp_path / "out")
    assert small.stored(tmp_path / "out")["a.scales"] == ("U8", (1, 2), bytes([0x3E, 0x1A]))


@pytest.mark.parametrize("tensor_scale", [0.3, 2**-12])
def test_a_tensor_scale_that_does_not_fold_needs_requantizing(tmp_path, tensor_scale):
    source = ours(tmp_path, {"a.weight": nvfp4(tensor_scale)})
    with pytest.raises(nf.CheckpointError, match="requantize=True"):
        convert_checkpoint(source, "mlx", tmp_path / "out")
    report = convert_checkpoint(source, "mlx", tmp_path / "again", requantize=True)
    assert report.tensors[0].inexact == "requantized"


def test_experts_keep_their_tensor_scales(tmp_path):
    source = ours(tmp_path, {EXPERT.format(0): nvfp4(2**-12), EXPERT.format(1): nvfp4(0.375)}, "olmoe")
    convert_checkpoint(source, "mlx", tmp_path / "out")
    stored = small.stored(tmp_path / "out")
    assert stored[f"{STACK}.global_scale"] == ("F32", (2,), np.array([0.65625, 1008], np.float32).tobytes())
    assert stored[f"{STACK}.scales"][2] == bytes([0x7E, 0x5A] * 2)


@pytest.mark.parametrize("other", [{EXPERT.format(2): nvfp4(1.0)}, {EXPERT.format(1): np.ones((1, 32), np.float32)}])
def test_experts_that_cannot_be_stacked_are_refused(tmp_path, other):
    with pytest.raises(nf.CheckpointError, match="experts in one tensor"):
        convert_checkpoint(ours(tmp_path, {EXPERT.format(0): nvfp4(1.0)} | other, "olmoe"), "mlx", tmp_path / "out")


def test_quantized_activations_survive(tmp_path):
    source = write(
        tmp_path, {"a.weight": WORDS, "a.scales": np.ones((1, 2), np.uint8)}, NVFP4, quantize_activations=True
    )
    assert nf.load(source).entries["a.weight"].activations.block == (1, 16)
    convert_checkpoint(source, "mlx", tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["quantize_activations"] is True


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"a.scales": np.ones((1, 1), np.float16), "a.biases": np.ones((1, 1), np.float16)}, {}, "affine"),
        ({}, {"mode": "mxfp6"}, "mxfp6"),
        ({}, {"a": NVFP4}, "config.json has"),
        ({}, {"a": False}, "config.json has False"),
        ({"a.scales": np.ones((1, 2), np.uint8)}, {"a": NVFP4 | {"global_scale": True}}, "config.json has"),
        ({"a.scales": np.ones((1, 3), np.uint8)}, {}, "suit none"),
        ({"a.global_scale": np.ones(1, np.float32)}, {}, "no meaning in mxfp4"),
        ({"b.global_scale": np.ones(1, np.float32)}, {}, "missing its 'b.scales'"),
        ({"a.scales": None}, {}, "'a.weight' is U32"),
        ({"a.weight": None}, {}, "missing its 'a.weight'"),
        ({f"{STACK}.weight": np.stack([WORDS] * 2)}, {}, "missing its .*scales"),
    ],
)
def test_refusals(tmp_path, changes, settings, message):
    with pytest.raises(nf.CheckpointError, match=message):
        nf.load(write(tmp_path, mxfp4() | changes, MXFP4 | settings, model_type="olmoe"))


def test_quantizing_to_nvfp4_says_that_there_is_no_tensor_scale(tmp_path):
    report = quantize_checkpoint(small.write(tmp_path / "in"), "nvfp4", tmp_path / "out", dialect="mlx")
    assert "without a tensor scale" in " ".join(report.notes)
    assert nf.load(tmp_path / "out")[small.Q].tensor_scale == 1
