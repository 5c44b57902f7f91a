"""`==`, `in`, `bool` and hashing, against NumPy's answers for the same values."""

import copy
import operator
import weakref

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import narrowfloat as nf

VALUES = np.float32([[0, 1, 2], [-0.0, -1.5, 1]])
FRAMEWORKS = [np.asarray, torch.tensor, jnp.asarray]


@pytest.mark.parametrize("make", FRAMEWORKS)
@pytest.mark.parametrize("dtype", ["e4m3fn", "e2m1", "e3m2"])
@pytest.mark.parametrize("compare", [operator.eq, operator.ne])
def test_an_array_compares_by_value(compare, dtype, make):
    a, row = nf.cast(make(VALUES), dtype), np.float32([0, 1, 1])
    others = [row.tolist(), row, torch.tensor(row), nf.cast(row, "e5m2"), row.astype(ml_dtypes.float8_e4m3fn)]
    for other in others:
        assert type(found := compare(a, other)) is type(make(VALUES))
        assert found.tolist() == compare(VALUES, row).tolist()
    for other in (row.tolist(), torch.tensor(row), row):
        assert compare(other, a).tolist() == compare(VALUES, row).tolist()
    for number in (0, 1.0, 1.01, np.float32(2)):
        assert compare(a.T, number).tolist() == compare(number, a.T).tolist() == compare(VALUES.T, number).tolist()
        assert bool(compare(a[0, 1], number)) == compare(1, number)


@pytest.mark.parametrize("make", FRAMEWORKS)
def test_membership_and_truth(make):
    a = nf.cast(make(np.float32([0, 1, 2, np.nan])), "e4m3fn")
    assert [value in a for value in (1.0, 3, np.nan, a[2], None)] == [True, False, False, True, False]
    assert [bool(each) for each in (a[:1], a[0], a[1], a[3])] == [False, False, True, True]
    assert (a == a).tolist() == [True, True, True, False]
    assert a[1] in {1.0} and {*a[:3], *a[:3]} == {0, 1, 2} and {a: 1}[a] == 1
    assert a not in (None, "text")
    for ambiguous in (a, a[:0]):
        with pytest.raises(nf.InvalidValueError, match="no single truth value"):
            bool(ambiguous)
    with pytest.raises(nf.InvalidValueError, match="do not broadcast"):
        operator.eq(a, a[:3])
    with pytest.raises(TypeError):
        operator.lt(a, 1)


def test_a_quantized_is_a_key_and_refuses_to_compare_values():
    q = nf.quantize(VALUES, "mxfp4")
    assert q in [None, "text", q] and {q: 1}[q] == weakref.WeakKeyDictionary({q: 1})[q] == 1
    for other in (1.0, VALUES, torch.tensor(VALUES), copy.deepcopy(q), q.elements):
        for compare in (operator.eq, operator.ne, operator.contains):
            with pytest.raises(nf.InvalidTypeError, match="dequantize"):
                compare(q, other)
    for refused in (lambda: bool(q[:1, :1]), lambda: q.elements == q):
        with pytest.raises(nf.InvalidTypeError, match="dequantize"):
            refused()
