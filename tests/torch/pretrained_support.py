"""Tiny checkpoints, and what stock transformers makes of them once they are dequantized."""

import json

import tiny_models
import torch
from safetensors.torch import load_file, save_file

import narrowfloat.torch as nft
from narrowfloat.checkpoints.pipeline.convert import convert_checkpoint
from narrowfloat.checkpoints.pipeline.quantize import quantize_checkpoint


def plain(folder, kind="llama", dtype=torch.float32, **changes):
    """Biases are not left at zero, where losing one would not show."""
    model = tiny_models.build(kind, dtype, **changes)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.02)
    model.save_pretrained(folder / "plain")
    return folder / "plain"


def quantized(folder, kind="llama", scheme="nvfp4", dialect="narrowfloat", changes=None, **options):
    quantize_checkpoint(plain(folder, kind, **changes or {}), scheme, folder / "packed", dialect=dialect, **options)
    return folder / "packed"


def edit(folder, change=None, **settings):
    """Calls `change` on the stored tensors, and updates the config."""
    if change:
        tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
        change(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))


def packed_names(model):
    return {name for name, each in model.named_modules(remove_duplicate=False) if isinstance(each, nft.PackedWeight)}


def assert_matches_stock(model, checkpoint, tolerance=1e-5):
    dequantized = checkpoint.with_name(f"{checkpoint.name}-float32")
    if not dequantized.exists():
        convert_checkpoint(checkpoint, "float32", dequantized)
    expected = tiny_models.run(tiny_models.load(type(model), dequantized))
    with torch.device(model.device):
        found = tiny_models.run(model).float().cpu()
    assert (found - expected).abs().max() <= tolerance * expected.abs().max()
