"""A view has the right values or is refused."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from support import assert_same_bits, assert_same_values, awkward, codes, values

import narrowfloat as nf

SHAPE = (3, 40, 70)
X = awkward(SHAPE, finite=True)
STEADY = settings(max_examples=400, derandomize=True, deadline=None, database=None)
ON_BLOCKS = st.sampled_from([..., 0, -1, *(slice(a, b) for a in (None, 16, 32, 64) for b in (None, 2, 16, 32, 33))])
INDICES = basic_indices(SHAPE, allow_newaxis=True) | st.lists(ON_BLOCKS, max_size=3).map(tuple)


@STEADY
@given(
    st.sampled_from(["e2m1", "e3m2", "e5m2"]),
    st.booleans(),
    st.booleans(),
    st.booleans(),
    basic_indices(SHAPE, allow_newaxis=True),
)
def test_arrays_index_as_numpy_does(dtype, packed, transposed, use_torch, index):
    x = X.swapaxes(1, 2) if transposed else X
    array = nf.cast(nf.arrays.frameworks.as_torch(x) if use_torch else x, dtype, packed=packed)
    array = array.T if transposed else array
    assert_same_bits(array[index], nf.cast(X[index], dtype, packed=packed))


@STEADY
@given(
    st.sampled_from([*nf.SCHEMES.values(), dataclasses.replace(nf.nvfp4, block=(16, 16))]),
    st.integers(0, 2),
    st.sampled_from([None, "hadamard"]),
    st.booleans(),
    INDICES,
)
def test_a_view_of_a_quantized_is_right_or_refused(scheme, axis, transform, transposed, index):
    try:
        q = nf.quantize(X, scheme, axis=axis, transform=transform)
        whole = values(q)
        view = (q.T if transposed else q)[index]
    except nf.InvalidIndexError:
        return
    except nf.InvalidValueError:
        assert transposed and axis == 0 and scheme.block[0] != 1
        return
    assert_same_values(values(view), (whole.swapaxes(1, 2) if transposed else whole)[index])


@pytest.mark.parametrize("scheme", nf.SCHEMES)
def test_the_usual_views_are_given_and_share_memory(scheme):
    x = awkward((2, 256, 256), finite=True)
    q = nf.quantize(x, scheme)
    for index in (1, (0, slice(128, None)), (..., slice(128, 256)), (1, 5), (..., slice(0, 0))):
        if index == (1, 5) and scheme == "fp8_block":
            continue  # a row does not keep the shape of its blocks
        assert_same_values(values(q[index]), values(q)[index])
    assert np.shares_memory(q[1, 128:].elements.data, q.elements.data)
    assert q.T.elements.data is q.elements.data and q.T.axis == -2 and q.T.T.axis == -1


def test_experts_keep_their_own_tensor_scale():
    q = nf.quantize(X, "nvfp4", tensor_scale=[1.0, 0.5, 0.25])
    assert (q[1].tensor_scale.shape, q[1].tensor_scale, q[1:].tensor_scale.tolist()) == ((), 0.5, [0.5, 0.25])
    assert_same_values(values(q[2]), values(q)[2])


@pytest.mark.parametrize(
    "index", [(..., slice(8, None)), (..., 0), (..., slice(None, None, 2)), [0, 1], 3, (0, 0, 0, 0)]
)
def test_views_that_would_split_blocks_say_so(index):
    with pytest.raises(IndexError, match=r"^Quantized: "):
        nf.quantize(X, "mxfp4")[index]


def test_packing_changes_only_the_storage():
    array = nf.cast(X, "e2m3")
    assert (array.nbytes, array.unpack().nbytes) == (3 * 40 * 53, X.size)
    np.testing.assert_array_equal(codes(array.unpack()), codes(array))
    assert_same_bits(array.unpack().pack(), array)
    for each in (array, array.unpack(), array.T):
        again = nf.Array.from_bytes(each.tobytes(), each.dtype, each.shape, each.packed)
        assert_same_values(values(again), values(each))


def test_scalars():
    assert (values(nf.cast(1.5, "e2m1")).shape, values(nf.cast(1.5, "e2m1"))) == ((), 1.5)
    for scheme in nf.SCHEMES:
        assert values(nf.quantize(np.float32(-3), scheme)) == pytest.approx(-3)


def test_values_are_immutable_and_survive_copying():
    q = nf.quantize(X, "nvfp4", layout="cublas")
    with pytest.raises(dataclasses.FrozenInstanceError):
        q.axis = 0
    array = nf.cast(X, "e4m3fn")
    array.codes()[...] = 0
    assert codes(array).any()
    assert_same_bits(pickle.loads(pickle.dumps(q)), q)
    assert_same_bits(copy.deepcopy(q), q)
    assert repr(q).startswith(f"Quantized(nvfp4, shape=(3, 40, 70), nbytes={q.nbytes}, device='cpu', layout='cublas')")


def test_a_scalar_has_codes_and_crosses_frameworks():
    scalar = nf.cast(1.5, "e2m1")
    assert (scalar.codes().shape, scalar.codes(), scalar.to_numpy(), float(scalar.to_jax())) == ((), 3, 1.5, 1.5)


def test_iterating_gives_every_row_or_is_refused():
    q = nf.quantize(X, "mxfp4")
    assert_same_values(np.stack([values(each) for each in q]), values(q))
    for whole in (q[0].T, q[0, 0], q[0].with_layout("cublas"), nf.cast(1.0, "e2m1")):
        with pytest.raises(nf.Error):
            list(whole)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
@pytest.mark.parametrize(
    "index", [([0, 2], slice(None, None, -1)), (0, slice(None), [1, 2]), [[0], [1]], torch.tensor([1]), X > 0]
)
def test_index_arrays_follow_numpy_in_every_framework(convert, index):
    expected = X[np.asarray(index) if isinstance(index, torch.Tensor) else index]
    assert_same_bits(nf.cast(convert(X), "e2m1")[index], nf.cast(expected, "e2m1"))


def test_given_scales_may_be_updated_afterwards(backend):
    x, t, scales = backend.put(X[0]), backend.put(1.0), backend.put(np.ones((40, 1), np.float32))
    results = [
        nf.quantize(x, "nvfp4", tensor_scale=t),
        nf.quantize(x, "fp8_row", scales=scales),
        *nf.quantize_both(x, "nvfp4", tensor_scale=t),
    ]
    before = [values(q) for q in results]
    t *= 2
    scales *= 2
    for q, expected in zip(results, before, strict=True):
        assert_same_values(values(q), expected)


@pytest.mark.parametrize("scale", [2, 2.0, np.float32(2), torch.tensor([2.0])], ids=repr)
def test_a_single_scale_needs_no_shape(scale):
    q = nf.Quantized(nf.cast([[1, 3]], "e4m3fn"), scale, "fp8_tensor")
    assert (q.scales.shape, values(q).tolist()) == ((1, 1), [[2, 6]])
