"""comfy-kitchen decodes the matrices that we join for ComfyUI's Flux to the values of diffusers' projections."""

import json

import pytest
import torch
from safetensors.torch import save_file
from test_comfyui_peer import random, their_values

import narrowfloat as nf
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp8"])
def test_a_joined_matrix_has_the_values_of_its_parts(tmp_path, scheme):
    heights = {"attn.to_q": 128, "attn.to_k": 128, "attn.to_v": 128, "proj_mlp": 512}
    tensors = {
        f"single_transformer_blocks.0.{name}.weight": random(height, 128) * 1.7**index
        for index, (name, height) in enumerate(heights.items())
    }
    (source := tmp_path / "source").mkdir()
    save_file(tensors, source / "diffusion_pytorch_model.safetensors")
    (source / "config.json").write_text(json.dumps({"_class_name": "FluxTransformer2DModel"}))
    ours = quantize_checkpoint(source, scheme, tmp_path / "ours", dialect="narrowfloat").output
    comfyui = convert_checkpoint(ours, "comfyui", tmp_path / "comfyui").output
    wanted = torch.cat([nf.dequantize(nf.load(ours, framework="torch")[name], "float32") for name in tensors])
    assert torch.equal(their_values(comfyui, "single_blocks.0.linear1", wanted.shape), wanted)
