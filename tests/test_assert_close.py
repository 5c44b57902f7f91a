from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support import awkward, codes, ties_and_neighbours, values

import narrowfloat as nf
from narrowfloat.testing import assert_close

X = np.random.default_rng(0).standard_normal((128, 256)).astype(ml_dtypes.bfloat16).astype(np.float32)


@pytest.fixture(params=["values", "quantized"])
def expect(request):
    """Both forms of expectation."""
    return lambda scheme, x=X: x if request.param == "values" else nf.quantize(x, scheme)


def with_scale_moved(scheme, step, x=X):
    q = nf.quantize(x, scheme)
    moved = codes(q.scales).astype(int)
    moved[5, 2] += step
    return nf.quantize(x, scheme, scales=nf.Array.from_codes(moved, q.scheme.scale), tensor_scale=q.tensor_scale)


def with_element_changed(q, index, mask):
    changed = codes(q.elements)
    changed[index] ^= mask
    return replace(q, elements=nf.Array.from_codes(changed, q.scheme.element))


@pytest.mark.parametrize("scheme", nf.SCHEMES)
def test_right_results_pass(scheme, expect):
    x = awkward((2, 40, 70))
    assert_close(nf.quantize(x, scheme).to_torch(), expect(scheme, x))


def test_layout_axis_and_transform_are_understood():
    columns = nf.quantize_both(X, "nvfp4", layout="aiter", transform=nf.Hadamard(3))[1]
    assert_close(columns, X)
    assert_close(columns, nf.quantize(X, "nvfp4", axis=0, transform=nf.Hadamard(3)))
    with pytest.raises(AssertionError, match="The transform is"):
        assert_close(columns, nf.quantize(X, "nvfp4", axis=0))


@pytest.mark.parametrize("step", [-1, 1])
@pytest.mark.parametrize("scheme", ["mxfp4", "mxfp8", "nvfp4"])
def test_a_block_one_step_off_is_judged_under_its_own_scale(scheme, step, expect):
    q = with_scale_moved(scheme, step)
    assert_close(q, expect(scheme))
    with pytest.raises(AssertionError, match=r"in block \(5, 2\)"):
        assert_close(q, expect(scheme), scale_steps=0)
    with pytest.raises(AssertionError, match=r"in block \(5, 2\)"):  # the scale moved and the elements did not
        assert_close(replace(q, elements=nf.quantize(X, scheme).elements), expect(scheme) if scheme != "nvfp4" else X)
    with pytest.raises(AssertionError, match=r"in block \(5, 2\)"):
        assert_close(with_scale_moved(scheme, 2 * step), expect(scheme))


@pytest.mark.parametrize("scheme", nf.SCHEMES)
def test_one_wrong_element_fails(scheme, expect):
    with pytest.raises(AssertionError, match=r"1 of 32768 elements are wrong. The first is \(7, 100\)") as caught:
        assert_close(with_element_changed(nf.quantize(X, scheme), (7, 100), 2), expect(scheme))
    assert "Likely cause" not in str(caught.value)


def test_the_message_gives_the_block_both_scales_and_both_values():
    x = np.float32([[1] * 32 + [6, 3] + [0] * 30])
    with pytest.raises(AssertionError) as caught:
        assert_close(with_element_changed(nf.quantize(x, "mxfp4"), (0, 33), 4), x)
    assert str(caught.value).splitlines() == [
        "1 of 64 elements are wrong. The first is (0, 33), in block (0, 1):",
        "  actual:   scale 1 (code 127), element 0.5 (code 0x01), value 0.5",
        "  expected: scale 1 (code 127), element 3 (code 0x05), value 3",
    ]


def test_swapped_nibbles(expect):
    q = nf.quantize(X, "mxfp4")
    swapped = nf.Array.from_codes(codes(q.elements).reshape(-1, 2)[:, ::-1].reshape(X.shape), "e2m1")
    with pytest.raises(AssertionError, match="Likely cause: swapped nibbles"):
        assert_close(replace(q, elements=swapped), expect("mxfp4"))


