import itertools
import tracemalloc

import jax
import numpy as np
import pytest
import torch
from gemm_checks import normal
from support import assert_same_bits

import narrowfloat as nf

X, W = normal(3, 64), nf.quantize(normal(8, 64), "mxfp4")
EXPERTS = nf.quantize(normal(2, 8, 64), "nvfp4")
TURNED = nf.quantize(normal(8, 64), "nvfp4", transform="hadamard")


def test_the_ordinary_operand_decides_framework_and_dtype():
    assert nf.linear(torch.tensor(X).half(), W).dtype == torch.float16
    assert isinstance(nf.linear(jax.numpy.asarray(X), W.to_torch()), jax.Array)
    assert nf.matmul(W, torch.tensor(X.T).bfloat16()).dtype == torch.bfloat16
    assert nf.linear(W.to_torch(), W).dtype == torch.float32
    assert_same_bits(nf.linear(X, W, out_dtype="e4m3fn"), nf.cast(nf.linear(X, W), "e4m3fn"))
    fp8 = nf.cast(X, "e5m2")
    np.testing.assert_array_equal(nf.linear(X, fp8.to_torch()), nf.linear(X, fp8))


def test_quantized_activations_take_the_transform_of_the_weight():
    found, expected = nf.linear(X, TURNED, activations="mxfp8"), X @ nf.dequantize(TURNED).T
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


def test_gradients_reach_the_activations_and_the_bias():
    w, experts = (torch.from_numpy(nf.dequantize(q)) for q in (W, EXPERTS))
    for ours, theirs, bias_shape in (
        (lambda x, b: nf.linear(x, W, b), lambda x, b: x @ w.T + b, (8,)),
        (lambda x, b: nf.matmul(x, EXPERTS.T) + b, lambda x, b: x @ experts.mT + b, (8,)),
        (lambda x, b: nf.matmul(W, x.T) + b, lambda x, b: w @ x.T + b, (3,)),
        (
            lambda x, b: nf.grouped_linear(x, EXPERTS, [0, 1, 3], b),
            lambda x, b: torch.cat([x[:1] @ experts[0].T + b[0], x[1:] @ experts[1].T + b[1]]),
            (2, 8),
        ),
    ):
        inputs = [torch.tensor(each, requires_grad=True) for each in (X, normal(*bias_shape))]
        found, expected = (torch.autograd.grad(f(*inputs).square().sum(), inputs) for f in (ours, theirs))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


def test_a_weight_on_the_left_also_gives_its_transform():
    np.testing.assert_array_equal(
        nf.matmul(TURNED, X.T, activations="mxfp8").T, nf.linear(X, TURNED, activations="mxfp8")
    )


@pytest.mark.parametrize("learner", [0, 1])
@pytest.mark.parametrize("shapes", list(itertools.product([(4,), (4, 4), (4, 4, 4)], repeat=2)), ids=str)
@pytest.mark.parametrize("is_narrow", [False, True])
def test_gradients_of_vectors_and_batches(shapes, learner, is_narrow):
    """Every length is the same, so that a wrong axis gives wrong values rather than an error."""
    theirs = [torch.tensor(normal(*shape, seed=i), requires_grad=i == learner) for i, shape in enumerate(shapes)]
    ours, other = list(theirs), 1 - learner
    if is_narrow and (other, shapes[other]) != (1, (4,)):
        ours[other] = nf.quantize(theirs[other].numpy(), "mxfp8")
        theirs[other] = torch.from_numpy(nf.dequantize(ours[other]))
    found, expected = (
        torch.autograd.grad(y.square().sum(), theirs[learner]) for y in (nf.matmul(*ours), torch.matmul(*theirs))
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


def test_a_result_with_a_gradient_can_be_changed_in_place():
    x = torch.tensor(normal(2, 3, 64), requires_grad=True)
    found, expected = (torch.autograd.grad(relu(nf.linear(x, W)).sum(), x) for relu in (torch.relu_, torch.relu))
    torch.testing.assert_close(found, expected)


def test_out_dtype_does_not_decide_the_dtype_of_the_gradient():
    x, w = torch.tensor(X, requires_grad=True), torch.from_numpy(nf.dequantize(W))
    gradient = torch.full((3, 8), 60000.0)
    nf.linear(x, W, out_dtype="float16").backward(gradient.half())
    torch.testing.assert_close(x.grad, gradient @ w)

    x = torch.tensor(X).bfloat16().requires_grad_()
    nf.linear(x, w.bfloat16(), out_dtype="float32").sum().backward()
    torch.testing.assert_close(x.grad, w.sum(0).expand(3, 64).bfloat16())


@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
def test_gradients_use_the_offsets_of_the_forward_pass_and_ignore_rows_in_no_group(container):
    x, bias, offsets = torch.tensor(X, requires_grad=True), torch.zeros(2, 8, requires_grad=True), container([0, 1, 2])
    y = nf.grouped_linear(x, EXPERTS, offsets, bias)
    offsets[1] = 0
    y.backward(torch.tensor([[1.0], [1.0], [torch.nan]]).expand(3, 8))
    torch.testing.assert_close(bias.grad, torch.ones(2, 8))
    torch.testing.assert_close(x.grad[:2], torch.from_numpy(nf.dequantize(EXPERTS)).sum(1))
    assert not x.grad[2].any()


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T, lambda w: w[::2], lambda w: w[:, 32:]])
@pytest.mark.parametrize("scheme", ["nvfp4", "fp8_row"])
def test_a_weight_that_is_overwritten_is_read_afresh(scheme, view):
    whole = nf.quantize(torch.tensor(normal(8, 64)), scheme)
    w = view(whole)
    x = normal(3, w.shape[1])
    nf.linear(x, w)
    whole.elements.data.bitwise_xor_(0x80)
    (whole.scales if whole.tensor_scale is None else whole.tensor_scale).mul_(3)
    np.testing.assert_allclose(nf.linear(x, w), x @ nf.dequantize(w).numpy().T, atol=1e-4)


