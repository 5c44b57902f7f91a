"""The kernels of the fused decoding step, against float64 on the dequantized weights."""

import math

import pytest
import torch
from torch.nn import functional

import narrowfloat as nf
from narrowfloat.backends.gpu.decoding import gemv
from narrowfloat.backends.gpu.decoding.attention import AttentionKernels
from narrowfloat.backends.gpu.decoding.gemv import Ending
from narrowfloat.backends.gpu.runtime.device import target_of
from narrowfloat.torch.decoding.fused.gpu import matrix_of
from narrowfloat.torch.decoding.fused.llama_like import Projection

pytestmark = pytest.mark.gpu
SCHEMES = ["nvfp4", "mxfp4", "fp8_tensor", "fp8_row", "fp8_block", None]


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
def random(request):
    if request.param == torch.bfloat16 and target_of(torch.empty(0, device="cuda")).capability < 80:
        pytest.skip("needs bfloat16 tensor cores")
    torch.manual_seed(0)
    return lambda *shape: torch.randn(*shape, device="cuda").to(request.param)


def make_weight(random, scheme, *shape):
    """Returns the weight and its values. Its blocks differ in size, so that a wrong scale shows."""
    w = random(*shape) * shape[-1] ** -0.5
    w = w * (2 ** random(*shape[:-1], shape[-1] // 16)).repeat_interleave(16, -1) / 2
    w = nf.quantize(w, scheme) if scheme else w
    return w, (nf.dequantize(w) if scheme else w).double()


def run(x, weights, out, ending, biases=(None,) * 3, **options):
    matrices = [matrix_of(Projection(w, bias)) for w, bias in zip(weights, biases, strict=False)]
    if ending == Ending.GATE and len(matrices) == 1:
        matrices.append(matrices[0]._replace(first_row=out.shape[-1]))
    torch.cuda.synchronize()
    gemv.bind(target_of(x), x, matrices, out, ending, **options)(torch.cuda.current_stream().cuda_stream)
    return out


def normed(x, gain):
    return (functional.rms_norm(x.double(), gain.shape, eps=0.01).to(x.dtype) * gain).double()


def assert_rounds_to(found, expected, roundings=1):
    error = (found.double() - expected).abs().max()
    assert error <= roundings * torch.finfo(found.dtype).eps * expected.abs().max()


@pytest.mark.parametrize(("sizes", "k"), [((100, 33, 1), 64), ((6000, 1000, 1000), 2240), ((70001,), 128)])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_weights_side_by_side_after_a_norm(random, scheme, sizes, k):
    weights, values = zip(*(make_weight(random, scheme, n, k) for n in sizes), strict=True)
    x, gain, biases = random(k) * 3, random(k), [random(n) for n in sizes]
    out = torch.full((sum(sizes) + 40,), math.nan, device="cuda", dtype=x.dtype)
    run(x, weights, out[:-40], Ending.STORE, biases, gain=gain, epsilon=0.01)
    assert_rounds_to(out[:-40], torch.cat(values) @ normed(x, gain) + torch.cat(biases))
    assert out[-40:].isnan().all()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_sums_are_as_exact_as_float32(random, scheme):
    (w, values), x = make_weight(random, scheme, 300, 4160), random(4160)
    found = run(x, [w], torch.empty(300, device="cuda"), Ending.STORE)
    assert ((found - values @ x.double()).abs() <= 2**-19 * (values.abs() @ x.double().abs())).all()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_gated_mlp_adds_to_the_residual(random, scheme):
    (gate, g), (up, u), (down, d) = (make_weight(random, scheme, *each) for each in [(3008, 448)] * 2 + [(448, 3008)])
    x, gain, logit = random(448), random(448), random(1)
    gated = run(x, [gate, up], random(3008), Ending.GATE, gain=gain, epsilon=0.01)
    assert_rounds_to(gated, functional.silu(g @ normed(x, gain)) * (u @ normed(x, gain)), 2)
    found = run(gated, [down], x.clone(), Ending.ADD, gate_logit=logit)
    assert_rounds_to(found, x + logit.double().sigmoid() * (d @ gated.double()))


@pytest.mark.parametrize(("n_experts", "top_k", "normalizes"), [(6, 2, False), (150, 7, True)])
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "fp8_block", None])
def test_experts_are_chosen_and_weighted(random, scheme, n_experts, top_k, normalizes):
    (gate_up, both), (down, d) = (make_weight(random, scheme, n_experts, *each) for each in [(384, 2368), (2368, 192)])
    x, gain, logits = random(2368), random(2368), random(n_experts)
    logits[3] = logits[5] = logits.max()
    routing, chosen = gemv.Routing(logits, top_k, normalizes), logits.sort(descending=True, stable=True)[1][:top_k]
    gated = run(x, [gate_up], random(top_k, 192), Ending.GATE, gain=gain, epsilon=0.01, routing=routing)
    g, u = (both[chosen] @ normed(x, gain)).chunk(2, -1)
    assert_rounds_to(gated, functional.silu(g) * u, 2)
    weights = logits.double()[chosen].softmax(-1) if normalizes else logits.double().softmax(-1)[chosen]
    expected = x + torch.einsum("e,enk,ek->n", weights, d[chosen], gated.double())
    assert_rounds_to(run(gated, [down], x.clone(), Ending.ADD, routing=routing), expected)
    logits[1] = math.nan
    assert run(gated, [down], x.clone(), Ending.ADD, routing=routing).isnan().all()


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "fp8_row"])
def test_a_nan_in_a_weight_reaches_only_its_row(random, scheme):
    w = nf.quantize(random(40, 256), scheme)
    part = w.elements if scheme == "fp8_row" else w.scales
    part.data[7, 3] = 0xFF
    found = run(random(256), [w], random(40), Ending.STORE)
    assert found.isnan().nonzero().tolist() == [[7]]


