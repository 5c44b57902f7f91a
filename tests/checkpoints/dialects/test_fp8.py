"""Fine-grained FP8, against transformers and compressed-tensors' converter, and on literal bytes."""

import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import ml_dtypes
import numpy as np
import pytest
import tiny_models
import torch
from compressed_tensors.entrypoints.convert import FP8BlockDequantizer
from literal_checkpoints import E2M1, E2M1_BYTES, assert_same_weights, decoded, e4m3, f32, u8, write
from safetensors.torch import load_file, save_file
from small_checkpoints import stored, unchecked
from transformers import FineGrainedFP8Config
from transformers.integrations import finegrained_fp8 as theirs
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import narrowfloat as nf
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint

CONFIG = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
RAGGED = {"a.weight": e4m3(0x38, (130, 128)), "a.weight_scale_inv": f32([[1], [4]])}
STATIC = {**CONFIG, "activation_scheme": "static", "weight_block_size": None}


def written_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def load_decoded(model_class, folder):
    config = FineGrainedFP8Config(dequantize=True)
    model, info = model_class.from_pretrained(folder, quantization_config=config, output_loading_info=True)
    assert not any(info.values()), info
    return model


@pytest.mark.parametrize("name", ["a.weight", "mlp.experts.down_proj"])
@pytest.mark.parametrize(("block", "scale_fmt"), [((128, 128), "float"), ((32, 64), "ue8m0"), (None, "float")], ids=str)
def test_they_write_and_we_read(tmp_path, name, block, scale_fmt):
    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    torch.manual_seed(0)
    weight = torch.randn((256, 384) if name == "a.weight" else (3, 256, 384)) * torch.rand(256, 1) ** 8
    quantizer = FineGrainedFP8HfQuantizer(config)
    tensors = theirs.Fp8Quantize(quantizer).convert({name: weight})
    save_file(tensors, write(tmp_path / "a", {}, config.to_dict()) / "model.safetensors")
    checkpoint = nf.load(tmp_path / "a")
    expected = theirs.Fp8Dequantize(quantizer)._dequantize_one(*tensors.values(), torch.float32)
    assert checkpoint.dialect == "fp8"
    assert torch.equal(decoded(checkpoint, name.removesuffix(".weight") + ".weight"), expected)


@pytest.mark.parametrize(
    ("model_type", "scheme", "options"),
    [
        ("llama", "fp8_block", {"exclude": ["layers.1.mlp"]}),
        ("llama", "fp8_tensor", {}),
        ("llama", "mxfp8", {}),
        ("qwen3_moe", "float8_e4m3fn/32x32/float8_e8m0fnu", {}),
        ("qwen3_moe", "mxfp4", {"exclude": ["self_attn"]}),
        ("mixtral", "fp8_block", {"exclude": ["layers.0"]}),
    ],
    ids=str,
)
def test_we_write_and_they_read(tmp_path, model_type, scheme, options):
    model_class = type(tiny_models.save(tmp_path / "source", model_type))
    quantize_checkpoint(tmp_path / "source", scheme, tmp_path / "out", dialect="fp8", loaders="transformers", **options)
    convert_checkpoint(tmp_path / "out", "bfloat16", tmp_path / "dense")
    assert_same_weights(load_decoded(model_class, tmp_path / "out"), tiny_models.load(model_class, tmp_path / "dense"))


@pytest.mark.parametrize("exclude", [["layers.0.mlp"], ["layers.1.*.k_proj"]])
def test_their_fp8_modules_are_where_our_scales_are(tmp_path, exclude):
    """The kernels need a GPU, but which modules are made for them does not."""
    model = tiny_models.save(tmp_path / "source", "qwen3_moe")
    quantize_checkpoint(
        tmp_path / "source", "fp8_block", tmp_path / "out", dialect="fp8", exclude=exclude, loaders="transformers"
    )
    config = FineGrainedFP8Config(**written_config(tmp_path / "out"))
    theirs.replace_with_fp8_linear(model, config.modules_to_not_convert, config, pre_quantized=True)
    found = {name for name, module in model.named_modules() if isinstance(module, theirs.FP8Linear | theirs.FP8Experts)}
    modules = [name.removesuffix(".weight_scale_inv") for name in stored(tmp_path / "out") if name.endswith("_inv")]
    assert found == {"".join(module.partition(".experts")[:2]) for module in modules}