@pytest.mark.parametrize("mode", ["nearest_away", "nearest_toward_zero"])
def test_another_tie_rule(mode, expect):
    with pytest.raises(AssertionError, match=f"Likely cause: another tie rule: '{mode}'"):
        assert_close(nf.quantize(X, "mxfp4", rounding=mode), expect("mxfp4"))
    assert_close(nf.quantize(X, "mxfp4", rounding=mode), X, rounding=mode)


@pytest.mark.parametrize(
    ("scheme", "rule"),
    [("mxfp4", "floor"), ("mxfp4", "ceil"), ("mxfp8", "floor"), ("fp8_group", "rceil"), ("fp8_tensor", "rceil")],
)
def test_another_scale_rule(scheme, rule, expect):
    q = nf.quantize(X, scheme, scale_rule=rule)
    with pytest.raises(AssertionError, match=f"Likely cause: another scale rule: .*'{rule}'"):
        assert_close(q, expect(scheme))
    assert_close(q, X, scale_rule=rule)


@pytest.mark.parametrize(("scheme", "rule"), [("nvfp4", "search"), ("nvfp4", "four_over_six"), ("mxfp4", "rceil")])
def test_some_rules_are_recognised_only_from_the_values(scheme, rule):
    with pytest.raises(AssertionError, match=f"another scale rule: '{rule}'"):
        assert_close(nf.quantize(X, scheme, scale_rule=rule), X)


@pytest.mark.parametrize("step", [-1, 1])
@pytest.mark.parametrize("scheme", ["mxfp4", "mxfp8"])
def test_scales_that_are_all_one_step_off_fail(scheme, step):
    scales = nf.Array.from_codes(codes(nf.quantize(X, scheme).scales).astype(int) + step, "e8m0")
    with pytest.raises(AssertionError, match=rf"another scale rule: the expected code \{step:+} in every block"):
        assert_close(nf.quantize(X, scheme, scales=scales), X)


def test_many_maxima_just_over_a_threshold_are_not_another_rule():
    x = X.copy()
    x[:, ::32] = 7
    nudged = nf.quantize(x * np.float32(1 - 1e-6), "mxfp4")
    assert (codes(nudged.scales) != codes(nf.quantize(x, "mxfp4").scales)).all()
    assert_close(nudged, x, rtol=2e-6)
    with pytest.raises(AssertionError):
        assert_close(nudged, x)


def test_swizzled_scales(expect):
    plain = nf.quantize(X, "mxfp4")
    swizzled = nf.Array.from_bytes(plain.with_layout("cublas").scales.tobytes(), "e8m0", plain.scales.shape)
    with pytest.raises(AssertionError, match="swizzled scales: they are stored as 'cublas'"):
        assert_close(replace(plain, scales=swizzled), expect("mxfp4"))
    with pytest.raises(AssertionError, match="swizzled scales: they are stored as 'plain'"):
        assert_close(replace(plain, layout="cublas"), expect("mxfp4"))


def test_a_reciprocal_tensor_scale(expect):
    q = nf.quantize(X, "nvfp4")
    with pytest.raises(AssertionError, match="Likely cause: a reciprocal tensor scale"):
        assert_close(replace(q, tensor_scale=1 / q.tensor_scale), expect("nvfp4"))


def test_nan_must_be_where_it_is_expected(expect):
    x = X.copy()
    x[3, 3] = np.nan
    for actual, expected in ((x, X), (X, x)):
        with pytest.raises(AssertionError, match=r"in block \(3, 0\)"):
            assert_close(nf.quantize(actual, "mxfp4"), expect("mxfp4", expected))


def test_arrays_without_scales():
    assert_close(nf.cast(X, "e4m3fn").to_torch(), X)
    assert_close(nf.cast(X, "e2m3"), nf.cast(values(nf.cast(X, "e2m3")), "e2m3"))
    with pytest.raises(AssertionError, match="another rounding mode: 'toward_zero'"):
        assert_close(nf.cast(X, "e4m3fn", rounding="toward_zero"), X)
    assert_close(nf.cast(X, "e4m3fn"), X.astype(ml_dtypes.float8_e4m3fn))
    with pytest.raises(AssertionError, match="another tie rule: 'nearest_away'"):
        assert_close(nf.cast(X, "e2m1", rounding="nearest_away"), nf.cast(X, "e2m1"))
    with pytest.raises(AssertionError, match="swapped nibbles"):
        assert_close(nf.cast([2, 1], "e2m1"), [1, 2])