def test_the_weight_is_never_expanded():
    w = nf.Quantized(
        nf.Array.from_bytes(bytes(1 << 23), "e2m1", (4096, 4096)), nf.cast(np.ones((4096, 128)), "e8m0"), "mxfp4"
    )
    tracemalloc.start()
    nf.linear(normal(2, 4096), w), nf.matmul(normal(2, 4096), w)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < w.nbytes / 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nf.linear(X[:, :8], W), r"x is float32 \(3, 8\) on cpu and w is mxfp4 \(8, 64\) on cpu.*pass w.T"),
        (lambda: nf.matmul(X, W), r"a is float32 \(3, 64\).*b is mxfp4 \(8, 64\).*cannot sum 64 values with 8"),
        (lambda: nf.linear(X.astype("float16"), X.astype("bfloat16")), "x is float16.*w is bfloat16"),
        (lambda: nf.linear(X.astype("float64"), W), "x is float64"),
        (lambda: nf.linear(X, nf.cast(X, "e8m0")), "w is float8_e8m0fnu, which holds scales"),
        (lambda: nf.linear(X, EXPERTS), "w must be a matrix"),
        (lambda: nf.linear(X, W, X[0]), r"bias is float32 \(64,\).*w is mxfp4"),
        (lambda: nf.linear(X, TURNED), "transforms do not cancel"),
        (lambda: nf.matmul(TURNED.T, TURNED), "transforms do not cancel"),
        (lambda: nf.linear(W, W, activations="fp8_row"), "already mxfp4"),
        (lambda: nf.linear(X, W, accumulate="float16"), "unknown accumulate"),
        (lambda: nf.matmul(normal(3, 2, 8), EXPERTS), "do not broadcast"),
        (lambda: nf.grouped_linear(X, EXPERTS, [1, 3]), "pass 3 int32 or int64 values"),
        (lambda: nf.grouped_linear(X, EXPERTS, [0, 2, 1]), "must ascend"),
        (lambda: nf.grouped_linear(X, EXPERTS, [0, 2, 4]), "must ascend within its rows"),
        (lambda: nf.linear(X, torch.ones(2, 64, requires_grad=True)), "a weight gets no gradient"),
        (
            lambda: nf.linear(torch.tensor(X, requires_grad=True), TURNED, activations="mxfp8").sum().backward(),
            "linear: the weight is nvfp4.*does not cancel in the backward direction",
        ),
        (lambda: nf.grouped_linear(X, EXPERTS, [0, [1], 3]), "offsets are not integers"),
        (lambda: nf.which_kernel("linear", X, W), "first argument is a str"),
    ],
)
def test_refusals_name_both_sides(call, message):
    with pytest.raises(nf.Error, match=message):
        call()


def test_a_batch_of_activations_is_quantized_and_multiplied_as_rows():
    x = normal(2, 3, 64)
    rows = nf.linear(nf.quantize(x.reshape(6, 64), "fp8_block"), W)  # its block spans both matrices
    np.testing.assert_array_equal(nf.linear(x, W, activations="fp8_block"), rows.reshape(2, 3, 8))
    assert nf.linear(x[:0], W, activations="fp8_row").shape == (0, 3, 8)
