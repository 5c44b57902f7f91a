"""Wrote data/release-0.1.0, when run by narrowfloat 0.1.0 (commit 166a229) as `released_checkpoints.py FOLDER`.

Those files are never rewritten: every later release must read them as they are. A later release's files go into a
folder of their own. expected.json has what the release itself read from them, and logits.npy what its Llama computed.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from safetensors.numpy import save_file
from transformers import LlamaConfig, LlamaForCausalLM

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint

TOKENS = [[3, 1, 4, 1, 5, 9, 2, 6]]
SCHEMES = {
    "compressed-tensors": "fp8_tensor fp8_row fp8_group fp8_block mxfp8 mxfp6 mxfp4 nvfp4",
    "fp8": "fp8_tensor fp8_group fp8_block mxfp8",
    "modelopt": "fp8_tensor fp8_row fp8_block mxfp8 nvfp4",
    "quark": "fp8_tensor fp8_row mxfp6 mxfp4 nvfp4",
    "comfyui": "fp8_tensor mxfp8 nvfp4",
    "mlx": "mxfp8 mxfp4 nvfp4",
    "gguf": "mxfp4 nvfp4",
    "narrowfloat": "fp8_row mxfp6 nvfp4",
}
EXPERT_SCHEMES = {
    "gpt-oss": "mxfp4",
    "modelopt": "nvfp4",
    "quark": "fp8_tensor",
    "mlx": "mxfp4",
    "narrowfloat": "nvfp4",
}
CALIBRATED_SCHEMES = {"compressed-tensors": "nvfp4", "fp8": "fp8_tensor", "modelopt": "nvfp4", "quark": "fp8_tensor"}
CALIBRATED_SCHEMES |= {"comfyui": "fp8_tensor", "mlx": "mxfp4", "gguf": "nvfp4", "narrowfloat": "nvfp4"}
ATTENTION, EXPERTS = "model.layers.0.self_attn", "model.layers.0.mlp.experts"
CONFIG = {"dtype": "bfloat16", "vocab_size": 2, "hidden_size": 128, "intermediate_size": 32, "num_hidden_layers": 1}
CONFIG |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def summary(checkpoint):
    """All that a reader learns from a checkpoint, with a digest in the place of each tensor's float32 values."""
    tensors = {}
    for name, entry in checkpoint.entries.items():
        value = checkpoint[name]
        if isinstance(value, nf.Quantized):
            value = nf.dequantize(value, "float32")
        elif isinstance(value, nf.Array):
            value = value.codes().view(getattr(ml_dtypes, entry.dtype))
        digest = hashlib.sha256(np.asarray(value).astype("<f4").tobytes()).hexdigest()[:16]
        tensors[name] = f"{entry.scheme.name if entry.scheme else entry.dtype} {list(entry.shape)} {digest}"
    return {
        "dialect": checkpoint.dialect,
        "model_type": (checkpoint.config or {}).get("model_type"),
        "tensors": tensors,
        "activations": {name: each.activations.name for name, each in checkpoint.entries.items() if each.activations},
        "kv_cache": checkpoint.kv_cache and checkpoint.kv_cache.name,
    }


def random(*shape):
    return np.random.default_rng(shape).normal(0, 0.05, shape).astype(ml_dtypes.bfloat16)


