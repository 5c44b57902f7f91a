"""What we read from capsules and write into them, against a reading of the specification one bit at a time."""

import dataclasses
import gc
import math

import numpy as np
import pytest
from handmade import IS_COPIED, PADDED, READ_ONLY, Foreign, Handmade, Opened, address, random_array, read_codes
from hypothesis import given, settings
from hypothesis import strategies as st
from support import codes

import narrowfloat as nf
from narrowfloat.arrays import capsules

FP8, FP6, FP4, PAIRS = (10, 8, 1), (15, 6, 1), (17, 4, 1), (17, 4, 2)
MEMORY = np.random.default_rng(0).integers(0, 256, 4096, np.uint8)
every_dtype = pytest.mark.parametrize("dtype", nf.DTYPES.values(), ids=str)
many = settings(max_examples=300, deadline=None, derandomize=True)


@pytest.mark.parametrize("version", [None, (1, 0), (1, 9)])
@pytest.mark.parametrize(("type_", "shape"), [(PAIRS, (2,)), (FP4, (4,))])
def test_two_descriptions_of_fp4(type_, shape, version):
    made = Handmade([0x21, 0x73], type_, shape, version=version)
    array = nf.from_dlpack(made.capsule, copy=False)
    assert nf.dequantize(array).tolist() == [0.5, 1, 1.5, 6]
    assert address(array) == address(made.memory)


def check_strided_import(type_, axes, padded):
    shape, strides = tuple(length for length, _ in axes), tuple(stride for _, stride in axes)
    made = Handmade(MEMORY, type_, shape, strides, flags=PADDED * padded, byte_offset=2001)
    expected = read_codes(address(MEMORY) + 2001, type_[1], 8 if padded else type_[1], shape, strides)
    array = nf.from_dlpack(made.capsule)
    assert array.shape == shape
    np.testing.assert_array_equal(codes(array), expected)
    np.testing.assert_array_equal(nf.dequantize(array), expected.view(array.dtype.numpy).astype(np.float32))
    return array


strided = given(
    st.sampled_from([FP8, FP6, FP4]),
    st.lists(st.tuples(st.integers(0, 4), st.sampled_from([1, 1, 4, 8]) | st.integers(-13, 13)), max_size=3),
    st.booleans(),
)


@many
@strided
def test_any_strides_and_offset_are_read_as_specified(type_, axes, padded):
    check_strided_import(type_, axes, padded)


@many
@strided
def test_any_strides_are_read_through_torch_as_on_a_gpu(type_, axes, padded):
    import torch

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(capsules, "HOST", None)
        patch.setattr(capsules, "_readable_device", lambda device: device)
        patch.setattr(torch, "empty", lambda shape, dtype, device: torch.zeros(shape, dtype=dtype))
        check_strided_import(type_, axes, padded)


@pytest.mark.parametrize("type_", [FP8, FP6, FP4])
@pytest.mark.parametrize("shape", [(), (5,), (3, 3), (3, 8), (2, 3, 5), (4, 1), (0, 3)])
def test_null_strides_are_row_major(type_, shape):
    expected = read_codes(address(MEMORY), type_[1], type_[1], (math.prod(shape),), (1,)).reshape(shape)
    np.testing.assert_array_equal(codes(nf.from_dlpack(Handmade(MEMORY, type_, shape).capsule)), expected)


@pytest.mark.parametrize(
    ("type_", "shape", "strides", "shared"),
    [
        (FP8, (3, 5), (-7, 2), True),
        (FP4, (3, 4), (-6, 1), True),
        (FP4, (4, 3), (1, 4), True),
        (FP6, (2, 4), (8, 1), True),
        (FP4, (1, 5), (3, 1), True),
        (FP4, (3, 3), (3, 1), False),
        (FP4, (4,), (2,), False),
        (FP6, (2, 4), (6, 1), False),
    ],
)
def test_an_import_is_shared_where_rows_are_whole_bytes(type_, shape, strides, shared):
    capsule = Handmade(MEMORY, type_, shape, strides, byte_offset=100).capsule
    if shared:
        assert address(nf.from_dlpack(capsule, copy=False)) == address(MEMORY) + 100
    else:
        with pytest.raises(nf.ExchangeError, match=r"copy=False.*whole bytes"):
            nf.from_dlpack(capsule, copy=False)


