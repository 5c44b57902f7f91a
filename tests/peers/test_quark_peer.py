"""Quark quantizes and exports tiny models, and imports ours."""

import json

import numpy as np
import pytest
import small_checkpoints
import tiny_models
import torch
from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors, import_model_from_safetensors
from quark.torch.export.nn.modules.qparamslinear import QParamsLinear
from quark.torch.quantization.config.config import QConfig, QLayerConfig, QTensorConfig
from quark.torch.utils.llm import preprocess_for_quantization

import narrowfloat as nf
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint


@pytest.fixture(autouse=True)
def _without_compiling():
    with torch.compiler.set_stance("force_eager"):
        yield


def export(folder, model_type, scheme, **options):
    model = tiny_models.build(model_type)
    model.config.architectures = [type(model).__name__]
    preprocess_for_quantization(model)
    if isinstance(scheme, str):
        quantizer = ModelQuantizer(LLMTemplate.get(model_type).get_config(scheme, **options))
    else:
        quantizer = ModelQuantizer(QConfig(QLayerConfig(weight=QTensorConfig.from_dict(scheme)), exclude=["lm_head"]))
    model = quantizer.quantize_model(model, torch.utils.data.DataLoader(torch.arange(3, 11)[None]))
    export_safetensors(quantizer.freeze(model), folder)
    return folder


def imported(model_type, folder, **changes):
    model = tiny_models.build(model_type, **changes)
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)  # so that whatever is not loaded shows
    return import_model_from_safetensors(model, str(folder), device="cpu")


def check(model, folder):
    """Quark's layers hold our numbers, to the rounding of the dtype that it decodes them to."""
    ours, size = nf.load(folder), 0
    owners = {part: name for name, entry in ours.entries.items() for part in entry.parts}
    assert ours.dialect == "quark"
    for module, layer in model.named_modules():
        if isinstance(layer, QParamsLinear) and layer.weight_quantizer is not None:
            values = nf.dequantize(ours[owners[f"{module}.weight"]])
            values = values[int(module.split(".")[-2])] if values.ndim == 3 else values
            theirs = layer.weight_quantizer(layer.weight.data)
            assert torch.equal(theirs, torch.from_numpy(values).to(theirs.dtype))
            size += values.size
    assert size == sum(entry.size for entry in ours.entries.values() if entry.scheme) > 0
    return ours


@pytest.mark.parametrize(
    ("model_type", "scheme", "options", "activations"),
    [
        ("llama", "fp8", {"kv_cache_scheme": "fp8"}, "fp8_tensor"),
        ("llama", "fp8", {"kv_cache_scheme": "fp8", "exclude_layers": ["lm_head", "*self_attn*"]}, "None"),
        ("llama", "mxfp4", {"layer_config": {"*self_attn*": "ptpc_fp8"}}, "fp8_row"),
        ("llama", "mxfp4_weight_only", {}, "None"),
        ("llama", "mxfp4_fp8", {}, "fp8_tensor"),
        ("llama", "mxfp6_e2m3", {}, "mxfp6"),
        ("llama", "mxfp6_e3m2", {}, "mxfp6_e3m2"),
        ("llama", "nvfp4", {}, "nvfp4"),
        ("qwen3_moe", "mxfp4", {}, "mxfp4"),
        ("mixtral", "mxfp4", {}, "mxfp4"),
        ("gpt_oss", "mxfp4", {}, "mxfp4"),
    ],
)
def test_we_read_its_export_and_write_one_that_it_runs_alike(tmp_path, model_type, scheme, options, activations):
    theirs = export(tmp_path / "theirs", model_type, scheme, **options)
    model = imported(model_type, theirs)
    ours = check(model, theirs)
    assert str(ours.entries[small_checkpoints.Q].activations) == activations
    assert ours.kv_cache == (nf.fp8_tensor if "kv_cache_scheme" in options else None)

    convert_checkpoint(theirs, "narrowfloat", tmp_path / "between")
    loaders = ["quark"] if model_type == "mixtral" else ["quark", "vllm"]
    convert_checkpoint(tmp_path / "between", "quark", tmp_path / "ours", loaders=loaders)
    assert small_checkpoints.stored(tmp_path / "ours") == small_checkpoints.stored(theirs)
    assert torch.equal(tiny_models.run(imported(model_type, tmp_path / "ours")), tiny_models.run(model))


