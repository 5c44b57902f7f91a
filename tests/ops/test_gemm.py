"""Products on every back end, against float64."""

from dataclasses import replace

import numpy as np
import pytest
from gemm_checks import (
    BF16,
    assert_product,
    check_grouped,
    check_linear,
    check_matmul,
    exact,
    narrow,
    normal,
    place,
    weight,
)
from support import assert_same_values, host

import narrowfloat as nf

TUNED = ["mxfp4", "nvfp4", "fp8_row", "fp8_block"]
COMPOSED = [
    replace(nf.nvfp4, block=(16, 16)),
    replace(nf.nvfp4, element="e4m3fn", block=(3, 48)),
    replace(nf.mxfp6, block=(None, 2), signed_scales=True),
    replace(nf.fp8_row, element="e4m3fnuz", scale="bfloat16"),
    replace(nf.fp8_group, scale="float16", block=(1, 32)),
    replace(nf.fp8_block, scale="bfloat16"),
]
WEIGHTS = [*nf.SCHEMES, "float8_e4m3fn", "float8_e3m4", "float6_e3m2fn", "float4_e2m1fn", *COMPOSED]
ACTIVATIONS = pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32], ids=lambda dtype: dtype.__name__)


@pytest.mark.parametrize("spec", WEIGHTS, ids=str)
def test_every_weight_both_ways_off_the_tiles(backend, spec):
    w = weight(spec, 70, 135)
    found, _ = check_linear(backend, normal(3, 135, dtype=BF16), w, normal(70))
    assert host(found).dtype == BF16
    check_matmul(backend, normal(3, 70, dtype=np.float16), w, out_dtype="float32")


@ACTIVATIONS
@pytest.mark.parametrize("m", [1, 13, 70])
@pytest.mark.parametrize("scheme", [*TUNED, replace(nf.fp8_group, scale="float16"), COMPOSED[-1]], ids=str)
def test_tuned_weights(fast, scheme, m, dtype):
    check_linear(
        fast, normal(m, 288, dtype=dtype), weight(scheme, 136, 288), normal(136, dtype=dtype), out_dtype="float32"
    )


@pytest.mark.parametrize("scheme", [*TUNED, "fp8_group", "fp8_tensor", "mxfp8"])
def test_long_rows_repeat_bit_for_bit(fast, scheme):
    x, w = normal(2, 1280, dtype=BF16), weight(scheme, 32, 1280)
    assert_same_values(
        check_linear(fast, x, w, out_dtype="float32")[0], check_linear(fast, x, w, out_dtype="float32")[0]
    )


@pytest.mark.parametrize("layout", ["plain", "cublas", "aiter"])
@pytest.mark.parametrize("scheme", [nf.mxfp4, nf.mxfp8, COMPOSED[0]], ids=str)
def test_layouts_and_blocks_along_either_axis(fast, scheme, layout):
    x = normal(5, 96, dtype=BF16)
    check_linear(fast, x, weight(scheme, 40, 96, layout=layout), out_dtype="float32")
    check_linear(fast, x, weight(scheme, 40, 96, layout=layout, axis=0), out_dtype="float32")
    check_linear(fast, x, weight(scheme, 96, 40, layout=layout, axis=0).T, out_dtype="float32")


@pytest.mark.parametrize("accumulate", [None, "float32"])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("fp8_tensor", "fp8_tensor"),
        ("fp8_row", "fp8_row"),
        ("fp8_group", "fp8_block"),
        ("mxfp8", "mxfp8"),
        ("mxfp4", "mxfp4"),
        ("nvfp4", "nvfp4"),
        ("mxfp8", "mxfp4"),
        ("fp8_row", "nvfp4"),
        ("float8_e5m2", "float8_e4m3fn"),
        ("amxfp4", "mxfp6"),
    ],
)
def test_narrow_times_narrow(fast, left, right, accumulate):
    found, kernel = check_linear(fast, weight(left, 20, 160), weight(right, 48, 160), accumulate=accumulate)
    assert host(found).dtype == np.float32 and not (accumulate and "FP8" in kernel)


@pytest.mark.parametrize("fast", [pytest.param("gpu", marks=pytest.mark.triton)], indirect=True)
@pytest.mark.parametrize("scheme", [*TUNED, "mxfp6", "fp8_tensor"])
def test_slabs_of_rows_and_of_columns(fast, scheme, monkeypatch):
    from narrowfloat.backends.gpu.gemm import cublas, dispatch
    from narrowfloat.backends.gpu.runtime import launch

    monkeypatch.setattr(cublas, "_SLAB_BYTES", 256 * 48 * 4)
    monkeypatch.setattr(dispatch, "_choose", lambda gemm: (cublas, "cuBLAS", launch.target_of(gemm.x.parts.elements)))
    for axis in (0, 1):
        check_linear(fast, normal(3, 48), weight(scheme, 601, 48, axis=axis), normal(601))
        check_matmul(fast, normal(3, 48), weight(scheme, 48, 601, axis=axis))


def test_the_weight_gradient_from_both_column_copies(fast):
    with_transform = {"transform": nf.Hadamard(2)}
    for scheme, options in (("mxfp8", {}), ("nvfp4", with_transform)):
        g, x = (narrow(normal(64, n), scheme, axis=0, **options) for n in (20, 24))
        found = nf.matmul(place(fast, g).T, place(fast, x))
        assert_product(found, exact(replace(g, transform=None)).T, exact(replace(x, transform=None)), kernel="Triton")
        np.testing.assert_allclose(host(found), exact(g).T @ exact(x), atol=1e-4)


def test_sums_are_not_narrow(backend):
    v = place(backend, narrow(np.float32([[256] + [0.125] * 4095]), "float8_e4m3fn"))
    assert host(nf.linear(v, v, accumulate="float32")).item() == 65599.984375