def plain(folder, model_type, shapes):
    folder.mkdir()
    save_file({name: random(*shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | {"model_type": model_type}))
    return folder


def write_dialects(out, scratch):
    kept = {"model.norm.weight": (128,)}
    small = plain(scratch / "small", "llama", {f"{ATTENTION}.k_proj.weight": (16, 128), **kept})
    wide = plain(scratch / "wide", "llama", {f"{ATTENTION}.k_proj.weight": (8, 256), **kept})
    blocks = plain(scratch / "blocks", "llama", {f"{ATTENTION}.k_proj.weight": (128, 256), **kept})
    for dialect, schemes in SCHEMES.items():
        for scheme in schemes.split():
            source = {"fp8_block": blocks, "fp8_group": wide}.get(scheme, small)
            quantize_checkpoint(source, scheme, out / f"{dialect}-{scheme}", dialect=dialect)

    shapes = {f"{EXPERTS}.gate_up_proj": (2, 32, 64), f"{EXPERTS}.down_proj": (2, 32, 32)}
    shapes |= {f"{EXPERTS}.gate_up_proj_bias": (2, 64), f"{EXPERTS}.down_proj_bias": (2, 32)}
    experts = plain(scratch / "experts", "gpt_oss", shapes)
    for dialect, scheme in EXPERT_SCHEMES.items():
        quantize_checkpoint(experts, scheme, out / f"{dialect}-{scheme}-experts", dialect=dialect)

    names = [f"{ATTENTION}.{letter}_proj.weight" for letter in "kv"]
    attention = plain(scratch / "attention", "llama", dict(zip(names, [(16, 64), (16, 128)], strict=True)))
    for dialect, scheme in CALIBRATED_SCHEMES.items():
        source = quantize_checkpoint(attention, scheme, scratch / dialect, dialect="narrowfloat").output
        scales = {name.replace("weight", "input_scale"): {"form": "divisor", "values": 3.0} for name in names}
        scales[f"{ATTENTION}.k_scale"] = {"form": "multiplier", "values": 0.011}
        scales[f"{ATTENTION}.v_scale"] = {"form": "amax", "values": 7.0}
        known = {"version": "1.0", "activations": dict.fromkeys(names, scheme), "kv_cache": "fp8_tensor"}
        (source / "narrowfloat_calibration.json").write_text(json.dumps(known | {"scales": scales}))
        convert_checkpoint(source, dialect, out / f"{dialect}-{scheme}-calibrated")


def write_files(out):
    schemes = ("fp8_tensor", "fp8_row", "mxfp8", "mxfp6", "mxfp4", "nvfp4")
    tensors = {scheme: nf.quantize(random(3, 70), scheme) for scheme in schemes}
    tensors |= {dtype: nf.cast(random(3, 5) * 40, dtype) for dtype in ("e4m3fn", "e2m3fn", "e2m1fn")}
    tensors |= {
        "columns": nf.quantize(random(70, 3), "nvfp4", axis=-2),
        "kept": random(4),
        "kept.weight_scale": random(1),
    }
    for name in ("tensors.safetensors", "tensors.ptd"):
        nf.save(out / name, tensors, metadata={"purpose": "a permanent test"})


def write_llamas(out, scratch):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=16, num_hidden_layers=1, initializer_range=0.2, **sizes))
    model.to(torch.bfloat16).save_pretrained(source := scratch / "llama")
    vocabulary = {letter: number for number, letter in enumerate([*"abcdefghijklmno", "ab"])}
    tokenizer = {"model": {"type": "BPE", "vocab": vocabulary, "merges": ["a b"]}, "added_tokens": []}
    tokenizer["pre_tokenizer"] = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    (source / "tokenizer.json").write_text(json.dumps(tokenizer))
    quantize_checkpoint(source, "nvfp4", out / "llama-sharded", dialect="narrowfloat", max_shard_bytes=10_000)
    quantize_checkpoint(source, "nvfp4", out / "llama-gguf-split", dialect="gguf", max_shard_bytes=10_000)
    nft.save_pretrained(nft.from_pretrained(source, scheme="nvfp4"), out / "llama-saved", dialect="narrowfloat")
    computed = [logits(nft.from_pretrained(path, dtype="float32")) for path in sorted(out.glob("llama-*"))]
    assert all(np.array_equal(each, computed[0]) for each in computed)
    np.save(out / "logits.npy", computed[0])


@torch.no_grad()
def logits(model):
    return model(torch.tensor(TOKENS)).logits.numpy()


def main(out):
    out.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        write_dialects(out, Path(scratch))
        write_files(out)
        write_llamas(out, Path(scratch))
    expected = {path.name: summary(nf.load(path)) for path in sorted(out.iterdir()) if path.suffix != ".npy"}
    (out / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
