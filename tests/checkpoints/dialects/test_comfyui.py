import json
import pickle

import ml_dtypes
import numpy as np
import pytest
import small_checkpoints as small
from safetensors.numpy import save_file

import narrowfloat as nf
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
RAMP = [0, 0.5, 1, 1.5, 2, 3, 4, 6] * 2 + [-6] * 16


def scalar(value):
    return np.array(value, np.float32)


def mark(format, **settings):
    return np.frombuffer(json.dumps({"format": format, **settings}).encode(), np.uint8)


def header(layers, **more):
    return {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers, **more})}


def save(tmp_path, tensors, metadata=None):
    save_file(
        {name: value for name, value in tensors.items() if value is not None}, tmp_path / "m.safetensors", metadata
    )
    return tmp_path / "m.safetensors"


def fp8(scale="weight_scale", module="a"):
    return {f"{module}.weight": np.full((2, 4), 448, E4M3), f"{module}.{scale}": scalar(2**-9)}


def nvfp4():
    """Row 0 is RAMP, with its second block doubled; row 33 is RAMP halved."""
    weight, scales = np.zeros((48, 16), np.uint8), np.zeros(512, np.uint8)
    weight[[0, 33]] = [0x01, 0x23, 0x45, 0x67] * 2 + [0xFF] * 8
    scales[[0, 1, 20, 21]] = 0x40, 0x48, 0x38, 0x38
    return {"a.weight": weight, "a.weight_scale": scales.reshape(128, 4).view(E4M3), "a.weight_scale_2": scalar(0.5)}


def values(value):
    return nf.dequantize(value, "float32")


@pytest.mark.parametrize("how", ["tensor", "header", "bare header", "named"])
def test_nvfp4_has_the_high_half_first_and_swizzled_scales(tmp_path, how):
    prefix = "model.diffusion_model."
    tensors = nvfp4() | {"a.comfy_quant": mark("nvfp4") if how == "tensor" else None}
    metadata = {"header": header({f"{prefix}a": {"format": "nvfp4"}}), "bare header": header({"a": "nvfp4"})}.get(how)
    path = save(tmp_path, {prefix + name: value for name, value in tensors.items()}, metadata)
    checkpoint = nf.load(path, dialect="comfyui" if how == "named" else None)
    assert (checkpoint.dialect, list(checkpoint)) == ("comfyui", [f"{prefix}a.weight"])
    weight = pickle.loads(pickle.dumps(checkpoint.entries[f"{prefix}a.weight"])).read()
    assert (weight.scheme, weight.layout) == (nf.nvfp4, "plain")
    assert weight.elements.tobytes()[:4] == bytes.fromhex("10325476")
    assert values(weight)[0].tolist() == RAMP[:16] + [-12] * 16
    assert values(weight)[33].tolist() == [each / 2 for each in RAMP]


@pytest.mark.parametrize("tensors", [nvfp4(), fp8(), fp8("scale_weight")])
def test_a_file_without_marks_is_not_guessed(tmp_path, tensors):
    with pytest.raises(nf.CheckpointError, match=r"as comfyui it lacks .*(comfy_quant|scaled_fp8)"):
        nf.load(save(tmp_path, tensors))
    assert nf.load(tmp_path, dialect="comfyui").entries["a.weight"].scheme


@pytest.mark.parametrize(("length", "activations"), [(0, nf.fp8_tensor), (2, None)])
def test_old_scaled_fp8(tmp_path, length, activations):
    tensors = fp8("scale_weight", "m.a") | {"m.a.scale_input": scalar(3), "m.scaled_fp8": np.zeros(length, E4M3)}
    tensors |= {"m.b.weight": np.full((2, 2), 5, E5M2), "m.b.scale_weight": scalar([2])}
    checkpoint = nf.load(save(tmp_path, tensors | {"m.c.weight": np.full((2, 2), 7, E4M3)}))
    assert list(checkpoint) == ["m.a.input_scale", "m.a.weight", "m.b.weight", "m.c.weight"]
    assert [values(checkpoint[f"m.{name}.weight"])[0, 0] for name in "abc"] == [0.875, 10, 7]
    assert checkpoint.entries["m.a.weight"].activations == activations

    convert_checkpoint(checkpoint.path, "comfyui", tmp_path / "new")
    stored = small.stored(tmp_path / "new")
    assert stored["m.a.input_scale"] == ("F32", (), scalar(3).tobytes())
    assert stored["m.c.weight"][0] == "F8_E4M3"
    weight_only = {} if activations else {"full_precision_matrix_mult": True}
    assert json.loads(stored["m.b.comfy_quant"][2]) == {"format": "float8_e5m2", **weight_only}


