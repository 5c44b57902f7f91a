"""The fused decoding step on the CPU, against the model's own forward pass."""

import dataclasses
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny_models
import torch

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.backends import cpu as backend
from narrowfloat.backends.cpu import decoding
from narrowfloat.torch.decoding.declining import Declined
from narrowfloat.torch.decoding.fused.cpu import CpuStep, check
from narrowfloat.torch.decoding.fused.kv_cache import KvCache
from narrowfloat.torch.decoding.fused.llama_like import take_apart
from narrowfloat.torch.decoding.fused.prompt import read_prompt

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "mixtral"]
ODD_SIZES = {"hidden_size": 78, "intermediate_size": 203, "head_dim": 22, "vocab_size": 157}
ODD_SIZES |= {"num_attention_heads": 3, "num_key_value_heads": 1}
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def build(family="llama", scheme="nvfp4", dtype=torch.float32, options=None, **changes):
    """Its gains and biases are random, and its weights are large enough for attention and routing to matter."""
    model = tiny_models.build(family, dtype, initializer_range=0.08, **changes)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.normal_(float("norm" in name), 0.3)
    if scheme:
        nft.quantize_model(model, scheme, **options or {})
    return model


def some_tokens(count=9):
    return torch.randint(3, 150, (count,), generator=torch.Generator().manual_seed(1))


def start(model, capacity, is_greedy=False):
    parts = take_apart(model)
    check(parts)
    cache = KvCache(parts, capacity)
    cache.entries.fill_(torch.nan)
    return parts, cache, CpuStep(parts, cache, is_greedy)


def decoded(model, tokens, is_greedy=False):
    _, _, step = start(model, len(tokens), is_greedy)
    return torch.stack([step(token, position) for position, token in enumerate(tokens.tolist())])


def relative_error(found, expected):
    """Of the worst position."""
    return ((found - expected).norm(dim=-1) / expected.float().norm(dim=-1)).max()


def assert_matches_forward(model, count=9, tolerance=None):
    tokens = some_tokens(count)
    expected = model(tokens[None]).logits[0]
    for target in backend.targets():
        with backend.use_target(target):
            assert relative_error(decoded(model, tokens), expected) < (tolerance or TOLERANCES[model.dtype]), target


