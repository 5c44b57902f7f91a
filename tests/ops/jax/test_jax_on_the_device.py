"""The ordinary operations that JAX gets on a GPU, against the eager calls on NumPy arrays."""

import jax
import numpy as np
import pytest
from support import awkward
from test_jax_conversions import OPTIONS, check_quantize
from test_jax_gemm import BIAS, CALLS, Q, X, assert_close

import narrowfloat as nf

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _on_the_gpu():
    with jax.default_device(jax.devices("gpu")[0]):
        yield


@pytest.mark.parametrize("case", OPTIONS)
def test_every_option_gives_the_eager_bytes(case):
    x, scheme, options = OPTIONS[case]
    check_quantize(jax.jit, x, scheme, **options)


@pytest.mark.parametrize("scheme", nf.SCHEMES)
def test_every_scheme_gives_the_eager_bytes(scheme):
    check_quantize(jax.jit, awkward((131, 150)), scheme)


@pytest.mark.parametrize("case", CALLS)
def test_products_give_the_eager_values(case):
    function, *operands = CALLS[case]
    found, expected = jax.jit(function)(*operands), function(*operands)
    assert found.device.platform == "gpu"
    assert_close(np.float32(found), np.float32(expected), rtol=max(1e-4, float(jax.numpy.finfo(found.dtype).eps)))


def test_the_gradient_of_a_batch():
    found = jax.jit(jax.vmap(jax.grad(lambda x: (nf.linear(x, Q, BIAS) ** 2).sum() / 2)))(X)
    assert_close(found, nf.linear(X, Q, BIAS) @ nf.dequantize(Q), atol=1e-3)
