"""A new dtype or scheme is one line. `DType` accepts only what every back end then gets right."""

import subprocess
import sys

import numpy as np
import pytest
from gemm_checks import BF16, check_linear, narrow, normal
from support import assert_matches_reference

import narrowfloat as nf
from narrowfloat.formats import dtypes, spellings
from narrowfloat.formats.dtypes import Specials

ACCEPTED = [
    nf.DType(f"float{bits}_e{e}m{bits - 1 - e}b{bias}{specials.value}", e, bits - 1 - e, bias, specials)
    for bits in (4, 6, 8)
    for e in range(2, min(bits - 1, 6))
    for bias in (1, 2 ** (e - 1), 2**e)
    for specials in Specials
    if (bits, specials) != (8, Specials.NONE)
]


def check_kernels(fast, dtype):
    every = np.float32([dtype.value(code) for code in range(1 << dtype.bits)])
    grid = np.sort(every[np.isfinite(every)])
    x = np.concatenate([every, (grid[1:] + grid[:-1]) / 2, grid * np.float32(1.01), grid * 2], dtype=np.float32)
    assert_matches_reference(fast, nf.cast, x, dtype)
    assert_matches_reference(fast, nf.cast, x, dtype, rounding="up", saturate=False)
    assert_matches_reference(fast, nf.cast, x, dtype, rounding="stochastic", seed=1)
    for scale, source in (("e8m0", np.float16), ("float32", BF16)):
        scheme = nf.Scheme(element=dtype, block=(1, 32), scale=scale)
        assert_matches_reference(fast, nf.quantize, normal(4, 64), scheme)
        check_linear(fast, normal(2, 64, dtype=source), narrow(normal(4, 64), scheme), out_dtype="float32")


def test_the_kernels_serve_every_dtype_that_is_accepted(fast, monkeypatch, pytestconfig, subtests):
    sample = [ACCEPTED[0], ACCEPTED[12], ACCEPTED[-1]] if fast.name == "gpu" else ACCEPTED[::7]
    for dtype in ACCEPTED if pytestconfig.getoption("all_cases") else sample:
        for names in (dtypes.DTYPES, dtypes.ALL_DTYPES, spellings._NAMES):
            monkeypatch.setitem(names, dtype.name, dtype)
        with subtests.test(dtype.name):
            check_kernels(fast, dtype)


@pytest.mark.parametrize(
    "fields",
    [
        pytest.param((3, 0, 3, Specials.NONE), id="no mantissa"),
        pytest.param((1, 6, 1, Specials.NAN_AT_TOP), id="one exponent bit"),
        pytest.param((6, 1, 31, Specials.IEEE), id="more exponent bits than float16"),
        pytest.param((2, 1, 0, Specials.NONE), id="no bias"),
        pytest.param((4, 3, 17, Specials.NAN_AT_TOP), id="a large bias"),
        pytest.param((2, 2, 1, Specials.NONE), id="5 bits"),
        pytest.param((4, 3, 7, Specials.NONE), id="8 bits without NaN"),
        pytest.param((5, 6, 15, Specials.IEEE), id="12 bits"),
        pytest.param((5, 3, 15, Specials.NAN_AT_TOP, False), id="unsigned"),
        pytest.param((8, 0, 127, Specials.NONE, False), id="e8m0 without NaN"),
    ],
)
def test_any_other_is_refused(fields):
    with pytest.raises(nf.InvalidValueError, match="DType: no kernel encodes odd; give it"):
        nf.DType("odd", *fields)


WITH_TWO_MORE_LINES = """
import pickle, sys
from importlib.machinery import SourceFileLoader

LINES = {
    "narrowfloat.formats.dtypes": ("ALL_DTYPES = ", 'float8_e2m5 = DType("float8_e2m5", 2, 5, 1, Specials.NAN_AT_TOP)'),
    "narrowfloat.formats.schemes": ("SCHEMES = ", "mxfp8_e2m5 = _mx(dtypes.float8_e2m5)"),
}

def get_code(loader, name, usual=SourceFileLoader.get_code):
    if name not in LINES:
        return usual(loader, name)
    before, line = LINES[name]
    return compile(loader.get_source(name).replace(f"\\n{before}", f"\\n{line}\\n{before}"), name, "exec")

SourceFileLoader.get_code = get_code
import narrowfloat as nf

array, q = nf.cast([1 + 1 / 32, -100], "e2m5"), nf.quantize([[4.125, 1]], "mxfp8_e2m5")
assert array.codes().tolist() == [0x21, 0xFE] and array.tolist() == [1.03125, -7.75] and "1.03125" in str(array)
nf.save(sys.argv[1], {"array": array, "q": q})
loaded = pickle.loads(pickle.dumps(dict(nf.load(sys.argv[1]))))
assert nf.dequantize(loaded["array"]).tolist() == [1.03125, -7.75]
assert loaded["q"].scheme.name == "mxfp8_e2m5" and nf.linear(nf.dequantize(q), loaded["q"]).item() == 4.125**2 + 1
assert nf.dequantize(nf.Quantized.from_parts(*q.to_parts(raw=True))).tolist() == [[4.125, 1]]
assert nf.dequantize(nf.quantize([[]], "e2m1/1xall/e2m5")).shape == (1, 0)
assert nf.dequantize(nf.quantize([3], "e2m1/1x16/e2m5", scales=[0.5])).tolist() == [3]
for export in (array.to_numpy, array.to_torch, array.to_jax, array.__dlpack__):
    try:
        export()
    except nf.Error as error:
        print(error)
"""


def test_one_line_adds_a_dtype_that_no_other_project_has_and_one_adds_a_scheme(tmp_path):
    printed = subprocess.check_output(
        [sys.executable, "-c", WITH_TWO_MORE_LINES, tmp_path / "a.safetensors"], text=True
    )
    assert ["float8_e2m5" in line and "dequantize" in line for line in printed.splitlines()] == [True] * 4