def test_flags_and_copy_on_import():
    assert not nf.from_dlpack(Handmade(MEMORY, FP8, (4,), flags=READ_ONLY).capsule).to_numpy().flags.writeable
    with pytest.raises(nf.ExchangeError, match="has made a copy"):
        nf.from_dlpack(Handmade(MEMORY, FP8, (4,), flags=IS_COPIED).capsule, copy=False)
    made = Handmade(MEMORY, FP4, (4,))
    array = nf.from_dlpack(made.capsule, device="cpu", copy=True)
    assert array.tobytes() == MEMORY[:2].tobytes() and made.n_deleted == 1


@pytest.mark.parametrize(
    ("type_", "shape", "options", "reason"),
    [
        ((17, 8, 1), (4,), {}, "float4_e2m1fn with 4 bits"),
        ((15, 8, 1), (4,), {}, "float6_e2m3fn with 6 bits"),
        ((10, 8, 4), (4,), {}, "4 lanes"),
        ((99, 8, 1), (4,), {}, "code 99"),
        ((2, 32, 1), (4,), {}, "float32 is not a narrow dtype"),
        (PAIRS, (4,), {"flags": PADDED}, "pairs"),
        (FP8, (4,), {"flags": 8}, "unknown flags 0x8"),
        (FP8, (4,), {"version": (2, 0)}, "DLPack 2.0"),
        (FP8, (4,), {"device": (8, 0)}, "device type 8"),
        (FP8, (4,), {"device": (2, 99)}, "CUDA device 99"),
        (FP8, (4,), {"ndim": -1}, "-1 dimensions"),
        (FP8, (4,), {"ndim": 1 << 30}, "dimensions"),
        (FP8, (4,), {"shape": None}, "null shape"),
        (FP8, (-4,), {}, "no array can have"),
        (FP8, (1 << 40, 1 << 40), {}, "no array can have"),
        (FP8, (4,), {"data": 0}, "not in memory"),
        (FP8, (4,), {"byte_offset": (1 << 64) - 1}, "not in memory"),
        (FP8, (4,), {"strides": (1 << 62,)}, "not in memory"),
        (FP4, (4,), {"strides": (-(1 << 58),)}, "not in memory"),
    ],
)
def test_a_bad_capsule_is_refused_with_the_reason_and_freed(type_, shape, options, reason):
    made = Handmade(MEMORY, type_, shape, **options)
    with pytest.raises(BufferError, match=f"from_dlpack: .*{reason}") as caught:
        nf.from_dlpack(made.capsule)
    assert isinstance(caught.value, nf.Error)
    del caught
    gc.collect(0)
    assert made.n_deleted == 1


def test_what_is_no_fresh_capsule_is_refused():
    import datetime

    capsule = random_array(nf.float8_e5m2, (4,)).__dlpack__()
    nf.from_dlpack(capsule)
    with pytest.raises(nf.ExchangeError, match="consumed already"):
        nf.from_dlpack(capsule)
    with pytest.raises(nf.ExchangeError, match="not a DLPack capsule"):
        nf.from_dlpack(datetime.datetime_CAPI)
    with pytest.raises(nf.InvalidTypeError, match="a list has no __dlpack__"):
        nf.from_dlpack([1.0])


wild = st.sampled_from([0, 1, 2, 4, -1, 1 << 31, 1 << 59, (1 << 63) - 1, -(1 << 63)])


