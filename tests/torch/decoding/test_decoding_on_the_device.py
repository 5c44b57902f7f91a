"""The fused and graph decoders on a GPU, against the model's own forward pass."""

import copy
import gc
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny_models
import torch
from decoding_support import NUMBERS, assert_greedy, generate_tokens, varied_model

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.backends.gpu.runtime.device import target_of
from narrowfloat.torch.decoding import request
from narrowfloat.torch.decoding.fused import prompt
from narrowfloat.torch.decoding.fused.gpu import GpuStep
from narrowfloat.torch.decoding.fused.llama_like import take_apart

pytestmark = pytest.mark.gpu
WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA_LIKE = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN},
    "mistral": {"sliding_window": 5, "head_dim": 64},
    "mixtral": {},
    "qwen2": WINDOW,
    "qwen2_moe": WINDOW,
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": [0]},
}


def packed(model_type, scheme="nvfp4", dtype=torch.float16, options=(), **changes):
    model = varied_model(model_type, dtype, **LLAMA_LIKE.get(model_type, {}) | changes).cuda()
    if scheme:
        nft.quantize_model(model, scheme, **dict(options))
    return model


@torch.no_grad()
def assert_steps_follow_the_forward_pass(model, tolerance=0.01):
    """The reference is the same weights in float32. Routing may differ at a near tie, so one step may miss."""
    tokens, step = torch.randint(tiny_models.VOCABULARY, (40,), device="cuda"), GpuStep(take_apart(model))
    expected = copy.deepcopy(model).float()(tokens[None]).logits[0, 19:]
    found, token, position = [step.read_prompt(tokens[:20], 32).clone()], tokens[:1].clone(), tokens[:1].clone()
    for at in range(20, 40):
        if at == 32:
            step.grow(48)
        found.append(step(token.copy_(tokens[at]), position.fill_(at)).clone())
    errors = ((torch.cat(found) - expected).norm(dim=-1) / expected.norm(dim=-1)).sort()[0]
    assert errors[-2 if "experts" in str(model) else -1] < tolerance, errors


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "fp8_block", "mxfp6", None])
@pytest.mark.parametrize("model_type", LLAMA_LIKE)
def test_the_fused_step_computes_what_the_model_does(model_type, scheme, monkeypatch):
    monkeypatch.setattr(prompt, "PIECE_TOKENS", 8)
    assert_steps_follow_the_forward_pass(packed(model_type, scheme))


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_the_fused_step_in_bfloat16_with_mixed_schemes_and_a_packed_embedding(model_type):
    if target_of(torch.empty(0, device="cuda")).capability < 80:
        pytest.skip("needs bfloat16 tensor cores")
    model = packed(
        model_type, "fp8_row", torch.bfloat16, {"exclude": ["*.q_proj", "*.k_proj", "*.v_proj", "*.1.mlp.*"]}
    )
    for layer, name, scheme in ((0, "k_proj", "mxfp4"), (1, "v_proj", "mxfp8")):
        attention = model.model.layers[layer].self_attn
        setattr(attention, name, nft.Linear.from_module(getattr(attention, name), scheme))
    nft.quantize_model(model, "nvfp4", include=["lm_head", "*.embed_tokens"])
    assert_steps_follow_the_forward_pass(model, 0.05)


@pytest.mark.parametrize(
    ("model_type", "decoder"),
    [(each, "fused") for each in ("llama", "mistral", "qwen3")]
    + [(each, "graph") for each in ("llama", "gemma2", "gemma3_text", "gpt2", "phi3", "olmoe", "gpt_oss")],
)
def test_greedy_text_is_the_likeliest_through_a_growing_cache_and_a_full_context(model_type, decoder, monkeypatch):
    monkeypatch.setattr(request, "_SPARE_TOKENS", 8)
    model = packed(model_type, **{"sliding_window": 6} if model_type.startswith(("gemma", "gpt_oss")) else {})
    for start, count in (([5, 6, 7], 100), ([9] * 20, 7), ([4], 2), ([4] * 63, 5)):
        tokens = generate_tokens(model, start, count, decoder=decoder)
        assert len(tokens) == min(count, 64 - len(start))
        assert_greedy(model, start, tokens, 0.03)


