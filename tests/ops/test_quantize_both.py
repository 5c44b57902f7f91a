from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support import assert_same_bits, awkward, codes, on_reference, seeded

import narrowfloat as nf

BF16 = ml_dtypes.bfloat16
NVFP4_2D = replace(nf.nvfp4, block=(16, 16))
SCHEMES = [*nf.SCHEMES.values(), NVFP4_2D]


def check(backend, x, scheme, store_transposed=True, transform=None, **options):
    rows, columns = nf.quantize_both(
        backend.put(x), scheme, store_transposed=store_transposed, transform=transform, **options
    )
    with on_reference():
        assert_same_bits(rows, nf.quantize(x, scheme, **options))
        assert_same_bits(columns, nf.quantize(x, scheme, axis=-2, transform=transform, **options))
    assert not rows.elements.transposed
    assert columns.elements.transposed == (store_transposed or options.get("layout") == "aiter")


@pytest.mark.parametrize("store_transposed", [True, False])
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_whole_tiles_equal_two_calls(fast, scheme, store_transposed):
    check(fast, awkward((128, 256), BF16, finite=scheme.block[1] != 32), scheme, store_transposed)


@pytest.mark.parametrize("source", [np.float32, BF16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_ragged_stacks_equal_two_calls(backend, scheme, source):
    check(backend, awkward((2, 131, 37), source, finite=True), scheme)


@pytest.mark.parametrize(
    ("element", "shape", "store_transposed"),
    [("e2m3", (2, 160, 96), True), ("e3m2", (48, 144), True), ("e3m2", (33, 160), False), ("e2m3", (32, 24), True)],
)
def test_fp6_rows_that_are_whole_words(fast, element, shape, store_transposed):
    check(fast, awkward(shape, BF16, finite=True), replace(nf.mxfp6, element=nf.dtype(element)), store_transposed)


@pytest.mark.parametrize("t", [1e-45, 1e-40, 2.0**-120, 2.0**-89, 2.0**59, 2.0**100, 3e38])
def test_extreme_tensor_scales(fast, t):
    check(fast, awkward((128, 256), BF16, finite=True), "nvfp4", tensor_scale=t)


@pytest.mark.parametrize("shape", [(1, 1), (0, 32), (32, 0), (0, 3, 3), (33, 1)])
@pytest.mark.parametrize("scheme", ["mxfp4", "fp8_row"])
def test_tiny_and_empty(backend, scheme, shape):
    check(backend, np.ones(shape, np.float32), scheme)


@pytest.mark.parametrize("shape", [(64, 72), (35, 37)])
@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "fp8_block"])
def test_stochastic(fast, scheme, shape):
    check(fast, awkward(shape, BF16, finite=True), scheme, **seeded("stochastic"))


@pytest.mark.parametrize("rule", ["floor", "ceil", "rceil", "search"])
def test_other_rules(fast, rule):
    check(fast, awkward((128, 128), BF16), "mxfp4", scale_rule=rule)


@pytest.mark.parametrize("options", [{}, {"tensor_scale": 0.01}, seeded("stochastic")], ids=["plain", "given", "noisy"])
@pytest.mark.parametrize("shape", [(128, 128), (40, 24)])
def test_hadamard_on_the_columns(fast, shape, options):
    x = np.random.default_rng(0).standard_t(2, shape).astype(BF16)
    check(fast, x, "nvfp4", transform=nf.Hadamard(11), **options)


@pytest.mark.parametrize("layout", ["cublas", "aiter", "aiter_scales"])
@pytest.mark.parametrize("scheme", [nf.mxfp4, nf.mxfp8, nf.mxfp6, NVFP4_2D], ids=str)
def test_layouts(fast, scheme, layout):
    check(fast, awkward((256, 256), BF16, finite=True), scheme, layout=layout)
    check(fast, awkward((2, 37, 70), finite=True), scheme, store_transposed=False, layout=layout)


def test_the_columns_are_stored_as_their_transpose():
    x = awkward((64, 96), finite=True)
    columns = nf.quantize_both(x, "mxfp4")[1]
    transposed = nf.quantize(x.T, "mxfp4")
    assert columns.shape == (64, 96) and columns.T.elements.data.flags.c_contiguous
    np.testing.assert_array_equal(columns.T.elements.data, transposed.elements.data)
    np.testing.assert_array_equal(columns.T.scales.data, transposed.scales.data)


def test_each_side_may_have_its_own_tensor_scale():
    rows, columns = nf.quantize_both(np.ones((4, 4)), "nvfp4", tensor_scale=(0.5, None))
    assert (rows.tensor_scale, columns.tensor_scale) == (0.5, np.float32(1) / np.float32(2688))


def test_the_two_sides_get_independent_noise():
    x = np.full((128, 128), 1.25, np.float32)
    x[::32], x[:, ::32] = 6, 6
    rows, columns = (codes(q.elements)[x != 6] for q in nf.quantize_both(x, "mxfp4", **seeded("stochastic")))
    assert 0.48 < (rows == columns).mean() < 0.52