@many
@given(
    type_=st.sampled_from([FP8, FP6, FP4, PAIRS])
    | st.tuples(st.integers(0, 20), st.integers(0, 64), st.integers(0, 3)),
    axes=st.lists(st.tuples(wild, wild), max_size=4),
    has_strides=st.booleans(),
    flags=st.sampled_from([0, 0, 1, 4, 5, 1 << 63]),
    version=st.sampled_from([None, (1, 1), (1, 1), (0, 8)]),
    device=st.sampled_from([(1, 0), (1, 0), (3, 7), (2, -1), (0, 0)]),
    byte_offset=st.sampled_from([0, 0, 3, 1 << 63, (1 << 64) - 1]),
)
def test_any_fields_give_an_array_or_an_exchange_error(type_, axes, has_strides, **fields):
    """No consumer can know how much memory is behind an address, so `copy=False` keeps it unread."""
    shape, strides = [length for length, _ in axes], [stride for _, stride in axes]
    made = Handmade(MEMORY, type_, shape, strides if has_strides else None, **fields)
    try:
        size = nf.from_dlpack(made.capsule, copy=False).size
    except nf.ExchangeError:
        pass
    else:
        assert size == math.prod(shape) * type_[2]
    assert made.n_deleted == 1


VIEWS = {
    "whole": lambda a: a,
    "transposed": lambda a: a.T,
    "sliced": lambda a: a[1:, ::2, 4:12],
    "reversed": lambda a: dataclasses.replace(a, data=a.data[::-1]),
    "odd rows": lambda a: a[..., :5],
    "odd columns": lambda a: a[..., :5].T,
    "odd vector": lambda a: a[0, 0, :5],
    "scalar": lambda a: a[1, 2, 3],
    "empty": lambda a: a[:, :0],
}


@pytest.mark.parametrize("dtype", [nf.float8_e3m4, nf.float6_e3m2fn, nf.float4_e2m1fn], ids=str)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("packed", [True, False])
def test_an_export_says_what_is_in_memory(dtype, view, packed):
    array = VIEWS[view](random_array(dtype, (2, 4, 16), packed))
    for version in (None, (0, 8), (1, 0), (1, 1), (2, 0)):
        may_pad = version in ((1, 1), (2, 0))
        odd = view in ("odd rows", "odd columns") and dtype.bits < 8 and packed
        can_share = (array.packed or may_pad) and view != "reversed" and not odd
        for copy in (None, True, False):
            if copy is False and not can_share:
                with pytest.raises(nf.ExchangeError, match="copy=False"):
                    array.__dlpack__(max_version=version, copy=copy)
                continue
            opened, shared = Opened(array.__dlpack__(max_version=version, copy=copy)), can_share and not copy
            flags = READ_ONLY | PADDED * (not array.packed) if shared else IS_COPIED
            assert opened.flags == (flags if version and version >= (1, 0) else None)
            assert (opened.address == address(array)) == shared or not array.size
            np.testing.assert_array_equal(opened.codes(), codes(array), strict=True)
            np.testing.assert_array_equal(codes(nf.from_dlpack(opened.capsule)), codes(array), strict=True)


@every_dtype
def test_every_dtype_crosses_under_its_code(dtype):
    array = random_array(dtype, (3, 8))
    opened = Opened(array.__dlpack__(max_version=(1, 1), dl_device=(1, 0)))
    assert (opened.type, opened.device) == ((nf.FOREIGN_CODES[dtype].dlpack, dtype.bits, 1), (1, 0))
    back = nf.from_dlpack(Foreign(array.T))
    assert (back.dtype, back.shape, back.transposed, address(back)) == (dtype, (8, 3), True, address(array))


def test_paired_fp4_has_two_lanes():
    array = random_array(nf.float4_e2m1fn, (3, 8))
    opened = Opened(array.paired().__dlpack__())
    assert (opened.type, opened.shape, opened.strides, opened.address) == (PAIRS, (3, 4), (4, 1), address(array))
    for view in (array.T, array.unpack(), VIEWS["reversed"](array), VIEWS["reversed"](array).T):
        np.testing.assert_array_equal(codes(nf.from_dlpack(view.paired())), codes(view), strict=True)
    with pytest.raises(nf.InvalidTypeError, match="only FP4"):
        nf.cast([1, 2], "e5m2").paired()


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"stream": 1}, "on the CPU"), ({"dl_device": (8, 0)}, "dl_device"), ({"dl_device": (2, 99)}, "dl_device")],
)
def test_an_export_that_cannot_be_made_is_refused(options, reason):
    with pytest.raises(nf.ExchangeError, match=reason):
        nf.cast([1, 2], "e5m2").__dlpack__(**options)
