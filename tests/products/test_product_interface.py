import tracemalloc

import jax
import numpy as np
import pytest
import torch
from product_checks import normal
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
    ],
)
def test_refusals_name_both_sides(call, message):
    with pytest.raises(nf.Error, match=message):
        call()
