"""Exchanges on a GPU, with torch, JAX and CuPy."""

import gc
import pickle

import numpy as np
import pytest
import torch
from handmade import IS_COPIED, Foreign, Handmade, Opened, address, random_array, read_codes
from support import assert_same_bits, assert_same_values, codes

import narrowfloat as nf

pytestmark = pytest.mark.gpu

X = np.random.default_rng(0).standard_normal((8, 64), np.float32)
FP8 = [dtype for dtype in nf.DTYPES.values() if dtype.bits == 8]
ONE = 0x38  # in e4m3fn


def on_gpu(dtype, shape=(8, 64)):
    return random_array(dtype, shape).to("cuda")


def stall():
    """Keeps the current stream busy for a fraction of a second, far longer than the host takes to go on."""
    torch.cuda._sleep(500_000_000)


@pytest.mark.parametrize("dtype", nf.DTYPES.values(), ids=str)
@pytest.mark.parametrize("version", [None, (1, 1)])
def test_every_dtype_crosses_without_a_copy(dtype, version):
    array = on_gpu(dtype)
    for view in (array, array.T, array[2:5, 8:16]):
        back = nf.from_dlpack(view.__dlpack__(max_version=version, copy=False))
        assert (back.dtype, back.device, address(back)) == (dtype, "cuda:0", address(view))
        np.testing.assert_array_equal(codes(back), codes(view), strict=True)


@pytest.mark.parametrize("dtype", [nf.float8_e5m2, nf.float6_e2m3fn, nf.float4_e2m1fn], ids=str)
@pytest.mark.parametrize("shape", [(), (3, 5), (0, 4)])
def test_awkward_shapes_cross(dtype, shape):
    array = on_gpu(dtype, shape)
    for form in (array, array.unpack()):
        back = nf.from_dlpack(Foreign(form))
        assert back.device == "cuda:0"
        np.testing.assert_array_equal(codes(back), codes(array), strict=True)


@pytest.mark.parametrize("type_", [(10, 8, 1), (15, 6, 1), (17, 4, 1)])
@pytest.mark.parametrize("strides", [(-8, 1), (7, -2)])
def test_negative_and_sub_byte_strides(type_, strides):
    host = np.random.default_rng(0).integers(0, 256, 256, np.uint8)
    memory = torch.from_numpy(host).cuda()
    device = tuple(map(int, memory.__dlpack_device__()))
    made = Handmade(host, type_, (3, 4), strides, data=memory.data_ptr(), device=device, byte_offset=99)
    expected = read_codes(address(host) + 99, type_[1], type_[1], (3, 4), strides)
    np.testing.assert_array_equal(codes(nf.from_dlpack(made.capsule)), expected)


@pytest.mark.parametrize("dtype", [d for d in nf.DTYPES.values() if nf.FOREIGN_CODES[d].torch], ids=str)
def test_torch_shares_both_ways(dtype):
    array = on_gpu(dtype)
    for tensor in (array.to_torch(copy=False), torch.from_dlpack(array.paired() if dtype.bits == 4 else array)):
        back = nf.from_dlpack(Foreign(tensor), copy=False)
        assert tensor.is_cuda and address(tensor) == address(back) == address(array)
        assert (back.dtype, back.shape) == (dtype, array.shape)


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_jax_shares_fp8_both_ways(dtype):
    import jax

    array = on_gpu(dtype)
    for theirs in (array.to_jax(copy=False), jax.dlpack.from_dlpack(array)):
        assert address(theirs) == address(nf.from_dlpack(theirs, copy=False)) == address(array)
        np.testing.assert_array_equal(np.asarray(theirs).view(np.uint8), codes(array))


@pytest.mark.parametrize("view", [lambda a: a.T, lambda a: a[0, 3:], lambda a: a[:, :8]], ids=["T", "offset", "gaps"])
def test_jax_computes_on_a_view(view):
    array = view(nf.cast(X, "e4m3fn").to("cuda"))
    assert_same_values(np.asarray(array.to_jax().astype("float32")), nf.dequantize(array))


@pytest.mark.parametrize("shape", [(8, 64), (3, 5)])
def test_fp4_crosses_with_jax(shape):
    import jax

    expected = random_array(nf.float4_e2m1fn, shape)
    theirs = jax.device_put(expected.to_numpy(), jax.devices("gpu")[0])
    array = nf.from_dlpack(theirs)
    assert (array.device, array.framework) == ("cuda:0", "jax")
    assert address(array) == address(theirs) or shape[-1] % 2
    np.testing.assert_array_equal(codes(array), codes(expected))
    assert_same_values(np.asarray(array.to_jax()).astype(np.float32), nf.dequantize(expected))


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp6", "fp8_row"])
def test_raw_parts_cross_through_cupy(scheme):
    import cupy

    q = nf.quantize(X, scheme).to("cuda")
    parts, description = q.to_parts(raw=True)
    back = nf.Quantized.from_parts({name: cupy.from_dlpack(part) for name, part in parts.items()}, description)
    assert address(back.elements) == address(q.elements)
    values = nf.dequantize(back)
    assert isinstance(values, cupy.ndarray)
    assert_same_values(values.get(), nf.dequantize(q))


