"""The modelopt dialect, on files made by hand. tests/peers holds it to ModelOpt itself."""

import json
import pickle

import ml_dtypes
import numpy as np
import pytest
import small_checkpoints as small

import narrowfloat as nf
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint

ROW = [0, 0.5, 1, 1.5, 2, 3, 4, 6] * 2 + [-6] * 16
PACKED = np.array([[0x10, 0x32, 0x54, 0x76] * 2 + [0xFF] * 8], np.uint8)
STACK = "model.layers.0.mlp.experts.down_proj"


def e4m3(codes):
    return np.array(codes, np.uint8).view(ml_dtypes.float8_e4m3fn)


def f32(values):
    return np.array(values, np.float32)


FP8 = {"a.weight": e4m3([[0x7E]]), "a.weight_scale": f32(2**-9)}
NVFP4 = {"a.weight": PACKED, "a.weight_scale": e4m3([[0x38, 0x38]]), "a.weight_scale_2": f32(1)}
MXFP4 = {"a.weight": PACKED, "a.weight_scale": np.array([[120]], np.uint8)}


def write(folder, tensors, algorithm, config=small.CONFIG, n_shards=1, **settings):
    small.write(folder / "in", tensors, config, n_shards)
    if algorithm:
        document = {"quantization": {"quant_algo": algorithm, **settings}}
        (folder / "in" / "hf_quant_config.json").write_text(json.dumps(document))
    return folder / "in"


def values(folder, name="a.weight", **options):
    return nf.dequantize(nf.load(folder, **options)[name]).tolist()


def settings(folder):
    return json.loads((folder / "hf_quant_config.json").read_text())["quantization"]


def test_the_first_element_is_in_the_low_nibble(tmp_path):
    assert values(write(tmp_path, NVFP4, "NVFP4")) == [ROW]


def test_the_tensor_scale_multiplies(tmp_path):
    tensors = {**NVFP4, "a.weight_scale": e4m3([[0x7E, 0x7E]]), "a.weight_scale_2": f32(2**-12)}
    assert values(write(tmp_path, tensors, "NVFP4"))[0][7] == 0.65625


def test_a_scale_may_be_in_another_shard(tmp_path):
    assert values(write(tmp_path, FP8, "FP8", n_shards=2)) == [[0.875]]


def test_the_block_size_is_the_configs_and_is_never_guessed(tmp_path):
    tensors = {"a.weight": e4m3(np.full((130, 128), 0x38)), "a.weight_scale": f32([1, 4]).reshape(2, 1, 1, 1)}
    folder = write(tmp_path, tensors, "fp8_pb_wo")
    assert [row[0] for row in values(folder)] == [1] * 128 + [4] * 2
    (folder / "hf_quant_config.json").unlink()
    with pytest.raises(nf.CheckpointError, match="block size"):
        nf.load(folder, dialect="modelopt")


@pytest.mark.parametrize("maker", [{"quant_method": "modelopt"}, {"producer": {"name": "modelopt"}}])
def test_the_flat_config_is_enough(tmp_path, maker):
    flat = {**maker, "quant_algo": "FP8", "kv_cache_scheme": {"type": "float", "num_bits": 8}}
    checkpoint = nf.load(write(tmp_path, FP8, None, {"quantization_config": flat}))
    assert (checkpoint.dialect, checkpoint.kv_cache) == ("modelopt", nf.fp8_tensor)


@pytest.mark.parametrize(
    ("tensors", "expected"), [(NVFP4, [ROW]), (FP8, [[0.875]]), (MXFP4, [[value / 128 for value in ROW]])]
)
def test_names_alone_are_no_evidence(tmp_path, tensors, expected):
    folder = write(tmp_path, tensors, None)
    with pytest.raises(nf.CheckpointError, match=r"as modelopt it lacks an hf_quant_config\.json"):
        nf.load(folder)
    assert values(folder, dialect="modelopt") == expected


