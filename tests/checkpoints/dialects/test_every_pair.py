"""From every dialect to every other: exact, or said to be inexact, or refused with a remedy that works."""

import json
import os
from itertools import count

import ml_dtypes
import numpy as np
import pytest
from small_checkpoints import DOWN, K, V, stored, write

import narrowfloat as nf
from narrowfloat.checkpoints import compare_checkpoints, convert_checkpoint, quantize_checkpoint
from narrowfloat.checkpoints.dialects import DIALECTS

BLOCK = "model.layers.0"
EXPERTS = f"{BLOCK}.mlp.experts"
SHAPES = {
    "llama": {K: (64, 128), V: (64, 128), DOWN: (128, 128)},
    "qwen3_moe": {K: (64, 128), V: (64, 128), f"{BLOCK}.mlp.gate.weight": (2, 128)}
    | {f"{EXPERTS}.{number}.{name}_proj.weight": (128, 128) for number in range(2) for name in ("gate", "up", "down")},
    "gpt_oss": {
        K: (64, 128),
        V: (64, 128),
        f"{EXPERTS}.gate_up_proj": (2, 128, 256),
        f"{EXPERTS}.down_proj": (2, 128, 128),
    }
    | {f"{EXPERTS}.gate_up_proj_bias": (2, 256), f"{EXPERTS}.down_proj_bias": (2, 128)},
}
CONFIG = {"dtype": "bfloat16", "vocab_size": 50, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64, "rms_norm_eps": 1e-5}
SCHEMES = {
    "compressed-tensors": "fp8_tensor fp8_row fp8_group fp8_block mxfp8 mxfp6 mxfp4 nvfp4",
    "fp8": "fp8_tensor fp8_group fp8_block mxfp8",
    "modelopt": "fp8_tensor fp8_row fp8_block mxfp8 nvfp4",
    "quark": "fp8_tensor fp8_row mxfp6 mxfp4 nvfp4",
    "comfyui": "fp8_tensor mxfp8 nvfp4",
    "mlx": "mxfp8 mxfp4 nvfp4",
    "gguf": "mxfp4 nvfp4",
    "narrowfloat": "fp8_row nvfp4",
}
SOURCES = [
    *(("llama", dialect, scheme) for dialect, schemes in SCHEMES.items() for scheme in schemes.split()),
    *(("qwen3_moe", *each) for each in [("fp8", "fp8_block"), ("modelopt", "nvfp4"), ("mlx", "mxfp4")]),
    *(("gpt_oss", *each) for each in [("gpt-oss", "mxfp4"), ("modelopt", "nvfp4"), ("quark", "fp8_tensor")]),
]


