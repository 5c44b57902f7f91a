"""`TrainingLinear` and `convert_for_training`."""

import copy
import json
from functools import partial
from xml.etree import ElementTree

import pytest
import torch
import train_small_transformer
from torch import nn
from torch.utils.checkpoint import checkpoint
from training_oracle import OPERAND_SCHEMES, assert_near, expected, make, run, same

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.backends.gpu.gemm import dispatch
from narrowfloat.backends.gpu.runtime.device import Target
from narrowfloat.ops.torch.flattening import flatten
from narrowfloat.torch.nn import training_linear

every_scheme = pytest.mark.parametrize("scheme", OPERAND_SCHEMES)
fp4 = pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])


@every_scheme
@pytest.mark.parametrize(
    ("leading", "n", "k", "dtype", "tolerance"),
    [
        ((256,), 256, 384, torch.float32, 1e-6),
        ((3, 1, 47), 131, 259, torch.float32, 1e-6),
        ((), 1, 5, torch.float32, 1e-6),
        ((2, 70), 48, 160, torch.bfloat16, 4e-3),
        ((33,), 20, 40, torch.float16, 5e-4),
    ],
)
def test_the_three_gemms(scheme, leading, n, k, dtype, tolerance):
    case = make(scheme, leading, n, k, dtype)
    found = run(*case, seed=1)
    assert {each.dtype for each in found} == {dtype}
    assert_near(found, expected(*case, seed=1), tolerance)


@every_scheme
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_with_float32_weights(scheme, dtype):
    layer, x, gradient = make(scheme)
    case = layer, x.detach().to(dtype).requires_grad_(), gradient.bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        found = run(*case, seed=1)
    assert [each.dtype for each in found] == [torch.bfloat16, dtype, torch.float32, torch.float32]
    assert_near(found, expected(*case, seed=1), 4e-3)


@every_scheme
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(("leading", "n", "k"), [((0,), 8, 32), ((2, 0, 3), 8, 32), ((4,), 0, 32), ((4,), 8, 0)])
def test_empty_sizes_are_as_in_torch(scheme, leading, n, k):
    layer, x, gradient = make(scheme, leading, n, k)
    plain = nn.Linear(k, n)
    plain.load_state_dict(layer.state_dict())
    torch.testing.assert_close(run(layer, x, gradient), run(plain, x, gradient))


@every_scheme
def test_strided_operands_and_an_output_changed_in_place(scheme):
    layer, x, gradient = make(scheme)
    torch.manual_seed(1)
    layer(x.T.contiguous().T).mul_(2).sum().backward()
    assert same((x.grad, layer.weight.grad), run(layer, x, torch.full_like(gradient, 2), seed=1)[1:3])


@every_scheme
@pytest.mark.parametrize("needs", [(True, True), (True, False), (False, True), (False, False)])
def test_only_what_is_needed_is_saved_and_it_is_narrow(scheme, needs, monkeypatch):
    layer, x, gradient = make(scheme, (256,), 128, 512)
    y, *gradients, of_bias = run(layer, x, gradient, seed=1)
    x.requires_grad_(needs[0]), layer.weight.requires_grad_(needs[1])
    saved, calls = [], record_gemms(monkeypatch)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each.clone(), lambda each: each):
        found = run(layer, x, gradient, seed=1)
    assert same(found, (y, *(each for each, needed in zip(gradients, needs, strict=True) if needed), of_bias))
    assert len(calls) == 1 + sum(needs)
    least = (layer.weight.numel() * needs[0] + x.numel() * needs[1]) * nf.scheme(scheme).element.bits / 8
    assert least <= sum(each.untyped_storage().nbytes() for each in saved) <= 1.13 * least


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_quantizes_in_one_direction(mode, monkeypatch):
    layer, x, _ = make("nvfp4")
    y = layer(x)
    monkeypatch.delattr(training_linear, "quantize_both")
    with mode():
        assert torch.equal(layer(x), y)


@fp4
def test_noise_is_fresh_and_follows_the_seed(scheme):
    case = make(scheme)
    first, second, again = run(*case, seed=1), run(*case), run(*case, seed=1)
    assert same(first, again)
    assert [torch.equal(a, b) for a, b in zip(first, second, strict=True)] == [True, False, False, True]


@fp4
def test_noise_averages_out(scheme):
    layer, x, gradient = make(scheme, n=64, bias=False)
    layer.weight.data = 6 * torch.eye(64)  # exact, so the input's gradient shows the quantized gradient
    draws = torch.stack([run(layer, x, gradient)[1] / 6 for _ in range(100)])
    assert (draws.mean(0) - gradient).norm() < 0.2 * (draws[0] - gradient).norm()


def test_fp8_draws_no_random_numbers():
    case, before = make("mxfp8"), torch.get_rng_state()
    run(*case)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(reentrant):
    layer, x, gradient = make("nvfp4", n=64)
    block = nn.Sequential(layer, nn.Dropout(), copy.deepcopy(layer))

    def gradients(call):
        torch.manual_seed(1)
        x.grad = None
        block.zero_grad()
        call(call(x)).backward(gradient)
        return x.grad, *(each.grad for each in block.parameters())

    assert same(gradients(block), gradients(partial(checkpoint, block, use_reentrant=reentrant)))


@every_scheme
def test_nan_and_infinity_reach_the_gradients(scheme):
    """A loss scaler looks for them there."""
    layer, x, gradient = make(scheme)
    gradient[3, 5] = torch.inf
    _, of_x, of_weight, _ = run(layer, x, gradient)
    assert of_x[3].isnan().all() and of_weight[5].isnan().all() and of_x[4:].isfinite().all()


