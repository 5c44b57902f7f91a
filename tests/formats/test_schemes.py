import pickle
from dataclasses import replace

import numpy as np
import pytest

import narrowfloat as nf


def test_a_scheme_is_its_fields():
    composed = nf.Scheme(element="e2m1", block=[1, 32], scale="e8m0")
    assert composed == nf.mxfp4 == nf.scheme("MXFP4") == pickle.loads(pickle.dumps(nf.mxfp4))
    assert composed.name == "mxfp4"
    assert hash(composed) == hash(nf.mxfp4)
    assert replace(nf.nvfp4, block=(16, 16)).name == "float4_e2m1fn/16x16/float8_e4m3fn/tensor"


def test_default_rules():
    defaults = {name: scheme.default_rule for name, scheme in nf.SCHEMES.items()}
    assert {name for name in defaults if defaults[name] == "rceil"} == {"mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp6_e3m2"}
    assert {name for name in defaults if defaults[name] == "even"} == {"mxfp4"}
    assert nf.nvfp4.rules == ("amax", "four_over_six", "search")
    assert nf.fp8_block.rules == ("amax", "rceil")


@pytest.mark.parametrize(
    ("scheme", "axis", "expected"),
    [
        ("mxfp4", -1, (3, 130, 2)),
        ("mxfp4", 0, (1, 130, 33)),
        ("fp8_row", -2, (3, 1, 33)),
        ("fp8_block", -1, (3, 2, 1)),
        ("fp8_tensor", -1, (1, 1, 1)),
        ("amxfp4", -2, (3, 10, 33)),
    ],
)
def test_scales_shape(scheme, axis, expected):
    assert nf.scheme(scheme).scales_shape((3, 130, 33), axis) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"element": "e8m0"}, "cannot be an element"),
        ({"element": "float16"}, "cannot be an element"),
        ({"scale": "e2m1"}, "cannot be a scale"),
        ({"block": (0, 32)}, "two positive integers"),
        ({"block": 32}, "two positive integers"),
        ({"tensor_scaled": True}, "adds nothing"),
    ],
)
def test_impossible_schemes_are_refused(change, message):
    with pytest.raises(nf.InvalidValueError, match=message):
        replace(nf.mxfp4, **change)


@pytest.mark.parametrize("name", ["cpu", "sm_75", "sm_90a", "sm_120", "gfx90a", "gfx950", "gfx1200"])
def test_most_hardware_is_ocp(name):
    assert (nf.hardware(name).e4m3, nf.hardware(name).e5m2) == (nf.float8_e4m3fn, nf.float8_e5m2)


def test_mi300_is_fnuz():
    mi300 = nf.hardware("gfx942:sramecc+:xnack-")
    assert (mi300.fp8_flavour, mi300.e4m3, mi300.e5m2) == ("fnuz", nf.float8_e4m3fnuz, nf.float8_e5m2fnuz)
    assert mi300.casts_natively("e4m3fnuz") and not mi300.casts_natively("e4m3fn")


@pytest.mark.parametrize(
    ("a", "b", "native_on"),
    [
        ("bfloat16", "bfloat16", "sm_80 sm_89 sm_90 sm_100 gfx942 gfx950 gfx1200"),
        ("bfloat16", "float16", ""),
        ("e4m3fn", "e5m2", "sm_89 sm_90 sm_100 gfx950 gfx1200"),
        ("fp8_row", "fp8_block", "sm_89 sm_90 sm_100 gfx950 gfx1200"),
        ("e4m3fnuz", "e4m3fnuz", "gfx942"),
        ("mxfp8", nf.mxfp4, "sm_100 gfx950"),
        ("nvfp4", "nvfp4", "sm_100"),
        ("nvfp4", "mxfp4", ""),
    ],
)
def test_native_products(a, b, native_on):
    names = ["cpu", "sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "gfx942", "gfx950", "gfx1200"]
    assert [name for name in names if nf.hardware(name).multiplies_natively(a, b)] == native_on.split()


def test_unknown_and_absent_devices():
    with pytest.raises(nf.InvalidValueError, match="unknown device 'h100'"):
        nf.hardware("h100")
    with pytest.raises(nf.UnavailableError, match="cuda:99"):
        nf.hardware("cuda:99")


def test_a_composed_name_spells_its_scheme():
    for scheme in (replace(nf.nvfp4, block=(16, 16)), replace(nf.amxfp4, block=(None, 8), tensor_scaled=True)):
        assert nf.scheme(scheme.name) == scheme
    assert nf.scheme("e2m1/1x32/e8m0") == nf.mxfp4


def test_square_blocks_multiply_natively_where_their_rows_do():
    assert nf.hardware("sm_100").multiplies_natively(replace(nf.nvfp4, block=(16, 16)), "NVFP4")


def test_a_hadamard_seed_may_be_a_numpy_integer():
    assert nf.Hadamard(np.int64(3)).signs == nf.Hadamard(3).signs
