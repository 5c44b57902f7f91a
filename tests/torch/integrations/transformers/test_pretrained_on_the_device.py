"""`from_pretrained` and `save_pretrained` on a GPU."""

import pytest
import torch
from pretrained_support import assert_matches_stock, plain, quantized
from small_checkpoints import stored

import narrowfloat.torch as nft

pytestmark = pytest.mark.gpu
DEVICE = "cuda"


@pytest.mark.parametrize(
    ("kind", "scheme", "dialect"),
    [
        ("llama", "nvfp4", "compressed-tensors"),
        ("gpt2", "fp8_row", "narrowfloat"),
        ("qwen3_moe", "nvfp4", "modelopt"),
        ("gpt_oss", "mxfp4", "gpt-oss"),
    ],
)
def test_loads_runs_and_saves(tmp_path, kind, scheme, dialect):
    source = quantized(tmp_path, kind, scheme, dialect)
    model = nft.from_pretrained(source, device=DEVICE)
    assert {each.device.type for each in (*model.parameters(), *model.buffers())} == {DEVICE}
    assert_matches_stock(model, source, 0.01)
    assert model.generate(torch.tensor([[3, 4]], device=DEVICE), max_new_tokens=2, min_new_tokens=2).shape == (1, 4)
    model.save_pretrained(tmp_path / "saved")
    assert stored(tmp_path / "saved") == stored(source)


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_quantizes_to_the_bytes_of_the_cpu(tmp_path, kind):
    source = quantized(tmp_path, kind, scale_rule="amax")
    model = nft.from_pretrained(tmp_path / "plain", scheme="nvfp4", scale_rule="amax", device=DEVICE)
    model.save_pretrained(tmp_path / "saved")
    assert stored(tmp_path / "saved") == stored(source)


def test_the_device_never_holds_the_dequantized_model(tmp_path):
    source = plain(tmp_path, "llama", torch.bfloat16, hidden_size=512, intermediate_size=1024, num_hidden_layers=12)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    nft.from_pretrained(source, scheme="mxfp4", device=DEVICE)
    assert torch.cuda.max_memory_allocated() - before < 0.6 * (source / "model.safetensors").stat().st_size