@pytest.mark.parametrize("decoder", ["fused", "graph"])
def test_a_long_prompt(decoder):
    model, start = packed("qwen3", max_position_embeddings=9000), torch.randint(150, (8500,)).tolist()
    assert_greedy(model, start, generate_tokens(model, start, 20, decoder=decoder), 0.03)


@pytest.mark.parametrize("decoder", ["fused", "graph"])
def test_a_seed_gives_the_eager_sample_and_an_end_token_stops_it(decoder):
    model, options = packed("llama"), {"temperature": 2, "top_p": 0.95, "top_k": 50, "seed": 1}
    state, tokens = torch.cuda.get_rng_state(), generate_tokens(model, [5], 12, decoder="eager", **options)
    assert generate_tokens(model, [5], 12, decoder=decoder, **options) == tokens
    assert len(set(tokens)) > 6 and torch.equal(state, torch.cuda.get_rng_state())
    model.config.eos_token_id = tokens[6]
    assert generate_tokens(model, [5], 12, decoder=decoder, **options) == tokens[: tokens.index(tokens[6]) + 1]


@pytest.mark.parametrize("decoder", ["fused", "graph", "eager"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_logits_are_an_error(decoder, temperature):
    model = packed("llama")
    model.model.norm.weight.data[3] = math.nan
    with pytest.raises(nf.Error, match="logits are NaN at new token 1"):
        generate_tokens(model, [5], 12, decoder=decoder, temperature=temperature)


def test_a_model_that_cannot_be_captured_runs_eagerly_and_leaves_torch_working():
    model = packed("llama", rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0})
    answer = nft.which_decoder(model)
    assert answer.startswith("eager (not fused: its rotary embedding") and "not graph: " in answer
    assert_greedy(model, [5], generate_tokens(model, [5], 12), 0.03)
    assert torch.randn(9, device="cuda").isfinite().all()
    assert nft.which_decoder(packed("gpt2")) == "graph (not fused: gpt2 has no fused step)"


def test_lora_decodes_from_a_graph():
    model = nft.add_lora(packed("llama"), init_lora_weights=False).eval()
    assert nft.which_decoder(model).startswith("graph")
    assert_greedy(model, [5], generate_tokens(model, [5], 12), 0.03)


@pytest.mark.parametrize("decoder", ["fused", "graph"])
def test_interrupted_and_repeated_calls_leave_no_memory_behind(decoder, monkeypatch):
    models = [packed("llama"), packed("qwen3_moe", "mxfp4")]
    expected = [generate_tokens(model, [5], 30, decoder=decoder) for model in models]

    def interrupt(*_):
        raise KeyboardInterrupt

    def interrupt_capture(self, logits, scores=request.Sampler.scores):
        return interrupt() if torch.cuda.is_current_stream_capturing() else scores(self, logits)

    def one_round():
        with pytest.raises(KeyboardInterrupt):
            nft.generate_text(models[0], NUMBERS, "5", decoder=decoder, on_text=interrupt)
        with pytest.raises(KeyboardInterrupt), monkeypatch.context() as patch:
            patch.setattr(request.Sampler, "scores", interrupt_capture)
            generate_tokens(models[1], [5], 30, decoder=decoder)
        with torch.inference_mode():
            assert [generate_tokens(model, [5], 30, decoder=decoder) for model in models] == expected
        gc.collect()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    usage = [one_round() for _ in range(5)]
    assert usage[1:] == [usage[1]] * 4


@pytest.mark.parametrize("decoder", ["fused", "graph"])
def test_threads_decode_at_once(decoder):
    models = [packed("llama"), packed("qwen3")] * 4
    expected = [generate_tokens(model, [5], 50, decoder=decoder) for model in models[:2]] * 4
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda model: generate_tokens(model, [5], 50, decoder=decoder), models)) == expected