def test_sizes_off_the_tile(backend):
    ones = place(backend, narrow(np.ones((5, 2), np.float32), "mxfp4"))
    assert host(nf.matmul(backend.put(np.ones((3, 5), np.float32)), ones)).tolist() == [[5, 5]] * 3


@ACTIVATIONS
@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_every_scale_byte(fast, name, m, dtype):
    scheme, rng = nf.scheme(name), np.random.default_rng(0)
    scales = np.full(scheme.scales_shape((256, 64)), 0x38 if name == "nvfp4" else 0, np.uint8)
    scales[:, 1] = np.arange(256)
    elements = narrow(rng.integers(-3, 4, (256, 64)) / 2, "e2m1")
    t = 0.3 if scheme.tensor_scaled else None
    w = nf.Quantized(elements, nf.Array.from_codes(scales, scheme.scale), scheme, tensor_scale=t)
    x = (normal(m, 64) / 256).astype(dtype)  # with elements up to 1.5, no sum overflows
    check_linear(fast, x, w, out_dtype="float32")
    check_linear(
        fast, (x * dtype(2**14 if dtype == np.float16 else 2.0**60)).astype(dtype), w[:100], out_dtype="float32"
    )


@pytest.mark.parametrize("m", [2, 40])
@pytest.mark.parametrize("scheme", TUNED)
def test_float16_near_overflow(fast, scheme, m):
    """Weights beyond float16 and sums beyond it on the way must not spoil a result that fits."""
    check_linear(fast, (normal(m, 128) / 2**12).astype(np.float16), narrow(normal(16, 128) * 2**18, scheme))
    x = np.tile(np.float16([60000, -60000]), (m, 64))
    found, _ = check_linear(fast, x, narrow(np.float32([[6] * 128, [6, 0] * 64]), scheme))
    assert np.isfinite(host(found)[:, 0]).all() and np.isinf(host(found)[:, 1]).all()


@pytest.mark.parametrize("dtype", [BF16, np.float16], ids=["bfloat16", "float16"])
@pytest.mark.parametrize("m", [3, 40])
@pytest.mark.parametrize("spec", ["mxfp4", "nvfp4", "fp8_row", "float8_e4m3fn"])
def test_nan_reaches_its_row_and_column_only(fast, spec, m, dtype):
    x, w = normal(m, 160, dtype=dtype), normal(24, 160)
    x[1, 150], w[9, 3] = np.nan, np.nan
    found, _ = check_linear(fast, x, narrow(w, spec))
    assert np.isnan(host(found).astype(np.float32)).sum() == 24 + m - 1


@pytest.mark.parametrize("offsets", [[0, 1, 1, 4, 4], [2, 13, 13, 20, 37], [3, 3, 100, 101, 150]], ids=str)
@pytest.mark.parametrize("scheme", [*TUNED, "mxfp6"])
def test_experts(fast, scheme, offsets):
    m, options = (
        offsets[-1] + offsets[0],
        {"tensor_scale": np.float32([0.01, 0.02, 0.03, 0.04])} if scheme == "nvfp4" else {},
    )
    w = weight(scheme, 4, 40, 96, **options)
    check_grouped(fast, normal(m, 96, dtype=BF16), w, np.int32(offsets), normal(4, 40), out_dtype="float32")


def test_experts_backward_and_with_narrow_rows(backend):
    w, offsets = weight("mxfp4", 3, 40, 64), np.int64([0, 5, 5, 9])
    check_grouped(backend, normal(9, 40, dtype=np.float16), w.T, offsets, normal(64))
    check_grouped(backend, narrow(normal(9, 64), "fp8_group"), w, offsets)


def test_batches(backend):
    w = weight("mxfp4", 2, 32, 8)
    check_linear(backend, normal(2, 3, 8), w[0])
    check_linear(backend, normal(8), w[0], normal(32))
    check_linear(backend, weight("mxfp8", 2, 3, 8), w[0], normal(32))
    check_matmul(backend, normal(2, 3, 32), w)
    check_matmul(backend, normal(2, 1, 3, 32), w)
    check_matmul(backend, w[0], normal(8, 3))
    check_matmul(backend, w[0], normal(8))
    check_matmul(backend, w, normal(2, 8, 3))
    check_matmul(backend, normal(3, 32), normal(32, 4))


def test_empty_products(backend):
    for m, n, k in ((0, 4, 32), (3, 0, 32), (3, 4, 0)):
        check_linear(backend, normal(m, k), narrow(normal(n, k), "mxfp4"), normal(n))


@pytest.mark.parametrize("scheme", ["fp8_row", "mxfp8"])
def test_activations_are_quantized_on_request(backend, scheme):
    x, w = normal(5, 128, dtype=BF16), weight("mxfp4", 24, 128)
    found = nf.linear(backend.put(x), place(backend, w), activations=scheme)
    assert host(found).dtype == BF16
    assert_product(found, exact(narrow(x, scheme)), exact(w).T, kernel="Triton")


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "fp8_row"])
def test_int8_activations_err_by_half_a_step_of_their_block(fast, scheme):
    x, w = normal(3, 288), weight(scheme, 40, 288)
    if fast.device == "cuda":
        with pytest.raises(nf.Error, match="int8' is for a CPU"):
            nf.linear(fast.put(x), w.to("cuda"), activations="int8")
        return
    half_steps = np.abs(x).reshape(3, -1, 32).max(-1).repeat(32, -1) / 254
    error = np.abs(nf.linear(x, w, activations="int8") - exact(x) @ exact(w).T)
    assert (error <= 1.01 * half_steps @ np.abs(exact(w)).T).all()
