"""The compressed-tensors dialect, against that package and transformers, and on literal bytes."""

import json
import pickle

import ml_dtypes
import numpy as np
import pytest
import tiny_models
import torch
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.entrypoints.convert import convert_checkpoint as their_convert
from compressed_tensors.entrypoints.convert.converters.moe_expert_packer import MoEExpertPacker
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from literal_checkpoints import E2M1, E2M1_BYTES, assert_same_weights, decoded, e4m3, f32, u8, write
from safetensors.numpy import save_file
from small_checkpoints import stored

import narrowfloat as nf
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint

FP8 = {"type": "float", "num_bits": 8, "strategy": "tensor"}
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
BLOCK = {**FP8, "strategy": "block", "block_structure": [128, 128]}
ONE = {"a.weight": e4m3(0x7E, (2, 4)), "a.weight_scale": f32([2**-9])}


def config(weights=FP8, inputs=None, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **more}


@torch.no_grad()
def save_theirs(folder, groups, **more):
    """A Llama that compressed-tensors calibrates, compresses and describes."""
    model = tiny_models.build("llama", num_hidden_layers=1)
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups=groups, ignore=["lm_head"], **more))
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if name in ("input_scale", "input_global_scale", "k_scale", "v_scale"):
                parameter.uniform_(*((100, 200) if "global" in name else (0.01, 0.02)))
        if arguments := getattr(getattr(module, "quantization_scheme", None), "weights", None):
            weight, divisor = module.weight, None
            if arguments.strategy == "tensor_group":
                divisor = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
            rows, columns = (*module.weight_scale.shape, 1)[:2]
            amax = weight.reshape(rows, len(weight) // rows, columns, -1).abs().amax((1, 3))
            scales, _ = calculate_qparams(-amax, amax, arguments, global_scale=divisor)
            module.weight_scale.copy_(scales.reshape(module.weight_scale.shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return type(model)


def custom(targets, **weights):
    return ct.QuantizationScheme(targets=targets, weights=ct.QuantizationArgs(**FP8 | weights))


MIXED = {
    "FP8_DYNAMIC": ["Linear"],
    "NVFP4": ["re:.*mlp"],
    "MXFP8": ["model.layers.0.mlp.down_proj"],
    "FP8": ["re:.*o_proj$"],
}


@pytest.mark.parametrize(
    ("groups", "kv_strategy", "scheme", "activations"),
    [
        ({"FP8": ["Linear"]}, "tensor", "float8_e4m3fn/allxall/bfloat16", nf.fp8_tensor),
        ({"FP8_DYNAMIC": ["Linear"]}, "attn_head", "float8_e4m3fn/1xall/bfloat16", nf.fp8_row),
        ({"FP8_BLOCK": ["re:.*(q|up)_proj"]}, None, "float8_e4m3fn/128x128/bfloat16", nf.fp8_group),
        (
            {"g": custom(["Linear"], strategy="block", block_structure=[32, 64])},
            None,
            "float8_e4m3fn/32x64/bfloat16",
            None,
        ),
        (
            {"g": custom(["Linear", "Embedding"], strategy="group", group_size=32)},
            None,
            "float8_e4m3fn/1x32/bfloat16",
            None,
        ),
        ({"MXFP8": ["Linear"]}, None, "mxfp8", nf.mxfp8),
        ({"MXFP6A8": ["Linear"]}, None, "mxfp6", nf.mxfp8),
        ({"MXFP4": ["Linear"]}, None, "mxfp4", nf.mxfp4),
        ({"NVFP4A16": ["Linear"]}, None, "nvfp4", None),
        (MIXED, "tensor", "nvfp4", nf.nvfp4),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else str(value),
)
def test_they_write_we_read_and_rewrite_and_they_read(tmp_path, groups, kv_strategy, scheme, activations):
    kv_cache = kv_strategy and ct.QuantizationArgs(**FP8 | {"strategy": kv_strategy})
    model_class = save_theirs(tmp_path / "theirs", groups, kv_cache_scheme=kv_cache)
    theirs, checkpoint = tiny_models.load(model_class, tmp_path / "theirs"), nf.load(tmp_path / "theirs")
    outputs, entry = tiny_models.run(theirs), checkpoint.entries["model.layers.0.mlp.up_proj.weight"]
    assert (checkpoint.dialect, entry.scheme.name, entry.activations) == ("compressed-tensors", scheme, activations)
    assert checkpoint.kv_cache == (kv_cache and nf.fp8_tensor)
    for name, entry in checkpoint.entries.items():
        if entry.scheme:  # they divide by NVFP4's global scale where we multiply, which can move a tie in bfloat16
            tolerance = 2**-7 if entry.scheme == nf.nvfp4 else 0
            torch.testing.assert_close(
                decoded(checkpoint, name).bfloat16(), theirs.get_parameter(name), rtol=tolerance, atol=0
            )

    convert_checkpoint(tmp_path / "theirs", "narrowfloat", tmp_path / "own")
    report = convert_checkpoint(tmp_path / "own", "compressed-tensors", tmp_path / "ours", loaders="transformers")
    assert not report.notes
    assert stored(tmp_path / "ours") == stored(tmp_path / "theirs")
    again = nf.load(tmp_path / "ours")
    assert [(e.scheme, e.activations) for e in again.entries.values()] == [
        (e.scheme, e.activations) for e in checkpoint.entries.values()
    ]
    assert torch.equal(tiny_models.run(tiny_models.load(model_class, tmp_path / "ours")), outputs)


def mixture(tmp_path, model_type, first, second, part):
    """A model in our own dialect, quantized to `second` where a name has `part` and to `first` elsewhere."""
    model = tiny_models.save(tmp_path / "source", model_type)
    for scheme in (first, second):
        quantize_checkpoint(tmp_path / "source", scheme, tmp_path / scheme, dialect="narrowfloat")
    one, other = nf.load(tmp_path / first), nf.load(tmp_path / second)
    (tmp_path / "mixed").mkdir()
    model.config.save_pretrained(tmp_path / "mixed")
    nf.save(tmp_path / "mixed/model.safetensors", {name: (other if part in name else one)[name] for name in one})
    return type(model)


@pytest.mark.parametrize(
    ("model_type", "part", "problem"),
    [
        ("llama", "layers.1.mlp", None),
        ("deepseek_v3", ".experts.", None),
        ("mixtral", ".experts.", None),
        ("mixtral", "layers.1.block", "decodes all experts by one scheme"),
        ("bert", "layer.1", "decodes this model's layers by one scheme"),
    ],
)
def test_mixed_schemes_load_or_are_refused(tmp_path, model_type, part, problem):
    model_class = mixture(tmp_path, model_type, "mxfp6", "mxfp4", part)
    if problem:
        with pytest.raises(nf.CheckpointError, match=problem):
            convert_checkpoint(tmp_path / "mixed", "compressed-tensors", tmp_path / "out")
    loader = "narrowfloat" if problem else "transformers"
    assert not convert_checkpoint(tmp_path / "mixed", "compressed-tensors", tmp_path / "out", loaders=loader).notes
    found, expected = (nf.load(tmp_path / name).entries for name in ("out", "mixed"))
    assert [entry.scheme for entry in found.values()] == [entry.scheme for entry in expected.values()]
    if problem:
        return
    convert_checkpoint(tmp_path / "mixed", "bfloat16", tmp_path / "dense")
    ours = tiny_models.load(model_class, tmp_path / "out")
    tiny_models.run(ours)
    assert_same_weights(ours, tiny_models.load(model_class, tmp_path / "dense"))


def test_experts_that_they_stack(tmp_path):
    tiny_models.save(tmp_path / "source", "qwen3_moe", num_hidden_layers=1)
    quantize_checkpoint(tmp_path / "source", "mxfp4", tmp_path / "apart")
    their_convert(tmp_path / "apart", tmp_path / "stacked", MoEExpertPacker.from_pretrained(tmp_path / "apart"), 1)
    apart, experts = nf.load(tmp_path / "apart"), "model.layers.0.mlp.experts"
    expected = torch.stack([decoded(apart, f"{experts}.{number}.down_proj.weight") for number in range(4)])
    assert torch.equal(decoded(nf.load(tmp_path / "stacked"), f"{experts}.down_proj.weight"), expected)
    convert_checkpoint(tmp_path / "stacked", "compressed-tensors", tmp_path / "out")
    assert stored(tmp_path / "out") == stored(tmp_path / "apart")


def test_nibble_order_and_the_dividing_scales(tmp_path):
    tensors = {
        "a.weight_packed": u8(E2M1_BYTES, (1, 8)),
        "a.weight_scale": e4m3([[0x7E]]),
        "a.weight_global_scale": f32([4096]),
        "a.input_global_scale": f32([8]),
    }
    checkpoint = nf.load(write(tmp_path / "a", tensors, config(NVFP4, {**NVFP4, "dynamic": "local"})))
    assert decoded(checkpoint, "a.weight").tolist() == [[value / 6 * 0.65625 for value in E2M1 * 2]]
    assert checkpoint["a.input_scale"].tolist() == [0.125]
    entry = pickle.loads(pickle.dumps(checkpoint.entries["a.weight"]))
    assert nf.dequantize(entry.read())[0, 7] == 0.65625

    save_file(tensors, tmp_path / "lone.safetensors")
    with pytest.raises(nf.CheckpointError, match=r"as compressed-tensors it lacks a config\.json"):
        nf.load(tmp_path / "lone.safetensors")
    lone = nf.load(tmp_path / "lone.safetensors", dialect="compressed-tensors")
    assert (list(lone), decoded(lone, "a.weight")[0, 7]) == (list(checkpoint), 0.65625)


def test_a_scale_in_another_shard_and_zero_points_of_zero(tmp_path):
    tensors = {**ONE, "a.weight_zero_point": e4m3([0])}
    checkpoint = nf.load(write(tmp_path / "a", tensors, config(quantization_status="frozen"), n_shards=3))
    assert list(checkpoint) == ["a.weight"]
    assert decoded(checkpoint, "a.weight").unique().tolist() == [0.875]


def test_the_block_size_is_never_guessed(tmp_path):
    tensors = {"a.weight": e4m3(0x38, (130, 128)), "a.weight_scale": f32([[1], [4]])}
    assert (
        decoded(nf.load(write(tmp_path / "a", tensors, config(BLOCK))), "a.weight")[:, 0].tolist()
        == [1] * 128 + [4] * 2
    )
    with pytest.raises(nf.CheckpointError, match="would be a guess"):
        nf.load(write(tmp_path / "b", tensors, None), dialect="compressed-tensors")


def test_float32_scales_are_kept(tmp_path):
    source = write(tmp_path / "a", {**ONE, "a.weight_scale": f32([0.1])}, config())
    convert_checkpoint(source, "compressed-tensors", tmp_path / "out")
    assert stored(tmp_path / "out") == stored(source)


def test_activations_with_power_of_two_scales_are_not_called_mx(tmp_path):
    tensors = {"a.weight": e4m3(0x38, (2, 128)), "a.scale": u8([[129]])}
    source = write(
        tmp_path / "a", tensors, {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    )
    convert_checkpoint(source, "compressed-tensors", tmp_path / "out")
    written = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    group = ct.QuantizationConfig(**written).config_groups["group_0"]
    assert (group.input_activations.group_size, group.input_activations.scale_dtype) == (128, None)
    assert stored(tmp_path / "out")["a.weight_scale"] == ("F32", (1, 1), f32(4).tobytes())
    assert nf.load(tmp_path / "out").entries["a.weight"].activations.name == "float8_e4m3fn/1x128/float8_e8m0fnu"


IN_BLOCKS = {"a.weight_scale": f32([[1, 2], [3, 4]])}  # of a size that nothing gives
TWO_GROUPS = {name: {"targets": [name], "weights": weights} for name, weights in (("b", FP8), ("c", BLOCK))}


@pytest.mark.parametrize(
    ("tensors", "said", "message"),
    [
        ({}, config({"type": "int", "num_bits": 4}), "weights are int4"),
        ({}, config(inputs={"type": "int", "dynamic": True}), "activations are int8"),
        ({}, config({"type": "codebook", "num_bits": 3}), "codebook3"),
        ({}, config({**FP8, "symmetric": False}), "zero points"),
        ({}, config({**FP8, "actorder": "group"}), "actorder"),
        ({}, config({**NVFP4, "group_size": 8}), "group size 8"),
        ({}, config(format="marlin-24"), "marlin-24"),
        ({}, config(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        ({}, config(transform_config={"config_groups": {"u": {"type": "hadamard"}}}), "rotated"),
        (IN_BLOCKS, config(ignore=["re:a"]), "ignores 're:a'"),
        ({}, config(ignore=["re:("]), "the pattern"),
        (IN_BLOCKS, config(config_groups=TWO_GROUPS), "no config group targets it"),
        ({}, config(config_groups={"FP8": ["Linear"]}), "not spelled out"),
        ({}, config(None, FP8), "inputs alone"),
        ({}, config(inputs=FP8), "missing its 'a.input_scale'"),
        ({}, config(kv_cache_scheme=FP8), "no k_scale"),
        ({}, config(kv_cache_scheme={"type": "int"}), "keys and values are int8"),
        (IN_BLOCKS, config(NVFP4), "missing its 'a.weight_packed'"),
        (IN_BLOCKS, config({**FP8, "strategy": "channel"}), "does not describe"),
        ({"b.k_scale": f32([1])}, config(kv_cache_scheme=FP8), "missing its 'b.v_scale'"),
        ({"a.input_scale": f32([1])}, config(), "'a.input_scale' belongs to nothing"),
        ({"a.weight_global_scale": f32([1])}, config(), "weight_global_scale"),
        ({"a.weight_zero_point": e4m3([1])}, config(), "is not zero"),
        ({"a.weight_scale": None}, config(), "has no scale"),
        ({"a.weight_scale": u8([127])}, config(), "is U8"),
        ({"a.weight": np.ones((2, 4), np.int8)}, config(), "is I8"),
        ({"a.weight": np.ones((2, 4), ml_dtypes.bfloat16)}, config(quantization_status="frozen"), "still bfloat16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(tmp_path, tensors, said, message):
    with pytest.raises(nf.CheckpointError, match=message):
        nf.load(write(tmp_path / "a", ONE | tensors, said))