def test_scale_in_another_shard(tmp_path):
    folder = small.write(tmp_path / "in", fp8() | {"a.comfy_quant": mark("float8_e4m3fn")}, n_shards=3)
    assert values(nf.load(folder)["a.weight"])[0, 0] == 0.875


def test_the_true_shape_comes_from_a_record_or_a_bias_and_is_otherwise_noted(tmp_path):
    def converted(name, tensors):
        path = save(tmp_path, nvfp4() | {"a.comfy_quant": mark("nvfp4")} | tensors)
        notes = convert_checkpoint(path, "float32", tmp_path / name).notes
        return small.stored(tmp_path / name)["a.weight"][1], "padding" in " ".join(notes)

    assert converted("record", {"a.comfy_quant": mark("nvfp4", orig_shape=[34, 19])}) == ((34, 19), False)
    assert converted("bias", {"a.bias": np.zeros(34, np.float32)}) == ((34, 32), False)
    assert converted("neither", {}) == ((48, 32), True)


@pytest.mark.parametrize(
    ("changes", "metadata", "message"),
    [
        ({"a.comfy_quant": mark("int8_tensorwise")}, None, "int8_tensorwise"),
        ({"a.comfy_quant": mark("nvfp4", convrot=True)}, None, "convrot=True"),
        ({"a.comfy_quant": mark("nvfp4", group_size=32)}, None, "group_size=32"),
        ({"a.comfy_quant": mark("nvfp4", orig_shape=[8, 32])}, None, "orig_shape"),
        ({"a.comfy_quant": mark("mxfp8")}, None, "is U8, but is marked as mxfp8"),
        ({"a.comfy_quant": np.frombuffer(b"{", np.uint8)}, None, "a.comfy_quant"),
        ({"a.pre_quant_scale": np.ones(32, np.float32)}, None, "pre_quant_scale"),
        ({"a.weight_scale": np.ones((48, 2), E4M3)}, None, "swizzled"),
        ({"a.weight_scale_2": None}, None, "missing its 'a.weight_scale_2'"),
        ({"a.weight": None}, None, "missing its 'a.weight'"),
        (fp8(module="b"), None, "'b.weight_scale' has no meaning"),
        ({}, header({"a": {"format": "mxfp8"}}), "its comfy_quant says nvfp4"),
        ({}, header({}, format_version="2.0"), "format_version '2.0'"),
    ],
)
def test_refusals(tmp_path, changes, metadata, message):
    path = save(tmp_path, nvfp4() | {"a.comfy_quant": mark("nvfp4")} | changes, metadata)
    with pytest.raises(nf.CheckpointError, match=message):
        nf.load(path)


@pytest.mark.parametrize("scheme", ["fp8_tensor", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("shape", [(256, 128), (130, 75), (3, 130, 75)])
def test_conversion_keeps_every_code(tmp_path, scheme, shape):
    name = "blocks.0.experts.up.weight"
    weight = nf.quantize(np.random.default_rng(0).normal(size=shape).astype(np.float32), scheme)
    nf.save(tmp_path / "in.safetensors", {name: weight, "norm.weight": np.ones(9, np.float32)})
    convert_checkpoint(tmp_path / "in.safetensors", "comfyui", tmp_path / "out", max_shard_bytes=1)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["model.safetensors"]
    found = nf.load(tmp_path / "out")[name]
    assert found.elements.tobytes() == weight.elements.tobytes()
    np.testing.assert_array_equal(values(found), values(weight))
    if scheme != "fp8_tensor":
        assert small.stored(tmp_path / "out")[f"{name}_scale"][2] == weight.with_layout("cublas").scales.data.tobytes()


def test_embeddings_are_fp8_or_nothing(tmp_path):
    source = small.write(tmp_path / "in")
    with pytest.raises(nf.CheckpointError, match=r"comfyui has no nvfp4 for 'model\.embed_tokens\.weight'"):
        quantize_checkpoint(source, "nvfp4", tmp_path / "out", dialect="comfyui", include=["embed_tokens"])
    quantize_checkpoint(source, "fp8_tensor", tmp_path / "out", dialect="comfyui", include=["embed_tokens"])
    assert nf.load(tmp_path / "out").entries["model.embed_tokens.weight"].scheme == nf.fp8_tensor


def test_a_config_in_the_header_is_kept(tmp_path):
    convert_checkpoint(save(tmp_path, nvfp4(), header({"a": "nvfp4"}) | {"config": "{}"}), "comfyui", tmp_path / "out")
    assert nf.load(tmp_path / "out").metadata == {"config": "{}", "format": "pt"}
