"""The quark dialect, on files made by hand. tests/peers holds it to Quark itself."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import small_checkpoints as small

import narrowfloat as nf
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint

ROW = [0, 0.5, 1, 1.5, 2, 3, 4, 6] * 2 + [-6] * 16
PACKED = np.array([[0x10, 0x32, 0x54, 0x76] * 2 + [0xFF] * 8], np.uint8)
EXPERTS = "model.layers.0.mlp.experts"

TENSOR = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
CHANNEL = {**TENSOR, "qscheme": "per_channel", "ch_axis": 0}
MX = {**TENSOR, "dtype": "fp4", "qscheme": "per_group", "ch_axis": -1, "group_size": 32, "scale_format": "e8m0"}
NV = [{**MX, "group_size": 16, "scale_format": "float32"}, {**TENSOR, "is_scale_quant": True}]


def e4m3(codes):
    return np.array(codes, np.uint8).view(ml_dtypes.float8_e4m3fn)


def f32(values):
    return np.array(values, np.float32)


def fp8(module="a"):
    return {f"{module}.weight": e4m3([[0x7E]]), f"{module}.weight_scale": f32(2**-9)}


def mxfp4(module="a", scale=127):
    return {f"{module}.weight": PACKED, f"{module}.weight_scale": np.array([[scale]], np.uint8)}


def write(folder, tensors, weight, inputs=None, model=small.CONFIG, n_shards=1, **settings):
    config = {"quant_method": "quark", "global_quant_config": {"weight": weight, "input_tensors": inputs}, **settings}
    return small.write(folder / "in", tensors, {**model, "quantization_config": config}, n_shards)


def values(folder, name="a.weight", **options):
    return nf.dequantize(nf.load(folder, **options)[name]).tolist()


def test_the_first_element_is_in_the_low_nibble(tmp_path):
    assert values(write(tmp_path, mxfp4(), MX)) == [ROW]


def test_a_scale_may_be_in_another_shard(tmp_path):
    assert values(write(tmp_path, fp8(), TENSOR, n_shards=2)) == [[0.875]]


def test_the_second_stage_multiplies(tmp_path):
    tensors = {"a.weight": PACKED, "a.weight_scale": e4m3([[0x7E, 0x7E]]), "a.weight_scale_2": f32(2**-12)}
    folder = write(tmp_path, {**tensors, "a.input_scale_2": f32(3)}, NV, NV)
    assert (values(folder)[0][7], nf.load(folder)["a.input_scale"]) == (0.65625, 3)


def test_the_block_size_is_the_configs(tmp_path):
    tensors = {"a.weight": e4m3(np.full((130, 128), 0x38)), "a.weight_scale": f32([[1], [4]])}
    folder = write(tmp_path, tensors, {**TENSOR, "qscheme": "per_block", "block_size": [128, 128]})
    assert [row[0] for row in values(folder)] == [1] * 128 + [4] * 2


@pytest.mark.parametrize(("tensors", "expected"), [(mxfp4(), [ROW]), (fp8(), [[0.875]])])
def test_names_alone_are_no_evidence(tmp_path, tensors, expected):
    folder = small.write(tmp_path / "in", tensors)
    with pytest.raises(nf.CheckpointError, match="as quark it lacks a config"):
        nf.load(folder)
    assert values(folder, dialect="quark") == expected


def test_without_a_config_fp6_is_not_guessed(tmp_path):
    folder = small.write(tmp_path / "in", {**mxfp4(), "a.weight": np.zeros((1, 24), np.uint8)})
    with pytest.raises(nf.CheckpointError, match="would be a guess"):
        nf.load(folder, dialect="quark")


def test_the_first_pattern_wins_and_then_the_type(tmp_path):
    named = {"x.a": {"weight": TENSOR}, "*y*z": {"weight": TENSOR}, "x.*": {"weight": MX}, "x.b": {"weight": TENSOR}}
    tensors = fp8("x.a") | mxfp4("x.b") | fp8("x.yz") | fp8("c")
    by_type = {"Linear": {"weight": CHANNEL}}
    folder = write(tmp_path, tensors, NV, layer_quant_config=named, layer_type_quant_config=by_type)
    convert_checkpoint(folder, "quark", tmp_path / "out")
    for each in (folder, tmp_path / "out"):
        found = [entry.scheme for entry in nf.load(each).entries.values()]
        assert found == [nf.fp8_row, nf.fp8_tensor, nf.mxfp4, nf.fp8_tensor]


def with_cache(folder, tensors, *patterns):
    named = {pattern: {"weight": TENSOR, "input_tensors": TENSOR, "output_tensors": TENSOR} for pattern in patterns}
    tensors |= {name.replace(".weight", ".input_scale"): f32(3) for name in tensors if name.endswith(".weight")}
    return write(folder, tensors, TENSOR, TENSOR, layer_quant_config=named, export={"kv_cache_group": patterns})


def test_calibration_survives_a_trip_through_modelopt(tmp_path):
    scales = {"s.k_proj.output_scale": f32(5), "s.v_proj.output_scale": f32(7)}
    folder = with_cache(tmp_path, fp8("s.k_proj") | fp8("s.v_proj") | fp8() | scales, "*k_proj", "*v_proj")
    assert not convert_checkpoint(folder, "modelopt", tmp_path / "between").notes
    (note,) = convert_checkpoint(tmp_path / "between", "quark", tmp_path / "out").notes
    assert "--kv-cache-dtype fp8" in note
    assert small.stored(tmp_path / "out") == small.stored(folder)
    found = nf.load(tmp_path / "out")
    assert (found["a.input_scale"], found["s.k_scale"], found["s.v_scale"], found.kv_cache) == (3, 5, 7, nf.fp8_tensor)


def test_a_fused_projection_has_one_scale_for_keys_and_values(tmp_path):
    folder = with_cache(tmp_path, fp8("s.qkv_proj") | {"s.qkv_proj.output_scale": f32(5)}, "*qkv_proj")
    assert "2 scales" in convert_checkpoint(folder, "quark", tmp_path / "out").notes[0]
    for found in map(nf.load, (folder, tmp_path / "out")):
        assert (found["s.k_scale"], found["s.v_scale"], found.kv_cache) == (5, 5, nf.fp8_tensor)


def test_a_missing_cache_scale_is_refused(tmp_path):
    with pytest.raises(nf.CheckpointError, match=r"missing its 's\.k_proj\.output_scale"):
        nf.load(with_cache(tmp_path, fp8("s.k_proj"), "*k_proj"))


def test_the_experts_of_gpt_oss_are_stacked_and_split_again_in_other_processes(tmp_path):
    tensors = {}
    for number in range(11):
        module = f"{EXPERTS}.{number}.down_proj"
        tensors |= mxfp4(module, 127 + number) | {f"{module}.bias": f32([number])}
    folder = write(tmp_path, tensors, MX, model={"model_type": "gpt_oss", "num_local_experts": 11})
    assert values(folder, f"{EXPERTS}.down_proj.weight") == [[[v * 2**n for v in ROW]] for n in range(11)]
    assert nf.load(folder)[f"{EXPERTS}.down_proj_bias"].tolist() == [[number] for number in range(11)]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        convert_checkpoint(folder, "quark", tmp_path / "out", executor=executor)
    assert small.stored(tmp_path / "out") == small.stored(folder)


@pytest.mark.parametrize(
    ("scheme", "spec"),
    [
        ("mxfp4", ("U8", (256, 4))),
        ("fp8_tensor", ("F32", ())),
        ("fp8_row", ("F32", (256,))),
        ("mxfp6", ("U8", (256, 4))),
    ],
)
def test_quantize(tmp_path, scheme, spec):
    out = tmp_path / "out"
    quantize_checkpoint(small.write(tmp_path / "in"), scheme, out, dialect="quark", exclude="o_proj")
    assert small.stored(out)[f"{small.UP}_scale"][:2] == spec
    assert nf.load(out).entries[small.UP].scheme.name == scheme
    assert nf.load(out).config["quantization_config"]["exclude"] == [small.OUT.removesuffix(".weight"), "lm_head"]


def test_mixtral_has_its_usual_names_and_is_written_under_quarks(tmp_path):
    tensors = mxfp4(f"{EXPERTS}.0.up_proj") | {"model.layers.0.mlp.gate.weight": f32([[1]])}
    folder = write(tmp_path, tensors, MX, model={"model_type": "mixtral"})
    block = "model.layers.0.block_sparse_moe"
    assert list(nf.load(folder)) == [f"{block}.experts.0.w3.weight", f"{block}.gate.weight"]
    with pytest.raises(nf.CheckpointError, match=r"vLLM does not know Quark's names.*loaders=\['quark'\]"):
        convert_checkpoint(folder, "quark", tmp_path / "out", loaders=["quark", "vllm"])
    convert_checkpoint(folder, "quark", tmp_path / "served")
    assert all(name.startswith(block) for name in small.stored(tmp_path / "served"))
    convert_checkpoint(folder, "quark", tmp_path / "out", loaders="quark")
    assert small.stored(tmp_path / "out") == small.stored(folder)


def test_what_quark_cannot_load_is_not_quantized(tmp_path):
    with pytest.raises(nf.CheckpointError, match="only linear layers"):
        quantize_checkpoint(
            small.write(tmp_path / "a"), "mxfp4", tmp_path / "out", dialect="quark", include="embed*", loaders="quark"
        )
    ergo = small.write(tmp_path / "b", {f"{EXPERTS}.down_proj": f32(np.ones((2, 32, 32)))}, {"model_type": "ergo"})
    with pytest.raises(nf.CheckpointError, match="a module for each expert"):
        quantize_checkpoint(ergo, "mxfp4", tmp_path / "out", dialect="quark", loaders="quark")


@pytest.mark.parametrize(
    ("tensors", "weight", "options", "message"),
    [
        (mxfp4(), {**MX, "dtype": "uint4"}, {}, "uint4"),
        (mxfp4(), {**MX, "scale_format": "e5m3"}, {}, "e5m3"),
        (mxfp4(), {**MX, "ch_axis": 0}, {}, "ch_axis 0"),
        (mxfp4() | {"a.weight_scale": np.ones((1, 3), np.uint8)}, MX, {}, "does not describe"),
        (mxfp4(), MX, {"algo_config": [{"name": "rotation"}]}, "rotation"),
        (mxfp4(), MX, {"export": {"weight_format": "fake_quantized"}}, "fake_quantized"),
        (fp8() | {"a.weight": PACKED}, None, {}, "leaves that weight"),
        (mxfp4(f"{EXPERTS}.1.down_proj"), MX, {"model": {"model_type": "gpt_oss"}}, "the experts of"),
        (fp8() | {"a.weight": np.ones((1, 1), np.int8)}, TENSOR, {}, "is I8"),
        (fp8(), {**CHANNEL, "ch_axis": 1}, {}, "ch_axis 1"),
        (fp8(), [TENSOR, {**CHANNEL, "dtype": "int4"}], {}, "then int4"),
        (fp8(), TENSOR, {"inputs": {**TENSOR, "dtype": "int8"}}, "int8"),
        (fp8(), TENSOR, {"inputs": TENSOR}, "missing its 'a.input_scale"),
        (fp8() | {"a.input_scale": f32(1)}, TENSOR, {}, "a.input_scale"),
        (fp8() | {"a.output_scale": f32(1)}, TENSOR, {}, "a.output_scale"),
        (fp8() | {"a.weight_zero_point": f32(1)}, TENSOR, {}, "zero_point"),
        ({"a.weight": PACKED}, MX, {}, "has no scale"),
    ],
)
def test_refusals(tmp_path, tensors, weight, options, message):
    with pytest.raises(nf.CheckpointError, match=message):
        nf.load(write(tmp_path, tensors, weight, **options))