def test_mixed_precision_and_calibration_survive_a_trip_through_our_dialect(tmp_path):
    tensors = {f"m.experts.0.{name}": each for name, each in NVFP4.items()} | FP8
    tensors |= {"m.experts.0.a.input_scale": f32(3), "a.input_scale": f32(5)}
    tensors |= {"attn.k_proj.k_scale": f32(7), "attn.v_proj.v_scale": f32(9)}
    listed = {"a": {"quant_algo": "FP8"}, "m.experts": {"quant_algo": "NVFP4", "group_size": 16}}
    folder = write(tmp_path, tensors, "MIXED_PRECISION", quantized_layers=listed, kv_cache_quant_algo="FP8")
    checkpoint = nf.load(folder)
    assert [checkpoint[name] for name in ("a.input_scale", "attn.k_scale", "attn.v_scale")] == [5, 7, 9]
    assert [e.activations for e in checkpoint.entries.values() if e.scheme] == [nf.fp8_tensor, nf.nvfp4]

    convert_checkpoint(folder, "narrowfloat", tmp_path / "between")
    assert not convert_checkpoint(tmp_path / "between", "modelopt", tmp_path / "out").notes
    assert small.stored(tmp_path / "out") == small.stored(folder)
    assert settings(tmp_path / "out") == {**settings(folder), "exclude_modules": ["lm_head"]}


def test_stacked_experts_have_their_bytes_transposed(tmp_path):
    data = np.stack([np.concatenate([PACKED, PACKED ^ 0x88, PACKED]).T] * 2)  # (experts, in / 2, out)
    scales = e4m3([[[0x38, 0x38, 0x40], [0x38, 0x38, 0x48]], [[0x30] * 3] * 2])
    tensors = {STACK: data.copy(), f"{STACK}_weight_scale": scales, f"{STACK}_weight_scale_2": f32(2)}
    folder = write(tmp_path, {**tensors, f"{STACK}_input_scale": f32(3)}, "NVFP4", {"model_type": "llama4"})
    entry = pickle.loads(pickle.dumps(nf.load(folder).entries[f"{STACK}.weight"]))
    row = np.array(ROW)
    expected = [[2 * row, -2 * row, np.repeat([4, 8], 16) * row], [row, -row, row]]
    np.testing.assert_array_equal(nf.dequantize(entry.read()), expected)
    convert_checkpoint(folder, "modelopt", tmp_path / "out")
    assert small.stored(tmp_path / "out") == small.stored(folder)


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8_tensor"])
def test_quantized_stacks_have_one_tensor_scale(tmp_path, scheme):
    stack = np.random.default_rng(0).normal(size=(2, 288, 320)).astype(np.float32)
    source = small.write(tmp_path / "in", {STACK: stack}, {"model_type": "gpt_oss"})
    quantize_checkpoint(source, scheme, tmp_path / "out", dialect="modelopt", loaders="narrowfloat")
    found = {name.removeprefix(STACK): shape for name, (_, shape, _) in small.stored(tmp_path / "out").items()}
    nvfp4 = {"": (2, 144, 320), "_weight_scale": (2, 18, 320), "_weight_scale_2": ()}
    assert found == (nvfp4 if scheme == "nvfp4" else {"": (2, 288, 320), "_weight_scale": ()})
    error = values(tmp_path / "out", f"{STACK}.weight") - stack.swapaxes(1, 2)
    assert np.linalg.norm(error) < 0.12 * np.linalg.norm(stack)


def test_mxfp4_becomes_nvfp4_exactly(tmp_path):
    folder = write(tmp_path, MXFP4, "W4A16_MXFP4")
    convert_checkpoint(folder, "modelopt", tmp_path / "out")
    assert settings(tmp_path / "out")["quant_algo"] == "W4A16_NVFP4"
    assert small.stored(tmp_path / "out")["a.weight"] == ("U8", (1, 16), PACKED.tobytes())
    assert values(tmp_path / "out") == [[value / 128 for value in ROW]]