def test_ragged_edges_suit_compressed_tensors_but_not_transformers(tmp_path):
    model = tiny_models.save(tmp_path / "source", "llama", hidden_size=192, intermediate_size=200, num_hidden_layers=1)
    with pytest.raises(nf.CheckpointError, match="infers the block size"):
        quantize_checkpoint(tmp_path / "source", "fp8_block", tmp_path / "out", dialect="fp8")
    with unchecked():
        report = quantize_checkpoint(tmp_path / "source", "fp8_block", tmp_path / "out", dialect="fp8")
    converter = FP8BlockDequantizer.from_pretrained(tmp_path / "out", dtype=torch.float32)
    expected, checkpoint = converter.process(load_file(tmp_path / "out/model.safetensors")), nf.load(tmp_path / "out")
    for name in (tensor.name for tensor in report.tensors if tensor.quantized):
        assert torch.equal(decoded(checkpoint, name), expected[name])
    # When this fails, transformers has been mended and the refusal can go.
    name = "model.layers.0.mlp.up_proj.weight"
    assert not torch.equal(load_decoded(type(model), tmp_path / "out").get_parameter(name), expected[name].bfloat16())


@pytest.mark.parametrize("name", ["weight_scale_inv", "scale", "qscale_weight"])
@pytest.mark.parametrize(
    "scales",
    [
        f32([[1], [4]]),
        f32([[1], [4]]).astype(ml_dtypes.bfloat16),
        u8([[127], [129]]),
        u8([[127], [129]]).view(ml_dtypes.float8_e8m0fnu),
    ],
    ids=lambda scales: scales.dtype.name,
)
def test_every_spelling_of_a_short_last_block_in_another_shard(tmp_path, name, scales):
    tensors = {"a.weight": RAGGED["a.weight"], f"a.{name}": scales, "norm.scale": f32([2])}
    checkpoint = nf.load(write(tmp_path / "a", tensors, {**CONFIG, "scale_fmt": "ue8m0"}, n_shards=2))
    assert list(checkpoint) == ["a.weight", "norm.scale"]
    assert decoded(checkpoint, "a.weight")[:, 0].tolist() == [1] * 128 + [4] * 2


def test_without_a_config_the_block_size_is_never_guessed(tmp_path):
    write(tmp_path / "a", RAGGED, None)
    with pytest.raises(nf.CheckpointError, match=r"as fp8 it lacks a config\.json with its weight_block_size"):
        nf.load(tmp_path / "a")
    with pytest.raises(nf.CheckpointError, match="would be a guess"):
        nf.load(tmp_path / "a", dialect="fp8")
    whole = {"b.weight": e4m3(0x38, (256, 128)), "b.weight_scale_inv": f32([[1], [4]])}
    assert nf.load(write(tmp_path / "b", RAGGED | whole, None), dialect="fp8")["a.weight"].scheme == nf.fp8_block


def test_fp4_experts_among_fp8_layers(tmp_path):
    expert = {"ffn.experts.0.w1.weight": u8(E2M1_BYTES, (1, 16)).view(np.int8), "ffn.experts.0.w1.scale": u8([[128]])}
    tensors = {**RAGGED, "a.weight_scale_inv": u8([[127], [129]]), **expert}
    config = {**CONFIG, "scale_fmt": "ue8m0", "expert_dtype": "fp4"}
    with pytest.raises(nf.CheckpointError, match="FP4 experts only in DeepSeek-V4"):
        convert_checkpoint(source := write(tmp_path / "a", tensors, config), "fp8", tmp_path / "out", loaders="vllm")
    (source / "config.json").write_text(json.dumps({"model_type": "deepseek_v4", "quantization_config": config}))
    convert_checkpoint(source, "fp8", tmp_path / "out", loaders="vllm")
    assert written_config(tmp_path / "out").items() >= config.items()
    for folder in ("a", "out"):
        assert decoded(nf.load(tmp_path / folder), "ffn.experts.0.w1.weight").tolist() == [[2 * x for x in E2M1 * 4]]


@pytest.mark.parametrize("names", [("weight_scale_inv", "activation_scale"), ("weight_scale", "input_scale")])
def test_static_scales_survive_compressed_tensors_in_other_processes(tmp_path, names):
    tensors = {"a.weight": e4m3(0x7E, (2, 4)), f"a.{names[0]}": f32(2**-9), f"a.{names[1]}": f32(0.1)}
    source = write(tmp_path / "a", {**tensors, "b.k_scale": f32(0.2), "b.v_scale": f32(0.3)}, STATIC, n_shards=2)
    convert_checkpoint(source, "compressed-tensors", tmp_path / "between")
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        report = convert_checkpoint(tmp_path / "between", "fp8", tmp_path / "out", executor=executor)
    assert report.loaders == ("transformers",) and "vLLM has other names" in report.notes[0]
    assert written_config(tmp_path / "out").items() >= STATIC.items()
    assert stored(tmp_path / "out")["a.activation_scale"] == ("F32", (), f32(0.1).tobytes())
    checkpoint = nf.load(tmp_path / "out")
    assert (checkpoint.kv_cache, checkpoint.entries["a.weight"].activations) == (nf.fp8_tensor, nf.fp8_tensor)
    assert [checkpoint[name] for name in ("a.input_scale", "b.k_scale", "b.v_scale")] == list(f32([0.1, 0.2, 0.3]))
    assert decoded(checkpoint, "a.weight").unique().tolist() == [0.875]


