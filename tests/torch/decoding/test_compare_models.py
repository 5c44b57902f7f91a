"""`compare_models`, against transformers' loss and torch's distributions."""

import math
import statistics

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


def test_the_standard_error_is_that_of_the_windows_means_or_of_one_windows_eighths():
    a, b = (tiny_models.build("llama", torch.float32, initializer_range=each) for each in (0.1, 0.2))
    tokenizer = make_tokenizer(adds_start=False)
    means = [directly(a, b, [ids(TEXT[first : first + 20])])["kl"] for first in range(0, 80, 20)]
    found = nft.compare_models(a, b, tokenizer, TEXT[:80], window=20)
    assert found.kl_standard_error == pytest.approx(statistics.stdev(means) / 2, rel=1e-3)
    found = nft.compare_models(a, b, tokenizer, TEXT[:41])
    assert vars(found) == pytest.approx(directly(a, b, [ids(TEXT[:41])]) | {"window": 64}, rel=1e-3)
    assert math.isnan(nft.compare_models(a, b, tokenizer, TEXT[:2]).kl_standard_error)


def test_a_text_comparison_can_be_made_without_a_standard_error():
    assert math.isnan(nft.TextComparison(2.0, 3.0, 0.1, 0.9, 100, 64).kl_standard_error)
