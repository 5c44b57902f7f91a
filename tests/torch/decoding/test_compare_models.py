"""`compare_models`, against transformers' loss and torch's distributions."""

import pytest
import tiny_models
import torch
from decoding_support import TEXT, directly, ids, make_tokenizer

import narrowfloat.torch as nft


def test_compare_models_in_long_windows_without_a_start_token():
    a, b = (tiny_models.build("gpt2", torch.float32, n_positions=80, max_position_embeddings=80) for _ in "ab")
    b.transformer.ln_f.weight.data *= 3
    found = nft.compare_models(a, b, make_tokenizer(adds_start=False), TEXT, window=67)
    expected = directly(a, b, [ids(TEXT[:67]), ids(TEXT[67:134])])  # the one token left over predicts nothing
    assert vars(found) == pytest.approx(expected, rel=1e-4)