def test_devices_are_crossed_only_by_copying():
    host = random_array(nf.float4_e2m1fn, (8, 64))
    array = nf.from_dlpack(Foreign(host), device="cuda")
    down = Opened(array.__dlpack__(max_version=(1, 1), dl_device=(1, 0)))
    assert (down.device, down.flags) == ((1, 0), IS_COPIED)
    np.testing.assert_array_equal(down.codes(), codes(host))
    up = nf.from_dlpack(host.__dlpack__(dl_device=array.__dlpack_device__()))
    assert up.device == "cuda:0" and up.tobytes() == host.tobytes()
    for call in (
        lambda: array.__dlpack__(dl_device=(1, 0), copy=False),
        lambda: nf.from_dlpack(array, device="cpu", copy=False),
        lambda: array.unpack().to_numpy(copy=False),
        lambda: array.__dlpack__(stream=-2),
    ):
        with pytest.raises(nf.ExchangeError):
            call()


def test_pinned_memory_is_host_memory():
    tensor = torch.full((8,), ONE, dtype=torch.uint8).pin_memory().view(torch.float8_e4m3fn)
    array = nf.from_dlpack(Foreign(tensor), copy=False)
    assert (array.device, address(array)) == ("cpu", address(tensor))


@pytest.mark.parametrize("default", [False, True], ids=["side stream", "default stream"])
def test_an_import_waits_for_the_stream_of_its_producer(default):
    import cupy

    theirs, ours = cupy.cuda.Stream(non_blocking=True), torch.cuda.default_stream() if default else torch.cuda.Stream()
    x = cupy.zeros(4096, "float32")

    def fill_and_cast(value):
        with theirs:
            with torch.cuda.stream(torch.cuda.ExternalStream(theirs.ptr)):
                stall()
            x.fill(value)
            with torch.cuda.stream(ours):
                array = nf.cast(x, "e4m3fn")
        torch.cuda.synchronize()
        return array.data.cpu()

    fill_and_cast(2)  # compiling and loading kernels waits for the device, which would hide a race
    assert (fill_and_cast(1) == ONE).all()


@pytest.mark.parametrize("consumer", ["side stream", "default stream", "no stream", "per-thread stream", "jax"])
def test_a_consumer_waits_for_our_stream(consumer):
    array = nf.Array.from_bytes(torch.zeros(4096, dtype=torch.uint8, device="cuda"), "e4m3fn", (4096,))
    ours, side = torch.cuda.Stream(), torch.cuda.Stream()
    theirs = side if consumer == "side stream" else torch.cuda.default_stream()
    stream = {"side stream": side.cuda_stream, "default stream": 1, "per-thread stream": 2}.get(consumer)

    def fill_and_read(code):
        torch.cuda.synchronize()
        with torch.cuda.stream(ours):
            stall()
            array.data.fill_(code)
            if consumer == "jax":
                return np.asarray(array.to_jax(copy=False).view("uint8") + 0)
            capsule = array.__dlpack__(stream=stream)
        with torch.cuda.stream(theirs):
            return torch.from_dlpack(capsule).view(torch.uint8).cpu().numpy()

    fill_and_read(1)  # as above
    assert (fill_and_read(ONE) == ONE).all()


def test_memory_is_freed_after_its_last_user():
    gc.collect()
    before = torch.cuda.memory_allocated()
    array = nf.Array.from_bytes(torch.zeros(1 << 20, dtype=torch.uint8, device="cuda"), "e2m1", (1 << 21,))
    back, unused = nf.from_dlpack(Foreign(array)), array.__dlpack__()
    del array, unused
    assert torch.cuda.memory_allocated() == before + (1 << 20)
    del back
    assert torch.cuda.memory_allocated() == before


def test_a_quantized_passes_through_jit_and_pickle():
    import jax

    q = nf.quantize(X, "nvfp4")
    result = jax.jit(lambda q: q)(jax.device_put(q, jax.devices("gpu")[0]))
    for each in (result, pickle.loads(pickle.dumps(result)), jax.jit(lambda q: q)(q.to("cuda").to_jax())):
        assert each.device == "cuda:0" and repr(each) == repr(q).replace("cpu", "cuda:0")
        assert_same_bits(each, q)
