"""A file of the first version of our format opens, whole."""

import hashlib
from pathlib import Path

import numpy as np
import pytest
import version_1 as v1
from support import assert_same_values

import narrowfloat as nf

PATH = Path(__file__).parent / "data" / "version-1.safetensors"


@pytest.fixture(scope="module")
def tensors():
    return nf.load(PATH)


def test_the_file_is_the_one_that_was_first_written(tensors):
    assert (
        hashlib.sha256(PATH.read_bytes()).hexdigest()
        == "a1eef4c0c8e0654ea420c9a1c0573efa9bf275b6e92950e8136aa7ec38c1e853"
    )
    assert len(tensors) == len(v1.ORDINARY) + 2 * len(v1.DTYPES) + 2 * len(v1.SCHEMES) + len(v1.LAYOUTS) + 2
    assert tensors.metadata == {"purpose": "a permanent test"}


@pytest.mark.parametrize("dtype", v1.ORDINARY)
def test_ordinary_arrays(tensors, dtype):
    np.testing.assert_array_equal(tensors[f"ordinary/{dtype}"], np.arange(6).reshape(2, 3).astype(dtype), strict=True)


@pytest.mark.parametrize("dtype", v1.DTYPES)
def test_narrow_arrays(tensors, dtype):
    for name, shape in (("even", (2, 128)), ("odd", (3, 5))):
        array = tensors[f"{name}/{dtype}"]
        assert array.dtype.name == dtype
        np.testing.assert_array_equal(array.codes(), v1.codes(dtype, shape), strict=True)


@pytest.mark.parametrize("scheme", v1.SCHEMES)
def test_schemes_along_both_axes(tensors, scheme):
    rows, columns = tensors[f"rows/{scheme}"], tensors[f"columns/{scheme}"]
    assert (rows.scheme.name, rows.axis, columns.scheme.name, columns.axis) == (scheme, -1, scheme, -2)
    assert_same_values(nf.dequantize(rows), v1.values(scheme))
    assert_same_values(nf.dequantize(columns), v1.values(scheme).T)


@pytest.mark.parametrize(("scheme", "layout"), v1.LAYOUTS)
def test_layouts(tensors, scheme, layout):
    assert tensors[f"{layout}/{scheme}"].layout == layout
    assert_same_values(nf.dequantize(tensors[f"{layout}/{scheme}"]), v1.values(scheme))


def test_a_transform_and_a_tensor_scale_for_each_expert(tensors):
    assert tensors["hadamard"].transform == nf.Hadamard(v1.HADAMARD_SEED)
    assert_same_values(nf.dequantize(tensors["hadamard"]), nf.dequantize(v1.tensors()["hadamard"]))
    unscaled = v1.values("nvfp4") / np.float32(v1.TENSOR_SCALE)
    assert_same_values(nf.dequantize(tensors["experts"]), np.stack([unscaled, 4 * unscaled]))