@pytest.mark.parametrize(
    ("scheme", "algorithm", "shape", "note"),
    [
        ("nvfp4", "W4A16_NVFP4", (256, 8), ""),
        ("fp8_tensor", "W8A16_FP8", (), ""),
        ("fp8_row", "FP8_PER_CHANNEL_PER_TOKEN", (256,), "quantize activations too"),
        ("fp8_block", "FP8_PB_WO", (2, 1, 1, 1), ""),
        ("mxfp8", "MXFP8", (256, 4), "quantize activations too"),
    ],
)
def test_quantize(tmp_path, scheme, algorithm, shape, note):
    whole_blocks = small.weights() | dict.fromkeys((small.K, small.V), small.weights()[small.Q])
    source, out = small.write(tmp_path / "in", whole_blocks), tmp_path / "out"
    report = quantize_checkpoint(source, scheme, out, dialect="modelopt", exclude="o_proj")
    assert [note in each for each in report.notes] == [True] * bool(note)
    assert settings(out)["quant_algo"] == nf.load(out).config["quantization_config"]["quant_algo"] == algorithm
    assert settings(out)["exclude_modules"] == ["lm_head", "model.embed_tokens", small.OUT.removesuffix(".weight")]
    assert small.stored(out)[f"{small.UP}_scale"][1] == shape
    assert nf.load(out).entries[small.UP].scheme.name == scheme


def test_a_mixture_lists_each_layer_s_algorithm(tmp_path):
    tensors = {**NVFP4, "b.weight": e4m3([[1], [2]]), "b.weight_scale": f32([1, 2])}
    listed = {"a": {"quant_algo": "NVFP4"}, "b": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}}
    folder = write(tmp_path, tensors, "MIXED_PRECISION", quantized_layers=listed)
    convert_checkpoint(folder, "modelopt", tmp_path / "out")
    written = settings(tmp_path / "out")["quantized_layers"]
    assert [each["quant_algo"] for each in written.values()] == ["W4A16_NVFP4", "FP8_PER_CHANNEL_PER_TOKEN"]


TURNED = {STACK: e4m3(np.zeros((2, 32, 32))), f"{STACK}_weight_scale": f32(1)}


@pytest.mark.parametrize(
    ("tensors", "algorithm", "options", "message"),
    [
        (NVFP4, "W4A16_AWQ", {}, "W4A16_AWQ"),
        (NVFP4, "NVFP4_AWQ", {}, "NVFP4_AWQ"),
        ({**FP8, "a.weight": PACKED}, "FP8", {}, "weight.* is U8"),
        ({**FP8, "a.weight": np.ones((1, 1), np.int8)}, "FP8", {}, "is I8"),
        ({**NVFP4, "a.weight_scale": e4m3([[0x38] * 3])}, "NVFP4", {}, "does not describe"),
        (NVFP4, "NVFP4", {"config": {"_diffusers_version": "0.35"}}, "swizzled"),
        (
            {**FP8, "a.weight": PACKED},
            "MIXED_PRECISION",
            {"quantized_layers": {"b": {"quant_algo": "FP8"}}},
            "not among",
        ),
        ({**NVFP4, "a.pre_quant_scale": f32([1] * 32)}, "NVFP4", {}, "pre_quant_scale"),
        ({**NVFP4, "a.svdquant_lora_a": f32([[1]])}, "NVFP4", {}, "svdquant_lora_a"),
        ({"a.weight": PACKED, "a.weight_scale": NVFP4["a.weight_scale"]}, "NVFP4", {}, "missing its 'a.weight_scale_2"),
        ({"a.weight": FP8["a.weight"]}, "FP8", {}, "has no scale"),
        ({**FP8, "a.weight_scale_2": f32(1)}, "FP8", {}, "weight_scale_2"),
        ({**FP8, "b.input_scale": f32(1)}, "FP8", {}, "b.input_scale"),
        ({**FP8, "b.k_proj.k_bias": f32(1)}, "FP8", {}, "k_bias"),
        ({**FP8, "b.k_proj.k_scale": f32(1)}, "FP8", {}, "missing its 'b.v_proj.v_scale"),
        (FP8, "FP8", {"kv_cache_quant_algo": "INT8"}, "INT8"),
        (
            FP8,
            "FP8",
            {"config": {"quantization_config": {"quant_method": "modelopt", "quant_algo": "MXFP8"}}},
            "differ",
        ),
        (TURNED, "FP8", {}, "order of its axes"),
        (TURNED, "MXFP8", {"config": {"model_type": "gpt_oss"}}, "stacked experts"),
        ({STACK: TURNED[STACK]}, "FP8", {}, "missing its"),
    ],
)
def test_refusals(tmp_path, tensors, algorithm, options, message):
    with pytest.raises(nf.CheckpointError, match=message):
        nf.load(write(tmp_path, tensors, algorithm, **options))