def test_one_model_has_one_block_size(tmp_path):
    values = np.arange(256 * 256, dtype=np.float32).reshape(256, 256)
    tensors = {"a.weight": nf.quantize(values, "fp8_tensor"), "b.weight": nf.quantize(values, "fp8_block")}
    nf.save(tmp_path / "a.safetensors", tensors)
    with pytest.raises(nf.CheckpointError, match=r"one block size.*name one scheme"):
        convert_checkpoint(tmp_path / "a.safetensors", "fp8", tmp_path / "out")
    convert_checkpoint(tmp_path / "a.safetensors", "fp8", tmp_path / "out", scheme="fp8_block")
    assert np.array_equal(decoded(nf.load(tmp_path / "out"), "a.weight"), nf.dequantize(tensors["a.weight"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"exclude": ["experts.0"]}, "all the experts of a block"), ({"include": ["embed_tokens"]}, "embeddings")],
)
def test_what_transformers_could_not_load_is_refused(tmp_path, options, message):
    tiny_models.save(tmp_path / "source", "mixtral", num_hidden_layers=1)
    with pytest.raises(nf.CheckpointError, match=message):
        quantize_checkpoint(tmp_path / "source", "fp8_tensor", tmp_path / "out", dialect="fp8", **options)


def test_an_architecture_that_the_kernels_get_wrong_is_decoded_as_it_loads(tmp_path):
    model = tiny_models.save(tmp_path / "source", "falcon", num_hidden_layers=1)
    quantize_checkpoint(tmp_path / "source", "fp8_tensor", tmp_path / "out", dialect="fp8")
    assert FineGrainedFP8Config.from_dict(written_config(tmp_path / "out")).dequantize
    theirs.replace_with_fp8_linear(model, ["lm_head"], FineGrainedFP8Config(), pre_quantized=True)
    assert not any(isinstance(module, theirs.FP8Linear) for module in model.modules())


STACK = {"m.experts.gate_up_proj": e4m3(0, (2, 64, 64)), "m.experts.gate_up_proj_scale_inv": f32([[[1]], [[1]]])}


@pytest.mark.parametrize(
    ("tensors", "changes", "message"),
    [
        ({}, {"fmt": "e5m2"}, "fmt 'e5m2'"),
        ({}, {"scale_fmt": "ue4m3"}, "scale_fmt 'ue4m3'"),
        ({}, {"weight_block_size": [64, 64]}, "does not describe"),
        ({}, {"weight_block_size": [0, 128]}, "two positive integers"),
        ({}, {"activation_scheme": "static"}, "missing its 'a.activation_scale'"),
        ({"b.activation_scale": f32(1)}, {}, "belongs to nothing"),
        ({"b.kv_scale": f32([1, 1])}, {}, "'b.kv_scale' belongs to nothing"),
        ({"a.scale": f32([[1], [1]])}, {}, "has both"),
        ({"a.weight_scale_inv": None}, {}, "has no scale"),
        ({"a.weight": None}, {}, "missing its 'a.weight'"),
        ({"a.weight": np.ones((130, 128), np.float16)}, {}, "is F16"),
        ({"a.weight": np.ones((130, 128), np.int8)}, {}, "does not describe"),
        (STACK, {}, r"may be stored \(experts, in, out\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(tmp_path, tensors, changes, message):
    with pytest.raises(nf.CheckpointError, match=message):
        nf.load(write(tmp_path / "a", RAGGED | tensors, CONFIG | changes, hidden_size=64))


@pytest.mark.parametrize(("scale", "scale_fmt"), [(4, "ue8m0"), (3, None)])
def test_ue8m0_is_kept_for_float_scales_that_are_powers_of_two(tmp_path, scale, scale_fmt):
    source = write(
        tmp_path / "a", {**RAGGED, "a.weight_scale_inv": f32([[1], [scale]])}, CONFIG | {"scale_fmt": "ue8m0"}
    )
    convert_checkpoint(source, "compressed-tensors", tmp_path / "between")
    for start in (source, tmp_path / "between"):
        output = convert_checkpoint(start, "fp8", tmp_path / f"from-{start.name}", loaders="vllm").output
        assert written_config(output).get("scale_fmt") == scale_fmt
        assert nf.load(output).entries["a.weight"].scheme == nf.fp8_block