@pytest.mark.parametrize(
    ("model_type", "scheme"),
    [("llama", s) for s in ("mxfp4", "nvfp4", "fp8_tensor", "fp8_row", "mxfp6", "mxfp6_e3m2")]
    + [("gpt_oss", scheme) for scheme in ("mxfp4", "nvfp4", "fp8_tensor", "fp8_row")]
    + [("qwen3_moe", "mxfp4"), ("mixtral", "mxfp4"), ("deepseek_v3", "mxfp4")],
)
def test_it_imports_what_we_quantize(tmp_path, model_type, scheme):
    original = tiny_models.save(tmp_path / "original", model_type)
    quantize_checkpoint(tmp_path / "original", scheme, tmp_path / "ours", dialect="quark", loaders=["quark"])
    convert_checkpoint(tmp_path / "ours", "bfloat16", tmp_path / "plain")
    expected = tiny_models.run(tiny_models.load(type(original), tmp_path / "plain"))
    models = [imported(model_type, tmp_path / "ours")]
    if scheme == "nvfp4" or model_type != "llama":
        with pytest.raises(ValueError, match="transformers would load wrong values"):
            type(original).from_pretrained(tmp_path / "ours")
        # Without that protection, transformers does lose tensors.
        path = tmp_path / "ours" / "config.json"
        config = json.loads(path.read_text())
        del config["transformers_weights"]
        path.write_text(json.dumps(config))
        _, info = type(original).from_pretrained(
            tmp_path / "ours", output_loading_info=True, ignore_mismatched_sizes=True
        )
        assert info["missing_keys"] or info["unexpected_keys"]
    else:
        models.append(tiny_models.load(type(original), tmp_path / "ours"))
    for model in models:
        check(model, tmp_path / "ours")
        torch.testing.assert_close(tiny_models.run(model), expected, rtol=0, atol=0.02)


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
@pytest.mark.parametrize("scheme", ["fp8_tensor", "fp8_row"])
def test_it_imports_the_dynamic_activations_that_we_add_for_vllm(tmp_path, model_type, scheme):
    original = tiny_models.save(tmp_path / "original", model_type)
    quantize_checkpoint(tmp_path / "original", scheme, tmp_path / "ours", dialect="quark")
    model = imported(model_type, tmp_path / "ours")
    check(model, tmp_path / "ours")
    layers = [each for each in model.modules() if isinstance(each, QParamsLinear) and each.weight_quantizer is not None]
    assert all(layer.input_quantizer is not None for layer in layers)
    found, expected = tiny_models.run(model).float(), tiny_models.run(original).float()
    assert (found - expected).norm() < 0.15 * expected.norm()


@pytest.mark.parametrize("model_type", ["gpt_oss", "qwen3_moe", "mixtral"])
def test_transformers_loads_its_experts_once_they_are_bfloat16(tmp_path, model_type):
    convert_checkpoint(export(tmp_path / "theirs", model_type, "ptpc_fp8"), "bfloat16", tmp_path / "plain")
    original = tiny_models.build(model_type)
    for name, found in tiny_models.load(type(original), tmp_path / "plain").state_dict().items():
        torch.testing.assert_close(found, original.state_dict()[name], rtol=0.08, atol=1e-4)


E5M2 = {"dtype": "fp8_e5m2", "qscheme": "per_tensor", "observer_cls": "PerTensorMinMaxObserver", "is_dynamic": False}
E5M2 |= {"ch_axis": None, "group_size": None, "symmetric": True, "scale_type": "float", "round_method": "half_even"}


def test_we_read_its_e5m2(tmp_path):
    check(imported("llama", export(tmp_path, "llama", E5M2)), tmp_path)


def test_we_read_fp8_blocks_as_it_does(tmp_path):
    """Quark only passes these on, from models that have them."""
    tiny_models.save(tmp_path / "original", "llama", torch.float32, num_key_value_heads=4)
    quantize_checkpoint(tmp_path / "original", "fp8_block", tmp_path / "blocks", dialect="compressed-tensors")
    spec = QTensorConfig.from_dict(
        E5M2
        | {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [128, 128]}
        | {"observer_cls": "PerBlock2DMinMaxObserver"}
    )
    config = QConfig(QLayerConfig(weight=spec), exclude=["lm_head"]).to_dict()
    config |= {"quant_method": "quark", "export": {"weight_format": "real_quantized", "pack_method": "reorder"}}
    path = tmp_path / "blocks" / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "quantization_config": config}))
    check(imported("llama", path.parent, num_key_value_heads=4), path.parent)


def test_a_fused_projection_has_one_scale_for_keys_and_values(tmp_path):
    theirs = export(tmp_path, "phi3", "fp8", kv_cache_scheme="fp8")
    model = imported("phi3", theirs)
    ours, scale = check(model, theirs), model.model.layers[1].self_attn.qkv_proj.output_quantizer.scale.item()
    assert [np.float32(ours[f"model.layers.1.self_attn.{kind}_scale"]) for kind in "kv"] == [scale, scale]


@pytest.mark.parametrize(("scheme", "message"), [("int4_wo_32", "int4"), ("amdfp4", "e5m3"), ("int4_fp8", "int4")])
def test_the_rest_is_refused_by_name(tmp_path, scheme, message):
    with pytest.raises(nf.CheckpointError, match=message):
        nf.load(export(tmp_path, "llama", scheme))
