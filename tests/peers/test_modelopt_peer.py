"""ModelOpt quantizes and exports tiny models. It has no loader for its export, so its tensor classes decode."""

import copy
import json

import modelopt.torch.quantization as mtq
import numpy as np
import pytest
import small_checkpoints
import tiny_models
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor
from safetensors.torch import load_file

import narrowfloat as nf
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint

LLAMA4 = {**tiny_models.MOE, "num_local_experts": 4, "intermediate_size_mlp": 256, "intermediate_size": 192}
MLP_IN_NVFP4 = [
    {**entry, "quantizer_name": f"*mlp{entry['quantizer_name']}"}
    for entry in mtq.NVFP4_DEFAULT_CFG["quant_cfg"]
    if entry["quantizer_name"] in ("*weight_quantizer", "*input_quantizer")
] + [{"quantizer_name": "*mlp.gate.*", "enable": False}]


def build(model_type, **changes):
    model = tiny_models.build(model_type, **(LLAMA4 if model_type == "llama4_text" else {}), **changes)
    model.config.architectures = [type(model).__name__]
    return model


def export(folder, model_type, recipe, more=()):
    """Beside it goes the model as it was."""
    model, config = build(model_type), copy.deepcopy(getattr(mtq, recipe))
    build(model_type).save_pretrained(folder / "original")
    config["quant_cfg"] += copy.deepcopy(list(more))
    export_hf_checkpoint(mtq.quantize(model, config, tiny_models.run), export_dir=folder / "theirs")
    return folder / "theirs"


def settings(folder):
    return json.loads((folder / "hf_quant_config.json").read_text())