@pytest.fixture
def new(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    numbers = count()
    return lambda: tmp_path / str(next(numbers))


def quantized(new, model, dialect, scheme):
    random, shapes = np.random.default_rng(0), SHAPES[model] | {"model.embed_tokens.weight": (50, 128)}
    tensors = {name: random.normal(0, 0.05, shape).astype(ml_dtypes.bfloat16) for name, shape in shapes.items()}
    plain = write(new(), tensors, CONFIG | {"model_type": model})
    output = quantize_checkpoint(plain, scheme, new(), dialect=dialect, loaders="narrowfloat").output
    assert not compare_checkpoints(plain, output).below(15)
    return output


def converted(new, source, to):
    """The conversion, having checked that it says what it changes. None if the target holds no such weight."""
    before = nf.load(source)
    try:
        conversion = convert_checkpoint(source, to, output := new(), loaders="narrowfloat")
    except nf.CheckpointError as error:
        assert not output.exists()
        if to == "gpt-oss" and not any(entry.scheme and len(entry.shape) == 3 for entry in before.entries.values()):
            assert "can hold none of these" in str(error)
            return None
        assert "precision; pass requantize=True" in str(error)
        conversion = convert_checkpoint(source, to, output, requantize=True, loaders="narrowfloat")
        assert conversion.inexact
    after, inexact = nf.load(output), {before.unquantized(each.name)[0]: each.inexact for each in conversion.inexact}
    comparison = compare_checkpoints(before, after)
    for each in comparison.tensors:
        change = inexact.get(each.name)
        least = np.inf if change is None else 130 if "last bit" in change else 15 if change == "requantized" else 45
        assert not each.problem and each.sqnr >= least, (to, each, change)
    if to != "bfloat16":
        assert (after.dialect, after.kv_cache, comparison.unmatched_scales) == (to, before.kv_cache, ())
        for name, entry in before.entries.items():
            if entry.activations and name in after and after.entries[name].scheme:
                assert after.entries[name].activations == entry.activations, (to, name)
    return conversion


@pytest.mark.parametrize(("model", "dialect", "scheme"), SOURCES)
def test_to_every_dialect(new, model, dialect, scheme):
    source = quantized(new, model, dialect, scheme)
    for to in [*DIALECTS, "bfloat16"]:
        converted(new, source, to)
    nf.save(saved := new().with_suffix(".safetensors"), nf.load(source))
    assert not compare_checkpoints(source, saved).below(np.inf)


@pytest.mark.parametrize(("model", "scheme"), [("llama", "fp8_tensor"), ("qwen3_moe", "nvfp4"), ("gpt_oss", "nvfp4")])
def test_scales_of_activations_and_caches_pass_through_every_dialect(new, model, scheme):
    source = quantized(new, model, "narrowfloat", scheme)
    weights = [name for name, entry in nf.load(source).entries.items() if entry.scheme]
    names = [name.removesuffix("weight") + "input_scale" for name in weights]
    names += [f"{BLOCK}.self_attn.{letter}_scale" for letter in "kv"]
    scales = {name: {"form": "multiplier", "values": 0.011 * (1 + number)} for number, name in enumerate(names)}
    known = {
        "version": "1.0",
        "activations": dict.fromkeys(weights, scheme),
        "kv_cache": "fp8_tensor",
        "scales": scales,
    }
    (source / "narrowfloat_calibration.json").write_text(json.dumps(known))
    for to in DIALECTS:
        if conversion := converted(new, source, to):
            converted(new, conversion.output, "modelopt")
            plain = converted(new, conversion.output, "bfloat16")
            assert not set(names) & set(nf.load(plain.output))


@pytest.mark.parametrize(
    ("model", "scheme", "chain"),
    [
        ("llama", "nvfp4", "modelopt comfyui quark gguf narrowfloat modelopt"),
        ("llama", "nvfp4", "compressed-tensors narrowfloat compressed-tensors"),
        ("llama", "mxfp4", "mlx compressed-tensors quark gguf mlx"),
        ("llama", "fp8_block", "fp8 modelopt compressed-tensors fp8"),
        ("qwen3_moe", "mxfp8", "mlx comfyui modelopt compressed-tensors mlx"),
        ("gpt_oss", "mxfp4", "gpt-oss quark mlx gguf compressed-tensors gpt-oss"),
        ("gpt_oss", "mxfp4", "gpt-oss modelopt comfyui gpt-oss"),
    ],
)
def test_a_chain_comes_back_to_the_same_bytes(new, model, scheme, chain):
    first, *others = chain.split()
    start = end = quantized(new, model, first, scheme)
    for to in others:
        conversion = convert_checkpoint(end, to, end := new(), loaders="narrowfloat")
        assert not conversion.inexact
    assert stored(end) == stored(start)


def test_each_dialect_s_order_of_nibbles(new):
    values = np.float32([[0, 0.5, 1, 1.5, 2, 3, 4, 6] * 2 + [-6] * 16])
    nf.save(source := new().with_suffix(".safetensors"), {"a.weight": nf.quantize(values, "mxfp4")})
    for to, expected in [
        ("modelopt", "10325476" * 2 + "ff" * 8),
        ("comfyui", "01234567" * 2 + "ff" * 8),
        ("gguf", "7f" + "f0f1f2f3f4f5f6f7" * 2),
    ]:
        output = convert_checkpoint(source, to, new()).output
        assert nf.load(output).source.tensors["a.weight"].data.tobytes().hex().startswith(expected)
        assert nf.dequantize(nf.load(output)["a.weight"]).tolist() == values.tolist()


def test_a_tensor_scale_multiplies_or_divides(new):
    scales = np.uint8([[0x7E]]).view(ml_dtypes.float8_e4m3fn)
    tensors = {"a.weight": np.full((1, 8), 0x77, np.uint8), "a.weight_scale": scales}
    tensors["a.weight_scale_2"] = np.array(2**-12, np.float32)
    source = write(new(), tensors, {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}})
    conversion = convert_checkpoint(source, "compressed-tensors", new())
    assert (
        not conversion.inexact and stored(conversion.output)["a.weight_global_scale"][2] == np.float32(4096).tobytes()
    )
    for folder in (source, conversion.output):
        assert nf.dequantize(nf.load(folder)["a.weight"]).tolist() == [[0.65625] * 16]
