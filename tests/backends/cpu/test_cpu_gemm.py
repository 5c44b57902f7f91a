"""GEMMs on every target of this machine, against float64."""

import numpy as np
import pytest
from cpu_cases import dirty_outputs, on_every_target  # noqa: F401
from cpu_gemm_cases import check_of, random_gemm

import narrowfloat as nf
from narrowfloat.backends import cpu
from narrowfloat.backends.interface import Gemm, Operand, Parts, QuantTask
from narrowfloat.formats import dtypes
from narrowfloat.ops.geometry import make_desc

rounds_to_int8 = pytest.mark.skipif(len(cpu.targets()) == 1, reason="the baseline has no int8 path")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def gemm_of(x, w, scheme, transposed=False, **fields):
    """Returns the GEMM of `x` with `w` [groups, N, K] quantized under `scheme`."""
    w = np.ascontiguousarray(w.swapaxes(1, 2)) if transposed else w
    desc = make_desc(nf.scheme(scheme), w.shape, -1)
    weight = Operand(cpu.quantize(w, [QuantTask(desc)])[0], desc, transposed)
    return Gemm(Operand(Parts(x[None], None, None), None), weight, dtypes.float32, **fields)


@pytest.mark.parametrize("first", range(0, 900, 300))
def test_random_gemms(first):
    for seed in range(first, first + 300):
        on_every_target(check_of(random_gemm(seed)))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("scheme", ["mxfp4", "fp8_block", "mxfp6"])
def test_the_bits_do_not_depend_on_the_threads(scheme, transposed, monkeypatch):
    """The groups take every path."""
    offsets = np.int64([2, 3, 3, 8, 28, 170])
    gemm = gemm_of(normal(171, 601), normal(5, 811, 601), scheme, transposed, offsets=offsets, int8=True)
    check = check_of(gemm)

    def compare():
        check()
        results = set()
        for n_threads in (1, 2, 7):
            monkeypatch.setenv("NARROWFLOAT_THREADS", str(n_threads))
            results.add(cpu.matmul(gemm).tobytes())
        assert len(results) == 1

    on_every_target(compare)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("scheme", ["nvfp4", "fp8_row", "amxfp4"])
@pytest.mark.parametrize(("m", "rest"), [(1, 77), (1, 96), (5, 77), (32, 77)])
def test_rows_longer_than_the_scratch(m, rest, scheme, int8):
    k = 2 * 16384 + rest
    x = normal(m, k) * (np.arange(k) % 997 == 0)  # the bound of a full sum so long would hide a missing term
    on_every_target(check_of(gemm_of(x, normal(1, 7, k), scheme, int8=int8)))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "element", [dtype for dtype in dtypes.DTYPES.values() if dtype.signed], ids=lambda dtype: dtype.name
)
def test_every_code_under_every_scale_is_what_dequantize_gives(element, transposed):
    """Each row of the weight is one code and 31 zeros."""
    desc = make_desc(
        nf.Scheme(element=element, block=(1, 32), scale="float8_e8m0fnu"), (1, 256 << element.bits, 32), -1
    )
    row = np.arange(desc.shape[1])
    codes = np.zeros(desc.shape[1:], np.uint8)
    codes[row, (row + row // 256) % 32] = row // 256
    elements = cpu.pack(codes, element.bits) if element.bits < 8 else codes
    parts = Parts(elements[None], row.astype(np.uint8).reshape(1, -1, 1), None)
    values = cpu.dequantize(parts, desc, dtypes.float32)[0]
    if transposed:  # the same bytes as one long row
        desc, values = make_desc(desc.scheme, (1, 1, values.size), -1), values.reshape(-1, 1)

    def compare():
        for m in (1, 13):
            x = Operand(Parts(np.ones((1, m, values.shape[1]), np.float32), None, None), None)
            ours = cpu.matmul(Gemm(x, Operand(parts, desc, transposed), dtypes.float32))
            np.testing.assert_array_equal(ours[-1], values.sum(axis=1))

    on_every_target(compare)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("k", [16, 40, 272])
@pytest.mark.parametrize("m", [1, 13])
def test_a_nan_scale_stays_in_its_row(m, k, int8):
    w = normal(1, 70, k)
    w[0, 1::2, 0] = np.nan
    gemm = gemm_of(normal(m, k), w, "nvfp4", int8=int8)
    on_every_target(lambda: np.testing.assert_array_equal(np.isnan(cpu.matmul(gemm)[0]), np.arange(70) % 2))


@pytest.mark.parametrize("exponent", [-146, -120, -101, -100, 99, 100, 124, 126])
@pytest.mark.parametrize(("scheme", "shape"), [("mxfp4", (2, 300)), ("mxfp8", (1, 320)), ("mxfp6", (1, 320))])
def test_activations_at_the_ends_of_the_range_lose_nothing(scheme, shape, exponent):
    """The weight's scale brings the result back to the middle, where the bound has no floor to hide under."""
    x = np.ldexp(np.abs(normal(*shape)).clip(1, 1.9), exponent)
    w = np.ldexp(np.abs(normal(1, 9, shape[1])), -exponent // 2)
    on_every_target(check_of(gemm_of(x, w, scheme)))


@rounds_to_int8
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 2.0**120, 2.0**-140])
def test_what_int8_cannot_hold_is_multiplied_exactly(value):
    x = normal(2, 512)
    x[1, 32:48] = value
    gemm = gemm_of(x, normal(1, 9, 512), "mxfp4")
    np.testing.assert_array_equal(cpu.matmul(gemm._replace(int8=True)), cpu.matmul(gemm))


@rounds_to_int8
def test_the_name_gives_the_target_and_each_group_s_path():
    gemm = gemm_of(normal(100, 64), normal(3, 8, 64), "mxfp4", offsets=np.int64([0, 1, 1, 100]))
    target = cpu.targets()[-1]
    with cpu.use_target(target):
        for int8, first in ((False, "float32 dot products, scaling each run"), (True, "int8 dot products")):
            assert cpu.kernel_name(gemm._replace(int8=int8)) == f"{target} {first}; {target} float32 panels"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offsets": np.int64([0, 3, 2])}, "must ascend"),
        ({"offsets": np.int64([-1, 2, 4])}, "must ascend"),
        ({"offsets": np.int64([0, 2, 5])}, "must ascend"),
        ({"offsets": np.int32([0, 2, 4])}, "buffer of offsets"),
        ({"offsets": None}, "need offsets"),
        ({"bias": normal(1, 7)}, "buffer of biases"),
        ({"x": Operand(Parts(normal(1, 4, 63), None, None), None)}, "different shapes"),
    ],
)
def test_the_extension_refuses_what_does_not_fit(change, message):
    gemm = gemm_of(normal(4, 64), normal(2, 8, 64), "mxfp4", offsets=np.int64([0, 2, 4]))
    with pytest.raises(ValueError, match=message):
        cpu.matmul(gemm._replace(**change))
