from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support import awkward, codes, values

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
    [("mxfp4", "floor"), ("mxfp4", "ceil"), ("mxfp8", "floor"), ("fp8_group", "rceil")],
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
