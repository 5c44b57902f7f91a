"""Exchanges with the real NumPy, torch, JAX and tvm-ffi."""

from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from handmade import Foreign, address, aligned, random_array, random_codes
from support import assert_same_values, codes

import narrowfloat as nf
from narrowfloat.arrays.producer import View

GROUPS = {
    "torch's FP8": [d for d in nf.DTYPES.values() if d.bits == 8 and nf.FOREIGN_CODES[d].torch],
    "other FP8": [d for d in nf.DTYPES.values() if not nf.FOREIGN_CODES[d].torch and d.bits == 8],
    "FP6": [nf.float6_e2m3fn, nf.float6_e3m2fn],
    "FP4": [nf.float4_e2m1fn],
}


def tvm(x):
    import tvm_ffi

    return tvm_ffi.from_dlpack(x)


# Each makes a producer's own array from one of ours, and then hands that to a consumer.
PRODUCERS = {
    "narrowfloat": lambda a: a,
    "a.paired()": nf.Array.paired,
    "NumPy": nf.Array.to_numpy,
    "torch": nf.Array.to_torch,
    "JAX": nf.Array.to_jax,
    "tvm-ffi": tvm,
}
CONSUMERS = {
    "a.to_numpy()": nf.Array.to_numpy,
    "a.to_torch()": nf.Array.to_torch,
    "a.to_jax()": nf.Array.to_jax,
    "np.from_dlpack": np.from_dlpack,
    "torch.from_dlpack": torch.from_dlpack,
    "jax.dlpack.from_dlpack": jax.dlpack.from_dlpack,
    "tvm_ffi.from_dlpack": tvm,
    "nf.from_dlpack": nf.from_dlpack,
}


def documented():
    text = (Path(__file__).parents[3] / "docs/guides/exchange.md").read_text().replace("`", "")
    lines = text[text.index("| producer | consumer |") :].partition("\n\n")[0].splitlines()
    head, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    assert head[2:] == list(GROUPS)
    return rows


def start(x):
    if isinstance(x, View):
        return start(x._memory())
    return x.data_ptr() if hasattr(x, "data_ptr") else address(x)


def outcome(producer, consumer, dtype):
    array = random_array(dtype, (4, 16))
    try:
        theirs = PRODUCERS[producer](array)
    except nf.InvalidTypeError:
        return "-"
    try:
        result = CONSUMERS[consumer](theirs)
    except (BufferError, RuntimeError, nf.InvalidTypeError):
        return "refused"
    back = nf.asarray(result)
    assert back.dtype == dtype
    np.testing.assert_array_equal(codes(back), codes(array), strict=True)
    return "shared" if start(result) == start(theirs) else "copied"


@pytest.mark.parametrize("row", documented(), ids=lambda row: f"{row[0]} to {row[1]}")
def test_the_table_of_exchanges(row):
    producer, consumer, *cells = row
    assert [{outcome(producer, consumer, d) for d in group} for group in GROUPS.values()] == [{c} for c in cells]


@pytest.mark.parametrize("shape", [(), (3,), (3, 3), (2, 3, 5), (0, 4)])
@pytest.mark.parametrize("dtype", [nf.float8_e4m3, nf.float4_e2m1fn], ids=str)
def test_any_shape_crosses_with_jax(dtype, shape):
    values = random_codes(nf.float4_e2m1fn, shape).view(dtype.numpy)
    array = nf.from_dlpack(jnp.asarray(values))
    assert isinstance(nf.dequantize(array), jax.Array)
    assert_same_values(nf.dequantize(array), values.astype(np.float32))
    assert_same_values(array.to_jax().astype(jnp.float32), values.astype(np.float32))


def test_a_transposed_view_is_shared_with_its_values():
    array = random_array(nf.float8_e4m3fnuz, (4, 16)).T
    for shared, widen in (
        (array.to_numpy(copy=False), lambda x: x.astype(np.float32)),
        (array.to_torch(copy=False), torch.Tensor.float),
        (torch.from_dlpack(array), torch.Tensor.float),
        (array.to_jax(copy=False), jax.jit(lambda x: x.astype(jnp.float32))),
    ):
        assert address(shared) == address(array)
        assert_same_values(widen(shared), nf.dequantize(array))


