import dataclasses

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from support import assert_same_values

import narrowfloat as nf

LIMITS = "bits max min eps tiny smallest_normal smallest_subnormal minexp maxexp nexp nmant".split()  # noqa: SIM905


def test_there_are_eleven_and_they_are_immutable():
    assert len(nf.DTYPES) == 11
    with pytest.raises(dataclasses.FrozenInstanceError):
        nf.float8_e5m2.bias = 3


@pytest.mark.parametrize("name", [*nf.DTYPES, "bfloat16", "float16", "float32", "float64"])
def test_limits_are_those_of_finfo(name):
    ours, theirs = nf.dtype(name), ml_dtypes.finfo(np.dtype(name))
    assert {key: float(getattr(ours, key)) for key in LIMITS} == {key: float(getattr(theirs, key)) for key in LIMITS}


@pytest.mark.parametrize("dtype", nf.DTYPES.values(), ids=str)
def test_every_code_means_what_it_does_in_ml_dtypes(dtype):
    theirs = np.arange(1 << dtype.bits, dtype=np.uint8).view(getattr(ml_dtypes, dtype.name)).astype(np.float64)
    assert_same_values(np.array([dtype.value(code) for code in range(len(theirs))]), theirs)
    assert dtype.has_nan == np.isnan(theirs).any()
    assert dtype.has_infinity == np.isinf(theirs).any()
    assert dtype.has_negative_zero == ((theirs == 0) & np.signbit(theirs)).any()


@pytest.mark.parametrize("dtype", [*nf.DTYPES.values(), nf.bfloat16, nf.float32], ids=str)
def test_every_library_spells_the_same_dtype(dtype):
    spellings = [dtype, dtype.name, f"T.{dtype.name}", np.dtype(dtype.name), np.dtype(dtype.name).type]
    spellings += [getattr(library, dtype.name) for library in (jnp, torch) if hasattr(library, dtype.name)]
    assert all(nf.dtype(spelling) is dtype for spelling in spellings)


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("F8_E4M3", "float8_e4m3fn"),
        ("F8_E4M3FNUZ", "float8_e4m3fnuz"),
        ("F8_E8M0", "float8_e8m0fnu"),
        ("F6_E3M2", "float6_e3m2fn"),
        ("F4", "float4_e2m1fn"),
        ("BF16", "bfloat16"),
        ("e5m2", "float8_e5m2"),
        ("float8_e4m3", "float8_e4m3"),
        ("float8_e4m3fnx4", "float8_e4m3fn"),
        ("float8_e4m3x2", "float8_e4m3"),
        ("custom[float4_e2m1_unpacked]8", "float4_e2m1fn"),
        (torch.float4_e2m1fn_x2, "float4_e2m1fn"),
    ],
)
def test_foreign_names(spelling, name):
    assert nf.dtype(spelling).name == name


def test_a_spelling_can_fix_the_packing():
    x = np.ones(4)
    assert nf.cast(x, "float4_e2m1fnx2").nbytes == 2
    assert nf.cast(x, "float4_e2m1_unpacked").nbytes == 4
    with pytest.raises(nf.Error, match="is packed, but packed=False"):
        nf.cast(x, "float4_e2m1fnx2", packed=False)


def test_bare_e4m3_is_refused_with_both_meanings():
    with pytest.raises(ValueError, match=r"ambiguous.*'float8_e4m3fn'.*448.*'float8_e4m3'.*240"):
        nf.dtype("e4m3")


def test_a_typo_gets_a_suggestion():
    with pytest.raises(nf.Error, match="did you mean 'float8_e5m2'"):
        nf.dtype("flaot8_e5m2")
    with pytest.raises(nf.Error, match="did you mean 'nvfp4'"):
        nf.scheme("nvpf4")


@pytest.mark.parametrize(
    ("spec", "error"), [(np.int8, ValueError), (torch.uint8, ValueError), (None, TypeError), (4, TypeError)]
)
def test_other_things_are_not_dtypes(spec, error):
    with pytest.raises(error, match=r"^dtype: ") as caught:
        nf.dtype(spec)
    assert isinstance(caught.value, nf.Error)


def test_numpy_f4_is_never_taken_for_fp4():
    with pytest.raises(ValueError, match=r"ambiguous.*'float32'.*'float4_e2m1fn'"):
        nf.dtype("f4")


def test_a_bare_width_lists_the_dtypes_of_that_width():
    with pytest.raises(ValueError, match=r"choose from float6_e2m3fn, float6_e3m2fn$"):
        nf.dtype("fp6")