@pytest.mark.parametrize("saturate", [True, False])
@pytest.mark.parametrize("dtype", nf.DTYPES.values(), ids=str)
def test_a_cast_is_judged_from_the_precision_of_its_source(dtype, saturate):
    x = ties_and_neighbours(dtype, np.float64)
    assert_close(nf.cast(x, dtype, saturate=saturate), x, saturate=saturate)
    assert_close(nf.cast(x * (1 - 1e-9), dtype, saturate=saturate), x, saturate=saturate, rtol=1e-8)
    with pytest.raises(AssertionError):
        assert_close(nf.cast(x * (1 - 1e-9), dtype, saturate=saturate), x, saturate=saturate)


def test_the_message_for_a_cast():
    with pytest.raises(AssertionError) as caught:
        assert_close(nf.cast([1, 1e6], "e5m2", saturate=False), [1, 1e6])
    assert str(caught.value).splitlines() == [
        "1 of 2 elements are wrong. The first is (1,):",
        "  actual:   element inf (code 0x7c)",
        "  expected: element 57344 (code 0x7b)",
        "Likely cause: overflow as with saturate=False.",
    ]


@pytest.mark.parametrize("scheme", nf.SCHEMES)
def test_rtol_covers_scales_that_are_finer_than_it(scheme):
    error = np.random.default_rng(1).uniform(-1, 1, X.shape).astype(np.float32)
    assert_close(nf.quantize(X * (1 + 9e-6 * error), scheme), X, rtol=1e-5)
    with pytest.raises(AssertionError):
        assert_close(nf.quantize(X * (1 + 1e-2 * error), scheme), X, rtol=1e-5)


def test_a_tensor_scale_one_step_off_is_not_another_rule():
    x = np.full((8, 16), 6 * 1.0625, np.float32)  # each block's scale is a tie
    q = nf.quantize(x, "nvfp4", tensor_scale=np.nextafter(np.float32(1), np.float32(0)))
    assert (codes(q.scales) != codes(nf.quantize(x, "nvfp4", tensor_scale=1.0).scales)).all()
    assert_close(q, x, tensor_scale=1.0)


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
def test_a_block_of_zeros_may_have_any_finite_scale(scheme, expect):
    x = X.copy()
    x[5] = 0
    q = nf.quantize(x, scheme)

    def with_scale(code):
        scales = codes(q.scales)
        scales[5] = code
        return replace(q, scales=nf.Array.from_codes(scales, q.scheme.scale))

    assert_close(with_scale(0x38), expect(scheme, x))
    with pytest.raises(AssertionError, match=r"in block \(5, 0\)"):
        assert_close(with_scale(0xFF), expect(scheme, x))
    with pytest.raises(AssertionError, match=r"in block \(5, 0\)"):
        assert_close(with_element_changed(with_scale(0x38), (5, 0), 1), expect(scheme, x))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)], ids=str)
@pytest.mark.parametrize("scheme", ["nvfp4", "fp8_row", "amxfp4"])
def test_scalars_and_empty_tensors(scheme, shape):
    x = np.ones(shape)
    assert_close(nf.quantize(x, scheme, transform="hadamard"), x)
    assert_close(nf.cast(x, "e2m1"), x)


def test_what_cannot_be_compared_is_refused():
    q, array = nf.quantize(X, "mxfp4"), nf.cast(X, "e2m1")
    for actual, expected, options in (
        (X, q, {}),
        (q, array, {}),
        (q, X, {"rtol": -1}),
        (q, X, {"saturate": False}),
        (q, q, {"rtol": 0.1}),
        (array, X, {"scale_rule": "floor"}),
    ):
        with pytest.raises(nf.Error, match=r"^assert_close: "):
            assert_close(actual, expected, **options)
