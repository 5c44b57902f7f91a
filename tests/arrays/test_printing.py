"""What a person sees of an `Array` and a `Quantized`, against NumPy's own text for their values."""

import tracemalloc

import jax
import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree

import narrowfloat as nf

X = np.random.default_rng(0).standard_normal((2, 150, 75), np.float32)
ODD = nf.Scheme(element="e3m2", block=(3, 5), scale="bfloat16", signed_scales=True)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["mxfp6", "nvfp4"])
def test_a_gpu_shows_what_the_host_does(scheme):
    q = nf.quantize(X, scheme)
    for each in (q, q.T, q.elements):
        assert repr(each.to("cuda")) == repr(each).replace("'cpu'", "'cuda:0'")
    assert q.elements[0, :2].to("cuda").reshape(-1).tolist() == q.elements[0, :2].reshape(-1).tolist()


def test_small_values_are_shown_whole():
    assert repr(nf.cast([0.5, -6], "e2m1")) == "Array([ 0.5, -6. ], dtype=float4_e2m1fn, shape=(2,), device='cpu')"
    assert str(nf.quantize([2688, 1344], "nvfp4")) == (
        "Quantized(nvfp4, shape=(2,), nbytes=6, device='cpu')\n[2688., 1344.]"
    )


@pytest.mark.parametrize(
    "array",
    [
        nf.cast(X, "e2m3").T,
        nf.cast(X, "e2m1", packed=False)[0, ::-2],
        nf.cast(torch.tensor(X), "e2m1")[1, :9, :7],
        nf.cast(jax.numpy.asarray(X), "e5m2"),
        nf.cast(np.nan, "e4m3fn"),
        nf.cast(X[:, :0], "e4m3fn"),
        nf.quantize(X, "mxfp4", axis=1, layout="aiter").elements,
        nf.quantize(X, nf.Scheme(element="e2m1", block=(16, 16), scale="e8m0"), layout="cublas").scales,
    ],
    ids=range(8),
)
def test_an_array_acts_as_numpys_does(array):
    values = np.asarray(nf.dequantize(array))
    assert repr(array).startswith(f"Array({np.array2string(values, separator=', ', prefix='Array(')},")
    np.testing.assert_equal(array.tolist(), values.tolist())
    for shape in ((-1,), (1, *array.shape), array.shape[::-1]):
        result = array.reshape(shape)
        assert (result.framework, result.packed) == (array.framework, array.packed)
        np.testing.assert_array_equal(nf.dequantize(result), values.reshape(shape), strict=True)


@pytest.mark.parametrize(
    "q",
    [
        *(nf.quantize(X, scheme) for scheme in nf.SCHEMES),
        nf.quantize(X, ODD, axis=0),
        nf.quantize(X, "nvfp4", tensor_scale=[0.01, 0.3], layout="cublas").T,
        nf.quantize(X, "fp8_tensor", scales=[[[0.1]], [[0.3]]]),
        nf.quantize(X[..., :66], "mxfp6", transform="hadamard").to_torch(),
        nf.quantize(X, "fp8_block", axis=1, transform="hadamard").to_jax(),
        nf.quantize(-3.3, "amxfp4"),
    ],
    ids=lambda q: q.scheme.name,
)
def test_a_quantized_shows_its_corners(q):
    summary, _, corners = repr(q).partition("\n")
    assert summary.startswith(f"Quantized({q.scheme}, shape={q.shape}, nbytes={q.nbytes}, device='cpu'")
    assert corners == np.array2string(np.asarray(nf.dequantize(q)), separator=", ")


def test_one_value_becomes_a_python_number():
    array = nf.cast([[1.5, -3]], "e2m1")
    assert (array[0, 0].item(), float(array[:, 1]), int(array[0, 0])) == (1.5, -3, 1)
    with pytest.raises(nf.InvalidValueError, match=r"item: an Array of shape \(1, 2\) has 2 values"):
        array.item()


def test_reshape_shares_whole_bytes_and_refuses_another_size():
    array = nf.cast(X[..., :72], "e3m2")
    assert np.shares_memory(array.reshape(-1, 4).data, array.data)
    with pytest.raises(nf.InvalidValueError, match="product is 21600"):
        array.reshape(7, -1)


def test_printing_copies_no_large_tensor():
    q = nf.quantize(np.ones((2048, 2048), np.float32), "mxfp4", layout="aiter").T
    repr(q)  # it imports a module
    tracemalloc.start()
    repr(q), repr(q.elements)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < q.scales.nbytes


def test_values_that_cannot_be_read_are_left_out():
    q, texts = nf.quantize(torch.ones(4, 32), "nvfp4"), []
    fake = _pytree.tree_map(FakeTensorMode().from_tensor, q)
    freed, deleted = _pytree.tree_map(torch.clone, q), jax.jit(lambda q: q)(q.to_jax())
    freed.elements.data.untyped_storage().resize_(0)
    jax.tree.leaves(deleted)[0].delete()

    def show(q):
        texts.extend([repr(q), repr(q.elements)])

    for each in (fake, freed, deleted, *(_pytree.tree_map(f, q) for f in (lambda t: t.to("meta"), id, torch.ravel))):
        show(each)
    jax.jit(show)(q.to_jax())
    assert len(make_fx(lambda: show(q))().graph.nodes) == 1
    assert all("shape=(4, 32)" in text and "[" not in text for text in texts) and len(texts) == 16


def test_printing_leaves_a_symbolic_length_free():
    class Noisy(torch.nn.Module):
        def forward(self, x):
            q = nf.quantize(x, "nvfp4")
            repr(q), repr(q.elements)
            return nf.dequantize(q)

    program = torch.export.export(Noisy(), (torch.ones(4, 32),), dynamic_shapes=({0: torch.export.Dim("rows")},))
    assert program.module()(torch.ones(50, 32)).shape == (50, 32)