@pytest.mark.parametrize("method", ["to_numpy", "to_torch", "to_jax"])
@pytest.mark.parametrize("dtype", [nf.float8_e5m2, nf.float4_e2m1fn], ids=str)
@pytest.mark.parametrize("packed", [True, False])
def test_copy_true_never_shares(method, dtype, packed):
    array = random_array(dtype, (4, 16), packed).T
    expected, result = codes(array), getattr(array, method)(copy=True)
    jax.block_until_ready(result)
    array.data[...] = 0
    np.testing.assert_array_equal(codes(nf.asarray(result)), expected)


@pytest.mark.parametrize(
    ("array", "method", "reason"),
    [
        (random_array(nf.float6_e2m3fn, (4,)), "to_numpy", "is packed"),
        (random_array(nf.float4_e2m1fn, (4,), False), "to_torch", "unpacked"),
        (nf.asarray(random_array(nf.float8_e5m2, (4, 4)).to_numpy()[::-1]), "to_torch", "negative"),
        (random_array(nf.float8_e5m2, (4,))[1:], "to_jax", "multiple of 64"),
        (random_array(nf.float8_e5m2, (4, 4))[:, :2], "to_jax", "without gaps"),
        (random_array(nf.float4_e2m1fn, (4,)), "to_jax", "only by copying"),
        (nf.Array.from_bytes(b"\xf1\x12", "e2m1", (2,), packed=False), "to_numpy", "above the codes"),
    ],
)
def test_copy_false_raises_where_the_bytes_do_not_allow_sharing(array, method, reason):
    with pytest.raises(nf.ExchangeError, match=f"{method}: copy=False, but .*{reason}"):
        getattr(array, method)(copy=False)
    result = getattr(array, method)()
    widened = nf.dequantize(result) if method == "to_torch" else np.asarray(result).astype(np.float32)
    assert_same_values(widened, nf.dequantize(array))


def test_unpacked_elements_are_shared_with_numpy_and_packed_for_others():
    array = random_array(nf.float4_e2m1fn, (4, 16), packed=False)
    assert address(array.to_numpy(copy=False)) == address(array)
    assert nf.from_dlpack(tvm(array)).tobytes() == array.pack().tobytes()


@pytest.mark.parametrize("dtype", [nf.float8_e3m4, nf.float6_e2m3fn, nf.float4_e2m1fn], ids=str)
def test_a_producer_is_taken_wherever_a_narrow_array_is(dtype):
    x = np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)
    array = nf.cast(x, dtype)
    assert address(nf.asarray(tvm(array))) == address(array)
    assert_same_values(nf.dequantize(tvm(array)), nf.dequantize(array))
    assert_same_values(nf.linear(tvm(x), tvm(array)), nf.linear(x, array))
    q = nf.quantize(x, nf.Scheme(element=dtype, block=(1, 32), scale="e8m0"))
    assert_same_values(nf.dequantize(nf.Quantized(tvm(q.elements), tvm(q.scales), q.scheme)), nf.dequantize(q))
    assert_same_values(nf.dequantize(nf.quantize(x, q.scheme, scales=tvm(q.scales))), nf.dequantize(q))
    with pytest.raises(nf.InvalidTypeError, match="dequantize"):
        nf.quantize(tvm(array), "mxfp8")


def test_ordinary_values_come_from_any_producer():
    class Old:
        def __dlpack__(self):
            return x.__dlpack__()

    x = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T
    for producer in (Foreign(x), Old(), x.__dlpack__()):
        assert nf.dequantize(nf.cast(producer, "e4m3fn")).tolist() == x.tolist()


def test_read_only_memory_is_shared():
    memory = aligned(np.full(64, 0x38, np.uint8))
    memory.flags.writeable = False
    array = nf.asarray(memory.view(ml_dtypes.float8_e4m3fn))
    for shared in (array.to_torch(copy=False), array.to_jax(copy=False), tvm(array)):
        assert start(shared) == address(memory)


def test_tiled_bytes_cross_in_their_stored_shape():
    q = nf.quantize(np.ones((3, 64), np.float32), "mxfp6", layout="aiter")
    tensor = torch.from_dlpack(q.scales)
    assert (tensor.shape, address(tensor)) == (q.scales.data.shape, address(q.scales))
    with pytest.raises(nf.ExchangeError, match="no whole number"):
        q.elements.__dlpack__()
