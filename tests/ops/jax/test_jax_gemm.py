"""`linear` and `matmul` under JAX's transformations, against the eager calls and JAX's own derivatives."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same_bits, assert_same_values

import narrowfloat as nf

RNG = np.random.default_rng(0)
X, W, BIAS = (RNG.standard_normal(shape, np.float32) for shape in ((2, 5, 64), (24, 64), (24,)))
Q, ROTATED = nf.quantize(W, "nvfp4"), nf.quantize(W, "mxfp8", transform="hadamard")
STACK = nf.quantize(np.stack([W, -W]), "fp8_row")
CALLS = {
    "bias": (nf.linear, X, Q, BIAS),
    "bfloat16": (nf.linear, X[0, 0].astype(jnp.bfloat16), Q.with_layout("cublas")),
    "both narrow": (nf.linear, nf.quantize(X, "mxfp6"), nf.cast(W, "e2m1")),
    "activations": (partial(nf.linear, activations="fp8_tensor"), X, ROTATED, BIAS),
    "batch": (nf.matmul, X[:, None], STACK.T),
    "narrow left": (partial(nf.matmul, activations="mxfp8"), Q, X.mT),
    "vector": (partial(nf.matmul, activations="fp8_row"), STACK, X[0, 0]),
    "empty": (nf.linear, X[..., :0], Q[:, :0], BIAS),
}
assert_close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", CALLS)
def test_jit_gives_the_eager_bytes_and_the_lowering_their_values(case):
    function, *operands = CALLS[case]
    expected = function(*operands)
    assert_same_values(jax.jit(function)(*operands), expected)
    lowered = jax.export.export(jax.jit(function))(*operands).call(*operands)
    assert (lowered.shape, lowered.dtype) == (expected.shape, expected.dtype)
    assert_close(np.float32(lowered), np.float32(expected), rtol=max(1e-4, float(jnp.finfo(expected.dtype).eps)))


@pytest.mark.parametrize("weight", [Q, Q.to_jax(), Q.to_torch()], ids=["numpy", "jax", "torch"])
def test_a_function_may_close_over_a_weight_of_any_framework(weight):
    assert_same_values(jax.jit(lambda x: nf.matmul(x, weight.T))(X), nf.matmul(X, Q.T))


def test_a_narrow_result_and_int8_activations():
    narrow = partial(nf.matmul, out_dtype="e2m1")
    result = jax.jit(narrow)(Q, X.mT)
    assert jax.tree.structure(result) == jax.tree.structure(narrow(Q, X.mT))
    assert_same_bits(result, narrow(Q, X.mT))
    int8 = partial(nf.linear, activations="int8")
    assert_same_values(jax.jit(int8)(X, Q), int8(X, Q))
    with pytest.raises(nf.InvalidValueError, match="only on a CPU"):
        jax.export.export(jax.jit(int8), platforms=["cuda"])(X, Q)


def test_vmap_over_activations_and_over_weights():
    assert_same_values(jax.vmap(lambda x: nf.linear(x, Q, BIAS))(X), nf.linear(X, Q, BIAS))
    per_tensor = partial(nf.linear, w=Q, activations="fp8_tensor")
    assert_same_values(jax.vmap(per_tensor)(X), np.stack([per_tensor(x) for x in X]))
    weights = jax.vmap(partial(nf.quantize, scheme="nvfp4"))(np.stack([W, 3 * W]))
    expected = [nf.linear(x, nf.quantize(w, "nvfp4")) for x, w in zip(X, (W, 3 * W), strict=True)]
    assert_same_values(jax.vmap(nf.linear)(X, weights), np.stack(expected))


@pytest.mark.parametrize(
    ("a", "b"),
    [(X[0], STACK.T), (X[0, 0], Q.T), (STACK, X[:1].mT), (Q, X[0, 0]), (Q[0], X.mT), (X, W[0]), (X, W.T)],
    ids=range(7),
)
def test_the_gradients_of_matmul_are_those_of_jaxs_own(a, b):
    def gradient(matmul, a, b, place):
        return jax.jit(jax.grad(lambda a, b: jnp.sin(matmul(a, b) / 8).sum(), place))(a, b)

    dense = [nf.dequantize(each) if isinstance(each, nf.Quantized) else each for each in (a, b)]
    place = int(isinstance(a, nf.Quantized))
    assert_close(gradient(nf.matmul, a, b, place), gradient(jnp.matmul, *dense, place))


def test_linear_has_gradients_tangents_and_second_derivatives():
    def derivatives(linear):
        def loss(x, bias):
            return jnp.sin(linear(x, bias) / 8).sum()

        per_sample = jax.vmap(jax.grad(jax.checkpoint(loss), (0, 1)), (0, None))(X, BIAS)
        return *per_sample, jax.jvp(linear, (X, BIAS), (X**2, -BIAS))[1], jax.hessian(loss)(X[0, 0], BIAS)

    ours = jax.jit(lambda: derivatives(lambda x, bias: nf.linear(x, Q, bias)))()
    theirs = jax.jit(lambda: derivatives(lambda x, bias: x @ nf.dequantize(Q).T + bias))()
    for actual, expected in zip(ours, theirs, strict=True):
        assert_close(actual, expected)


def test_a_gradient_has_torchs_bytes_and_passes_straight_through_activations():
    import torch

    x, bias = (torch.tensor(each).bfloat16().requires_grad_() for each in (X, BIAS))
    y = nf.linear(x, Q, bias, activations="fp8_row")
    y.backward(y.detach())
    ours, pull = jax.vjp(lambda x, bias: nf.linear(x, Q, bias, activations="fp8_row"), *map(jnp.bfloat16, (X, BIAS)))
    for actual, expected in zip((ours, *pull(ours)), (y, x.grad, bias.grad), strict=True):
        assert_same_values(actual, expected)


def test_weights_get_no_gradient():
    with pytest.raises(nf.InvalidValueError, match="a weight gets no gradient"):
        jax.grad(lambda w: nf.linear(X, w).sum())(W)
    with pytest.raises(nf.InvalidValueError, match="scales of an operand get no gradient"):
        jax.grad(lambda q: nf.linear(X, q).sum(), allow_int=True)(Q)
    with pytest.raises(nf.InvalidValueError, match="does not cancel"):
        jax.grad(lambda x: nf.linear(x, ROTATED, activations="mxfp8").sum())(X)
    frozen = jax.grad(lambda q, x: nf.linear(x, jax.lax.stop_gradient(q)).sum(), (0, 1), allow_int=True)(Q, X)
    assert_close(frozen[1][0, 0], nf.dequantize(Q).sum(0))


def test_gradients_keep_the_types_of_a_mesh():
    mesh, linear = jax.make_mesh((1,), ("data",)), partial(nf.linear, w=Q)
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))
    for function in (linear, jax.shard_map(linear, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))):
        with jax.set_mesh(mesh):
            gradient = jax.jit(jax.grad(lambda x, function=function: function(x).sum()))(x)
        assert_close(np.asarray(gradient)[1, 2], nf.dequantize(Q).sum(0))