@pytest.mark.parametrize("scheme", [None, "nvfp4", "mxfp4", "fp8_row"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family, scheme):
    assert_matches_forward(build(family, scheme))


@pytest.mark.parametrize("scheme", [None, *nf.SCHEMES])
def test_every_scheme_in_odd_sizes_with_biases_and_a_packed_embedding_and_head(scheme):
    options = {"include": ["lm_head", "model.embed_tokens"]}
    assert_matches_forward(build("llama", scheme, options=options, attention_bias=True, mlp_bias=True, **ODD_SIZES))


@pytest.mark.parametrize("scheme", [None, "nvfp4", "mxfp4", "mxfp8"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_models(dtype, scheme):
    assert_matches_forward(build("qwen3", scheme, dtype, hidden_size=160, intermediate_size=1056, head_dim=24))


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
def test_int16_activations_are_far_more_precise_than_the_models_dtype(scheme):
    """The same weights run with and without rounding, over a cache of float32."""
    parts, cache, exact = start(build(scheme=scheme, hidden_size=160), 1)
    rounded = CpuStep(dataclasses.replace(parts, dtype=torch.bfloat16), cache, False)
    for target in backend.targets():
        with backend.use_target(target):
            assert relative_error(rounded(7, 0), exact(7, 0)) < 2**-13


def test_layers_that_allow_int8_activations():
    assert_matches_forward(build(options={"activations": "int8"}), tolerance=0.04)


def test_mixed_schemes():
    model = build(scheme="mxfp4", options={"exclude": ["*.k_proj", "*.v_proj", "*.up_proj", "*.o_proj"]})
    nft.quantize_model(model, "nvfp4", exclude=["*.k_proj", "*.o_proj"])
    nft.quantize_model(model, "mxfp6", exclude=["*.o_proj"])
    assert_matches_forward(model)


def test_rows_longer_than_a_piece_of_the_embedding():
    options = {"include": ["model.embed_tokens"]}
    assert_matches_forward(build(options=options, hidden_size=1104, num_hidden_layers=1), count=3)


@pytest.mark.parametrize("normalizes", [False, True])
def test_more_experts(normalizes):
    changes = {"num_experts": 11, "num_experts_per_tok": 5, "moe_intermediate_size": 48, "mlp_only_layers": [0]}
    assert_matches_forward(build("qwen2_moe", norm_topk_prob=normalizes, **changes))


@pytest.mark.parametrize("window", [1, 5, 70, None])
def test_sliding_windows_and_several_splits(window):
    assert_matches_forward(build("mistral", sliding_window=window, max_position_embeddings=256), count=140)


def test_a_window_in_only_some_layers():
    assert_matches_forward(build("qwen2", use_sliding_window=True, sliding_window=3, max_window_layers=1))


def test_it_goes_on_from_a_long_prompt_and_after_the_cache_grows():
    model, tokens = build(max_position_embeddings=2048), some_tokens(1202)
    expected = model(tokens[None]).logits[0, -3:]
    parts, cache, step = start(model, 1201)
    found = [step.logits_of(read_prompt(parts, cache, tokens[:1200])), step(int(tokens[1200]), 1200)]
    cache.grow(1300)
    found.append(CpuStep(parts, cache, False)(int(tokens[1201]), 1201))
    assert relative_error(torch.stack(found), expected) < TOLERANCES[torch.float32]


@pytest.mark.parametrize(
    ("scheme", "code"), [("nvfp4", 0x7F), ("nvfp4", 0xB8), ("nvfp4", 3), ("mxfp4", 0xFF), ("mxfp4", 0)]
)
@pytest.mark.parametrize("row", [5, -1])
def test_nan_negative_and_subnormal_scales_affect_only_their_row(scheme, code, row):
    model = build(scheme=scheme, options={"include": ["lm_head"]}, hidden_size=96)
    model.lm_head.weight.scales.view(torch.uint8)[row, 0] = code
    tokens = some_tokens(2)
    torch.testing.assert_close(decoded(model, tokens), model(tokens[None]).logits[0], atol=1e-4, rtol=0, equal_nan=True)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_nan_activations_give_nan(family):
    model = build(family, dtype=torch.bfloat16)
    model.model.embed_tokens.weight[7, 3] = torch.nan
    assert start(model, 1)[2](7, 0).isnan().all()


@pytest.fixture
def screens_early(monkeypatch):
    monkeypatch.setattr(decoding, "TOKENS_BEFORE_SCREEN", 2)
    monkeypatch.setattr(decoding, "MIN_SCREENED_WEIGHTS", 0)
    monkeypatch.setattr(decoding, "SCREENED_TARGETS", backend.targets())


def assert_screen_is_exact(model):
    """Returns the share of the logits that the screen ruled out."""
    tokens = some_tokens(12)
    for target in backend.targets():
        with backend.use_target(target):
            whole, screened = decoded(model, tokens), decoded(model, tokens, is_greedy=True)
        is_kept = screened != -torch.inf
        torch.testing.assert_close(screened[is_kept], whole[is_kept], rtol=0, atol=0, equal_nan=True)
        assert torch.equal(screened.argmax(-1), whole.argmax(-1)), target
    return 1 - is_kept[2:].float().mean()


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("sizes", [{}, ODD_SIZES])
def test_the_screened_head_has_the_same_argmax_and_maximum(dtype, sizes, screens_early):
    assert assert_screen_is_exact(build(dtype=dtype, **sizes)) > 0.9


@pytest.mark.parametrize("spread", [0, 1e-6, 1e-4, 1e-3])
def test_the_screen_keeps_rows_that_8_bits_cannot_tell_apart(spread, screens_early):
    model = build()
    head = model.lm_head.weight
    head.copy_(head[0] + spread * torch.randn_like(head))
    assert_screen_is_exact(model)


def test_the_screen_allows_for_every_weight_rounding_the_same_way(screens_early):
    """Row 1 has the largest logit, but all its small weights round to zero, so the screen prefers row 0."""
    model = build(scheme=None, num_hidden_layers=1)
    model.model.layers[0].self_attn.o_proj.weight.zero_()
    model.model.layers[0].mlp.down_proj.weight.zero_()
    model.model.embed_tokens.weight.fill_(1)
    model.model.norm.weight.fill_(1)
    head = model.lm_head.weight.zero_()
    head[:2, 0], head[0, 1:], head[0, 1], head[1, 1:] = 127, 0.48, 0.51, 0.49
    assert assert_screen_is_exact(model) > 0.9
    assert decoded(model, some_tokens(3), is_greedy=True)[-1].argmax() == 1


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30, 1e-42])
@pytest.mark.parametrize("name", ["lm_head", "model.norm"])
def test_the_screen_with_extreme_values(name, value, screens_early):
    model = build()
    weight = model.get_submodule(name).weight
    (weight if abs(value) < 1 else weight[5:6]).mul_(value)
    assert_screen_is_exact(model)


def test_a_packed_head_is_not_screened(screens_early):
    assert assert_screen_is_exact(build(options={"include": ["lm_head"]})) == 0


@pytest.mark.parametrize("threads", ["1", "3", "17"])
def test_the_bits_do_not_depend_on_the_threads(threads, monkeypatch):
    model, tokens = build("qwen2_moe", dtype=torch.bfloat16, moe_intermediate_size=512), some_tokens()
    expected = decoded(model, tokens)
    monkeypatch.setenv("NARROWFLOAT_THREADS", threads)
    assert torch.equal(decoded(model, tokens), expected)


@pytest.mark.parametrize("threads", ["", "2"])
def test_several_threads_decode_at_once(threads, monkeypatch):
    monkeypatch.setenv("NARROWFLOAT_THREADS", threads)
    model, texts = build(), some_tokens(60).chunk(3)
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda tokens: decoded(model, tokens), texts))
    assert all(torch.equal(logits, decoded(model, tokens)) for logits, tokens in zip(found, texts, strict=True))


