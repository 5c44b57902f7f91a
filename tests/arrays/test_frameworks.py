import subprocess
import sys

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from support import assert_same_bits, assert_same_values, awkward, host

import narrowfloat as nf

X = awkward((6, 64), finite=True).clip(-1e4, 1e4)
KINDS = {"numpy": np.ndarray, "torch": torch.Tensor, "jax": jax.Array}


def convert(x, framework, dtype):
    if framework == "torch":
        return torch.from_numpy(x).to(getattr(torch, dtype))
    return x.astype(dtype) if framework == "numpy" else jnp.asarray(x.astype(dtype))


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("framework", KINDS)
def test_results_come_back_in_the_framework_of_the_input(framework, dtype):
    with jax.enable_x64(True):
        x, same = convert(X, framework, dtype), X.astype(dtype)
        for function, spec in ((nf.cast, "e2m1"), (nf.quantize, "nvfp4"), (nf.quantize, "fp8_row")):
            narrow, expected = function(x, spec), function(same, spec)
            assert_same_bits(narrow, expected)
            result = nf.dequantize(narrow, x.dtype)
            assert isinstance(result, KINDS[framework]) and result.dtype == x.dtype
            assert_same_values(result, nf.dequantize(expected, dtype))
        assert isinstance(narrow.scales, KINDS[framework]) and isinstance(narrow.elements.codes(), KINDS[framework])


def test_any_strides_byte_order_and_dlpack_producer():
    class Producer:
        __dlpack__, __dlpack_device__ = X.__dlpack__, X.__dlpack_device__

    expected = nf.quantize(X, "mxfp8")
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    needs_grad = torch.tensor(X, requires_grad=True)
    for x in (
        X.astype(">f4"),
        np.asfortranarray(X),
        X[::-1].copy()[::-1],
        unaligned,
        Producer(),
        X.tolist(),
        needs_grad,
    ):
        assert_same_bits(nf.quantize(x, "mxfp8"), expected)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu"])
def test_narrow_arrays_cross_with_their_values(name):
    array = nf.cast(np.abs(X), name)
    expected = nf.dequantize(array)
    for foreign, widened in (
        (array.to_numpy(), array.to_numpy().astype(np.float32)),
        (array.to_torch(), array.to_torch().float()),
        (array.to_jax(), array.to_jax().astype(jnp.float32)),
    ):
        if name != "float8_e8m0fnu" or not isinstance(foreign, jax.Array):  # JAX flushes its 2^-127
            assert_same_values(widened, expected)
        assert nf.dtype(foreign.dtype).name == name
        assert_same_values(nf.dequantize(foreign), expected)
    assert nf.asarray(array.to_torch()).data.data_ptr() == array.data.ctypes.data


def test_fp4_takes_the_form_of_each_framework():
    array = nf.cast([[0.5, 1, 1.5, 6], [0, 0, 0, -6]], "e2m1")
    assert array.to_numpy().dtype == ml_dtypes.float4_e2m1fn and array.to_numpy()[0].tolist() == [0.5, 1, 1.5, 6]
    assert array.to_jax().astype(jnp.float32)[0].tolist() == [0.5, 1, 1.5, 6]
    pairs = array.to_torch()
    assert pairs.dtype == torch.float4_e2m1fn_x2 and pairs.view(torch.uint8)[0].tolist() == [0x21, 0x73]
    assert_same_bits(nf.asarray(pairs), array)
    assert_same_bits(nf.asarray(array.T.to_torch()), array.T)


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8_row"])
def test_a_quantized_changes_framework_whole(scheme):
    q = nf.quantize(X, scheme)
    for kind, moved in (
        (torch.Tensor, q.to_torch()),
        (jax.Array, q.to_jax()),
        (np.ndarray, q.to_jax().to_torch().to_numpy()),
    ):
        assert isinstance(nf.dequantize(moved), kind)
        assert isinstance(moved.tensor_scale if scheme == "nvfp4" else moved.scales, kind)
        np.testing.assert_array_equal(host(nf.dequantize(moved[1:3].T)), nf.dequantize(q)[1:3].T)


def test_jax_never_narrows_a_result_silently():
    with pytest.raises(nf.Error, match="jax_enable_x64"):
        nf.dequantize(nf.cast(jnp.ones(2), "e5m2"), "float64")
    with pytest.raises(nf.Error, match="outside jit"):
        jax.jit(lambda x: nf.cast(x, "e5m2").codes())(jnp.ones(2))


def test_using_numpy_loads_no_framework():
    program = """
import sys, narrowfloat as nf
nf.dequantize(nf.quantize([1.0, 2.0], "nvfp4"))
print(*sorted({"torch", "jax", "triton", "typer", "rich", "huggingface_hub"} & sys.modules.keys()))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout.strip() == b""


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_large_transposed_stack_gives_the_bytes_of_its_copy(dtype):
    x = np.random.default_rng(0).standard_normal((2, 801, 722)).astype(dtype)[::-1, :, ::-2].swapaxes(1, 2)
    assert nf.cast(x, "e4m3fn").tobytes() == nf.cast(x.copy(), "e4m3fn").tobytes()


@pytest.mark.parametrize("shape", [(5, 2), (1, 2), (3, 4, 2)])
def test_the_pairs_of_a_transposed_matrix_of_two_rows_come_back_as_they_were(shape):
    values = np.resize(np.float32([0.5, 1, -2, 3, 6, -4, 1.5]), shape)
    a = nf.cast(values, "e2m1").T
    for pairs in (a.to_torch(), a.paired()):
        assert nf.dequantize(pairs).tolist() == values.swapaxes(-1, -2).tolist()
