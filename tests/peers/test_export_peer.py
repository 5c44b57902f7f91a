"""Whole language models in onnxruntime and in ExecuTorch's runtime."""

import pytest
import tiny_models
import torch
from export_size import SUFFIXES, Logits, export, measure, run

import narrowfloat.torch as nft


@pytest.mark.parametrize("runtime", SUFFIXES)
@pytest.mark.parametrize(("kind", "scheme", "activations"), [("qwen3_moe", "mxfp8", None), ("gpt2", "nvfp4", "nvfp4")])
def test_quantized_models(kind, scheme, activations, runtime, tmp_path):
    model, tokens = Logits(tiny_models.build(kind, torch.float32)).eval(), torch.arange(3, 11)[None]
    nft.quantize_model(model.model, scheme, activations=activations)
    path = export(model, (torch.zeros_like(tokens),), runtime, tmp_path)
    torch.testing.assert_close(run(path, [tokens])[0], model(tokens), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("runtime", SUFFIXES)
def test_smollm2(runtime, tmp_path):
    """All 30 blocks take ten minutes, which is left to the benchmark."""
    files, weights, error = measure("nvfp4", runtime, tmp_path, n_blocks=3)
    assert files <= 1.2 * weights and error < 1e-4
