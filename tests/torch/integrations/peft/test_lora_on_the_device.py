"""Adapters, generation and comparison on a GPU, against the CPU."""

import copy
from types import SimpleNamespace

import pytest
import tiny_models
import torch

import narrowfloat.torch as nft

pytestmark = pytest.mark.gpu
TOKENS = torch.arange(3, 35).reshape(2, 16)


def packed(scheme):
    model = tiny_models.build("llama", torch.float32, num_hidden_layers=1)
    nft.quantize_model(model, scheme)
    return model


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8_row"])
def test_an_adapter_trains_and_merges_as_on_the_cpu(scheme, device, tmp_path):
    host = nft.add_lora(packed(scheme), init_lora_weights=False)
    host.save_pretrained(tmp_path)
    model = nft.add_lora(packed(scheme).to(device), tmp_path).train()
    model.gradient_checkpointing_enable()
    host(input_ids=TOKENS, labels=TOKENS).loss.backward()
    with torch.autocast(device, torch.bfloat16):
        loss = model(input_ids=TOKENS.to(device), labels=TOKENS.to(device), use_cache=False).loss
    loss.backward()
    for name, expected in host.named_parameters():
        if expected.requires_grad:
            assert (model.get_parameter(name).grad.cpu() - expected.grad).norm() < 0.1 * expected.grad.norm()

    on_host, merged = (nft.merge_lora(each, rounding="stochastic", seed=1) for each in (host, model))
    found, expected = (each.model.layers[0].self_attn.q_proj.weight.dequantize() for each in (merged, on_host))
    assert found.device.type == device
    assert (found.cpu() - expected).norm() < 0.01 * expected.norm()


def test_generating_and_comparing(device):
    tokenizer = SimpleNamespace(
        chat_template=None,
        bos_token_id=None,
        encode=lambda text, **_: list(text.encode()),
        decode=lambda tokens, **_: "".join(f"{token} " for token in tokens),
    )
    host = packed("nvfp4")
    model = copy.deepcopy(host).to(device)
    a, b, c = (nft.generate_text(model, tokenizer, "Hi", max_tokens=8, temperature=1, seed=seed) for seed in (1, 1, 2))
    assert a == b != c
    for pair in ((host, model), (model, host)):
        found = nft.compare_models(*pair, tokenizer, "The quick brown fox jumps over it")
        assert found.kl < 1e-5
        assert found.perplexity_a == pytest.approx(found.perplexity_b, rel=1e-3)