def test_a_second_derivative_is_refused():
    layer, x, _ = make("fp8_row")
    (of_x,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        of_x.sum().backward()


def record_gemms(monkeypatch):
    calls = []

    def linear(*arguments, **keywords):
        calls.append(partial(nf.linear, *arguments, **keywords))
        return calls[-1]()

    monkeypatch.setattr(training_linear, "linear", linear)
    return calls


@pytest.mark.parametrize("scheme", ["fp8_row", "fp8_block"])
def test_on_an_h100_cublas_reads_every_operand_where_it_lies(scheme, monkeypatch):
    calls = record_gemms(monkeypatch)
    with torch.autocast("cpu", torch.bfloat16):
        run(*make(scheme, (2, 256), 1024, 512))
    seen = []

    def scaled_mm(a, b, a_scales, b_scales, **keywords):
        seen.append((a.data_ptr(), b.data_ptr()))
        assert a.is_contiguous() and b.T.is_contiguous() and a_scales.T.is_contiguous()
        assert b_scales.is_contiguous() if b_scales.shape[1] == b.shape[1] else b_scales.T.is_contiguous()
        return torch.empty(len(a), b.shape[1])

    monkeypatch.setenv("NARROWFLOAT_BACKEND", "gpu")
    monkeypatch.setattr(dispatch, "target_of", lambda buffer: Target("sm_90", -1, 132, 90))
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    with torch.no_grad():
        for call in calls:
            assert nf.which_kernel(call) == "cuBLAS FP8"
            call()
    assert len(seen) == 3
    assert seen == [tuple(each.elements.data.data_ptr() for each in call.args[:2]) for call in calls]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nft.TrainingLinear(4, 4, scheme="mxfp6"), ValueError, "TrainingLinear.*mxfp6"),
        (lambda: nft.TrainingLinear(4, 4, scheme=None), TypeError, "not a scheme"),
        (lambda: make("mxfp8")[0](torch.ones(2, 32)), ValueError, r"\(2, 32\).*ends in 64"),
        (lambda: make("mxfp8")[0](torch.ones(64).half()), TypeError, "float16.*float32.*autocast"),
        (lambda: run(*make("mxfp8", dtype=torch.float64)), TypeError, "float64"),
        (lambda: nft.convert_for_training(nn.Conv1d(2, 2, 2), "mxfp8"), ValueError, "nothing to convert.*Conv1d"),
        (lambda: nft.convert_for_training(nn.Linear(2, 2), "mxfp8", exclude=["mlp"]), nf.Error, r"'mlp'\] matches no"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call()
    assert isinstance(caught.value, nf.Error)


def test_converting_keeps_parameters_ties_and_hooks():
    model = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("first", "tied", "last", "router", "lm_head")})
    model["attention"], model["tied"].weight = nn.MultiheadAttention(32, 2), model["first"].weight
    outputs, parameters, keys = [], list(model.parameters()), list(model.state_dict())
    model["first"].register_forward_hook(lambda module, inputs, output: outputs.append(output))

    report = nft.convert_for_training(model, nf.mxfp4, include=["router"], exclude=["last"])
    assert report.quantized == ("first", "tied", "router")
    assert set(report.skipped) == {"last", "lm_head", "attention", "attention.out_proj"}
    assert tuple(name for name, each in model.named_modules() if type(each) is nft.TrainingLinear) == report.quantized
    assert list(map(id, model.parameters())) == list(map(id, parameters)) and list(model.state_dict()) == keys
    assert "scheme='mxfp4'" in repr(copy.deepcopy(model["tied"]))

    x = torch.randn(4, 32)
    model["first"](x)
    assert_near(outputs, expected(model["first"], x, x, seed=0)[:1], 1e-6)
    nft.convert_for_training(model["first"], "fp8_row")
    assert model["first"].scheme == "fp8_row"


def test_the_example_trains_stops_and_draws(tmp_path, capsys):
    (text := tmp_path / "text").write_bytes(b"the quick brown fox jumps over the lazy dog. " * 60)
    sizes = "--layers 1 --width 64 --context 8 --batch 4 --steps 40 --learning-rate 5e-3 --device cpu"
    paths = {scheme: str(tmp_path / scheme) for scheme in ("nvfp4", "mxfp8", "bfloat16")}
    for scheme, path in paths.items():
        limit = ["--seconds", "0"] * (scheme == "nvfp4")
        train_small_transformer.main(["--text", str(text), "--scheme", scheme, "--out", path, *sizes.split(), *limit])
    stopped, narrow, wide = (json.loads((tmp_path / scheme).read_text()) for scheme in paths)
    assert 0 < abs(narrow["held_out_loss"] - wide["held_out_loss"]) < 0.1 and wide["held_out_loss"] < 2
    assert (stopped["steps_done"], stopped["stopped_early"], wide["stopped_early"]) == (20, True, False)

    train_small_transformer.main(["--draw", *paths.values(), "--out", str(tmp_path / "curves.svg")])
    assert "| `nvfp4` | 20, stopped early |" in capsys.readouterr().out
    assert len(ElementTree.parse(tmp_path / "curves.svg").findall("{*}polyline")) == 6


@pytest.mark.parametrize("scheme", ["mxfp8", "nvfp4"])
def test_the_operator_that_gpus_use_is_a_linear(scheme):
    torch.manual_seed(0)
    (x, w), bias = (nf.quantize(torch.randn(rows, 64), scheme) for rows in (5, 7)), torch.randn(7)
    arguments = *flatten("test", "x", x), *flatten("test", "w", w), bias, torch.float32
    torch.library.opcheck(torch.ops.narrowfloat.expanded_linear, arguments, test_utils="test_faketensor")
    found = torch.ops.narrowfloat.expanded_linear(*arguments)
    torch.testing.assert_close(found, nf.dequantize(x) @ nf.dequantize(w).T + bias)