def rotated(x, gain, rotation):
    first, second = (
        x.double() if gain is None else functional.rms_norm(x.double(), gain.shape, gain.double(), 0.01)
    ).chunk(2, -1)
    cosines, sines = rotation.chunk(2, -1)
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines], -1)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "has_norms"),
    [(32, 8, 128, False), (15, 5, 64, True), (12, 1, 96, True), (4, 4, 32, False), (16, 2, 128, True)],
)
def test_attention_at_any_length_and_window(random, heads, kv_heads, size, has_norms):
    capacity = 9008
    q, k, v = random(capacity, heads, size) * 2, random(capacity, kv_heads, size), random(capacity, kv_heads, size)
    gains = [random(size) if has_norms else None for _ in range(2)]
    norms = [gain if gain is None else (gain, 0.01) for gain in gains]
    angles = torch.rand(capacity, size // 2, device="cuda") * 7
    rotations = torch.cat([angles.cos(), angles.sin()], -1)
    kernels = AttentionKernels(target_of(q), q.dtype, heads, kv_heads, size)
    whole, queries = torch.full((2, kv_heads, capacity, size), math.nan, device="cuda", dtype=q.dtype), q.clone()
    for piece in (slice(0, 9), slice(9, capacity)):
        kernels.rotate_and_store(queries[piece], k[piece], v[piece], *norms, whole, rotations, start=piece.start)
    assert_rounds_to(queries, rotated(q, gains[0], rotations[:, None]))
    assert_rounds_to(whole[0].transpose(0, 1), rotated(k, gains[1], rotations[:, None]))
    assert torch.equal(whole[1].transpose(0, 1), v)

    lengths = [(at, capacity) for at in (0, 1, 15, 16, 17, 128, 129, 256, 257, 384, 385, 1000, 2049, capacity - 1)]
    for at, window in [*lengths, (50, 1), (50, 7), (50, 51), (5000, 1001)]:
        cache, out, first = whole.clone(), random(heads, size), max(at + 1 - window, 0)
        cache[:, :, at:] = cache[:, :, :first] = math.nan
        position = torch.tensor([at], device="cuda")
        torch.cuda.synchronize()
        operands = q[at], k[at], v[at], *norms, cache, rotations
        launch = kernels.bind_step(*operands, position=position, window=window, scaling=0.1, out=out)
        launch(torch.cuda.current_stream().cuda_stream)
        keys, values = whole[:, :, first : at + 1].double().repeat_interleave(heads // kv_heads, 1)
        expected = (0.1 * queries[at, :, None].double() @ keys.mT).softmax(-1) @ values
        assert_rounds_to(out, expected[:, 0], 2)
        assert_rounds_to(cache[:, :, first : at + 1], whole[:, :, first : at + 1].double())
        assert cache[:, :, at + 1 :].isnan().all()