def decode(tensors, module):
    """(out, in) in float32, by ModelOpt's classes."""
    is_stack = module in tensors
    data = tensors[module if is_stack else f"{module}.weight"]
    prefix = module + ("_" if is_stack else ".")
    scales, t = tensors[f"{prefix}weight_scale"], tensors.get(f"{prefix}weight_scale_2")
    if is_stack:
        data, scales = data.mT.contiguous(), scales if t is None else scales.mT.contiguous()
    shape = torch.Size([*data.shape[:-1], data.shape[-1] * (2 if data.dtype == torch.uint8 else 1)])
    blocks = {-1: shape[-1] // scales.shape[-1]} if scales.ndim else None
    if t is not None:
        return NVFP4QTensor(shape, torch.float32, data).dequantize(scale=scales, double_scale=t, block_sizes=blocks)
    if data.dtype == torch.uint8:
        return MXFP4QTensor(shape, torch.float32, data).dequantize(scale=scales.reshape(-1, 1), block_sizes=blocks)
    if scales.dtype == torch.uint8:
        return MXFP8QTensor(shape, torch.float32, data).dequantize(scale=scales)
    if scales.ndim == 4:
        return FP8QTensor(shape, torch.float32, data).dequantize(
            scale=scales[:, 0, :, 0], block_sizes={-1: 128, -2: 128}
        )
    return FP8QTensor(shape, torch.float32, data).dequantize(scale=scales[:, None] if scales.ndim else scales)


def check(folder, original):
    """We find ModelOpt's numbers, and those are the model's."""
    ours, tensors, before = nf.load(folder), load_file(folder / "model.safetensors"), nf.load(original)
    names = [name for name, entry in ours.entries.items() if entry.scheme]
    assert ours.dialect == "modelopt"
    assert len(names) == sum(name.endswith("weight_scale") for name in tensors) >= 12
    for name in names:
        values = nf.dequantize(ours[name])
        np.testing.assert_array_equal(values, decode(tensors, name.removesuffix(".weight")).numpy())
        old_name, turned = ours.unquantized(name)
        old = before[old_name].astype(np.float32)
        assert np.linalg.norm(values - (old.swapaxes(-1, -2) if turned else old)) < 0.15 * np.linalg.norm(old)
    return ours


SAME_AGAIN = [
    ("llama", "FP8_DEFAULT_CFG", mtq.FP8_KV_CFG["quant_cfg"], "fp8_tensor", "fp8_tensor"),
    ("llama", "NVFP4_DEFAULT_CFG", mtq.NVFP4_KV_CFG["quant_cfg"], "nvfp4", "nvfp4"),
    ("llama", "FP8_DEFAULT_CFG", [{"quantizer_name": "*input_quantizer", "enable": False}], "None", "None"),
    ("llama", "W4A16_NVFP4_CFG", (), "None", "None"),
    ("llama", "FP8_PER_CHANNEL_PER_TOKEN_CFG", (), "fp8_row", "None"),
    ("llama", "MXFP8_DEFAULT_CFG", (), "mxfp8", "None"),
    ("llama", "FP8_DEFAULT_CFG", MLP_IN_NVFP4, "fp8_tensor", "None"),
    ("qwen3_moe", "FP8_DEFAULT_CFG", MLP_IN_NVFP4, "fp8_tensor", "None"),
    ("mixtral", "FP8_DEFAULT_CFG", MLP_IN_NVFP4, "fp8_tensor", "None"),
    *((model, "FP8_DEFAULT_CFG", (), "fp8_tensor", "None") for model in ("gpt_oss", "llama4_text")),
    *((model, "NVFP4_DEFAULT_CFG", (), "nvfp4", "None") for model in ("gpt_oss", "llama4_text")),
]


@pytest.mark.parametrize(("model_type", "recipe", "more", "activations", "cache"), SAME_AGAIN)
def test_we_read_its_export_and_write_it_again_byte_for_byte(tmp_path, model_type, recipe, more, activations, cache):
    theirs = export(tmp_path, model_type, recipe, more)
    ours = check(theirs, tmp_path / "original")
    assert (str(ours.entries[small_checkpoints.Q].activations), str(ours.kv_cache)) == (activations, cache)

    convert_checkpoint(theirs, "narrowfloat", tmp_path / "between")
    loaders = ["narrowfloat"] if model_type in ("gpt_oss", "llama4_text") else None  # vLLM cannot load their stacks
    convert_checkpoint(tmp_path / "between", "modelopt", tmp_path / "ours", loaders=loaders)
    assert small_checkpoints.stored(tmp_path / "ours") == small_checkpoints.stored(theirs)
    found, expected = (settings(folder)["quantization"] for folder in (tmp_path / "ours", theirs))
    assert set(found.pop("exclude_modules")) >= {"lm_head"} <= set(expected.pop("exclude_modules"))
    if expected["quant_algo"] == "FP8" and activations == "None":
        expected["quant_algo"] = "W8A16_FP8"  # under ModelOpt's label, vLLM would expect input scales
    assert found == expected

    (theirs / "hf_quant_config.json").unlink()
    flat = check(theirs, tmp_path / "original")
    assert flat.kv_cache == ours.kv_cache


@pytest.mark.parametrize(
    "recipe", ["FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "MXFP4_DEFAULT_CFG", "W4A8_MXFP4_FP8_CFG", "W4A8_NVFP4_FP8_CFG"]
)
def test_its_other_exports_keep_their_values_in_what_we_write(tmp_path, recipe):
    before = check(export(tmp_path, "llama", recipe), tmp_path / "original")
    loaders = ["narrowfloat"] if "BLOCKWISE" in recipe else None  # vLLM misreads the short blocks of k_proj
    convert_checkpoint(before.path, "modelopt", tmp_path / "ours", loaders=loaders)
    after = check(tmp_path / "ours", tmp_path / "original")
    for name in (name for name, entry in before.entries.items() if entry.scheme):
        np.testing.assert_array_equal(nf.dequantize(after[name]), nf.dequantize(before[name]))


@pytest.mark.parametrize(
    ("model_type", "scheme", "loader"),
    [
        *(("llama", scheme, "vllm") for scheme in ("nvfp4", "fp8_tensor", "fp8_row", "fp8_block", "mxfp8")),
        ("llama", "fp8_block", "narrowfloat"),
        ("gpt_oss", "nvfp4", "narrowfloat"),
        ("gpt_oss", "fp8_tensor", "narrowfloat"),
        ("llama4_text", "nvfp4", "narrowfloat"),
        ("llama4_text", "fp8_tensor", "narrowfloat"),
    ],
)
def test_it_decodes_what_we_quantize_and_derives_the_same_flat_config(tmp_path, model_type, scheme, loader):
    whole_blocks = {"num_key_value_heads": 4} if (scheme, loader) == ("fp8_block", "vllm") else {}
    build(model_type, **whole_blocks).save_pretrained(tmp_path / "original")
    quantize_checkpoint(tmp_path / "original", scheme, tmp_path / "ours", dialect="modelopt", loaders=[loader])
    ours = check(tmp_path / "ours", tmp_path / "original")
    expected = convert_hf_quant_config_format(settings(ours.path))
    if scheme == "fp8_tensor":  # ModelOpt derives no groups for W8A16_FP8, so take its FP8 without the inputs
        assert expected["quant_algo"] == "W8A16_FP8"
        groups = convert_hf_quant_config_format({"quantization": {"quant_algo": "FP8"}})["config_groups"]
        del groups["group_0"]["input_activations"]
        expected.setdefault("config_groups", groups)
    if (scheme, loader) == ("fp8_block", "narrowfloat"):  # hidden from vLLM, which would misread the short blocks
        expected |= {"quant_method": "narrowfloat", "stored_quant_method": expected["quant_method"]}
    assert json.loads((ours.path / "config.json").read_text())["quantization_config"] == expected


@pytest.mark.parametrize("model_type", ["gpt_oss", "llama4_text", "mixtral"])
def test_transformers_loads_its_experts_once_they_are_bfloat16(tmp_path, model_type):
    convert_checkpoint(export(tmp_path, model_type, "FP8_DEFAULT_CFG"), "bfloat16", tmp_path / "plain")
    original = build(model_type)
    for name, found in tiny_models.load(type(original), tmp_path / "plain").state_dict().items():
        torch.testing.assert_close(found, original.state_dict()[name], rtol=0.08, atol=1e-4)


@pytest.mark.parametrize(
    ("recipe", "more", "message"),
    [
        ("INT8_SMOOTHQUANT_CFG", (), "W8A8_SQ_PER_CHANNEL"),
        ("INT4_AWQ_CFG", (), "W4A16_AWQ"),
        ("FP8_DEFAULT_CFG", mtq.FP8_AFFINE_KV_CFG["quant_cfg"], "_bias"),
    ],
)
def test_the_rest_is_refused_by_name(tmp_path, recipe, more, message):
    with pytest.raises(nf.CheckpointError, match=message):
        nf.load(export(tmp_path, "llama", recipe, more))