def test_the_step_keeps_its_buffers_alive():
    model = build(dtype=torch.bfloat16)
    step = start(model, 1)[2]
    expected = step(7, 0)
    model.float()
    del model
    gc.collect()
    build("qwen3", dtype=torch.bfloat16)  # reuses any memory that was freed
    assert torch.equal(step(7, 0), expected)


@pytest.mark.parametrize(("token", "position"), [(-1, 0), (tiny_models.VOCABULARY, 0), (0, -1), (0, 4)])
def test_a_token_or_position_out_of_range_is_refused(token, position):
    with pytest.raises(ValueError, match="is not in the"):
        start(build(), 4)[2](token, position)


def test_sizes_that_do_not_fit_are_refused():
    parts, cache, step = start(build(), 4)
    with pytest.raises(ValueError, match="the buffer of values"):
        step.logits_of(torch.zeros(1, 127))
    with pytest.raises(ValueError, match="the buffer of the cache"):
        CpuStep(parts, KvCache(take_apart(build(num_hidden_layers=1)), 4), False)
    with pytest.raises(ValueError, match="does not fit the model"):
        CpuStep(dataclasses.replace(parts, n_heads=8), cache, False)


def test_what_it_cannot_run_is_declined(monkeypatch):
    with pytest.raises(Declined, match="activations are"):
        check(take_apart(build(options={"activations": "mxfp8"})))
    with pytest.raises(Declined, match="float64"):
        check(take_apart(build(scheme=None, dtype=torch.float64)))
    with pytest.raises(Declined, match="head size is 514"):
        check(take_apart(build(scheme=None, head_dim=514)))
    model = build()
    model.model.embed_tokens.max_norm = 1.0
    with pytest.raises(Declined, match="max_norm"):
        check(take_apart(model))
    monkeypatch.setenv("NARROWFLOAT_BACKEND", "reference")
    with pytest.raises(Declined, match="reference back end"):
        check(take_apart(build(scheme=None)))
