"""A model's outputs are the same, bit for bit, before it is saved and after it is loaded."""

import pytest
import tiny_models
import torch

import narrowfloat.torch as nft


@pytest.mark.parametrize("include", [[], ["embed_tokens"]], ids=["kept", "packed"])
def test_an_embedding_that_is_tied_to_the_head(tmp_path, include):
    model, tokens = tiny_models.build("llama", torch.float32, tie_word_embeddings=True).eval(), torch.arange(9)[None]
    nft.quantize_model(model, "nvfp4", include=include)
    model.save_pretrained(tmp_path)
    loaded = nft.from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
