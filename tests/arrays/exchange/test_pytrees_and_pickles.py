import copy
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
from handmade import address
from support import assert_same_bits
from torch.utils import _pytree

import narrowfloat as nf
from narrowfloat.arrays.frameworks import as_torch

X = np.random.default_rng(0).standard_normal((6, 64), np.float32)
VALUES = {
    "array": nf.cast(X[:, :5], "e3m2").T,
    "tiled": nf.quantize(X, "nvfp4", layout="cublas", transform=nf.Hadamard(5)),
    "float scales": nf.quantize(X, nf.Scheme(element="e3m4", block=(1, 8), scale="bfloat16")).T,
}
every_value = pytest.mark.parametrize("value", VALUES.values(), ids=VALUES)


def elements(value):
    return getattr(value, "elements", value)


@every_value
def test_a_value_passes_through_jax(value):
    for result in (jax.device_put(value), jax.jit(lambda v: v)(value), jax.tree.map(jax.numpy.asarray, value)):
        assert jax.tree.structure(result) == jax.tree.structure(value)
        assert isinstance(nf.dequantize(result), jax.Array)
        assert_same_bits(result, value)
        assert_same_bits(result.T, value.T)
    assert sum(jax.tree.leaves(jax.tree.map(lambda leaf: leaf.nbytes, value))) == value.nbytes
    assert "leaf=ShapeDtypeStruct" in str(jax.eval_shape(lambda v: v, value))


def test_under_jit_metadata_and_leaves_can_be_read_but_not_memory():
    q = nf.quantize(jax.numpy.asarray(X), "nvfp4")
    assert jax.jit(lambda q: q.tensor_scale * q.shape[1])(q) == q.tensor_scale * 64
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(q)]
    assert paths == [".elements.data", ".scales.data", ".tensor_scale"]
    with pytest.raises(nf.InvalidTypeError, match="outside jit"):
        jax.jit(lambda q: q.elements.tobytes())(q)


@every_value
def test_a_value_is_a_torch_pytree_whose_structure_can_be_saved(value):
    leaves, spec = _pytree.tree_flatten(_pytree.tree_map(as_torch, value))
    text = _pytree.treespec_dumps(spec)
    assert f"narrowfloat.{type(value).__name__}" in text and _pytree.treespec_loads(text) == spec
    result = _pytree.tree_unflatten(leaves, _pytree.treespec_loads(text))
    assert isinstance(nf.dequantize(result), torch.Tensor)
    assert address(elements(result)) == address(elements(value))
    assert_same_bits(result, value)


def test_torch_export_takes_a_quantized():
    class Scales(torch.nn.Module):
        def forward(self, q):
            return q.scales * q.shape[0]

    q = nf.quantize(torch.from_numpy(X), "fp8_row")
    assert torch.equal(torch.export.export(Scales(), (q,)).module()(q), q.scales * 6)


@pytest.mark.parametrize("tree_map", [jax.tree.map, _pytree.tree_map])
def test_a_leaf_of_another_shape_or_dtype_is_never_decoded(tree_map):
    q = nf.quantize(X, "fp8_row")
    for change in (lambda x: x[:1], lambda x: x.astype(np.float16) if x.dtype == np.float32 else x, np.shape):
        with pytest.raises(nf.InvalidValueError, match="keep its shape and dtype"):
            nf.dequantize(tree_map(change, q))


MAKE, IMPORT = "a = nf.cast([1, 2], 'e5m2')", "import jax"


@pytest.mark.parametrize(
    "steps",
    [
        [IMPORT, "import narrowfloat as nf", "assert jax.tree_util.is_tree_node(nf.Quantized)", MAKE],
        ["import narrowfloat as nf", IMPORT, MAKE],
        ["import narrowfloat as nf", MAKE, IMPORT, "nf.register_pytrees()"],
    ],
    ids=["before", "between", "after"],
)
def test_any_order_of_imports_registers(steps):
    program = ["import sys", *steps, "assert jax.tree.leaves(a)[0] is a.data and 'torch' not in sys.modules"]
    subprocess.run([sys.executable, "-c", "\n".join(program)], check=True)


@every_value
@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
def test_a_value_survives_pickle_and_copy(value, framework):
    held = jax.tree.map({"numpy": np.asarray, "torch": as_torch, "jax": jax.numpy.asarray}[framework], value)
    for result in (*(pickle.loads(pickle.dumps(held, protocol)) for protocol in (2, 5)), copy.deepcopy(held)):
        assert elements(result).framework == framework and address(elements(result)) != address(elements(held))
        assert_same_bits(result, value)
    assert address(elements(copy.copy(held))) == address(elements(held))


def test_mapped_read_only_bytes_are_pickled_out_of_band(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(256)) * 16)
    array = nf.Array.from_bytes(np.memmap(tmp_path / "bytes", mode="r"), "e2m1", (64, 128))
    buffers = []
    text = pickle.dumps(array, 5, buffer_callback=buffers.append)
    assert len(text) < 1000 and address(pickle.loads(text, buffers=buffers)) == address(array)
    assert_same_bits(pickle.loads(pickle.dumps(array, 5)), array)


def test_a_slice_is_pickled_without_the_rest():
    q = nf.quantize(torch.ones(2048, 128), "fp8_row")
    assert len(pickle.dumps(q[:1])) < 4000
